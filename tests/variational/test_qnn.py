import json
import pickle

import numpy as np
import pandas as pd
import pytest
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from sklearn import datasets
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.noise import AmplitudeDamping
from ketlearn.studies.tables.qnn_learner import QNNLearner
from ketlearn.studies.tables.tuning import TrainingSet
from ketlearn.studies.verdict.metrics import METRICS
from ketlearn.variational import (
    GCANS,
    SGDDS,
    Adam,
    EarlyStopping,
    KernelAligner,
    LayeredAnsatz,
    QNNClassifier,
    QNNRegressor,
    QuantumModel,
)

X, y = datasets.make_blobs(60, centers=[[-3, 0], [3, 0], [0, 4]], cluster_std=0.6, random_state=0)
SMALL_ANSATZ = LayeredAnsatz(layers=1)


@parametrize_with_checks([QNNClassifier(max_epochs=10), QNNRegressor(max_epochs=10), KernelAligner(n_steps=2)])
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer])
def test_defaults_train_without_tuning(load):
    assert cross_val_score(QNNClassifier(), *load(return_X_y=True), cv=3).mean() >= 0.93


def test_the_regressor_learns_products_and_stays_finite_outside():
    rows, target = datasets.make_friedman1(300, 5, random_state=0)
    train, test, train_target, test_target = train_test_split(rows, 1e6 * target, random_state=0)
    model = QNNRegressor().fit(train, train_target)
    assert model.score(test, test_target) > 0.9
    assert np.abs(model.predict(1e9 * test)).max() < 1e8


def test_one_column_reaches_high_frequencies():
    rows = np.linspace(-3, 3, 300)[:, None]
    assert QNNRegressor().fit(rows[::2], np.sin(3 * rows[::2, 0])).score(rows[1::2], np.sin(3 * rows[1::2, 0])) > 0.9


def test_classifier_fits_twelve_string_labels():
    rows, codes = datasets.make_blobs(240, 6, centers=12, cluster_std=0.2, random_state=0)
    names = np.array(list("lkjihgfedcba"))[codes]
    assert QNNClassifier().fit(rows, names).score(rows, names) == 1


@pytest.mark.parametrize("ansatz", ["plain", LayeredAnsatz(n_qubits=1), LayeredAnsatz(2, n_qubits=5, entangle=False)])
def test_built_in_ansatz_variants_separate_blobs(ansatz):
    assert QNNClassifier(ansatz).fit(X, y).score(X, y) == 1


def build_custom_model(scale=1.0):
    x, w = ParameterVector("x", 2), ParameterVector("w", 2)
    circuit = QuantumCircuit(2)
    circuit.ry(x[0] / 3 + w[0], 0)
    circuit.ry(x[1] / 3 + w[1], 1)
    circuit.crx(w[0] * w[1], 0, 1)
    return QuantumModel(circuit, x, w, [SparsePauliOp(["IX", "II"], [scale, scale]), SparsePauliOp("XI")])


def test_custom_model_predictions_ignore_observable_scale():
    unscaled, scaled = (QNNClassifier(build_custom_model(scale), max_epochs=30).fit(X, y) for scale in (1.0, 1e4))
    assert unscaled.score(X, y) == 1
    np.testing.assert_allclose(unscaled.predict_proba(X), scaled.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "gcans"},
        {"optimizer": "icans"},
        {"optimizer": SGDDS(shots=20)},
        {"optimizer": Adam(shots=20)},
        {"backend": Simulator(shots=50, random_state=0)},
        {"backend": Simulator(shots=20, random_state=0), "optimizer": GCANS()},
        {"backend": Simulator(shots=50, noise=AmplitudeDamping(0.02), random_state=0)},
    ],
    ids=str,
)
def test_training_with_shots_is_accurate_and_counts_them(settings):
    model = QNNClassifier(SMALL_ANSATZ, max_epochs=30, **settings).fit(X, y)
    assert model.score(X, y) > 0.95
    assert model.shots_ == model.history_["shots"][-1] > 0


@pytest.mark.parametrize("settings", [{"optimizer": "gcans"}, {"backend": Simulator(shots=5, random_state=0)}])
def test_shots_never_exceed_max_shots(settings):
    stopping = EarlyStopping(patience=99, validation_fraction=0.2)
    model = QNNClassifier(SMALL_ANSATZ, max_shots=30_000, early_stopping=stopping, **settings).fit(X, y)
    assert (model.stopped_by_, 15_000 < model.shots_ <= 30_000) == ("max_shots", True)
    with pytest.raises(ketlearn.ResourceError, match="max_shots"):
        QNNClassifier(max_shots=10, **settings).fit(X, y)


def test_early_stopping_keeps_the_best_epoch(rng):
    epochs = []
    model = QNNRegressor(early_stopping=EarlyStopping(patience=3, validation_fraction=0.3))
    model.fit(X, rng.normal(size=len(X)), callback=epochs.append)
    best = min(epochs, key=lambda epoch: epoch.validation_loss)
    assert (model.stopped_by_, best.number < model.n_iter_) == ("early_stopping", True)
    np.testing.assert_array_equal(model.weights_, best.weights)


def test_a_callback_stops_and_progress_goes_to_standard_error(capsys):
    model = QNNClassifier(verbose=True).fit(X, y, callback=lambda epoch: epoch.number == 3)
    assert (model.n_iter_, model.stopped_by_) == (3, "callback")
    out, err = capsys.readouterr()
    assert (out, "Training" in err) == ("", True)


@pytest.mark.parametrize(
    "change",
    [{"alpha": 30}, {"batch_size": 7}, {"standardize": False}, {"random_state": 1}, {"ansatz": "plain"}],
)
def test_each_parameter_changes_predictions(change):
    default, changed = (QNNClassifier(max_epochs=2, **settings).fit(X, y) for settings in ({}, change))
    assert not np.allclose(default.predict_proba(X), changed.predict_proba(X))


def test_grid_search_sets_ansatz_parameters():
    search = GridSearchCV(QNNClassifier(LayeredAnsatz(), max_epochs=2), {"ansatz__layers": [1]}, cv=2).fit(X, y)
    assert search.best_estimator_.model_.n_weights == 8


@pytest.mark.parametrize("ansatz", ["reuploading", build_custom_model()])
def test_predictions_are_unchanged_by_saving_and_pickling(ansatz, tmp_path):
    model = QNNClassifier(ansatz, Adam(0.1), max_epochs=3, early_stopping=EarlyStopping()).fit(X, y)
    ketlearn.save(model, tmp_path / "model")
    for copy in (ketlearn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ansatz": "deep"}, "reuploading"),
        ({"ansatz": QuantumCircuit(2)}, "QuantumModel"),
        ({"optimizer": "sgd"}, "gcans"),
        ({"batch_size": 0}, "batch_size"),
        ({"early_stopping": 3}, "early_stopping"),
        ({"optimizer": SGDDS(learning_rate=1e6), "early_stopping": False}, "diverged"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_invalid_parameters_raise_value_error(settings, message):
    with pytest.raises(ValueError, match=message):
        QNNRegressor(**settings).fit(X, y)


def test_fit_and_predict_commands_use_qnn(command, tmp_path):
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": np.array(list("pqr"))[y]}).to_csv(tmp_path / "t.csv", index=False)
    assert command("fit", tmp_path / "t.csv", "--target", "kind", "--model", "qnn", "--out", tmp_path).code == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["score"], summary["n_qubits"]) == (1, 2)
    lines = command("predict", tmp_path / "model.ketlearn", tmp_path / "t.csv").out.splitlines()
    assert [line[0] for line in lines[1:]] == ["pqr"[code] for code in y]


@pytest.mark.parametrize("metric", ["balanced_accuracy", "f1"])
def test_a_study_weights_a_rare_class_and_keeps_its_probabilities(metric):
    rows = np.random.default_rng(0).normal(size=(1500, 2))
    is_rare = np.random.default_rng(1).uniform(size=1500) < 0.06 * np.exp(rows[:, 0] - 0.5)
    training = TrainingSet(rows[:500], is_rare[:500], METRICS[metric], 0)
    weighted, unweighted = QNNLearner().fit(training, None), QNNClassifier().fit(training.X, training.y)
    scores = [get_scorer(metric)(model, rows[500:], is_rare[500:]) for model in (weighted, unweighted)]
    assert scores[0] > scores[1] + 0.08
    assert weighted.predict_proba(rows[500:])[:, 1].mean() == pytest.approx(0.06, abs=0.03)


def test_study_reports_whether_network_simulation_was_exact():
    training = TrainingSet(X, y, METRICS["accuracy"], 0)
    fitted = QNNClassifier(max_epochs=1, backend=Simulator(tolerance=0.01)).fit(X, y)
    assert "simulated exactly" in QNNLearner().describe_simulation(fitted, training, None).sentence
    assert "error of 0.004" in QNNLearner().describe_simulation(fitted, training, 0.004).sentence
