"""Matrices of inner products between feature rows, tiled over threads and computed within a memory limit."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats
from ketlearn.runtime.blas import multiply_rows
from ketlearn.runtime.jit import jit_entry_point
from ketlearn.runtime.memory import require_memory
from ketlearn.runtime.simd import LANES, allocate_aligned, pad_to_lanes
from ketlearn.runtime.threads import Workers, raise_if_cancelled

_TILE_SIZE = 256
_TILE_BYTES = 16 * _TILE_SIZE**2
# With few tiles, the columns are split too. The split never depends on the thread count, so neither does rounding.
_MIN_TASKS = 8
_MIN_COLUMNS_PER_TASK = 2048
_MIN_FLOPS_PER_TASK = 1 << 24
# Ctrl-C is checked between BLAS calls.
_COLUMNS_PER_CALL = 1 << 15
# Rows that are used once are computed in panels of about this size, since larger panels are no faster.
_PANEL_BYTES = 1 << 26

# Measured seconds for one real multiply-add in a large matrix product.
PRODUCT_SECONDS = 2e-11


class FeatureBlock(NamedTuple):
    """A block of columns of a feature matrix, whose rows are computed on demand."""

    fill: Callable[[int, range, Floats], None]
    """fill(operand, rows, out) writes `rows` of the left (0) or right (1) operand, padded to a multiple of `step`."""
    n_columns: int
    """Counted in float64 numbers, or in pairs of float32."""
    workspace_bytes: int = 0
    """Bytes that each thread needs while filling."""
    copies: int = 1
    """The number of copies of the features that are in memory while they are combined."""
    step: int = LANES
    """Rows are computed this many at a time."""

    def pad_row_count(self, n_rows: int) -> int:
        """Return `n_rows` rounded up to a multiple of `step`."""
        return -(-n_rows // self.step) * self.step

    @property
    def row_bytes(self) -> int:
        """The bytes that one row's features take, including their copies."""
        return 8 * self.n_columns * self.copies


CombineFunction = Callable[[Floats, Floats | None, Floats, int, range, range], None]
"""combine(left, right, out, block index, left rows, right rows). If right is None, it sets out's upper triangle."""


@jit_entry_point
def _accumulate_tile(tile: Floats, is_complex: bool, overwrite: bool, out: NDArray[Any]) -> None:
    """Add a real `tile` to `out`, or multiply `out` by the squared moduli of a complex one. `overwrite` assigns
    instead.
    """
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            if is_complex:
                square = tile[i, 2 * j] ** 2 + tile[i, 2 * j + 1] ** 2
                out[i, j] = square if overwrite else out[i, j] * square
            else:
                out[i, j] = tile[i, j] if overwrite else out[i, j] + tile[i, j]


@jit_entry_point
def _mirror_rows(matrix: Floats, start_row: int, stop_row: int) -> None:
    """Copy the upper triangle of `matrix` onto the lower, in rows `start_row` to `stop_row`."""
    for start_column in range(0, stop_row, 32):
        for i in range(start_row, stop_row):
            for j in range(start_column, min(start_column + 32, i)):
                matrix[i, j] = matrix[j, i]


def mirror_upper_triangle(matrix: Floats, workers: Workers) -> None:
    """Copy the upper triangle of `matrix` onto the lower, in place."""
    workers.map(
        lambda rows: _mirror_rows(matrix, rows.start, rows.stop), split_into_aligned_slices(len(matrix), 2 * _TILE_SIZE)
    )


def split_into_aligned_slices(count: int, max_length: int) -> list[slice]:
    """Split `range(count)` into nearly equal slices of at most about `max_length`, starting on multiples of LANES."""
    n_slices = -(-count // max_length)
    bounds = [min(count, pad_to_lanes(count * k // n_slices)) for k in range(n_slices + 1)]
    return [slice(start, stop) for start, stop in pairwise(bounds) if start < stop]


def _accumulate_products(
    left: Floats, right: Floats | None, out: Floats, overwrite: bool, dtype: Any, workers: Workers
) -> None:
    """Accumulate into `out` the inner products of the rows of `left` and `right`, viewed as `dtype`.

    Real products are added to `out`, and complex ones multiply it by their squared moduli; `overwrite` assigns instead.
    If `right` is None, compute the upper triangle of `left` with itself.
    """
    a, b = left.view(dtype), (left if right is None else right).view(dtype)
    tiles = [
        (rows, columns)
        for rows in split_into_aligned_slices(len(a), _TILE_SIZE)
        for columns in split_into_aligned_slices(len(b), _TILE_SIZE)
        if right is not None or rows.start <= columns.start
    ]
    n_chunks = min(_MIN_TASKS // len(tiles), left.shape[1] // _MIN_COLUMNS_PER_TASK)
    feature_chunks = split_into_aligned_slices(a.shape[1], -(-a.shape[1] // max(1, n_chunks)))

    def multiply_tile(rows: slice, columns: slice, feature_chunk: slice) -> NDArray[Any]:
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        is_diagonal_tile = right is None and rows == columns
        tile = np.zeros(shape, dtype) if is_diagonal_tile else np.empty(shape, dtype)
        for start in range(feature_chunk.start, feature_chunk.stop, _COLUMNS_PER_CALL):
            raise_if_cancelled()
            feature_slice = slice(start, min(start + _COLUMNS_PER_CALL, feature_chunk.stop))
            multiply_rows(
                a[rows, feature_slice],
                None if is_diagonal_tile else b[columns, feature_slice],
                tile,
                add=start > feature_chunk.start,
            )
        return tile

    def store_tile(rows: slice, columns: slice, tile: NDArray[Any]) -> None:
        _accumulate_tile(tile.view(tile.real.dtype), np.iscomplexobj(tile), overwrite, out[rows, columns])

    if len(feature_chunks) > 1:
        partial_products = iter(
            workers.map(
                lambda task: multiply_tile(*task),
                [(*t, feature_chunk) for t in tiles for feature_chunk in feature_chunks],
            )
        )
        for rows, columns in tiles:
            total = next(partial_products)
            for _ in feature_chunks[1:]:
                total += next(partial_products)
            store_tile(rows, columns, total)
        return

    def process_tiles(batch: Sequence[tuple[slice, slice]]) -> None:
        for rows, columns in batch:
            store_tile(rows, columns, multiply_tile(rows, columns, feature_chunks[0]))

    tiles_per_task = max(1, _MIN_FLOPS_PER_TASK // (_TILE_SIZE**2 * (left.shape[1] + 32)))
    workers.map(process_tiles, (tiles[k : k + tiles_per_task] for k in range(0, len(tiles), tiles_per_task)))


def make_product_sum_combiner(workers: Workers) -> CombineFunction:
    """Return the `combine` callback of `compute_pairwise_matrix` that sums real inner products over column blocks."""
    return lambda left, right, out, block, *rows: _accumulate_products(left, right, out, block == 0, float, workers)


def make_overlap_product_combiner(workers: Workers, dtype: type = complex) -> CombineFunction:
    """Return the `combine` callback of `compute_pairwise_matrix` that multiplies |<a|b>|^2 over column blocks.

    Each block's features are viewed as states of the complex `dtype`.
    """
    return lambda left, right, out, block, *rows: _accumulate_products(left, right, out, block == 0, dtype, workers)


def require_kernel_matrix_memory(n_rows: int, n_columns: int, memory_limit_bytes: int) -> None:
    """Raise ResourceError if an (n_rows, n_columns) float64 matrix exceeds `memory_limit_bytes`."""
    hint = "Use fewer rows, use landmarks (n_landmarks), or raise max_memory."
    require_memory(8 * n_rows * n_columns, memory_limit_bytes, f"A {n_rows:,} x {n_columns:,} kernel matrix", hint)


def allocate_kernel_matrix(n_rows: int, n_columns: int, memory_limit_bytes: int) -> Floats:
    """Return an uninitialised (n_rows, n_columns) matrix. Raise ResourceError if it exceeds `memory_limit_bytes`."""
    require_kernel_matrix_memory(n_rows, n_columns, memory_limit_bytes)
    return np.empty((n_rows, n_columns))


def _iter_panels(count: int, size: int) -> Iterator[range]:
    """Yield consecutive ranges of at most `size` rows that cover `range(count)`."""
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def _choose_panel_sizes(available_bytes: int, block: FeatureBlock, n_left: int, n_right: int | None) -> tuple[int, int]:
    """Return (resident row count, streamed row count) for features of `block` that fit in `available_bytes`.

    A panel is a range of rows. The resident panel stays in memory while each streamed panel is computed and paired with
    it. The streamed count is 0 if `n_right` is None and all `n_left` rows fit.
    """
    step = block.step
    max_rows = available_bytes // block.row_bytes // step * step
    if n_right is None and block.pad_row_count(n_left) <= max_rows:
        return block.pad_row_count(n_left), 0
    n_streamed = max(step, min(max_rows // 4, max(2 * _TILE_SIZE, _PANEL_BYTES // block.row_bytes)) // step * step)
    n_streamed = min(n_streamed, block.pad_row_count(n_left))
    return min(max_rows - n_streamed, block.pad_row_count(n_right or n_left)), n_streamed


def _estimate_overhead_bytes(block: FeatureBlock, n_left: int, n_right: int | None, workers: Workers) -> int:
    """Return the bytes needed apart from the features: the result matrix, its tiles and the threads' workspaces."""
    matrix_bytes = 8 * n_left * (n_right or n_left)
    return (
        matrix_bytes
        + min(_TILE_BYTES, 2 * matrix_bytes) * max(_MIN_TASKS, workers.count)
        + workers.count * block.workspace_bytes
    )


def estimate_pairwise_bytes(
    blocks: Sequence[FeatureBlock], n_left: int, n_right: int | None = None, *, workers: Workers
) -> int:
    """Return the minimum bytes that `compute_pairwise_matrix` needs for these `blocks` and row counts."""

    def estimate_block_bytes(block: FeatureBlock) -> int:
        n_panels = 1 if n_right is None and n_left <= block.step else 2
        return _estimate_overhead_bytes(block, n_left, n_right, workers) + n_panels * block.step * block.row_bytes

    return max(map(estimate_block_bytes, blocks), default=0)


def compute_pairwise_matrix(
    blocks: Sequence[FeatureBlock],
    n_left: int,
    n_right: int | None,
    combine: CombineFunction,
    workers: Workers,
    memory_limit_bytes: int,
) -> Floats:
    """Return the (n_left, n_right) matrix from applying `combine` to each of the feature `blocks` on all pairs of rows.

    If `n_right` is None, pair the left operand with itself. Each row's features are computed once if one operand fits
    in `memory_limit_bytes`, and otherwise again for each resident panel.
    """
    out = allocate_kernel_matrix(n_left, n_right or n_left, memory_limit_bytes)
    required_bytes = estimate_pairwise_bytes(blocks, n_left, n_right, workers=workers)
    hint = "Use fewer qubits or a shallower map, or raise max_memory."
    require_memory(required_bytes, memory_limit_bytes, f"A kernel matrix, with n_jobs={workers.count},", hint)
    available_bytes = [
        memory_limit_bytes - _estimate_overhead_bytes(block, n_left, n_right, workers) for block in blocks
    ]
    sizes = [_choose_panel_sizes(r, b, n_left, n_right) for b, r in zip(blocks, available_bytes, strict=True)]
    n_numbers = max(sum(size) * block.n_columns for block, size in zip(blocks, sizes, strict=True))
    buffer = allocate_aligned(-(-n_numbers // (2 * LANES)))

    def fill_panel(block: FeatureBlock, operand: int, rows: range, row_offset: int) -> Floats:
        n_rows = block.pad_row_count(len(rows))
        panel = buffer[row_offset * block.n_columns : (row_offset + n_rows) * block.n_columns].reshape(n_rows, -1)
        block.fill(operand, range(rows.start, rows.start + n_rows), panel)
        return panel[: len(rows)]

    for block_index, (block, (n_resident, n_streamed)) in enumerate(zip(blocks, sizes, strict=True)):
        for resident_rows in _iter_panels(out.shape[1], n_resident):
            resident_panel = fill_panel(block, int(n_right is not None), resident_rows, 0)
            strip = out[:, resident_rows.start : resident_rows.stop]
            if n_right is None:
                combine(
                    resident_panel,
                    None,
                    strip[resident_rows.start : resident_rows.stop],
                    block_index,
                    resident_rows,
                    resident_rows,
                )
            for rows in _iter_panels(resident_rows.start if n_right is None else n_left, n_streamed or 1):
                combine(
                    fill_panel(block, 0, rows, n_resident),
                    resident_panel,
                    strip[rows.start : rows.stop],
                    block_index,
                    rows,
                    resident_rows,
                )
    if n_right is None:
        mirror_upper_triangle(out, workers)
    return out


def _compute_resident_products(
    left: NDArray[Any], right: NDArray[Any] | None, dtype: type, workers: Workers, memory_limit_bytes: int
) -> Floats:
    """Return the inner products of the rows of `left` and `right`, or their squared moduli if `dtype` is complex."""
    out = allocate_kernel_matrix(len(left), len(left if right is None else right), memory_limit_bytes)
    left_floats = np.ascontiguousarray(left, dtype).view(np.float64)
    right_floats = None if right is None else np.ascontiguousarray(right, dtype).view(np.float64)
    _accumulate_products(left_floats, right_floats, out, True, dtype, workers)
    if right is None:
        mirror_upper_triangle(out, workers)
    return out


def compute_inner_products(left: Floats, right: Floats | None, workers: Workers, memory_limit_bytes: int) -> Floats:
    """Return `left @ right.T`, or `left @ left.T` if `right` is None."""
    return _compute_resident_products(left, right, float, workers, memory_limit_bytes)


def compute_fidelities(
    left: NDArray[Any], right: NDArray[Any] | None, workers: Workers, memory_limit_bytes: int
) -> Floats:
    """Return |<a|b>|^2 for each state a in `left` and b in `right`, real or complex. If `right` is None, use `left`."""
    if np.iscomplexobj(left) or (right is not None and np.iscomplexobj(right)):
        return _compute_resident_products(left, right, complex, workers, memory_limit_bytes)
    products = compute_inner_products(left, right, workers, memory_limit_bytes)
    return np.square(products, out=products)


def compute_gaussian_kernel(
    left: Floats, right: Floats | None, gamma: float, workers: Workers, memory_limit_bytes: int
) -> Floats:
    """Return exp(-gamma |a - b|^2) for each row a of `left` and b of `right`. If `right` is None, use `left`.

    The rows should be near the origin, since the distances are computed from inner products.
    """
    out = compute_inner_products(left, right, workers, memory_limit_bytes)
    left_squared_norms, right_squared_norms = (
        np.einsum("ij,ij->i", operand, operand) for operand in (left, left if right is None else right)
    )

    def exponentiate_rows(row_slice: slice) -> None:
        _convert_to_gaussian_exponents(out[row_slice], left_squared_norms[row_slice], right_squared_norms, gamma)
        np.exp(out[row_slice], out=out[row_slice])

    workers.map(
        exponentiate_rows,
        split_into_aligned_slices(len(out), max(LANES, 4 * _TILE_SIZE**2 // len(right_squared_norms))),
    )
    if right is None:
        np.fill_diagonal(out, 1.0)
    return out


@jit_entry_point
def _convert_to_gaussian_exponents(
    products: Floats, left_squared_norms: Floats, right_squared_norms: Floats, gamma: float
) -> None:
    """Replace each inner product a . b in `products` by -gamma |a - b|^2, in place."""
    for i in range(len(left_squared_norms)):
        for j in range(len(right_squared_norms)):
            products[i, j] = gamma * min(2 * products[i, j] - (left_squared_norms[i] + right_squared_norms[j]), 0.0)
