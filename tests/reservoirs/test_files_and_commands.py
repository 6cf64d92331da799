import json

import numpy as np
import pandas as pd
import pytest

from ketlearn.datasets.io.sequences import read_sequences
from ketlearn.datasets.io.series import read_series
from ketlearn.reservoirs import ReservoirForecaster
from ketlearn.studies.reproductions import ReproductionRequest, reproduce_study
from ketlearn.studies.series.backtest import ForecastProblem, run_backtest


def write_series_csv(directory, dates, values=None, header="Date;Sales"):
    rows = [f"{date};{value}" for date, value in zip(dates, values or range(len(dates)), strict=True)]
    (path := directory / "series.csv").write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize(
    ("frequency", "spelling"),
    [
        *(
            ("D", s)
            for s in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%Y%m%d", "%d-%b-%y", "%B %d, %Y", "%Y/%m/%d")
        ),
        *(("MS", s) for s in ("%Y-%m", "%d/%m/%Y", "%m/%d/%y", "%b %Y", "%b-%y", "%m/%Y", "%Y%m", "%YM%m")),
        *(("h", s) for s in ("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%Y-%m-%d %H:%M+00:00", "%Y%m%d%H")),
        *((f, "%Y-%m-%d") for f in ("ME", "QS", "QE", "YS", "W", "4W", "B")),
        ("W-MON", "%G-W%V"),
        ("15min", "%d %b %Y %H:%M"),
    ],
)
def test_read_series_parses_each_date_format(frequency, spelling, tmp_path):
    dates = pd.date_range("1998-11-01", periods=63, freq=frequency)
    series = read_series(write_series_csv(tmp_path, dates[:60].strftime(spelling)), "sales")
    assert list(series.values.index) == list(dates[:60])
    assert list(series.get_future_times(3)) == list(dates[60:])
    assert series.notes == []


@pytest.mark.parametrize(
    ("header", "cells", "following"),
    [
        ("Quarter", ["2023Q3", "2023-Q4", "Q1 2024"], "2024-04-01"),
        ("Year", [2021, 2022, 2023], "2024"),
        ("Year;Month", ["2023;Nov", "2023;Dec", "2024;Jan"], "2024-02-01"),
        ("Year;Month;Day", ["2023;1;1", "2023;1;2", "2023;1;3"], "2023-01-04"),
        ("Date;Time", ["2023-01-01;1:00", "2023-01-01;2:00", "2023-01-01;3:00"], "2023-01-01 04:00:00"),
        ("timestamp", [1700006400, 1700092800, 1700179200], "2023-11-18"),
        ("Date", [45292, 45293, 45294], "2024-01-04"),
        ("when", [45292.25, 45292.5, 45292.75], "2024-01-02 00:00:00"),
        ("when", ["2024-03-31 01:00+01:00", "2024-03-31 03:00+02:00", "2024-03-31 04:00+02:00"], "2024-03-31 03:00:00"),
        ("note", ["a", "b", "c"], "3"),
    ],
)
def test_read_series_continues_non_date_time_columns(header, cells, following, tmp_path):
    series = read_series(write_series_csv(tmp_path, cells, [5, 3, 8], f"{header};Sales"), "Sales")
    assert list(series.format_times(series.get_future_times(1))) == [following]


def test_read_series_reports_gaps_duplicates_and_sorting(tmp_path):
    days = [f"2024-01-0{day}" for day in (3, 1, 2, 2, 6, 5, 7)]
    series = read_series(write_series_csv(tmp_path, days, [3, 1, 2, 2, 6, "NA", ""]), "Sales")
    assert series.values.Sales.tolist() == [1, 2, 3, 3, 3, 6]
    assert series.observed[:, 0].tolist() == [True, True, True, False, False, True]
    assert all(word in " ".join(series.notes) for word in ("sorted", "repeated a date", "2024-01-04"))
    assert series.get_future_times(1)[0] == pd.Timestamp("2024-01-07")
    assert read_series(write_series_csv(tmp_path, days), "Sales", average_duplicates=True).values.Sales.iloc[1] == 2.5


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["01/01/2024", "01/02/2024", "01/03/2024"], "--day-first"),
        (["2024-01-01", "2024-01-02", "2024-01-02"], "Lines 3 and 4"),
        (["2024-01-01", "2024-01-02", "2024-13-02"], "Line 4.*not a date"),
        (["2024-01-01", "2024-01-02", "2024-01-03", "2042-01-04"], "Line 5.*gap"),
        (["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04 12:00"], "Line 5.*spacing"),
        (["2024-01-01", "", "2024-01-03"], "Line 3.*no date"),
    ],
)
def test_invalid_or_ambiguous_dates_raise_with_their_line(dates, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_series(write_series_csv(tmp_path, dates), "Sales")


def test_forecast_command_writes_accurate_forecast_and_reusable_model(command, tmp_path, rng):
    values = (10 + np.sin(np.arange(120) * np.pi / 6) + 0.05 * rng.normal(size=120)).tolist()
    path = write_series_csv(tmp_path, pd.date_range("2010-01-01", periods=120, freq="MS").strftime("%b %Y"), values)
    assert command("forecast", path, "--column", "sales", "--horizon", 6, "--out", tmp_path / "out").code == 0
    table, summary = pd.read_csv(tmp_path / "out/forecast.csv"), json.loads((tmp_path / "out/summary.json").read_text())
    assert (list(table), table.date[0]) == (["date", "forecast", "lower", "upper"], "2020-01-01")
    np.testing.assert_allclose(table.forecast, 10 + np.sin(np.arange(6) * np.pi / 6), atol=0.2)
    assert {"last_value", "seasonal", "ets", "theta", "arima", "echo_state_network"} < summary["baselines"].keys()
    assert summary["score"] < summary["baselines"]["last_value"]
    prediction_lines = command("predict", tmp_path / "out", path).out.splitlines()
    assert float(prediction_lines[1].split(",")[0]) == pytest.approx(table.forecast[0])
    daily = write_series_csv(tmp_path / "out", pd.date_range("2010-01-01", periods=120).astype(str), values)
    assert "steps of 1 month" in command("predict", tmp_path / "out", daily).err
    rejected = command("forecast", path, "--column", "sales", "--horizon", 90, "--out", tmp_path / "other")
    assert (rejected.code, "shorter --horizon" in rejected.err) == (1, True)


def test_backtest_scores_only_observed_values_after_each_origin():
    values, observed = np.arange(80.0)[:, None], np.arange(80)[:, None] != 70
    test = run_backtest(
        [ForecastProblem(values, observed, ReservoirForecaster(horizon=3, season=2))], names=["seasonal"]
    )
    np.testing.assert_allclose(test.compute_nrmse_by_lead("last_value") * values[60:].std(), [1, 2, 3])
    np.testing.assert_allclose(test.compute_nrmse_by_lead("seasonal") * values[60:].std(), [2, 2, 4])
    assert test.comparison.truth.sum() == 3 * len(test.problems[0].origins) - 3


def test_fit_and_predict_commands_classify_sequences(command, tmp_path, rng):
    lines = ["# waves", "@problemName Waves", "@classLabel true Slow Fast", "@data"]
    for length in range(12, 17):
        for label, speed in (("Slow", 0.2), ("Fast", 2.0)):
            lines.append(",".join(map(str, np.sin(speed * np.arange(length) + rng.uniform(0, 0.3)))) + f":{label}")
    (path := tmp_path / "waves.ts").write_text("\n".join(lines + lines[-2:]))
    fitted = command("fit", path, "--out", tmp_path, "--tolerance", "0.01")
    assert "With a tolerance of 0.01, the saved model was simulated exactly." in " ".join(fitted.out.split())
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["simulation"] == {"exact": True, "error": None}
    assert (summary["score"], list(summary["baselines"])) == (
        1,
        ["majority", "linear", "nearest_neighbour", "echo_state_network"],
    )
    assert command("predict", tmp_path, path).out.split() == ["prediction", *["Slow", "Fast"] * 6]
    assert (summary["n_rows"], summary["n_held_out"]) == (12, 10)


def test_read_sequences_parses_ts_and_tsv_and_reports_errors(tmp_path, command):
    (ts := tmp_path / "a.ts").write_text("@ClassLabel TRUE 1 2\r\n@data\r\n1,?,3,4:1\r\n\r\n5, 6 :2\r\n")
    (tsv := tmp_path / "a.tsv").write_text("1\t1\tNaN\t3\t4\n2\t5\t6\tNaN\tNaN\n")
    for X, y, n_filled in map(read_sequences, (ts, tsv)):
        assert ([sequence[:, 0].tolist() for sequence in X], y.tolist(), n_filled) == (
            [[1, 2, 3, 4], [5, 6]],
            [1, 2],
            1,
        )
    ts.write_text("@classLabel true 1 2\n@data\n1,2:1\n1,2\n")
    assert "Line 4" in command("fit", ts, "--out", tmp_path).err
    tsv.write_text("kind\theight\twidth\na\t1\t2\nb\t3\t4\n")
    assert "--target" in command("fit", tsv, "--out", tmp_path).err


def test_narma_linear_reproduction_matches_table_5_1():
    table = reproduce_study("narma-linear", ReproductionRequest()).sections[0].table
    np.testing.assert_allclose(table.iloc[:, 2:].T, [[1.76e-5, 2.59e-3, 1.12e-3], [5.5e-6, 2e-3, 9.68e-4]], rtol=0.01)
