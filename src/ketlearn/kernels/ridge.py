"""Kernel ridge regression on a quantum kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn import config_context
from sklearn.base import RegressorMixin
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import ridge_regression

from ketlearn.arrays import Floats
from ketlearn.backends import Backend
from ketlearn.backends.model_api import track_fit
from ketlearn.kernels.input_validation import validate_rows
from ketlearn.kernels.kernel_model import KernelModel, KernelParameter, drop_zero_weight_rows, encode_groups_and_time
from ketlearn.kernels.scaling import BoundedScaler, compute_mean_and_std
from ketlearn.kernels.search.cross_validation import LearningTask
from ketlearn.kernels.svm.solvers import LinearSolution, RegressionSolver
from ketlearn.runtime.interruptible_linalg import call_blas_interruptibly
from ketlearn.runtime.threads import Workers
from ketlearn.validation import check_list, check_positive, check_sample_weight, is_auto


@dataclass(frozen=True)
class RidgeSolver(RegressionSolver):
    """Ridge regression: squared errors, a penalty of 1 / C, and no intercept."""

    epsilon: float = 0.0

    def solve(
        self, gram: Floats, y: NDArray[Any], weights: Floats, C: float, is_approximate: bool = False
    ) -> LinearSolution:
        """Return the dual coefficients of kernel ridge regression on `gram`. `is_approximate` is ignored."""

        def fit_unchecked() -> Floats:
            with config_context(assume_finite=True, skip_parameter_validation=True):
                ridge = KernelRidge(alpha=1 / C, kernel="precomputed")
                return ridge.fit(gram, y, None if (weights == 1).all() else weights).dual_coef_

        return LinearSolution(
            call_blas_interruptibly(fit_unchecked, n_multiplications=len(y) ** 3)[:, None], np.zeros(1)
        )

    def solve_linear(
        self, features: Floats, y: NDArray[Any], weights: Floats, C: float, workers: Workers
    ) -> LinearSolution:
        """Return the coefficients of ridge regression on the Nystrom `features`. `workers` is ignored."""
        return LinearSolution(ridge_regression(features, y, 1 / C, sample_weight=weights)[:, None], np.zeros(1))


class QKRR(RegressorMixin, KernelModel):
    """Kernel ridge regression on a quantum kernel. With a given kernel, it equals scikit-learn's `KernelRidge`.

    Parameters
    ----------
    kernel : "auto", "rbf", KernelSearch, Kernel or a list of these, default="auto"
        As in `QSVC`: "auto" tunes a quantum kernel by cross-validation, at one qubit per column.
    alpha : float, "auto" or list of floats, optional
        The ridge penalty. By default "auto" for a searched kernel, and 1 for a given one. Several values are compared
        on one kernel matrix.
    standardize : bool, "auto" or BoundedScaler, default="auto"
        Put the columns through `BoundedScaler`, and centre the target. "auto" does so only for a searched kernel.
    n_landmarks : int, None or "auto", default="auto"
        Train on Nystrom features of this many rows. "auto" takes 1,000 when there are over 8,000 rows.
    calibration : "auto", "denoise", "clip", "flip", "shift", "nearest" or None, default="auto"
        How a noisy training matrix is made positive (see `calibrate`). "auto" denoises, unless the kernel is exact.
    backend : Backend, optional
        Where the chosen kernel runs, if not on its own backend.
    random_state : int, RandomState or None, default=0
        Draws the folds and the landmarks.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel in use. It takes rows that went through `scaler_`.
    alpha_ : float
        The penalty in use.
    scaler_ : BoundedScaler or None
    basis_ : array
        The rows that a prediction compares with.
    n_entries_, n_circuits_, n_shots_ : int
        The kernel values that training took, and what the backend ran for them.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> X = np.linspace(-3, 3, 80)[:, None]
    >>> QKRR().fit(X[::2], np.sin(X[::2, 0])).score(X[1::2], np.sin(X[1::2, 0])) > 0.95
    True
    """

    def __init__(
        self,
        kernel: KernelParameter = "auto",
        alpha: float | Sequence[float] | str | None = None,
        *,
        standardize: bool | str | BoundedScaler = "auto",
        n_landmarks: int | str | None = "auto",
        calibration: str | None = "auto",
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.standardize = standardize
        self.n_landmarks = n_landmarks
        self.calibration = calibration
        self.backend = backend
        self.random_state = random_state

    @property
    def C(self) -> list[float] | str | None:  # type: ignore[override]
        """1 / `alpha` for each value of `alpha`, or "auto" or None as `alpha` is. The kernel search tunes this form."""
        if self.alpha is None or is_auto(self.alpha):
            return None if self.alpha is None else "auto"
        values = [self.alpha] if isinstance(self.alpha, Real | str) else check_list("alpha", self.alpha)
        return [1 / check_positive("alpha", value) for value in values or [self.alpha]]

    @property
    def best_params_(self) -> dict[str, Any]:
        """The parameters with which a clone trains the same model without a search."""
        params = super().best_params_
        del params["C"]
        return params | {"alpha": self.alpha_}

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        time: ArrayLike | None = None,
    ) -> Self:
        """Select the kernel and `alpha` by cross-validation if they are searched, and fit the ridge regression.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The training rows.
        y : array of shape (n_rows,)
            Each row's quantity.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts.
        groups : array of shape (n_rows,), optional
            Rows of one group stay on one side of every validation fold.
        time : array of shape (n_rows,), optional
            Anything that sorts. Each validation fold trains on rows before those that it tests.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            rows, target = validate_rows(self, X, y, dtype=np.float64, y_numeric=True)
            weights = check_sample_weight(sample_weight, len(rows))
            groups_and_time = encode_groups_and_time(weights, groups, time)
            rows, target, weights = drop_zero_weight_rows(rows, target.astype(float), weights)
            target_mean, target_std = (
                (0.0, 1.0) if self._make_scaler() is None else compute_mean_and_std(target, weights)
            )
            task = LearningTask(
                RidgeSolver(), "r2", (target - target_mean) / (target_std or 1.0), weights, *groups_and_time
            )
            self._fit_task(rows, task, self.n_landmarks, self.calibration)
            self.coefficients_ = self.coefficients_ * target_std
            self.intercept_ = np.array([target_mean])
            self.alpha_ = 1 / self.C_
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Predict each row's target value.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows,)
            The predictions.
        """
        return self._compute_outputs(X)[:, 0]
