"""The base class of forecasters: input validation, classical adjustments and prediction intervals."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from ketlearn.arrays import Floats, Indices
from ketlearn.backends import budgeted
from ketlearn.backends.model_api import track_fit
from ketlearn.reservoirs.base import as_columns
from ketlearn.reservoirs.forecasting.adjustment import fit_adjustment
from ketlearn.reservoirs.forecasting.base_forecasts import compute_differences, get_future_values
from ketlearn.reservoirs.forecasting.intervals import compute_break_half_widths, compute_half_widths, fit_interval_scale
from ketlearn.validation import check_count, check_flag, check_instance, check_number, is_auto

MIN_ORIGIN_COUNT = 10
_DEFAULT_HORIZON = 24
MAX_VALIDATION_ORIGINS = 500


class AdjustedHistory(NamedTuple):
    """A series to forecast from, with its classical adjustments."""

    values: Floats
    """The observed values, of shape (steps, series)."""
    effects: Floats
    """The effects of the cycles and exogenous variables, at the observed steps and the steps to forecast."""
    adjusted: Floats
    """The transformed values, less their effects."""


def select_validation_origins(first_step: int, last_step: int) -> Indices:
    """Return up to `MAX_VALIDATION_ORIGINS` evenly spaced steps from `first_step` to `last_step`, inclusive."""
    return np.unique(np.linspace(first_step, last_step, MAX_VALIDATION_ORIGINS).astype(np.intp))


def _validate_exogenous(known: ArrayLike | None) -> Floats | None:
    """Return a copy of the exogenous variables `known` as a (steps, variables) array, or None if there are none."""
    return None if known is None else check_array(as_columns(known), dtype=np.float64, copy=True, input_name="known")


class Forecaster(BaseEstimator, ABC):
    """A model of series of shape (steps,) or (steps, series), evenly spaced, once they have been adjusted."""

    horizon: int | str
    season: int | None
    cycles: Sequence[float]
    adjust: bool

    @abstractmethod
    def _fit_model(self, adjusted: Floats) -> tuple[Indices, Floats]:
        """Fit the model to `adjusted`, the series without its logarithm, cycles and exogenous effects.

        Return the step indices from which validation forecasts were made, and their (origins, leads, series) errors.
        """

    @abstractmethod
    def _forecast_from_origins(self, adjusted: Floats, origins: Indices) -> Floats:
        """Return the (origins, horizon, series) forecasts after each of the step indices `origins`.

        `adjusted` is the series without its logarithm, cycles and exogenous effects, and so are the forecasts. Each
        forecast uses only the values up to its origin.
        """

    @abstractmethod
    def _forecast_from_end(self, adjusted: Floats, steps: int) -> Floats:
        """Return the (steps, series) forecast after the end of `adjusted`, the series without its classical effects."""

    @abstractmethod
    def _compute_base_errors(self, adjusted: Floats) -> Floats:
        """Return the one-step errors on `adjusted` of the model's classical part, in which breaks are detected."""

    def _count_warmup_steps(self, n_steps: int) -> int:
        """Return the number of initial steps, of a series of `n_steps` values, from which no forecast is trained."""
        return self.season or 1

    def _get_min_history_length(self) -> int:
        """Return the minimum length of a history that the fitted model can forecast from."""
        return 1

    def _compute_one_step_errors(self, adjusted: Floats) -> Floats:
        """Return classical one-step errors on `adjusted`. Interval widths scale with their recent magnitude."""
        return compute_differences(adjusted, 1)

    def fit(self, X: ArrayLike, y: Any = None, known: ArrayLike | None = None) -> Self:
        """Fit the forecaster to a series.

        Parameters
        ----------
        X : array-like of shape (steps,) or (steps, series)
            Evenly spaced values, oldest first.
        y : None
            Ignored.
        known : array of shape (steps + steps ahead,) or (steps + steps ahead, drivers), optional
            Drivers that are known ahead, such as a price or a holiday. Their effect is linear. The rows past the
            end of `X` serve `predict`.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            self._fit_adjustment(X, known)
            return self._fit_adjusted()

    def _fit_adjustment(self, X: ArrayLike, known: ArrayLike | None) -> None:
        """Validate and store the series `X`, and fit `adjustment_`: a logarithm, cycles and the effects of `known`."""
        series = validate_data(self, as_columns(X), dtype=np.float64, copy=True, ensure_min_samples=2)
        default_horizon = max(1, min(_DEFAULT_HORIZON, len(series) // 8))
        self.horizon_ = (
            default_horizon if is_auto(self.horizon) else check_count('horizon ("auto" or a count)', self.horizon)
        )
        season = None if self.season is None else check_count("season", self.season)
        check_instance("cycles", self.cycles, list | tuple | np.ndarray, "a list of periods")
        cycles = [check_number("Each of cycles", period, 2) for period in self.cycles]
        min_length = self._count_warmup_steps(len(series)) + self.horizon_ + MIN_ORIGIN_COUNT
        if len(series) < min_length:
            raise ValueError(
                f"Forecasting {self.horizon_} steps ahead needs at least {min_length} values, but the series has "
                f"{len(series)}. Use a shorter horizon, season or washout."
            )
        adjusts = check_flag("adjust", self.adjust)
        self.series_ = series[:, 0] if np.ndim(X) == 1 else series
        self.known_ = _validate_exogenous(known)
        exogenous = _take_exogenous_rows(self.known_, len(series))
        self.adjustment_ = fit_adjustment(series, exogenous, season if adjusts else None, cycles, adjusts)
        self.is_nonnegative_ = series.min(axis=0) >= 0

    @property
    def adjusted_(self) -> Floats:
        """The training series without its logarithm, cycles and exogenous effects, of shape (steps, series)."""
        return self._adjust_history(None, None, None, 0).adjusted

    def _fit_adjusted(self) -> Self:
        """Fit the model and its prediction intervals to `adjusted_`, the stored series without classical effects."""
        return self._fit_intervals(*self._fit_model(self.adjusted_))

    def _fit_intervals(self, origins: Indices, errors: Floats) -> Self:
        """Fit the widths of the intervals to the validation `errors` after `origins`."""
        past = self._adjust_history(None, None, None, 0)
        forecasts = self._restore_units(
            past, origins, get_future_values(past.adjusted, origins, self.horizon_) - errors
        )
        follows_level = self.is_nonnegative_ & (self.adjustment_.knees == 0)
        self.scale_, self.errors_ = fit_interval_scale(
            past.values, self._compute_one_step_errors(past.adjusted), origins, forecasts, errors, follows_level
        )
        return self

    def _infer_history_start(self, series: Floats) -> int:
        """Return the training step at which `series` begins, up to whole periods of the cycles.

        With only a season, it is the phase that fits `series` best. Raise ValueError if it cannot be inferred.
        """
        adjustment, training_series = self.adjustment_, self.series_.reshape(len(self.series_), -1)
        overlap = min(len(series), len(training_series))
        if not len(adjustment.frequencies) or np.array_equal(series[:overlap], training_series[:overlap]):
            return 0
        if len(self.cycles) or len(series) <= (self.season or 0):
            raise ValueError(
                "This forecaster follows cycles, and cannot tell where in them the history begins. Give start, the "
                "number of steps from the first training value to the first value of the history."
            )
        assert self.season
        values = adjustment.transform(series[: 20 * self.season])
        seasonal_effects = adjustment.effects(np.zeros((len(values) + self.season, adjustment.n_drivers)))
        phases, weights = range(self.season), 1 / (np.diff(values, axis=0).var(axis=0) + 1e-300)
        return min(
            phases, key=lambda k: np.diff(values - seasonal_effects[k : k + len(values)], axis=0).var(axis=0) @ weights
        )

    def _adjust_history(
        self, history: ArrayLike | None, known: ArrayLike | None, start: float | None, forecast_steps: int
    ) -> AdjustedHistory:
        """Validate `history` (None for the training series), and remove its logarithm, cycles and exogenous effects.

        Return the values, the effects and the adjusted series. `known` and `start` are as for `predict`. The effects
        extend `forecast_steps` steps past the end of the history.
        """
        check_is_fitted(self)
        adjustment, exogenous = self.adjustment_, _validate_exogenous(known)
        if history is None:
            series = self.series_.reshape(len(self.series_), -1)
            if known is None:
                exogenous = self.known_
        else:
            min_length = self._get_min_history_length()
            series = validate_data(
                self, as_columns(history), dtype=np.float64, reset=False, ensure_min_samples=min_length
            )
        column_count = 0 if exogenous is None else exogenous.shape[1]
        if column_count != adjustment.n_drivers:
            raise ValueError(
                f"This forecaster was fitted with {adjustment.n_drivers} drivers, but known has {column_count}."
            )
        start = self._infer_history_start(series) if start is None else check_number("start", start)
        effects = adjustment.effects(_take_exogenous_rows(exogenous, len(series) + forecast_steps), start)
        return AdjustedHistory(series, effects, adjustment.transform(series) - effects[: len(series)])

    def _restore_units(self, past: AdjustedHistory, origins: Indices, adjusted: Floats) -> Floats:
        """Convert the forecasts `adjusted`, made after the step indices `origins`, to the series' own units.

        The cycle and exogenous effects in `past` are added back, and any logarithm is undone. A series that has never
        been negative is clipped at zero.
        """
        values = self.adjustment_.restore(adjusted + get_future_values(past.effects, origins, adjusted.shape[1]))
        has_been_negative = np.minimum.accumulate(past.values)[origins, None] < 0
        return np.where(self.is_nonnegative_ & ~has_been_negative, values.clip(0), values)

    def _compute_intervals(
        self, past: AdjustedHistory, origins: Indices, adjusted: Floats, coverage: float
    ) -> tuple[Floats, Floats, Floats]:
        """Return the forecasts, and their lower and upper bounds at `coverage`, in the series' own units.

        `adjusted` has the forecasts after the step indices `origins` of the history `past`, on the scale without a
        logarithm, cycles and exogenous effects.
        """
        forecasts, widths = (
            self._restore_units(past, origins, adjusted),
            compute_half_widths(self.errors_, self.scale_, coverage),
        )
        margins = widths[: adjusted.shape[1]] * self.scale_(
            past.values, self._compute_one_step_errors(past.adjusted), origins, forecasts
        )
        if self.scale_.detects_breaks:
            base_errors = self._compute_base_errors(past.adjusted)
            margins = np.maximum(margins, compute_break_half_widths(base_errors, origins, adjusted.shape[1], coverage))
        lower, upper = (self._restore_units(past, origins, adjusted + sign * margins) for sign in (-1, 1))
        return self._match_input_shape(forecasts), self._match_input_shape(lower), self._match_input_shape(upper)

    def _match_input_shape(self, values: Floats) -> Floats:
        """Return `values` without their series axis if the training series was one-dimensional."""
        return values[..., 0] if self.series_.ndim == 1 else values

    @budgeted
    def predict(
        self, steps: int, history: ArrayLike | None = None, known: ArrayLike | None = None, start: float | None = None
    ) -> Floats:
        """Forecast the next values.

        Parameters
        ----------
        steps : int
            How many, up to a million.
        history : array, optional
            The series to continue. By default, the training series.
        known : array, optional
            The exogenous variables at each step of that series and of the forecast. By default, those given to `fit`.
        start : int, optional
            The steps from the first training value to the first of `history`, which place it in the cycles. It is
            not needed for a history that begins as the training series did, or for a `season` alone.

        Returns
        -------
        ndarray of shape (steps,) or (steps, series)
            The forecast.
        """
        past = self._adjust_history(history, known, start, check_count("steps", steps, limit=1_000_000))
        last = np.array([len(past.values) - 1])
        return self._match_input_shape(
            self._restore_units(past, last, self._forecast_from_end(past.adjusted, steps)[None])[0]
        )

    @budgeted
    def forecast(
        self,
        steps: int,
        coverage: float = 0.9,
        history: ArrayLike | None = None,
        known: ArrayLike | None = None,
        start: float | None = None,
    ) -> tuple[Floats, Floats, Floats]:
        """Return `predict` and `predict_interval` together, from one run of the model.

        Parameters
        ----------
        steps : int
            How many steps ahead, at most `horizon_`.
        coverage : float, default=0.9
            The share of future values that the intervals should hold.
        history : array-like, optional
            The series to continue. By default, the training series.
        known : array-like, optional
            The drivers at each step of that series and of the forecast. By default, those given to `fit`.
        start : int, optional
            The steps from the first training value to the first of that series, as for `predict`.

        Returns
        -------
        forecast, lower, upper : ndarray of shape (steps,) or (steps, series)
            The forecast, and the ends of its interval.
        """
        check_is_fitted(self)
        if check_count("steps", steps) > self.horizon_:
            raise ValueError(f"The back-test reaches {self.horizon_} steps ahead. Fit with horizon={steps}.")
        coverage, past = check_number("coverage", coverage, 0, 1), self._adjust_history(history, known, start, steps)
        last = np.array([len(past.values) - 1])
        forecast, lower, upper = self._compute_intervals(
            past, last, self._forecast_from_end(past.adjusted, steps)[None], coverage
        )
        return forecast[0], lower[0], upper[0]

    def predict_interval(
        self,
        steps: int,
        coverage: float = 0.9,
        history: ArrayLike | None = None,
        known: ArrayLike | None = None,
        start: float | None = None,
    ) -> tuple[Floats, Floats]:
        """Return the bounds of a prediction interval around `predict`, calibrated on the validation errors.

        Parameters
        ----------
        steps : int
            How many steps ahead, at most `horizon_`.
        coverage : float, default=0.9
            The share of future values that the intervals should hold.
        history : array-like, optional
            The series to continue. By default, the training series.
        known : array-like, optional
            The drivers at each step of that series and of the forecast. By default, those given to `fit`.
        start : int, optional
            The steps from the first training value to the first of that series, as for `predict`.

        Returns
        -------
        lower, upper : ndarray of shape (steps,) or (steps, series)
            The ends of the interval at each step.
        """
        return self.forecast(steps, coverage, history, known, start)[1:]

    def margins(self, coverage: float = 0.9) -> Floats:
        """Return half the width of `predict_interval`, at each step up to the horizon.

        Parameters
        ----------
        coverage : float, default=0.9
            The share of future values that the intervals should hold.

        Returns
        -------
        ndarray of shape (horizon,) or (horizon, series)
            The half-widths. An interval need not be symmetric about the forecast.
        """
        check_is_fitted(self)
        lower, upper = self.predict_interval(self.horizon_, coverage)
        return (upper - lower) / 2

    def rolling_forecasts(
        self, series: ArrayLike, origins: ArrayLike, known: ArrayLike | None = None, start: float | None = None
    ) -> Floats:
        """Forecast from many origins at once, each from the values up to it.

        Parameters
        ----------
        series : array-like of shape (steps,) or (steps, series)
            The values to forecast from.
        origins : array-like of int
            The last known step of each forecast, in ascending order.
        known : array-like, optional
            The exogenous variables at each step of that series and of the forecast. By default, those given to `fit`.
        start : int, optional
            The steps from the first training value to the first of that series, as for `predict`.

        Returns
        -------
        ndarray of shape (origins, horizon) or (origins, horizon, series)
            The forecast from each origin.
        """
        return self.rolling_intervals(series, origins, 0, known, start)[0]

    @budgeted
    def rolling_intervals(
        self,
        series: ArrayLike,
        origins: ArrayLike,
        coverage: float = 0.9,
        known: ArrayLike | None = None,
        start: float | None = None,
    ) -> tuple[Floats, Floats, Floats]:
        """Return `rolling_forecasts` with their prediction intervals.

        Parameters
        ----------
        series : array-like of shape (steps,) or (steps, series)
            The values to forecast from.
        origins : array-like of int
            The last known step of each forecast, in ascending order.
        coverage : float, default=0.9
            The share of future values that the intervals should hold.
        known : array-like, optional
            The drivers at each step of that series and of the forecast. By default, those given to `fit`.
        start : int, optional
            The steps from the first training value to the first of that series, as for `predict`.

        Returns
        -------
        forecasts, lower, upper : ndarray of shape (origins, horizon) or (origins, horizon, series)
            The forecast from each origin, and the ends of its interval.
        """
        check_is_fitted(self)
        steps, length = np.asarray(origins), len(as_columns(series))
        is_valid = steps.ndim == 1 and steps.size and steps.dtype.kind in "iu" and (steps[1:] > steps[:-1]).all()
        if not is_valid or steps[0] < 0 or steps[-1] >= length:
            raise ValueError(f"origins must be ascending steps between 0 and {length - 1}.")
        steps, coverage = steps.astype(np.intp), check_number("coverage", coverage, 0, 1)
        past = self._adjust_history(series, known, start, max(0, steps[-1] + 1 + self.horizon_ - length))
        return self._compute_intervals(
            past, steps, self._forecast_from_origins(past.adjusted[: steps[-1] + 1], steps), coverage
        )


def _take_exogenous_rows(known: Floats | None, row_count: int) -> Floats:
    """Return the first `row_count` rows of `known`, or a zero-column array for None. Raise ValueError if too few."""
    if known is not None and len(known) < row_count:
        raise ValueError(
            f"known needs a row for each step of the series and its forecast: {row_count}, not {len(known)}."
        )
    return np.empty((row_count, 0)) if known is None else known[:row_count]
