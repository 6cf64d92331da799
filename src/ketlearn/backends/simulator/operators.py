"""A generator's Hamiltonian and Lindbladian, as the Chebyshev propagator takes them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from qiskit.quantum_info import SparsePauliOp

from ketlearn.arrays import Floats
from ketlearn.circuits.program import Generator, Terms
from ketlearn.engine.evolution.pauli_sums import PauliSum, Pencil

_MAX_SPECTRUM_QUBITS = 9


def embed_operator(terms: Terms, qubits: Sequence[int], n_qubits: int) -> SparsePauliOp:
    """Return the sum of the Pauli `terms`, acting on `qubits` of a register of `n_qubits`."""
    return SparsePauliOp.from_list(terms).apply_layout(list(qubits), n_qubits)


def _to_pauli_sum(operator: SparsePauliOp) -> PauliSum:
    """Return `operator` as a `PauliSum`: the X and Z bit masks and the coefficient of each Pauli string."""
    qubit_masks = 1 << np.arange(operator.num_qubits)
    return PauliSum(operator.paulis.x @ qubit_masks, operator.paulis.z @ qubit_masks, operator.coeffs)


def _compute_eigenvalue_ranges(generator: Generator) -> Floats | None:
    """Return the (min, max) eigenvalues of the fixed Hamiltonian of `generator` and of each of its drives.

    Return None if they act on more than _MAX_SPECTRUM_QUBITS qubits. Tighter bounds shorten every Chebyshev series.
    """
    if len(generator.fixed[0][0]) > _MAX_SPECTRUM_QUBITS:
        return None
    matrices = (SparsePauliOp.from_list(terms).to_matrix() for terms in (generator.fixed, *generator.drives))
    return np.array([np.linalg.eigvalsh(matrix if matrix.imag.any() else matrix.real)[[0, -1]] for matrix in matrices])


@lru_cache(maxsize=8)
def build_hamiltonian(generator: Generator, qubits: tuple[int, ...], n_qubits: int) -> Pencil:
    """Return the Hamiltonian of `generator` as a `Pencil`: its fixed part, and drives with variable amplitudes.

    The Hamiltonian acts on `qubits` of a state vector of `n_qubits`.
    """
    sums = [_to_pauli_sum(embed_operator(terms, qubits, n_qubits)) for terms in (generator.fixed, *generator.drives)]
    return Pencil(sums, n_qubits, _compute_eigenvalue_ranges(generator))


@lru_cache(maxsize=4)
def build_lindbladian(generator: Generator, qubits: tuple[int, ...], n_qubits: int) -> Pencil:
    """Return the operator K with d rho / dt = -i K rho, for `generator` on `qubits` of a register of `n_qubits`.

    The result is a `Pencil`: a fixed part, which includes the dissipation, and drives with variable amplitudes. K acts
    on density matrices that are flattened in row-major order.
    """
    identity = SparsePauliOp("I" * n_qubits)
    hamiltonians = [embed_operator(terms, qubits, n_qubits) for terms in (generator.fixed, *generator.drives)]
    sums = [(operator ^ identity) - (identity ^ operator.transpose()) for operator in hamiltonians]
    hermitian_bound = 0.0  # A bound on what the jumps add to the Hermitian part.
    for jump in (embed_operator(terms, qubits, n_qubits) for terms in generator.jumps):
        loss = (jump.adjoint() @ jump).simplify(atol=0, rtol=0) / 2
        dissipator = (jump ^ jump.conjugate()) - (loss ^ identity) - (identity ^ loss.transpose())
        sums[0] += 1j * dissipator
        hermitian_bound += np.abs(dissipator.coeffs.imag).sum()
    if (eigenvalue_ranges := _compute_eigenvalue_ranges(generator)) is not None:
        eigenvalue_ranges = np.diff(eigenvalue_ranges) * [-1, 1]
        eigenvalue_ranges[0] += -hermitian_bound, hermitian_bound
    return Pencil(
        [_to_pauli_sum(operator.simplify(atol=0, rtol=0)) for operator in sums], 2 * n_qubits, eigenvalue_ranges
    )
