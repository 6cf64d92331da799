"""The systems and splits that the reservoir studies share. Equation numbers are those of Suzuki (2024)."""

from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.datasets.synthetic.dynamics import narma
from ketlearn.reservoirs import ReservoirEnsemble, noise_combinations

SINE_TRAIN, SINE_TEST = slice(10, 80), slice(80, 100)
MEMBER_SELECTION_NOTE = (
    "Suzuki (2024) does not say which of the 1,024 noise combinations were multiplexed. These are drawn at random from "
    "the 512 that include amplitude damping, with every rate at 0.1."
)


def make_sine_task(order: int) -> tuple[Floats, Floats, Floats]:
    """Return the inputs u(t) and the targets y(t) and y(t + 1) of the 100-step NARMA task on sine inputs."""
    u, next_targets = narma(100, order, "sine")
    return u, np.concatenate([[0], next_targets[:-1]]), next_targets


def compute_sine_nmse(states: Floats, y: Floats) -> Floats:
    """Fit a linear readout from the reservoir `states` to each column of `y`, and return its NMSE on the test steps.

    `states` has shape (..., steps, features). The NMSE is the sum of squared errors over the sum of squared targets.
    """
    design = np.concatenate([states, np.ones((*states.shape[:-1], 1))], axis=-1)
    weights = np.linalg.pinv(design[..., SINE_TRAIN, :]) @ y[SINE_TRAIN]
    errors = design[..., SINE_TEST, :] @ weights - y[SINE_TEST]
    return np.sum(errors**2, axis=-2) / np.sum(y[SINE_TEST] ** 2, axis=0)


def sample_damped_ensemble(count: int, seed: int) -> ReservoirEnsemble:
    """Return an ensemble of `count` noise-induced quantum reservoirs, drawn at random with `seed`.

    They are drawn without replacement from the 512 combinations of noise channels that include amplitude damping.
    """
    damped = noise_combinations().members[512:]
    return ReservoirEnsemble([damped[k] for k in np.random.default_rng(seed).permutation(512)[:count]])


def compute_network_states(u: Floats, seed: Any, n_nodes: int = 50) -> Floats:
    """Return the states, of shape (steps, `n_nodes`), of a random sparse echo state network on the inputs `u`.

    The network is that of Suzuki (2024, Eq. 5.25), with spectral radius 0.6.
    """
    random = np.random.default_rng(seed)
    recurrent = random.uniform(size=(n_nodes, n_nodes)) * (random.uniform(size=(n_nodes, n_nodes)) < 0.5)
    recurrent *= 0.6 / np.abs(np.linalg.eigvals(recurrent)).max()
    input_weights = 0.1 * random.uniform(size=n_nodes) * (random.permutation(n_nodes) < 0.1 * n_nodes)
    states, nodes = np.outer(u, input_weights), np.zeros(n_nodes)
    for row in states:
        row[:] = nodes = np.tanh(recurrent @ nodes + row)
    return states
