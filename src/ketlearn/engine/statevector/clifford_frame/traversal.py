"""Helpers for every instruction: traversals over the vectors of a block, and the signs that Z strings give their lanes.

An instruction is a function (state, vector_index, high_bits, instruction, buffers). Its block starts at `vector_index`
in `state`, and `high_bits` holds SIGN_BIT and the index bits that are fixed within a copied block.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.runtime.jit import jit_inline
from ketlearn.runtime.simd import (
    Vector,
    allocate_aligned,
    count_lane_bits,
    flip_lanes,
    load_complex,
    load_real,
    popcount,
    store_vector,
)

Reals = NDArray[Any]


class RowBuffers(NamedTuple):
    """The arrays that the instructions read and write apart from the state, for one row."""

    operands: Integers
    unitaries: Complexes
    scalars: Floats
    columns: Complexes
    """The first column of each one-qubit matrix."""
    sums: Floats
    """Three for each gate of each DERIVE."""
    results: Floats
    scratch: Reals
    signs: Reals
    amplitudes: Complexes
    """The initial state, if the tape loads one."""


@cache
def build_sign_table(dtype: type) -> Reals:
    """Return a real vector of `dtype` for each mask over the lanes, with (-1)^(lane . mask) in each lane; then the
    negatives.
    """
    lanes = np.arange(len(allocate_aligned(1, dtype)) // 2)
    table, signs = allocate_aligned(len(lanes), dtype), (-1.0) ** np.bitwise_count(lanes[:, None] & lanes)
    table[:] = np.concatenate([signs, -signs]).ravel()
    return table


@jit_inline
def get_parity(mask: int, index: int) -> int:
    """Return the parity, 0 or 1, of the bits of `index` that are in `mask`."""
    return popcount(mask & index) & 1


@jit_inline
def load_signs(sign_lookup: Reals, mask: int, index: int) -> Vector:
    """Return (-1)^(p . mask) for the indices p of the vector that starts at `index`. See `build_sign_table`."""
    bits = count_lane_bits(sign_lookup)
    return load_real(sign_lookup, mask & (1 << bits) - 1 | get_parity(mask, index) << bits)


@jit_inline
def get_traversal_step(operands: Integers, traversal: int, position: int) -> int:
    """Return the mask to XOR into a vector index to go from step `position` of a traversal to the next step.

    A traversal visits a subspace of the state's SIMD vectors. Its masks start at `operands[traversal]`.
    """
    return operands[np.uint64(traversal + popcount(position & ~(position + 1)))]


@jit_inline
def load_flipped(state: Reals, vector_index: int, x_mask: int) -> Vector:
    """Return the amplitudes of `state` at p ^ x_mask, for the indices p of vector `vector_index`."""
    return flip_lanes(load_complex(state, vector_index ^ x_mask >> count_lane_bits(state)), x_mask)


@jit_inline
def store_flipped(state: Reals, vector_index: int, x_mask: int, amplitudes: Vector) -> None:
    """Write `amplitudes` to `state` at p ^ x_mask, for the indices p of vector `vector_index`."""
    store_vector(state, vector_index ^ x_mask >> count_lane_bits(state), flip_lanes(amplitudes, x_mask))
