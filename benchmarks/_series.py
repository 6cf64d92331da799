"""Generated series of ten families, as dated tables."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from ketlearn.datasets import mackey_glass

# The frequency, the season length, the minimum and maximum step counts, and the horizons.
CALENDARS = (
    ("MS", 12, 90, 300, (3, 6, 12)),
    ("D", 7, 200, 900, (7, 14)),
    ("QS", 4, 60, 140, (2, 4)),
    ("h", 24, 600, 1500, (12, 24)),
)


def generate_seasonal_pattern(rng, n_steps, season):
    """Return a pattern of period `season` with a standard deviation of 1."""
    angles = 2 * np.pi * np.arange(n_steps) / season
    wave = sum(rng.normal() / k * np.sin(k * angles + rng.uniform(0, 7)) for k in (1, 2, 3))
    return wave / wave.std()


def generate_ar1_noise(rng, n_steps, autocorrelation):
    return lfilter([1], [1, -autocorrelation], rng.normal(size=n_steps))


def generate_walk(rng, n_steps, season):
    return (rng.normal(size=n_steps) + rng.normal(0, 0.1)).cumsum()


def generate_seasonal_trend(rng, n_steps, season):
    line = 100 + rng.uniform(0, 30) * np.arange(n_steps) / n_steps
    return (
        line
        + rng.uniform(1, 6) * generate_seasonal_pattern(rng, n_steps, season)
        + generate_ar1_noise(rng, n_steps, rng.uniform(0, 0.8))
    )


def generate_growth(rng, n_steps, season):
    logs = rng.uniform(1, 3) * np.arange(n_steps) / n_steps + 0.02 * generate_ar1_noise(
        rng, n_steps, rng.choice([0.3, 0.9, 1])
    )
    return 100 * np.exp(logs + rng.uniform(0, 0.15) * generate_seasonal_pattern(rng, n_steps, season))


def generate_counts(rng, n_steps, season):
    logs = (
        rng.uniform(0.5, 3)
        + 0.4 * generate_seasonal_pattern(rng, n_steps, season)
        + 0.1 * generate_ar1_noise(rng, n_steps, 0.9)
    )
    return rng.poisson(np.exp(logs)).astype(float)


def generate_drifting_season(rng, n_steps, season):
    changes = lfilter(np.convolve([1, -0.4], [1, *[0] * (season - 1), -0.6]), [1, -1], rng.normal(size=n_steps))
    return lfilter([1], [1, *[0] * (season - 1), -1], changes) + 5 * generate_seasonal_pattern(rng, n_steps, season)


def generate_cycle(rng, n_steps, season):
    radius, angle = rng.uniform(0.7, 0.97), rng.uniform(0.2, 1)
    return lfilter([1], [1, -2 * radius * np.cos(angle), radius**2], rng.normal(size=n_steps))


def generate_stochastic_volatility(rng, n_steps, season):
    return lfilter([1], [1, -0.7], np.exp(0.12 * generate_ar1_noise(rng, n_steps, 0.98)) * rng.standard_t(5, n_steps))


def generate_level_shifts(rng, n_steps, season):
    jumps = (rng.uniform(size=n_steps) < 4 / n_steps) * rng.normal(0, 4, n_steps)
    return jumps.cumsum() + generate_seasonal_pattern(rng, n_steps, season) + rng.normal(size=n_steps)


def generate_smooth_trend(rng, n_steps, season):
    return (
        0.05 * generate_ar1_noise(rng, n_steps, 0.98).cumsum()
        + 2 * generate_seasonal_pattern(rng, n_steps, season)
        + rng.normal(size=n_steps)
    )


def generate_chaos(rng, n_steps, season):
    return mackey_glass(3 * n_steps, random_state=int(rng.integers(10**6)))[::3] + rng.normal(0, 0.01, n_steps)


GENERATORS = (
    generate_walk,
    generate_seasonal_trend,
    generate_growth,
    generate_counts,
    generate_drifting_season,
    generate_cycle,
    generate_stochastic_volatility,
    generate_level_shifts,
    generate_smooth_trend,
    generate_chaos,
)


def generate_launch(rng, n_steps, break_step):
    """Return counts that are 0 before `break_step`, and whose mean then rises to a plateau in 1 to 12 steps."""
    progress = ((np.arange(n_steps) + 1 - break_step) / rng.integers(1, 13)).clip(0, 1)
    return rng.poisson(rng.uniform(5, 50) * progress).astype(float)


def generate_level_shift(rng, n_steps, break_step):
    """Return AR(1) noise whose level moves by 4 to 15 innovation standard deviations at `break_step`."""
    shift = rng.choice([-1, 1]) * rng.uniform(4, 15)
    return 100 + shift * (np.arange(n_steps) >= break_step) + generate_ar1_noise(rng, n_steps, rng.uniform(0, 0.7))


def generate_series_case(seed):
    """Return the family name, a table with the columns date and y, and a horizon."""
    rng, generate_values = np.random.default_rng(seed), GENERATORS[seed % len(GENERATORS)]
    frequency, season, min_steps, max_steps, horizons = CALENDARS[rng.choice(4, p=[0.45, 0.3, 0.1, 0.15])]
    n_steps = int(rng.integers(min_steps, max_steps))
    dates = pd.date_range("1980-01-01", periods=n_steps, freq=frequency)
    return (
        generate_values.__name__.removeprefix("generate_"),
        pd.DataFrame({"date": dates, "y": generate_values(rng, n_steps, season)}),
        int(rng.choice(horizons)),
    )
