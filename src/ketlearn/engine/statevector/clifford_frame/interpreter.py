"""The compiled loops that run a frame tape."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.engine.statevector.clifford_frame import tape as op
from ketlearn.engine.statevector.clifford_frame.dense import apply_dense, apply_two_qubit_matrix
from ketlearn.engine.statevector.clifford_frame.derivatives import accumulate_derivatives
from ketlearn.engine.statevector.clifford_frame.pauli_strings import (
    accumulate_expectations,
    apply_observable,
    apply_phases,
)
from ketlearn.engine.statevector.clifford_frame.rotations import apply_rotations
from ketlearn.engine.statevector.clifford_frame.tape import MAX_PARTITIONS, SIGN_BIT, FrameTape
from ketlearn.engine.statevector.clifford_frame.traversal import (
    Reals,
    RowBuffers,
    build_sign_table,
    get_parity,
    get_traversal_step,
)
from ketlearn.engine.statevector.su2 import backpropagate_rotation, rotate_column
from ketlearn.engine.statevector.tape import TapeInputs
from ketlearn.runtime.function_pointers import call_function_pointer, disable_loop_unrolling, get_function_address
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import (
    broadcast_like,
    count_lane_bits,
    interleave_parts,
    load_complex,
    popcount,
    store_vector,
)
from ketlearn.runtime.threads import StopFlag

IndexRange = tuple[int, int]


class RowInputs(NamedTuple):
    """The gate parameters and accumulators for some input rows of an encoded circuit."""

    scalars: Floats
    """Each angle's phase in cycles, as a Z rotation gives it to |0>; then the coefficients, in reverse order."""
    columns: Complexes
    """(rows, matrices, 2)."""
    sums: Floats
    """(rows, partitions, sums)."""
    amplitudes: Complexes
    """Each row's initial state, with no columns if there is none."""


class FrameWorkspace(NamedTuple):
    """One thread's buffers for running a `FrameTape`, an encoded circuit, and its stop flag."""

    block: Reals
    scratch: Reals
    signs: Reals
    addresses: Integers
    """The address of each opcode's compiled function."""
    stop: StopFlag


@jit_internal
def _read_input(inputs: TapeInputs, source: int, row: int) -> float:
    """Return an angle or coefficient: `inputs.varying[source, row]`, or `inputs.fixed[~source]` if `source` < 0."""
    return inputs.fixed[~source] if source < 0 else inputs.varying[source, row]


@jit_entry_point
def fill_row_inputs(tape: FrameTape, inputs: TapeInputs, start_row: int, rows: RowInputs) -> None:
    """Fill `rows` with the gate parameters of the rows of `inputs` from `start_row` on.

    `rows.scalars` receives each angle's phase in cycles and the observables' coefficients. `rows.columns` receives the
    first column of each fused one-qubit matrix.
    """
    disable_loop_unrolling()
    for row in range(len(rows.scalars)):
        for k in range(len(tape.angles)):
            cycles = _read_input(inputs, tape.angles[k], start_row + row) * (-0.25 / math.pi)
            rows.scalars[row, k] = cycles - np.rint(cycles)
        for k in range(len(tape.coefficients)):
            rows.scalars[row, ~k] = _read_input(inputs, tape.coefficients[k], start_row + row)
        for m in range(len(tape.matrices) - 1):
            a, b = 1 + 0j, 0j
            for f in range(tape.matrices[m], tape.matrices[m + 1]):
                half_angle = _read_input(inputs, tape.angles[tape.factors[f, 1]], start_row + row) / 2
                a, b = rotate_column(tape.factors[f, 0], math.cos(half_angle), math.sin(half_angle), a, b)
            rows.columns[row, m, 0], rows.columns[row, m, 1] = a, b


@jit_entry_point
def add_angle_derivatives(tape: FrameTape, scalars: Floats, sums: Floats) -> None:
    """Convert the three `sums` of each differentiated gate into derivatives by its angles, and add them to the results.

    `sums` has shape (rows, tape.n_sums) and ends with the results. `scalars` is as in `RowInputs`.
    """
    disable_loop_unrolling()
    for row in range(len(sums)):
        for k in range(len(tape.differentiated_gates)):
            m, offset = tape.differentiated_gates[k, 0], tape.differentiated_gates[k, 1]
            x, y, z = sums[row, 3 * k], sums[row, 3 * k + 1], sums[row, 3 * k + 2]
            for f in range(tape.matrices[m + 1] - 1, tape.matrices[m] - 1, -1):
                angle = -4 * math.pi * scalars[row, tape.factors[f, 1]]
                derivative, x, y, z = backpropagate_rotation(
                    tape.factors[f, 0], math.cos(angle), math.sin(angle), x, y, z
                )
                result = tape.operands[offset + f - tape.matrices[m]]
                if result >= 0:
                    sums[row, 3 * len(tape.differentiated_gates) + result] += derivative


@jit_internal
def _reset_block(state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers) -> None:
    """Run a RESET instruction: set the cache-sized block of `state` at `vector_index` to its part of |0...0>."""
    disable_loop_unrolling()
    for i in range(vector_index, vector_index + instruction[1]):
        store_vector(state, i, broadcast_like(0j, state))
    if not vector_index:
        state[0] = 1.0


@jit_internal
def _load_initial_state(
    state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers
) -> None:
    """Run a LOAD instruction: fill the block of `state` at `vector_index` from the initial state `buffers.amplitudes`.

    The CX and CZ gates, which were commuted to the start of the circuit, permute those amplitudes and flip their signs.
    A Gray code tracks both, one bit at a time.
    """
    disable_loop_unrolling()
    bits, strings, initial_state = count_lane_bits(state), buffers.operands[instruction[3] :], buffers.amplitudes
    source = is_negative = 0
    for bit in range(instruction[4]):
        if vector_index << bits >> bit & 1:
            is_negative ^= get_parity(strings[2 * bit + 1], source | SIGN_BIT)
            source ^= strings[2 * bit]
    for position in range(instruction[1] << bits):
        index = vector_index << bits | position ^ position >> 1
        amplitude, sign = initial_state[source] if source < len(initial_state) else 0j, 1.0 - 2 * is_negative
        offset = index + (index >> bits << bits)
        state[offset], state[offset + (1 << bits)] = sign * amplitude.real, sign * amplitude.imag
        bit = min(popcount(position & ~(position + 1)), instruction[4] - 1)
        is_negative ^= get_parity(strings[2 * bit + 1], source | SIGN_BIT)
        source ^= strings[2 * bit]


@jit_internal
def _interleave_block(
    state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers
) -> None:
    """Run an INTERLEAVE instruction: convert the cache-sized block of `state` at `vector_index` to NumPy's complex
    layout.
    """
    disable_loop_unrolling()
    for i in range(vector_index, vector_index + instruction[1]):
        store_vector(state, i, interleave_parts(load_complex(state, i)))


_INSTRUCTION_FUNCTIONS = {
    op.RESET: _reset_block,
    op.ROTATE: apply_rotations,
    op.PAIR: apply_two_qubit_matrix,
    op.PHASES: apply_phases,
    op.DENSE: apply_dense,
    op.INTERLEAVE: _interleave_block,
    op.MEASURE: accumulate_expectations,
    op.OBSERVE: apply_observable,
    op.DERIVE: accumulate_derivatives,
    op.LOAD: _load_initial_state,
}


@cache
def compile_instructions(opcode_mask: int, dtype: type) -> Integers:
    """Compile for `dtype` only the instructions in `opcode_mask`, and return their addresses, indexed by opcode."""
    reals, integers, floats = build_sign_table(dtype), np.empty(0, np.int64), np.empty(0)
    complexes = np.empty(0, complex)
    buffers = RowBuffers(
        integers, complexes, floats, np.empty((0, 2), complex), floats, floats, reals, reals, complexes
    )
    function_addresses = np.zeros(len(_INSTRUCTION_FUNCTIONS), np.int64)
    for opcode, function in _INSTRUCTION_FUNCTIONS.items():
        if opcode_mask >> opcode & 1:
            function_addresses[opcode] = get_function_address(function, reals, 0, 0, integers, buffers)
    return function_addresses


@jit_entry_point
def run_passes(
    tape: FrameTape,
    rows: RowInputs,
    workspace: FrameWorkspace,
    states: Reals,
    pass_range: IndexRange,
    partition_range: IndexRange,
) -> None:
    """Run the passes in `pass_range` of the encoded circuit `tape` on each of `rows`, within `partition_range`.

    A pass is a run of instructions applied to each cache-sized block of a state, and a partition is a subset of those
    blocks.

    `states` has one state for each row, or a single state that the rows use one after another.
    """
    disable_loop_unrolling()
    for row in range(len(rows.sums)):
        state = states[min(row, len(states) - 1)]
        for pass_index in range(pass_range[0], pass_range[1]):
            size, traversal, n_blocks = (
                tape.passes[pass_index, 2],
                tape.passes[pass_index, 3],
                tape.passes[pass_index, 5],
            )
            blocks_per_partition, n_copied = max(1, n_blocks // MAX_PARTITIONS), size * (traversal >= 0)
            for block in range(
                partition_range[0] * blocks_per_partition, min(partition_range[1] * blocks_per_partition, n_blocks)
            ):
                sums = rows.sums[row, block // blocks_per_partition]
                buffers = RowBuffers(
                    tape.operands, tape.unitaries, rows.scalars[row], rows.columns[row], sums,
                    sums[3 * len(tape.differentiated_gates) :], workspace.scratch, workspace.signs,
                    rows.amplitudes[row],
                )  # fmt: skip
                first_vector = 0
                for bit in range(popcount(n_blocks - 1)):
                    first_vector ^= tape.operands[tape.passes[pass_index, 4] + bit] * (block >> bit & 1)
                vector_index = first_vector
                for position in range(n_copied):
                    store_vector(workspace.block, position, load_complex(state, vector_index))
                    vector_index ^= get_traversal_step(tape.operands, traversal, position)
                block_state, start, high_bits = (
                    workspace.block if n_copied else state,
                    0 if n_copied else first_vector,
                    block * n_copied,
                )
                for k in range(tape.passes[pass_index, 0], tape.passes[pass_index, 1]):
                    if workspace.stop[0]:
                        return
                    instruction = tape.instructions[k]
                    call_function_pointer(
                        workspace.addresses[instruction[0]],
                        (block_state, start, SIGN_BIT | high_bits << count_lane_bits(state), instruction, buffers),
                    )
                vector_index = first_vector
                for position in range(n_copied):
                    store_vector(state, vector_index, load_complex(workspace.block, position))
                    vector_index ^= get_traversal_step(tape.operands, traversal, position)
