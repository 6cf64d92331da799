"""Exact circuits for exponentials of Hermitian operators, whose time may be a parameter."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import ParameterExpression, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.quantum_info import SparseObservable, SparsePauliOp
from qiskit.synthesis import LieTrotter

from ketlearn.arrays import Floats
from ketlearn.runtime import interruptible_linalg

ATOMIC_GATE_LABEL = "one_gate"
"""The name of a circuit that only implements one gate's matrix. Noise is applied once, after the entire circuit.
A saved gate stores this name as its label."""
MAX_DENSE_EVOLUTION_QUBITS = 10
# An operator whose coefficients are all below this is rescaled, since Qiskit rounds tiny coefficients to zero.
_SMALL_COEFFICIENT = 2.0**-10
_DEGENERACY_TOLERANCE = 1e-12
# Euler angles have singular points. Rotating the frame by this angle moves them away from the axes and from zero.
_FRAME_ANGLE = 1.2345678


def get_evolution_operator(gate: PauliEvolutionGate) -> SparsePauliOp:
    """Return the Hamiltonian of `gate` as one SparsePauliOp."""
    parts = gate.operator if isinstance(gate.operator, list) else [gate.operator]
    return SparsePauliOp.sum(
        [SparsePauliOp.from_sparse_observable(p) if isinstance(p, SparseObservable) else p for p in parts]
    )


def has_commuting_terms(operator: SparsePauliOp) -> bool:
    """Return whether all Pauli strings of `operator` commute. Raise ValueError for a complex or non-finite coefficient.

    It suffices to test a basis of the group that the strings generate, which has at most 2 * n_qubits elements.
    """
    if np.iscomplex(operator.coeffs).any() or not np.isfinite(operator.coeffs).all():
        raise ValueError(f"An evolution's coefficients must be finite real numbers, not {operator.coeffs}.")
    basis: dict[int, int] = {}
    for row in np.packbits(np.hstack([operator.paulis.x, operator.paulis.z]), axis=1, bitorder="little"):
        bits = int.from_bytes(row.tobytes(), "little")
        while bits.bit_length() in basis:
            bits ^= basis[bits.bit_length()]
        if bits:
            basis[bits.bit_length()] = bits
    n = operator.num_qubits
    return not any((a >> n & b ^ b >> n & a).bit_count() % 2 for a, b in combinations(basis.values(), 2))


def build_pauli_evolution(operator: SparsePauliOp, time: Any) -> QuantumCircuit:
    """Return an exact circuit for exp(-i time operator).

    The definition of `PauliEvolutionGate` is only a product formula, whereas `Statevector` uses the exact exponential.
    """
    if has_commuting_terms(operator):
        return _build_commuting_evolution(operator, time)
    if operator.num_qubits > MAX_DENSE_EVOLUTION_QUBITS:
        raise ValueError(
            f"A PauliEvolutionGate whose terms do not commute can be controlled or raised to a power on "
            f"up to {MAX_DENSE_EVOLUTION_QUBITS} qubits, and this one has {operator.num_qubits}. To run its product "
            "formula instead, call decompose() on the circuit."
        )
    return build_matrix_evolution(operator.to_matrix(), time)


def build_matrix_evolution(hamiltonian: NDArray[Any], time: Any) -> QuantumCircuit:
    """Return a circuit for exp(-i time hamiltonian): commuting rotations, conjugated by the eigenbasis."""
    energies, basis = _diagonalize_hamiltonian(hamiltonian)
    return _build_evolution_in_basis(basis, [(energies, time)])


def build_evolution_power(hamiltonian: NDArray[Any], time: Any, powers: Sequence[float]) -> QuantumCircuit:
    """Return a circuit for exp(-i time hamiltonian), raised to each of `powers` in order. A fractional power takes the
    principal branch.
    """
    energies, basis = _diagonalize_hamiltonian(hamiltonian)
    tolerance = _DEGENERACY_TOLERANCE * np.abs(energies).max()
    levels = np.cumsum(np.diff(energies, prepend=energies[0]) > tolerance)
    phases = []
    for level_mask in (levels == level for level in range(levels[-1] + 1)):
        if abs(energy := float(energies[level_mask].mean())) > tolerance:
            phase = _multiply_time(energy, time)
            for power in powers:
                phase = power * (phase if power % 1 == 0 else 2 * np.arctan(np.tan(phase / 2)))
            phases.append((level_mask.astype(float), phase))
    return _build_evolution_in_basis(basis, phases)


def build_vector_rotation(vector: Sequence[Any]) -> QuantumCircuit:
    """Return a circuit for exp(-i (vector . sigma) / 2), where `vector` contains parameters.

    The rotation's quaternion is converted to Euler angles.
    """
    circuit = QuantumCircuit(1, name=ATOMIC_GATE_LABEL)
    nonzero_components = [
        (axis, v) for axis, v in zip("xyz", vector, strict=True) if isinstance(v, ParameterExpression) or v
    ]
    if len(nonzero_components) == 1:
        getattr(circuit, f"r{nonzero_components[0][0]}")(nonzero_components[0][1], 0)
        return circuit
    # The offset keeps sin(r) / r defined at r = 0, and is below the rounding error.
    length = (sum(_prevent_simplification(1e6 * v) ** 2 for v in vector) + 1e-6) ** 0.5 / 1e6
    w, sinc = np.cos(length / 2), _prevent_simplification(np.sin(length / 2) / length)
    x, y, z = (v * sinc for v in vector)
    cosine, sine = math.cos(_FRAME_ANGLE / 2), math.sin(_FRAME_ANGLE / 2)
    w, x, y, z = map(
        _prevent_simplification,
        (cosine * w + sine * y, cosine * x - sine * z, cosine * y - sine * w, cosine * z + sine * x),
    )
    half_sum, half_difference = np.arctan(z / w), np.arctan(-x / y)
    # The arctangents determine each pair only up to sign, so the lengths of the pairs are signed.
    wz_length, xy_length = w / np.cos(half_sum), y / np.cos(half_difference)
    circuit.rz(half_sum - half_difference, 0)
    circuit.ry(4 * np.arctan(_prevent_simplification(xy_length) / _prevent_simplification(1 + wz_length)), 0)
    circuit.rz(half_sum + half_difference, 0)
    circuit.ry(_FRAME_ANGLE, 0)
    return circuit


def _diagonalize_hamiltonian(hamiltonian: NDArray[Any]) -> tuple[Floats, NDArray[Any]]:
    """Return the eigenvalues and eigenvectors of `hamiltonian`.

    Raise ValueError above `MAX_DENSE_EVOLUTION_QUBITS` qubits.
    """
    if len(hamiltonian) > 1 << MAX_DENSE_EVOLUTION_QUBITS:
        raise ValueError(
            f"An evolution under a matrix is exact up to {MAX_DENSE_EVOLUTION_QUBITS} qubits, and this one has "
            f"{len(hamiltonian).bit_length() - 1}. Split it into smaller gates."
        )
    energies, basis = interruptible_linalg.eigh(hamiltonian)
    return energies, basis


def _build_evolution_in_basis(basis: NDArray[Any], phases: Sequence[tuple[Floats, Any]]) -> QuantumCircuit:
    """Return a circuit for B D B^dagger, where B is `basis`.

    D is the product of exp(-i time diag(energies)) over the (energies, time) pairs in `phases`.
    """
    circuit = QuantumCircuit(len(basis).bit_length() - 1, name=ATOMIC_GATE_LABEL)
    circuit.unitary(basis.conj().T, circuit.qubits)
    for energies, time in phases:
        scale = _compute_rescaling_factor(energies)
        diagonal = SparsePauliOp.from_operator(np.diag(energies / scale), atol=1e-15, rtol=0)
        circuit.compose(_build_commuting_evolution(diagonal, _multiply_time(scale, time)), inplace=True)
    circuit.unitary(basis, circuit.qubits)
    return circuit


def _compute_rescaling_factor(coefficients: NDArray[Any]) -> float:
    """Return the largest magnitude in `coefficients` if it is nonzero and below `_SMALL_COEFFICIENT`, else 1."""
    largest = float(np.abs(coefficients).max(initial=0.0))
    return largest if 0 < largest < _SMALL_COEFFICIENT else 1.0


def _multiply_time(factor: float, time: Any) -> Any:
    """Return `factor * time`. Qiskit simplifies 1e-24 * x to 1e-24, so a small `factor` is applied in several steps."""
    if abs(factor) >= _SMALL_COEFFICIENT or not isinstance(time, ParameterExpression):
        return time if factor == 1 else factor * time
    n_steps = math.ceil(math.log(abs(factor), 1e-9))
    for _ in range(n_steps):
        time = _prevent_simplification(abs(factor) ** (1 / n_steps) * time)
    return time if factor > 0 else -time


def _prevent_simplification(value: Any) -> Any:
    """Return an expression equal to `value`, that Qiskit neither expands nor merges with an outer factor."""
    return value**1.0


def _build_commuting_evolution(operator: SparsePauliOp, time: Any) -> QuantumCircuit:
    """Return a circuit for exp(-i time operator), where all terms of `operator` commute."""
    scale = _compute_rescaling_factor(operator.coeffs)
    return LieTrotter().synthesize(PauliEvolutionGate(operator / scale, _multiply_time(scale, time)))
