import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.circuit.library import grover_operator, phase_estimation
from qiskit.circuit.random import random_circuit
from qiskit.quantum_info import Operator, Statevector
from scipy import stats

import ketlearn
from ketlearn.amplitude import estimate_amplitude, estimate_mean, find_maximum
from ketlearn.amplitude.canonical import count_median_runs
from ketlearn.amplitude.grover import maximize_likelihood, measure_schedule
from ketlearn.amplitude.phase_estimation import compute_median_distribution, sample_median_outcomes

METHODS = ["canonical", "likelihood", "iterative"]
KEY = np.uint64(7)


def build_preparation_and_grover():
    circuit = QuantumCircuit(2)
    circuit.h(0)
    circuit.ry(0.7, 1)
    circuit.cry(0.9, 0, 1)
    marker = QuantumCircuit(2)
    marker.z(1)
    return circuit, grover_operator(marker, circuit), Statevector(circuit).probabilities([1])[1]


def compute_reference_median_distribution(amplitude, size, runs):
    outcomes = np.arange(size)
    distance = outcomes / size - np.arcsin(np.sqrt(amplitude)) / np.pi
    single = np.bincount(np.minimum(outcomes, size - outcomes), (np.sinc(size * distance) / np.sinc(distance)) ** 2)
    return np.diff(stats.binom.sf(runs // 2, runs, single.cumsum().clip(0, 1)), prepend=0)


def test_canonical_distribution_matches_phase_estimation_circuit():
    prepare, grover, amplitude = build_preparation_and_grover()
    step = QuantumCircuit(2)
    step.unitary(Operator(grover), [0, 1])
    circuit = QuantumCircuit(5)
    circuit.compose(prepare, [3, 4], inplace=True)
    circuit.compose(phase_estimation(3, step), inplace=True)
    outcomes = np.arange(8)
    folded = np.bincount(np.minimum(outcomes, 8 - outcomes), Statevector(circuit).probabilities([2, 1, 0]))
    np.testing.assert_allclose(compute_median_distribution(np.array([amplitude]), 8, 1)[1][0], folded, atol=1e-12)


def test_grover_outcomes_follow_the_circuit():
    prepare, grover, amplitude = build_preparation_and_grover()
    state, expected = Statevector(prepare), []
    for _ in range(6):
        expected.append(state.probabilities([1])[1])
        state = state.evolve(grover)
    angle = np.array([np.arcsin(np.sqrt(amplitude)) / np.pi])
    np.testing.assert_allclose(measure_schedule(KEY, angle, 2 * np.arange(6) + 1, 10**12)[0], expected, atol=3e-6)


def test_distribution_and_call_counts_match_reference_values():
    distribution = compute_median_distribution(np.array([0.3]), 8, 1)[1][0]
    np.testing.assert_allclose(distribution, [0.05179, 0.47256, 0.38842, 0.06504, 0.02220], atol=6e-6)
    assert count_median_runs(0.01) == 11
    likelihood = estimate_amplitude(np.full(1000, 0.3), 1e-3, method="likelihood", random_state=0)
    assert np.median(likelihood.oracle_calls) == 26_200
    assert np.sqrt(np.mean((likelihood.estimate - 0.3) ** 2)) == pytest.approx(3.2e-4, rel=0.15)
    assert 30_000 < np.median(estimate_amplitude(np.linspace(0, 1, 1000), 1e-3, random_state=0).oracle_calls) < 55_000


@given(st.floats(0, 0.9999), st.integers(1, 12))
def test_windowed_median_distribution_matches_full_distribution(amplitude, bits):
    (outcomes,), (probabilities,) = compute_median_distribution(np.array([amplitude]), 2**bits, 31)
    distribution = np.bincount(outcomes, probabilities, 2**bits // 2 + 1)
    np.testing.assert_allclose(distribution, compute_reference_median_distribution(amplitude, 2**bits, 31), atol=1e-10)


@pytest.mark.parametrize(("amplitude", "size", "runs"), [(0.3, 8, 1), (0.3, 256, 1), (0.011, 16, 3), (0.97, 32, 7)])
def test_sampled_medians_follow_reference_distribution(amplitude, size, runs):
    draws = 400_000
    counts = np.bincount(sample_median_outcomes(KEY, np.full(draws, amplitude), size, runs), minlength=size // 2 + 1)
    expected = draws * compute_reference_median_distribution(amplitude, size, runs)
    common = expected > 5
    assert stats.chi2.sf(((counts - expected)[common] ** 2 / expected[common]).sum(), common.sum() - 1) > 1e-3


def test_likelihood_search_finds_the_global_maximum(rng):
    schedule = np.array([1, 3, 5, 9, 17])
    frequencies = measure_schedule(KEY, rng.uniform(0, 0.5, 100), schedule, 6)  # So few shots leave many peaks.

    def compute_log_likelihood(angles):
        return stats.binom.logpmf(np.rint(6 * frequencies)[:, None], 6, np.sin(np.pi * angles * schedule) ** 2).sum(
            axis=2
        )

    best_angles = maximize_likelihood(schedule, frequencies, 1e-4, 0.5)[:, 0]
    grid = compute_log_likelihood(np.linspace(0, 0.5, 2001)[None, :, None])
    assert (compute_log_likelihood(best_angles[:, None, None])[:, 0] > grid.max(axis=1) - 2e-3).all()


def test_one_round_gives_the_clopper_pearson_interval():
    result = estimate_amplitude(np.linspace(0, 1, 50), 0.5, 0.1, shots=40, random_state=0)
    successes = np.arange(41)
    expected_limits = np.nan_to_num(
        [stats.beta.ppf(0.05, successes, 41 - successes), 1 - stats.beta.ppf(0.05, 40 - successes, successes + 1)],
        nan=0,
    )
    expected_limits[1, -1] = 1
    assert (
        np.abs(np.array([result.low, result.high])[:, :, None] - expected_limits[:, None]).max(axis=0).min(axis=1).max()
        < 1e-9
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("amplitude", [0, 1e-6, 0.25, 0.3, 0.5, 0.9, 1])
def test_interval_coverage_meets_stated_confidence(method, amplitude):
    result = estimate_amplitude(np.full(500, amplitude), 1e-3, 0.05, method, random_state=1)
    assert np.mean((result.low <= amplitude) & (amplitude <= result.high)) >= 0.95
    assert np.mean(np.abs(result.estimate - amplitude) <= 1e-3) >= 0.95


def test_a_second_likelihood_peak_is_resolved():
    amplitudes = np.linspace(0, 1, 2001)
    result = estimate_amplitude(amplitudes, 1e-3, method="likelihood", random_state=0)
    assert (result.high - result.low).max() <= 2e-3
    assert result.oracle_calls.max() > result.oracle_calls.min()


@pytest.mark.parametrize("method", METHODS)
def test_estimate_meets_epsilon_near_float64_limit(method):
    result = estimate_amplitude([[0.25, 0.6]], 1e-11, 1e-3, method, random_state=0)
    np.testing.assert_allclose(result.estimate, [[0.25, 0.6]], rtol=0, atol=1e-11)


@pytest.mark.parametrize("qubits", [None, 0, [0, 2]])
def test_circuit_and_statevector_estimates_match_exact_probability(qubits):
    circuit = random_circuit(4, 4, seed=5)
    expected = Statevector(circuit).probabilities(np.atleast_1d(3 if qubits is None else qubits).tolist())[-1]
    forms = [Statevector(circuit), circuit, circuit.measure_all(inplace=False)]
    result = estimate_amplitude(forms, 1e-6, objective_qubits=qubits, random_state=0)
    assert result.estimate == pytest.approx(expected, abs=1e-6)


def test_estimate_is_reproducible_and_survives_save_and_load(tmp_path):
    first, second = (estimate_amplitude(0.3, random_state=np.random.RandomState(3)) for _ in range(2))
    assert first == second != estimate_amplitude(0.3, random_state=4)
    ketlearn.save(first, tmp_path / "estimate.ketlearn")
    assert ketlearn.load(tmp_path / "estimate.ketlearn") == first


def test_small_std_bound_reduces_oracle_calls():
    values, probabilities = np.array([-3.0, -2.0, 1e5]), np.array([0.5, 0.5 - 1e-10, 1e-10])
    without_std = estimate_mean(values, probabilities, 0.01, random_state=0)
    with_std = [estimate_mean(values, probabilities, 0.01, random_state=seed, std=1.2) for seed in range(20)]
    assert all(result.low <= values @ probabilities <= result.high for result in [without_std, *with_std])
    assert with_std[0].oracle_calls < without_std.oracle_calls


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=20))
def test_means_are_within_epsilon(values):
    for std in (None, np.std(values) + 0.1):
        assert abs(estimate_mean(values, None, 0.05, 1e-6, 0, std=std).estimate - np.mean(values)) <= 0.05


def test_maximum_finding_takes_root_n_calls(rng):
    calls = []
    for size in (100, 10_000):
        values = rng.permutation(size)
        results = [find_maximum(values, 0.5, seed) for seed in range(40)]
        assert np.mean([result.value == size - 1 for result in results]) >= 0.9
        calls.append(np.mean([result.oracle_calls for result in results]))
    assert 8 < calls[1] / calls[0] < 12


def test_maximum_finding_usually_fails_with_small_budget():
    assert np.mean([find_maximum(np.arange(1000), 0.5, seed, budget=5).index == 999 for seed in range(40)]) < 0.2


def build_unbound_circuit():
    circuit = QuantumCircuit(1)
    circuit.ry(Parameter("t"), 0)
    return circuit


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate_amplitude(1.2), "amplitude"),
        (lambda: estimate_amplitude([0.1, np.nan]), "NaN"),
        (lambda: estimate_amplitude("0.3"), "real numbers"),
        (lambda: estimate_amplitude(0.3, epsilon=0), "epsilon"),
        (lambda: estimate_amplitude(0.3, delta=1), "delta"),
        (lambda: estimate_amplitude(0.3, method="magic"), "method"),
        (lambda: estimate_amplitude(QuantumCircuit(2), objective_qubits=2), "objective_qubits"),
        (lambda: estimate_amplitude(build_unbound_circuit()), "unbound"),
        (lambda: estimate_mean([1, 2], [0.5, 0.6]), "sum to 1"),
        (lambda: estimate_mean([0, 2], std=0.5), "std"),
        (lambda: find_maximum([]), "empty"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_epsilon_below_float64_resolution_raises_resource_error():
    with pytest.raises(ketlearn.ResourceError, match="Raise epsilon"):
        estimate_amplitude(0.3, 1e-16)
