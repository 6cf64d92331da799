"""Newton's method for the support vector problems on which scikit-learn's solvers are slow, or absent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from scipy.optimize import brentq
from sklearn.utils import gen_batches

from ketlearn.arrays import Floats, Indices, Mask
from ketlearn.runtime.threads import Workers, raise_if_cancelled

_ROWS_PER_BATCH = 4096
_WARM_START_ROWS = 6000
_WARM_START_GRAM_ROWS = 1000
_MAX_STEP_COUNT = 200
_TOLERANCE = 1e-5
# Negligible, but it keeps the Hessian positive definite.
_INTERCEPT_PENALTY = 1e-3


class IntervalLoss(NamedTuple):
    """For each row, `costs` times the Huber loss of the distance from its output to the interval [low, high]."""

    low: Floats
    high: Floats
    costs: Floats
    width: float
    """The loss is distance**2 / (2 * width) until its derivative reaches `max_slope`, and linear from there."""
    max_slope: float = 1.0

    def compute_excess(self, outputs: Floats) -> Floats:
        """Return the signed distance of `outputs` from [low, high], in units of `width`."""
        return (outputs - outputs.clip(self.low, self.high)) / self.width

    def compute_derivatives(self, outputs: Floats) -> Floats:
        """Return the derivative of each row's loss with respect to its entry in `outputs`."""
        return self.costs * self.compute_excess(outputs).clip(-self.max_slope, self.max_slope)

    def is_quadratic(self, outputs: Floats) -> Mask:
        """Return a mask of the `outputs` on the quadratic part of the loss. Only those rows enter the Hessian."""
        excess = np.abs(self.compute_excess(outputs))
        return (excess > 0) & (excess < self.max_slope)

    def select_rows(self, rows: slice) -> IntervalLoss:
        """Return the loss restricted to `rows`."""
        return self._replace(low=self.low[rows], high=self.high[rows], costs=self.costs[rows])

    def find_step_length(self, outputs: Floats, output_change: Floats, slope: float, curvature: float) -> float:
        """Return the best length in (0, 1] for a step that, at length 1, adds `output_change` to `outputs`.

        `slope` and `curvature` are the first and second derivatives of the penalty along the step.
        """

        def compute_derivative(length: float) -> float:
            return float(
                slope + length * curvature + self.compute_derivatives(outputs + length * output_change) @ output_change
            )

        return (
            brentq(compute_derivative, 0, 1, xtol=1e-300, rtol=1e-2)
            if compute_derivative(0) < 0 < compute_derivative(1)
            else 1.0
        )


def _sum_weighted_rows(features: Floats, row_weights: Floats, workers: Workers) -> Floats:
    """Return `row_weights @ [features, 1]`, where 1 is a column of ones."""
    parts = workers.map(lambda rows: row_weights[rows] @ features[rows], gen_batches(len(features), _ROWS_PER_BATCH))
    return np.append(np.sum(parts, axis=0), row_weights.sum())


def _compute_linear_outputs(features: Floats, weights: Floats, workers: Workers) -> Floats:
    """Return `[features, 1] @ weights`. The last weight is the intercept."""
    parts = workers.map(lambda rows: features[rows] @ weights[:-1], gen_batches(len(features), _ROWS_PER_BATCH))
    return np.concatenate(parts) + weights[-1]


def _sum_outer_products(features: Floats, costs: Floats, row_mask: Mask, workers: Workers) -> Floats:
    """Return the sum of `costs[i] * outer(f_i, f_i)` over the rows i in `row_mask`, where f_i is `[features[i], 1]`."""

    def sum_chunk(rows: Indices) -> Floats:
        scaled = np.c_[features[rows], np.ones(len(rows))]
        scaled *= np.sqrt(costs[rows, None])
        return scaled.T @ scaled

    row_indices = np.flatnonzero(row_mask)
    return sum(workers.map(sum_chunk, np.array_split(row_indices, min(16, 1 + len(row_indices) // 1024))))  # type: ignore[return-value]


def _minimize_on_features(
    features: Floats, loss: IntervalLoss, weights: Floats, has_intercept: bool, workers: Workers
) -> Floats:
    """Minimise the L2 penalty plus `loss` by Newton's method from `weights`, whose last entry is the intercept."""
    penalties = np.append(np.ones(features.shape[1]), _INTERCEPT_PENALTY)
    free = slice(None if has_intercept else -1)
    outputs, step = _compute_linear_outputs(features, weights, workers), np.zeros_like(weights)
    hessian, quadratic_rows = np.diag(penalties), np.zeros(len(features), bool)

    for _ in range(_MAX_STEP_COUNT):
        previous_quadratic_rows, quadratic_rows = (
            quadratic_rows,
            loss.is_quadratic(outputs),
        )  # Few rows change in a step.
        hessian += _sum_outer_products(
            features, loss.costs / loss.width, quadratic_rows & ~previous_quadratic_rows, workers
        )
        hessian -= _sum_outer_products(
            features, loss.costs / loss.width, previous_quadratic_rows & ~quadratic_rows, workers
        )
        gradient = penalties * weights + _sum_weighted_rows(features, loss.compute_derivatives(outputs), workers)
        step[free] = -cho_solve(cho_factor(hessian[free, free], check_finite=False), gradient[free])
        objective = weights @ (penalties * weights) / 2 + loss.width * loss.costs @ np.abs(loss.compute_excess(outputs))
        if -gradient @ step <= _TOLERANCE * objective:
            break
        output_change = _compute_linear_outputs(features, step, workers)
        length = loss.find_step_length(outputs, output_change, penalties * weights @ step, penalties * step @ step)
        weights, outputs = weights + length * step, outputs + length * output_change
    return weights


def solve_primal(features: Floats, loss: IntervalLoss, has_intercept: bool, workers: Workers) -> Floats:
    """Return the weights, followed by the intercept, that minimise |weights|^2 / 2 plus `loss` (Chapelle 2007)."""
    sample = slice(None, None, -(-len(features) // _WARM_START_ROWS))
    # A smoother loss on fewer rows brings the start close to the optimum at little cost.
    smoother_loss = loss.select_rows(sample)._replace(width=8 * loss.width)
    start = _minimize_on_features(
        features[sample], smoother_loss, np.zeros(features.shape[1] + 1), has_intercept, workers
    )
    return _minimize_on_features(features, loss, start, has_intercept, workers)


def _minimize_on_gram(gram: Floats, loss: IntervalLoss, coefficients: Floats) -> Floats:
    """Minimise the penalty plus `loss` over the dual `coefficients` by Newton's method, or raise LinAlgError.

    The intercept is modelled by adding 1 / _INTERCEPT_PENALTY to `gram`.
    """
    outputs = gram @ coefficients + coefficients.sum() / _INTERCEPT_PENALTY
    for _ in range(_MAX_STEP_COUNT):
        raise_if_cancelled()
        # Newton's step leads to the optimum that would hold if every row stayed on its segment of the loss.
        quadratic_rows = np.flatnonzero(loss.is_quadratic(outputs))
        next_coefficients = -loss.compute_derivatives(outputs)
        next_coefficients[quadratic_rows] = 0
        next_outputs, rows = (
            gram @ next_coefficients + next_coefficients.sum() / _INTERCEPT_PENALTY,
            gram[quadratic_rows],
        )
        hessian = rows[:, quadratic_rows] + 1 / _INTERCEPT_PENALTY
        hessian[np.diag_indices(len(quadratic_rows))] += loss.width / loss.costs[quadratic_rows]
        residuals = (outputs.clip(loss.low, loss.high) - next_outputs)[quadratic_rows]
        next_coefficients[quadratic_rows] = cho_solve(
            cho_factor(hessian, check_finite=False), residuals, check_finite=False
        )
        next_outputs += (
            next_coefficients[quadratic_rows] @ rows + next_coefficients[quadratic_rows].sum() / _INTERCEPT_PENALTY
        )
        if (np.abs(next_coefficients + loss.compute_derivatives(next_outputs)) < 1e-3 * loss.costs).all():
            return next_coefficients
        step, output_change = next_coefficients - coefficients, next_outputs - outputs
        length = loss.find_step_length(outputs, output_change, float(outputs @ step), float(output_change @ step))
        coefficients, outputs = coefficients + length * step, outputs + length * output_change
    raise LinAlgError("Newton's method did not converge.")


def solve_on_gram(gram: Floats, losses: Sequence[IntervalLoss]) -> tuple[Floats, float]:
    """Return the dual coefficients and the intercept that minimise `losses[-1]`, in a time that hardly depends on C.

    `losses` have decreasing widths, and each solution is the starting point of the next.
    """
    sample, coefficients = slice(None, None, -(-len(gram) // _WARM_START_GRAM_ROWS)), np.zeros(len(gram))
    coefficients[sample] = _minimize_on_gram(gram[sample, sample], losses[0].select_rows(sample), coefficients[sample])
    for loss in losses[1:]:
        coefficients = _minimize_on_gram(gram, loss, coefficients)
    return coefficients, coefficients.sum() / _INTERCEPT_PENALTY


def solve_nonnegative(hessian: Floats) -> Floats:
    """Return the a >= 0 that minimises a @ hessian @ a / 2 - sum(a), by block pivoting (Judice and Pires 1994)."""
    is_free = np.ones(len(hessian), bool)
    visited_sets: set[bytes] = set()
    random = np.random.default_rng(0)
    while True:
        raise_if_cancelled()
        solution = np.zeros(len(hessian))
        try:
            factor = cho_factor(hessian[np.ix_(is_free, is_free)].T, overwrite_a=True, check_finite=False)
        except LinAlgError:
            raise ValueError('The noisy dual problem is not convex. Use calibration="auto" or a smaller C.') from None
        solution[is_free] = cho_solve(factor, np.ones(is_free.sum()), check_finite=False)
        is_infeasible = np.where(is_free, solution < 0, hessian @ solution < 1 - 1e-7)
        if not is_infeasible.any():
            return solution
        if is_free.tobytes() in visited_sets:  # Exchanging a random subset breaks a cycle.
            is_infeasible &= random.random(len(is_infeasible)) < 0.5
        visited_sets.add(is_free.tobytes())
        is_free = is_free ^ is_infeasible
