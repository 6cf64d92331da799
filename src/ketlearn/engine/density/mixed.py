"""Mixed states in the Pauli basis: 4^n real numbers, with the time loop inside compiled code.

Lanes run over jobs, each a pair of a member and a sequence. Members share instructions and differ in their
coefficients. A *folded* tape instead distributes one job over the lanes, which then hold the three lowest bits of the
index; EXCHANGE swaps those bits with others when a gate acts on them.
"""

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import (
    LANES,
    Vector,
    broadcast_scalar,
    get_imag,
    get_real,
    load_complex,
    load_real,
    popcount,
    store_transposed,
    store_vector,
)
from ketlearn.runtime.trig import compute_half_angle_phasor

# A larger state runs in blocks of 2**15 vectors (2 MiB), each made of contiguous runs, so that several gates share one
# pass over memory.
_BLOCK_BITS, _RUN_BITS = 15, 6

# An instruction is (opcode, free, a, b, c). `free` masks the index bits that a gate does not act on. "Offset" is a
# position in `operands`, and "coefficient" is the index of the instruction's first coefficient.
ANGLE = 0  # free: the phasor to set; a: offset of the signals; b: their count; c: coefficient of an affine form.
ROTATE = 1  # a: offset of pairs of state offsets; b: their count; c: phasor.
SET_MATRIX = 2  # c: coefficient. Sets the one-qubit matrix.
ROTATE_MATRIX = 3  # a, b: the rows of that matrix to rotate; c: phasor.
MULTIPLY_MATRIX = 4  # c: coefficient. Multiplies that matrix from the left.
SINGLE = 5  # a, b: the qubit's two bits; c: whether the first row is other than (1, 0, 0, 0). Applies that matrix.
SPARSE = 6  # a: offset of b rows of (state offset, count, the state offsets of its entries); c: coefficient.
DEPOLARIZE = 7  # c: coefficient. Scales every entry but the trace.
EXCHANGE = 8  # a: offset of LANES state offsets. Transposes those vectors.
READ = 9  # free: the result; a: offset of scalar positions in the state; b: their count; c: coefficient.


@jit_internal
def _rotate_plane(state: Floats, free_mask: int, first_offset: int, second_offset: int, rotation: Vector) -> None:
    """Rotate each pair of vectors (i + first_offset, i + second_offset) of `state` by the angle of the phasor
    `rotation`.

    The index i takes every value whose set bits are within `free_mask`.
    """
    cosine, sine = get_real(rotation), get_imag(rotation)
    i = 0
    for _ in range(1 << popcount(free_mask)):
        a, b = load_real(state, i + first_offset), load_real(state, i + second_offset)
        store_vector(state, i + first_offset, cosine * a - sine * b)
        store_vector(state, i + second_offset, cosine * b + sine * a)
        i = (i - free_mask) & free_mask


@jit_internal
def _load_matrix_row(matrix: Floats, offset: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the four real vectors of `matrix` from `offset` on: one row of a 4 x 4 matrix in each lane."""
    return (
        load_real(matrix, offset),
        load_real(matrix, offset + 1),
        load_real(matrix, offset + 2),
        load_real(matrix, offset + 3),
    )


@jit_internal
def _apply_one_qubit_matrix(
    state: Floats, free_mask: int, low_bit: int, high_bit: int, matrix: Floats, matrix_offset: int, changes_trace: int
) -> None:
    """Apply the 4 x 4 transfer matrix at `matrix_offset` in `matrix` to the qubit with index masks `low_bit`,
    `high_bit`.

    Unless `changes_trace`, the first row is taken to be (1, 0, 0, 0). `free_mask` covers the other index bits.
    """
    r, s, t = (
        _load_matrix_row(matrix, matrix_offset + 4),
        _load_matrix_row(matrix, matrix_offset + 8),
        _load_matrix_row(matrix, matrix_offset + 12),
    )
    i = 0
    for _ in range(1 << popcount(free_mask)):
        a, b = load_real(state, i), load_real(state, i + low_bit)
        c, d = load_real(state, i + high_bit), load_real(state, i + low_bit + high_bit)
        store_vector(state, i + low_bit, r[0] * a + r[1] * b + r[2] * c + r[3] * d)
        store_vector(state, i + high_bit, s[0] * a + s[1] * b + s[2] * c + s[3] * d)
        store_vector(state, i + low_bit + high_bit, t[0] * a + t[1] * b + t[2] * c + t[3] * d)
        if changes_trace:
            q = _load_matrix_row(matrix, matrix_offset)
            store_vector(state, i, q[0] * a + q[1] * b + q[2] * c + q[3] * d)
        i = (i - free_mask) & free_mask


@jit_internal
def _apply_sparse_matrix(
    state: Floats,
    free_mask: int,
    rows: Integers,
    n_rows: int,
    lane_coefficients: Floats,
    first_coefficient: int,
    scratch: Floats,
) -> None:
    """Apply a sparse transfer matrix to `state` in place, for every value of the index bits in `free_mask`.

    `rows` lists the `n_rows` rows that change, each as (state offset, count, the state offsets of its entries). The
    entries' values are in `lane_coefficients`, from `first_coefficient` on.
    """
    paired_bit = free_mask & -free_mask  # Two groups at a time share one traversal of the entries.
    free_mask ^= paired_bit
    i = 0
    for _ in range(1 << popcount(free_mask)):
        offset, entry = 0, first_coefficient
        for row in range(n_rows):
            first_sum = second_sum = broadcast_scalar(0.0)
            for k in range(offset + 2, offset + 2 + rows[offset + 1]):
                value = load_real(lane_coefficients, entry)
                first_sum += value * load_real(state, i + rows[k])
                second_sum += value * load_real(state, i + paired_bit + rows[k])
                entry += 1
            store_vector(scratch, 2 * row, first_sum)
            store_vector(scratch, 2 * row + 1, second_sum)
            offset += 2 + rows[offset + 1]
        offset = 0
        for row in range(n_rows):
            store_vector(state, i + rows[offset], load_real(scratch, 2 * row))
            store_vector(state, i + paired_bit + rows[offset], load_real(scratch, 2 * row + 1))
            offset += 2 + rows[offset + 1]
        i = (i - free_mask) & free_mask


@jit_internal
def _exchange_lane_bits(state: Floats, free_mask: int, offsets: Integers, scratch: Floats) -> None:
    """Transpose each set of LANES vectors at `offsets` in `state`, swapping the lane bits with three index bits."""
    i = 0
    for _ in range(1 << popcount(free_mask)):
        for k in range(LANES):
            store_vector(scratch, k, load_real(state, i + offsets[k]))
        store_transposed(scratch, LANES * LANES, LANES, scratch, 0)
        for k in range(LANES):
            store_vector(state, i + offsets[k], load_real(scratch, LANES + k))
        i = (i - free_mask) & free_mask


@jit_internal
def _find_block_run(instructions: Integers, start: int, index_mask: int) -> tuple[int, int]:
    """Return (stop index, outer mask) for the longest run of `instructions` from `start` that fits in one block.

    A block is a cache-sized part of the state. `index_mask` covers all the bits of a SIMD vector's index, and the outer
    mask covers those that select the block. If the first instruction does not fit, return (start + 1, 0).
    """
    block_mask, stop = (1 << _RUN_BITS) - 1, start
    for line in range(start, len(instructions)):
        opcode = instructions[line, 0]
        if opcode in (READ, DEPOLARIZE):
            break
        if opcode not in (
            ANGLE,
            SET_MATRIX,
            ROTATE_MATRIX,
            MULTIPLY_MATRIX,
        ):  # These belong to the gate that follows them.
            extended_mask = block_mask | index_mask & ~instructions[line, 1]
            if popcount(extended_mask) > _BLOCK_BITS:
                break
            block_mask, stop = extended_mask, line + 1
    while popcount(block_mask) < _BLOCK_BITS:
        block_mask |= block_mask + 1
    return (stop, index_mask & ~block_mask) if stop > start else (start + 1, 0)


@jit_internal
def _run_block(
    instructions: Integers, operands: Integers, state: Floats, lane_coefficients: Floats, lane_signals: Floats,
    phasors: Floats, scratch: Floats, results: Floats, n_lanes: int, outer: int,
) -> None:  # fmt: skip
    """Run `instructions` in place on one cache-sized block of `state`, a mixed state in the Pauli basis.

    The block consists of the entries whose index bits in the mask `outer` are fixed.
    """
    for line in range(len(instructions)):
        opcode, free_mask = instructions[line, 0], instructions[line, 1]
        free_mask &= ~outer if opcode != ANGLE else -1
        a, b, c = instructions[line, 2], instructions[line, 3], instructions[line, 4]
        if opcode == ROTATE:
            for k in range(b):
                _rotate_plane(state, free_mask, operands[a + 2 * k], operands[a + 2 * k + 1], load_complex(phasors, c))
        elif opcode == SINGLE:
            _apply_one_qubit_matrix(state, free_mask, a, b, scratch, 0, c)
        elif opcode == SET_MATRIX:
            for k in range(16):
                store_vector(scratch, k, load_real(lane_coefficients, c + k))
        elif opcode == READ:
            for lane in range(n_lanes):
                mean = 0.0
                for k in range(b):
                    mean += lane_coefficients[LANES * (c + k) + lane] * state[operands[a + k] + lane]
                results[LANES * free_mask + lane] = mean
        elif opcode == ANGLE:
            angle = load_real(lane_coefficients, c)
            for k in range(b):
                angle += load_real(lane_coefficients, c + 1 + k) * load_real(lane_signals, operands[a + k])
            store_vector(phasors, free_mask, compute_half_angle_phasor(2.0 * angle))
        elif opcode == ROTATE_MATRIX:  # The matrix is four states side by side.
            _rotate_plane(scratch, 3, 4 * a, 4 * b, load_complex(phasors, c))
        elif opcode == MULTIPLY_MATRIX:
            _apply_one_qubit_matrix(scratch, 3, 4, 8, lane_coefficients, c, 1)
        elif opcode == SPARSE:
            _apply_sparse_matrix(state, free_mask, operands[a:], b, lane_coefficients, c, scratch)
        elif opcode == EXCHANGE:
            _exchange_lane_bits(state, free_mask, operands[a:], scratch)
        else:
            for k in range(free_mask + 1):
                store_vector(state, k, load_real(state, k) * load_real(lane_coefficients, c))
            state[:n_lanes] = 1.0


@jit_internal
def _reset_to_ground_state(state: Floats, size: int, n_lanes: int) -> None:
    """Set each of `n_lanes` Pauli vectors of length `size` in `state` to |0...0>: 1 on strings of I and Z, else 0."""
    state[:] = 0.0
    low_bits = (size - 1) // 3
    i = 0
    for _ in range(1 << popcount(low_bits)):
        state[3 * i * n_lanes : (3 * i + 1) * n_lanes] = 1.0
        i = (i - low_bits) & low_bits


@jit_entry_point
def run_jobs(
    instructions: Integers, operands: Integers, coefficients: Floats, signal_columns: Integers,
    member_offsets: Integers, workspace: tuple[Floats, Floats, Floats, Floats, Floats, Floats], n_lanes: int,
    job_range: tuple[int, int], step_range: tuple[int, int], signals: Floats, states: Floats, from_ground: bool,
    out: Floats,
) -> None:  # fmt: skip
    """Advance the mixed states in `job_range` through the steps in `step_range`; write expectation values to `out`.

    A job is one reservoir, called a member, on one input sequence.

    With M members, job j is member j % M on sequence j // M. Member m has `coefficients[m]`, and reads the signals
    `signal_columns[m]`. Its state starts at column `member_offsets[m, 0]` of `states` (which may have no columns), and
    its results at `member_offsets[m, 1]`. If `from_ground`, the jobs start from |0...0> instead of from `states`.
    """
    state, lane_coefficients, lane_signals, phasors, scratch, results = workspace
    size, n_members = len(state) // n_lanes, len(coefficients)
    index_mask = len(state) // LANES - 1
    member, sequence = np.full(LANES, -1), np.empty(LANES, np.int64)
    for first_job in range(job_range[0], job_range[1], n_lanes):
        n_jobs = min(n_lanes, job_range[1] - first_job)
        for lane in range(LANES):
            job = first_job + min(lane, n_jobs - 1)
            sequence[lane] = job // n_members
            if member[lane] != job % n_members:
                member[lane] = job % n_members
                for k in range(coefficients.shape[1]):
                    lane_coefficients[LANES * k + lane] = coefficients[member[lane], k]
        if from_ground:
            _reset_to_ground_state(state, size, n_lanes)
        else:
            for lane in range(n_lanes):
                stored_state = states[sequence[lane], member_offsets[member[lane], 0] :]
                for k in range(size):
                    state[k * n_lanes + lane] = stored_state[k]
        for time in range(step_range[0], step_range[1]):
            for k in range(signal_columns.shape[1]):
                for lane in range(LANES):
                    lane_signals[LANES * k + lane] = signals[sequence[lane], time, signal_columns[member[lane], k]]
            line = 0
            while line < len(instructions):
                stop, outer = (
                    _find_block_run(instructions, line, index_mask)
                    if index_mask >> _BLOCK_BITS
                    else (len(instructions), 0)
                )
                base = 0
                for _ in range(1 << popcount(outer)):
                    block_instructions, block = instructions[line:stop], state[LANES * base :]
                    _run_block(
                        block_instructions,
                        operands,
                        block,
                        lane_coefficients,
                        lane_signals,
                        phasors,
                        scratch,
                        results,
                        n_lanes,
                        outer,
                    )
                    base = (base - outer) & outer
                line = stop
            for lane in range(n_jobs):
                row, result_offset = sequence[lane], member_offsets[member[lane], 1]
                for k in range(len(results) // LANES):
                    out[row, time, result_offset + k] = results[LANES * k + lane]
        for lane in range(n_jobs if states.shape[1] else 0):
            stored_state = states[sequence[lane], member_offsets[member[lane], 0] :]
            for k in range(size):
                stored_state[k] = state[k * n_lanes + lane]
