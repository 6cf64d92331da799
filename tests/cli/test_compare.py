"""Tables on which a verdict can go wrong. Most are tested on their own last rows, which takes one fold and not five."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from qiskit.circuit import ParameterVector, QuantumCircuit
from sklearn.metrics import r2_score, roc_auc_score

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.datasets import UnseenCategoryWarning, make_discrete_log
from ketlearn.feature_maps import DiscreteLogMap
from ketlearn.kernels import FidelityKernel
from ketlearn.studies.tables import baselines
from ketlearn.studies.tables.circuits import as_map_or_kernel, remove_entanglement
from ketlearn.studies.tables.code_generation import generate_baseline_code
from ketlearn.studies.tables.data import TableRequest
from ketlearn.studies.tables.folds import build_experiment


def make_normal_table(rng, n_rows, n_columns):
    return pd.DataFrame(rng.normal(size=(n_rows, n_columns))).add_prefix("x")


def compare_on_last_rows(table, n_train, **kwargs):
    return ketlearn.compare(table[:n_train], "y", test=table[n_train:], **kwargs)


def execute_baseline_code(code, table):
    exec(code, scope := {"table": table})
    return scope["model"]


def test_high_frequency_target_is_not_a_quantum_win(rng):
    table = make_normal_table(rng, 170, 1).rank(pct=True).eval("y = sin(22 * x0)")
    result = compare_on_last_rows(table, 110)
    assert result.summary["outcome"] != "quantum"
    assert result.summary["baselines"]["rbf_svm"] > 0.9
    assert "110 rows and 1 column predict" in result.verdict


def test_rare_class_selects_roc_auc_and_is_detected(rng):
    table = make_normal_table(rng, 800, 2)
    table["y"] = np.where(table.x0 + 0.5 * rng.normal(size=800) > 1.75, "fraud", "fine")
    result, new_rows = compare_on_last_rows(table, 300), table[300:]
    assert result.summary["metric"] == "roc_auc"
    assert "The class 'fraud' is rare" in result.verdict
    assert (result.model.predict(new_rows)[new_rows.y == "fraud"] == "fraud").mean() > 0.5
    probabilities = result.model.predict_proba(new_rows)[:, 1]
    assert probabilities.mean() == pytest.approx((new_rows.y == "fraud").mean(), abs=0.04)
    assert result.summary["score"] == pytest.approx(roc_auc_score(new_rows.y == "fraud", probabilities), abs=0.01)
    assert result.summary["score"] > 0.85
    assert next(iter(result.summary["importance"])) == "x0"


def test_group_split_finds_no_signal_in_per_subject_labels(rng):
    subjects = np.arange(120) % 30
    table = (make_normal_table(rng, 30, 3).iloc[subjects] + 0.05 * rng.normal(size=(120, 3))).assign(
        who=subjects, y=subjects % 2
    )
    table["who"] = "P" + table["who"].astype(str)
    assert "--group who" in TableRequest(table, "y", ignore=["who"]).read_data().describe_data()
    summary = ketlearn.compare(table, "y", group="who").summary
    assert summary["outcome"] in ("no_signal", "undecided")
    assert summary["score"] < 0.75


def test_skewed_target_is_learned_on_log_scale_from_categories_and_dates(rng, command, tmp_path):
    zones, when = rng.integers(25, size=330), pd.Timestamp("2024") + pd.to_timedelta(rng.integers(3000, size=330), "h")
    logs = rng.normal(size=25)[zones] + when.hour / 12 + (when.day_of_week > 4)
    table = pd.DataFrame({"zone": [f"z{k}" for k in zones], "when": when.astype(str), "y": np.exp(logs)})
    assert "--time when" in TableRequest(table, "y").read_data().describe_data()
    result, new_rows = compare_on_last_rows(table, 250), table[250:]
    assert (result.summary["metric"], result.summary["score"] > 0.85) == ("log_r2", True)
    assert result.summary["scores"]["quantum"]["mae"] == pytest.approx(
        np.abs(result.model.predict(new_rows) - new_rows.y).mean()
    )
    for model in (execute_baseline_code(result.summary["classical_code"], table[:250]), result.baselines["linear"]):
        assert r2_score(np.log(new_rows.y), np.log(model.predict(new_rows.drop(columns="y")))) > 0.85

    result.save(tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["verdict"] == result.summary["verdict"]
    assert result.verdict.split("\n")[0][:20] in result._repr_html_()
    model = ketlearn.load(tmp_path / "model.ketlearn")
    assert model.predict(new_rows.assign(zone=new_rows.zone.str.upper())) == pytest.approx(
        result.model.predict(new_rows)
    )
    with pytest.warns(UnseenCategoryWarning, match="moon"):
        model.predict(new_rows.assign(zone="moon"))
    new_rows.to_csv(tmp_path / "new.csv", index=False)
    assert (
        f"R\u00b2 {r2_score(new_rows.y, model.predict(new_rows)):.3f}"
        in command("predict", tmp_path, tmp_path / "new.csv").err
    )


def test_time_split_trains_only_on_earlier_rows(rng):
    days = rng.permutation(60)
    table = make_normal_table(rng, 60, 1).assign(
        day=(pd.Timestamp("2024") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y"), y=days
    )
    data = TableRequest(table, "y", time=["day"]).read_data()
    assert not data.leakage_warnings
    assert all(days[train].max() < days[test].min() for train, test in data.make_split(0).folds)


def test_class_named_na_is_not_missing_in_test_file(rng, tmp_path):
    table = make_normal_table(rng, 30, 3).assign(y=["EU", "NA", "AS"] * 10)
    table.to_csv(tmp_path / "all.csv", index=False)
    table[table.y == "NA"].to_csv(tmp_path / "na.csv", index=False)
    with warnings.catch_warnings(action="ignore"):
        data = TableRequest(tmp_path / "all.csv", "y", test=tmp_path / "na.csv").read_data()
    assert (len(data.y), data.test.y.tolist()) == (30, ["NA"] * 10)
    assert "also training rows, which flatters every model: 10" in data.describe_data()


def test_test_table_accepts_other_letter_case_and_new_classes(rng):
    table = make_normal_table(rng, 12, 1).assign(y=list("ab" * 6))
    assert TableRequest(table, "y", test=table[:3].assign(y=list("Abc"))).read_data().test.y.tolist() == list("abc")


def test_recommended_cost_ties_and_is_stable_across_seeds(rng):
    table = make_normal_table(rng, 300, 4)
    table["y"] = table.eval("x0 + x1 * x2") + 0.5 * rng.normal(size=300) > 0
    summaries = [
        compare_on_last_rows(table, 120, price="1.6/second", random_state=seed).summary["hardware"] for seed in (0, 2)
    ]
    first, second = (hardware["recommended"] for hardware in summaries)
    assert 1 / 2 <= first["seconds"] / second["seconds"] <= 2
    assert first["ties"]
    assert first["price"] == pytest.approx(1.6 * first["seconds"])
    assert first["seconds"] < summaries[0]["costs"]["training"]["seconds"]
    assert first["score"] in [point["score"] for point in summaries[0]["curve"]]


def test_discrete_log_kernel_beats_extended_baselines():
    X, y = make_discrete_log(260, random_state=0)
    result = compare_on_last_rows(pd.DataFrame({"x": X[:, 0], "y": y}), 120, circuit=FidelityKernel(DiscreteLogMap()))
    assert result.summary["outcome"] == "quantum"
    assert baselines.get_extended_baselines().keys() <= result.summary["baselines"].keys()


def test_compare_uses_supplied_circuit_and_backend(rng):
    x, circuit = ParameterVector("x", 2), QuantumCircuit(3)
    circuit.ry(x[0], 0), circuit.crx(x[1], 0, 1), circuit.cz(1, 2)
    assert remove_entanglement(as_map_or_kernel(circuit), 2).circuit.num_nonlocal_gates() == 0
    table = make_normal_table(rng, 100, 2).eval("y = x0 > 0")
    result = compare_on_last_rows(table, 40, circuit=circuit, backend=Simulator(shots=1, random_state=0))
    assert (result.summary["n_qubits"], result.summary["hardware"]["shots"]) == (3, 1)
    assert result.summary["score"] < result.summary["baselines"]["unentangled"]
    with pytest.raises(ValueError, match="2 parameters, but the table gives 3 columns"):
        compare_on_last_rows(table.assign(more=table.x1**2), 40, circuit=circuit)


@pytest.mark.parametrize("metric", ["f1", "r2"])
def test_generated_code_reproduces_tested_baseline(metric, rng):
    table = make_normal_table(rng, 60, 2).eval("y = x0 * x0 + x1")
    table["y"] = table.y > 1.2 if metric == "f1" else table.y
    data = TableRequest(table, "y").read_data()
    experiment = build_experiment(data, metric, 0)
    for fit in (
        baselines.fit_linear_model,
        baselines.fit_rbf_svm,
        baselines.fit_gradient_boosting,
        baselines.fit_nearest_neighbours,
    ):
        fitted = fit(experiment.training)
        predictions = execute_baseline_code(generate_baseline_code(fitted, data, experiment), table).predict(
            data.features
        )
        expected = fitted.predict(experiment.training.X)
        assert np.mean(predictions == expected) > 0.85 if metric == "f1" else r2_score(expected, predictions) > 0.99


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"metric": "rmse"}, "roc_auc"),
        ({"group": "y"}, "is the target"),
        ({"time": "gap"}, "empty in 1 row"),
        ({"group": "one"}, "No split"),
        ({"test": pd.DataFrame({"x0": [1, 2]})}, "'y'"),
        ({"circuit": "zz"}, "QuantumCircuit"),
    ],
)
def test_invalid_arguments_raise_error_naming_the_cause(kwargs, message, rng):
    table = make_normal_table(rng, 20, 1).assign(gap=[None, *range(19)], one=1, y=[0, 1] * 10)
    with pytest.raises(ValueError, match=message):
        ketlearn.compare(table, "y", **kwargs)
