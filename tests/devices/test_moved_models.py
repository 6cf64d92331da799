"""A fitted model that is moved onto another backend measures as it did in training, or raises."""

import pytest
from qiskit.transpiler import PassManager
from sklearn.datasets import make_moons

import ketlearn
from ketlearn.backends import Device, Twin, replace_backends
from ketlearn.backends.device.cost import DEFAULT_SHOTS
from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels import QSVC, ProjectedKernel
from ketlearn.studies import dispatch
from workloads.mock_ibm_service import make_chip

X, y = make_moons(24, noise=0.1, random_state=0)
KERNEL = ProjectedKernel(AlternatingMap(), gamma=2)


class CountingBackend:
    def __init__(self, device):
        self.device, self.call_count = device, 0

    def expectations(self, batch, paulis):
        self.call_count += 1
        return self.device.expectations(batch, paulis)


def test_wrapper_around_a_device_takes_the_planned_shots_and_keeps_its_state():
    model = QSVC(KERNEL, backend=Twin(make_chip(noisy=True), "auto", random_state=0)).fit(X, y)
    assert model.plan_.shots != DEFAULT_SHOTS
    device, wrapper = Device(make_chip()), CountingBackend(Device(make_chip()))
    replace_backends(model, lambda _: device).predict(X[:2])
    replace_backends(model, lambda _: wrapper).predict(X[:2])
    assert wrapper.device.spent.shots == device.spent.shots == model.plan_.shots * device.spent.circuits > 0
    assert wrapper.call_count == 1
    assert wrapper.device.shots == "auto"


def test_named_backend_raises_for_a_model_that_was_saved_with_a_pass_manager(cloud, tmp_path, monkeypatch):
    model = QSVC(KERNEL, backend=Device(cloud, 10, None, pass_manager=PassManager())).fit(X[:6], y[:6])
    ketlearn.save(model, tmp_path / "model.ketlearn")
    execution_count = cloud.service.executions
    monkeypatch.setattr(dispatch, "open_backend", lambda *_: Device(cloud))
    with pytest.raises(ValueError, match="had a pass_manager"):
        dispatch.attach_named_backend(ketlearn.load(tmp_path / "model.ketlearn"), cloud.name, None, None, 0).predict(X)
    assert cloud.service.executions == execution_count
