"""Estimate powers and exponentials of sampled kernel values without the bias of the plug-in estimate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import comb, gammaln, pdtrc, pdtrik, xlogy

from ketlearn.arrays import Floats
from ketlearn.engine.gram import allocate_kernel_matrix, mirror_upper_triangle, split_into_aligned_slices
from ketlearn.runtime.jit import jit_entry_point
from ketlearn.runtime.threads import Workers

# The fraction of the exponential series that may lie above the highest degree that the shots can estimate.
_MAX_SERIES_TAIL = 0.01
_MAX_EXPONENT = 500
# A higher power of a sum has too many terms.
_MAX_EXPANDED_POWER = 16
# The fraction of an exponential series of powers that is truncated.
_SERIES_TOLERANCE = 1e-9
# With a larger variance term in the exponent, an unbiased estimate is near 0 on most draws and huge on a few.
_MAX_LOG_CORRECTION = 1.0
_ROWS_PER_TASK = 64


@jit_entry_point
def _evaluate_falling_factorial_polynomial(frequencies: Floats, shots: int, coefficients: Floats) -> None:
    """Replace each of `frequencies`, in place, by an unbiased estimate of the polynomial sum of c_j p**j.

    Here c is `coefficients`, and a frequency is n / N for n successes of probability p in N = `shots` trials. The
    estimate is the sum of c_j n (n - 1) ... / (N (N - 1) ...), with j factors in each product.
    """
    for i in range(len(frequencies)):
        count, total = frequencies[i] * shots, coefficients[-1]
        for j in range(len(coefficients) - 2, -1, -1):
            total = coefficients[j] + total * (count - j) / (shots - j)
        frequencies[i] = total


@dataclass(frozen=True)
class KernelEstimate:
    """A kernel's measured `values`, with estimators of their powers and exponentials.

    This base class applies each function directly to `values` (the plug-in estimate), which is biased under shot
    noise. Subclasses remove that bias.
    """

    values: Floats

    def estimate_power(self, exponent: int) -> Floats:
        """Estimate each value raised to `exponent`."""
        return self.values**exponent

    def estimate_exponential(self, gamma: float, origin: float) -> Floats:
        """Estimate exp(gamma * (value - origin))."""
        return np.exp(gamma * (self.values - origin))

    def multiply_by(self, factor: float) -> KernelEstimate:
        """Return the estimate of the kernel multiplied by `factor`."""
        return KernelEstimate(factor * self.values)


@dataclass(frozen=True)
class BinomialEstimate(KernelEstimate):
    """Values equal to `offset + slope * frequency`, where frequency is the fraction of successes in `shots` trials."""

    shots: int
    offset: float
    slope: float

    def _estimate_polynomial(self, coefficients: Floats) -> Floats:
        """Return unbiased estimates of sum(coefficients[j] * p**j), where p is each entry's success probability."""
        frequencies = ((self.values - self.offset) / self.slope).ravel()
        _evaluate_falling_factorial_polynomial(frequencies, self.shots, coefficients)
        return frequencies.reshape(self.values.shape)

    def estimate_power(self, exponent: int) -> Floats:
        """Estimate each value raised to `exponent`, without bias if `exponent` is at most `shots`."""
        if not 1 < exponent <= self.shots:
            return super().estimate_power(exponent)
        degrees = np.arange(exponent + 1.0)
        coefficients = comb(exponent, degrees) * self.slope**degrees * self.offset ** (exponent - degrees)
        # With large terms of both signs, rounding would cost more than the bias.
        is_stable = self.offset >= 0 or np.abs(coefficients).sum() < 1e9 * (self.offset + self.slope) ** exponent
        return self._estimate_polynomial(coefficients) if is_stable else super().estimate_power(exponent)

    def estimate_exponential(self, gamma: float, origin: float) -> Floats:
        """Estimate exp(gamma * (value - origin)) for each value, from unbiased estimates of its Taylor series terms.

        If `shots` is too low for the series, or a term would overflow, the function is applied directly to `values`,
        without bias correction.
        """
        rate, min_exponent = gamma * self.slope, gamma * (self.offset - origin)
        if max(rate, rate + min_exponent) > _MAX_EXPONENT or pdtrc(self.shots, rate) > _MAX_SERIES_TAIL:
            return super().estimate_exponential(gamma, origin)
        degrees = np.arange(min(self.shots, int(rate + 10 * math.sqrt(rate) + 15)) + 1.0)
        return self._estimate_polynomial(np.exp(min_exponent + xlogy(degrees, rate) - gammaln(degrees + 1)))

    def multiply_by(self, factor: float) -> KernelEstimate:
        """Return the estimate with `values`, `offset` and `slope` multiplied by `factor`."""
        if not factor:
            return super().multiply_by(factor)
        return BinomialEstimate(factor * self.values, self.shots, factor * self.offset, factor * self.slope)


@dataclass(frozen=True)
class SumEstimate(KernelEstimate):
    """The sum of two kernel estimates, `first` and `second`, whose shot noise is independent.

    Powers and exponentials of the sum expand into products of the two terms' estimates, which adds no bias.
    """

    first: KernelEstimate
    second: KernelEstimate

    @classmethod
    def from_terms(cls, first: KernelEstimate, second: KernelEstimate) -> SumEstimate:
        """Return the estimate of the sum of `first` and `second`."""
        return cls(first.values + second.values, first, second)

    def estimate_power(self, exponent: int) -> Floats:
        """Estimate each value raised to `exponent`, by binomial expansion in the powers of `first` and `second`.

        Above `_MAX_EXPANDED_POWER`, `values` is raised to `exponent` directly, without correction for shot-noise bias.
        """
        if not 1 < exponent <= _MAX_EXPANDED_POWER:
            return super().estimate_power(exponent)
        terms = (
            comb(exponent, j) * self.first.estimate_power(j) * self.second.estimate_power(exponent - j)
            for j in range(exponent + 1)
        )
        return sum(terms, np.zeros_like(self.values))

    def estimate_exponential(self, gamma: float, origin: float) -> Floats:
        """Estimate exp(gamma * (value - origin)) as the product of the estimates for `first` and `second`."""
        max_value = float(self.first.values.max())  # It cancels, and keeps the first factor from overflowing.
        return self.first.estimate_exponential(gamma, max_value) * self.second.estimate_exponential(
            gamma, origin - max_value
        )

    def multiply_by(self, factor: float) -> KernelEstimate:
        """Return the estimate with `first` and `second` multiplied by `factor`."""
        return SumEstimate.from_terms(self.first.multiply_by(factor), self.second.multiply_by(factor))


@dataclass(frozen=True)
class GaussianEstimate(KernelEstimate):
    """Kernel values whose shot noise is approximately Gaussian, since each is a sum of many sampled terms.

    `variances` holds an unbiased estimate of each value's variance. The remaining bias is O(1 / shots**2).
    """

    variances: Floats

    def estimate_power(self, exponent: int) -> Floats:
        """Estimate each value raised to `exponent` by the Hermite polynomial that is unbiased under Gaussian noise."""
        previous, current = np.zeros_like(self.values), np.ones_like(self.values)
        for degree in range(exponent):
            previous, current = current, self.values * current - degree * self.variances * previous
        return current

    def estimate_exponential(self, gamma: float, origin: float) -> Floats:
        """Estimate exp(gamma * (value - origin)), divided by its Gaussian bias of exp(gamma**2 * variance / 2).

        The logarithm of that correction is limited to `_MAX_LOG_CORRECTION`.
        """
        log_correction = (gamma**2 * self.variances / 2).clip(-_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)
        return np.exp(gamma * (self.values - origin) - log_correction)

    def multiply_by(self, factor: float) -> KernelEstimate:
        """Return the estimate with `values` multiplied by `factor`, and `variances` by its square."""
        return GaussianEstimate(factor * self.values, factor**2 * self.variances)


@dataclass(frozen=True)
class PowerSeriesEstimate(KernelEstimate):
    """Kernel values for which `power_estimator(exponent)` returns an unbiased estimate of each integer power.

    The exponential is estimated as the Taylor series of those powers.
    """

    power_estimator: Callable[[int], Floats]

    @classmethod
    def from_powers(cls, estimate_power: Callable[[int], Floats]) -> PowerSeriesEstimate:
        """Return the estimate whose powers are `estimate_power(exponent)`."""
        return cls(estimate_power(1), estimate_power)

    def estimate_power(self, exponent: int) -> Floats:
        """Estimate each value raised to `exponent`, by `power_estimator` if `exponent` exceeds 1."""
        return self.power_estimator(exponent) if exponent > 1 else super().estimate_power(exponent)

    def estimate_exponential(self, gamma: float, origin: float) -> Floats:
        """Estimate exp(gamma * (value - origin)) for each value, as a Taylor series of the estimated powers.

        If a term would overflow, the function is applied directly to `values`, without correction for shot-noise bias.
        """
        max_value = float(np.abs(self.values).max())
        rate = 1 + gamma * max_value
        if rate > _MAX_EXPONENT:
            return super().estimate_exponential(gamma, origin)
        degrees = np.arange(math.ceil(pdtrik(1 - _SERIES_TOLERANCE, rate)) + 1)
        log_coefficients = xlogy(degrees, gamma) - gammaln(degrees + 1) - gamma * origin
        if max(log_coefficients.max(), xlogy(len(degrees), max(max_value, 1))) > _MAX_EXPONENT:
            return super().estimate_exponential(gamma, origin)
        total = np.zeros_like(self.values)
        for degree, coefficient in enumerate(np.exp(log_coefficients)):
            total += coefficient * self.estimate_power(degree)
        return total

    def multiply_by(self, factor: float) -> KernelEstimate:
        """Return the estimate with each power multiplied by the same power of `factor`."""
        return PowerSeriesEstimate(
            factor * self.values, lambda exponent: factor**exponent * self.estimate_power(exponent)
        )


class SampledMeans(NamedTuple):
    """Means over shots, of shape (n_rows, n_components), with their sampling error."""

    means: Floats
    shot_variances: Floats
    """The variance of one shot about each mean."""
    shots: Floats
    """The shot count of each row, or 0 if the row is exact."""


@jit_entry_point
def _fill_deconvolved_gaussian(left: Floats, right: Floats, start: int, out: Floats) -> None:
    """Write the noise-corrected Gaussian kernel between `left` and `right` to `out[:, start:]`.

    Each operand has shape (2, n_components, n_rows): the means times sqrt(gamma), then their variances times gamma.
    """
    squared_distances, widths = np.empty(right.shape[2] - start), np.empty(right.shape[2] - start)
    for i in range(left.shape[2]):
        squared_distances[:], widths[:] = 0.0, 1.0
        for k in range(left.shape[1]):
            value, left_width = left[0, k, i], 1 - left[1, k, i]
            values, variances = right[0, k, start:], right[1, k, start:]
            for j in range(len(squared_distances)):
                width = left_width - variances[j]
                squared_distances[j] += (value - values[j]) ** 2 / width
                widths[j] *= width
        for j in range(len(squared_distances)):
            # A distance of 0 is a measurement paired with itself, as on the diagonal, so the two errors cancel.
            out[i, start + j] = (
                math.exp(-squared_distances[j] / 2) / math.sqrt(widths[j]) if squared_distances[j] else 1.0
            )


def estimate_gaussian_kernel(
    left: SampledMeans, right: SampledMeans | None, gamma: float, workers: Workers, memory_limit_bytes: int
) -> Floats:
    """Estimate exp(-gamma |a - b|^2 / 2) for each row a of `left` and b of `right` (`left` if None), without shot bias.

    Noise of variance v in a difference d widens the Gaussian. The estimator exp(-gamma d^2 / (2 w)) / sqrt(w), with
    w = 1 - gamma v, is narrower by the same amount. Its variance diverges as gamma v approaches 1, so with very few
    shots v is capped, which keeps that variance near the variance of the plug-in estimate.
    """

    def pack_operand(sampled: SampledMeans) -> Floats:
        means, shot_variances, shots = sampled.means.T, sampled.shot_variances.T, sampled.shots
        max_variance = min(0.25, math.sqrt(0.5 / len(means)))
        variances = np.where(
            shots > 1,
            np.minimum(gamma * shot_variances / (shots - 1).clip(1), max_variance * shot_variances.clip(max=1)),
            0,
        )
        return np.array([math.sqrt(gamma) * means, variances], order="C")

    left_operand = pack_operand(left)
    right_operand = left_operand if right is None else pack_operand(right)
    out = allocate_kernel_matrix(left_operand.shape[2], right_operand.shape[2], memory_limit_bytes)

    def fill_rows(rows: slice) -> None:
        _fill_deconvolved_gaussian(
            left_operand[:, :, rows].copy(), right_operand, rows.start if right is None else 0, out[rows]
        )

    workers.map(fill_rows, split_into_aligned_slices(len(out), _ROWS_PER_TASK))
    if right is None:
        mirror_upper_triangle(out, workers)
    return out
