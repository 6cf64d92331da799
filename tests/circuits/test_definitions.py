"""Annotated, controlled, inverted and powered gates match Qiskit, before and after a save."""

import io
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit import qpy
from qiskit.circuit import AnnotatedOperation, Gate, Parameter, PowerModifier, QuantumCircuit, library
from qiskit.quantum_info import Pauli, SparsePauliOp, Statevector, random_clifford, random_unitary

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.circuits.definitions import wrap_in_circuit
from ketlearn.circuits.lowering import lower_circuit
from ketlearn.feature_maps import CircuitMap, as_feature_map
from ketlearn.kernels import FisherKernel
from ketlearn.noise import AmplitudeDamping
from ketlearn.persistence import circuits as stored
from ketlearn.variational import QuantumModel
from tests import oracles

x, w = Parameter("x"), Parameter("w")
H = SparsePauliOp(["XX", "ZI", "IY"], [1, 0.7, 0.4])
pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
ROWS = np.array([[0.3, -1.7], [0, 0], [5, 2]])


def assert_states_equal(feature_map, rows, expected):
    for actual_state, expected_state in zip(Simulator().states(feature_map.encode(rows)), expected, strict=True):
        assert_allclose(actual_state * np.vdot(actual_state, expected_state.data), expected_state.data, atol=1e-9)


def assert_matches_qiskit_before_and_after_save(feature_map, rows, directory):
    expected = oracles.compute_statevectors(feature_map, rows)
    assert_states_equal(feature_map, rows, expected)
    ketlearn.save(feature_map, directory / "map")
    assert_states_equal(loaded := ketlearn.load(directory / "map"), rows, expected)
    return loaded


def prepend_rotations(operation):
    circuit = QuantumCircuit(operation.num_qubits)
    for qubit in range(circuit.num_qubits):
        circuit.u(x + qubit + 1, 0.4, qubit, qubit)
    circuit.append(operation, circuit.qubits[::-1])
    return circuit


def make_named_gate(name):
    inner = QuantumCircuit(2, name=name)
    inner.rx(x, 0)
    inner.cx(0, 1)
    return inner.to_gate()


class MatrixOnlyGate(Gate):
    def __init__(self, name):
        super().__init__(name, 1, [])

    def to_matrix(self):
        return random_unitary(2, seed=3).data


@pytest.mark.parametrize("seed", range(16))
def test_random_modified_gates_match_qiskit(seed, tmp_path):
    assert_matches_qiskit_before_and_after_save(
        oracles.make_random_composite_map(seed, 1 + seed % 4, 2), ROWS, tmp_path
    )


@pytest.mark.parametrize(
    "operation",
    [
        library.RYGate(x).control(2, annotated=True),
        library.PauliEvolutionGate(H, x).control(1),
        wrap_in_circuit(library.PauliEvolutionGate(H, x)).to_gate().control(1, annotated=True).inverse(),
        wrap_in_circuit(library.PauliEvolutionGate(H, x)).to_gate().control(1, annotated=False),
        AnnotatedOperation(library.RYGate(3 * x), PowerModifier(0.5)).control(1),
        AnnotatedOperation(library.CRYGate(0.3), PowerModifier(-(2**14))).control(1),
        AnnotatedOperation(library.PauliEvolutionGate(H, x), PowerModifier(2**10)).control(1),
        library.ZGate().inverse(annotated=True).power(0.5),
        library.UnitaryGate(random_unitary(4, seed=0)).control(1, ctrl_state=0, annotated=True),
        AnnotatedOperation(random_clifford(2, seed=1), []).control(1),
        library.HamiltonianGate(H.to_matrix(), x),
        library.RVGate(x, 0.2, 2 * x),
        library.RVGate(0, x, 0),
        library.PauliProductRotationGate(Pauli("XY"), x),
        library.UCGate([np.eye(2), random_unitary(2, seed=1).data]),
        library.Isometry(random_unitary(4, seed=1).data[:, :2], 0, 0),
        library.HalfAdderGate(1),
        library.PhaseOracleGate("a & b"),
        library.PermutationGate([6, 0, 1, 2, 3, 5, 4]),
        *(make_named_gate(name) for name in ("permutation", "clifford", "barrier", "cx")),
        make_named_gate("cx").control(1, annotated=True),
        MatrixOnlyGate("id"),
    ],
    ids=lambda operation: operation.name,
)
def test_library_and_user_gates_match_qiskit(operation, tmp_path):
    feature_map, rows = as_feature_map(prepend_rotations(operation)), np.array([[0.3], [0], [-4.0]])
    loaded = assert_matches_qiskit_before_and_after_save(feature_map, rows, tmp_path)
    if operation.num_qubits < 4:  # The loaded circuit gets noise after the same gates.
        noisy = Simulator(noise=AmplitudeDamping(0.05))
        assert_allclose(noisy.overlaps(loaded.encode(rows)), noisy.overlaps(feature_map.encode(rows)), atol=1e-10)


def test_hadamard_test_of_evolution_is_exact():
    circuit = QuantumCircuit(3)
    circuit.h(0)
    circuit.append(wrap_in_circuit(library.PauliEvolutionGate(H, 2.0)).to_gate().control(1, annotated=True), [0, 1, 2])
    assert QuantumModel(circuit, [], [], ["IIX"])(None, np.empty(0))[0, 0] == pytest.approx(-0.7402, abs=5e-5)


@pytest.mark.parametrize("unit", [1e-24, 1e-13, 1e24])
@pytest.mark.parametrize("operator", [H, SparsePauliOp(["XX", "ZZ"], [1, 0.7])])
def test_evolution_is_independent_of_time_unit(unit, operator):
    start = wrap_in_circuit(library.UnitaryGate(random_unitary(4, seed=0)))
    expected = [Statevector(start).evolve(library.PauliEvolutionGate(operator, 2.0))]
    for time, inputs, rows in ((2 / unit, [], np.empty((1, 0))), (2 * x, [x], np.array([[1 / unit]]))):
        gates = library.PauliEvolutionGate(unit * operator, time), library.HamiltonianGate(unit * operator, time)
        for gate in gates:
            assert_states_equal(CircuitMap(start.compose(gate), inputs), rows, expected)


@pytest.mark.parametrize("theta", [[0, 0, 0], [0, 0, 1], [0.3, -2, 4]])
def test_rv_gate_gradient_matches_finite_differences(theta):
    weights = [Parameter(name) for name in "abc"]
    circuit = wrap_in_circuit(library.UGate(1, 2, 3)).compose(library.RVGate(*weights))

    def compute_expectation(point):
        return Statevector(circuit.assign_parameters(point)).expectation_value(Pauli("X")).real

    expected = [
        (compute_expectation(theta + step) - compute_expectation(theta - step)) / 2e-6 for step in 1e-6 * np.eye(3)
    ]
    assert_allclose(QuantumModel(circuit, [], weights, ["X"]).gradient(None, theta, [[1]]), expected, atol=1e-8)


def test_pauli_observable_survives_save_and_load(tmp_path):
    ketlearn.save(QuantumModel(wrap_in_circuit(library.RYGate(x)), [x], [], [Pauli("-Z")]), tmp_path / "model")
    assert ketlearn.load(tmp_path / "model")([[0.3]], np.empty(0)).item() == pytest.approx(-np.cos(0.3))


def test_fractional_power_of_parameterized_composite_gate_raises():
    with pytest.raises(ValueError, match="fractional power"):
        lower_circuit(wrap_in_circuit(AnnotatedOperation(make_named_gate("own"), PowerModifier(0.5))), ["x"])


def test_user_gate_with_reserved_name_gets_custom_prefix():
    sources = [
        lower_circuit(wrap_in_circuit(gate), ["x"]).sources[0].name
        for gate in (MatrixOnlyGate("x"), make_named_gate("read"), make_named_gate("own"))
    ]
    assert sources == ["custom_x", "custom_read", "own"]


def test_wide_unitary_gate_is_never_decomposed():
    """Qiskit's synthesis takes minutes, and Ctrl-C does not get through it."""
    halves = [random_unitary(size, seed=size).data for size in (32, 64)]
    gate = library.UnitaryGate(np.kron(*halves), check_input=False)
    circuit = wrap_in_circuit(library.RYGate(w).control(1, annotated=False)).tensor(QuantumCircuit(9))
    circuit.h(circuit.qubits)
    circuit.ry(w, 0)
    circuit.append(gate, circuit.qubits)
    model, pauli = QuantumModel(circuit, [], [w], ["I" * 10 + "Z"]), Pauli("I" * 10 + "Z")
    value, jacobian = model.value_and_jacobian(None, [0.3])
    plus, point, minus = (
        Statevector(circuit.assign_parameters([0.3 + step])).expectation_value(pauli).real for step in (1e-5, 0, -1e-5)
    )
    assert (value.item(), jacobian.item()) == pytest.approx((point, (plus - minus) / 2e-5), abs=1e-8)
    assert gate._definition is None
    with pytest.raises(ketlearn.ResourceError, match="11 qubits"):
        lower_circuit(wrap_in_circuit(gate.control(1, annotated=True)), [])


def test_annotated_gate_in_qpy_13_keeps_its_parameters():
    circuit = wrap_in_circuit(library.RYGate(x).control(2, annotated=True))
    qpy.dump(circuit, file := io.BytesIO(), version=13)
    assert lower_circuit(stored.read_circuit(file.getvalue()), ["x"]).gates == lower_circuit(circuit, ["x"]).gates


def test_save_raises_if_circuit_does_not_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "read_circuit", lambda content: wrap_in_circuit(library.RYGate(2 * x)))
    with pytest.raises(ValueError, match="Cannot save the circuit"):
        ketlearn.save(wrap_in_circuit(library.RYGate(x)), tmp_path / "map")
    assert list(tmp_path.iterdir()) == []


def test_program_digest_is_equal_across_processes():
    """Journal keys and seeded shots depend on this text."""
    code = (
        "import numpy; from qiskit.circuit import *; from ketlearn.feature_maps import as_feature_map\n"
        "p = ParameterVector('p', 8); c = QuantumCircuit(2); c.cu(sum(p), p[0] * p[1], p[2] - p[3], p[4], 0, 1)\n"
        "digest = as_feature_map(c).encode(numpy.zeros((1, 8))).program.digest\n"
    )
    exec(code, namespace := {})
    process = subprocess.run([sys.executable, "-c", code + "print(digest)"], capture_output=True, text=True, check=True)
    assert int(process.stdout) == namespace["digest"]


@pytest.mark.parametrize(("angle", "point"), [(w**0.5, 0), (w.arccos(), 1), (w.arcsin(), -1)])
@pytest.mark.parametrize("backend", [None, Simulator(noise=AmplitudeDamping(0.1))])
def test_infinite_angle_derivative_raises(angle, point, backend):
    circuit = prepend_rotations(library.RYGate(angle))
    with pytest.raises(ValueError, match="derivative"):
        QuantumModel(circuit, [x], [w], ["Z"], backend).value_and_jacobian([[0.1]], [point])
    with pytest.raises(ValueError, match="derivative"):
        FisherKernel(CircuitMap(circuit, [x], {w: point}), backend)([[0.1]])


@pytest.mark.parametrize(
    ("angle", "point", "derivative"),
    [(w**1.5, 0, 0), (w**101, -1, 101), ((x * w) ** 0.5, 2, 0), (x**w, 2, 0), (2**w / w, 1, 2 * np.log(2) - 2)],
)
def test_angle_derivative_at_domain_boundary_is_correct(angle, point, derivative):
    derivatives = lower_circuit(wrap_in_circuit(library.RYGate(angle)), ["x"], ["w"]).angles.compute_derivatives(
        np.zeros((1, 1)), np.array([point], float)
    )
    assert derivatives.varying.sum() + derivatives.fixed.sum() == pytest.approx(derivative)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_in_place_edit_of_evolution_operator_takes_effect(is_wrapped):
    circuit = wrap_in_circuit(library.PauliEvolutionGate(H.copy(), x))
    circuit = wrap_in_circuit(circuit.to_gate()) if is_wrapped else circuit
    model = QuantumModel(circuit, [x], [], ["ZI"])
    before = model([[1.0]], np.empty(0))
    (circuit.data[0].operation.definition if is_wrapped else circuit).data[0].operation.operator.coeffs[0] = 0.2
    fresh = QuantumModel(circuit, [x], [], ["ZI"])([[1.0]], np.empty(0))
    assert model([[1.0]], np.empty(0)) == fresh != before
