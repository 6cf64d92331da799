"""Least squares with its sums found by amplitude estimation (Kaneko, Miyamoto, Takeda and Yoshino, 2021)."""

import itertools
import math
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ketlearn.amplitude.canonical import MAX_GRID_SIZE, AmplitudeOracle
from ketlearn.amplitude.design import ScaledDesign
from ketlearn.arrays import Floats
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import as_generator
from ketlearn.validation import check_fraction


class QAELinearRegression(RegressorMixin, BaseEstimator):
    """Linear regression by simulated quantum amplitude estimation (QAE), with a proven bound on the coefficients'
    distance from the least-squares solution.

    Parameters
    ----------
    epsilon : float, default=0.01
        The Euclidean error allowed in the coefficients, with every column and the target scaled into [0, 1].
    random_state : int, Generator or RandomState, optional
        Seeds the measurements.
    delta : float, default=0.01
        The probability that the certificate is wrong.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The coefficients, in the table's units. A constant column gets 0.
    intercept_ : float
        The intercept, in the target's units.
    error_bound_ : float
        The certificate on the scaled coefficients, at most `epsilon`.
    coef_error_ : ndarray of shape (n_features,)
        The same certificate for each coefficient, in the table's units.
    intercept_error_ : float
        The same certificate for the intercept.
    oracle_calls_ : int
        Calls of the oracle that gives the product of two entries of one row.
    classical_calls_ : int
        The products that direct summation takes.
    break_even_rows_ : int
        The number of rows above which a table with the same averages has `oracle_calls_` below `classical_calls_`.
    n_features_in_ : int
        The number of columns seen in `fit`.

    Examples
    --------
    >>> model = QAELinearRegression(random_state=0).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> model.coef_.round(1), round(model.intercept_, 1)
    (array([2.]), 1.0)
    """

    def __init__(self, epsilon: float = 0.01, random_state: Any = None, delta: float = 0.01) -> None:
        self.epsilon = epsilon
        self.random_state = random_state
        self.delta = delta

    def fit(self, X: Any, y: Any) -> Self:
        """Solve the normal equations from amplitude estimates of their entries, and increase the precision until the
        coefficients' error is provably at most `epsilon`, except with probability `delta`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The target values.

        Returns
        -------
        self
            The fitted model.
        """
        epsilon, delta = check_fraction("epsilon", self.epsilon), check_fraction("delta", self.delta)
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        design, y = ScaledDesign.from_features(X), y.astype(np.float64)
        n_rows, n_coefficients = design.matrix.shape
        min_target, span = y.min(), np.ptp(y)
        if n_rows < n_coefficients:
            raise ValueError(
                f"The table is rank deficient: {n_rows} rows cannot determine {n_coefficients} coefficients. "
                "Use fewer columns."
            )
        oracle = AmplitudeOracle(as_generator(self.random_state))
        scaled, self.error_bound_ = self._solve_until_certified(
            oracle, design, (y - min_target) / (span or 1), epsilon, delta
        )
        self.coef_ = span * design.unscale_coefficients(scaled)
        self.intercept_ = float(min_target + span * design.unscale_intercept(scaled))
        self.coef_error_ = span * design.unscale_coefficients(np.full(n_coefficients, self.error_bound_))
        self.intercept_error_ = float(span * self.error_bound_ * math.hypot(1, *design.origin / design.unit))
        n_sums = n_coefficients * (n_coefficients + 3) // 2
        self.oracle_calls_, self.classical_calls_ = oracle.calls, n_rows * n_sums
        self.break_even_rows_ = oracle.calls // n_sums + 1
        return self

    def predict(self, X: Any) -> Floats:
        """Predict the target of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.
        """
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False) @ self.coef_ + self.intercept_

    def _solve_until_certified(
        self, oracle: AmplitudeOracle, design: ScaledDesign, y: Floats, epsilon: float, delta: float
    ) -> tuple[Floats, float]:
        """Solve the estimated normal equations, doubling the phase-estimation grid size until the error bound is at
        most `epsilon`.

        Return the scaled coefficients and that bound, which is wrong with probability at most `delta`.
        """
        n_rows, n_coefficients = design.matrix.shape
        exact_gram, exact_moments = (
            interruptible_linalg.matmul(design.matrix.T, design.matrix) / n_rows,
            y @ design.matrix / n_rows,
        )
        # The error bound is at least sqrt(n_coefficients) * tolerance, so a coarser grid cannot meet epsilon.
        grid_size = min(2 ** math.ceil(math.log2(math.pi * math.sqrt(n_coefficients) / epsilon)), MAX_GRID_SIZE)
        for attempt in itertools.count(1):
            tolerance, failure_probability = (
                math.pi / grid_size,
                delta / (attempt * (attempt + 1)) / (n_coefficients * (n_coefficients + 3) / 2),
            )
            gram = oracle.estimate_symmetric_means(exact_gram, 0, 1, tolerance, failure_probability)
            eigenvalues, vectors = interruptible_linalg.eigh(gram)
            if (gap := eigenvalues[0] - n_coefficients * tolerance) > 0:
                scaled = vectors @ (
                    oracle.estimate_means(exact_moments, 0, 1, tolerance, failure_probability) @ vectors / eigenvalues
                )
                bound = math.sqrt(n_coefficients) * tolerance * (1 + np.abs(scaled).sum()) / gap
                if bound <= epsilon:
                    return scaled, float(bound)
            if grid_size == MAX_GRID_SIZE:
                break
            grid_size *= 2
        if eigenvalues[0] > 1e-7:
            raise ValueError(
                f"epsilon={epsilon:g} is not attainable in float64; this table's best error bound is {bound:.2g}."
            )
        names = np.asarray(getattr(self, "feature_names_in_", range(self.n_features_in_)))[design.varying]
        loadings = np.abs(vectors[:-1, 0])
        raise ValueError(
            f"The table is rank deficient, or too nearly so for epsilon={epsilon:g}: the columns "
            f"{names[loadings > 1e-3 * loadings.max()].tolist()} are collinear. Drop one of them."
        )
