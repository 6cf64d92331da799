"""The smallest subspace that contains given vectors and is invariant under given linear maps, in floating point.

Normalising a small residual magnifies its rounding errors, so large residuals are always added first. The residuals of
linearly dependent vectors measure the accumulated error, and a residual is significant only far above that.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsm
from scipy.linalg.lapack import dpotrf, dpstrf

from ketlearn.arrays import Floats, Integers

TOLERANCE = 1e-11
_LARGE_RESIDUAL_NORM = 0.05
_ERROR_MARGIN = 1000
# A result is unreliable if residuals as large as this were dropped, or as small as this were added.
_UNRELIABLE_NORM = 1e-5
_BATCH_ROW_COUNT = 384
_MAX_SKETCHED_CODIMENSION = 64


class BlockMaps(NamedTuple):
    """Linear maps of norm about 1, on a space that is a direct sum of blocks."""

    apply: Callable[[int, int, Floats], Floats]
    """A function from (map index, block index, row vectors) to their images. Later images may have more columns."""
    targets: Integers
    """For each (map, block), the index of the block that contains the images, or -1 if they are zero."""
    sizes: Sequence[float]
    """Each block's dimension, or infinity."""


def _pad_columns(rows: Floats, width: int) -> Floats:
    """Return `rows`, padded on the right with zero columns to at least `width` columns."""
    return rows if rows.shape[1] >= width else np.pad(rows, ((0, 0), (0, width - rows.shape[1])))


def _compute_row_norms(rows: Floats) -> Floats:
    """Return the Euclidean norm of each of `rows`."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _solve_lower_triangular(lower: Floats, rows: Floats) -> Floats:
    """Return inverse(`lower`) @ `rows`, for a lower triangular matrix `lower`."""
    return dtrsm(1.0, lower, rows.T, side=1, lower=1, trans_a=1).T


class _BlockBasis:
    """A growing orthonormal basis within one block of dimension `size`."""

    def __init__(self, size: float) -> None:
        self.size, self.dim = size, 0
        self._rows = np.empty((0, 0))
        self.pending: deque[tuple[int, int, int, int]] = deque()
        """The (map, source block, start, stop) of the basis vectors whose images are still to be tested."""
        self.deferred: list[Floats] = []
        """Significant residuals that were too small to add yet."""

    @property
    def basis(self) -> Floats:
        """The (dim, width) orthonormal rows found so far."""
        return self._rows[: self.dim]

    def compute_residuals(self, batches: Sequence[Floats]) -> Floats:
        """Stack the row vectors in `batches`, and return their components orthogonal to the basis."""
        width = max(self._rows.shape[1], *(batch.shape[1] for batch in batches))
        rows = np.vstack([_pad_columns(batch, width) for batch in batches])
        self._rows = _pad_columns(self._rows, width)
        rows -= rows @ self.basis.T @ self.basis
        return rows

    def add_residuals(self, rows: Floats, min_norm: float) -> Floats:
        """Add to the basis the residuals `rows` that pivoted Cholesky finds independent above `min_norm`.

        Return the components of the other rows that are orthogonal to the extended basis.
        """
        gram = rows @ rows.T
        if gram.diagonal().max(initial=0.0) <= min_norm**2:
            return rows
        lower, order, rank, _ = dpstrf(gram, tol=min_norm**2, lower=1)
        rank = int(min(rank, self.size - self.dim))
        new_rows = _solve_lower_triangular(lower[:rank, :rank], rows[order[:rank] - 1])
        new_rows -= new_rows @ self.basis.T @ self.basis
        new_rows = _solve_lower_triangular(dpotrf(new_rows @ new_rows.T, lower=1)[0], new_rows)
        if self.dim + rank > len(self._rows):
            buffer = np.empty((int(min(self.size, 2 * (self.dim + rank))), new_rows.shape[1]))
            buffer[: self.dim] = self.basis
            self._rows = buffer
        self._rows[self.dim : self.dim + rank] = new_rows
        self.dim += rank
        remaining = rows[order[rank:] - 1]
        return remaining - remaining @ new_rows.T @ new_rows


class _SpanSearch:
    """The state of the search for an invariant subspace: each block's basis, and the rounding error so far."""

    def __init__(self, maps: BlockMaps) -> None:
        self._maps, self._rng = maps, np.random.default_rng(0)
        self.blocks = [_BlockBasis(size) for size in maps.sizes]
        self._observed_error = self._expected_error = float(np.finfo(float).eps)
        self.is_unreliable = False

    def _select_significant(self, rows: Floats) -> Floats:
        """Return the `rows` whose norms are far above the rounding error, and update that error from the others."""
        norms = _compute_row_norms(rows)
        is_significant = norms > max(
            TOLERANCE, _ERROR_MARGIN * self._observed_error, _ERROR_MARGIN * self._expected_error
        )
        self._observed_error = norms[~is_significant].max(initial=self._observed_error)
        self.is_unreliable |= _ERROR_MARGIN * max(self._observed_error, self._expected_error) > _UNRELIABLE_NORM
        return rows[is_significant]

    def _compute_images(self, map_index: int, block_index: int, start: int, stop: int) -> Floats:
        """Return the images under map `map_index` of the basis vectors `start` to `stop` of block `block_index`."""
        return self._maps.apply(map_index, block_index, self.blocks[block_index].basis[start:stop])

    def _pop_candidates(self, block: _BlockBasis) -> list[Floats]:
        """Remove about one batch of entries from `block.pending`, and return the row vectors that they stand for.

        Each entry names a linear map and a range of basis vectors, whose images may extend `block`. If `block` is
        nearly full, all entries are removed, and random combinations of their images are returned.
        """
        codimension = block.size - block.dim
        if codimension <= _MAX_SKETCHED_CODIMENSION and block.dim > _BATCH_ROW_COUNT:
            # So few directions are missing that a few random combinations of all the images span them.
            mixtures = np.zeros((int(codimension) + 8, block.basis.shape[1]))
            for images in (self._compute_images(*task) for task in block.pending):
                mixtures += self._rng.normal(0, len(images) ** -0.5, (len(mixtures), len(images))) @ images
            block.pending.clear()
            return [mixtures]
        batches: list[Floats] = []
        while block.pending and sum(map(len, batches)) < _BATCH_ROW_COUNT:
            batches.append(self._compute_images(*block.pending.popleft()))
        return batches

    def extend_block(self, block_index: int, residuals: Floats, min_norm: float) -> None:
        """Extend the basis of block `block_index` by the `residuals`, which are row vectors orthogonal to it.

        Residuals whose norm is below `min_norm` are deferred, or dropped if they are at rounding level. The images of
        the new basis vectors under each map are queued for testing.
        """
        block = self.blocks[block_index]
        old_dim = block.dim
        remaining = self._select_significant(block.add_residuals(self._select_significant(residuals), min_norm))
        if len(remaining):
            block.deferred.append(remaining)
        for map_index, target in enumerate(self._maps.targets[:, block_index].tolist()):
            if target >= 0 and block.dim > old_dim:
                self.blocks[target].pending.append((map_index, block_index, old_dim, block.dim))

    def run_round(self) -> bool:
        """Extend the subspace by one round of candidate vectors, and return False if no candidates were left.

        The candidates are the queued images of basis vectors or, if there are none, the largest deferred residuals.
        """
        unfilled = [(index, block) for index, block in enumerate(self.blocks) if block.dim < block.size]
        if active := [(index, block) for index, block in unfilled if block.pending]:
            for index, block in active:
                self.extend_block(index, block.compute_residuals(self._pop_candidates(block)), _LARGE_RESIDUAL_NORM)
            return True
        deferred = {
            index: self._select_significant(b.compute_residuals(b.deferred)) for index, b in unfilled if b.deferred
        }
        max_norm = max((_compute_row_norms(rows).max(initial=0.0) for rows in deferred.values()), default=0.0)
        if not max_norm:
            return False
        error = self._observed_error
        for index, rows in deferred.items():
            order = np.argsort(-_compute_row_norms(rows))
            self.blocks[index].deferred = [rows[order[_BATCH_ROW_COUNT:]]]
            self.extend_block(index, rows[order[:_BATCH_ROW_COUNT]], max_norm / 8)
        self._expected_error = max(self._expected_error, error * _LARGE_RESIDUAL_NORM / max_norm)
        self.is_unreliable |= max_norm < _UNRELIABLE_NORM
        return True


def compute_invariant_span(
    seeds: Sequence[tuple[int, Floats]],
    maps: BlockMaps,
    should_stop: Callable[[int, int], bool] = lambda dim, entry_count: False,
) -> tuple[list[Floats], bool]:
    """Return each block's orthonormal rows of the smallest subspace that contains `seeds` and that `maps` preserve.

    `seeds` are pairs of a block index and unit row vectors. `should_stop(dimension, stored entry count)` ends the
    search early. The second result is true if the subspace is certainly complete.
    """
    search = _SpanSearch(maps)
    blocks = search.blocks
    for index, rows in seeds:
        if blocks[index].size:
            search.extend_block(index, blocks[index].compute_residuals([rows]), _LARGE_RESIDUAL_NORM)
    while not (is_stopped := should_stop(sum(b.dim for b in blocks), sum(b.basis.size for b in blocks))):
        if search.is_unreliable or not search.run_round():
            break
    return [block.basis for block in blocks], not (is_stopped or search.is_unreliable)
