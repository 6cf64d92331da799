"""Kernel values as features for any scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, budgeted
from ketlearn.backends.model_api import check_cost, track_fit
from ketlearn.kernels.base import Kernel, as_kernel
from ketlearn.kernels.calibration import resolve_calibration_method
from ketlearn.kernels.gram import GramModel
from ketlearn.kernels.input_validation import validate_rows
from ketlearn.kernels.quantum.base import copy_with_backend
from ketlearn.seeds import check_random_state


class KernelTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, GramModel):
    """Maps rows to their kernel values against the training rows, for estimators with kernel="precomputed".

    Parameters
    ----------
    kernel : Kernel
        It gets the rows unscaled.
    n_landmarks : int, optional
        For large tables: give Nystrom features on this many random training rows instead. Their inner
        products approximate the kernel, so follow with a linear estimator, such as Ridge or PCA.
    random_state : int, RandomState or None, default=0
        Chooses the landmarks.
    calibration : "auto", "denoise", "clip", "flip", "shift", "nearest" or None, default="auto"
        How the training matrix is made positive, and test rows treated to match (see `calibrate`).
        "auto" denoises, unless the kernel is exact. Nystrom features are always denoised.
    backend : Backend, optional
        Where the kernel runs, if not on its own backend.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel in use, with its weights resolved.
    basis_ : array
        The training rows or the landmarks.
    n_entries_, n_circuits_, n_shots_ : int
        The kernel values that fitting took, and what its backend ran for them.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> from sklearn.kernel_ridge import KernelRidge
    >>> from sklearn.pipeline import make_pipeline
    >>> from ketlearn.feature_maps import ProductMap
    >>> from ketlearn.kernels import FidelityKernel
    >>> X = np.linspace(0, 3, 30)[:, None]
    >>> ridge = KernelRidge(kernel="precomputed", alpha=1e-6)
    >>> model = make_pipeline(KernelTransformer(FidelityKernel(ProductMap())), ridge)
    >>> model.fit(X, np.sin(2 * X[:, 0])).predict([[np.pi / 4]]).round(3)
    array([1.])
    """

    def __init__(
        self,
        kernel: Kernel,
        n_landmarks: int | None = None,
        random_state: Any = 0,
        calibration: str | None = "auto",
        backend: Backend | None = None,
    ) -> None:
        self.kernel = kernel
        self.n_landmarks = n_landmarks
        self.random_state = random_state
        self.calibration = calibration
        self.backend = backend

    def _fit_basis(self, X: ArrayLike, y: Any, returns_inputs: bool) -> Any:
        """Set `kernel_`, `basis_` (the training rows or Nystrom landmarks) and `projection_` from `X` and `y`.

        `projection_` is the matrix by which `transform` multiplies kernel values, or None. With `returns_inputs`,
        return the transformed training rows. Otherwise, the result is None or covers only the landmarks.
        """
        rows = validate_rows(self, X, dtype=np.float64, copy=True)
        random = check_random_state(self.random_state)
        self.kernel_ = copy_with_backend(as_kernel(self.kernel), self.backend).resolve(rows, y)
        if (
            not returns_inputs
            and self.n_landmarks is None
            and not resolve_calibration_method(self.calibration, self.kernel_)
        ):
            self.projection_ = None
            self._store_basis_and_usage(rows, None, 0, 0)
            return None
        inputs, self.projection_, _ = self._measure_training_inputs(
            rows, self.n_landmarks, self.calibration, random, only_basis=not returns_inputs
        )
        return inputs

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Store the training rows, or `n_landmarks` of them as Nystrom landmarks, for `transform` to compare with.

        With landmarks or a calibration method, the Gram matrix of the stored rows is also evaluated, which runs
        circuits. That matrix determines the linear map that `transform` applies to kernel values.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows.
        y : array-like of shape (n_rows,), optional
            Their targets, for a kernel that learns from them.

        Returns
        -------
        self
            The fitted transformer.
        """
        with track_fit(self):
            check_cost(self._fit_basis, X, y, returns_inputs=False)
            self._fit_basis(X, y, returns_inputs=False)
        return self

    def fit_transform(self, X: ArrayLike, y: Any = None) -> Floats:
        """Fit, and return the training rows' Gram matrix or their Nystrom features.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows.
        y : array-like of shape (n_rows,), optional
            Their targets, for a kernel that learns from them.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            The calibrated Gram matrix, or the Nystrom features.
        """
        with track_fit(self):
            check_cost(self._fit_basis, X, y, returns_inputs=True)
            return self._fit_basis(X, y, returns_inputs=True)

    @budgeted
    def transform(self, X: ArrayLike) -> Floats:
        """Return the kernel values of `X` against the training rows, or its Nystrom features with `n_landmarks`.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            New rows.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            Their kernel values against the training rows, or their Nystrom features.
        """
        check_is_fitted(self)
        return self._compute_basis_kernel(validate_rows(self, X, dtype=np.float64, reset=False), self.projection_)

    @property
    def _n_features_out(self) -> int:
        """The number of output columns: those of `projection_`, or the rows of `basis_` if there is no projection."""
        return len(self.basis_) if self.projection_ is None else self.projection_.shape[1]
