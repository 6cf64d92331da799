"""The interface of an optimiser, and the helpers that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from ketlearn.arrays import Floats
from ketlearn.backends.gradients import Gradients
from ketlearn.validation import check_number

DEFAULT_TOL = 1e-4


class Move(NamedTuple):
    """One update from an optimiser: the step to take, and the samples for the next gradient."""

    step: Floats | float
    """The vector to subtract from the parameters."""
    samples: Floats | float | None
    """The sample count for each circuit weight's next derivative, at two shots each. None uses the backend's shots."""


Moves = Generator[Move, tuple[Floats, Floats]]


class OvershootDetector:
    """Raises a default curvature bound when the gradient keeps reversing by more than its sampling error.

    The default bounds each second derivative, not the whole Hessian, so without this a run can oscillate indefinitely.
    """

    def __init__(self) -> None:
        self._factor, self._reversal_count = 1.0, 0
        self._previous_gradient: Any = None

    def update_factor(self, gradient: Floats, squared_error: float) -> float:
        """Record `gradient` and its `squared_error`, and return the factor to apply to the curvature bound."""
        previous = self._previous_gradient
        is_reversed = previous is not None and -(gradient @ previous) > 0.7 * max(
            previous @ previous, 4 * squared_error
        )
        self._reversal_count = self._reversal_count + 1 if is_reversed else 0
        self._previous_gradient = gradient
        if self._reversal_count == 3:
            self._factor, self._reversal_count = 1.5 * self._factor, 0
        return self._factor


class Optimizer(BaseEstimator, ABC):
    """The base class of gradient-descent rules. An instance has no run state, so it can be reused."""

    sampling: str = "groups"
    averaging: bool = False
    _is_full_batch: ClassVar[Literal[False]] = False
    """Whether the optimiser runs its own loop over all the rows, instead of yielding `moves` for mini-batches."""

    @abstractmethod
    def moves(self, lipschitz: float) -> Moves:
        """Return a generator that receives each gradient, and yields the parameter step and next sample counts.

        Parameters
        ----------
        lipschitz : float
            The problem's bound on curvature.

        Returns
        -------
        generator
            It yields a first, empty move, and then one for each (gradient, variance of a sample) that it is sent. The
            gradient may end with classical parameters, which take no shots and have no variance.
        """

    @property
    def chooses_shots(self) -> bool:
        """Whether the optimiser sets the sample count of each derivative, instead of using the backend's shots."""
        return True

    @property
    def _requires_gates(self) -> bool:
        """Whether the circuit must be made of gates, even on a backend that could load its input amplitudes."""
        return self.chooses_shots

    def _configure_for_energy(self, max_iterations: int) -> Optimizer:
        """Return the optimiser that `minimize_energy` uses for up to `max_iterations` steps. By default it is self."""
        return self

    @property
    def _unbounded_run_tol(self) -> float:
        """The default gradient tolerance of `minimize_energy` when no target, budget or backend limits the shots."""
        return DEFAULT_TOL

    def _count_evaluations(self, shift_count: int) -> int:
        """Return the circuit evaluations in one step, if a gradient needs `shift_count` pairs of parameter shifts."""
        return 1 + 2 * shift_count

    def _build_gradient_estimator(self, gradients: Gradients, backend: Any, rng: np.random.Generator) -> Gradients:
        """Return the object whose `vjp` (vector-Jacobian product) gives the descent direction: here `gradients`."""
        return gradients


def check_decay(name: str, value: Any) -> float:
    """Return `value` as a float. Raise ValueError, naming the parameter `name`, unless 0 <= `value` < 1."""
    if check_number(name, value, 0, 1) == 1:
        raise ValueError(f"{name} must be below 1.")
    return float(value)
