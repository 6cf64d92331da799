"""State vectors under evolutions that are too wide to be written as gates, by a Chebyshev series."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import (
    MethodEstimate,
    SimulationMethod,
    SimulationResult,
    UnsupportedRequestError,
)
from ketlearn.backends.simulator.methods.statevector.assembler import compute_pauli_masks
from ketlearn.backends.simulator.operators import build_hamiltonian
from ketlearn.backends.simulator.requests import (
    ExpectationGradient,
    Expectations,
    FisherKernelValues,
    Jacobian,
    OverlapGradient,
    Overlaps,
    ProbabilityGradient,
    Samples,
    States,
    count_pairs,
    get_operand_batches,
)
from ketlearn.backends.simulator.sampling.samples import estimate_sampling_from_states
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.derivatives import WeightOccurrences, build_scatter_add_matrix
from ketlearn.circuits.fusion import fold_parities
from ketlearn.circuits.program import (
    BACK_QUARTER_TURN,
    HALF_TURN,
    QUARTER_TURN,
    Gate,
    Pauli,
    Program,
    decode_square_matrix,
)
from ketlearn.engine.evolution.chebyshev import TERM_SECONDS, ChebyshevSeries, build_chebyshev_series, evolve_states
from ketlearn.engine.evolution.hermitian import multiply_on_axes
from ketlearn.engine.evolution.pauli_sums import (
    PauliSum,
    allocate_series_scratch,
    allocate_zero_states,
    apply_pauli_rotations,
    pack_states,
    unpack_states,
)
from ketlearn.engine.gram import (
    PRODUCT_SECONDS,
    FeatureBlock,
    compute_pairwise_matrix,
    estimate_pairwise_bytes,
    make_overlap_product_combiner,
)
from ketlearn.noise.insertion import has_only_global_noise
from ketlearn.runtime.memory import format_bytes
from ketlearn.runtime.threads import raise_if_cancelled

# Bytes for each amplitude: of the states that one thread holds, and of each Hamiltonian's diagonal.
_THREAD_BYTES, _DIAGONAL_BYTES = 112, 8


def _decompose_into_rotations(gate: Gate) -> list[Gate]:
    """Return `gate` as rotations, up to a global phase, if it is h, cx or cz. Return any other gate unchanged."""
    if gate.name == "h":
        return [Gate("rotation", gate.qubits, "Z", HALF_TURN), Gate("rotation", gate.qubits, "Y", QUARTER_TURN)]
    if gate.name not in ("cx", "cz"):
        return [gate]
    singles = [Gate("rotation", (q,), axis, QUARTER_TURN) for q, axis in zip(gate.qubits, gate.axes, strict=True)]
    return [*singles, Gate("rotation", gate.qubits, gate.axes, BACK_QUARTER_TURN)]


class _PauliMasks(NamedTuple):
    """The X masks, Z masks and phases of Pauli strings, as the engine's rotation routine takes them."""

    x: Integers
    z: Integers
    weights: Complexes

    @classmethod
    def from_paulis(cls, paulis: Any) -> _PauliMasks:
        """Return the masks of `paulis`, each of which has `qubits` and `axes`."""
        masks = [compute_pauli_masks(Pauli(p.qubits, p.axes), {qubit: qubit for qubit in p.qubits}) for p in paulis]
        x, z = np.array(masks, np.int64).reshape(-1, 2).T.copy()
        return cls(x, z, PauliSum(x, z, np.ones(len(x), complex)).weights)

    def apply_string(self, index: int, state: Floats) -> Floats:
        """Return -i P `state`, where P is the string at `index`."""
        out = state.copy()
        apply_pauli_rotations(out[0], *(array[index : index + 1] for array in self), np.array([math.pi]))
        return out


def _compute_real_inner_product(left: Floats, right: Floats) -> float:
    """Return Re <left|right> for two state vectors that are stored as real arrays, as by `pack_states`."""
    return float(left[0] @ right[0])


def _multiply_by_i(state: Floats) -> Floats:
    """Return i * `state`, for a state in lane layout: alternating vectors of real and imaginary parts."""
    vectors = state.reshape(-1, 2, 8)
    return np.stack([-vectors[:, 1], vectors[:, 0]], axis=1).reshape(1, -1)


class _EvolutionPlan:
    """A program as sequences of rotations, with evolutions and matrices between them."""

    def __init__(self, program: Program) -> None:
        self.n_qubits, self.size = program.n_qubits, 1 << program.n_qubits
        self.gates = [rotation for gate in fold_parities(program.gates) for rotation in _decompose_into_rotations(gate)]
        self.slots = np.array([gate.slot if gate.name != "unitary" else HALF_TURN for gate in self.gates], np.int64)
        self.strings = _PauliMasks.from_paulis(
            [gate if gate.name == "rotation" else Pauli((), "") for gate in self.gates]
        )
        self.chain = WeightOccurrences(program, self.slots)
        self.evolutions = [k for k, gate in enumerate(self.gates) if gate.generator]
        self._operators: dict[int, Any] = {}
        self._gate_slices: list[slice] = []
        for is_rotation, group in groupby(range(len(self.gates)), lambda k: self.gates[k].name == "rotation"):
            indices = list(group)
            self._gate_slices += (
                [slice(indices[0], indices[-1] + 1)] if is_rotation else [slice(k, k + 1) for k in indices]
            )

    def compute_angles(self, batch: CircuitBatch) -> Floats:
        """Return the (rows, gates) angles of `batch`. They are not reduced, since an evolution has no period."""
        angles = batch.program.angles
        batch.program.angles.evaluate_reduced(batch.rows, batch.weights)  # Raises if an angle is not finite.
        return np.ascontiguousarray(angles.gather_values(angles.evaluate(batch.rows, batch.weights), self.slots).T)

    def _get_operator(self, index: int) -> Any:
        """Return the Hamiltonian of the evolution gate at `index` as a `FlipOperator`, and its eigenvalue bounds."""
        if index not in self._operators:
            self._operators[index] = build_hamiltonian(
                self.gates[index].generator, self.gates[index].qubits, self.n_qubits
            ).evaluate_at()
        return self._operators[index]

    def estimate_seconds(self, angles: Floats) -> float:
        """Return the estimated seconds to prepare a state for every row of the (rows, gates) `angles`.

        Each evolution gate's cost is taken from its mean duration.
        """
        passes = 8 * len(self.gates)
        for k in self.evolutions if len(angles) else ():
            flips, bounds = self._get_operator(k)
            # Raises if the longest duration needs too many terms.
            build_chebyshev_series(bounds, float(np.abs(angles[:, k]).max()))
            passes += (len(flips.masks) + 2) * build_chebyshev_series(bounds, float(np.abs(angles[:, k]).mean())).length
        return len(angles) * (TERM_SECONDS * passes * self.size + 1e-4 * len(self._gate_slices))

    def _apply_gates(self, gate_slice: slice, state: Floats, angles: Floats, sign: int = 1) -> None:
        """Apply the gates in `gate_slice` to `state` in place, with one row's `angles`.

        With `sign` -1, invert one gate.
        """
        raise_if_cancelled()
        gate = self.gates[gate_slice.start]
        if gate.name == "rotation":
            apply_pauli_rotations(state[0], *(array[gate_slice] for array in self.strings), sign * angles[gate_slice])
        elif gate.generator:
            flips, bounds = self._get_operator(gate_slice.start)
            evolve_states(
                state,
                flips,
                build_chebyshev_series(bounds, sign * float(angles[gate_slice.start])),
                allocate_series_scratch(self.size),
            )
        else:
            matrix, axes = (
                decode_square_matrix(gate.unitary, complex),
                [self.n_qubits - qubit for qubit in reversed(gate.qubits)],
            )
            amplitudes = multiply_on_axes(
                matrix if sign > 0 else matrix.conj().T, unpack_states(state, self.size), axes, self.n_qubits
            )
            state[:] = pack_states(amplitudes.real, amplitudes.imag)

    def prepare_state(self, angles: Floats) -> Floats:
        """Return the circuit's final state vector for one row's gate `angles`, as a real array from `pack_states`."""
        state = allocate_zero_states(1, self.size)
        state[0, 0] = 1
        for gate_slice in self._gate_slices:
            self._apply_gates(gate_slice, state, angles)
        return state

    def compute_angle_derivatives(self, angles: Floats, state: Floats, costate: Floats) -> Floats:
        """Return Re <costate|d state / d angle> for each gate angle that depends on a weight, in one backward sweep.

        `state` is the final state for one row's `angles`, and `costate` is the adjoint vector. Both are overwritten.
        """
        derivatives, trainable = np.zeros(len(self.gates)), set(self.chain.angles.tolist())
        for k in range(len(self.gates) - 1, min(trainable, default=len(self.gates)) - 1, -1):
            if k in trainable and self.gates[k].generator:
                state_derivative = state.copy()
                evolve_states(
                    state_derivative,
                    self._get_operator(k)[0],
                    ChebyshevSeries(np.array([0, -1j]), 0.0, 1.0, 1),
                    allocate_series_scratch(self.size),
                )
                derivatives[k] = _compute_real_inner_product(costate, state_derivative)
            elif k in trainable:
                derivatives[k] = _compute_real_inner_product(costate, self.strings.apply_string(k, state)) / 2
            for vector in (state, costate):
                self._apply_gates(slice(k, k + 1), vector, angles, -1)
        return derivatives[self.chain.angles]


_get_plan = lru_cache(maxsize=4)(_EvolutionPlan)


def _compute_states(request: States, context: SimulationContext, plan: _EvolutionPlan) -> Complexes:
    """Return the (rows, 2**qubits) amplitudes of `request.batch`."""
    out = np.empty((len(request.batch.rows), plan.size), complex)
    _fill_states(context, plan, plan.compute_angles(request.batch), out)
    return out


def _fill_states(context: SimulationContext, plan: _EvolutionPlan, angles: Floats, out: Complexes) -> None:
    """Write into each row of `out` the amplitudes for that row of the (rows, gates) `angles`."""

    def fill_row(row: int) -> None:
        out[row] = unpack_states(plan.prepare_state(angles[row]), plan.size)[0]

    context.workers.map(fill_row, range(len(angles)))


def _compute_overlaps(request: Overlaps, context: SimulationContext, plan: _EvolutionPlan) -> Floats:
    """Return the fidelity matrix of `request`, from state vectors that are prepared in blocks."""
    angles = [plan.compute_angles(batch) for batch in get_operand_batches(request)]

    def fill_rows(operand: int, rows: range, out: Floats) -> None:
        _fill_states(context, plan, angles[operand][rows.start : rows.stop], out.view(complex))

    sizes = len(request.batch.rows), len(request.right.rows) if request.right else None
    block = FeatureBlock(fill_rows, 2 * plan.size, _THREAD_BYTES * plan.size, step=1)
    return compute_pairwise_matrix(
        [block], *sizes, make_overlap_product_combiner(context.workers), context.workers, context.memory_limit_bytes
    )


def _compute_state_expectations(strings: _PauliMasks, state: Floats) -> Floats:
    """Return the expectation value of each Pauli string in `strings`, in the one state vector `state`."""
    bra = -_multiply_by_i(state)
    return np.array([_compute_real_inner_product(bra, strings.apply_string(k, state)) for k in range(len(strings.x))])


def _compute_expectations(request: Expectations, context: SimulationContext, plan: _EvolutionPlan) -> Floats:
    """Return the (rows, strings) expectation values of `request`."""
    strings = _PauliMasks.from_paulis(request.paulis)
    return np.array(
        context.workers.map(
            lambda angles: _compute_state_expectations(strings, plan.prepare_state(angles)),
            plan.compute_angles(request.batch),
        )
    )


def _compute_angle_gradient(
    plan: _EvolutionPlan, strings: _PauliMasks, angles: Floats, state: Floats, cotangents: Floats
) -> Floats:
    """Return the gradient of sum(cotangents[k] * <strings[k]>) with respect to each trainable angle.

    `state` is the final state for one row's `angles`.
    """
    costate = np.zeros_like(state)
    for k in np.flatnonzero(cotangents).tolist():
        costate += 2 * cotangents[k] * strings.apply_string(k, state)
    return plan.compute_angle_derivatives(angles, state.copy(), _multiply_by_i(costate))


def _apply_chain_rule(plan: _EvolutionPlan, batch: CircuitBatch, angle_derivatives: list[Floats]) -> Floats:
    """Return the (rows, weights) gradients, from each row's `angle_derivatives`."""
    terms = np.array(angle_derivatives).T * plan.chain.compute_derivatives(batch.rows, batch.weights)
    return np.asarray((build_scatter_add_matrix(plan.chain.weights, len(batch.weights)) @ terms).T)


def _compute_expectation_gradient(
    request: ExpectationGradient, context: SimulationContext, plan: _EvolutionPlan
) -> Floats:
    """Return the (rows, weights) gradients of each row's expectation values times `request.cotangents`."""
    strings, angles = _PauliMasks.from_paulis(request.paulis), plan.compute_angles(request.batch)

    def differentiate_row(row: int) -> Floats:
        return _compute_angle_gradient(
            plan, strings, angles[row], plan.prepare_state(angles[row]), request.cotangents[row]
        )

    return _apply_chain_rule(plan, request.batch, context.workers.map(differentiate_row, range(len(angles))))


def _compute_probability_gradient(
    request: ProbabilityGradient, context: SimulationContext, plan: _EvolutionPlan
) -> Floats:
    """Return the (rows, weights) gradients of each row's probabilities times `request.cotangents`."""
    angles = plan.compute_angles(request.batch)

    def differentiate_row(row: int) -> Floats:
        state, coefficients = plan.prepare_state(angles[row]), 2 * request.cotangents[row : row + 1]
        return plan.compute_angle_derivatives(angles[row], state, state * pack_states(coefficients, coefficients))

    return _apply_chain_rule(plan, request.batch, context.workers.map(differentiate_row, range(len(angles))))


def _compute_jacobian(request: Jacobian, context: SimulationContext, plan: _EvolutionPlan) -> tuple[Floats, Floats]:
    """Return the (rows, observables) values of `request`, and their (rows, observables, weights) derivatives."""
    batch, observables = request
    strings, angles = _PauliMasks.from_paulis(observables.paulis), plan.compute_angles(batch)
    chain_derivatives = np.broadcast_to(
        plan.chain.compute_derivatives(batch.rows, batch.weights).T, (len(angles), len(plan.chain.angles))
    )

    def differentiate_row(row: int) -> tuple[Floats, list[Floats]]:
        state = plan.prepare_state(angles[row])
        angle_gradients = (
            _compute_angle_gradient(plan, strings, angles[row], state, coefficients)
            for coefficients in observables.coefficients.T
        )
        return _compute_state_expectations(strings, state), [
            plan.chain.sum_by_weight(gradient * chain_derivatives[row]) for gradient in angle_gradients
        ]

    values, jacobian = map(np.array, zip(*context.workers.map(differentiate_row, range(len(angles))), strict=True))
    return observables.combine_expectations(values), jacobian


def _compute_overlap_gradient(request: OverlapGradient, context: SimulationContext, plan: _EvolutionPlan) -> Floats:
    """Return the gradient, with respect to the weights, of the loss on the Gram matrix that `request` defines."""
    states, angles = _compute_states(States(request.batch), context, plan), plan.compute_angles(request.batch)
    products = states @ states.conj().T
    costates = 4 * (request.cotangents(np.abs(products) ** 2) * products) @ states

    def differentiate_row(row: int) -> Floats:
        return plan.compute_angle_derivatives(
            angles[row], *(pack_states(vector.real[None], vector.imag[None]) for vector in (states[row], costates[row]))
        )

    return _apply_chain_rule(plan, request.batch, context.workers.map(differentiate_row, range(len(angles)))).sum(
        axis=0
    )


def _estimate_request(
    compute_values: Callable[[Any, SimulationContext, _EvolutionPlan], Any], request: Any, context: SimulationContext
) -> MethodEstimate:
    """Return the time and memory estimate for `request`, with a function that runs `compute_values` on it.

    Raise `UnsupportedRequestError` for a Fisher kernel, or if the threads' states exceed the memory limit.
    """
    batch, detail = request.batch, f"{request.batch.n_qubits} qubits"
    if isinstance(request, FisherKernelValues):
        raise UnsupportedRequestError("has no Fisher kernel; call decompose() on the circuit for a product formula")
    size, n_evolutions = 1 << batch.n_qubits, sum(gate.name == "evolution" for gate in batch.program.gates)
    memory = (_THREAD_BYTES * min(context.workers.count, len(batch.rows)) + _DIAGONAL_BYTES * n_evolutions) * size
    if memory > context.memory_limit_bytes:
        raise UnsupportedRequestError(f"needs {format_bytes(memory)} for {detail}", memory=memory)
    plan = _get_plan(batch.program)
    seconds = sum(
        plan.estimate_seconds(plan.compute_angles(operand))
        for operand in (get_operand_batches(request) if compute_values is _compute_overlaps else [batch])
    )
    if isinstance(request, Overlaps):
        seconds += 4 * PRODUCT_SECONDS * count_pairs(request) * size
        block = FeatureBlock(lambda *_: None, 2 * size, step=1)
        memory += estimate_pairwise_bytes(
            [block], *(len(operand.rows) for operand in get_operand_batches(request)), workers=context.workers
        )
    elif isinstance(request, States | OverlapGradient):
        memory += (16 if compute_values is _compute_states else 48) * len(batch.rows) * size
    if isinstance(request, ExpectationGradient | ProbabilityGradient | OverlapGradient | Jacobian):
        seconds *= 1 + 2 * (len(request.observables.offsets) if isinstance(request, Jacobian) else 1)
    return MethodEstimate(seconds, memory, lambda: SimulationResult(compute_values(request, context, plan)), detail)


_COMPUTE_FUNCTIONS: dict[type, Any] = {
    States: _compute_states,
    Overlaps: _compute_overlaps,
    Expectations: _compute_expectations,
    ExpectationGradient: _compute_expectation_gradient,
    ProbabilityGradient: _compute_probability_gradient,
    Jacobian: _compute_jacobian,
    OverlapGradient: _compute_overlap_gradient,
    FisherKernelValues: None,
}
_ESTIMATORS: dict[type, Any] = {
    cls: partial(_estimate_request, function) for cls, function in _COMPUTE_FUNCTIONS.items()
}
_ESTIMATORS[Samples] = partial(estimate_sampling_from_states, _ESTIMATORS[States])


def _estimate_if_applicable(request: Any, context: SimulationContext, _: float) -> MethodEstimate | None:
    """Return the cost estimate for simulating `request` on state vectors with Hamiltonian evolution.

    Return None unless the circuit has an evolution gate and `context` has no local noise.
    """
    batch = request.batch
    if (
        not isinstance(batch, CircuitBatch)
        or not batch.program.has_evolution
        or not has_only_global_noise(context.noise)
    ):
        return None
    return _ESTIMATORS[type(request)](request, context)


METHOD = SimulationMethod(
    "Hamiltonian evolution", dict.fromkeys(_ESTIMATORS, _estimate_if_applicable), accepts_evolution=True
)
