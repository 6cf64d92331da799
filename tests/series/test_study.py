import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.backends.simulator import dispatch
from ketlearn.datasets import read_series
from ketlearn.reservoirs import diverse_ensemble
from ketlearn.studies.series.backtest import run_backtest
from ketlearn.studies.series.forecast_files import forecast_file
from ketlearn.studies.series.forecasting import build_forecast_problem


def run_small_backtest(table, horizon, names):
    problem = build_forecast_problem(read_series(table, "v"), horizon)
    problem.model.set_params(reservoir=diverse_ensemble(4))
    return run_backtest([problem], names=names).comparison


def test_too_short_backtest_is_undecided(rng):
    months = pd.date_range("2015-01-01", periods=96, freq="MS")
    table = pd.DataFrame({"month": months, "v": 30 * np.sin(months.month * np.pi / 6) + rng.normal(size=96)})
    comparison = run_small_backtest(table, 12, [])
    assert comparison.values["quantum"] < 0.1 * comparison.values["last_value"]
    assert comparison.outcome == "undecided"


@pytest.mark.parametrize(("transform", "expected_baseline"), [(np.asarray, "mean"), (np.cumsum, "last_value")])
def test_white_noise_and_random_walk_have_no_signal(transform, expected_baseline, rng):
    comparison = run_small_backtest(pd.DataFrame({"v": transform(rng.normal(size=400))}), 3, ["theta"])
    assert (comparison.outcome, comparison.trivial_baseline) == ("no_signal", expected_baseline)


def test_arrow_table_of_white_noise_gets_no_signal_and_no_device_time(rng):
    result = ketlearn.forecast(pa.table({"v": rng.normal(size=100)}), "v", 1)
    assert result.summary["outcome"] == "no_signal"
    assert "training mean" in result.summary["headline"]
    assert "device time" not in " ".join(result.findings.verdict)


def test_suggested_id_option_is_quoted():
    table = pd.DataFrame({"step": [1, 2, 3] * 2, "Shop ID": list("aaabbb"), "v": range(6)})
    with pytest.raises(ValueError, match="--id 'Shop ID'"):
        read_series(table, "v")


def test_forecasters_capture_annual_seasonality(rng):
    days, noise = pd.date_range("2018-01-01", periods=1100), rng.normal(size=1100)
    table = pd.DataFrame({"v": 4 * np.sin(2 * np.pi * np.arange(1100) / 365.25) + noise}, days)
    values = run_small_backtest(table, 60, ["theta", "without_reservoir"]).values
    floor = noise[825:].std() / table.v[825:].std()
    assert max(values[name] for name in ("quantum", "theta", "without_reservoir")) < 1.1 * floor


def test_panel_with_exogenous_columns_forecasts_from_frame_and_later_file(command, tmp_path, rng):
    n_steps, levels = 48, {"north": 100, "south": 900}
    days = pd.date_range("2001-01-01", periods=n_steps, freq="QS")
    table = pd.concat(pd.DataFrame({"day": days, "shop": shop, "level": level}) for shop, level in levels.items())
    table["price"], table["sale"] = rng.uniform(1, 3, len(table)), rng.choice(["yes", ""], len(table))
    truth = table.level + 9 * (table.day.dt.quarter == 4) - 10 * table.price + 20 * (table.sale == "yes")
    table = table.assign(sold=truth + rng.normal(0, 0.2, len(table))).drop(columns="level")

    def select_rows(stop, start=0):
        rows = table[(table.index >= start) & (table.index < stop + 2)]
        return rows.assign(sold=rows.sold.where(rows.index < stop))

    short_series = pd.DataFrame({"day": days[:3], "shop": "new", "price": 1, "sold": 5})
    result = ketlearn.forecast(
        pd.concat([select_rows(40), short_series]), "sold", 2, id="shop", known=["price", "sale"]
    )
    for forecast_table in result.tables.values():
        assert forecast_table.shop.tolist() == ["north", "north", "south", "south"]
        assert_allclose(forecast_table.forecast, truth[table.index.isin([40, 41])], atol=1)
    assert result.summary["left_out"] == ["new"]
    assert "'new'" in result.verdict
    assert result.summary["scores"]["arima"]["nrmse"] < 0.1 * result.summary["scores"]["last_value"]["nrmse"]
    assert_allclose(result.model.predict(2)["south"][:, 0], result.tables["forecast.csv"].forecast[2:])

    result.save(tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["outcome"] == result.summary["outcome"]
    select_rows(46, 21).to_csv(tmp_path / "later.csv", index=False)
    later = pd.read_csv(io.StringIO(command("predict", tmp_path, tmp_path / "later.csv").out))
    assert later.date.tolist() == ["2012-07-01", "2012-10-01"] * 2
    assert_allclose(later.prediction, truth[table.index >= 46], atol=1)
    with pytest.raises(ValueError, match="none for 2013-01-01 of 'north'"):
        ketlearn.forecast(table, "sold", 2, id="shop", known="price")


def test_the_baselines_are_fitted_to_the_whole_series():
    result = ketlearn.forecast(pd.DataFrame({"v": 2.0 * np.arange(30)}), "v", 2)
    assert result.baselines.keys() == result.summary["baselines"].keys()
    assert_allclose(result.baselines["last_value"].predict(2), [[58], [58]])
    assert_allclose(result.baselines["mean"].predict(2), [[29], [29]])
    assert_allclose(result.baselines["ets"].predict(2), [[60], [62]], atol=0.01)
    assert result.summary["outcome"] != "quantum"
    assert "its lead is 0." in result.verdict


def test_a_report_gives_the_simulation_error_and_predict_keeps_the_decimal_mark(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(
        dispatch, "_append_record", lambda served, note=dispatch._append_record: note(served._replace(error=0.0042))
    )
    table = pd.DataFrame({"v": [f"{value:,}" for value in rng.integers(1100, 1900, 30)]})
    table.to_csv(path := tmp_path / "sales.csv", index=False)
    result = ketlearn.forecast(path, "v", 1, decimal=".", backend=Simulator(tolerance=0.01))
    assert "simulated to an estimated error of 0.004." in " ".join(result.findings.verdict)
    assert result.findings.summary["simulation"] == {"exact": False, "error": 0.0042}
    assert 1100 < forecast_file(result.model, path)["prediction"][0] < 1900
