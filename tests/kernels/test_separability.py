import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.quantum_info import Pauli

from ketlearn import ResourceError
from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap, ProductMap, ZZMap
from ketlearn.kernels import minimum_accuracy, pauli_coefficients
from tests import oracles


def compute_reference_expectations(feature_map, X, locality=None):
    n, states = feature_map.circuit.num_qubits, oracles.compute_statevectors(feature_map, X)
    labels = ["".join(p) for p in itertools.product("IXYZ", repeat=n) if n - p.count("I") <= (locality or n)]
    return {label: np.array([state.expectation_value(Pauli(label)).real for state in states]) for label in labels}


def compute_brute_force_accuracy(values, y):
    best = 0
    for column in values.values():
        for threshold in [-np.inf, *(column + 1e-9)]:
            accuracy = np.mean((column > threshold) == y)
            best = max(best, accuracy, 1 - accuracy)
    return best


@given(st.integers(0, 2**31), st.integers(1, 3), st.sampled_from([None, 1, 2]))
def test_minimum_accuracy_equals_brute_force_with_ties_and_duplicates(seed, n_qubits, locality):
    rng = np.random.default_rng(seed)
    feature_map = oracles.make_random_map(seed, n_qubits, 6, n_inputs=2)
    X, y = rng.integers(-1, 3, (13, 2)) * np.pi / 4, np.arange(13) > rng.integers(2, 10)
    values, result = (
        compute_reference_expectations(feature_map, X, locality),
        minimum_accuracy(feature_map, X, y, locality),
    )
    assert result.accuracy == pytest.approx(compute_brute_force_accuracy(values, y))
    (split,) = result.splits
    assert np.mean((split.side * (values[result.pauli] - result.threshold) > 0) == y) == pytest.approx(result.accuracy)


def test_every_coefficient_equals_qiskit(rng):
    feature_map, X = oracles.make_random_map(2, 4, 25), rng.normal(size=(3, 3))
    expected = compute_reference_expectations(feature_map, X)
    for label, coefficients in pauli_coefficients(feature_map, X).items():
        assert_allclose(16 * coefficients, expected.pop(label), atol=1e-12)
    assert not expected


def test_equal_rows_sorted_by_label_score_the_majority():
    assert minimum_accuracy(ZZMap(), np.ones((10, 2)), [0] * 6 + [1] * 4).accuracy == 0.6


def test_locality_finds_planted_pair_among_sixty_qubits(rng):
    X = rng.uniform(-0.7, 0.7, (40, 60))
    result = minimum_accuracy(ProductMap(), X, X[:, 3] * X[:, 50] > 0, locality=2)
    assert (result.accuracy, result.pauli[::-1].index("X"), result.pauli[::-1].rindex("X")) == (1, 3, 50)
    with pytest.raises(ResourceError, match="locality=2"):
        minimum_accuracy(ProductMap(), X, X[:, 0] > 0)
    with pytest.raises(ResourceError, match="Ask for fewer"):
        minimum_accuracy(ProductMap(), X, X[:, 0] > 0, paulis=10**9)


def test_pauli_subset_accuracy_never_exceeds_full_set(rng):
    X, y = rng.normal(size=(50, 4)), rng.integers(2, size=50)
    full_result = minimum_accuracy(AlternatingMap(), X, y)
    assert minimum_accuracy(AlternatingMap(), X, y, paulis=10).accuracy < full_result.accuracy
    for options in ({"paulis": 999}, {"paulis": [full_result.pauli]}, {"backend": Simulator()}):
        assert minimum_accuracy(AlternatingMap(), X, y, **options).accuracy == full_result.accuracy


def test_shuffled_baseline_separates_signal_from_noise(rng):
    X = rng.normal(size=(60, 5))
    noise, signal = (
        minimum_accuracy(AlternatingMap(scale=0.4), X, y, n_shuffles=20) for y in (np.arange(60) % 2, X[:, 0] > 0)
    )
    assert noise.accuracy > 0.68
    assert abs(noise.excess) < 0.06 < signal.excess / 2


def test_three_collinear_classes_are_separated():
    X = np.linspace(-0.7, 0.7, 30)[:, None]
    result = minimum_accuracy(ProductMap(), X, np.repeat(list("bca"), 10))
    assert result.accuracy == 1
    assert [(split.label, split.pauli) for split in result.splits] == [("a", "X"), ("b", "X"), ("c", "Z")]
