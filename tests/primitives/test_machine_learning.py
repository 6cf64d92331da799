"""Qiskit Machine Learning and qiskit-algorithms run on ketlearn's primitives, gradients and kernel."""

import cloudpickle
import numpy as np
import pytest
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_algorithms import VQE, AmplificationProblem, Grover
from qiskit_algorithms.optimizers import L_BFGS_B
from qiskit_machine_learning.algorithms import VQC
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.kernels import FidelityQuantumKernel, TrainableFidelityStatevectorKernel
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from qiskit_machine_learning.optimizers import COBYLA
from qiskit_machine_learning.state_fidelities import ComputeUncompute

from ketlearn.backends import Simulator
from ketlearn.primitives import Estimator, Sampler
from ketlearn.primitives.machine_learning import EstimatorGradient, QuantumKernel, SamplerGradient
from workloads.tutorial_tasks import (
    TASKS,
    make_network_params,
    score_convolutional,
    score_effective_dimension,
    score_three_classes,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

BACKENDS = [(None, 1e-10), (Simulator(shots=10**7, random_state=0), 0.02)]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.__name__)
def test_tutorial_tasks_reach_reference_scores(task):
    assert min(task(0, quick=True)) >= TASKS[task] * (
        0.75 if task in (score_convolutional, score_three_classes) else 0.9
    )


def test_effective_dimension_matches_tutorial():
    assert 6 * score_effective_dimension(0, quick=True)[1] == pytest.approx(4.66565096, abs=1e-8)


@pytest.mark.parametrize(("backend", "error"), BACKENDS)
@pytest.mark.parametrize("input_gradients", [False, True])
def test_estimator_gradient_matches_qiskit_machine_learning(rng, backend, error, input_gradients):
    kwargs = make_network_params(zz_feature_map(2), real_amplitudes(2, reps=1)) | {"input_gradients": input_gradients}
    kwargs["observables"] = [SparsePauliOp("ZX"), SparsePauliOp(["YI", "II", "IZ"], [2, 1, -1])]
    arguments = rng.random((2, 2)), rng.random(4)
    actual = EstimatorQNN(**kwargs, gradient=EstimatorGradient(backend)).backward(*arguments)
    for actual_gradient, expected_gradient in zip(actual, EstimatorQNN(**kwargs).backward(*arguments), strict=True):
        assert actual_gradient is expected_gradient is None or np.abs(actual_gradient - expected_gradient).max() < error


@pytest.mark.parametrize(("backend", "error"), BACKENDS)
@pytest.mark.parametrize("qubits", [[3, 1], [2, 0, 4, 1]])
def test_sampler_gradient_matches_finite_differences(rng, backend, error, qubits):
    unitary, measured = zz_feature_map(5, reps=1).compose(real_amplitudes(5, reps=1)), QuantumCircuit(5, 4)
    measured.compose(unitary, inplace=True)
    measured.measure(qubits, range(len(qubits)))
    values, parameter_indices = rng.random((2, 15)), [9, 1]
    parameters = [[measured.parameters[k] for k in parameter_indices]] * 2
    actual = SamplerGradient(backend).run([measured] * 2, values, parameters).result().gradients
    for row, gradients in zip(values, actual, strict=True):
        for step, gradient in zip(1e-6 * np.eye(15)[parameter_indices], gradients, strict=True):
            plus, minus = (Statevector(unitary.assign_parameters(row + s)).probabilities(qubits) for s in (step, -step))
            assert np.abs([gradient[k] for k in range(len(plus))] - (plus - minus) / 2e-6).max() < error + 1e-8


def test_quantum_kernel_matches_qiskit_machine_learning(rng):
    angle, circuit = Parameter("z"), zz_feature_map(2)
    circuit.crx(angle, 0, 1)
    circuit.compose(zz_feature_map(2).assign_parameters(circuit.parameters[:2]), inplace=True)
    X, kwargs = rng.random((20, 2)), {"feature_map": circuit, "training_parameters": [angle]}
    noisy = QuantumKernel(**kwargs, backend=Simulator(shots=20, random_state=0))
    actual, expected = QuantumKernel(**kwargs), TrainableFidelityStatevectorKernel(**kwargs)
    for kernel in (actual, expected, noisy):
        kernel.assign_training_parameters([0.7])
    np.testing.assert_allclose(actual.evaluate(X[:3]), expected.evaluate(X[:3]), atol=1e-10)
    np.testing.assert_allclose(actual.evaluate(X[0], X[1:3]), expected.evaluate(X[0], X[1:3]), atol=1e-10)
    assert np.linalg.eigvalsh(noisy.evaluate(X)).min() > -1e-10
    assert 0.01 < np.abs(noisy.evaluate(X) - actual.evaluate(X)).max() < 0.5
    sampled = FidelityQuantumKernel(feature_map=zz_feature_map(2), fidelity=ComputeUncompute(Sampler(seed=0)))
    np.testing.assert_allclose(
        sampled.evaluate(X[:3]), QuantumKernel(feature_map=zz_feature_map(2)).evaluate(X[:3]), atol=0.06
    )


def test_sampler_qnn_supports_raw_feature_vector(rng):
    circuit, X = raw_feature_vector(4), rng.normal(size=(2, 4))
    actual = SamplerQNN(circuit=circuit, input_params=circuit.parameters, sampler=Sampler(seed=0)).forward(X, None)
    np.testing.assert_allclose(actual, X**2 / (X**2).sum(axis=1, keepdims=True), atol=0.06)


def test_model_with_sampler_can_be_pickled(rng):
    """cloudpickle replaces `to_dill`, since dill 0.4.1 cannot pickle VQC's local function on Python 3.15."""
    X = rng.random((4, 2))
    model = VQC(feature_map=zz_feature_map(2), optimizer=COBYLA(maxiter=10), sampler=Sampler(seed=0)).fit(
        X, np.arange(4) % 2
    )
    restored = cloudpickle.loads(cloudpickle.dumps(model))
    assert (restored.predict_proba(X) == model.predict_proba(X)).all()


@pytest.mark.parametrize("gradient", [None, EstimatorGradient()])
def test_vqe_finds_ground_energy(rng, gradient):
    energy = SparsePauliOp(["ZZ", "XI", "IY"], [1, 0.5, -0.3])
    solver = VQE(Estimator(), efficient_su2(2, reps=1), L_BFGS_B(), gradient=gradient, initial_point=rng.random(8))
    ground_energy = np.linalg.eigvalsh(energy.to_matrix())[0]
    assert solver.compute_minimum_eigenvalue(energy).eigenvalue == pytest.approx(ground_energy, abs=1e-5)


def test_grover_finds_marked_state():
    problem = AmplificationProblem(Statevector.from_label("110"), is_good_state=["110"])
    assert Grover(2, sampler=Sampler(seed=0)).amplify(problem).top_measurement == "110"
