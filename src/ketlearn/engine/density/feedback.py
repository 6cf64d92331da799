"""The time loop of reservoirs whose outputs drive their next step. All their groups of qubits advance together."""

from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.engine.density.dense import run_dense_step
from ketlearn.engine.density.formulas import evaluate_formulas
from ketlearn.engine.density.mixed import run_jobs
from ketlearn.engine.evolution.tables import PackedTables, allocate_zeros, get_int_table, get_real_table
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.sampling import Keys, sample_outcomes
from ketlearn.runtime.threads import StopFlag

INVALID_ANGLE = -1.0


class Feedback(NamedTuple):
    """The feedback from a step's outputs to the next step's inputs: a sum of stages, each a clipped affine map."""

    gains: Floats
    """(stages * inputs, outputs)."""
    offsets: Floats
    """(stages * inputs,)."""
    limits: Floats
    """(stages * inputs,): the magnitude to which each stage is clipped."""
    low: Floats
    """(steps, inputs): the minimum of each input after feedback. `high` is the maximum."""
    high: Floats


class SignalMapping(NamedTuple):
    """The maps from a time step's inputs to the values on which gate angles depend, and from its expectation values to
    outputs.
    """

    formulas: Integers
    """Instructions for `evaluate_formulas`."""
    values: Floats
    """The formulas' initial values: a slot for each input and intermediate result, and the constants."""
    signals: Integers
    """The index in `values` of each signal."""
    max_signal: float
    factor_indices: Integers
    """For each exact output, the indices of the expectation values whose product it is, padded with -1."""
    n_expectations: int
    shot_blocks: tuple[Integers, Integers, Integers]
    """The source columns, block sizes and output entries for `sample_outcomes`."""
    shots: int
    """0 for exact outputs."""


@jit_entry_point
def add_feedback(feedback: Feedback, outputs: Floats, inputs: Floats, time_step: int) -> None:
    """Add to `inputs[:, time_step]`, in place, the `feedback` from the previous step's `outputs`.

    `inputs` has shape (sequences, steps, inputs), and `outputs` has shape (sequences, outputs).
    """
    stages, n_inputs = np.dot(outputs, feedback.gains.T), inputs.shape[2]
    for row in range(len(inputs)):
        for k in range(n_inputs):
            total = inputs[row, time_step, k]
            for stage_column in range(k, stages.shape[1], n_inputs):
                total += min(
                    max(stages[row, stage_column] + feedback.offsets[stage_column], -feedback.limits[stage_column]),
                    feedback.limits[stage_column],
                )
            inputs[row, time_step, k] = min(max(total, feedback.low[time_step, k]), feedback.high[time_step, k])


@jit_internal
def _compute_signals(mapping: SignalMapping, inputs: Floats, values: Floats, signals: Floats) -> bool:
    """Fill `signals`, the values that the gates read, by evaluating `mapping.formulas` on one step's `inputs`.

    `values` is scratch. Return False if a signal is NaN or its magnitude reaches `mapping.max_signal`, else True.
    """
    for k in range(len(inputs)):
        values[k] = inputs[k]
    evaluate_formulas(mapping.formulas, values)
    for k in range(len(signals)):
        signals[k] = values[mapping.signals[k]]
        if not abs(signals[k]) < mapping.max_signal:
            return False
    return True


@jit_internal
def _multiply_expectations(factor_indices: Integers, expectations: Floats, outputs: Floats) -> None:
    """Set `outputs[k]` to the product of the `expectations` at `factor_indices[k]`, a row that is padded with -1."""
    for k in range(len(factor_indices)):
        outputs[k] = expectations[factor_indices[k, 0]]
        for j in range(1, factor_indices.shape[1]):
            if factor_indices[k, j] < 0:
                break
            outputs[k] *= expectations[factor_indices[k, j]]


@jit_entry_point
def run_closed_loop(
    tables: PackedTables, lane_groups: Integers | None, dense_members: Integers | None, mapping: SignalMapping,
    feedback: Feedback, inputs: Floats, keys: Keys, vectors: Floats, matrices: Floats, out: Floats, stop: StopFlag,
) -> float:  # fmt: skip
    """Run the reservoirs on (sequences, steps, inputs) `inputs`, with `feedback` from the second step on, and fill
    `out`.

    Return 0, INVALID_ANGLE, or the phase of an evolution that exceeds the limit.

    A row of `lane_groups` is a group for `run_jobs`, whose states are in `vectors`: the index of the first of its five
    tables, its lane count, and the ends of its workspace's six parts. A row of `dense_members` is a tape for
    `run_dense_step`: its index, its dimension, and its column ranges in `matrices` and in the expectation values.
    `keys` has shape (steps, sequences).
    """
    n_rows, values, workspace = len(inputs), mapping.values.copy(), allocate_zeros(0)
    signals, expectations = np.empty((n_rows, 1, len(mapping.signals))), np.empty((n_rows, 1, mapping.n_expectations))
    exact_outputs, outputs = np.empty((n_rows, len(mapping.factor_indices))), np.empty((n_rows, out.shape[2]))
    for time_step in range(inputs.shape[1]):
        if stop[0]:
            break
        if time_step:
            add_feedback(feedback, outputs, inputs, time_step)
        for row in range(n_rows):
            if not _compute_signals(mapping, inputs[row, time_step], values, signals[row, 0]):
                return INVALID_ANGLE
        if lane_groups is not None:
            for group in range(len(lane_groups)):
                table_index, n_lanes, a, b, c, d, e, f = lane_groups[group]
                workspace = workspace if len(workspace) >= f else allocate_zeros(f)
                coefficients = get_real_table(tables, table_index + 2)
                run_jobs(
                    get_int_table(tables, table_index), get_int_table(tables, table_index + 1)[0], coefficients,
                    get_int_table(tables, table_index + 3), get_int_table(tables, table_index + 4),
                    (workspace[:a], workspace[a:b], workspace[b:c], workspace[c:d], workspace[d:e], workspace[e:f]),
                    n_lanes, (np.int64(0), n_rows * len(coefficients)), (np.int64(0), np.int64(1)), signals, vectors,
                    np.bool_(False), expectations,
                )  # fmt: skip
        if dense_members is not None:
            for member in range(len(dense_members)):
                tape_index, dimension, a, b, c, d = dense_members[member]
                for row in range(n_rows):
                    state, results = matrices[row, a:b], expectations[row, 0, c:d]
                    phase = run_dense_step(tables, tape_index, dimension, state, signals[row, 0], results, stop)
                    if phase:
                        return phase
        for row in range(n_rows):
            _multiply_expectations(
                mapping.factor_indices, expectations[row, 0], exact_outputs[row] if mapping.shots else outputs[row]
            )
        if mapping.shots:
            sample_outcomes(exact_outputs, keys[time_step], *mapping.shot_blocks, mapping.shots, outputs)
        for row in range(n_rows):
            for k in range(out.shape[2]):
                out[row, time_step, k] = outputs[row, k]
    return 0.0
