"""The Jensen-Shannon divergence between every pair of histograms."""

import math

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.kernels.base import Kernel
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_shots

_TINY = 1e-300
_ENTRIES_PER_BATCH = 1 << 15


def _sum_x_log_x(values: Floats) -> Floats:
    """Return the sum of `values * log(values)` over the last axis."""
    return np.einsum("...k,...k", values, np.log(values))


def _deduplicate_rows(rows: Floats) -> tuple[Floats, Indices]:
    """Return the distinct rows of `rows`, and the index of each input row among them."""
    keys = np.ascontiguousarray(rows).view(f"V{8 * rows.shape[1]}")[:, 0]
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first_indices], inverse


def compute_jensen_shannon(X: Floats, Y: Floats | None = None, shots: int | None = None) -> Floats:
    """Return the Jensen-Shannon divergence, in nats, between each row of `X` and each row of `Y` (`X` if None).

    Rows need not sum to 1: the same formula is a squared Hilbert distance between any counts. If each row holds the
    frequencies of `shots` outcomes, sampling adds about 1 / (4 shots) for each bin after the first that is non-empty
    in both rows (Miller 1955). That bias is subtracted, so an estimate may be slightly below 0.
    """
    shape = len(X), len(X if Y is None else Y)
    require_memory(24 * shape[0] * shape[1], resolve_memory_limit(), f"A kernel of shape {shape}", "Use fewer graphs.")
    left, rows = _deduplicate_rows(X)
    right, columns = (left, rows) if Y is None else _deduplicate_rows(Y)
    # A bin that is empty in one operand adds log(2) / 2 for each unit of mass, so it needs no logarithm.
    is_common_bin = left.any(axis=0) & right.any(axis=0)
    left_mass, right_mass = left.sum(axis=1), right.sum(axis=1)
    nonempty_masks = [(operand[:, is_common_bin] > 0).astype(np.float32) for operand in (left, right)] if shots else []
    left, right = (np.ascontiguousarray(operand[:, is_common_bin]) + _TINY for operand in (left, right))

    mixture_terms = np.zeros((len(left), len(right)))
    step = max(1, _ENTRIES_PER_BATCH // max(1, right.size))
    for start in range(0, len(left), step):
        start_column = start if Y is None else 0
        mixture_terms[start : start + step, start_column:] = _sum_x_log_x(
            left[start : start + step, None] + right[start_column:]
        )
    row_terms = _sum_x_log_x(left) + math.log(2) * left_mass, _sum_x_log_x(right) + math.log(2) * right_mass
    divergences = np.maximum((np.add.outer(*row_terms) - mixture_terms) / 2, 0)
    if Y is None:
        divergences = np.triu(divergences, 1)
        divergences += divergences.T
    if shots:
        divergences -= (nonempty_masks[0] @ nonempty_masks[1].T - 1).clip(0).astype(float) / (4 * shots)
    divergences = divergences.take(rows, axis=0).take(columns, axis=1)
    if Y is None:
        np.fill_diagonal(divergences, 0)
    return divergences


class JensenShannonSimilarity(Kernel):
    """1 minus the Jensen-Shannon divergence JS between histograms, one per row. `.exp(mu)` gives exp(-mu JS).

    Parameters
    ----------
    shots : int, optional
        The number of outcomes behind each row, if the rows are sampled. The bias that they cause is taken off.

    Examples
    --------
    >>> JensenShannonSimilarity().exp(1.0)([[1.0, 0.0]], [[0.0, 1.0]]).round(6)
    array([[0.5]])
    """

    def __init__(self, shots: int | None = None) -> None:
        self.shots = shots

    @property
    def is_exact(self) -> bool:
        """Whether the histograms have no shot noise, which is so if `shots` is None."""
        return self.shots is None

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        shots = None if self.shots is None else check_shots("shots", self.shots)
        if X.min() < 0 or (Y is not None and Y.min() < 0):
            raise ValueError("The Jensen-Shannon divergence compares histograms, so no value may be negative.")
        return 1 - compute_jensen_shannon(X, Y, shots)
