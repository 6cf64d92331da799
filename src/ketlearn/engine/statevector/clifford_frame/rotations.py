"""One-qubit gates on up to four frame qubits at once.

Each gate is diag(a, a p) [[1, -t], [t, 1]] diag(1, q), with t real. The gates share the two diagonals, so an
amplitude costs 14 multiplications where three matrices would take 24. If one gate's X flips another's sign, a CZ
before and after replaces that *coupling*, and is merged into the diagonals too.
"""

import numpy as np

from ketlearn.arrays import Complexes, Integers
from ketlearn.engine.statevector.clifford_frame.tape import GATES_PER_SWEEP
from ketlearn.engine.statevector.clifford_frame.traversal import (
    Reals,
    RowBuffers,
    get_parity,
    get_traversal_step,
    load_flipped,
    load_signs,
    store_flipped,
)
from ketlearn.engine.statevector.gates import get_parity_sign
from ketlearn.runtime.function_pointers import disable_loop_unrolling
from ketlearn.runtime.jit import jit_inline, jit_internal
from ketlearn.runtime.simd import (
    Vector,
    broadcast_like,
    count_lane_bits,
    flip_lanes,
    load_complex,
    load_real,
    store_vector,
)

# The table holds complex vectors for each diagonal, and then real ones: t and -t for each gate.
_BEFORE, _AFTER, _TANGENTS = 0, 16, 64
# An `a` this small is lost in rounding, and four tangents of its inverse do not overflow. Double first, then single.
_MIN_MODULUS = (1e-20, 1e-8)


@jit_inline
def _split_table_entry(
    table: Reals, index: int, stride: int, one_lanes: Vector, zero_factor: complex, one_factor: Vector
) -> None:
    """Extend the diagonal in `table` by one qubit: split entry `index` into entries `index` and `index + stride`.

    The qubit contributes `zero_factor` where it is 0 and `one_factor` where it is 1. `one_lanes` is 1 in the lanes
    whose own index bits flip the qubit's value.
    """
    entry, zero_lanes = load_complex(table, index), 1.0 - one_lanes
    store_vector(table, index, entry * (zero_lanes * zero_factor + one_lanes * one_factor))
    store_vector(table, index + stride, entry * (one_lanes * zero_factor + zero_lanes * one_factor))


@jit_internal
def _fill_rotation_table(
    table: Reals, signs: Reals, gates: Integers, couplings: int, inverse: int, columns: Complexes
) -> None:
    """Fill `table` with the two diagonals and the tangents of the four `gates`, whose matrices' first columns are in
    `columns`.

    Entry y of a diagonal applies where the frame qubits' values, apart from the lane's contribution, are the bits of y.
    Bit 4 k + j of `couplings` is set if gates j and k are coupled. If `inverse`, the gates are inverted.
    """
    disable_loop_unrolling()
    min_modulus = _MIN_MODULUS[count_lane_bits(table) - 3]
    store_vector(table, _BEFORE, broadcast_like(1 + 0j, table))
    store_vector(table, _AFTER, broadcast_like(1 + 0j, table))
    for k in range(GATES_PER_SWEEP + (gates[4 * GATES_PER_SWEEP] != 0)):
        a, b = columns[gates[4 * k + 3], 0], columns[gates[4 * k + 3], 1]
        if inverse:
            a, b = a.conjugate(), -b
        cosine, sine = np.sqrt(a.real**2 + a.imag**2), np.sqrt(b.real**2 + b.imag**2)
        first = a * (1 / cosine) if cosine > min_modulus else 1 + 0j
        second = b * (1 / sine) if sine > min_modulus else 1 + 0j
        cosine = max(cosine, min_modulus)
        tangents = load_signs(signs, gates[4 * k + 1] ^ gates[4 * k + 2], 0) * (sine / cosine)
        store_vector(table, _TANGENTS + 2 * k, tangents)
        store_vector(table, _TANGENTS + 2 * k + 1, tangents * -1.0)
        before, after, other = (first * second).conjugate(), first * cosine, second * cosine
        coupled = 0
        for j in range(k):
            coupled ^= gates[4 * j + 1] * (couplings >> 4 * k + j & 1)
        one = 0.5 - 0.5 * load_signs(signs, gates[4 * k + 1], 0)
        for y in range(1 << k):
            flipped = load_signs(signs, coupled, 0) * get_parity_sign(y & couplings >> 4 * k)
            _split_table_entry(table, _BEFORE + y, 1 << k, one, 1 + 0j, flipped * before)
            _split_table_entry(table, _AFTER + y, 1 << k, one, after, flipped * other)


@jit_inline
def _apply_shear(zero: Vector, one: Vector, tangent: Vector) -> tuple[Vector, Vector]:
    """Return the amplitudes (zero, one) multiplied by the matrix [[1, -tangent], [tangent, 1]]."""
    return zero - tangent * one, one + tangent * zero


@jit_internal
def apply_rotations(
    state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers
) -> None:
    """Run a ROTATE instruction: apply its one-qubit gates to one cache-sized block of `state` in place, eight vectors
    at a time.
    """
    disable_loop_unrolling()
    size, traversal, gates, table = instruction[1], instruction[2], buffers.operands[instruction[3] :], buffers.scratch
    _fill_rotation_table(table, buffers.signs, gates, instruction[4], instruction[5], buffers.columns)
    f, g, h = gates[0], gates[4], gates[8]
    z_masks = gates[1], gates[5], gates[9], gates[13]
    tangent_masks = gates[1] ^ gates[2], gates[5] ^ gates[6], gates[9] ^ gates[10], gates[13] ^ gates[14]
    lane_mask = gates[12]
    for position in range(size >> 3):
        index = high_bits | vector_index << count_lane_bits(state)
        y = get_parity(z_masks[0], index) | get_parity(z_masks[1], index) << 1 | get_parity(z_masks[2], index) << 2
        y |= get_parity(z_masks[3], index) << 3
        tangent = load_real(table, _TANGENTS + get_parity(tangent_masks[0], index))
        x0, x1 = _apply_shear(
            load_complex(state, vector_index) * load_complex(table, y),
            load_flipped(state, vector_index, f) * load_complex(table, y ^ 1),
            tangent,
        )
        x2, x3 = _apply_shear(
            load_flipped(state, vector_index, g) * load_complex(table, y ^ 2),
            load_flipped(state, vector_index, f ^ g) * load_complex(table, y ^ 3),
            tangent,
        )
        x4, x5 = _apply_shear(
            load_flipped(state, vector_index, h) * load_complex(table, y ^ 4),
            load_flipped(state, vector_index, f ^ h) * load_complex(table, y ^ 5),
            tangent,
        )
        x6, x7 = _apply_shear(
            load_flipped(state, vector_index, g ^ h) * load_complex(table, y ^ 6),
            load_flipped(state, vector_index, f ^ g ^ h) * load_complex(table, y ^ 7),
            tangent,
        )
        tangent = load_real(table, _TANGENTS + 2 + get_parity(tangent_masks[1], index))
        (x0, x2), (x1, x3) = _apply_shear(x0, x2, tangent), _apply_shear(x1, x3, tangent)
        (x4, x6), (x5, x7) = _apply_shear(x4, x6, tangent), _apply_shear(x5, x7, tangent)
        tangent = load_real(table, _TANGENTS + 4 + get_parity(tangent_masks[2], index))
        (x0, x4), (x1, x5) = _apply_shear(x0, x4, tangent), _apply_shear(x1, x5, tangent)
        (x2, x6), (x3, x7) = _apply_shear(x2, x6, tangent), _apply_shear(x3, x7, tangent)
        if lane_mask:
            tangent = load_real(table, _TANGENTS + 6 + get_parity(tangent_masks[3], index))
            x0, x1 = x0 - tangent * flip_lanes(x0, lane_mask), x1 - tangent * flip_lanes(x1, lane_mask)
            x2, x3 = x2 - tangent * flip_lanes(x2, lane_mask), x3 - tangent * flip_lanes(x3, lane_mask)
            x4, x5 = x4 - tangent * flip_lanes(x4, lane_mask), x5 - tangent * flip_lanes(x5, lane_mask)
            x6, x7 = x6 - tangent * flip_lanes(x6, lane_mask), x7 - tangent * flip_lanes(x7, lane_mask)
        y += _AFTER
        store_vector(state, vector_index, x0 * load_complex(table, y))
        store_flipped(state, vector_index, f, x1 * load_complex(table, y ^ 1))
        store_flipped(state, vector_index, g, x2 * load_complex(table, y ^ 2))
        store_flipped(state, vector_index, f ^ g, x3 * load_complex(table, y ^ 3))
        store_flipped(state, vector_index, h, x4 * load_complex(table, y ^ 4))
        store_flipped(state, vector_index, f ^ h, x5 * load_complex(table, y ^ 5))
        store_flipped(state, vector_index, g ^ h, x6 * load_complex(table, y ^ 6))
        store_flipped(state, vector_index, f ^ g ^ h, x7 * load_complex(table, y ^ 7))
        vector_index ^= get_traversal_step(buffers.operands, traversal, position)
