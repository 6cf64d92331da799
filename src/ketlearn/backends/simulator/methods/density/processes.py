"""Linear maps on a few qubits in the Pauli basis: what the mixed-state engine runs.

A process contains rotations, channels, wide unitaries, evolutions, and two extra types of `Gate`. DEPOLARIZE mixes
the full state, and its `transfer` is the survival probability. EXPECTATION reads the Pauli string in its `axes`, and
its `transfer` is the (offset, scale) of each qubit's readout.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.circuits.angles import Angle
from ketlearn.circuits.program import ANY_AXIS, Gate, Pauli, decode_square_matrix
from ketlearn.circuits.transfer import PAULI_LETTERS, compute_kraus_transfer
from ketlearn.noise import Noise
from ketlearn.noise.insertion import combine_readout_errors

DEPOLARIZE, EXPECTATION = "depolarize", "expectation"
# A wider unitary is cheaper as U rho U^dagger than as a transfer matrix.
MAX_TRANSFER_QUBITS = 3


class Process(NamedTuple):
    """A sequence of `gates` on `n_qubits` qubits, which may include channels and gates that read expectation values."""

    n_qubits: int
    gates: tuple[Gate, ...]

    @property
    def n_expectations(self) -> int:
        """The number of EXPECTATION gates, each of which outputs one expectation value."""
        return sum(gate.name == EXPECTATION for gate in self.gates)


def make_ground_vector(n_qubits: int) -> Floats:
    """Return the density matrix of |0...0> on `n_qubits` qubits, as its 4**n_qubits coefficients in the Pauli basis."""
    return reduce(np.multiply.outer, [np.array([1.0, 0, 0, 1])] * n_qubits).ravel()


@lru_cache(maxsize=256)
def _compute_unitary_transfer(unitary: bytes) -> bytes:
    """Return the bytes of the Pauli transfer matrix of the complex square matrix whose bytes are `unitary`."""
    return compute_kraus_transfer([decode_square_matrix(unitary, complex)]).tobytes()


def to_process_gate(gate: Gate, angles: Sequence[Angle]) -> Gate:
    """Convert a program's `gate` to the density-matrix engine's form, which holds `angles[gate.slot]` instead of that
    index.

    Without the index, equivalent gate sequences compare equal. A fixed gate on at most `MAX_TRANSFER_QUBITS` qubits
    becomes a channel.
    """
    if gate.name == "channel":
        return gate
    if gate.name == "rotation":
        return Gate("rotation", gate.qubits, gate.axes, angles=(angles[gate.slot],))
    if gate.generator:
        return gate._replace(slot=-1, angles=(angles[gate.slot],))
    if len(gate.qubits) > MAX_TRANSFER_QUBITS:
        return gate._replace(slot=-1)
    return Gate("channel", gate.qubits, ANY_AXIS * len(gate.qubits), transfer=_compute_unitary_transfer(gate.matrix))


def build_process(gates: Iterable[Gate], qubits: Iterable[int]) -> Process:
    """Return a `Process` (a gate sequence with its qubit count) of `gates`, with `qubits` renumbered from 0 in
    ascending order.
    """
    local_indices = {qubit: position for position, qubit in enumerate(sorted(qubits))}
    return Process(
        len(local_indices), tuple([gate.with_qubits([local_indices[qubit] for qubit in gate.qubits]) for gate in gates])
    )


def make_expectation_gate(pauli: Pauli, noises: Sequence[Noise]) -> Gate:
    """Return the gate that reads the expectation value of `pauli`, under the readout errors in `noises`."""
    errors = np.array([combine_readout_errors(noises, qubit) for qubit in pauli.qubits])
    return Gate(EXPECTATION, *pauli, transfer=errors.tobytes())


def list_expectation_terms(gate: Gate) -> list[tuple[int, float]]:
    """Return the observable of the EXPECTATION `gate` as (index of a Pauli string on its qubits, coefficient) pairs.

    Readout errors add strings on fewer qubits.
    """
    terms = [(0, 1.0)]
    errors = np.frombuffer(gate.transfer).reshape(-1, 2).tolist()
    for position, (axis, (offset, scale)) in enumerate(zip(gate.axes, errors, strict=True)):
        scaled_terms = [(index + (PAULI_LETTERS.index(axis) << 2 * position), value * scale) for index, value in terms]
        terms = scaled_terms + [(index, value * offset) for index, value in terms if offset]
    return terms
