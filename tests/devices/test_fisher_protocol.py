"""A fitted Fisher model predicts by the measurement protocol that it was trained with."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ketlearn
from ketlearn.backends import Device, Twin
from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels import QSVC, FisherKernel, KernelTransformer, PegasosQSVC
from tests.devices.test_shot_reduction import RECORDED_ROWS
from tests.product.models import FIXTURES
from workloads.mock_ibm_service import make_chip

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning", "ignore:These results replay")
LABELS = [0, 1] * 6
NEW_ROWS = np.array([[0.125], [0.75]])


def count_prediction_shots(model, device):
    """Return the shots that `model` spends on `device` for NEW_ROWS. The two protocols take different numbers."""
    spent_before = device.spent.shots
    (model.predict if hasattr(model, "predict") else model.transform)(NEW_ROWS)
    return device.spent.shots - spent_before


def count_shots_after_load(path, cloud, **device_params):
    device = Device(cloud, 64, None, **device_params)
    return count_prediction_shots(ketlearn.load(path, backend=device), device)


@pytest.mark.parametrize("model_class", [QSVC, KernelTransformer])
def test_model_replayed_from_0_1_journal_predicts_pairwise(model_class, cloud, tmp_path):
    device = Device(cloud, 64, shutil.copy(FIXTURES / "twins-v1" / "journal.sqlite", tmp_path), random_state=3)
    model = model_class(FisherKernel(AlternatingMap(1)), backend=device).fit(RECORDED_ROWS, LABELS)
    assert cloud.service.executions == 0
    assert model.kernel_.protocol_ == "pairwise"
    assert count_prediction_shots(model, device) == len(NEW_ROWS) * len(model.basis_) * 64


@pytest.mark.parametrize(
    "model",
    [
        QSVC(FisherKernel(AlternatingMap(1))),
        QSVC(2 * FisherKernel(AlternatingMap(1)) + 1, n_landmarks=3),
        PegasosQSVC(FisherKernel(AlternatingMap(1)), n_steps=5),
    ],
    ids=["gram", "landmarks", "columns"],
)
def test_protocol_survives_new_backend_unless_it_names_one(model, cloud, tmp_path):
    model.set_params(backend=Device(cloud, 64, fisher_protocol="pairwise")).fit(RECORDED_ROWS, LABELS)
    ketlearn.save(model, path := tmp_path / "model.ketlearn")
    expected = len(NEW_ROWS) * len(model.basis_) * 64
    assert count_shots_after_load(path, cloud) == expected
    assert count_shots_after_load(path, cloud, fisher_protocol="amplitudes") != expected
    device = Device(cloud, 64, None)
    assert count_prediction_shots(model.set_params(backend=device), device) == expected


@pytest.mark.parametrize("model_class", [QSVC, PegasosQSVC])
def test_model_with_planned_shots_stores_protocol(model_class):
    twin = Twin(make_chip(), "auto", fisher_protocol="pairwise", random_state=0)
    model = model_class(FisherKernel(AlternatingMap(1)), backend=twin).fit(RECORDED_ROWS, LABELS)
    assert model.plan_ is not None
    assert model.kernel_.protocol_ == "pairwise"


def test_released_model_keeps_protocol_of_its_saved_backend():
    rows, path = np.array([[0.5, 0.25], [1.0, 0.0]]), FIXTURES / "devices-v1" / "fisher.ketlearn"
    results = {
        protocol: ketlearn.load(path, backend=Twin(make_chip(noisy=True), fisher_protocol=protocol))(rows)
        for protocol in ("auto", "pairwise", "amplitudes")
    }
    assert_allclose(results["auto"], results["pairwise"], atol=1e-12)
    assert np.abs(results["auto"] - results["amplitudes"]).max() > 1e-4
