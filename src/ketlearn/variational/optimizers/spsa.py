"""Simultaneous perturbation stochastic approximation (SPSA)."""

from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.gradients import Cotangents, Gradients
from ketlearn.validation import check_positive
from ketlearn.variational.optimizers.base import Moves, Optimizer
from ketlearn.variational.optimizers.custom_direction import GradientWrapper, generate_hybrid_moves

# Spall's (1998) exponents, by which the step and the perturbation shrink.
_STEP_DECAY, _PERTURBATION_DECAY = 0.602, 0.101
_STABILITY_CONSTANT = 100
_MEAN_SQUARE_DECAY = 0.99


class _SPSAEstimator(GradientWrapper):
    """Estimates a gradient from two evaluations along one random direction. Their mean approximates the values."""

    def __init__(self, inner: Gradients, perturbation: float, rng: np.random.Generator) -> None:
        super().__init__(inner)
        self._perturbation, self._rng = perturbation, rng

    def vjp(self, rows: Floats, weights: Floats, cotangents: Cotangents, draw: int = 0) -> Floats:
        """Return the SPSA estimate of the loss's gradient at `weights`, from two evaluations on `rows`.

        `cotangents` maps the circuit's values to the loss's derivatives by them. `draw` is the step number, and the
        perturbation shrinks as it grows.
        """
        offset = self._perturbation / max(draw, 1) ** _PERTURBATION_DECAY * self._rng.choice([-1, 1], len(weights))
        plus_values, minus_values = (self.values(rows, weights + sign * offset, draw) for sign in (1, -1))
        return np.vdot(cotangents((plus_values + minus_values) / 2), plus_values - minus_values) / (2 * offset)

    def count_gradient_shots(self, n_rows: int) -> int:
        """Return the shots that `vjp` spends on `n_rows` rows, which are those of two evaluations."""
        return 2 * self.count_value_shots(n_rows)


class SPSA(Optimizer):
    """Simultaneous perturbation (Spall, 1992): two evaluations for each step, however many weights there are.

    Each step moves all the weights along one random direction, by the slope measured along it. Steps are divided by
    the recent size of that slope, so the loss's units do not matter. A network's linear readout follows Adam.

    Parameters
    ----------
    learning_rate : float, default=0.05
        About how far each weight moves in an early step. Later steps shrink.
    perturbation : float, default=0.1
        How far each weight is moved either way to measure the slope, at first. Use more with few shots.

    Examples
    --------
    >>> from qiskit.quantum_info import SparsePauliOp
    >>> from ketlearn.variational import minimize_energy
    >>> round(minimize_energy(SparsePauliOp(["X", "Z"]), optimizer=SPSA(), max_iterations=300).energy, 2)
    -1.41
    """

    def __init__(self, learning_rate: float = 0.05, perturbation: float = 0.1) -> None:
        self.learning_rate = learning_rate
        self.perturbation = perturbation

    @property
    def chooses_shots(self) -> bool:
        """False, since both evaluations of a step take the backend's shots."""
        return False

    def _count_evaluations(self, shift_count: int) -> int:
        """Return 2, whatever `shift_count` is: a step evaluates the circuit at both ends of one perturbation."""
        return 2

    def _build_gradient_estimator(self, gradients: Gradients, backend: Any, rng: np.random.Generator) -> Gradients:
        """Return an estimator that differentiates the values of `gradients` along directions drawn from `rng`."""
        return _SPSAEstimator(gradients, check_positive("perturbation", self.perturbation), rng)

    def moves(self, lipschitz: float) -> Moves:
        rate, mean_square = check_positive("learning_rate", self.learning_rate), 0.0

        def compute_step(direction: Floats, iteration: int) -> Floats:
            nonlocal mean_square
            mean_square = _MEAN_SQUARE_DECAY * mean_square + (1 - _MEAN_SQUARE_DECAY) * float(np.mean(direction**2))
            rms = np.sqrt(mean_square / (1 - _MEAN_SQUARE_DECAY ** (iteration + 1))) + 1e-12
            return rate / (1 + iteration / _STABILITY_CONSTANT) ** _STEP_DECAY * direction / rms

        return generate_hybrid_moves(compute_step)
