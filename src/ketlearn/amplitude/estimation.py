"""Estimate an amplitude, with a confidence interval, by any of three algorithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import Statevector

from ketlearn.amplitude.canonical import AmplitudeOracle, PhaseEstimationPlan, check_resolvable, count_hoeffding_samples
from ketlearn.amplitude.grover import iterate_intervals, maximize_likelihood, measure_schedule
from ketlearn.arrays import Floats
from ketlearn.backends.model_api import compute_statevector
from ketlearn.runtime.distributions import as_array, as_generator, draw_key
from ketlearn.runtime.threads import call_interruptibly
from ketlearn.validation import check_choice, check_fraction, check_shots

_STATE_TYPES = QuantumCircuit, Statevector
_BLOCK_SIZE = 4096
"""The number of amplitudes in one compiled call. Ctrl-C is handled between calls."""
_INTERRUPTIBLE_BLOCK_SIZE = 256
_INTERVAL_TO_MIDPOINT_AND_BOUNDS = np.array([[0.5, 1, 0], [0.5, 0, 1]])
_DEFAULT_SHOTS, _MIN_LIKELIHOOD_SHOTS = 100, 50


@dataclass(frozen=True)
class Estimate:
    """An estimate with its confidence interval and its cost in oracle calls.

    Attributes
    ----------
    estimate : float or ndarray
        The estimated value, in the shape of the input.
    low, high : float or ndarray
        The ends of the confidence interval.
    oracle_calls : int or ndarray
        Calls of the state preparation or its inverse, for each value.
    classical_calls : int
        Samples that a classical mean needs for the same guarantee.
    """

    estimate: Any
    low: Any
    high: Any
    oracle_calls: Any
    classical_calls: int


def estimate_amplitude(
    problem: Any,
    epsilon: float = 0.01,
    delta: float = 0.05,
    method: str = "iterative",
    random_state: Any = None,
    *,
    objective_qubits: int | Sequence[int] | None = None,
    shots: int = _DEFAULT_SHOTS,
) -> Estimate:
    """Estimate the probability that all `objective_qubits` read 1, by quantum amplitude estimation. The error is at
    most `epsilon`, except with probability `delta`.

    Parameters
    ----------
    problem : float, array-like, QuantumCircuit, Statevector, or a list of circuits or states
        The probabilities themselves, or the states in which to measure them.
    epsilon : float, default=0.01
        The absolute error allowed.
    delta : float, default=0.05
        The probability of a larger error.
    method : {"iterative", "likelihood", "canonical"}, default="iterative"
        Iterative estimation (Grinko et al., 2021), maximum likelihood (Suzuki et al., 2020), or phase estimation
        (Brassard et al., 2002).
    random_state : int, Generator or RandomState, optional
        Seeds the measurements.
    objective_qubits : int or list of int, optional
        An outcome is good when all of these qubits read 1. By default, the state's last qubit.
    shots : int, default=100
        Runs of each circuit in the iterative and likelihood methods. The likelihood method needs at least 50.

    Returns
    -------
    Estimate
        The estimate, its interval and the oracle calls, each in the shape of `problem`.

    Examples
    --------
    >>> result = estimate_amplitude(0.3, epsilon=1e-3, random_state=0)
    >>> result.low < 0.3 < result.high, result.oracle_calls < result.classical_calls
    (True, True)
    """
    epsilon, delta = check_fraction("epsilon", epsilon), check_fraction("delta", delta)
    solve = _METHODS[check_choice("method", method, _METHODS)]
    shots = check_shots("shots", shots, _MIN_LIKELIHOOD_SHOTS if method == "likelihood" else 1)
    if method == "canonical" and shots != _DEFAULT_SHOTS:
        raise ValueError('shots does not apply to method="canonical", whose runs follow from delta.')
    check_resolvable(epsilon)
    amplitudes = _read_amplitudes(problem, objective_qubits)
    rng, flat_amplitudes = as_generator(random_state), amplitudes.ravel()
    angles, calls = np.empty((flat_amplitudes.size, 3)), np.empty(flat_amplitudes.size, np.int64)
    for start in range(0, flat_amplitudes.size, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        angles[block], calls[block] = solve(flat_amplitudes[block], epsilon, delta, shots, rng)
    fields = [*np.sin(np.pi * angles.T) ** 2, calls]
    estimate, low, high, oracle_calls = (
        field.reshape(amplitudes.shape) if amplitudes.ndim else field.item() for field in fields
    )
    return Estimate(estimate, low, high, oracle_calls, count_hoeffding_samples(epsilon, delta))


def _read_amplitudes(problem: Any, objective_qubits: Any) -> Floats:
    """Return the success probabilities of `problem`, as an array of values in [0, 1].

    Numbers are the probabilities themselves. For a circuit or state, or a list of them, each is the probability that
    all `objective_qubits` read 1.
    """
    if isinstance(problem, _STATE_TYPES):
        return np.array(_compute_success_probability(problem, objective_qubits))
    if isinstance(problem, list | tuple) and problem and all(isinstance(item, _STATE_TYPES) for item in problem):
        return np.array([_compute_success_probability(item, objective_qubits) for item in problem])
    if objective_qubits is not None:
        raise ValueError("objective_qubits applies to circuits, and this problem is not one.")
    amplitudes = as_array("The amplitude", problem)
    if (out_of_range := amplitudes[(amplitudes < -1e-12) | (amplitudes > 1 + 1e-12)]).size:
        raise ValueError(f"An amplitude is a probability in [0, 1], not {out_of_range[0]:g}.")
    return amplitudes.clip(0, 1)


def _compute_success_probability(problem: QuantumCircuit | Statevector, objective_qubits: Any) -> float:
    """Return the probability that all `objective_qubits` (by default the last qubit) of the state `problem` read 1."""
    n_qubits = problem.num_qubits
    if isinstance(problem, Statevector) and not (n_qubits and problem.is_valid()):
        raise ValueError("The Statevector must be a state of qubits, with norm 1.")
    qubits = [n_qubits - 1] if objective_qubits is None else np.atleast_1d(objective_qubits).tolist()
    if not qubits or not all(type(qubit) is int and 0 <= qubit < n_qubits for qubit in qubits):
        raise ValueError(f"objective_qubits must be among the qubits 0 to {n_qubits - 1}, not {objective_qubits!r}.")
    success_index = tuple(1 if qubit in qubits else slice(None) for qubit in reversed(range(n_qubits)))
    state = problem.data if isinstance(problem, Statevector) else compute_statevector(problem)
    success_amplitudes = state.reshape((2,) * n_qubits)[success_index]
    return min(float(np.vdot(success_amplitudes, success_amplitudes).real), 1.0)


# Each method returns (estimate, low, high) as angles in units of pi, and the calls made.
_AnglesAndCalls = tuple[Floats, NDArray[Any] | int]


def _compute_angles(amplitudes: Floats) -> Floats:
    """Return theta / pi for each amplitude sin^2(theta)."""
    return np.arcsin(np.sqrt(amplitudes)) / np.pi


def _estimate_canonically(
    amplitudes: Floats, epsilon: float, delta: float, shots: int, rng: np.random.Generator
) -> _AnglesAndCalls:
    """Estimate `amplitudes` by phase estimation, ignoring `shots`. Return (estimate, low, high) angles and oracle
    calls.
    """
    plan = PhaseEstimationPlan.from_tolerance(epsilon, delta)
    outcomes = AmplitudeOracle(rng).measure_outcomes(amplitudes, plan)
    return np.clip((outcomes[:, None] + [0, -1, 1]) / plan.size, 0, 0.5), plan.calls


def _estimate_iteratively(
    amplitudes: Floats, epsilon: float, delta: float, shots: int, rng: np.random.Generator
) -> _AnglesAndCalls:
    """Estimate `amplitudes` by iterative amplitude estimation. Return (estimate, low, high) angles and oracle calls."""
    rounds = max(1, math.floor(math.log2(math.pi / (4 * epsilon))) + 1)
    max_width = 2 * epsilon / math.pi
    tail_probability = delta / (2 * rounds)
    arguments = draw_key(rng), _compute_angles(amplitudes), max_width, tail_probability, shots
    is_long = len(amplitudes) * math.sqrt(shots / _DEFAULT_SHOTS) > _INTERRUPTIBLE_BLOCK_SIZE
    intervals, calls = call_interruptibly(iterate_intervals, *arguments, is_long=is_long)
    return intervals @ _INTERVAL_TO_MIDPOINT_AND_BOUNDS, calls


def _estimate_by_likelihood(
    amplitudes: Floats, epsilon: float, delta: float, shots: int, rng: np.random.Generator
) -> _AnglesAndCalls:
    """Estimate `amplitudes` by maximum likelihood. Return (estimate, low, high) angles and oracle calls."""
    # Chernoff's threshold. The chi-squared threshold undercovers when there are few good outcomes.
    threshold = math.log(2 / delta)
    schedule, max_deviation = [1], epsilon / math.sqrt(2 * threshold)
    while (deviation := 0.5 / math.sqrt(shots * sum(calls**2 for calls in schedule))) > max_deviation:
        schedule.append(2 ** len(schedule) + 1)
    calls_per_circuit = np.array(schedule)
    angles = _compute_angles(amplitudes)
    pending = np.arange(len(amplitudes))
    estimates = np.empty((len(angles), 3))
    rounds = np.zeros(len(angles), np.int64)
    frequency_sums = np.zeros((len(angles), len(schedule)))
    # At some amplitudes a second peak is nearly as likely. Repeat the circuits until the interval is within epsilon.
    while pending.size:
        rounds[pending] += 1
        round_count = rounds[pending[0]]
        frequency_sums[pending] += measure_schedule(draw_key(rng), angles[pending], calls_per_circuit, shots)
        resolution, margin = deviation / (4 * math.pi * math.sqrt(round_count)), threshold / (shots * round_count)
        frequencies, is_long = frequency_sums[pending] / round_count, len(pending) > _INTERRUPTIBLE_BLOCK_SIZE
        estimates[pending] = call_interruptibly(
            maximize_likelihood, calls_per_circuit, frequencies, resolution, margin, is_long=is_long
        )
        estimated_amplitudes = np.sin(np.pi * estimates[pending]) ** 2
        pending = pending[np.abs(estimated_amplitudes - estimated_amplitudes[:, :1]).max(axis=1) > epsilon]
    return estimates, rounds * (shots * sum(schedule))


_METHODS = {
    "iterative": _estimate_iteratively,
    "likelihood": _estimate_by_likelihood,
    "canonical": _estimate_canonically,
}
