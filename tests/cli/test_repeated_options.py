"""No command discards an option that the user gave."""

import numpy as np
import pandas as pd
import pytest
import typer

from ketlearn.cli import app
from ketlearn.studies.tables.data import TableRequest

REQUIRED_ARGUMENTS = {
    "fit": {"data.csv": None, "--out": "out"},
    "screen": {"data.csv": None, "--out": "out"},
    "portfolio": {"data.csv": None, "--out": "out"},
    "forecast": {"data.csv": None, "--out": "out", "--column": "v", "--horizon": "1"},
    "predict": {"model.ketlearn": None, "data.csv": None},
}
SINGLE_VALUED_OPTIONS = [
    pytest.param(name, option, id=f"{name} {option.opts[0]}")
    for name, subcommand in typer.main.get_command(app).commands.items()
    for option in subcommand.params
    if option.param_type_name == "option" and not option.multiple
]


@pytest.mark.parametrize(("name", "option"), SINGLE_VALUED_OPTIONS)
def test_repeated_single_valued_option_is_a_usage_error(name, option, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    flag = option.opts[0]
    required = [word for pair in REQUIRED_ARGUMENTS.get(name, {}).items() if pair[0] != flag for word in pair if word]
    repeated = [flag, *(option.secondary_opts or [flag])] if option.is_flag else [flag, "1", f"{flag}=1"]
    outcome = command(name, *required, *repeated)
    assert outcome.code == 2
    assert flag in outcome.err
    assert "was given 2 times" in outcome.err


def test_data_is_rejected_by_a_reproduction_that_reads_none(command, tmp_path):
    outcome = command("reproduce", "narma-linear", "--data", tmp_path, "--out", tmp_path / "out")
    assert (outcome.code, "reads no data" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    "time_columns", [["Year", "Month", "Day", "Hour"], ["hour", "day", "month", "year"], ["epoch", "Hour"]]
)
def test_time_columns_combine_into_the_chronological_order(time_columns, rng):
    ranks = rng.permutation(60)
    times = pd.Timestamp("2023-12-24") + pd.to_timedelta(7 * ranks, "h")
    table = pd.DataFrame({"Year": times.year, "Month": times.month, "Day": times.day, "Hour": times.hour})
    table = table.assign(x=rng.normal(size=60), y=rng.normal(size=60))
    table["epoch"] = (times.normalize() - times.min().normalize()).days
    np.testing.assert_array_equal(TableRequest(table, "y", time=time_columns).read_data().time.values, ranks)


def test_fit_passes_every_time_column_to_the_study(command, tmp_path, rng):
    table = pd.DataFrame({"year": [None, *range(19)], "month": rng.integers(1, 13, 20), "y": rng.normal(size=20)})
    table.to_csv(tmp_path / "data.csv", index=False)
    options = ["--target", "y", "--time", "year", "--time", "month", "--out", tmp_path / "out"]
    assert "The time column 'year' is empty in 1 row" in command("fit", tmp_path / "data.csv", *options).err
