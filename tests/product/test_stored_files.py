"""Files that version 0.1 wrote, from the commands and from devices. They are never regenerated."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import qiskit_ibm_runtime
from numpy.testing import assert_allclose

import ketlearn
from ketlearn import kernels, reservoirs, variational
from ketlearn.backends import Device, Simulator
from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels.scaling import BoundedScaler
from tests.product.models import FIDELITY, FIXTURES, LABELS, LAYERED, ModelCase
from workloads.mock_ibm_service import Cloud, Sampler

COMMANDS, DEVICES = FIXTURES / "commands-v1", FIXTURES / "devices-v1"
INPUTS = {
    "classes": "table.csv",
    "quantity": "table.csv",
    "qnn": "table.csv",
    "sequences": "waves.ts",
    "graphs": "graphs",
    "forecast": "series.csv",
}
DEVICE_CASE_NAMES = ["fidelity", "projected", "fisher", "qnn", "reservoir"]
# A journal of version 1 holds only hashes of exact bytes, and the last bits of np.sin and np.tanh vary by processor.
RECORDED_SERIES = np.array([0.5, 0.9207354924039483, 0.8737185965299734, 0.21949716026090532, 0.07787783287230648])
RECORDED_SCALED_ROWS = np.array(
    [
        [-0.2691646054890657, 0.750169532208695],
        [-1.3568523410124245, 1.0452083799352851],
        [0.8132636164190521, -1.5956478755781387],
        [0.9471964611478083, -0.5739567377467678],
        [-1.1002756769748707, -0.48371699243879834],
        [0.9998248929605019, 0.908175428174437],
    ]
)


def make_device_cases(cloud, journal):
    device = Device(cloud, 64, journal, random_state=3)
    rows = ketlearn.load(DEVICES / "fidelity.ketlearn").basis_  # Every training row is a support vector.
    targets = rows[:, 0] + rows[:, 1] ** 2
    fisher = kernels.FisherKernel(AlternatingMap(layers=1), backend=device)
    return {
        "fidelity": ModelCase(kernels.QSVC(FIDELITY, backend=device), rows, LABELS[:6], "decision_function"),
        "projected": ModelCase(kernels.QSVR(kernels.ProjectedKernel(LAYERED), backend=device), rows, targets),
        "fisher": ModelCase(fisher, rows[:3], method="__call__"),
        "qnn": ModelCase(variational.QNNRegressor(max_epochs=1, backend=device, random_state=0), rows, targets),
        "reservoir": ModelCase(reservoirs.NoiseInducedReservoir(backend=device), RECORDED_SERIES, method="transform"),
    }


@pytest.mark.parametrize("name", INPUTS)
def test_predict_command_reproduces_released_predictions(name, command):
    result = command("predict", COMMANDS / f"{name}.ketlearn", COMMANDS / INPUTS[name])
    assert result.code == 0, result.err
    expected = pd.read_csv(COMMANDS / f"{name}-predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(result.out)), expected, atol=1e-5)


@pytest.mark.parametrize("name", DEVICE_CASE_NAMES)
def test_released_device_model_loads_with_equal_outputs(name, tmp_path):
    case = make_device_cases(Cloud(tmp_path), None)[name]
    model = ketlearn.load(DEVICES / f"{name}.ketlearn", backend=Simulator())
    assert_allclose(case.compute_outputs(model), np.load(DEVICES / f"{name}.npz")["simulated"], atol=1e-7)


@pytest.mark.filterwarnings("ignore::ketlearn.backends.ReplayWarning")
@pytest.mark.parametrize("name", DEVICE_CASE_NAMES)
def test_released_journal_replays_finished_calls(name, tmp_path, monkeypatch):
    monkeypatch.setattr(qiskit_ibm_runtime, "SamplerV2", Sampler)
    # Version 0.1 left the shot noise in a projected kernel's distances, as bare Bloch vectors still do.
    monkeypatch.setattr(kernels.ProjectedKernel, "measurements", kernels.ProjectedKernel.readings)
    monkeypatch.setattr(BoundedScaler, "_transform_array", lambda scaler, rows: RECORDED_SCALED_ROWS.copy())
    cloud = Cloud(tmp_path / "service")
    case = make_device_cases(cloud, shutil.copy(DEVICES / "journal.sqlite", tmp_path))[name]
    assert_allclose(case.compute_outputs(case.fit_model()), np.load(DEVICES / f"{name}.npz")["measured"], atol=1e-7)
    assert cloud.service.executions == 0
