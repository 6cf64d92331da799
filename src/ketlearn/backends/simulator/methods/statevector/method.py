"""The state-vector simulation method: for each type of request, a cost estimate and the function that computes it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.lanes import build_tape_inputs
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationMethod, SimulationResult
from ketlearn.backends.simulator.methods.statevector import fisher
from ketlearn.backends.simulator.methods.statevector.fisher_plan import plan_fisher
from ketlearn.backends.simulator.methods.statevector.gradient_plan import (
    plan_gradients,
    plan_jacobian,
    plan_state_gradient,
)
from ketlearn.backends.simulator.methods.statevector.state_plans import plan_expectations, plan_overlaps, plan_state
from ketlearn.backends.simulator.methods.statevector.tapes import (
    AnyTape,
    append_varying_inputs,
    build_feature_block,
    estimate_tape_bytes,
    estimate_tape_seconds,
    run_tape_on_rows,
    run_tape_with_costates,
)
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
from ketlearn.engine.gram import (
    PRODUCT_SECONDS,
    compute_pairwise_matrix,
    estimate_pairwise_bytes,
    make_overlap_product_combiner,
)
from ketlearn.engine.statevector.tape import TapeInputs
from ketlearn.noise.insertion import has_only_global_noise

# Measured slowdown, since the states pass through memory and tiles of a kernel matrix miss BLAS's peak speed.
_PAIRS_SLOWDOWN = 2


def _build_batch_inputs(batch: CircuitBatch) -> TapeInputs:
    """Return the gate angles and any initial amplitudes that an encoded circuit reads, for the rows and weights of
    `batch`.
    """
    return build_tape_inputs(batch.program, batch.rows, batch.weights)


def _estimate_row_request(
    context: SimulationContext, tape: AnyTape, n_rows: int, compute_result: Callable[[], Any], extra_bytes: int = 0
) -> MethodEstimate:
    """Return the cost estimate for `compute_result`, which runs the encoded circuit `tape` on `n_rows` input rows and
    needs `extra_bytes` besides.
    """
    memory_bytes = estimate_tape_bytes(tape, n_rows, context.workers) + extra_bytes
    return MethodEstimate(
        estimate_tape_seconds(tape, n_rows),
        memory_bytes,
        lambda: SimulationResult(compute_result()),
        f"{tape.width} qubits",
    )


def _estimate_pair_request(
    request: Overlaps | FisherKernelValues,
    context: SimulationContext,
    tapes: Sequence[AnyTape],
    dtype: type,
    compute_result: Callable[[], Floats],
) -> MethodEstimate:
    """Return the cost estimate for `compute_result`, which multiplies the outputs of the encoded circuits `tapes` over
    all pairs of input rows.

    The rows are those of `request`, and the outputs are stored as the complex `dtype`.
    """
    n_rows = [len(batch.rows) for batch in get_operand_batches(request)]
    blocks = [build_feature_block(tape, (), context.workers, dtype) for tape in tapes]
    seconds = sum(estimate_tape_seconds(tape, sum(n_rows)) for tape in tapes)
    seconds += 2 * PRODUCT_SECONDS * count_pairs(request) * sum(block.n_columns for block in blocks)
    memory_bytes = estimate_pairwise_bytes(blocks, *n_rows, workers=context.workers)
    return MethodEstimate(
        _PAIRS_SLOWDOWN * seconds,
        memory_bytes,
        lambda: SimulationResult(compute_result()),
        f"{max((tape.width for tape in tapes), default=0)} qubits",
    )


def _estimate_states(request: States, context: SimulationContext) -> MethodEstimate:
    """Return the cost estimate, and the function that computes the result, for the state vectors in `request`."""
    tape, n_rows = plan_state(request.batch.program, context.precision), len(request.batch.rows)
    return _estimate_row_request(
        context,
        tape,
        n_rows,
        lambda: run_tape_on_rows(tape, _build_batch_inputs(request.batch), n_rows, context.workers),
    )


def _estimate_expectations(request: Expectations, context: SimulationContext) -> MethodEstimate:
    """Return the cost estimate, and the function that computes the result, for the expectation values in `request`."""
    tape, n_rows = plan_expectations(request.batch.program, request.paulis, context.precision), len(request.batch.rows)
    return _estimate_row_request(
        context,
        tape,
        n_rows,
        lambda: run_tape_on_rows(tape, _build_batch_inputs(request.batch), n_rows, context.workers),
    )


def _estimate_overlaps(request: Overlaps, context: SimulationContext) -> MethodEstimate:
    """Return the cost estimate, and the function that computes the result, for the fidelity matrix in `request`."""
    tapes, dtype = plan_overlaps(request.batch.program, context.precision), context.amplitude_dtype

    def compute_overlaps() -> Floats:
        inputs = [_build_batch_inputs(batch) for batch in get_operand_batches(request)]
        blocks = [build_feature_block(tape, inputs, context.workers, dtype) for tape in tapes]
        sizes = len(request.batch.rows), len(request.right.rows) if request.right else None
        return compute_pairwise_matrix(
            blocks,
            *sizes,
            make_overlap_product_combiner(context.workers, dtype),
            context.workers,
            context.memory_limit_bytes,
        )

    return _estimate_pair_request(request, context, tapes, dtype, compute_overlaps)


def _estimate_fisher_kernel(request: FisherKernelValues, context: SimulationContext) -> MethodEstimate | None:
    """Return the estimate for the Fisher kernel matrix in `request`, or None if there is noise or an initial state."""
    if context.noise or request.batch.program.has_initial_state:
        return None
    tapes = [block.tape for block in plan_fisher(request.batch.program).blocks]
    return _estimate_pair_request(
        request, context, tapes, complex, partial(fisher.compute_fisher_kernel, context, *request)
    )


def _estimate_expectation_gradient(request: ExpectationGradient, context: SimulationContext) -> MethodEstimate:
    """Return the estimate for the (rows, weights) gradient of the Pauli strings in `request`, weighted by
    cotangents.
    """
    batch, paulis, cotangents = request
    plan, n_rows = plan_gradients(batch.program, (paulis,), True, context.precision), len(batch.rows)

    def compute_gradient() -> Floats:
        inputs = append_varying_inputs(_build_batch_inputs(batch), cotangents)
        return plan.compute_weight_derivatives(batch, run_tape_on_rows(plan.tape, inputs, n_rows, context.workers))[
            :, 0
        ]

    return _estimate_row_request(context, plan.tape, n_rows, compute_gradient)


def _estimate_jacobian(request: Jacobian, context: SimulationContext) -> MethodEstimate:
    """Return the estimate for the values of the observables in `request` and their Jacobian by the weights."""
    (batch, observables), n_rows = request, len(request.batch.rows)
    plan = plan_jacobian(batch.program, observables, context.precision)
    tape, n_occurrences = plan.gradients.tape, len(plan.gradients.sources)
    return _estimate_row_request(
        context, tape, n_rows, partial(plan.evaluate_batch, batch, context.workers), 32 * n_rows * n_occurrences
    )


def _estimate_overlap_gradient(request: OverlapGradient, context: SimulationContext) -> MethodEstimate:
    """Return the estimate for the gradient by the weights of a function of the fidelity matrix of `request.batch`.

    The request's `cotangents` maps that matrix to the function's derivatives by its entries.
    """
    batch, cotangents = request
    plan, n_rows = plan_state_gradient(batch.program, context.precision), len(batch.rows)

    def compute_gradient() -> Floats:
        states = _estimate_states(States(batch), context).execute().values
        products = states @ states.conj().T
        costates = 2 * (cotangents(np.abs(products).astype(float) ** 2) * products) @ states
        results = run_tape_with_costates(plan.tape, _build_batch_inputs(batch), costates, context.workers)
        return plan.compute_weight_derivatives(batch, results)[:, 0].sum(axis=0)

    return _estimate_row_request(context, plan.tape, n_rows, compute_gradient, 80 * n_rows << batch.n_qubits)


def _estimate_probability_gradient(request: ProbabilityGradient, context: SimulationContext) -> MethodEstimate:
    """Return the estimate for the (rows, weights) gradient of the outcome probabilities, weighted by cotangents."""
    batch, cotangents = request
    plan, n_rows = plan_state_gradient(batch.program, context.precision), len(batch.rows)

    def compute_gradient() -> Floats:
        costates = cotangents * _estimate_states(States(batch), context).execute().values
        return plan.compute_weight_derivatives(
            batch, run_tape_with_costates(plan.tape, _build_batch_inputs(batch), costates, context.workers)
        )[:, 0]

    return _estimate_row_request(context, plan.tape, n_rows, compute_gradient, 80 * n_rows << batch.n_qubits)


def _restrict_to_pure_circuits(
    estimate_request: Callable[[Any, SimulationContext], MethodEstimate | None],
) -> Callable[[Any, SimulationContext, float], MethodEstimate | None]:
    """Wrap `estimate_request` so that it returns None unless the batch is a circuit and any noise is global."""

    def estimate_if_pure(request: Any, context: SimulationContext, _: float) -> MethodEstimate | None:
        return (
            estimate_request(request, context)
            if isinstance(request.batch, CircuitBatch) and has_only_global_noise(context.noise)
            else None
        )

    return estimate_if_pure


_ESTIMATORS: dict[type, Any] = {
    States: _estimate_states,
    Samples: partial(estimate_sampling_from_states, _estimate_states),
    Expectations: _estimate_expectations,
    Overlaps: _estimate_overlaps,
    FisherKernelValues: _estimate_fisher_kernel,
    ExpectationGradient: _estimate_expectation_gradient,
    ProbabilityGradient: _estimate_probability_gradient,
    Jacobian: _estimate_jacobian,
    OverlapGradient: _estimate_overlap_gradient,
}
METHOD = SimulationMethod(
    "state vectors",
    {request_type: _restrict_to_pure_circuits(estimator) for request_type, estimator in _ESTIMATORS.items()},
    accepts_initial_state=True,
)
