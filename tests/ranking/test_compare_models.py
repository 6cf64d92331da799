"""The scores, statistics and output files of `compare_models`, against scikit-learn, SciPy and closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.datasets import make_classification, make_regression
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import ExtraTreeClassifier

from ketlearn import compare_models
from ketlearn.studies.ranking import statistics
from ketlearn.studies.verdict import METRICS, Comparison, make_split

X, Y = make_classification(80, 4, random_state=0)
X_REGRESSION, Y_REGRESSION = make_regression(80, 3, noise=20, random_state=0)


class ColumnRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, column=0):
        self.column = column

    def fit(self, X, y):
        return self

    def predict(self, X):
        return X[:, self.column]


class FaultyClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, fault="raise"):
        self.fault = fault

    def fit(self, X, y):
        if self.fault == "raise" and X.shape[1] == 4:
            raise RuntimeError("4 columns")
        return self

    def predict(self, X):
        return {"label": np.full(len(X), 7), "shape": np.zeros(3)}.get(self.fault, np.zeros(len(X)))


@pytest.mark.parametrize(
    ("model", "data", "metric", "scoring"),
    [
        (LogisticRegression(), (X, np.array(["no", "yes"])[Y]), "auto", "accuracy"),
        (LogisticRegression(), (sparse.coo_array(X), Y), "roc_auc", "roc_auc"),
        (LogisticRegression(), (pd.DataFrame(X, index=np.arange(80)[::-1]), pd.Series(Y == 1)), "auto", "accuracy"),
        (Ridge(), (X_REGRESSION.tolist(), Y_REGRESSION.tolist()), "auto", "r2"),
        (Ridge(), (X_REGRESSION, Y_REGRESSION), "mae", "neg_mean_absolute_error"),
    ],
)
def test_fold_scores_equal_those_of_scikit_learn(model, data, metric, scoring):
    result = compare_models({"first": model, "second": model}, {"data": data}, metric=metric, random_state=3)
    folds = make_split(np.asarray(data[1]), METRICS[result.estimates.metric[0]].task, 3).folds
    expected = np.abs(cross_val_score(model, *data, cv=folds, scoring=scoring))
    assert list(result.scores) == ["dataset", "model", "repeat", "fold", "score", "fit_seconds"]
    assert_allclose(result.scores.score, np.tile(expected, 2))
    assert result.differences.outcome.tolist() == ["tie"]
    assert result.ranks.tolist() == [1.5, 1.5]


def test_holdout_intervals_equal_scipy_paired_t_intervals_with_both_corrections():
    random = np.random.default_rng(0)
    y = random.normal(size=100)
    predictions = y[:, None] + random.normal(size=(100, 3)) * [0.1, 1, 1]
    data = predictions[:80], y[:80], predictions[80:], y[80:]
    models = {str(column): ColumnRegressor(column) for column in range(3)}
    result = compare_models(models, {"first": data, "second": data}, metric="mae", repeat_count=2)
    losses = np.abs(predictions - y[:, None])[80:]
    for row in result.differences.itertuples():
        test = stats.ttest_rel(losses[:, int(row.other_model)], losses[:, int(row.model)])
        low, high = test.confidence_interval(1 - 0.05 / 6)
        expected_margin = (high - low) / 2 * np.sqrt(1 + 20 / 80)  # Nadeau and Bengio's factor.
        assert_allclose([row.difference, row.high - row.difference], [(low + high) / 2, expected_margin])
    assert result.differences.outcome.tolist() == ["better", "better", "tie"] * 2
    assert_allclose(result.estimates.score[0], metrics.mean_absolute_error(y[80:], predictions[80:, 0]))
    assert result.ranks.index[0] == "0"


def test_equally_good_models_differ_in_at_most_five_percent_of_studies():
    random, false_positive_count = np.random.default_rng(0), 0
    y = np.arange(200) % 2
    split = make_split(y, "classification", 0)
    for _ in range(100):
        predictions = {name: y ^ (random.random(200) < 0.3) for name in "abcdef"}
        folds = [{name: values[test] for name, values in predictions.items()} for _, test in split.folds]
        comparison = Comparison.from_folds("classification", y, split, folds, "")
        false_positive_count += (statistics.build_differences_table({"null": [comparison]}).outcome != "tie").any()
    assert false_positive_count <= 5


@pytest.mark.parametrize(("model_count", "quantile"), [(2, 1.960), (4, 2.569), (10, 3.164)])
def test_critical_difference_matches_the_table_of_demsar(model_count, quantile):
    expected = quantile * np.sqrt(model_count * (model_count + 1) / (6 * 14))
    assert statistics.compute_critical_difference(model_count, 14) == pytest.approx(expected, rel=1e-3)


def test_repeats_are_reproducible_and_seed_only_unseeded_models():
    models = {"unseeded": ExtraTreeClassifier(), "seeded": ExtraTreeClassifier(random_state=5)}
    datasets = {"folds": (X, Y), "holdout": (X[:30], Y[:30], X[30:], Y[30:])}
    first, second = (compare_models(models, datasets, repeat_count=4).scores for _ in range(2))
    assert first.score.tolist() == second.score.tolist()
    scores = first.groupby(["dataset", "model", "repeat"]).score.agg(tuple)
    assert scores["folds", "seeded"].nunique() > 1
    assert scores["holdout", "unseeded"].nunique() > 1
    assert set(scores["holdout", "seeded"]) == {(models["seeded"].fit(X[:30], Y[:30]).score(X[30:], Y[30:]),)}


def test_duplicate_rows_do_not_leak_into_test_folds():
    y = np.random.default_rng(0).integers(2, size=80)
    result = compare_models({"nearest": KNeighborsClassifier(1)}, {"noise": (np.tile(X, (3, 1)), np.tile(y, 3))})
    assert result.estimates.score[0] < 0.7


def test_failed_model_is_recorded_and_ranks_last(tmp_path):
    models = {fault: FaultyClassifier(fault) for fault in ("raise", "label", "shape")} | {"Bayes": GaussianNB()}
    result = compare_models(models, {"wide": (X, Y), "narrow": (X[:, :3], Y)})
    errors = result.failures.set_index(["dataset", "model"]).error
    assert errors["wide", "raise"] == "RuntimeError: 4 columns"
    assert "returned 7" in errors["narrow", "label"]
    assert "shape (3,)" in errors["narrow", "shape"]
    assert result.scores.score.isna().sum() == 5 * len(errors) == 25
    assert result.ranks.to_dict() == {"Bayes": 1, "raise": 2.5, "label": 3.25, "shape": 3.25}
    assert result.to_latex().count("failed") == 5
    result.save(tmp_path)
    assert len(json.loads((tmp_path / "summary.json").read_text())["failures"]) == 5


def test_mixed_tasks_and_a_data_set_without_scores_give_a_report():
    models = {"classifier": DummyClassifier(), "regressor": DummyRegressor(), "Bayes": GaussianNB()}
    result = compare_models(models, {"labels": (X, Y), "values": (X_REGRESSION, Y_REGRESSION)})
    assert result.failures.model.tolist() == ["regressor", "classifier", "Bayes"]
    assert "On labels, Bayes scores best" in repr(result)
    assert "no model has a score" in compare_models({"a": FaultyClassifier()}, {"b": (X, Y)})._repr_html_()


def test_names_stay_text_in_latex_csv_and_html(tmp_path):
    names = [r"[1] 50% a_b & \input{x} $", "=SUM(A1)<script>"]
    models = dict(zip(names, [GaussianNB(), DummyClassifier()], strict=True))
    result = compare_models(models, {"#1\n~^": (X, Y)})
    paths = {path.name: path for path in result.save(tmp_path / "output")}
    lines = paths["table.tex"].read_text().splitlines()
    assert lines[2] == r"Model & \#1 \textasciitilde{}\textasciicircum{} & Mean rank \\"
    assert lines[5].startswith(r"{[}1{]} 50\% a\_b \& \textbackslash{}input\{x\} \$ & \textbf{")
    assert lines[6].startswith(r"=SUM(A1)\textless{}script\textgreater{} & 50.0\% $\pm$ ")
    assert pd.read_csv(paths["estimates.csv"]).model.tolist() == [names[0], "'" + names[1]]
    assert_allclose(pd.read_csv(paths["scores.csv"]).score, result.scores.score)
    page = paths["report.html"].read_text()
    assert "<script>" not in page
    assert page.count("<img") == 1


def test_verbose_reports_progress(capsys):
    compare_models({"Bayes": GaussianNB()}, {"data": (X, Y)}, verbose=True)
    assert "5 of 5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y, X), "must be a tuple"),
        ((X, Y[1:]), "inconsistent numbers"),
        ((X, np.where(Y, np.nan, 0)), "y is missing"),
        ((X, X), "one target for each row"),
        ((None, Y), "X must be"),
        ((X[:5], Y[:5]), "at least 10"),
        ((X, X[:, 0]), "two classes"),
    ],
)
def test_invalid_data_set_raises_with_its_name(data, message):
    with pytest.raises(ValueError, match=rf"datasets\['bad'\].*{message}"):
        compare_models({"Bayes": GaussianNB()}, {"good": (X, Y), "bad": data})
