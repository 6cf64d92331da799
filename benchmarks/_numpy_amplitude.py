"""NumPy baselines for the compiled parts of the MDP solver, vectorised wherever the algorithm allows."""

import math
from unittest import mock

import numpy as np
from scipy.special import betainc

from ketlearn.amplitude import canonical, maximum, mdp


def sample_median_outcomes(key, amplitudes, size, run_count):
    """Sample phase estimation one bit at a time, for all `amplitudes` and runs at once, and return the
    median outcomes.
    """
    rng = np.random.default_rng(key)
    phases = np.arcsin(np.sqrt(amplitudes.clip(0, 1)))[:, None] / np.pi
    outcomes = np.zeros((len(amplitudes), run_count))
    for bit in range(size.bit_length() - 1):
        probability_of_one = np.sin(np.pi * ((size >> bit + 1) * phases % 1 - outcomes / 2 ** (bit + 1))) ** 2
        outcomes += (rng.random(outcomes.shape) < probability_of_one) * 2.0**bit
    return np.median(np.minimum(outcomes, size - outcomes), axis=1).astype(np.int64)


def compute_median_distribution(amplitudes, size, run_count):
    outcomes, half = np.arange(size // 2 + 1), (run_count + 1) / 2
    phases = np.arcsin(np.sqrt(amplitudes.clip(0, 1)))[:, None] / np.pi
    run_probabilities = sum(
        (np.sinc(size * x) / np.sinc(x)) ** 2 for x in (outcomes / size - phases, outcomes / size + phases)
    )
    run_probabilities[:, [0, -1]] /= 2
    distribution = np.diff(betainc(half, half, run_probabilities.cumsum(axis=1).clip(0, 1)), prepend=0)
    return np.broadcast_to(outcomes, distribution.shape), distribution


def search_maxima(key, values, cumulative, n_items, budget, run_count):
    rng, best_indices, call_count = np.random.default_rng(key), [], 0
    for ranked, sums in zip(-values, cumulative, strict=True):
        current_indices = sums[:-1].searchsorted(rng.random(run_count))
        iteration_bounds, used_iterations, call_count = np.ones(run_count), np.zeros(run_count), call_count + run_count
        while True:
            steps = (rng.random(run_count) * np.ceil(iteration_bounds)).astype(int)
            used_iterations += steps + 1
            if not (is_active := used_iterations <= budget).any():
                break
            call_count += int((2 * steps + 1) @ is_active)
            better_counts = ranked.searchsorted(ranked[current_indices])
            weight = np.minimum(sums[better_counts - 1], 1) * (better_counts > 0)
            is_improved = is_active & (
                rng.random(run_count) < np.sin((2 * steps + 1) * np.arcsin(np.sqrt(weight))) ** 2
            )
            current_indices = np.where(
                is_improved, sums[:-1].searchsorted(rng.random(run_count) * weight), current_indices
            )
            iteration_bounds = np.where(is_improved, 1, np.minimum(1.2 * iteration_bounds, math.sqrt(n_items)))
        best_indices.append(current_indices.min())
    return np.array(best_indices), call_count


def run_with_numpy_baselines(function):
    """Call `function` with this module's functions in place of the compiled ones."""
    with (
        mock.patch.object(canonical, "sample_median_outcomes", sample_median_outcomes),
        mock.patch.object(mdp, "compute_median_distribution", compute_median_distribution),
        mock.patch.object(maximum, "search_maxima", search_maxima),
    ):
        return function()
