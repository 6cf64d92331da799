"""Every backend gives the same results, and a model needs only the backend methods that it calls."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp, Statevector, random_unitary
from sklearn.pipeline import make_pipeline

from ketlearn import kernels
from ketlearn.backends import Device, DryRun, Simulator, SupportsOverlaps, Twin, replace_backends
from ketlearn.backends.capabilities import get_exact_backend, get_shot_count, is_exact
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import AlternatingMap, CircuitMap, ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, FisherKernel
from ketlearn.reservoirs import CircuitReservoir, ReservoirRegressor, diverse_ensemble
from ketlearn.variational import KernelAligner, QNNClassifier, QuantumModel
from tests.engine.test_given_backends import UserBackend
from tests.test_docs import CODE_BLOCK_PATTERN, PAGE_TEXTS, ROOT

SHOTS = 4000
X, LABELS = np.random.default_rng(0).uniform(size=(12, 2)), np.arange(12) % 2
ROWS, OTHER_ROWS, WEIGHTS = 3 * X[:3], 3 * X[3:5], np.array([0.7])
INPUTS, THETA = ParameterVector("x", 2), ParameterVector("w", 1)
OBSERVABLES = [SparsePauliOp(label) for label in ("IIZ", "XYI", "ZIX")]


def build_manual_backend():
    namespace = {}
    exec(CODE_BLOCK_PATTERN.findall(PAGE_TEXTS[ROOT / "docs/backends.md"])[0][1], namespace)
    return namespace["QiskitBackend"]()


pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning", "ignore:.*QubitProperties")


def build_noiseless_device():
    return GenericBackendV2(6, noise_info=False, seed=0)


BACKENDS = {
    "simulator": Simulator,
    "shots": lambda: Simulator(SHOTS, random_state=0),
    "twin": lambda: Twin(build_noiseless_device()),
    "device": lambda: Device(build_noiseless_device(), SHOTS),
    "dry run": lambda: DryRun(simulate=True),
    "manual": build_manual_backend,
}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]()


def assert_values_match(actual, expected, backend):
    assert (actual.shape, actual.dtype) == (np.shape(expected), np.float64)
    is_sampled = get_shot_count(backend) and not isinstance(backend, DryRun)
    assert_allclose(actual, expected, atol=5 / SHOTS**0.5 if is_sampled else 1e-7)


def build_circuit():
    """Return a circuit that is not symmetric under any permutation of its qubits."""
    quantum_circuit = QuantumCircuit(3)
    quantum_circuit.h(0)
    quantum_circuit.ry(INPUTS[0], 1)
    quantum_circuit.cx(0, 2)
    quantum_circuit.rx(THETA[0] * INPUTS[1], 2)
    quantum_circuit.unitary(random_unitary(4, seed=0), [2, 0])
    quantum_circuit.append(PauliEvolutionGate(SparsePauliOp("XYZ"), INPUTS[1]), range(3))
    quantum_circuit.rzx(INPUTS[0], 1, 0)
    return quantum_circuit


def encode_rows(rows):
    return CircuitMap(build_circuit(), INPUTS, dict(zip(THETA, WEIGHTS, strict=True))).encode(rows)


def compute_states(rows, weights=WEIGHTS):
    return [Statevector(build_circuit().assign_parameters({INPUTS: row, THETA: weights})) for row in rows]


def compute_expectations(weights):
    return np.array(
        [
            [state.expectation_value(observable).real for observable in OBSERVABLES]
            for state in compute_states(ROWS, weights)
        ]
    )


def test_overlaps_match_qiskit(backend):
    left, right = np.array(compute_states(ROWS)), np.array(compute_states(OTHER_ROWS))
    assert isinstance(backend, SupportsOverlaps)
    gram = backend.overlaps(encode_rows(ROWS), None, "inversion")
    assert_values_match(gram, np.abs(left.conj() @ left.T) ** 2, backend)
    assert_allclose(gram, gram.T)
    assert_values_match(
        backend.overlaps(encode_rows(ROWS), encode_rows(OTHER_ROWS)), np.abs(left.conj() @ right.T) ** 2, backend
    )


def test_expectations_match_qiskit_without_mutating_batch(backend):
    batch, paulis = encode_rows(ROWS.copy()), [Pauli((0,), "Z"), Pauli((1, 2), "YX"), Pauli((0, 2), "XZ")]
    assert_values_match(backend.expectations(batch, paulis), compute_expectations(WEIGHTS), backend)
    assert_array_equal(batch.rows, ROWS)


def test_gradients_equal_finite_differences(backend):
    _, jacobian = QuantumModel(build_circuit(), INPUTS, THETA, OBSERVABLES, backend).value_and_jacobian(ROWS, WEIGHTS)
    assert_values_match(
        jacobian[..., 0], (compute_expectations(WEIGHTS + 1e-5) - compute_expectations(WEIGHTS - 1e-5)) / 2e-5, backend
    )


def test_fisher_kernels_agree_or_name_the_missing_method(backend):
    feature_map = AlternatingMap(layers=1)
    if hasattr(backend, "fisher"):
        assert_values_match(FisherKernel(feature_map, backend)(ROWS), FisherKernel(feature_map)(ROWS), backend)
    else:
        with pytest.raises(ValueError, match=r"fisher\(\), which QiskitBackend lacks"):
            FisherKernel(feature_map, backend)(ROWS)


@pytest.mark.parametrize("name", [name for name in BACKENDS if name != "manual"])
def test_a_reservoir_continues_from_its_state(name):
    step, backend, u = QuantumCircuit(1), BACKENDS[name](), X[:4, 0]
    step.ry(INPUTS[0], 0)
    reservoir = CircuitReservoir(step, backend=backend)
    first, state = reservoir.run(u[:2])
    expected = np.zeros(4) if name == "dry run" else np.cos(np.cumsum(u))  # A dry run simulates no reservoir.
    assert_values_match(np.vstack([first, reservoir.run(u[2:], state)[0]])[:, 0], expected, backend)


@pytest.mark.parametrize("declares_exactness", [False, True])
@pytest.mark.parametrize("name", ["QSVC", "DualQSVC", "PegasosQSVC", "QSVR", "KernelTransformer", "KernelAligner"])
def test_overlaps_alone_train_every_fidelity_kernel_estimator(name, declares_exactness):
    custom_backend = UserBackend("overlaps")
    custom_backend.is_exact = declares_exactness
    cls, params = (KernelAligner, {"n_steps": 2}) if name == "KernelAligner" else (getattr(kernels, name), {})
    model, expected = (
        cls(FidelityKernel(AlternatingMap(layers=1)), backend=backend, **params) for backend in (custom_backend, None)
    )
    method = next(method for method in ("decision_function", "predict", "transform") if hasattr(model, method))
    getattr(model, "fit_transform", model.fit)(X, LABELS)
    n_training_calls, outputs = custom_backend.calls, getattr(model, method)(X[:5] / 2)
    assert custom_backend.calls > n_training_calls > 0
    assert_allclose(outputs, getattr(expected.fit(X, LABELS), method)(X[:5] / 2), atol=1e-3)


def test_backend_gradient_method_replaces_parameter_shifts():
    class Differentiating:
        max_row_count = 0

        def expectations(self, batch, paulis):
            self.max_row_count = max(self.max_row_count, len(batch.rows))
            return Simulator().expectations(batch, paulis)

        def expectation_gradient(self, batch, paulis, cotangents):
            def compute_loss(change):
                return np.vdot(cotangents, self.expectations(batch._replace(weights=batch.weights + change), paulis))

            return (
                np.array([compute_loss(step) - compute_loss(-step) for step in 1e-6 * np.eye(len(batch.weights))])
                / 2e-6
            )

    custom_backend, ansatz = Differentiating(), QuantumModel(build_circuit(), INPUTS, THETA, OBSERVABLES)
    model, expected = (
        QNNClassifier(ansatz, max_epochs=2, backend=backend).fit(X, LABELS) for backend in (custom_backend, None)
    )
    assert_allclose(model.weights_, expected.weights_, atol=1e-6)
    assert 0 < custom_backend.max_row_count <= len(X)


def test_exact_like_keeps_resources_and_returns_exact_backend_unchanged():
    simulator = get_exact_backend(Simulator(100, n_jobs=1, tolerance=0.01))
    assert (is_exact(simulator), simulator.n_jobs, simulator.tolerance) == (True, 1, 0.01)
    custom_backend = UserBackend("overlaps")
    assert get_exact_backend(custom_backend) is not custom_backend
    custom_backend.is_exact = True
    assert get_exact_backend(custom_backend) is custom_backend


def test_backends_are_replaced_at_any_depth_in_a_copy():
    old_backend, new_backend = UserBackend("overlaps"), UserBackend("overlaps", "trajectories")
    model = make_pipeline(QSVC(FidelityKernel(ZZMap(), old_backend))).fit(X, LABELS)
    n_calls = old_backend.calls
    assert_array_equal(replace_backends(model, lambda backend: new_backend).predict(X), model.predict(X))
    assert old_backend.calls - n_calls == new_backend.calls == 1
    replace_backends(ReservoirRegressor(diverse_ensemble(2, 2)), lambda backend: new_backend).fit(X, LABELS)
    assert new_backend.calls > 1


def test_callback_is_called_once_under_shot_budget():
    epochs, ansatz = [], QuantumModel(build_circuit(), INPUTS, THETA, OBSERVABLES[:1])
    model = QNNClassifier(
        ansatz, max_epochs=1, early_stopping=False, backend=Device(build_noiseless_device(), 10, max_shots=10**6)
    )
    model.fit(X[:4], LABELS[:4], callback=epochs.append)
    assert len(epochs) == 1
    with pytest.raises(TypeError, match="positional"):
        model.fit(X[:4], LABELS[:4], None, epochs.append)
