"""Each exact sampler against joint diagonalisation of the dense sums of transpositions."""

import itertools
from collections import Counter
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit.quantum_info import random_density_matrix
from scipy import stats

from ketlearn.certification.irreps import build_irrep, compute_irrep_dimension
from ketlearn.certification.qudits import QuditCoupler, compute_exchange_distribution
from ketlearn.certification.schur import SchurSampler


def compute_dense_distribution(states, sizes):
    """Return {(each block's content, the joint content): probability} for `sizes[i]` copies of `states[i]`."""
    d, n = len(states[0]), sum(sizes)
    index = np.arange(d**n).reshape((d,) * n)

    def sum_transpositions(copies):
        total = np.zeros((d**n, d**n))
        for a, b in itertools.combinations(copies, 2):
            total[index.ravel(), index.swapaxes(a, b).ravel()] += 1
        return total

    ends = np.cumsum(sizes)
    sums = [sum_transpositions(range(end - size, end)) for end, size in zip(ends, sizes, strict=True)] + [
        sum_transpositions(range(n))
    ]
    vectors = np.linalg.eigh(sum(np.pi**k * matrix for k, matrix in enumerate(sums)))[1]
    state = reduce(np.kron, np.repeat(states, sizes, axis=0)).real
    *contents, probabilities = (((matrix @ vectors) * vectors).sum(axis=0) for matrix in [*sums, state])
    distribution = Counter()
    for outcome, probability in zip(np.rint(contents).astype(int).T.tolist(), probabilities, strict=True):
        distribution[tuple(outcome)] += probability
    return distribution


def make_random_states(d, seeds, rank=None):
    return np.array([random_density_matrix(d, rank, seed=seed).data for seed in seeds])


@pytest.mark.parametrize(
    ("name", "states", "sizes", "draws"),
    [
        ("identical", make_random_states(3, [0, 0, 0]), [2, 2, 1], 20_000),
        ("qubits", make_random_states(2, range(4)), [2, 3, 2, 2], 20_000),
        ("qubits", make_random_states(2, range(5), rank=1), [2, 1, 2, 0, 3], 20_000),
        ("qubits", make_random_states(2, [0, 1, 0]), [3, 2, 3], 20_000),
        ("qubits", np.array([np.diag([1, 0j]), np.diag([0j, 1])]), [2, 2], 5000),
        ("qudits", make_random_states(3, [0, 1, 0], rank=2), [2, 2, 1], 500),
    ],
)
def test_draws_follow_dense_distribution(name, states, sizes, draws, rng):
    sampler, distribution = SchurSampler(states, sum(sizes)), compute_dense_distribution(states, sizes)
    assert sampler.name == name
    counts = Counter(
        (*blocks, joint) for blocks, joint in (sampler.sample_contents(np.array(sizes), rng) for _ in range(draws))
    )
    assert all(distribution[outcome] > 1e-12 for outcome in counts)
    terms = [(counts[outcome] - draws * p) ** 2 / (draws * p) for outcome, p in distribution.items() if draws * p > 3]
    assert stats.chi2.sf(sum(terms), len(terms) - 1) > 1e-3


def build_tableau(word, d):
    rows = [[] for _ in range(d)]
    for letter in word:
        for row in rows:
            index = np.searchsorted(row, letter, side="right")
            if index == len(row):
                row.append(letter)
                break
            row[index], letter = letter, row[index]
    return np.array([[row.count(letter) for letter in range(d)] for row in rows])


def compute_content(counts):
    return sum(column - row for row, length in enumerate(counts.sum(axis=1)) for column in range(length))


@pytest.mark.parametrize(
    ("d", "ranks", "sizes"), [(3, [2, 1, 2], [2, 2, 1]), (3, [1, 1, 1], [2, 2, 2]), (4, [1, 2], [2, 2])]
)
def test_enumerated_qudit_distribution_matches_dense_distribution(d, ranks, sizes):
    states = np.array([random_density_matrix(d, rank, seed=seed).data for seed, rank in enumerate(ranks)])
    values, bases = np.linalg.eigh(states)
    values, coupler, distribution = values[:, ::-1], QuditCoupler(bases[:, :, ::-1]), Counter()
    words = [itertools.product(range(rank), repeat=size) for rank, size in zip(ranks, sizes, strict=True)]
    for blocks in itertools.product(*words):
        probability = np.prod([values[k, letter] for k, word in enumerate(blocks) for letter in word])
        tableaux = np.array([build_tableau(word, d) for word in blocks])
        irrep_states, contents = coupler.build_irrep_states(tableaux), [compute_content(counts) for counts in tableaux]
        for weight in {
            tuple(sum(weights))
            for weights in itertools.product(*(representation.weights for representation, _ in irrep_states))
        }:
            for value, exchange_probability in zip(
                *compute_exchange_distribution(irrep_states, np.array(weight)), strict=True
            ):
                distribution[(*contents, sum(contents) + value)] += probability * exchange_probability
    expected = compute_dense_distribution(states, sizes)
    assert (
        max(abs(distribution[outcome] - expected[outcome]) for outcome in distribution.keys() | expected.keys()) < 1e-12
    )


@given(st.lists(st.integers(0, 3), min_size=3, max_size=4))
def test_generators_obey_the_commutation_relations(lengths):
    shape, d = tuple(sorted(lengths, reverse=True)), len(lengths)
    size = compute_irrep_dimension(shape)
    generators = build_irrep(shape).generators.toarray().reshape(size, d, d, size).transpose(1, 2, 0, 3)
    for a, b, c in itertools.product(range(d), repeat=3):
        commutator = generators[a, b] @ generators[b, c] - generators[b, c] @ generators[a, b]
        np.testing.assert_allclose(commutator, generators[a, c] - (a == c) * generators[b, b], atol=1e-12)


def test_large_spins_have_the_classical_total(rng):
    # Pure states along x, y and z: the total spin is the length of the vector sum, to within sqrt(copies).
    vectors = np.array([[1, 1], [1, 1j], [2**0.5, 0], [1, 1.0001]]) / 2**0.5
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    sizes = np.array([4000, 3000, 2000, 1000])
    overlaps = np.abs(vectors @ vectors.conj().T) ** 2
    sampler = SchurSampler(vectors[:, :, None] * vectors[:, None].conj(), sizes.sum())
    joints = [sampler.sample_contents(sizes, rng)[1] for _ in range(40)]
    assert abs(np.mean(joints) - (sizes @ overlaps @ sizes - sizes.sum()) / 2) < 4 * stats.sem(joints)
    assert np.std(joints) < 0.01 * np.mean(joints)
