"""Base forecasts that a readout corrects: a repeated value or season, or exponential smoothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from statsmodels.tsa.exponential_smoothing.ets import ETSModel

from ketlearn.arrays import Floats, Indices
from ketlearn.errors import suppress_diagnostic_warnings

_MAX_FITTED_STEPS = 5000
_MIN_SEASON_COUNT = 3
_INITIAL_LEVEL_STEPS = 4
_TRENDS = ("none", "linear", "damped")


def get_future_values(series: NDArray[Any], origins: Indices, horizon: int) -> NDArray[Any]:
    """Return the `horizon` values of `series` after each of the step indices `origins`.

    The result has shape (origins, horizon, series). Past the end of `series`, its last value is repeated.
    """
    return series[np.minimum(origins[:, None] + np.arange(1, horizon + 1), len(series) - 1)]


def compute_naive_forecasts(series: Floats, origins: Indices, horizon: int, lag: int) -> Floats:
    """Return the (origins, horizon, series) forecasts that repeat the last `lag` values, or zeros if `lag` is 0."""
    if not lag:
        return np.zeros((len(origins), horizon, series.shape[1]))
    return series[np.maximum(origins[:, None] + np.arange(horizon) % lag + 1 - lag, 0)]


def compute_differences(series: Floats, lag: int) -> Floats:
    """Return `series[t] - series[max(t - lag, 0)]` for each step t, or `series` itself if `lag` is 0."""
    return series - series[np.maximum(np.arange(len(series)) - lag, 0)] if lag else series


def compute_ets_forecasts(model: Any, parameters: Floats, origins: Indices, horizon: int) -> Floats:
    """Return the (origins, horizon) forecasts of an additive statsmodels `ETSModel` with these `parameters`.

    They are computed from its smoothed states, because statsmodels forecasts only from the end of the series.
    """
    states, leads = np.asarray(model.smooth(parameters, return_raw=True)[1]), np.arange(1, horizon + 1)
    damping = dict(zip(model.param_names, parameters, strict=True)).get("damping_trend", 1.0)
    forecasts = states[origins, :1] + (states[origins, 1:2] if model.has_trend else 0) * np.cumsum(damping**leads)
    if model.has_seasonal:
        steps = origins[:, None] + (leads - 1) % model.seasonal_periods + 1 - model.seasonal_periods
        forecasts += np.where(steps >= 0, states[steps.clip(0), -1], 0)
    return forecasts


@dataclass(frozen=True, eq=False)
class Smoothing:
    """Exponential smoothing of one series, as statsmodels fitted it.

    The level starts at the mean of the first few values, and the seasonal states at zero, so it runs on any stretch
    of the series.

    Attributes
    ----------
    trend : {"none", "linear", "damped"}
    season : int or None
        The period of the seasonal states, if there are any.
    slope : float
        The first value of the trend.
    parameters : array
        The rates of smoothing, and the damping, in the order of statsmodels' `ETSModel`.
    """

    trend: str
    season: int | None
    slope: float
    parameters: Floats

    def model(self, values: Floats) -> Any:
        """Build the statsmodels model of a series, with this trend and season.

        Parameters
        ----------
        values : ndarray of shape (n_steps,)
            The series.

        Returns
        -------
        ETSModel
            It is not fitted.
        """
        trend = {"trend": "add", "damped_trend": self.trend == "damped", "initial_trend": self.slope}
        season = {"seasonal": "add", "seasonal_periods": self.season, "initial_seasonal": np.zeros(self.season or 0)}
        kwargs = (trend if self.trend != "none" else {}) | (season if self.season else {})
        initial_values = values[:_INITIAL_LEVEL_STEPS]
        level = np.mean(initial_values - (self.trend != "none") * self.slope * np.arange(1, len(initial_values) + 1))
        return ETSModel(values, initialization_method="known", initial_level=level, **kwargs)

    def forecasts(self, values: Floats, origins: Indices, horizon: int) -> Floats:
        """Forecast `horizon` steps after each of the step indices `origins`, from `values` up to that step only.

        Parameters
        ----------
        values : ndarray of shape (n_steps,)
            The series.
        origins : ndarray of int
            The last known step of each forecast.
        horizon : int
            How many steps ahead.

        Returns
        -------
        ndarray of shape (n_origins, horizon)
            The forecasts.
        """
        forecasts = compute_ets_forecasts(self.model(values), self.parameters, origins, horizon)
        for k in np.flatnonzero(origins < _INITIAL_LEVEL_STEPS - 1):  # The initial level must not use later values.
            truncated_model = self.model(values[: origins[k] + 1])
            forecasts[k] = compute_ets_forecasts(truncated_model, self.parameters, origins[[k]], horizon)[0]
        return forecasts


def fit_smoothing(values: Floats, season: int | None) -> Smoothing:
    """Fit exponential smoothing to `values`, selecting the trend type and the use of `season` by corrected AIC."""
    values = values[-_MAX_FITTED_STEPS:]
    step_std, slope = np.diff(values).std(), float(np.polyfit(np.arange(len(values)), values, 1)[0])
    if step_std <= 1e-12 * np.abs(values).max():
        return Smoothing("linear", None, slope, np.array([0.5, 0.0]))
    seasons = [None, *([season] if season and 1 < season <= len(values) / _MIN_SEASON_COUNT else [])]

    def fit_candidate(trend: str, season: int | None) -> tuple[float, Smoothing]:
        model = Smoothing(trend, season, slope / step_std, np.zeros(0)).model((values - values[0]) / step_std)
        with suppress_diagnostic_warnings():  # A search that stops early still gives usable rates.
            parameters = np.asarray(model.fit(disp=False, return_params=True))
        errors = (model.endog - model.smooth(parameters, return_raw=True)[0])[_INITIAL_LEVEL_STEPS:]
        parameter_count, error_count = len(parameters) + (trend != "none"), len(errors)
        criterion = error_count * np.log(errors @ errors + 1e-300) + 2 * parameter_count * error_count / max(
            error_count - parameter_count - 1, 1e-9
        )
        return criterion, Smoothing(trend, season, slope, parameters)

    return min((fit_candidate(trend, season) for season in seasons for trend in _TRENDS), key=lambda pair: pair[0])[1]


class BaseForecast(NamedTuple):
    """A base forecast applied to one series."""

    inputs: Floats
    """The (steps, series) residuals of the base forecast, which drive the reservoir."""
    forecasts: Callable[[Indices, int], Floats]
    """A function from origins and a horizon to (origins, horizon, series) forecasts."""


def build_base_forecast(series: Floats, base_model: int | Sequence[Smoothing]) -> BaseForecast:
    """Return the residuals and forecast function of `base_model` on `series`.

    `base_model` is the lag of a naive forecast, or a `Smoothing` for each series.
    """
    if isinstance(base_model, int):
        return BaseForecast(
            compute_differences(series, base_model),
            lambda origins, horizon: compute_naive_forecasts(series, origins, horizon, base_model),
        )

    def compute_forecasts(origins: Indices, horizon: int) -> Floats:
        return np.stack(
            [
                smoothing.forecasts(column, origins, horizon)
                for smoothing, column in zip(base_model, series.T, strict=True)
            ],
            axis=2,
        )

    one_step_forecasts = compute_forecasts(np.arange(len(series) - 1), 1)[:, 0]
    return BaseForecast(series - np.vstack([series[:1], one_step_forecasts]), compute_forecasts)
