"""The derivatives of an adjoint sweep: Im <costate| P |state>, for X, Y and Z on up to four frame qubits at once."""

from ketlearn.arrays import Floats, Integers
from ketlearn.engine.statevector.clifford_frame.tape import GATES_PER_SWEEP
from ketlearn.engine.statevector.clifford_frame.traversal import (
    Reals,
    RowBuffers,
    get_parity,
    get_traversal_step,
    load_flipped,
    load_signs,
)
from ketlearn.runtime.function_pointers import disable_loop_unrolling
from ketlearn.runtime.jit import jit_inline, jit_internal
from ketlearn.runtime.simd import (
    Vector,
    add_conjugate_product,
    broadcast_like,
    conj,
    count_lane_bits,
    flip_lanes,
    get_imag,
    get_real,
    load_complex,
    load_real,
    make_complex,
    multiply_by_signs,
    store_vector,
    sum_lanes,
)

# The table holds a real vector of signs for each value of the four qubits, then two complex vectors for each qubit:
# its sums for Y and X, and its sum for Z.
_SUMS_OFFSET = 8

QubitSums = tuple[Vector, ...]
"""For each qubit a complex vector, whose real part is for Y and whose imaginary part is for X; then each one's Z."""


@jit_internal
def _fill_coupling_table(table: Reals, signs: Reals, gates: Integers, couplings: int) -> None:
    """Fill the first 16 vectors of `table` with signs, and zero the accumulators that follow them.

    Vector y holds the sign that CZ gates give to basis state y of the four qubits of `gates`. There is a CZ between
    gates j and k if bit 4 k + j of `couplings` is set. `signs` is from `build_sign_table`.
    """
    disable_loop_unrolling()
    for y in range(16):
        product = broadcast_like(1.0, table)
        for bit in range(16):
            if couplings >> bit & 1:
                j, k = bit & 3, bit >> 2
                first = 0.5 - load_signs(signs, gates[4 * j + 1], 0) * (0.5 - (y >> j & 1))
                product *= 1.0 - first * (1.0 - load_signs(signs, gates[4 * k + 1], 0) * (1 - 2 * (y >> k & 1)))
        store_vector(table, y, product)
    for k in range(8):
        store_vector(table, _SUMS_OFFSET + k, broadcast_like(0j, table))


@jit_inline
def _load_with_sign(state: Reals, vector_index: int, x_mask: int, table: Reals, y: int) -> Vector:
    """Return vector `vector_index` of `state`, permuted by `x_mask` and multiplied by the signs in `table[y]`."""
    return multiply_by_signs(load_flipped(state, vector_index, x_mask), load_real(table, y))


@jit_inline
def _accumulate_costate_products(sums: QubitSums, j: int, costate: Vector, x: tuple[Vector, ...]) -> QubitSums:
    """Return `sums` plus the terms of <costate| P |state> that SIMD vector `j` of eight contributes, for three qubits.

    `costate` is vector `j` of the observable times the state, and `x` holds the state's eight vectors. `sums` holds
    each qubit's combined X and Y sum, which pairs `j` with `j ^ bit`, followed by each qubit's Z sum.
    """
    first, second, third, z0, z1, z2 = sums
    negative, z = costate * -1.0, get_imag(conj(costate) * x[j])
    first = (
        add_conjugate_product(first, costate, x[j ^ 1]) if j & 1 else add_conjugate_product(first, x[j ^ 1], negative)
    )
    second = (
        add_conjugate_product(second, costate, x[j ^ 2]) if j & 2 else add_conjugate_product(second, x[j ^ 2], negative)
    )
    third = (
        add_conjugate_product(third, costate, x[j ^ 4]) if j & 4 else add_conjugate_product(third, x[j ^ 4], negative)
    )
    return first, second, third, z0 - z if j & 1 else z0 + z, z1 - z if j & 2 else z1 + z, z2 - z if j & 4 else z2 + z


@jit_inline
def _accumulate_qubit_sums(
    table: Reals, signs: Reals, gates: Integers, k: int, index: int, xy_sum: Vector, z_sum: Vector
) -> None:
    """Add `xy_sum` and `z_sum` to the sums of gate `k` in `table`, with its qubit's signs at amplitude `index`."""
    z_signs, x_signs = load_signs(signs, gates[4 * k + 1], index), load_signs(signs, gates[4 * k + 2], index)
    signed = make_complex(multiply_by_signs(get_real(xy_sum), z_signs), get_imag(xy_sum)) * x_signs
    store_vector(table, _SUMS_OFFSET + 2 * k, load_complex(table, _SUMS_OFFSET + 2 * k) + signed)
    store_vector(table, 2 * _SUMS_OFFSET + 4 * k + 2, load_real(table, 2 * _SUMS_OFFSET + 4 * k + 2) + z_sum * z_signs)


@jit_internal
def _reduce_lane_sums(table: Reals, sums: Floats) -> None:
    """Add the X, Y and Z sums of each gate in `table`, summed over the lanes, to three entries of `sums`."""
    disable_loop_unrolling()
    for k in range(GATES_PER_SWEEP + 1):
        sums[3 * k] += sum_lanes(load_real(table, 2 * _SUMS_OFFSET + 4 * k + 1))
        sums[3 * k + 1] += sum_lanes(load_real(table, 2 * _SUMS_OFFSET + 4 * k))
        sums[3 * k + 2] += sum_lanes(load_real(table, 2 * _SUMS_OFFSET + 4 * k + 2))


@jit_internal
def accumulate_derivatives(
    state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers
) -> None:
    """Run a DERIVE instruction: add the derivatives by X, Y and Z rotations on each qubit to `buffers.sums`."""
    disable_loop_unrolling()
    size, traversal, gates, table, signs = (
        instruction[1],
        instruction[2],
        buffers.operands[instruction[3] :],
        buffers.scratch,
        buffers.signs,
    )
    _fill_coupling_table(table, signs, gates, instruction[4])
    f, g, h, lane_mask, costate_offset = gates[0], gates[4], gates[8], gates[12], gates[16]
    for position in range(size >> 3):
        index = high_bits | vector_index << count_lane_bits(state)
        y = get_parity(gates[1], index) | get_parity(gates[5], index) << 1 | get_parity(gates[9], index) << 2
        y |= get_parity(gates[13], index) << 3
        x = (
            _load_with_sign(state, vector_index, 0, table, y),
            _load_with_sign(state, vector_index, f, table, y ^ 1),
            _load_with_sign(state, vector_index, g, table, y ^ 2),
            _load_with_sign(state, vector_index, f ^ g, table, y ^ 3),
            _load_with_sign(state, vector_index, h, table, y ^ 4),
            _load_with_sign(state, vector_index, f ^ h, table, y ^ 5),
            _load_with_sign(state, vector_index, g ^ h, table, y ^ 6),
            _load_with_sign(state, vector_index, f ^ g ^ h, table, y ^ 7),
        )
        costate_index, xy_sum, z_sum = (
            vector_index + costate_offset,
            broadcast_like(0j, state),
            broadcast_like(0.0, state),
        )
        sums = xy_sum, xy_sum, xy_sum, z_sum, z_sum, z_sum
        sums = _accumulate_costate_products(sums, 0, _load_with_sign(state, costate_index, 0, table, y), x)
        sums = _accumulate_costate_products(sums, 1, _load_with_sign(state, costate_index, f, table, y ^ 1), x)
        sums = _accumulate_costate_products(sums, 2, _load_with_sign(state, costate_index, g, table, y ^ 2), x)
        sums = _accumulate_costate_products(sums, 3, _load_with_sign(state, costate_index, f ^ g, table, y ^ 3), x)
        sums = _accumulate_costate_products(sums, 4, _load_with_sign(state, costate_index, h, table, y ^ 4), x)
        sums = _accumulate_costate_products(sums, 5, _load_with_sign(state, costate_index, f ^ h, table, y ^ 5), x)
        sums = _accumulate_costate_products(sums, 6, _load_with_sign(state, costate_index, g ^ h, table, y ^ 6), x)
        sums = _accumulate_costate_products(sums, 7, _load_with_sign(state, costate_index, f ^ g ^ h, table, y ^ 7), x)
        _accumulate_qubit_sums(table, signs, gates, 0, index, sums[0], sums[3])
        _accumulate_qubit_sums(table, signs, gates, 1, index, sums[1], sums[4])
        _accumulate_qubit_sums(table, signs, gates, 2, index, sums[2], sums[5])
        if lane_mask:
            for j in range(8):
                x_mask = f * (j & 1) ^ g * (j >> 1 & 1) ^ h * (j >> 2)
                amplitudes, costates = (
                    _load_with_sign(state, vector_index, x_mask, table, y ^ j),
                    _load_with_sign(state, costate_index, x_mask, table, y ^ j),
                )
                xy_sum = add_conjugate_product(xy_sum, flip_lanes(costates, lane_mask), amplitudes)
                z_sum += get_imag(conj(costates) * amplitudes)
            _accumulate_qubit_sums(table, signs, gates, 3, index, xy_sum, z_sum)
        vector_index ^= get_traversal_step(buffers.operands, traversal, position)
    _reduce_lane_sums(table, buffers.sums[instruction[5] :])
