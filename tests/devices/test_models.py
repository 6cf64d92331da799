"""On a noiseless chip with few couplers, behind a strict mock service, every model agrees with the simulator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import Kraus, SparsePauliOp
from sklearn.base import clone

from ketlearn.backends import Device, Simulator, estimate_cost
from ketlearn.feature_maps import AlternatingMap, AmplitudeMap, CircuitMap, ZZMap
from ketlearn.kernels import QSVC, QSVR, FidelityKernel, FisherKernel, KernelTransformer, PegasosQSVC, ProjectedKernel
from ketlearn.kernels.quantum.base import copy_with_backend
from ketlearn.noise import AmplitudeDamping, BuiltDamping
from ketlearn.reservoirs import (
    CircuitReservoir,
    IsingReservoir,
    NoiseInducedReservoir,
    ReservoirClassifier,
    ReservoirForecaster,
    ReservoirRegressor,
    diverse_ensemble,
)
from ketlearn.variational import QNNClassifier, QuantumModel
from workloads.mock_ibm_service import Cloud, make_chip

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")
SHOTS = 1000
TOLERANCE = 4.5 / SHOTS**0.5
X = np.random.default_rng(0).uniform(0, 2, (12, 3))
Y = X[:, 0] > 1
U = np.random.default_rng(1).uniform(size=40)


def build_shared_weight_map():
    x, z, w = map(Parameter, "xzw")
    circuit = QuantumCircuit(2)
    circuit.ry(x, 0)
    circuit.rx(w * z / 2, 1)
    circuit.rzz(x - z, 0, 1)
    circuit.rxx(w / 2, 0, 1)
    circuit.ry(Parameter("y"), 1)
    return CircuitMap(circuit, ["x", "y", "z"], {w: 0.7})


def build_coupled_step():
    step = QuantumCircuit(3)
    step.ry(2 * Parameter("u"), 0)
    step.rxx(0.8, 0, 1)
    step.cx(1, 2)
    step.cry(0.9, 2, 0)
    return step


@pytest.mark.parametrize(
    "kernel",
    [
        FidelityKernel(ZZMap(scale=0.4)),
        FidelityKernel(AlternatingMap(), protocol="swap"),
        FidelityKernel(AmplitudeMap()),
        ProjectedKernel(ZZMap(), gamma=0.3),
        FisherKernel(AlternatingMap()),
        FisherKernel(build_shared_weight_map(), centered=True),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"qubits": [8, 6, 1]}])
def test_kernels_match_simulator(kernel, settings, cloud):
    measured = copy_with_backend(kernel, Device(cloud, SHOTS, **settings))
    assert_allclose(measured(X[:3]), kernel(X[:3]), atol=TOLERANCE)
    assert_allclose(measured(X[3:5], X[:3]), kernel(X[3:5], X[:3]), atol=TOLERANCE)


@pytest.mark.parametrize("gate", ["cz", "ecr"])
def test_kernel_matches_simulator_with_cz_or_ecr_gates(gate, tmp_path):
    device = Device(Cloud(tmp_path / "other", make_chip(gate=gate).target), SHOTS)
    assert_allclose(FidelityKernel(ZZMap(), device)(X[:3]), FidelityKernel(ZZMap())(X[:3]), atol=TOLERANCE)


def test_a_map_wider_than_the_chip_runs_as_packed_light_cones(cloud):
    rows, kernel = np.random.default_rng(0).normal(size=(2, 16)), FisherKernel(AlternatingMap())
    assert_allclose(copy_with_backend(kernel, Device(cloud, SHOTS))(rows), kernel(rows), atol=TOLERANCE / 4)
    device = Device(cloud, SHOTS, fisher_protocol="pairwise")  # The simulator counts the circuits of this protocol.
    assert_allclose(copy_with_backend(kernel, device)(rows), kernel(rows), atol=TOLERANCE / 4)
    assert device.spent.circuits <= kernel.usage(rows, 3).circuits / 2
    projected = ProjectedKernel(AlternatingMap(), gamma=0.05)
    assert_allclose(copy_with_backend(projected, device)(rows), projected(rows), atol=TOLERANCE / 2)


def test_the_layout_keeps_the_order_of_qubits(cloud):
    step = QuantumCircuit(2)
    step.x(0)
    step.rz(Parameter("u"), 1)
    device = Device(cloud, 50, qubits=[6, 3])
    assert CircuitReservoir(step, backend=device).fit_transform([0.3]).tolist() == [[-1, 1]]
    (circuit,) = cloud.service.list_received_jobs()[0].circuits
    assert [circuit.find_bit(gate.qubits[0]).index for gate in circuit.get_instructions("x")] == [6]
    model = QuantumModel(step, ["u"], [], [SparsePauliOp("IZ"), SparsePauliOp("ZI")], device)
    assert model([[0.3]], []).tolist() == [[-1, 1]]


@pytest.mark.parametrize("protocol", ["restart", "single-pass"])
@pytest.mark.parametrize(
    "reservoir",
    [
        CircuitReservoir(build_coupled_step(), observables=["Z", "ZZI"]),
        CircuitReservoir(build_coupled_step(), observables=["XIY", "IZI"]),
        NoiseInducedReservoir(2, 2.0, BuiltDamping(0.3), observables=["Z", "ZZ"]),
        IsingReservoir(2, n_virtual_nodes=2),
    ],
)
def test_reservoirs_match_simulator(reservoir, protocol, cloud):
    exact = clone(reservoir).set_params(protocol=protocol)
    measured = clone(exact).set_params(backend=Device(cloud, SHOTS))
    first, state = measured.run(U[:3])
    assert_allclose(np.vstack([first, measured.run(U[3:5], state)[0]]), exact.fit_transform(U[:5]), atol=TOLERANCE)
    assert protocol == "restart" or measured.backend.spent.circuits == 2


def test_default_reservoir_matches_simulator(cloud):
    ensemble = diverse_ensemble(3)
    measured = clone(ensemble).set_params(backend=Device(cloud, SHOTS, max_width=4))
    assert_allclose(measured.fit_transform(U[:3]), ensemble.fit_transform(U[:3]), atol=TOLERANCE)


def test_back_action_has_its_closed_form():
    step = QuantumCircuit(1)
    step.rx(Parameter("u"), 0)
    single = CircuitReservoir(step, protocol="single-pass").fit_transform(U[:9])[:, 0]
    assert_allclose(single, np.cumprod(np.cos(U[:9])), atol=1e-12)
    assert_allclose(CircuitReservoir(step).fit_transform(U[:9])[:, 0], np.cos(np.cumsum(U[:9])), atol=1e-12)
    with pytest.raises(ValueError, match="one axis"):
        CircuitReservoir(step, observables=["X", "Z"], protocol="single-pass").fit(U)


def test_reservoir_gates_are_not_optimized_away(cloud):
    step = QuantumCircuit(2)
    step.rz(Parameter("u"), 0)
    for _ in range(2):
        step.cx(0, 1)
    step.id(1)
    CircuitReservoir(step, backend=Device(cloud, 5)).fit_transform(U[:4])
    counts = [circuit.count_ops() for circuit in cloud.service.list_received_jobs()[0].circuits]
    assert [(gate_counts["cx"], gate_counts["id"]) for gate_counts in counts] == [(2, 1), (4, 2), (6, 3), (8, 4)]


def test_simulated_noise_on_device_raises(cloud):
    with pytest.raises(ValueError, match=r"AmplitudeDamping\(gamma=0.1.*is simulated"):
        NoiseInducedReservoir(noise=[AmplitudeDamping(0.1)], backend=Device(cloud)).fit_transform(U)
    step = build_coupled_step()
    step.append(Kraus([0.6 * np.eye(2), 0.8 * np.diag([1, -1])]), [1])
    with pytest.raises(ValueError, match="Kraus"):
        CircuitReservoir(step, backend=Device(cloud)).fit_transform(U)
    assert not cloud.service.list_received_jobs()


def test_only_the_steps_that_are_used_are_measured(cloud):
    device, reservoir = Device(cloud, 10, window=3), NoiseInducedReservoir(2)
    model = ReservoirRegressor(reservoir, washout=15, backend=device).fit(U, U)
    assert device.spent.circuits == 25
    model.predict(U[:4], history=U)
    assert device.spent.circuits == 25 + 4
    forecaster = ReservoirForecaster(reservoir, horizon=2, washout=20, backend=device).fit(U)
    assert device.spent.circuits == 29 + 18
    forecaster.predict(2)
    assert device.spent.circuits == 47 + 1


def test_classifier_does_not_measure_padding(cloud):
    sequences, reservoir = [U[k : 2 * k + 2] for k in (2, 0, 1, 2)], NoiseInducedReservoir(2, noise=BuiltDamping(0.3))
    model = ReservoirClassifier(reservoir, washout=1, alpha=1.0).fit(sequences, [0, 1, 1, 0])
    exact = model.decision_function(sequences)
    measured = model.set_params(backend=Device(cloud, 200)).decision_function(sequences)
    assert cloud.service.executions == 200 * (3 + 1 + 2 + 3)
    assert_allclose(measured, exact, atol=0.05)


def test_short_window_is_accurate_for_strongly_damped_reservoir(cloud):
    reservoir = NoiseInducedReservoir(2, noise=BuiltDamping(0.8))
    measured = clone(reservoir).set_params(backend=Device(cloud, SHOTS, window=4))
    assert_allclose(measured.fit_transform(U[:7]), reservoir.fit_transform(U[:7]), atol=TOLERANCE)


def test_jacobian_matches_simulator(cloud):
    circuit = build_shared_weight_map().circuit
    model = QuantumModel(circuit, ["x", "y", "z"], ["w"], [SparsePauliOp("ZZ"), SparsePauliOp("IX")])
    measured = clone(model).set_params(backend=Device(cloud, SHOTS, qubits=[9, 1]))
    for actual, exact in zip(
        *(quantum_model.value_and_jacobian(X[:2], [0.7]) for quantum_model in (measured, model)), strict=True
    ):
        assert_allclose(actual, exact, atol=TOLERANCE)


def test_auto_searches_on_the_simulator_and_sends_one_matrix(cloud):
    model, exact = QSVC(backend=Device(cloud, SHOTS)).fit(X[:, :2], Y), QSVC().fit(X[:, :2], Y)
    assert repr(copy_with_backend(model.kernel_, Simulator())) == repr(copy_with_backend(exact.kernel_, Simulator()))
    assert len(cloud.service.list_received_jobs()) == 1
    assert model.n_shots_ == cloud.service.executions
    assert_allclose(model.decision_function(X[:3, :2]), exact.decision_function(X[:3, :2]), atol=0.3)


def test_support_vectors_are_measured_once(cloud):
    device, kernel = Device(cloud, SHOTS), ProjectedKernel(AlternatingMap())
    model = QSVR(kernel, backend=device).fit(X[:9, :2], X[:9, 0])
    assert_allclose(model.predict(X[9:, :2]), QSVR(kernel).fit(X[:9, :2], X[:9, 0]).predict(X[9:, :2]), atol=TOLERANCE)
    assert device.spent.circuits == 9 + 3


SMALL_RESERVOIR = NoiseInducedReservoir(4)
MAP = AlternatingMap(scale=0.5)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (FisherKernel(MAP, centered=True), (X[:3], None, X[3:5])),
        (QSVC(FidelityKernel(MAP, mitigation="fit")), (X, Y)),
        (QSVR(ProjectedKernel(MAP), n_landmarks=4), (X, X[:, 1])),
        (PegasosQSVC(ProjectedKernel(MAP), n_steps=30), (X, Y)),
        (KernelTransformer(FidelityKernel(MAP)), (X[:5], None, X[5:7])),
        (SMALL_RESERVOIR, (U[:6], None, U[:2])),
        (ReservoirRegressor(SMALL_RESERVOIR), (U, U, U[:5])),
        (ReservoirForecaster(SMALL_RESERVOIR, horizon=2), (U, None, 5)),
        (
            ReservoirClassifier(SMALL_RESERVOIR, washout=1),
            ([U[k : 2 * k + 2] for k in range(4)], [0, 1, 0, 1], [U[:3]]),
        ),
        (QNNClassifier(max_epochs=2, early_stopping=False), (X[:4, :2], [0, 1, 0, 1], X[:2, :2])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_estimate_equals_service_counts(model, data, cloud, limit_jobs):
    limit_jobs(400)
    device, (rows, target, new, *_) = Device(cloud, 8, window=3), (*data, None)
    estimate = estimate_cost(model, *data, backend=device)
    assert not cloud.service.list_received_jobs()
    assert not device.journal_path.exists()

    model = clone(model).set_params(**{name: device for name in model.get_params() if name.endswith("backend")})
    if not hasattr(model, "fit"):
        model(rows), model(new, rows)
    else:
        (model.fit if hasattr(model, "predict") else model.fit_transform)(rows, target)
        if new is not None:
            (model.predict if hasattr(model, "predict") else model.transform)(new)
    assert (estimate.shots, estimate.jobs) == (cloud.service.executions, len(cloud.service.list_received_jobs()))
    assert (estimate.circuits, estimate.seconds) == (device.spent.circuits, pytest.approx(device.spent.seconds))
    assert estimate_cost(model, *data) == estimate  # A repeat would be measured afresh, and a rerun is free.
    assert estimate_cost(model, *data, backend=Device(cloud, 8, window=3)).shots == 0
