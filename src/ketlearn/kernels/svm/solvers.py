"""Support vector solvers. Each takes a Gram matrix or Nystrom features, and returns what a prediction needs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgError
from scipy.sparse import csr_array
from sklearn import config_context
from sklearn.svm import SVC, SVR

from ketlearn.arrays import Floats, Indices
from ketlearn.kernels.svm.newton import IntervalLoss, solve_nonnegative, solve_on_gram, solve_primal
from ketlearn.runtime.threads import Workers, call_interruptibly

_INTERRUPTIBLE_ROW_COUNT = 500
# Past this many classes, held-out rows keep a margin for each class, and not an output for each pair.
_MAX_DENSE_CLASS_COUNT = 12
_OUTPUTS_PER_BATCH = 1 << 22
# On features, the corners of the losses are rounded over these widths, which lets Newton's method work.
_HINGE_WIDTH = 0.5
_TUBE_WIDTH = 0.1
# libsvm's time grows in proportion to C. Past these, Newton's method sharpens the corners to its tolerance instead.
_MIN_NEWTON_C = 30
_MIN_NEWTON_ROW_COUNT = 150
_SHARPENING_WIDTHS = (1.0, 0.1, 0.01, 0.001)


class LinearSolution(NamedTuple):
    """outputs = inputs @ coefficients + intercepts, where the inputs are kernel values or features."""

    coefficients: Floats
    intercepts: Floats

    def compute_outputs(self, inputs: Floats) -> Floats:
        """Return the outputs for `inputs`, of shape (n_rows, n_outputs)."""
        return inputs @ self.coefficients + self.intercepts


def _fit_libsvm(solver: Any, gram: Floats, y: NDArray[Any], weights: Floats) -> Any:
    """Fit the scikit-learn `solver` on the precomputed `gram`, interruptibly if it is large, and return it."""

    def fit_unchecked() -> Any:
        with config_context(assume_finite=True, skip_parameter_validation=True):
            return solver.fit(gram, y, sample_weight=weights)

    return call_interruptibly(fit_unchecked, is_long=len(y) > _INTERRUPTIBLE_ROW_COUNT)


@lru_cache(maxsize=8)
def _list_class_pairs(n_classes: int) -> Indices:
    """Return the two classes of each one-vs-one pair, with shape (2, n_pairs)."""
    return np.array(np.triu_indices(n_classes, 1))


def _solve_by_newton(
    gram: Floats, C: float, build_loss: Callable[[float], IntervalLoss], is_approximate: bool
) -> LinearSolution | None:
    """Minimise `build_loss(width)` for decreasing smoothing widths, or return None if libsvm should be used instead.

    That is so for a small `C`, few rows or an indefinite `gram`. With `is_approximate`, the narrowest widths are
    skipped, which is accurate enough to compare hyperparameters.
    """
    min_C = _MIN_NEWTON_C / 3 if is_approximate else _MIN_NEWTON_C
    if min_C < C and len(gram) >= _MIN_NEWTON_ROW_COUNT:
        with suppress(LinAlgError):
            widths = _SHARPENING_WIDTHS[:2] if is_approximate else _SHARPENING_WIDTHS
            coefficients, intercept = solve_on_gram(gram, [build_loss(width) for width in widths])
            return LinearSolution(coefficients[:, None], np.array([intercept]))
    return None


def _build_hinge_loss(signs: Floats, costs: Floats, width: float, margin: float | None = None) -> IntervalLoss:
    """Return the hinge loss for labels `signs`, smoothed over `width` below `margin` (by default, centred on 1)."""
    margin = 1 + width / 2 if margin is None else margin
    return IntervalLoss(np.where(signs > 0, margin, -np.inf), np.where(signs > 0, np.inf, -margin), costs, width)


@lru_cache(maxsize=4)
def _build_pair_index_table(n_classes: int) -> Indices:
    """Return the index of each class's one-vs-one output against each other class: shape (n_classes, n_classes - 1)."""
    pair_indices = np.zeros((n_classes, n_classes), np.intp)
    pair_indices[np.triu_indices(n_classes, 1)] = np.arange(n_classes * (n_classes - 1) // 2)
    return (pair_indices + pair_indices.T)[~np.eye(n_classes, dtype=bool)].reshape(n_classes, -1)


def compute_class_margins(outputs: Floats, n_classes: int) -> Floats:
    """Return each class's smallest margin against any other class, from the one-vs-one `outputs`.

    The result has shape (n_rows, n_classes). Only a class that wins all its pairs has a positive margin.
    """
    if outputs.shape[1] == n_classes > _MAX_DENSE_CLASS_COUNT:
        return outputs  # They are margins already.
    margins = np.full((n_classes, len(outputs)), np.inf)
    stop = 0
    for class_index in range(n_classes - 1):
        start, stop = stop, stop + n_classes - 1 - class_index
        against_later = outputs.T[start:stop]
        np.minimum(margins[class_index], -against_later.max(axis=0), out=margins[class_index])
        np.minimum(margins[class_index + 1 :], against_later, out=margins[class_index + 1 :])
    return np.ascontiguousarray(margins.T)


def build_one_vs_one_signs(y: NDArray[Any], n_classes: int) -> Floats:
    """Return signs of shape (n_rows, n_pairs): 1 if `y` is the pair's second class, -1 if its first, else 0."""
    return np.column_stack([(y == second) * 1.0 - (y == first) for first, second in combinations(range(n_classes), 2)])


@dataclass(frozen=True)
class HingeSolver:
    """A one-vs-one SVM for class codes 0, 1, and so on. Each pair's output is positive for its second class."""

    class_weights: Floats

    def solve(
        self, gram: Floats, y: NDArray[Any], weights: Floats, C: float, is_approximate: bool = False
    ) -> LinearSolution:
        """Train on the Gram matrix `gram`. `is_approximate` allows a faster solution, for comparing hyperparameters."""
        coefficients, intercepts = self._solve(gram, y, weights, C, is_approximate)
        return LinearSolution(
            coefficients.toarray() if isinstance(coefficients, csr_array) else coefficients, intercepts
        )

    def predict_held_out(self, gram: Floats, y: NDArray[Any], weights: Floats, C: float, test_kernel: Floats) -> Floats:
        """Train approximately on `gram`, and return the input of `compute_class_margins` for the test rows.

        `test_kernel` has shape (n_test_rows, n_training_rows).
        """
        coefficients, intercepts = self._solve(gram, y, weights, C, is_approximate=True)
        n_classes = len(self.class_weights)
        if n_classes <= _MAX_DENSE_CLASS_COUNT:
            return test_kernel @ coefficients + intercepts
        pair_coefficients = csr_array(coefficients.T)
        chunks = np.array_split(
            test_kernel, min(len(test_kernel), 1 + len(test_kernel) * len(intercepts) // _OUTPUTS_PER_BATCH)
        )
        return np.vstack(
            [compute_class_margins((pair_coefficients @ rows.T + intercepts[:, None]).T, n_classes) for rows in chunks]
        )

    def _solve(
        self, gram: Floats, y: NDArray[Any], weights: Floats, C: float, is_approximate: bool
    ) -> tuple[Any, Floats]:
        """Return the dual coefficients, of shape (n_rows, n_pairs), and the intercepts.

        With many classes the coefficients are sparse, since a row belongs only to the pairs of its class.
        """
        class_counts = np.bincount(y, minlength=len(self.class_weights))
        present_classes = np.flatnonzero(class_counts)
        weights = weights * self.class_weights[y]
        if len(class_counts) == len(present_classes) == 2:
            solution = _solve_by_newton(gram, C, partial(_build_hinge_loss, 2.0 * y - 1, C * weights), is_approximate)
            if solution is not None:
                return solution
        has_first_class, has_second_class = np.sign(class_counts)[_list_class_pairs(len(class_counts))]
        # A fold of groups or of time may lack a class, which then loses to every class that is there.
        intercepts = 1.0 * (has_second_class - has_first_class)
        values, positions = np.empty(0), (present_classes[:0], present_classes[:0])
        if len(present_classes) > 1:
            codes, pairs = np.searchsorted(present_classes, y), np.flatnonzero(has_first_class * has_second_class)
            svc = _fit_libsvm(SVC(C=C, kernel="precomputed"), gram, codes, weights)
            sign = 1 if len(present_classes) == 2 else -1  # scikit-learn flips libsvm's sign for two classes only.
            columns = pairs[_build_pair_index_table(len(present_classes))[codes[svc.support_]]]
            positions = np.repeat(svc.support_, columns.shape[1]), columns.ravel()
            values, intercepts[pairs] = sign * svc.dual_coef_.T.ravel(), sign * svc.intercept_
        if len(class_counts) > _MAX_DENSE_CLASS_COUNT:
            return csr_array((values, positions), (len(y), len(has_first_class))), intercepts
        coefficients = np.zeros((len(y), len(has_first_class)))
        coefficients[positions] = values
        return coefficients, intercepts

    def solve_linear(
        self, features: Floats, y: NDArray[Any], weights: Floats, C: float, workers: Workers
    ) -> LinearSolution:
        """Train a linear model on the Nystrom `features` for each pair of classes."""
        costs, columns = C * weights * self.class_weights[y], []
        for signs in build_one_vs_one_signs(y, len(self.class_weights)).T:
            rows = slice(None) if signs.all() else signs != 0
            columns.append(self._solve_pair(features[rows], signs[rows], costs[rows], workers))
        solution = np.column_stack(columns)
        return LinearSolution(solution[:-1], solution[-1])

    def _solve_pair(self, features: Floats, signs: Floats, costs: Floats, workers: Workers) -> Floats:
        """Return the feature weights, followed by the intercept, that separate the rows by `signs`."""
        return solve_primal(features, _build_hinge_loss(signs, costs, _HINGE_WIDTH), True, workers)


@dataclass(frozen=True)
class SquaredHingeSolver(HingeSolver):
    """An SVM with the squared hinge loss and no intercept."""

    def _solve(
        self, gram: Floats, y: NDArray[Any], weights: Floats, C: float, is_approximate: bool
    ) -> tuple[Any, Floats]:
        """Return the (n_rows, n_class_pairs) dual coefficients, and zero intercepts. `is_approximate` is ignored."""
        coefficients = build_one_vs_one_signs(y, len(self.class_weights))
        costs = C * weights * self.class_weights[y]
        for signs in coefficients.T:
            rows = np.flatnonzero(signs)
            hessian = signs[rows, None] * gram[np.ix_(rows, rows)] * signs[rows]
            hessian[np.diag_indices(len(rows))] += 1 / costs[rows]
            signs[rows] *= solve_nonnegative(hessian)
        return LinearSolution(coefficients, np.zeros(coefficients.shape[1]))

    def _solve_pair(self, features: Floats, signs: Floats, costs: Floats, workers: Workers) -> Floats:
        """Return the feature weights that minimise the squared hinge loss for `signs`, followed by a zero intercept."""
        return solve_primal(features, _build_hinge_loss(signs, costs, 1, 1)._replace(max_slope=np.inf), False, workers)


@dataclass(frozen=True)
class RegressionSolver:
    """Support vector regression with the epsilon-insensitive loss."""

    epsilon: float

    def _build_tube_loss(self, centred: Floats, costs: Floats, width: float) -> IntervalLoss:
        """Return the epsilon-insensitive loss for the targets `centred`, smoothed about the edge of the tube.

        `width` is the smoothing width, in mean absolute deviations of `centred`.
        """
        width *= np.abs(centred).mean() or 1.0
        tube = max(self.epsilon - width / 2, 0)
        return IntervalLoss(centred - tube, centred + tube, costs, width)

    def solve(
        self, gram: Floats, y: NDArray[Any], weights: Floats, C: float, is_approximate: bool = False
    ) -> LinearSolution:
        """Train on the Gram matrix `gram`. `is_approximate` allows a faster solution, for comparing hyperparameters."""
        median = np.median(y)
        if solution := _solve_by_newton(
            gram, C, partial(self._build_tube_loss, y - median, C * weights), is_approximate
        ):
            return solution._replace(intercepts=solution.intercepts + median)
        svr = _fit_libsvm(SVR(C=C, epsilon=self.epsilon, kernel="precomputed"), gram, y, weights)
        coefficients = np.zeros((len(y), 1))
        coefficients[svr.support_] = svr.dual_coef_.T
        return LinearSolution(coefficients, svr.intercept_)

    def predict_held_out(self, gram: Floats, y: NDArray[Any], weights: Floats, C: float, test_kernel: Floats) -> Floats:
        """Train approximately on `gram`, and return the outputs for the test rows' kernel values `test_kernel`."""
        return self.solve(gram, y, weights, C, is_approximate=True).compute_outputs(test_kernel)

    def solve_linear(
        self, features: Floats, y: NDArray[Any], weights: Floats, C: float, workers: Workers
    ) -> LinearSolution:
        """Train a linear model on the Nystrom `features`."""
        median = np.median(y)
        solution = solve_primal(features, self._build_tube_loss(y - median, C * weights, _TUBE_WIDTH), True, workers)
        return LinearSolution(solution[:-1, None], solution[-1:] + median)


Solver = HingeSolver | RegressionSolver
