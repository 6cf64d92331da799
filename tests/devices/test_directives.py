"""Barriers and delays reach twins, devices, noise models, exports and archives. Aer gives the expected values."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import AnnotatedOperation, ControlModifier, Parameter, QuantumCircuit
from qiskit.circuit.library import z_feature_map
from qiskit.quantum_info import Operator, SparseObservable
from qiskit.transpiler import generate_preset_pass_manager
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel
from qiskit_ibm_runtime.fake_provider import FakeManilaV2

import ketlearn
from ketlearn.backends import Device, Simulator, Twin, estimate_cost, to_qiskit
from ketlearn.feature_maps import CircuitMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.noise import DeviceNoise, OnQubits
from ketlearn.primitives import Estimator, Sampler
from ketlearn.reservoirs import CircuitReservoir
from ketlearn.variational import QuantumModel
from tests.devices.directive_calls import run_calls_with_directives
from tests.devices.test_twin import capture_sent_circuits, compute_aer_distribution
from tests.product.models import FIXTURES

MANILA = FakeManilaV2()
T1 = MANILA.target.qubit_properties[0].t1
X, W = Parameter("x"), Parameter("w")


def build_relaxation_circuit(duration=500, unit="us"):
    circuit = QuantumCircuit(1)
    circuit.x(0)
    circuit.delay(duration, 0, unit)
    return circuit


def build_cx_chain():
    circuit = QuantumCircuit(2)
    for _ in range(40):
        circuit.cx(0, 1)
        circuit.barrier()
    return circuit


def build_encoding(nested=False):
    idle = QuantumCircuit(2)
    idle.barrier()
    idle.delay(40, 0, "us")
    idle.barrier()
    circuit = QuantumCircuit(2)
    circuit.ry(X, [0, 1])
    circuit.cx(0, 1)
    circuit.compose(idle.to_instruction() if nested else idle, [0, 1], inplace=True)
    return circuit


def compute_aer_probabilities(circuit):
    """Run a circuit that is already native to Manila, without scheduling or readout errors."""
    circuit = circuit.copy()
    circuit.save_probabilities()
    simulator = AerSimulator(method="density_matrix", noise_model=NoiseModel.from_backend(MANILA, readout_error=False))
    return simulator.run(circuit).result().data()["probabilities"]


def estimate_probability(backend, circuit, outcome, values=None):
    return Estimator(backend).run([(circuit, SparseObservable(outcome), values)]).result()[0].data.evs


@pytest.mark.parametrize(("circuit", "outcome"), [(build_relaxation_circuit(), "1"), (build_cx_chain(), "00")])
def test_primitives_match_aer(circuit, outcome):
    measured, qubits = circuit.measure_all(inplace=False), list(range(circuit.num_qubits))
    native = generate_preset_pass_manager(0, MANILA, initial_layout=qubits).run(measured)
    expected = compute_aer_distribution(native, MANILA)[int(outcome, 2)]
    assert expected < 0.8
    twin = Twin(MANILA, qubits=qubits, random_state=0)
    assert estimate_probability(twin, circuit, outcome) == pytest.approx(expected, abs=1e-6)
    counts = Sampler(twin).run([measured], shots=20_000).result()[0].data.meas.get_counts()
    assert counts[outcome] / 20_000 == pytest.approx(expected, abs=0.012)
    device = Device(MANILA, shots=4000, qubits=qubits, random_state=0)
    assert estimate_probability(device, circuit, outcome) == pytest.approx(expected, abs=0.03)


def test_gates_that_commute_with_the_observable_are_kept_between_barriers():
    expected = compute_aer_probabilities(build_cx_chain())[[0, 2]].sum()
    twin = Twin(MANILA, qubits=[0, 1], mitigate=True)
    assert estimate_probability(twin, build_cx_chain(), "I0") == pytest.approx(expected, abs=1e-6)


def test_a_barrier_makes_other_qubits_wait_for_a_delay():
    circuit = QuantumCircuit(2)
    circuit.x(0)
    circuit.barrier()
    circuit.delay(100, 1, "us")
    actual = estimate_probability(Twin(MANILA, qubits=[0, 1], mitigate=True), circuit, "I1")
    assert actual == pytest.approx(np.exp(-100e-6 / T1), abs=1e-3)


@pytest.mark.parametrize(
    "backend",
    [
        Twin(MANILA, qubits=[0], mitigate=True),
        Twin(MANILA, qubits=[0], mitigate=True, idle_decay=False),
        Twin(
            MANILA,
            mitigate=True,
            pass_manager=generate_preset_pass_manager(1, MANILA, initial_layout=[0], scheduling_method="alap"),
        ),
    ],
)
@pytest.mark.parametrize(("unit", "seconds"), [("us", 1e-6), ("ns", 1e-9), ("dt", MANILA.dt)])
def test_a_duration_may_be_a_parameter_value(backend, unit, seconds):
    durations = np.round(np.array([0, 50e-6, 300e-6]) / seconds)
    actual = estimate_probability(backend, build_relaxation_circuit(X, unit), "1", durations[:, None])
    assert_allclose(actual, np.exp(-durations * seconds / T1), atol=1e-3)


@pytest.mark.parametrize("wrap", [lambda noise: noise, lambda noise: OnQubits(noise, 0)])
def test_device_noise_relaxes_during_a_delay(wrap):
    simulator = Simulator(noise=wrap(DeviceNoise.from_backend(MANILA)))
    model = QuantumModel(build_relaxation_circuit(100), [], [], ["Z"], simulator)
    ideal_readout = 1 - 2 * np.exp(-100e-6 / T1)
    offset, scale = simulator.noise.misreading(0)
    assert model(None, [])[0, 0] == pytest.approx(offset + scale * ideal_readout, abs=1e-3)


def test_a_delay_after_the_last_measurement_changes_no_bit():
    circuit = QuantumCircuit(1, 1)
    circuit.x(0)
    circuit.measure(0, 0)
    circuit.delay(10, 0, "ms")
    counts = Sampler(Twin(MANILA, mitigate=True), seed=0).run([circuit]).result()[0].data.c.get_counts()
    assert counts["1"] > 1000


@pytest.mark.parametrize("nested", [False, True])
def test_a_fidelity_kernel_sends_each_delay_twice(nested, monkeypatch):
    def evaluate_model(backend):
        return FidelityKernel(build_encoding(nested), backend)([[0.9]], [[1.2]])

    (sent,) = capture_sent_circuits(evaluate_model, MANILA, monkeypatch)
    durations = [instruction.params[0] for instruction in sent.data if instruction.name == "delay"]
    assert durations == [round(40e-6 / MANILA.dt)] * 2
    assert evaluate_model(Twin(MANILA))[0, 0] == pytest.approx(compute_aer_distribution(sent, MANILA)[0], abs=1e-9)


@pytest.mark.parametrize("nested", [False, True])
def test_every_model_family_sends_delays_and_counts_their_time(nested, monkeypatch):
    encoding, rows = build_encoding(nested), np.array([[0.9], [1.2]])
    trainable = encoding.copy()
    trainable.rx(W, 0)
    feature_map = CircuitMap(trainable, [X], {W: 0.3})
    for evaluate_model in [
        lambda backend: FidelityKernel(encoding, backend, protocol="swap")(rows),
        lambda backend: ProjectedKernel(encoding, backend=backend)(rows),
        lambda backend: FisherKernel(feature_map, backend=backend)(rows),
        lambda backend: QuantumModel(trainable, [X], [W], ["IZ"], backend).value_and_jacobian(rows, [0.3]),
        lambda backend: CircuitReservoir(encoding, backend=backend).fit_transform(rows),
    ]:
        assert all(
            "delay" in circuit.count_ops() for circuit in capture_sent_circuits(evaluate_model, MANILA, monkeypatch)
        )
    kernels = (FidelityKernel(build_relaxation_circuit(us).compose(z_feature_map(1))) for us in (0, 500))
    short, long = (estimate_cost(kernel, rows, backend=Twin(MANILA, 1000)).seconds for kernel in kernels)
    assert long - short == pytest.approx(3 * 1000 * 2 * 500e-6)


def test_a_reservoir_relaxes_during_its_delay():
    step = QuantumCircuit(1)
    step.rx(X, 0)
    step.delay(100, 0, "us")
    reservoir = CircuitReservoir(step, backend=Twin(MANILA, qubits=[0], mitigate=True))
    survival = np.exp(-100e-6 / T1)
    assert_allclose(reservoir.fit_transform([[np.pi], [0.0]])[:, 0], 1 - 2 * survival ** np.array([1, 2]), atol=5e-3)


def test_a_delay_that_cannot_be_scheduled_raises():
    with pytest.raises(ValueError, match="symbolic duration"):
        FidelityKernel(build_relaxation_circuit(X), Twin(MANILA))([[1.0]])
    with pytest.raises(ValueError, match="reports no dt"):
        estimate_probability(Device(AerSimulator()), build_relaxation_circuit(), "1")


def test_modifiers_keep_directives_and_the_unitary():
    body = build_encoding().assign_parameters([0.4]).to_instruction()
    circuit = QuantumCircuit(3)
    circuit.append(body.inverse(annotated=True), [0, 1])
    circuit.append(AnnotatedOperation(body, ControlModifier(1)), [2, 0, 1])
    circuit.rx(X, 0)
    (exported,) = to_qiskit(CircuitMap(circuit, [X]).encode(np.zeros((1, 1))))
    assert (exported.count_ops()["delay"], exported.count_ops()["barrier"]) == (2, 4)
    unitary = Operator(body).data
    expected = np.diag([1, 0]), np.diag([0, 1])
    assert Operator(exported).equiv(np.kron(expected[0], unitary.conj().T) + np.kron(expected[1], np.eye(4)))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("duration", "unit", "expected"), [(500, "us", 500e-6), (0.5, "ms", 500e-6), (16, "dt", 16)])
def test_saving_and_export_keep_the_unit(nested, duration, unit, expected, tmp_path):
    body, circuit = build_relaxation_circuit(duration, unit), QuantumCircuit(1)
    circuit.compose(body.to_instruction() if nested else body, [0], inplace=True)
    circuit.barrier()
    circuit.ry(X, 0)
    ketlearn.save(CircuitMap(circuit, [X]), tmp_path / "map")
    (exported,) = to_qiskit(ketlearn.load(tmp_path / "map").encode(np.ones((1, 1))))
    assert [instruction.name for instruction in exported.data] == ["rx", "delay", "barrier", "ry"]
    delay = exported.data[1].operation
    assert (delay.duration, delay.unit) == (pytest.approx(expected), "dt" if unit == "dt" else "s")


@pytest.mark.filterwarnings("ignore:These results replay")
def test_a_released_journal_replays_circuits_with_directives(cloud, tmp_path):
    path = shutil.copy(FIXTURES / "journals" / "directives-from-0.2.0.sqlite", tmp_path)
    expected = np.load(FIXTURES / "journals" / "directives-from-0.2.0.npy")
    assert_allclose(run_calls_with_directives(cloud, path), expected, atol=1e-12)
    assert cloud.service.executions == 0
