"""Exact gradients by the adjoint method."""

from typing import Any

from ketlearn.arrays import Floats
from ketlearn.backends.gradients.base import Cotangents, Gradients
from ketlearn.backends.simulator import Simulator
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.dispatch import amplify_errors, dispatch_request, execute_selection
from ketlearn.backends.simulator.method_registry import select_method
from ketlearn.backends.simulator.requests import ExpectationGradient, Expectations, Jacobian
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.program import Program
from ketlearn.runtime.memory import resolve_memory_limit
from ketlearn.runtime.threads import Workers

# A request that is estimated below this runs on the calling thread.
_SMALL_SECONDS = 0.005


class Adjoint(Gradients):
    """Computes exact gradients by the adjoint method: one forward and one backward pass of a simulation."""

    def __init__(self, context: SimulationContext, program: Program, observables: Observables) -> None:
        super().__init__(program, observables, context.memory_limit_bytes)
        self.context = context

    def _dispatch_request(self, request: Any) -> Any:
        """Run the simulator `request` by the cheapest simulation method, and return its result."""
        return dispatch_request(request, self.context)

    def values(self, rows: Floats, weights: Floats, draw: int = 0) -> Floats:
        request = Expectations(CircuitBatch(self.program, rows, weights), self.observables.paulis)
        with amplify_errors(self._error_gain):
            return self.observables.combine_expectations(self._dispatch_request(request))

    def jacobian(self, rows: Floats, weights: Floats, draw: int = 0) -> tuple[Floats, Floats]:
        self._check_jacobian_memory(len(rows), 0)
        return self._dispatch_request(Jacobian(CircuitBatch(self.program, rows, weights), self.observables))

    def vjp(self, rows: Floats, weights: Floats, cotangents: Cotangents, draw: int = 0) -> Floats:
        return self.compute_row_gradients(rows, weights, cotangents(self.values(rows, weights))).sum(axis=0)

    def compute_row_gradients(self, rows: Floats, weights: Floats, cotangents: Floats) -> Floats:
        batch, string_cotangents = (
            CircuitBatch(self.program, rows, weights),
            cotangents @ self.observables.coefficients.T,
        )
        return self._dispatch_request(ExpectationGradient(batch, self.observables.paulis, string_cotangents))


class SmallAdjoint(Adjoint):
    """The adjoint method on the calling thread, for requests that take less time than starting a thread pool."""

    def __init__(self, program: Program, observables: Observables) -> None:
        context = SimulationContext(Workers(1), resolve_memory_limit(), None, 0, negligible_seconds=_SMALL_SECONDS)
        super().__init__(context, program, observables)

    def _dispatch_request(self, request: Any) -> Any:
        """Run the simulator `request` and return its result.

        It runs on the calling thread if its estimated time is below _SMALL_SECONDS, and otherwise on a thread pool.
        """
        selection = select_method(request, self.context)
        if any(estimate.seconds < _SMALL_SECONDS for estimate in selection.estimates.values()):
            return execute_selection(request, self.context, selection)
        with Simulator().running() as context:  # A few gates can still take long, if they are large matrices.
            return dispatch_request(request, context)
