import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils.estimator_checks import check_estimator

import ketlearn
from ketlearn.datasets import TableEncoder, UnseenCategoryWarning, read_table
from ketlearn.datasets.encoder import find_unusable_columns
from ketlearn.datasets.targets import read_target_values
from ketlearn.datasets.time.calendar_features import as_dates

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TIMES = pd.Series(pd.date_range("2021-03-01 06:30", periods=40, freq="367h"))


def encode_columns(**columns):
    return TableEncoder().fit_transform(pd.DataFrame(columns))


def compute_linear_score(table, y):
    return cross_val_score(make_pipeline(TableEncoder(), LinearRegression()), table, y, cv=KFold(3)).mean()


def test_transform_fills_missing_and_unseen_cells_from_training():
    training = pd.DataFrame({"size": [1, 3, np.nan, 8], "colour": ["red", "Red ", "blue", "green"]})
    new = pd.DataFrame({"extra": 0, "COLOUR": ["BLUE", "pink", None], "size": [np.nan, 2, 100]})
    with pytest.warns(UnseenCategoryWarning, match="'colour' holds 'pink', which"):
        encoded = TableEncoder().fit(training).transform(new)
    assert_array_equal(encoded, [[3, 0, 1, 0], [2, 0.5, 0.25, 0.25], [100, 0.5, 0.25, 0.25]])


def test_letter_case_matters_only_if_training_had_both_cases():
    encoder = TableEncoder().fit(pd.DataFrame({"code": ["A", "Bb", "bb", "EU"]}))
    assert_array_equal(encoder.transform(pd.DataFrame({"code": ["a", "Bb", "bb", "eu"]})), np.eye(4))
    with pytest.warns(UnseenCategoryWarning, match="'BB'"):
        encoder.transform(pd.DataFrame({"code": ["BB"]}))


def test_target_encoding_distinguishes_many_categories(rng):
    zones = rng.integers(80, size=1500)
    table = pd.DataFrame({"zone": [f"z{zone}" for zone in zones]})
    assert compute_linear_score(table, rng.normal(size=80)[zones] + 0.1 * rng.normal(size=1500)) > 0.95
    with pytest.warns(UserWarning, match="80 categories, and those past the commonest 16"):
        TableEncoder().fit(table)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_class_frequencies_match_scikit_learn(n_classes, rng):
    table, y = (
        pd.DataFrame({"shop": rng.integers(30, size=300).astype(str)}, dtype="category"),
        rng.integers(3, size=300),
    )
    encoder, reference = TableEncoder().fit(table, y % n_classes), TargetEncoder().fit(table, y % n_classes)
    expected = reference.transform(table)
    expected = np.c_[1 - expected, expected] if n_classes == 2 else expected
    classes = [int(name[-1]) for name in encoder.get_feature_names_out()]
    assert_allclose(encoder.transform(table), expected[:, classes])
    assert encoder.sources_.tolist() == ["shop"] * (1 if n_classes == 2 else 3)


@settings(max_examples=10)
@given(st.integers(0, 119), st.booleans())
def test_encoding_of_row_is_independent_of_its_group_targets(row, is_grouped):
    rng = np.random.default_rng(0)
    table, y = pd.DataFrame({"shop": [f"s{k % 20}" for k in range(120)]}), rng.normal(size=120)
    groups = rng.integers(15, size=120) if is_grouped else None
    group_mask = groups == groups[row] if is_grouped else np.arange(120) == row
    before, after = (TableEncoder().fit_transform(table, target, groups) for target in (y, y + 100 * group_mask))
    assert_array_equal(before[group_mask], after[group_mask])
    assert not np.allclose(before, after)


def test_weekdays_and_hours_are_learned_from_a_file(rng, tmp_path):
    times = pd.Series(pd.Timestamp("2019-05-01") + pd.to_timedelta(rng.integers(400_000, size=200), unit="min"))
    pd.DataFrame({"sold": times}).to_csv(tmp_path / "sales.csv", index=False)
    table = read_table(tmp_path / "sales.csv")
    assert not find_unusable_columns(table)
    assert compute_linear_score(table, [3 * (time.isoweekday() > 5) + time.hour / 5 for time in times]) > 0.99


@pytest.mark.parametrize(
    "formatted_times",
    [
        TIMES.astype(str),
        TIMES.dt.strftime("%d/%m/%Y %H:%M"),
        TIMES.dt.strftime("%m/%d/%y %I:%M %p"),
        TIMES.dt.strftime("%a, %d %b %Y %H:%M"),
        TIMES.dt.tz_localize("Asia/Tokyo"),
        TIMES.dt.tz_localize("Europe/Rome").astype(str),
        TIMES.astype(object),
        TIMES.astype("timestamp[ns][pyarrow]"),
        TIMES.astype("category"),
        TIMES.dt.to_period("min"),
    ],
)
def test_dates_in_any_form_give_the_local_calendar(formatted_times):
    assert_allclose(encode_columns(when=formatted_times), encode_columns(when=TIMES))
    assert encode_columns(when=formatted_times)[0, :5].tolist() == [18687 + 6.5 / 24, 6.5, 0, 0, 1]


@pytest.mark.parametrize(
    "numbers",
    [
        TIMES.dt.strftime("%Y%m%d%H%M").astype(int),
        (TIMES - pd.Timestamp(0)).dt.total_seconds(),
        (TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1),
    ],
)
def test_numbers_parse_as_dates_only_with_date_column_name(numbers):
    encoder = TableEncoder().fit(pd.DataFrame({"order_date": numbers}))
    assert_allclose(encoder.transform(pd.DataFrame({"order_date": numbers.astype(str)})), encode_columns(when=TIMES))
    assert_allclose(encode_columns(updates=numbers)[:, 0], numbers)


def test_only_identifiable_cycles_become_features():
    table = pd.DataFrame({"month": pd.period_range("2020-01", periods=40, freq="M").astype(str), "at": TIMES.dt.time})
    names = ["month: days since 1970", "month: season (cosine)", "month: season (sine)", "at: hour"]
    assert TableEncoder().fit(table).get_feature_names_out().tolist() == names


@pytest.mark.parametrize(
    "cells", [["A-2041", "B-1999"], ["1.2.3", "1.2.4"], ["May", "June"], ["1990-1995", "1996-2001"]]
)
def test_codes_are_not_dates(cells):
    assert as_dates(pd.Series(cells)) is None


def test_the_order_of_day_and_month_is_never_guessed():
    ambiguous_dates = pd.DataFrame({"day": [f"{k:02}/03/2020" for k in range(1, 13)]})
    assert "day or the month first" in find_unusable_columns(ambiguous_dates)["day"]
    with pytest.warns(UserWarning, match="day or the month first"):
        TableEncoder().fit(ambiguous_dates)
    assert np.ptp(TableEncoder(day_first=True).fit_transform(ambiguous_dates)[:, 0]) == 11
    day_first_encoder = TableEncoder().fit(pd.DataFrame({"day": ["01/03/2020", "25/03/2020"]}))
    assert np.ptp(day_first_encoder.transform(ambiguous_dates)[:, 0]) == 11
    with pytest.raises(ValueError, match="day or the month first"):
        TableEncoder().fit(pd.DataFrame({"day": TIMES})).transform(ambiguous_dates)


def test_invalid_date_error_names_the_cell():
    with pytest.raises(ValueError, match="Row 40, column 'when': 'soon' is not a date"):
        encode_columns(when=[*TIMES.astype(str), "soon"])


def test_pandas_dtypes_encode_equally_from_frame_and_csv(tmp_path):
    table = pd.DataFrame(
        {
            "count": pd.array([1, None, 5], "Int64"),
            "paid": pd.array([True, None, False], "boolean"),
            "member": [True, True, False],
            "size": pd.Categorical(["large", "small", None], ["small", "medium", "large"], ordered=True),
            "shop": pd.Categorical([7, 7, 9]),
            "wait": pd.to_timedelta(["1min", None, "3min"]),
            "born": [datetime.date(1970, 1, 1), None, datetime.date(1970, 3, 1)],
            8: pd.array(["x", "y", None], "string"),
        },
        index=[5, 5, 2],
    )
    expected = [[1, 1, 1, 2, 1, 60, 0, 1], [3, 0.5, 1, 0, 1, 120, 29.5, 0], [5, 0, 0, 1, 0, 180, 59, 0.5]]
    assert not find_unusable_columns(table)
    ketlearn.save(TableEncoder().fit(table), tmp_path / "encoder")
    encoder = ketlearn.load(tmp_path / "encoder")
    assert_allclose(encoder.transform(table), expected)
    table.assign(wait=[60, None, 180]).to_csv(tmp_path / "new.csv", index=False)
    assert_allclose(
        encoder.transform(read_table(tmp_path / "new.csv", ["count"], text=encoder.text_columns())), expected
    )


def test_na_is_a_category_among_region_codes_and_otherwise_missing(tmp_path):
    (tmp_path / "places.csv").write_text("x,region,sex,paid\n1,EU,M,NO\nNA,NA,NA,NA\n3,AS,F,YES\n4,,F,NO\n")
    table = read_table(tmp_path / "places.csv")
    assert table.isna().to_numpy().sum(axis=1).tolist() == [0, 3, 0, 1]
    with pytest.warns(UserWarning, match="'NA' is taken as a class"):
        assert read_target_values(table["region"], "classification").tolist() == ["EU", "NA", "AS"]
    encoder = TableEncoder().fit(table)
    (tmp_path / "one.csv").write_text("x,region,sex,paid\nNA,NA,NA,NA\n")
    new = read_table(tmp_path / "one.csv", ["x"], text=encoder.text_columns())
    assert_allclose(encoder.transform(new), [[3, 0, 1, 0, 2 / 3, 2 / 3]])


def test_encoder_passes_scikit_learn_checks():
    exempt = {
        "check_n_features_in_after_fitting": "Columns are found by name, and the error names the missing one.",
    }
    check_estimator(TableEncoder(), expected_failed_checks=exempt, on_skip=None)


@pytest.mark.parametrize("parameter_name", ["max_categories", "task", "day_first", "random_state"])
def test_invalid_parameter_raises_value_error(parameter_name):
    with pytest.raises(ValueError, match="junk"):
        TableEncoder(**{parameter_name: "junk"}).fit(pd.DataFrame({"x": [1, 2]}))
