"""Encode a model as a JSON tree and binary members, and decode it. Decoding runs no code from the file."""

import dataclasses
import inspect
import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from qiskit.circuit import Parameter, ParameterExpression, ParameterVector, QuantumCircuit
from qiskit.circuit.parametertable import ParameterView
from qiskit.quantum_info import Pauli, SparseObservable, SparsePauliOp

from ketlearn.backends import Device
from ketlearn.persistence.circuits import read_circuit, write_circuit
from ketlearn.persistence.class_registry import SKLEARN_TYPE_NAMES, get_type_name, import_class
from ketlearn.persistence.migrations import RENAMED_CLASSES, migrate_state
from ketlearn.persistence.schema import check_fields

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Encoder:
    """Builds the JSON tree of a value, and collects its arrays and circuits in `members`, by file name.

    Finite JSON scalars and lists are stored directly. Any other value becomes {"type": ..., "value": ...}.
    """

    def __init__(self) -> None:
        self.members: dict[str, bytes] = {}

    def encode(self, value: Any) -> Any:
        """Return the JSON node for `value`."""
        if isinstance(value, np.number | np.bool_ | np.str_):
            value = value.item()
        if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, list | range | ParameterVector | ParameterView):
            return [self.encode(item) for item in value]
        type_name, content = self._encode_with_type(value)
        return {"type": type_name, "value": content}

    def _add_member(self, suffix: str, content: bytes) -> str:
        """Add `content` as a new archive member with the extension `suffix`, and return the member's name."""
        member_name = f"{len(self.members)}.{suffix}"
        self.members[member_name] = content
        return member_name

    def _add_circuit(self, circuit: QuantumCircuit) -> str:
        """Add `circuit` as a QPY member, and return the member's name."""
        return self._add_member("qpy", write_circuit(circuit))

    def _encode_with_type(self, value: Any) -> tuple[str, Any]:
        """Return the type name and the JSON content of a `value` that JSON cannot represent directly."""
        if isinstance(value, float | complex):
            return type(value).__name__, repr(value)
        if type(value) is tuple:
            return "tuple", self.encode(list(value))
        if isinstance(value, dict):
            return "dict", self.encode([list(pair) for pair in value.items()])
        if isinstance(value, np.ndarray) and value.dtype == object:
            return "objects", self.encode([list(value.shape), list(value.ravel())])
        if isinstance(value, np.ndarray):
            buffer = io.BytesIO()
            np.save(buffer, value, allow_pickle=False)
            return "array", self._add_member("npy", buffer.getvalue())
        if isinstance(value, np.random.RandomState):
            return "random_state", self.encode(value.get_state())
        if isinstance(value, np.random.Generator):
            return "generator", self.encode(_get_generator_state(value))
        if isinstance(value, QuantumCircuit):
            return "circuit", self._add_circuit(value)
        if isinstance(value, ParameterExpression) and value.is_symbol():
            return "parameter", str(value)
        if isinstance(value, ParameterExpression):
            circuit = QuantumCircuit(1)  # QPY stores an expression only as the angle of a gate.
            circuit.rz(value, 0)
            return "expression", self._add_circuit(circuit)
        if isinstance(value, Pauli):
            return "pauli", value.to_label()
        if isinstance(value, SparsePauliOp):
            return "operator", self.encode([value.paulis.to_labels(), value.coeffs])
        if isinstance(value, SparseObservable):
            strings = [[letters, qubits] for letters, qubits, _ in value.to_sparse_list()]
            return "sparse_observable", self.encode([strings, np.array(value.coeffs), value.num_qubits])
        type_name = get_type_name(type(value))
        state = _get_object_state(value)
        if type_name not in SKLEARN_TYPE_NAMES:
            check_fields(type_name.removeprefix("ketlearn."), state)
        return type_name, {name: self.encode(field) for name, field in state.items()}


class Decoder:
    """Rebuilds the values in an archive of `archive_version`. `read_member` returns a member's bytes, by file name."""

    def __init__(self, read_member: Callable[[str], bytes], archive_version: int) -> None:
        self.read_member = read_member
        self.archive_version = archive_version

    def decode(self, node: Any) -> Any:
        """Return the value that `Encoder.encode` stored as `node`."""
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        type_name: str = node["type"]
        content = node["value"]
        match type_name:
            case "float":
                return float(content)
            case "complex":
                return complex(content)
            case "tuple":
                return tuple(self.decode(content))
            case "dict":
                return dict(self.decode(content))
            case "objects":
                shape, items = self.decode(content)
                return np.fromiter(items, object, len(items)).reshape(shape)
            case "array":
                return np.lib.format.read_array(io.BytesIO(self.read_member(content)), allow_pickle=False)
            case "random_state":
                random_state = np.random.RandomState()
                random_state.set_state(self.decode(content))
                return random_state
            case "generator":
                return _restore_generator(*self.decode(content))
            case "parameter":
                return Parameter(content)
            case "circuit":
                return read_circuit(self.read_member(content))
            case "expression":
                return read_circuit(self.read_member(content)).data[0].params[0]
            case "pauli":
                return Pauli(content)
            case "operator":
                return SparsePauliOp(*self.decode(content))
            case "sparse_observable":
                strings, coefficients, n_qubits = self.decode(content)
                terms = [(*string, coefficient) for string, coefficient in zip(strings, coefficients, strict=True)]
                return SparseObservable.from_sparse_list(terms, n_qubits)
        return self._decode_object(RENAMED_CLASSES.get(type_name, type_name), content)

    def _decode_object(self, type_name: str, field_nodes: dict[str, Any]) -> Any:
        """Return an instance of the class `type_name`, with its `field_nodes` decoded and migrated to the current
        format.
        """
        cls = import_class(type_name)
        state = {name: self.decode(node) for name, node in field_nodes.items()}
        if type_name in SKLEARN_TYPE_NAMES:
            # These classes have no schema here. A parameter from a later scikit-learn takes its default.
            state = _get_parameter_defaults(cls) | state
        else:
            class_name = type_name.removeprefix("ketlearn.")
            migrate_state(class_name, state, self.archive_version)
            # Versions 1 and 2 also stored any attribute that the user had added to a model.
            check_fields(class_name, state, allow_unknown=self.archive_version <= 2)
        if issubclass(cls, tuple) or dataclasses.is_dataclass(cls):
            return cls(**state)
        estimator: Any = object.__new__(cls)
        vars(estimator).update(state)
        return estimator


def _get_object_state(value: Any) -> dict[str, Any]:
    """Return the fields to store for a named tuple, a dataclass or an estimator."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Device):
        value = value.detached()
    state = value.__getstate__() or {}
    return {name: field for name, field in state.items() if name != "_sklearn_version"}


def _get_parameter_defaults(cls: type) -> dict[str, Any]:
    """Return the default of each constructor parameter of `cls` that has one."""
    parameters = inspect.signature(cls).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def _get_generator_state(generator: np.random.Generator) -> list[Any]:
    """Return the state of the bit generator, and that of the seed sequence from which `spawn` derives streams."""
    bit_generator = generator.bit_generator
    name = type(bit_generator).__name__
    if name not in _BIT_GENERATORS:
        raise ValueError(f"Cannot save a Generator on {name}. Use one of {', '.join(_BIT_GENERATORS)}.")
    return [bit_generator.state, getattr(bit_generator.seed_seq, "state", None)]


def _restore_generator(state: dict[str, Any], seed_sequence_state: dict[str, Any] | None) -> np.random.Generator:
    """Return the NumPy Generator whose `state` and `seed_sequence_state` came from `_get_generator_state`."""
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise ValueError(f"it names {name!r}, which is not one of NumPy's bit generators")
    seed = np.random.SeedSequence(**seed_sequence_state) if seed_sequence_state else 0
    bit_generator = getattr(np.random, name)(seed)
    bit_generator.state = state
    return np.random.Generator(bit_generator)
