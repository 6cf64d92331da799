"""Time-series forecasting with a reservoir."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats, Indices
from ketlearn.backends import Backend, Plan
from ketlearn.backends.capabilities import get_exact_backend, get_shot_count
from ketlearn.backends.model_api import TieTolerance, check_cost, track_fit
from ketlearn.reservoirs.base import Reservoir
from ketlearn.reservoirs.device_candidates import SCORED_STEPS, has_open_settings, request_series, select_reservoir
from ketlearn.reservoirs.forecasting.base import MAX_VALIDATION_ORIGINS, Forecaster, select_validation_origins
from ketlearn.reservoirs.forecasting.base_forecasts import (
    Smoothing,
    build_base_forecast,
    compute_differences,
    fit_smoothing,
    get_future_values,
)
from ketlearn.reservoirs.forecasting.loop import (
    estimate_drift_rates,
    fit_closed_loop,
    forecast_closed_loop,
    forecast_closed_loop_from_origins,
    make_range_function,
)
from ketlearn.reservoirs.input_scaling import (
    ScaledReservoir,
    advance_state,
    build_scaled_reservoir,
    get_planned_backend,
)
from ketlearn.reservoirs.readout import GuardedReadout, TimeOrderedRidge
from ketlearn.reservoirs.regressor import resolve_washout
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count, is_auto

SMOOTHING = "smoothing"
# At this input gain the reservoir is nearly linear, which suits noisy series and values outside the training range.
_LOW_GAIN = 0.05
# A closed loop is tried if the one-step squared error is below this fraction of the naive forecast's.
_MAX_LOOP_ERROR_RATIO = 0.3
_MIN_LOOP_STEPS = 200
_ERROR_TOLERANCE = 1e-12
_RELATIVE_ROUNDING_ERROR = 1e-11
# With n independent errors, a model must beat smoothing by this constant over sqrt(n), in log error ratio.
_SELECTION_PENALTY = 2.0
# At this evidence, the readout's correction to smoothing gets a weight of one half.
_HALF_WEIGHT_EVIDENCE = 2.0

BaseForecastSpec = int | str
"""A base forecast: the lag of a naive forecast, or `SMOOTHING`."""


class _ForecasterTrial(NamedTuple):
    """One trained and validated configuration of the forecaster."""

    error: float
    """The mean squared validation error, relative to each series' variance."""
    base_spec: BaseForecastSpec
    gain: float
    reservoir: ScaledReservoir
    refit_readout: Callable[[], GuardedReadout]
    origins: Indices
    errors: Floats
    is_loop: bool = False


class ForecasterSelection(NamedTuple):
    """The result of model selection: the one forecaster configuration to train on the model's backend."""

    base_spec: BaseForecastSpec
    gain: float
    is_loop: bool = False
    reservoir: ScaledReservoir | None = None
    """None if it is still to be built for `base_spec` and `gain`."""
    trial: _ForecasterTrial | None = None
    """The result of training, if selection already ran on the model's backend."""


class ReservoirForecaster(Forecaster):
    """Forecast evenly spaced series, of shape (steps,) or (steps, series), with a reservoir.

    The model is a hybrid. Classical steps remove a logarithm, cycles and exogenous variables, and give a simple base
    forecast. A readout of the reservoir for each step ahead then corrects the base forecast. On a series that is
    nearly free of noise, a closed loop replaces both if it validates better: one readout gives the next value, which
    is fed back.

    Parameters
    ----------
    reservoir : "auto" or Reservoir, default="auto"
        "auto" is `diverse_ensemble()`, for which validation selects an input gain of 1 or 0.05.
    horizon : "auto" or int, default="auto"
        Steps ahead that are validated, and so get an interval. "auto" is 24, or an eighth of a short series.
    season : int, optional
        The period of a known cycle, in steps.
    difference : "auto", "smoothing" or int, default="auto"
        The base forecast. With a count, the reservoir models the change over that many steps, or with 0 the values
        themselves. With "smoothing", it models the errors of exponential smoothing. "auto" validates 0, 1, `season`
        and "smoothing".
    washout : int or "auto", default="auto"
        The first steps, which drive the reservoir but do not train the readout.
    alpha : float or "auto", default="auto"
        The readout's ridge penalty. "auto" chooses it by validation on later steps.
    backend : Backend, optional
        Where the chosen model runs. By default, on the reservoir's own backend.
    random_state : int, RandomState, Generator or None, default=0
        Draws the default reservoir.
    cycles : list of float, default=()
        Further periods, in steps, such as 365.25 for the year in a daily series. Each gets sines and cosines.
    adjust : bool, default=True
        Whether to take a logarithm where noise grows with the level, take out the season's mean shape, and let
        "auto" try smoothing. Without these, a forecast is the reservoir's alone, added to a repeated value.

    Attributes
    ----------
    series_, known_ : arrays
        The training series and its exogenous variables, which a saved model therefore contains.
    horizon_ : int
        The steps ahead that were validated.
    adjustment_ : Adjustment
        The logarithm, cycles and exogenous effects that were removed.
    difference_ : int or "smoothing"
        The selected base forecast.
    is_loop_ : bool
        Whether forecasts come from the closed loop.
    plan_ : Plan or None
        As for `ReservoirRegressor`.
    errors_ : array of shape (origins, horizon, series)
        Adjusted truth minus forecast in validation, over the size that `scale_` expects.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> wave = np.sin(0.3 * np.arange(505))
    >>> np.allclose(ReservoirForecaster().fit(wave[:500]).predict(5), wave[500:], atol=1e-3)
    True
    """

    def __init__(
        self,
        reservoir: Reservoir | str = "auto",
        horizon: int | str = "auto",
        season: int | None = None,
        difference: int | str = "auto",
        washout: int | str = "auto",
        alpha: float | str = "auto",
        backend: Backend | None = None,
        random_state: Any = 0,
        cycles: Sequence[float] = (),
        adjust: bool = True,
    ) -> None:
        self.reservoir = reservoir
        self.horizon = horizon
        self.season = season
        self.difference = difference
        self.washout = washout
        self.alpha = alpha
        self.backend = backend
        self.random_state = random_state
        self.cycles = cycles
        self.adjust = adjust

    def _list_base_specs(self) -> list[BaseForecastSpec]:
        """Return the candidate base forecasts, which the reservoir's readout corrects, that `difference` allows.

        Each is `SMOOTHING` for exponential smoothing, or an integer lag: the forecast repeats the value that many
        steps earlier, or is zero for lag 0.
        """
        if is_auto(self.difference):
            return [*sorted({0, 1, int(self.season or 0)}), *([SMOOTHING] if self.adjust else [])]
        if isinstance(self.difference, str) and self.difference == SMOOTHING:
            return [SMOOTHING]
        return [check_count('difference ("auto", "smoothing" or a count)', self.difference, 0)]

    def _get_base_model(self, base_spec: BaseForecastSpec) -> int | list[Smoothing]:
        """Return `base_spec` if it is the lag of a naive forecast, or else each series' exponential smoothing model."""
        return base_spec if isinstance(base_spec, int) else self.smoothing_

    def _count_warmup_steps(self, n_steps: int) -> int:
        """Return how many initial steps of a series of `n_steps` are excluded from training.

        That is the washout (the reservoir's initial transient), or the longest naive forecast's lag if greater.
        """
        lags = [base_spec for base_spec in self._list_base_specs() if isinstance(base_spec, int)]
        return max([resolve_washout(self.washout, n_steps), *lags])

    def _get_min_history_length(self) -> int:
        """Return the fewest past values that a forecast requires: the selected naive forecast's lag, and at least 1."""
        return max(1, self.difference_) if isinstance(self.difference_, int) else 1

    def _compute_one_step_errors(self, adjusted: Floats) -> Floats:
        """Return the one-step errors of the selected base forecast (naive or exponential smoothing) on `adjusted`.

        `adjusted` is the series without its logarithm, cycles and exogenous effects. A selected lag of 0, which
        forecasts zeros, is replaced by lag 1.
        """
        return build_base_forecast(adjusted, self._get_base_model(self.difference_ or 1)).inputs

    def _compute_base_errors(self, adjusted: Floats) -> Floats:
        """Return the one-step errors of the base forecast (naive or exponential smoothing) on `adjusted`.

        `adjusted` is the series without its logarithm, cycles and exogenous effects. If the selected lag
        `difference_` is 0, the forecast is the median of the adjusted training series.
        """
        if self.difference_ == 0:
            return adjusted - np.median(self.adjusted_, axis=0)
        return self._compute_one_step_errors(adjusted)

    def _build_scaled_reservoir(self, inputs: Floats, gain: float) -> ScaledReservoir:
        """Return the reservoir with an affine input scaling that is fitted to `inputs` and multiplied by `gain`.

        A column whose variation is only rounding error is treated as constant, so that the error is not amplified.
        """
        magnitude = np.abs(self.adjustment_.transform(self.series_.reshape(len(self.series_), -1))).max(axis=0)
        is_constant = inputs.std(axis=0) <= _RELATIVE_ROUNDING_ERROR * magnitude
        return build_scaled_reservoir(self.reservoir, np.where(is_constant, 0, inputs), gain, self.random_state)

    def _train_direct(
        self, series: Floats, base_spec: BaseForecastSpec, gain: float, backend: Any, reservoir: Any = None
    ) -> _ForecasterTrial:
        """Train and validate one linear readout per step ahead, which corrects a base forecast of `series`.

        `base_spec` is the lag of a naive base forecast, or `SMOOTHING` for exponential smoothing. The reservoir runs
        on `backend`. If `reservoir` is None, one is built with its input scaling multiplied by `gain`. Return the
        configuration with its validation errors.
        """
        horizon = self.horizon_
        inputs, forecast_base = build_base_forecast(series, self._get_base_model(base_spec))
        ridge = TimeOrderedRidge(self.washout_, len(series) - horizon)
        reservoir = reservoir or self._build_scaled_reservoir(
            inputs[base_spec if isinstance(base_spec, int) else 1 :], gain
        )
        tested_origins = select_validation_origins(ridge.blocks[1].start, ridge.blocks[-1].stop - 1)
        feature_chunks = []

        def compute_targets(origins: Indices) -> Floats:
            return (get_future_values(series, origins, horizon) - forecast_base(origins, horizon)).reshape(
                len(origins), -1
            )

        for first_step, features in reservoir.stream(backend, inputs[: len(series) - horizon], self.washout_):
            origins = np.arange(first_step, first_step + len(features))
            ridge.add_rows(first_step, features, compute_targets(origins))
            feature_chunks.append(features[np.isin(origins, tested_origins)])
        validation = ridge.select_penalties(self.alpha)
        tested_targets, features = compute_targets(tested_origins), np.vstack(feature_chunks)
        corrections, correction_weights = np.empty_like(tested_targets), np.ones(series.shape[1])
        for block, block_readout in zip(ridge.blocks[1:], validation.block_readouts, strict=True):
            block_mask = (block.start <= tested_origins) & (tested_origins < block.stop)
            corrections[block_mask] = block_readout(features[block_mask])
        tested_targets, corrections = (
            array.reshape(len(tested_origins), horizon, -1) for array in (tested_targets, corrections)
        )
        if base_spec == SMOOTHING and is_auto(self.alpha):
            # Shrink the correction: smoothing is accurate already, and a short validation underestimates the error of
            # the penalty that it selected.
            base_error, corrected_error = (
                (residuals**2).mean(axis=(0, 1)) + 1e-300
                for residuals in (tested_targets, tested_targets - corrections)
            )
            evidence = (
                np.maximum(
                    np.log(base_error / corrected_error) * np.sqrt(self._estimate_independent_count(tested_origins)),
                    0.1,
                )
                ** 2
            )
            correction_weights = evidence / (evidence + _HALF_WEIGHT_EVIDENCE**2)

        def refit_readout() -> GuardedReadout:
            coef, intercept, limits = validation.refit()
            output_weights = np.tile(correction_weights, horizon)
            return GuardedReadout(coef * output_weights[:, None], intercept * output_weights, limits * output_weights)

        errors = tested_targets - correction_weights * corrections
        return _ForecasterTrial(
            _compute_relative_error(errors, series), base_spec, gain, reservoir, refit_readout, tested_origins, errors
        )

    def _train_closed_loop(self, series: Floats, gain: float, backend: Any) -> _ForecasterTrial:
        """Train and validate a one-step readout of `series` whose forecasts are fed back as the reservoir's inputs.

        The reservoir runs on `backend`, with its input scaling multiplied by `gain`. Return the configuration with
        its validation errors.
        """
        reservoir = self._build_scaled_reservoir(series, gain)
        readout, origins, errors = fit_closed_loop(reservoir, backend, series, self.washout_, self.horizon_, self.alpha)
        return _ForecasterTrial(
            _compute_relative_error(errors, series), 0, gain, reservoir, readout, origins, errors, is_loop=True
        )

    def _estimate_independent_count(self, origins: Indices) -> float:
        """Estimate how many independent errors the overlapping forecasts from the step indices `origins` contain."""
        return float(2 * (origins[-1] - origins[0] + 1) / (self.horizon_ + 1))

    def _search_configurations(
        self, series: Floats, configurations: list[tuple[BaseForecastSpec, float]], may_loop: bool, backend: Any
    ) -> _ForecasterTrial:
        """Train each of `configurations` on `series` with `backend`, and return the result that validates best.

        A configuration is a base forecast (a naive lag or `SMOOTHING`) and a factor on the input scaling. Naive lags
        are penalised relative to smoothing. If `may_loop` is true and the one-step error is small, a closed-loop
        model, which feeds its forecasts back as inputs, is also a candidate.
        """

        def compute_penalized_error(trial: _ForecasterTrial) -> float:
            n_independent = self._estimate_independent_count(trial.origins)
            # With lag 0, errors are independent only once the series has moved to other values.
            if trial.base_spec == 0:
                n_independent = max(min(n_independent, 1), n_independent * _compute_mixing_ratio(series, self.horizon_))
            penalty = 0 if trial.base_spec == SMOOTHING else _SELECTION_PENALTY / np.sqrt(n_independent)
            return float(trial.error * np.exp(penalty))

        best = min(
            (self._train_direct(series, *configuration, backend) for configuration in configurations),
            key=compute_penalized_error,
        )
        naive_error = _compute_relative_error(compute_differences(series, 1), series)
        if not may_loop or _compute_relative_error(best.errors[:, 0], series) >= _MAX_LOOP_ERROR_RATIO * naive_error:
            return best
        loop_trial = self._train_closed_loop(series, 1.0, backend)
        direct_error = _compute_relative_error(
            best.errors[best.origins >= min(loop_trial.origins[0], best.origins[-1])], series
        )
        return loop_trial if loop_trial.error < direct_error + _ERROR_TOLERANCE else best

    def _make_tie_tolerance(self, series: Floats) -> TieTolerance:
        """Return the `TieTolerance`, which decides when two validation errors on `series` count as equal."""
        blocks = TimeOrderedRidge(self.washout_, len(series) - self.horizon_).blocks
        independent_count = self._estimate_independent_count(np.array([blocks[1].start, blocks[-1].stop - 1]))
        scored_fraction = len(self._get_scored_steps(series)) / len(series)
        return TieTolerance(
            independent_count * scored_fraction, _compute_relative_error(compute_differences(series, 1), series)
        )

    def _get_scored_steps(self, series: Floats) -> Floats:
        """Return the final part of `series`, on which candidate reservoirs for a quantum device are compared.

        Its length is at most `SCORED_STEPS`, or the washout plus ten horizons if that is greater.
        """
        return series[-max(SCORED_STEPS, self.washout_ + 10 * self.horizon_) :]

    def _select_reservoir(self, series: Floats, exact_trial: _ForecasterTrial) -> tuple[ScaledReservoir, Plan | None]:
        """Return the reservoir to run on the quantum device for `series`, and a `Plan`, or None if nothing is "auto".

        The `Plan` holds the shots and the window (the past steps replayed in each circuit). `exact_trial` is the best
        configuration in exact simulation, whose base forecast and input gain are kept.
        """

        def compute_loss(reservoir: ScaledReservoir, backend: Any) -> float:
            return self._train_direct(
                self._get_scored_steps(series), exact_trial.base_spec, exact_trial.gain, backend, reservoir
            ).error

        inputs = build_base_forecast(series, self._get_base_model(exact_trial.base_spec)).inputs[
            : len(series) - self.horizon_
        ]
        make_requests = partial(request_series, inputs, self.washout_)
        tolerance = self._make_tie_tolerance(series)
        return select_reservoir(self, exact_trial.reservoir, inputs, make_requests, compute_loss, tolerance)

    def _fit_adjustment(self, X: ArrayLike, known: ArrayLike | None) -> None:
        """Validate and store the series `X`, and fit its logarithm, cycles and effects of the exogenous `known`.

        The exponential smoothing models of any earlier fit are discarded.
        """
        super()._fit_adjustment(X, known)
        self.smoothing_: Any = None

    def _fit_model(self, adjusted: Floats) -> tuple[Indices, Floats]:
        """Select a forecaster configuration, check its hardware cost, and train it on the series `adjusted`.

        `adjusted` has its logarithm, cycles and exogenous effects removed. Return the step indices from which
        validation forecasts were made, and the errors, of shape (origins, steps ahead, series).
        """
        selection = self._select_model(adjusted)
        check_cost(self._train_selection, adjusted, selection)
        return self._measure_and_solve(adjusted, selection)

    def _select_model(self, adjusted: Floats) -> ForecasterSelection:
        """Select and return the base forecast, input gain and reservoir for the series `adjusted`.

        `adjusted` has its logarithm, cycles and exogenous effects removed. Set `washout_`, `smoothing_` and `plan_`
        (the device's shots and window). Candidates run in local simulation, never on the quantum device.
        """
        check_random_state(self.random_state)
        base_specs, self.washout_ = self._list_base_specs(), self._count_warmup_steps(len(adjusted))
        if SMOOTHING in base_specs and self.smoothing_ is None:
            self.smoothing_ = [fit_smoothing(column, self.season) for column in adjusted.T]
        backend = getattr(self.reservoir, "backend", None) if self.backend is None else self.backend
        # With shots, skip the low input gain and the closed loop: their signal is below the shot noise. A user-supplied
        # reservoir always uses gain 1.
        is_exact = not get_shot_count(backend)
        gains = [1.0, _LOW_GAIN] if is_exact and isinstance(self.reservoir, str) else [1.0]
        may_loop = is_exact and 0 in base_specs and len(adjusted) - self.washout_ - self.horizon_ >= _MIN_LOOP_STEPS
        configurations = [(base_spec, gain) for gain in gains for base_spec in base_specs]
        self.plan_ = None
        if len(configurations) == 1 and not may_loop and not has_open_settings(self, backend):
            return ForecasterSelection(*configurations[0])
        search_backend = None if backend is None else get_exact_backend(backend)
        best = self._search_configurations(adjusted, configurations, may_loop, search_backend)
        if search_backend is backend:
            return ForecasterSelection(best.base_spec, best.gain, best.is_loop, best.reservoir, best)
        if best.is_loop:
            return ForecasterSelection(best.base_spec, best.gain, is_loop=True)
        reservoir, self.plan_ = self._select_reservoir(adjusted, best)
        return ForecasterSelection(best.base_spec, best.gain, reservoir=reservoir)

    def _train_selection(self, adjusted: Floats, selection: ForecasterSelection) -> _ForecasterTrial:
        """Train the configuration `selection` on the series `adjusted`, and return it with its validation errors.

        The reservoir runs on the model's backend, unless `selection.trial` already holds the result.
        """
        if selection.trial is not None:
            return selection.trial
        backend = get_planned_backend(self)
        if selection.is_loop:
            return self._train_closed_loop(adjusted, selection.gain, backend)
        return self._train_direct(adjusted, selection.base_spec, selection.gain, backend, selection.reservoir)

    def _measure_and_solve(self, adjusted: Floats, selection: ForecasterSelection) -> tuple[Indices, Floats]:
        """Run the reservoir of `selection` on the series `adjusted`, fit its readout, and set the fitted attributes.

        Return the step indices from which validation forecasts were made, and the errors, of shape (origins, steps
        ahead, series). With exponential smoothing, rescaled errors from the training steps come first.
        """
        best = self._train_selection(adjusted, selection)
        self.validation_error_ = best.error
        self.difference_ = best.base_spec
        self.is_loop_ = best.is_loop
        self.reservoir_ = best.reservoir
        self.readout_ = best.refit_readout()
        self.drift_ = estimate_drift_rates(adjusted)
        return (
            self._prepend_training_errors(adjusted, best)
            if best.base_spec == SMOOTHING
            else (best.origins, best.errors)
        )

    def _prepend_training_errors(self, series: Floats, trial: _ForecasterTrial) -> tuple[Indices, Floats]:
        """Return the forecast origins (step indices) and errors of `trial`, extended back into the training steps.

        The added errors are those of exponential smoothing on `series`, rescaled to the size of `trial.errors`.
        Smoothing has too few parameters to overfit, so its in-sample errors can calibrate prediction intervals too.
        """
        first_origin, horizon = max(self.washout_, trial.origins[-1] + 1 - MAX_VALIDATION_ORIGINS), self.horizon_
        origins = np.concatenate([np.arange(first_origin, trial.origins[0]), trial.origins])
        smoothing_errors = get_future_values(series, origins, horizon) - build_base_forecast(
            series, self.smoothing_
        ).forecasts(origins, horizon)
        training_errors, validation_errors = np.split(smoothing_errors, [len(origins) - len(trial.origins)])
        error_ratio = np.sqrt((trial.errors**2).mean(axis=0) / ((validation_errors**2).mean(axis=0) + 1e-300))
        return origins, np.concatenate([error_ratio * training_errors, trial.errors])

    def refitted(self, reservoir: Reservoir | str, difference: int | str = "auto") -> Self:
        """Return a copy of this forecaster that is fitted to the same series with another `reservoir`.

        The fitted logarithm, cycles and exogenous effects are reused.

        Parameters
        ----------
        reservoir : Reservoir or "auto"
            The other reservoir.
        difference : "auto", "smoothing" or int, default="auto"
            The base forecast, as for the constructor.

        Returns
        -------
        ReservoirForecaster
            A new model. This one is unchanged.
        """
        check_is_fitted(self)
        model = copy(self).set_params(reservoir=reservoir, difference=difference)
        with track_fit(model):
            return model._fit_adjusted()

    def _forecast_from_origins(self, adjusted: Floats, origins: Indices) -> Floats:
        """Return the (origins, horizon, series) forecasts after each of the step indices `origins`.

        `adjusted` is the series without its logarithm, cycles and exogenous effects, and so are the forecasts. Each
        forecast uses only the values up to its origin.
        """
        if self.is_loop_:
            get_range = make_range_function(self.adjusted_, self.drift_)
            return forecast_closed_loop_from_origins(
                self.reservoir_, get_planned_backend(self), self.readout_, adjusted, origins, self.horizon_, get_range
            )
        inputs, forecast_base = build_base_forecast(adjusted, self._get_base_model(self.difference_))
        corrections = [
            self.readout_(features[origins[(start <= origins) & (origins < start + len(features))] - start])
            for start, features in self.reservoir_.stream(get_planned_backend(self), inputs, int(origins[0]))
        ]
        return forecast_base(origins, self.horizon_) + np.vstack(corrections).reshape(len(origins), self.horizon_, -1)

    def _forecast_from_end(self, adjusted: Floats, steps: int) -> Floats:
        """Return the (steps, series) forecast of the `steps` values after the end of the series `adjusted`.

        `adjusted` and the forecast have the logarithm, cycles and exogenous effects removed. More than `horizon_`
        steps ahead, forecasts are fed back as inputs; with an exponential smoothing base forecast, the readout's last
        correction is repeated instead.
        """
        horizon, lag = self.horizon_, self.difference_
        history_length = len(adjusted)
        drive = self.reservoir_.drive(get_planned_backend(self))
        inputs, forecast_base = build_base_forecast(adjusted, self._get_base_model(lag))
        state = advance_state(drive, inputs[None, :-1], self.reservoir_.settled(drive))
        features, state = drive(inputs[None, -1:], state)
        if self.is_loop_:
            return forecast_closed_loop(
                drive, self.readout_, features[:, 0], state, steps, make_range_function(self.adjusted_, self.drift_)
            )[0]
        correction = self.readout_(features[0]).reshape(horizon, -1)
        if isinstance(lag, str):  # Smoothing extrapolates any number of steps; the last correction is repeated.
            return (
                forecast_base(np.array([history_length - 1]), steps)[0]
                + correction[np.arange(steps).clip(max=horizon - 1)]
            )
        get_range = make_range_function(np.vstack([self.adjusted_, adjusted]), self.drift_)
        input_range = inputs.min(0), inputs.max(0)
        extended = np.vstack([adjusted, np.empty((steps + horizon, adjusted.shape[1]))])
        leads = np.arange(horizon) + 1
        extended[history_length : history_length + horizon] = (
            forecast_base(np.array([history_length - 1]), horizon)[0] + correction
        )
        for start in range(history_length + horizon, history_length + steps, horizon):
            # Clip the fed-back inputs to their observed range, outside which the forecast would diverge.
            window = extended[start - horizon - lag : start]
            inputs, forecast_base = build_base_forecast(window, lag)
            inputs = inputs[None, lag:].clip(*input_range)
            features, state = drive(inputs[:, -1:], advance_state(drive, inputs[:, :-1], state))
            forecast = forecast_base(np.array([len(window) - 1]), horizon)[0] + self.readout_(features[0]).reshape(
                horizon, -1
            )
            extended[start : start + horizon] = forecast.clip(*get_range(start - history_length + leads[:, None]))
        return extended[history_length : history_length + steps]


def _compute_relative_error(errors: Floats, series: Floats) -> float:
    """Return the mean square of `errors`, relative to the variance of each column of `series`."""
    variances = series.var(axis=0)
    return float(np.mean(errors**2 / np.where(variances > 0, variances, 1)))


def _compute_mixing_ratio(series: Floats, horizon: int) -> float:
    """Return how completely `series` decorrelates within `horizon` steps, from 0 to 1.

    The ratio is the largest mean squared change over up to `horizon` steps, divided by twice the variance and
    capped at 1. It is 1 for white noise, and near 0 for a trend or a random walk.
    """
    leads = np.unique(np.geomspace(1, horizon, 8).round().astype(int))
    return min(1.0, max(_compute_relative_error(series[lead:] - series[:-lead], series) for lead in leads) / 2)
