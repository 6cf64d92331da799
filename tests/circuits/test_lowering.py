import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.circuit import Gate, Parameter, ParameterVector, QuantumCircuit, library
from qiskit.quantum_info import SparsePauliOp, Statevector, random_clifford, random_unitary

from ketlearn.backends import Simulator
from ketlearn.circuits.angles import Angle, AngleTable
from ketlearn.circuits.fusion import fuse_program_gates
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import CircuitMap, as_feature_map
from ketlearn.kernels import FidelityKernel
from tests import oracles

x = Parameter("x")


def assert_same_states(circuit, X):
    feature_map = as_feature_map(circuit)
    for actual, expected in zip(
        Simulator().states(feature_map.encode(X)), oracles.compute_statevectors(feature_map, X), strict=True
    ):
        assert_allclose(actual * np.vdot(actual, expected.data), expected.data, atol=1e-10)


def compute_z_expectations(feature_map, row):
    paulis = [Pauli((qubit,), "Z") for qubit in range(as_feature_map(feature_map).circuit.num_qubits)]
    return Simulator().expectations(as_feature_map(feature_map).encode(np.array([row])), paulis)[0]


def make_gate_with_standard_name():
    """Return a user-defined gate called "h" that is not a Hadamard gate."""
    inner = QuantumCircuit(1, name="h")
    inner.rx(0.4, 0)
    return inner.to_gate()


@pytest.mark.parametrize(
    "operation",
    [
        library.UnitaryGate(random_unitary(8, seed=1)),
        library.UnitaryGate(random_unitary(2, seed=1)),
        library.QFTGate(4),
        library.MCXGate(3),
        library.RYGate(x).control(2, ctrl_state=1, annotated=False),
        library.SGate().power(0.5, annotated=True).control(1),
        library.CXGate(ctrl_state=0),
        library.PermutationGate([2, 0, 1]),
        library.DiagonalGate(np.exp(1j * np.arange(4)).tolist()),
        library.StatePreparation([0.5, 0.5j, -0.5, 0.5]),
        library.PauliEvolutionGate(SparsePauliOp("XYZ"), x),
        library.PauliEvolutionGate(SparsePauliOp(["XX", "ZZ"], [0.3, 0.8]), 0.9),
        library.PauliEvolutionGate(SparsePauliOp(["XXI", "IZZ", "YIY", "IIX"], [0.3, 0.8, -1.1, 1e-7]), 2 * x),
        library.PauliEvolutionGate([SparsePauliOp("X"), SparsePauliOp("Z", 0.4)], 0.9),
        library.efficient_su2(2, reps=1).assign_parameters([x] * 8).to_gate(),
        library.zz_feature_map(3).assign_parameters([x, 0.3, 2 * x]).to_instruction(),
        random_clifford(3, seed=2),
        make_gate_with_standard_name(),
    ],
    ids=lambda operation: operation.name,
)
def test_composite_gates_match_qiskit(operation):
    circuit = QuantumCircuit(4)
    for qubit in range(4):
        circuit.u(x + qubit, 0.3 * qubit, x, qubit)
    circuit.barrier()
    circuit.append(operation, [3, 0, 2, 1][: operation.num_qubits])
    assert_same_states(circuit, np.array([[0.3], [-1.2]]))


def test_initialize_on_unused_qubits_matches_qiskit():
    circuit = QuantumCircuit(2)
    circuit.initialize([0.6, 0, 0, 0.8])
    circuit.ry(x, 0)
    assert_same_states(circuit, np.array([[0.3]]))


@pytest.mark.parametrize("paulis", [["z", "zz"], ["y", "xz"], ["z", "zzz"]])
def test_pauli_feature_maps_match_qiskit(paulis, rng):
    assert_same_states(library.pauli_feature_map(4, paulis=paulis), rng.normal(size=(2, 4)))


def test_fusion_removes_cx_ladders():
    program = as_feature_map(library.pauli_feature_map(4, paulis=["z", "zz", "zzz"])).encode(np.ones((1, 4))).program
    assert "cx" not in {gate.name for gate in fuse_program_gates(program)}


@pytest.mark.parametrize("names", [("z", "a"), ("a", "z"), ("v1", "v0"), ("x + 1", "1"), ("\u03b8", "sin")])
def test_parameter_names_do_not_affect_input_assignment(names):
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter(names[0]), 0)
    circuit.ry(Parameter(names[1]), 1)
    assert_allclose(
        compute_z_expectations(CircuitMap(circuit, [names[0]], {names[1]: 1.1}), [0.3]), [0.95534, 0.45360], atol=1e-5
    )


def test_circuit_takes_columns_in_natural_order():
    circuit = QuantumCircuit(3)
    for qubit, name in enumerate(["x1", "x2", "x10"]):
        circuit.ry(Parameter(name), qubit)
    assert_allclose(compute_z_expectations(circuit, [0.1, 0.2, 0.3]), np.cos([0.1, 0.2, 0.3]))


def test_qubit_zero_is_the_lowest_bit():
    circuit = QuantumCircuit(3)
    circuit.rx(x, 0)
    state = Simulator().states(as_feature_map(circuit).encode(np.array([[np.pi]])))[0]
    assert_allclose(np.abs(state), np.abs(Statevector.from_label("001").data), atol=1e-12)


@given(st.floats(-1e18, 1e18))
def test_large_angles_are_accurate(angle):
    circuit = QuantumCircuit(1)
    circuit.ry(x, 0)
    assert_allclose(compute_z_expectations(circuit, [angle]), np.cos(angle), atol=1e-12)


def test_in_place_edits_of_circuit_and_data_take_effect():
    circuit, X = QuantumCircuit(1), np.array([[0.0], [1.0]])
    circuit.ry(x, 0)
    kernel = FidelityKernel(circuit)
    assert kernel(X)[0, 1] == pytest.approx(np.cos(0.5) ** 2)
    circuit.ry(x, 0)
    assert kernel(X)[0, 1] == pytest.approx(np.cos(1) ** 2)
    X[1] = 0.25
    assert kernel(X)[0, 1] == pytest.approx(np.cos(0.25) ** 2)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda circuit: circuit.measure_all(), "remove_final_measurements"),
        (lambda circuit: circuit.reset(0), "reset"),
        (lambda circuit: circuit.append(Gate("mystery", 1, []), [0]), "mystery"),
        (lambda circuit: circuit.rz(x.log(), 0), "not a finite real number"),
    ],
)
def test_non_unitary_circuit_raises(add, message):
    circuit = QuantumCircuit(1)
    circuit.ry(x, 0)
    add(circuit)
    with pytest.raises(ValueError, match=message):
        FidelityKernel(circuit)([[-1.0]])


@pytest.mark.parametrize(
    ("inputs", "weights", "message"),
    [(["p[0]"], None, "neither"), (["q"], None, "no parameters named"), (["p[0]"], {"p[0]": 1}, "twice")],
)
def test_inconsistent_inputs_and_weights_raise(inputs, weights, message):
    circuit, p = QuantumCircuit(1), ParameterVector("p", 2)
    circuit.ry(p[0] * p[1], 0)
    with pytest.raises(ValueError, match=message):
        FidelityKernel(CircuitMap(circuit, inputs, weights))([[1.0]])


@given(
    st.lists(st.sampled_from([*"()+-*/ .,[]'_", "**", "v0", "2", "1e5", "sin", "exec", "lambda", "\0"])).map("".join)
)
def test_arbitrary_angle_text_parses_or_raises_value_error(text):
    try:
        angles = AngleTable([Angle.parse(text)], 1)
    except ValueError as error:
        assert "not supported" in str(error)  # noqa: PT017
    else:
        values = angles.evaluate(np.ones((2, 1)), np.ones(1000))
        assert len(values.varying) + len(values.fixed) == 1


def test_controlled_wide_evolution_raises_unless_decomposed():
    circuit = QuantumCircuit(12)
    circuit.append(library.PauliEvolutionGate(SparsePauliOp(["X" * 12, "Z" + "I" * 11]), x), range(12))
    controlled = QuantumCircuit(13)
    controlled.append(circuit.to_gate().control(annotated=True), range(13))
    with pytest.raises(ValueError, match=r"up to 10 qubits.*decompose"):
        FidelityKernel(controlled)([[0.1]])
    assert_same_states(circuit.decompose(), np.array([[0.1]]))
