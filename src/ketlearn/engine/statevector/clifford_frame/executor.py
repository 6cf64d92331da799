"""Run a frame tape: rows go to different threads, or threads share the blocks of one large state."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats
from ketlearn.engine.statevector.clifford_frame.interpreter import (
    FrameWorkspace,
    IndexRange,
    RowInputs,
    add_angle_derivatives,
    compile_instructions,
    fill_row_inputs,
    run_passes,
)
from ketlearn.engine.statevector.clifford_frame.tape import FrameTape
from ketlearn.engine.statevector.clifford_frame.traversal import Reals, build_sign_table
from ketlearn.engine.statevector.tape import TapeInputs
from ketlearn.runtime.simd import VECTOR_BYTES, allocate_aligned
from ketlearn.runtime.threads import Workers, get_stop_flag

_CYCLES_PER_TASK = 1 << 22
_LONG_CALL_CYCLES = 1 << 27
_MIN_SHARED_PASS_CYCLES = 1 << 20
# Threads share one state of at least this size, instead of allocating one each.
_MIN_SHARED_STATE_BYTES = 1 << 24
# One task's rows have at most this many bytes of matrices and sums.
_ROW_BYTES = 1 << 22


def get_state_bytes(tape: FrameTape) -> int:
    """Return the size in bytes of one state vector of the encoded circuit `tape`."""
    return 2 * VECTOR_BYTES << tape.width - tape.lane_bits


def allocate_states(tape: FrameTape, count: int) -> Reals:
    """Return an uninitialised array of `count` state vectors for the encoded circuit `tape`, one in each row."""
    return allocate_aligned(count << tape.width - tape.lane_bits, tape.dtype).reshape(count, -1)


def allocate_states_with_costates(tape: FrameTape, costates: NDArray[Any]) -> Reals:
    """Return an array with a row for each of the complex `costates`: an uninitialised state, then that costate.

    A costate is the vector that an adjoint gradient propagates backwards beside the state.
    """
    states = allocate_states(tape, len(costates))
    vectors = states.reshape(len(costates), 2, -1, 2, 1 << tape.lane_bits)[:, 1]
    costate_vectors = costates.reshape(vectors[:, :, 0].shape)
    vectors[:, :, 0], vectors[:, :, 1] = costate_vectors.real, costate_vectors.imag
    return states


def _get_row_bytes(tape: FrameTape) -> int:
    """Return the bytes that `RowInputs` needs for one input row: its angles, one-qubit matrices and accumulators."""
    n_scalars = len(tape.angles) + len(tape.coefficients) + 4 * len(tape.matrices)
    return 8 * (n_scalars + (tape.n_partitions + 1) * tape.n_sums)


def _should_share_state(tape: FrameTape, n_rows: int, n_threads: int) -> bool:
    """Return whether the `n_threads` threads should divide each state vector among them, instead of the `n_rows` input
    rows.
    """
    if n_threads == 1 or tape.n_partitions == 1 or tape.operation_count < _MIN_SHARED_PASS_CYCLES * len(tape.passes):
        return False
    return n_rows < n_threads or get_state_bytes(tape) >= _MIN_SHARED_STATE_BYTES


def _count_rows_per_task(tape: FrameTape, n_rows: int) -> int:
    """Return how many of the `n_rows` input rows one thread task runs, within its CPU-cycle and memory limits."""
    return max(1, min(n_rows, _CYCLES_PER_TASK // tape.operation_count, _ROW_BYTES // _get_row_bytes(tape)))


def estimate_workspace_bytes(tape: FrameTape, n_rows: int, n_threads: int) -> int:
    """Return the bytes that running the encoded circuit `tape` on `n_rows` rows and `n_threads` threads needs, without
    outputs.
    """
    if not tape.n_results:
        n_states = 0  # The states are the outputs.
    elif _should_share_state(tape, n_rows, n_threads):
        n_states = 1
    else:
        n_states = min(n_rows, n_threads)
    row_input_bytes = _count_rows_per_task(tape, n_rows) * _get_row_bytes(tape)
    buffer_bytes = 2 * VECTOR_BYTES * (tape.n_buffer_vectors + tape.n_scratch_vectors)
    return n_states * get_state_bytes(tape) + n_threads * (buffer_bytes + row_input_bytes)


class _FrameExecutor:
    """Runs the encoded circuit `tape` on the input `rows` and collects their `results`. Its methods run on several
    threads, which reuse buffers.
    """

    def __init__(self, tape: FrameTape, inputs: TapeInputs, rows: range, states: Reals | None) -> None:
        self._tape, self._rows, self._states = tape, rows, states
        self._inputs = TapeInputs._make(map(np.ascontiguousarray, inputs))
        self._addresses = compile_instructions(tape.opcode_mask, tape.dtype)
        self._idle_buffers: list[Reals] = []
        self._idle_states: list[Reals] = []
        self.results = np.empty((len(rows), tape.n_results))
        self.is_long = tape.operation_count > _LONG_CALL_CYCLES

    def _run_partitions(
        self, row_inputs: RowInputs, states: Reals, pass_range: IndexRange, partition_range: IndexRange
    ) -> None:
        """Run the passes in `pass_range` on the partitions in `partition_range` of `states`, on this thread.

        A pass is a run of instructions applied to each cache-sized block of a state, and a partition is a subset of
        those blocks.
        """
        tape = self._tape
        try:
            buffer = self._idle_buffers.pop()
        except IndexError:
            buffer = allocate_aligned(tape.n_buffer_vectors + tape.n_scratch_vectors, tape.dtype)
        scratch_offset = 2 * tape.n_buffer_vectors << tape.lane_bits
        workspace = FrameWorkspace(
            buffer[:scratch_offset],
            buffer[scratch_offset:],
            build_sign_table(tape.dtype),
            self._addresses,
            get_stop_flag(),
        )
        run_passes(tape, row_inputs, workspace, states, pass_range, partition_range)
        self._idle_buffers.append(buffer)

    def _run_shared_state(self, row_inputs: RowInputs, states: Reals, workers: Workers) -> None:
        """Run the whole circuit on one input row's state, dividing the state's cache-sized blocks among `workers`."""
        for pass_index, n_blocks in enumerate(self._tape.passes[:, 5].tolist()):
            n_partitions = min(n_blocks, self._tape.n_partitions)
            partitions_per_task = -(-n_partitions // (workers.count * (4 if self.is_long else 1)))
            partition_ranges = [
                (start, start + partitions_per_task) for start in range(0, n_partitions, partitions_per_task)
            ]
            workers.map(
                partial(self._run_partitions, row_inputs, states, (pass_index, pass_index + 1)),
                partition_ranges,
                are_long=self.is_long,
            )

    def run_rows(self, row_slice: slice, workers: Workers | None = None) -> None:
        """Run the rows in `row_slice` and store their results: on this thread, or one row on all of `workers` if not
        None.
        """
        tape, rows = self._tape, self._rows[row_slice]
        count, start = len(rows), rows.start
        initial_states = self._inputs.amplitudes
        row_inputs = RowInputs(
            np.empty((count, len(tape.angles) + len(tape.coefficients))),
            np.empty((count, len(tape.matrices) - 1, 2), complex),
            np.zeros((count, tape.n_partitions, tape.n_sums)),
            initial_states[start : start + count] if initial_states.size else np.empty((count, 0), complex),
        )
        fill_row_inputs(tape, self._inputs, start, row_inputs)
        try:
            states = self._idle_states.pop() if self._states is None else self._states[row_slice]
        except IndexError:
            states = allocate_states(tape, 1)
        if workers:
            self._run_shared_state(row_inputs, states, workers)
        else:
            self._run_partitions(row_inputs, states, (0, len(tape.passes)), (0, tape.n_partitions))
        self._idle_states.append(states)
        if tape.n_results:
            sums = row_inputs.sums.sum(axis=1)
            if len(tape.differentiated_gates):
                add_angle_derivatives(tape, row_inputs.scalars, sums)
            self.results[row_slice] = sums[:, 3 * len(tape.differentiated_gates) :]


def run_frame_tape(
    tape: FrameTape, inputs: TapeInputs, rows: range, workers: Workers, states: Reals | None = None
) -> Floats:
    """Simulate the encoded circuit `tape` on `rows` of `inputs`, and return the (len(rows), tape.n_results) results.

    If `states`, from `allocate_states`, is not None, each row runs in its row of that array and leaves its state there.
    """
    executor = _FrameExecutor(tape, inputs, rows, states)
    if _should_share_state(tape, len(rows), workers.count):
        for row in range(len(rows)):
            executor.run_rows(slice(row, row + 1), workers)
    else:
        rows_per_task = _count_rows_per_task(tape, len(rows))
        tasks = [slice(start, start + rows_per_task) for start in range(0, len(rows), rows_per_task)]
        workers.map(executor.run_rows, tasks, are_long=executor.is_long)
    return executor.results
