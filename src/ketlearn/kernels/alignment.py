"""Centred alignment (Cortes, Mohri and Rostamizadeh 2012), and kernel sums weighted by it."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import issymmetric
from scipy.optimize import nnls

from ketlearn.arrays import Floats
from ketlearn.kernels.analysis.concentration_check import select_simulated_kernel
from ketlearn.kernels.base import Kernel, ScaledKernel, SumKernel, as_kernel
from ketlearn.model_selection.row_sampling import select_strided_rows
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import as_array
from ketlearn.runtime.memory import require_memory, resolve_memory_limit

_MAX_ALIGNMENT_ROW_COUNT = 1500


def build_target_matrix(y: ArrayLike, n_rows: int) -> Floats:
    """Return `y` as centred columns: the values themselves if they are floats, and otherwise a one-hot encoding."""
    labels: NDArray[Any] = np.asarray(y)
    if labels.shape[:1] != (n_rows,):
        raise ValueError(f"y must have one entry for each of the {n_rows} rows, not the shape {labels.shape}.")
    columns = labels.reshape(n_rows, -1) if labels.dtype.kind == "f" else labels.reshape(-1, 1) == np.unique(labels)
    return columns - columns.mean(axis=0)


def check_gram(gram: ArrayLike, name: str = "gram") -> Floats:
    """Return `gram` as a float array, or raise a ValueError that names `name` if it is not a symmetric matrix."""
    matrix = as_array(name, gram)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not (issymmetric(matrix) or np.allclose(matrix, matrix.T)):
        raise ValueError(f"{name} must be a symmetric matrix: kernel(X), not kernel(X, Y).")
    return matrix


def center_gram(gram: Floats) -> Floats:
    """Return a copy of the symmetric matrix `gram` whose rows and columns have a mean of 0."""
    means = gram.mean(axis=0)
    centred = gram - means
    centred -= (means - means.mean())[:, None]
    return centred


def centered_alignment(gram: ArrayLike, y: ArrayLike) -> float:
    """Measure how well a kernel matches the labels, as the cosine between their centred Gram matrices.

    Parameters
    ----------
    gram : array-like of shape (n_rows, n_rows)
        The kernel's Gram matrix.
    y : array-like of shape (n_rows,)
        Class labels, or a continuous target as floats.

    Returns
    -------
    float
        1 for a perfect match, and 0 for none.

    Examples
    --------
    >>> round(centered_alignment([[1, 1, 0], [1, 1, 0], [0, 0, 1]], ["a", "a", "b"]), 6)
    1.0
    """
    centred = center_gram(check_gram(gram))
    targets = build_target_matrix(y, len(centred))
    norms = np.linalg.norm(centred) * np.linalg.norm(targets.T @ targets)
    return float(np.vdot(targets, centred @ targets) / norms) if norms > 1e-12 else 0.0


def compute_alignment_weights(grams: Sequence[Floats], y: ArrayLike) -> Floats:
    """Return non-negative weights for the Gram matrices `grams` that best align their weighted sum with `y`.

    Centred alignment is the cosine between the centred sum and the centred Gram matrix of the labels. The weights
    sum to `len(grams)` (Suzuki, 2024), and are all 1 if no matrix aligns with `y`.
    """
    flat_grams = np.array([center_gram(gram).ravel() for gram in grams])
    targets = build_target_matrix(y, len(grams[0]))
    # Fit the label matrix by non-negative least squares, through the small matrix of inner products of `grams`.
    spectrum, vectors = interruptible_linalg.eigh(flat_grams @ flat_grams.T)
    is_retained = spectrum > 1e-12 * max(spectrum[-1], 1e-12)
    weights = np.zeros(len(grams))
    if is_retained.any():
        roots, basis = np.sqrt(spectrum[is_retained]), vectors[:, is_retained].T
        weights = nnls(roots[:, None] * basis, basis @ (flat_grams @ (targets @ targets.T).ravel()) / roots)[0]
    return weights * len(grams) / weights.sum() if weights.any() else np.ones(len(grams))


def _list_summands(kernel: Kernel) -> list[Kernel]:
    """Return the terms of `kernel`, flattening nested sums."""
    return (
        [*_list_summands(kernel.k1), *_list_summands(kernel.k2)]
        if isinstance(kernel, SumKernel)
        else [as_kernel(kernel)]
    )


class AlignedKernel(Kernel):
    """A sum of kernels whose weights an estimator learns from its training rows, by centred alignment.

    The weights are learned on an exact simulator where one can run the circuit, and again inside every
    validation fold. The fitted `kernel_` is the plain weighted sum, without the kernels whose weight is 0.

    Parameters
    ----------
    kernel : Kernel
        A sum of kernels, such as `k1 + k2 + k3`.

    Examples
    --------
    >>> from ketlearn.feature_maps import ProductMap
    >>> from ketlearn.kernels import FidelityKernel
    >>> X = np.linspace(-1, 1, 40)[:, None]
    >>> both = FidelityKernel(ProductMap(scale=0.5)) + FidelityKernel(ProductMap(scale=6.0))
    >>> AlignedKernel(both).weights(X, np.sin(12 * X[:, 0])).round(1)
    array([0.1, 1.9])
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @property
    def needs_labels(self) -> bool:
        """True, since `resolve` learns the weights from y."""
        return True

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        raise ValueError("AlignedKernel needs labels: use it in an estimator, or call its resolve(X, y).")

    def weights(self, X: ArrayLike, y: ArrayLike) -> Floats:
        """Return the weight of each kernel in the sum that best aligns the sum with the labels `y` on `X`.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows.
        y : array-like of shape (n_rows,)
            Class labels, or a continuous target as floats.

        Returns
        -------
        ndarray of shape (n_kernels,)
            Non-negative weights, in the order in which the sum was written.
        """
        return self._fit_weights(as_array("X", X), y)[1]

    def _fit_weights(self, X: Floats, y: ArrayLike | None) -> tuple[list[Kernel], Floats]:
        """Return the terms of the kernel sum `kernel`, resolved on `X` and `y`, and each term's alignment weight.

        A resolved kernel has fixed values for its random and data-dependent parameters. The weights maximise the
        centred alignment with `y` on at most 1,500 rows of `X`. Raise ValueError if `y` is None.
        """
        if y is None:
            raise ValueError("AlignedKernel requires y to be passed, but the target y is None.")
        summands = [kernel.resolve(X, y) for kernel in _list_summands(self.kernel)]
        rows = select_strided_rows(X, _MAX_ALIGNMENT_ROW_COUNT)
        required_bytes = 16 * (len(summands) + 1) * len(rows) ** 2
        require_memory(
            required_bytes, resolve_memory_limit(), f"Aligning {len(summands)} kernels", "Use fewer kernels."
        )
        grams = [select_simulated_kernel(kernel, X)(X[rows]) for kernel in summands]
        return summands, compute_alignment_weights(grams, build_target_matrix(y, len(X))[rows])

    def resolve(self, X: Floats, y: ArrayLike | None = None) -> Kernel:
        pairs = zip(*self._fit_weights(X, y), strict=True)
        terms: list[Kernel] = [ScaledKernel(kernel, float(weight)) for kernel, weight in pairs if weight > 0]
        return reduce(SumKernel, terms)
