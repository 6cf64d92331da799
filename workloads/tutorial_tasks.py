"""The tasks of Qiskit Machine Learning's tutorials.

Each `score_*` function returns two scores: that of a Qiskit ML program on ketlearn's primitives, and that of ketlearn's
model on the same circuit and data. `quick` reduces the step counts, for the tests.
"""

from functools import partial

import numpy as np
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, z_feature_map, zz_feature_map
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_machine_learning import algorithms
from qiskit_machine_learning.datasets import ad_hoc_data
from qiskit_machine_learning.kernels.algorithms import QuantumKernelTrainer
from qiskit_machine_learning.neural_networks import EffectiveDimension, EstimatorQNN, SamplerQNN
from qiskit_machine_learning.optimizers import COBYLA, L_BFGS_B
from qiskit_machine_learning.utils import algorithm_globals
from scipy.optimize import minimize
from sklearn.datasets import make_classification
from sklearn.preprocessing import minmax_scale

from ketlearn import variational
from ketlearn.feature_maps import CircuitMap
from ketlearn.kernels import QSVC, FidelityKernel
from ketlearn.primitives import Estimator, Sampler
from ketlearn.primitives.machine_learning import EstimatorGradient, QuantumKernel, SamplerGradient
from ketlearn.variational import KernelAligner, QNNClassifier, QNNRegressor, QuantumModel

# Two tutorials draw their points from this seed, so their tasks here have the very same points.
_POINTS_SEED = 42
_START_COUNT = 5


def make_network_params(encoding, ansatz):
    """Return a Qiskit ML network's circuit, inputs and weights, as keyword arguments."""
    inputs, weights = list(encoding.parameters), list(ansatz.parameters)
    return {"circuit": encoding.compose(ansatz), "input_params": inputs, "weight_params": weights}


def _build_model(params, observables):
    return QuantumModel(*params.values(), observables)


def _set_seed(seed):
    algorithm_globals.random_seed = seed
    return np.random.default_rng(seed)


def _fit_best_qiskit_model(make_model, X, y, quick):
    """Fit several models from `make_model`, and return the one with the lowest training loss."""
    return min(
        (make_model().fit(X, y) for _ in range(1 if quick else _START_COUNT)), key=lambda fit: fit.fit_result.fun
    )


def _fit_best_ketlearn_model(model, X, y, seed, quick):
    """Fit ketlearn's classifier from several random starts, and return the one with the lowest training loss."""
    random, epochs = np.random.RandomState(seed), 100 if quick else 200
    networks = (
        QNNClassifier(model, max_epochs=epochs, random_state=random) for _ in range(1 if quick else _START_COUNT)
    )
    return min((network.fit(X, y) for network in networks), key=lambda fit: min(fit.history_["loss"]))


def score_networks(seed, quick):
    """Return 1 minus the largest difference from Qiskit ML's exact values and gradients."""
    rng, params = _set_seed(seed), make_network_params(zz_feature_map(2), real_amplitudes(2, reps=1))
    arguments, observables = (rng.random((2, 2)), rng.random(4)), [SparsePauliOp("YY"), SparsePauliOp("ZX")]
    make_model = partial(EstimatorQNN, **params, observables=observables, input_gradients=True)
    exact, results = (
        [network.forward(*arguments), *network.backward(*arguments)]
        for network in (make_model(), make_model(estimator=Estimator()))
    )
    pairs = (results, exact), (_build_model(params, observables).value_and_jacobian(*arguments), exact[::2])
    return tuple(
        1 - max(np.abs(difference).max() for difference in map(np.subtract, *pair, strict=True)) for pair in pairs
    )


def _make_half_plane_data():
    X = np.random.default_rng(_POINTS_SEED).uniform(-1, 1, (20, 2))
    return X, (X.sum(axis=1) > 0).astype(int)


def score_estimator_classifier(seed, quick):
    """Return the training accuracies on 20 points in two half planes."""
    _set_seed(seed)
    (X, y), params = _make_half_plane_data(), make_network_params(zz_feature_map(2), real_amplitudes(2))
    network, signs = EstimatorQNN(**params, estimator=Estimator()), 2 * y - 1
    make_model = partial(algorithms.NeuralNetworkClassifier, network, optimizer=COBYLA(maxiter=60))
    model = _fit_best_ketlearn_model(_build_model(params, ["ZZ"]), X, y, seed, quick)
    return _fit_best_qiskit_model(make_model, X, signs, quick).score(X, signs), model.score(X, y)


def _score_classifiers(X, y, reps, observables, seed, quick):
    _set_seed(seed)
    encoding, ansatz = zz_feature_map(2), real_amplitudes(2, reps=reps)
    # With these shots, the sampler is nearly as exact as the tutorial's.
    params = {"sampler": Sampler(default_shots=1 << (13 if quick else 16), seed=seed), "output_shape": len(set(y))}
    make_model = partial(algorithms.VQC, None, encoding, ansatz, optimizer=COBYLA(maxiter=30), **params)
    model = _fit_best_ketlearn_model(
        _build_model(make_network_params(encoding, ansatz), observables), X, y, seed, quick
    )
    return _fit_best_qiskit_model(make_model, X, y, quick).score(X, y), model.score(X, y)


def score_sampler_classifier(seed, quick):
    """Return the training accuracies of one-layer classifiers on 20 points in two half planes."""
    return _score_classifiers(*_make_half_plane_data(), 1, ["ZZ"], seed, quick)


def score_three_classes(seed, quick):
    """Return the training accuracies on ten points in three clusters."""
    shape = {"n_classes": 3, "n_redundant": 0, "n_clusters_per_class": 1, "class_sep": 2}
    X, y = make_classification(10, 2, **shape, random_state=_POINTS_SEED)
    return _score_classifiers(minmax_scale(X), y, 3, ["IZ", "ZI", "ZZ"], seed, quick)


def score_regressor(seed, quick):
    """Return R^2 on 20 points of a noisy sine."""
    rng, encoding, ansatz = _set_seed(seed), QuantumCircuit(1), QuantumCircuit(1)
    encoding.ry(Parameter("x"), 0), ansatz.ry(Parameter("w"), 0)
    X = rng.uniform(-np.pi, np.pi, (20, 1))
    y = np.sin(X[:, 0]) + rng.uniform(-0.2, 0.2, 20)
    qiskit_model = algorithms.VQR(None, encoding, ansatz, optimizer=L_BFGS_B(maxiter=5), estimator=Estimator())
    model = QNNRegressor(_build_model(make_network_params(encoding, ansatz), ["Z"]), random_state=seed)
    return qiskit_model.fit(X, y).score(X, y), model.fit(X, y).score(X, y)


def _make_ad_hoc_data(seed):
    _set_seed(seed)
    return ad_hoc_data(training_size=20, test_size=5, n=2, gap=0.3, one_hot=False)


def _score_svms(qiskit_kernel, ketlearn_kernel, X, y, X_test, y_test):
    machines = algorithms.QSVC(quantum_kernel=qiskit_kernel), QSVC(ketlearn_kernel, C=1, standardize=False)
    return tuple(machine.fit(X, y).score(X_test, y_test) for machine in machines)


def score_kernel(seed, quick):
    """Return the test accuracies on data that the ZZ map separates."""
    return _score_svms(
        QuantumKernel(feature_map=zz_feature_map(2)), FidelityKernel(zz_feature_map(2)), *_make_ad_hoc_data(seed)
    )


def _minimize_over_angle(fun, x0, n_points):
    """Minimise `fun` from the best of `n_points` evenly spaced angles, since it has several local minima."""
    start = min(x0 + np.linspace(0, 2 * np.pi, n_points, endpoint=False)[:, None], key=fun)
    return minimize(fun, start, method="COBYLA", options={"rhobeg": 0.1, "maxiter": n_points})


def score_kernel_training(seed, quick):
    """Return the test accuracies after training one rotation angle on the SVM loss, from a poor initial value."""
    (X, y, *test), angle, circuit, encoding = (
        _make_ad_hoc_data(seed),
        Parameter("angle"),
        QuantumCircuit(2),
        zz_feature_map(2),
    )
    circuit.ry(angle, [0, 1])
    circuit.compose(encoding, inplace=True)
    search = partial(_minimize_over_angle, n_points=8 if quick else 32)
    untrained = QuantumKernel(feature_map=circuit, training_parameters=[angle])
    trainer = QuantumKernelTrainer(untrained, optimizer=search, initial_point=[np.pi / 2])
    maps = (
        CircuitMap(circuit, encoding.parameters, {angle: np.pi / 2 + offset}) for offset in np.arange(4) * np.pi / 2
    )
    aligners = (
        KernelAligner(FidelityKernel(candidate), loss="svm", n_steps=5 if quick else 100).fit(X, y)
        for candidate in maps
    )
    aligner = min(aligners, key=lambda candidate: candidate.history_[-1])
    return _score_svms(trainer.fit(X, y).quantum_kernel, aligner.kernel_, X, y, *test)


def _build_convolutional_ansatz(n_qubits):
    """Build alternating convolution layers, on a ring of the active qubits, and pooling layers, which halve them."""
    circuit, active_qubits, weights = QuantumCircuit(n_qubits), list(range(n_qubits)), ParameterVector("w", 0)

    def append_block(source, sink, is_convolution):
        weights.resize(len(weights) + 3)
        circuit.rz(-np.pi / 2, sink), circuit.cx(sink, source), circuit.rz(weights[-3], source)
        circuit.ry(weights[-2], sink), circuit.cx(source, sink), circuit.ry(weights[-1], sink)
        if is_convolution:
            circuit.cx(sink, source), circuit.rz(np.pi / 2, source)

    while half := len(active_qubits) // 2:
        for k in [*range(0, 2 * half, 2), *range(1, 2 * half, 2)]:
            append_block(active_qubits[k], active_qubits[(k + 1) % len(active_qubits)], True)
        for source, sink in zip(active_qubits[:half], active_qubits[half:], strict=True):
            append_block(source, sink, False)
        active_qubits = active_qubits[half:]
    return circuit


def score_convolutional(seed, quick):
    """Return the accuracies on 500 noisy 2 x 4 images of a horizontal or vertical bar, after training on 35."""
    rng, width = _set_seed(seed), 4
    images, is_vertical_mask = rng.uniform(0, np.pi / 4, (535, 2, width)), rng.random(535) < 0.5
    for image, is_vertical in zip(images, is_vertical_mask, strict=True):
        left = rng.integers(width - (not is_vertical))
        image[np.s_[:, left] if is_vertical else np.s_[rng.integers(2), left : left + 2]] = np.pi / 2
    X, y, params = (
        images.reshape(535, -1),
        2 * is_vertical_mask - 1,
        make_network_params(z_feature_map(2 * width), _build_convolutional_ansatz(2 * width)),
    )
    observable = SparsePauliOp("Z" + "I" * (2 * width - 1))
    network = EstimatorQNN(**params, observables=observable, estimator=Estimator(), gradient=EstimatorGradient())
    make_model = partial(algorithms.NeuralNetworkClassifier, network, optimizer=L_BFGS_B(maxiter=40 if quick else 200))
    fits = (
        _fit_best_qiskit_model(make_model, X[:35], y[:35], quick),
        _fit_best_ketlearn_model(_build_model(params, [observable]), X[:35], y[:35], seed, quick),
    )
    return tuple(fit.score(X[35:], y[35:]) for fit in fits)


def score_autoencoder(seed, quick):
    """Return the square root of a domain wall's fidelity, after two of its five qubits are reset."""
    wall, encoder, test = QuantumCircuit(5), real_amplitudes(5, reps=1 if quick else 5), QuantumCircuit(8, 1)
    wall.x([2, 3, 4])
    test.compose(wall.compose(encoder), range(5), inplace=True)
    test.h(7), test.cswap(7, 3, 5), test.cswap(7, 4, 6), test.h(7), test.measure(7, 0)
    swap_test = SamplerQNN(
        circuit=test,
        weight_params=encoder.parameters,
        interpret=int,
        output_shape=2,
        sampler=Sampler(seed=seed),
        gradient=SamplerGradient(),
    )
    solution = minimize(
        lambda weights: swap_test.forward(None, weights)[0, 1],
        _set_seed(seed).random(encoder.num_parameters),
        jac=lambda weights: swap_test.backward(None, weights)[1][0, 1],
        method="L-BFGS-B",
    )
    # This energy is minimal when both discarded qubits are in |0>.
    energy_result = variational.minimize_energy(
        -SparsePauliOp(["ZIIII", "IZIII"]), wall.compose(encoder), random_state=seed
    )

    def compute_overlap(weights):
        round_trip = wall.compose(bound := encoder.assign_parameters(weights))
        round_trip.reset([3, 4])
        projector = SparsePauliOp.from_operator(Statevector(wall).to_operator())
        return Estimator().run([(round_trip.compose(bound.inverse()), projector)]).result()[0].data.evs ** 0.5

    return compute_overlap(solution.x), compute_overlap(energy_result.weights)


def score_effective_dimension(seed, quick):
    """Return the global effective dimension of a parity network at 5,000 rows, divided by its six weights."""
    rng, params = (
        np.random.default_rng(_POINTS_SEED),
        make_network_params(z_feature_map(3, reps=1), real_amplitudes(3, reps=1)),
    )
    rng.random(60), rng.normal(size=30)  # The tutorial discards its first draw.
    X, weights = rng.normal(size=(10, 3)), rng.random((10, 6))
    network = SamplerQNN(
        **params,
        interpret=lambda outcome: outcome.bit_count() % 2,
        output_shape=2,
        sampler=Sampler(seed=seed),
        gradient=SamplerGradient(),
    )
    dimension = variational.effective_dimension(_build_model(params, ["ZZZ"]), X, 5000, weights)
    return EffectiveDimension(network, weights, X).get_effective_dimension(5000) / 6, dimension / 6


# Each task and the score that its tutorial prints. The first tutorial prints values and gradients, and no score.
TASKS = {
    score_networks: 1.0,
    score_estimator_classifier: 0.8,
    score_sampler_classifier: 0.8,
    score_three_classes: 0.9,
    score_regressor: 0.977,
    score_kernel: 1.0,
    score_kernel_training: 0.9,
    score_convolutional: 0.867,
    score_autoencoder: 0.983,
    score_effective_dimension: 0.778,
}
