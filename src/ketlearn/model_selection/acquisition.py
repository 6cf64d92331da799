"""The acquisition rule of Bayesian optimisation."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.gaussian_process import GaussianProcessRegressor

# The bound is the upper end of a two-sided 99% normal interval.
_STANDARD_DEVIATION_COUNT = 2.576


def select_by_upper_confidence_bound(process: GaussianProcessRegressor, candidates: NDArray[Any]) -> NDArray[Any]:
    """Return the row of `candidates` with the highest upper confidence bound under the fitted `process`."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Rounding can make a variance negative.
        mean, std = process.predict(candidates.astype(np.float64), return_std=True)
    return candidates[np.argmax(mean + _STANDARD_DEVIATION_COUNT * std)]
