"""The Fourier spectrum of a kernel or a model along one column (Schuld et al., 2021; Suzuki, 2024)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.backends.capabilities import is_exact
from ketlearn.backends.replacement import find_backend_users
from ketlearn.errors import ResourceError
from ketlearn.kernels.base import Kernel
from ketlearn.runtime.distributions import as_array
from ketlearn.validation import check_count, check_positive

_MAX_GRID_SIZE = 2048
# Irrational steps avoid every grid, on which aliased frequencies would agree with the true ones.
_OFF_GRID_POSITIONS = np.arange(1, 9) * (3 - 5**0.5) / 2 % 1


class FourierSpectrum(NamedTuple):
    """A Fourier series along one column, written here for a period of 2 pi.

    Attributes
    ----------
    frequencies : array of int
        From minus to plus the highest that was asked for.
    coefficients : array of complex
        A kernel is the sum of coefficients[a, b] exp(i frequencies[a] x + i frequencies[b] y). A model is the sum of
        coefficients[a] exp(i frequencies[a] x), with a column for each output if it has several.
    outside : float
        The fraction of the power at higher frequencies.
    error : float
        The series' largest error between grid points. It is rounding only if the function has the given period.
    """

    frequencies: Integers
    coefficients: Complexes
    outside: float
    error: float


def _get_output_function(model: Any, weights: ArrayLike | None) -> Callable[[Floats], Any]:
    """Return the function from rows to the outputs of `model`. `weights` is required for a `QuantumModel` only."""
    if hasattr(model, "value_and_jacobian") != (weights is not None):
        raise ValueError("weights must be given for a QuantumModel, and for nothing else.")
    if weights is not None:
        return lambda rows: model(rows, weights)
    for name in ("__call__", "decision_function", "predict_proba", "predict", "transform"):
        if hasattr(model, name):
            return getattr(model, name)
    raise ValueError(
        f"kernel must be a kernel, a fitted estimator, a QuantumModel or a function of rows, not {model!r}."
    )


def fourier_spectrum(
    kernel: Any,
    max_frequency: int = 12,
    period: float = 2 * np.pi,
    at: ArrayLike = (0.0,),
    column: int = 0,
    weights: ArrayLike | None = None,
) -> FourierSpectrum:
    """Find a kernel's or a model's Fourier coefficients along one column, on a grid refined until nothing is aliased.

    Parameters
    ----------
    kernel : Kernel, fitted estimator, QuantumModel or callable
        What to expand. An estimator gives the first that it has of `decision_function`, `predict_proba`, `predict`
        and `transform`. A function takes rows, and returns a number or a row of numbers for each.
    max_frequency : int, default=12
        The highest frequency to return.
    period : float, default=2 pi
        The period in that column.
    at : array-like of shape (n_features,), default=(0.0,)
        The values of the other columns. By default the data has one column.
    column : int, default=0
        The column that varies.
    weights : array-like of shape (n_weights,), optional
        Those of a `QuantumModel`.

    Returns
    -------
    FourierSpectrum
        The frequencies and coefficients, the power left outside them, and the error of the series.

    Examples
    --------
    >>> from ketlearn.feature_maps import ProductMap
    >>> from ketlearn.kernels import FidelityKernel
    >>> spectrum = fourier_spectrum(FidelityKernel(ProductMap(scale=0.5)), max_frequency=1)
    >>> np.abs(spectrum.coefficients).round(2)
    array([[0.  , 0.  , 0.25],
           [0.  , 0.5 , 0.  ],
           [0.25, 0.  , 0.  ]])
    >>> np.abs(fourier_spectrum(lambda X: np.cos(2 * X[:, 0]), max_frequency=2).coefficients).round(2)
    array([0.5, 0. , 0. , 0. , 0.5])
    """
    frequency_limit, period = check_count("max_frequency", max_frequency, 0), check_positive("period", period)
    origin = as_array("at", at).ravel()
    if not 0 <= check_count("column", column, 0) < len(origin):
        raise ValueError(f"column must be below {len(origin)}, the length of `at`, not {column}.")
    if 4 * frequency_limit > _MAX_GRID_SIZE:
        raise ResourceError(
            f"max_frequency={frequency_limit} exceeds the limit of {_MAX_GRID_SIZE // 4}. Use a shorter period."
        )

    def make_rows(positions: Floats) -> Floats:
        return np.where(np.arange(len(origin)) == column, period * positions[:, None], origin)

    n_points = max(32, 1 << (4 * frequency_limit - 1).bit_length())
    evaluate = _get_output_function(kernel, weights)
    if is_kernel := isinstance(kernel, Kernel):
        evaluate = kernel.resolve(make_rows(np.arange(n_points) / n_points))
    can_refine = all(is_exact(component.backend) for component in find_backend_users(kernel))
    while True:
        values = as_array("The outputs", evaluate(make_rows(np.arange(n_points) / n_points)))
        series = np.fft.fftn(values, axes=(0, 1) if is_kernel else (0,), norm="forward")
        waves = np.exp(2j * np.pi * np.outer(_OFF_GRID_POSITIONS, np.fft.fftfreq(n_points, 1 / n_points)))
        interpolated = waves @ series @ waves.T if is_kernel else waves @ series
        error = float(np.abs(interpolated - evaluate(make_rows(_OFF_GRID_POSITIONS))).max())
        if error < 1e-9 * max(1, np.abs(values).max()) or n_points >= _MAX_GRID_SIZE or not can_refine:
            break
        n_points *= 2
    frequencies = np.arange(-frequency_limit, frequency_limit + 1)
    window = series[np.ix_(frequencies, frequencies)] if is_kernel else series[frequencies]
    outside = 1 - np.linalg.norm(window) ** 2 / max(np.linalg.norm(series) ** 2, np.finfo(float).tiny)
    return FourierSpectrum(frequencies, window, max(0.0, float(outside)), error)
