"""Dispatch each request to the cheapest simulation method, and record which method ran."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.protocols import FisherForm
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationResult, UnsupportedRequestError
from ketlearn.backends.simulator.method_registry import MethodSelection, select_method
from ketlearn.backends.simulator.methods.density import method as density
from ketlearn.backends.simulator.methods.density.closed_loop import run_closed_loop_trajectories
from ketlearn.backends.simulator.methods.tensor_network.bond_search import select_sample_rows
from ketlearn.backends.simulator.methods.tensor_network.method import TRUNCATED
from ketlearn.backends.simulator.methods.tensor_network.overlaps import plan_layout
from ketlearn.backends.simulator.methods.tensor_network.truncated_overlaps import compute_chain_overlaps
from ketlearn.backends.simulator.request_tracing import make_placeholder_result
from ketlearn.backends.simulator.requests import (
    Batch,
    Expectations,
    FisherKernelValues,
    Overlaps,
    Trajectories,
    count_pairs,
    get_operand_batches,
)
from ketlearn.backends.simulator.resource_errors import build_resource_error
from ketlearn.circuits.batches import CircuitBatch, StateBatch, has_initial_state
from ketlearn.circuits.cones import group_connected_gates
from ketlearn.circuits.program import Pauli, Program
from ketlearn.engine.density.feedback import Feedback
from ketlearn.engine.gram import require_kernel_matrix_memory
from ketlearn.noise.insertion import combine_readout_errors, compute_survival_probability, has_only_global_noise

# A connected group of at least this many qubits may be faster by another method than the rest of its circuit.
_MIN_WIDE_GROUP_QUBITS = 9


class SimulationRecord(NamedTuple):
    """How one request was simulated."""

    method: str
    detail: str
    error: float | None
    """The estimated root-mean-square error of its worst row. None means exact."""


class _Scope(NamedTuple):
    """The record lists and error gain of the enclosing callers.

    It passes through any backend that wraps the simulator.
    """

    records: tuple[list[SimulationRecord], ...] = ()
    error_gain: float = 1.0


_scope: ContextVar[_Scope] = ContextVar("scope", default=_Scope())  # noqa: B039 (A named tuple is immutable.)


@contextmanager
def _enter_scope(scope: _Scope) -> Iterator[None]:
    """Make `scope`, the active lists of simulation records and the error amplification, current inside the block."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@contextmanager
def record_simulations() -> Iterator[list[SimulationRecord]]:
    """Yield a list that receives a record of each request that is simulated inside the block, on worker threads too."""
    records: list[SimulationRecord] = []
    scope = _scope.get()
    with _enter_scope(scope._replace(records=(*scope.records, records))):
        yield records


def amplify_errors(gain: float) -> AbstractContextManager[None]:
    """Declare that errors in the values simulated inside the block are multiplied by up to `gain` in final results.

    The simulator's tolerance then applies to the final results, and the recorded errors are those of the final results.
    A `gain` below 1 counts as 1.
    """
    scope = _scope.get()
    return _enter_scope(scope._replace(error_gain=scope.error_gain * max(1.0, gain)))


def _append_record(record: SimulationRecord) -> None:
    """Append `record` to the list of each enclosing `record_simulations` block."""
    for records in _scope.get().records:
        records.append(record)


def get_max_error(records: Iterable[SimulationRecord]) -> float | None:
    """Return the largest estimated error in `records`, or None if every request was simulated exactly."""
    return max((float(record.error) for record in records if record.error is not None), default=None)


def select_method_or_raise(request: Any, context: SimulationContext) -> MethodSelection:
    """Return the simulation methods' cost estimates for `request`. Raise ResourceError if no method can run it."""
    selection = select_method(request, context)
    if not selection.estimates:
        if context.request_recorder is not None:
            context.request_recorder.record_selection(request, selection)
        raise build_resource_error(request, context, selection)
    return selection


def dispatch_request(request: Any, context: SimulationContext) -> Any:
    """Simulate `request` by the method with the shortest estimated time, and return the requested values.

    Raise ResourceError if no method can run it. If `context` has a request recorder (a dry run), store the request with
    its cost estimates, and return placeholder values instead.
    """
    context = context._replace(error_gain=_scope.get().error_gain)
    selection = select_method_or_raise(request, context)
    if context.request_recorder is not None:
        context.request_recorder.record_selection(request, selection)
        return make_placeholder_result(request)
    return execute_selection(request, context, selection)


def execute_selection(request: Any, context: SimulationContext, selection: MethodSelection) -> Any:
    """Simulate `request` by the fastest method in `selection` that completes, and return the requested values.

    The method is reported to each enclosing `record_simulations` block. Raise ResourceError if every method fails.
    """
    while method := selection.method:
        estimate = selection.estimates.pop(method)
        try:
            values, error = estimate.execute()
        # Some rows needed more than the sample predicted, so the next cheapest method runs.
        except UnsupportedRequestError as reason:
            selection.declined[method] = reason.with_traceback(None)
            continue
        _append_record(SimulationRecord(method, estimate.detail, None if estimate.error is None else error))
        return values
    raise build_resource_error(request, context, selection)


def run_closed_loop(request: Trajectories, context: SimulationContext, feedback: Feedback) -> tuple[Floats, Any] | None:
    """Run the reservoirs of `request` with `feedback` from each time step's outputs to the next step's inputs.

    Return the outputs and the final state. Return None if the selected simulation method is not density matrices, or in
    a dry run that only records requests. Raise ResourceError if no method can run `request`.
    """
    if context.request_recorder is not None:
        return None
    selection = select_method_or_raise(request, context)
    if selection.method != density.METHOD.name:
        return None
    estimate = selection.estimates[density.METHOD.name]
    _append_record(SimulationRecord(density.METHOD.name, estimate.detail, None))
    return run_closed_loop_trajectories(request, context, feedback, estimate.seconds)


def compute_fixed_bond_overlaps(request: Overlaps, context: SimulationContext, max_bond: int) -> tuple[Floats, float]:
    """Return the fidelity matrix of `request` from matrix product states, and a bound on any entry's error.

    The bond dimension is at most `max_bond`.
    """
    method, detail = TRUNCATED.name, f"bond {max_bond}"
    if context.request_recorder is None:
        matrix, bound = compute_chain_overlaps(request, context, max_bond)
        _append_record(SimulationRecord(method, detail, bound or None))
        return matrix, bound
    batch, batches = request.batch, get_operand_batches(request)
    sample_request = Overlaps(select_sample_rows(batch), None)
    bound = compute_chain_overlaps(sample_request, context, max_bond)[1]
    plan = plan_layout(batch.program, True, max_bond, context.max_trial_seconds)
    seconds = plan.estimate_seconds(sum(len(operand.rows) for operand in batches), count_pairs(request))
    estimate = MethodEstimate(
        seconds, plan.estimate_memory(batches, context.workers), lambda: SimulationResult(None), detail, bound or None
    )
    context.request_recorder.record_selection(request, MethodSelection({method: estimate}, {}))
    return make_placeholder_result(request), 0.0


@lru_cache(maxsize=16)
def _factorize_program(program: Program) -> list[Program]:
    """Split `program` by connected groups of qubits, into programs whose fidelities multiply to its own.

    Each group of at least _MIN_WIDE_GROUP_QUBITS qubits gets a program, and the narrower groups share one.
    """
    groups = group_connected_gates(program.gates, program.n_qubits)
    gate_lists = [gates for gates, qubits in groups if len(qubits) >= _MIN_WIDE_GROUP_QUBITS]
    narrow_gates = [gate for gates, qubits in groups if len(qubits) < _MIN_WIDE_GROUP_QUBITS for gate in gates]
    if narrow_gates:
        gate_lists.append(narrow_gates)
    if len(gate_lists) < 2:
        return [program]
    return [replace(program, gates=tuple(gates), sources=()) for gates in gate_lists]


def compute_overlaps(context: SimulationContext, left: Batch, right: Batch, protocol: str) -> Floats:
    """Return the (left rows, right rows) expected outcomes of a fidelity test, before any shots are drawn.

    `protocol` is "inversion" or "swap".

    If `right` is None, compare `left` with itself. Global depolarizing noise is applied here, in closed form.
    """
    require_kernel_matrix_memory(len(left.rows), len((right or left).rows), context.memory_limit_bytes)
    if has_initial_state(left):  # The same gates follow every state, so they change no overlap.
        left = StateBatch(left.rows.view(complex), 1)
        right = StateBatch(right.rows.view(complex), 1) if right else None
    programs = (
        _factorize_program(left.program)
        if isinstance(left, CircuitBatch) and has_only_global_noise(context.noise)
        else []
    )
    if len(programs) > 1:
        factor_context = context._replace(
            memory_limit_bytes=context.memory_limit_bytes - 8 * len(left.rows) * len((right or left).rows)
        )
        matrix: Any = 1.0
        for program in programs:
            request = Overlaps(left._replace(program=program), right._replace(program=program) if right else None)
            with amplify_errors(len(programs)):
                matrix *= dispatch_request(request, factor_context)
    else:
        matrix = dispatch_request(Overlaps(left, right, protocol), context)
    survival_probability = compute_survival_probability(context.noise)
    if protocol == "swap":
        offset, slope = combine_readout_errors(context.noise, left.n_qubits)  # The ancilla follows the map's qubits.
        offset, slope = (
            offset + slope * (1 - survival_probability**2) * 0.5**left.n_qubits,
            slope * survival_probability**2,
        )
    else:
        depolarized_value = prod(
            (1 + combine_readout_errors(context.noise, qubit)[0]) / 2 for qubit in range(left.n_qubits)
        )
        offset, slope = (1 - survival_probability) * depolarized_value, survival_probability
    if (offset, slope) != (0, 1):
        matrix *= slope
        matrix += offset
    return matrix


def compute_expectations(context: SimulationContext, batch: Batch, paulis: Sequence[Pauli]) -> Floats:
    """Return the expectation value of each Pauli string in `paulis` on each row of `batch`, without shot noise.

    The result has shape (rows, Pauli strings), and includes the effect of `context.noise`.
    """
    values = dispatch_request(Expectations(batch, tuple(paulis)), context)
    if context.noise and (survival_probability := compute_survival_probability(context.noise)) < 1:
        depolarized_values = [
            prod(combine_readout_errors(context.noise, qubit)[0] for qubit in pauli.qubits) for pauli in paulis
        ]
        values = survival_probability * values + (1 - survival_probability) * np.array(depolarized_values)
    return values


def compute_fisher_kernel(
    context: SimulationContext, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm
) -> Floats:
    """Return the (left rows, right rows) Fisher kernel matrix between the circuit batches `left` and `right`.

    `form` holds the kernel's metric on the weights. If `right` is None, compare `left` with itself.
    """
    require_kernel_matrix_memory(len(left.rows), len((right or left).rows), context.memory_limit_bytes)
    if form.metric.ndim != 1 and (context.noise or context.shots):
        raise ValueError(
            "A Fisher information matrix needs a Hadamard test for every pair of weights, which is not sampled or "
            "simulated under noise. Use an exact Simulator, or term_weights for a diagonal metric."
        )
    if not context.noise or context.shots or not has_only_global_noise(context.noise):
        return dispatch_request(FisherKernelValues(left, right, form), context)
    # Every test's mean shrinks by the same factor, so a product of two means shrinks by its square.
    survival_probability, noiseless_context = compute_survival_probability(context.noise), context._replace(noise=())
    uncentered = dispatch_request(FisherKernelValues(left, right, form._replace(centered=False)), noiseless_context)
    if form.centered:
        centered = dispatch_request(FisherKernelValues(left, right, form), noiseless_context)
        return survival_probability * (1 - survival_probability) * uncentered + survival_probability**2 * centered
    return np.multiply(uncentered, survival_probability, out=uncentered)
