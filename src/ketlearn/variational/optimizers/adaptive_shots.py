"""Gradient descent whose shot counts change during a run: SGD-DS, gCANS and iCANS."""

from abc import abstractmethod
from copy import copy
from itertools import count
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.validation import check_number, check_positive, check_shots, is_auto
from ketlearn.variational.optimizers.base import DEFAULT_TOL, Move, Moves, Optimizer, OvershootDetector, check_decay

PUBLISHED_BIAS = 1e-6
# The initial bias for an energy, divided by the squared curvature. It was tuned on H2 in the 6-31G basis, H3 and H4.
_ENERGY_BIAS = 0.1


class SGDDS(Optimizer):
    """Gradient descent with dynamic sampling: iteration k takes shots * growth ** k samples for each derivative.

    Parameters
    ----------
    learning_rate : float, optional
        The step size. By default 1 / L, where L is the problem's bound on curvature.
    shots : int, default=100
        The samples for each derivative at the start.
    growth : float, default=1.0025
        Their factor at each iteration.
    sampling : {"groups", "terms"}, default="groups"
        What a shot reads: a whole group of commuting Pauli strings, or one string, as the published rules have it.
    """

    def __init__(
        self, learning_rate: float | None = None, shots: int = 100, growth: float = 1.0025, sampling: str = "groups"
    ) -> None:
        self.learning_rate = learning_rate
        self.shots = shots
        self.growth = growth
        self.sampling = sampling

    def moves(self, lipschitz: float) -> Moves:
        rate = 1 / lipschitz if self.learning_rate is None else check_positive("learning_rate", self.learning_rate)
        shots, growth = float(check_shots("shots", self.shots)), check_number("growth", self.growth, low=1)
        step: Any = 0.0
        overshoot = OvershootDetector()
        while True:
            gradient, variance = yield Move(step, np.floor(shots))
            if self.learning_rate is None:
                rate = 1 / lipschitz / overshoot.update_factor(gradient, variance.sum() / shots)
            step, shots = rate * gradient, shots * growth


class _AdaptiveShotOptimizer(Optimizer):
    """The base of gCANS and iCANS, which set each derivative's sample count from running gradient statistics."""

    _DEFAULT_STEP: float

    def __init__(
        self,
        learning_rate: float | None = None,
        lipschitz: float | None = None,
        min_shots: int = 2,
        decay: float = 0.99,
        bias: float | str = PUBLISHED_BIAS,
        sampling: str = "groups",
    ) -> None:
        self.learning_rate = learning_rate
        self.lipschitz = lipschitz
        self.min_shots = min_shots
        self.decay = decay
        self.bias = bias
        self.sampling = sampling

    def _compute_bias(self, curvature: float, iteration: int) -> float:
        """Return `bias * decay**iteration`, which is added to the squared gradient to bound the sample counts.

        `curvature`, the bound on the loss's second derivative, is used only by subclasses.
        """
        return check_positive("bias", self.bias) * self.decay**iteration

    @abstractmethod
    def allocate(self, gradient: Floats, variance: Floats, step: float, floor: float = 0.0) -> Floats:
        """Return each derivative's sample count for the next step, from the estimated `gradient` and `variance`.

        Parameters
        ----------
        gradient : ndarray of shape (n_weights,)
            The running mean of the gradient.
        variance : ndarray of shape (n_weights,)
            The running mean of the variance of one sample.
        step : float
            The learning rate, times the bound L on curvature.
        floor : float, default=0.0
            Keeps a divisor above zero.

        Returns
        -------
        ndarray of shape (n_weights,)
            The samples for each derivative.
        """

    def moves(self, lipschitz: float) -> Moves:
        curvature = lipschitz if self.lipschitz is None else check_positive("lipschitz", self.lipschitz)
        rate = self._DEFAULT_STEP / curvature if self.learning_rate is None else self.learning_rate
        if check_positive("learning_rate", rate) * curvature >= 2:
            raise ValueError(f"learning_rate must be below 2 / lipschitz = {2 / curvature:.4g}, not {rate!r}.")
        min_samples, decay = check_shots("min_shots", self.min_shots, 2), check_decay("decay", self.decay)
        self._compute_bias(curvature, 0)
        move = Move(0.0, min_samples)
        overshoot = OvershootDetector()
        step = rate * curvature
        previous_samples: Any = min_samples
        mean_gradient: Any = 0.0
        mean_variance: Any = 0.0
        for k in count():
            gradient, variance = yield move
            mean_gradient = decay * mean_gradient + (1 - decay) * gradient
            mean_variance = decay * mean_variance + (1 - decay) * variance
            bias_correction, floor = 1 - decay ** (k + 1), max(self._compute_bias(curvature, k), 1e-100)
            samples = self.allocate(mean_gradient / bias_correction, mean_variance / bias_correction, step, floor)
            if self.learning_rate is None and self.lipschitz is None:
                rate = step / curvature / overshoot.update_factor(gradient, (variance / previous_samples).sum())
            previous_samples = np.maximum(samples, min_samples)
            move = Move(rate * gradient, previous_samples)


class GCANS(_AdaptiveShotOptimizer):
    """Global coupled adaptive number of shots: the most expected gain for each shot of the whole iteration.

    Parameters
    ----------
    learning_rate : float, optional
        1 / lipschitz by default. It must be below twice that.
    lipschitz : float, optional
        A bound on curvature. For an energy, the default is the sum of the coefficients' sizes, or more if weights
        are shared. While this and the learning rate are both left out, it is raised when the steps keep overshooting.
    min_shots : int, default=2
        The fewest samples for a derivative.
    decay : float, default=0.99
        The decay of the running averages of the gradient and its variance.
    bias : "auto" or float, default="auto"
        Added to the squared gradient, and shrinks by `decay` each iteration, so it limits the early shots. "auto" is
        the published 1e-6 for a network. For an energy it starts at 0.1 * lipschitz**2, falls as an inverse square,
        and fades out by `max_iterations`.
    sampling : "groups" or "terms", default="groups"
        What a shot reads: a whole group of commuting Pauli strings, or one string, as the published rules have it.
    averaging : bool, default=True
        For an energy, measure and return a running average of the weights, which cancels much of their noise.

    Examples
    --------
    >>> GCANS().allocate(np.array([0.5, 0.5, 0.0]), np.array([1.0, 4.0, 9.0]), step=1.0)
    array([24., 48., 72.])
    """

    _DEFAULT_STEP = 1.0
    _last_iteration: int | None = None

    def __init__(
        self,
        learning_rate: float | None = None,
        lipschitz: float | None = None,
        min_shots: int = 2,
        decay: float = 0.99,
        bias: float | str = "auto",
        sampling: str = "groups",
        averaging: bool = True,
    ) -> None:
        super().__init__(learning_rate, lipschitz, min_shots, decay, bias, sampling)
        self.averaging = averaging

    def _configure_for_energy(self, max_iterations: int) -> Optimizer:
        """Return a copy for minimising an energy, whose "auto" `bias` decays to zero by step `max_iterations`."""
        optimizer = copy(self)
        optimizer._last_iteration = max_iterations
        return optimizer

    @property
    def _unbounded_run_tol(self) -> float:
        """The default gradient tolerance of `minimize_energy` when no target, budget or backend limits the shots."""
        # This schedule's gradient is mostly noise, so the averaged weights are precise long before it is small.
        return 0.01 if is_auto(self.bias) else DEFAULT_TOL

    def _compute_bias(self, curvature: float, iteration: int) -> float:
        """Return the term that is added to the squared gradient at `iteration` to bound the sample counts.

        With bias="auto" on an energy, it scales with `curvature` squared and fades to 0 by the last iteration.
        Otherwise it decays geometrically, by `decay` in each iteration.
        """
        if not is_auto(self.bias):
            return super()._compute_bias(curvature, iteration)
        if self._last_iteration is None:
            return PUBLISHED_BIAS * self.decay**iteration
        # A geometric decay would let a slow run's shots grow without bound. The fade lets a short run still converge.
        fade = (1 - (iteration / self._last_iteration) ** 4) ** 12
        return _ENERGY_BIAS * curvature**2 / (1 + (1 - self.decay) * iteration) ** 2 * fade

    def allocate(self, gradient: Floats, variance: Floats, step: float, floor: float = 0.0) -> Floats:
        deviations = np.sqrt(variance)
        return np.ceil(2 * step / (2 - step) * deviations * deviations.sum() / (gradient @ gradient + floor))


class ICANS(_AdaptiveShotOptimizer):
    """Individual coupled adaptive number of shots: gradient descent in which each derivative chooses its own samples.

    No derivative gets more than the one with the best gain for each shot.

    Parameters
    ----------
    learning_rate : float, optional
        The step size. By default 0.5 / lipschitz.
    lipschitz : float, optional
        A bound on curvature. For an energy, the default is the sum of the coefficients' sizes, or more if weights
        are shared. While this and the learning rate are both left out, it is raised when the steps keep overshooting.
    min_shots : int, default=2
        The fewest samples for a derivative.
    decay : float, default=0.99
        The decay of the running averages of the gradient and its variance.
    bias : float, default=1e-6
        Added to the squared gradient, to keep the first divisors above zero. It shrinks by `decay` each iteration.
    sampling : "groups" or "terms", default="groups"
        What a shot reads: a whole group of commuting Pauli strings, or one string, as the published rules have it.
    """

    _DEFAULT_STEP = 0.5

    def allocate(self, gradient: Floats, variance: Floats, step: float, floor: float = 0.0) -> Floats:
        squares = gradient[: len(variance)] ** 2
        samples = np.ceil(2 * step / (2 - step) * variance / (squares + floor)).clip(1)
        gains = ((1 - step / 2) * squares - step * variance / (2 * samples)) / samples
        # A weight that nothing depends on has no variance, and must not cap the others.
        return np.minimum(samples, samples[np.where(variance > 0, gains, -np.inf).argmax()])
