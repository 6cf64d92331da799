"""The statistical baselines: the mean, naive forecasts, and ETS, Theta and ARIMA as statsmodels fits them."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.signal import lfilter
lazy from statsmodels.tsa.exponential_smoothing.ets import ETSModel
lazy from statsmodels.tsa.forecasting.theta import ThetaModel
lazy from statsmodels.tsa.seasonal import STL
lazy from statsmodels.tsa.statespace import kalman_filter as kalman
lazy from statsmodels.tsa.statespace.sarimax import SARIMAX
lazy from statsmodels.tsa.statespace.tools import diff
lazy from statsmodels.tsa.stattools import kpss

from ketlearn.arrays import Floats, Indices
from ketlearn.errors import suppress_diagnostic_warnings
from ketlearn.reservoirs.forecasting.adjustment import Adjustment
from ketlearn.reservoirs.forecasting.base import Forecaster, select_validation_origins
from ketlearn.reservoirs.forecasting.base_forecasts import (
    compute_ets_forecasts,
    compute_naive_forecasts,
    fit_smoothing,
    get_future_values,
)

_MIN_SEASON_COUNT = 3
_MAX_ARIMA_STEPS = 1000
_MIN_SEASONAL_STRENGTH = 0.64
_ARMA_ORDERS = ((0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2), (3, 1))


class StatisticalForecaster(Forecaster):
    """A univariate model of each series, after the log, cycle and exogenous adjustments of `ReservoirForecaster`."""

    max_season: ClassVar[float] = 24
    """The longest season that the model itself fits. A longer one is removed as sines and cosines."""

    def __init__(
        self, horizon: int | str = "auto", season: int | None = None, cycles: Sequence[float] = (), adjust: bool = True
    ) -> None:
        self.horizon = horizon
        self.season = season
        self.cycles = cycles
        self.adjust = adjust

    @abstractmethod
    def _fit_series(self, values: Floats, season: int | None) -> Any:
        """Fit the 1-D series `values`, with period `season` unless None, and return the state that
        `_forecast_series` takes.
        """

    @abstractmethod
    def _forecast_series(self, fitted: Any, values: Floats, origins: Indices, horizon: int) -> Floats:
        """Return forecasts of shape (origins, horizon) by the state `fitted`, each from `values` up to its origin."""

    def _get_modelled_season(self) -> int | None:
        """Return the seasonal period `season` in steps, or None if this model fits no seasonal component.

        The period must be above 1 and at most `max_season`, and must fit `_MIN_SEASON_COUNT` times in the training
        series.
        """
        longest = min(self.max_season, len(self.series_) / _MIN_SEASON_COUNT)
        return self.season if self.season and 1 < self.season <= longest else None

    def _fit_adjusted(self) -> Any:
        """Fit the model to the adjusted series, which is the series after the log, cycle and exogenous corrections.

        A seasonal period that the model fits itself is first dropped from `adjustment_`, so that it is not fitted
        twice.
        """
        if season := self._get_modelled_season():
            self.adjustment_: Adjustment = self.adjustment_.without(season)
        return super()._fit_adjusted()

    def _fit_model(self, adjusted: Floats) -> tuple[Indices, Floats]:
        """Fit a univariate model to each column of `adjusted`, the series after log, cycle and exogenous corrections.

        Return the validation origins (the step indices that forecasts start from), and the forecast errors of shape
        (origins, leads, series).
        """
        # The optimisers of statsmodels expect values near 1.
        units = np.diff(adjusted, axis=0).std(axis=0)
        self.centres_, self.units_ = adjusted[0], np.where(units > 1e-11 * np.abs(adjusted).max(axis=0), units, 1)
        with suppress_diagnostic_warnings():  # A search that stops early still gives a usable model.
            self.fitted_ = [
                self._fit_series(column, self._get_modelled_season()) for column in self._standardize_series(adjusted).T
            ]
        last_origin = len(adjusted) - self.horizon_ - 1
        origins = select_validation_origins(
            max(last_origin // 10, self._count_warmup_steps(len(adjusted))), last_origin
        )
        return origins, get_future_values(adjusted, origins, self.horizon_) - self._forecast_from_origins(
            adjusted, origins
        )

    def _standardize_series(self, adjusted: Floats) -> Floats:
        """Centre `adjusted` on the first training value, and divide it by the standard deviation of the training
        changes.
        """
        return (adjusted - self.centres_) / self.units_

    def _forecast_from_origins(self, adjusted: Floats, origins: Indices, horizon: int | None = None) -> Floats:
        """Return forecasts of shape (origins, `horizon`, series), starting at each step index in `origins`.

        `adjusted` holds the series after the log, cycle and exogenous corrections, and the forecasts are on that
        scale.
        """
        pairs = zip(self.fitted_, self._standardize_series(adjusted).T, strict=True)
        forecasts = [
            self._forecast_series(fitted, column, origins, horizon or self.horizon_) for fitted, column in pairs
        ]
        return self.centres_ + self.units_ * np.stack(forecasts, axis=2)

    def _forecast_from_end(self, adjusted: Floats, steps: int) -> Floats:
        """Return the forecast of shape (`steps`, series) that follows the last step of `adjusted`.

        `adjusted` holds the series after the log, cycle and exogenous corrections, and the forecast is on that scale.
        """
        return self._forecast_from_origins(adjusted, np.array([len(adjusted) - 1]), steps)[0]

    def _compute_base_errors(self, adjusted: Floats) -> Floats:
        """Return the one-step-ahead forecast errors at each step of `adjusted`, with 0 for the first step.

        `adjusted` holds the series after the log, cycle and exogenous corrections.
        """
        forecasts = self._forecast_from_origins(adjusted, np.arange(len(adjusted)), 1)[:-1, 0]
        return adjusted - np.vstack([adjusted[:1], forecasts])

    def _infer_history_start(self, series: Floats) -> int:
        """Return 0, the offset in steps of the first value of `series` from the first training value.

        Raise ValueError if `series` differs from the training series at any step that both have.
        """
        trained = self.series_.reshape(len(self.series_), -1)
        if not np.array_equal(series[: len(trained)], trained[: len(series)]):
            raise ValueError("A baseline continues only the series that it was fitted to. Fit it to this history.")
        return 0


class NaiveForecaster(StatisticalForecaster):
    """The last value, or the last season, repeated."""

    max_season = 0

    def _fit_series(self, values: Floats, season: int | None) -> int:
        """Return the seasonal period `self.season` in steps, or 1 if there is none. The arguments are unused."""
        return self.season or 1

    def _forecast_series(self, fitted: int, values: Floats, origins: Indices, horizon: int) -> Floats:
        """Return forecasts of shape (origins, `horizon`) that repeat the last seasonal period of `values`.

        `fitted` is the period in steps, and `origins` holds the step indices that the forecasts start from.
        """
        return compute_naive_forecasts(values[:, None], origins, horizon, fitted)[..., 0]


class MeanForecaster(StatisticalForecaster):
    """The mean of the training values, repeated."""

    max_season = 0

    def _fit_series(self, values: Floats, season: int | None) -> float:
        """Return the mean of `values`."""
        return float(values.mean())

    def _forecast_series(self, fitted: float, values: Floats, origins: Indices, horizon: int) -> Floats:
        """Return the mean `fitted` for each of `origins` and each of `horizon` steps."""
        return np.full((len(origins), horizon), fitted)


class SmoothingForecaster(StatisticalForecaster):
    """Exponential smoothing as `ReservoirForecaster` applies it, without the reservoir's correction."""

    max_season = 0

    def _fit_series(self, values: Floats, season: int | None) -> Any:
        """Return exponential smoothing fitted to the 1-D series `values`, with the seasonal period `self.season`."""
        return fit_smoothing(values, self.season)

    def _forecast_series(self, fitted: Any, values: Floats, origins: Indices, horizon: int) -> Floats:
        """Return the forecasts of the `fitted` smoothing from each of `origins`, for `horizon` steps."""
        return fitted.forecasts(values, origins, horizon)


class ETSForecaster(StatisticalForecaster):
    """Exponential smoothing (ETS) with estimated initial states, and trend and seasonality selected by AICc."""

    def _fit_series(self, values: Floats, season: int | None) -> Any:
        """Fit each trend and season option to `values`, and return the options and parameters with the lowest AICc."""
        trends: list[dict[str, Any]] = [{}, {"trend": "add"}, {"trend": "add", "damped_trend": True}]
        seasons = [{}, *([{"seasonal": "add", "seasonal_periods": season}] if season else [])]
        fits = [
            (options, ETSModel(values, **options).fit(disp=False))
            for options in (trend | seasonal for seasonal in seasons for trend in trends)
        ]
        best_options, best = min(fits, key=lambda pair: np.nan_to_num(pair[1].aicc, nan=np.inf))
        return best_options, best.params

    def _forecast_series(self, fitted: Any, values: Floats, origins: Indices, horizon: int) -> Floats:
        """Return ETS forecasts of shape (origins, `horizon`) of `values`, from each step index in `origins`.

        `fitted` holds the options and parameters of the statsmodels `ETSModel`.
        """
        # ETSModel needs two seasons to estimate initial states, although the fitted ones replace them.
        padded = np.pad(values, (0, 2 * (self.season or 5)), mode="edge")
        return compute_ets_forecasts(ETSModel(padded, **fitted[0]), fitted[1], origins, horizon)


class ThetaForecaster(StatisticalForecaster):
    """The Theta method: simple smoothing with half the fitted slope (Hyndman and Billah, 2003)."""

    max_season = np.inf

    def _fit_series(self, values: Floats, season: int | None) -> Any:
        """Fit the Theta model to `values`, and return its slope, smoothing rate and seasonal profile."""
        fit = ThetaModel(values, period=season or 1, deseasonalize=bool(season), method="additive").fit()
        seasonal_profile = np.roll(fit.forecast_components(season or 1)["seasonal"].to_numpy(), len(values))
        return *np.nan_to_num(fit.params[["b0", "alpha"]].to_numpy()), seasonal_profile

    def _forecast_series(self, fitted: Any, values: Floats, origins: Indices, horizon: int) -> Floats:
        """Return forecasts of shape (origins, horizon): the smoothed level, half the trend, and the
        seasonal profile.
        """
        slope, rate, seasonal_profile = fitted
        rate, seasonal = max(rate, 1e-8), np.resize(seasonal_profile, len(values) + horizon)
        deseasonalized = values - seasonal[: len(values)]
        levels = lfilter([rate], [1, rate - 1], deseasonalized, zi=[(1 - rate) * deseasonalized[0]])[0]
        trend_lag = (1 - (1 - rate) ** (origins[:, None] + 1)) / rate
        return (
            levels[origins, None]
            + slope / 2 * (np.arange(horizon) + trend_lag)
            + get_future_values(seasonal, origins, horizon)
        )


class _FittedARIMA(NamedTuple):
    """The orders and parameters of a SARIMAX model, and the linear trend that is subtracted before it."""

    orders: dict[str, tuple[int, ...]]
    parameters: Floats
    mean: float
    slope: float


def _select_difference_orders(values: Floats, season: int | None) -> tuple[int, int]:
    """Return the ordinary and the seasonal differencing order of `values`.

    They follow the tests of Hyndman and Khandakar (2008) and of Wang, Smith and Hyndman (2006).
    """
    is_seasonal = False
    if season:
        decomposition = STL(values, period=season, seasonal=11).fit()
        is_seasonal = (
            decomposition.resid.var()
            < (1 - _MIN_SEASONAL_STRENGTH) * (decomposition.resid + decomposition.seasonal).var()
        )
        values = values[season:] - values[:-season] if is_seasonal else values
    for order in range(2 - is_seasonal):
        lag_count = int(3 * len(values) ** 0.5 / 13)
        if values.std() < 1e-9 or kpss(values, nlags=lag_count, result_object=True).pvalue > 0.05:
            return order, int(is_seasonal)
        values = np.diff(values)
    return 2 - is_seasonal, int(is_seasonal)


class _ARMATrial(NamedTuple):
    """One fitted candidate of the order search. Orders are (AR, MA), and `aicc` is infinite if the fit failed."""

    aicc: float
    order: tuple[int, int]
    seasonal_order: tuple[int, int]
    mean: float
    parameters: Floats


class ARIMAForecaster(StatisticalForecaster):
    """Seasonal ARIMA, with the differences chosen by tests and the orders by Akaike's criterion."""

    max_season = 12

    def _fit_series(self, values: Floats, season: int | None) -> _FittedARIMA:
        """Fit the latest `values`, with a stepwise search of the ARMA orders, the seasonal orders and the mean."""
        recent = values[-_MAX_ARIMA_STEPS:]
        d, seasonal_d = _select_difference_orders(recent, season)
        changes = diff(recent, d, seasonal_d, season or 1)
        means = [changes.mean()] if d + seasonal_d == 0 else [0.0, changes.mean()] if d + seasonal_d == 1 else [0.0]

        def fit_trial(order: tuple[int, int], seasonal_order: tuple[int, int], mean: float) -> _ARMATrial:
            model = SARIMAX(
                changes - mean,
                concentrate_scale=True,
                order=(order[0], 0, order[1]),
                seasonal_order=(seasonal_order[0], 0, seasonal_order[1], season or 0),
            )
            parameter_count = sum(order + seasonal_order) + bool(mean) + 1
            failed = _ARMATrial(np.inf, (0, 0), (0, 0), mean, np.zeros(0))
            try:
                parameters = model.fit(disp=False, return_params=True) if model.k_params else np.zeros(0)
                filtered = model.filter(parameters, return_ssm=True)
            except np.linalg.LinAlgError, IndexError:  # The orders are too high for the series, or degenerate.
                return failed
            # At the boundary of stationarity the filter is unstable, and its likelihood is spuriously high.
            is_stable = (filtered.forecasts_error_cov >= 0.99 * filtered.scale).all() and np.isfinite(filtered.llf)
            if not is_stable:
                return failed
            penalty = 2 * parameter_count * len(changes) / max(len(changes) - parameter_count - 1, 1e-9)
            return _ARMATrial(penalty - 2 * filtered.llf, order, seasonal_order, mean, parameters)

        def select_trial(*trials: _ARMATrial) -> _ARMATrial:
            return min(trials, key=lambda trial: trial.aicc)

        default_order = (0, 1) if seasonal_d else (1, 0) if season else (0, 0)
        best = select_trial(*(fit_trial(order, default_order, means[-1]) for order in _ARMA_ORDERS))
        seasonal_orders = [order for order in ((0, 0), (0, 1), (1, 0), (1, 1)) if season and order != default_order]
        best = select_trial(best, *(fit_trial(best.order, order, best.mean) for order in seasonal_orders))
        best = select_trial(best, *(fit_trial(best.order, best.seasonal_order, mean) for mean in means[:-1]))
        orders = {
            "order": (best.order[0], d, best.order[1]),
            "seasonal_order": (best.seasonal_order[0], seasonal_d, best.seasonal_order[1], season or 0),
        }
        slope = best.mean if d else best.mean / season if season and seasonal_d else 0.0
        return _FittedARIMA(orders, best.parameters, 0.0 if d + seasonal_d else best.mean, slope)

    def _forecast_series(self, fitted: _FittedARIMA, values: Floats, origins: Indices, horizon: int) -> Floats:
        """Return forecasts of shape (origins, horizon), from one Kalman filter pass of `fitted` over `values`."""
        trend = fitted.mean + fitted.slope * np.arange(len(values) + horizon)
        with suppress_diagnostic_warnings():
            model = SARIMAX(values - trend[: len(values)], **fitted.orders)
            memory_flags = kalman.MEMORY_CONSERVE & ~kalman.MEMORY_NO_PREDICTED_MEAN
            filtered = model.filter([*fitted.parameters, 1.0], return_ssm=True, conserve_memory=memory_flags)
        # statsmodels forecasts only from the end, so its states at the origins are advanced here.
        rows = [filtered.design[0, :, 0]]
        for _ in range(horizon - 1):
            rows.append(rows[-1] @ filtered.transition[:, :, 0])
        return filtered.predicted_state[:, origins + 1].T @ np.transpose(rows) + get_future_values(
            trend, origins, horizon
        )
