"""Choose what a vector's lanes hold: eight rows of one amplitude, or neighbouring amplitudes of one row."""

import math
from collections.abc import Sequence

from ketlearn.backends.simulator.methods.statevector.clifford_frame.writer import FrameWriter
from ketlearn.backends.simulator.methods.statevector.row_writer import RowWriter
from ketlearn.circuits.program import Gate, Program

TapeWriter = RowWriter | FrameWriter

# A frame tape pads a narrower state to this width. From this width on, eight rows exceed the L1 and L2 caches and spend
# time on each CX, which makes them about twice as slow.
_MIN_FRAME_QUBITS = 10
_FRAME_SPEEDUP = 2
# A matrix on this many qubits is likely to act within a frame's lanes, where arithmetic is repeated for each lane.
_WIDE_MATRIX_QUBITS = 5
# Up to this width, and with this many ZZ phases for each qubit, many rows are quicker in the lanes than in frames.
_DENSE_QUBITS, _DENSE_PHASES = 16, 8


def estimate_layout_costs(sizes: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """Return the relative costs of simulating with one input row in each SIMD lane (`Tape`), and with one state across
    the lanes (`FrameTape`).

    `sizes` has (number of operations on the state, qubit count) for each state. The second cost is infinite if every
    state has fewer than `_MIN_FRAME_QUBITS` qubits.
    """
    row_cost = sum(n_sweeps << n_qubits for n_sweeps, n_qubits in sizes)
    if all(n_qubits < _MIN_FRAME_QUBITS for _, n_qubits in sizes):
        return row_cost, math.inf
    return row_cost, sum(n_sweeps << max(n_qubits, _MIN_FRAME_QUBITS) for n_sweeps, n_qubits in sizes) // _FRAME_SPEEDUP


def _has_dense_phases(gates: Sequence[Gate], qubits: Sequence[int]) -> bool:
    """Return whether a state of `gates` on `qubits` is narrow enough, and has enough ZZ rotations, to be faster with
    one input row in each SIMD lane.
    """
    n_phases = sum(len(gate.qubits) == 2 and gate.name == "rotation" and gate.is_diagonal for gate in gates)
    return len(qubits) <= _DENSE_QUBITS and n_phases >= _DENSE_PHASES * len(qubits)


def select_tape_writer(
    program: Program,
    states: Sequence[tuple[Sequence[Gate], Sequence[int]]],
    precision: str,
    n_sums: int = 0,
    has_many_rows: bool = False,
) -> TapeWriter:
    """Return the circuit encoder that simulates `states`, pairs of (gates, qubits), faster: a `RowWriter` (one input
    row in each SIMD lane) or a `FrameWriter` (one state across the lanes).

    `n_sums` is the number of observables to differentiate. `has_many_rows` follows from the type of request. The actual
    row count is not used, so that a row's values never depend on the other rows in its batch.
    """
    max_qubits = max((len(qubits) for _, qubits in states), default=0)
    max_matrix_qubits = max((len(gate.qubits) for gate in program.gates if gate.name == "unitary"), default=0)
    row_cost, frame_cost = estimate_layout_costs([(len(gates) + 1, len(qubits)) for gates, qubits in states])
    is_dense = has_many_rows and precision == "double" and all(_has_dense_phases(*state) for state in states)
    if (
        row_cost < frame_cost
        or is_dense
        or (max_matrix_qubits >= _WIDE_MATRIX_QUBITS and max_qubits <= max_matrix_qubits + _WIDE_MATRIX_QUBITS)
    ):
        return RowWriter(program, n_sums)
    return FrameWriter(program, precision, n_sums)
