"""Hash a model or a data set by its content, so that another process computes the same cache key.

A pickle is no such key: it names a class without its code, rejects lambdas, and contains the random UUIDs of a
circuit's parameters.
"""

import copyreg
import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from qiskit.circuit import Instruction, ParameterExpression, ParameterVector, QuantumCircuit
from qiskit.providers import BackendV2
from scipy.stats import rv_continuous, rv_discrete
from sklearn.base import BaseEstimator

from ketlearn.backends import Device
from ketlearn.backends.model_api import create_adapter

_SCALAR_TYPES = bool | int | float | complex | str | bytes | None
_CONSTANT_TYPES = _SCALAR_TYPES | tuple | np.ndarray | np.generic | QuantumCircuit | BaseEstimator | FunctionType | type
_MUTATING_METHODS = ("append", "extend", "insert", "pop", "clear", "update", "setdefault")
# Raising a limit after it stopped a run must not discard the folds that are already paid for.
_BILLING_PARAMETERS = ("journal", "max_shots", "max_seconds", "max_cost", "price")


def _get_library_version(module_name: str | None) -> str | None:
    """Return the version of the installed package that contains a module, or None if that is the user's code."""
    package_name = (module_name or "").partition(".")[0]
    if package_name in sys.stdlib_module_names:
        return ""
    package = sys.modules.get(package_name)
    path_parts = Path(getattr(package, "__file__", None) or "").parts
    if package_name == "ketlearn" or {"site-packages", "dist-packages"}.intersection(path_parts):
        return str(getattr(package, "__version__", ""))
    return None


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions of `code` and of its nested code."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


def _select_constants(
    variables: Mapping[str, Any], functions: list[FunctionType], *store_operations: str
) -> dict[str, Any]:
    """Return the values, functions and classes in `variables` that none of `functions` assigns or mutates.

    The rest is run-time state, such as a counter or a log, which would give every run a new key.
    `store_operations` are the bytecode operations that can assign one of `variables`.
    """
    instructions = [item for function in functions for item in _iter_instructions(function.__code__)]
    assigned_names = {item.argval for item in instructions if item.opname in store_operations}
    mutating_lines = {
        item.line_number for item in instructions if item.opname == "STORE_SUBSCR" or item.argval in _MUTATING_METHODS
    }
    mutated_names = [item.argval for item in instructions if item.line_number in mutating_lines]
    unwrapped = {name: inspect.unwrap(value) if callable(value) else value for name, value in variables.items()}
    return {
        name: value
        for name, value in unwrapped.items()
        if name not in assigned_names
        and (isinstance(value, _CONSTANT_TYPES) or (isinstance(value, list | dict) and name not in mutated_names))
    }


def _describe_function(function: FunctionType, is_method: bool = False) -> list[Any]:
    """Return the code, defaults, closure and global constants of `function`."""
    code, closure = function.__code__, inspect.getclosurevars(function).nonlocals
    if (version := _get_library_version(function.__module__)) is not None:
        return [function.__module__, function.__qualname__, version, closure]
    variables = dict(closure)
    for item, next_item in pairwise(_iter_instructions(code)):
        if item.opname == "LOAD_GLOBAL":
            value = variables[item.argval] = function.__globals__.get(item.argval)
            is_user_module = isinstance(value, ModuleType) and _get_library_version(value.__name__) is None
            if is_user_module and next_item.opname == "LOAD_ATTR":
                variables[f"{item.argval}.{next_item.argval}"] = getattr(value, next_item.argval, None)
    constants = _select_constants(variables, [function], "STORE_GLOBAL", "STORE_DEREF")
    return [code, function.__defaults__, function.__kwdefaults__, constants, None if is_method else closure]


def _describe_class(cls: type) -> list[Any]:
    """Return the name and version of a library's class, or the bases, methods and constants of the user's."""
    if (version := _get_library_version(cls.__module__)) is not None:
        return [cls.__module__, cls.__qualname__, version]
    methods, attributes = {}, {}
    for name, value in vars(cls).items():
        if isinstance(value, property | cached_property | staticmethod | classmethod):
            value = getattr(value, "fget", None) or getattr(value, "func", None) or value.__wrapped__  # type: ignore[union-attr]
        if isinstance(value, FunctionType):
            methods[name] = inspect.unwrap(value)
        elif not name.startswith("__"):
            attributes[name] = value
    descriptions = {name: _describe_function(method, is_method=True) for name, method in methods.items()}
    constants = _select_constants(attributes, list(methods.values()), "STORE_ATTR")
    return [cls.__qualname__, cls.__bases__, descriptions, constants]


def _describe_circuit(circuit: QuantumCircuit) -> list[Any]:
    """Return the width, phase, parameter order and instructions of `circuit`, without its generated name."""
    instructions = [
        [item.operation, [circuit.find_bit(bit).index for bit in (*item.qubits, *item.clbits)]] for item in circuit.data
    ]
    return [circuit.num_qubits, circuit.global_phase, list(circuit.parameters), instructions]


def _describe_object(value: Any) -> Any:
    """Return the values that determine the behaviour of `value`, which is no scalar and no built-in container."""
    match value:
        case np.ndarray() if value.dtype.hasobject:
            return [value.shape, value.ravel().tolist()]
        case np.ndarray() | np.generic():
            return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).digest()]
        case pd.DataFrame():
            return [[name, column] for name, column in value.items()] + [value.index.to_numpy()]
        case pd.Series():
            return [value.dtype, value.to_numpy()]
        case type():
            return _describe_class(value)
        case FunctionType():
            return _describe_function(value)
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case ModuleType():
            return value.__name__
        case QuantumCircuit():
            return _describe_circuit(value)
        case ParameterExpression() | ParameterVector():
            return str(value)
        case Instruction() if getattr(value, "_standard_gate", None) is not None:
            return [value.name, value.params]
        case Instruction():
            return [value.params, getattr(value, "operator", None), value.definition or value.name]
        case Device():
            return {
                name: item for name, item in value.get_params(deep=False).items() if name not in _BILLING_PARAMETERS
            }
        case rv_continuous() | rv_discrete():  # It holds NumPy's global generator, which a search does not use.
            return [type(value), value.__getstate__() | {"_random_state": None}]
        case BackendV2():
            adapter = create_adapter(value)
            return [adapter.get_identity(), adapter.get_variant()]
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _hash_value(value: Any, ancestor_ids: tuple[int, ...], definition_indices: dict[Any, int]) -> str:
    """Return the hash of `value`, which is contained in the objects `ancestor_ids`.

    `definition_indices` numbers the classes and functions visited so far, so that each is described only once.
    """
    is_definition = isinstance(value, type | FunctionType)
    if isinstance(value, _SCALAR_TYPES):
        text = repr(value)
    elif is_definition and value in definition_indices:
        text = f"definition {definition_indices[value]}"
    elif id(value) in ancestor_ids:
        text = f"ancestor {ancestor_ids.index(id(value))}"
    else:
        if is_definition:
            definition_indices[value] = len(definition_indices)
        if type(value) in (list, tuple, set, frozenset, dict):
            parts = value.items() if isinstance(value, dict) else value
        else:
            parts = [_describe_object(value)]
        hashes = [_hash_value(part, (*ancestor_ids, id(value)), definition_indices) for part in parts]
        text = f"{type(value).__qualname__} {sorted(hashes) if isinstance(value, set | frozenset) else hashes}"
    return hashlib.sha256(text.encode()).hexdigest()


def hash_content(value: Any) -> str:
    """Return a hexadecimal hash of `value`. Raise TypeError if a part of it, such as an open file, has no content."""
    return _hash_value(value, (), {})
