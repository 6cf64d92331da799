"""Reservoir trajectories on the simulator. Disconnected groups of qubits run separately, and identical ones once."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate
from ketlearn.backends.simulator.methods.density.mixed_states import ProcessSet, build_estimate
from ketlearn.backends.simulator.methods.density.processes import (
    DEPOLARIZE,
    Process,
    build_process,
    make_expectation_gate,
    make_ground_vector,
    to_process_gate,
)
from ketlearn.backends.simulator.methods.density.signals import Signals
from ketlearn.backends.simulator.methods.tensor_network.trajectories import NetworkState
from ketlearn.backends.simulator.noisy_steps import build_noisy_step, check_step_noise
from ketlearn.backends.simulator.requests import Trajectories
from ketlearn.backends.simulator.sampling.shared_shots import MAX_JOINT_QUBITS, ShotPlan, plan_circuit_shots
from ketlearn.backends.simulator.sharding import advance_process_shards
from ketlearn.circuits.cones import label_components
from ketlearn.circuits.program import Gate, Pauli
from ketlearn.circuits.steps import Step
from ketlearn.noise import Noise
from ketlearn.noise.insertion import compute_survival_probability
from ketlearn.runtime.memory import require_memory

# The number of floats in one chunk of time steps, which are in memory besides the result.
_CHUNK_SIZE = 1 << 21


@dataclass(frozen=True, eq=False)
class SimulatedState:
    """The state of a simulated reservoir. Running from it does not change it.

    Attributes
    ----------
    vectors : ndarray of shape (n_sequences, n_entries)
        The Pauli vectors of the distinct connected groups of qubits, side by side.
    layout : str
        A digest of which groups there are.
    """

    vectors: Floats
    layout: str


@lru_cache(maxsize=64)
def _label_components(edges: frozenset[tuple[int, ...]], n_qubits: int) -> list[int]:
    """Return the connected component's label for each of `n_qubits` qubits, in the hypergraph of `edges`."""
    return label_components(edges, n_qubits)


def _build_noisy_gates(step: Step, noises: tuple[Noise, ...], signals: Signals) -> tuple[list[Gate], list[list[Gate]]]:
    """Return the gates that prepare the initial state of `step`, and the gates before each of its reads.

    They include the step's noise and `noises`. Their angles are registered in `signals`.
    """
    initial, program, segments = build_noisy_step(step, noises)
    initial_angles, angles = signals.register_angles(initial, ()), signals.register_angles(program, step.weights)
    initial_gates = [to_process_gate(gate, initial_angles) for gate in initial.gates]
    return initial_gates, [[to_process_gate(gate, angles) for gate in gates] for gates in segments]


def _label_qubit_groups(step: Step, gates: Iterable[Gate], is_depolarized: bool) -> list[int]:
    """Return the label of each qubit's connected group under `gates`, including the reads of `step` if
    `is_depolarized`.
    """
    edges = {gate.qubits for gate in gates}
    if is_depolarized:  # Each group's reduced state stays correct, but the groups become correlated.
        edges |= {pauli.qubits for pauli in step.paulis}
    return _label_components(frozenset(edges), step.program.n_qubits)


def _split_step(
    step: Step, initial_gates: list[Gate], segments: list[list[Gate]], noises: tuple[Noise, ...]
) -> tuple[dict[int, tuple[Process, Process]], list[list[tuple[int, int]]]]:
    """Split `step`, given as `initial_gates` and the `segments` of gates before each read, into connected groups.

    Return (initial process, step process) for each group that is read, by label, and each output's factors as pairs of
    (group label, index of the expectation value in that group).
    """
    survival_probability = compute_survival_probability(noises)
    labels = _label_qubit_groups(step, itertools.chain(initial_gates, *segments), survival_probability < 1)
    qubits, starts, bodies = defaultdict(list), defaultdict(list), defaultdict(list)
    for qubit, label in enumerate(labels):
        qubits[label].append(qubit)
    for gate in initial_gates:
        starts[labels[gate.qubits[0]]].append(gate)
    counts: dict[int, int] = defaultdict(int)

    def add_read(label: int, part: Pauli) -> tuple[int, int]:
        """Append a read of `part` to group `label`, and return (label, index of its expectation value)."""
        bodies[label].append(make_expectation_gate(part, noises))
        counts[label] += 1
        return label, counts[label] - 1

    outputs = []
    for gates in segments:
        for gate in gates:
            bodies[labels[gate.qubits[0]]].append(gate)
        if gates is segments[-1] and survival_probability < 1:
            for label in qubits:
                bodies[label].append(Gate(DEPOLARIZE, (), transfer=np.float64(survival_probability).tobytes()))
        outputs += [[add_read(*part) for part in _split_pauli_by_group(pauli, labels).items()] for pauli in step.paulis]
    return {k: (build_process(starts[k], qubits[k]), build_process(bodies[k], qubits[k])) for k in counts}, outputs


class StepPlan:
    """The distinct groups of qubits of some reservoirs' `steps`, and how their expectation values form the outputs."""

    def __init__(self, steps: Sequence[Step], noises: tuple[Noise, ...]) -> None:
        check_step_noise(steps, noises)
        self.signals = Signals(max(step.program.n_inputs for step in steps))
        self._group_indices: dict[tuple[Process, Process], int] = {}
        self.groups: list[list[int]] = []
        """For each step, the distinct groups that it runs."""
        # An output is a product of expectation values, each identified by its distinct group and its index there.
        outputs = [factors for step in steps for factors in self._add_step(step, noises)]
        self.starts, self.steps = (ProcessSet(processes) for processes in zip(*self._group_indices, strict=True))
        columns = [[self.steps.expectation_starts[group] + k for group, k in factors] for factors in outputs]
        self.n_outputs = len(columns)
        self._outputs_are_expectations = columns == [[k] for k in range(self.steps.n_expectations)]
        self.factors = np.ascontiguousarray(np.transpose(list(itertools.zip_longest(*columns, fillvalue=-1))), np.int64)
        """For each output, the indices of the expectation values whose product it is, padded with -1."""
        widths = [start.n_qubits for start, _ in self._group_indices]
        self.layout = hashlib.blake2b(repr((widths, columns)).encode(), digest_size=8).hexdigest()

    def _add_step(self, step: Step, noises: tuple[Noise, ...]) -> list[list[tuple[int, int]]]:
        """Register the connected qubit groups of the reservoir `step` under `noises`, and return each output's factors.

        An output is a product of expectation values, each given as (group index, index of the value in that group).
        """
        start, segments = _build_noisy_gates(step, noises, self.signals)
        processes, outputs = _split_step(step, start, segments, step.noise + noises)
        groups = {
            label: self._group_indices.setdefault(pair, len(self._group_indices)) for label, pair in processes.items()
        }
        self.groups.append([groups[label] for label in sorted(groups)])
        return [[(groups[label], k) for label, k in factors] for factors in outputs]

    def prepare_initial_states(self, context: SimulationContext, n_sequences: int) -> Floats:
        """Return the initial Pauli vectors of all the groups, with shape (n_sequences, entries)."""
        if not any(start.gates for start in self.starts.members):
            zeros = [make_ground_vector(start.n_qubits) for start in self.starts.members]
            return np.tile(np.concatenate(zeros), (n_sequences, 1))
        vectors = np.empty((1, self.starts.n_entries))
        self.starts.advance_states(context, np.zeros((1, 1, len(self.signals))), vectors, fresh=True)
        return np.repeat(vectors, n_sequences, axis=0)

    def advance_states(self, context: SimulationContext, inputs: Floats, vectors: Floats) -> Floats:
        """Advance the Pauli `vectors` in place through the (sequences, steps, inputs) `inputs`, and return
        the outputs.
        """
        values = advance_process_shards(context, self.steps, self.signals.compute_signals(inputs), vectors)
        if self._outputs_are_expectations:
            return values
        outputs = values.take(self.factors[:, 0], axis=2)
        for columns in self.factors.T[1:]:
            outputs[..., columns >= 0] *= values[..., columns[columns >= 0]]
        return outputs


def _split_pauli_by_group(pauli: Pauli, labels: list[int]) -> dict[int, Pauli]:
    """Return the part of `pauli` on each group of qubits, keyed by the group's label in `labels`."""
    parts: dict[int, Pauli] = {}
    for qubit, axis in zip(*pauli, strict=True):
        before = parts.get(labels[qubit], Pauli((), ""))
        parts[labels[qubit]] = Pauli((*before.qubits, qubit), before.axes + axis)
    return parts or {labels[0]: pauli}


_plan_steps = lru_cache(maxsize=8)(StepPlan)


@lru_cache(maxsize=8)
def _plan_with_shots(steps: tuple[Step, ...], noises: tuple[Noise, ...]) -> tuple[StepPlan, ShotPlan]:
    """Return the simulation plan of the reservoirs `steps` under `noises`, and the plan that samples its outputs.

    The first also computes the products of Pauli strings that determine the joint distribution of shared shots.
    """
    for max_joint_qubits in (MAX_JOINT_QUBITS, 0):
        shot_plans = [plan_circuit_shots((step.initial, step.program), step.paulis, max_joint_qubits) for step in steps]
        plan = _plan_steps(
            tuple(step._replace(paulis=paulis) for step, (paulis, _) in zip(steps, shot_plans, strict=True)), noises
        )
        # Otherwise an exact run could not continue from its states.
        if plan.groups == _plan_steps(steps, noises).groups:
            break
    reads = [shots for step, (_, shots) in zip(steps, shot_plans, strict=True) for _ in range(step.n_reads)]
    return plan, ShotPlan.from_plans(reads)


def get_seed_key(steps: Sequence[Step], inputs: Floats) -> tuple[Any, ...]:
    """Return the values that identify a request for the trajectories of `steps` on `inputs`, to derive its seed."""
    return [step.program.digest for step in steps], np.array([w for step in steps for w in step.weights]), inputs


def estimate_trajectories(request: Trajectories, context: SimulationContext, _: float) -> MethodEstimate | None:
    """Return the estimate for the trajectories in `request`, or None if they continue from a tensor-network state."""
    if isinstance(request.state, NetworkState):
        return None
    plan, (n_sequences, n_steps) = _plan_steps(request.steps, context.noise), request.inputs.shape[:2]
    usage = plan.steps, n_sequences * (1 if request.state is None else 2), n_sequences
    estimate = build_estimate(
        [usage], context, 8 * n_sequences * n_steps * plan.n_outputs, partial(_compute_trajectories, context, *request)
    )
    return estimate._replace(seconds=n_steps * estimate.seconds)


def restore_state(
    context: SimulationContext, steps: tuple[Step, ...], state: SimulatedState | None, n_sequences: int
) -> tuple[StepPlan, ShotPlan | None, SimulatedState]:
    """Return the simulation plan of the reservoirs `steps`, its sampling plan or None, and a copy of `state`.

    If `state` is None, return the initial state of `n_sequences` sequences. Raise ValueError if it does not match.
    """
    exact_plan = _plan_steps(steps, context.noise)
    plan, shot_plan = _plan_with_shots(steps, context.noise) if context.shots else (exact_plan, None)
    if state is None:
        return plan, shot_plan, SimulatedState(plan.prepare_initial_states(context, n_sequences), exact_plan.layout)
    if isinstance(state, SimulatedState) and (state.layout, len(state.vectors)) == (exact_plan.layout, n_sequences):
        return plan, shot_plan, SimulatedState(state.vectors.copy(), exact_plan.layout)
    raise ValueError("state must come from an earlier run of this reservoir, on as many sequences.")


def _compute_trajectories(
    context: SimulationContext, steps: tuple[Step, ...], inputs: Floats, state: SimulatedState | None
) -> tuple[Floats, SimulatedState]:
    """Run the reservoirs `steps` on the (sequences, steps, inputs) `inputs`, from `state` or from their initial state.

    Return the (sequences, steps, outputs) outputs, sampled if `context` has shots, and the final state.
    """
    n_sequences, n_steps = inputs.shape[:2]
    plan, shot_plan, final_state = restore_state(context, steps, state, n_sequences)
    n_outputs = plan.n_outputs if shot_plan is None else len(shot_plan.output_entries)

    def run_chunk(start: int) -> Floats:
        outputs = plan.advance_states(context, inputs[:, start : start + steps_per_chunk], final_state.vectors)
        if shot_plan is None:
            return outputs
        sampled = shot_plan.sample_expectations(context, outputs.reshape(-1, plan.n_outputs), start * n_sequences)
        return sampled.reshape(n_sequences, -1, n_outputs)

    steps_per_chunk = max(1, _CHUNK_SIZE // (n_sequences * (plan.n_outputs + len(plan.signals))))
    if 0 < n_steps <= steps_per_chunk:
        out = run_chunk(0)
    else:
        out = np.empty((n_sequences, n_steps, n_outputs))
        for start in range(0, n_steps, steps_per_chunk):
            out[:, start : start + steps_per_chunk] = run_chunk(start)
    return out, final_state


def compute_state_distances(
    context: SimulationContext, steps: Sequence[Step], input_chunks: Sequence[Floats], rng: np.random.RandomState
) -> Floats:
    """Return the distance between two runs of the reservoirs `steps`, before the first of `input_chunks` and after
    each.

    One run starts in the reservoir's initial state, and the other in a random product state drawn from `rng`. The
    distance is the Frobenius norm of rho - rho', for the connected group of qubits where that is largest.
    """
    plan = _plan_steps(tuple(steps), context.noise)
    operation_name = f"Comparing states of {plan.steps.width} connected qubits"
    require_memory(
        plan.steps.estimate_bytes(context, 4), context.memory_limit_bytes, operation_name, "Use fewer connected qubits."
    )
    vectors, starts = plan.prepare_initial_states(context, 2), plan.steps.state_starts
    for start, stop in itertools.pairwise(starts):
        random_vector = np.ones(1)
        while len(random_vector) < stop - start:
            bloch = rng.normal(size=3)
            random_vector = np.kron(random_vector, [1, *bloch / np.linalg.norm(bloch)])
        vectors[1, start:stop] = random_vector

    def compute_distance() -> float:
        squares = np.add.reduceat((vectors[0] - vectors[1]) ** 2, starts[:-1])
        return float(np.sqrt(squares / np.sqrt(np.diff(starts))).max())

    results = [compute_distance()]
    for inputs in input_chunks:
        plan.advance_states(context, np.stack([inputs, inputs]), vectors)
        results.append(compute_distance())
    return np.array(results)
