"""Parameter validation, with consistent error messages. In each check, `name` is the parameter's name for the error."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ketlearn.errors import ResourceError

# Shot counts are stored as floats, which represent integers exactly only up to 2**53.
MAX_SHOTS = 10**15


def is_auto(value: Any) -> bool:
    """Return whether `value` is "auto". Unlike ==, this is safe on an array."""
    return isinstance(value, str) and value == "auto"


def check_count(name: str, value: Any, minimum: int = 1, limit: float = math.inf) -> int:
    """Return `value` as an int. Raise ValueError unless it is an integer >= `minimum`, and ResourceError
    above `limit`.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if int(value) > limit:
        raise ResourceError(f"{name} is {int(value):,}, and the limit is {limit:,}. Use a smaller number.")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a float. Raise ValueError unless it is finite and in [`low`, `high`]."""
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        bounds = "" if (low, high) == (-math.inf, math.inf) else f" in [{low:g}, {high:g}]"
        raise ValueError(f"{name} must be a finite number{bounds}, not {value!r}.")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    """Return `value` as a float. Raise ValueError unless it is finite and above 0."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`. Raise ValueError unless it is one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_fraction(name: str, value: Any) -> float:
    """Return `value` as a float. Raise ValueError unless it is strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number above 0 and below 1, not {value!r}.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text such as "none" raises ValueError, since Python would treat it as true."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_shots(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int. Raise ValueError unless it is an integer from `minimum` to `MAX_SHOTS`."""
    shots = check_count(name, value, minimum)
    if shots > MAX_SHOTS:
        raise ValueError(f"{name} must be at most {MAX_SHOTS:.0e}, not {shots:,}.")
    return shots


def check_instance(name: str, value: Any, expected_type: Any, description: str) -> Any:
    """Return `value`. Raise ValueError unless it is an instance of `expected_type`, which `description`
    names in text.
    """
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} must be {description}, not {value!r}.")
    return value


def check_list(name: str, value: Any) -> list[Any]:
    """Return the items of the iterable `value` as a list. A string or bytes raises ValueError."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a list, not {value!r}.")
    return list(value)


def check_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> NDArray[np.float64]:
    """Return one finite, non-negative weight for each of `row_count` rows. None gives every row a weight of 1."""
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, np.float64)
    if weights.ndim == 0:
        weights = np.full(row_count, weights)
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},), one weight for each row, not {weights.shape}.")
    if not np.isfinite(weights).all() or (weights < 0).any():
        raise ValueError("sample_weight must not contain negative, infinite or NaN values.")
    if not weights.any():
        raise ValueError("sample_weight must contain at least one non-zero weight, but all are zero.")
    return np.ascontiguousarray(weights)


def check_input_features(estimator: Any, input_features: ArrayLike | None) -> None:
    """Raise ValueError if `input_features` differs from the columns that `estimator` was fitted on."""
    if input_features is None:
        return
    names = np.asarray(input_features, object)
    if hasattr(estimator, "feature_names_in_") and not np.array_equal(names, estimator.feature_names_in_):
        raise ValueError(f"input_features is not equal to feature_names_in_, {list(estimator.feature_names_in_)}.")
    if len(names) != estimator.n_features_in_:
        raise ValueError(
            f"input_features should have length equal to n_features_in_={estimator.n_features_in_}, not {len(names)}."
        )
