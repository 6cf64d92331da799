"""Canonical amplitude estimation with a median of runs, on which the other algorithms are built."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from ketlearn.amplitude.phase_estimation import sample_median_outcomes
from ketlearn.arrays import Floats, Integers
from ketlearn.errors import ResourceError
from ketlearn.runtime.distributions import draw_key

MAX_GRID_SIZE = 2**46
"""On a larger grid, a float64 amplitude cannot locate the peak between two adjacent outcomes."""
_RUN_FAILURE_PROBABILITY = 1 - 8 / math.pi**2


@lru_cache(maxsize=1024)
def count_median_runs(failure_probability: float, run_failure_probability: float = _RUN_FAILURE_PROBABILITY) -> int:
    """Return the smallest odd number of runs whose median fails with probability at most `failure_probability`, if each
    independent run fails with `run_failure_probability`.
    """
    runs = 1
    while bdtrc(runs // 2, runs, run_failure_probability) > failure_probability:
        runs += 2
    return runs


def check_resolvable(tolerance: float) -> None:
    """Raise ResourceError if float64 cannot simulate amplitude estimation to within `tolerance`."""
    if tolerance < math.pi / MAX_GRID_SIZE:
        raise ResourceError(
            f"The amplitude tolerance {tolerance:.3g} is below the smallest that float64 can simulate, "
            f"{math.pi / MAX_GRID_SIZE:.3g}. Raise epsilon."
        )


def count_hoeffding_samples(tolerance: float, failure_probability: float) -> int:
    """Return the number of classical samples that estimate a mean in [0, 1] to within `tolerance`, except with
    `failure_probability`, by Hoeffding's inequality.
    """
    return math.ceil(math.log(2 / failure_probability) / (2 * tolerance**2))


class PhaseEstimationPlan(NamedTuple):
    """Settings for amplitude estimation: take the median of `runs` phase estimations, each with `size` possible
    outcomes.
    """

    size: int
    runs: int

    @classmethod
    def from_tolerance(cls, tolerance: float, failure_probability: float) -> PhaseEstimationPlan:
        """Return the smallest grid size and run count that estimate an amplitude to within `tolerance`, except with
        `failure_probability`.
        """
        check_resolvable(tolerance)
        return cls(2 ** max(1, math.ceil(math.log2(math.pi / tolerance))), count_median_runs(failure_probability))

    @property
    def calls(self) -> int:
        """The number of oracle calls (state preparations or their inverses) that estimating one amplitude takes."""
        return self.runs * (2 * self.size - 1)

    def decode_amplitudes(self, outcomes: Integers) -> Floats:
        """Convert phase-estimation `outcomes` k to the amplitudes that they estimate, sin^2(pi k / size)."""
        return np.sin(outcomes * (math.pi / self.size)) ** 2


class AmplitudeOracle:
    """Simulated access to exact amplitudes. It returns only measured values, and counts oracle calls in `calls`."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.calls = 0

    def measure_outcomes(self, amplitudes: Floats, plan: PhaseEstimationPlan) -> Integers:
        """Sample the median phase-estimation outcome with the grid size and run count of `plan` for each of
        `amplitudes`, in the same shape.

        The oracle calls that this takes are added to `calls`.
        """
        self.calls += amplitudes.size * plan.calls
        return sample_median_outcomes(draw_key(self.rng), amplitudes.ravel(), *plan).reshape(amplitudes.shape)

    def estimate_amplitudes(self, amplitudes: Floats, plan: PhaseEstimationPlan) -> Floats:
        """Return an amplitude-estimation result for each of the exact `amplitudes`, with the grid size and run count of
        `plan`. The oracle calls are added to `calls`.
        """
        return plan.decode_amplitudes(self.measure_outcomes(amplitudes, plan))

    def estimate_means(
        self, exact_means: Floats, low: float, high: float, tolerance: float, failure_probability: float
    ) -> Floats:
        """Return estimates of `exact_means` of variables in [low, high], each within `tolerance` except with
        `failure_probability`.
        """
        span = high - low
        return low + span * self.estimate_amplitudes(
            (exact_means - low) / span, PhaseEstimationPlan.from_tolerance(tolerance / span, failure_probability)
        )

    def estimate_symmetric_means(
        self, exact_means: Floats, low: float, high: float, tolerance: float, failure_probability: float
    ) -> Floats:
        """Apply `estimate_means` to the upper triangle of the symmetric matrix `exact_means`, and return the full
        matrix.
        """
        rows, columns = np.triu_indices(len(exact_means))
        estimates = np.empty_like(exact_means)
        estimates[rows, columns] = estimates[columns, rows] = self.estimate_means(
            exact_means[rows, columns], low, high, tolerance, failure_probability
        )
        return estimates
