"""Simulated shot noise is binomial, independent between rows, and reproducible."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap, AmplitudeMap, ProductMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.runtime.sampling import derive_row_keys, sample_pairs
from tests import oracles

SHARED_WEIGHT_MAP = oracles.make_random_map(1, 3, 12, n_weights=2, names=["rx", "ry", "rzz", "cx"])
KERNELS = [
    FidelityKernel(AlternatingMap()),
    FidelityKernel(AmplitudeMap()),
    ProjectedKernel(AlternatingMap()),
    FisherKernel(AlternatingMap()),
    FisherKernel(SHARED_WEIGHT_MAP, centered=True),
]


@pytest.mark.parametrize(("shots", "p"), [(1, 0.3), (20, 0.2), (50, 0.5), (1000, 0.97), (10**9, 1e-7), (10**15, 0.25)])
def test_counts_are_binomial(shots, p):
    frequencies, keys = np.full((200, 200), p), derive_row_keys(1, 0, 400)
    sample_pairs(frequencies, keys[:200], keys[200:], shots)
    distribution = stats.binom(shots, p)
    edges = np.unique([-1, *distribution.ppf(np.linspace(0.002, 0.998, 30)), shots])
    observed = np.histogram(np.rint(frequencies * shots), edges + 0.5)[0]
    assert stats.chisquare(observed, np.diff(distribution.cdf(edges)) * frequencies.size).pvalue > 1e-3


def test_rows_get_independent_shot_noise():
    X = np.pi / 4 + np.pi * np.arange(200.0)[:, None]
    estimates = FidelityKernel(ProductMap(), Simulator(100, random_state=0))(X, [[0.0]])
    assert estimates.mean() == pytest.approx(0.5, abs=0.012)
    assert estimates.std() == pytest.approx(0.05, abs=0.008)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_seed_gives_the_same_estimates_on_any_number_of_threads(kernel, rng):
    X = rng.normal(size=(70, 3))
    gram = kernel.set_params(backend=Simulator(50, random_state=3, n_jobs=1))(X)
    assert_array_equal(gram, gram.T)
    assert not np.allclose(gram, kernel(X))
    assert_array_equal(gram, kernel.set_params(backend__n_jobs=3, backend__random_state=3)(X))
    assert not np.allclose(gram, kernel.set_params(backend__random_state=4)(X))


@pytest.mark.parametrize("kernel", KERNELS)
def test_error_scales_as_inverse_square_root_of_shots(kernel, rng):
    X = rng.normal(size=(40, 3))
    exact = kernel.set_params(backend=None)(X)
    few_shots_error, many_shots_error = (
        np.std(kernel.set_params(backend=Simulator(n, random_state=0))(X) - exact) for n in (10**4, 10**8)
    )
    assert few_shots_error / many_shots_error == pytest.approx(100, rel=0.4)
