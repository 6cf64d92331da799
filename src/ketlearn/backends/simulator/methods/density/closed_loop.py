"""Reservoir trajectories whose outputs are fed back, in one compiled loop."""

from functools import lru_cache

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.methods.density.dense_states import LONG_SECONDS
from ketlearn.backends.simulator.methods.density.dense_tape import write_dense_tape
from ketlearn.backends.simulator.methods.density.mixed_states import DenseMember, LaneGroup
from ketlearn.backends.simulator.methods.density.signals import INVALID_ANGLE_MESSAGE
from ketlearn.backends.simulator.methods.density.trajectories import SimulatedState, StepPlan, restore_state
from ketlearn.backends.simulator.requests import Trajectories
from ketlearn.engine.density.feedback import INVALID_ANGLE, Feedback, SignalMapping, run_closed_loop
from ketlearn.engine.evolution.chebyshev import check_phase
from ketlearn.engine.evolution.tables import PackedTables, TableWriter
from ketlearn.engine.gram import split_into_aligned_slices
from ketlearn.runtime.sampling import derive_row_keys
from ketlearn.runtime.simd import LANES
from ketlearn.runtime.threads import get_stop_flag

# Approximate seconds to feed back one step of one sequence.
_STEP_SECONDS = 1e-6


@lru_cache(maxsize=2)
def _build_loop_tables(plan: StepPlan, are_pure: tuple[bool, ...]) -> tuple[PackedTables, Integers | None, list[int]]:
    """Return the compiled engine's tables for the connected qubit groups of `plan`, and each group's location in them.

    The result is (packed tables, lane rows, tape indices). There is a lane row of (table index, lane count, workspace
    offsets) for each group that runs in SIMD lanes, or None if there is no such group. There is a tape index for each
    group on the dense engine, which runs on state vectors if its entry of `are_pure` is True.
    """
    writer, groups = TableWriter(), plan.steps.groups
    lane_rows = [
        (writer.add_tables(*group.arrays), group.n_lanes, *LANES * np.cumsum(group.buffer_sizes))
        for group in groups
        if isinstance(group, LaneGroup)
    ]
    dense_members = [group for group in groups if isinstance(group, DenseMember)]
    tapes = [
        write_dense_tape(writer, group.dense.process, is_pure)
        for group, is_pure in zip(dense_members, are_pure, strict=True)
    ]
    return writer.pack_tables(), np.array(lane_rows, np.int64) if lane_rows else None, tapes


def run_closed_loop_trajectories(
    request: Trajectories, context: SimulationContext, feedback: Feedback, seconds: float
) -> tuple[Floats, SimulatedState]:
    """Run the reservoirs in `request`, adding `feedback` to the inputs from the second step on.

    Return the (sequences, steps, outputs) outputs and the final state. `seconds` is the estimate without feedback.
    """
    steps, inputs, state = request
    (n_sequences, n_steps), n_outputs = inputs.shape[:2], sum(step.n_outputs for step in steps)
    plan, shot_plan, state = restore_state(context, steps, state, n_sequences)
    shot_blocks = (np.empty(0, np.int64),) * 3 if shot_plan is None else shot_plan[:3]
    formulas, max_signal = plan.signals.formulas, plan.signals.max_signal
    mapping = SignalMapping(
        *formulas, max_signal, plan.factors, plan.steps.n_expectations, shot_blocks, context.shots or 0
    )
    keys = derive_row_keys(context.seed, 0, n_steps * n_sequences).reshape(n_steps, n_sequences)

    members = [member for member in plan.steps.groups if isinstance(member, DenseMember)]
    engine_states = [member.dense.to_engine_states(state.vectors[:, member.state]) for member in members]
    tables, lane_groups, tapes = _build_loop_tables(plan, tuple(is_pure for _, is_pure in engine_states))
    matrices = np.hstack([np.empty((n_sequences, 0)), *(states for states, _ in engine_states)])
    ends = np.cumsum([0, *(states.shape[1] for states, _ in engine_states)])
    rows = [
        (tape, member.dense.size, *ends[k : k + 2], member.results.start, member.results.stop)
        for k, (tape, member) in enumerate(zip(tapes, members, strict=True))
    ]
    dense_rows, out = np.array(rows, np.int64) if rows else None, np.empty((n_sequences, n_steps, n_outputs))

    def run_sequences(sequence_slice: slice) -> float:
        arrays = (
            inputs[sequence_slice],
            np.ascontiguousarray(keys[:, sequence_slice]),
            state.vectors[sequence_slice],
            matrices[sequence_slice],
            out[sequence_slice],
        )
        return float(run_closed_loop(tables, lane_groups, dense_rows, mapping, feedback, *arrays, get_stop_flag()))

    # An evolution takes longer in proportion to its drive.
    drive = max(1.0, np.abs(inputs).max() + np.abs(feedback.gains).sum(axis=1).max()) if members else 1.0
    is_long = drive * seconds + _STEP_SECONDS * n_sequences * n_steps > LONG_SECONDS
    sequences_per_task = -(-n_sequences // context.workers.count) if is_long else n_sequences
    for outcome in context.workers.map(
        run_sequences, split_into_aligned_slices(n_sequences, sequences_per_task), are_long=is_long
    ):
        if outcome == INVALID_ANGLE:
            raise ValueError(INVALID_ANGLE_MESSAGE)
        check_phase(outcome)
    for k, (member, (_, is_pure)) in enumerate(zip(members, engine_states, strict=True)):
        state.vectors[:, member.state] = member.dense.to_pauli_vectors(matrices[:, ends[k] : ends[k + 1]], is_pure)
    return out, state
