"""Rolling-origin forecasts of the same held-out steps, by the quantum reservoir and by classical baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from ketlearn.arrays import Floats, Indices, Mask
from ketlearn.reservoirs import ReservoirForecaster
from ketlearn.reservoirs.forecasting.base import Forecaster
from ketlearn.reservoirs.forecasting.base_forecasts import get_future_values
from ketlearn.runtime.cluster import map_on_cluster
from ketlearn.studies.findings import Progress, hide_progress
from ketlearn.studies.series import statistical
from ketlearn.studies.series.reservoir_baselines import (
    LARGER_NETWORK_FACTOR,
    fit_autoregression,
    fit_echo_state_forecaster,
)
from ketlearn.studies.verdict import QUANTUM, Comparison

LABELS = {
    QUANTUM: "quantum reservoir",
    "last_value": "last value",
    "mean": "training mean",
    "seasonal": "last season",
    "ets": "ETS model",
    "theta": "Theta method",
    "arima": "ARIMA model",
    "without_reservoir": "same model without its reservoir",
    "autoregressive": "linear autoregression",
    "echo_state_network": "echo state network",
    "larger_network": "larger echo state network",
}
STATISTICAL_FORECASTERS: dict[str, Callable[..., Forecaster]] = {
    "ets": statistical.ETSForecaster,
    "theta": statistical.ThetaForecaster,
    "arima": statistical.ARIMAForecaster,
    "without_reservoir": statistical.SmoothingForecaster,
}
# The optimal forecasts of a random walk and of white noise. A series has signal only if a model beats both.
_TRIVIAL_BASELINES = ("last_value", "mean")
_EXTENDED_BASELINE = "larger_network"
_MAX_ORIGIN_COUNT = 2000


def count_training_steps(n_steps: int, horizon: int) -> int:
    """Return how many of `n_steps` are for training. The last quarter, and at least `horizon` steps, are held out."""
    return n_steps - max(n_steps // 4, horizon)


@dataclass(frozen=True)
class ForecastProblem:
    """Time series with common time steps, and the quantum reservoir forecaster to backtest on them."""

    values: Floats
    observed: Mask
    model: ReservoirForecaster
    """Not fitted. Every baseline uses its horizon, season and cycles."""
    known: Floats | None = None

    @property
    def horizon(self) -> int:
        """The number of time steps that each forecast predicts."""
        return int(self.model.horizon)

    @property
    def training_values(self) -> Floats:
        """The leading steps of `values` that are not held out."""
        return self.values[: count_training_steps(len(self.values), self.horizon)]

    @property
    def origins(self) -> Indices:
        """The indices of the steps to forecast from: at most `_MAX_ORIGIN_COUNT`, evenly spaced over the
        held-out part.
        """
        bounds = len(self.training_values) - 1, len(self.values) - self.horizon - 1
        return np.unique(np.linspace(*bounds, _MAX_ORIGIN_COUNT).astype(np.intp))

    @cached_property
    def observed_targets(self) -> Mask:
        """The mask of the forecast values that were observed and not imputed, which are the only values scored.

        Its shape is (forecast origins, lead times, series), where an origin is a step that a forecast starts from.
        """
        return get_future_values(self.observed, self.origins, self.horizon)

    def fit_model(self, name: str, quantum: ReservoirForecaster) -> Forecaster:
        """Return the forecaster called `name`, fitted to the training values.

        `quantum` is the fitted quantum reservoir forecaster, which is returned if `name` is `QUANTUM`. The
        autoregressive and echo state network baselines are refits of `quantum` with a classical reservoir.
        """
        model, seed = self.model, self.model.random_state
        if name in STATISTICAL_FORECASTERS:
            return STATISTICAL_FORECASTERS[name](model.horizon, model.season, model.cycles).fit(
                self.training_values, known=self.known
            )
        if name in ("last_value", "seasonal"):
            season = model.season if name == "seasonal" else None
            return statistical.NaiveForecaster(model.horizon, season, adjust=False).fit(self.training_values)
        if name == "mean":
            return statistical.MeanForecaster(model.horizon, adjust=False).fit(self.training_values)
        if name == "autoregressive":
            return fit_autoregression(quantum)
        return (
            quantum
            if name == QUANTUM
            else fit_echo_state_forecaster(quantum, seed, LARGER_NETWORK_FACTOR if name == _EXTENDED_BASELINE else 1)
        )


class BacktestScore(NamedTuple):
    """One model's backtest errors on one problem."""

    model: Forecaster
    """Not fitted, with the settings that were chosen."""
    uses_exogenous: bool
    losses: Floats
    """(origins, leads): squared errors over each series' held-out variance, summed over the series."""
    covered_count: int
    """The number of observed values inside their prediction intervals."""
    mean_absolute_errors: Floats
    """Each series' mean absolute error."""


def _score_forecaster(problem: ForecastProblem, model: Forecaster, coverage: float) -> BacktestScore:
    """Forecast with the fitted `model` from each origin of `problem`, and score its errors and interval coverage."""
    values, is_observed = problem.values, problem.observed_targets
    uses_exogenous = model.known_ is not None
    known = problem.known if uses_exogenous else None
    forecasts, lower, upper = model.rolling_intervals(values, problem.origins, coverage, known)
    truth, variances = (
        get_future_values(values, problem.origins, problem.horizon),
        values[len(problem.training_values) :].var(axis=0),
    )
    variances = np.where(variances > 0, variances, np.where(values.var(axis=0) > 0, values.var(axis=0), 1))
    errors, rounding = is_observed * (forecasts - truth), 1e-9 * np.sqrt(variances)
    errors[np.abs(errors) < rounding] = 0  # Rounding must not decide between perfect forecasts.
    is_covered = is_observed & (lower - rounding <= truth) & (truth <= upper + rounding)
    mean_absolute_errors = np.abs(errors).sum(axis=(0, 1)) / is_observed.sum(axis=(0, 1)).clip(1)
    return BacktestScore(
        clone(model), uses_exogenous, (errors**2 / variances).sum(axis=2), int(is_covered.sum()), mean_absolute_errors
    )


def _sum_end_aligned(arrays: Sequence[Any]) -> Floats:
    """Return the elementwise sum of `arrays`, each of shape (forecast origins, lead times).

    The arrays may have different numbers of rows, and are aligned at their last rows.
    """
    total = np.zeros((max(map(len, arrays)), arrays[0].shape[1]))
    for array in arrays:
        total[-len(array) :] += array
    return total


@dataclass(frozen=True)
class BacktestResult:
    """The scores of every model on every problem."""

    problems: Sequence[ForecastProblem]
    scores: dict[str, list[BacktestScore]]
    """For each model name, a score for each problem."""

    @cached_property
    def comparison(self) -> Comparison:
        """The comparison of all models, with their errors summed over the problems."""
        losses = {
            name: _sum_end_aligned([score.losses for score in model_scores])
            for name, model_scores in self.scores.items()
        }
        longest = max(self.problems, key=lambda problem: len(problem.values))
        stride = (np.ptp(longest.origins) + 1) / len(longest.origins)
        counts = _sum_end_aligned([problem.observed_targets.sum(axis=2) for problem in self.problems])
        overlap = longest.horizon / stride
        trivial_baseline = min(_TRIVIAL_BASELINES, key=lambda name: losses[name].sum())
        return Comparison.from_forecasts(
            losses, counts, trivial_baseline, int(np.ceil(overlap)), int(len(longest.training_values) / stride)
        )

    def compute_nrmse_by_lead(self, name: str) -> Floats:
        """Return the NRMSE of model `name` at each lead time."""
        losses = sum(score.losses.sum(axis=0) for score in self.scores[name])
        return np.sqrt(losses / self.comparison.truth.sum(axis=0).clip(1))

    def compute_coverage(self, name: str = QUANTUM) -> float:
        """Return the fraction of the held-out values inside the prediction intervals of model `name`."""
        return float(sum(score.covered_count for score in self.scores[name]) / self.comparison.truth.sum())


def run_backtest(
    problems: Sequence[ForecastProblem],
    coverage: float = 0.9,
    progress: Progress = hide_progress,
    names: Sequence[str] | None = None,
) -> BacktestResult:
    """Fit each forecaster on the first three quarters of each of `problems`, and score its forecasts of the remainder.

    Models are not refitted during the test. `names` selects the baselines beside the trivial ones. If it is None, the
    default ones run, and also a larger echo state network if the quantum model wins.
    """
    if not any(problem.observed_targets.any() for problem in problems):
        raise ValueError("The last quarter of the series has no values to test on.")
    fits = map_on_cluster(
        lambda problem: clone(problem.model).fit(problem.training_values, known=problem.known), problems
    )
    quantum_models = [next(fits) for _ in progress(problems, "Fitting the reservoir")]

    def score_task(task: tuple[int, str]) -> BacktestScore:
        index, name = task
        return _score_forecaster(problems[index], problems[index].fit_model(name, quantum_models[index]), coverage)

    def score_models(models: Sequence[str]) -> dict[str, list[BacktestScore]]:
        tasks = [(k, name) for k in range(len(problems)) for name in models]
        results = map_on_cluster(score_task, tasks)
        scores = [next(results) for _ in progress(tasks, "Back-testing each model")]
        return {name: scores[k :: len(models)] for k, name in enumerate(models)}

    excluded_names = {_EXTENDED_BASELINE, *([] if any(problem.model.season for problem in problems) else ["seasonal"])}
    default_names = [name for name in LABELS if name not in excluded_names]
    model_names = default_names if names is None else [QUANTUM, *_TRIVIAL_BASELINES, *names]
    result = BacktestResult(problems, score_models(model_names))
    if names is None and result.comparison.outcome == "quantum":
        return BacktestResult(problems, result.scores | score_models([_EXTENDED_BASELINE]))
    return result
