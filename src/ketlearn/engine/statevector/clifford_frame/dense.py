"""A fixed matrix on several frame qubits."""

from ketlearn.arrays import Complexes, Integers
from ketlearn.engine.statevector.clifford_frame.traversal import (
    Reals,
    RowBuffers,
    get_parity,
    get_traversal_step,
    load_flipped,
    load_signs,
    store_flipped,
)
from ketlearn.engine.statevector.gates import insert_zero_bit, multiply_dense
from ketlearn.runtime.function_pointers import disable_loop_unrolling
from ketlearn.runtime.jit import jit_inline, jit_internal
from ketlearn.runtime.simd import (
    Vector,
    broadcast_like,
    count_lane_bits,
    load_complex,
    multiply_by_signs,
    popcount,
    store_vector,
)


@jit_internal
def _sort_by_qubit_values(scratch: Reals, start: int, count: int, z_masks: Integers, index: int, signs: Reals) -> None:
    """Reorder the `count` vectors of `scratch` from `start` on, lane by lane, by the values of the qubits with
    `z_masks`.

    In each lane where a qubit is 1 at amplitude `index`, exchange the vectors that differ in that qubit.
    """
    disable_loop_unrolling()
    for qubit in range(popcount(count - 1)):
        one_lanes = 0.5 - 0.5 * load_signs(signs, z_masks[qubit], index)
        for k in range(count >> 1):
            i = start + insert_zero_bit(k, 1 << qubit)
            a, b = load_complex(scratch, i), load_complex(scratch, i + (1 << qubit))
            store_vector(scratch, i, a + one_lanes * (b - a))
            store_vector(scratch, i + (1 << qubit), b - one_lanes * (b - a))


@jit_internal
def apply_dense(state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers) -> None:
    """Run a DENSE instruction: gather the amplitudes that its matrix mixes, sort them, multiply, and scatter them."""
    disable_loop_unrolling()
    size, traversal, basis, count = instruction[1], instruction[2], buffers.operands[instruction[3] :], instruction[4]
    unitary, scratch, signs = buffers.unitaries[instruction[5] :], buffers.scratch, buffers.signs
    for position in range(size):
        index = high_bits | vector_index << count_lane_bits(state)
        for j in range(count):
            store_vector(
                scratch, j, load_flipped(state, vector_index, basis[2 * j]) * load_signs(signs, basis[2 * j + 1], index)
            )
        _sort_by_qubit_values(scratch, 0, count, basis[2 * count :], index, signs)
        multiply_dense(scratch, count, unitary)
        _sort_by_qubit_values(scratch, count, count, basis[2 * count :], index, signs)
        for j in range(count):
            store_flipped(
                state,
                vector_index,
                basis[2 * j],
                load_complex(scratch, count + j) * load_signs(signs, basis[2 * j + 1], index),
            )
        vector_index ^= get_traversal_step(buffers.operands, traversal, position)


@jit_inline
def _multiply_matrix_row(table: Reals, row: int, x0: Vector, x1: Vector, x2: Vector, x3: Vector) -> Vector:
    """Return the dot product of (x0, x1, x2, x3) with the four vectors of `table` from `row` on."""
    return (
        x0 * load_complex(table, row)
        + x1 * load_complex(table, row + 1)
        + x2 * load_complex(table, row + 2)
        + x3 * load_complex(table, row + 3)
    )


@jit_internal
def _fill_pair_table(table: Reals, signs: Reals, basis: Integers, unitary: Complexes) -> None:
    """Fill `table` with four copies of the 4 x 4 `unitary`, one for each value of the two qubits, permuted for each
    lane.
    """
    disable_loop_unrolling()
    for entry in range(16):
        total = broadcast_like(0j, table)
        for y in range(4):
            first = 0.5 + load_signs(signs, basis[8], 0) * (0.5 - (y & 1))
            total += first * (0.5 + load_signs(signs, basis[9], 0) * (0.5 - (y >> 1))) * unitary[entry ^ 5 * y]
        store_vector(table, 64 + entry, total)
    for table_index in range(64):
        store_vector(
            table,
            table_index,
            load_complex(
                table,
                64 + (4 * basis[10 + (table_index >> 2 & 3)] + basis[10 + (table_index & 3)] ^ 5 * (table_index >> 4)),
            ),
        )


@jit_internal
def apply_two_qubit_matrix(
    state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers
) -> None:
    """Run a PAIR instruction: apply its two-qubit matrix to one cache-sized block of `state` in place, in registers."""
    disable_loop_unrolling()
    size, traversal, basis, count, table = (
        instruction[1],
        instruction[2],
        buffers.operands[instruction[3] :],
        instruction[4],
        buffers.scratch,
    )
    _fill_pair_table(table, buffers.signs, basis, buffers.unitaries[instruction[5] :])
    f, g, h, x_phase_masks, z_masks = basis[2], basis[4], basis[6], (basis[3], basis[5], basis[7]), (basis[8], basis[9])
    for position in range(size):
        index = high_bits | vector_index << count_lane_bits(state)
        row = get_parity(z_masks[0], index) << 4 | get_parity(z_masks[1], index) << 5
        s1, s2 = load_signs(buffers.signs, x_phase_masks[0], index), load_signs(buffers.signs, x_phase_masks[1], index)
        s3 = load_signs(buffers.signs, x_phase_masks[2], index)
        x0, x1 = load_complex(state, vector_index), multiply_by_signs(load_flipped(state, vector_index, f), s1)
        x2, x3 = (
            multiply_by_signs(load_flipped(state, vector_index, g), s2),
            multiply_by_signs(load_flipped(state, vector_index, h), s3),
        )
        store_vector(state, vector_index, _multiply_matrix_row(table, row, x0, x1, x2, x3))
        if count > 1:
            store_flipped(
                state, vector_index, f, multiply_by_signs(_multiply_matrix_row(table, row + 4, x0, x1, x2, x3), s1)
            )
        if count > 2:
            store_flipped(
                state, vector_index, g, multiply_by_signs(_multiply_matrix_row(table, row + 8, x0, x1, x2, x3), s2)
            )
            store_flipped(
                state, vector_index, h, multiply_by_signs(_multiply_matrix_row(table, row + 12, x0, x1, x2, x3), s3)
            )
        vector_index ^= get_traversal_step(buffers.operands, traversal, position)
