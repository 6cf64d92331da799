"""Prediction intervals from past errors, rescaled to the level and the recent volatility of a series."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.signal import lfilter
from scipy.stats import t as student

from ketlearn.arrays import Floats, Indices

_DECAY = 0.97
# This fraction of the scale is constant, so that a period of low volatility cannot shrink an interval to zero.
_CONSTANT_FRACTION = 0.15
_POWERS = (0.0, 0.5, 1.0)
_WIDENING = 3.0
# A break is a final window of w one-step errors whose mean square is over 9 + 10 / w times that of all earlier ones:
# 3 standard deviations for a long window, and 4.4 for a single error.
_BREAK_VARIANCE_RATIO = 9.0
_BREAK_SHORT_WINDOW_PENALTY = 10.0
_BREAK_WINDOWS = np.unique(np.geomspace(1, 256, 33).round().astype(int))
_MIN_STEPS_BEFORE_BREAK = 10
_BREAK_DECAY = 0.7
# At that decay, the step size after a break rests on about three errors.
_BREAK_DEGREES_OF_FREEDOM = 3
# This keeps the interval finite at a coverage of 1.
_MAX_BREAK_QUANTILE = 0.9999


def _compute_moving_average(values: Floats, baseline: Floats) -> Floats:
    """Return the exponential moving average of `values` at each step, started from and shrunk towards `baseline`."""
    mean = lfilter([1 - _DECAY], [1, -_DECAY], values, axis=0, zi=_DECAY * baseline[None])[0]
    return (1 - _CONSTANT_FRACTION) * mean + _CONSTANT_FRACTION * baseline


@dataclass(frozen=True, eq=False)
class IntervalScale:
    """A model of how a fitted forecaster's error size varies with the level and volatility of its series.

    Attributes
    ----------
    surprises : array of shape (series,)
        The mean size of a one-step error of the classical anchor, in training. Errors are taken to grow with its
        recent mean. 0 means that they keep their size.
    levels, powers : arrays of shape (series,)
        The mean value in training, and the power of the forecast over the recent level that errors grow with.
    widening : array of shape (horizon, series)
        A factor that allows for quantiles that rest on few independent errors.
    detects_breaks : bool
        Whether intervals have a minimum width after a launch or a level shift.
    """

    surprises: Floats
    levels: Floats
    powers: Floats
    widening: Floats
    detects_breaks: bool = False

    @classmethod
    def steady(cls, horizon: int, n_series: int) -> IntervalScale:
        """Return the scale of errors whose size is constant.

        Parameters
        ----------
        horizon : int
            How many steps ahead.
        n_series : int
            The number of series.

        Returns
        -------
        IntervalScale
            It gives 1 everywhere.
        """
        return cls(np.zeros(n_series), np.zeros(n_series), np.zeros(n_series), np.ones((horizon, n_series)))

    def __call__(self, series: Floats, surprises: Floats, origins: Indices, forecasts: Floats) -> Floats:
        """Estimate the relative size of each forecast's error.

        Parameters
        ----------
        series : ndarray of shape (n_steps, n_series)
            The known values.
        surprises : ndarray of shape (n_steps, n_series)
            The base forecast's one-step errors.
        origins : array-like of int
            The last known step of each forecast, in ascending order.
        forecasts : ndarray of shape (n_origins, horizon, n_series)
            The forecasts.

        Returns
        -------
        ndarray of shape (n_origins, horizon, n_series)
            A factor on the usual error.
        """
        mean_error, level = (np.where(mean > 0, mean, 1) for mean in (self.surprises, self.levels))
        volatility_ratio = np.where(
            self.surprises > 0, _compute_moving_average(np.abs(surprises), mean_error)[origins] / mean_error, 1
        )
        level_ratio = (forecasts.clip(0) + _CONSTANT_FRACTION * level) / _compute_moving_average(series.clip(0), level)[
            origins, None
        ]
        return volatility_ratio[:, None] * level_ratio**self.powers


def fit_interval_scale(
    series: Floats, one_step_errors: Floats, origins: Indices, forecasts: Floats, errors: Floats, follows_level: Floats
) -> tuple[IntervalScale, Floats]:
    """Fit an `IntervalScale` to the `errors` of `forecasts` after `origins`. Return it and the errors divided by it.

    `errors` and `forecasts` have shape (origins, leads, series), and `series` and `one_step_errors` (steps, series).
    `follows_level` marks the series whose errors may scale with their level.
    """
    n_series, horizon = series.shape[1], errors.shape[1]
    scale = replace(
        IntervalScale.steady(horizon, n_series),
        surprises=np.abs(one_step_errors).mean(axis=0),
        levels=series.mean(axis=0),
        detects_breaks=True,
    )

    def compute_negative_log_likelihood(
        power: float,
    ) -> Floats:  # The errors are modelled as Laplace, with a scale for each lead.
        sizes = replace(scale, powers=power * follows_level)(series, one_step_errors, origins, forecasts)
        return np.log(np.abs(errors / sizes).mean(axis=0) + 1e-300).mean(axis=0) + np.log(sizes).mean(axis=(0, 1))

    scale = replace(
        scale,
        powers=np.take(_POWERS, np.argmin([compute_negative_log_likelihood(p) for p in _POWERS], axis=0))
        * follows_level,
    )
    scaled = errors / scale(series, one_step_errors, origins, forecasts)
    # Forecasts from neighbouring origins overlap, and a small sample of them underestimates the error quantiles.
    leads, span = np.arange(1, horizon + 1)[:, None], origins[-1] - origins[0] + 1
    rms_errors = np.sqrt((scaled**2).mean(axis=0)) + 1e-300
    running_max = np.maximum.accumulate(rms_errors)
    # A fitted drift absorbs the mean of past errors, and adds its estimation error to later ones. Both matter more when
    # errors accumulate from lead to lead, as in a random walk.
    accumulation = np.minimum(np.minimum(running_max / running_max[0], leads) ** 2, leads) - 1
    widening = (1 + (_WIDENING * np.sqrt(leads) + accumulation) / span) * running_max / rms_errors
    return replace(scale, widening=widening), scaled


def compute_half_widths(errors: Floats, scale: IntervalScale, coverage: float) -> Floats:
    """Return the (leads, series) half-widths: the split-conformal `coverage` quantile of the scaled `errors`."""
    level = min(1, coverage * (1 + 1 / len(errors)))
    return scale.widening * np.quantile(np.abs(errors), level, axis=0, method="higher")


def _find_break_windows(squared_errors: Floats, origins: Indices) -> Floats:
    """Return the (origins, series) numbers of steps since a break in `squared_errors`, or infinity if there is none.

    The break starts the final window whose mean most exceeds its threshold, a multiple of the earlier mean.
    """
    sums = squared_errors.cumsum(axis=0)
    totals = sums[origins]
    break_windows, max_ratios = np.full(totals.shape, np.inf), np.ones(totals.shape)
    for window in _BREAK_WINDOWS:
        earlier_counts = (origins + 1 - window).clip(1)[:, None]
        earlier_sums = sums[earlier_counts[:, 0] - 1]
        earlier_means = np.maximum(earlier_sums / earlier_counts, 1e-30 * totals + 1e-300)  # It is 0 before a launch.
        thresholds = (_BREAK_VARIANCE_RATIO + _BREAK_SHORT_WINDOW_PENALTY / window) * earlier_means
        ratios = (earlier_counts >= _MIN_STEPS_BEFORE_BREAK) * (totals - earlier_sums) / window / thresholds
        break_windows[ratios > max_ratios] = window
        max_ratios = np.maximum(max_ratios, ratios)
    return break_windows


def compute_break_half_widths(one_step_errors: Floats, origins: Indices, horizon: int, coverage: float) -> Floats:
    """Return the (origins, horizon, series) minimum half-widths at `coverage`, which are 0 unless there is a break.

    Errors from before a break do not calibrate those after it. The half-width is then that of a random walk whose
    steps have the size of the latest `one_step_errors` since the break. These have shape (steps, series).
    """
    squared_errors = one_step_errors**2
    windows = _find_break_windows(squared_errors, origins)
    weighted_sums = lfilter([1 - _BREAK_DECAY], [1, -_BREAK_DECAY], squared_errors, axis=0)[origins]
    step_sizes = np.isfinite(windows) * np.sqrt(weighted_sums / (1 - _BREAK_DECAY**windows))
    quantile = student.ppf(min((1 + coverage) / 2, _MAX_BREAK_QUANTILE), _BREAK_DEGREES_OF_FREEDOM)
    return quantile * step_sizes[:, None] * np.sqrt(np.arange(1, horizon + 1))[:, None]
