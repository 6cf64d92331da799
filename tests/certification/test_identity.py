import json

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import DensityMatrix, Pauli, Statevector, random_density_matrix, random_statevector

import ketlearn
from ketlearn.certification import copies_needed, identity_test, sample_statistic, statistic_moments

XZ_AXIS_STATES = [(np.eye(2) + length * Pauli(axis).to_matrix()) / 2 for axis in "XZ" for length in (0.6, -0.6)]
QUTRITS = [random_density_matrix(3, seed=seed) for seed in range(2)]


@pytest.mark.parametrize(
    ("states", "mean", "variance"), [(XZ_AXIS_STATES, 0.36, 0.00572), (XZ_AXIS_STATES[:1] * 4, 0, 3.35e-4)]
)
def test_moments_and_draws_match_reference_values(states, mean, variance):
    np.testing.assert_allclose(statistic_moments(states, copies=267.5), [mean, variance], rtol=2e-3, atol=1e-20)
    draws = sample_statistic(states, copies=267.5, draws=3000, random_state=0)
    assert abs(draws.mean() - mean) < 4 * np.sqrt(variance / 3000)
    assert draws.var() == pytest.approx(variance, rel=0.15)
    assert np.mean((draws > 0.125) == (mean > 0)) > 0.998


@pytest.mark.parametrize(
    ("states", "probabilities", "copies", "draws", "method"),
    [
        ([random_density_matrix(2, seed=seed) for seed in range(3)], [0.6, 0.3, 0.1], 1500, 1000, "exact"),
        ([random_density_matrix(16, seed=0)] * 3, [0.2, 0.5, 0.3], 300, 1500, "exact"),
        (QUTRITS, [0.4, 0.6], 10, 400, "exact"),
        (QUTRITS, None, 1000, 1000, "moments"),
    ],
)
def test_the_estimator_is_unbiased_with_the_stated_variance(states, probabilities, copies, draws, method):
    weights, matrices = np.array(probabilities or [0.5, 0.5]), np.array([state.data for state in states])
    distance = weights @ (np.abs(matrices[:, None] - matrices) ** 2).sum(axis=(2, 3)) @ weights
    mean, variance = statistic_moments(states, probabilities, copies=copies)
    statistics = sample_statistic(states, probabilities, copies=copies, draws=draws, method=method, random_state=0)
    assert mean == pytest.approx(distance, abs=1e-12)
    assert abs(statistics.mean() - distance) < 4 * np.sqrt(variance / draws)
    assert statistics.var() == pytest.approx(variance, rel=0.3)


@pytest.mark.parametrize("delta", [1 / 3, 0.05])
def test_planned_copies_meet_delta_on_the_hardest_case(delta):
    copies, threshold = copies_needed(4, 2, 0.25, delta), identity_test(XZ_AXIS_STATES, random_state=0).threshold
    barely_apart = [np.diag([0.75, 0.25]), np.diag([0.25, 0.75])] * 2
    assert np.mean(sample_statistic(barely_apart, copies=copies, draws=300, random_state=0) <= threshold) < delta
    assert np.mean(sample_statistic([np.eye(2) / 2] * 4, copies=copies, draws=300, random_state=0) > threshold) < delta
    assert copies_needed(10, 3, 0.5) == 3 * (4 + 5) / 0.25


def test_all_representations_of_one_state_are_identical():
    bell = QuantumCircuit(2)
    bell.h(0)
    bell.cx(0, 1)
    vector = Statevector(bell)
    forms = [bell, vector, DensityMatrix(bell), vector.data.tolist(), 1j * vector.data[:, None]]
    result = identity_test(forms, random_state=0)
    assert (result.identical, result.sampler, result.copies) == (True, "identical", copies_needed(5, 4))
    assert identity_test([bell, QuantumCircuit(2)], random_state=0).identical is False


def test_wide_pure_states_are_sampled_in_their_span():
    result = identity_test([random_statevector(2**14, seed) for seed in range(2)], copies=500, random_state=0)
    assert (result.identical, result.sampler) == (False, "qubits")


def test_single_precision_does_not_widen_the_span():
    states = [random_density_matrix(4, 1, seed=seed).data.astype(np.complex64) for seed in range(2)]
    assert identity_test(states, random_state=0).sampler == "qubits"


def test_zero_probability_state_is_ignored():
    assert identity_test([[1, 0], [1, 0], [0, 1]], [0.5, 0.5, 0], random_state=0).identical


@pytest.mark.parametrize(
    ("states", "copies"),
    [(QUTRITS, None), (QUTRITS, 1e9), (XZ_AXIS_STATES, 1e7), ([np.eye(32) / 32, np.eye(32)[0]], 5)],
)
def test_infeasible_exact_sampling_suggests_moments_method(states, copies):
    with pytest.raises(ketlearn.ResourceError, match='method="moments"'):
        identity_test(states, copies=copies, random_state=0)
    result = identity_test(states, copies=copies, method="moments", random_state=0)
    assert (result.approximate, result.method, result.sampler) == (True, "moments", "normal approximation")


def test_exceeding_max_copies_is_inconclusive():
    results = [identity_test(XZ_AXIS_STATES, copies=300, max_copies=300, random_state=seed) for seed in range(20)]
    assert {(result.identical, result.copies_drawn > 300) for result in results} == {(None, True), (False, False)}


def test_result_is_reproducible_and_survives_save_and_load(tmp_path):
    result = identity_test(XZ_AXIS_STATES, random_state=1)
    assert result == identity_test(XZ_AXIS_STATES, random_state=1) != identity_test(XZ_AXIS_STATES, random_state=2)
    ketlearn.save(result, tmp_path / "result.ketlearn")
    assert ketlearn.load(tmp_path / "result.ketlearn") == result


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"states": [[1, 0], np.eye(2)]}, r"states\[1\] is not a valid state: its trace is 2"),
        ({"states": [[1, 0], [[0.5, 1], [0, 0.5]]]}, "Hermitian"),
        ({"states": [[1, 0], np.diag([1.5, -0.5])]}, "positive"),
        ({"states": [[1, 0], [1, 1]]}, "norm"),
        ({"states": [[1, 0], [1, 0, 0]]}, "dimension"),
        ({"states": [[1, 0], [np.nan, 0]]}, "NaN"),
        ({"states": [[1, 0]]}, "at least two"),
        ({"probabilities": [0.5, 0.6]}, "probabilities must sum to 1"),
        ({"probabilities": [1]}, "probabilities"),
        ({"epsilon": 1.5}, "epsilon"),
        ({"delta": 0}, "delta"),
        ({"copies": -1}, "copies"),
        ({"method": "fast"}, "method"),
    ],
)
def test_invalid_input_raises_descriptive_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        identity_test(**{"states": [[1, 0], [0, 1]]} | overrides)


def test_study_copy_counts_follow_theoretical_scaling(command, tmp_path):
    assert not command("reproduce", "state-certification", "--quick", "--out", tmp_path).code
    min_ratio, max_ratio = json.loads((tmp_path / "summary.json").read_text())["copies_over_law"]
    assert 0.4 < min_ratio <= max_ratio < 2.5


def test_long_qudit_sampling_raises_with_time_estimate():
    with pytest.raises(ketlearn.ResourceError, match=r"would take about [\d,]+ minutes for 1,000,000 draws"):
        sample_statistic(QUTRITS, copies=100, draws=10**6)


def test_feasibility_check_samples_same_tableaux_as_real_draws(monkeypatch):
    from ketlearn.certification.qudits import QuditCoupler

    checked, drawn = [], []
    build_irrep_states = QuditCoupler.build_irrep_states

    def record_checked(tableaux):
        checked.append(tableaux)
        return 0.0

    def record_drawn(coupler, tableaux):
        drawn.append(tableaux)
        return build_irrep_states(coupler, tableaux)

    monkeypatch.setattr(QuditCoupler, "estimate_draw_seconds", record_checked)
    monkeypatch.setattr(QuditCoupler, "build_irrep_states", record_drawn)
    sample_statistic(QUTRITS, copies=3, draws=20, random_state=0)
    identity_test(QUTRITS, copies=110, random_state=0)
    np.testing.assert_array_equal(checked, drawn)
