"""Initial weights, user-defined losses, and the optimisers that do not follow the raw gradient."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.quantum_info import SparsePauliOp, Statevector
from sklearn.datasets import make_moons

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.backends.gradients import open_gradient_method
from ketlearn.datasets import make_ground_states
from ketlearn.feature_maps import StateMap
from ketlearn.variational import (
    SPSA,
    Adam,
    NaturalGradient,
    QNNClassifier,
    QNNRegressor,
    QuantumModel,
    ScipyOptimizer,
    minimize_energy,
)

X, CLASSES = make_moons(80, noise=0.1, random_state=0)
Y = 100 + 30 * np.sin(X[:, 0]) + 20 * X[:, 1]


@pytest.mark.parametrize("optimizer", ["L-BFGS-B", "slsqp", "cobyla", "spsa", "natural"])
def test_each_optimizer_lowers_loss_and_generalizes(optimizer):
    model = QNNClassifier(optimizer=optimizer, max_epochs=80).fit(X[:60], CLASSES[:60])
    assert model.history_["loss"][-1] < 0.7 * model.history_["loss"][0]
    assert model.score(X[60:], CLASSES[60:]) >= 0.85


@pytest.mark.parametrize("optimizer", ["spsa", "natural", "cobyla", "bfgs"])
def test_each_optimizer_stays_within_shot_budget(optimizer):
    budget, backend = 3e6 if optimizer in ("natural", "bfgs") else 1e5, Simulator(shots=100, random_state=0)
    model = QNNClassifier("plain", optimizer, max_shots=budget, backend=backend).fit(X, CLASSES)
    assert model.stopped_by_ == "max_shots"
    assert budget / 2 < model.shots_ <= budget


def estimate_descent_direction(optimizer, model, weights, repeats=1):
    with open_gradient_method(Simulator(), *model.lowered()) as gradients:
        estimator = optimizer._build_gradient_estimator(gradients, Simulator(), np.random.default_rng(0))
        return np.mean([estimator.vjp(np.empty((1, 0)), weights, np.ones_like) for _ in range(repeats)], axis=0)


def test_natural_and_spsa_directions_match_qiskit_states(rng):
    circuit = efficient_su2(2, reps=1)
    model, weights = QuantumModel(circuit, [], circuit.parameters, [SparsePauliOp(["ZX", "YI"])]), rng.normal(size=8)
    gradient = model.gradient(None, weights, [[1.0]])

    def compute_state(shift):
        return Statevector(circuit.assign_parameters(weights + shift)).data

    tangents = np.array([compute_state(shift) - compute_state(-shift) for shift in 1e-5 * np.eye(8)]) / 2e-5
    overlaps = tangents.conj() @ compute_state(0)
    metric = (tangents.conj() @ tangents.T - np.outer(overlaps, overlaps.conj())).real
    expected = np.linalg.solve(metric + 0.05 * np.eye(8), gradient)
    assert_allclose(
        estimate_descent_direction(NaturalGradient(regularization=0.05), model, weights), expected, atol=1e-7
    )
    assert_allclose(estimate_descent_direction(SPSA(perturbation=1e-3), model, weights, 1000), gradient, atol=0.15)


def test_training_starts_from_initial_weights():
    x, w, circuit = ParameterVector("x", 2), ParameterVector("w", 2), QuantumCircuit(1)
    circuit.ry(w[0] * x[0] + w[1] * x[1], 0)
    network = QNNRegressor(QuantumModel(circuit, x, w, ["Z"]), initial_weights=[7, -3], max_epochs=1)
    # The first step moves only the readout, which starts at zero.
    assert_allclose(network.fit(X[:20], Y[:20]).weights_, [7, -3])


@pytest.mark.parametrize(("model_class", "y"), [(QNNClassifier, CLASSES), (QNNRegressor, Y)])
def test_warm_start_resumes_from_previous_fit(model_class, y):
    model = model_class(max_epochs=20, warm_start=True, alpha=0).fit(X, y)
    if model_class is QNNClassifier:
        expected = -np.log(model.predict_proba(X[:30])[np.arange(30), y[:30]]).mean()
    else:
        expected = 1 - model.score(X[:30], y[:30])
    assert_allclose(model.fit(X[:30], y[:30]).history_["loss"][0], expected)
    with pytest.raises(ValueError, match="warm_start"):
        model.set_params(ansatz="plain").fit(X, y)


def test_user_loss_matches_built_in_loss_and_fits_quantile(rng):
    def compute_log_loss(codes, probabilities):
        return -np.log(probabilities[np.arange(len(codes)), codes])

    for model_class, y, loss in [
        (QNNClassifier, CLASSES, compute_log_loss),
        (QNNRegressor, Y, lambda y, prediction: (y - prediction) ** 2),
    ]:
        custom, default = (model_class(loss=choice, max_epochs=5).fit(X, y) for choice in (loss, None))
        assert_allclose(custom.history_["loss"], default.history_["loss"], rtol=1e-3)
    noisy = 1e-6 * (Y + 10 * rng.normal(size=80))
    upper = QNNRegressor(loss=lambda y, prediction: np.maximum(0.85 * (y - prediction), 0.15 * (prediction - y))).fit(
        X, noisy
    )
    assert 0.72 < (noisy < upper.predict(X)).mean() < 0.95
    with pytest.raises(ValueError, match="one number for each"):
        QNNRegressor(loss=lambda y, prediction: np.mean((y - prediction) ** 2)).fit(X, Y)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_network_trains_on_quantum_state_rows(is_mixed):
    states, y = make_ground_states(40, 3, margin=0.4, random_state=0)
    rows = 0.8 * states[:, :, None] * states[:, None] + 0.2 * np.eye(8) / 8 if is_mixed else states
    network = QNNClassifier(StateMap(real_amplitudes(3, reps=1)), "l-bfgs-b", observables=["ZII"], max_epochs=10)
    assert network.fit(rows[:25], y[:25]).score(rows[25:], y[25:]) > 0.9


@pytest.mark.parametrize("optimizer", ["spsa", "natural", "cobyla", ScipyOptimizer("BFGS")])
def test_explain_accepts_every_network_optimizer(optimizer):
    assert "Each training step" in str(ketlearn.explain(QNNClassifier(optimizer=optimizer), X[:8]))


def test_full_batch_optimizer_rejects_mini_batches_and_energies():
    with pytest.raises(ValueError, match="leave out batch_size=10"):
        QNNClassifier(optimizer="bfgs", batch_size=10).fit(X, CLASSES)
    with pytest.raises(ValueError, match="only trains networks"):
        minimize_energy(SparsePauliOp("Z"), optimizer="bfgs")


def test_network_builds_gates_for_any_optimizer_that_declares_the_need():
    class GateCountingAdam(Adam):
        def _build_gradient_estimator(self, gradients, backend, rng):
            gate_counts.append(len(gradients.program.gates))
            return gradients

    class GateRequiringAdam(GateCountingAdam):
        _requires_gates = True

    gate_counts = []
    states, y = make_ground_states(8, 3, margin=0.4, random_state=0)
    for optimizer in (GateCountingAdam(), GateRequiringAdam()):
        QNNClassifier(StateMap(real_amplitudes(3, reps=1)), optimizer, max_epochs=1).fit(states, y)
    assert gate_counts[0] < gate_counts[-1]
