"""A reservoir's time step with its noise channels inserted, split into one segment for each read."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ketlearn.circuits.fusion import fold_parities
from ketlearn.circuits.program import Gate, Program
from ketlearn.circuits.steps import READ_LABEL, Step
from ketlearn.noise import Noise
from ketlearn.noise.hardware import BackAction
from ketlearn.noise.insertion import insert_noise
from ketlearn.noise.validation import check_noise

# The transfer matrix of a wider rotation costs more than the gates that it replaces.
_MAX_ROTATION_QUBITS = 3


class NoisyStep(NamedTuple):
    """A reservoir's initial circuit and time step, with their noise channels."""

    initial: Program
    program: Program
    segments: list[list[Gate]]
    """The gates and channels before each read."""


def fold_narrow_parities(gates: Sequence[Gate]) -> list[Gate]:
    """Return `gates` with each sequence cx, rz, cx merged into one multi-qubit Z rotation.

    If any rotation would then act on more than _MAX_ROTATION_QUBITS qubits, return `gates` unmerged.
    """
    folded = fold_parities(gates)
    is_narrow = all(len(gate.qubits) <= _MAX_ROTATION_QUBITS or gate.name != "rotation" for gate in folded)
    return folded if is_narrow else list(gates)


@lru_cache(maxsize=64)
def _split_at_reads(program: Program) -> list[list[Gate]]:
    """Split the gates of a reservoir's time step `program` at each point where expectation values are read.

    Return the lists of gates, with each sequence cx, rz, cx merged into one rotation where that is narrow enough.
    """
    boundaries = [0, *(source.end for source in program.sources if source.name == READ_LABEL), len(program.gates)]
    return [fold_narrow_parities(program.gates[start:stop]) for start, stop in pairwise(boundaries)]


def check_step_noise(steps: Sequence[Step], noises: tuple[Noise, ...]) -> None:
    """Raise an error if a noise model does not fit the qubits and gates of the reservoir time steps `steps`.

    Both the backend's `noises` and each step's own gate noise are checked.
    """
    check_noise(noises, [program for step in steps for program in (step.initial, step.program)])
    for step in steps:
        check_noise([noise for noise in step.noise if noise.in_gates], [step.program])


def build_noisy_step(step: Step, noises: tuple[Noise, ...]) -> NoisyStep:
    """Return the circuits of the reservoir time step `step`, with the channels of `step.noise` and `noises`.

    `noises` is the backend's noise, which also applies to the initial circuit.
    """
    n_qubits = step.program.n_qubits
    program = insert_noise(step.program, tuple(noise for noise in step.noise if noise.in_gates) + noises)
    segments = [list(gates) for gates in _split_at_reads(program)]
    for noise in step.noise:
        step_channels = [] if noise.in_gates else noise.channels("step", tuple(range(n_qubits)), n_qubits)
        for gates in segments if isinstance(noise, BackAction) else segments[-1:]:
            gates += step_channels
    return NoisyStep(insert_noise(step.initial, noises), program, segments)
