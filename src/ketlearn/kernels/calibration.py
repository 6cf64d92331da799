"""Make a noisy Gram matrix positive semi-definite, and apply the matching linear map to test rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Floats, Mask
from ketlearn.kernels.alignment import check_gram
from ketlearn.kernels.base import Kernel
from ketlearn.runtime import interruptible_linalg
from ketlearn.validation import check_choice

CALIBRATION_METHODS = ("denoise", "clip", "flip", "shift", "nearest")
_MAX_PROJECTION_COUNT = 200


class Calibration(NamedTuple):
    """A training Gram matrix made positive semi-definite, and the matching linear map for test rows.

    Attributes
    ----------
    gram : ndarray of shape (n_rows, n_rows)
        The repaired training matrix.
    projection : ndarray of shape (n_rows, n_rows), or None
        What test rows are multiplied by; None leaves them as they are.
    """

    gram: Floats
    projection: Floats | None

    def transform(self, values: ArrayLike) -> Floats:
        """Return the test rows' kernel `values` times `projection`, or unchanged if `projection` is None.

        Parameters
        ----------
        values : array-like of shape (n_test_rows, n_rows)
            Each test row against the training rows. It is never taken for a Gram matrix, even when it is square.

        Returns
        -------
        ndarray of shape (n_test_rows, n_rows)
            The treated values.
        """
        block = np.asarray(values, dtype=float)
        return block if self.projection is None else block @ self.projection


def _build_positive_part(vectors: Floats, spectrum: Floats) -> Floats:
    """Return `vectors @ diag(max(spectrum, 0)) @ vectors.T`, as a symmetric product, which halves the operations."""
    root = vectors[:, spectrum > 0] * np.sqrt(spectrum[spectrum > 0])
    return interruptible_linalg.matmul(root, root.T)


def _find_nearest_psd_eigensystem(gram: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues and eigenvectors of the nearest positive semi-definite matrix with the diagonal of `gram`.

    It is found by alternating projections (Higham 2002).
    """
    current, correction = gram, np.zeros_like(gram)
    for _ in range(_MAX_PROJECTION_COUNT):
        spectrum, vectors = interruptible_linalg.eigh(current - correction)
        positive = _build_positive_part(vectors, spectrum)
        correction = positive - (current - correction)
        diagonal_error = np.abs(np.diag(positive) - np.diag(gram)).max()
        current = positive
        np.fill_diagonal(current, np.diag(gram))
        if diagonal_error < 1e-7 * np.abs(gram).max():
            break
    return spectrum, vectors


def is_above_noise_floor(spectrum: Floats) -> Mask:
    """Return a mask of the eigenvalues in the ascending `spectrum` that exceed the magnitude of the most negative one.

    Noise perturbs eigenvalues symmetrically about 0, so smaller positive eigenvalues are noise too.
    """
    return spectrum > max(-spectrum[0], 1e-11 * spectrum[-1])


def calibrate(gram: ArrayLike, method: str = "denoise") -> Calibration:
    """Make the noisy training Gram matrix `gram` positive semi-definite, and return a matching map for test rows.

    "clip" zeroes the negative eigenvalues, and "denoise" also those no larger than the most negative one.
    "flip" takes their sizes, "shift" adds to the diagonal, and "nearest" finds the nearest positive matrix
    with the same diagonal. Test rows get the same linear map (denoise, clip, flip), a projection onto the
    repaired matrix's range (nearest), or nothing (shift).

    Parameters
    ----------
    gram : array-like of shape (n_rows, n_rows)
        A measured Gram matrix, which may have negative eigenvalues.
    method : {"denoise", "clip", "flip", "shift", "nearest"}, default="denoise"
        How to repair it.

    Returns
    -------
    Calibration
        The repaired matrix, and the map for test rows.

    Examples
    --------
    >>> calibrate([[1.0, 1.2], [1.2, 1.0]]).gram.round(3)
    array([[1.1, 1.1],
           [1.1, 1.1]])
    """
    matrix = check_gram(gram)
    check_choice("calibration", method, CALIBRATION_METHODS)
    spectrum, vectors = interruptible_linalg.eigh(matrix)
    if spectrum[0] >= -1e-12 * abs(spectrum[-1]):
        return Calibration(matrix, None)
    if method == "shift":
        return Calibration(matrix - spectrum[0] * np.eye(len(matrix)), None)
    if method == "nearest":
        spectrum, vectors = _find_nearest_psd_eigensystem(matrix)
    if method == "flip":
        signs = _build_positive_part(vectors, np.sign(spectrum)) - _build_positive_part(vectors, -np.sign(spectrum))
        return Calibration(_build_positive_part(vectors, np.abs(spectrum)), signs)
    is_retained = (is_above_noise_floor(spectrum) if method == "denoise" else spectrum > 0).astype(float)
    return Calibration(
        _build_positive_part(vectors, spectrum * is_retained), _build_positive_part(vectors, is_retained)
    )


def resolve_calibration_method(calibration: Any, kernel: Kernel, n_landmarks: int | None = None) -> str | None:
    """Return the name of the method that makes a Gram matrix positive semi-definite, or None for no repair.

    `calibration` is a method name, None or "auto". "auto" gives "denoise", or None if `kernel` has no noise. Raise
    ValueError for an unknown name, or if `n_landmarks` (the number of Nystrom landmarks) is set and `calibration`
    names a method other than "denoise".
    """
    if calibration is None or check_choice("calibration", calibration, ("auto", *CALIBRATION_METHODS)) == "auto":
        return None if calibration is None or kernel.is_exact else "denoise"
    if n_landmarks is not None and calibration != "denoise":
        raise ValueError(f"Landmarks are always denoised, so calibration={calibration!r} needs n_landmarks=None.")
    return str(calibration)
