"""Expectation values of strings with projectors, without their exponentially many Pauli strings."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import gen_batches

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.dispatch import dispatch_request
from ketlearn.backends.simulator.method_registry import select_method
from ketlearn.backends.simulator.methods.tensor_network.gates import build_readout_channels, select_light_cone_gates
from ketlearn.backends.simulator.requests import Expectations, States
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.cones import label_components
from ketlearn.circuits.program import Gate, Pauli, Program, SourceInstruction
from ketlearn.circuits.projectors import PROJECTORS, get_measurement_axes
from ketlearn.circuits.transfer import PAULI_LETTERS, make_channel_gate
from ketlearn.noise import ReadoutError
from ketlearn.noise.insertion import (
    combine_readout_errors,
    compute_survival_probability,
    has_only_global_noise,
    insert_noise,
)
from ketlearn.noise.validation import check_noise

# For each axis, the conjugated eigenvectors of the eigenvalues 1 and -1.
_BRAS = {"X": np.array([[1, 1], [1, -1]]) / 2**0.5, "Y": np.array([[1, -1j], [1, 1j]]) / 2**0.5, "Z": np.eye(2)}
# Up to this width, a state vector costs less than planning an alternative.
_MAX_UNPLANNED_QUBITS = 16
_MAX_CHUNK_AMPLITUDES = 1 << 21
# It changes no value, and selects the methods that simulate channels.
_MIXED_STATE_NOISE = (ReadoutError(0.0),)


def _get_letter_terms(letter: str) -> tuple[str, float, float]:
    """Return (axis, a, b) such that the one-qubit Pauli or projector named `letter` is a I + b (Pauli `axis`)."""
    if letter not in PROJECTORS:
        return letter, 0.0, 1.0
    axis, eigenvalue = PROJECTORS[letter]
    return axis, 0.5, eigenvalue / 2


def _build_channel_request(batch: CircuitBatch, gates: Sequence[Gate], letters: dict[int, str]) -> Expectations:
    """Return a request for one Z string whose expectation value equals that of `letters` after `gates`.

    `letters` maps each qubit to a Pauli or projector letter. A final channel on each qubit maps the expectation value
    of its letter to that of Z. `batch` supplies the rows and weights.
    """
    gates = list(gates)
    for qubit, letter in letters.items():
        axis, identity_coefficient, axis_coefficient = _get_letter_terms(letter)
        transfer = np.diag([1.0, 0, 0, 0])
        transfer[3, [0, PAULI_LETTERS.index(axis)]] = identity_coefficient, axis_coefficient
        gates.append(make_channel_gate((qubit,), transfer))
    program = replace(batch.program, gates=tuple(gates), sources=(SourceInstruction("kraus", (), len(gates)),))
    return Expectations(batch._replace(program=program), (Pauli(tuple(letters), "Z" * len(letters)),))


def _restrict_program(program: Program, gates: Sequence[Gate], qubits: Sequence[int]) -> Program:
    """Return `program` with only those of `gates` that act on `qubits`, which are renumbered from 0."""
    indices = {qubit: index for index, qubit in enumerate(qubits)}
    local_gates = tuple(
        gate.with_qubits(indices[qubit] for qubit in gate.qubits) for gate in gates if gate.qubits[0] in indices
    )
    return replace(program, n_qubits=len(qubits), gates=local_gates, sources=())


def _project_states(context: SimulationContext, batch: CircuitBatch, letters: Sequence[str]) -> Floats:
    """Return the expectation value of a product of one-qubit operators on each row of `batch`, from state vectors.

    `letters` names each qubit's operator: a Pauli matrix, or a projector on an eigenstate of one.
    """
    values = np.empty(len(batch.rows))
    for row_slice in gen_batches(len(values), max(1, _MAX_CHUNK_AMPLITUDES >> batch.n_qubits)):
        rows = batch.rows[row_slice]
        amplitudes = dispatch_request(States(batch._replace(rows=rows)), context)
        eigenvalues: NDArray[Any] = np.ones(1)
        for qubit, letter in reversed(list(enumerate(letters))):
            if letter == "I":
                eigenvalues = eigenvalues.repeat(2)
                continue
            if letter in PROJECTORS:
                axis, eigenvalue = PROJECTORS[letter]
                bras = _BRAS[axis][[int(eigenvalue < 0)]]
            else:
                bras, eigenvalues = _BRAS[letter], np.kron(eigenvalues, [1, -1])
            pairs = amplitudes.reshape(-1, 2, 1 << qubit)
            amplitudes = bras[:, :1] * pairs[:, :1] + bras[:, 1:] * pairs[:, 1:]
        values[row_slice] = np.abs(amplitudes.reshape(len(rows), -1)) ** 2 @ eigenvalues
    return values


def _prefers_states(context: SimulationContext, batch: CircuitBatch, letters: Sequence[str]) -> bool:
    """Return whether state vectors should compute the expectation value of the operator `letters` on `batch`.

    `letters` names a Pauli matrix or projector for each qubit. The alternative is a mixed-state simulation with a final
    channel on each measured qubit. State vectors are chosen for a narrow circuit or one with an evolution gate, and
    otherwise if they fit in memory and are estimated to be faster.
    """
    if batch.n_qubits <= _MAX_UNPLANNED_QUBITS or batch.program.has_evolution:
        return True
    if 48 << batch.n_qubits > context.memory_limit_bytes:
        return False
    measured = {qubit: letter for qubit, letter in enumerate(letters) if letter != "I"}
    request = _build_channel_request(batch, batch.program.gates, measured)
    channel_estimates = select_method(request, context._replace(noise=_MIXED_STATE_NOISE)).estimates.values()
    state_estimates = select_method(States(batch._replace(rows=batch.rows[:1])), context).estimates.values()
    state_seconds = len(batch.rows) * min((estimate.seconds for estimate in state_estimates), default=np.inf)
    return state_seconds < min((estimate.seconds for estimate in channel_estimates), default=np.inf)


def _compute_pure_values(context: SimulationContext, batch: CircuitBatch, pauli: Pauli) -> Floats:
    """Return each row's noiseless expectation value of `pauli`, a string of Pauli matrices and projectors.

    The value is a product over the connected components of the string's light cone in the circuit of `batch`.
    """
    gates = select_light_cone_gates(
        batch.program.gates, [Pauli(pauli.qubits, get_measurement_axes(pauli))], is_mixed=False
    )
    labels = np.array(label_components((gate.qubits for gate in gates), batch.n_qubits))
    remaining, values = dict(zip(*pauli, strict=True)), np.ones(len(batch.rows))
    for label in np.unique(labels[list(pauli.qubits)]):
        qubits = np.flatnonzero(labels == label).tolist()
        component = batch._replace(program=_restrict_program(batch.program, gates, qubits))
        letters = [remaining.get(qubit, "I") for qubit in qubits]
        if _prefers_states(context, component, letters):
            values *= _project_states(context, component, letters)
            remaining = {qubit: letter for qubit, letter in remaining.items() if labels[qubit] != label}
    if remaining:
        values *= dispatch_request(
            _build_channel_request(batch, gates, remaining), context._replace(noise=_MIXED_STATE_NOISE)
        )[:, 0]
    return values


def _compute_exact_values(context: SimulationContext, batch: CircuitBatch, pauli: Pauli) -> Floats:
    """Return each row's expectation value of `pauli`, which may have projectors, under `context.noise`."""
    if has_only_global_noise(context.noise):
        values = _compute_pure_values(context._replace(noise=()), batch, pauli)
    else:
        check_noise(context.noise, [batch.program])
        noisy = batch._replace(program=insert_noise(batch.program, context.noise))
        gates = (*noisy.program.gates, *build_readout_channels(context.noise, batch.n_qubits))
        request = _build_channel_request(noisy, gates, dict(zip(*pauli, strict=True)))
        values = dispatch_request(request, context._replace(noise=_MIXED_STATE_NOISE))[:, 0]
    terms = zip(pauli.qubits, map(_get_letter_terms, pauli.axes), strict=True)
    depolarized_value = prod(a + b * combine_readout_errors(context.noise, qubit)[0] for qubit, (_, a, b) in terms)
    return (
        compute_survival_probability(context.noise) * values
        + (1 - compute_survival_probability(context.noise)) * depolarized_value
    )


def compute_projector_expectations(context: SimulationContext, batch: CircuitBatch, paulis: Sequence[Pauli]) -> Floats:
    """Return the (rows, strings) expectation values of `paulis`, which may contain projectors, on `batch`.

    With `context.shots`, each string is sampled separately.
    """
    random, values = np.random.default_rng(context.seed), np.empty((len(batch.rows), len(paulis)))
    for index, pauli in enumerate(paulis):
        exact_values = values[:, index] = _compute_exact_values(context, batch, pauli)
        if context.shots:  # A shot gives 0 unless every projector is satisfied, and then the sign of the Pauli letters.
            letters = {qubit: letter for qubit, letter in zip(*pauli, strict=True) if letter in PROJECTORS}
            projector = Pauli(tuple(letters), "".join(letters.values()))
            probabilities = exact_values if projector == pauli else _compute_exact_values(context, batch, projector)
            nonzero_counts = random.binomial(context.shots, probabilities.clip(0, 1))
            signs = np.divide(
                exact_values, probabilities, out=np.zeros_like(exact_values), where=probabilities > 0
            ).clip(-1, 1)
            values[:, index] = (2 * random.binomial(nonzero_counts, (1 + signs) / 2) - nonzero_counts) / context.shots
    return values
