"""Train an optical circuit to imitate a target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.photonic.ansatz import as_ansatz, build_circuit
from ketlearn.photonic.costs import add_shot_noise, check_shots_and_cutoff, compute_exact_cost
from ketlearn.photonic.fock import is_diagonal
from ketlearn.photonic.gates import Gate, as_gates, count_modes
from ketlearn.photonic.gaussian import is_gaussian
from ketlearn.photonic.probes import make_probe
from ketlearn.photonic.training import TrainingStage, estimate_noise_floor
from ketlearn.runtime.distributions import as_array, as_generator
from ketlearn.validation import check_count

_STAGE_SQUEEZINGS = (0.2, 0.5, 1.5)
_STAGE_ENERGY_FRACTIONS = (0.1, 0.4, 1.0)
_CONVERGED_COST = 1e-9
_EARLY_STAGE_TOLERANCE, _LAST_STAGE_TOLERANCE = 1e-7, 1e-13
"""Exact costs at which a stage stops."""


@dataclass(frozen=True)
class Compilation:
    """The best circuit that `compile_unitary` found.

    Attributes
    ----------
    parameters : ndarray of shape (n_parameters,)
        The trained parameters of the ansatz.
    cost : float
        The final cost, with the last stage's probe state. With shots, it is a fresh measurement.
    history : ndarray
        The best attempt's cost at its start, after each iteration with that stage's probe state, and at its end.
    gates : list of Gate
        The circuit with those parameters.
    converged : bool
        Whether the cost reached 1e-9 or, with shots, the level of their noise.
    exact_cost : float
        The value that `cost` estimates. Only a simulation knows it, and training with shots never sees it.
    leakage : float
        The fraction of the probe state's weight beyond the cutoff. It is 0 for Gaussian circuits.
    cutoff : int or None
        The Fock levels kept in each mode, or None for Gaussian circuits, which need no cutoff.
    evaluations : int
        Evaluations of the cost over all attempts. Each takes `shots` shots.
    """

    parameters: Floats
    cost: float
    history: Floats
    gates: list[Gate]
    converged: bool
    exact_cost: float
    leakage: float
    cutoff: int | None
    evaluations: int


def compile_unitary(
    target: Any,
    ansatz: Any,
    cost: str = "tmss",
    shots: int | None = None,
    random_state: Any = None,
    *,
    initial: Any = None,
    squeezing: float | Sequence[float] | None = None,
    energy: float = 1.0,
    states: Any = None,
    cutoff: int | None = None,
    attempts: int = 10,
) -> Compilation:
    """Train an optical circuit to imitate a target unitary (Volkoff et al., 2021).

    Parameters
    ----------
    target : Gate, list of Gate, or matrix
        The unitary to imitate. A unitary matrix is an interferometer or, with ansatz="kerr", one mode's gate in the
        Fock basis. Another real matrix is read as symplectic.
    ansatz : {"gaussian", "beamsplitter", "interferometer", "kerr", "phase"}, list of Gate, or callable
        The circuit to train. A list's values are all trained, starting from those given. A function takes an array
        of parameters to a circuit.
    cost : {"tmss", "local", "coherent"}, default="tmss"
        The global or the local cost on two-mode squeezed states, or the mean over coherent states.
    shots : int, optional
        Measurements for each evaluation of the cost. By default it is exact.
    random_state : int, Generator or RandomState, optional
        Seeds the starts, the coherent states and the shots.
    initial : array-like of shape (n_parameters,), optional
        The first attempt's parameters. It is required if `ansatz` is a function.
    squeezing : float or list of float, optional
        The squeezing of the probe state in each stage. By default 0.2, 0.5 and 1.5; the last is left out where it
        would need dense matrices in Fock space.
    energy : float, default=1.0
        The largest mean photon number of the random coherent states. Training starts with dimmer ones.
    states : array-like of shape (n_states, n_modes), optional
        Coherent amplitudes to use in place of random ones.
    cutoff : int, optional
        Fock levels in each mode, for non-Gaussian circuits. By default, enough to leak less than 1e-10.
    attempts : int, default=10
        Starts to try until one converges. Those after the first are random.

    Returns
    -------
    Compilation
        The trained circuit, its cost and the history of training.

    Examples
    --------
    >>> from ketlearn.photonic import kerr
    >>> result = compile_unitary(kerr(0.5), "kerr", random_state=0)
    >>> result.parameters.round(6), result.cost < 1e-8
    (array([0.5]), True)
    """
    check_shots_and_cutoff(shots, cutoff)
    rng = as_generator(random_state)
    target = as_gates(target, fock=isinstance(ansatz, str) and ansatz == "kerr")
    trainable = as_ansatz(ansatz, count_modes(target), initial, rng)
    circuit = build_circuit(trainable, trainable.initial)
    if squeezing is None:
        squeezing = (
            _STAGE_SQUEEZINGS if is_gaussian(target, circuit) or is_diagonal(target, circuit) else _STAGE_SQUEEZINGS[:2]
        )
    elif cost == "coherent":
        raise ValueError('squeezing does not apply to cost="coherent"; set energy instead.')
    n_modes = count_modes(target, circuit)
    probes = [make_probe(cost, n_modes, r, energy, states, rng) for r in as_array("squeezing", squeezing).flat]
    if cost == "coherent":
        probes = [
            probes[0]._replace(amplitudes=math.sqrt(fraction) * probes[0].amplitudes)
            for fraction in _STAGE_ENERGY_FRACTIONS
        ]
    stages = [TrainingStage(target, trainable, probe, cutoff) for probe in probes]
    target_cost = _CONVERGED_COST if shots is None else estimate_noise_floor(len(trainable.initial), shots)

    attempt_results: list[tuple[float, Floats, list[float]]] = []
    for attempt in range(check_count("attempts", attempts)):
        point = trainable.draw_initial_parameters(rng) if attempt else trainable.initial
        history = [stages[0].evaluate_cost(point, shots, rng)]
        for stage in stages:
            if shots is None:
                point = stage.minimize_exact_cost(
                    point, _LAST_STAGE_TOLERANCE if stage is stages[-1] else _EARLY_STAGE_TOLERANCE, history
                )
            else:
                point = stage.minimize_sampled_cost(point, shots, rng, history)
        attempt_results.append((stages[-1].evaluate_cost(point, shots, rng), point, history))
        if attempt_results[-1][0] <= target_cost:
            break
    best_cost, point, history = min(attempt_results, key=lambda result: result[0])
    gates = build_circuit(trainable, point)
    final_exact_cost, leakage, cutoff = compute_exact_cost(target, gates, probes[-1], cutoff)
    final_cost = final_exact_cost if shots is None else float(add_shot_noise(final_exact_cost, shots, rng))
    evaluations = 1 + sum(stage.evaluations for stage in stages)
    return Compilation(
        point,
        final_cost,
        np.array([*history, final_cost]),
        gates,
        best_cost <= target_cost,
        final_exact_cost,
        leakage,
        cutoff,
        evaluations,
    )
