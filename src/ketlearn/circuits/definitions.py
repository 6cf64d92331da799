"""Convert each Qiskit operation to a matrix, or to an exact circuit that includes its global phase.

The semantics are those of `Statevector`. Operations are identified by class, since a user's gate can have any name.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import (
    AnnotatedOperation,
    Barrier,
    CircuitInstruction,
    ControlModifier,
    Delay,
    Gate,
    InverseModifier,
    ParameterExpression,
    QuantumCircuit,
)
from qiskit.circuit.library import HamiltonianGate, PauliEvolutionGate, PermutationGate, RVGate, UnitaryGate
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Clifford, Operator
from qiskit.transpiler.passes import HighLevelSynthesis
from scipy.linalg import block_diag, logm

from ketlearn.arrays import Complexes
from ketlearn.circuits.evolution import (
    ATOMIC_GATE_LABEL,
    MAX_DENSE_EVOLUTION_QUBITS,
    build_evolution_power,
    build_matrix_evolution,
    build_pauli_evolution,
    build_vector_rotation,
    get_evolution_operator,
)
from ketlearn.errors import ResourceError

# A matrix on this many qubits takes 64 MiB. The state-vector method cannot differentiate through a larger one.
MAX_MATRIX_QUBITS = 11
# Constant gates on at most this many qubits are cheaper as one matrix than as their definition.
_SMALL_MATRIX_QUBITS, _SMALL_PERMUTATION_QUBITS = 3, 6
# A higher power, as in phase estimation, is applied to the matrix or to the evolution time where possible.
_MAX_REPEAT_COUNT = 64
_MAX_REPEATED_GATES = 1_000_000
# These gates are decomposed into Z rotations, which fuse with adjacent diagonal gates.
_DIAGONAL_GATE_NAMES = ("cp", "crz", "cu1", "cs", "csdg")


def wrap_in_circuit(operation: Any, name: str | None = None) -> QuantumCircuit:
    """Return a circuit called `name` that contains only `operation`."""
    circuit = QuantumCircuit(operation.num_qubits, name=name)
    circuit.append(operation, circuit.qubits)
    return circuit


def build_matrix_circuit(matrix: Any) -> QuantumCircuit:
    """Return a circuit that applies the unitary `matrix`, and that noise models treat as one gate."""
    return wrap_in_circuit(UnitaryGate(matrix, check_input=False), ATOMIC_GATE_LABEL)


def get_constant_matrix(operation: Any) -> Complexes | None:
    """Return the matrix of `operation` if it is best simulated as one constant matrix, else None.

    A composite gate gives None, because decomposing it keeps its light cones narrow.
    """
    if not isinstance(operation, Gate) or _has_parameters(operation):
        return None
    if isinstance(operation, UnitaryGate | HamiltonianGate):
        _check_matrix_size(operation.num_qubits)
        return np.asarray(operation.to_matrix())
    is_small = operation.num_qubits <= _SMALL_MATRIX_QUBITS and operation.name not in _DIAGONAL_GATE_NAMES
    if hasattr(operation, "__array__") and is_small:
        return np.asarray(Operator(operation).data)
    has_matrix = hasattr(operation, "__array__") or type(operation).to_matrix is not Gate.to_matrix
    is_wide_permutation = isinstance(operation, PermutationGate) and operation.num_qubits > _SMALL_PERMUTATION_QUBITS
    if (
        has_matrix
        and not (is_wide_permutation or isinstance(operation, PauliEvolutionGate))
        and operation.definition is None
    ):
        _check_matrix_size(operation.num_qubits)
        return np.asarray(operation.to_matrix(), complex)
    return None


def decompose_operation(operation: Any) -> QuantumCircuit | None:
    """Return an exact circuit for an `operation` with no constant matrix, or None if it has no decomposition."""
    if isinstance(operation, PauliEvolutionGate):
        return build_pauli_evolution(get_evolution_operator(operation), operation.time)
    if isinstance(operation, HamiltonianGate):
        return build_matrix_evolution(*operation.params)
    if isinstance(operation, RVGate):
        if _has_parameters(operation):
            return build_vector_rotation(operation.params)
        # The gate's cached definition may predate a change to its parameters.
        return RVGate(*operation.params).definition.copy(ATOMIC_GATE_LABEL)
    if isinstance(operation, AnnotatedOperation):
        return _decompose_annotated_operation(operation)
    if isinstance(operation, PermutationGate | Clifford):
        return _synthesize_operation(operation)
    try:
        return getattr(operation, "definition", None)
    except (QiskitError, TypeError) as error:
        raise ValueError(
            f"The gate {operation.name!r} cannot be opened: {error}. Give it a definition in standard gates."
        ) from error


def _has_parameters(operation: Any) -> bool:
    """Return whether `operation` has an unbound parameter."""
    return any(isinstance(value, ParameterExpression) and value.parameters for value in operation.params)


def _check_matrix_size(n_qubits: int) -> None:
    """Raise ResourceError if a matrix gate on `n_qubits` qubits exceeds `MAX_MATRIX_QUBITS`."""
    if n_qubits > MAX_MATRIX_QUBITS:
        raise ResourceError(
            f"A gate that is given as a matrix may have {MAX_MATRIX_QUBITS} qubits, its controls included, and this "
            f"one has {n_qubits}. Write it as smaller gates."
        )


def _synthesize_operation(operation: Any) -> QuantumCircuit:
    """Return Qiskit's synthesis of `operation`, valid for any input state."""
    return HighLevelSynthesis(qubits_initially_zero=False)(wrap_in_circuit(operation))


def _append_flattened(instruction: CircuitInstruction, qubits: Sequence[Any], out: QuantumCircuit) -> None:
    """Append `instruction` to `out` on `qubits`, as standard gates, matrices, barriers and delays only.

    Qiskit inverts these without approximation.
    """
    operation = instruction.operation
    if instruction.is_standard_gate() or isinstance(operation, Barrier | Delay):
        out.append(operation, qubits)
        return
    matrix = get_constant_matrix(operation)
    if matrix is not None:
        out.append(UnitaryGate(matrix, check_input=False), qubits)
        return
    # A Clifford's global phase matters once it is controlled, and `to_circuit` defines that phase.
    decomposition = operation.to_circuit() if isinstance(operation, Clifford) else decompose_operation(operation)
    if decomposition is None:
        raise ValueError(f"Only gates can be controlled, inverted or raised to a power, and not {operation.name!r}.")
    out.global_phase += decomposition.global_phase
    qubit_map = dict(zip(decomposition.qubits, qubits, strict=True))
    for child in decomposition.data:
        _append_flattened(child, [qubit_map[qubit] for qubit in child.qubits], out)


def _decompose_annotated_operation(operation: AnnotatedOperation) -> QuantumCircuit:
    """Return a circuit for `operation` with its modifiers applied.

    Controls commute with inverses and powers, so they are applied last.
    """
    base, modifiers = operation.base_op, operation.modifiers
    while isinstance(base, AnnotatedOperation):
        base, modifiers = base.base_op, [*base.modifiers, *modifiers]
    powers, n_controls, control_state = [], 0, 0
    for modifier in modifiers:
        if isinstance(modifier, ControlModifier):
            n_controls += modifier.num_ctrl_qubits
            control_state = control_state << modifier.num_ctrl_qubits | modifier.ctrl_state
        else:
            powers.append(-1 if isinstance(modifier, InverseModifier) else modifier.power)
    circuit = _build_power_circuit(base, powers)
    return _build_controlled_circuit(circuit, n_controls, control_state) if n_controls else circuit


def _build_power_circuit(base: Any, powers: Sequence[float]) -> QuantumCircuit:
    """Return a circuit for the operation `base`, raised to each of `powers` in order."""
    circuit = QuantumCircuit(base.num_qubits)
    _append_flattened(CircuitInstruction(base, circuit.qubits), circuit.qubits, circuit)
    fits_in_matrix = base.num_qubits <= MAX_DENSE_EVOLUTION_QUBITS
    if all(power % 1 == 0 for power in powers):
        exponent = math.prod(map(int, powers))
        is_large_power = abs(exponent) > _MAX_REPEAT_COUNT
        if is_large_power and isinstance(base, PauliEvolutionGate):
            return build_pauli_evolution(get_evolution_operator(base), exponent * base.time)
        if not (is_large_power and fits_in_matrix) or circuit.parameters:
            return _repeat_circuit(circuit.inverse() if exponent < 0 else circuit, abs(exponent))
    if not fits_in_matrix:
        raise ResourceError(
            f"A fractional power needs the gate's matrix, which is limited to {MAX_DENSE_EVOLUTION_QUBITS} qubits, and "
            f"{base.name!r} has {base.num_qubits}."
        )
    if circuit.parameters:
        return build_evolution_power(*_extract_hamiltonian_and_time(base), powers)
    matrix = Operator(circuit)
    for power in powers:
        matrix = matrix.power(int(power) if power % 1 == 0 else power, assume_unitary=True)
    return build_matrix_circuit(matrix.data)


def _repeat_circuit(circuit: QuantumCircuit, count: int) -> QuantumCircuit:
    """Return `circuit` repeated `count` times. Raise ResourceError if that exceeds `_MAX_REPEATED_GATES`."""
    if count > 1 and (n_gates := count * len(circuit.data)) > _MAX_REPEATED_GATES:
        raise ResourceError(
            f"A power of {count:,} would make {n_gates:,} gates, and the limit is {_MAX_REPEATED_GATES:,}. "
            "Scale the gate's angles instead."
        )
    repeated = QuantumCircuit(circuit.num_qubits)
    for _ in range(count):
        repeated.compose(circuit, inplace=True)
    return repeated


def _extract_hamiltonian_and_time(gate: Any) -> tuple[NDArray[Any], Any]:
    """Return (H, t) such that `gate` is exp(-i t H). Raise ValueError if it is not one rotation or evolution."""
    if isinstance(gate, PauliEvolutionGate):
        return get_evolution_operator(gate).to_matrix(), gate.time
    if isinstance(gate, HamiltonianGate):
        return gate.params[0], gate.params[1]
    if CircuitInstruction(gate).is_standard_gate() and len(gate.params) == 1:
        return 1j * logm(gate.base_class(1.0).to_matrix()), gate.params[0]
    raise ValueError(
        f"A fractional power of {gate.name!r} has no formula in its parameters. That is possible only for one "
        "rotation or evolution: scale the angles instead, or bind them first."
    )


def _build_controlled_circuit(circuit: QuantumCircuit, n_controls: int, control_state: int) -> QuantumCircuit:
    """Return `circuit` controlled on `n_controls` new lowest qubits being in `control_state`.

    Qiskit decomposes a matrix gate before it adds controls, which is slow and accurate only to about 1e-5. Such a gate
    is therefore embedded in a block-diagonal matrix instead.
    """

    def is_controlled_as_matrix(instruction: CircuitInstruction) -> bool:
        width = len(instruction.qubits)
        fits_in_matrix = width + n_controls <= MAX_MATRIX_QUBITS
        return not instruction.is_standard_gate() and (width > _SMALL_MATRIX_QUBITS or (width > 1 and fits_in_matrix))

    def is_directive(instruction: CircuitInstruction) -> bool:
        return instruction.name in ("barrier", "delay")

    def append_controlled(subcircuit: QuantumCircuit) -> None:
        is_single = (
            len(subcircuit.data) == 1
            and list(subcircuit.data[0].qubits) == subcircuit.qubits
            and subcircuit.global_phase == 0
        )
        gate = subcircuit.data[0].operation if is_single else subcircuit.copy("target").to_gate()
        out.compose(
            _synthesize_operation(AnnotatedOperation(gate, ControlModifier(n_controls, control_state))), inplace=True
        )

    out, phase = QuantumCircuit(n_controls + circuit.num_qubits), circuit.global_phase
    for are_separate, group in groupby(circuit.data, lambda item: is_directive(item) or is_controlled_as_matrix(item)):
        if not are_separate:
            append_controlled(QuantumCircuit.from_instructions(group, qubits=circuit.qubits, global_phase=phase))
            phase = 0
            continue
        for instruction in group:
            targets = [n_controls + circuit.find_bit(qubit).index for qubit in instruction.qubits]
            if is_directive(instruction):
                out.append(instruction.operation, targets)
                continue
            _check_matrix_size(n_controls + len(instruction.qubits))
            blocks = [np.eye(1 << len(instruction.qubits))] * (1 << n_controls)
            blocks[control_state] = instruction.operation.to_matrix()
            out.append(UnitaryGate(block_diag(*blocks), check_input=False), [*targets, *range(n_controls)])
    if phase != 0:
        append_controlled(QuantumCircuit(circuit.qubits, global_phase=phase))
    return out
