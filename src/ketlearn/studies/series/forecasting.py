"""The forecasting study, which implements `ketlearn.forecast` and its command."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import clone

from ketlearn.backends import Cost
from ketlearn.backends.model_api import (
    LossTarget,
    check_cost,
    count_request_cost,
    get_max_error,
    limit_budget_fraction,
    record_simulations,
    track_device_call,
    track_fit,
)
from ketlearn.datasets.io.series import Data, Series, SeriesDataset, read_dataset
from ketlearn.progress import show_progress_if_interactive
from ketlearn.report.input_protection import collect_input_paths
from ketlearn.reservoirs import Panel, ReservoirForecaster
from ketlearn.reservoirs.device_candidates import request_series
from ketlearn.reservoirs.forecasting.base import MIN_ORIGIN_COUNT
from ketlearn.runtime.cluster import map_on_cluster
from ketlearn.studies.findings import Findings, Progress
from ketlearn.studies.hardware import Hardware, ReportPart
from ketlearn.studies.hardware.series_recommendation import recommend_reservoir_model, select_plan
from ketlearn.studies.result import Result
from ketlearn.studies.series import forecast_report as report
from ketlearn.studies.series.backtest import (
    LABELS,
    BacktestResult,
    BacktestScore,
    ForecastProblem,
    count_training_steps,
    run_backtest,
)
from ketlearn.studies.series.forecast_files import build_forecast_table, check_future_exogenous, store_read_options
from ketlearn.studies.verdict import QUANTUM, Verdict
from ketlearn.validation import check_count, check_fraction, check_instance

_MIN_SEASON_COUNT = 3
_MIN_CYCLE_COUNT = 1.45


def _is_long_enough(series: Series, horizon: int, season: int | None) -> bool:
    """Return whether the training part of `series` has enough steps to backtest forecasts of `horizon` steps.

    It needs a warm-up (a tenth of it, at most 100 steps) or one `season` if that is longer, plus `horizon`, plus
    `MIN_ORIGIN_COUNT` steps to forecast from.
    """
    n_train = count_training_steps(len(series.values), horizon)
    return n_train >= max(min(100, n_train // 10), season or 1) + horizon + MIN_ORIGIN_COUNT


def build_forecast_problem(series: Series, horizon: int, season: int | None = None, seed: int = 0) -> ForecastProblem:
    """Return the `ForecastProblem` of `series`. The seasonal period `season` is inferred if None; 1 disables all
    cycles.

    Calendar periods that are too long for the training data are omitted.
    """
    n_train, calendar_season = count_training_steps(len(series.values), horizon), series.time_grid.season
    cycles = [period for period in series.time_grid.cycles if _MIN_CYCLE_COUNT * period <= n_train and season != 1]
    if (
        season is None
        and calendar_season
        and _MIN_SEASON_COUNT * calendar_season <= n_train
        and _is_long_enough(series, horizon, calendar_season)
    ):
        season = calendar_season
    model = ReservoirForecaster(
        horizon=horizon, season=None if season == 1 else season, random_state=seed, cycles=cycles
    )
    return ForecastProblem(series.values.to_numpy(), series.observed, model, series.known)


def _drop_short_series(dataset: SeriesDataset, horizon: int, season: int | None) -> SeriesDataset:
    """Return `dataset` with the series too short to backtest moved to `unusable`. Raise ValueError if none remains."""
    usable = {key: series for key, series in dataset.series.items() if _is_long_enough(series, horizon, season)}
    if not usable:
        longest = max(len(series.values) for series in dataset.series.values())
        subject = "longest series" if dataset.id else "series"
        season_text = f" with a season of {season:,}" if season else ""
        raise ValueError(
            f"The {subject} has {longest:,} steps, too few to train on and then test {horizon:,} ahead{season_text}. "
            "Use a shorter --horizon, or more data."
        )
    return dataset._replace(
        series=usable, unusable=[*dataset.unusable, *(key for key in dataset.series if key not in usable)]
    )


def _refit_on_full_series(scores: Sequence[BacktestScore], dataset: SeriesDataset) -> list[Any]:
    """Return the backtested model of each of `scores`, fitted to all steps of the matching series of `dataset`."""

    def fit_series(pair: tuple[BacktestScore, Series]) -> Any:
        score, series = pair
        return clone(score.model).fit(series.values, known=series.known if score.uses_exogenous else None)

    return list(map_on_cluster(fit_series, list(zip(scores, dataset.series.values(), strict=True))))


def _combine_models(models: list[Any], dataset: SeriesDataset) -> Any:
    """Return a `Panel` of `models` if `dataset` has an id column, and otherwise the only model."""
    return Panel(list(dataset.series), models) if dataset.id else models[0]


def _measure_and_forecast(
    models: list[Any], selections: list[Any], dataset: SeriesDataset, coverage: float
) -> pd.DataFrame:
    """Finish fitting the forecasters `models` on their backend, and return their forecast table for `dataset`.

    `selections` holds the configuration that each model has already selected. Its reservoir outputs are measured, and
    then the readout and the prediction intervals are fitted. The table's intervals have the probability `coverage`.
    """
    for model, selection in zip(models, selections, strict=True):
        with track_fit(model):
            model._fit_intervals(*model._measure_and_solve(model.adjusted_, selection))
    return build_forecast_table(models, dataset, coverage)


def _fit_and_forecast(models: list[Any], dataset: SeriesDataset, coverage: float) -> pd.DataFrame:
    """Fit each of `models` to its series in `dataset` on its backend, and return their forecast table.

    The prediction intervals have the probability `coverage`. The device budget is divided by series length, and
    the total cost is checked before any device job is submitted.
    """
    total_steps = sum(len(series.values) for series in dataset.series.values())
    with track_device_call("forecast", models):
        selections = []
        for model, series in zip(models, dataset.series.values(), strict=True):
            backend = model.backend
            model.backend = limit_budget_fraction(backend, len(series.values) / total_steps)
            model._fit_adjustment(series.values, series.known)
            selections.append(model._select_model(model.adjusted_))
            model.backend = backend
        check_cost(_measure_and_forecast, models, selections, dataset, coverage)
        return _measure_and_forecast(models, selections, dataset, coverage)


def _count_costs(models: Sequence[ReservoirForecaster], hardware: Hardware) -> dict[str, Cost]:
    """Return the device cost of training and of one forecast, each summed over `models`."""

    def count_step_cost(model: ReservoirForecaster, start: int, stop: int) -> Cost:
        inputs = model.adjusted_[:stop]
        device = hardware.with_plan(model.plan_).target_device
        return count_request_cost(device, partial(request_series, inputs, start, model.reservoir_))

    return {
        "training": sum((count_step_cost(model, model.washout_, -model.horizon_) for model in models), Cost()),
        "one forecast": sum((count_step_cost(model, 0, 1) for model in models), Cost()),
    }


def _fit_final_models(
    backtest_result: BacktestResult, dataset: SeriesDataset, coverage: float, hardware: Hardware
) -> tuple[list[Any], pd.DataFrame, ReportPart, ReportPart]:
    """Fit the quantum models to all steps, on the backend of `hardware`.

    Return the models, their forecast table, and the report parts on their simulation and on their cost.
    """

    def compute_validation_nrmse(models: list[Any]) -> float:
        return float(sum(model.validation_error_ for model in models) / len(models)) ** 0.5

    models = exact_models = _refit_on_full_series(backtest_result.scores[QUANTUM], dataset)
    if hardware.backend is None:
        table = build_forecast_table(models, dataset, coverage)
        score_check = simulation_error = None
    else:
        models = [clone(forecaster).set_params(backend=hardware.backend) for forecaster in exact_models]
        with record_simulations() as records:
            table = _fit_and_forecast(models, dataset, coverage)
        simulation_error = get_max_error(records)
        score_check = "NRMSE in validation", compute_validation_nrmse(models), compute_validation_nrmse(exact_models)
    step_counts = [len(forecaster.series_) for forecaster in models]
    # The longest series represents all of them, with its fraction of the budget.
    longest_index = step_counts.index(max(step_counts))
    step_fraction = max(step_counts) / sum(step_counts)
    plan = select_plan(
        models[longest_index],
        lambda forecaster: forecaster.refitted("auto", forecaster.difference_),
        hardware,
        step_fraction,
    )
    reference = exact_models[longest_index]
    target = LossTarget(reference.validation_error_, reference._make_tie_tolerance(reference.adjusted_))
    recommendation = recommend_reservoir_model(models[longest_index], plan, "NRMSE", math.sqrt, target, step_fraction)
    costs = _count_costs(models, hardware)
    simulation = report.describe_simulation(simulation_error, hardware)
    description = hardware.with_plan(models[longest_index].plan_).describe_costs(
        costs, score_check, recommendation=recommendation, has_signal=backtest_result.comparison.has_signal()
    )
    return models, table, simulation, description


def _build_findings(
    name: str | None,
    dataset: SeriesDataset,
    backtest_result: BacktestResult,
    coverage: float,
    hardware: Hardware,
    read_options: dict[str, Any],
) -> Findings:
    """Fit the final models, and return the findings of `backtest_result` with their forecasts.

    `name` is the data file's name, or None. `read_options` is stored on each model, so that `predict` reads files
    alike.
    """
    comparison, all_series = backtest_result.comparison, list(dataset.series.values())
    verdict = Verdict(comparison, LABELS, "forecast")
    best_baseline = comparison.select_best_model()
    columns = list(all_series[0].values)
    models, table, simulation, costs = _fit_final_models(backtest_result, dataset, coverage, hardware)
    for model, series in zip(models, all_series, strict=True):
        store_read_options(model, series, read_options, coverage)
    classical = build_forecast_table(
        _refit_on_full_series(backtest_result.scores[best_baseline], dataset), dataset, coverage
    )
    errors = report.describe_errors(backtest_result, columns, coverage)
    baseline_note = (
        f"The forecast of the {LABELS[best_baseline]}, the best classical model, is in {report.CLASSICAL_FILE}."
    )
    return Findings(
        title=f"Forecasting {', '.join(columns)}" + (f" from {name}" if name else ""),
        headline=verdict.headline,
        verdict=[
            verdict.describe_evidence(),
            f"{errors} {baseline_note}",
            report.describe_hybrid_model(models, dataset),
            report.describe_data(name or "The table", dataset),
            *filter(None, [simulation.sentence]),
            costs.sentence,
        ],
        sections=[
            verdict.build_scores_section(report.METHOD_TEXT),
            report.build_forecast_section(dataset, table, classical, best_baseline, coverage),
            *([report.build_lead_time_section(backtest_result)] if models[0].horizon_ > 1 else []),
            *costs.sections,
        ],
        summary={
            **verdict.to_summary(errors),
            "task": "forecasting",
            "n_rows": sum(len(series.values) for series in all_series),
            "n_features": len(columns),
            "by_step": {
                model: backtest_result.compute_nrmse_by_lead(model).tolist() for model in backtest_result.scores
            },
            "n_origins": len(comparison.truth),
            "columns": columns,
            "id": dataset.id,
            "n_series": len(all_series),
            "left_out": dataset.unusable,
            "known": list(dataset.exogenous),
            "horizon": models[0].horizon_,
            "spacing": all_series[0].time_grid.spacing,
            "season": models[0].season,
            "cycles": list(models[0].cycles),
            "difference": models[0].difference_,
            "coverage": coverage,
            "held_out_coverage": backtest_result.compute_coverage(),
            "notes": report.collect_notes(dataset),
            "seed": models[0].random_state,
            **simulation.summary,
            **costs.summary,
        },
        model=_combine_models(models, dataset),
        tables={"forecast.csv": table, report.CLASSICAL_FILE: classical},
        baselines=lambda: {
            k: _combine_models(_refit_on_full_series(backtest_result.scores[k], dataset), dataset)
            for k in comparison.baselines
        },
    )


def forecast(
    data: Data,
    column: str | Sequence[str],
    horizon: int,
    *,
    id: str | None = None,
    known: str | Sequence[str] = (),
    backend: Any = None,
    date: str | None = None,
    season: int | None = None,
    coverage: float = 0.9,
    day_first: bool | None = None,
    average_duplicates: bool = False,
    missing: str = "auto",
    ignore_dates: bool = False,
    decimal: str | None = None,
    sheet: str | None = None,
    price: str | Sequence[str] = (),
    device_time: float | str | None = None,
    random_state: int = 0,
    progress: Progress = show_progress_if_interactive,
) -> Result:
    """Forecast a series with a quantum reservoir, and back-test it beside classical models.

    Parameters
    ----------
    data : DataFrame, pyarrow.Table or path
        A row for each time. The times may be a column or the index; without any, the rows are the steps.
    column : str or list of str
        What to forecast. Several columns are forecast together.
    horizon : int
        How many steps ahead.
    id : str, optional
        For a table in long format, the column that names each row's series. Each series gets its own model.
    known : str or list of str, default=()
        Exogenous variables that are known ahead, such as a price or a holiday. The table must give them for the steps
        to forecast, in rows that leave `column` empty.
    backend : backend or name, optional
        Where the final model runs. The back-test always runs on the exact simulator.
    date : str, optional
        The column of times. By default it is found.
    season : int, optional
        The steps in a cycle, or 1 for no cycles at all. By default, the calendar's.
    coverage : float, default=0.9
        The fraction of future values that the intervals should cover.
    day_first : bool, optional
        The order of day and month. It is needed only when both orders give evenly spaced dates.
    average_duplicates : bool, default=False
        Average the rows that share a date and disagree. Otherwise they raise ValueError.
    missing : {"auto", "previous", "zero"}, default="auto"
        Whether a missing row or value repeats the previous value, or is 0. "auto" is "previous", but raises
        ValueError if rows are absent from small counts that are never 0.
    ignore_dates : bool, default=False
        Take the rows as the steps, in order, whatever their dates.
    decimal : {".", ","}, optional
        The decimal mark. It is needed only when the numbers are ambiguous.
    sheet : str, optional
        A spreadsheet's sheet. It is needed only when several sheets hold tables.
    price : str or list of str, default=()
        A provider's rates, such as "1.6/second", for the estimate of cost.
    device_time : float or str, optional
        The budget of a device, in seconds or as text such as "10min". The recommended model is chosen within it.
    random_state : int, default=0
        Draws the reservoir and the echo state networks.
    progress : callable, optional
        Takes steps and a description, and yields the steps. By default it shows the time left in a terminal or
        notebook.

    Returns
    -------
    Result
        `tables["forecast.csv"]` is the quantum model's forecast, and `tables["classical_forecast.csv"]` the best
        baseline's. `model` is a `ReservoirForecaster`, or with `id` a `Panel` of them.

    Examples
    --------
    >>> months = pd.date_range("2015-01-01", periods=60, freq="MS")
    >>> result = forecast(pd.DataFrame({"month": months, "sold": 100 + months.month}), "sold", 2)
    >>> result.tables["forecast.csv"][["date", "forecast"]].round()
             date  forecast
    0  2020-01-01     101.0
    1  2020-02-01     102.0
    """
    horizon, coverage = check_count("horizon", horizon), check_fraction("coverage", coverage)
    season = None if season is None else check_count("season", season)
    seed = check_count("random_state", random_state, 0)
    check_instance("progress", progress, Callable, "a function of steps and a description")
    hardware = Hardware.from_options(backend, price, seed, device_time=device_time)
    input_paths = collect_input_paths(data, hardware.backend)
    read_options: dict[str, Any] = {
        "date": date,
        "day_first": day_first,
        "average_duplicates": average_duplicates,
        "missing": missing,
        "ignore_dates": ignore_dates,
        "decimal": decimal,
    }
    dataset = read_dataset(data, column, id=id, known=known, sheet=sheet, **read_options)
    dataset = _drop_short_series(dataset, horizon, season)
    check_future_exogenous(dataset, horizon)
    backtest_result = run_backtest(
        [build_forecast_problem(series, horizon, season, seed) for series in dataset.series.values()],
        coverage,
        progress,
    )
    name = Path(data).name if isinstance(data, str | os.PathLike) else None
    read_options |= {"id": dataset.id, "known": dict(dataset.exogenous)}
    return Result(_build_findings(name, dataset, backtest_result, coverage, hardware, read_options), input_paths)
