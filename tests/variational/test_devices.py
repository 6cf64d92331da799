"""Variational models on a local fake device."""

import numpy as np
import pytest
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Statevector
from sklearn.datasets import make_blobs

import ketlearn
from ketlearn.backends import Device
from ketlearn.backends.gradients import open_gradient_method
from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels import FidelityKernel
from ketlearn.variational import Adam, KernelAligner, LayeredAnsatz, QNNClassifier, energy_ansatz, minimize_energy
from tests.variational.test_energy import ISING
from tests.variational.test_gradients import build_one_qubit_model, draw_model

CHIP = GenericBackendV2(3, noise_info=False, seed=0)
X, y = make_blobs(8, centers=[[-3, 0], [3, 0]], cluster_std=0.5, random_state=0)


def test_a_jacobian_is_one_job_and_its_shots_are_counted():
    model, rows, theta = draw_model(5, 3, 8)
    device = Device(CHIP, shots=4000)
    with open_gradient_method(device, *model.lowered()) as gradients:
        actual = gradients.jacobian(rows, theta)
    for measured, exact in zip(actual, model.value_and_jacobian(rows, theta), strict=True):
        np.testing.assert_allclose(measured, exact, atol=0.15)
    assert np.abs(exact).max() > 0.5
    assert (device.spent.jobs, device.spent.shots) == (1, gradients.shots_spent)
    assert gradients.shots_spent == gradients.count_gradient_shots(len(rows))


def test_shared_weight_derivative_on_device_matches_closed_form():
    derivative = build_one_qubit_model(Device(CHIP, shots=20_000)).value_and_jacobian(None, [0.3])[1].item()
    assert derivative == pytest.approx(-2.34998, abs=0.04)


@pytest.mark.parametrize("optimizer", ["gcans", Adam(0.3)])
def test_an_iteration_is_one_job(optimizer):
    device, ansatz = Device(CHIP, shots=200), energy_ansatz(ISING, 2)
    result = minimize_energy(ISING, ansatz, optimizer, initial=[1, 1, 0, 0], max_iterations=5, backend=device)
    assert (device.spent.jobs, device.spent.shots) == (5 + 1, result.shots)
    assert (result.cost.circuits, result.cost.jobs) == (device.spent.circuits, device.spent.jobs)
    assert Statevector(result.circuit).expectation_value(ISING).real < -2


def test_a_network_trains_saves_and_predicts(tmp_path):
    device = Device(CHIP, shots=100)
    model = QNNClassifier(LayeredAnsatz(1), Adam(0.2), max_epochs=3, backend=device).fit(X, y)
    assert (device.spent.jobs, device.spent.shots) == (3, model.shots_)
    assert (model.score(X, y), device.spent.jobs) == (1, 4)
    ketlearn.save(model, tmp_path / "model")
    assert ketlearn.load(tmp_path / "model", backend=CHIP).score(X, y) == 1


def test_alignment_is_close_to_the_simulator():
    kernel = FidelityKernel(AlternatingMap(1, scale=0.3))
    exact, measured = (KernelAligner(kernel, n_steps=1, backend=b).fit(X[:3], y[:3]) for b in (None, Device(CHIP, 500)))
    assert measured.history_ == pytest.approx(exact.history_, abs=0.05)


def test_training_over_device_budget_sends_no_job():
    device = Device(CHIP, shots=100, max_shots=30_000)
    with pytest.raises(ketlearn.ResourceError, match="max_shots"):
        QNNClassifier(LayeredAnsatz(1), backend=device).fit(X, y)
    assert device.spent.jobs == 0
    model = QNNClassifier(LayeredAnsatz(1), max_shots=30_000, backend=device).fit(X, y)
    assert (model.stopped_by_, 20_000 < device.spent.shots <= 30_000) == ("max_shots", True)


def test_journaled_run_repeats_without_jobs(tmp_path):
    devices = [Device(CHIP, 50, tmp_path / "journal", max_shots) for max_shots in (None, 0)]
    first, second = (minimize_energy(ISING, energy_ansatz(ISING, 2), max_iterations=2, backend=d) for d in devices)
    np.testing.assert_array_equal(first.weights, second.weights)
    assert [device.spent.jobs for device in devices] == [3, 0]


def test_cost_of_exact_run_counts_circuits_that_device_runs():
    device, ansatz = Device(CHIP, shots=20), energy_ansatz(ISING, 2)
    exact = minimize_energy(ISING, ansatz, "adam", max_iterations=2)
    minimize_energy(ISING, ansatz, "adam", max_iterations=2, backend=device)
    assert (exact.cost.circuits, exact.cost.jobs) == (device.spent.circuits, device.spent.jobs)
