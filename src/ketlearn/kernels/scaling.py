"""Scale columns for rotation angles."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted, validate_data

from ketlearn.arrays import Floats
from ketlearn.validation import check_positive


def _compute_column_magnitudes(values: Floats) -> Floats:
    """Return a power of two near each column's largest magnitude. Dividing by it is exact, and prevents overflow."""
    return np.ldexp(0.5, np.frexp(np.abs(values).max(axis=0))[1])


def compute_mean_and_std(target: Floats, weights: Floats) -> tuple[float, float]:
    """Return the weighted mean and standard deviation of `target`, without overflow at any magnitude."""
    magnitude = _compute_column_magnitudes(target)
    mean = np.average(target / magnitude, weights=weights)
    return float(magnitude * mean), float(
        magnitude * np.sqrt(np.average((target / magnitude - mean) ** 2, weights=weights))
    )


class BoundedScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Standardises each column to z, then limits it to bound * tanh(z / bound).

    Angles are periodic, so an unbounded outlier would wrap around and look like an ordinary row.
    A column that was constant in training stays 0.

    Parameters
    ----------
    bound : float, default=4.0
        No output passes this size, before `column_scales`.
    column_scales : array of shape (n_columns,), optional
        Multiplies each column last. A `KernelSearch` learns these.

    Attributes
    ----------
    mean_, scale_ : arrays of shape (n_columns,)
        The training columns' means and standard deviations.

    Examples
    --------
    >>> BoundedScaler().fit([[0.0], [2.0]]).transform([[1.0], [2.0], [1e9]]).round(2)
    array([[0.  ],
           [0.98],
           [4.  ]])
    """

    def __init__(self, bound: float = 4.0, column_scales: ArrayLike | None = None) -> None:
        self.bound = bound
        self.column_scales = column_scales

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn each column's mean and standard deviation.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_rows,), optional
            The weight of each row.

        Returns
        -------
        self
            The fitted scaler.
        """
        rows = validate_data(self, X, dtype=np.float64)
        magnitude = _compute_column_magnitudes(rows)
        standard_scaler = StandardScaler().fit(rows / magnitude, sample_weight=sample_weight)
        self.mean_ = magnitude * standard_scaler.mean_
        self.scale_ = np.where(
            np.sqrt(standard_scaler.var_) == standard_scaler.scale_, magnitude * standard_scaler.scale_, np.inf
        )
        return self

    def transform(self, X: ArrayLike) -> Floats:
        """Return `X` with each column standardised to z, limited to bound * tanh(z / bound), times `column_scales`.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The rows to scale.

        Returns
        -------
        ndarray of shape (n_rows, n_columns)
            The scaled rows.
        """
        return self._transform_array(X)

    def _transform_array(self, X: ArrayLike) -> Floats:
        """Return the result of `transform` as an ndarray, regardless of scikit-learn's `transform_output`."""
        check_is_fitted(self)
        bound = check_positive("bound", self.bound)
        rows = validate_data(self, X, dtype=np.float64, reset=False)
        scales = np.ones(rows.shape[1]) if self.column_scales is None else np.asarray(self.column_scales, dtype=float)
        if scales.shape != rows.shape[1:] or not np.isfinite(scales).all():
            raise ValueError(f"column_scales must be {rows.shape[1]} finite numbers, not {self.column_scales!r}.")
        return bound * scales * np.tanh((rows - self.mean_) / (bound * self.scale_))
