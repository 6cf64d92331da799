"""The interface of a simulation method: for each request, a cost estimate or the reason why it is unsupported."""

from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from typing import Any, NamedTuple

from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.cones import TooManyQubitsError


class SimulationResult(NamedTuple):
    """The values that a method computed for a request."""

    values: Any
    error: float = 0.0
    """The estimated root-mean-square error of the worst row, times the context's `error_gain`."""


class MethodEstimate(NamedTuple):
    """A method's estimated cost for a request, and the function that runs it. Nothing expensive has run yet."""

    seconds: float
    """The approximate time on one core."""
    memory: int
    """The peak memory, in bytes."""
    execute: Callable[[], SimulationResult]
    detail: str
    """The size that determines the cost, such as "12 qubits" or "bond 8"."""
    error: float | None = None
    """The estimated error of an approximation. None means exact."""


class UnsupportedRequestError(Exception):
    """A method cannot run a request. `reason` is a phrase that follows the method's name.

    `min_error` is the smallest error that the method can reach, and `memory` the bytes that it needs, where known.
    """

    def __init__(self, reason: str, min_error: float | None = None, memory: int | None = None) -> None:
        super().__init__(reason)
        self.min_error, self.memory = min_error, memory


class SimulationMethod(NamedTuple):
    """A simulation algorithm, with the requests and circuit features that it accepts."""

    name: str
    estimators: Mapping[type, Callable[[Any, SimulationContext, float], MethodEstimate | None]]
    """By request type, estimator(request, context, the best seconds so far). It returns None if it does not apply."""
    accepts_initial_state: bool = False
    """Whether it runs a circuit that starts from each row's amplitudes instead of the all-zero state."""
    accepts_evolution: bool = False
    """Whether it runs an evolution gate that lowering did not decompose."""

    def accepts_request(self, request: Any) -> bool:
        """Return whether this method declares support for the type of `request` and the features of its circuit."""
        if type(request) not in self.estimators:
            return False
        batch = getattr(request, "batch", None)
        if not isinstance(batch, CircuitBatch):
            return True
        if batch.program.has_initial_state and not self.accepts_initial_state:
            return False
        return self.accepts_evolution or not batch.program.has_evolution


def cache_plan[Plan](build_plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Decorate `build_plan` with a cache of its results, and turn `TooManyQubitsError` into `UnsupportedRequestError`.

    That failure is cached too, because finding that a light cone is too wide can take longer than running another
    method.
    """

    @lru_cache(maxsize=64)
    def build_plan_or_error(*key: Any) -> Any:
        try:
            return build_plan(*key)
        except TooManyQubitsError as error:
            return UnsupportedRequestError(str(error))

    @wraps(build_plan)
    def get_plan(*key: Any) -> Plan:
        result = build_plan_or_error(*key)
        if isinstance(result, UnsupportedRequestError):
            raise UnsupportedRequestError(str(result))
        return result

    vars(get_plan)["cache_clear"] = build_plan_or_error.cache_clear  # Benchmarks time the planning too.
    return get_plan
