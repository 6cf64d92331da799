"""Values within a tolerance, their estimated error, and the hints of resource errors."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit.library import efficient_su2, zz_feature_map
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Clifford
from qiskit.quantum_info import Pauli as QiskitPauli
from qiskit.transpiler import CouplingMap
from qiskit_ibm_runtime.fake_provider import FakeBrisbane

from ketlearn import ResourceError, load, noise, save
from ketlearn.backends import Simulator, Twin
from ketlearn.backends.simulator.dispatch import record_simulations
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import AlternatingMap, HeisenbergMap, as_feature_map
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.variational import QuantumModel
from workloads.network_circuits import (
    build_damped_reservoir,
    build_lattice_circuit,
    draw_random_case,
    list_edges,
    list_one_qubit_paulis,
)
from workloads.structured_circuits import build_kicked_ising


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def build_kicked_ising_map(edges, steps):
    return as_feature_map(build_kicked_ising(edges, steps))


@pytest.mark.parametrize("seed", range(9000, 9008))
def test_the_true_error_is_within_the_tolerance(seed, run_with_method):
    batch, paulis, _ = draw_random_case(seed, ("chain", "ring"), max_layers=4)
    with record_simulations() as records:
        actual = run_with_method("truncated", lambda: Simulator(tolerance=3e-3).expectations(batch, paulis))
    assert compute_rms(actual - Simulator().expectations(batch, paulis)) <= 3e-3
    assert 0 < records[0].error <= 3e-3


def test_loop_correction_meets_tolerance_on_grid(run_with_method, rng):
    batch = as_feature_map(build_lattice_circuit(list_edges(CouplingMap.from_grid(3, 3)), 3)).encode(
        0.3 * rng.normal(size=(9, 9))
    )
    with record_simulations() as records:
        actual = run_with_method(
            "truncated", lambda: Simulator(tolerance=1e-3).expectations(batch, list_one_qubit_paulis(9, "Z"))
        )
    assert "loops" in records[0].detail
    assert compute_rms(actual - Simulator().expectations(batch, list_one_qubit_paulis(9, "Z"))) <= 1e-3


def test_rows_outside_the_sample_get_a_larger_bond(run_with_method, rng):
    X = 0.01 * rng.normal(size=(15, 9))
    X[1::2] *= 40
    batch = HeisenbergMap(steps=3).encode(X)
    actual = run_with_method(
        "truncated", lambda: Simulator(tolerance=1e-4).expectations(batch, list_one_qubit_paulis(10))
    )
    assert compute_rms(actual - Simulator().expectations(batch, list_one_qubit_paulis(10))) <= 1e-4


def test_flat_spectrum_is_not_mistaken_for_convergence(run_with_method):
    """After a Clifford circuit, this expectation value is 0 at every bond dimension that truncates."""
    feature_map = build_kicked_ising_map([(qubit, qubit + 1) for qubit in range(8)], 3)
    batch, circuit = feature_map.encode(np.array([[np.pi / 2]])), feature_map.circuit.assign_parameters([np.pi / 2])
    label = QiskitPauli("IIIIZIIII").evolve(Clifford(circuit), frame="s").to_label().lstrip("-")[::-1]
    pauli = Pauli(tuple(k for k, axis in enumerate(label) if axis != "I"), label.replace("I", ""))
    actual = run_with_method("truncated", lambda: Simulator(tolerance=0.01).expectations(batch, [pauli]))
    assert_allclose(np.abs(actual), 1, atol=0.01)


def test_noise_and_fidelities_are_within_the_tolerance(run_with_method, rng):
    batch = HeisenbergMap(steps=2).encode(0.2 * rng.normal(size=(10, 6)))
    noisy = Simulator(noise=[noise.AmplitudeDamping(0.01), noise.Depolarizing(0.01, 2)])
    expected = noisy.expectations(batch, list_one_qubit_paulis(7))
    assert (
        compute_rms(
            run_with_method(
                "truncated", lambda: noisy.set_params(tolerance=3e-3).expectations(batch, list_one_qubit_paulis(7))
            )
            - expected
        )
        < 3e-3
    )
    assert (
        compute_rms(
            run_with_method("truncated", lambda: Simulator(tolerance=1e-3).overlaps(batch))
            - Simulator().overlaps(batch)
        )
        < 1e-3
    )


def test_truncated_model_jacobian_matches_exact_jacobian(run_with_method, rng):
    circuit = efficient_su2(4, reps=2)
    parameters = list(circuit.parameters)
    row, weights = rng.normal(size=(1, 4)), rng.normal(size=20)
    exact = QuantumModel(circuit, parameters[:4], parameters[4:], "IIZI")
    approximate = QuantumModel(circuit, parameters[:4], parameters[4:], "IIZI", backend=Simulator(tolerance=1e-4))
    assert_allclose(
        run_with_method("truncated", lambda: approximate.value_and_jacobian(row, weights)[1]),
        exact.value_and_jacobian(row, weights)[1],
        atol=1e-3,
    )


def test_five_kicks_on_127_qubits_give_the_published_magnetisation(data_directory):
    published = pd.read_csv(data_directory / "utility" / "kicked-ising-exact.csv").iloc[::3]
    batch = build_kicked_ising_map(list_edges(FakeBrisbane().coupling_map), 5).encode(published[["theta_h"]].to_numpy())
    assert_allclose(
        Simulator().expectations(batch, list_one_qubit_paulis(127, "Z")).mean(axis=1), published["4a"], atol=1e-8
    )


def test_suggested_tolerance_allows_simulation(rng):
    X, feature_map = 0.1 * rng.normal(size=(2, 44)), HeisenbergMap(steps=12)
    with pytest.raises(ResourceError, match="tolerance=") as error_info:
        ProjectedKernel(feature_map)(X)
    assert "ProjectedKernel" not in str(error_info.value)
    (tolerance,) = re.findall(r"tolerance=([\d.]+)", str(error_info.value))
    assert ProjectedKernel(feature_map, backend=Simulator(tolerance=float(tolerance)))(X).shape == (2, 2)


def test_resource_error_lists_only_feasible_hints():
    with pytest.raises(ResourceError, match="use ProjectedKernel"):
        FidelityKernel(zz_feature_map(42, reps=1))(np.ones((1, 42)))
    with pytest.raises(ResourceError) as error_info:
        FidelityKernel(zz_feature_map(42, reps=2))(np.ones((1, 42)))
    assert not re.search("ProjectedKernel|fewer rows|tolerance=", str(error_info.value))
    with pytest.raises(ResourceError, match="max_memory") as error_info:
        Simulator(max_memory="1 MiB").states(batch := HeisenbergMap().encode(np.ones((1, 15))))
    assert Simulator(max_memory=re.findall('"(.*)"', str(error_info.value))[0]).states(batch).shape == (1, 2**16)


@pytest.mark.parametrize("is_ring", [False, True])
def test_connected_reservoir_stays_within_tolerance_after_save_and_load(is_ring, run_with_method, rng, tmp_path):
    series, approximate = rng.random(70), build_damped_reservoir(5, is_ring, tolerance=3e-3)
    expected = build_damped_reservoir(5, is_ring).run(series)[0]
    first, state = run_with_method("truncated", lambda: approximate.run(series[:50]))
    save(state, tmp_path / "state")
    rest, _ = approximate.run(series[50:], load(tmp_path / "state"))
    assert max(compute_rms(first - expected[:50]), compute_rms(rest - expected[50:])) <= 3e-3


def test_twenty_qubit_reservoir_matches_six_qubit_prefix(rng):
    """Damping suppresses the influence of distant qubits."""
    series = rng.random(30)
    wide, short = build_damped_reservoir(20, tolerance=0.01).run(series)[0], build_damped_reservoir(6).run(series)[0]
    assert compute_rms(wide[:, :2] - short[:, :2]) < 0.01


def test_a_twin_and_a_fisher_kernel_are_within_the_tolerance(run_with_method, rng):
    X, feature_map = rng.normal(size=(3, 5)), AlternatingMap(3, scale=0.3)
    twin, batch = Twin(GenericBackendV2(5, coupling_map=CouplingMap.from_line(5), seed=0)), feature_map.encode(X)
    expected = twin.expectations(batch, list_one_qubit_paulis(5, "Z"))
    assert (
        compute_rms(
            run_with_method(
                "truncated", lambda: twin.set_params(tolerance=0.01).expectations(batch, list_one_qubit_paulis(5, "Z"))
            )
            - expected
        )
        < 0.01
    )
    kernel = FisherKernel(AlternatingMap(2, scale=0.3), backend=Simulator(tolerance=0.01))
    assert compute_rms(run_with_method("truncated", lambda: kernel(X)) - kernel(X)) < 0.01
