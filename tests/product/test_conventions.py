"""Parameters that have the same meaning in every package."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ketlearn import ResourceError, amplitude, certification, datasets, generative, kernels, photonic, reservoirs
from ketlearn.backends import Simulator
from ketlearn.variational import minimize_energy
from tests.product.models import LAYERED, SERIES, SMALL_ENSEMBLE, X

SEEDED_CALLS = {
    "datasets": lambda seed: datasets.make_moon(5, seed)[0],
    "kernels": lambda seed: kernels.FidelityKernel(LAYERED, Simulator(50, random_state=seed))(X),
    "variational": lambda seed: minimize_energy(datasets.hydrogen(), max_iterations=1, random_state=seed).weights,
    "generative": lambda seed: generative.minimize(np.sum, 12, budget=20, random_state=seed).strings,
    "amplitude": lambda seed: amplitude.estimate_amplitude(SERIES, random_state=seed).estimate,
    "certification": lambda seed: certification.sample_statistic(np.eye(2), copies=9, draws=9, random_state=seed),
    "photonic": lambda seed: photonic.entangled_risk(4, 1, 1, 5, seed).simulated,
}


@pytest.mark.parametrize("family", SEEDED_CALLS)
@pytest.mark.parametrize("make_state", [int, np.random.RandomState, np.random.default_rng])
def test_every_random_state_type_is_reproducible(family, make_state):
    first, again, other = (SEEDED_CALLS[family](make_state(seed)) for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    "function",
    [
        lambda: reservoirs.NoiseInducedReservoir(10**7).fit_transform(SERIES),
        lambda: reservoirs.IsingReservoir(n_virtual_nodes=10**7).fit_transform(SERIES),
        lambda: reservoirs.EchoStateNetwork(10**6).fit_transform(SERIES),
        lambda: reservoirs.DelayLine(10**10).fit_transform(SERIES),
        lambda: reservoirs.ReservoirForecaster(SMALL_ENSEMBLE).fit(SERIES).predict(10**10),
        lambda: generative.minimize(np.sum, 10**6),
        lambda: certification.sample_statistic(np.eye(2), copies=9, draws=10**10),
    ],
)
def test_oversized_parameter_raises_with_its_limit(function):
    with pytest.raises(ResourceError, match="the limit is"):
        function()
