"""Outcomes of canonical amplitude estimation, in time that does not depend on the grid size M.

With t = M arcsin(sqrt a) / pi, phase estimation reads y with probability sin^2(pi t) / (M sin(pi (y - t) / M))^2.
By the partial fractions of 1 / sin^2, that is the law on all integers, sin^2(pi t) / (pi (y - t))^2, taken
modulo M. Outcomes y and M - y give the same estimate, so they are folded into 0 ... M / 2.
"""

import math

import numpy as np
from scipy.special import betainc

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.sampling import derive_key, draw_uniform

# The number of outcomes listed on each side of the peak. A median of 31 runs is outside with probability 1e-20.
_WINDOW_RADIUS = 16


@jit_internal
def _sample_tail_offset(key: np.uint64, fraction: float) -> int:
    """Sample an integer k outside {0, 1}, with probability proportional to 1 / (k - fraction)^2."""
    right, left = 1.5 - fraction, 0.5 + fraction
    counter = 0
    while True:
        # Propose from the density 1 / x^2, whose mass on the cell around distance x is 1 / (x^2 - 1/4).
        to_right = draw_uniform(key, counter) * 2 < left
        edge = right if to_right else left
        steps = math.floor(edge / draw_uniform(key, counter + 1) - edge)
        distance = edge + 0.5 + steps
        if draw_uniform(key, counter + 2) <= 1 - 0.25 / distance**2:
            return 2 + steps if to_right else -1 - steps
        counter += 3


@jit_internal
def _fold_outcome(outcome: int, size: int) -> int:
    """Reduce the phase-estimation `outcome` modulo the grid `size`, a power of two, and reflect it into [0,
    size / 2].
    """
    outcome &= size - 1
    return min(outcome, size - outcome)


@jit_internal
def _select_by_rank(values: Integers, rank: int) -> int:
    """Return the element of `values` that would be at index `rank` after sorting."""
    for candidate in values:
        below = equal = 0
        for value in values:
            below += value < candidate
            equal += value == candidate
        if below <= rank < below + equal:
            return candidate
    return -1


@jit_entry_point
def sample_median_outcomes(key: np.uint64, amplitudes: Floats, size: int, runs: int) -> Integers:
    """Sample, for each of `amplitudes`, the median outcome of an odd number of phase-estimation `runs` on a grid of
    `size`, a power of two. Outcomes are reflected into [0, size / 2].
    """
    medians = np.empty(len(amplitudes), np.int64)
    outcomes = np.empty(runs, np.int64)
    for i in range(len(amplitudes)):
        peak = size * (math.asin(math.sqrt(min(max(amplitudes[i], 0.0), 1.0))) / math.pi)
        floor = math.floor(peak)
        fraction = peak - floor
        if fraction == 0:
            medians[i] = floor
            continue
        height = math.sin(math.pi * min(fraction, 1 - fraction)) / math.pi
        floor_probability = (height / fraction) ** 2
        near_probability = floor_probability + (height / (1 - fraction)) ** 2
        stream = derive_key(key, np.uint64(i))
        n_floor = n_near = 0
        for run in range(runs):
            uniform_value = draw_uniform(stream, run)
            n_floor += uniform_value < floor_probability
            n_near += uniform_value < near_probability
        # The far outcomes matter only when neither near one has a majority.
        if 2 * max(n_floor, n_near - n_floor) > runs:
            medians[i] = floor + (2 * n_floor < runs)
            continue
        outcomes[:n_floor] = floor
        outcomes[n_floor:n_near] = floor + 1
        n_below = 0
        for run in range(n_near, runs):
            outcomes[run] = _fold_outcome(
                floor + _sample_tail_offset(derive_key(stream, np.uint64(runs + run)), fraction), size
            )
            n_below += outcomes[run] < floor
        if n_below <= runs // 2 < n_below + n_near:
            medians[i] = floor + (runs // 2 >= n_below + n_floor)
        else:
            medians[i] = _select_by_rank(outcomes, runs // 2)
    return medians


def _compute_antidifference(x: Floats, step: float) -> Floats:
    """Return T(x), where T(x + 1) - T(x) = 1 / sin^2(step * x), by the Euler-Maclaurin formula.

    It is exact to rounding at a distance of 16 or more from a pole.
    """
    cot = 1 / np.tan(step * x)
    u = cot * cot
    odd = (
        -step / 6
        + step**3 * (16 + 24 * u) / 720
        - step**5 * (272 + u * (960 + 720 * u)) / 30240
        + step**7 * (7936 + u * (48384 + u * (80640 + 40320 * u))) / 1209600
    )
    return -cot / step + (1 + u) * (cot * odd - 0.5)


def compute_median_distribution(amplitudes: Floats, size: int, runs: int) -> tuple[Integers, Floats]:
    """Return the phase-estimation outcomes, reflected into [0, size / 2], around each amplitude's peak, and the
    probability that each is the median of `runs`.

    Both have shape (n_amplitudes, n_outcomes). The first and last outcome also include the probability beyond them.
    """
    peak = size * (np.arcsin(np.sqrt(np.clip(amplitudes, 0, 1))) / np.pi)[:, None]
    width = min(2 * _WINDOW_RADIUS + 2, size // 2 + 1)
    first_outcome = np.clip(np.floor(peak).astype(np.int64) - _WINDOW_RADIUS, 0, size // 2 + 1 - width)
    outcomes = first_outcome + np.arange(width)

    def compute_fejer_kernel(distance: Floats) -> Floats:
        return (np.sinc(distance) / np.sinc(distance / size)) ** 2

    mirrored = np.where(outcomes + peak > size / 2, (outcomes - size // 2) + (peak - size // 2), outcomes + peak)
    single_run_probabilities = compute_fejer_kernel(outcomes - peak) + np.where(
        outcomes % (size // 2) == 0, 0, compute_fejer_kernel(mirrored)
    )
    is_truncated = first_outcome[:, 0] > 0
    start, centre = first_outcome[is_truncated, 0], peak[is_truncated, 0]
    step = np.pi / size
    tail = _compute_antidifference(centre + start, step) - _compute_antidifference(centre - start + 1, step)
    single_run_probabilities[is_truncated, 0] += (np.sin(np.pi * (centre % 1)) / size) ** 2 * tail
    half = (runs + 1) / 2
    cumulative = betainc(half, half, np.minimum(np.cumsum(single_run_probabilities[:, :-1], axis=1), 1))
    return outcomes, np.maximum(np.diff(cumulative, prepend=0, append=1), 0)
