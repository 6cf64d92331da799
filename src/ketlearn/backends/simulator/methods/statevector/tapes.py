"""Run either type of state-vector tape, and estimate its time and memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.lanes import pad_rows
from ketlearn.engine.gram import FeatureBlock
from ketlearn.engine.statevector.clifford_frame import executor
from ketlearn.engine.statevector.clifford_frame.tape import FrameTape
from ketlearn.engine.statevector.interpreter import estimate_workspace_bytes, run_tape
from ketlearn.engine.statevector.tape import Tape, TapeInputs
from ketlearn.runtime.simd import LANES, pad_to_lanes
from ketlearn.runtime.threads import Workers

AnyTape = Tape | FrameTape

# Measured seconds for one amplitude under one instruction of a Tape, and for one cycle of a FrameTape.
_UPDATE_SECONDS = 3e-10
_CYCLE_SECONDS = 3e-10
# States that are computed in double precision are rounded to single in chunks of this many floats.
_ROUNDING_CHUNK_SIZE = 1 << 19


def estimate_tape_seconds(tape: AnyTape, n_rows: int) -> float:
    """Return the estimated seconds to run the encoded circuit `tape` on `n_rows` input rows, on one thread."""
    if isinstance(tape, FrameTape):
        return _CYCLE_SECONDS * tape.operation_count * n_rows
    return _UPDATE_SECONDS * tape.operation_count * pad_to_lanes(n_rows)


def estimate_tape_bytes(tape: AnyTape, n_rows: int, workers: Workers) -> int:
    """Return the bytes needed to run the encoded circuit `tape` on `n_rows` input rows with `workers`, including the
    outputs.
    """
    if isinstance(tape, FrameTape):
        row_bytes = 8 * tape.n_results or executor.get_state_bytes(tape)
        return n_rows * row_bytes + executor.estimate_workspace_bytes(tape, n_rows, workers.count)
    n_threads = min(workers.count, pad_to_lanes(n_rows) // LANES)
    return 8 * pad_to_lanes(n_rows) * tape.n_outputs + n_threads * estimate_workspace_bytes(tape)


def run_tape_on_rows(tape: AnyTape, inputs: TapeInputs, n_rows: int, workers: Workers) -> NDArray[Any]:
    """Run the encoded circuit `tape` on `inputs`, and return the (n_rows, tape.n_results) results.

    If `tape.n_results` is 0, return each row's complex final state instead.
    """
    if isinstance(tape, FrameTape):
        states = None if tape.n_results else executor.allocate_states(tape, n_rows)
        out = executor.run_frame_tape(tape, inputs, range(n_rows), workers, states)
        return out if states is None else states.view(np.result_type(states, 1j))
    out = np.empty((pad_to_lanes(n_rows), tape.n_outputs))
    run_tape(tape, inputs, range(len(out)), workers, out)
    return out[:n_rows] if tape.n_results else out[:n_rows].view(complex)


def append_varying_inputs(inputs: TapeInputs, columns: Floats) -> TapeInputs:
    """Return a copy of an encoded circuit's `inputs`, with the (rows, values) array `columns` appended to
    `inputs.varying`.
    """
    return inputs._replace(varying=np.concatenate([inputs.varying, pad_rows(columns).T]))


def run_tape_with_costates(tape: AnyTape, inputs: TapeInputs, costates: NDArray[Any], workers: Workers) -> Floats:
    """Run the encoded circuit `tape` on `inputs` and `costates`, and return the (rows, tape.n_results) results.

    Each row of `costates` is the vector that an adjoint gradient propagates backwards beside that row's state.
    """
    if isinstance(tape, FrameTape):
        return executor.run_frame_tape(
            tape, inputs, range(len(costates)), workers, executor.allocate_states_with_costates(tape, costates)
        )
    return run_tape_on_rows(
        tape, append_varying_inputs(inputs, np.asarray(costates, complex).view(float)), len(costates), workers
    )


def build_feature_block(
    tape: AnyTape, operand_inputs: Sequence[TapeInputs], workers: Workers, dtype: type = np.complex128
) -> FeatureBlock:
    """Return a `FeatureBlock` that computes the outputs of the encoded circuit `tape` on demand, for a kernel matrix,
    with states stored as the complex `dtype`.

    `operand_inputs` has the tape's inputs for the left operand and, if there is one, the right.
    """
    n_columns = tape.n_outputs * np.dtype(dtype).itemsize // 16
    if isinstance(tape, FrameTape):

        def fill_states(operand: int, rows: range, out: Floats) -> None:
            executor.run_frame_tape(tape, operand_inputs[operand], rows, workers, out.view(tape.dtype))

        return FeatureBlock(fill_states, n_columns, executor.estimate_workspace_bytes(tape, 1, 1), step=1)

    def fill_rows(operand: int, rows: range, out: Floats) -> None:
        run_tape(tape, operand_inputs[operand], rows, workers, out)

    def fill_rounded(operand: int, rows: range, out: Floats) -> None:
        for start in range(0, len(rows), rows_per_chunk):
            double_outputs = np.empty((len(rows[start : start + rows_per_chunk]), tape.n_outputs))
            fill_rows(operand, rows[start : start + rows_per_chunk], double_outputs)
            out.view(np.float32)[start : start + rows_per_chunk] = double_outputs

    if n_columns == tape.n_outputs:
        return FeatureBlock(fill_rows, n_columns, estimate_workspace_bytes(tape))
    rows_per_chunk = pad_to_lanes(-(-_ROUNDING_CHUNK_SIZE // tape.n_outputs))
    return FeatureBlock(fill_rounded, n_columns, estimate_workspace_bytes(tape) + 8 * rows_per_chunk * tape.n_outputs)
