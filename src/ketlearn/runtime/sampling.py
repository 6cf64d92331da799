"""Shot noise from counter-based random streams.

A stream is identified by a 64-bit key, derived from the call's seed and a row's index in the call. A draw therefore
never depends on threads or on chunk sizes, and equal rows get independent draws.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point, jit_internal

Keys = NDArray[np.uint64]

_GOLDEN_RATIO_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@jit_internal
def derive_key(key: np.uint64, value: np.uint64) -> np.uint64:
    """Return a new stream key from `key` and `value`, by the SplitMix64 finaliser."""
    z = np.uint64(key) + _GOLDEN_RATIO_INCREMENT * (np.uint64(value) + np.uint64(1))
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@jit_internal
def draw_uniform(key: np.uint64, draw_index: int) -> float:
    """Return the uniform value in (0, 1) at position `draw_index` of the stream `key`."""
    return (float(derive_key(key, np.uint64(draw_index)) >> np.uint64(12)) + 0.5) * 2.0**-52


@jit_internal
def _draw_binomial_by_inversion(key: np.uint64, shots: int, p: float) -> int:
    """Draw from Binomial(shots, p) by inverting its distribution function, which is fast for small `shots * p`."""
    mass = math.exp(shots * math.log1p(-p))
    remaining_mass = draw_uniform(key, 0) - mass
    count = 0
    while remaining_mass > 0 and count < shots and mass > 0:
        count += 1
        mass *= p / (1 - p) * (shots - count + 1) / count
        remaining_mass -= mass
    return count


@jit_internal
def _compute_log_factorial_ratio(a: int, b: int) -> float:
    """Return log(a! / b!). For large counts, Stirling's formula avoids subtracting two huge numbers."""
    if min(a, b) < 1_000_000:
        return math.lgamma(a + 1.0) - math.lgamma(b + 1.0)
    return (a + 0.5) * math.log1p((a - b) / b) + (a - b) * (math.log(b) - 1)


@jit_internal
def _draw_binomial_by_rejection(key: np.uint64, shots: int, p: float) -> int:
    """Draw from Binomial(shots, p) by Hormann's transformed rejection (BTRS, 1993), exact for `shots * p >= 10`."""
    deviation = math.sqrt(shots * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a = -0.0873 + 0.0248 * b + 0.01 * p
    draw_index = 0
    while True:
        u, v = draw_uniform(key, draw_index) - 0.5, draw_uniform(key, draw_index + 1)
        draw_index += 2
        edge = 0.5 - abs(u)
        count = math.floor((2 * a / edge + b) * u + shots * p + 0.5)
        if count < 0 or count > shots:
            continue
        if edge >= 0.07 and v <= 0.92 - 4.2 / b:
            return count
        mode = math.floor((shots + 1) * p)
        log_ratio = _compute_log_factorial_ratio(mode, count) + _compute_log_factorial_ratio(
            shots - mode, shots - count
        )
        log_ratio += (count - mode) * math.log(p / (1 - p))
        if math.log(v * (2.83 + 5.1 / b) * deviation / (a / edge**2 + b)) <= log_ratio:
            return count


@jit_internal
def _draw_binomial(key: np.uint64, shots: int, probability: float) -> int:
    """Draw from Binomial(shots, probability) on the stream `key`. `probability` is clipped to [0, 1]."""
    # Quantise the probability, so that its rounding error cannot change the branch taken.
    probability = min(max(np.rint(probability * 2.0**40) * 2.0**-40, 0.0), 1.0)
    p = min(probability, 1 - probability)
    count = _draw_binomial_by_inversion(key, shots, p) if shots * p < 10 else _draw_binomial_by_rejection(key, shots, p)
    return count if probability <= 0.5 else shots - count


@jit_internal
def draw_frequency(key: np.uint64, shots: int, probability: float) -> float:
    """Return the observed frequency of an event, Binomial(shots, probability) / shots, drawn on the stream `key`."""
    return _draw_binomial(key, shots, probability) / shots


@jit_internal
def derive_pair_key(first: np.uint64, second: np.uint64) -> np.uint64:
    """Return a stream key that is symmetric in the keys `first` and `second`, so that a Gram matrix is symmetric."""
    return derive_key(min(first, second), max(first, second))


@jit_entry_point
def _fill_keys(seed: np.uint64, start: int, out: Keys) -> None:
    """Set `out[i]` to the stream key of row `start + i` under `seed`."""
    for i in range(len(out)):
        out[i] = derive_key(seed, np.uint64(start + i))


def derive_row_keys(seed: int, start: int, count: int) -> Keys:
    """Return the stream keys under `seed` of `count` consecutive rows, from row `start` on."""
    out = np.empty(count, np.uint64)
    _fill_keys(np.uint64(seed), start, out)
    return out


def estimate_squared_mean(means: Floats, shots: int | None) -> Floats:
    """Return unbiased estimates of squared expectation values, from `means`, averages of `shots` +-1 outcomes.

    If `shots` is None or 1, return `means**2`.
    """
    return (shots * means**2 - 1) / (shots - 1) if shots and shots > 1 else means**2


def estimate_mean_variance(means: Floats, shots: int | None) -> Floats:
    """Return unbiased estimates of the variance of `means`, which are averages of `shots` +-1 outcomes."""
    return means**2 - estimate_squared_mean(means, shots)


def estimate_product_variance(left: Floats, right: Floats, is_same_sample: Any, shots: int | None) -> Floats:
    """Estimate the variance of `left * right`, two averages of `shots` +-1 outcomes. Double it if `is_same_sample`."""
    return (1 + is_same_sample) * (
        (left * right) ** 2 - estimate_squared_mean(left, shots) * estimate_squared_mean(right, shots)
    )


@jit_entry_point
def sample_pairs(probabilities: Floats, left_keys: Keys, right_keys: Keys, shots: int) -> None:
    """Replace each of the (left rows, right rows) `probabilities`, in place, by its frequency in `shots` trials."""
    for i in range(len(left_keys)):
        for j in range(len(right_keys)):
            probabilities[i, j] = draw_frequency(
                derive_pair_key(left_keys[i], right_keys[j]), shots, probabilities[i, j]
            )


@jit_entry_point
def sample_signs(means: Floats, row_streams: Keys, column_streams: Keys, shots: int) -> None:
    """Replace each of the (rows, columns) `means`, in place, by the average of `shots` +-1 outcomes with that mean.

    `row_streams` and `column_streams` are the stream keys of the rows and columns.
    """
    for i in range(len(row_streams)):
        for j in range(len(column_streams)):
            means[i, j] = (
                2 * draw_frequency(derive_key(row_streams[i], column_streams[j]), shots, (1 + means[i, j]) / 2) - 1
            )


@jit_internal
def _apply_walsh_transform(values: Floats, start: int, size: int) -> None:
    """Apply the unnormalised Walsh-Hadamard transform to `values[start : start + size]`, in place."""
    half = 1
    while half < size:
        for low in range(size):
            if not low & half:
                a, b = values[start + low], values[start + low + half]
                values[start + low], values[start + low + half] = a + b, a - b
        half *= 2


@jit_entry_point
def sample_outcomes(
    exact_means: Floats,
    row_streams: Keys,
    source_columns: Integers,
    block_sizes: Integers,
    output_entries: Integers,
    shots: int,
    out: Floats,
) -> None:
    """Sample blocks of jointly measured +-1 outcomes, and write the observed averages of their products to `out`.

    Block b has `block_sizes[b]` consecutive entries, one for each subset of its outcomes. Column `source_columns[e]` of
    `exact_means` is the mean of the product of entry e's subset. The Walsh transform of these means is the distribution
    of outcomes, and that of the multinomial counts gives the observed averages. `out[i, j]` receives the average of
    entry `output_entries[j]` on row i, which has the stream key `row_streams[i]`.
    """
    entries = np.empty(len(source_columns))
    for i in range(len(row_streams)):
        start = 0
        for size in block_sizes:
            entries[start] = 1.0
            for entry in range(start + 1, start + size):
                entries[entry] = exact_means[i, source_columns[entry]]
            _apply_walsh_transform(entries, start, size)
            remaining_shots, mass = shots, float(size)
            for entry in range(start, start + size):
                count = remaining_shots
                if remaining_shots and entry < start + size - 1 and mass > entries[entry]:
                    count = _draw_binomial(
                        derive_key(row_streams[i], np.uint64(entry)), remaining_shots, entries[entry] / mass
                    )
                remaining_shots, mass = remaining_shots - count, mass - max(entries[entry], 0.0)
                entries[entry] = count
            _apply_walsh_transform(entries, start, size)
            start += size
        for j in range(len(output_entries)):
            out[i, j] = entries[output_entries[j]] / shots


@jit_entry_point
def _estimate_term_variance(test: float, left: float, right: float, product_weight: int, shots: int) -> float:
    """Return an unbiased estimate of Var(`test`) + `product_weight` * Var(`left * right`), or 0 if `shots` is 1.

    `test`, `left` and `right` are each an average of `shots` +-1 outcomes.
    """
    if shots == 1:
        return 0.0
    product_square = (shots * left**2 - 1) * (shots * right**2 - 1) / (shots - 1) ** 2
    return (1 - test**2) / (shots - 1) + product_weight * ((left * right) ** 2 - product_square)


@jit_entry_point
def add_hadamard_tests(
    left: tuple[Any, ...],
    right: tuple[Any, ...],
    term_starts: Integers,
    term_keys: Keys,
    shots: int,
    centered: bool,
    adds_variance: bool,
    out: Floats,
) -> None:
    """Add to `out[i, j]` a sampled inner product of left row i and right row j, for each term.

    Term t covers the feature columns `term_starts[t]` to `term_starts[t + 1]`. `left` and `right` are each (features,
    a bound on each term's norm, each term's mean divided by that bound, row keys). The product of the two means is
    subtracted; on a Gram matrix's diagonal that is one mean's square, estimated without bias if `centered`.
    With `adds_variance`, each term's estimated variance is added instead, from the same draws.
    """
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            key = derive_pair_key(left[3][i], right[3][j])
            for t in range(len(term_keys)):
                bound = left[1][i, t] * right[1][j, t]
                if bound > 0:
                    product = 0.0
                    for column in range(term_starts[t], term_starts[t + 1]):
                        product += left[0][i, column] * right[0][j, column]
                    observed_mean = (
                        2 * draw_frequency(derive_key(key, term_keys[t]), shots, (1 + product / bound) / 2) - 1
                    )
                    means = left[2][i, t] * right[2][j, t]
                    is_diagonal = left[3][i] == right[3][j]
                    if adds_variance:
                        out[i, j] += bound**2 * _estimate_term_variance(
                            observed_mean, left[2][i, t], right[2][j, t], centered * (1 + is_diagonal), shots
                        )
                        continue
                    if centered and shots > 1 and is_diagonal:
                        means = (shots * means - 1) / (shots - 1)
                    out[i, j] += bound * (observed_mean - means)
