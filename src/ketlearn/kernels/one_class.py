"""Novelty detection on a quantum kernel."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.svm import OneClassSVM
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats, Integers
from ketlearn.backends import Backend
from ketlearn.backends.capabilities import get_exact_backend
from ketlearn.backends.model_api import check_cost, track_fit
from ketlearn.kernels.analysis.concentration_check import SAMPLE_ROW_COUNT
from ketlearn.kernels.base import Kernel
from ketlearn.kernels.gram import TrainingInputs
from ketlearn.kernels.input_validation import validate_rows
from ketlearn.kernels.kernel_model import KernelModel, drop_zero_weight_rows
from ketlearn.kernels.quantum.base import copy_with_backend
from ketlearn.kernels.scaling import BoundedScaler
from ketlearn.kernels.search.candidates import KernelFamily, KernelSearch
from ketlearn.kernels.svm.solvers import LinearSolution
from ketlearn.model_selection.row_sampling import select_strided_rows
from ketlearn.runtime.threads import call_interruptibly
from ketlearn.validation import check_fraction, check_sample_weight

# Wider than a classifier's bandwidth, which leaves gaps in the learned region even where the rows are densest.
_DECAY = 0.5


class QOneClassSVM(OutlierMixin, KernelModel):
    """A one-class SVM on a quantum kernel, which flags rows outside the region of the training rows as outliers.

    Parameters
    ----------
    kernel : "auto", "rbf", KernelSearch or Kernel, default="auto"
        There are no labels to tune by. So "auto" is the projected kernel of `QSVC`, with a bandwidth at which two
        typical rows have a value of exp(-0.5). "rbf", or a search's first family, is set in the same way.
    nu : float, default=0.5
        The approximate fraction of the training rows that is flagged, above 0 and below 1.
    standardize : bool, "auto" or BoundedScaler, default="auto"
        Put the columns through `BoundedScaler`. "auto" does so unless the kernel is given.
    calibration : "auto", "denoise", "clip", "flip", "shift", "nearest" or None, default="auto"
        How a noisy training matrix is made positive (see `calibrate`). "auto" denoises, unless the kernel is exact.
    backend : Backend, optional
        Where the kernel runs, if not on its own backend.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel in use. It takes rows that went through `scaler_`.
    scaler_ : BoundedScaler or None
    basis_ : array
        The support vectors.
    offset_ : float
        `decision_function` is `score_samples` less this.
    n_entries_, n_circuits_, n_shots_ : int
        The kernel values that training took, and what the backend ran for them.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> QOneClassSVM(nu=0.1).fit(X).predict([[0.0, 0.0], [5.0, -5.0]])
    array([ 1, -1])
    """

    def __init__(
        self,
        kernel: Kernel | KernelSearch | str = "auto",
        nu: float = 0.5,
        *,
        standardize: bool | str | BoundedScaler = "auto",
        calibration: str | None = "auto",
        backend: Backend | None = None,
    ) -> None:
        self.kernel = kernel
        self.nu = nu
        self.standardize = standardize
        self.calibration = calibration
        self.backend = backend

    def _select_kernel(self, X: Floats) -> Kernel:
        """Return a copy of the `kernel` parameter that runs on `backend`. Raise ValueError for several kernels.

        A `KernelSearch` cannot be scored without labels, so its first kernel family is used, with a bandwidth at which
        two typical rows of `X` have a kernel value of exp(-0.5).
        """
        kernel, *others = self._list_kernels()
        if others:
            raise ValueError("Without labels, there is no way to choose among a list of kernels. Give one kernel.")
        if isinstance(kernel, KernelSearch):
            family = kernel.checked_families(X, self.backend)[0]
            sample = X[select_strided_rows(X, SAMPLE_ROW_COUNT, distinct=True)]
            kernel = KernelFamily(*family, sample, get_exact_backend(self.backend)).build_kernel_and_gram(_DECAY, 1)[0]
        return copy_with_backend(kernel, self.backend)

    def _measure_gram(self, kernel: Kernel, X: Floats) -> TrainingInputs:
        """Set `kernel_` to a copy of `kernel` with its parameters fixed for `X`, and return the Gram matrix of `X`.

        The matrix is made positive semi-definite as `calibration` specifies, and is returned as `TrainingInputs`.
        """
        self.kernel_ = kernel.resolve(X)
        return self._measure_training_inputs(
            X, None, self.calibration, None, checks_concentration=not self._list_searches()
        )

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the boundary of the region that contains most of the training rows `X`.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The training rows.
        y : None
            Ignored.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            svm = OneClassSVM(kernel="precomputed", nu=check_fraction("nu", self.nu))
            rows = validate_rows(self, X, dtype=np.float64)
            rows, _, weights = drop_zero_weight_rows(rows, rows, check_sample_weight(sample_weight, len(rows)))
            self.scaler_ = self._make_scaler()
            self.plan_ = None  # Planning for a device needs labels to score the candidates.
            if self.scaler_ is not None:
                rows = self.scaler_.fit(rows, sample_weight=weights)._transform_array(rows)
            kernel = self._select_kernel(rows)
            check_cost(self._measure_gram, kernel, rows)
            gram, projection, _ = self._measure_gram(kernel, rows)
            call_interruptibly(lambda: svm.fit(gram, sample_weight=weights), is_long=len(rows) > 500)
            coefficients = np.zeros((len(rows), 1))
            coefficients[svm.support_] = svm.dual_coef_.T
            self._store_solution(
                LinearSolution(coefficients if projection is None else projection @ coefficients, svm.intercept_)
            )
            self.offset_ = float(svm.offset_[0])
        return self

    @property
    def best_params_(self) -> dict[str, Any]:
        """The parameters with which a clone trains the same model."""
        check_is_fitted(self, "coefficients_")
        return {"kernel": self.kernel_, "standardize": self.scaler_ or False}

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return each row's signed margin from the boundary of the learned region.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows,)
            Positive inside the learned region, and negative outside.
        """
        return self._compute_outputs(X)[:, 0]

    def score_samples(self, X: ArrayLike) -> Floats:
        """Return `decision_function(X) + offset_`, which is lower for more anomalous rows.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows,)
            Lower scores are more anomalous.
        """
        return self.decision_function(X) + self.offset_

    def predict(self, X: ArrayLike) -> Integers:
        """Return 1 for each row of `X` inside the learned region, and -1 for each outlier.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows,)
            1 for each row like the training rows, and -1 for each outlier.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)
