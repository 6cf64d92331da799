"""A tolerance holds after cotangents, feature weights and a twin's selection of outputs are applied."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from ketlearn.backends import Simulator
from ketlearn.backends.device.twin_programs import NoisyReservoirs
from ketlearn.backends.gradients import compute_overlap_gradient
from ketlearn.backends.gradients.parameter_shift import compute_shifted_overlap_gradient
from ketlearn.feature_maps import CircuitMap
from ketlearn.kernels import ProjectedKernel, QuantumFeatures
from ketlearn.variational import QuantumModel
from workloads.network_circuits import build_lattice_circuit

QUBIT_COUNT, TOLERANCE = 8, 0.05
LAYERS = build_lattice_circuit([(qubit, qubit + 1) for qubit in range(QUBIT_COUNT - 1)], 5)
WEIGHT = Parameter("w")


@pytest.fixture
def rows(rng):
    return 0.3 * rng.normal(size=(3, QUBIT_COUNT))


def build_weighted_circuit():
    circuit = QuantumCircuit(QUBIT_COUNT)
    circuit.ry(WEIGHT, 3)
    return circuit.compose(LAYERS)


def build_z_sum(coefficient):
    return SparsePauliOp.from_sparse_list([("Z", [qubit], coefficient) for qubit in range(QUBIT_COUNT)], QUBIT_COUNT)


def test_a_gradient_is_within_the_tolerance_with_large_cotangents(run_with_method, rows):
    arguments = build_weighted_circuit(), LAYERS.parameters, [WEIGHT], [build_z_sum(0.1)]
    model, cotangents = QuantumModel(*arguments, backend=Simulator(tolerance=TOLERANCE)), np.full((3, 1), 1e4)
    gradient = run_with_method("truncated", lambda: model.gradient(rows, [0.6], cotangents))
    assert_allclose(gradient, QuantumModel(*arguments).gradient(rows, [0.6], cotangents), rtol=0, atol=TOLERANCE)


def test_an_overlap_gradient_is_within_the_tolerance_with_large_cotangents(run_with_method, rows):
    batch = CircuitMap(build_weighted_circuit(), LAYERS.parameters, {WEIGHT: 0.6}).encode(rows)
    arguments = batch, lambda gram: np.full_like(gram, 1e4), 0, "inversion"
    backend = Simulator(tolerance=TOLERANCE)
    gradient = run_with_method("truncated", lambda: compute_shifted_overlap_gradient(backend, *arguments))
    assert_allclose(gradient, compute_overlap_gradient(Simulator(), *arguments), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    "compute_features",
    [
        lambda rows, **params: QuantumFeatures(LAYERS, **params).fit_transform(rows),
        lambda rows, **params: ProjectedKernel(LAYERS, gamma=1.0, **params).measurements(rows)[:, :1],
    ],
    ids=["features", "kernel"],
)
def test_weighted_projected_features_are_within_the_tolerance(compute_features, run_with_method, rows):
    observables, backend = [build_z_sum(1000.0)], Simulator(tolerance=TOLERANCE)
    features = run_with_method("truncated", lambda: compute_features(rows, observables=observables, backend=backend))
    assert_allclose(features, compute_features(rows, observables=observables), rtol=0, atol=TOLERANCE)


def test_a_twin_reservoirs_error_gain_bounds_its_selection_of_outputs():
    steps = (SimpleNamespace(n_outputs=6), SimpleNamespace(n_outputs=6))
    plan = NoisyReservoirs(steps, columns=[0, 1, 2], sources=[7, 7, 2], n_outputs=3)
    errors = np.eye(12)[None]  # Each step has its whole error in one native output.
    gains = np.sqrt(np.square(plan.select_outputs(errors)).mean(axis=-1) / np.square(errors).mean(axis=-1))
    assert plan.error_gain == pytest.approx(gains.max())
