"""An exogenous category that training never saw is encoded as the training mean, as in a table."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ketlearn
from ketlearn.datasets.categories import UnseenCategoryWarning
from ketlearn.datasets.io.series import read_dataset
from ketlearn.studies.series.forecast_files import forecast_file


def make_table(past_events, future_event):
    effects = pd.Series(past_events).map({"closed": 0, "normal": 50, "sale": 100}).to_numpy()
    sold = 100 + effects + np.random.default_rng(0).normal(0, 0.1, len(effects))
    return pd.DataFrame({"event": [*past_events, future_event], "sold": [*sold, np.nan]})


def test_category_is_unseen_for_a_series_if_only_another_series_has_it():
    first = make_table(["closed", "normal", "normal", "normal"], "sale").assign(store="north")
    second = make_table(["normal", "sale", "sale", "sale"], "closed").assign(store="south")
    with pytest.warns(UnseenCategoryWarning) as warnings:
        dataset = read_dataset(pd.concat([first, second]), "sold", id="store", known="event")
    assert ["'sale'" in str(warning.message) for warning in warnings] == [True, False]
    assert_allclose(dataset.series["north"].known[-1], [0.75, 0])
    assert_allclose(dataset.series["south"].known[-1], [0.25, 0.75])


def test_fit_and_predict_forecast_the_training_mean_for_an_unseen_category(rng):
    table = make_table(rng.choice(["closed", "normal", "sale"], 60), "strike")
    with pytest.warns(UnseenCategoryWarning, match="'strike'"):
        result = ketlearn.forecast(table, "sold", 1, known="event")
    assert result.tables["forecast.csv"]["forecast"][0] == pytest.approx(table["sold"].mean(), abs=1)
    with pytest.warns(UnseenCategoryWarning, match="'strike'"):
        forecast = forecast_file(result.model, make_table(["sale"] * 30, "strike"))
    assert forecast["prediction"][0] == pytest.approx(table["sold"].mean(), abs=1)
