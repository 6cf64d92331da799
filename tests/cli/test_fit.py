import io
import json

import numpy as np
import pandas as pd
import pytest

import ketlearn
from ketlearn.studies.verdict import make_split

BASELINES = {"unentangled", "linear", "rbf_svm", "forest", "gradient_boosting"}


@pytest.fixture
def table(rng):
    """Two rings, with an ID that leaks the label, a category, a missing value, and names that need escaping."""
    points = rng.normal(size=(90, 2))
    points = points[np.argsort(np.hypot(*points.T))]
    frame = pd.DataFrame({"id": range(90), "<script>": points[:, 0], "$y_$": points[:, 1], "kind": list("abc") * 30})
    frame.loc[5, "<script>"] = None
    return frame.assign(label=np.where(frame["id"] < 45, "=1+1", "<b>\u5916</b>"), size=100 * points[:, 0] ** 2)


def test_fit_and_predict_classify_a_table_and_escape_user_text(table, command, tmp_path):
    table.to_csv(tmp_path / "data.csv", index=False)
    outcome = command("fit", tmp_path / "data.csv", "--target", "LABEL", "--ignore", "size", "--out", tmp_path / "out")
    assert outcome.code == 0
    assert "no quantum advantage" in outcome.out
    assert "Testing each model on each fold: 5 of 35, about" in outcome.err
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert [summary[key] for key in ("task", "n_rows", "n_features", "metric")] == ["classification", 90, 3, "accuracy"]
    assert set(summary["baselines"]) == BASELINES | {"majority"}
    assert summary["score"] > 0.75 > summary["baselines"]["linear"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<b>", "http://", "https://"))

    table[["kind", "$y_$", "size", "<script>"]].to_csv(tmp_path / "new.tsv", sep="\t", index=False)
    assert "On the 90 labelled rows: accuracy" in command("predict", tmp_path / "out", tmp_path / "data.csv").err
    predicted = pd.read_csv(io.StringIO(command("predict", tmp_path / "out/model.ketlearn", tmp_path / "new.tsv").out))
    assert set(predicted["prediction"]) == {"'=1+1", "<b>\u5916</b>"}
    expected = ketlearn.load(tmp_path / "out/model.ketlearn").predict(table)
    assert predicted["prediction"].str.lstrip("'").tolist() == expected.tolist()

    table[["kind", "$y_$"]].to_csv(tmp_path / "short.csv", index=False)
    failure = command("predict", tmp_path / "out", tmp_path / "short.csv")
    assert (failure.code, failure.out) == (1, "")
    assert "no column '<script>'" in failure.err


def test_fit_and_predict_regress_a_table_without_a_header(table, command, tmp_path):
    table[["<script>", "$y_$", "size"]].to_csv(tmp_path / "data.csv", index=False, header=False)
    assert command("fit", tmp_path / "data.csv", "--target", "last", "--out", tmp_path).code == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["metric"], set(summary["baselines"])) == ("r2", BASELINES | {"mean"})
    assert summary["score"] > 0.8
    (tmp_path / "one.csv").write_text("1.0,0.0\n")
    header, value = command("predict", tmp_path, tmp_path / "one.csv").out.split()
    assert (header, float(value)) == ("prediction", pytest.approx(100, abs=30))
    assert "forecasts only" in command("predict", tmp_path, tmp_path / "one.csv", "--day-first").err
    (tmp_path / "gap.csv").write_text("1.0,0.0\n,\n0.5,0.0\n")
    assert command("predict", tmp_path, tmp_path / "gap.csv").out.splitlines()[2] == '""'


def test_fit_on_noise_reports_no_signal(command, tmp_path, rng):
    pd.DataFrame(rng.normal(size=(80, 12))).add_prefix("x").assign(y=[0, 1] * 40).to_csv(tmp_path / "noise.csv")
    outcome = command("fit", tmp_path / "noise.csv", "--target", "y", "--out", tmp_path)
    assert "does not clearly beat the majority class" in outcome.out
    assert json.loads((tmp_path / "summary.json").read_text())["score"] < 0.65


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv", "--target", "label"], "No such file"),
        (["data.csv"], "--target"),
        (["data.csv", "--target", "labels"], "Did you mean 'label'"),
        (["data.csv", "--target", "label", "--task", "regression"], "not a number"),
        (["data.csv", "--target", "size", "--task", "classification"], "90 classes"),
    ],
)
def test_bad_input_prints_one_error_line(arguments, message, table, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.to_csv("data.csv", index=False)
    outcome = command("fit", *arguments, "--out", "out")
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert message in outcome.err
    assert not (tmp_path / "out").exists()


def test_quantum_model_matches_rbf_svm_on_penguins(data_directory, command, tmp_path):
    command("fit", data_directory / "tabular/penguins.csv", "--target", "species", "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["n_rows"] == 344
    assert summary["score"] > summary["baselines"]["rbf_svm"] - 0.015


def test_split_tests_every_row_once_including_singleton_classes():
    folds = make_split(np.array(list("ab" * 9 + "cd")), "classification", 0).folds
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(20))
    assert all(len({*train, *test}) == len(train) + len(test) == 20 for train, test in folds)
