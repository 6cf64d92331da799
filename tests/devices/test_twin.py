"""A twin gives what Aer's density matrices give, under Aer's noise model, on the circuits that a Device sends."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import Kraus
from qiskit.transpiler import PassManager
from qiskit.transpiler.passes import ALAPScheduleAnalysis, PadDelay
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel
from qiskit_ibm_runtime.fake_provider import FakeManhattanV2, FakeMelbourneV2, FakePeekskill, FakeTorontoV2

import ketlearn
from ketlearn.backends import Device, Simulator, Twin
from ketlearn.backends.device.providers.local import LocalAdapter
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.noise import BuiltDamping, DeviceNoise
from ketlearn.reservoirs import CircuitReservoir, NoiseInducedReservoir
from workloads.mock_ibm_service import make_chip

X = np.random.default_rng(0).uniform(0, 2, (12, 3))
U = np.array([0.3, 0.9, 0.5, 0.1])
TORONTO = FakeTorontoV2()
NOISE_MODELS = {}


def capture_sent_circuits(evaluate, backend, monkeypatch, **device_params):
    """Return the bound circuits of the first job that `evaluate(device)` would submit to `backend`."""

    class Sent(Exception):
        pass

    def intercept_job(backend, pubs, *details):
        raise Sent([circuit.assign_parameters(row) for circuit, rows in pubs for row in rows])

    monkeypatch.setattr(LocalAdapter, "submit_job", intercept_job)
    with pytest.raises(Sent) as error_info:
        evaluate(Device(backend, max_width=backend.num_qubits, **device_params))
    return error_info.value.args[0]


def compute_aer_distribution(circuit, backend, with_readout_errors=True):
    """Return Aer's distribution of the last outcome of each measured qubit. Earlier measurements only dephase."""
    circuit = PassManager([ALAPScheduleAnalysis(target=backend.target), PadDelay(target=backend.target)]).run(circuit)
    if backend.name not in NOISE_MODELS:
        NOISE_MODELS[backend.name] = NoiseModel.from_backend(backend, readout_error=False)
    measurements = [
        (k, circuit.find_bit(i.qubits[0]).index, i.clbits[0]) for k, i in enumerate(circuit.data) if i.clbits
    ]
    last = {qubit: (circuit.find_bit(bit).index, k) for k, qubit, bit in measurements}
    qubits, simulated_circuit = sorted(last, key=last.get), QuantumCircuit(circuit.num_qubits)
    started = set()
    for index, instruction in enumerate(circuit.data):
        gate_qubits = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
        if instruction.name == "delay":
            if gate_qubits[0] in started and index < last.get(gate_qubits[0], (0, np.inf))[1]:
                simulated_circuit.append(instruction.operation, gate_qubits)
        elif instruction.name == "measure":
            simulated_circuit.append(make_dephasing_channel(), gate_qubits)
        elif instruction.name != "barrier":
            simulated_circuit.append(instruction.operation, gate_qubits)
            started.update(gate_qubits)
    simulated_circuit.save_probabilities(qubits)
    simulator = AerSimulator(method="density_matrix", noise_model=NOISE_MODELS[backend.name], max_parallel_threads=1)
    properties = [backend.properties().qubit_property(qubit) for qubit in reversed(qubits)]
    errors = [
        (qubit_properties["prob_meas1_prep0"][0], qubit_properties["prob_meas0_prep1"][0])
        for qubit_properties in properties
    ]
    confusion = reduce(np.kron, [np.array([[1 - up, down], [up, 1 - down]]) for up, down in errors])
    probabilities = simulator.run(simulated_circuit).result().data()["probabilities"]
    return confusion @ probabilities if with_readout_errors else probabilities


def make_dephasing_channel():
    return Kraus([np.diag([1.0, 0]), np.diag([0, 1.0])]).to_instruction()


def compute_z_expectations(distribution):
    outcomes = np.arange(len(distribution))
    return [distribution @ (1 - 2 * (outcomes >> bit & 1)) for bit in range(len(distribution).bit_length() - 1)]


@pytest.mark.parametrize("backend", [TORONTO, FakeMelbourneV2(), FakePeekskill()], ids=lambda backend: backend.name)
def test_a_routed_fidelity_agrees_with_aer(backend, monkeypatch):
    def evaluate_kernel(kernel_backend):
        return FidelityKernel(ZZMap(), kernel_backend)(X[:1], X[1:3])

    expected = [
        compute_aer_distribution(circuit, backend)[0]
        for circuit in capture_sent_circuits(evaluate_kernel, backend, monkeypatch)
    ]
    assert_allclose(evaluate_kernel(Twin(backend))[0], expected, atol=1e-9)
    assert np.abs(evaluate_kernel(None) - expected).max() > 1e-3


@pytest.mark.parametrize(
    "reservoir",
    [
        NoiseInducedReservoir(4, 2.0),
        NoiseInducedReservoir(2, 2.0, BuiltDamping(0.3)),
        NoiseInducedReservoir(2, 2.0, observables="X"),
        NoiseInducedReservoir(2, 2.0, observables="Y", protocol="single-pass"),
    ],
)
def test_a_reservoir_agrees_with_aer(reservoir, monkeypatch):
    def run_reservoir(reservoir_backend):
        return reservoir.set_params(backend=reservoir_backend).fit_transform(U)

    expected = [
        compute_z_expectations(compute_aer_distribution(circuit, TORONTO))
        for circuit in capture_sent_circuits(run_reservoir, TORONTO, monkeypatch)
    ]
    # Around a reset, the waits of a circuit's first and last steps are not quite those of the others.
    tolerance = 0.025 if isinstance(reservoir.noise, BuiltDamping) else 1e-9
    assert_allclose(run_reservoir(Twin(TORONTO))[-len(expected) :], expected, atol=tolerance)


@pytest.mark.parametrize("kernel_class", [ProjectedKernel, FisherKernel])
def test_a_twin_agrees_with_sampling_its_device(kernel_class):
    backend, shots = make_chip(noisy=True), 20_000
    backends = Twin(backend, idle_decay=False), Device(backend, shots, max_width=3)
    twin, device = (kernel_class(AlternatingMap(), backend=kernel_backend) for kernel_backend in backends)
    assert_allclose(device(X[:2, :2]), twin(X[:2, :2]), atol=3 / shots**0.5)


def test_noiseless_twin_matches_simulator():
    for kernel in (FidelityKernel(ZZMap(), protocol="swap"), ProjectedKernel(ZZMap()), FisherKernel(AlternatingMap())):
        assert_allclose(kernel(X[:3]), kernel.set_params(backend=Twin(make_chip()))(X[:3]), atol=1e-10)


def test_loaded_twin_continues_its_seed_sequence(tmp_path):
    kernel = FidelityKernel(AlternatingMap(), Twin(TORONTO, shots=100, random_state=0))
    model = QSVC(kernel).fit(X, X[:, 0] > 1)
    before = model.decision_function(X)
    ketlearn.save(model, tmp_path / "twin")
    after = model.decision_function(X)
    assert_array_equal(ketlearn.load(tmp_path / "twin").decision_function(X), after)
    assert not np.allclose(before, after)


def test_twin_reservoir_streamed_and_batched_runs_agree():
    reservoir, u = NoiseInducedReservoir(6, backend=Twin(TORONTO)), np.linspace(0, 1, 100)
    first, state = reservoir.run(u[:37])
    batch = reservoir.run(np.stack([u, -u])[..., None])[0]
    assert_allclose(np.vstack([first, reservoir.run(u[37:], state)[0]]), batch[0], atol=1e-12)
    reservoir.set_params(backend__shots=10**10)
    assert_allclose(reservoir.run(u[37:], state)[0], batch[0, 37:], atol=1e-4)


def test_a_wide_map_runs_through_light_cones():
    rows = np.random.default_rng(0).normal(size=(3, 40))
    exact, noisy = (
        ProjectedKernel(AlternatingMap(), 0.02, backend)(rows) for backend in (None, Twin(TORONTO, mitigate=True))
    )
    assert 1e-4 < np.abs(noisy - exact).max() < 0.06


def test_twin_raises_before_simulation_of_several_hours():
    with pytest.raises(ketlearn.ResourceError, match="minutes of one core"):
        FidelityKernel(ZZMap(), Twin(TORONTO))(np.random.default_rng(0).normal(size=(3000, 7)))


def test_unphysical_calibration_is_repaired_and_preserves_trace():
    noise = DeviceNoise.from_backend(make_chip(noisy=True), [6, 3])
    gates = tuple((*gate[:3], 1.0) if gate[0] == "cx" else gate for gate in noise.gates)
    noise = replace(noise, t2=(5 * noise.t1[0], noise.t1[1]), gates=gates)
    assert noise.repairs == [
        "T2 is above 2 T1, and taken as 2 T1, on qubits [0].",
        "These couplers are dead, and avoided: [(0, 1)].",
    ]
    step = QuantumCircuit(2)
    step.sx(0)
    step.rz(Parameter("u"), 0)
    step.cx(0, 1)
    reservoir = CircuitReservoir(step, observables=["II", "Z"], backend=Simulator(noise=noise))
    features = reservoir.fit_transform(np.linspace(0, 9, 10_000))
    assert_allclose(features[:, 0], 1, atol=1e-12)
    assert np.abs(features).max() <= 1
    assert "couplers are dead" in DeviceNoise.from_backend(FakeManhattanV2()).repairs[-1]
