"""The forecaster's errors compared with the statistical baselines, its interval coverage, and its closed loop."""

from collections import Counter

import numpy as np
import pandas as pd

from benchmarks._series import generate_launch, generate_level_shift, generate_series_case
from benchmarks.harness import get_data_directory
from ketlearn.datasets import lorenz
from ketlearn.datasets.io.series import read_dataset, read_series
from ketlearn.reservoirs import ReservoirForecaster
from ketlearn.studies.series.backtest import run_backtest
from ketlearn.studies.series.forecasting import build_forecast_problem
from ketlearn.studies.series.statistical import NaiveForecaster, ThetaForecaster

STATISTICAL_BASELINES = ["ets", "theta", "arima"]
LYAPUNOV_STEPS = 1 / (0.9056 * 0.02)


def load_real_series():
    """Yield each data set's name, its list of series (several for a table in long format), and the horizon."""
    directory = get_data_directory() / "timeseries"
    for name, column, horizon in (
        ("airline-passengers", "Passengers", 12),
        ("monthly-car-sales", "Sales", 12),
        ("monthly-robberies", "Robberies", 12),
        ("monthly-sunspots", "Sunspots", 12),
        ("ETTh1", "OT", 24),
        ("ETTh1", "HUFL", 24),
        ("ETTh1", "LULL", 24),
    ):
        yield f"{name} {column}", [read_series(directory / f"{name}.csv", column)], horizon
    for column in ("Spending_USD", "Life_Expectancy"):
        countries = read_dataset(directory / "healthexp.csv", column, id="Country").series.values()
        yield f"healthexp {column}", list(countries), 3
    laser = pd.DataFrame({"light": np.load(directory / "santafe_laser.npy")[:, 0]})
    yield "santafe_laser", [read_series(laser, "light")], 10


def compute_backtest_scores(series_list, horizon, other_baselines):
    test = run_backtest(
        [build_forecast_problem(series, horizon) for series in series_list],
        names=[*STATISTICAL_BASELINES, *other_baselines],
    )
    scores = test.comparison.values
    best = min(scores[name] for name in STATISTICAL_BASELINES)
    return {
        **scores,
        "over the best statistical": scores["quantum"] / best,
        "90% interval holds": test.compute_coverage(),
    }


def bench_real():
    other_baselines, rows = ["without_reservoir", "autoregressive", "echo_state_network"], []
    for name, series_list, horizon in load_real_series():
        rows.append(
            {"series": name, "horizon": horizon, **compute_backtest_scores(series_list, horizon, other_baselines)}
        )
        yield rows[-1]
    yield {"series": "mean", "horizon": "", **pd.DataFrame(rows).iloc[:, 2:].mean().to_dict()}


def bench_generated(seeds=range(100)):
    """The forecaster was developed on seeds from 1,000 up."""
    rows = []
    for family, table, horizon in map(generate_series_case, seeds):
        rows.append(
            {"kind": family, **compute_backtest_scores([read_series(table, "y")], horizon, ["without_reservoir"])}
        )
    scores = pd.DataFrame(rows).set_index("kind")
    yield from scores.groupby("kind", sort=False).mean().reset_index().to_dict("records")
    yield {"kind": "mean", **scores.mean().to_dict()}


def bench_intervals(series_count=50):
    """Measure the sampling variation of one series' interval coverage. Development used other seeds."""
    for family, frequency, horizon, draw_values in (
        ("geometric walk", "MS", 12, lambda rng: 100 * np.exp(rng.normal(0.012, 0.03, 240).cumsum())),
        ("skewed counts", "D", 3, lambda rng: rng.poisson(np.exp(rng.normal(1, 1.4, 200)))),
    ):
        coverages = []
        for values in map(draw_values, np.random.default_rng(1).spawn(series_count)):
            table = pd.DataFrame({"y": values}, pd.date_range("1990-01-01", periods=len(values), freq=frequency))
            coverages.append(
                run_backtest([build_forecast_problem(read_series(table, "y"), horizon)], names=[]).compute_coverage()
            )
        low, high = np.quantile(coverages, [0.05, 0.95])
        yield {
            "kind": family,
            "mean": np.mean(coverages),
            "5%": low,
            "95%": high,
            "below 80%": np.less(coverages, 0.8).mean(),
        }


def bench_white_noise(series_count=20):
    """Count the outcomes of the default backtest on white noise."""
    outcomes = Counter()
    for rng in np.random.default_rng(2).spawn(series_count):
        days = pd.date_range("1990-01-01", periods=rng.integers(100, 400))
        series = read_series(pd.DataFrame({"y": rng.normal(50, 5, len(days))}, days), "y")
        outcomes[run_backtest([build_forecast_problem(series, int(rng.choice([1, 3, 7])))]).comparison.outcome] += 1
    yield {"series": series_count, **outcomes}


def bench_breaks(series_count=60, horizon=3):
    """Measure the coverage of 90% intervals from models fitted 1 to 12 steps after a break.

    The intervals were developed on seeds from 1,000 up.
    """
    models = {
        "quantum": ReservoirForecaster(horizon=horizon),
        "theta": ThetaForecaster(horizon),
        "last_value": NaiveForecaster(horizon, adjust=False),
    }
    for generate_values in (generate_launch, generate_level_shift):
        rows = []
        for rng in map(np.random.default_rng, range(series_count)):
            break_step, steps_after_break = rng.integers(40, 150), rng.integers(1, 13)
            values = generate_values(rng, break_step + steps_after_break + horizon, break_step)
            history, future = values[:-horizon], values[-horizon:]
            intervals = {name: model.fit(history).predict_interval(horizon) for name, model in models.items()}
            rows.append({name: np.mean((low <= future) & (future <= high)) for name, (low, high) in intervals.items()})
        kind = generate_values.__name__.removeprefix("generate_")
        yield {"kind": kind, "series": series_count, **pd.DataFrame(rows).mean().to_dict()}


def bench_closed_loop():
    """Measure the time until the RMS error of the three series first exceeds 0.4 standard deviations."""
    for seed in range(5):
        series = lorenz(4500, random_state=seed)
        forecast = ReservoirForecaster(random_state=seed).fit(series[:3000]).predict(1500)
        errors = np.sqrt((((forecast - series[3000:]) / series.std(axis=0)) ** 2).mean(axis=1))
        valid = np.argmax(np.append(errors, 1) > 0.4) / LYAPUNOV_STEPS
        yield {"seed": seed, "valid Lyapunov times": valid, "largest": abs(forecast).max(), "true": abs(series).max()}
