"""Properties of a call's identity: rounding errors never change it, and physical differences always do."""

import numpy as np
import pytest
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, StatePreparation
from qiskit.quantum_info import Operator, SparsePauliOp

from ketlearn.backends.device.experiments.experiment import build_pair_experiment, build_row_experiment
from ketlearn.backends.device.experiments.kernels import plan_expectations, plan_overlap
from ketlearn.backends.device.jobs.keys import Call, identify_call
from ketlearn.circuits.lowering import lower_circuit
from ketlearn.circuits.program import Pauli

X = ParameterVector("x", 2)
ROWS = np.array([[0.3, 0.7], [0.1, 0.9]])


def build_circuit(*instructions, qubit_count=2):
    """Return a circuit of `instructions`, each the name of a `QuantumCircuit` method followed by its arguments."""
    circuit = QuantumCircuit(qubit_count)
    for name, *arguments in instructions:
        getattr(circuit, name)(*arguments)
    return circuit


def identify_circuit(circuit=None, rows=ROWS, axes=None, variant=None):
    """Return the identity of the Gram matrix of `rows` or, with `axes`, of that Pauli string's expectation values."""
    circuit = QuantumCircuit(2) if circuit is None else circuit.copy()
    for qubit in range(circuit.num_qubits):  # Constant gates at the end would cancel against their inverses.
        circuit.ry(X[qubit % 2], qubit)
    program = lower_circuit(circuit, [parameter.name for parameter in X])
    if axes is None:
        experiment = build_pair_experiment(*plan_overlap(program, (), "inversion"), rows, None)
    else:
        plan, _ = plan_expectations(program, (), (Pauli(tuple(range(len(axes))), axes),), circuit.num_qubits)
        experiment = build_row_experiment(*plan, rows)
    return identify_call(Call([experiment], "ibm_mock", variant, 100, None, False, {}, None))


def is_match(first, second):
    return first.structure == second.structure and first.fingerprint.is_within_tolerance(second.fingerprint)


def assert_all_distinct(identities):
    assert not any(is_match(first, second) for k, first in enumerate(identities) for second in identities[:k])


@pytest.mark.parametrize("seconds", [1e-9, 1e-6, 3e-5, 1e-3, 4 * np.pi])
def test_delay_in_seconds_is_compared_by_relative_difference(seconds):
    def identify_delay(duration):
        return identify_circuit(build_circuit(("x", 0), ("delay", duration, 0, "s")))

    assert is_match(identify_delay(seconds), identify_delay(np.nextafter(seconds, 0)))
    assert_all_distinct([identify_delay(value) for value in (0.0, seconds, seconds * (1 + 1e-6), 2 * seconds)])


def test_delay_in_dt_is_not_periodic():
    # 312689 is within 3e-6 of a multiple of pi.
    durations = 160, 161, 160 + 4 * 312689, 10**9, 10**9 + 1
    assert_all_distinct([identify_circuit(build_circuit(("x", 0), ("delay", dt, 0))) for dt in durations])


@pytest.mark.parametrize("exponent", [-300, -24, -13, -9, 0, 9, 300])
def test_backend_setting_is_compared_by_relative_difference_in_any_unit(exponent):
    value = 5.1 * 10.0**exponent
    table = np.random.default_rng(0).uniform(size=10_000) * 1e9

    def identify_setting(setting, other_values=table):
        return identify_circuit(variant=[np.append(other_values, setting)])

    assert is_match(identify_setting(value), identify_setting(np.nextafter(value, 0), np.nextafter(table, 0)))
    assert_all_distinct([identify_setting(value * factor) for factor in (1, 1 + 1e-7, -1, 0)])


def test_operator_entries_are_compared_relative_to_the_largest():
    def identify_operator(entry, scale=1.0):
        return identify_circuit(variant=[scale * np.array([[1, entry], [0, 1j]])])

    assert is_match(identify_operator(0), identify_operator(1e-17))
    assert_all_distinct([identify_operator(entry, scale) for entry in (0, 1e-6) for scale in (1, 1e-20)])


@pytest.mark.parametrize("exponent", [-15, -9, 0, 9])
def test_evolution_depends_on_coefficient_times_time(exponent):
    def identify_evolution(coefficient):
        gate = PauliEvolutionGate(SparsePauliOp("XZ", coefficient * 10.0**exponent), X[0])
        return identify_circuit(build_circuit(("append", gate, [0, 1])), ROWS / 10.0**exponent)

    assert is_match(identify_evolution(0.7), identify_evolution(np.nextafter(0.7, 1)))
    assert not is_match(identify_evolution(0.7), identify_evolution(0.701))


@pytest.mark.parametrize("seed", range(4))
def test_finite_difference_step_in_many_rows_is_another_call(seed):
    random = np.random.default_rng(seed)
    rows = random.normal(size=(20_000, 2)) if seed else np.ones((20_000, 2))
    identity = identify_circuit(rows=rows)
    assert is_match(identity, identify_circuit(rows=np.nextafter(rows, 9)))
    changed = rows.copy()
    changed[random.integers(len(rows)), 0] += 1e-6
    assert not is_match(identity, identify_circuit(rows=changed))
    # Changes that leave every row's and every column's total as it was.
    changed = rows.copy()
    changed[random.choice(len(rows), 2, replace=False)] += [[1e-6, -1e-6], [-1e-6, 1e-6]]
    assert not is_match(identity, identify_circuit(rows=changed))


@pytest.mark.parametrize("value", [0.0, 0.7, np.pi, 100.0])
@pytest.mark.parametrize("name", ["constant", "offset", "factor", "entangler"])
def test_finite_difference_step_in_a_constant_is_another_call(name, value):
    def identify_constant(constant):
        instruction = {
            "constant": ("rx", constant, 0),
            "offset": ("rx", X[0] + constant, 0),
            "factor": ("rx", X[0] * (1 + constant), 0),
            "entangler": ("rzz", constant, 0, 1),
        }[name]
        return identify_circuit(build_circuit(("ry", X[1], 0), instruction))

    for rounded in (np.nextafter(value, -1), value + np.sin(np.pi)):
        assert is_match(identify_constant(value), identify_constant(rounded))
    assert not is_match(identify_constant(value), identify_constant(value + 1e-6))


@pytest.mark.parametrize("row_count", [1, 3, 1000])
@pytest.mark.parametrize("exponent", [0, 3, 6, 9, 100])
def test_tolerance_follows_the_magnitude_of_each_angle(exponent, row_count):
    circuit = build_circuit(("rzz", 2 * (np.pi - X[0]) * (np.pi - X[0]), 0, 1), ("ry", 1e12 * X[1], 0))
    rows = np.random.default_rng(exponent).uniform(0.5, 1, (row_count, 2)) * [10.0**exponent, 1e-12]
    identity = identify_circuit(circuit, rows)
    assert is_match(identity, identify_circuit(circuit, np.nextafter(rows, 0)))
    for factors in ([1 + 1e-5, 1], [1, 1.002]):
        assert not is_match(identity, identify_circuit(circuit, np.vstack([rows[:1] * factors, rows[1:]])))


def test_huge_constant_angles_are_distinct():
    def identify_angle(angle):
        return identify_circuit(build_circuit(("ry", angle, 0)))

    assert_all_distinct([identify_angle(angle) for angle in (1e6, 1e6 + 1e-3, 1e12, 1e12 + 1, 1e20, 2e20, -1e20)])
    assert all(is_match(identify_angle(angle), identify_angle(np.nextafter(angle, 0))) for angle in (1e6, 1e12, 1e20))


def test_rounding_at_the_end_of_the_domain_of_arccos_is_the_same_call():
    circuit, rows = build_circuit(("ry", 10 * X[0].arccos(), 0)), np.ones((20, 2))
    assert is_match(identify_circuit(circuit, rows), identify_circuit(circuit, np.nextafter(rows, 0)))


@pytest.mark.parametrize("name", ["id", "z", "s", "x", "h"])
def test_matrix_with_degenerate_euler_angles_is_compared_within_rounding(name):
    matrix = Operator(build_circuit((name, 0), qubit_count=1)).data
    errors = 1e-16 * np.random.default_rng(0).normal(size=(8, 2, 2, 2)) @ [1, 1j]
    identities = [identify_circuit(build_circuit(("unitary", matrix + error, 0))) for error in (0, *errors)]
    assert all(is_match(identities[0], identity) for identity in identities)


def test_order_and_qubit_of_constant_rotations_count():
    rx, ry, cx = ("rx", 0.3, 0), ("ry", 0.4, 0), ("cx", 0, 1)
    orders = (
        [rx, ry, cx],
        [ry, rx, cx],
        [rx, cx, ry],
        [cx, rx, ry],
        [rx, ("ry", 0.4, 1), cx],
        [rx, ("barrier",), ry, cx],
    )
    assert_all_distinct([identify_circuit(build_circuit(*order)) for order in orders])


def generate_amplitudes(random, kind, count):
    amplitudes = {
        "positive": random.uniform(size=count),
        "complex": random.normal(size=(count, 2)) @ [1, 1j],
        "uniform": np.ones(count),
        "sparse": random.normal(size=count) * np.append(1, random.integers(2, size=count - 1)),
    }[kind]
    return amplitudes / np.linalg.norm(amplitudes)


@pytest.mark.parametrize("kind", ["positive", "complex", "uniform", "sparse"])
@pytest.mark.parametrize("qubit_count", [1, 2, 3, 4])
def test_state_preparation_is_compared_by_its_amplitudes(qubit_count, kind):
    def identify_state(amplitudes, axes):
        return identify_circuit(build_circuit(("prepare_state", amplitudes), qubit_count=qubit_count), axes=axes)

    random = np.random.default_rng(qubit_count)
    for axes in (None, "Z" * qubit_count) * 3:
        amplitudes, index = generate_amplitudes(random, kind, 2**qubit_count), random.integers(2**qubit_count)
        rounded, changed = amplitudes.copy(), amplitudes.copy()
        rounded[index] += np.spacing(amplitudes[index].real)
        changed[[0, -1]] = np.array([[np.cos(1e-3), np.sin(1e-3)], [-np.sin(1e-3), np.cos(1e-3)]]) @ changed[[0, -1]]
        identity = identify_state(amplitudes, axes)
        assert is_match(identity, identify_state(rounded, axes))
        assert not is_match(identity, identify_state(changed, axes))


def test_direction_qubits_and_neighbours_of_a_state_preparation_count():
    gate = StatePreparation(generate_amplitudes(np.random.default_rng(0), "complex", 4))
    forward, inverse, rotation = ("append", gate, [0, 1]), ("append", gate.inverse(), [0, 1]), ("rx", 0.3, 0)
    variants = [forward], [inverse], [("append", gate, [1, 0])], [forward] * 2, [rotation, forward], [forward, rotation]
    for axes in (None, "ZZ"):
        assert_all_distinct([identify_circuit(build_circuit(*variant), axes=axes) for variant in variants])
