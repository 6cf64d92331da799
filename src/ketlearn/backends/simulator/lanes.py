"""Rows and angles in the engine's layout, padded to a multiple of LANES rows."""

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.circuits.program import Program
from ketlearn.engine.statevector.tape import TapeInputs
from ketlearn.runtime.simd import LANES, pad_to_lanes


def pad_rows(rows: Floats) -> Floats:
    """Return `rows` with its last row repeated until the row count is a multiple of LANES."""
    return rows.take(np.arange(pad_to_lanes(len(rows))), axis=0, mode="clip") if len(rows) % LANES else rows


def build_tape_inputs(program: Program, rows: Floats, weights: Floats) -> TapeInputs:
    """Return the gate angles of `program` on `rows` and `weights`, as the inputs of the engine's instruction tape.

    If the program has an initial state, `rows` holds its amplitudes instead of features.
    """
    if program.has_initial_state:
        angles = program.angles.evaluate_reduced(pad_rows(rows[:, :0]), weights)
        return TapeInputs(*angles, np.ascontiguousarray(rows).view(complex))
    return TapeInputs(*program.angles.evaluate_reduced(pad_rows(rows), weights))
