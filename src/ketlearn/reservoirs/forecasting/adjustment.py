"""Classical adjustments of a series before modelling: a logarithm, cycles, and exogenous variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Mask

_MAX_HARMONIC_COUNT = 26
# With few observed periods, a high harmonic would fit any oscillation of about its wavelength.
_HARMONICS_PER_PERIOD = 2
_MAX_FITTED_STEPS = 50_000
# A logarithm is considered only if the mean of one segment is this many times that of another.
_MIN_LEVEL_RATIO = 1.3
_SEGMENT_COUNT = 8
_MIN_LIKELIHOOD_GAIN = 2
_MAX_EXPONENT = 300


@dataclass(frozen=True, eq=False)
class Adjustment:
    """The classical regression that a fitted forecaster subtracts from its series, and adds back to its forecasts.

    Attributes
    ----------
    knees : array of shape (series,)
        A series is replaced by its logarithm above this value, and by the tangent below it. 0 means no logarithm.
    frequencies : array of shape (harmonics,)
        Of the sines and cosines, in cycles per step.
    coef : array of shape (2 * harmonics + drivers, series)
        The weights of the cosines, the sines and the drivers.
    """

    knees: Floats
    frequencies: Floats
    coef: Floats

    @classmethod
    def identity(cls, n_series: int) -> Adjustment:
        """Make an adjustment that leaves series as they are.

        Parameters
        ----------
        n_series : int
            The number of series.

        Returns
        -------
        Adjustment
            It takes no logarithm, and has no cycles or drivers.
        """
        return cls(np.zeros(n_series), np.zeros(0), np.zeros((0, n_series)))

    @property
    def n_drivers(self) -> int:
        """The number of exogenous variables."""
        return len(self.coef) - 2 * len(self.frequencies)

    def transform(self, values: Floats) -> Floats:
        """Return `values` with the logarithm applied to each series whose entry in `knees` is positive.

        Parameters
        ----------
        values : ndarray of shape (..., n_series)
            Values in the series' own units.

        Returns
        -------
        ndarray of the same shape
            The transformed values.
        """
        knees = np.where(self.knees > 0, self.knees, 1)
        return np.where(self.knees > 0, np.log(np.maximum(values, knees)) + np.minimum(values / knees - 1, 0), values)

    def restore(self, values: Floats) -> Floats:
        """Convert `values` from the scale of `transform` back to the series' own units.

        Parameters
        ----------
        values : ndarray of shape (..., n_series)
            Transformed values.

        Returns
        -------
        ndarray of the same shape
            The values in the series' own units.
        """
        logs = np.log(np.where(self.knees > 0, self.knees, 1))
        exponentials = np.exp(values.clip(logs, _MAX_EXPONENT)) + self.knees * np.minimum(values - logs, 0)
        return np.where(self.knees > 0, exponentials, values)

    def without(self, season: int) -> Adjustment:
        """Return a copy that does not subtract the harmonics of `season`, for a model that fits the season itself.

        Parameters
        ----------
        season : int
            The period, in steps.

        Returns
        -------
        Adjustment
            A copy that does not subtract that season.
        """
        retained_mask = ~np.isclose(self.frequencies * season, np.rint(self.frequencies * season), rtol=0, atol=1e-9)
        return self._select_harmonics(retained_mask)

    def _select_harmonics(self, harmonic_mask: Mask) -> Adjustment:
        """Return a copy with only the harmonics where `harmonic_mask` is true, and all the exogenous variables."""
        rows = np.concatenate([harmonic_mask, harmonic_mask, np.ones(self.n_drivers, bool)])
        return Adjustment(self.knees, self.frequencies[harmonic_mask], self.coef[rows])

    def effects(self, known: Floats, start: float = 0) -> Floats:
        """Compute the effect of the cycles and the exogenous variables at each step.

        Parameters
        ----------
        known : ndarray of shape (n_steps, n_drivers)
            The drivers.
        start : float, default=0
            The step of their first row, counted from the start of training.

        Returns
        -------
        ndarray of shape (n_steps, n_series)
            The regression's value.
        """
        return _build_design_matrix(self.frequencies, known, start) @ self.coef


def _build_design_matrix(frequencies: Floats, known: Floats, start: float) -> Floats:
    """Return the columns of cosines and sines at `frequencies`, then those of `known`, from step `start` on."""
    angles = 2 * np.pi * np.outer(start + np.arange(len(known)), frequencies)
    return np.hstack([np.cos(angles), np.sin(angles), known])


def _has_relative_noise(values: Floats, season: int | None) -> bool:
    """Return whether the changes of `values` have a higher likelihood as ratios than as differences."""
    if values.min() <= 0 or len(values) < 2 * (season or 0) + _SEGMENT_COUNT:
        return False
    levels = [segment.mean() for segment in np.array_split(values, min(_SEGMENT_COUNT, len(values) // (season or 1)))]
    if max(levels) < _MIN_LEVEL_RATIO * min(levels):
        return False

    def compute_log_std(series: Floats) -> float:
        changes = np.diff(series)
        # The mean change at each phase of the season is signal, so subtract it.
        phases = np.arange(len(changes)) % (season or 1)
        residuals = changes - (np.bincount(phases, changes) / np.bincount(phases))[phases]
        return float(np.log(residuals.std() + 1e-12 * np.abs(series).max()))

    logs = np.log(values)
    likelihood_gain = len(values) * (compute_log_std(values) - compute_log_std(logs) - float(logs.mean()))
    return likelihood_gain > _MIN_LIKELIHOOD_GAIN


def _solve_least_squares(design: Floats, values: Floats) -> tuple[Floats, Floats, int]:
    """Solve `design @ coef = values` with normalised columns. Return the coefficients, the residuals and the rank."""
    norms = np.linalg.norm(design, axis=0)
    norms[norms < 1e-9] = np.inf
    coef, _, rank, _ = np.linalg.lstsq(design / norms, values, rcond=1e-9)
    return coef / norms, values - design @ (coef / norms), int(rank)


def _fit_harmonic_regression(
    values: Floats, design: Floats, cycle_harmonics: list[list[NDArray[Any]]], exogenous_columns: NDArray[Any]
) -> Floats:
    """Return the coefficients of `design` for `values`, fitted with a linear trend and AR(1) errors (Cochrane-Orcutt).

    `cycle_harmonics` lists, for each cycle, the two columns of each harmonic. Schwarz's criterion selects how many of
    the first harmonics are used; the others get zero coefficients. `exogenous_columns` are always used.
    """
    n_steps, n_columns = design.shape
    design = np.column_stack([design, np.ones(n_steps), np.linspace(-1, 1, n_steps)])
    autocorrelation, values = 0.0, values - values.mean()
    for _ in range(3):
        coef = _solve_least_squares(
            design[1:] - autocorrelation * design[:-1], values[1:] - autocorrelation * values[:-1]
        )[0]
        residuals = values - design @ coef
        autocorrelation = float(
            np.clip(residuals[1:] @ residuals[:-1] / (residuals[:-1] @ residuals[:-1] + 1e-300), 0, 1)
        )
    # The triangular factor is a sufficient statistic for least squares, so each trial solves a small system.
    whitened = np.column_stack([design, values])
    factor: Any = np.linalg.qr(whitened[1:] - autocorrelation * whitened[:-1], mode="r")

    def fit_harmonic_counts(counts: Sequence[int]) -> tuple[float, Floats]:
        selected = [
            column_pair
            for harmonics, count in zip(cycle_harmonics, counts, strict=True)
            for column_pair in harmonics[:count]
        ]
        columns = np.concatenate([*selected, exogenous_columns, [n_columns, n_columns + 1]]).astype(int)
        coef = np.zeros(n_columns + 2)
        coef[columns], residuals, rank = _solve_least_squares(factor[:, columns], factor[:, -1])
        penalty = np.log(n_steps) * rank * n_steps / max(n_steps - rank - 1, 1e-9)
        return n_steps * np.log(residuals @ residuals + 1e-24 * (values @ values) + 1e-300) + penalty, coef[:n_columns]

    counts = [len(harmonics) for harmonics in cycle_harmonics]
    for k, harmonics in enumerate(cycle_harmonics):
        counts = min(
            ([*counts[:k], n, *counts[k + 1 :]] for n in range(len(harmonics) + 1)),
            key=lambda c: fit_harmonic_counts(c)[0],
        )
    return fit_harmonic_counts(counts)[1]


def fit_adjustment(
    series: Floats, known: Floats, season: int | None, cycles: Sequence[float], may_take_logs: bool
) -> Adjustment:
    """Fit the `Adjustment` of `series` (steps, series), with the exogenous variables `known` (steps, variables).

    `season` and `cycles` are periods, in steps. If `may_take_logs` is true, a series with multiplicative noise is
    log-transformed.
    """
    knees = np.array(
        [column.min() / 2 if may_take_logs and _has_relative_noise(column, season) else 0 for column in series.T]
    )
    periods = [*([season] if season else []), *cycles]
    cycle_frequencies: list[Floats] = []
    for period in periods:  # Skip duplicates: the seventh harmonic of a week is the first of a day.
        max_harmonic = min(period / 2, _MAX_HARMONIC_COUNT, _HARMONICS_PER_PERIOD * len(series) / period)
        harmonics = np.arange(1, int(max_harmonic) + 1) / period
        cycle_frequencies.append(
            harmonics[~np.isin(harmonics.round(12), np.concatenate([[], *cycle_frequencies]).round(12))]
        )
    frequencies = np.concatenate([[], *cycle_frequencies])
    start = max(0, len(series) - _MAX_FITTED_STEPS)
    design = _build_design_matrix(frequencies, known[start:], start)
    if not design.shape[1]:
        return Adjustment(knees, frequencies, np.zeros((0, len(knees))))
    offsets = np.cumsum([0, *map(len, cycle_frequencies)])
    cycle_harmonics = [
        [np.array([k, k + offsets[-1]]) for k in range(*offsets[n : n + 2])] for n in range(len(cycle_frequencies))
    ]
    values = Adjustment(knees, frequencies, design[:0]).transform(series[start:])
    coef = np.column_stack(
        [
            _fit_harmonic_regression(column, design, cycle_harmonics, np.arange(2 * offsets[-1], design.shape[1]))
            for column in values.T
        ]
    )
    used_mask: Any = coef[: 2 * offsets[-1]].reshape(2, offsets[-1], len(knees)).any(axis=(0, 2))
    return Adjustment(knees, frequencies, coef)._select_harmonics(used_mask)
