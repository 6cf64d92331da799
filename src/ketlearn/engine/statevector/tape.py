"""A tape: a circuit as integer arrays, which one fixed interpreter runs on LANES rows at a time.

A tape is a list of passes, and a pass is a list of instructions that run on one cache-sized block of
the state before the next block is touched. Inside a pass, qubits are renumbered: those that vary within
a block take the low bits and the rest follow. Masks use that numbering.
"""

from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Complexes, Floats, Integers

# A block of 2**12 complex vectors is 512 KiB, and fits in a core's private cache.
BLOCK_QUBITS = 12

# An instruction is (opcode, inverse, a, b, c). "Offset" is a position in `operands`.
PRODUCT = 0  # a: offset of a matrix index for each bit. Prepares a product state.
SINGLE = 1  # a: target mask, b: matrix.
HADAMARDS = 2  # a: mask.
ROTATION = 3  # a: X mask, b: Z mask, c: angle. exp(-i angle P / 2).
PHASES = 4  # a: offset of b terms (bit, other bit or -1, angle). Z and ZZ rotations, in one sweep.
CX = 5  # a: control mask, b: target mask.
CZ = 6  # a: mask.
DENSE = 7  # a: offset of each basis state's index; b: their count; c: position in `unitaries`.
SAVE = 8  # Copies the state to a buffer.
RESTORE = 9  # Copies the buffer to the state.
ACCUMULATE = 10  # a: first complex result, or b: offset of a result for each amplitude; c: factor. Adds the state.
EXPECT = 11  # a: X mask, b: Z mask, c: real result.
# In adjoint passes, the top bit of a block's index selects the state or the costate. Real results are accumulated.
OBSERVE = 12  # inverse: add to the costate. a: X mask, b: string count, c: offset of (result, Z masks, coefficients).
COSTATE = 13  # a: source of the first amplitude's real part; every other part follows it. Sets the costate.
DERIVE_ROTATION = 14  # a: X mask, b: Z mask, c: result. The derivative of a rotation about that string.
DERIVE_SINGLE = (
    15  # inverse: undo the gate too. a: target mask, b: matrix, c: offset of a result or -1 for each factor.
)
LOAD = 16  # Sets the state to each row's initial amplitudes.

X_AXIS, Y_AXIS, Z_AXIS = 0, 1, 2


class Tape(NamedTuple):
    """A circuit encoded as instructions and the tables that they refer to."""

    passes: Integers
    """Rows of (qubit count, mask of the qubits within a block, start instruction, stop instruction)."""
    instructions: Integers
    operands: Integers
    unitaries: Complexes
    angles: Integers
    """For each angle that the tape uses, its source in `TapeInputs`."""
    factors: Integers
    """Rows of (axis, angle, inverse): the rotations whose products are the one-qubit matrices."""
    matrices: Integers
    """Matrix m multiplies factors[matrices[m]:matrices[m + 1]], earliest first."""
    width: int
    """The maximum qubit count of any pass."""
    n_results: int
    """Real results for each row. With none, the result is the final state."""
    has_save: bool
    """Whether any instruction is SAVE."""
    n_scratch_vectors: int
    """The maximum number of scratch vectors that one instruction needs."""
    operation_count: int
    """Amplitude updates for each row, which determine the size of tasks."""

    @property
    def n_outputs(self) -> int:
        """The number of floats for each row: its results, or the real and imaginary parts of its final state."""
        return self.n_results or 2 << self.width


class TapeInputs(NamedTuple):
    """The angles and coefficients that an encoded circuit reads. Source s is `varying[s]` if s >= 0, and `fixed[~s]`
    otherwise.
    """

    varying: Floats
    """(sources, rows), with the rows padded to a multiple of LANES."""
    fixed: Floats
    amplitudes: Complexes = np.empty((0, 0), complex)
    """For a tape that loads an initial state: (rows, 2**qubits), not padded."""
