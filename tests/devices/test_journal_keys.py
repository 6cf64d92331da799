"""A journal recognises a call whose floats differ by rounding errors, and no other call."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import RXXGate
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import generate_preset_pass_manager
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, amplitude_damping_error

from ketlearn.backends import Device, estimate_cost
from ketlearn.backends.device.experiments.experiment import MeasurementCircuit, Register, build_pair_experiment
from ketlearn.backends.device.jobs.keys import Call, identify_call
from ketlearn.circuits.angles import Angle
from ketlearn.circuits.program import Gate
from ketlearn.feature_maps import AlternatingMap, CircuitMap, ProductMap, ZZMap
from ketlearn.kernels import FidelityKernel
from ketlearn.primitives import Estimator
from ketlearn.reservoirs import NoiseInducedReservoir
from ketlearn.variational import QNNRegressor
from tests.devices.stored_calls import ROWS, SHOTS, raise_interrupt, run_seeded_calls, run_unseeded_call
from tests.devices.test_providers import Provider
from tests.product.models import FIXTURES
from workloads.five_jobs import set_stage_callback
from workloads.mock_ibm_service import make_chip

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning", "ignore:These results replay")
JOURNALS = FIXTURES / "journals"


def get_next_float(value):
    return np.nextafter(value, np.inf)


def build_fixed_gate_map(angle=0.5, matrix_angle=0.5):
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("x0"), 0)
    circuit.rx(angle, 1)
    circuit.unitary(RXXGate(matrix_angle).to_matrix(), [0, 1])
    circuit.ry(Parameter("x1"), 1)
    return CircuitMap(circuit, circuit.parameters)


def run_with_input(device, value):
    return FidelityKernel(ZZMap(), device)([[value, 0.25], [0.0, 1.0]])


def run_with_weight(device, value):
    return FidelityKernel(AlternatingMap(1, weights=[value, 0.1, 0.2, 0.3]), device)(ROWS)


def run_with_scale(device, value):
    return FidelityKernel(ZZMap(scale=2 * value), device)(ROWS)


def run_with_constant(device, value):
    return FidelityKernel(build_fixed_gate_map(angle=value), device)(ROWS)


def run_with_matrix(device, value):
    return FidelityKernel(build_fixed_gate_map(matrix_angle=value), device)(ROWS)


def run_with_tiny_input(device, value):
    return FidelityKernel(ProductMap(scale=1e12), device)([[value * 1e-12], [0.0]])


def run_with_pass_manager(device, value):
    device.set_params(pass_manager=generate_preset_pass_manager(1, make_chip(), seed_transpiler=0))
    return run_with_constant(device, value)


def run_with_sampler_option(device, value):
    return run_with_input(device.set_params(sampler_options={"execution": {"rep_delay": value * 1e-3}}), 0.5)


def build_delay_circuit(seconds, angle=0.5):
    circuit = QuantumCircuit(1)
    circuit.ry(angle, 0)
    circuit.delay(seconds, 0, unit="s")
    return circuit


def run_with_delay(device, value):
    return FidelityKernel(build_delay_circuit(value * 1e-5, Parameter("x")), device)(ROWS[:, :1])


def run_with_delay_parameter(device, value):
    pub = build_delay_circuit(Parameter("t")), SparsePauliOp("Z"), [value * 1e-5]
    return Estimator(device).run([pub]).result()[0].data.evs


def run_with_state(device, value):
    circuit, amplitudes = QuantumCircuit(3), np.array([0.3, 0.1, value, 0.9, 0.2, 0.4, 0.8, 0.7])
    circuit.initialize(amplitudes, normalize=True)
    return Estimator(device).run([(circuit, SparsePauliOp("ZZZ"))]).result()[0].data.evs


def run_with_series(device, value):
    return NoiseInducedReservoir(backend=device).fit_transform([0.2, value, 0.7])


def run_with_training(device, value):
    rows = np.vstack([ROWS, [value, 0.0]])
    return QNNRegressor(max_epochs=2, backend=device, random_state=0).fit(rows, rows.sum(axis=1)).predict(rows)


@pytest.mark.parametrize(
    "run",
    [
        run_with_input,
        run_with_weight,
        run_with_scale,
        run_with_constant,
        run_with_matrix,
        run_with_tiny_input,
        run_with_pass_manager,
        run_with_sampler_option,
        run_with_delay,
        run_with_delay_parameter,
        run_with_state,
        run_with_series,
        run_with_training,
    ],
)
def test_last_bit_change_replays_and_change_of_1e_3_measures(run, cloud):
    expected = run(Device(cloud, SHOTS), 0.5)
    execution_count = cloud.service.executions
    for direction in (0, 1):
        assert_allclose(run(Device(cloud, SHOTS), np.nextafter(0.5, direction)), expected, atol=1e-12)
    assert cloud.service.executions == execution_count
    run(Device(cloud, SHOTS), 0.501)
    assert cloud.service.executions == 2 * execution_count


def test_estimate_is_free_for_call_that_is_equal_within_rounding(cloud):
    FidelityKernel(ZZMap(), Device(cloud, SHOTS))(ROWS)
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS))
    assert estimate_cost(kernel, get_next_float(ROWS)).shots == 0
    assert estimate_cost(kernel, ROWS + 1e-3).shots == 6 * SHOTS


def test_interrupted_unseeded_call_resumes_within_rounding(cloud, tmp_path):
    set_stage_callback(cloud, "fetching", 1, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_unseeded_call(cloud, tmp_path / "jobs.sqlite")
    run_unseeded_call(cloud, tmp_path / "jobs.sqlite", get_next_float(ROWS))
    assert len(cloud.service.list_received_jobs()) == 1


def test_noise_model_is_compared_within_rounding(tmp_path):
    def count_spent_shots(damping):
        noise = NoiseModel()
        noise.add_all_qubit_quantum_error(amplitude_damping_error(damping), ["sx"])
        device = Device(AerSimulator(noise_model=noise), SHOTS, tmp_path / "jobs.sqlite")
        run_with_input(device, 0.5)
        return device.spent.shots

    assert [count_spent_shots(damping) for damping in (0.1, 0.1 + 1e-15, 0.101)] == [3 * SHOTS, 0, 3 * SHOTS]


def test_local_simulator_seed_ignores_rounding_and_repeats_stay_independent():
    expected = run_with_input(Device(make_chip(), 1000), 0.5)
    device = Device(make_chip(), 1000)
    assert_array_equal(run_with_input(device, get_next_float(0.5)), expected)
    assert not np.array_equal(run_with_input(device, 0.5), expected)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("level", (1, 2)),
        ("is_noisy", (False, True)),
        ("mode", "ab"),
        ("_flip", (0.1, 0.2)),
        ("rates", ({"cx": [0.1]}, {"cx": [0.2]})),
        ("rates", ([0, 0.1], [0, 0.2])),
        ("rates", ([np.array([1e-13])], [np.array([2e-13])])),
        ("energy", (1e-24, 2e-24)),
    ],
)
def test_attribute_that_is_no_constructor_parameter_makes_another_backend(name, values):
    def count_executions(value, session_id):
        backend = Provider()
        vars(backend).update({name: value, "session_id": session_id})
        run_with_input(Device(backend, SHOTS, max_shots=1000), 0.5)
        return backend.executions

    first, second = values
    counts = [count_executions(first, "a"), count_executions(second, "a"), count_executions(first, "b")]
    assert counts == [3 * SHOTS, 3 * SHOTS, 0]


def identify_rows(rows):
    """Return the identity of a Gram matrix of `rows`, on a circuit that is built without Qiskit."""
    column_count = rows.shape[1]
    gates = [
        Gate("ry", (0,), angles=(Angle.from_variable(index).multiply_by(0.5),)) for index in range(2 * column_count)
    ]
    register = Register(qubits=(0,), blocks=((*gates, Gate("measure", (0,), slot=0)),))
    experiment = build_pair_experiment([register], [MeasurementCircuit(register=0, products=((0,),))], rows, None)
    call = Call(
        experiments=[experiment],
        backend_identity="ibm_mock",
        backend_variant=None,
        shots=100,
        qubits=None,
        mitigates_readout=False,
        sampler_options={},
        transpiled_blocks=None,
    )
    return identify_call(call)


def is_same_call(first_rows, second_rows):
    first, second = identify_rows(first_rows), identify_rows(second_rows)
    return first.structure == second.structure and first.fingerprint.is_within_tolerance(second.fingerprint)


@pytest.mark.parametrize("seed", range(20))
def test_no_boundary_splits_equal_values_and_no_change_is_missed(seed):
    random = np.random.default_rng(seed)
    shape = random.choice([2, 7, 600]), random.integers(1, 6)
    # Midpoints of decimal and binary grids are where a rounded key would change.
    grid_step = random.choice([10.0, 2.0]) ** -random.integers(0, 13, shape)
    rows = (random.integers(-9, 9, shape) + 0.5) * grid_step * random.choice([0, 1, 1, 1e4], shape)
    assert is_same_call(np.nextafter(rows, -np.inf), get_next_float(rows))
    changed = rows.copy()
    changed[random.integers(shape[0]), random.integers(shape[1])] += 1e-3
    assert not is_same_call(rows, changed)
    rows[:2, 0] = 0, 1e-3
    assert not is_same_call(rows, rows[[1, 0, *range(2, len(rows))]])


def test_single_precision_rounding_is_the_same_call():
    rows = np.random.default_rng(0).normal(size=(500, 10)).astype(np.float32)
    assert is_same_call(rows.astype(float), np.nextafter(rows, np.float32(0)).astype(float))


def test_huge_input_hides_no_change_of_another():
    assert not is_same_call(np.array([[1e300, 0.5]]), np.array([[1e300, 0.501]]))


def test_key_encoding_is_pinned():
    """Stored journals hold these values. Changing them needs a new format version."""
    identity = identify_rows(ROWS)
    assert identity.structure == "b4e3f66f7e6bd0933be36e18afd203f0b29297c945b28d58d3c5f00b7285080f"
    coarse_sums = [5.627205, -5.499541, 15.605313, 2.975114, 7.642314, 5.94308, 4.24622, 7.22643]
    fine_sums = [6.612445, -16.059454, 1.276485, -1.918242, -5.424886, 11.972682, -4.238945, 13.493802]
    assert_allclose(np.frombuffer(identity.fingerprint.to_bytes(), "<f8"), [*coarse_sums, *fine_sums, 3], atol=1e-6)


@pytest.mark.parametrize("name", ["v1-from-0.2.0", "v2"])
def test_stored_journal_replays_every_call_and_then_within_rounding(name, cloud, tmp_path):
    path = shutil.copy(JOURNALS / f"{name}.sqlite", tmp_path)
    # Version 1 stored only hashes, so its calls are first found by their exact bytes.
    first_rows = get_next_float(ROWS) if name == "v2" else ROWS
    for rows in (first_rows, np.nextafter(ROWS, 0)):
        assert_allclose(run_seeded_calls(cloud, path, rows), np.load(JOURNALS / f"{name}.npy"), atol=1e-12)
    assert cloud.service.executions == 0

    run_unseeded_call(cloud, path, first_rows)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (2,)
        assert connection.execute("SELECT count(*) FROM unreturned").fetchone() == (0,)


def test_0_1_journal_replays_within_rounding_after_one_exact_replay(cloud, tmp_path):
    path = shutil.copy(FIXTURES / "journal-v1.sqlite", tmp_path)
    series = np.array([0.2, 0.7])
    expected = NoiseInducedReservoir(backend=Device(cloud, 50, path)).fit_transform(series)
    assert_array_equal(
        NoiseInducedReservoir(backend=Device(cloud, 50, path)).fit_transform(get_next_float(series)), expected
    )
    assert cloud.service.executions == 0


def test_barrier_free_call_of_version_2_does_not_answer_call_with_barriers(cloud, tmp_path):
    path = shutil.copy(FIXTURES / "journal-v1.sqlite", tmp_path)
    circuit = QuantumCircuit(1)
    circuit.ry(Parameter("x"), 0)
    FidelityKernel(CircuitMap(circuit.copy(), circuit.parameters), Device(cloud, SHOTS, path))(ROWS[:, :1])
    circuit.barrier()
    FidelityKernel(CircuitMap(circuit, circuit.parameters), Device(cloud, SHOTS, path))(ROWS[:, :1])
    assert len(cloud.service.list_received_jobs()) == 2
