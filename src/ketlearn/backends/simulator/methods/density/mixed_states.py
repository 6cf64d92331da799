"""Run many processes on many sequences, in lanes and over threads."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationResult
from ketlearn.backends.simulator.methods.density.dense_states import DenseProcess, estimate_dense_bytes, is_dense
from ketlearn.backends.simulator.methods.density.mixed_tape import MixedTapeWriter, TapeShape
from ketlearn.backends.simulator.methods.density.processes import Process, make_ground_vector
from ketlearn.engine.density.mixed import run_jobs
from ketlearn.runtime.simd import LANES, allocate_aligned
from ketlearn.runtime.threads import call_interruptibly

Task = Callable[[tuple[int, int], Floats, Floats, bool, Floats], None]

# Vector updates in one task, which take about a millisecond; and between two checks for Ctrl-C.
_UPDATES_PER_TASK = 1 << 21
_UPDATES_PER_ROUND = 1 << 28
# Few enough steps that the rows of results stay in cache while every member writes its part.
_MAX_STEPS_PER_ROUND = 512
# Measured seconds for one vector update.
_UPDATE_SECONDS = 1.5e-9


class LaneGroup:
    """Processes (gate sequences) whose instructions differ only in coefficients, and so run together in SIMD lanes."""

    def __init__(self, shape: TapeShape, writers: list[MixedTapeWriter], member_offsets: list[tuple[int, int]]) -> None:
        self.n_lanes = shape.n_lanes
        self.arrays = (
            np.array(shape.instructions, np.int64).reshape(-1, 5),
            np.array(shape.operands, np.int64),
            np.array([writer.coefficients for writer in writers], float),
            np.array([list(writer.columns) for writer in writers], np.int64),
            np.array(member_offsets, np.int64),
        )
        n_vectors = 4**shape.n_qubits * shape.n_lanes // LANES
        n_coefficients, n_signals = len(writers[0].coefficients), len(writers[0].columns)
        self.buffer_sizes = (
            n_vectors,
            n_coefficients,
            n_signals,
            2 * shape.n_phasors,
            shape.n_scratch,
            shape.n_expectations,
        )
        self._n_members = len(writers)
        self.workspace_bytes = 8 * LANES * sum(self.buffer_sizes)
        self._updates_per_step = (len(shape.instructions) + 4) * (16 + n_vectors)

    def count_updates(self, n_sequences: int) -> int:
        """Return the cost, in SIMD vector updates, of one time step of this group on `n_sequences` input sequences."""
        return self._updates_per_step * -(-self._n_members * n_sequences // self.n_lanes)

    def iter_tasks(self, n_sequences: int, n_steps: int) -> Iterator[Task]:
        """Yield thread tasks that together run every gate sequence in this group on `n_sequences` input sequences. The
        task size is chosen for `n_steps` time steps.
        """
        n_jobs = self._n_members * n_sequences
        size = self.n_lanes * max(1, _UPDATES_PER_TASK // (self._updates_per_step * n_steps))
        return (partial(self._advance_slice, (start, min(start + size, n_jobs))) for start in range(0, n_jobs, size))

    def _advance_slice(self, job_range: tuple[int, int], *arguments: object) -> None:
        """Allocate a workspace, and call `run_jobs` on the (gate sequence, input sequence) pairs with indices in
        `job_range`.

        `arguments` are passed on to that compiled function.
        """
        buffer = allocate_aligned(sum(self.buffer_sizes) // 2 + 1)
        ends = list(accumulate(self.buffer_sizes))
        workspace = tuple(
            buffer[LANES * (end - size) : LANES * end] for size, end in zip(self.buffer_sizes, ends, strict=True)
        )
        is_long = self._updates_per_step > _UPDATES_PER_ROUND // 4  # Even a single step is long.
        call_interruptibly(run_jobs, *self.arrays, workspace, self.n_lanes, job_range, *arguments, is_long=is_long)


class DenseMember:
    """A gate sequence `process` that runs on the dense engine, with its columns of the states and of the results."""

    def __init__(self, process: Process, offsets: tuple[int, int]) -> None:
        self.dense, self._n_qubits = DenseProcess(process), process.n_qubits
        self.state = slice(offsets[0], offsets[0] + 4**process.n_qubits)
        self.results = slice(offsets[1], offsets[1] + process.n_expectations)
        self.workspace_bytes = estimate_dense_bytes(process)[1]

    def count_updates(self, n_sequences: int) -> int:
        """Return the cost of one time step on `n_sequences` sequences, as the equivalent SIMD vector updates."""
        return int(self.dense.seconds / _UPDATE_SECONDS) * n_sequences

    def iter_tasks(self, n_sequences: int, n_steps: int) -> Iterator[Task]:
        """Yield thread tasks that together advance `n_sequences` input sequences, with fewer in a task for
        more qubits.
        """
        size = max(1, 4**7 // 4**self._n_qubits)
        return (partial(self._advance_slice, slice(start, start + size)) for start in range(0, n_sequences, size))

    def _advance_slice(
        self, rows: slice, step_range: tuple[int, int], signals: Floats, states: Floats, from_ground: bool, out: Floats
    ) -> None:
        """Advance the sequences `rows` through `step_range`, updating `states` and writing expectation values to `out`.

        If `from_ground`, start from |0...0> instead of from `states`.
        """
        steps = slice(*step_range)
        initial_vectors = (
            np.tile(make_ground_vector(self._n_qubits), (len(out[rows]), 1))
            if from_ground
            else states[rows, self.state]
        )
        out[rows, steps, self.results], final_vectors = self.dense.advance_states(initial_vectors, signals[rows, steps])
        if states.shape[1]:
            states[rows, self.state] = final_vectors


class ProcessSet:
    """Independent `processes` (sequences of gates and channels), whose states and expectation values are
    concatenated.
    """

    def __init__(self, processes: Sequence[Process]) -> None:
        self.members = processes
        self.state_starts = [0, *accumulate(4**process.n_qubits for process in processes)]
        self.expectation_starts = [0, *accumulate(process.n_expectations for process in processes)]
        self.n_entries, self.n_expectations = self.state_starts[-1], self.expectation_starts[-1]
        self.width = max((process.n_qubits for process in processes), default=0)
        dense = [estimate_dense_bytes(process) for process in processes if is_dense(process)]
        self._table_bytes = sum(table_bytes for table_bytes, _ in dense)
        self._min_workspace_bytes = max([8 * 4**self.width, *(sequence_bytes for _, sequence_bytes in dense)])

    def estimate_bytes(self, context: SimulationContext, n_states: int, extra_bytes: int = 0) -> int:
        """Return the bytes needed to run with `n_states` density matrices for each gate sequence, plus `extra_bytes`.

        If a lower bound already exceeds the memory limit of `context`, return that bound without encoding any gates.
        """
        resident_bytes = 8 * self.n_entries * n_states + extra_bytes + self._table_bytes
        if (
            min_bytes := resident_bytes + context.workers.count * self._min_workspace_bytes
        ) > context.memory_limit_bytes:
            return min_bytes
        return max(
            min_bytes,
            resident_bytes + context.workers.count * max((group.workspace_bytes for group in self.groups), default=0),
        )

    @cached_property
    def groups(self) -> list[LaneGroup | DenseMember]:
        """The gate sequences, grouped to run together: those with equal instructions, and each dense-engine
        one alone.
        """
        groups: list[LaneGroup | DenseMember] = []
        members_by_shape: dict[TapeShape, tuple[list[MixedTapeWriter], list[tuple[int, int]]]] = defaultdict(
            lambda: ([], [])
        )
        for process, offsets in zip(
            self.members, zip(self.state_starts, self.expectation_starts, strict=True), strict=False
        ):
            if is_dense(process):
                groups.append(DenseMember(process, offsets))
                continue
            writer = MixedTapeWriter(process)
            writers, member_offsets = members_by_shape[writer.shape]
            writers.append(writer)
            member_offsets.append(offsets)
        return groups + [LaneGroup(shape, *members) for shape, members in members_by_shape.items()]

    def count_updates(self, n_sequences: int) -> int:
        """Return the cost, in SIMD vector updates, of one time step of every gate sequence on `n_sequences` input
        sequences.
        """
        return sum(group.count_updates(n_sequences) for group in self.groups)

    def advance_states(self, context: SimulationContext, signals: Floats, states: Floats | None, fresh: bool) -> Floats:
        """Run every gate sequence once for each time step, and return the (sequences, steps, values) expectation
        values. `signals` has the values on which the gate angles depend, with shape (sequences, steps, signals).

        `states` is updated in place, and may be None for one step. If `fresh`, start from |0...0> instead of `states`.
        """
        n_sequences, n_steps = signals.shape[:2]
        out = np.empty((n_sequences, n_steps, self.n_expectations))
        stored_states = np.empty((n_sequences, 0)) if states is None else states
        # Dense processes handle Ctrl-C themselves.
        updates_per_step = sum(
            group.count_updates(n_sequences) for group in self.groups if isinstance(group, LaneGroup)
        )
        steps_per_round = max(
            1,
            min(
                _UPDATES_PER_ROUND // max(updates_per_step, 1),
                max(_MAX_STEPS_PER_ROUND, 8 * _UPDATES_PER_TASK // max(updates_per_step, 1)),
            ),
        )
        for start in range(0, n_steps, steps_per_round):
            step_range = (start, min(start + steps_per_round, n_steps))
            tasks = [task for group in self.groups for task in group.iter_tasks(n_sequences, step_range[1] - start)]
            context.workers.map(
                partial(_run_task, (step_range, signals, stored_states, fresh and not start, out)), tasks
            )
        return out


def _run_task(arguments: tuple[tuple[int, int], Floats, Floats, bool, Floats], task: Task) -> None:
    """Call `task` with `arguments`: the step range, signals, states, whether to start from |0...0>, and the output."""
    task(*arguments)


def build_estimate(
    usages: Sequence[tuple[ProcessSet, int, int]],
    context: SimulationContext,
    resident_bytes: int,
    compute_result: Callable[[], Any],
) -> MethodEstimate:
    """Return the estimate for `compute_result`, which keeps `resident_bytes` in memory and runs some processes.

    Each of `usages` is (processes, number of states in memory, number of steps to run).
    """
    memory_bytes = max(
        (processes.estimate_bytes(context, n_states, resident_bytes) for processes, n_states, _ in usages),
        default=resident_bytes,
    )
    updates = (
        sum(processes.count_updates(n_steps) for processes, _, n_steps in usages)
        if memory_bytes <= context.memory_limit_bytes
        else 0
    )
    width = max((processes.width for processes, *_ in usages), default=0)
    return MethodEstimate(
        _UPDATE_SECONDS * updates, memory_bytes, lambda: SimulationResult(compute_result()), f"{width} connected qubits"
    )
