"""Detect a concentrated kernel, and find an input scale at which it is not concentrated."""

import warnings
from contextlib import suppress
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends import exact_simulator
from ketlearn.backends.capabilities import returns_placeholders
from ketlearn.errors import ConcentrationWarning, ResourceError
from ketlearn.kernels.base import Kernel
from ketlearn.kernels.classical import PrecomputedKernel
from ketlearn.kernels.quantum.base import copy_with_exact_simulator, list_quantum_kernels
from ketlearn.model_selection.row_sampling import select_strided_rows

_PACKAGE_DIRECTORY = str(files("ketlearn"))
SAMPLE_ROW_COUNT = 200
_SIMULATED_ROW_COUNT = 50
_SIMULATION_MEMORY_LIMIT = "32 MiB"
_MIN_ROW_COUNT = 10
_MIN_NEAREST_SIMILARITY = 0.15
# Small, because with many columns all pairwise distances are nearly equal, even for a useful kernel.
_MIN_CONTRAST = 0.01
_MIN_MEAN_DISTANCE = 1e-3
_TARGET_SIMILARITY = 0.4


class SimilarityStatistics(NamedTuple):
    """Statistics of the off-diagonal entries of a Gram matrix that is normalised to a unit diagonal."""

    mean: float
    nearest: float
    """The median over rows of the value at the most similar other row."""

    @property
    def is_near_zero(self) -> bool:
        """Whether even nearest neighbours have a negligible similarity, so that a model can only memorise."""
        return self.nearest < _MIN_NEAREST_SIMILARITY or self.nearest - self.mean < _MIN_CONTRAST * (1 - self.mean)

    @property
    def is_near_one(self) -> bool:
        """Whether the mean similarity between rows is almost 1."""
        return 1 - self.mean < _MIN_MEAN_DISTANCE

    @property
    def is_concentrated(self) -> bool:
        """Whether all pairs of rows have about the same similarity: `is_near_zero` or `is_near_one`."""
        return self.is_near_zero or self.is_near_one


def compute_similarity_statistics(gram: Floats) -> SimilarityStatistics:
    """Return the mean and the nearest-neighbour similarity between different rows of the Gram matrix `gram`."""
    # With few shots, a diagonal entry can be 0 or negative. It is then replaced by the mean of the diagonal.
    diagonal = np.diag(gram)
    norms = np.sqrt(np.where(diagonal > 0, diagonal, diagonal.clip(0).mean() or 1.0))
    normalized = gram / norms / norms[:, None]
    mean = (normalized.sum() - normalized.trace()) / (normalized.size - len(gram))
    np.fill_diagonal(normalized, -np.inf)
    return SimilarityStatistics(float(mean), float(np.median(normalized.max(axis=1))))


def select_simulated_kernel(kernel: Kernel, X: Floats) -> Kernel:
    """Return a copy of `kernel` on an exact simulator, or `kernel` itself if simulating it on `X` is too expensive."""
    exact = copy_with_exact_simulator(kernel)
    if kernel.is_exact:
        return exact
    try:
        exact.resolve(X[:2], np.arange(len(X[:2]))).compute(X[:2], None)
    except ResourceError:
        return kernel
    return exact


def copy_with_limited_simulator(kernel: Kernel) -> Kernel:
    """Return a copy of `kernel` on an exact simulator, with a low memory limit if `kernel` is not exact.

    The limit makes a circuit that is meant for another backend raise ResourceError instead of running for long.
    """
    exact = copy_with_exact_simulator(kernel)
    if not kernel.is_exact:
        for part in list_quantum_kernels(exact):
            part.backend = exact_simulator(part.backend).set_params(max_memory=_SIMULATION_MEMORY_LIMIT)
    return exact


def find_better_scale(kernel: Kernel, X: Floats) -> float | None:
    """Return the power of two by which to multiply `X` so that `kernel` is not concentrated, or None.

    A kernel is concentrated if all pairs of rows have about the same value. Of the factors that avoid this, the one
    whose mean similarity is nearest `_TARGET_SIMILARITY` is returned. None means that no factor was found.
    """
    exact = copy_with_limited_simulator(kernel)
    rows = X[select_strided_rows(X, _SIMULATED_ROW_COUNT, distinct=True)]
    deviation_by_factor = {}
    # The map may accept only bits or a bounded domain, or be too large to simulate.
    with suppress(ValueError, ResourceError):
        step = 2.0 if compute_similarity_statistics(exact.compute(rows, None)).is_near_one else 0.5
        for factor in step ** np.arange(1, 25):
            statistics = compute_similarity_statistics(exact.compute(factor * rows, None))
            if not statistics.is_concentrated:
                deviation_by_factor[float(factor)] = abs(statistics.mean - _TARGET_SIMILARITY)
            if deviation_by_factor and (statistics.mean > _TARGET_SIMILARITY) == (step < 1):
                break
    return min(deviation_by_factor, key=deviation_by_factor.__getitem__, default=None)


def warn_if_concentrated(kernel: Kernel, X: Floats, gram: Floats | None = None) -> None:
    """Issue a `ConcentrationWarning` if `kernel` has about the same value for all pairs of rows of `X`.

    `gram` is the Gram matrix of `X`. If it is None, a sample of its entries is simulated, provided that this is
    cheap.
    """
    sample_indices = select_strided_rows(X, _SIMULATED_ROW_COUNT if gram is None else SAMPLE_ROW_COUNT, distinct=True)
    if len(sample_indices) < _MIN_ROW_COUNT or isinstance(kernel, PrecomputedKernel):
        return
    if any(returns_placeholders(part.backend) for part in list_quantum_kernels(kernel)):
        return
    try:
        statistics = compute_similarity_statistics(
            copy_with_limited_simulator(kernel).compute(X[sample_indices], None)
            if gram is None
            else gram[np.ix_(sample_indices, sample_indices)]
        )
    except ResourceError:
        return
    if not statistics.is_concentrated:
        return
    factor = find_better_scale(kernel, X)
    hint = "Standardise the columns or choose another map"
    if factor is not None:
        hint = f"Multiply the feature map's scale, or the inputs, by {factor:.3g}"
    warnings.warn(
        f"The kernel is concentrated: two rows have a similarity of {statistics.mean:.4g} on average, and a row's "
        f"nearest neighbour only {statistics.nearest:.4g}, so a model will predict nearly the same for every new row. "
        f'{hint}, or use kernel="auto".',
        ConcentrationWarning,
        skip_file_prefixes=(_PACKAGE_DIRECTORY,),
    )
