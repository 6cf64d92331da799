"""The registry of simulation methods, and the selection of the cheapest one for a request."""

import math
from typing import Any, NamedTuple

from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, UnsupportedRequestError
from ketlearn.backends.simulator.methods import closed_form, evolution, explicit_states
from ketlearn.backends.simulator.methods.density import method as density
from ketlearn.backends.simulator.methods.statevector import method as statevector
from ketlearn.backends.simulator.methods.tensor_network import method as networks
from ketlearn.runtime.memory import format_bytes

# Ordered by planning time, so that the later methods can stop planning at the best estimate so far.
METHODS = [
    explicit_states.METHOD,
    statevector.METHOD,
    evolution.METHOD,
    density.METHOD,
    closed_form.METHOD,
    networks.EXACT,
    networks.TRUNCATED,
]


class MethodSelection(NamedTuple):
    """Each applicable method's estimate for a request, or its reason for declining, keyed by the method's name."""

    estimates: dict[str, MethodEstimate]
    """The estimates that fit the memory limit."""
    declined: dict[str, UnsupportedRequestError]

    @property
    def method(self) -> str | None:
        """The name of the method with the shortest estimated time, or None if there is no estimate."""
        return min(self.estimates, key=lambda name: self.estimates[name].seconds, default=None)


def select_method(request: Any, context: SimulationContext) -> MethodSelection:
    """Return the cost estimate of each method in `METHODS` that can run `request`, and the reasons why others cannot.

    An estimate above the memory limit becomes such a reason. An estimate below `context.negligible_seconds` ends the
    selection.
    """
    selection, best_seconds = MethodSelection({}, {}), math.inf
    for method in METHODS:
        if not method.accepts_request(request):
            continue
        try:
            estimate = method.estimators[type(request)](request, context, best_seconds)
        except UnsupportedRequestError as reason:
            selection.declined[method.name] = reason.with_traceback(None)
            continue
        if estimate is None:
            continue
        if estimate.memory > context.memory_limit_bytes:
            requirement = f"needs {format_bytes(estimate.memory)} for {estimate.detail}"
            selection.declined[method.name] = UnsupportedRequestError(
                f"{requirement}, and the memory budget is {format_bytes(context.memory_limit_bytes)}",
                memory=estimate.memory,
            )
            continue
        selection.estimates[method.name] = estimate
        best_seconds = min(best_seconds, estimate.seconds)
        if best_seconds < context.negligible_seconds:
            break
    return selection
