import numpy as np
import pytest
from numpy.testing import assert_allclose

import ketlearn
from ketlearn import ConcentrationWarning
from ketlearn.backends import Simulator
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import (
    QSVC,
    QSVR,
    AlignedKernel,
    DualQSVC,
    FidelityKernel,
    KernelSearch,
    KernelTransformer,
    PegasosQSVC,
    ProjectedKernel,
)
from ketlearn.noise import GlobalDepolarizing

X = np.random.default_rng(0).normal(size=(30, 2))
Y = (X[:, 0] > 0).astype(int)
KERNEL = FidelityKernel(AlternatingMap(scale=0.5))
ESTIMATOR_CLASSES = [QSVC, QSVR, DualQSVC, PegasosQSVC, KernelTransformer]


class OverlapOnlyBackend:
    def __init__(self):
        self.calls = 0

    def overlaps(self, left, right=None, protocol="inversion"):
        self.calls += 1
        return Simulator().overlaps(left, right, protocol)


def compute_outputs(model):
    method_name = next(name for name in ("decision_function", "predict", "transform") if hasattr(model, name))
    return getattr(model, method_name)(X)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_a_backend_with_only_overlaps_trains_and_predicts(estimator_class):
    backend = OverlapOnlyBackend()
    model = estimator_class(KERNEL, backend=backend).fit(X, Y)
    training_calls = backend.calls
    assert_allclose(compute_outputs(model), compute_outputs(estimator_class(KERNEL).fit(X, Y)), atol=1e-8)
    assert 0 < training_calls < backend.calls


def test_auto_selects_kernel_that_backend_supports():
    assert isinstance(QSVC(backend=OverlapOnlyBackend()).fit(X, Y).kernel_, FidelityKernel)


@pytest.mark.parametrize("param_name", ["backend", "kernel__backend"])
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_a_fitted_model_moves_to_a_new_backend_and_back(estimator_class, param_name):
    model, backend = estimator_class(FidelityKernel(KERNEL.feature_map)).fit(X, Y), OverlapOnlyBackend()
    exact = compute_outputs(model)
    assert_allclose(compute_outputs(model.set_params(**{param_name: backend})), exact)
    assert_allclose(compute_outputs(model.set_params(**{param_name: None})), exact)
    assert backend.calls == 1


def test_mitigation_is_measured_again_on_a_new_backend():
    model = QSVR(FidelityKernel(KERNEL.feature_map, mitigation="fit")).fit(X, Y)
    exact = model.predict(X)
    for backend in (Simulator(noise=GlobalDepolarizing(0.3)), None):
        assert_allclose(model.set_params(backend=backend).predict(X), exact, atol=1e-9)


@pytest.mark.parametrize("shots", [None, 100])
def test_usage_counts_are_unchanged_by_new_backend(shots, tmp_path):
    model = QSVC(KERNEL, backend=Simulator(shots)).fit(X, Y)
    ketlearn.save(model, tmp_path / "model")
    loaded = ketlearn.load(tmp_path / "model", backend=Simulator(9))
    for variant in (model.set_params(backend=Simulator(7)), loaded):
        variant.predict(X)
        assert (variant.n_circuits_, variant.n_shots_) == (465, 465 * (shots or 0))


class FakeWideBackend:
    """A fake device that accepts circuits too wide to simulate."""

    def expectations(self, batch: CircuitBatch, paulis):
        return np.tanh(batch.rows[:, np.arange(len(paulis)) % 44])


WIDE_KERNEL = ProjectedKernel(ZZMap())


@pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")
@pytest.mark.parametrize(
    "model",
    [
        PegasosQSVC(WIDE_KERNEL),
        QSVC([WIDE_KERNEL, WIDE_KERNEL.exp()], "auto"),
        QSVC(AlignedKernel(WIDE_KERNEL + WIDE_KERNEL**2)),
        QSVC(KernelSearch(["projected"], ZZMap())),
    ],
    ids=["Pegasos", "list", "aligned", "search"],
)
def test_circuit_too_wide_to_simulate_trains_on_its_backend(model, rng):
    rows = rng.normal(size=(20, 44)) + Y[:20, None]
    assert model.set_params(backend=FakeWideBackend()).fit(rows, Y[:20]).score(rows, Y[:20]) > 0.9


def test_concentration_warning_omits_scale_if_simulation_is_too_large(rng):
    with pytest.warns(ConcentrationWarning, match="Standardise"):
        model = QSVC(WIDE_KERNEL, backend=FakeWideBackend()).fit(rng.normal(size=(30, 44)), Y)
    assert len(model.basis_) == 30
