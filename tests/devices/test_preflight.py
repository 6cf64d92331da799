"""A fit selects its model once, checks the cost of its measurements, and only then sends jobs."""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_moons

import ketlearn
from ketlearn import ResourceError
from ketlearn.backends import Device, DryRun, NominalDevice, Twin, budgeted
from ketlearn.backends.device.planning.auto_settings import resolve_auto_settings
from ketlearn.backends.device.planning.tie_tolerance import LossTarget, TieTolerance, search_cheapest_tie
from ketlearn.datasets import narma
from ketlearn.feature_maps import AlternatingMap, ProductMap
from ketlearn.kernels import (
    QGPC,
    QGPR,
    QKRR,
    QSVC,
    QSVR,
    FidelityKernel,
    KernelTransformer,
    PegasosQSVC,
    ProjectedKernel,
    QOneClassSVM,
)
from ketlearn.kernels.search import selection
from ketlearn.kernels.svm.solvers import HingeSolver
from ketlearn.reservoirs import ReservoirClassifier, ReservoirForecaster, ReservoirRegressor, diverse_ensemble
from ketlearn.reservoirs import device_candidates as reservoir_candidates
from ketlearn.studies.series import forecasting
from ketlearn.variational import KernelAligner, QNNClassifier
from ketlearn.variational.training import Training
from workloads.mock_ibm_service import make_chip

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning", "ignore:.*has no QubitProperties")
X, y = make_moons(16, noise=0.1, random_state=0)
INPUTS, TARGETS = narma(40)
SEQUENCES = np.random.default_rng(0).uniform(size=(6, 3))
RESERVOIR = diverse_ensemble(1, random_state=0)
# Resolving this kernel is a device call of its own, before that of the training rows.
KERNEL = ProjectedKernel(AlternatingMap(), gamma="scale")


def count_calls(monkeypatch, owner, name):
    """Return a list that gains an element at each call of `owner.name`."""
    calls, function = [], getattr(owner, name)

    def record_call(*args, **kwargs):
        calls.append(name)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize(
    ("model", "data", "owner", "name"),
    [
        (QSVC(), (X, y), HingeSolver, "_solve"),
        (QGPR(), (X, X[:, 0]), selection, "_run_trial"),
        (PegasosQSVC(n_steps=10), (X, y), selection, "_run_trial"),
        (QNNClassifier(max_epochs=2), (X, y), Training, "run"),
        (ReservoirRegressor(RESERVOIR), (INPUTS, TARGETS), reservoir_candidates, "select_candidate"),
        (ReservoirClassifier(RESERVOIR), (SEQUENCES, [0, 1] * 3), reservoir_candidates, "select_candidate"),
        (ReservoirForecaster(RESERVOIR, horizon=1), (TARGETS,), reservoir_candidates, "select_candidate"),
    ],
)
def test_budget_adds_no_model_selection(model, data, owner, name, monkeypatch):
    calls, call_counts = count_calls(monkeypatch, owner, name), []
    for max_shots in (None, 10**9):
        calls.clear()
        model.set_params(backend=Device(make_chip(), max_shots=max_shots, window=2)).fit(*data)
        call_counts.append(len(calls))
    assert call_counts[0] == call_counts[1] > 0


@pytest.mark.parametrize(
    "model",
    [
        QSVC(KERNEL),
        QSVR(KERNEL),
        QKRR(KERNEL),
        QGPR(KERNEL),
        QGPC(KERNEL),
        QOneClassSVM(KERNEL),
        PegasosQSVC(KERNEL, n_steps=100),
        KernelTransformer(KERNEL),
        KernelAligner(n_steps=50),
        QNNClassifier(max_epochs=50),
    ],
    ids=lambda model: type(model).__name__,
)
def test_fit_over_budget_sends_no_job(model):
    first_call = DryRun(Device(make_chip(), 8))
    ProjectedKernel(AlternatingMap(), backend=first_call)(X)
    device = Device(make_chip(), 8, max_shots=first_call.cost.shots + 1)
    with pytest.raises(ResourceError, match="In a dry run"):
        model.set_params(backend=device).fit(X, y)
    assert device.spent.jobs == 0


def test_search_that_needs_the_device_is_checked_before_its_first_job(monkeypatch):
    monkeypatch.setattr(selection, "select_simulated_kernel", lambda kernel, X: kernel)
    kernels = [FidelityKernel(ProductMap(scale=scale)) for scale in (0.5, 1.0)]
    matrix_shots = 8 * len(X) * (len(X) + 1) // 2
    device = Device(make_chip(), 8, max_shots=2 * matrix_shots)
    with pytest.raises(ResourceError, match="In a dry run"):
        QSVC(kernels, backend=device).fit(X, y)
    assert device.spent.jobs == 0


def test_budgeted_function_checks_all_nested_fits_before_the_first():
    @budgeted
    def fit_all(models):
        return [model.fit(X, y) for model in models]

    matrix_shots = 8 * len(X) * (len(X) + 1) // 2
    device = Device(make_chip(), 8, max_shots=matrix_shots + 1)
    with pytest.raises(ResourceError, match="In a dry run"):
        fit_all([QSVC(FidelityKernel(ProductMap()), backend=device) for _ in range(2)])
    assert device.spent.jobs == 0


def test_panel_selects_each_model_once_and_checks_all_series_together(monkeypatch):
    table = pd.DataFrame({"store": np.repeat(["a", "b"], 40), "sales": np.concatenate([TARGETS, TARGETS[::-1]])})
    dataset = forecasting.read_dataset(table, "sales", id="store")
    calls = count_calls(monkeypatch, reservoir_candidates, "select_candidate")

    def fit_panel(device):
        models = [ReservoirForecaster(RESERVOIR, horizon=1, backend=device) for _ in dataset.series]
        return forecasting._fit_and_forecast(models, dataset, 0.9)

    device = Device(make_chip(), max_shots=10**9, window=2)
    assert len(fit_panel(device)) == len(calls) == 2
    fit_panel(dry_run := DryRun(Device(make_chip(), 8, window=2)))
    limited_device = Device(make_chip(), 8, max_shots=dry_run.cost.shots - 1, window=2)
    with pytest.raises(ResourceError, match="In a dry run"):
        fit_panel(limited_device)
    assert limited_device.spent.jobs == 0


def test_refused_refit_keeps_the_fitted_model():
    model = QSVC(KERNEL, standardize=True).fit(X, y)
    expected = model.decision_function(X)
    with pytest.raises(ResourceError):
        model.set_params(backend=Device(make_chip(), 8, max_shots=1)).fit(10 * X + 3, 1 - y)
    np.testing.assert_array_equal(model.set_params(backend=None).decision_function(X), expected)


def test_plan_leaves_the_shared_twin_unchanged_and_draws_new_shots():
    twin = Twin(make_chip(noisy=True), "auto", random_state=0)
    model = QSVC(KERNEL, backend=twin).fit(X, y)
    assert model.kernel_.backend is twin
    assert twin.shots == "auto"
    assert not np.array_equal(model.decision_function(X), model.decision_function(X))


def test_resolved_dry_run_counts_into_the_original():
    dry_run = DryRun(NominalDevice("auto"))
    FidelityKernel(ProductMap(), resolve_auto_settings(dry_run, 10))(X[:3])
    assert dry_run.cost.shots == 6 * 10


@pytest.mark.parametrize(
    ("tolerance", "loss", "expected"),
    [
        (TieTolerance(50), 0.1, 2 / 50),
        (TieTolerance(200), 0.1, 0.015),
        (TieTolerance(100_000), 0.1, 0.01),
        (TieTolerance(100, trivial_loss=1.0), 0.5, 0.1),
        (TieTolerance(100, trivial_loss=1.0, error_power=1), 0.5, 0.05),
        (TieTolerance(100, trivial_loss=2.0), 0.0, 0.01),
    ],
)
def test_tie_tolerance_is_a_bounded_standard_error(tolerance, loss, expected):
    assert tolerance.compute_tolerance(loss) == pytest.approx(expected)


def test_search_stops_at_the_first_tie():
    losses = [0.3, 0.125, 0.11, 0.0]
    result = search_cheapest_tie(range(4), losses.__getitem__, LossTarget(0.1, TieTolerance(100)))
    assert (len(result.trials), result.tie.option, result.cheapest_near_best.option) == (3, 2, 1)
    assert search_cheapest_tie(range(2), losses.__getitem__, LossTarget(0.1, TieTolerance(100))).tie is None


def test_package_has_at_most_four_context_variables():
    locations = []
    for path in Path(ketlearn.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "ContextVar" in source:
            calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
            locations += [f"{path.name}:{call.lineno}" for call in calls if "ContextVar" in ast.unparse(call.func)]
    assert 0 < len(locations) <= 4, locations
