"""A tolerance holds for every row, step and weighted sum of structured circuits, or the call raises."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from ketlearn import ResourceError, noise
from ketlearn.backends import NetworkState, Simulator
from ketlearn.backends.simulator import method_registry
from ketlearn.backends.simulator.dispatch import record_simulations
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationMethod, UnsupportedRequestError
from ketlearn.backends.simulator.methods.tensor_network.method import TRUNCATED
from ketlearn.backends.simulator.requests import Expectations
from ketlearn.circuits.program import Pauli
from ketlearn.engine.network import loops
from ketlearn.feature_maps import HeisenbergMap, LatticeMap, as_feature_map
from ketlearn.primitives import Estimator
from ketlearn.reservoirs import CircuitReservoir
from ketlearn.variational import QuantumModel
from workloads.network_circuits import build_lattice_circuit, list_one_qubit_paulis
from workloads.structured_circuits import (
    FAMILIES,
    build_kicked_ising,
    check_case,
    find_stabilizer,
    list_fused_loop_edges,
    list_grid_edges,
)


def compute_worst_row_error(values, expected):
    return np.sqrt(np.square(values - expected).mean(axis=-1)).max()


def list_chain_edges(qubit_count):
    return [(qubit, qubit + 1) for qubit in range(qubit_count - 1)]


@pytest.mark.parametrize("family_index", range(len(FAMILIES)), ids=FAMILIES)
def test_structured_circuits_are_within_the_tolerance(family_index):
    outcomes = [check_case(seed) for seed in range(family_index, 3 * len(FAMILIES), len(FAMILIES))]
    ratios = [outcome.error_ratio for outcome in outcomes if outcome.error_ratio is not None]
    assert ratios
    assert max(ratios) <= 1


def test_estimator_returns_the_grid_stabilizer():
    circuit = build_kicked_ising(list_grid_edges(4, 5), 3)
    qubits, axes = find_stabilizer(circuit, [7])
    observable = SparsePauliOp.from_sparse_list([(axes, qubits, 1)], 20)
    pub = circuit, observable, np.linspace(np.pi / 2, 1.3, 64)[:, None]
    values = Estimator(Simulator(tolerance=0.01)).run([pub]).result()[0].data.evs
    assert_allclose(np.abs(values[[0, -1]]), [1.0, 0.617], atol=0.01)


def run_grid_stabilizer(shape, qubit, run_with_method):
    circuit = build_kicked_ising(list_grid_edges(*shape), 3)
    batch, paulis = as_feature_map(circuit).encode(np.array([[np.pi / 2]])), [find_stabilizer(circuit, [qubit])]
    return run_with_method("truncated", lambda: Simulator(tolerance=0.01).expectations(batch, paulis))


def test_truncated_network_returns_a_small_grids_stabilizer(run_with_method):
    assert_allclose(np.abs(run_grid_stabilizer((2, 3), 1, run_with_method)), 1, atol=0.01)


def test_a_wide_grids_stabilizer_raises_where_belief_propagation_gives_zero(run_with_method):
    with pytest.raises(ResourceError, match=r"loops.*falls too slowly"):
        run_grid_stabilizer((6, 6), 7, run_with_method)


def test_one_qubit_values_on_fused_loops_are_within_the_tolerance(run_with_method):
    batch = as_feature_map(build_kicked_ising(list_fused_loop_edges([2, 2, 2]), 3)).encode(
        np.array([[np.pi / 2], [1.4]])
    )
    values = run_with_method(
        "truncated", lambda: Simulator(tolerance=0.01).expectations(batch, list_one_qubit_paulis(5))
    )
    assert compute_worst_row_error(values, Simulator().expectations(batch, list_one_qubit_paulis(5))) <= 0.01


@pytest.mark.parametrize("noises", [None, noise.Depolarizing(0.01, 2)])
@pytest.mark.parametrize("extra_edges", [[], [(0, 5), (1, 6)]], ids=["planar", "crossing"])
def test_boundary_contraction_converges_to_the_exact_values(noises, extra_edges, run_with_method, monkeypatch, rng):
    monkeypatch.setattr(loops, "is_exact_contraction_cheaper", lambda *_: False)
    circuit = build_lattice_circuit([*list_grid_edges(2, 4), *extra_edges], 1 if noises or extra_edges else 2)
    circuit.rx(0.7, circuit.qubits)
    batch = as_feature_map(circuit).encode(0.3 * rng.normal(size=(2, 8)))
    paulis = [*list_one_qubit_paulis(8, "Z"), Pauli((0, 3, 5), "ZYZ")]
    with record_simulations() as records:
        values = run_with_method(
            "truncated", lambda: Simulator(noise=noises, tolerance=1e-4).expectations(batch, paulis)
        )
    assert "loops" in records[0].detail
    assert compute_worst_row_error(values, Simulator(noise=noises).expectations(batch, paulis)) <= 1e-4


def test_outlier_rows_are_within_the_tolerance_in_any_order(run_with_method, rng):
    rows, outliers = rng.normal(0, 0.1, (100, 8)), [3, 10, 30, 50, 70]
    rows[outliers] += 1
    feature_map = LatticeMap(list_grid_edges(2, 4), layers=3, angle=0.8, weights=np.zeros((3, 8)))
    backend, paulis, order = Simulator(tolerance=0.003), list_one_qubit_paulis(8), rng.permutation(100)
    values = run_with_method("truncated", lambda: backend.expectations(feature_map.encode(rows), paulis))
    shuffled = run_with_method("truncated", lambda: backend.expectations(feature_map.encode(rows[order]), paulis))
    assert compute_worst_row_error(values, Simulator().expectations(feature_map.encode(rows), paulis)) <= 0.003
    assert_allclose(shuffled, values[order], atol=1e-6)


def test_an_outlier_row_of_a_fidelity_matrix_is_within_the_tolerance(run_with_method, rng):
    rows = 0.02 * rng.normal(size=(30, 7))
    rows[[2, 3]] = 0.6 + 0.05 * rng.normal(size=(2, 7))
    batch = HeisenbergMap(steps=3).encode(rows)
    matrix = run_with_method("truncated", lambda: Simulator(tolerance=1e-3).overlaps(batch))
    assert compute_worst_row_error(matrix, Simulator().overlaps(batch)) <= 1e-3


def test_next_method_runs_if_cheapest_declines_during_execution(monkeypatch):
    def raise_unsupported():
        raise UnsupportedRequestError("does not converge")

    cheapest = SimulationMethod(
        "cheapest", {Expectations: lambda *_: MethodEstimate(0.0, 0, raise_unsupported, "bond 2", 0.0)}
    )
    monkeypatch.setattr(method_registry, "METHODS", [*method_registry.METHODS, cheapest])
    batch = as_feature_map(build_kicked_ising([(0, 1)], 1)).encode(np.array([[0.4]]))
    assert_allclose(Simulator(tolerance=0.01).expectations(batch, list_one_qubit_paulis(1, "Z")), np.cos(0.4))


def build_chain_reservoir(qubit_count, **simulator_params):
    drive, circuit = Parameter("u"), QuantumCircuit(qubit_count)
    circuit.rx(drive, circuit.qubits)
    for edge in list_chain_edges(qubit_count):
        circuit.rzz(0.6, *edge)
    return CircuitReservoir(
        circuit, observables=["Z"], noise=noise.AmplitudeDamping(0.2), backend=Simulator(**simulator_params)
    )


@pytest.fixture(scope="module")
def series_and_outputs():
    rng = np.random.default_rng(0)
    series = np.concatenate([rng.uniform(0, 0.05, 50), rng.uniform(0.5, 1.2, 30)])
    return series, build_chain_reservoir(5).run(series)[0]


@pytest.mark.parametrize(("call_length", "tolerance"), [(1, 0.001), (15, 0.001), (30, 0.01)])
def test_continued_reservoir_calls_are_within_the_tolerance(call_length, tolerance, series_and_outputs, monkeypatch):
    monkeypatch.setattr(method_registry, "METHODS", [TRUNCATED])
    (series, expected), reservoir = series_and_outputs, build_chain_reservoir(5, tolerance=tolerance)
    _, state = reservoir.run(series[:50])
    for start in range(50, 80, call_length):
        values, state = reservoir.run(series[start : start + call_length], state)
        assert compute_worst_row_error(values, expected[start : start + call_length]) <= tolerance


def test_a_continued_reservoir_raises_if_its_bond_exceeds_the_memory(series_and_outputs, run_with_method):
    series, reservoir = series_and_outputs[0], build_chain_reservoir(10, tolerance=0.001, max_memory="8 MiB")
    _, state = run_with_method("truncated", lambda: reservoir.run(series[:50]))
    with pytest.raises(ResourceError, match="more memory") as refusal:
        reservoir.run(series[50:], state)
    advice = re.search(r"tolerance=(\S+) on the backend \(enough for the steps simulated so far", str(refusal.value))
    reservoir = build_chain_reservoir(10, tolerance=float(advice[1]), max_memory="8 MiB")
    assert reservoir.run(series[50:], state)[0].shape == (30, 10)


def test_a_state_with_no_stored_inputs_continues_at_a_larger_bond(series_and_outputs, run_with_method):
    (series, expected), backend = series_and_outputs, Simulator(tolerance=0.01)
    steps = [member.step for member in build_chain_reservoir(5).lowered(1)]
    _, state = run_with_method("truncated", lambda: backend.trajectories(steps, series[None, :50, None]))
    state_without_inputs = NetworkState(state.tensors, state.layout, state.bond, state.error, state.discarded)
    values, final_state = backend.trajectories(steps, series[None, 50:, None], state_without_inputs)
    assert final_state.bond > state.bond
    assert compute_worst_row_error(values[0], expected[50:]) <= 0.01
    with pytest.raises(ResourceError, match="starts from a state"):
        backend.trajectories(steps, series[None, 50:, None], replace(state_without_inputs, error=0.02))


def test_an_energy_is_within_the_tolerance_and_stds_reports_its_error(run_with_method):
    edges = list_chain_edges(18)
    terms = [("ZZ", edge, 1.0) for edge in edges] + [("X", [qubit], 1.0) for qubit in range(18)]
    pub = build_lattice_circuit(edges, 10), SparsePauliOp.from_sparse_list(terms, 18), np.full(18, 0.2)
    with pytest.raises(ResourceError, match="more memory"):
        Estimator(Simulator(tolerance=0.03, max_memory="3 MiB")).run([pub])
    estimator = Estimator(Simulator(tolerance=0.03))
    data = run_with_method("truncated", lambda: estimator.run([pub]).result()[0].data)
    assert abs(data.evs - Estimator().run([pub]).result()[0].data.evs) <= data.stds <= 0.03


def test_a_models_values_and_jacobian_are_within_the_tolerance_with_their_coefficients(run_with_method, rng):
    weight, circuit = Parameter("w"), QuantumCircuit(8)
    layers = build_lattice_circuit(list_chain_edges(8), 5)
    circuit.ry(20 * weight, 3)
    circuit.compose(layers, inplace=True)
    observable = SparsePauliOp.from_sparse_list([("Z", [qubit], 10.0) for qubit in range(8)], 8)
    arguments, rows = (circuit, layers.parameters, [weight], [observable]), 0.3 * rng.normal(size=(2, 8))
    model = QuantumModel(*arguments, backend=Simulator(tolerance=0.05))
    results = run_with_method("truncated", lambda: model.value_and_jacobian(rows, [0.03]))
    for result, expected in zip(results, QuantumModel(*arguments).value_and_jacobian(rows, [0.03]), strict=True):
        assert_allclose(result, expected, atol=0.05)
