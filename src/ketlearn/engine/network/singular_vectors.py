"""Record the leading singular vectors of a matrix with the legs ("row", "column").

A large matrix is first projected on a few directions by a randomized range finder (Halko, Martinsson and Tropp,
arXiv:0909.4061), so the cost is quadratic in its side and not cubic. The caller measures the weight that the vectors
retain, so a poor projection raises the error estimate and cannot hide an error.
"""

from functools import lru_cache

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.engine.network.recorder import TapeRecorder, Tensor

# The range finder keeps this many more directions than were requested.
_OVERSAMPLING = 4
# The range finder runs only if both sides of the matrix are at least this multiple of its direction count.
_MIN_COMPRESSION_RATIO = 2


@lru_cache(maxsize=64)
def _draw_test_matrix(direction_count: int, row_count: int) -> Floats:
    """Return a Gaussian random matrix for a randomized SVD, scaled to preserve norms on average.

    It maps `row_count` dimensions to `direction_count`. Its seed is fixed, so results are reproducible.
    """
    return np.random.default_rng(0).normal(size=(direction_count, row_count)) / np.sqrt(direction_count)


def _solve_gram_matrix(recorder: TapeRecorder, matrix: Tensor, count: int) -> Tensor:
    """Return the `count` leading right singular vectors of `matrix`, from the smaller of its Gram matrices."""
    contract, conjugate = recorder.contract, recorder.conjugate(matrix)
    if matrix.get_dimension("column") <= matrix.get_dimension("row"):
        gram = contract(conjugate.rename_legs({"column": "other"}), matrix)
        return recorder.compute_eigenvectors(gram, count).with_legs("new", "column")
    left_vectors = recorder.compute_eigenvectors(contract(matrix.rename_legs({"row": "other"}), conjugate), count)
    vectors = contract(left_vectors.with_legs("new", "row"), conjugate)
    squares = contract(recorder.conjugate(vectors), vectors, ("new",))
    return contract(vectors, recorder.raise_to_quarter_power(squares, -2), vectors.legs)


def _find_row_space(recorder: TapeRecorder, matrix: Tensor, direction_count: int) -> Tensor:
    """Return `direction_count` orthonormal vectors near the leading right singular vectors of `matrix`.

    It takes one power iteration, and orthonormalizes after each product so that small singular values survive.
    """
    vectors = recorder.add_constant(_draw_test_matrix(direction_count, matrix.get_dimension("row")), "new", "row")
    for leg in ("column", "row", "column"):
        product = recorder.contract(vectors, matrix).with_legs("row", "column")
        vectors = _solve_gram_matrix(recorder, product, direction_count).with_legs("new", leg)
    return vectors


def compute_singular_vectors(recorder: TapeRecorder, matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Record an SVD of `matrix`, and return its `count` leading right singular vectors and their images.

    The images are the products of `matrix` with those vectors, and are orthogonal. The two results' axes are ("new",
    "column") and ("new", "row").
    """
    contract, direction_count = recorder.contract, count + _OVERSAMPLING
    if min(matrix.shape) < _MIN_COMPRESSION_RATIO * direction_count:
        vectors = _solve_gram_matrix(recorder, matrix, count)
        return vectors, contract(vectors, matrix)
    basis = _find_row_space(recorder, matrix, direction_count)
    projected = contract(basis, matrix).with_legs("column", "row")
    coordinates = _solve_gram_matrix(recorder, projected, count)
    vectors = contract(coordinates.with_legs("new", "basis"), basis.with_legs("basis", "column"))
    return vectors, contract(coordinates, projected)
