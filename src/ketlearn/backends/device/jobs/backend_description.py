"""What a Qiskit backend's results depend on, as far as its options and attributes show it."""

import inspect
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
from qiskit.providers import BackendV2

from ketlearn.backends.device.providers.redaction import is_secret_name

_SETTING_TYPES = str | int | float | complex | tuple | Enum | np.ndarray | np.generic | None
# These attributes differ between two handles to one backend, and would make a rerun pay again.
_HANDLE_ATTRIBUTE = re.compile(r"(^|_)(u?u?id|pid|session|timestamp|(created|started|connected)(_at)?)$")
_BASE_PARAMETERS = frozenset(inspect.signature(BackendV2).parameters)
# By a backend's id, since not all can be hashed: its attributes before its last call, and after it.
_snapshots: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}


def get_backend_options(backend: Any) -> dict[str, Any]:
    """Return a backend's options except `shots`, which each job sets. AQT's options are an object, and no mapping."""
    options = backend.options
    items = options.items() if hasattr(options, "items") else getattr(options, "__dict__", {}).items()
    return {key: value for key, value in items if key != "shots"}


def _is_noise_model(value: Any) -> bool:
    """Return whether `value` is one of Aer's noise models or errors, without importing Aer."""
    return any(cls.__name__ in ("NoiseModel", "BaseQuantumError", "ReadoutError") for cls in type(value).__mro__)


def describe_setting(value: Any) -> Any:
    """Return `value` as nested lists of scalars and arrays. Of an unknown object only the type's name counts."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.ndarray | np.generic | complex):
        return np.array(value)
    if isinstance(value, list | tuple):
        return [describe_setting(item) for item in value]
    if isinstance(value, Mapping):
        return [[str(key), describe_setting(value[key])] for key in sorted(value, key=str)]
    if _is_noise_model(value):  # Aer gives each error a random ID.
        content = value.to_dict()
        return describe_setting([{**error, "id": None} for error in content.get("errors", [content])])
    return describe_backend(value) if isinstance(value, BackendV2) else type(value).__name__


def _is_same_description(first: Any, second: Any) -> bool:
    """Return whether two results of `describe_setting` are equal, comparing arrays by value."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_same_description, first, second, strict=True))
    return not isinstance(first, list) and not isinstance(second, list) and np.array_equal(first, second)


@lru_cache(maxsize=64)
def _list_constructor_parameters(backend_class: type) -> set[str]:
    """Return the constructor parameter names of `backend_class` and of its BackendV2 base classes."""
    classes = (cls for cls in backend_class.__mro__ if issubclass(cls, BackendV2))
    return {name for cls in classes for name in inspect.signature(cls).parameters}


def _list_leaves(value: Any) -> list[Any]:
    """Return the values inside nested lists, tuples and dictionaries, or `value` itself if it is none of these."""
    if not isinstance(value, list | tuple | dict):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _list_leaves(item)]


def _is_float_table(value: Any) -> bool:
    """Return whether `value` holds only numbers or None, at any depth, including a float or complex. Such an attribute
    counts as a backend setting, whereas other containers may be logs of jobs.
    """
    leaves = _list_leaves(value)
    is_numeric = all(isinstance(leaf, int | float | complex | np.number | np.ndarray | None) for leaf in leaves)
    return is_numeric and any(np.asarray(leaf).dtype.kind in "fc" for leaf in leaves)


def _read_attributes(backend: Any) -> dict[str, Any]:
    """Return the attributes of `backend` that identify it in a journal key, encoded by `describe_setting`.

    These are its scalars, tuples, arrays and containers of floats, except credentials and BackendV2's own parameters.
    """
    return {
        name: describe_setting(value)
        for name, value in vars(backend).items()
        if (isinstance(value, _SETTING_TYPES) or _is_float_table(value))
        and name.lstrip("_") not in _BASE_PARAMETERS
        and not is_secret_name(name)
    }


def _read_user_attributes(backend: Any) -> dict[str, Any]:
    """Return the result of `_read_attributes(backend)`, with the changes that running device jobs made to the
    attributes reverted.
    """
    before, after = _snapshots.get(id(backend), ({}, {}))
    return {
        name: before.get(name) if name in after and _is_same_description(after[name], value) else value
        for name, value in _read_attributes(backend).items()
    }


@contextmanager
def ignore_attribute_changes(backend: Any) -> Iterator[None]:
    """Exclude the attribute changes that `backend` makes inside the `with` block, such as incrementing a seed, from
    later results of `describe_backend`.
    """
    before = _read_user_attributes(backend)
    try:
        yield
    finally:
        if id(backend) not in _snapshots:
            weakref.finalize(backend, _snapshots.pop, id(backend), None)
        _snapshots[id(backend)] = before, _read_attributes(backend)


def _describe_calibration(target: Any) -> list[Any]:
    """Return the error and duration of each gate of a Qiskit `target`, followed by each qubit's T1 and T2."""
    calibration: list[Any] = [
        (name, qubits, properties.error, properties.duration)
        for name in sorted(target.operation_names)
        for qubits, properties in target[name].items()
        if properties is not None
    ]
    return calibration + [(qubit.t1, qubit.t2) for qubit in target.qubit_properties or () if qubit is not None]


def _is_connection_state(backend: Any, name: str, is_simulator: bool) -> bool:
    """Return whether the attribute `name`, which is no constructor parameter, may change without changing results."""
    if _HANDLE_ATTRIBUTE.search(name):
        return True
    return not is_simulator and (name.startswith("_") or getattr(backend, "provider", None) is not None)


def describe_backend(backend: Any, is_simulator: bool = True) -> list[Any]:
    """Return nested lists of the class name, options, noise and attributes that determine the results of the Qiskit
    `backend`, for job journal keys.

    Unless `is_simulator`, the calibration is left out, since paid results must outlive it.
    """
    is_fake = hasattr(backend, "_setup_sim")
    if is_fake and not (vars(backend).get("sim") or vars(backend).get("_sim")):
        backend._setup_sim()  # A fake backend's first run would add its noise model to its options.
    calibration = _describe_calibration(backend.target)
    settings = {
        name: value
        for name, value in vars(backend).items()
        if _is_noise_model(value)
        or (is_simulator and not is_fake and isinstance(value, BackendV2) and value is not backend)
    }
    parameters, other_attributes = _list_constructor_parameters(backend.__class__), {}
    for name, value in _read_user_attributes(backend).items():
        is_parameter = name.lstrip("_") in parameters
        if is_parameter and isinstance(vars(backend)[name], _SETTING_TYPES):
            settings[name] = value
        elif value is not None and (is_parameter or not _is_connection_state(backend, name, is_simulator)):
            other_attributes[name] = value
    parts = [type(backend).__name__, get_backend_options(backend), settings, calibration if is_simulator else []]
    # The last item is kept apart, since the keys of journal version 1 do not include it.
    return [*describe_setting(parts), other_attributes]
