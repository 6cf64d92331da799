"""Probe states: the light that a cost sends through the target and the circuit."""

import math
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Complexes
from ketlearn.runtime.distributions import as_array
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_choice, check_number, check_positive


class Probe(NamedTuple):
    """The input states on which two optical circuits are compared, for the cost "tmss" (two-mode squeezed states),
    "local" or "coherent".
    """

    cost: str
    n_modes: int
    squeezing: float
    """The squeezing of each two-mode pair, in the "tmss" and "local" costs."""
    amplitudes: Complexes
    """The amplitudes of the "coherent" cost, of shape (states, modes)."""


def make_probe(
    cost: str, n_modes: int, squeezing: float, energy: float, states: Any, rng: np.random.Generator
) -> Probe:
    """Validate the arguments, and return the input states on `n_modes` modes with which `cost` is measured.

    The "coherent" cost uses the amplitudes `states`, or if None, random ones with mean photon number at most `energy`.
    """
    check_choice("cost", cost, ("tmss", "local", "coherent"))
    squeezing = check_number("squeezing", check_positive("squeezing", squeezing), 0, 10)
    require_memory(
        32 * n_modes**2, resolve_memory_limit(), f"A map of {n_modes:,} modes", "Use fewer, numbered from 0."
    )
    if cost != "coherent":
        if states is not None or energy != 1:
            raise ValueError(f'states and energy apply to cost="coherent", not {cost!r}.')
        return Probe(cost, n_modes, squeezing, np.zeros((0, n_modes), complex))
    if states is None:
        # 2m states fix a linear map and one more its displacement; twice as many keep the cost well conditioned.
        directions = rng.normal(size=(4 * n_modes + 2, 2 * n_modes)).view(complex)
        radii = math.sqrt(check_positive("energy", energy)) * rng.random((len(directions), 1)) ** (1 / (2 * n_modes))
        return Probe(cost, n_modes, squeezing, radii * directions / np.linalg.norm(directions, axis=1, keepdims=True))
    if energy != 1:
        raise ValueError("energy applies to random states, so it cannot be combined with states.")
    amplitudes = as_array("states", states, complex)
    amplitudes = amplitudes.reshape(-1, 1) if amplitudes.ndim < 2 and n_modes == 1 else np.atleast_2d(amplitudes)
    if amplitudes.shape[1:] != (n_modes,):
        raise ValueError(f"states must be coherent amplitudes of shape (states, {n_modes}), not {amplitudes.shape}.")
    return Probe(cost, n_modes, squeezing, amplitudes)
