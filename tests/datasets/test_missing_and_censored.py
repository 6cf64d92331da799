"""Columns whose blank or censored cells carry information."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import ketlearn
from ketlearn.datasets import TableEncoder, UnseenCategoryWarning, read_table
from ketlearn.datasets.encoder import find_unusable_columns
from ketlearn.datasets.io.cell_parsing import is_mostly_numeric
from ketlearn.datasets.missing_values import is_missingness_informative

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROW_COUNT = 120
ROW_INDICES = pd.Series(np.arange(ROW_COUNT))
COLUMNS = {
    "number": np.sin(ROW_INDICES),
    "two categories": (ROW_INDICES % 2).map({0: "left", 1: "right"}),
    "many categories": "shop " + (ROW_INDICES % 20).astype(str),
    "date": pd.Timestamp("2022-01-01") + pd.to_timedelta(ROW_INDICES, "D"),
}


@pytest.mark.parametrize("value", ["yes", "X", 1.0, 0.0, True])
def test_one_value_among_blanks_is_one_binary_feature(value, rng):
    is_set = rng.random(ROW_COUNT) < 0.3
    table = pd.DataFrame({"member": [value if flag else None for flag in is_set]})
    assert not find_unusable_columns(table)
    for y in (None, is_set):
        encoded = TableEncoder().fit_transform(table, y)
        assert encoded.shape[1] == 1
        assert abs(np.corrcoef(encoded[:, 0], is_set)[0, 1]) == pytest.approx(1)


def test_text_column_that_is_blank_in_training_accepts_text_later():
    table = pd.DataFrame({"member": [None, None, "yes"]})
    with pytest.warns(UnseenCategoryWarning):
        assert_array_equal(TableEncoder().fit(table[:2]).transform(table), np.zeros((3, 1)))


def test_constant_column_without_blanks_is_unusable():
    assert find_unusable_columns(pd.DataFrame({"member": ["yes", "Yes"] * 5})) == {"member": "it is constant"}


@pytest.mark.parametrize("name", COLUMNS)
def test_informative_missing_cells_become_a_feature(name, rng, tmp_path):
    is_missing = rng.random(ROW_COUNT) < 0.3
    table, y = pd.DataFrame({"x": COLUMNS[name].mask(is_missing), "other": 1.5}), is_missing + rng.random(ROW_COUNT) / 9
    assert cross_val_score(make_pipeline(TableEncoder(), LinearRegression()), table, y).mean() > 0.98
    ketlearn.save(TableEncoder().fit(table, y), tmp_path / "encoder")
    encoder = ketlearn.load(tmp_path / "encoder")
    table.to_csv(tmp_path / "new.csv", index=False, na_rep="NA")
    encoded = encoder.transform(read_table(tmp_path / "new.csv", ["x"], text=encoder.text_columns()))
    assert encoder.get_feature_names_out()[-2] == "x is missing"
    assert encoded.shape[1] == len(encoder.sources_) == encoder.describe()["qubits"].sum()
    assert_array_equal(encoded[:, -2], is_missing)
    assert TableEncoder(indicate_missing=False).fit_transform(table, y).shape[1] == encoded.shape[1] - 1


def test_missing_cells_that_predict_one_class_become_a_feature():
    y = np.array(list("abc"))[ROW_INDICES % 3]
    encoder = TableEncoder().fit(pd.DataFrame({"x": COLUMNS["number"].mask(y == "b")}), y)
    assert encoder.get_feature_names_out().tolist() == ["x", "x is missing"]


def test_cells_missing_at_random_are_rarely_informative(rng):
    targets = np.column_stack([rng.lognormal(sigma=3, size=ROW_COUNT), ROW_INDICES < 3])
    masks = rng.random((300, ROW_COUNT)) < rng.uniform(0, 0.3, (300, 1))
    assert sum(is_missingness_informative(mask, targets) for mask in masks) <= 2


@pytest.mark.parametrize("cell", ["<2", "< 0.5", ">=100", "\u22642", "trace"])
def test_frequent_censored_cell_raises_an_error_that_names_it(cell, rng, tmp_path):
    cells = [cell if index % 5 in (2, 3) else f"{value:.3f}" for index, value in enumerate(rng.uniform(2, 9, 60))]
    pd.DataFrame({"x": rng.random(60), "dose": cells}).to_csv(tmp_path / "assay.csv", index=False)
    table = read_table(tmp_path / "assay.csv")
    assert not find_unusable_columns(table)
    with pytest.raises(ValueError, match=f"Line 4, column 'dose': '{cell}' is not a number"):
        TableEncoder().fit(table)


@pytest.mark.parametrize("cells", [["<18", "18-64", ">64"], ["0", "1", "2", ">2"], [*range(12), *["other"] * 5]])
def test_bins_and_repeated_codes_stay_categories(cells):
    assert not is_mostly_numeric(pd.Series(cells * 5).astype(str))
