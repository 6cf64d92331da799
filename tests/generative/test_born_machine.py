import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from sklearn.utils.estimator_checks import estimator_checks_generator

import ketlearn
from ketlearn.generative import BornMachine
from ketlearn.generative.bitstring_space import BitstringSpace
from workloads.born_machine_reference import compute_log_probabilities, get_site_tensors, train_sites


def list_all_strings(n):
    return np.array(list(product((0, 1), repeat=n)))


def test_bars_and_stripes_reach_their_entropy():
    lines = list_all_strings(4)
    pictures = np.unique(np.vstack([np.repeat(lines, 4, axis=1), np.tile(lines, 4)]), axis=0)
    assert BornMachine(16, n_sweeps=20).fit(pictures).score(pictures) == pytest.approx(-math.log(30), abs=1e-6)


def test_untrained_machine_is_uniform_at_fixed_cardinality():
    machine = BornMachine(cardinality=10).reset(20)
    samples = machine.sample(2000, 0)
    assert machine.symmetric_bonds_.max() == 11
    assert (samples.sum(axis=1) == 10).all()
    np.testing.assert_allclose(np.exp(machine.score_samples(samples)), 1 / 184756)


@pytest.mark.parametrize("bond", [1, 3, 8, 11])
def test_sweeps_agree_with_numpy(bond, rng):
    strings = rng.integers(2, size=(60, 19))
    machine = BornMachine(bond, n_sweeps=2).fit(strings)
    expected = compute_log_probabilities(train_sites(get_site_tensors(machine), strings, bond, 2), strings)
    np.testing.assert_allclose(machine.partial_fit(strings).score_samples(strings), expected, rtol=1e-6)


@given(n=st.integers(1, 9), bond=st.integers(1, 12), cardinality=st.none() | st.integers(0, 9), seed=st.integers(0, 99))
def test_probabilities_sum_to_one(n, bond, cardinality, seed):
    cardinality = cardinality if cardinality is None else min(cardinality, n)
    machine = BornMachine(bond, cardinality, n_sweeps=1).fit(
        BitstringSpace(n, cardinality).draw_strings(7, np.random.default_rng(seed))
    )
    assert np.exp(machine.score_samples(list_all_strings(n))).sum() == pytest.approx(1)
    assert machine.bonds_.max() <= bond
    assert np.isfinite(machine.score_samples(machine.sample(20, seed))).all()


@pytest.mark.parametrize(("bond", "cardinality"), [(3, None), (10, None), (3, 3), (10, 4)])
def test_samples_follow_the_probabilities(bond, cardinality, rng):
    machine = BornMachine(bond, cardinality, n_sweeps=1).fit(BitstringSpace(8, cardinality).draw_strings(30, rng))
    expected = 50_000 * np.exp(machine.score_samples(list_all_strings(8)))
    counts = np.bincount(machine.sample(50_000, 0) @ 2 ** np.arange(8)[::-1], minlength=256)
    assert not counts[expected == 0].any()
    common = expected > 5
    assert chisquare(counts[common], expected[common], sum_check=False).pvalue > 1e-3


def test_sample_weights_act_as_counts():
    strings = [[0, 0, 1], [1, 1, 0], [1, 1, 0]]
    machine = BornMachine(n_sweeps=40).fit(strings, sample_weight=[1, 2, 1])
    np.testing.assert_allclose(np.exp(machine.score_samples(strings[:2])), [0.25, 0.75], atol=1e-6)


@pytest.mark.parametrize("cardinality", [None, 40, 1250])
def test_long_strings_do_not_underflow(cardinality, rng):
    strings = BitstringSpace(2500, cardinality).draw_strings(4, rng)
    machine = BornMachine(1, cardinality, n_sweeps=1).reset(2500)
    assert machine.score(strings) == pytest.approx(-math.log(BitstringSpace(2500, cardinality).size))
    untrained = machine.score(strings)
    assert machine.partial_fit(strings).score(strings) > untrained
    assert np.isfinite(machine.score(machine.sample(5, 0)))


def test_saved_machine_draws_the_same(tmp_path, rng):
    machine = BornMachine(cardinality=3, n_sweeps=2).fit(BitstringSpace(9, 3).draw_strings(20, rng))
    ketlearn.save(machine, tmp_path / "machine.ketlearn")
    assert (ketlearn.load(tmp_path / "machine.ketlearn").sample(30, 1) == machine.sample(30, 1)).all()


@pytest.mark.parametrize(
    ("parameters", "strings", "message"),
    [
        ({}, [[0, 2]], "0 or 1"),
        ({"cardinality": 1}, [[0, 1], [1, 1]], "Row 1 has 2 ones"),
        ({"cardinality": 3}, [[0, 1]], "only 2 bits"),
        ({"bond_dimension": 0}, [[0, 1]], "bond_dimension"),
    ],
)
def test_invalid_input_raises_descriptive_error(parameters, strings, message):
    with pytest.raises(ValueError, match=message):
        BornMachine(**parameters).fit(strings)


class BinarizingBornMachine(BornMachine):
    """Converts input to bits, because scikit-learn's checks train on real numbers, which `BornMachine` rejects."""

    def _validate_bits(self, rows, cardinality):
        return super()._validate_bits(rows % 2 >= 1, cardinality)


@pytest.mark.parametrize(("machine", "check"), list(estimator_checks_generator(BinarizingBornMachine(2, n_sweeps=1))))
def test_born_machine_passes_scikit_learn_checks(machine, check):
    check(machine)
