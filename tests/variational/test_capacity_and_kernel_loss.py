"""The effective dimension against Qiskit Machine Learning, and the SVM's loss against its primal form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import make_moons
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR

from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels import FidelityKernel
from ketlearn.variational import KernelAligner, QuantumModel, effective_dimension
from ketlearn.variational.alignment import compute_svm_loss_and_gradient

PARITIES = [SparsePauliOp(["II", "ZZ"], [0.5, sign / 2]) for sign in (1, -1)]


@pytest.mark.parametrize("observables", [["ZZ"], PARITIES])
def test_effective_dimension_equals_qiskit_machine_learning(observables, rng):
    networks = pytest.importorskip("qiskit_machine_learning.neural_networks")
    encoder, ansatz = z_feature_map(2, reps=1), real_amplitudes(2, reps=1)
    circuit, X, samples = encoder.compose(ansatz), rng.normal(size=(4, 2)), rng.uniform(0, 3, (3, 4))
    qiskit_network = networks.EstimatorQNN(
        circuit=circuit, input_params=encoder.parameters, weight_params=ansatz.parameters, default_precision=0
    )
    expected = networks.EffectiveDimension(qiskit_network, samples, X).get_effective_dimension(np.array([500, 10**6]))
    model = QuantumModel(circuit, encoder.parameters, ansatz.parameters, observables)
    assert_allclose(effective_dimension(model, X, [500, 10**6], samples), expected, rtol=1e-6)


@pytest.mark.parametrize("is_regression", [False, True])
def test_svm_loss_is_the_primal_optimum_and_its_gradient_is_its_derivative(is_regression):
    X, y = make_moons(40, noise=0.3, random_state=0)
    y = y + X[:, 0] if is_regression else y

    def compute_primal_objective(gamma):
        gram = rbf_kernel(X, gamma=gamma)
        svm = (SVR if is_regression else SVC)(kernel="precomputed", C=2, tol=1e-9).fit(gram, y)
        slack = np.abs(svm.predict(gram) - y) - 0.1 if is_regression else 1 - (2 * y - 1) * svm.decision_function(gram)
        duals = svm.dual_coef_[0]
        return duals @ gram[np.ix_(svm.support_, svm.support_)] @ duals / 2 + 2 * slack.clip(0).sum()

    loss, gram_gradient = compute_svm_loss_and_gradient(rbf_kernel(X, gamma=1), y, 2)
    assert_allclose(loss, compute_primal_objective(1), rtol=1e-3)
    change = rbf_kernel(X, gamma=1.01) - rbf_kernel(X, gamma=0.99)
    assert_allclose(
        np.vdot(gram_gradient, change), compute_primal_objective(1.01) - compute_primal_objective(0.99), rtol=0.03
    )


@pytest.mark.parametrize("kernel", [None, FidelityKernel(AlternatingMap(scale=0.5))])
def test_training_lowers_the_svm_loss(kernel):
    history = KernelAligner(kernel, loss="svm", n_steps=30).fit(*make_moons(40, random_state=0)).history_
    assert history[-1] < 0.9 * history[0]
