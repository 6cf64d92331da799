"""Fidelities of truncated states. Each pair is contracted exactly, so truncation is the only source of error."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationResult, UnsupportedRequestError
from ketlearn.backends.simulator.methods.tensor_network.bond_search import (
    PURE_EXPONENT,
    ROUNDING_ERROR,
    BondPlan,
    BondSearch,
    BondTrial,
    select_sample_rows,
)
from ketlearn.backends.simulator.methods.tensor_network.gates import check_planning_time
from ketlearn.backends.simulator.methods.tensor_network.overlaps import list_layouts, plan_layout
from ketlearn.backends.simulator.requests import FisherKernelValues, Overlaps, count_pairs, get_operand_batches
from ketlearn.circuits.fusion import select_overlap_gates
from ketlearn.errors import ResourceError


def estimate_kernel_matrix[Request: (Overlaps, FisherKernelValues)](
    request: Request,
    plan_bond: Callable[[Request, int, float], BondPlan],
    context: SimulationContext,
    max_seconds: float,
) -> tuple[MethodEstimate, BondSearch]:
    """Return the cost estimate for the kernel matrix of `request` from truncated tensor networks, and its `BondSearch`.

    The bond dimension is raised on a sample of rows until the error is within `context.tolerance`. Executing the
    estimate runs the returned search on all rows. `plan_bond(request, bond, max_seconds)` plans one bond dimension.
    Raise `UnsupportedRequestError` if the tolerance cannot be met within `max_seconds`.
    """
    sample_right = select_sample_rows(request.right) if request.right else None
    sample = request._replace(batch=select_sample_rows(request.batch), right=sample_right)
    tolerance, row_count = context.tolerance or 0.0, len(request.batch.rows)

    def plan_sample_bond(bond: int, time_limit: float) -> BondPlan:
        run_rows = plan_bond(sample, bond, time_limit).run_rows
        return plan_bond(request, bond, time_limit)._replace(run_rows=run_rows)

    settings = PURE_EXPONENT, row_count, max_seconds, context
    sample_search = BondSearch(plan_sample_bond, *settings, is_separable=False)
    sample_estimate = sample_search.converge_rows(np.arange(len(sample.batch.rows)), tolerance)
    is_complete = count_pairs(sample) == count_pairs(request)
    search = sample_search
    if not is_complete:
        search = BondSearch(partial(plan_bond, request), *settings, is_separable=False, min_bond=sample_search.bond)

    def run_all_rows() -> SimulationResult:
        estimate = sample_estimate if is_complete else search.converge_rows(np.arange(row_count), tolerance)
        return SimulationResult(estimate.values, float(estimate.errors.max()))

    detail, error = f"bond {sample_search.bond}", float(sample_estimate.errors.max())
    return MethodEstimate(sample_search.seconds, sample_search.memory, run_all_rows, detail, error), search


def estimate_matrix_seconds(
    request: Overlaps | FisherKernelValues, estimate_seconds: Callable[[int, int], float], row_count: int
) -> float:
    """Return the estimated seconds to compute the kernel matrix of `request`, or an 8 x 8 sample of the matrix.

    The sample is meant if `row_count` is below the number of rows in `request.batch`. `estimate_seconds` takes a number
    of rows and a number of pairs of rows.
    """
    if row_count < len(request.batch.rows):
        return estimate_seconds(8 * len(get_operand_batches(request)), 64)
    return estimate_seconds(sum(len(batch.rows) for batch in get_operand_batches(request)), count_pairs(request))


def _plan_bond(
    context: SimulationContext, is_chain: bool, request: Overlaps, bond: int, max_seconds: float
) -> BondPlan:
    """Return a function that computes the fidelity matrix of `request` at bond dimension `bond`, with its cost.

    The tensor network is a matrix product state if `is_chain`, and otherwise follows the circuit's gates. Raise
    `UnsupportedRequestError` if one SIMD group of rows would exceed `max_seconds`.
    """
    plan, batches = plan_layout(request.batch.program, is_chain, bond, max_seconds), get_operand_batches(request)

    def run_rows(_: Indices) -> BondTrial:
        matrix, weights = plan.compute_fidelities(batches, context)
        discarded = weights[0].sum(axis=1) + weights[-1].sum(axis=1).max()
        return BondTrial(matrix, discarded, discarded)

    memory = plan.estimate_memory(batches, context.workers) + 64 * count_pairs(request)
    return BondPlan(run_rows, partial(estimate_matrix_seconds, request, plan.estimate_seconds), memory)


def estimate_truncated_overlaps(request: Overlaps, context: SimulationContext, max_seconds: float) -> MethodEstimate:
    """Return the cost estimate for the fidelities of `request`, from tensor networks of limited bond dimension.

    A network with the circuit's connectivity is tried first and then, if that has loops, a matrix product state. Raise
    `UnsupportedRequestError` if neither meets `context.tolerance` within `max_seconds`.
    """
    reasons = []
    for is_chain in list_layouts(request.batch.program):
        try:
            check_planning_time(select_overlap_gates(request.batch.program), is_chain, context)
            return estimate_kernel_matrix(request, partial(_plan_bond, context, is_chain), context, max_seconds)[0]
        except UnsupportedRequestError as reason:
            reasons.append(reason)
    raise min(reasons, key=lambda reason: reason.min_error or np.inf)


def compute_chain_overlaps(request: Overlaps, context: SimulationContext, max_bond: int) -> tuple[Floats, float]:
    """Return the fidelity matrix of `request` from matrix product states, and a bound on any entry's error.

    The bond dimension is at most `max_bond`. Raise ResourceError if that is too slow or too large to simulate.
    """
    program, batches = request.batch.program, get_operand_batches(request)
    with suppress(UnsupportedRequestError):
        if (plan := plan_layout(program, True, None, 1.0)).bond <= max_bond:
            return plan.compute_fidelities(batches, context)[0], 0.0
    try:
        plan = plan_layout(program, True, max_bond, context.max_trial_seconds)
    except UnsupportedRequestError as reason:
        raise ResourceError(f"A chain of bond {max_bond} {reason}. Lower max_bond.") from None
    matrix, discarded = plan.compute_fidelities(batches, context)
    # A fidelity is the squared cosine of an angle, so its error is at most the sum of the two states' rotations.
    angles = [
        np.arcsin(np.sqrt(np.where(weights > ROUNDING_ERROR**2, weights, 0))).sum(axis=1).max() for weights in discarded
    ]
    return matrix, float(min(1.0, angles[0] + angles[-1] + ROUNDING_ERROR))
