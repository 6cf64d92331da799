"""An immutable, hashable circuit: Pauli rotations and constant gates, in source order."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import neg
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlearn.circuits.angles import Angle, AngleTable

# Every Program starts with these angles, so that fixed gates can be rewritten as rotations.
STANDARD_ANGLES = tuple(map(Angle.from_constant, (math.pi, math.pi / 2, -math.pi / 2)))
HALF_TURN, QUARTER_TURN, BACK_QUARTER_TURN = range(3)
ANY_AXIS = "*"
DELAY_NAMES = ("delay", "delay_seconds")
"""In a device's circuits, a delay in units of the device's dt, and one in seconds."""
FIXED_GATES = {
    "h": (np.array([[1, 1], [1, -1]], complex) / 2**0.5).tobytes(),
    "cx": np.eye(4, dtype=complex)[[0, 3, 2, 1]].tobytes(),
    "cz": np.diag([1, 1, 1, -1 + 0j]).tobytes(),
}


def decode_square_matrix(data: bytes, dtype: Any = float) -> NDArray[Any]:
    """Return the square matrix whose row-major entries of type `dtype` are stored in `data`."""
    flat = np.frombuffer(data, dtype)
    return flat.reshape(round(len(flat) ** 0.5), -1)


Terms = tuple[tuple[str, complex], ...]
"""An operator, as `SparsePauliOp.to_list` gives it."""


class Generator(NamedTuple):
    """The right-hand side of a Lindblad equation, with the Hamiltonian `fixed + sum(input[k] * drives[k])`."""

    fixed: Terms
    drives: tuple[Terms, ...] = ()
    jumps: tuple[Terms, ...] = ()


def _format_generator(generator: Generator) -> str:
    """Return the text that identifies `generator` in a circuit's hash. It is frozen: editing it changes
    seeded results.
    """
    return "Generator(fixed={!r}, drives={!r}, jumps={!r})".format(*generator)


class Preparation(NamedTuple):
    """The `StatePreparation` that a gate was synthesised from.

    Qiskit's synthesis is discontinuous in the amplitudes, so a job journal compares them instead of the gates' angles.
    """

    start: int
    """The index of its first gate when it was lowered, which tells the preparations of one circuit apart."""
    amplitudes: bytes
    is_inverse: bool
    qubit_indices: tuple[int, ...]
    """The indices of the gate's qubits among those of the instruction."""


class Gate(NamedTuple):
    """One operation of a program, a noisy process, or a device's measurement circuit."""

    name: str
    """In a Program, one of "rotation", "h", "cx", "cz", "unitary" and "evolution"; after fusion, "fused" too;
    under noise, "channel". In a device's circuits, Qiskit's name."""
    qubits: tuple[int, ...]
    axes: str = ""
    """For each qubit, a Pauli that the gate commutes with, or ANY_AXIS. A rotation's axes are its generator."""
    slot: int = -1
    """A rotation's index in `Program.expressions`, a unitary's in `Program.unitaries`, or a measurement's bit."""
    parts: tuple[Gate, ...] = ()
    """The one-qubit gates that a fused gate multiplies, earliest first."""
    transfer: bytes = b""
    """A channel's row-major real matrix in the Pauli basis."""
    angles: tuple[Angle, ...] = ()
    """A rotation has one, and a device's native gate may have several."""
    unitary: bytes = b""
    """The row-major complex matrix of a "unitary". Its first qubit is the lowest bit of an index."""
    generator: Generator | None = None
    """The generator of an "evolution" gate, whose one angle is the time."""
    preparation: Preparation | None = None

    @property
    def is_diagonal(self) -> bool:
        """Whether the gate commutes with Z on each of its qubits."""
        return not self.axes.strip("Z")

    @property
    def matrix(self) -> bytes:
        """The matrix bytes of a "unitary" or of a gate in `FIXED_GATES`. Empty for any other gate."""
        return FIXED_GATES.get(self.name, self.unitary)

    def with_qubits(self, qubits: Iterable[int]) -> Gate:
        """Return a copy of this gate that acts on `qubits`."""
        # Planning calls this in its inner loop, and `_replace` is slower.
        return tuple.__new__(Gate, (self.name, tuple(qubits)) + self[2:])  # noqa: RUF005

    def adjoint(self) -> Gate:
        """Return the gate's inverse or, for a channel, its adjoint map on observables.

        A new gate has `slot` -1, until `Program.with_gates` adds its angle or matrix to the program's tables.
        """
        if self.preparation:
            inverse = self.preparation._replace(is_inverse=not self.preparation.is_inverse)
            return self._replace(preparation=None).adjoint()._replace(preparation=inverse)
        is_self_adjoint = not (self.parts or self.transfer or self.angles or self.unitary or self.generator)
        if is_self_adjoint or self.name in DELAY_NAMES:
            return self
        parts = tuple(invert_gates(self.parts)) if self.parts else ()
        angles = tuple(map(neg, self.angles))
        transfer = decode_square_matrix(self.transfer).T.tobytes() if self.transfer else b""
        unitary = decode_square_matrix(self.unitary, complex).conj().T.tobytes() if self.unitary else b""
        return Gate(self.name, self.qubits, self.axes, -1, parts, transfer, angles, unitary, self.generator)


def invert_gates(gates: Sequence[Gate]) -> list[Gate]:
    """Return the adjoints of `gates` in reverse order. With channels, this is the Heisenberg-picture circuit."""
    return [gate.adjoint() for gate in reversed(gates)]


class Duration(NamedTuple):
    """The length of a delay."""

    value: float | None
    """None if it is symbolic."""
    unit: str
    """Either "dt" or "s"."""


class SourceInstruction(NamedTuple):
    """An instruction of the user's circuit. The gates that it was lowered to stop before gate index `end`."""

    name: str
    qubits: tuple[int, ...]
    end: int
    parts: tuple[SourceInstruction, ...] = ()
    """The instructions inside a composite gate. Noise is applied after each of them."""
    duration: Duration | None = None
    """Set for a delay only."""


class Pauli(NamedTuple):
    """A Pauli string, as the qubits that it acts on and a letter for each."""

    qubits: tuple[int, ...]
    axes: str


@dataclass(frozen=True)
class Program:
    """A compiled circuit: the gate list that backends run, up to global phase. Equal programs share cached execution
    plans.
    """

    n_qubits: int
    n_inputs: int
    n_weights: int
    gates: tuple[Gate, ...]
    expressions: tuple[Angle, ...]
    unitaries: tuple[bytes, ...]
    """The gates' distinct angles and matrices, so that each is evaluated or stored once."""
    sources: tuple[SourceInstruction, ...]
    in_gates: Callable[[], Program] | None = field(default=None, compare=False, repr=False)
    """If set, returns an equivalent program whose evolution gates are decomposed exactly into rotations."""
    has_initial_state: bool = False
    """If True, each row is an initial state, with two floats per amplitude. Only the state-vector method runs it."""

    def __hash__(self) -> int:
        return self.digest

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached angle table, whose closures cannot be pickled. It is rebuilt on first use."""
        return {name: value for name, value in vars(self).items() if name != "angles"}

    @cached_property
    def digest(self) -> int:
        """A 64-bit hash of the circuit, which is the same in every process."""
        hasher = hashlib.blake2b(b"".join(self.unitaries), digest_size=8)
        hasher.update(f"{self.n_qubits} {self.n_inputs} {' '.join(map(str, self.expressions))}".encode())
        hasher.update("".join(f"{gate.qubits}{gate.axes}{gate.slot}" for gate in self.gates).encode())
        hasher.update(b"".join(gate.transfer for gate in self.gates))
        hasher.update("".join(_format_generator(gate.generator) for gate in self.gates if gate.generator).encode())
        if self.has_initial_state:
            hasher.update(b"given")
        return int.from_bytes(hasher.digest())

    @cached_property
    def has_evolution(self) -> bool:
        """Whether any gate is an undecomposed "evolution" gate."""
        return any(gate.generator for gate in self.gates)

    def require_gates(self, operation_name: str) -> None:
        """Raise ValueError, naming `operation_name`, if this compiled circuit has an undecomposed Hamiltonian or
        Lindblad evolution, or starts from given amplitudes.
        """
        if self.has_initial_state:
            raise ValueError(f"{operation_name} needs gates, and this circuit starts from given amplitudes.")
        if any(gate.generator and gate.generator.jumps for gate in self.gates):
            raise ValueError(
                f"{operation_name} cannot run Lindblad jumps. Use a Simulator, or noise=BuiltDamping(...) instead."
            )
        if self.has_evolution:
            raise ValueError(
                f"{operation_name} needs gates, and this evolution has no exact circuit. For a product formula, call "
                "decompose() on a circuit that holds a PauliEvolutionGate, or set trotter_steps on a "
                "HamiltonianReservoir."
            )

    @cached_property
    def angles(self) -> AngleTable:
        """The `AngleTable` that evaluates the gate angles `expressions` on rows of input values."""
        return _build_angle_table(self.expressions, self.n_inputs)

    def with_gates(self, gates: Iterable[Gate], sources: Iterable[SourceInstruction]) -> Program:
        """Return a copy of this program with `gates`, and with `sources` as the instructions that they came from.

        A gate's `slot` is the index of its angle in `expressions`, or of its matrix in `unitaries`. Where it is
        negative, the angle or matrix is appended to that table and the slot is set.
        """
        expressions, unitaries = list(self.expressions), list(self.unitaries)
        slots: dict[Angle | bytes, int] = {}

        def assign_slot(gate: Gate) -> Gate:
            table: list[Any] = expressions if gate.angles else unitaries
            entry = gate.angles[0] if gate.angles else gate.unitary
            if entry not in slots:
                slots[entry] = len(table)
                table.append(entry)
            return gate._replace(slot=slots[entry])

        new_gates = tuple(
            [assign_slot(gate) if gate.slot < 0 and (gate.angles or gate.unitary) else gate for gate in gates]
        )
        return replace(
            self, gates=new_gates, expressions=tuple(expressions), unitaries=tuple(unitaries), sources=tuple(sources)
        )


_build_angle_table = lru_cache(maxsize=16)(AngleTable)
