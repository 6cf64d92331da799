"""Seeded results equal those of 0.2.0, so a rename or a refactoring cannot change them unnoticed.

A seed hashes the bytes of its request. Every input and weight here is therefore a multiple of a power of two, and no
case samples at a point that an earlier computation produced, so the seeds are the same on every processor.
"""

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from qiskit_ibm_runtime.fake_provider import FakeManilaV2

from ketlearn import (
    amplitude,
    certification,
    datasets,
    feature_maps,
    generative,
    graphs,
    kernels,
    noise,
    photonic,
    primitives,
    reservoirs,
    variational,
)
from ketlearn.backends import Simulator, Twin
from ketlearn.circuits import program
from tests.compatibility.pins import add_pins, read_pins

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")

X = (np.arange(32).reshape(16, 2) ** 2 * 7 % 29 - 14) / 16
TARGETS = X[:, 0] + X[:, 1] ** 2
LABELS = (np.median(TARGETS) < TARGETS).astype(int)
SERIES = (np.arange(60) ** 2 * 5 % 31) / 32
GRAPHS = [nx.path_graph(4), nx.star_graph(3), nx.cycle_graph(5)]
HAMILTONIAN = SparsePauliOp(["ZZ", "XI", "IY"], [1.0, 0.5, 0.25])
WEIGHTS = [0.375, -0.75]
NOISES = [noise.Depolarizing(1 / 64), noise.AmplitudeDamping(1 / 32), noise.ReadoutError(1 / 64)]


def build_circuit():
    """Return a two-qubit circuit with the weights w0 and w1 and the inputs x0 and x1."""
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("x0"), 0)
    circuit.rx(Parameter("w0"), 0)
    circuit.ry(Parameter("w1"), 1)
    circuit.cx(0, 1)
    circuit.rx(Parameter("x1"), 1)
    return circuit


def build_feature_map():
    return feature_maps.CircuitMap(build_circuit(), ["x0", "x1"], dict(zip(["w0", "w1"], WEIGHTS, strict=True)))


def build_ansatz():
    return build_circuit().assign_parameters({"x0": 0.5, "x1": 0.25})


def build_model(backend):
    return variational.QuantumModel(build_circuit(), ["x0", "x1"], ["w0", "w1"], [HAMILTONIAN], backend)


def build_reservoir(backend):
    step = build_circuit().assign_parameters({"w0": 0.375, "w1": -0.75, "x1": 0.25})
    return reservoirs.CircuitReservoir(step, backend=backend)


def compute_gram_twice(kernel):
    """Evaluate `kernel` twice, since the second call must use the next seed."""
    return np.stack([kernel(X[:3]), kernel(X[:3])])


def make_sampling_simulator():
    return Simulator(shots=256, random_state=1)


def sample_counts(backend):
    sampler = primitives.Sampler(backend, default_shots=128, random_state=2)
    result = sampler.run([(build_ansatz().measure_all(inplace=False), WEIGHTS)]).result()
    return np.bincount(result[0].data.meas.array.ravel(), minlength=4)


BACKENDS = {
    "exact": Simulator,
    "shots": make_sampling_simulator,
    "noise": lambda: Simulator(shots=256, noise=NOISES, random_state=1),
    "twin": lambda: Twin(FakeManilaV2(), shots=256, qubits=[0, 1], random_state=1),
}
BACKEND_CASES = {
    "fidelity_kernel": lambda backend: compute_gram_twice(kernels.FidelityKernel(build_feature_map(), backend)),
    "fisher_kernel": lambda backend: kernels.FisherKernel(build_feature_map(), backend)(X[:3]),
    "projected_kernel": lambda backend: kernels.ProjectedKernel(build_feature_map(), backend=backend)(X[:3]),
    "quantum_model": lambda backend: build_model(backend)(X[:3], WEIGHTS),
    "reservoir": lambda backend: build_reservoir(backend).fit_transform(SERIES[:4]),
    "sampler": sample_counts,
}


def compute_kernel_sum():
    fidelity = kernels.FidelityKernel(build_feature_map(), make_sampling_simulator())
    projected = kernels.ProjectedKernel(build_feature_map(), backend=make_sampling_simulator())
    return (fidelity + projected)(X[:3])


def compute_svm_scores():
    kernel = kernels.FidelityKernel(build_feature_map())
    model = kernels.QSVC(kernel, C=1.0, standardize=False, backend=make_sampling_simulator())
    return model.fit(X, LABELS).decision_function(X[:4] / 2)


def compute_ridge_predictions():
    model = kernels.QKRR(kernels.FidelityKernel(feature_maps.AlternatingMap()), alpha=0.125, n_landmarks=6)
    return model.fit(X, TARGETS).predict(X[:4] / 2)


def compute_energy_weights(optimizer, iteration_count=1):
    backend = Simulator(random_state=1)
    return variational.minimize_energy(
        HAMILTONIAN, build_ansatz(), optimizer, initial=WEIGHTS, max_iterations=iteration_count, backend=backend
    ).weights


def compute_lindblad_features():
    jumps = [SparsePauliOp(["IX", "IY"], [0.25, 0.25j])]
    reservoir = reservoirs.HamiltonianReservoir("XZ", "ZX", jumps, backend=make_sampling_simulator())
    return reservoir.fit_transform(SERIES[:4])


def compute_reservoir_predictions(reservoir):
    model = reservoirs.ReservoirRegressor(reservoir, washout=5, alpha=0.125)
    return model.fit(SERIES, np.roll(SERIES, 1)).predict(SERIES[:4], history=[])


def compute_estimator_values():
    estimator = primitives.Estimator(default_precision=0.125, random_state=2)
    return estimator.run([(build_ansatz(), HAMILTONIAN, WEIGHTS)]).result()[0].data.evs


CASES = {
    f"{case}-{backend}": lambda case=case, backend=backend: BACKEND_CASES[case](BACKENDS[backend]())
    for case in BACKEND_CASES
    for backend in BACKENDS
} | {
    "amplitude_estimate": lambda: amplitude.estimate_amplitude(0.375, epsilon=0.03125, random_state=0).estimate,
    "amplitude_regression": lambda: amplitude.QAELinearRegression(random_state=0).fit(X, TARGETS).predict(X[:4]),
    "born_machine": lambda: generative.BornMachine(2, n_sweeps=2).fit((X > 0).reshape(8, 4)).sample(4, random_state=0),
    "certification": lambda: certification.sample_statistic(
        [np.diag([0.75, 0.25]), np.diag([0.375, 0.625])], copies=16, draws=4, random_state=0
    ),
    "dataset_moon": lambda: datasets.make_moon(4, random_state=0)[0],
    "dataset_narma": lambda: datasets.narma(6)[1],
    "echo_state_network": lambda: compute_reservoir_predictions(reservoirs.EchoStateNetwork(8)),
    "energy_sgd": lambda: compute_energy_weights(variational.SGDDS(shots=64)),
    "energy_gcans": lambda: compute_energy_weights(variational.GCANS(min_shots=32)),
    "energy_spsa": lambda: compute_energy_weights(variational.SPSA(), iteration_count=5),
    "estimator": compute_estimator_values,
    "graph_kernel": lambda: graphs.EvolutionKernel(pulses=(0.75, -0.75), shots=128, random_state=0)(GRAPHS),
    "ising_reservoir": lambda: compute_reservoir_predictions(reservoirs.IsingReservoir(2, n_virtual_nodes=2)),
    "kernel_ridge_landmarks": compute_ridge_predictions,
    "kernel_sum": compute_kernel_sum,
    "lindblad_reservoir": compute_lindblad_features,
    "over_rotation": lambda: kernels.QuantumFeatures(
        build_feature_map(), backend=Simulator(noise=noise.OverRotation(0.125, random_state=0))
    ).fit_transform(X[:2]),
    "photonic_cost": lambda: photonic.unitary_cost(photonic.squeeze(0.375), shots=256, random_state=0).value,
    "qnn": lambda: variational.QNNRegressor(max_epochs=2, batch_size=8).fit(X, TARGETS).predict(X[:4]),
    "svm_shots": compute_svm_scores,
    "swap_test": lambda: kernels.FidelityKernel(build_feature_map(), make_sampling_simulator(), "swap")(X[:3]),
}
# The SVM solver stops at a tolerance of 1e-3, so rounding can change its last iterations.
ABSOLUTE_TOLERANCES = {"svm_shots": 5e-3}


def compute_outputs(name):
    return np.asarray(CASES[name](), float).ravel()


@pytest.mark.parametrize("name", CASES)
def test_seeded_output_equals_released_value(name):
    expected = read_pins("seeded_outputs")[name]
    assert_allclose(compute_outputs(name), expected, rtol=0, atol=ABSOLUTE_TOLERANCES.get(name, 1e-6))


@pytest.mark.parametrize("name", ["quantum_model-shots", "lindblad_reservoir"])
def test_seeds_do_not_depend_on_class_or_field_names(name, monkeypatch):
    for cls in (program.Generator, program.Pauli):
        monkeypatch.setattr(cls, "__repr__", lambda self: pytest.fail("A seed must not hash a class's repr."))
    assert_allclose(compute_outputs(name), read_pins("seeded_outputs")[name], rtol=0, atol=1e-6)


if __name__ == "__main__":
    add_pins("seeded_outputs", {name: compute_outputs(name).round(9).tolist() for name in CASES})
