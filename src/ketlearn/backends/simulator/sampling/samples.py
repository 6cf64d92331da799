"""Sample measured bits from the outcome distribution of each connected group of qubits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from ketlearn.arrays import Floats, Integers, Mask
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import (
    MethodEstimate,
    SimulationResult,
    UnsupportedRequestError,
    cache_plan,
)
from ketlearn.backends.simulator.requests import Expectations, Samples, States
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.cones import group_connected_gates, label_components
from ketlearn.circuits.outcomes import MAX_OUTCOME_QUBITS, build_outcome_observables
from ketlearn.circuits.program import Program
from ketlearn.noise import Noise
from ketlearn.noise.insertion import (
    combine_readout_errors,
    compute_survival_probability,
    has_only_global_noise,
    insert_noise,
)
from ketlearn.runtime.jit import jit_entry_point
from ketlearn.runtime.sampling import Keys, derive_row_keys, draw_uniform

# Groups are merged up to this width. Below it, a separate draw costs more than the larger state.
_PACKED_QUBITS = 6
_MAX_CHUNK_AMPLITUDES = 1 << 22
# The measured time for one bit of one shot.
_BIT_SECONDS = 2e-9


class _QubitGroup(NamedTuple):
    """Qubits that are sampled jointly, and how to compute their outcome distribution."""

    qubits: Sequence[int]
    estimate_batch: Callable[[CircuitBatch], Any]
    compute_probabilities: Callable[[Any], Floats]
    """Takes the values that the estimate's function returns."""


@jit_entry_point
def _draw_bits(probabilities: Floats, keys: Keys, qubits: Integers, bits: Mask) -> None:
    """Fill `qubits` in the (rows, shots, qubits) `bits`, by bisecting each row's cumulative `probabilities`.

    `keys` holds each row's random stream.
    """
    cumulative = np.empty(probabilities.shape[1])
    for row in range(len(keys)):
        total = 0.0
        for outcome in range(len(cumulative)):
            cumulative[outcome] = total
            total += max(probabilities[row, outcome], 0.0)
        for shot in range(bits.shape[1]):
            target, outcome_index = draw_uniform(keys[row], shot) * total, 0
            for bit in range(len(qubits) - 1, -1, -1):
                is_set = cumulative[outcome_index + (1 << bit)] <= target
                outcome_index += is_set << bit
                bits[row, shot, qubits[bit]] = is_set


def _estimate_group_sampling(
    request: Samples, context: SimulationContext, groups: Sequence[_QubitGroup]
) -> MethodEstimate:
    """Return the cost estimate for sampling the bit strings of `request`, one independent group of qubits at a time.

    Each of `groups` has its qubits and computes their outcome distribution. The rows are processed in chunks.
    """
    batch, n_rows = request.batch, len(request.batch.rows)
    width = max((len(group.qubits) for group in groups), default=0)
    chunk_size = min(n_rows, max(1, _MAX_CHUNK_AMPLITUDES >> width))
    first_estimates = [group.estimate_batch(batch._replace(rows=batch.rows[:chunk_size])) for group in groups]

    def sample_bits() -> SimulationResult:
        bits = np.zeros((n_rows, request.shots, batch.n_qubits), bool)
        for index, (group, first_estimate) in enumerate(zip(groups, first_estimates, strict=True)):
            keys = derive_row_keys(context.seed, index * n_rows, n_rows)
            for rows in gen_batches(n_rows, chunk_size) if chunk_size < n_rows else [slice(0, n_rows)]:
                estimate = group.estimate_batch(batch._replace(rows=batch.rows[rows])) if rows.start else first_estimate
                probabilities = group.compute_probabilities(estimate.execute().values)
                _draw_bits(probabilities, keys[rows], np.array(group.qubits), bits[rows])
        return SimulationResult(bits)

    n_bits = n_rows * request.shots * batch.n_qubits
    seconds = sum(estimate.seconds for estimate in first_estimates) * n_rows / chunk_size + _BIT_SECONDS * n_bits
    memory = max((estimate.memory for estimate in first_estimates), default=0) + (24 * chunk_size << width) + n_bits
    return MethodEstimate(seconds, memory, sample_bits, f"{width} connected qubits")


@cache_plan
def _split_into_groups(program: Program) -> list[tuple[list[int], Program]]:
    """Return (qubits, program on only those qubits) for each connected group of `program`.

    A qubit with no gate is in none.
    """
    groups = []
    for gates, qubits in group_connected_gates(program.gates, program.n_qubits, _PACKED_QUBITS):
        local_indices = {qubit: index for index, qubit in enumerate(qubits)}
        local_gates = tuple(gate._replace(qubits=tuple(map(local_indices.__getitem__, gate.qubits))) for gate in gates)
        groups.append((qubits, replace(program, n_qubits=len(qubits), gates=local_gates, sources=())))
    return groups


def compute_born_probabilities(states: Any) -> Floats:
    """Return the squared modulus of each amplitude of `states`, in double precision."""
    return np.asarray(np.square(states.real) + np.square(states.imag), float)


def estimate_sampling_from_states(
    estimate_states: Callable[[States, SimulationContext], MethodEstimate], request: Samples, context: SimulationContext
) -> MethodEstimate:
    """Return the cost estimate for sampling the bit strings of `request` from state vectors.

    `estimate_states` is a simulation method's function that estimates, and can execute, a `States` request.
    """

    def estimate_group(program: Program, batch: CircuitBatch) -> MethodEstimate:
        return estimate_states(States(batch._replace(program=program)), context)

    groups = _split_into_groups(request.batch.program)
    return _estimate_group_sampling(
        request,
        context,
        [
            _QubitGroup(qubits, partial(estimate_group, group_program), compute_born_probabilities)
            for qubits, group_program in groups
        ],
    )


def estimate_sampling_from_expectations(
    estimate_expectations: Callable[..., Any], request: Samples, context: SimulationContext, max_seconds: float
) -> MethodEstimate | None:
    """Return the cost estimate for sampling the bit strings of `request` from noisy expectation values.

    Each connected group of qubits gets its outcome distribution from the expectation values of all its Pauli Z strings,
    which a simulation method's `estimate_expectations` supplies within `max_seconds`. Return None if `context` has no
    local noise. Raise `UnsupportedRequestError` if a group has more than MAX_OUTCOME_QUBITS qubits.
    """
    if has_only_global_noise(context.noise):
        return None

    def estimate_group(qubits: tuple[int, ...], batch: CircuitBatch) -> MethodEstimate:
        return estimate_expectations(
            Expectations(batch, build_outcome_observables(qubits).paulis), context, max_seconds
        )

    noisy = insert_noise(request.batch.program, context.noise)  # Crosstalk links more qubits.
    labels = np.array(label_components((gate.qubits for gate in noisy.gates), noisy.n_qubits))
    groups = [tuple(np.flatnonzero(labels == label).tolist()) for label in np.unique(labels)]
    if (width := max(map(len, groups))) > MAX_OUTCOME_QUBITS:
        raise UnsupportedRequestError(
            f"samples at most {MAX_OUTCOME_QUBITS} connected qubits, and here there are {width}"
        )
    return _estimate_group_sampling(
        request,
        context,
        [
            _QubitGroup(group, partial(estimate_group, group), build_outcome_observables(group).combine_expectations)
            for group in groups
        ],
    )


def depolarize_bits(bits: Mask, noises: Sequence[Noise], seed: int) -> None:
    """Apply the global depolarizing noise in `noises` to the (rows, shots, qubits) `bits`, in place.

    Each depolarized shot gets uniformly random bits, with readout errors.
    """
    if (survival_probability := compute_survival_probability(noises)) < 1:
        random = np.random.default_rng([seed, 1])
        is_depolarized = random.random(bits.shape[:2]) >= survival_probability
        for qubit in range(bits.shape[2]):
            bits[is_depolarized, qubit] = (
                random.random(is_depolarized.sum()) < (1 - combine_readout_errors(noises, qubit)[0]) / 2
            )
