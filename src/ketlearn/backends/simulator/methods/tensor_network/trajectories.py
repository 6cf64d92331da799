"""Connected reservoirs as truncated networks in the Pauli basis. One tape runs every step and carries the state.

A state holds the networks of the last few bonds, so a continued run measures the error that has accumulated since the
first step. If it needs a larger bond, it replays the earlier inputs at that bond.
"""

import hashlib
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
lazy from scipy.signal import lfilter

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationResult, UnsupportedRequestError
from ketlearn.backends.simulator.methods.tensor_network.bond_search import (
    MIXED_EXPONENT,
    BondPlan,
    BondSearch,
    BondTrial,
    select_sample_indices,
)
from ketlearn.backends.simulator.methods.tensor_network.expectations import convert_pauli_strings
from ketlearn.backends.simulator.methods.tensor_network.gates import (
    apply_gates,
    build_angle_inputs,
    build_readout_channels,
    get_gate_edges,
)
from ketlearn.backends.simulator.methods.tensor_network.loop_search import converge_with_loops
from ketlearn.backends.simulator.methods.tensor_network.plan_cache import cache_network_plan
from ketlearn.backends.simulator.methods.tensor_network.truncated_expectations import WeightReadout
from ketlearn.backends.simulator.noisy_steps import NoisyStep, build_noisy_step, check_step_noise
from ketlearn.backends.simulator.requests import Trajectories
from ketlearn.backends.simulator.sampling.shared_shots import ShotPlan, plan_shots
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.steps import Step
from ketlearn.engine.network.interpreter import NetworkTape, run_network_tape
from ketlearn.engine.network.loops import ExpectationReadout, ExpectationRecorder, count_loops
from ketlearn.engine.network.recorder import TapeRecorder, Tensor
from ketlearn.engine.network.truncation import TruncatedNetwork
from ketlearn.noise import Noise
from ketlearn.runtime.simd import pad_to_lanes

# The cost is predicted from this many steps.
_SAMPLE_STEP_COUNT = 48
_STEPS_PER_CHUNK = 256
# An error estimate compares this many bonds.
_CHECKPOINT_COUNT = 3
# The squared floors of earlier steps add up, each multiplied by this for every step since.
_FLOOR_DECAY = 0.9

Checkpoint = tuple[list[Floats], Floats, Floats]
"""One bond's run so far: each reservoir's tensors, and each sequence's total discarded weight and error floor."""


@dataclass(frozen=True, eq=False)
class NetworkState:
    """The state of a reservoir that is simulated within a tolerance. Running from it does not change it.

    Attributes
    ----------
    tensors : list of ndarray
        For each reservoir, the (sequences, entries) of its network.
    layout : str
        A digest of the networks' shapes.
    bond : int
        The bond of `tensors`. A continued run uses at least this bond.
    error, discarded : float
        The estimated error, and the most weight that a sequence has discarded since its first step.
    digest : str
        A digest of the circuits, weights and noise that `inputs` ran through.
    inputs : ndarray of shape (n_sequences, n_steps, n_inputs), optional
        The inputs so far, which are replayed if a later step needs a larger bond.
    origin : NetworkState, optional
        The state before `inputs`, if it was not the initial one.
    checkpoints : dict
        The runs that the error estimate compares, by (whether it is a loop correction, bond).
    """

    tensors: list[Floats]
    layout: str
    bond: int
    error: float
    discarded: float
    digest: str = ""
    inputs: Floats | None = None
    origin: NetworkState | None = None
    checkpoints: dict[tuple[bool, int], Checkpoint] = field(default_factory=dict)


class _ReservoirPlan(NamedTuple):
    """One reservoir's recorded tensor operations at one bond dimension: for its initial state, and for a time step."""

    step: Step
    noisy: NoisyStep
    initial_tape: NetworkTape
    tape: NetworkTape
    readouts: list[tuple[int, ExpectationReadout]]
    """For each read, the offset of its outputs on the tape, and their readout."""
    weight_readout: WeightReadout

    def build_initial_tensors(self, n_sequences: int, context: SimulationContext) -> Floats:
        """Return the reservoir's initial state as flattened network tensors, with shape (n_sequences, entries)."""
        batch = CircuitBatch(self.noisy.initial, np.zeros((1, 0)), np.empty(0))
        return np.repeat(
            run_network_tape(self.initial_tape, build_angle_inputs(batch, True)[None], context.workers)[0, :1],
            n_sequences,
            axis=0,
        )

    def advance_steps(
        self, inputs: Floats, tensors: Floats, context: SimulationContext
    ) -> tuple[Floats, Floats, Floats, Floats]:
        """Run the reservoir on the (sequences, steps, inputs) `inputs`, from the flattened network `tensors`.

        Return the (sequences, steps, outputs) expectation values, the (sequences, steps) weights that truncation
        discarded, the (sequences, steps) lower limits on the error, and the final tensors. `tensors` has shape
        (sequences, entries), and is not modified.
        """
        n_sequences, program = len(inputs), self.noisy.program
        lanes = np.minimum(np.arange(pad_to_lanes(n_sequences)), n_sequences - 1)
        resident, values = tensors[lanes], np.empty((*inputs.shape[:2], self.step.n_outputs))
        discarded, floors = np.empty((2, *inputs.shape[:2]))
        for first_step in range(0, inputs.shape[1], _STEPS_PER_CHUNK):
            step_slice = slice(first_step, first_step + _STEPS_PER_CHUNK)
            rows = inputs[lanes, step_slice, : program.n_inputs].swapaxes(0, 1)
            batch = CircuitBatch(program, rows.reshape(len(rows) * len(lanes), -1), np.array(self.step.weights))
            angles = build_angle_inputs(batch, True).reshape(-1, *rows.shape[:2]).swapaxes(0, 1)
            outputs = run_network_tape(self.tape, angles, context.workers, resident)[:, :n_sequences].swapaxes(0, 1)
            flat_outputs = outputs.reshape(-1, outputs.shape[2])
            reads = [readout.compute_expectations(flat_outputs[:, start:]) for start, readout in self.readouts]
            values[:, step_slice] = np.hstack(reads).reshape(n_sequences, len(rows), -1)
            discarded[:, step_slice], floors[:, step_slice] = self.weight_readout.read_weights(outputs)
        return values, discarded, floors, resident[:n_sequences]


def _get_step_edges(noisy: NoisyStep) -> list[tuple[int, int]]:
    """Return the sorted pairs of qubits that a gate connects in the reservoir `noisy`: its tensor network's edges.

    Both the initial circuit and the time step count.
    """
    return sorted(get_gate_edges([*noisy.initial.gates, *(gate for gates in noisy.segments for gate in gates)]))


def _record_reservoir(
    parent_recorder: TapeRecorder, step: Step, noises: tuple[Noise, ...], bond: int, is_correction: bool
) -> _ReservoirPlan:
    """Record the tensor operations of the reservoir `step` under `noises`, at bond dimension `bond`.

    Return the operations for the initial state and for one time step. They count towards the multiply-add limit of
    `parent_recorder`.

    The outputs are belief-propagation values or, if `is_correction`, their correction for loops.
    """
    noisy = build_noisy_step(step, noises)
    initial_network, network = (TruncatedNetwork(parent_recorder.create_sibling(), bond) for _ in range(2))
    for each_network in (initial_network, network):
        each_network.create_bonds(step.program.n_qubits, _get_step_edges(noisy))
    apply_gates(initial_network, noisy.initial.gates)
    resident, readouts = network.load_resident_tensors(), []
    outputs: list[Tensor] = []
    boundary_weights: list[Tensor] = []
    for gates in noisy.segments:
        apply_gates(network, gates)
        measured, expectations = network.copy(), ExpectationRecorder(convert_pauli_strings(step.paulis))
        apply_gates(measured, build_readout_channels(step.noise + noises, step.program.n_qubits))
        measured.converge_messages()
        if is_correction:
            expectations.add_loop_correction(measured, bond)
        else:
            expectations.add_beliefs(measured)
        readouts.append((4 * len(outputs), expectations.build_readout()))
        outputs += expectations.outputs
        boundary_weights += expectations.discarded_weights
    carried = list(zip(resident, network.export_tensors(), strict=True))
    tape = network.recorder.build_tape(outputs + boundary_weights + network.retained_fractions, carried)
    sizes = 4 * len(outputs), len(boundary_weights)
    weight_readout = WeightReadout.from_network(network, step.paulis, *sizes, is_correction)
    return _ReservoirPlan(
        step,
        noisy,
        initial_network.recorder.build_tape(initial_network.export_tensors()),
        tape,
        readouts,
        weight_readout,
    )


@cache_network_plan
def _plan_reservoirs(
    parent_recorder: TapeRecorder, steps: tuple[Step, ...], noises: tuple[Noise, ...], bond: int, is_correction: bool
) -> list[_ReservoirPlan]:
    """Return the recorded tensor operations of each reservoir in `steps` under `noises`, at bond dimension `bond`.

    The outputs are belief-propagation values or, if `is_correction`, their correction for loops.
    """
    return [_record_reservoir(parent_recorder, step, noises, bond, is_correction) for step in steps]


def _estimate_memory(members: list[_ReservoirPlan], inputs: Floats, context: SimulationContext) -> int:
    """Return the peak bytes for running the reservoir plans `members` on the (sequences, steps, inputs) `inputs`."""
    n_lanes, n_outputs = pad_to_lanes(len(inputs)), sum(member.step.n_outputs for member in members)
    state_size = sum(n_lanes * member.initial_tape.n_outputs for member in members)
    chunk_bytes = max(
        context.workers.count * member.tape.workspace_bytes + 24 * _STEPS_PER_CHUNK * n_lanes * member.tape.n_outputs
        for member in members
    )
    return 24 * (state_size + inputs.shape[0] * inputs.shape[1] * n_outputs) + chunk_bytes


def _compute_digest(description: object) -> str:
    """Return a 16-digit hexadecimal hash of `repr(description)`."""
    return hashlib.blake2b(repr(description).encode(), digest_size=8).hexdigest()


def _resize_bonds(
    noisy: NoisyStep, tensors: Floats, old_bond: int, new_bond: int, context: SimulationContext
) -> Floats:
    """Return the flattened network `tensors` of the reservoir `noisy`, converted to bond dimension `new_bond`.

    `tensors` has shape (sequences, entries) and bond dimension `old_bond`. Each bond is padded or truncated.
    """
    network = TruncatedNetwork(TapeRecorder(float), old_bond)
    network.create_bonds(noisy.program.n_qubits, _get_step_edges(noisy))
    network.load_resident_tensors()
    network.max_bond = new_bond
    resident = tensors[np.minimum(np.arange(pad_to_lanes(len(tensors))), len(tensors) - 1)]
    tape = network.recorder.build_tape(network.export_tensors())
    return run_network_tape(tape, np.empty((1, 0, len(resident))), context.workers, resident)[0, : len(tensors)]


def _advance_members(
    members: list[_ReservoirPlan], inputs: Floats, checkpoint: Checkpoint, context: SimulationContext
) -> tuple[BondTrial, Checkpoint]:
    """Run the reservoir plans `members` on `inputs` from `checkpoint`, and return their results and a new checkpoint.

    The results are the concatenated outputs, with each sequence's discarded weight and lower limit on the error. A
    checkpoint has the reservoirs' tensors, and those two amounts so far.
    """
    tensors, discarded, floor = checkpoint
    results = (member.advance_steps(inputs, start, context) for member, start in zip(members, tensors, strict=True))
    values, weights, step_floors, final_tensors = zip(*results, strict=True)
    discarded = discarded + np.hstack(weights).sum(axis=1)
    squares = np.column_stack([floor, np.max(step_floors, axis=0)]) ** 2
    floors = np.sqrt(lfilter([1.0], [1.0, -_FLOOR_DECAY], squares))
    return BondTrial(np.concatenate(values, axis=2), discarded, floors.max(axis=1)), (
        list(final_tensors),
        discarded,
        floors[:, -1],
    )


def _sample_outputs(values: Floats, steps: tuple[Step, ...], context: SimulationContext) -> Floats:
    """Return a reservoir run's expectation `values` clipped to [-1, 1], with shot noise if `context.shots` is set.

    `values` has shape (sequences, steps, outputs), and comes from the reservoirs `steps`. Each Pauli string has
    independent shots.
    """
    if not context.shots or not values.size:
        return values.clip(-1, 1)
    plans = [plan_shots(step.paulis, [], step.program.n_qubits, 0)[1] for step in steps for _ in range(step.n_reads)]
    return (
        ShotPlan.from_plans(plans)
        .sample_expectations(context, values.clip(-1, 1).reshape(-1, values.shape[2]))
        .reshape(values.shape)
    )


class _Continuation:
    """One run of reservoirs on input sequences, as tensor networks at each bond dimension that is tried."""

    def __init__(self, request: Trajectories, context: SimulationContext, max_seconds: float) -> None:
        self._steps, self._inputs, state = request
        self._context, self._max_seconds = context, max_seconds
        noisy_steps = [build_noisy_step(step, context.noise) for step in self._steps]
        self._layout = _compute_digest([(noisy.program.n_qubits, _get_step_edges(noisy)) for noisy in noisy_steps])
        self._digest = _compute_digest(
            [context.noise, *((step.program.digest, step.weights, step.noise) for step in self._steps)]
        )
        self._origin: NetworkState | None = state
        self._history: Floats = self._inputs[:, :0]
        self._starts: dict[tuple[bool, int], Checkpoint] = {}
        self._ends: dict[tuple[bool, int], Checkpoint] = {}
        if state is not None:
            if (state.layout, len(state.tensors[0])) != (self._layout, len(self._inputs)):
                raise ValueError("state must come from an earlier run of this reservoir, on as many sequences.")
            # Inputs that ran through other circuits cannot be replayed, so the state itself is then the origin.
            if state.digest == self._digest:
                self._origin, self._history = state.origin, state.inputs
                self._starts = state.checkpoints
        self._min_bond = state.bond if state else 0
        self.search = self._build_search(False, self._min_bond)
        self.loop_search: BondSearch | None = None
        if any(count_loops(_get_step_edges(noisy)) for noisy in noisy_steps):
            loop_bond = max((bond for is_correction, bond in self._starts if is_correction), default=0)
            self.loop_search = self._build_search(True, loop_bond)

    def _build_search(self, is_correction: bool, min_bond: int) -> BondSearch:
        """Return a search over bond dimensions from `min_bond`, for the reservoirs' belief-propagation outputs.

        If `is_correction`, the search is for the correction of those outputs for loops.
        """
        settings = MIXED_EXPONENT, len(self._inputs), self._max_seconds, self._context
        return BondSearch(partial(self._plan_bond, is_correction), *settings, is_separable=False, min_bond=min_bond)

    def _replay_history(self, members: list[_ReservoirPlan], bond: int) -> Checkpoint:
        """Rerun the reservoir plans `members` on all earlier inputs at bond dimension `bond`. Return their checkpoint.

        They start from the state `_origin` or, without one, from their initial state. A checkpoint has their tensors,
        and each sequence's discarded weight and lower limit on the error.
        """
        if self._origin is None:
            tensors = [member.build_initial_tensors(len(self._inputs), self._context) for member in members]
        else:
            pairs = zip(members, self._origin.tensors, strict=True)
            tensors = [
                _resize_bonds(member.noisy, start, self._origin.bond, bond, self._context) for member, start in pairs
            ]
        zeros = np.zeros(len(self._inputs))
        return _advance_members(members, self._history, (tensors, zeros, zeros), self._context)[1]

    def _plan_bond(self, is_correction: bool, bond: int, max_seconds: float) -> BondPlan:
        """Return a `BondPlan`, which runs the reservoirs on the inputs at bond dimension `bond` and estimates the cost.

        The run first replays the earlier inputs if no state was saved at `bond`. If `is_correction`, it computes the
        loop
        correction to belief propagation. `max_seconds` limits the predicted duration of a trial on a few time steps.
        """
        start = self._starts.get((is_correction, bond))
        step_count = self._inputs.shape[1] + (0 if start else self._history.shape[1])
        sample_step_count = min(max(1, step_count), _SAMPLE_STEP_COUNT)
        members = _plan_reservoirs(
            True, max_seconds / sample_step_count, self._steps, self._context.noise, bond, is_correction
        )

        def run_rows(_: Indices) -> BondTrial:
            checkpoint = start or self._replay_history(members, bond)
            trial, self._ends[is_correction, bond] = _advance_members(members, self._inputs, checkpoint, self._context)
            return trial

        def estimate_seconds(row_count: int) -> float:
            count = step_count if row_count == len(self._inputs) > 1 else sample_step_count
            return count * sum(member.tape.estimate_seconds(row_count) for member in members)

        return BondPlan(run_rows, estimate_seconds, _estimate_memory(members, self._inputs, self._context))

    def converge_steps(self) -> tuple[Floats, NetworkState]:
        """Raise the bond dimension until the reservoirs' outputs at every time step are within the context's tolerance.

        Return those (sequences, steps, outputs) values and the final state. Raise `UnsupportedRequestError` if the
        tolerance, less the error of the starting state, cannot be met.
        """
        origin_error = self._origin.error if self._origin else 0.0
        tolerance = (self._context.tolerance or 0.0) - origin_error
        if tolerance <= 0:
            raise UnsupportedRequestError(f"starts from a state whose error is about {origin_error:.2g}", origin_error)
        values, errors = converge_with_loops(self.search, self.loop_search, np.arange(len(self._inputs)), tolerance)
        checkpoints: dict[tuple[bool, int], Checkpoint] = {}
        for is_correction in (False, True):
            keys = sorted(key for key in self._ends if key[0] == is_correction)
            checkpoints |= {key: self._ends[key] for key in keys[-_CHECKPOINT_COUNT:]}
        tensors, discarded, _ = checkpoints[False, self.search.bond]
        summary = self._layout, self.search.bond, origin_error + float(errors.max()), float(discarded.max())
        inputs = np.concatenate([self._history, self._inputs], axis=1)
        return values, NetworkState(tensors, *summary, self._digest, inputs, self._origin, checkpoints)


def estimate_network_trajectories(
    request: Trajectories, context: SimulationContext, max_seconds: float
) -> MethodEstimate:
    """Return the cost estimate for running the reservoirs of `request` as tensor networks of limited bond dimension.

    The estimate comes from simulating the first time steps of a few sequences, or the whole request if it continues
    from a state. Raise `UnsupportedRequestError` if `context.tolerance` cannot be met within `max_seconds`.
    """
    steps, inputs, state = request
    check_step_noise(steps, context.noise)
    sample_inputs = inputs
    if state is None:
        sample_inputs = inputs[select_sample_indices(len(inputs)), :_SAMPLE_STEP_COUNT]
    cost_ratio = (
        pad_to_lanes(len(inputs)) / pad_to_lanes(len(sample_inputs)) * inputs.shape[1] / max(1, sample_inputs.shape[1])
    )
    sample = _Continuation(Trajectories(steps, sample_inputs, state), context, max_seconds / max(1.0, cost_ratio))
    sample_result = sample.converge_steps()

    def run_all_steps() -> SimulationResult:
        values, final_state = sample_result
        if sample_inputs.shape != inputs.shape:
            values, final_state = _Continuation(request, context, max_seconds).converge_steps()
        return SimulationResult((_sample_outputs(values, steps, context), final_state), final_state.error)

    searches = [sample.search, sample.loop_search] if sample.loop_search else [sample.search]
    total_seconds = cost_ratio * sum(search.seconds for search in searches)
    memory = max(search.memory for search in searches)
    return MethodEstimate(total_seconds, memory, run_all_steps, f"bond {sample.search.bond}", sample_result[1].error)
