"""The two tensor-network simulation methods: exact, and truncated within the context's tolerance."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import (
    MethodEstimate,
    SimulationMethod,
    SimulationResult,
    UnsupportedRequestError,
)
from ketlearn.backends.simulator.methods.tensor_network import (
    fisher,
    overlaps,
    truncated_expectations,
    truncated_overlaps,
)
from ketlearn.backends.simulator.methods.tensor_network.expectations import ExpectationPlan, plan_network_expectations
from ketlearn.backends.simulator.methods.tensor_network.gates import build_readout_channels
from ketlearn.backends.simulator.methods.tensor_network.plan_cache import estimate_tape_bytes
from ketlearn.backends.simulator.methods.tensor_network.samples import (
    SHOTS_PER_CHUNK,
    plan_samples,
    sample_network_bits,
)
from ketlearn.backends.simulator.methods.tensor_network.trajectories import NetworkState, estimate_network_trajectories
from ketlearn.backends.simulator.requests import (
    ExpectationGradient,
    Expectations,
    FisherKernelValues,
    Jacobian,
    OverlapGradient,
    Overlaps,
    Samples,
    Trajectories,
    count_pairs,
    get_operand_batches,
)
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.derivatives import WeightOccurrences, build_scatter_add_matrix
from ketlearn.circuits.program import Program
from ketlearn.noise import Noise
from ketlearn.noise.insertion import compute_survival_probability, has_only_global_noise, insert_noise
from ketlearn.noise.validation import check_noise
from ketlearn.runtime.simd import LANES

# The planning time for each gate: of an exact tape, and of a bond search, which records several larger tapes.
_PLANNING_SECONDS, _SEARCH_SECONDS = 2e-5, 1e-3
# The time limits of an exact network on one group of lanes, and of a truncated one on a whole call.
_GROUP_SECONDS, _CALL_SECONDS = 120.0, 3600.0
# The time limit for all terms of a Fisher kernel on one group of pairs.
_FISHER_SECONDS = 2.0


@lru_cache(maxsize=16)
def _build_noisy_program(program: Program, noises: tuple[Noise, ...]) -> Program:
    """Return `program` with the channels of `noises` after its gates, and their readout errors at the end."""
    check_noise(noises, [program])
    noisy = insert_noise(program, noises)
    return replace(noisy, gates=(*noisy.gates, *build_readout_channels(noises, program.n_qubits)))


def _apply_local_noise(batch: CircuitBatch, context: SimulationContext) -> tuple[CircuitBatch, bool]:
    """Return `batch` with the local noise of `context` inserted as channels, and whether there was any.

    If there was, the circuit's states are mixed. Otherwise `batch` is returned unchanged.
    """
    return (
        (batch, False)
        if has_only_global_noise(context.noise)
        else (batch._replace(program=_build_noisy_program(batch.program, context.noise)), True)
    )


def _compute_group_time_limit(max_seconds: float, n_rows: int) -> float:
    """Return the seconds allowed for one SIMD group of LANES rows, if `n_rows` rows may take `max_seconds` in all.

    It is at most _GROUP_SECONDS.
    """
    return min(_GROUP_SECONDS, max_seconds / -(-n_rows // LANES))


def _build_row_estimate(
    plan: ExpectationPlan,
    context: SimulationContext,
    n_rows: int,
    compute_values: Callable[[], Any],
    repeat_count: int = 1,
) -> MethodEstimate:
    """Return the time and memory estimate for the function `compute_values`, which the estimate executes.

    `compute_values` runs the recorded tensor operations of `plan` on `n_rows` input rows, `repeat_count` times.
    """
    seconds, memory = (
        repeat_count * plan.tape.estimate_seconds(n_rows),
        estimate_tape_bytes(plan.tape, n_rows, context.workers),
    )
    return MethodEstimate(seconds, memory, lambda: SimulationResult(compute_values()), f"bond {plan.bond}")


@lru_cache(maxsize=16)
def _get_chain_rule(program: Program, slots: bytes) -> WeightOccurrences:
    """Return the cached chain rule from gate angles to the weights of `program`.

    `slots` is an int64 array, as bytes, of indices into the program's table of angles.
    """
    return WeightOccurrences(program, np.frombuffer(slots, np.int64))


def _apply_chain_rule(batch: CircuitBatch, slots: np.ndarray, derivatives: Floats) -> Floats:
    """Convert `derivatives` by gate angles into derivatives by the weights of `batch`, of shape (weights, rows).

    `derivatives` has shape (angles, rows), and `slots` holds those angles' indices in the program's table of angles.
    """
    chain = _get_chain_rule(batch.program, slots.tobytes())
    terms = derivatives[chain.angles] * chain.compute_derivatives(batch.rows, batch.weights)
    return build_scatter_add_matrix(chain.weights, len(batch.weights)) @ terms


def _estimate_expectations(request: Expectations, context: SimulationContext, max_seconds: float) -> MethodEstimate:
    """Return the cost estimate for the expectation values of `request`, from an untruncated tensor network.

    Raise `UnsupportedRequestError` if the simulation would take longer than `max_seconds`.
    """
    (batch, is_mixed), n_rows = _apply_local_noise(request.batch, context), len(request.batch.rows)
    plan = plan_network_expectations(
        batch.program, request.paulis, is_mixed, _compute_group_time_limit(max_seconds, n_rows)
    )
    return _build_row_estimate(plan, context, n_rows, lambda: plan.compute_expectations(batch, context.workers))


def _estimate_samples(request: Samples, context: SimulationContext, max_seconds: float) -> MethodEstimate | None:
    """Return the cost estimate for sampling the bit strings of `request` from an untruncated tensor network.

    Return None under global depolarizing noise. Raise `UnsupportedRequestError` if the simulation would take longer
    than `max_seconds`.
    """
    if compute_survival_probability(context.noise) < 1:
        return None
    (batch, is_mixed), n_shots = _apply_local_noise(request.batch, context), len(request.batch.rows) * request.shots
    tape, bond = plan_samples(is_mixed, _compute_group_time_limit(max_seconds, n_shots), batch.program)
    memory = n_shots * batch.n_qubits + estimate_tape_bytes(tape, min(n_shots, SHOTS_PER_CHUNK), context.workers)
    return MethodEstimate(
        tape.estimate_seconds(n_shots),
        memory,
        lambda: SimulationResult(sample_network_bits(tape, batch, request.shots, context)),
        f"bond {bond}",
    )


def _estimate_expectation_gradient(
    request: ExpectationGradient, context: SimulationContext, max_seconds: float
) -> MethodEstimate:
    """Return the cost estimate for each row's gradient by the weights, from an untruncated tensor network.

    The gradient is that of sum(`request.cotangents` * expectation values). Raise `UnsupportedRequestError` if the
    simulation would take longer than `max_seconds`.
    """
    (batch, paulis, cotangents), n_rows = request, len(request.batch.rows)
    plan = plan_network_expectations(
        batch.program, paulis, False, _compute_group_time_limit(max_seconds, n_rows), is_gradient=True
    )

    def compute_gradient() -> Floats:
        return _apply_chain_rule(batch, plan.slots, plan.compute_vjp(batch, cotangents, context.workers)).T

    return _build_row_estimate(plan, context, n_rows, compute_gradient)


def _estimate_jacobian(request: Jacobian, context: SimulationContext, max_seconds: float) -> MethodEstimate:
    """Return the cost estimate for expectation values and their Jacobian, from an untruncated tensor network.

    Each observable of `request` takes one backward pass. Raise `UnsupportedRequestError` if the simulation would take
    longer than `max_seconds`.
    """
    (batch, observables), n_rows = request, len(request.batch.rows)
    n_observables = observables.coefficients.shape[1]
    max_seconds = _compute_group_time_limit(max_seconds / n_observables, n_rows)
    forward, plan = (
        plan_network_expectations(batch.program, observables.paulis, False, max_seconds, is_gradient)
        for is_gradient in (False, True)
    )

    def compute_jacobian() -> tuple[Floats, Floats]:
        columns = (np.tile(column, (n_rows, 1)) for column in observables.coefficients.T)
        rows = [
            _apply_chain_rule(batch, plan.slots, plan.compute_vjp(batch, cotangents, context.workers)).T
            for cotangents in columns
        ]
        return observables.combine_expectations(forward.compute_expectations(batch, context.workers)), np.stack(
            rows, axis=1
        )

    return _build_row_estimate(plan, context, n_rows, compute_jacobian, n_observables)


def _estimate_overlaps(request: Overlaps, context: SimulationContext, max_seconds: float) -> MethodEstimate | None:
    """Return the cost estimate for the fidelity matrix of `request`, from untruncated tensor networks.

    Return None under local noise. Raise `UnsupportedRequestError` if the simulation would take longer than
    `max_seconds`, or one SIMD group of pairs longer than a second.
    """
    if not has_only_global_noise(context.noise):
        return None
    batches, n_pairs = get_operand_batches(request), count_pairs(request)
    sizes = sum(len(batch.rows) for batch in batches), n_pairs
    plan, _ = overlaps.plan_exact_overlaps(batches[0].program, *sizes, _compute_group_time_limit(max_seconds, sizes[0]))
    if plan.pair_tape.estimate_seconds(1) > 1:
        raise UnsupportedRequestError(
            f"would take {plan.pair_tape.estimate_seconds(LANES) / LANES:.2g} s for each pair, at bond {plan.bond}"
        )
    memory = plan.estimate_memory(batches, context.workers)
    return MethodEstimate(
        plan.estimate_seconds(*sizes),
        memory,
        lambda: SimulationResult(plan.compute_fidelities(batches, context)[0]),
        f"bond {plan.bond}",
    )


def _estimate_overlap_gradient(
    request: OverlapGradient, context: SimulationContext, max_seconds: float
) -> MethodEstimate:
    """Return the cost estimate for the gradient of a loss on a fidelity Gram matrix by the circuit's weights.

    The tensor networks are not truncated. Raise `UnsupportedRequestError` if the simulation would take longer than
    `max_seconds`.
    """
    (batch, cotangents), n_rows = request, len(request.batch.rows)
    max_seconds = _compute_group_time_limit(max_seconds, n_rows)
    forward, is_chain = overlaps.plan_exact_overlaps(batch.program, n_rows, n_rows**2, max_seconds)
    plan = overlaps.plan_layout(batch.program, is_chain, None, max_seconds, is_gradient=True)

    def compute_gradient() -> SimulationResult:
        derivatives = overlaps.compute_overlap_vjp(
            forward, plan, batch, cotangents(forward.compute_fidelities([batch], context)[0]), context.workers
        )
        return SimulationResult(_apply_chain_rule(batch, plan.slots, derivatives).sum(axis=1))

    memory = 80 * (n_rows + LANES) * plan.n_entries + context.workers.count * max(
        plan.state_tape.workspace_bytes, plan.pair_tape.workspace_bytes
    )
    return MethodEstimate(plan.estimate_seconds(n_rows, n_rows**2), memory, compute_gradient, f"bond {plan.bond}")


def _estimate_truncated_expectations(
    request: Expectations, context: SimulationContext, max_seconds: float
) -> MethodEstimate:
    """Return the cost estimate for expectation values from a tensor network of limited bond dimension.

    The bond dimension is raised until the estimated error is within `context.tolerance`. Raise
    `UnsupportedRequestError` if that fails or would take longer than `max_seconds`.
    """
    batch, is_mixed = _apply_local_noise(request.batch, context)
    return truncated_expectations.estimate_truncated_expectations(
        context, batch, request.paulis, is_mixed, min(max_seconds, _CALL_SECONDS)
    )


def _estimate_truncated_overlaps(
    request: Overlaps, context: SimulationContext, max_seconds: float
) -> MethodEstimate | None:
    """Return the cost estimate for a fidelity matrix from tensor networks of limited bond dimension.

    The bond dimension is raised until the estimated error is within `context.tolerance`. Return None under local noise.
    Raise `UnsupportedRequestError` if the tolerance cannot be met within `max_seconds`.
    """
    if not has_only_global_noise(context.noise):
        return None
    return truncated_overlaps.estimate_truncated_overlaps(request, context, min(max_seconds, _CALL_SECONDS))


def _estimate_fisher(
    request: FisherKernelValues, context: SimulationContext, max_seconds: float
) -> MethodEstimate | None:
    """Return the cost estimate for the Fisher kernel matrix of `request`, from untruncated tensor networks.

    Return None under noise, for a non-diagonal metric, or if no gate is trainable. Raise `UnsupportedRequestError` if
    planning or simulation would take longer than `max_seconds`.
    """
    if not fisher.supports_request(request, context):
        return None
    _require_time_to_plan(max_seconds, _PLANNING_SECONDS * request.batch.program.n_weights, [request.batch.program])
    return fisher.estimate_exact_fisher(
        request, context, min(_FISHER_SECONDS, _compute_group_time_limit(max_seconds, count_pairs(request)))
    )


def _estimate_truncated_fisher(
    request: FisherKernelValues, context: SimulationContext, max_seconds: float
) -> MethodEstimate | None:
    """Return the cost estimate for a Fisher kernel matrix from tensor networks of limited bond dimension.

    The bond dimension is raised until the estimated error is within `context.tolerance`. Return None under noise, for a
    non-diagonal metric, or if no gate is trainable. Raise `UnsupportedRequestError` if the tolerance cannot be met
    within `max_seconds`.
    """
    if not fisher.supports_request(request, context):
        return None
    _require_time_to_plan(max_seconds, _SEARCH_SECONDS * request.batch.program.n_weights, [request.batch.program])
    return fisher.estimate_truncated_fisher(request, context, min(max_seconds, _CALL_SECONDS))


def _estimate_truncated_trajectories(
    request: Trajectories, context: SimulationContext, max_seconds: float
) -> MethodEstimate | None:
    """Return the cost estimate for running reservoirs on input sequences, as tensor networks of limited bond dimension.

    The bond dimension is raised until the outputs' estimated error is within `context.tolerance`. Return None without a
    tolerance, under global depolarizing noise, if `request.state` comes from another simulation method, or if there is
    neither a state nor an input. Raise `UnsupportedRequestError` if the tolerance cannot be met within `max_seconds`.
    """
    steps, inputs, state = request
    is_local = all(compute_survival_probability(step.noise + context.noise) == 1 for step in steps)
    if (
        not context.tolerance
        or not is_local
        or not isinstance(state, NetworkState | None)
        or not (state or inputs.size)
    ):
        return None
    _require_time_to_plan(max_seconds, 10 * _SEARCH_SECONDS, [step.program for step in steps])
    return estimate_network_trajectories(request, context, min(max_seconds, _CALL_SECONDS))


def _require_time_to_plan(max_seconds: float, seconds_per_gate: float, programs: list[Program]) -> None:
    """Raise `UnsupportedRequestError` if planning `programs` at `seconds_per_gate` would exceed `max_seconds`."""
    if max_seconds < seconds_per_gate * (100 + sum(len(program.gates) for program in programs)):
        raise UnsupportedRequestError("would take longer to plan")


def _restrict_to_circuits(estimators: dict[type, Any], is_exact: bool) -> dict[type, Any]:
    """Return the cost-estimating functions `estimators`, keyed by request type, each wrapped with its preconditions.

    A wrapper returns None if the request's batch is not a `CircuitBatch`, or if `is_exact` is False and no tolerance is
    set. A wrapper raises `UnsupportedRequestError` if planning alone would exceed its `max_seconds`.
    """

    def estimate_if_applicable(
        estimator: Callable[[Any, SimulationContext, float], MethodEstimate | None],
        request: Any,
        context: SimulationContext,
        max_seconds: float,
    ) -> MethodEstimate | None:
        if not isinstance(request.batch, CircuitBatch) or not (is_exact or context.tolerance):
            return None
        seconds_per_gate = _PLANNING_SECONDS if is_exact else _SEARCH_SECONDS
        _require_time_to_plan(max_seconds, seconds_per_gate, [request.batch.program])
        return estimator(request, context, max_seconds)

    return {cls: partial(estimate_if_applicable, estimator) for cls, estimator in estimators.items()}


_EXACT_ESTIMATORS: dict[type, Any] = {
    Expectations: _estimate_expectations,
    Overlaps: _estimate_overlaps,
    FisherKernelValues: _estimate_fisher,
    Samples: _estimate_samples,
    ExpectationGradient: _estimate_expectation_gradient,
    Jacobian: _estimate_jacobian,
    OverlapGradient: _estimate_overlap_gradient,
}
_TRUNCATED_ESTIMATORS: dict[type, Any] = {
    Expectations: _estimate_truncated_expectations,
    Overlaps: _estimate_truncated_overlaps,
    FisherKernelValues: _estimate_truncated_fisher,
}
EXACT = SimulationMethod("tensor network", _restrict_to_circuits(_EXACT_ESTIMATORS, is_exact=True))
TRUNCATED = SimulationMethod(
    "truncated tensor network",
    _restrict_to_circuits(_TRUNCATED_ESTIMATORS, is_exact=False) | {Trajectories: _estimate_truncated_trajectories},
)
