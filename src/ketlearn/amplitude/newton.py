"""Newton's method on a mean of convex terms, with gradients and Hessians from amplitude estimation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ketlearn.amplitude.canonical import AmplitudeOracle
from ketlearn.arrays import Floats
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import as_array, as_generator
from ketlearn.validation import check_fraction, check_instance, check_number, check_positive

_MAX_GRADIENT_EVALUATIONS = 200


@dataclass(frozen=True)
class NewtonResult:
    """A point near the minimum, with a bound on its error and the cost in oracle calls.

    Attributes
    ----------
    x : ndarray of shape (n_variables,)
        The point found.
    error_bound : float
        A bound on its Euclidean distance from the minimum.
    iterations : int
        The Newton steps taken.
    oracle_calls : int
        Calls of the oracle that gives one derivative of one term.
    classical_calls : int
        The derivatives that direct summation takes along the same path.
    break_even_rows : int
        The number of terms above which `oracle_calls` is less than `classical_calls`.
    """

    x: Floats
    error_bound: float
    iterations: int
    oracle_calls: int
    classical_calls: int
    break_even_rows: int


class Objective(NamedTuple):
    """The mean of `n_rows` terms, plus ridge |x|^2 / 2. Only the oracle sees the exact `gradient` and `hessian`."""

    gradient: Callable[[Floats], Floats]
    hessian: Callable[[Floats], Floats]
    gradient_bound: float
    hessian_bound: float
    n_rows: int
    ridge: float
    convexity: float


class NewtonSolver:
    """The state of one minimisation by Newton's method on amplitude-estimated derivatives, with the tolerances that
    bound the result's error by `epsilon`.
    """

    def __init__(self, objective: Objective, epsilon: float, rng: np.random.Generator) -> None:
        self.objective, self.epsilon, self.oracle = objective, epsilon, AmplitudeOracle(rng)
        self.n_sums = self.iterations = 0

    def _estimate_gradient(self, x: Floats, failure_probability: float) -> Floats:
        """Estimate the gradient at `x` to within convexity * epsilon / 4 in norm, except with `failure_probability`."""
        objective, bound = self.objective, self.objective.gradient_bound
        tolerance = objective.convexity * self.epsilon / (4 * math.sqrt(len(x)))
        self.n_sums += len(x)
        return (
            self.oracle.estimate_means(objective.gradient(x), -bound, bound, tolerance, failure_probability / len(x))
            + objective.ridge * x
        )

    def _estimate_step(self, x: Floats, gradient: Floats, distance: float, failure_probability: float) -> Floats:
        """Estimate the Hessian at `x` and return the Newton step for `gradient`.

        `distance` bounds the distance to the minimum, and sets the Hessian's tolerance. Raise ValueError if the
        estimate contradicts the objective's convexity.
        """
        objective, bound = self.objective, self.objective.hessian_bound
        n_sums = len(x) * (len(x) + 1) // 2
        tolerance = objective.convexity * self.epsilon / (4 * len(x) * max(distance, 2 * self.epsilon))
        hessian = self.oracle.estimate_symmetric_means(
            objective.hessian(x), -bound, bound, tolerance, failure_probability / n_sums
        )
        self.n_sums += n_sums
        self.iterations += 1
        eigenvalues, vectors = interruptible_linalg.eigh(hessian + objective.ridge * np.eye(len(x)))
        if eigenvalues[0] < objective.convexity - len(x) * tolerance:
            reason = "is indefinite" if eigenvalues[0] <= 0 else f"contradicts convexity={objective.convexity:g}"
            raise ValueError(
                f"The estimated Hessian at iteration {self.iterations} {reason}: its least eigenvalue is "
                f"{eigenvalues[0]:.3g}. The terms must be convex; add a ridge, or lower convexity."
            )
        return -vectors @ (gradient @ vectors / eigenvalues)

    def _build_result(self, x: Floats, bound: float) -> NewtonResult:
        """Return a `NewtonResult` for the point `x`, with its error `bound` and the iteration and
        oracle-call counts.
        """
        calls = self.oracle.calls
        classical = self.n_sums * self.objective.n_rows
        return NewtonResult(x, bound, self.iterations, calls, classical, calls // self.n_sums + 1)

    def run_fixed_schedule(self, x: Floats, distance: float, lipschitz: float, delta: float) -> NewtonResult:
        """Take as many full Newton steps from `x` as Kaneko et al. (2021, Eq. 9) prescribe, and return the result.

        `distance` bounds the initial distance to the minimum, and `lipschitz` is the Hessian's Lipschitz constant.
        """
        radius = self.objective.convexity / lipschitz
        if distance >= radius or 2 * self.epsilon >= radius:
            raise ValueError(
                f"The fixed schedule needs distance and 2 epsilon below convexity / lipschitz = {radius:.3g}. "
                "Leave out distance and lipschitz to start from anywhere."
            )
        ratio = math.log(2 * self.epsilon / radius) / (2 * math.log(distance / radius))
        n_steps = max(math.ceil(math.log2(ratio)) + 1, 1)
        failure_probability = delta / (2 * n_steps)
        for _ in range(n_steps):
            x = x + self._estimate_step(
                x, self._estimate_gradient(x, failure_probability), distance, failure_probability
            )
        return self._build_result(x, 2 * self.epsilon)

    def run_until_certified(self, x: Floats, delta: float) -> NewtonResult:
        """Step from `x` until the gradient proves, by strong convexity, that the error is at most epsilon.

        A step that does not reduce the gradient is halved. The result is wrong with probability at most `delta`.
        """
        step, step_length, best_distance = np.zeros(len(x)), 1.0, math.inf
        for attempt in range(1, _MAX_GRADIENT_EVALUATIONS + 1):
            failure_probability = delta / (2 * attempt * (attempt + 1))
            gradient = self._estimate_gradient(x + step_length * step, failure_probability)
            distance = float(np.linalg.norm(gradient)) / self.objective.convexity + self.epsilon / 4
            if distance <= self.epsilon:
                return self._build_result(x + step_length * step, distance)
            if distance > (1 - step_length / 100) * best_distance + self.epsilon / 2:
                step_length /= 2
                continue
            x = x + step_length * step
            step, step_length, best_distance = (
                self._estimate_step(x, gradient, distance, failure_probability),
                1.0,
                distance,
            )
        raise ValueError(
            f"Newton's method is still up to {best_distance:.3g} from the minimum after {_MAX_GRADIENT_EVALUATIONS} "
            "gradients. "
            "Check that the Hessians are the derivatives of the gradients, or start nearer."
        )


def _build_mean_function(
    name: str, terms: Callable[[Floats], Any], order: int, bound: float
) -> Callable[[Floats], Floats]:
    """Return a function that validates `terms(x)` and averages it over the terms.

    `order` is 1 for gradients and 2 for Hessians, `bound` limits each entry, and `name` is used in error messages.
    """
    check_instance(f"{name}s", terms, Callable, "a function of the point")

    def compute_mean(x: Floats) -> Floats:
        values = as_array(f"{name}s(x)", terms(x))
        if values.shape[1:] != x.shape * order:
            raise ValueError(f"{name}s(x) must return the shape (rows, *{x.shape * order}), not {values.shape}.")
        if (largest := np.abs(values).max()) > bound:
            raise ValueError(f"A term's {name} has an entry of size {largest:.6g}, above {name}_bound={bound:g}.")
        return values.mean(axis=0)

    return compute_mean


def newton_minimize(
    gradients: Callable[[Floats], Any],
    hessians: Callable[[Floats], Any],
    start: Any,
    *,
    gradient_bound: float,
    hessian_bound: float,
    ridge: float = 0.0,
    convexity: float | None = None,
    epsilon: float = 0.01,
    delta: float = 0.01,
    distance: float | None = None,
    lipschitz: float | None = None,
    random_state: Any = None,
) -> NewtonResult:
    """Minimise the mean of convex terms plus ridge |x|^2 / 2, to within `epsilon` except with probability `delta`.

    Parameters
    ----------
    gradients : callable
        Takes a point to each term's gradient, of shape (n_terms, n_variables).
    hessians : callable
        Takes a point to each term's Hessian, of shape (n_terms, n_variables, n_variables).
    start : array-like of shape (n_variables,)
        The first point.
    gradient_bound, hessian_bound : float
        Bounds on the size of every entry of the gradients and Hessians. The oracle divides by them to make amplitudes.
    ridge : float, default=0.0
        The strength of the quadratic penalty.
    convexity : float, optional
        A lower bound on the eigenvalues of the whole objective's Hessian. By default it is `ridge`.
    epsilon : float, default=0.01
        The Euclidean distance allowed from the minimum.
    delta : float, default=0.01
        The probability of a larger error.
    distance, lipschitz : float, optional
        Bounds on the start's distance from the minimum and on the Hessian's Lipschitz constant. Together they
        select the fixed schedule of Kaneko et al. (2021), whose error is 2 epsilon.
    random_state : int, Generator or RandomState, optional
        Seeds the measurements.

    Returns
    -------
    NewtonResult
        The point, a bound on its error, and the oracle calls.

    Examples
    --------
    >>> points = np.array([[0.0], [1.0]])
    >>> newton_minimize(lambda x: x - points, lambda x: np.ones((2, 1, 1)), [0.0], gradient_bound=2,
    ...                 hessian_bound=1, convexity=1, epsilon=1e-3, random_state=0).x.round(2)
    array([0.5])
    """
    x = np.atleast_1d(as_array("start", start))
    if x.ndim != 1:
        raise ValueError(f"start must be a list of numbers, not an array of shape {x.shape}.")
    ridge, delta = check_number("ridge", ridge, 0), check_fraction("delta", delta)
    objective = Objective(
        _build_mean_function("gradient", gradients, 1, check_positive("gradient_bound", gradient_bound)),
        _build_mean_function("hessian", hessians, 2, check_positive("hessian_bound", hessian_bound)),
        gradient_bound,
        hessian_bound,
        len(np.atleast_1d(gradients(x))),
        ridge,
        check_positive("convexity, which defaults to ridge,", ridge if convexity is None else convexity),
    )
    solver = NewtonSolver(objective, check_positive("epsilon", epsilon), as_generator(random_state))
    if distance is None and lipschitz is None:
        return solver.run_until_certified(x, delta)
    return solver.run_fixed_schedule(
        x, check_positive("distance", distance), check_positive("lipschitz", lipschitz), delta
    )
