"""Every public feature as a job of adjustable size, on circuits and data that no other benchmark uses.

A Feature has the unit of its size, its default size, and a function that maps a size to the callable to time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp, random_density_matrix
from qiskit.transpiler import CouplingMap
from scipy.stats import unitary_group

import ketlearn
from benchmarks import _files as files
from ketlearn import amplitude, certification, datasets, generative, graphs, kernels, noise, photonic, reservoirs
from ketlearn import feature_maps as maps
from ketlearn import variational as var
from ketlearn.backends import Device, Simulator, Twin, estimate_cost
from ketlearn.primitives import Estimator, Sampler


class Feature(NamedTuple):
    size_unit: str
    default_size: int
    prepare: Callable[[int], Callable[[], Any]]


def make_rows(count, columns=7):
    return np.random.default_rng(5).uniform(-0.8, 0.8, (count, columns))


def make_target(X):
    return np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * np.random.default_rng(6).normal(size=len(X))


def make_classification_data(count, columns=7):
    X = make_rows(count, columns)
    return X, np.digitize(make_target(X), [-0.4, 0.4])


def make_regression_data(count):
    X = make_rows(count)
    return X, make_target(X)


def build_mixed_gate_circuit(n_qubits=7):
    """Build a circuit of controlled rotations, Toffoli gates, swaps and angle expressions on distant qubits."""
    x, circuit = ParameterVector("x", n_qubits), QuantumCircuit(n_qubits)
    for q in range(n_qubits):
        circuit.u(x[q], x[q - 1].sin(), 0.3, q)
    for q in range(n_qubits):
        circuit.cry(x[q] * x[q - 2], q, (q + 3) % n_qubits)
        circuit.ccx(q, (q + 1) % n_qubits, (q + 4) % n_qubits)
        circuit.rxx(x[q] / 3, q, (q + 2) % n_qubits)
        circuit.swap(q, (q + 5) % n_qubits)
    return circuit


def build_mixed_gate_model(n_qubits=7):
    circuit, weights = build_mixed_gate_circuit(n_qubits), ParameterVector("w", n_qubits)
    inputs = list(circuit.parameters)
    for q, weight in enumerate(weights):
        circuit.crx(weight, q, (q + 1) % n_qubits)
        circuit.ry(2 * weight + inputs[q], q)
    observables = [SparsePauliOp.from_sparse_list([("ZX", [0, 3], 1.0), ("Y", [5], 0.5)], n_qubits)]
    return var.QuantumModel(circuit, inputs, list(weights), observables)


def build_heisenberg_chain(n_qubits):
    terms = [(axes, [q, q + 1], 1.0) for q in range(n_qubits - 1) for axes in ("XX", "YY", "ZZ")]
    return SparsePauliOp.from_sparse_list(terms, n_qubits)


def list_xy_terms(n_qubits):
    return [term for term in build_heisenberg_chain(n_qubits) if "Z" not in term.paulis[0].to_label()]


def make_narma_series(count):
    return datasets.narma(count, order=5, random_state=5)


def make_sine_sequences(count):
    rng = np.random.default_rng(5)
    return [np.sin((0.3 + k % 3 / 5) * np.arange(rng.integers(40, 80))) for k in range(count)], np.arange(count) % 3


def make_labelled_graphs(count, nodes=10):
    return [nx.connected_watts_strogatz_graph(nodes, 4, k % 2 / 2, seed=k) for k in range(count)], np.arange(count) % 2


def make_decision_problem(n_states):
    rng = np.random.default_rng(5)
    return rng.dirichlet(np.ones(n_states), (n_states, 3)), rng.normal(size=(n_states, 3))


def make_spin_glass_cost(n_bits):
    couplings = np.random.default_rng(5).normal(size=(n_bits, n_bits))
    return lambda bits: float(bits @ couplings @ bits)


def make_grid_backend():
    return GenericBackendV2(16, coupling_map=CouplingMap.from_grid(4, 4), seed=5)


def define_gram_job(kernel, size=300, make_data=make_rows):
    return Feature("rows", size, lambda n: partial(kernel, make_data(n)))


def define_fidelity_job(feature_map, make_data=make_rows):
    return define_gram_job(kernels.FidelityKernel(feature_map), make_data=make_data)


def define_fit_job(model, make_data, size, size_unit="rows"):
    return Feature(size_unit, size, lambda n: partial(model.fit, *make_data(n)))


def define_predict_job(model, make_data, size=200):
    return Feature("new rows", 1, lambda n: partial(model.fit(*make_data(size)).predict, make_data(n)[0]))


def define_reservoir_job(reservoir, size=2000):
    return Feature("steps", size, lambda n: partial(reservoir.fit_transform, make_narma_series(n)[0]))


def define_gram_analysis_job(function, size=200):
    return Feature(
        "rows", size, lambda n: partial(function, LAYERED_KERNEL(make_rows(n)), np.sign(make_regression_data(n)[1]))
    )


def define_gram_comparison_job(function):
    return Feature(
        "rows", 200, lambda n: partial(function, LAYERED_KERNEL(make_rows(n)) ** 2, LAYERED_KERNEL(make_rows(n)))
    )


def run_pub(primitive, pub):
    return primitive.run([pub]).result()[0].data


def prepare_state_features(count, n_qubits=9):
    states = make_rows(count, 2 << n_qubits).view(complex)
    circuit = build_mixed_gate_circuit(n_qubits)
    features = kernels.QuantumFeatures(maps.StateMap(circuit, make_rows(1, n_qubits)[0]))
    return partial(features.fit_transform, states / np.linalg.norm(states, axis=1, keepdims=True))


def build_parity_model(n_qubits=3):
    encoding, ansatz = z_feature_map(n_qubits), real_amplitudes(n_qubits, reps=2)
    return var.QuantumModel(encoding.compose(ansatz), encoding.parameters, ansatz.parameters, ["Z" * n_qubits])


def prepare_layer_step(count, **layer_params):
    import torch

    from ketlearn.torch import QuantumLayer

    layer, inputs = (
        QuantumLayer(build_mixed_gate_model(), **layer_params),
        torch.tensor(make_rows(count), requires_grad=True),
    )
    return lambda: layer(inputs).square().sum().backward()


def prepare_pennylane_conversion(n_layers, n_qubits=6):
    import pennylane as qml

    @qml.qnode(qml.device("default.qubit"))
    def measure_circuit(inputs, weights):
        qml.IQPEmbedding(inputs, range(n_qubits))
        qml.BasicEntanglerLayers(weights, range(n_qubits))
        return qml.expval(qml.X(0) @ qml.Z(3))

    return partial(var.QuantumModel.from_pennylane, measure_circuit, n_qubits, (n_layers, n_qubits))


def prepare_device_gram(count):
    """Return a function that computes a Gram matrix on a new Device, so that no journal has its results."""
    return lambda: kernels.ProjectedKernel(LAYERED_MAP, backend=Device(make_grid_backend(), 200, journal=None))(
        make_rows(count, 4)
    )


def define_optimizer_job(optimizer):
    return define_fit_job(
        var.QNNClassifier(optimizer=optimizer, max_epochs=10, early_stopping=False), make_classification_data, 200
    )


def define_reader_job(reader, write_file, size, *arguments):
    return Feature("rows", size, lambda n: partial(reader, write_file(n), *arguments))


def save_and_load(model):
    ketlearn.save(model, "model.ketlearn")
    return ketlearn.load("model.ketlearn")


def make_bit_rows(count, bit_count=9):
    return (make_rows(count, bit_count) > 0).astype(float)


LAYERED_MAP = maps.AlternatingMap(3, scale=0.6)
LAYERED_KERNEL = kernels.FidelityKernel(LAYERED_MAP)
NOISY_SIMULATOR = Simulator(noise=[noise.Depolarizing(0.002), noise.ReadoutError(0.02)])
SAMPLING_SIMULATOR = Simulator(500, random_state=0)

FEATURES = {
    "FidelityKernel, own circuit": define_fidelity_job(build_mixed_gate_circuit()),
    "FidelityKernel, BasisMap": define_fidelity_job(maps.BasisMap(), make_bit_rows),
    "FidelityKernel, QRACMap": define_fidelity_job(maps.QRACMap(), make_bit_rows),
    "FidelityKernel, AmplitudeMap": define_fidelity_job(maps.AmplitudeMap(2)),
    "FidelityKernel, ProductMap": define_fidelity_job(maps.ProductMap("x")),
    "FidelityKernel, IQPMap": define_fidelity_job(maps.IQPMap("cosine", entanglement="circular")),
    "FidelityKernel, ZZMap": define_fidelity_job(maps.ZZMap(3, "circular", 0.2)),
    "FidelityKernel, HeisenbergMap": define_fidelity_job(maps.HeisenbergMap()),
    "FidelityKernel, HardwareEfficientMap": define_fidelity_job(maps.HardwareEfficientMap(5)),
    "FidelityKernel, TensorProductMap": define_fidelity_job(maps.TensorProductMap(3)),
    "FidelityKernel, LatticeMap": define_fidelity_job(
        maps.LatticeMap(CouplingMap.from_grid(3, 3)), partial(make_rows, columns=9)
    ),
    "FidelityKernel, single precision": define_gram_job(
        kernels.FidelityKernel(build_mixed_gate_circuit(11), Simulator(precision="single")),
        100,
        partial(make_rows, columns=11),
    ),
    "FidelityKernel, wide": Feature("qubits", 25, lambda n: partial(LAYERED_KERNEL, make_rows(150, n))),
    "FidelityKernel, shots": define_gram_job(kernels.FidelityKernel(LAYERED_MAP, SAMPLING_SIMULATOR)),
    "FidelityKernel, noise": define_gram_job(
        kernels.FidelityKernel(LAYERED_MAP, NOISY_SIMULATOR), 30, partial(make_rows, columns=5)
    ),
    "TruncatedFidelityKernel": define_gram_job(
        kernels.TruncatedFidelityKernel(maps.HardwareEfficientMap(4, scale=0.2), 4), 20, partial(make_rows, columns=20)
    ),
    "ProjectedKernel": define_gram_job(kernels.ProjectedKernel(build_mixed_gate_circuit())),
    "ProjectedKernel, CX ladders": define_gram_job(
        kernels.ProjectedKernel(real_amplitudes(45, entanglement="linear")), 100, partial(make_rows, columns=180)
    ),
    "ProjectedKernel, tolerance": define_gram_job(
        kernels.ProjectedKernel(maps.HeisenbergMap(12, scale=0.5), backend=Simulator(tolerance=1e-3)),
        50,
        partial(make_rows, columns=47),
    ),
    "ProjectedKernel, closed form": define_gram_job(
        kernels.ProjectedKernel(maps.ZZMap(1)), 100, partial(make_rows, columns=50)
    ),
    "explain": Feature("qubits", 25, lambda n: partial(ketlearn.explain, LAYERED_KERNEL, make_rows(150, n))),
    "ProjectedKernel, noise": define_gram_job(kernels.ProjectedKernel(LAYERED_MAP, backend=NOISY_SIMULATOR), 100),
    "FisherKernel": define_gram_job(kernels.FisherKernel(maps.HardwareEfficientMap(3), centered=True)),
    "FisherKernel, shots": define_gram_job(kernels.FisherKernel(LAYERED_MAP, SAMPLING_SIMULATOR), 50),
    "KernelTransformer, landmarks": Feature(
        "rows", 3000, lambda n: partial(kernels.KernelTransformer(LAYERED_KERNEL, 300).fit_transform, make_rows(n))
    ),
    "QSVC.fit": define_fit_job(kernels.QSVC(), make_classification_data, 300),
    "QSVC.predict": define_predict_job(kernels.QSVC(), make_classification_data),
    "QSVC.fit, shots": define_fit_job(
        kernels.QSVC(LAYERED_KERNEL, backend=SAMPLING_SIMULATOR), make_classification_data, 150
    ),
    "QSVR.fit": define_fit_job(kernels.QSVR(), make_regression_data, 300),
    "QKRR.fit": define_fit_job(kernels.QKRR(), make_regression_data, 300),
    "QGPR.fit": define_fit_job(kernels.QGPR(), make_regression_data, 300),
    "QGPC.fit": define_fit_job(kernels.QGPC(), make_classification_data, 150),
    "QOneClassSVM.fit": define_fit_job(kernels.QOneClassSVM(), make_regression_data, 300),
    "QuantumFeatures, pairs": Feature(
        "rows",
        1000,
        lambda n: partial(kernels.QuantumFeatures(build_mixed_gate_circuit(), "pairs").fit_transform, make_rows(n)),
    ),
    "QuantumFeatures, given states": Feature("rows", 200, prepare_state_features),
    "make_ground_states": Feature(
        "states", 20, lambda n: partial(datasets.make_ground_states, n, 9, return_fields=True, random_state=0)
    ),
    "classical_shadows": Feature(
        "states", 20, lambda n: partial(datasets.classical_shadows, prepare_state_features(n).args[0])
    ),
    "DualQSVC.fit": define_fit_job(kernels.DualQSVC(LAYERED_KERNEL), make_classification_data, 150),
    "PegasosQSVC.fit": define_fit_job(kernels.PegasosQSVC(LAYERED_KERNEL), make_classification_data, 300),
    "AlignedKernel": define_fit_job(
        kernels.QSVC(kernels.AlignedKernel(LAYERED_KERNEL + kernels.FisherKernel(LAYERED_MAP))),
        make_classification_data,
        200,
    ),
    "minimum_accuracy": Feature(
        "rows", 200, lambda n: partial(kernels.minimum_accuracy, LAYERED_MAP, *make_classification_data(n, 6))
    ),
    "pauli_coefficients": Feature(
        "rows", 100, lambda n: partial(kernels.pauli_coefficients, LAYERED_MAP, make_rows(n, 5))
    ),
    "concentration": Feature("rows", 200, lambda n: partial(kernels.concentration, LAYERED_KERNEL, make_rows(n))),
    "concentration_scan": Feature("rows", 30, lambda n: partial(kernels.concentration_scan, LAYERED_KERNEL, n_rows=n)),
    "fisher_term_moments": Feature(
        "rows", 100, lambda n: partial(kernels.fisher_term_moments, LAYERED_MAP, make_rows(n))
    ),
    "fourier_spectrum": Feature("frequencies", 12, lambda n: partial(kernels.fourier_spectrum, LAYERED_KERNEL, n)),
    "calibrate": Feature(
        "rows",
        200,
        lambda n: partial(
            kernels.calibrate, kernels.FidelityKernel(LAYERED_MAP, SAMPLING_SIMULATOR)(make_rows(n)), "clip"
        ),
    ),
    "centered_alignment": define_gram_analysis_job(kernels.centered_alignment),
    "geometric_difference": define_gram_comparison_job(kernels.geometric_difference),
    "relabel": define_gram_comparison_job(kernels.relabel),
    "model_complexity": define_gram_analysis_job(kernels.model_complexity),
    "generalization_bound": define_gram_analysis_job(partial(kernels.generalization_bound, shots=1000, n_qubits=7)),
    "CircuitReservoir": define_reservoir_job(
        reservoirs.CircuitReservoir(
            build_mixed_gate_circuit(6).assign_parameters([ParameterVector("u", 1)[0]] * 6),
            noise=noise.PhaseDamping(0.1),
        ),
        300,
    ),
    "NoiseInducedReservoir": define_reservoir_job(reservoirs.NoiseInducedReservoir(10)),
    "IsingReservoir": define_reservoir_job(reservoirs.IsingReservoir(4)),
    "HamiltonianReservoir": define_reservoir_job(reservoirs.HamiltonianReservoir("XZXZ", "ZIIY", ["IIIX"]), 200),
    "FeedbackReservoir": define_reservoir_job(
        reservoirs.FeedbackReservoir(reservoirs.NoiseInducedReservoir(2), [[0.1, 0.2]]), 200
    ),
    "WeakMeasurement": define_reservoir_job(
        reservoirs.HamiltonianReservoir("XZXZ", "ZIIY", protocol=reservoirs.WeakMeasurement(0.4)), 200
    ),
    "ReservoirEnsemble": define_reservoir_job(reservoirs.noise_combinations(), 200),
    "ReservoirRegressor.fit": define_fit_job(reservoirs.ReservoirRegressor(), make_narma_series, 4000, "steps"),
    "ReservoirRegressor.predict": Feature(
        "new steps",
        1,
        lambda n: partial(
            reservoirs.ReservoirRegressor().fit(*make_narma_series(500)).predict, make_narma_series(50)[0][:n]
        ),
    ),
    "ReservoirClassifier.fit": define_fit_job(reservoirs.ReservoirClassifier(), make_sine_sequences, 60, "sequences"),
    "ReservoirForecaster.fit": define_fit_job(
        reservoirs.ReservoirForecaster(), lambda n: [datasets.lorenz(n)], 1500, "steps"
    ),
    "capacity": Feature(
        "steps",
        3000,
        lambda n: partial(
            reservoirs.capacity,
            reservoirs.IsingReservoir(3).fit_transform(make_narma_series(n)[0]),
            make_narma_series(n)[0],
        ),
    ),
    "select_members": Feature(
        "members",
        10,
        lambda n: partial(reservoirs.select_members, reservoirs.diverse_ensemble(n), *make_narma_series(2000), 5),
    ),
    "QuantumModel.value_and_jacobian": Feature(
        "rows", 300, lambda n: partial(build_mixed_gate_model().value_and_jacobian, make_rows(n), make_rows(1)[0])
    ),
    "QNNClassifier.fit": define_fit_job(var.QNNClassifier(), make_classification_data, 200),
    "QNNClassifier.predict": define_predict_job(var.QNNClassifier(), make_classification_data),
    "QNNRegressor.fit": define_fit_job(var.QNNRegressor(), make_regression_data, 200),
    "QNNClassifier.fit, L-BFGS-B": define_optimizer_job(var.ScipyOptimizer("L-BFGS-B")),
    "QNNClassifier.fit, SPSA": define_optimizer_job(var.SPSA()),
    "QNNClassifier.fit, natural gradient": define_optimizer_job(var.NaturalGradient()),
    "effective_dimension": Feature(
        "rows",
        10,
        lambda n: partial(var.effective_dimension, build_parity_model(), make_rows(n, 3), 5000, 3 * make_rows(5, 9)),
    ),
    "Estimator": Feature(
        "rows",
        300,
        lambda n: partial(run_pub, Estimator(), (build_mixed_gate_circuit(), build_heisenberg_chain(7), make_rows(n))),
    ),
    "Sampler": Feature(
        "rows",
        100,
        lambda n: partial(
            run_pub, Sampler(seed=0), (build_mixed_gate_circuit().measure_all(inplace=False), make_rows(n))
        ),
    ),
    "QuantumLayer": Feature("rows", 100, prepare_layer_step),
    "QuantumLayer, probabilities": Feature("rows", 100, partial(prepare_layer_step, output="probabilities")),
    "QuantumModel.from_pennylane": Feature("layers", 3, prepare_pennylane_conversion),
    "KernelAligner.fit, SVM loss": define_fit_job(var.KernelAligner(loss="svm"), make_classification_data, 200),
    "KernelAligner.fit": define_fit_job(var.KernelAligner(), make_classification_data, 200),
    "minimize_energy": Feature(
        "iterations",
        20,
        lambda n: partial(var.minimize_energy, build_heisenberg_chain(6), tol=0, max_iterations=n, random_state=0),
    ),
    "lie_algebra": Feature("qubits", 6, lambda n: partial(var.lie_algebra, list_xy_terms(n))),
    "diagnose": Feature(
        "samples", 256, lambda n: partial(var.diagnose, var.ising_ansatz(6, 8), build_heisenberg_chain(6), n_samples=n)
    ),
    "teacher_student": Feature(
        "teachers", 1, lambda n: partial(var.teacher_student, var.reuploading_model(), var.perceptron(), n)
    ),
    "EvolutionKernel, Ising": Feature(
        "graphs", 100, lambda n: partial(graphs.EvolutionKernel(), make_labelled_graphs(n)[0])
    ),
    "EvolutionKernel, XY": Feature(
        "graphs", 100, lambda n: partial(graphs.EvolutionKernel("xy"), make_labelled_graphs(n)[0])
    ),
    "EvolutionKernel, Rydberg": Feature(
        "graphs",
        20,
        lambda n: partial(graphs.EvolutionKernel("rydberg"), [nx.cycle_graph(5 + k % 6) for k in range(n)]),
    ),
    "EvolutionKernel, local": Feature(
        "nodes", 50, lambda n: partial(graphs.EvolutionKernel(feature="local"), make_labelled_graphs(40, n)[0])
    ),
    "GraphClassifier.fit": define_fit_job(graphs.GraphClassifier(), make_labelled_graphs, 40, "graphs"),
    "GraphRegressor.fit": define_fit_job(graphs.GraphRegressor(), make_labelled_graphs, 40, "graphs"),
    "BornMachine.fit": define_fit_job(generative.BornMachine(), lambda n: [make_bit_rows(500, n)], 30, "bits"),
    "minimize": Feature(
        "evaluations", 300, lambda n: partial(generative.minimize, make_spin_glass_cost(40), 40, 12, n, 0)
    ),
    "estimate_amplitude": Feature(
        "amplitudes", 1000, lambda n: partial(amplitude.estimate_amplitude, np.linspace(0, 1, n), 1e-4, random_state=0)
    ),
    "estimate_mean": Feature("values", 10**5, lambda n: partial(amplitude.estimate_mean, make_rows(n, 1)[:, 0])),
    "find_maximum": Feature("values", 10**5, lambda n: partial(amplitude.find_maximum, make_rows(n, 1)[:, 0])),
    "QAELinearRegression.fit": define_fit_job(
        amplitude.QAELinearRegression(random_state=0), make_regression_data, 10_000
    ),
    "QAELogisticRegression.fit": define_fit_job(
        amplitude.QAELogisticRegression(random_state=0),
        lambda n: (make_rows(n), make_classification_data(n)[1] > 0),
        10_000,
    ),
    "solve_mdp": Feature(
        "states", 20, lambda n: partial(amplitude.solve_mdp, *make_decision_problem(n), 0.85, 0.05, 0)
    ),
    "identity_test": Feature(
        "copies",
        3000,
        lambda n: partial(
            certification.identity_test, [random_density_matrix(2, seed=k) for k in range(6)], copies=n, random_state=0
        ),
    ),
    "compile_unitary": Feature(
        "modes",
        1,
        lambda n: partial(photonic.compile_unitary, unitary_group.rvs(n + 1, random_state=5), "interferometer"),
    ),
    "entangled_risk": Feature("draws", 2000, lambda n: partial(photonic.entangled_risk, 12, 2, 3, n, 0)),
    "linear_optics_risk": Feature("draws", 2000, lambda n: partial(photonic.linear_optics_risk, 6, 3, draws=n)),
    "Twin, ProjectedKernel": Feature(
        "rows",
        100,
        lambda n: partial(kernels.ProjectedKernel(LAYERED_MAP, backend=Twin(make_grid_backend(), 1000)), make_rows(n)),
    ),
    "Twin, NoiseInducedReservoir": Feature(
        "steps",
        500,
        lambda n: partial(
            reservoirs.NoiseInducedReservoir(8, backend=Twin(make_grid_backend())).fit_transform,
            make_narma_series(n)[0],
        ),
    ),
    "Twin, extrapolation": Feature(
        "rows",
        100,
        lambda n: partial(
            kernels.ProjectedKernel(LAYERED_MAP, backend=Twin(make_grid_backend(), 1000, mitigate="zne")), make_rows(n)
        ),
    ),
    "Device, on a local backend": Feature("rows", 4, prepare_device_gram),
    "QSVC.fit, planned on a twin": Feature(
        "rows",
        100,
        lambda n: partial(
            kernels.QSVC(backend=Twin(make_grid_backend(), "auto", max_seconds=600)).fit, *make_classification_data(n)
        ),
    ),
    "compare": Feature(
        "rows",
        300,
        lambda n: partial(ketlearn.compare, datasets.read_table(files.write_table(n)), "label", verbose=False),
    ),
    "forecast": Feature("steps", 1000, lambda n: partial(ketlearn.forecast, files.write_series(n), "load", 24)),
    "estimate_cost": Feature(
        "rows", 100, lambda n: partial(estimate_cost, kernels.QSVC(LAYERED_KERNEL), *make_classification_data(n))
    ),
    "save and load": Feature(
        "rows", 300, lambda n: partial(save_and_load, kernels.QSVC(LAYERED_KERNEL).fit(*make_classification_data(n)))
    ),
    "read_table": define_reader_job(datasets.read_table, files.write_table, 20_000),
    "read_series": define_reader_job(datasets.read_series, files.write_series, 10_000, ["load"]),
    "read_sequences": define_reader_job(datasets.read_sequences, files.write_sequences, 500),
    "read_tu": define_reader_job(datasets.read_tu, files.write_graphs, 500),
    "read_market": define_reader_job(datasets.read_market, files.write_prices, 500),
}
