"""Fingerprints: a few weighted sums of many floats, which can be compared within a tolerance, as a hash cannot."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats

SUM_COUNT = 8
# A weight's magnitude is at least 1/4, so a change of a single value by more than 4 tolerances is always detected.
# Above the rounding errors of single precision, and below what 1e8 shots resolve in an angle.
COARSE_TOLERANCE = 1e-4
# Above the rounding errors of double precision, and below a finite-difference step of 1e-6.
FINE_TOLERANCE = 1e-7
# Inputs with fewer significant bits, such as small integers, are exact in either precision.
_SINGLE_PRECISION_BIT_COUNTS = range(17, 25)


class Fingerprint(NamedTuple):
    """Weighted sums of the floats (inputs, angles and settings) of one `Device.measure` call, for recognising an equal
    call despite rounding errors.
    """

    coarse_sums: Floats
    fine_sums: Floats
    significant_bit_count: int
    """The largest number of significant bits among the inputs, which shows whether they are single precision."""

    def is_within_tolerance(self, other: Fingerprint) -> bool:
        """Return whether `other` differs by no more than rounding errors in the inputs' precision can explain."""
        if np.abs(self.coarse_sums - other.coarse_sums).max() > COARSE_TOLERANCE:
            return False
        if max(self.significant_bit_count, other.significant_bit_count) in _SINGLE_PRECISION_BIT_COUNTS:
            return True
        return bool(np.abs(self.fine_sums - other.fine_sums).max() <= FINE_TOLERANCE)

    def to_bytes(self) -> bytes:
        """Return the fields in order, as little-endian doubles."""
        return np.hstack(self).astype("<f8").tobytes()

    @staticmethod
    def from_bytes(data: bytes) -> Fingerprint:
        """Return the fingerprint that `to_bytes` stored as `data`. Raise ValueError if it is not one."""
        values = np.frombuffer(data, "<f8")
        if len(values) != 2 * SUM_COUNT + 1 or not np.isfinite(values).all():
            raise ValueError(f"data must hold {2 * SUM_COUNT + 1} finite doubles.")
        return Fingerprint(values[:SUM_COUNT], values[SUM_COUNT:-1], int(values[-1]))


def count_significant_bits(arrays: Iterable[Floats]) -> int:
    """Return the length of the longest significand in `arrays`, without its trailing zeros: from 1 to 53."""
    bits = 1 << 52
    for array in arrays:
        bits |= int(np.bitwise_or.reduce(np.asarray(array, float).view(np.uint64), axis=None))
    return 54 - (bits & -bits).bit_length()


def generate_weights(label: str, count: int) -> Floats:
    """Return pseudo-random weights of shape (SUM_COUNT, count), with magnitudes between 0.5 and 1.5.

    They are derived from `label` by SHAKE-128, since NumPy may change its random streams between releases.
    """
    stream = hashlib.shake_128(label.encode()).digest(2 * SUM_COUNT * count)
    uniform = np.frombuffer(stream, "<i2").reshape(SUM_COUNT, count) / 2**15
    return uniform + np.copysign(0.5, uniform)


def compute_weighted_sums(label: str, matrix: Floats, column_indices: Sequence[int] | None = None) -> Floats:
    """Return SUM_COUNT sums of the entries of `matrix`, each weighted by its row's and its column's weight.

    Different values of `label` give independent weights, so the sums of a call's parts can be added. With
    `column_indices`, the result is that of `matrix[:, column_indices]`, which is not formed.
    """
    column_sums = generate_weights(f"{label}/rows", len(matrix)) @ matrix
    if column_indices is not None:
        column_sums = column_sums[:, column_indices]
    return (column_sums * generate_weights(f"{label}/columns", column_sums.shape[1])).sum(axis=1)
