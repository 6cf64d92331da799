"""Handles, calibrations, limits and shots."""

import pickle
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
import qiskit_ibm_runtime
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.transpiler import InstructionProperties
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime import IBMBackend, SamplerV2
from qiskit_ibm_runtime.fake_provider import FakeManhattanV2, FakeManilaV2, FakeMelbourneV2
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ketlearn
from ketlearn import ResourceError
from ketlearn.backends import Device, DryRun, NominalDevice, Simulator, Twin, estimate_cost
from ketlearn.backends.device.experiments import circuit_packing
from ketlearn.feature_maps import AlternatingMap, ProductMap, ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.noise import BuiltDamping
from ketlearn.reservoirs import CircuitReservoir, NoiseInducedReservoir, ReservoirRegressor
from workloads.mock_ibm_service import TOKEN, Cloud, make_chip

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")
X = np.random.default_rng(0).uniform(0, 2, (12, 2))
Y = X[:, 0] > 1
KERNEL = ProjectedKernel(AlternatingMap())


@pytest.mark.parametrize("backend", [AerSimulator(), BasicSimulator(), make_chip()], ids=lambda backend: backend.name)
def test_local_backends_are_seeded(backend):
    first, repeated, other = (FidelityKernel(ZZMap(), Device(backend, 500, random_state=s))(X[:3]) for s in (0, 0, 1))
    assert_allclose(first, FidelityKernel(ZZMap())(X[:3]), atol=0.1)
    assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_shot_noise_is_independent_between_circuits(limit_jobs):
    limit_jobs(5000)
    rows = np.pi / 4 + np.pi * np.arange(200.0)[:, None]
    values = FidelityKernel(ProductMap(), Device(AerSimulator(), 100))(rows, [[0.0]])
    assert values.std() == pytest.approx(0.05, abs=0.008)


def test_input_independent_circuits_run_for_each_row(cloud):
    circuit = QuantumCircuit(12)
    circuit.h(range(12))
    circuit.ry(Parameter("x"), 0)
    kernel = ProjectedKernel(circuit, 0.2, Device(cloud, 2000, max_width=4))
    assert_allclose(kernel(X[:2, :1]), ProjectedKernel(circuit, 0.2)(X[:2, :1]), atol=0.03)


def test_dead_qubits_and_couplers_are_avoided(tmp_path):
    target = make_chip(noisy=True).target
    target.update_instruction_properties("cx", (6, 3), InstructionProperties(4e-7, 1))
    target.update_instruction_properties("sx", (2,), InstructionProperties(3e-8, 1))
    device, kernel = Device(Cloud(tmp_path / "broken", target), 300), FidelityKernel(AlternatingMap())
    rows = np.linspace(0, 1, 16).reshape(2, 8)  # This needs all eight working qubits.
    assert_allclose(FidelityKernel(AlternatingMap(), device)(rows), kernel(rows), atol=0.12)
    with pytest.raises(ResourceError, match="needs 9 connected qubits, and ibm_mock has 8 that work"):
        FidelityKernel(AlternatingMap(), device)(np.ones((1, 9)))
    with pytest.raises(ValueError, match=r"marks qubits \[2\] as dead"):
        FidelityKernel(ZZMap(), device.set_params(qubits=[2, 7]))(X)


def test_layout_avoids_the_44_dead_entries_of_manhattan(tmp_path):
    cloud = Cloud(tmp_path / "manhattan", FakeManhattanV2().target)
    assert NoiseInducedReservoir(12, backend=Device(cloud, 10)).fit_transform([0.1, 0.2]).shape == (2, 12)
    assert cloud.service.executions == 20


def test_reset_on_device_without_reset_raises():
    with pytest.raises(ValueError, match="resets qubits, and fake_melbourne cannot"):
        NoiseInducedReservoir(2, noise=BuiltDamping(0.1), backend=Device(FakeMelbourneV2())).fit_transform([0.1])


def test_mitigation_undoes_readout_errors():
    step = QuantumCircuit(2)
    step.ry(Parameter("u"), [0, 1])
    reservoir, backend = CircuitReservoir(step, observables=["Z", "ZZ"]), FakeManilaV2()
    exact = reservoir.fit_transform([0.4])
    raw, mitigated = (
        reservoir.set_params(backend=Device(backend, 20_000, qubits=[2, 3], mitigate=mitigate)).fit_transform([0.4])
        for mitigate in (False, True)
    )
    assert np.abs(raw - exact).max() > 0.1
    assert_allclose(mitigated, exact, atol=0.02)


@given(st.integers(1, 3000), st.integers(1, 10**7))
def test_jobs_are_split_at_ten_million_executions(n_rows, shots):
    cost = FidelityKernel(ZZMap(), Device(make_chip(), shots)).usage(X, n_rows)
    assert (cost.shots, cost.jobs) == (n_rows * shots, -(-n_rows // (10**7 // shots)))


@pytest.mark.parametrize(
    ("limit", "size"),
    [("two_qubit_gates", 40), ("instructions", 500), ("circuits", 4), ("seconds", 0.5), ("bytes_of_memory", 40_000)],
)
def test_each_job_limit_splits_jobs(limit, size, cloud, monkeypatch):
    monkeypatch.setattr(circuit_packing, "JOB_LIMITS", circuit_packing.JOB_LIMITS._replace(**{limit: size}))
    assert_allclose(FidelityKernel(ZZMap(), Device(cloud, 400))(X[:4]), FidelityKernel(ZZMap())(X[:4]), atol=0.12)
    assert len(cloud.service.list_received_jobs()) > 1
    assert cloud.service.executions == 4000


def test_ibm_client_accepts_jobs_and_tags(monkeypatch):
    """The real sampler checks and serialises the job, and the service behind it is a stub."""
    monkeypatch.setattr(qiskit_ibm_runtime, "SamplerV2", SamplerV2)
    fake, service = FakeManilaV2(), Mock(is_local=False, _api_clients={})
    service._run.side_effect = TimeoutError
    backend = IBMBackend(fake.configuration(), service, Mock())
    backend._properties, backend._target = fake.properties(), fake.target
    with pytest.raises(ConnectionError, match="TimeoutError"):
        FisherKernel(AlternatingMap(), Device(backend, max_seconds=600))(X[:3])
    (tag,) = service._run.call_args.kwargs["options"]["job_tags"]
    assert 300 < service._run.call_args.kwargs["options"]["max_execution_time"] < 3600
    service.jobs.return_value = []
    with pytest.raises(ConnectionError, match="TimeoutError"):
        FisherKernel(AlternatingMap(), Device(backend, max_seconds=600))(X[:3])
    service.jobs.assert_called_once_with(job_tags=[tag], instance=None)


def test_cross_validation_sends_jobs_to_uncopyable_handle(cloud):
    device = Device(cloud, 200)
    assert cross_val_score(QSVC(KERNEL, backend=device), X, Y, cv=2, error_score="raise").mean() > 0.6
    assert cloud.service.executions == device.spent.shots > 0


def test_a_dry_run_sends_nothing_from_any_thread(cloud):
    search = GridSearchCV(make_pipeline(StandardScaler(), QSVC(KERNEL)), {"qsvc__backend": [Device(cloud, 10)]}, cv=2)
    dry = DryRun(Device(cloud, 10))
    cross_val_score(QSVC(KERNEL, backend=dry), X, Y, cv=2, error_score="raise")
    assert estimate_cost(search, X, Y).shots > dry.cost.shots > 0
    assert not cloud.service.list_received_jobs()


def test_estimate_defaults_to_nominal_device():
    cost = estimate_cost(QSVC(FidelityKernel(ZZMap())), X, Y)
    assert (cost.circuits, cost.shots, cost.jobs) == (78, 78 * 4096, 1)
    assert cost.price(per_second=2, per_circuit=0.5) == pytest.approx(2 * (2 + 78 * 4096 * 350e-6) + 39)
    assert QSVC(FidelityKernel(ZZMap())).fit(X, Y).training_cost(NominalDevice()) == cost
    assert estimate_cost(FidelityKernel(ZZMap(), Twin(make_chip())), X).shots == cost.shots
    with pytest.raises(ValueError, match="runs nothing"):
        FidelityKernel(ZZMap(), NominalDevice())(X)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda device: QSVC(KERNEL, backend=device),
        lambda device: make_pipeline(StandardScaler(), QSVC(ProjectedKernel(AlternatingMap(), backend=device))),
        lambda device: ReservoirRegressor(NoiseInducedReservoir(2, backend=device)),
    ],
)
def test_saved_model_has_no_handle_and_raises_without_backend(make_model, cloud, tmp_path):
    model = make_model(Device(cloud, 50, tmp_path / "private.sqlite", max_shots=None, window=2)).fit(X, Y)
    ketlearn.save(model, path := tmp_path / "model.ketlearn")
    manifest = zipfile.ZipFile(path).read("manifest.json").decode()
    assert "private" not in manifest
    assert TOKEN not in manifest + repr(model) + str(pickle.dumps(model))
    for detached in (ketlearn.load(path), pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match="holds only the name 'ibm_mock'"):
            detached.predict(X)

    earlier_executions = cloud.service.executions
    assert len(ketlearn.load(path, backend=Simulator()).predict(X)) == len(X)
    assert cloud.service.executions == earlier_executions
    ketlearn.load(path, backend=cloud).predict(X[:1])
    assert 0 < cloud.service.executions - earlier_executions < 2000  # At the saved 50 shots.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": None}, "Expected a Qiskit backend"),
        ({"shots": 0}, "shots"),
        ({"max_shots": -1}, "max_shots"),
        ({"journal": 3}, "journal"),
        ({"qubits": [0, 0]}, "different qubits"),
        ({"qubits": [0]}, "names 1 physical"),
        ({"max_width": "wide"}, "max_width"),
        ({"shots": 2**63}, "shots"),
        ({"mitigate": "none"}, "mitigate"),
        ({"window": "junk"}, "window"),
        ({"random_state": "junk"}, "random_state"),
    ],
)
def test_invalid_device_parameter_is_named_in_error(settings, message):
    with pytest.raises(ValueError, match=message):
        FidelityKernel(ZZMap(), Device(**{"backend": make_chip(), **settings}))(X)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (DryRun(simulate="no"), "simulate"),
        (DryRun("junk"), "device"),
        (DryRun(NominalDevice(2**63)), "shots"),
        (DryRun(NominalDevice(n_qubits="junk")), "n_qubits"),
    ],
)
def test_invalid_dry_run_parameter_is_named_in_error(backend, message):
    with pytest.raises(ValueError, match=message):
        FidelityKernel(ZZMap(), backend)(X)


def test_unwrapped_qiskit_backend_raises():
    with pytest.raises(ValueError, match="Wrap the Qiskit backend"):
        FidelityKernel(ZZMap(), make_chip())(X)
