"""The invariant subspace of `spans` in exact arithmetic, for rational maps on which rounding errors grow too large.

Row reduction modulo a prime cannot overcount. Its basis is then converted back to fractions and checked in floating
point, which rules out an undercount.
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from itertools import chain
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils import gen_batches

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime import interruptible_linalg
from ketlearn.variational.trainability.spans import BlockMaps

Residues = Integers
BlockSplitter = Callable[[Any, Sequence[csr_array]], tuple[list[tuple[int, Floats]], BlockMaps, list[Any]]]
"""From seeds and matrices to the same problem in blocks, and each block's coordinates."""

# Sums of _MAX_COORDINATE_COUNT products of residues are exact in a float.
_PRIME = 1_000_003
_MAX_COORDINATE_COUNT = 9000
_BATCH_ROW_COUNT = 48
_MAX_DENOMINATOR = 10_000


def _to_residues(values: Floats) -> Residues | None:
    """Return `values`, divided by their largest magnitude, modulo `_PRIME`; or None unless all are simple fractions."""
    distinct, inverse = np.unique(values / (np.abs(values).max(initial=0.0) or 1.0), return_inverse=True)
    fractions = [Fraction(value).limit_denominator(_MAX_DENOMINATOR) for value in distinct]
    if np.abs(np.array(fractions, float) - distinct).max(initial=0.0) > 1e-13:
        return None
    return np.array([f.numerator * pow(f.denominator, -1, _PRIME) % _PRIME for f in fractions], np.int64)[inverse]


def _reconstruct_rational(residue: int) -> float:
    """Return the simplest fraction congruent to `residue` modulo `_PRIME`, by the extended Euclidean algorithm."""
    previous, current = (_PRIME, 0), (residue, 1)
    while 2 * current[0] ** 2 > _PRIME:
        quotient = previous[0] // current[0]
        previous, current = current, (previous[0] - quotient * current[0], previous[1] - quotient * current[1])
    return current[0] / current[1]


def _eliminate_pivots(rows: Residues, pivots: Sequence[int], reduced: Residues) -> None:
    """Subtract multiples of the `reduced` rows from `rows` in place, to zero the columns `pivots`."""
    factors = rows[:, pivots]
    changed, used = factors.any(axis=1), factors.any(axis=0)
    subtrahend = factors[changed][:, used].astype(float) @ reduced[used].astype(float)
    rows[changed] = (rows[changed] - subtrahend.astype(np.int64)) % _PRIME


def _extend_echelon_basis(basis: Residues, pivots: list[int], rows: Residues) -> Residues:
    """Add the independent parts of `rows` to the reduced echelon `basis` and its `pivots` in place, and return them."""
    old_rank, independent = len(pivots), []
    _eliminate_pivots(rows, pivots, basis[:old_rank])
    for k, row in enumerate(rows):
        if row.any():
            pivots.append(int(np.flatnonzero(row)[-1]))
            scaled = row * pow(int(row[pivots[-1]]), -1, _PRIME) % _PRIME
            _eliminate_pivots(rows, pivots[-1:], scaled[None])
            rows[k] = scaled
            independent.append(k)
    _eliminate_pivots(basis[:old_rank], pivots[old_rank:], rows[independent])
    basis[old_rank : len(pivots)] = rows[independent]
    return rows[independent]


def _compute_modular_span(seeds: Sequence[tuple[int, Any]], maps: BlockMaps, max_dim: int) -> list[Residues] | None:
    """Return each block's row-echelon basis, modulo `_PRIME`, of the closure of `seeds` under the linear `maps`.

    `seeds` are pairs of a block index and row vectors. Return None if the total dimension exceeds `max_dim`.
    """
    bases = [np.zeros((int(size), int(size)), np.int64) for size in maps.sizes]
    pivots: list[list[int]] = [[] for _ in bases]
    pending = {block: [rows] for block, rows in seeds}
    while pending:
        block = next(iter(pending))
        rows = np.vstack(pending.pop(block)).astype(np.int64) % _PRIME
        for row_slice in gen_batches(len(rows), _BATCH_ROW_COUNT):
            if len(pivots[block]) == len(bases[block]):
                break
            new_rows = _extend_echelon_basis(bases[block], pivots[block], rows[row_slice])
            if len(new_rows):
                for k in np.flatnonzero(maps.targets[:, block] >= 0).tolist():
                    images = maps.apply(k, block, new_rows.astype(float))
                    pending.setdefault(int(maps.targets[k, block]), []).append(images)
        if sum(map(len, pivots)) > max_dim:
            return None
    return [basis[: len(block_pivots)] for basis, block_pivots in zip(bases, pivots, strict=True)]


def _to_orthonormal_rows(reduced: Residues, scales: Floats) -> Floats:
    """Convert the modular rows `reduced` to fractions, multiply their columns by `scales`, and orthonormalise them."""
    if len(reduced) in (0, len(scales)):
        return np.eye(len(reduced), len(scales))
    distinct, inverse = np.unique(reduced, return_inverse=True)
    return interruptible_linalg.qr(
        (np.array([_reconstruct_rational(residue) for residue in distinct.tolist()])[inverse] * scales).T
    ).Q.T


def compute_exact_span(
    seeds: Floats, maps: Sequence[csr_array], scales: Floats, max_dim: int, split_into_blocks: BlockSplitter
) -> list[tuple[Floats, Any]] | None:
    """Return each block's orthonormal rows and coordinate indices for the span of `seeds` under `maps`.

    The coordinates divided by `scales` must be rational. Return None if they are not, if there are too many, if the
    dimension exceeds `max_dim`, or if the floating-point check fails.
    """
    if len(scales) > _MAX_COORDINATE_COUNT:
        return None
    seed_residues, matrices = [_to_residues(seed / scales) for seed in seeds], []
    for matrix in (m.tocoo() for m in maps):
        entries = _to_residues(matrix.data * scales[matrix.col] / scales[matrix.row])
        if entries is None or any(residues is None for residues in seed_residues):
            return None
        matrices.append(csr_array((entries, (matrix.row, matrix.col)), shape=matrix.shape))
    block_seeds, graded, members = split_into_blocks(np.array(seed_residues), matrices)
    if (reduced := _compute_modular_span(block_seeds, graded, max_dim)) is None:
        return None
    blocks = [
        (_to_orthonormal_rows(rows, scales[coordinates]), coordinates)
        for rows, coordinates in zip(reduced, members, strict=True)
    ]

    def contains_rows(block: int, rows: Floats) -> bool:
        basis = blocks[block][0]
        return len(basis) == basis.shape[1] or np.abs(rows - rows @ basis.T @ basis).max(initial=0.0) < 1e-10

    images = (
        (target, (maps[k][members[target]][:, members[block]] @ blocks[block][0].T).T)
        for (k, block), target in np.ndenumerate(graded.targets)
        if target >= 0
    )
    parts: Iterable[tuple[Any, Any]] = chain(enumerate(seeds[:, coordinates] for coordinates in members), images)
    return blocks if all(contains_rows(*part) for part in parts) else None
