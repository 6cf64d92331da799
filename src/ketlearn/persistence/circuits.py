"""Read and write circuits in QPY. Each write is verified by a read, since QPY corrupts some of Qiskit's own gates."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from qiskit import qpy
from qiskit.circuit import AnnotatedOperation, Delay, Gate, Instruction, QuantumCircuit
from qiskit.circuit.library import UnitaryGate
from qiskit.qpy import formats

from ketlearn.circuits.definitions import (
    build_matrix_circuit,
    decompose_operation,
    get_constant_matrix,
    wrap_in_circuit,
)
from ketlearn.circuits.evolution import ATOMIC_GATE_LABEL
from ketlearn.circuits.loading import is_raw_feature_vector
from ketlearn.circuits.program import Program, SourceInstruction
from ketlearn.circuits.steps import lower_open_circuit
from ketlearn.errors import ResourceError

# Earlier versions pass their expressions to SymPy, which can run code.
_MIN_QPY_VERSION = 13
_MIN_VERSION_WITH_OFFSETS = 16
_MAX_BIT_COUNT = 100_000
# Qiskit takes any gate of this name for its own class.
_STORED_GATE_NAMES = {"pauli_product_rotation": "pauli_rotation"}
# QPY reads every delay back in dt, so one in another unit is stored as an opaque instruction with one of these names.
_DELAY_UNITS = {f"ketlearn_delay_{unit}": unit for unit in ("s", "ms", "us", "ns", "ps")}


def check_width(bit_count: int) -> None:
    """Raise ResourceError if a circuit with `bit_count` qubits and classical bits is too wide to store."""
    if bit_count > _MAX_BIT_COUNT:
        raise ResourceError(f"A stored circuit may have {_MAX_BIT_COUNT:,} bits and qubits, and one has {bit_count:,}.")


def read_circuit(content: bytes) -> QuantumCircuit:
    """Return the single circuit in `content`. The header is validated first, since Qiskit allocates the sizes in it."""
    if (version := qpy.get_qpy_version(io.BytesIO(content))) < _MIN_QPY_VERSION:
        raise ValueError(f"it has QPY version {version}, whose angles can run code. Write it again with Qiskit 2")
    file_header = formats.FILE_HEADER_V10(*struct.unpack_from(formats.FILE_HEADER_V10_PACK, content))
    if file_header.num_programs != 1:
        raise ValueError(f"it holds {file_header.num_programs:,} circuits, and one is needed")
    start = formats.FILE_HEADER_V10_SIZE + formats.TYPE_KEY_SIZE
    if version >= _MIN_VERSION_WITH_OFFSETS:
        (start,) = struct.unpack_from("!Q", content, start)
    header = formats.CIRCUIT_HEADER_V12(*struct.unpack_from(formats.CIRCUIT_HEADER_V12_PACK, content, start))
    check_width(header.num_qubits + header.num_clbits)
    if max(header.metadata_size, header.num_registers, header.num_instructions, header.num_vars) > len(content):
        raise ValueError("a circuit is shorter than its header says")
    return _repair_loaded_circuit(qpy.load(io.BytesIO(content))[0])


def _repair_loaded_circuit(circuit: QuantumCircuit) -> QuantumCircuit:
    """Append each annotated operation again, because QPY does not register its parameters with the circuit.

    Delays that were stored under the names in `_DELAY_UNITS` are restored too.
    """
    rebuilt, is_changed = circuit.copy_empty_like(), False
    for instruction in circuit.data:
        operation = None if instruction.is_standard_gate() else instruction.operation
        base = operation
        while isinstance(base, AnnotatedOperation):
            base = base.base_op
        if type(base) in (Gate, Instruction) and base.definition is not None:  # type: ignore[union-attr]
            base.definition = _repair_loaded_circuit(base.definition)  # type: ignore[union-attr]
        is_changed |= isinstance(operation, AnnotatedOperation) or instruction.name in _DELAY_UNITS
        if instruction.name in _DELAY_UNITS:
            rebuilt.append(Delay(instruction.params[0], _DELAY_UNITS[instruction.name]), instruction.qubits)
        elif isinstance(operation, AnnotatedOperation):
            rebuilt.append(operation, instruction.qubits, instruction.clbits, copy=False)
        else:
            rebuilt.append(instruction, copy=False)
    return rebuilt if is_changed else circuit


def write_circuit(circuit: QuantumCircuit) -> bytes:
    """Return QPY bytes that load as a circuit with the same states and noise locations as `circuit`."""
    check_width(circuit.num_qubits + circuit.num_clbits)
    names, expected = [parameter.name for parameter in circuit.parameters], None
    with contextlib.suppress(ValueError, ResourceError):  # Otherwise, only verify that it loads.
        expected = lower_open_circuit(circuit, names)
    content = _dump_and_verify(circuit, names, expected) or _dump_and_verify(
        _replace_custom_gates(circuit), names, expected
    )
    if content is None:
        raise ValueError(
            f"Cannot save the circuit {circuit.name!r}: Qiskit's QPY format does not preserve it. "
            "Write its gates and angles in a simpler form."
        )
    return content


def _dump_and_verify(circuit: QuantumCircuit, names: list[str], expected: Program | None) -> bytes | None:
    """Return the QPY bytes of `circuit` if they load with these parameter `names` and the `expected` program."""
    try:
        buffer = io.BytesIO()
        # The oldest version that the installed Qiskit writes is the one that the most releases can read.
        qpy.dump(circuit, buffer, version=max(_MIN_QPY_VERSION, qpy.QPY_COMPATIBILITY_VERSION))
        loaded = read_circuit(buffer.getvalue())
        is_same = [parameter.name for parameter in loaded.parameters] == names and (
            expected is None or _are_programs_equivalent(expected, lower_open_circuit(loaded, names))
        )
    except KeyboardInterrupt, SystemExit, MemoryError:
        raise
    except BaseException:  # An unsupported gate can raise any exception, including a Rust panic.
        return None
    return buffer.getvalue() if is_same else None


def _iter_source_fields(sources: Sequence[SourceInstruction]) -> Iterator[Any]:
    """Yield the comparable fields of `sources`, without the serial numbers that Qiskit gives to unnamed circuits."""
    for source in sources:
        yield re.sub(r"circuit-\d+", "", _STORED_GATE_NAMES.get(source.name, source.name)), source.qubits, source.end
        yield source.duration
        yield from _iter_source_fields(source.parts)


def _are_programs_equivalent(first: Program, second: Program) -> bool:
    """Compare two programs numerically, since QPY may rewrite an angle as an equivalent expression."""
    shapes = [
        [gate._replace(slot=0, angles=(), unitary=b"", preparation=None) for gate in program.gates]
        for program in (first, second)
    ]
    if shapes[0] != shapes[1] or list(_iter_source_fields(first.sources)) != list(_iter_source_fields(second.sources)):
        return False
    rows = np.random.default_rng(0).uniform([[0.1], [-3.0]], [[0.9], [3.0]], (2, first.n_inputs))

    def evaluate_gates(program: Program) -> Any:
        slots = [gate.slot for gate in program.gates if gate.name == "rotation"]
        angles = program.angles.gather_values(program.angles.evaluate(rows, np.empty(0)), slots)
        matrices = (np.frombuffer(gate.unitary) for gate in program.gates if gate.unitary)
        return np.concatenate([angles.ravel(), *matrices])

    return bool(np.allclose(evaluate_gates(first), evaluate_gates(second), rtol=1e-11, atol=1e-11, equal_nan=True))


def _replace_custom_gates(circuit: QuantumCircuit) -> QuantumCircuit:
    """Copy `circuit`, replacing each non-standard gate by a generic one with the same name and definition."""
    result = circuit.copy_empty_like()
    for instruction in circuit.data:
        operation = instruction.operation
        if not (instruction.is_standard_gate() or isinstance(operation, UnitaryGate)):
            operation = _make_generic_operation(operation)
        result.append(operation, instruction.qubits, instruction.clbits)
    return result


def _make_generic_operation(operation: Any) -> Any:
    """Return `operation` as a plain Gate or Instruction that QPY can store, or unchanged if it has no definition."""
    if isinstance(operation, Delay) and operation.unit in _DELAY_UNITS.values():
        return Instruction(f"ketlearn_delay_{operation.unit}", 1, 0, list(operation.params))
    if is_raw_feature_vector(operation) and operation.is_parameterized():  # It has no definition until it is bound.
        return Instruction(operation.name, operation.num_qubits, 0, list(operation.params))
    matrix = get_constant_matrix(operation)
    inner = decompose_operation(operation) if matrix is None else build_matrix_circuit(matrix)
    if inner is None:
        return operation
    parameters = list(wrap_in_circuit(operation).parameters)
    label = ATOMIC_GATE_LABEL if ATOMIC_GATE_LABEL in (inner.name, getattr(operation, "label", None)) else None
    if isinstance(operation, Instruction) and not isinstance(operation, Gate):
        generic = Instruction(operation.name, operation.num_qubits, operation.num_clbits, parameters, label)
    else:
        generic = Gate(_STORED_GATE_NAMES.get(operation.name, operation.name), operation.num_qubits, parameters, label)
    generic.definition = _replace_custom_gates(inner)
    return generic
