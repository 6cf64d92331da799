"""Compare Gram matrices by their geometry, which bounds a possible quantum advantage (Huang et al., 2021)."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import cho_solve
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from ketlearn.arrays import Floats
from ketlearn.kernels.alignment import build_target_matrix, check_gram
from ketlearn.runtime import interruptible_linalg
from ketlearn.validation import check_flag, check_number

# Added to the diagonal, this keeps rounding in a singular matrix from being inverted.
_MIN_RIDGE = 1e-11
# Up to this many rows, a full eigendecomposition is faster than Lanczos's method.
_MAX_DENSE_ROW_COUNT = 64
# Lanczos's method may restart until it has cost about as much as a full eigendecomposition.
_ROWS_PER_RESTART = 50


def _factorize_with_ridge(matrix: Floats, ridge: float) -> Floats:
    """Return the lower Cholesky factor of `matrix + ridge * I`."""
    shifted = matrix.copy()
    shifted.flat[:: len(matrix) + 1] += ridge
    return interruptible_linalg.cholesky(shifted)


def _find_largest_eigenpair(multiply: Callable[[Floats], Floats], size: int) -> tuple[float, Floats]:
    """Return the largest eigenvalue and its eigenvector of the symmetric `size` x `size` operator `multiply`.

    Lanczos's method is used, unless it stalls on clustered eigenvalues, as two similar kernels give.
    """
    eigensystem = None
    if size > _MAX_DENSE_ROW_COUNT:
        operator, start = (
            LinearOperator((size, size), multiply, dtype=float),
            np.random.default_rng(0).normal(size=size),
        )
        with suppress(ArpackError):
            eigensystem = eigsh(operator, 1, which="LA", v0=start, tol=1e-11, maxiter=10 + size // _ROWS_PER_RESTART)
    values, vectors = eigensystem or interruptible_linalg.eigh(multiply(np.eye(size)))
    return float(values[-1]), vectors[:, -1]


class ScaledGram:
    """An N x N Gram matrix with negative eigenvalues zeroed, scaled to a trace of N, with cached Cholesky factors.

    The formulas use symmetric square roots, but a Cholesky factor gives the same results in far fewer operations.
    """

    def __init__(self, gram: ArrayLike, name: str = "gram") -> None:
        matrix = check_gram(gram, name)
        try:
            self._normalize_and_factorize(matrix)
        except np.linalg.LinAlgError:
            values, vectors = interruptible_linalg.eigh(matrix)
            if values[-1] <= 0:
                raise ValueError(f"{name} has no positive eigenvalue.") from None
            self._normalize_and_factorize(interruptible_linalg.matmul(vectors * values.clip(0), vectors.T))

    def _normalize_and_factorize(self, matrix: Floats) -> None:
        """Store `matrix` scaled to a trace of N, and its Cholesky factor. Raise LinAlgError if it is not positive."""
        if matrix.trace() <= 0:
            raise np.linalg.LinAlgError
        self._matrix = matrix * (len(matrix) / matrix.trace())
        self.cholesky_factor = _factorize_with_ridge(self._matrix, _MIN_RIDGE)
        self._factors = {_MIN_RIDGE: self.cholesky_factor}

    def _apply_regularized_inverse(self, columns: Floats, regularization: float) -> Floats:
        """Return (K + r)^-1 K (K + r)^-1 @ `columns`, where K is this matrix and r is `regularization`."""
        ridge = max(check_number("regularization", regularization, low=0), _MIN_RIDGE)
        if ridge not in self._factors:
            self._factors[ridge] = _factorize_with_ridge(self._matrix, ridge)
        solve = partial(cho_solve, (self._factors[ridge].T, False), check_finite=False)
        solved = solve(columns)
        # The middle K is divided by lambda twice, so its minimum ridge must shrink as lambda grows.
        return solve(self._matrix @ solved + _MIN_RIDGE**2 / ridge * solved)

    def _find_difference_eigenpair(self, classical: ScaledGram, regularization: float) -> tuple[float, Floats]:
        """Return the square of the geometric difference from `classical`, and the eigenvector that attains it."""
        if len(self.cholesky_factor) != len(classical.cholesky_factor):
            raise ValueError("The two Gram matrices must be of the same rows.")
        return _find_largest_eigenpair(
            lambda columns: (
                self.cholesky_factor.T
                @ classical._apply_regularized_inverse(self.cholesky_factor @ columns, regularization)
            ),
            len(self.cholesky_factor),
        )

    def compute_adversarial_target(self, classical: ScaledGram, regularization: float) -> Floats:
        """Return the target vector that maximises model complexity under `classical` over that under this matrix."""
        return self.cholesky_factor @ self._find_difference_eigenpair(classical, regularization)[1]

    def compute_geometric_difference(self, classical: ScaledGram, regularization: float) -> float:
        """Return the geometric difference of this matrix from `classical`, with the ridge `regularization`."""
        return math.sqrt(max(self._find_difference_eigenpair(classical, regularization)[0], 0))

    def compute_model_complexity(self, y: ArrayLike, regularization: float) -> float:
        """Return y (K + r)^-1 K (K + r)^-1 y, for standardised `y`, this matrix K and r = `regularization`."""
        targets = build_target_matrix(y, len(self.cholesky_factor))
        total_variance = (targets**2).mean(axis=0).sum()
        return (
            max(float(np.vdot(targets, self._apply_regularized_inverse(targets, regularization)) / total_variance), 0.0)
            if total_variance
            else 0.0
        )


def geometric_difference(classical: ArrayLike, quantum: ArrayLike, regularization: float = 0.01) -> float:
    """Compute the geometric difference g between two kernels (Huang et al., 2021).

    It is the square root of the norm of sqrt(Q) sqrt(C) (C + lambda)^-2 sqrt(C) sqrt(Q), with both Gram matrices scaled
    to a trace of N.

    Parameters
    ----------
    classical : array-like of shape (N, N)
        The classical kernel's Gram matrix C.
    quantum : array-like of shape (N, N)
        The quantum kernel's Gram matrix Q, on the same rows.
    regularization : float, default=0.01
        The ridge lambda.

    Returns
    -------
    float
        If it is far below sqrt(N), the classical kernel learns anything that the quantum one can, whatever the labels.

    Examples
    --------
    >>> round(geometric_difference([[1, 0.75], [0.75, 1]], np.eye(2), regularization=0), 6)
    2.0
    """
    return ScaledGram(quantum, "quantum").compute_geometric_difference(
        ScaledGram(classical, "classical"), regularization
    )


def relabel(
    classical: ArrayLike, quantum: ArrayLike, regularization: float = 0.01, binary: bool = True
) -> NDArray[Any]:
    """Make the labels that suit one kernel best and another worst (Huang et al., 2021, appendix G).

    For this target, the ratio of the two kernels' model complexities is the square of their geometric difference.
    Relabel all the rows together, and split them afterwards. Such labels are built for the quantum kernel to win, so
    they test a method and say nothing of the real task.

    Parameters
    ----------
    classical : array of shape (n_rows, n_rows)
        The Gram matrix that is to do badly.
    quantum : array of shape (n_rows, n_rows)
        The Gram matrix that is to do well.
    regularization : float, default=0.01
        The classical model's ridge penalty, as in `geometric_difference`.
    binary : bool, default=True
        Split the target at its median. Otherwise return it, with a root mean square of 1.

    Returns
    -------
    array of shape (n_rows,)
        Classes 0 and 1, or a continuous target.

    Examples
    --------
    >>> relabel([[1, 0.75], [0.75, 1]], [[1, 0.1], [0.1, 1]], binary=False).round(3).prod().item()
    -1.0
    """
    target = ScaledGram(quantum, "quantum").compute_adversarial_target(
        ScaledGram(classical, "classical"), regularization
    )
    target *= np.sign(target[np.abs(target).argmax()]) / np.sqrt(np.mean(target**2))  # An eigenvector's sign is free.
    return (target > np.median(target)).astype(int) if check_flag("binary", binary) else target


def model_complexity(gram: ArrayLike, y: ArrayLike, regularization: float = 0.01) -> float:
    """Compute how complex a model must be to fit these labels with this kernel (Huang et al., 2021).

    That is s = y sqrt(K) (K + lambda)^-2 sqrt(K) y, with y centred and of unit variance.

    Parameters
    ----------
    gram : array-like of shape (N, N)
        The Gram matrix K.
    y : array-like of shape (N,)
        The labels.
    regularization : float, default=0.01
        The ridge lambda.

    Returns
    -------
    float
        The prediction error is bounded by about sqrt(s / N), so a kernel with s near N has learned nothing.

    Examples
    --------
    >>> round(model_complexity(np.eye(4), [0, 1, 0, 1], regularization=0), 6)
    4.0
    """
    return ScaledGram(gram).compute_model_complexity(y, regularization)
