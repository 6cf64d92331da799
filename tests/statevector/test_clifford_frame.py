"""The Clifford-frame engine, which runs one state at a time, against Qiskit."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, zz_feature_map
from qiskit.quantum_info import Pauli, SparsePauliOp, Statevector, random_pauli_list, random_unitary

from ketlearn.backends import Simulator
from ketlearn.backends.gradients import compute_overlap_gradient
from ketlearn.backends.simulator import method_registry
from ketlearn.backends.simulator.methods.statevector import method
from ketlearn.backends.simulator.methods.statevector.clifford_frame import passes
from ketlearn.backends.simulator.methods.statevector.state_plans import plan_state
from ketlearn.backends.statevector import compute_statevector
from ketlearn.engine.statevector.clifford_frame import executor
from ketlearn.engine.statevector.clifford_frame.tape import FrameTape
from ketlearn.feature_maps import CircuitMap
from ketlearn.kernels import FidelityKernel
from ketlearn.variational import QuantumModel
from tests import oracles

TOLERANCES = {"double": 1e-12, "single": 1e-5}
PRECISIONS = pytest.mark.parametrize("precision", list(TOLERANCES))


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    """Use only state vectors, in blocks so small that 11 qubits take every code path that 26 do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(method_registry, "METHODS", [method.METHOD])
        patch.setattr(passes, "BLOCK_BITS", 7)
        patch.setattr(passes, "MAX_SINGLE_BLOCK_BITS", 7)
        yield


def make_random_map(seed, n_qubits, n_gates=40):
    """Return a feature map with random gates of every type, in which two inputs and three weights each recur."""
    rng = np.random.default_rng(seed)
    x, w, circuit = ParameterVector("x", 2), ParameterVector("w", 3), QuantumCircuit(n_qubits)
    angles = [*x, *w, w[0] * x[1], 0.7, np.pi]
    for qubit in range(n_qubits):
        circuit.ry(angles[qubit % 5] + qubit, qubit)
    for qubit in range(n_qubits - 1):
        circuit.cx(qubit, qubit + 1)
    for gate_category in rng.integers(7, size=n_gates):
        qubits, angle, width = rng.permutation(n_qubits).tolist(), angles[rng.integers(len(angles))], rng.integers(2, 5)
        if gate_category < 2:
            getattr(circuit, rng.choice(["rx", "ry", "rz"]))(angle, qubits[0])
        elif gate_category < 4:
            getattr(circuit, rng.choice(["cx", "cx", "cz", "cz", "swap", "iswap", "ch"]))(*qubits[:2])
            getattr(circuit, rng.choice(["h", "x", "s"]))(qubits[1])
        elif gate_category == 4:
            getattr(circuit, rng.choice(["rxx", "ryy", "rzx", "rzz", "cp", "cry"]))(angle, *qubits[:2])
        elif gate_category == 5:
            circuit.append(PauliEvolutionGate(Pauli("".join(rng.choice(list("XYZ"), width))), angle), qubits[:width])
        else:
            circuit.unitary(random_unitary(2**width, seed=rng), qubits[:width])
    return CircuitMap(circuit.decompose("PauliEvolution"), list(x), dict(zip(w, rng.normal(size=3), strict=True)))


def make_random_model(feature_map, backend):
    n_qubits = feature_map.circuit.num_qubits
    observables = [
        SparsePauliOp(random_pauli_list(n_qubits, 4, seed=0, phase=False), [1, -2, 0.5, 1]),
        SparsePauliOp.from_sparse_list([(axis, [k], 0.3) for k in range(n_qubits) for axis in "XYZ"], n_qubits),
    ]
    return QuantumModel(
        feature_map.circuit, feature_map.inputs, list(feature_map.weights), observables, backend=backend
    )


def make_rows(count, n_columns=2):
    return np.random.default_rng(count).uniform(-3, 3, (count, n_columns))


def assert_same_states(actual_states, expected_states, tolerance):
    for state, expected in zip(actual_states, expected_states, strict=True):
        phase = np.vdot(state, expected.data)
        np.testing.assert_allclose(state * phase / abs(phase), expected.data, atol=tolerance / 10)


@PRECISIONS
@settings(max_examples=12)
@given(seed=st.integers(0, 10**6), n_qubits=st.integers(10, 13))
@example(seed=1160, n_qubits=11)  # A contiguous pass follows a copied one.
def test_states_match_qiskit(precision, seed, n_qubits):
    feature_map, X = make_random_map(seed, n_qubits), make_rows(1)
    batch = feature_map.encode(X)
    assert isinstance(plan_state(batch.program, precision), FrameTape)
    states = Simulator(precision=precision).states(batch)
    assert_same_states(states, oracles.compute_statevectors(feature_map, X), TOLERANCES[precision])


@PRECISIONS
@settings(max_examples=6)
@given(seed=st.integers(0, 10**6), n_qubits=st.integers(10, 12))
def test_expectations_and_derivatives_match_qiskit(precision, seed, n_qubits):
    feature_map, X = make_random_map(seed, n_qubits), make_rows(1)
    model, theta = (
        make_random_model(feature_map, Simulator(precision=precision)),
        np.array(list(feature_map.weights.values())),
    )

    def compute_expectations(weights):
        state = Statevector(feature_map.circuit.assign_parameters([*weights, *X[0]]))
        return np.array([state.expectation_value(observable).real for observable in model.observables])

    values, jacobian = model.value_and_jacobian(X, theta)
    assert values.dtype == jacobian.dtype == np.float64
    np.testing.assert_allclose(
        [values[0], model(X, theta)[0]], [compute_expectations(theta)] * 2, atol=TOLERANCES[precision]
    )
    step = 1e-6 * np.array([1, -2, 0.5])
    expected = (compute_expectations(theta + step) - compute_expectations(theta - step)) / 2e-6
    np.testing.assert_allclose(jacobian[0] @ step / 1e-6, expected, atol=max(1e-7, 10 * TOLERANCES[precision]))


@PRECISIONS
@pytest.mark.parametrize("n_qubits", [5, 11])
def test_gram_matrices_match_qiskit(precision, n_qubits):
    circuit, X, Y = zz_feature_map(n_qubits), make_rows(3, n_qubits) / 50, make_rows(2, n_qubits) / 50
    kernel = FidelityKernel(circuit, backend=Simulator(precision=precision))
    states = np.array([Statevector(circuit.assign_parameters(row)).data for row in [*X, *Y]])
    expected = np.abs(states[:3].conj() @ states.T) ** 2
    assert kernel(X).dtype == np.float64
    np.testing.assert_allclose(np.hstack([kernel(X), kernel(X, Y)]), expected, atol=TOLERANCES[precision])


def test_gram_matrix_gradient_matches_finite_differences():
    batch, weights = make_random_map(0, 11).encode(make_rows(3) / 5), make_rows(3, 3)
    weights += weights.T
    step = 1e-6 * np.array([1, -2, 0.5])
    forward, backward = (Simulator().overlaps(batch._replace(weights=batch.weights + sign * step)) for sign in (1, -1))
    gradient = compute_overlap_gradient(Simulator(), batch, lambda _: weights, 0, "inversion")
    assert gradient @ step == pytest.approx((weights * (forward - backward)).sum() / 2, rel=1e-6)


@PRECISIONS
def test_shared_state_is_bit_identical_across_thread_counts(precision, monkeypatch):
    monkeypatch.setattr(executor, "_MIN_SHARED_PASS_CYCLES", 0)
    feature_map, X = make_random_map(1, 14), make_rows(1)
    one_thread, three_threads = (Simulator(n_jobs=n_jobs, precision=precision) for n_jobs in (1, 3))
    np.testing.assert_array_equal(one_thread.states(feature_map.encode(X)), three_threads.states(feature_map.encode(X)))
    serial_jacobian, parallel_jacobian = (
        make_random_model(feature_map, backend).value_and_jacobian(X, np.ones(3))[1]
        for backend in (one_thread, three_threads)
    )
    np.testing.assert_array_equal(serial_jacobian, parallel_jacobian)


@pytest.mark.parametrize("body", ["", "cx", "x"])
def test_sparse_circuit_state_matches_qiskit(body):
    circuit = QuantumCircuit(12)
    if body:
        circuit.x(11 * (body == "x"))
        circuit.cx(0, 9)
    assert_same_states([compute_statevector(circuit)], [Statevector(circuit)], 1e-12)


def test_unknown_precision_raises_value_error():
    with pytest.raises(ValueError, match="precision"):
        Simulator(precision="half").states(make_random_map(0, 5).encode(make_rows(1)))
