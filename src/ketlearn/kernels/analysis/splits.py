"""Every Pauli coefficient of a batch of states, and the best threshold on each of many features."""

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Indices
from ketlearn.runtime.jit import jit_entry_point
from ketlearn.runtime.simd import LANES, load_real, popcount, store_vector
from ketlearn.runtime.threads import raise_if_cancelled

# Values closer than this are treated as equal, so that rounding errors do not create a threshold between them.
TIE_TOLERANCE = 1e-9
# Compiled calls are bounded, because Ctrl-C is handled only between them.
_STEPS_PER_CALL = 1 << 27


@jit_entry_point
def fill_pauli_expectations(real: Floats, imag: Floats, x_mask: int, out: Floats) -> None:
    """Set `out[z_mask, row]` to the expectation value of the Pauli string (`x_mask`, z_mask) in each row's state.

    `real` and `imag` are the parts of the amplitudes. All arrays have shape (2**n, n_rows), with rows padded to LANES.

    The products conj(psi[i ^ x]) psi[i] have a real part that is even under i -> i ^ x and an imaginary
    part that is odd, so one real Walsh-Hadamard transform of their sum serves both.
    """
    size, n_groups = len(out), out.shape[1] // LANES
    for i in range(size):
        for group in range(n_groups):
            index, flipped_index = i * n_groups + group, (i ^ x_mask) * n_groups + group
            a, b, c, d = (
                load_real(real, flipped_index),
                load_real(imag, flipped_index),
                load_real(real, index),
                load_real(imag, index),
            )
            store_vector(out, index, a * (c + d) + b * (d - c))
    step = n_groups
    while step < size * n_groups:
        for start in range(0, size * n_groups, 2 * step):
            for k in range(start, start + step):
                zero, one = load_real(out, k), load_real(out, k + step)
                store_vector(out, k, zero + one)
                store_vector(out, k + step, zero - one)
        step *= 2
    for z_mask in range(size):
        if (popcount(x_mask & z_mask) + 1) & 2:  # One or two Y's, modulo four.
            for k in range(z_mask * n_groups, (z_mask + 1) * n_groups):
                store_vector(out, k, load_real(out, k) * -1.0)


@jit_entry_point
def _scan_thresholds(values: Floats, order: Indices, signs: NDArray[np.int32], out: NDArray[np.int32]) -> None:
    """Write the result of `compute_best_margins` to `out`. `order` is `argsort(values, axis=1)`."""
    n_rows, n_sets = signs.shape
    totals = signs.sum(axis=0).astype(np.int32)
    balance = np.empty(n_sets, np.int32)
    for feature in range(len(values)):
        row, ranks, best = values[feature], order[feature], out[feature]
        if n_sets == 1:
            single_balance, max_margin = totals[0], abs(totals[0])
            for k in range(n_rows - 1):
                single_balance -= 2 * signs[ranks[k], 0]
                max_margin = max(max_margin, abs(single_balance) * (row[ranks[k + 1]] - row[ranks[k]] > TIE_TOLERANCE))
            best[0] = max_margin
            continue
        for s in range(n_sets):
            balance[s], best[s] = totals[s], abs(totals[s])
        for k in range(n_rows - 1):
            row_signs, is_gap = signs[ranks[k]], row[ranks[k + 1]] - row[ranks[k]] > TIE_TOLERANCE
            for s in range(n_sets):
                balance[s] -= 2 * row_signs[s]
            if is_gap:
                for s in range(n_sets):
                    best[s] = max(best[s], abs(balance[s]))


def compute_best_margins(values: Floats, signs: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the correct minus the incorrect row count at the best threshold, with shape (n_features, n_label_sets).

    `values` has shape (n_features, n_rows). `signs` holds labels of +-1, with shape (n_rows, n_label_sets).
    """
    values = np.ascontiguousarray(values)
    out = np.empty((len(values), signs.shape[1]), np.int32)
    step = 1 + _STEPS_PER_CALL // signs.size
    for start in range(0, len(values), step):
        raise_if_cancelled()
        feature_slice = slice(start, start + step)
        _scan_thresholds(values[feature_slice], np.argsort(values[feature_slice], axis=1), signs, out[feature_slice])
    return out
