"""Regression on the logarithm of a skewed target."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.linear_model import Ridge
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from ketlearn.arrays import Floats
from ketlearn.validation import check_number


class LogTargetRegressor(RegressorMixin, BaseEstimator):
    """Fit a regressor to log(y + offset), and predict in the units of y.

    Unlike scikit-learn's `TransformedTargetRegressor` it holds no function, so `ketlearn.save` can store it.

    Parameters
    ----------
    regressor : estimator, optional
        By default, ridge regression.
    offset : float, default=0
        Use 1 for a target that can be 0.

    Attributes
    ----------
    regressor_ : estimator
        The fitted copy, which predicts logarithms.

    Examples
    --------
    >>> X = np.arange(5.0)[:, None]
    >>> LogTargetRegressor(Ridge(1e-9)).fit(X, 10 ** X[:, 0]).predict([[5.0]]).round()
    array([100000.])
    """

    def __init__(self, regressor: Any = None, offset: float = 0.0) -> None:
        self.regressor = regressor
        self.offset = offset

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit a clone of `regressor` (by default ridge regression) to log(`y` + `offset`).

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows, or a list of graphs if the regressor takes those.
        y : array-like of shape (n_rows,)
            The target. With `offset` added, it must be positive.

        Returns
        -------
        self
            The fitted model.
        """
        if not (self.regressor is None or hasattr(self.regressor, "fit")):
            raise ValueError(f"regressor must be an estimator, not {self.regressor!r}.")
        regressor = Ridge() if self.regressor is None else clone(self.regressor)
        if get_tags(regressor).input_tags.two_d_array:
            rows, target = validate_data(self, X, y, y_numeric=True)
        else:
            rows, target = X, validate_data(self, y=y, y_numeric=True)
        if (shifted := target + check_number("offset", self.offset)).min() <= 0:
            raise ValueError(f"y + offset must be positive, but reaches {shifted.min():g}. Raise the offset.")
        self.regressor_ = regressor.fit(rows, np.log(shifted))
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Return the predictions for `X`, converted from the log scale to the units of the target.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            New rows.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predictions.
        """
        check_is_fitted(self)
        rows = validate_data(self, X, reset=False) if hasattr(self, "n_features_in_") else X
        return np.exp(self.regressor_.predict(rows)) - self.offset

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only, tags.regressor_tags.poor_score = True, True
        return tags
