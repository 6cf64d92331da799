"""Algorithms that measure after k Grover steps, where a good outcome has probability sin^2((2k + 1) theta).

They access the true angle only through `sample_success_count`. Angles are in units of pi, so that a = 1 is exactly 1/2.
"""

import math

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.sampling import derive_key, draw_frequency, draw_uniform


@jit_internal
def _compute_success_probability(angle: float, calls: int) -> float:
    """Return sin^2(pi * calls * angle), the probability of success in an amplitude-amplification circuit of `calls`
    oracle calls.
    """
    return math.sin(math.pi * (calls * angle % 1.0)) ** 2


@jit_internal
def sample_success_count(key: np.uint64, angle: float, calls: int, shots: int) -> int:
    """Sample the number of successes in `shots` runs of an amplitude-amplification circuit that makes `calls` = 2k + 1
    oracle calls.
    """
    return round(draw_frequency(key, shots, _compute_success_probability(angle, calls)) * shots)


@jit_internal
def compute_upper_confidence_limit(successes: int, shots: int, tail_probability: float) -> float:
    """Return the Clopper-Pearson limit: p with P[Binomial(shots, p) <= successes] = `tail_probability` < 1/2."""
    if successes == shots:
        return 1.0
    failures = shots - successes
    constant = (
        math.lgamma(shots + 1.0)
        - math.lgamma(successes + 1.0)
        - math.lgamma(failures + 1.0)
        - math.log(tail_probability)
    )
    # The tail's logarithm is concave in the log-odds, so Newton's method converges from anywhere.
    log_odds = math.log((successes + 1) / failures)
    for _ in range(100):
        odds = math.exp(log_odds)
        term = total = 1.0
        for k in range(successes, 0, -1):
            term *= k / ((shots - k + 1) * odds)
            total += term
            if term < 1e-16 * total:
                break
        excess = constant + successes * log_odds - shots * math.log1p(odds) + math.log(total)
        step = excess * total * (1 + odds) / (failures * odds)
        log_odds += step
        if abs(step) < 1e-7:
            break
    return 1 / (1 + math.exp(-log_odds))


@jit_internal
def _find_next_multiple(multiple: int, low: float, high: float) -> int:
    """Return the factor K by which the next round of iterative amplitude estimation multiplies the angle.

    K is the largest 4k + 2 >= 2 * `multiple` for which the confidence interval [low, high], times K, has no integer in
    its interior. Large candidates are tried sparsely. If none is found, return `multiple`, the current factor.
    """
    candidate = int(1 / (high - low))
    candidate -= (candidate - 2) % 4
    while candidate >= 2 * multiple:
        if candidate * high <= math.floor(candidate * low) + 1:
            return candidate
        candidate -= 4 + 4 * (candidate >> 16)  # Trying every large candidate would take time 1 / epsilon.
    return multiple


@jit_entry_point
def iterate_intervals(
    key: np.uint64, angles: Floats, max_width: float, tail_probability: float, shots: int
) -> tuple[Floats, Floats]:
    """Run iterative amplitude estimation on each of `angles` until its confidence interval is at most `max_width` wide.

    Return the intervals, of shape (n_angles, 2), and each angle's oracle calls. `tail_probability` is the error
    probability allowed on each side of each round's interval.
    """
    intervals, calls = np.empty((len(angles), 2)), np.zeros(len(angles))
    for i in range(len(angles)):
        stream = derive_key(key, np.uint64(i))
        low, high, multiple, branch, successes, pooled_shots = 0.0, 0.5, 2, 0, 0, 0
        while high - low > max_width:
            next_multiple = _find_next_multiple(multiple, low, high)
            if next_multiple != multiple:
                multiple, branch, successes, pooled_shots = next_multiple, math.floor(next_multiple * low), 0, 0
            stream = derive_key(stream, np.uint64(0))
            successes += sample_success_count(derive_key(stream, np.uint64(1)), angles[i], multiple // 2, shots)
            pooled_shots += shots
            calls[i] += float(shots) * (multiple // 2)
            lower_fraction = (
                math.acos(
                    2 * compute_upper_confidence_limit(pooled_shots - successes, pooled_shots, tail_probability) - 1
                )
                / math.pi
            )
            upper_fraction = (
                math.acos(1 - 2 * compute_upper_confidence_limit(successes, pooled_shots, tail_probability)) / math.pi
            )
            if branch % 2:
                lower_fraction, upper_fraction = 1 - upper_fraction, 1 - lower_fraction
            low, high = (branch + lower_fraction) / multiple, (branch + upper_fraction) / multiple
        intervals[i, 0], intervals[i, 1] = low, high
    return intervals, calls


@jit_internal
def _bound_deviance(low: float, high: float, schedule: Integers, frequencies: Floats, cutoff: float) -> float:
    """Return a lower bound on the log-likelihood lost per shot at any angle in [low, high]; it is exact if low == high.

    Circuit k makes `schedule[k]` oracle calls and had `frequencies[k]` good outcomes per shot. Summation stops once the
    bound exceeds `cutoff`.
    """
    total = 0.0
    for level in range(len(schedule)):
        calls, success_frequency = schedule[level], frequencies[level]
        start, end = calls * low, calls * high
        if end - start >= 1 or total > cutoff:
            break
        low_probability = _compute_success_probability(low, calls)
        high_probability = low_probability if low == high else _compute_success_probability(high, calls)
        min_probability = 0.0 if math.floor(start) != math.floor(end) else min(low_probability, high_probability)
        max_probability = (
            1.0 if math.floor(start + 0.5) != math.floor(end + 0.5) else max(low_probability, high_probability)
        )
        nearest = min(max(success_frequency, min_probability), max_probability)
        if nearest != success_frequency:
            total += success_frequency * math.log(success_frequency / nearest) if success_frequency > 0 else 0.0
            total += (
                (1 - success_frequency) * math.log((1 - success_frequency) / (1 - nearest))
                if success_frequency < 1
                else 0.0
            )
    return total


@jit_internal
def _search_likelihood(
    schedule: Integers, frequencies: Floats, resolution: float, margin: float, stack: Floats, out: Floats
) -> None:
    """Find the most likely angle by branch and bound, to within `resolution`, and write (angle, low, high) to `out`.

    [low, high] is the hull of the cells whose deviance is within `margin` of the minimum. `stack` is workspace.
    """
    min_deviance, best, left, right = np.inf, 0.0, 0.5, 0.0
    for is_hull_pass in range(2):
        stack[0, 0], stack[0, 1], stack[0, 2] = 0.0, 0.5, 0.0
        depth = 1
        while depth:
            depth -= 1
            low, high, bound = stack[depth, 0], stack[depth, 1], stack[depth, 2]
            cutoff, middle = min_deviance + is_hull_pass * margin, (low + high) / 2
            if bound > cutoff or (is_hull_pass and left <= low and high <= right):
                continue
            if high - low > resolution:
                lower = _bound_deviance(low, middle, schedule, frequencies, cutoff)
                upper = _bound_deviance(middle, high, schedule, frequencies, cutoff)
                # The half with the lower bound goes on top of the stack, so it is searched first.
                below, above = (depth + 1, depth) if lower < upper else (depth, depth + 1)
                stack[below, 0], stack[below, 1], stack[below, 2] = low, middle, lower
                stack[above, 0], stack[above, 1], stack[above, 2] = middle, high, upper
                depth += 2
                continue
            deviance = _bound_deviance(middle, middle, schedule, frequencies, cutoff)
            if deviance <= cutoff and is_hull_pass:
                left, right = min(left, low), max(right, high)
            elif deviance <= cutoff:
                min_deviance, best = deviance, middle
    # Refine with the vertex of the parabola through the best cell and its neighbours.
    before = _bound_deviance(best - resolution, best - resolution, schedule, frequencies, np.inf)
    after = _bound_deviance(best + resolution, best + resolution, schedule, frequencies, np.inf)
    vertex = best + resolution * (before - after) / (2 * (before + after - 2 * min_deviance))
    if left <= vertex <= right and _bound_deviance(vertex, vertex, schedule, frequencies, np.inf) < min_deviance:
        best = vertex
    out[0], out[1], out[2] = best, left, right


@jit_entry_point
def measure_schedule(key: np.uint64, angles: Floats, schedule: Integers, shots: int) -> Floats:
    """Sample the success frequency of each amplitude-amplification circuit at each of `angles`, of shape (n_angles,
    n_circuits). Circuit k makes `schedule[k]` oracle calls.
    """
    frequencies = np.empty((len(angles), len(schedule)))
    for i in range(len(angles)):
        for level in range(len(schedule)):
            stream = derive_key(derive_key(key, np.uint64(i)), np.uint64(level))
            frequencies[i, level] = sample_success_count(stream, angles[i], schedule[level], shots) / shots
    return frequencies


@jit_entry_point
def maximize_likelihood(schedule: Integers, frequencies: Floats, resolution: float, margin: float) -> Floats:
    """Return (most likely angle, low, high) for each row of success `frequencies` measured with `schedule[k]` oracle
    calls in circuit k, to within `resolution`.

    [low, high] is the hull of the angles that lose at most `margin` of log-likelihood per shot.
    """
    estimates, stack = np.empty((len(frequencies), 3)), np.empty((128, 3))
    for i in range(len(frequencies)):
        _search_likelihood(schedule, frequencies[i], resolution, margin, stack, estimates[i])
    return estimates


@jit_internal
def _search_cumulative(cumulative: Floats, threshold: float) -> int:
    """Return the index of the first entry of `cumulative` above `threshold`, or the last index if there is none."""
    low, high = 0, len(cumulative) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if cumulative[middle] > threshold else (middle + 1, high)
    return low


@jit_entry_point
def search_maxima(
    key: np.uint64, values: Floats, cumulative: Floats, n_items: int, budget: float, runs: int
) -> tuple[Integers, int]:
    """Run Durr and Hoyer's maximum finding `runs` times on each row of `values`, with at most `budget` Grover steps a
    run.

    Return each row's best index and the total oracle calls. Each row of `values` descends, and `cumulative` holds the
    cumulative probabilities of its entries in the prepared state.
    """
    best_indices, calls = np.empty(len(values), np.int64), 0
    for row in range(len(values)):
        row_values, row_cumulative = values[row], cumulative[row]
        for run in range(runs):
            stream = derive_key(derive_key(key, np.uint64(row)), np.uint64(run))
            incumbent = _search_cumulative(row_cumulative, draw_uniform(stream, 0))
            counter, used_steps = 1, 0
            step_limit, angle = 1.0, 0.0
            marked_probability = -1.0  # Negative until it is computed for the current incumbent.
            calls += 1
            while True:
                if marked_probability < 0:
                    n_better = incumbent
                    while n_better and row_values[n_better - 1] == row_values[incumbent]:
                        n_better -= 1
                    marked_probability = min(row_cumulative[n_better - 1], 1.0) if n_better else 0.0
                    angle = math.asin(math.sqrt(marked_probability)) / math.pi
                steps = int(draw_uniform(stream, counter) * math.ceil(step_limit))
                used_steps += steps + 1
                if used_steps > budget:
                    break
                calls += 2 * steps + 1
                if marked_probability > 0 and draw_uniform(stream, counter + 1) < _compute_success_probability(
                    angle, 2 * steps + 1
                ):
                    incumbent = _search_cumulative(
                        row_cumulative, draw_uniform(stream, counter + 2) * marked_probability
                    )
                    step_limit, marked_probability = 1.0, -1.0
                else:
                    step_limit = min(1.2 * step_limit, math.sqrt(n_items))
                counter += 3
            if run == 0 or row_values[incumbent] > row_values[best_indices[row]]:
                best_indices[row] = incumbent
    return best_indices, calls
