"""Commute every CX and CZ to the start of the circuit, and find the frame qubits that the other steps act on."""

from collections.abc import Sequence
from typing import NamedTuple

from ketlearn.backends.simulator.methods.statevector.clifford_frame.steps import FrameStep, StepType
from ketlearn.engine.statevector.clifford_frame.tape import SIGN_BIT

RealPauli = tuple[int, int]
"""(x_mask, z_mask) of the Pauli string X^x_mask Z^z_mask. SIGN_BIT in the second mask negates it."""


class FrameQubit(NamedTuple):
    """A qubit conjugated by CX and CZ gates: its X is X^x_mask Z^x_phase_mask, and its Z is Z^z_mask."""

    x_mask: int
    z_mask: int
    x_phase_mask: int


def get_parity(mask: int) -> int:
    """Return 1 if `mask` has an odd number of set bits, and 0 otherwise."""
    return mask.bit_count() & 1


def multiply_paulis(left: RealPauli, right: RealPauli) -> RealPauli:
    """Return the product of the Pauli strings `left` and `right`, including its sign."""
    return left[0] ^ right[0], left[1] ^ right[1] ^ SIGN_BIT * get_parity(left[1] & right[0])


def _find_string_qubit(step: FrameStep, x: list[RealPauli], z: list[int]) -> FrameQubit:
    """Return a frame qubit (a pair of Pauli strings that act as an X and a Z) whose Z, X or Y is the Pauli string of
    `step`.

    `x` and `z` hold the X string and the Z mask of each circuit qubit in the current frame.
    """
    string, n_y = (0, 0), step.axes.count("Y")
    for qubit, axis in zip(step.qubits, step.axes, strict=True):  # Y is i X Z.
        string = multiply_paulis(string, x[qubit] if axis != "Z" else (0, 0))
        string = multiply_paulis(string, (0, z[qubit] if axis != "X" else 0))
    if step.step_type is StepType.PHASE:
        return FrameQubit(0, string[1], 0)
    z_mask = next(z[qubit] for qubit, axis in zip(step.qubits, step.axes, strict=True) if axis != "Z")
    return FrameQubit(string[0], z_mask, string[1] ^ z_mask * (n_y & 1) ^ SIGN_BIT * (n_y >> 1 & 1))


def compute_frame_qubits(steps: Sequence[FrameStep], n_qubits: int) -> list[tuple[FrameQubit, ...]]:
    """Return, for each gate in `steps`, the frame qubits that it acts on, or an empty tuple for a CX or CZ.

    A frame qubit is a circuit qubit's X and Z operators, conjugated by all the later CX and CZ gates.
    """
    x: list[RealPauli] = [(1 << qubit, 0) for qubit in range(n_qubits)]
    z = [1 << qubit for qubit in range(n_qubits)]
    frame_qubits: list[tuple[FrameQubit, ...]] = []
    for step in reversed(steps):
        if step.step_type is StepType.CX:
            control, target = step.qubits
            x[control], z[target] = multiply_paulis(x[control], x[target]), z[target] ^ z[control]
            frame_qubits.append(())
        elif step.step_type is StepType.CZ:
            first, second = step.qubits
            x[first], x[second] = multiply_paulis(x[first], (0, z[second])), multiply_paulis(x[second], (0, z[first]))
            frame_qubits.append(())
        elif step.step_type is StepType.DENSE or (step.step_type is StepType.ROTATE and len(step.qubits) == 1):
            frame_qubits.append(tuple(FrameQubit(x[qubit][0], z[qubit], x[qubit][1]) for qubit in step.qubits))
        else:
            frame_qubits.append((_find_string_qubit(step, x, z),))
    return frame_qubits[::-1]


def compute_initial_x_strings(steps: Sequence[FrameStep], n_qubits: int) -> list[RealPauli]:
    """Return the X of each of `n_qubits` conjugated by the CX and CZ gates in `steps`, to transform an
    initial state.
    """
    all_qubits_step = FrameStep(StepType.DENSE, tuple(range(n_qubits)), "")
    reversed_cliffords = [step for step in reversed(steps) if step.step_type in (StepType.CX, StepType.CZ)]
    return [
        (qubit.x_mask, qubit.x_phase_mask)
        for qubit in compute_frame_qubits([all_qubits_step, *reversed_cliffords], n_qubits)[0]
    ]


def are_independent(first: FrameQubit, second: FrameQubit) -> bool:
    """Return whether the Pauli strings that act as the X and Z of `first` commute with those of `second`."""
    x_anticommute = get_parity(first.x_phase_mask & second.x_mask) ^ get_parity(second.x_phase_mask & first.x_mask)
    return not (x_anticommute or get_parity(first.z_mask & second.x_mask) or get_parity(second.z_mask & first.x_mask))


def make_independent_qubit(x_mask: int, others: Sequence[FrameQubit]) -> FrameQubit:
    """Return a frame qubit (a pair of Pauli strings that act as an X and a Z) that commutes with `others`, and whose X
    mask is `x_mask` XOR some of their X masks.
    """
    for other in others:
        x_mask ^= other.x_mask * get_parity(other.z_mask & x_mask)
    z_mask, x_phase_mask = x_mask & -x_mask, 0
    for other in others:
        z_mask ^= other.z_mask * get_parity(z_mask & other.x_mask)
        x_phase_mask ^= other.z_mask * get_parity(other.x_phase_mask & x_mask)
    return FrameQubit(x_mask, z_mask, x_phase_mask)
