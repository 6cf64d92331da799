"""Extrapolation, twirling, decoupling and pass managers: on the service's mock, on Aer and on twins."""

from dataclasses import replace

import numpy as np
import pytest
import qiskit_ibm_runtime
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import Parameter, QuantumCircuit, SessionEquivalenceLibrary
from qiskit.transpiler import PassManager, generate_preset_pass_manager
from qiskit.transpiler.passes import ALAPScheduleAnalysis, BasisTranslator, PadDelay, RemoveFinalMeasurements

import ketlearn
from ketlearn.backends import Device, Simulator, Twin, estimate_cost
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import AlternatingMap, CircuitMap, ZZMap
from ketlearn.kernels import FidelityKernel, ProjectedKernel
from ketlearn.reservoirs import NoiseInducedReservoir
from tests.devices.test_twin import TORONTO, capture_sent_circuits, compute_aer_distribution
from tests.product.models import FIXTURES
from workloads.mock_ibm_service import Sampler, make_chip

X = np.random.default_rng(0).uniform(0, 2, (4, 3))
TWIRLED = {"twirling": {"enable_gates": True}}
DECOUPLED = {"dynamical_decoupling": {"enable": True, "sequence_type": "XY4"}}


def measure_fidelity(backend):
    return FidelityKernel(ZZMap(), backend)(X[:1], X[1:2])


def test_extrapolation_halves_the_bias_of_ten_layers():
    twins = [Twin(make_chip(noisy=True), mitigate=mitigate) for mitigate in ("readout", "zne")]
    exact, readout, zne = (
        ProjectedKernel(AlternatingMap(10), backend=backend).readings(X) for backend in (None, *twins)
    )
    assert np.abs(zne - exact).mean() < np.abs(readout - exact).mean() / 2


def test_folded_circuits_are_native_and_equivalent_and_cost_three_times(cloud):
    readout_device, device = (Device(cloud, 4000, None, mitigate=mitigate) for mitigate in (True, "zne"))
    quotes = [estimate_cost(FidelityKernel(ZZMap(), backend), X[:2]) for backend in (readout_device, device)]
    assert_allclose(FidelityKernel(ZZMap(), device)(X[:2]), FidelityKernel(ZZMap())(X[:2]), atol=0.06)
    assert (device.spent, quotes[1].shots) == (quotes[1], 3 * quotes[0].shots)
    (job,) = cloud.service.list_received_jobs()
    for name in ("cx", "sx"):
        counts = np.array([circuit.count_ops()[name] for circuit in job.circuits])
        assert_array_equal(counts / counts[0], [1, 3, 5])


@pytest.mark.parametrize("settings", [{"mitigate": "zne"}, {"sampler_options": DECOUPLED}])
def test_twin_matches_aer_on_mitigated_circuits(settings, monkeypatch):
    circuits = capture_sent_circuits(measure_fidelity, TORONTO, monkeypatch, **settings)
    is_zne = "mitigate" in settings
    values = [compute_aer_distribution(circuit, TORONTO, with_readout_errors=not is_zne)[0] for circuit in circuits]
    expected = np.polyfit([1, 3, 5], values, 2)[-1] if is_zne else values[0]
    actual, baseline = (measure_fidelity(Twin(TORONTO, **params)).item() for params in (settings, {"mitigate": is_zne}))
    assert abs(actual - expected) < abs(actual - baseline) / 20


def test_twirled_copies_differ_and_are_equivalent(monkeypatch):
    options = {"twirling": {"enable_gates": True, "num_randomizations": 4}}
    device = Device(make_chip(), 4000, sampler_options=options)
    assert_allclose(measure_fidelity(device), measure_fidelity(None), atol=0.03)
    assert (device.spent.circuits, device.spent.shots) == (4, 4000)
    first, *others = capture_sent_circuits(measure_fidelity, make_chip(), monkeypatch, sampler_options=options)
    assert [first == other for other in others] == [False] * 3


def test_twirling_on_twin_removes_bias_towards_zero_state():
    noise = Twin(make_chip(noisy=True)).noise
    gates = tuple((name, qubits, seconds * (name == "cx"), 0.0) for name, qubits, seconds, _ in noise.gates)
    noise = replace(noise, gates=gates, t1=(1e-9,) * 10, t2=(1e-9,) * 10, readout=((0.0, 0.2),) * 10)
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("x"), 0)
    circuit.cx(0, 1)
    bell = CircuitMap(circuit, list(circuit.parameters)).encode(X[:1, :1])
    actual = [
        Twin(noise, sampler_options={"twirling": twirling}).expectations(bell, [Pauli((1,), "Z")]).item()
        for twirling in ({}, {"enable_gates": True}, {"enable_gates": True, "enable_measure": True})
    ]
    assert_allclose(actual, [1, 0.2, 0], atol=1e-9)


def test_options_reach_the_service_with_exactly_the_shots_counted(cloud, monkeypatch):
    sent_options = []
    monkeypatch.setattr(
        qiskit_ibm_runtime, "SamplerV2", lambda *arguments: sent_options.append(arguments[1]) or Sampler(*arguments)
    )
    options = qiskit_ibm_runtime.SamplerOptions(**TWIRLED, **DECOUPLED, environment={"job_tags": ["mine"]})
    device = Device(cloud, 200, sampler_options=options)
    measure_fidelity(device)
    assert sent_options[0]["twirling"] == {"enable_gates": True, "num_randomizations": 4, "shots_per_randomization": 50}
    assert (
        sent_options[0]["dynamical_decoupling"]["sequence_type"],
        sent_options[0]["environment"]["job_tags"][1],
    ) == ("XY4", "mine")
    assert device.spent.shots == cloud.service.executions == 200


@pytest.mark.parametrize(
    "options",
    [
        {"default_shots": 10**6},
        {"max_execution_time": 10**4},
        {"experimental": {"anything": 1}},
        {"execution": {"meas_type": "kerneled"}},
        {"twirling": {"enable_gates": True, "num_randomizations": 999, "shots_per_randomization": 999}},
        {"twirling": True},
    ],
)
def test_options_of_unknown_cost_raise(options, cloud):
    for backend in (Device(cloud, sampler_options=options), Twin(make_chip(), sampler_options=options)):
        with pytest.raises(ValueError, match="shots"):
            measure_fidelity(backend)
    assert cloud.service.executions == 0


def test_a_longer_delay_between_shots_counts_against_the_budget(cloud):
    with pytest.raises(ketlearn.ResourceError, match="max_seconds"):
        measure_fidelity(Device(cloud, 10_000, max_seconds=20, sampler_options={"execution": {"rep_delay": 2e-3}}))
    assert cloud.service.executions == 0
    with pytest.raises(ValueError, match="Only IBM's"):
        measure_fidelity(Device(make_chip(), sampler_options={"execution": {"rep_delay": 2e-3}}))


@pytest.mark.filterwarnings("ignore::ketlearn.backends.ReplayWarning")
def test_each_setting_is_part_of_the_key(cloud):
    def iter_device_params():
        yield from ({}, {"mitigate": True}, {"mitigate": "zne"}, {"sampler_options": TWIRLED})
        for layout in ([6, 3, 8], [1, 5, 9]):
            yield {"pass_manager": generate_preset_pass_manager(1, cloud, initial_layout=layout, seed_transpiler=0)}

    for params in [*iter_device_params(), *iter_device_params(), {"mitigate": "readout"}]:
        measure_fidelity(Device(cloud, 10, **params))
    assert len(cloud.service.list_received_jobs()) == 6


def test_a_pass_manager_lays_out_and_schedules(monkeypatch):
    passes = generate_preset_pass_manager(
        2, TORONTO, initial_layout=[12, 13, 14], scheduling_method="alap", seed_transpiler=0
    )
    (circuit,) = capture_sent_circuits(measure_fidelity, TORONTO, monkeypatch, pass_manager=passes)
    assert {circuit.find_bit(qubit).index for instruction in circuit.data for qubit in instruction.qubits} == {
        12,
        13,
        14,
    }
    expected = compute_aer_distribution(circuit, TORONTO)[0]
    assert measure_fidelity(Twin(TORONTO, pass_manager=passes)).item() == pytest.approx(expected, abs=1e-9)
    padding = PassManager([ALAPScheduleAnalysis(target=TORONTO.target), PadDelay(target=TORONTO.target)])
    assert_allclose(
        measure_fidelity(Twin(TORONTO, pass_manager=padding, idle_decay=False)), measure_fidelity(Twin(TORONTO))
    )


def test_pass_manager_with_invalid_output_raises(cloud):
    translator = BasisTranslator(SessionEquivalenceLibrary, ["u", "cz"])
    for transpiler_pass, message in ((translator, "no working gate"), (RemoveFinalMeasurements(), "each measurement")):
        with pytest.raises(ValueError, match=message):
            measure_fidelity(Device(cloud, pass_manager=PassManager([transpiler_pass])))


def test_reservoirs_ignore_gate_error_mitigation(monkeypatch):
    def run_reservoir(backend):
        return NoiseInducedReservoir(2, backend=backend).fit_transform(X[:, 0])

    settings = {"mitigate": "zne", "sampler_options": TWIRLED | DECOUPLED, "pass_manager": PassManager()}
    assert_array_equal(run_reservoir(Twin(TORONTO, **settings)), run_reservoir(Twin(TORONTO, mitigate=True)))
    assert capture_sent_circuits(run_reservoir, TORONTO, monkeypatch, **settings) == capture_sent_circuits(
        run_reservoir, TORONTO, monkeypatch
    )


def test_settings_are_saved_and_a_released_twin_keeps_its_values(tmp_path):
    options = qiskit_ibm_runtime.options.SamplerOptions(**DECOUPLED)
    kernel = FidelityKernel(ZZMap(), Twin(TORONTO, mitigate="zne", sampler_options=options))
    ketlearn.save(kernel, tmp_path / "twin")
    assert_array_equal(ketlearn.load(tmp_path / "twin")(X[:2]), kernel(X[:2]))
    directory = FIXTURES / "twins-v1"
    assert_allclose(
        ketlearn.load(directory / "fisher.ketlearn")(np.cos(np.arange(36.0)).reshape(12, 3)),
        np.load(directory / "fisher.npy"),
        atol=1e-10,
    )


def test_loaded_device_raises_until_its_pass_manager_is_given_again(cloud, tmp_path):
    def make_device():
        passes = generate_preset_pass_manager(1, cloud, initial_layout=[1, 5, 9], seed_transpiler=0)
        return Device(cloud, 10, None, pass_manager=passes)

    kernel, path = FidelityKernel(ZZMap(), make_device()), tmp_path / "kernel.ketlearn"
    ketlearn.save(kernel, path)
    ketlearn.save(ketlearn.load(path), path)
    with pytest.raises(ValueError, match="had a pass_manager"):
        ketlearn.load(path, backend=cloud)(X[:1])
    assert cloud.service.executions == 0
    kernel(X[:1])
    ketlearn.load(path, backend=make_device())(X[:1])
    original_job, loaded_job = cloud.service.list_received_jobs()
    assert str(loaded_job.circuits[0].draw()) == str(original_job.circuits[0].draw())
    assert ketlearn.load(path, backend=Simulator())(X[:1]).item() == pytest.approx(1)
