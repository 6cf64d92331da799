"""Time orders, subjects, category codes and small classes that a table study must name."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import ketlearn
from ketlearn.studies.tables.code_detection import find_code_columns
from ketlearn.studies.tables.code_generation import generate_baseline_code
from ketlearn.studies.tables.data import TableRequest
from ketlearn.studies.tables.folds import build_experiment


def read_data(table, **options):
    return TableRequest(table, "y", **options).read_data()


def parse_advice(data):
    return shlex.split(re.search(r"use (--.*)\.$", data.describe_data())[1])


def fit_generated_code(model, data, table):
    exec(generate_baseline_code(model, data, build_experiment(data, "auto", 0)), scope := {"table": table})
    return scope["model"]


def make_district_table(rng, row_count=120):
    districts = rng.permutation(row_count) % 15
    codes, effects = rng.choice(np.arange(10_000, 99_999), 15, replace=False), rng.normal(size=15)
    return pd.DataFrame({"zip code": codes[districts], "x": rng.normal(size=row_count)}).assign(
        y=effects[districts] + 0.05 * rng.normal(size=row_count)
    )


def test_time_in_several_columns_is_named_with_options_that_order_it(rng):
    times = pd.date_range("2023-03-20", periods=90, freq="8h")[rng.permutation(90)]
    table = pd.DataFrame({"Hour": times.hour, "Day": times.day, "Month": times.month, "Year": times.year})
    table["y"] = rng.normal(size=90)
    arguments = parse_advice(read_data(table))
    assert arguments == ["--time", "Year", "--time", "Month", "--time", "Day", "--time", "Hour"]
    data = read_data(table, time=arguments[1::2])
    assert not data.suggested_options
    assert all(times[train].max() < times[test].min() for train, test in data.make_split(0).folds)
    assert not read_data(table.drop(columns=["Month", "Year"])).suggested_options


@pytest.mark.parametrize("name", ["Individual ID", "owner's id", "$HOME id", "patient"])
def test_group_advice_survives_shell_splitting(name, rng):
    table = pd.DataFrame({name: np.arange(60) % 12, "x": rng.normal(size=60), "y": rng.normal(size=60)})
    assert parse_advice(read_data(table)) == ["--group", name]


def test_classes_with_fewer_rows_than_folds_are_named_and_left_out(rng):
    table = pd.DataFrame({"x": rng.normal(size=104), "y": ["a", "b"] * 50 + ["typo", "lost", "lost", None]})
    data = read_data(table)
    assert (data.excluded_classes, data.n_unlabelled, len(data.y)) == ({"lost": 2, "typo": 1}, 1, 100)
    assert "'lost' (2 rows) and 'typo' (1 row)" in data.describe_data()
    assert fit_generated_code(LogisticRegression(), data, table).classes_.tolist() == ["a", "b"]


@pytest.mark.parametrize("counts", [(97, 3), (8, 8, 4), (50, 50, 5)])
def test_small_class_stays_if_it_is_needed_or_testable(counts, rng):
    y = np.repeat(np.arange(len(counts)), counts)
    assert len(read_data(pd.DataFrame({"x": rng.normal(size=len(y)), "y": y})).y) == len(y)


@pytest.mark.parametrize("is_classification", [False, True])
def test_numeric_codes_are_suggested_as_categorical(is_classification, rng):
    table = make_district_table(rng)
    data = read_data(table.assign(y=table.y > table.y.median()) if is_classification else table)
    assert parse_advice(data) == ["--categorical", "zip code"]


@pytest.mark.parametrize("effect", [np.zeros_like, np.sqrt, lambda age: np.sin(age / 4), lambda age: 5.0 * (age > 12)])
def test_integer_measurements_are_not_codes(effect, rng):
    ages = rng.integers(25, size=(300, 20))
    y = effect(ages[:, 0]) + 0.3 * rng.normal(size=300)
    assert find_code_columns(pd.DataFrame(ages), pd.DataFrame(y)) == []


def test_generated_code_keeps_declared_categories(rng):
    table = make_district_table(rng)
    data = read_data(table, categorical=["ZIP code"])
    assert not data.suggested_options
    assert fit_generated_code(LinearRegression(), data, table).score(table, table.y) > 0.98


def test_categorical_option_reaches_the_saved_model(rng, command, tmp_path):
    table = make_district_table(rng)
    (tmp_path / "parts").mkdir()
    table[:80].to_parquet(tmp_path / "parts" / "0.parquet")
    table[80:].to_csv(tmp_path / "test.csv.gz", index=False)
    options = "--target", "y", "--categorical", "zip code", "--test", tmp_path / "test.csv.gz"
    assert command("fit", tmp_path / "parts", *options, "--out", tmp_path).code == 0
    assert json.loads((tmp_path / "summary.json").read_text())["score"] > 0.9
    assert re.search("R\u00b2 0.9", command("predict", tmp_path, tmp_path / "test.csv.gz").err)


def test_categorical_target_of_arrow_table_is_rejected(rng):
    with pytest.raises(ValueError, match="it is the target"):
        ketlearn.compare(pa.Table.from_pandas(make_district_table(rng)), "y", categorical="y")
