"""Exact tensor networks, against Qiskit and against the other methods."""

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap
from qiskit_aer import AerSimulator
from sklearn.base import clone

from ketlearn import ResourceError, noise
from ketlearn.backends import Simulator
from ketlearn.backends.simulator import dispatch
from ketlearn.backends.simulator.requests import ExpectationGradient, Jacobian, OverlapGradient, Samples
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import CircuitMap, as_feature_map
from ketlearn.kernels import FisherKernel
from tests import oracles
from workloads.network_circuits import build_lattice_circuit, list_edges, list_one_qubit_paulis

CIRCUIT_STRATEGIES = st.integers(0, 2**31), st.integers(1, 5), st.integers(0, 7)


def draw_pauli_strings(rng, n_qubits):
    supports = (tuple(rng.choice(n_qubits, rng.integers(n_qubits + 1), replace=False).tolist()) for _ in range(5))
    return tuple(Pauli(qubits, "".join(rng.choice(list("XYZ"), len(qubits)))) for qubits in supports)


def simulate_request(request, **simulator_params):
    with Simulator(**simulator_params).running(with_noise=True) as context:
        return dispatch.dispatch_request(request, context)


@given(*CIRCUIT_STRATEGIES)
def test_exact_network_expectations_match_qiskit(run_with_method, seed, n_qubits, n_gates):
    feature_map, rng = oracles.make_random_map(seed, n_qubits, n_gates, n_weights=1), np.random.default_rng(seed)
    X, paulis = rng.normal(size=(2, 3)), draw_pauli_strings(rng, n_qubits)
    operators = [SparsePauliOp.from_sparse_list([(p.axes, p.qubits, 1)], n_qubits).to_matrix() for p in paulis]
    expected = [
        [np.vdot(state, operator @ state.data).real for operator in operators]
        for state in oracles.compute_statevectors(feature_map, X)
    ]
    assert_allclose(
        run_with_method("exact", lambda: Simulator().expectations(feature_map.encode(X), paulis)), expected, atol=1e-10
    )


@given(*CIRCUIT_STRATEGIES)
def test_exact_network_gradients_match_adjoint_method(run_with_method, seed, n_qubits, n_gates):
    rng = np.random.default_rng(seed)
    batch = oracles.make_random_map(seed, n_qubits, n_gates, n_weights=2).encode(rng.normal(size=(9, 3)))
    paulis = tuple(pauli for pauli in dict.fromkeys(draw_pauli_strings(rng, n_qubits)) if pauli.qubits) or (
        Pauli((0,), "Z"),
    )
    observables = Observables(paulis, rng.normal(size=(len(paulis), 2)), np.ones(2))
    for request in (
        ExpectationGradient(batch, paulis, rng.normal(size=(9, len(paulis)))),
        Jacobian(batch, observables),
        OverlapGradient(batch, np.cos),
    ):
        try:
            actual = run_with_method("exact", lambda request=request: simulate_request(request, max_memory="2 GiB"))
        except ResourceError:  # A few dense gates on five qubits make a network of tens of gigabytes.
            reject()
        expected = simulate_request(request)
        for actual_part, expected_part in zip(actual, expected, strict=True):
            assert_allclose(actual_part, expected_part, atol=1e-9)


@pytest.mark.parametrize("entanglement", ["linear", "reverse_linear", "circular"])
def test_forty_qubits_of_efficient_su2_equal_aer(entanglement, rng):
    circuit = efficient_su2(40, reps=2, entanglement=entanglement)
    row = rng.normal(size=(1, circuit.num_parameters))
    bound = circuit.assign_parameters(row[0])
    for qubit in (0, 17, 39):
        bound.save_expectation_value(SparsePauliOp("Y"), [qubit], str(qubit))
    expected = AerSimulator(method="matrix_product_state").run(bound).result().data()
    actual = Simulator().expectations(as_feature_map(circuit).encode(row), list_one_qubit_paulis(40, "Y"))
    assert_allclose(actual[0, [0, 17, 39]], [expected[qubit] for qubit in ("0", "17", "39")], atol=1e-7)


def test_light_cones_without_loops_are_exact_on_a_wide_lattice(run_with_method, rng):
    batch = as_feature_map(build_lattice_circuit(list_edges(CouplingMap.from_heavy_hex(5)), 3)).encode(
        rng.normal(size=(2, 57))
    )
    paulis = [*list_one_qubit_paulis(57), Pauli(list_edges(CouplingMap.from_heavy_hex(5))[9], "XZ")]
    actual = run_with_method("exact", lambda: Simulator().expectations(batch, paulis))
    assert_allclose(actual, Simulator().expectations(batch, paulis), atol=1e-12)


def test_noisy_exact_network_matches_density_matrices(run_with_method, rng):
    noises = [noise.AmplitudeDamping(0.05), noise.Depolarizing(0.03, 2), noise.ReadoutError(0.02, 0.05)]
    batch = as_feature_map(efficient_su2(5, reps=1, entanglement="circular")).encode(rng.normal(size=(3, 20)))
    backend, paulis = Simulator(noise=noises), draw_pauli_strings(rng, 5)
    actual = run_with_method("exact", lambda: backend.expectations(batch, paulis))
    assert_allclose(actual, backend.expectations(batch, paulis), atol=1e-12)


def test_samples_follow_the_born_rule(run_with_method, rng):
    circuit = QuantumCircuit(5).compose(efficient_su2(4, reps=2, entanglement="circular"), [0, 1, 3, 4])
    feature_map, X = as_feature_map(circuit), rng.normal(size=(2, 24))
    bits = run_with_method("exact", lambda: simulate_request(Samples(feature_map.encode(X), 5000)))
    for row_bits, state in zip(bits, oracles.compute_statevectors(feature_map, X), strict=True):
        assert_allclose(np.bincount(row_bits @ 2 ** np.arange(5), minlength=32) / 5000, np.abs(state) ** 2, atol=0.02)


@pytest.mark.parametrize("centered", [False, True])
def test_network_fisher_kernel_matches_state_vectors(centered, run_with_method, rng):
    (a, b), x, circuit = ParameterVector("w", 2), ParameterVector("x", 4), QuantumCircuit(4)
    for qubit in range(4):
        circuit.ry(x[qubit], qubit)
    circuit.cx([0, 1], [1, 2])
    circuit.rx(a * x[0], 1)
    circuit.rzz(b, 2, 3)
    circuit.cz(3, 0)
    circuit.ry(2 * a, 3)
    kernel, X = FisherKernel(CircuitMap(circuit, x, {a: 0.3, b: 0.9}), centered=centered), rng.normal(size=(11, 4))
    assert_allclose(run_with_method("exact", lambda: kernel(X)), kernel(X), atol=1e-12)
    assert_allclose(run_with_method("exact", lambda: kernel(X[:2], X)), kernel(X[:2], X), atol=1e-12)
    sampled = run_with_method("exact", lambda: clone(kernel).set_params(backend=Simulator(10_000, random_state=0))(X))
    assert 1e-4 < np.abs(sampled - kernel(X)).max() < 0.3
