"""Estimates from classical shadows of random Pauli measurements (Huang, Kueng and Preskill, 2020)."""

from collections.abc import Sequence

import numpy as np

from ketlearn.arrays import PAULIS, Complexes, Floats
from ketlearn.circuits.batches import ShadowBatch
from ketlearn.circuits.program import Pauli

# Entry (axis, outcome) is the single-snapshot estimate of that axis. The factor 3 offsets the random choice of basis.
_OUTCOME_ESTIMATES = np.kron(np.eye(3), [3.0, -3.0])
_SNAPSHOTS = (np.eye(2) + np.einsum("ao,aij->oij", _OUTCOME_ESTIMATES, PAULIS[1:])) / 2


def estimate_expectations(batch: ShadowBatch, paulis: Sequence[Pauli]) -> Floats:
    """Return unbiased estimates of the expectation values of the Pauli strings `paulis`, from the classical shadows in
    `batch`, with shape (n_rows, n_paulis). Sampling error can put them outside [-1, 1].
    """
    outcomes = np.ascontiguousarray(batch.rows.transpose(2, 0, 1))
    out = np.empty((len(batch.rows), len(paulis)))
    for column, pauli in enumerate(paulis):
        product = np.ones(batch.rows.shape[:2])
        for qubit, axis in zip(*pauli, strict=True):
            product *= _OUTCOME_ESTIMATES["XYZ".index(axis)][outcomes[qubit]]
        out[:, column] = product.mean(axis=1)
    return out


def estimate_densities(batch: ShadowBatch) -> Complexes:
    """Return an unbiased estimate of the density matrix of each classical shadow in `batch`: Hermitian, of trace 1, but
    not necessarily positive.
    """

    def build_snapshot_matrices(outcomes: np.ndarray) -> Complexes:
        matrices = np.ones((len(outcomes), 1, 1), complex)
        for column in outcomes.T:
            matrices = np.einsum("sij,skl->sikjl", _SNAPSHOTS[column], matrices)
            matrices = matrices.reshape(len(outcomes), 2 * matrices.shape[2], -1)
        return matrices

    # A mean of Kronecker products is one matrix product between the two halves of the register.
    half, size = batch.n_qubits // 2, 2**batch.n_qubits
    out = np.empty((len(batch.rows), size, size), complex)
    for matrix, outcomes in zip(out, batch.rows, strict=True):
        total = np.tensordot(
            build_snapshot_matrices(outcomes[:, half:]), build_snapshot_matrices(outcomes[:, :half]), (0, 0)
        )
        matrix[:] = total.transpose(0, 2, 1, 3).reshape(size, size) / len(outcomes)
    return out
