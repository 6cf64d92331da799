"""Two measures of a forecast's error."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import mean_squared_error


def nrmse(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """Compute the root mean square error, divided by the target's standard deviation.

    Parameters
    ----------
    y_true : array-like of shape (n_steps,) or (n_steps, n_targets)
        The target.
    y_pred : array-like of the same shape
        The predictions.

    Returns
    -------
    float
        0 for perfect predictions, and 1 for predicting the mean.

    Examples
    --------
    >>> nrmse([1, 3], [2, 2])
    1.0
    """
    return float(np.sqrt(mean_squared_error(y_true, y_pred) / np.var(np.asarray(y_true), axis=0).mean()))


def nmse(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """Compute the squared error, divided by the target's sum of squares, as in Suzuki (2024).

    It flatters any model of a target that is far from 0, so prefer `nrmse`.

    Parameters
    ----------
    y_true : array-like of shape (n_steps,) or (n_steps, n_targets)
        The target.
    y_pred : array-like of the same shape
        The predictions.

    Returns
    -------
    float
        0 for perfect predictions, and 1 for predicting 0.

    Examples
    --------
    >>> nmse([1, 3], [2, 2])
    0.2
    """
    return float(mean_squared_error(y_true, y_pred) / np.mean(np.square(y_true)))
