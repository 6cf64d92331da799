"""Means of discrete random variables, by amplitude estimation or by classical sampling."""

import math
from typing import Any, Protocol

import numpy as np

from ketlearn.amplitude.canonical import (
    AmplitudeOracle,
    PhaseEstimationPlan,
    check_resolvable,
    count_hoeffding_samples,
    count_median_runs,
)
from ketlearn.amplitude.estimation import Estimate
from ketlearn.arrays import Floats
from ketlearn.errors import ResourceError
from ketlearn.runtime.distributions import as_array, as_generator, check_distributions
from ketlearn.validation import check_fraction, check_positive

# NumPy's binomial sampler loses accuracy on larger counts.
_SAMPLES_PER_DRAW = 2**44
_MAX_SAMPLES = 2**58


class MeanEstimator(Protocol):
    """An estimator of row means. Row i takes values[i, k], in [0, upper_bound], with probability weights[i, k]."""

    calls: int
    classical_calls: int

    def estimate_bounded_means(
        self, values: Floats, weights: Floats, upper_bound: float, tolerance: float, failure_probability: float
    ) -> Floats:
        """Estimate the mean of each row of `values`, which lie in [0, `upper_bound`] and have the probabilities
        `weights`, to within `tolerance`, except with `failure_probability`.
        """

    def estimate_means_with_std(
        self,
        values: Floats,
        weights: Floats,
        upper_bound: float,
        std: Floats,
        relative_tolerance: float,
        failure_probability: float,
    ) -> Floats:
        """Estimate the mean of each row of `values`, which have the probabilities `weights`, to within
        `relative_tolerance * std`, where `std` bounds its standard deviation.
        """


def _count_bernstein_samples(
    upper_bound: float, std: Floats, relative_tolerance: float, failure_probability: float
) -> Floats:
    """Return the number of classical samples that estimate each mean in [0, upper_bound] to within `relative_tolerance
    * std`, by Bernstein's inequality.
    """
    return np.ceil(
        (2 + 2 * upper_bound * relative_tolerance / (3 * std))
        * math.log(2 / failure_probability)
        / relative_tolerance**2
    )


class QuantumMeanEstimator(AmplitudeOracle):
    """A `MeanEstimator` that uses amplitude estimation, and also counts the samples of the classical estimator."""

    classical_calls = 0

    def estimate_bounded_means(
        self, values: Floats, weights: Floats, upper_bound: float, tolerance: float, failure_probability: float
    ) -> Floats:
        """Estimate the mean of each row of `values`, which have the probabilities `weights`, to within `tolerance`, by
        amplitude estimation on values / `upper_bound`.
        """
        self.classical_calls += len(values) * count_hoeffding_samples(tolerance / upper_bound, failure_probability)
        return self.estimate_means(np.vecdot(values, weights), 0, upper_bound, tolerance, failure_probability)

    def estimate_means_with_std(
        self,
        values: Floats,
        weights: Floats,
        upper_bound: float,
        std: Floats,
        relative_tolerance: float,
        failure_probability: float,
    ) -> Floats:
        """Estimate the mean of each row of `values`, which have the probabilities `weights`, to within
        `relative_tolerance * std` (Montanaro, 2015).

        The values are centred on a sample median, and split into layers at doubling distances from it.
        """
        self.classical_calls += int(
            _count_bernstein_samples(upper_bound, std, relative_tolerance, failure_probability).sum()
        )
        centre = self._sample_medians(values, weights, count_median_runs(failure_probability / 2, 0.25))
        offsets = (values - centre[:, None]) / std[:, None]
        top_layers = np.maximum(0, np.ceil(np.log2(upper_bound / std))).astype(int)
        shifts = np.empty(len(values))
        for top_layer in np.unique(top_layers).tolist():
            rows = top_layers == top_layer
            shifts[rows] = self._estimate_layered_means(
                offsets[rows], weights[rows], top_layer, relative_tolerance, failure_probability
            )
        return centre + std * shifts

    def _sample_medians(self, values: Floats, weights: Floats, sample_count: int) -> Floats:
        """Return the median of `sample_count` classical draws from each row's `values`, with probabilities `weights`.
        Add the draws to `calls`.
        """
        self.calls += len(values) * sample_count
        order = values.argsort(axis=1)
        counts = self.rng.multinomial(sample_count, np.take_along_axis(weights, order, 1))
        rows = np.arange(len(values))
        return values[rows, order[rows, (counts.cumsum(axis=1) > sample_count // 2).argmax(axis=1)]]

    def _estimate_layered_means(
        self, offsets: Floats, weights: Floats, top_layer: int, relative_tolerance: float, failure_probability: float
    ) -> Floats:
        """Estimate the mean of each row of `offsets`, which lie in [-2^top_layer, 2^top_layer], with one amplitude for
        each sign and power of two.
        """
        # The error on a grid of M outcomes is at most linear * (pi / M) + square * (pi / M)^2.
        linear, square = 2 * math.sqrt(22 * (top_layer + 1)), 2.0 ** (top_layer + 2)
        tolerance = 2 * relative_tolerance / (linear + math.sqrt(linear**2 + 4 * square * relative_tolerance))
        plan = PhaseEstimationPlan.from_tolerance(tolerance, failure_probability / (4 * (top_layer + 1)))
        magnitudes = np.abs(offsets)
        layers = np.minimum(np.ceil(np.log2(np.maximum(magnitudes, 1))).astype(int), top_layer)
        bin_indices = (2 * np.arange(len(offsets))[:, None] + (offsets < 0)) * (top_layer + 1) + layers
        exact = np.bincount(bin_indices.ravel(), (weights * magnitudes).ravel(), 2 * len(offsets) * (top_layer + 1))
        scales = 2.0 ** np.arange(top_layer + 1)
        sums = self.estimate_amplitudes(exact.reshape(-1, 2, top_layer + 1) / scales, plan) @ scales
        return sums[:, 0] - sums[:, 1]


class SampleMeanEstimator:
    """A `MeanEstimator` that draws as many classical samples as Hoeffding's or Bernstein's inequality requires."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.calls = self.classical_calls = 0

    def estimate_bounded_means(
        self, values: Floats, weights: Floats, upper_bound: float, tolerance: float, failure_probability: float
    ) -> Floats:
        """Estimate the mean of each row of `values`, which have the probabilities `weights`, to within `tolerance`,
        with Hoeffding's sample count.
        """
        samples = float(count_hoeffding_samples(tolerance / upper_bound, failure_probability))
        return self._sample_means(values, weights, np.full(len(values), samples))

    def estimate_means_with_std(
        self,
        values: Floats,
        weights: Floats,
        upper_bound: float,
        std: Floats,
        relative_tolerance: float,
        failure_probability: float,
    ) -> Floats:
        """Estimate the mean of each row of `values`, which have the probabilities `weights`, to within
        `relative_tolerance * std`, with Bernstein's sample count.
        """
        return self._sample_means(
            values, weights, _count_bernstein_samples(upper_bound, std, relative_tolerance, failure_probability)
        )

    def _sample_means(self, values: Floats, weights: Floats, samples: Floats) -> Floats:
        """Return the mean of `samples[i]` draws from row i of `values`, which have probabilities `weights`."""
        if samples.max() > _MAX_SAMPLES:
            raise ResourceError(
                f"One mean needs {samples.max():.3g} classical samples, and the limit is {_MAX_SAMPLES:.3g}. "
                "Raise epsilon, or read classical_calls from a quantum method's result."
            )
        self.calls = self.classical_calls = self.calls + int(samples.sum())
        remaining, sums = samples.astype(np.int64), np.zeros(len(values))
        while remaining.any():
            drawn = np.minimum(remaining, _SAMPLES_PER_DRAW)
            sums += np.vecdot(values, self.rng.multinomial(drawn, weights))
            remaining -= drawn
        return sums / samples


def estimate_mean(
    values: Any,
    probabilities: Any = None,
    epsilon: float = 0.01,
    delta: float = 0.05,
    random_state: Any = None,
    *,
    std: float | None = None,
) -> Estimate:
    """Estimate the mean of a random variable to within `epsilon`, except with probability `delta`.

    The algorithm is given the minimum and maximum of `values`. Its oracle calls grow as their range over `epsilon`.

    Parameters
    ----------
    values : array-like of shape (n_values,)
        The values that the variable takes.
    probabilities : array-like of shape (n_values,), optional
        The probability of each value. By default they are equal.
    epsilon : float, default=0.01
        The absolute error allowed, in the units of `values`.
    delta : float, default=0.05
        The probability of a larger error.
    random_state : int, Generator or RandomState, optional
        Seeds the measurements.
    std : float, optional
        An upper bound on the standard deviation. With it, the calls grow as `std` over `epsilon` (Montanaro, 2015).

    Returns
    -------
    Estimate
        The estimated mean, its interval and the oracle calls.

    Examples
    --------
    >>> round(estimate_mean([1, 2, 6], [0.5, 0.25, 0.25], epsilon=1e-3, random_state=0).estimate, 2)
    2.5
    """
    epsilon, delta = check_positive("epsilon", epsilon), check_fraction("delta", delta)
    values = as_array("values", values)
    weights = (
        np.full(values.shape, 1 / values.size) if probabilities is None else as_array("probabilities", probabilities)
    )
    if values.ndim != 1 or weights.shape != values.shape:
        raise ValueError(
            f"values and probabilities must be lists of one length, not of shapes {values.shape} and {weights.shape}."
        )
    weights = check_distributions("probabilities", weights)
    low, span = float(values.min()), float(np.ptp(values))
    if span == 0:
        return Estimate(low, low, low, 0, 0)
    check_resolvable(epsilon / span)
    estimator, distribution = (
        QuantumMeanEstimator(as_generator(random_state)),
        ((values - low)[None], weights[None], span),
    )
    if std is None:
        estimates = estimator.estimate_bounded_means(*distribution, epsilon, delta)
    else:
        actual_std = math.sqrt(weights @ (values - weights @ values) ** 2)
        if check_positive("std", std) < actual_std * (1 - 1e-9):
            raise ValueError(f"std must bound the standard deviation, which is {actual_std:.6g}; it is {std:g}.")
        estimates = estimator.estimate_means_with_std(*distribution, np.array([float(std)]), epsilon / std, delta)
    mean = low + float(estimates[0])
    return Estimate(mean, mean - epsilon, mean + epsilon, estimator.calls, estimator.classical_calls)
