"""Processes with a wide unitary or an evolution, such as an Ising step, on density matrices."""

from functools import cached_property

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.methods.density.dense_tape import (
    MAX_HEISENBERG_QUBITS,
    estimate_step_seconds,
    write_dense_tape,
)
from ketlearn.backends.simulator.methods.density.processes import EXPECTATION, Process
from ketlearn.circuits.transfer import from_pauli_vectors, to_pauli_vectors
from ketlearn.engine.density.dense import run_dense_steps
from ketlearn.engine.evolution.chebyshev import check_phase
from ketlearn.engine.evolution.hermitian import decode_hermitian, encode_hermitian
from ketlearn.engine.evolution.pauli_sums import pack_states, unpack_states
from ketlearn.engine.evolution.tables import PackedTables, TableWriter
from ketlearn.runtime.simd import pad_to_lanes
from ketlearn.runtime.threads import call_with_stop_flag

_MIN_PURE_PURITY = 1 - 1e-13
# A call that may take longer than this runs on a thread, so that Ctrl-C can interrupt it.
LONG_SECONDS = 0.05


def is_dense(process: Process) -> bool:
    """Return whether the gate sequence `process` has a wide unitary or an evolution, and so needs the dense engine."""
    return any(gate.name in ("unitary", "evolution") for gate in process.gates)


def estimate_dense_bytes(process: Process) -> tuple[int, int]:
    """Return the bytes of the tables that encode the gates of `process`, and the additional bytes for each input
    sequence.
    """
    n_unitaries = sum(gate.name == "unitary" for gate in process.gates)
    generators = {gate.generator for gate in process.gates if gate.generator}
    n_matrices = 32 * n_unitaries + 48 * len(generators)
    reads = [gate for gate in process.gates if gate.name == EXPECTATION]
    n_repeated = (
        len(reads) if process.n_qubits <= MAX_HEISENBERG_QUBITS else len(set(reads)) * (len(set(reads)) < len(reads))
    )
    return (8 * n_repeated + n_matrices) * 4**process.n_qubits, 96 * 4**process.n_qubits


class DenseProcess:
    """Runs `process`, a sequence of gates and channels, on dense matrices, and converts states from and to the Pauli
    basis.
    """

    def __init__(self, process: Process) -> None:
        self.process, self.size = process, 1 << process.n_qubits
        self._tapes: dict[bool, tuple[PackedTables, int]] = {}

    @cached_property
    def seconds(self) -> float:
        """The estimated seconds to apply all the gates once, which is one time step of one input sequence."""
        return estimate_step_seconds(self.process)

    def to_engine_states(self, vectors: Floats) -> tuple[Floats, bool]:
        """Convert the Pauli `vectors` to the dense engine's layout. Return the states, and whether they are state
        vectors.
        """
        matrices, gates = from_pauli_vectors(vectors), self.process.gates
        is_closed = all(gate.name == EXPECTATION or (gate.generator and not gate.generator.jumps) for gate in gates)
        if is_closed and min(np.vdot(matrix, matrix).real for matrix in matrices) > _MIN_PURE_PURITY:
            columns = np.array([matrix[:, matrix.diagonal().real.argmax()] for matrix in matrices])
            columns /= np.linalg.norm(columns, axis=1, keepdims=True)
            return pack_states(columns.real, columns.imag), True
        states = np.zeros((len(vectors), pad_to_lanes(self.size**2)))
        states[:, : self.size**2] = encode_hermitian(matrices).reshape(len(vectors), -1)
        return states, False

    def to_pauli_vectors(self, states: Floats, is_pure: bool) -> Floats:
        """Return the dense engine's `states`, which are state vectors if `is_pure`, as density matrices in the Pauli
        basis.
        """
        if is_pure:
            amplitudes = unpack_states(states, self.size)
            return to_pauli_vectors(amplitudes[:, :, None] * amplitudes[:, None].conj()).real
        return to_pauli_vectors(decode_hermitian(states[:, : self.size**2].reshape(-1, self.size, self.size))).real

    def advance_states(self, vectors: Floats, signals: Floats) -> tuple[Floats, Floats]:
        """Apply the gates once for each time step, starting from `vectors`, which are density matrices in the Pauli
        basis. `signals` has the values on which the gate angles depend, with shape (sequences, steps, signals).

        Return the (sequences, steps, values) expectation values and the final Pauli vectors.
        """
        states, is_pure = self.to_engine_states(vectors)
        out = np.empty((*signals.shape[:2], self.process.n_expectations))
        if is_pure not in self._tapes:
            writer = TableWriter()
            tape = write_dense_tape(writer, self.process, is_pure)
            self._tapes[is_pure] = writer.pack_tables(), tape
        seconds = self.seconds * np.abs(signals).max(axis=2, initial=1).sum()
        arguments = *self._tapes[is_pure], self.size, states, np.ascontiguousarray(signals), out
        check_phase(call_with_stop_flag(run_dense_steps, *arguments, is_long=seconds > LONG_SECONDS))
        return out, self.to_pauli_vectors(states, is_pure)
