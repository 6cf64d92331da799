"""Find the idle periods of a native circuit's qubits, and build the noise channels that a twin applies in them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.circuits.program import Gate, decode_square_matrix
from ketlearn.circuits.transfer import make_channel_gate
from ketlearn.noise.calibration import DeviceNoise

# Shorter gaps are rounding errors.
_MIN_IDLE_SECONDS = 1e-12
_PI_ROTATIONS = {"x": np.diag([1.0, 1, -1, -1]), "z": np.diag([1.0, -1, -1, 1])}


class IdlePeriod(NamedTuple):
    """A time during which `qubit` is idle."""

    gate_index: int
    """The index, in its block, of the gate that the period follows."""
    qubit: int
    seconds: float


def find_idle_periods(block: Sequence[Gate], noise: DeviceNoise) -> list[IdlePeriod]:
    """Return each qubit's idle periods in the gate sequence `block`, with the gate durations of the calibration `noise`
    and as-late-as-possible scheduling, as on IBM's devices.

    The time before a qubit's first gate is omitted, since the qubit is in |0> and does not decay.
    """
    seconds_to_end, periods = [0.0] * noise.n_qubits, []
    for gate_index, gate in reversed(list(enumerate(block))):
        gate_end = max(seconds_to_end[qubit] for qubit in gate.qubits)
        for qubit in gate.qubits:
            if gate_end - seconds_to_end[qubit] > _MIN_IDLE_SECONDS:
                periods.append(IdlePeriod(gate_index, qubit, gate_end - seconds_to_end[qubit]))
            seconds_to_end[qubit] = gate_end + noise.seconds_of(gate)
    return periods


def find_steady_idle_periods(blocks: Sequence[Sequence[Gate]], noise: DeviceNoise) -> list[list[IdlePeriod]]:
    """Return the qubits' idle periods in each gate sequence of `blocks`, in the steady state of a circuit that repeats
    the sequences cyclically.
    """
    periods = find_idle_periods([gate for block in blocks for gate in block] * 3, noise)
    return [
        [
            period._replace(gate_index=period.gate_index - start)
            for period in periods
            if start <= period.gate_index < stop
        ]
        for start, stop in pairwise([0, *accumulate(map(len, blocks))])
    ]


def split_idle_periods(
    block: Sequence[Gate], steady_periods: Sequence[IdlePeriod], measurement_gates: Sequence[Gate], noise: DeviceNoise
) -> tuple[list[IdlePeriod], list[IdlePeriod]]:
    """Return the idle periods of `block` that precede a measurement, and those that affect only later time steps.

    `block` is the gates of a reservoir's time step, and `steady_periods` its idle periods when it repeats. Each qubit's
    last period is split, so that the first list has only the time that passes if `measurement_gates` follow `block`.
    """
    last_gate_indices = {qubit: index for index, gate in enumerate(block) for qubit in gate.qubits}
    final_periods = find_idle_periods([*block, *measurement_gates], noise)
    final_seconds = {(period.gate_index, period.qubit): period.seconds for period in final_periods}
    before, after = [], []
    for period in steady_periods:
        seconds = period.seconds
        if period.gate_index == last_gate_indices[period.qubit]:
            seconds = min(seconds, final_seconds.get((period.gate_index, period.qubit), 0.0))
        before.append(period._replace(seconds=seconds))
        after.append(period._replace(seconds=period.seconds - seconds))
    return [period for period in before if period.seconds], [period for period in after if period.seconds]


def _compute_pulse_transfer_matrix(noise: DeviceNoise, qubit: int, pulse: str) -> Floats:
    """Return the Pauli transfer matrix of one decoupling `pulse` on `qubit`, including the errors of its X gates."""
    errors = [decode_square_matrix(gate.transfer) for gate in noise.channels("x", (qubit,), noise.n_qubits)]
    matrices = [matrix for letter in pulse for matrix in (_PI_ROTATIONS[letter], *(errors if letter == "x" else ()))]
    return np.linalg.multi_dot([np.eye(4), *reversed(matrices)])


@lru_cache(maxsize=4096)
def build_idle_channels(
    noise: DeviceNoise, qubit: int, seconds: float, pulses: tuple[str, ...] = ()
) -> tuple[Gate, ...]:
    """Return the channel on `qubit` during an idle period of `seconds`, or an empty tuple if there is no noise.

    If the decoupling sequence `pulses` fits in the period, it is inserted with even spacing and with its gate errors.
    """
    idle_seconds = seconds - len(pulses) * noise.rating("x", (qubit,))[0]
    if not pulses or idle_seconds <= _MIN_IDLE_SECONDS or not noise.can_run("x", (qubit,)):
        is_lossless = math.isinf(noise.t1[qubit]) and math.isinf(noise.t2[qubit])
        return () if is_lossless else (make_channel_gate((qubit,), noise.relaxation(qubit, seconds)),)
    half_gap = noise.relaxation(qubit, idle_seconds / (2 * len(pulses)))
    matrices = [
        matrix
        for pulse in pulses
        for matrix in (half_gap, _compute_pulse_transfer_matrix(noise, qubit, pulse), half_gap)
    ]
    return (make_channel_gate((qubit,), np.linalg.multi_dot(matrices[::-1])),)
