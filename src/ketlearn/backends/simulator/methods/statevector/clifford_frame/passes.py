"""Order steps for the cache: into sweeps of up to three gates, and passes whose gates all stay within a block."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ketlearn.backends.simulator.methods.statevector.clifford_frame.frame import FrameQubit, are_independent
from ketlearn.backends.simulator.methods.statevector.clifford_frame.spans import BitSpan, list_unit_masks
from ketlearn.backends.simulator.methods.statevector.clifford_frame.steps import FrameStep, StepType
from ketlearn.circuits.program import ANY_AXIS
from ketlearn.engine.statevector.clifford_frame.tape import GATES_PER_SWEEP

# A block of 2**12 complex vectors is 512 KiB, and fits in a core's private cache.
BLOCK_BITS = 12
# A state of up to 2**14 vectors is one block, since copying it would cost more than the misses.
MAX_SINGLE_BLOCK_BITS = 14
# A block is made of runs of 2**2 vectors, which memory delivers faster than single ones.
RUN_BITS = 2

Sweep = list[int]
"""Positions of steps that one instruction applies."""


class _ReadyQueue:
    """The steps (gates, or merged one-qubit rotations) that are ready to run. Steps that share an axis on every common
    qubit commute, and may be reordered.
    """

    def __init__(
        self,
        steps: Sequence[FrameStep],
    ) -> None:
        self._steps = steps
        self.phases: list[int] = []
        self.others: list[int] = []
        # Each qubit's steps are split into runs that share an axis. A run is ready when the previous one is done.
        self._runs: dict[int, list[list[int]]] = defaultdict(list)
        self._blocker_counts = [0] * len(steps)
        axes: dict[int, str] = {}
        for position, step in enumerate(steps):
            for qubit, axis in zip(step.qubits, step.axes, strict=True):
                if axis == ANY_AXIS or axes.get(qubit) != axis:
                    self._runs[qubit].append([])
                axes[qubit] = axis
                self._runs[qubit][-1].append(position)
                self._blocker_counts[position] += len(self._runs[qubit]) > 1
        self._remaining_counts = {qubit: len(runs[0]) for qubit, runs in self._runs.items()}
        self._later_runs = {qubit: iter(runs[1:]) for qubit, runs in self._runs.items()}
        unblocked = [k for k, n_blockers in enumerate(self._blocker_counts) if not n_blockers]
        self.mark_done([k for k in unblocked if not self._enqueue_step(k)])

    def _enqueue_step(self, position: int) -> bool:
        """Queue the step at `position` and return True, or return False if it is a CX or CZ, which needs no
        instruction.
        """
        if (step_type := self._steps[position].step_type) in (StepType.CX, StepType.CZ):
            return False
        (self.phases if step_type is StepType.PHASE else self.others).append(position)
        return True

    def mark_done(self, positions: Sweep) -> None:
        """Remove the steps at `positions` from the queue, and enqueue the steps that they were blocking."""
        done, done_set = list(positions), set(positions)
        self.phases, self.others = ([k for k in ready if k not in done_set] for ready in (self.phases, self.others))
        for position in done:  # The list grows by the steps that need no instruction.
            for qubit in self._steps[position].qubits:
                self._remaining_counts[qubit] -= 1
                if self._remaining_counts[qubit]:
                    continue
                run = next(self._later_runs[qubit], [])
                self._remaining_counts[qubit] = len(run)
                for later in run:
                    self._blocker_counts[later] -= 1
                    if not self._blocker_counts[later] and not self._enqueue_step(later):
                        done.append(later)


def choose_block_bits(n_bits: int) -> int:
    """Return log2 of the number of SIMD vectors in one cache-sized block of a state of 2**n_bits vectors."""
    return n_bits if n_bits <= MAX_SINGLE_BLOCK_BITS else BLOCK_BITS


def split_into_passes(
    steps: Sequence[FrameStep],
    frame_qubits: Sequence[tuple[FrameQubit, ...]],
    n_bits: int,
    lane_bits: int,
    pinned: Sequence[int] = (),
) -> Iterator[tuple[BitSpan, list[Sweep]]]:
    """Schedule the gates `steps`, which act on `frame_qubits`, into passes, each of which visits the state one
    cache-sized block at a time. Yield (span of a block, groups of gates that share an instruction) for each pass.

    A span is a subspace of the vector indices, which have `n_bits` bits. Every span includes the `pinned` masks.
    """
    queue = _ReadyQueue(steps)
    x_masks = [[qubit.x_mask >> lane_bits for qubit in qubits] for qubits in frame_qubits]
    max_block_bits = choose_block_bits(n_bits)

    def can_join_sweep(position: int, sweep: Sweep) -> bool:
        """Return whether the step at `position` fits in `sweep`: up to three independent X masks, and one
        in the lanes.
        """
        if steps[position].step_type is StepType.DENSE or not all(
            are_independent(*frame_qubits[position], *frame_qubits[k]) for k in sweep
        ):
            return False
        (x_mask,) = x_masks[position]
        sweep_masks = [x_masks[k][0] for k in sweep]
        if not x_mask:
            return all(sweep_masks)
        sweep_span = BitSpan(sweep_masks)
        return len(sweep_span) < GATES_PER_SWEEP and x_mask not in sweep_span

    def select_next_sweep(span: BitSpan, is_first: bool) -> Sweep:
        """Return the next sweep of ready steps, extending `span` in place to include their X masks.

        Steps within `span` come first, and then those that became ready last, so that a pass goes deep.
        """
        positions_in_span = [k for k in queue.others if all(x_mask in span for x_mask in x_masks[k])]
        sweep: Sweep = []
        for k in positions_in_span + [k for k in reversed(queue.others) if k not in positions_in_span]:
            if sweep and not can_join_sweep(k, sweep):
                continue
            if len(span) + len(BitSpan(map(span.reduce_mask, x_masks[k]))) <= max_block_bits or (
                is_first and not sweep
            ):
                span.extend(x_masks[k])
                sweep.append(k)
                if len(sweep) > GATES_PER_SWEEP or steps[k].step_type is StepType.DENSE:
                    break
        return sweep

    while queue.phases or queue.others:
        span = BitSpan([*pinned, *list_unit_masks(RUN_BITS)])
        sweeps: list[Sweep] = []
        # Phases are deferred until no other step is ready, so that one sweep takes as many as possible.
        while True:
            sweep = select_next_sweep(span, not sweeps) if queue.others else queue.phases
            if not sweep:
                break
            sweeps.append(sweep)
            queue.mark_done(sweep)
        for unit in list_unit_masks(n_bits):
            if len(span) < max_block_bits:
                span.extend([unit])
        yield span, sweeps
