import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp, Statevector, random_pauli_list

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.backends.gradients import open_gradient_method
from ketlearn.noise import AmplitudeDamping, Entangler
from ketlearn.variational import LayeredAnsatz, QuantumModel
from tests.oracles import make_random_map


class OpaqueBackend:
    """A backend that is no Simulator, so that it gets parameter shifts. It counts its calls."""

    def __init__(self, simulator=None):
        self.simulator, self.calls = simulator or Simulator(), 0

    def expectations(self, batch, paulis):
        self.calls += 1
        return self.simulator.expectations(batch, paulis)

    def overlaps(self, *batches):
        return self.simulator.overlaps(*batches)

    fisher = trajectories = NotImplemented


def compute_qiskit_values(model, X, theta):
    def evaluate_row(x):
        values = dict(zip([*model.inputs, *model.weights], [*x, *theta], strict=True))
        state = Statevector(model.circuit.assign_parameters(values))
        return [state.expectation_value(observable).real for observable in model.observables]

    return np.array([evaluate_row(x) for x in X])


def compute_qiskit_derivative(model, X, theta, direction, step=1e-5):
    plus_values, minus_values = (compute_qiskit_values(model, X, theta + sign * step * direction) for sign in (1, -1))
    return (plus_values - minus_values) / (2 * step)


def draw_model(seed, n_qubits, n_gates, names=None):
    rng = np.random.default_rng(seed)
    mapped = make_random_map(seed, n_qubits, n_gates, n_inputs=2, n_weights=3, names=names)
    observables = [
        SparsePauliOp(random_pauli_list(n_qubits, 3, seed=seed, phase=False), rng.normal(size=3)),
        SparsePauliOp(["I" * (n_qubits - 1) + "Z", "I" * n_qubits], [2.0, 0.5]),
        SparsePauliOp("I" * n_qubits),
    ]
    model = QuantumModel(mapped.circuit, mapped.inputs, list(mapped.weights), observables)
    return model, rng.uniform(-2, 2, (2, 2)), np.array(list(mapped.weights.values()))


def build_one_qubit_model(backend=None):
    t = Parameter("t")
    circuit = QuantumCircuit(1)
    circuit.ry(t, 0)
    circuit.ry(2 * t, 0)
    return QuantumModel(circuit, [], [t], [SparsePauliOp("Z")], backend)


DIAGONAL = ("rz", "rzz", "cz", "cx", "cp", "crz", "h", "rx")


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(0, 25), st.sampled_from([None, DIAGONAL]))
def test_jacobians_equal_finite_differences_of_qiskit(seed, n_qubits, n_gates, names):
    model, X, theta = draw_model(seed, n_qubits, n_gates, names)
    expected = np.stack([compute_qiskit_derivative(model, X, theta, direction) for direction in np.eye(3)], axis=2)
    values, cotangents = compute_qiskit_values(model, X, theta), np.random.default_rng(seed).normal(size=(2, 3))
    for backend in (None, OpaqueBackend()):
        actual = model.set_params(backend=backend).value_and_jacobian(X, theta)
        np.testing.assert_allclose(actual[0], values, atol=1e-11)
        np.testing.assert_allclose(model(X, theta), values, atol=1e-11)
        np.testing.assert_allclose(actual[1], expected, atol=1e-6)
        expected_vjp = np.einsum("ro,row->w", cotangents, actual[1])
        np.testing.assert_allclose(model.gradient(X, theta, cotangents), expected_vjp, atol=1e-10)


@pytest.mark.parametrize(("n_qubits", "names"), [(12, None), (13, DIAGONAL), (14, None)])
def test_jacobian_of_state_wider_than_cache_block_matches_qiskit(n_qubits, names):
    model, X, theta = draw_model(n_qubits, n_qubits, 110, names)
    direction = np.array([0.3, -1.0, 0.7])
    jacobian = model.value_and_jacobian(X[:1], theta)[1]
    assert np.abs(jacobian).max() > 1e-3
    np.testing.assert_allclose(
        jacobian @ direction, compute_qiskit_derivative(model, X[:1], theta, direction, 1e-6), atol=1e-6
    )


def test_jacobian_on_200_qubits_matches_finite_differences(rng):
    model = LayeredAnsatz().model(200)
    X, theta, direction = rng.normal(size=(3, 200)), *rng.normal(size=(2, model.n_weights))
    derivative = (model(X, theta + 1e-5 * direction) - model(X, theta - 1e-5 * direction)) / 2e-5
    np.testing.assert_allclose(model.value_and_jacobian(X, theta)[1] @ direction, derivative, atol=1e-6)


@pytest.mark.parametrize(
    ("backend", "error"), [(None, 1e-5), (OpaqueBackend(), 1e-5), (Simulator(10**6, random_state=0), 0.01)]
)
def test_shared_weight_derivative_matches_closed_form(backend, error):
    assert build_one_qubit_model(backend).value_and_jacobian(None, [0.3])[1].item() == pytest.approx(
        -2.34998, abs=error
    )


def test_binding_ignores_alphabetical_parameter_order():
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("z"), 0)
    circuit.ry(Parameter("a"), 1)
    np.testing.assert_allclose(
        QuantumModel(circuit, ["z"], ["a"], ["IZ", "ZI"])([[0.3]], [1.1]), [[0.95534, 0.4536]], 1e-4
    )


def test_parameter_shift_makes_one_call(rng):
    model = LayeredAnsatz().model(5).set_params(backend=OpaqueBackend())
    model.value_and_jacobian(rng.normal(size=(40, 5)), rng.normal(size=model.n_weights))
    assert model.backend.calls == 1


def test_shifts_in_separate_cones_share_circuits(rng):
    model, circuits = LayeredAnsatz(2).model(30), []
    X, theta = rng.normal(size=(2, 30)), rng.normal(size=model.n_weights)
    exact = model.value_and_jacobian(X, theta)[1]
    np.testing.assert_allclose(
        model.set_params(backend=OpaqueBackend()).value_and_jacobian(X, theta)[1], exact, atol=1e-12
    )
    for width in (30, 90):
        with open_gradient_method(OpaqueBackend(), *LayeredAnsatz(2).model(width).lowered()) as gradients:
            circuits.append(len(gradients.shift_mask))
    assert circuits[0] == circuits[1] < 20


@pytest.mark.parametrize("noise", [AmplitudeDamping(0.1), Entangler(0.3)])
def test_noisy_derivatives_match_finite_differences(noise, rng):
    model = LayeredAnsatz(1, entangle=False).model(3).set_params(backend=Simulator(noise=noise))
    X, theta, direction = rng.normal(size=(2, 3)), *rng.normal(size=(2, model.n_weights))
    derivative = (model(X, theta + 1e-5 * direction) - model(X, theta - 1e-5 * direction)) / 2e-5
    np.testing.assert_allclose(model.value_and_jacobian(X, theta)[1] @ direction, derivative, atol=1e-7)


def test_shifts_and_draws_have_independent_shots():
    model = build_one_qubit_model()
    with open_gradient_method(Simulator(shots=100, random_state=0), *model.lowered()) as gradients:
        derivatives = [gradients.jacobian(np.empty((1, 0)), np.zeros(1), draw)[1].item() for draw in range(300)]
        assert gradients.shots_spent == 300 * 5 * 100
    # Four fair coins, weighted 1/2, 1/2, 1 and 1.
    assert np.std(derivatives) == pytest.approx(np.sqrt(2.5 / 100), rel=0.12)


def test_in_place_edits_invalidate_lowering_cache():
    model = build_one_qubit_model()
    assert model(None, [0.0]).item() == pytest.approx(1)
    model.circuit.rx(1.0, 0)
    assert model(None, [0.0]).item() == pytest.approx(np.cos(1))
    model.observables[0].coeffs[0] = 3
    assert model(None, [0.0]).item() == pytest.approx(3 * np.cos(1))
    model.circuit.data[-1] = model.circuit.data[-1].replace(params=[2.0])
    assert model(None, [0.0]).item() == pytest.approx(3 * np.cos(2))


@pytest.mark.parametrize("backend", [None, Simulator(shots=10, random_state=0)])
def test_weight_outside_every_light_cone_has_zero_derivative(backend):
    circuit, t = QuantumCircuit(2), ParameterVector("t", 1)
    circuit.rx(t[0], 1)
    model = QuantumModel(circuit, [], t, ["IZ"], backend)
    assert model.value_and_jacobian(None, [1.0])[1].item() == 0
    assert model.gradient(None, [1.0], [[1.0]]).item() == 0


def test_saved_model_gives_same_values(tmp_path):
    model, X, theta = draw_model(1, 3, 10)
    ketlearn.save(model, tmp_path / "model")
    np.testing.assert_allclose(ketlearn.load(tmp_path / "model")(X, theta), model(X, theta))


@pytest.mark.parametrize(
    ("change", "X", "theta", "message"),
    [
        ({}, None, [1.0, 2.0], "1 finite real"),
        ({}, None, [np.nan], "finite real"),
        ({}, [[1.0]], [1.0], "takes 0 inputs"),
        ({"observables": [SparsePauliOp("ZZ")]}, None, [1.0], "acts on 2 qubits"),
        ({"observables": [SparsePauliOp("Z", 1j)]}, None, [1.0], "Hermitian"),
        ({"observables": []}, None, [1.0], "nothing to measure"),
        ({"weights": ["t", "u"]}, None, [1.0], "no parameters named"),
        ({"weights": []}, None, [], "neither inputs nor weights"),
        ({"inputs": ["t"]}, None, [1.0], "twice"),
    ],
)
def test_invalid_input_raises_value_error(change, X, theta, message):
    with pytest.raises(ValueError, match=message):
        build_one_qubit_model().set_params(**change).value_and_jacobian(X, theta)


def test_jacobian_over_memory_budget_raises_resource_error():
    model = LayeredAnsatz().model(20).set_params(backend=Simulator(max_memory="1 MiB"))
    with pytest.raises(ketlearn.ResourceError, match="Jacobian"):
        model.value_and_jacobian(np.zeros((1000, 20)), np.zeros(model.n_weights))
