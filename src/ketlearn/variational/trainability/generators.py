"""Decompose a circuit into a fixed preparation, then exponentials of generators, then a Clifford."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from qiskit.circuit import QuantumCircuit
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Clifford, SparsePauliOp
from scipy.linalg import schur

from ketlearn.circuits.program import Gate, Program, decode_square_matrix


class GeneratorDecomposition(NamedTuple):
    """A circuit and its observable, with every Clifford gate commuted to the end and absorbed."""

    preparation: Program
    """The fixed gates that precede every parametrised gate on their qubits."""
    generators: list[tuple[int, SparsePauliOp]]
    """(weight, H) for each exp(-i weight H), in order. Any other gate has weight -1, and counts as if it were free."""
    observable: SparsePauliOp
    """The observable, conjugated by the final Clifford."""


def _to_clifford(gate: Gate, angle: float) -> Clifford | None:
    """Return the fixed `gate` as a Clifford, or None if it is not one. `angle` is its angle if it is a rotation."""
    if gate.name == "unitary":
        try:
            return Clifford.from_matrix(decode_square_matrix(gate.unitary, complex))
        except QiskitError:
            return None
    circuit = QuantumCircuit(len(gate.qubits))
    if gate.name != "rotation":
        getattr(circuit, gate.name)(*circuit.qubits)
        return Clifford(circuit)
    if abs(math.remainder(angle, math.pi / 2)) > 1e-12:
        return None
    pauli = SparsePauliOp(gate.axes[::-1]).to_matrix()
    return Clifford.from_matrix(math.cos(angle / 2) * np.eye(len(pauli)) - 1j * math.sin(angle / 2) * pauli)


def _compute_gate_generator(gate: Gate, program: Program) -> SparsePauliOp:
    """Return a Hermitian generator of `gate` on the qubits of `program`: half its Pauli string, or its logarithm."""
    if gate.name == "rotation":
        return SparsePauliOp.from_sparse_list([(gate.axes, gate.qubits, 0.5)], program.n_qubits)
    diagonal, vectors = schur(decode_square_matrix(gate.unitary, complex), output="complex")
    logarithm = SparsePauliOp.from_operator(vectors * np.angle(np.diag(diagonal)) @ vectors.conj().T)
    return logarithm.apply_layout(list(gate.qubits), program.n_qubits)


def _conjugate_by_frame(operator: SparsePauliOp, frame: Clifford | None) -> SparsePauliOp:
    """Return `operator` conjugated by the Clifford `frame`, in the Heisenberg picture. None is the identity."""
    return operator if frame is None else SparsePauliOp(operator.paulis.evolve(frame), operator.coeffs)


def _is_commuting_pair(first: SparsePauliOp, second: SparsePauliOp) -> bool:
    """Return whether the operators `first` and `second` commute, either string by string or as sums."""
    symplectic = first.paulis.x @ second.paulis.z.T.astype(int) + first.paulis.z @ second.paulis.x.T.astype(int)
    if not (symplectic % 2).any():
        return True
    return len(second) > 1 and not (first @ second - second @ first).simplify().coeffs.any()


def _merge_generators(generators: list[tuple[int, SparsePauliOp]]) -> list[tuple[int, SparsePauliOp]]:
    """Return the (weight index, generator) pairs with the generators of one weight summed where they commute.

    A generator is added to the previous one with the same weight index if it commutes with that one and all in
    between. A weight index of -1 is never merged.
    """
    merged: list[tuple[int, SparsePauliOp]] = []
    latest: dict[int, int] = {}
    for weight, generator in generators:
        index = latest.get(weight, -1) if weight >= 0 else -1
        if index >= 0 and all(_is_commuting_pair(other, generator) for _, other in reversed(merged[index:])):
            merged[index] = weight, merged[index][1] + generator
        else:
            latest[weight] = len(merged)
            merged.append((weight, generator))
    return merged


def decompose_into_generators(program: Program, observable: SparsePauliOp) -> GeneratorDecomposition:
    """Rewrite the circuit `program` as fixed preparation gates followed by rotations exp(-i weight H).

    Clifford gates are commuted to the end and absorbed into `observable`. `program` must have no data inputs.
    """
    point, slot_weights = np.random.default_rng(0).uniform(0.1, 0.9, program.n_weights), program.angles.weights_by_slot
    angles, derivatives = (
        program.angles.gather_values(method(np.empty((1, 0)), point))[:, 0]
        for method in (program.angles.evaluate, program.angles.compute_derivatives)
    )
    preparation, generators, frame = [], [], None
    started: set[int] = set()
    cliffords: dict[tuple[str, str, int], Clifford | None] = {}
    program.require_gates("This analysis")
    for gate in program.gates:
        weights = slot_weights[gate.slot] if gate.name == "rotation" else ()
        if not weights and started.isdisjoint(gate.qubits):
            preparation.append(gate)
            continue
        started.update(gate.qubits)
        if not weights:
            if (key := (gate.name, gate.axes, gate.slot)) not in cliffords:
                cliffords[key] = _to_clifford(gate, angles[gate.slot] if gate.name == "rotation" else 0.0)
            if cliffords[key] is not None:
                frame = (frame or Clifford(QuantumCircuit(program.n_qubits))).compose(cliffords[key], gate.qubits)
                continue
        generator = _conjugate_by_frame(_compute_gate_generator(gate, program), frame)
        if len(weights) == 1 and math.isclose(angles[gate.slot], derivatives[gate.slot] * point[weights[0]]):
            generators.append((weights[0], float(derivatives[gate.slot]) * generator))
        else:
            generators.append((-1, generator))
    fixed = replace(program, gates=tuple(preparation), sources=())
    return GeneratorDecomposition(fixed, _merge_generators(generators), _conjugate_by_frame(observable, frame))
