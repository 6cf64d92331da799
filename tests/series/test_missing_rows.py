"""Rows that a file omits because their count is 0, and dates that cannot be parsed."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ketlearn.datasets import read_series
from ketlearn.datasets.io.series import read_dataset


def make_daily_table(counts):
    return pd.DataFrame({"date": pd.date_range("2022-03-01", periods=len(counts)), "sold": counts})


@pytest.mark.parametrize("pack_size", [1, 6])
def test_omitted_zero_counts_raise_until_missing_is_given(pack_size, rng):
    full_table = make_daily_table(pack_size * np.r_[1, rng.poisson(1.3, 120), 2])
    table = full_table.query("sold > 0")
    with pytest.raises(ValueError, match=rf"{122 - len(table)} of 122 steps.*--missing zero.*--missing previous"):
        read_series(table, "sold")
    series = read_series(table, "sold", missing="zero")
    assert_array_equal(series.values["sold"], full_table["sold"])
    assert series.observed.all()
    series = read_series(table, "sold", missing="previous")
    assert_array_equal(series.values["sold"], full_table["sold"].replace(0, np.nan).ffill())


@pytest.mark.parametrize("counts", [np.arange(60) % 3, 500 + np.arange(60) % 3, 0.5 + np.arange(60) % 3])
def test_absent_rows_are_unknown_if_zero_is_recorded_or_implausible(counts):
    series = read_series(make_daily_table(counts).drop([10, 20, 30]), "sold")
    assert np.flatnonzero(~series.observed).tolist() == [10, 20, 30]


def test_sparse_series_in_long_format_gets_zeros_until_the_last_date_with_a_value():
    sparse_counts = [0, 2, 0, 0, 1, 0, 0, 3, 0, 0]
    table = pd.concat(
        make_daily_table([*counts, np.nan]).assign(item=item, price=np.arange(11.0))
        for item, counts in {"sparse": sparse_counts, "dense": range(1, 11)}.items()
    )
    dataset = read_dataset(table.query("sold != 0"), "sold", id="item", known="price", missing="zero")
    series = dataset.series["sparse"]
    assert series.values["sold"].tolist() == sparse_counts[1:]
    assert series.get_future_times(1)[0] == pd.Timestamp("2022-03-11")
    assert series.known[-1, 0] == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [({"missing": "mean"}, "missing must be one of"), ({"date": "date", "ignore_dates": True}, "not both")],
)
def test_invalid_read_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        read_series(make_daily_table([1, 2, 3]), "sold", **options)


def test_forecast_and_predict_commands_ignore_dates_without_a_year(command, tmp_path):
    months = [f"{year}-{month:02}" for year in (1, 2, 3) for month in range(1, 13)]
    table = pd.DataFrame({"Month": months, "sold": [4, 4, 4, np.nan, 4, 4] * 6})
    table.to_csv(path := tmp_path / "sold.csv", index=False)
    arguments = "forecast", path, "--column", "sold", "--horizon", 4, "--out", tmp_path / "out"
    assert "--ignore-dates" in command(*arguments).err
    assert command(*arguments, "--ignore-dates", "--season", 6, "--missing", "zero").code == 0
    predictions = pd.read_csv(io.StringIO(command("predict", tmp_path / "out", path).out))
    assert predictions["date"].tolist() == [36, 37, 38, 39]
    assert predictions["prediction"].tolist() == pytest.approx([4, 4, 4, 0], abs=0.1)
