"""Record the simulator's requests with each method's estimate, and run none of them."""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator

from ketlearn.backends.simulator.method_registry import MethodSelection
from ketlearn.backends.simulator.requests import (
    ExpectationGradient,
    Expectations,
    OverlapGradient,
    ProbabilityGradient,
    States,
    Trajectories,
)


class RecordedSelection(NamedTuple):
    """A request that was not run, and every method's estimate for it."""

    request: Any
    selection: MethodSelection


class RequestRecorder:
    """Collects the requests of the backends that hold it, and of their copies."""

    def __init__(self) -> None:
        self.selections: list[RecordedSelection] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def record_selection(self, request: Any, selection: MethodSelection) -> None:
        """Append the simulation `request` and `selection`, each method's cost estimate for it, to `selections`."""
        self.selections.append(RecordedSelection(request, selection))


class Recordable(BaseEstimator):
    """A base class for backends whose clones share their request recorder."""

    _request_recorder: RequestRecorder | None = None

    def __sklearn_clone__(self) -> Self:
        return share_recorder(self, super().__sklearn_clone__())


def share_recorder[Derived: Recordable](source: Any, derived: Derived) -> Derived:
    """Give the backend `derived` the request recorder of the backend `source`, if it has one. Return `derived`.

    `derived` simulates on behalf of `source`, so a dry run must collect its requests too.
    """
    if isinstance(source, Recordable) and source._request_recorder is not None:
        derived._request_recorder = source._request_recorder
    return derived


def make_placeholder_result(request: Any) -> Any:
    """Return dummy values in the shape of the result of `request`, for a dry run that simulates nothing.

    Expectation values and reservoir outputs are random, so that rows differ. A Gram matrix is the identity, states are
    |0...0>, and the rest is zero.
    """
    random = np.random.default_rng(0)
    if isinstance(request, Trajectories):
        n_outputs = sum(step.n_outputs for step in request.steps)
        return random.uniform(-0.5, 0.5, (*request.inputs.shape[:2], n_outputs)), None
    n_rows = len(request.batch.rows)
    if isinstance(request, Expectations):
        return random.uniform(-0.5, 0.5, (n_rows, len(request.paulis)))
    if isinstance(request, States):
        return np.eye(1, 1 << request.batch.n_qubits, dtype=complex).repeat(n_rows, axis=0)
    if isinstance(request, ExpectationGradient | ProbabilityGradient):
        return np.zeros((n_rows, len(request.batch.weights)))
    if isinstance(request, OverlapGradient):
        return np.zeros(len(request.batch.weights))
    return np.eye(n_rows) if request.right is None else np.zeros((n_rows, len(request.right.rows)))
