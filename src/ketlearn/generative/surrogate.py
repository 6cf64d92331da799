"""A classical surrogate of the cost, which selects the generated strings that are worth evaluating."""

import math

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from ketlearn.arrays import Floats
from ketlearn.generative.born_chain import Bits
from ketlearn.generative.evaluations import EvaluationHistory
from ketlearn.runtime.threads import Workers

# In units of the mean Hamming distance. At this scale the surrogate is mostly a sum over bits and pairs of bits.
_LENGTH_SCALE = 4.0
_NOISE_VARIANCE = 0.01
_EXPLORATION_WEIGHT = 2.0


def _compute_hamming_distances(left: Bits, right: Bits) -> Floats:
    """Return the Hamming distance between each row of `left` and each row of `right`."""
    shared = left.astype(np.float32) @ right.astype(np.float32).T  # Exact: these are counts.
    return left.sum(axis=1, dtype=float)[:, None] + right.sum(axis=1, dtype=float) - 2 * shared


def select_by_lower_confidence_bound(evaluations: EvaluationHistory, candidates: Bits, count: int) -> Bits:
    """Return the `count` bit strings of `candidates` with the lowest lower confidence bound, under a Gaussian process
    on the cost ranks of `evaluations`.
    """
    if len(candidates) <= count or len(evaluations) < 2:
        return candidates[:count]
    training_strings, scores = evaluations.select_training_window()
    with Workers():
        distances = _compute_hamming_distances(training_strings, training_strings)
        rate = -1 / (_LENGTH_SCALE * distances.mean())
        cholesky_factor = cholesky(
            np.exp(rate * distances) + _NOISE_VARIANCE * np.eye(len(training_strings)), lower=True, check_finite=False
        )
        covariances = np.exp(rate * _compute_hamming_distances(candidates, training_strings)).T
        whitened, projections = (
            solve_triangular(cholesky_factor, operand, lower=True, check_finite=False)
            for operand in (scores, covariances)
        )
        stds = np.sqrt((1 - np.einsum("kc,kc->c", projections, projections)).clip(0))
        bounds = whitened @ projections - _EXPLORATION_WEIGHT * math.sqrt(np.mean(whitened**2)) * stds
    return candidates[np.argsort(bounds, kind="stable")[:count]]
