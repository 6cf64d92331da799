"""On a device, "auto" settings are selected for its twin and its budget, and explicit settings are unchanged."""

import numpy as np
import pytest
from qiskit.providers.fake_provider import GenericBackendV2
from sklearn.datasets import load_iris, make_moons

import ketlearn
from ketlearn import ResourceError
from ketlearn.backends import Device, DryRun, NominalDevice, Simulator, Twin, estimate_cost
from ketlearn.datasets import narma
from ketlearn.feature_maps import AlternatingMap, ProductMap
from ketlearn.kernels import QSVC, FidelityKernel, ProjectedKernel
from ketlearn.reservoirs import ReservoirRegressor
from ketlearn.studies.hardware import parse_device_time
from ketlearn.variational import QNNClassifier
from workloads.five_jobs import set_stage_callback
from workloads.mock_ibm_service import make_chip

pytestmark = pytest.mark.filterwarnings("ignore:These results replay")
X, y = make_moons(120, noise=0.1, random_state=0)
SMALL_DATASET = X[:24], y[:24]
KERNEL = ProjectedKernel(AlternatingMap(), gamma=2)


def make_twin(shots="auto", **settings):
    return Twin(make_chip(noisy=True), shots, random_state=0, **settings)


def test_plan_is_the_cheapest_trial_that_ties():
    rows, labels = load_iris(return_X_y=True)
    model = QSVC(backend=make_twin()).fit(rows[::2], labels[::2])
    plan = model.plan_
    assert plan.ties
    assert all(trial.loss > plan.loss for trial in plan.trials if trial.cost.seconds < plan.cost.seconds)
    assert model.training_cost() == plan.cost
    assert model.score(rows[1::2], labels[1::2]) > 0.9


def test_smaller_budget_selects_fewer_shots_or_raises():
    large_budget_plan, small_budget_plan = (
        QSVC(KERNEL, backend=make_twin(max_seconds=seconds)).fit(X, y).plan_ for seconds in (600, 4)
    )
    assert small_budget_plan.cost.seconds <= 4 < large_budget_plan.cost.seconds
    with pytest.raises(ResourceError, match=r"max_seconds=1\."):
        QSVC(KERNEL, backend=make_twin(max_seconds=1)).fit(X, y)


def test_explicit_settings_are_unchanged():
    fidelity = FidelityKernel(ProductMap(scale=0.5))
    assert QSVC(fidelity, C=2, n_landmarks=None, backend=make_twin(100)).fit(X, y).plan_ is None
    model = QSVC(fidelity, C=2, n_landmarks=7, backend=make_twin()).fit(X, y)
    assert (type(model.kernel_), model.C_, model.n_landmarks_) == (FidelityKernel, 2, 7)
    assert QSVC(backend=make_twin(77)).fit(X, y).plan_.shots == 77


def test_fidelity_kernel_gets_landmarks_only_on_a_device():
    model = QSVC(FidelityKernel(ProductMap(scale=0.5)), backend=make_twin(1000)).fit(X, y)
    assert model.n_entries_ == 16 * 17 // 2 + 16 * len(X)
    assert model.set_params(backend=Simulator(1000)).fit(X, y).n_landmarks_ is None


def test_fit_sends_planned_shots_and_predict_repeats_low_margin_rows(cloud, tmp_path):
    model = QSVC(KERNEL, C=10, backend=(device := Device(cloud))).fit(*SMALL_DATASET)
    assert device.spent.shots == cloud.service.executions == model.plan_.cost.shots
    line = np.linspace(X[y == 0].mean(axis=0), X[y == 1].mean(axis=0), 16)
    ketlearn.save(model, tmp_path / "model.ketlearn")
    ketlearn.load(tmp_path / "model.ketlearn", backend=cloud).predict(line)
    _, initial_row_count, repeated_row_count = (
        job.executions / model.plan_.cost.shots * 24 for job in cloud.service.list_received_jobs()
    )
    assert initial_row_count == 16
    assert 0 < repeated_row_count <= 3 * 4


def test_rerun_selects_the_journaled_plan(cloud):
    def raise_connection_error():
        raise OSError("The line dropped.")

    set_stage_callback(cloud, "fetching", 1, raise_connection_error)
    with pytest.raises(ConnectionError):
        QSVC(KERNEL, backend=Device(cloud)).fit(*SMALL_DATASET)
    QSVC(KERNEL, backend=Device(cloud, max_seconds=2.5)).fit(*SMALL_DATASET)
    assert len(cloud.service.list_received_jobs()) == 1


def test_auto_shots_replay_journaled_run_at_default_shots(cloud):
    QSVC(KERNEL, backend=Device(cloud, 4096)).fit(X[:6], y[:6])
    assert QSVC(KERNEL, backend=Device(cloud)).fit(X[:6], y[:6]).plan_.shots == 4096
    assert len(cloud.service.list_received_jobs()) == 1


def test_qnn_refits_only_its_readout_on_a_twin():
    exact, model = (QNNClassifier(max_epochs=10, backend=backend).fit(X, y) for backend in (None, make_twin()))
    np.testing.assert_array_equal(model.weights_, exact.weights_)
    assert not np.allclose(model.coefficients_, exact.coefficients_)
    assert model.shots_ == len(X) * model.plan_.shots
    assert model.score(X, y) > exact.score(X, y) - 0.05


def test_default_reservoir_fills_the_chip_and_respects_explicit_window():
    u, target = narma(150)
    plan = ReservoirRegressor(backend=DryRun(NominalDevice("auto", 40, max_seconds=20))).fit(u, target).plan_
    assert plan.design in ("10 members", "20 members")
    assert plan.window < 200
    assert plan.cost.seconds < 20
    device = Device(GenericBackendV2(4, seed=0), 8, window=5)
    assert ReservoirRegressor(backend=DryRun(device)).fit(u[:40], target[:40]).plan_.window is None


def test_estimate_equals_cost_of_fitted_plan():
    model = QSVC(backend=make_twin())
    assert estimate_cost(model, X, y) == model.fit(X, y).plan_.cost


@pytest.mark.parametrize(("text", "seconds"), [("10min", 600), ("90 s", 90), ("1.5H", 5400), (45, 45), ("2m", 120)])
def test_device_time_parses_units(text, seconds):
    assert parse_device_time(text) == seconds


@pytest.mark.parametrize("text", ["-1", "soon", "10ms", ""])
def test_invalid_device_time_raises(text):
    with pytest.raises(ValueError, match="--device-time"):
        parse_device_time(text)
