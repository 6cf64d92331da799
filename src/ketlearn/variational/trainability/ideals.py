"""Split a compact Lie algebra into its centre and its simple ideals, from the generators' adjoint matrices."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array, vstack
from scipy.sparse.csgraph import connected_components

from ketlearn.arrays import Floats
from ketlearn.errors import ResourceError
from ketlearn.runtime import interruptible_linalg

MAX_SPLIT_DIM = 4500
_MIXING_ROUNDS = 8


def require_splittable(dim: int) -> None:
    """Raise ResourceError if an algebra of dimension `dim` is too large to split into ideals."""
    if dim > MAX_SPLIT_DIM:
        raise ResourceError(
            f"Splitting an algebra of dimension {dim:,} into ideals takes time cubic in that; the limit is "
            f"{MAX_SPLIT_DIM:,}. Use fewer qubits, or restrict() it to the state's subspace."
        )


def split_algebra(adjoints: Sequence[Any]) -> list[Floats]:
    """Return orthonormal rows for each simple ideal, and one row for each direction of the centre.

    Products of the generators' adjoint matrices `adjoints` act on each ideal separately, and irreducibly. So each
    eigenvector of a random symmetric product lies in one ideal, and another random product connects those that share an
    ideal.
    """
    rng, identity = np.random.default_rng(0), np.eye(adjoints[0].shape[0])

    def draw_rotation() -> Floats:
        mixed = identity + sum(rng.normal() * adjoint for adjoint in adjoints) * (3 / len(adjoints) ** 0.5)
        return interruptible_linalg.solve(mixed, mixed.T)

    first, second = (interruptible_linalg.matmul(draw_rotation(), draw_rotation()) for _ in range(2))
    for _ in range(_MIXING_ROUNDS):
        first, second = second, interruptible_linalg.matmul(first, second)
    mixed = first + 0.7 * second
    vectors = interruptible_linalg.eigh(mixed + mixed.T)[1]
    adjacency = (
        np.abs(reduce(interruptible_linalg.matmul, (vectors.T, first, first, second, vectors)))
        > 0.01 / len(identity) ** 0.5
    )
    n_parts, labels = connected_components(csr_array(adjacency), directed=False)
    return [vectors.T[labels == label] for label in range(n_parts)]


def split_string_algebra(adjoints: Sequence[csr_array]) -> list[csr_array]:
    """Return the result of `split_algebra` as sparse rows, for the `adjoints` of an algebra of Pauli strings.

    A connected set of strings is one ideal, unless two of them anticommute with the same generators.
    """
    identity = csr_array(eye_array(adjoints[0].shape[0]))
    n_parts, labels = connected_components(sum(abs(adjoint) for adjoint in adjoints), directed=False)
    anticommutation_bits = np.packbits([np.diff(adjoint.indptr) > 0 for adjoint in adjoints], axis=0).T
    parts = []
    for members in (np.flatnonzero(labels == label) for label in range(n_parts)):
        if len(np.unique(anticommutation_bits[members], axis=0)) == len(members):
            parts.append(identity[members])
            continue
        require_splittable(len(members))
        restricted = [part for adjoint in adjoints if (part := adjoint[members][:, members]).nnz]
        parts += [csr_array(rows) @ identity[members] for rows in split_algebra(restricted)]
    return parts


def separate_centre_from_ideals(parts: Sequence[Any], dim: int) -> tuple[csr_array, list[Any]]:
    """Return the centre's rows and the simple ideals, largest first, from the `parts` of an algebra of dimension `dim`.

    No simple algebra has dimension 1, so the one-row parts form the centre.
    """
    central = [csr_array(part) for part in parts if part.shape[0] == 1]
    simple = sorted((part for part in parts if part.shape[0] > 1), key=lambda part: -part.shape[0])
    return csr_array(vstack([csr_array((0, dim)), *central])), simple
