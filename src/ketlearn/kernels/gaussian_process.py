"""Gaussian processes on a quantum kernel. scikit-learn's solvers run on the measured Gram matrix."""

import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit
from sklearn import config_context
from sklearn.base import RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process import kernels as covariances
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, budgeted
from ketlearn.backends.model_api import check_cost, track_fit
from ketlearn.kernels.input_validation import validate_rows
from ketlearn.kernels.kernel_model import KernelModel, KernelParameter
from ketlearn.kernels.ridge import RidgeSolver
from ketlearn.kernels.scaling import BoundedScaler, compute_mean_and_std
from ketlearn.kernels.search.cross_validation import LearningTask
from ketlearn.kernels.svm.estimators import KernelClassifier
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_flag, check_positive, is_auto

_ROWS_PER_BATCH = 2048
_AMPLITUDE_BOUNDS = (1e-2, 1e3)
# Noise variances divided by the kernel's mean eigenvalue. The smallest keeps a singular matrix invertible.
_NOISE_RATIOS = np.geomspace(1e-8, 1e4, 49)
# The trapezoid rule on these points averages a sigmoid over a Gaussian to about 1e-6, up to the largest amplitude.
_QUADRATURE_NODES = np.linspace(-6, 6, 241)
_QUADRATURE_WEIGHTS = np.exp(-(_QUADRATURE_NODES**2) / 2) / np.exp(-(_QUADRATURE_NODES**2) / 2).sum()


class _FixedCovariance(covariances.Kernel):
    """A scikit-learn covariance that returns `gram` for any input, and so is valid only for training."""

    hyperparameters = ()

    def __init__(self, gram: Floats) -> None:
        self.gram = gram

    def __sklearn_clone__(self) -> Self:
        return self  # The matrix is only read, and may be large.

    def __call__(self, X: Any, Y: Any = None, eval_gradient: bool = False) -> Any:
        return (self.gram.copy(), np.empty((*self.gram.shape, 0))) if eval_gradient else self.gram.copy()

    def diag(self, X: Any) -> Floats:
        """Return the diagonal of `gram`. `X` is ignored."""
        return np.diag(self.gram)

    def is_stationary(self) -> bool:
        """Return False, since the covariance is not a function of the difference between rows."""
        return False


def _fit_process(process: Any, y: Floats) -> Any:
    """Fit the scikit-learn Gaussian `process`, whose covariance ignores its inputs, to `y`, and return it."""

    def fit_unchecked() -> Any:
        with config_context(assume_finite=True, skip_parameter_validation=True):
            return process.fit(np.zeros((len(y), 1)), y)

    return interruptible_linalg.call_blas_interruptibly(fit_unchecked, n_multiplications=len(y) ** 3)


def _estimate_amplitude_and_noise(gram: Floats, y: Floats) -> tuple[float, float]:
    """Return the factor on `gram` and the noise variance that maximise the marginal likelihood of `y`.

    In the eigenbasis of `gram` the log likelihood is a sum, and the best factor for each noise ratio has a closed form.
    """
    spectrum, vectors = interruptible_linalg.eigh(gram)
    spectrum, squares = spectrum.clip(0), (y @ vectors) ** 2 + 1e-30

    def compute_amplitude(ratio: float) -> float:
        return float(np.mean(squares / (spectrum + ratio)))

    def compute_loss(log_ratio: float) -> float:
        return float(np.log(compute_amplitude(np.exp(log_ratio))) + np.log(spectrum + np.exp(log_ratio)).mean())

    grid = np.log(_NOISE_RATIOS * (spectrum.mean() or 1.0))
    best_index = int(np.argmin([compute_loss(point) for point in grid]))
    bounds = grid[max(best_index - 1, 0)], grid[min(best_index + 1, len(grid) - 1)]
    ratio = float(np.exp(minimize_scalar(compute_loss, bounds=bounds, method="bounded").x))
    return compute_amplitude(ratio), compute_amplitude(ratio) * ratio


class _GaussianProcessModel(KernelModel):
    """The base of `QGPR` and `QGPC`, which train on the full Gram matrix."""

    C = "auto"  # A search scores each kernel at its best C. The Gaussian process itself does not use C.
    calibration: str | None

    def _select_and_measure_gram(self, rows: Floats, task: LearningTask, n_matrices: int) -> Floats:
        """Select a kernel for `task`, and return its Gram matrix on the training `rows`, repaired by `calibration`.

        Set `kernel_`, `basis_` (the scaled training rows), `projection_` (the repair's linear map for test rows) and
        `mean_diagonal_`. Raise ResourceError unless `n_matrices` matrices of that size fit in memory.
        """
        operation_name, hint = (
            f"A Gaussian process on {len(rows):,} rows",
            "Use fewer rows, or QKRR or QSVC with landmarks.",
        )
        require_memory(8 * n_matrices * len(rows) ** 2, resolve_memory_limit(), operation_name, hint)
        selection = self._select_model(rows, task)._replace(calibration=self.calibration)
        check_cost(self._measure_selection, selection)
        gram, self.projection_, _ = self._measure_selection(selection)
        self.basis_ = self.basis_.copy()  # It may be a view of the caller's array.
        self.mean_diagonal_ = float(np.diag(gram).mean())
        return gram

    def _validate_and_scale(self, X: ArrayLike) -> Floats:
        """Check that the model is fitted, and return `X` validated and scaled."""
        check_is_fitted(self, "coefficients_")
        return self._scale_rows(validate_rows(self, X, dtype=np.float64, reset=False))

    def _iter_kernel_blocks(self, X: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Yield, for each batch of rows of `X`, the kernel values against the training rows and the values k(x, x)."""
        for row_slice in gen_batches(len(X), _ROWS_PER_BATCH):
            rows = X[row_slice]
            # For a noisy kernel, the training mean of k(x, x) is used, which saves a circuit per row.
            diagonal = (
                self.kernel_._compute_diagonal(rows)
                if self.kernel_.is_exact
                else np.full(len(rows), self.mean_diagonal_)
            )
            yield self._compute_basis_kernel(rows, self.projection_), diagonal

    @property
    def best_params_(self) -> dict[str, Any]:
        """The parameters with which a clone trains the same model without a search."""
        check_is_fitted(self, "coefficients_")
        return {"kernel": self.kernel_, "standardize": self.scaler_ or False}


class QGPR(RegressorMixin, _GaussianProcessModel):
    """Gaussian-process regression on a quantum kernel: predictions with error bars.

    Parameters
    ----------
    kernel : "auto", "rbf", KernelSearch, Kernel or a list of these, default="auto"
        As in `QSVC`: "auto" tunes a quantum kernel by cross-validation, at one qubit per column.
    alpha : float or "auto", default="auto"
        The variance of the noise on the normalised target. A number gives scikit-learn's `GaussianProcessRegressor`
        with that `alpha`. "auto" fits the noise and a factor on the kernel by marginal likelihood, as
        `ConstantKernel() * kernel + WhiteKernel()` does there, so error bars then include the noise.
    normalize_y : bool, default=True
        Take the target's mean as the prior mean, and its standard deviation as the unit.
    standardize : bool, "auto" or BoundedScaler, default="auto"
        Put the columns through `BoundedScaler`. "auto" does so only for a searched kernel.
    calibration : "auto", "denoise", "clip", "flip", "shift", "nearest" or None, default="auto"
        How a noisy training matrix is made positive (see `calibrate`). "auto" denoises, unless the kernel is exact.
    backend : Backend, optional
        Where the chosen kernel runs, if not on its own backend.
    random_state : int, RandomState or None, default=0
        Draws the folds of a search.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel in use. It takes rows that went through `scaler_`.
    amplitude_, noise_ : float
        The factor on the kernel and the variance of the noise, in the target's squared units.
    log_marginal_likelihood_value_ : float
        Of the normalised target.
    n_entries_, n_circuits_, n_shots_ : int
        The kernel values that training took, and what the backend ran for them.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> X = np.linspace(-3, 3, 40)[:, None]
    >>> mean, std = QGPR().fit(X, np.sin(X[:, 0])).predict([[0.5], [6.0]], return_std=True)
    >>> round(float(mean[0]), 2), bool(std[0] < std[1])
    (0.48, True)
    """

    def __init__(
        self,
        kernel: KernelParameter = "auto",
        alpha: float | str = "auto",
        *,
        normalize_y: bool = True,
        standardize: bool | str | BoundedScaler = "auto",
        calibration: str | None = "auto",
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.normalize_y = normalize_y
        self.standardize = standardize
        self.calibration = calibration
        self.backend = backend
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select the kernel and the noise variance if they are "auto", and condition the process on `X` and `y`.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The training rows.
        y : array of shape (n_rows,)
            Each row's quantity.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            alpha = None if is_auto(self.alpha) else check_positive('alpha (if not "auto")', self.alpha)
            rows, target = validate_rows(self, X, y, dtype=np.float64, y_numeric=True)
            target, weights = target.astype(float), np.ones(len(rows))
            target_mean, target_std = (
                compute_mean_and_std(target, weights) if check_flag("normalize_y", self.normalize_y) else (0, 1)
            )
            target_std = target_std or 1.0
            target = (target - target_mean) / target_std
            gram = self._select_and_measure_gram(rows, LearningTask(RidgeSolver(), "r2", target, weights), n_matrices=5)
            amplitude, noise = _estimate_amplitude_and_noise(gram, target) if alpha is None else (1.0, alpha)
            try:
                process = _fit_process(
                    GaussianProcessRegressor(_FixedCovariance(gram), alpha=noise / amplitude), target / amplitude**0.5
                )
            except np.linalg.LinAlgError:
                raise ValueError(
                    f'The kernel matrix plus alpha={noise:g} is not positive. Raise alpha, or use calibration="auto".'
                ) from None
            self.coefficients_ = process.alpha_[:, None] * target_std * amplitude**0.5
            self.cholesky_ = process.L_
            self.intercept_ = np.array([target_mean])
            self.amplitude_, self.noise_ = amplitude * target_std**2, noise * target_std**2
            self.has_fitted_noise_ = alpha is None
            scaling = len(rows) / 2 * np.log(amplitude)
            self.log_marginal_likelihood_value_ = float(process.log_marginal_likelihood_value_ - scaling)
        return self

    @budgeted
    def predict(self, X: ArrayLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """Return the posterior mean at each row of `X`, and optionally its standard deviation or covariance.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.
        return_std : bool, default=False
            Also return each prediction's standard deviation.
        return_cov : bool, default=False
            Also return the covariance between the predictions, which takes the kernel between the new rows.

        Returns
        -------
        mean : array of shape (n_rows,)
            The predictions.
        std : array of shape (n_rows,)
            Only with `return_std`.
        cov : array of shape (n_rows, n_rows)
            Only with `return_cov`.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        rows = self._validate_and_scale(X)
        if not (return_std or return_cov):
            coefficients = self.coefficients_ if self.projection_ is None else self.projection_ @ self.coefficients_
            return self._compute_basis_kernel(rows, coefficients)[:, 0] + self.intercept_
        noise = self.noise_ if self.has_fitted_noise_ else 0.0
        means, blocks = [], []
        for values, diagonal in self._iter_kernel_blocks(rows):
            explained = solve_triangular(self.cholesky_, values.T, lower=True, check_finite=False)
            means.append(values @ self.coefficients_[:, 0] + self.intercept_)
            blocks.append(explained.T if return_cov else (diagonal - np.square(explained).sum(axis=0)).clip(0))
        mean, stacked_blocks = np.concatenate(means), np.concatenate(blocks)
        if return_std:
            return mean, np.sqrt(self.amplitude_ * stacked_blocks + noise)
        spectrum, vectors = interruptible_linalg.eigh(
            self._get_planned_kernel().compute(rows, None) - stacked_blocks @ stacked_blocks.T
        )
        # Shots and rounding leave negative eigenvalues, which no covariance has.
        return mean, vectors * (self.amplitude_ * spectrum.clip(0) + noise) @ vectors.T


class QGPC(_GaussianProcessModel, KernelClassifier):
    """Gaussian-process classification on a quantum kernel, by Laplace's approximation and one class against the rest.

    Parameters
    ----------
    kernel : "auto", "rbf", KernelSearch, Kernel or a list of these, default="auto"
        As in `QSVC`: "auto" tunes a quantum kernel by cross-validating an SVM, at one qubit per column.
    amplitude : float or "auto", default="auto"
        The factor on the kernel: the prior variance of the log-odds. "auto" fits it by marginal likelihood.
    standardize : bool, "auto" or BoundedScaler, default="auto"
        Put the columns through `BoundedScaler`. "auto" does so only for a searched kernel.
    calibration : "auto", "denoise", "clip", "flip", "shift", "nearest" or None, default="auto"
        How a noisy training matrix is made positive (see `calibrate`). "auto" denoises, unless the kernel is exact.
    backend : Backend, optional
        Where the chosen kernel runs, if not on its own backend.
    random_state : int, RandomState or None, default=0
        Draws the folds of a search.

    Attributes
    ----------
    classes_ : array
    kernel_ : Kernel
        The kernel in use. It takes rows that went through `scaler_`.
    amplitudes_ : array
        The factor on the kernel: one for two classes, and otherwise one for each.
    log_marginal_likelihood_value_ : float
        The mean over those processes.
    n_entries_, n_circuits_, n_shots_ : int
        The kernel values that training took, and what the backend ran for them.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> X, y = make_moons(80, noise=0.1, random_state=0)
    >>> QGPC().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    class_weight = None

    def __init__(
        self,
        kernel: KernelParameter = "auto",
        amplitude: float | str = "auto",
        *,
        standardize: bool | str | BoundedScaler = "auto",
        calibration: str | None = "auto",
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.amplitude = amplitude
        self.standardize = standardize
        self.calibration = calibration
        self.backend = backend
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select the kernel and `amplitude` if they are "auto", and train the Gaussian process on `X` and `y`.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The training rows.
        y : array of shape (n_rows,)
            Each row's class.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            if is_auto(self.amplitude):
                factor = covariances.ConstantKernel(10.0, _AMPLITUDE_BOUNDS)
            else:
                factor = covariances.ConstantKernel(
                    check_positive('amplitude (if not "auto")', self.amplitude), "fixed"
                )
            rows, task = self._build_task(X, y, None, "auto", None, None)
            positive_classes = [1] if task.n_classes == 2 else range(task.n_classes)
            targets = [task.y == k for k in positive_classes]
            covariance = factor * _FixedCovariance(
                self._select_and_measure_gram(rows, task, n_matrices=10 + 2 * len(targets))
            )
            # Separable classes reach the upper bound of the amplitude, which is expected.
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                fits = [
                    _fit_process(GaussianProcessClassifier(covariance), target).base_estimator_ for target in targets
                ]
            self.amplitudes_ = np.array([fit.kernel_.k1.constant_value for fit in fits])
            self.coefficients_ = np.column_stack([fit.y_train_ - fit.pi_ for fit in fits]) * self.amplitudes_
            self.cholesky_ = np.array([fit.L_ for fit in fits])
            self.root_precisions_ = np.array([fit.W_sr_ for fit in fits])
            self.log_marginal_likelihood_value_ = float(np.mean([fit.log_marginal_likelihood_value_ for fit in fits]))
        return self

    @budgeted
    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return each class's probability for each row of `X`, averaged over the posterior of the class's log-odds.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`.
        """
        blocks = []
        for values, diagonal in self._iter_kernel_blocks(self._validate_and_scale(X)):
            probabilities = values @ self.coefficients_
            blocks.append(probabilities)
            for k, amplitude in enumerate(self.amplitudes_):
                weighted = (amplitude * values * self.root_precisions_[k]).T
                explained = solve_triangular(self.cholesky_[k], weighted, lower=True, check_finite=False)
                deviations = np.sqrt((amplitude * diagonal - np.square(explained).sum(axis=0)).clip(0))
                probabilities[:, k] = (
                    expit(probabilities[:, [k]] + np.outer(deviations, _QUADRATURE_NODES)) @ _QUADRATURE_WEIGHTS
                )
        probabilities = np.vstack(blocks).clip(1e-15, 1 - 1e-15)
        return (
            np.hstack([1 - probabilities, probabilities])
            if len(self.classes_) == 2
            else probabilities / probabilities.sum(1, keepdims=True)
        )

    def _compute_class_margins(self, X: ArrayLike) -> Floats:
        """Return the log-odds of each class, of shape (n_rows, n_classes)."""
        return logit(self.predict_proba(X))

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return the log-odds of `classes_[1]` for two classes, and otherwise of each class.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_classes)
            Larger is likelier.
        """
        return super().decision_function(X)
