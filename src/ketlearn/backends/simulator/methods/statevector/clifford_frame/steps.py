"""Convert gates to steps. No other module of this package inspects a `Gate`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ketlearn.circuits.program import ANY_AXIS, HALF_TURN, QUARTER_TURN, Gate, Program

_SWAP = np.eye(4, dtype=complex)[[0, 2, 1, 3]].tobytes()


class Rotation(NamedTuple):
    """A rotation about `axis` by the program's angle at index `slot`."""

    axis: str
    slot: int


class StepType(Enum):
    """The categories of step, which decide the instruction that applies one."""

    CX = auto()
    CZ = auto()
    ROTATE = auto()
    """Rotations of one qubit; or, on several, one rotation about the Pauli string that the axes spell."""
    PHASE = auto()
    """A rotation about a string of Z."""
    DENSE = auto()


class FrameStep(NamedTuple):
    """A gate, or a run of one-qubit rotations, as the unit that is scheduled and encoded in a `FrameTape`."""

    step_type: StepType
    qubits: tuple[int, ...]
    axes: str
    """For each qubit, a Pauli that the step commutes with, or ANY_AXIS."""
    rotations: tuple[Rotation, ...] = ()
    unitary: int = -1
    """An index in `Program.unitaries`."""


def _make_one_qubit_step(qubit: int, *rotations: Rotation) -> FrameStep:
    """Return the `FrameStep` (one unit of gate scheduling) that applies `rotations` to `qubit`, in order."""
    axes = {rotation.axis for rotation in rotations}
    return FrameStep(StepType.ROTATE, (qubit,), axes.pop() if len(axes) == 1 else ANY_AXIS, rotations)


def _iter_gate_steps(gate: Gate, program: Program) -> Iterator[FrameStep]:
    """Yield `gate`, a gate of `program`, as `FrameStep`s, the units in which gates are scheduled and encoded.

    A fused gate gives one for each of its parts, and a swap gives three CX gates.
    """
    if gate.name == "fused":
        for part in gate.parts:
            yield from _iter_gate_steps(part, program)
    elif gate.name == "h":
        yield _make_one_qubit_step(gate.qubits[0], Rotation("Z", HALF_TURN), Rotation("Y", QUARTER_TURN))
    elif gate.name in ("cx", "cz"):
        yield FrameStep(StepType.CX if gate.name == "cx" else StepType.CZ, gate.qubits, gate.axes)
    elif gate.name == "rotation" and len(gate.qubits) == 1:
        yield _make_one_qubit_step(gate.qubits[0], Rotation(gate.axes, gate.slot))
    elif gate.name == "rotation":
        # On its virtual qubit, a string with an odd count of Y is Y, and any other that moves a bit is X.
        step_type, axis = (
            (StepType.PHASE, "Z") if gate.is_diagonal else (StepType.ROTATE, "XY"[gate.axes.count("Y") % 2])
        )
        yield FrameStep(step_type, gate.qubits, gate.axes, (Rotation(axis, gate.slot),))
    elif program.unitaries[gate.slot] == _SWAP:
        yield from (FrameStep(StepType.CX, gate.qubits[::order], "ZX") for order in (1, -1, 1))
    else:
        yield FrameStep(StepType.DENSE, gate.qubits, gate.axes, unitary=gate.slot)


def convert_to_steps(gates: Sequence[Gate], qubits: Sequence[int], program: Program) -> list[FrameStep]:
    """Return `gates` of `program` as `FrameStep`s, the units in which gates are scheduled and encoded.

    `qubits` are renumbered from 0, and consecutive rotations on one qubit are merged into one `FrameStep`.
    """
    bits = {qubit: bit for bit, qubit in enumerate(qubits)}
    steps: list[FrameStep] = []
    pending_rotations: dict[int, list[Rotation]] = defaultdict(list)

    def flush_rotations(bit: int) -> None:
        """Append the pending rotations of qubit `bit`: as phase steps if all are about Z, and otherwise as one step."""
        rotations = pending_rotations.pop(bit, [])
        if any(axis != "Z" for axis, _ in rotations):
            steps.append(_make_one_qubit_step(bit, *rotations))
        else:
            steps.extend(FrameStep(StepType.PHASE, (bit,), "Z", (rotation,)) for rotation in rotations)

    for gate in gates:
        for step in _iter_gate_steps(gate, program):
            if len(step.qubits) == 1:
                pending_rotations[bits[step.qubits[0]]] += step.rotations
                continue
            for qubit in step.qubits:
                flush_rotations(bits[qubit])
            steps.append(step._replace(qubits=tuple(bits[qubit] for qubit in step.qubits)))
    for bit in list(pending_rotations):
        flush_rotations(bit)
    return steps
