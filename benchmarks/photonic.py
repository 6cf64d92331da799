"""Photonic costs compared with The Walrus and Piquasso, and the time of complete compilations."""

import math
from functools import partial

import numpy as np
from scipy.stats import unitary_group

from benchmarks._peer_process import piquasso
from benchmarks.harness import time_best_run
from ketlearn.photonic import compile_unitary, displace, interferometer, kerr, squeeze, unitary_cost

SQUEEZING = 0.5


def _prepare_ketlearn_cost(unitary, squeezes, alphas, cost, states):
    gates = [squeeze(r, k) for k, r in enumerate(squeezes)] + [interferometer(unitary)]
    gates += [displace(alpha, k) for k, alpha in enumerate(alphas)]
    return partial(unitary_cost, gates, (), cost, states=states if cost == "coherent" else None)


def _prepare_walrus_cost(unitary, squeezes, alphas, cost, states):
    """Return a function that computes `cost` from the vacuum probability after the echo. Probe matrices are
    not timed.
    """
    from thewalrus import symplectic
    from thewalrus.quantum import density_matrix_element, reduced_gaussian

    m, cosh, sinh = len(unitary), math.cosh(SQUEEZING), math.sinh(SQUEEZING)
    pairs = [np.kron([[cosh, sign * sinh], [sign * sinh, cosh]], np.eye(m)) for sign in (1, -1)]
    entangle = np.block([[pairs[0], 0 * pairs[0]], [0 * pairs[0], pairs[1]]])
    disentangle, signals = np.linalg.inv(entangle), np.r_[:m, 2 * m : 3 * m]

    def compute_vacuum_probability(means, covariance):
        zero_photons = [0] * (len(means) // 2)
        return density_matrix_element(means, covariance, zero_photons, zero_photons).real

    def compute_cost():
        linear = symplectic.interferometer(unitary) @ symplectic.squeezing(squeezes)
        shift = 2 * np.r_[alphas.real, alphas.imag]
        if cost == "coherent":
            means, covariance = 2 * np.hstack([states.real, states.imag]), linear @ linear.T
            return 1 - np.mean([compute_vacuum_probability(linear @ x + shift - x, covariance) for x in means])
        echo = disentangle @ symplectic.expand(linear, list(range(m)), 2 * m) @ entangle
        state = disentangle[:, signals] @ shift, echo @ echo.T
        if cost == "tmss":
            return 1 - compute_vacuum_probability(*state)
        return 1 - np.mean([compute_vacuum_probability(*reduced_gaussian(*state, [k, m + k])) for k in range(m)])

    return compute_cost


def _compare_costs(case, peer, compute_cost, compute_peer_cost):
    timing, peer_timing = time_best_run(compute_cost, 0.2), time_best_run(compute_peer_cost, 0.2)
    difference = abs(timing.result.value - peer_timing.result)
    assert difference < 1e-9
    return {
        "case": case,
        "ketlearn us": 1e6 * timing.seconds,
        "peer": peer,
        "peer us": 1e6 * peer_timing.seconds,
        "speed-up": peer_timing.seconds / timing.seconds,
        "difference": difference,
    }


def bench_costs():
    """Squeezers, an interferometer and displacements near the identity; then a Kerr medium."""
    from scipy.linalg import fractional_matrix_power

    rng = np.random.default_rng(0)
    for m in (1, 8, 64):
        unitary = fractional_matrix_power(unitary_group.rvs(m, random_state=rng).reshape(m, m), 0.2 / m**0.5)
        alphas, *states = rng.normal(size=(2 * m + 1, 2 * m)).view(complex) * 0.3 / m**0.5
        circuit = unitary, rng.normal(size=m) * 0.2 / m**0.5, alphas
        for cost in ("tmss", "local", "coherent"):
            arguments = *circuit, cost, np.array(states)
            yield _compare_costs(
                f"{cost}, {m} mode(s)",
                "The Walrus",
                _prepare_ketlearn_cost(*arguments),
                _prepare_walrus_cost(*arguments),
            )
    for alpha in (1.0, 4.0):
        compute_cost = partial(unitary_cost, kerr(0.1), (), "coherent", states=[alpha])
        yield _compare_costs(
            f"Kerr, coherent, alpha {alpha:g}",
            "Piquasso",
            compute_cost,
            piquasso.prepare_kerr_cost(0.1, alpha, compute_cost().cutoff),
        )


def bench_compiling():
    cases = [("gaussian", "1", [squeeze(0.7), displace(0.8 - 0.5j)]), ("kerr", "1", kerr(0.5))]
    cases += [("interferometer", m, unitary_group.rvs(m, random_state=0)) for m in (4, 8, 16)]
    for ansatz, n_modes, target in cases:
        seconds, result = time_best_run(partial(compile_unitary, target, ansatz, random_state=0), 0.2)
        yield {
            "ansatz": ansatz,
            "modes": n_modes,
            "parameters": len(result.parameters),
            "seconds": seconds,
            "cost": result.cost,
        }
