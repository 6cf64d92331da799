"""Validate user-supplied arrays, probability distributions and random states, and draw keys for compiled samplers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats

INPUT_TOLERANCE = 1e-6
"""Admits inputs that were computed in single precision."""


def as_array(name: str, value: Any, dtype: type = float) -> NDArray[Any]:
    """Convert `value` to an array of `dtype` (float or complex). Raise ValueError, citing `name`, if it is empty or not
    finite.
    """
    try:
        array: NDArray[Any] = np.asarray(value).astype(dtype, casting="same_kind")
    except (TypeError, ValueError) as error:
        expected = "real numbers" if dtype is float else "numbers"
        received = repr(value[:40]) if isinstance(value, str) else f"this {type(value).__name__}"
        raise ValueError(f"{name} must be a rectangular array of {expected}, not {received}.") from error
    if array.size == 0:
        raise ValueError(f"{name} is empty.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity.")
    return array


def check_distributions(name: str, array: Floats) -> Floats:
    """Return `array` normalised exactly along its last axis. Raise ValueError, citing `name`, unless that axis contains
    probability distributions.
    """

    def format_entry(flat_index: Any, shape: tuple[int, ...]) -> str:
        return f"{name}{[int(k) for k in np.unravel_index(flat_index, shape)]}" if shape else name

    if array.min() < -1e-12:
        entry = format_entry(array.argmin(), array.shape)
        raise ValueError(f"{entry} is {array.min():g}; a probability cannot be negative.")
    array = np.maximum(array, 0)
    sums = array.sum(axis=-1)
    worst_index = np.abs(sums - 1).argmax()
    if abs(sums.flat[worst_index] - 1) > INPUT_TOLERANCE:
        raise ValueError(f"{format_entry(worst_index, sums.shape)} must sum to 1, not {sums.flat[worst_index]:.7g}.")
    return array / sums[..., None]


def as_generator(random_state: Any) -> np.random.Generator:
    """Return a NumPy generator from None, an integer, a RandomState or a Generator."""
    try:
        return np.random.default_rng(random_state)
    except TypeError, ValueError:
        raise ValueError(
            f"random_state must be None, a number from 0 up, a RandomState or a Generator, not {random_state!r}."
        ) from None


def draw_key(rng: np.random.Generator) -> np.uint64:
    """Draw the key of a new random stream for `runtime.sampling`."""
    return np.uint64(rng.random() * 2**53)
