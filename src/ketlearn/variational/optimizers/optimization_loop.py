"""One run of an optimiser on a circuit: its steps, its shots and its budget."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.backends import SupportsExpectations
from ketlearn.backends.gradients import (
    SAMPLINGS,
    Gradients,
    WeightedSampling,
    open_gradient_method,
    open_gradient_sampler,
)
from ketlearn.errors import ResourceError
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_flag, check_positive
from ketlearn.variational.model import LoweredModel
from ketlearn.variational.optimizers.base import Moves, Optimizer

LossGradient = Callable[[Floats], tuple[Floats, Floats]]
"""A function from the circuit's values to a loss's derivatives by those values, and by any classical parameters."""

# Counts stay exact in a float.
_MAX_SAMPLES = 2.0**52
# Adaptive sample counts grow without bound near a minimum. With no budget, repeated circuits may add the cost of this
# many gradients.
_MAX_EXTRA_GRADIENT_COST = 1000
# Step k moves the average this many k-ths of the way, so that it covers about the last sixth of the steps.
_AVERAGING_RATE = 6


def make_rng(random_state: Any) -> np.random.Generator:
    """Return a NumPy `Generator`, whose binomials accept any count, seeded from the scikit-learn style
    `random_state`.
    """
    return np.random.default_rng(check_random_state(random_state).randint(2**31, size=4))


class OptimizationLoop:
    """The state of one run of an optimiser. `parameters` has the circuit's weights, then any classical parameters.

    With `use_averaging`, which requires a linear loss, the values and `solution` belong to a running average of the
    parameters.
    """

    def __init__(
        self, gradients: Gradients, moves: Moves, parameters: Floats, max_shots: float, use_averaging: bool
    ) -> None:
        self.solution, self._use_averaging = parameters, use_averaging
        self.gradients, self.parameters = gradients, parameters
        self._moves, self._max_shots = moves, max_shots
        self._samples = next(moves).samples
        self.n_steps, self._extra_gradient_cost = 0, 0.0
        self.gradient_norm = np.inf
        """The last gradient's norm, with its sampling error added in quadrature."""
        self.sample_history: list[Integers] = []
        """The samples for each weight at each step, if the optimiser chooses its shots."""

    @property
    def weights(self) -> Floats:
        """The circuit's weights, which are the first entries of `parameters`."""
        return self.parameters[: self.gradients.program.n_weights]

    def _is_within_budget(self, shot_count: int) -> bool:
        """Return whether the shots spent plus `shot_count` are within `max_shots`.

        Raise ResourceError if they are not and no step has been taken yet.
        """
        if self.n_steps == 0 and self.gradients.shots_spent + shot_count > self._max_shots:
            raise ResourceError(
                f"One step takes {shot_count:,} shots, but max_shots is {self._max_shots:,.0f}. "
                "Raise max_shots, or take fewer shots or rows for each step."
            )
        return self.gradients.shots_spent + shot_count <= self._max_shots

    def take_step(self, rows: Floats, loss_gradient: LossGradient, reserved_shots: int = 0) -> bool:
        """Take one optimiser step on the batch `rows` and return True, or return False if the shot budget forbids it.

        `loss_gradient` maps the circuit's values to the loss's derivatives by those values and by any classical
        parameters. The step must leave `reserved_shots` of `max_shots` unspent. Without `max_shots`, False is returned
        once adaptive sampling has added the cost of `_MAX_EXTRA_GRADIENT_COST` gradients.
        """
        classical_gradient = np.empty(0)

        def compute_cotangents(values: Floats) -> Floats:
            nonlocal classical_gradient
            value_gradient, classical_gradient = loss_gradient(values)
            return value_gradient

        weights, draw = self.weights, self.n_steps + 1
        squared_error = 0.0
        if isinstance(self.gradients, WeightedSampling):
            samples = np.full(len(weights), self._samples, float).clip(max=_MAX_SAMPLES).astype(np.int64)
            shot_count = self.gradients.count_sample_shots(len(rows), samples)
            gradient_shots = self.gradients.count_gradient_shots(len(rows))
            if gradient_shots and self.n_steps and self._max_shots == np.inf:
                self._extra_gradient_cost += shot_count / gradient_shots - 1
            if self._extra_gradient_cost > _MAX_EXTRA_GRADIENT_COST or not self._is_within_budget(
                shot_count + reserved_shots
            ):
                return False
            self.gradients.value_weights = self.solution if self._use_averaging else None
            gradient, variance = self.gradients.sample_gradient(rows, weights, compute_cotangents, samples, draw)
            self.sample_history.append(samples)
            squared_error = (variance / samples).sum()
        else:
            if not self._is_within_budget(self.gradients.count_gradient_shots(len(rows)) + reserved_shots):
                return False
            gradient, variance = self.gradients.vjp(rows, weights, compute_cotangents, draw), np.zeros(len(weights))
        gradient = np.concatenate([gradient, classical_gradient])
        norm = np.sqrt(gradient @ gradient + squared_error)
        if not np.isfinite(norm):
            raise ValueError("The gradient is not finite, so training has diverged. Use a smaller learning rate.")
        step, self._samples = self._moves.send((gradient, variance))
        self.parameters, self.gradient_norm = self.parameters - step, float(norm)
        self.n_steps += 1
        fraction = _AVERAGING_RATE / self.n_steps if self._use_averaging else 1
        self.solution = (
            self.parameters if fraction >= 1 else self.solution + fraction * (self.parameters - self.solution)
        )
        return True


@contextmanager
def start_optimization(
    backend: SupportsExpectations,
    model: LoweredModel,
    optimizer: Optimizer,
    parameters: Floats,
    *,
    lipschitz: float,
    max_shots: float | None,
    rng: np.random.Generator,
    is_linear: bool = False,
) -> Iterator[OptimizationLoop]:
    """Open a gradient method for `model` on `backend`, and yield the loop that runs `optimizer` from `parameters`.

    `lipschitz` bounds the loss's curvature, and `max_shots` the shots. `is_linear` declares that the loss is linear in
    the circuit's values, as an energy is.
    """
    if not model.program.n_weights:
        raise ValueError("The circuit has no weights to train.")
    budget = np.inf if max_shots is None else check_positive("max_shots", max_shots)
    check_choice("sampling", optimizer.sampling, SAMPLINGS)
    sampling_context = (
        open_gradient_sampler(backend, *model, is_linear, rng, optimizer.sampling) if optimizer.chooses_shots else None
    )
    use_averaging = check_flag("averaging", optimizer.averaging) and is_linear
    with sampling_context or open_gradient_method(backend, *model) as gradients:
        estimator = optimizer._build_gradient_estimator(gradients, backend, rng)
        yield OptimizationLoop(estimator, optimizer.moves(lipschitz), parameters, budget, use_averaging)
