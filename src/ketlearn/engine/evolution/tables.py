"""Pack any number of matrices into a fixed number of arrays, so that one compiled function serves every reservoir."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point
from ketlearn.runtime.simd import LANES, allocate_aligned, pad_to_lanes


class PackedTables(NamedTuple):
    """Matrices packed into one real and one integer array. A table's index is its row in `layout`."""

    reals: Floats
    integers: Integers
    layout: Integers
    """Each table's start, rows and columns."""


class TableWriter:
    """Collects matrices for a `PackedTables`, indexed in the order that they are added."""

    def __init__(self) -> None:
        self._entries: list[tuple[bool, tuple[int, ...], Callable[[Any], Any]]] = []

    def add_tables(self, *tables: ArrayLike) -> int:
        """Add `tables`, and return the index of the first. A vector becomes a table of one row."""
        for table in map(np.atleast_2d, tables):
            self._entries.append((table.dtype.kind == "f", table.shape, partial(np.copyto, src=table)))
        return len(self._entries) - len(tables)

    def add_deferred_table(self, shape: tuple[int, int], fill: Callable[[Floats], Any]) -> int:
        """Add a real table of `shape` that `fill(out)` writes when the tables are packed, and return its index.

        This avoids holding a large table in memory twice.
        """
        self._entries.append((True, shape, fill))
        return len(self._entries) - 1

    def pack_tables(self) -> PackedTables:
        """Pack all the added tables and return them. The writer is empty afterwards."""
        ends, layout = [0, 0], []
        for is_real, (n_rows, n_columns), _ in self._entries:
            layout.append((ends[is_real], n_rows, n_columns))
            ends[is_real] += pad_to_lanes(n_rows * n_columns)
        pools = np.zeros(ends[0], np.int64), allocate_aligned(ends[1] // (2 * LANES) + 1)
        for (is_real, shape, fill), (start, n_rows, n_columns) in zip(self._entries, layout, strict=True):
            fill(pools[is_real][start : start + n_rows * n_columns].reshape(shape))
        self._entries.clear()
        return PackedTables(pools[1], pools[0], np.array(layout, np.int64).reshape(-1, 3))


@jit_entry_point
def get_real_table(tables: PackedTables, index: int) -> Floats:
    """Return a 2-D view of the real table at `index` in `tables`."""
    start, n_rows, n_columns = tables.layout[index, 0], tables.layout[index, 1], tables.layout[index, 2]
    return tables.reals[start : start + n_rows * n_columns].reshape(n_rows, n_columns)


@jit_entry_point
def get_int_table(tables: PackedTables, index: int) -> Integers:
    """Return a 2-D view of the integer table at `index` in `tables`."""
    start, n_rows, n_columns = tables.layout[index, 0], tables.layout[index, 1], tables.layout[index, 2]
    return tables.integers[start : start + n_rows * n_columns].reshape(n_rows, n_columns)


@jit_entry_point
def allocate_zeros(count: int) -> Floats:
    """Return `count` zeros, padded to a multiple of LANES and starting on a cache line."""
    count = -(-count // LANES) * LANES
    raw = np.zeros(count + LANES)
    start = (LANES - np.int64(raw.ctypes.data) // 8 % LANES) % LANES
    return raw[start : start + count]


@jit_entry_point
def evaluate_affine_forms(forms: Floats, variables: Floats) -> Floats:
    """Return `forms[0] + variables @ forms[1:]`, padded to a multiple of LANES. Surplus `variables` are ignored."""
    out = allocate_zeros(forms.shape[1])
    for row in range(len(forms)):
        multiplier = variables[row - 1] if row else 1.0
        for k in range(forms.shape[1]):
            out[k] += multiplier * forms[row, k]
    return out
