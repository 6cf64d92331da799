"""A frame tape: a circuit without its CX and CZ gates, as integer arrays.

Those gates do not change |0...0>, so they are all commuted to the start and dropped. Every other gate then acts on a
*frame qubit*: a pair of Pauli strings that behave as its X and Z. Three masks over an amplitude's index define it:

    X |p> = (-1)^(p . x_phase_mask) |p ^ x_mask>        Z |p> = (-1)^(p . z_mask) |p>

Every index is read with SIGN set, so that bit of a mask is a minus sign.

An index's lowest bits select a lane, and the rest a vector. A *traversal* visits a subspace of the vectors by exclusive
ors. A pass runs its instructions on one *block*, a coset of a cache-sized subspace, before it starts the next. Unless
the block is contiguous, it is first copied to a buffer, and the masks are written in the buffer's basis.
"""

from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Complexes, Integers

SIGN_BIT = 1 << 62
LANE_BITS = {"double": 3, "single": 4}
# A sweep takes this many gates that pair different vectors, and one more that pairs the lanes of each.
GATES_PER_SWEEP = 3
# Sums of Z strings are expanded over this many bits of vectors at a time, so a state has at least as many.
CHUNK_BITS = 6
# A pass's blocks are divided into at most this many partitions, each with separate sums, so that the thread count never
# changes a result.
MAX_PARTITIONS = 64
# Every instruction may use this many complex vectors of scratch.
MIN_SCRATCH_VECTORS = 96

# An instruction is (opcode, size, traversal, offset, count, option). It covers `size` vectors. `traversal` and `offset`
# are positions in `operands`. A gate is (x_mask, z_mask, x_phase_mask, matrix), and a term is (Z mask, index of a
# scalar or of a result).
RESET = 0  # Sets |0...0>.
ROTATE = (
    1  # offset: four gates, of which the last flips only lanes, or nothing; count: their couplings; option: inverse.
)
PAIR = 2  # A DENSE on two qubits, with the basis states in `count` different vectors first, and their indices last.
PHASES = 3  # offset: `count` terms, in the traversal's basis; option: the vectors that share one chunk of phases.
DENSE = 4  # offset: (x_mask, x_phase_mask) of `count` basis states, then each qubit's z_mask; option: its unitary.
INTERLEAVE = 5  # Converts the amplitudes to NumPy's complex layout.
# In an adjoint sweep, the top bit of an index selects the state or the costate.
MEASURE = 6  # traversal: an X mask; offset: `count` terms; option: imaginary. Adds expectation values to results.
OBSERVE = 7  # traversal: an X mask; offset: `count` terms; option: imaginary + 2 * add. Sets costate = sum * state.
DERIVE = 8  # As ROTATE, with the costate's offset after the gates; option: the first of three sums for each gate.
LOAD = 9  # Replaces RESET. offset: (x_mask, x_phase_mask) of the X of `count` bits, before the dropped gates.


class FrameTape(NamedTuple):
    """A circuit with its CX and CZ gates commuted to the start and dropped, encoded as instructions and
    their tables.
    """

    passes: Integers
    """Rows of (start instruction, stop instruction, block size, traversal or -1 if contiguous, offset, block count).

    At `offset` in `operands` is a basis for the blocks' first vectors.
    """
    instructions: Integers
    operands: Integers
    unitaries: Complexes
    angles: Integers
    """Each angle's source in `Values`. Scalar k is angle k."""
    coefficients: Integers
    """The sources of the observables' coefficients. Scalar ~k is coefficient k."""
    factors: Integers
    matrices: Integers
    """As in a `Tape`."""
    differentiated_gates: Integers
    """For each gate of each DERIVE, (its matrix, the offset of a result or -1 for each factor)."""
    width: int
    """The maximum number of bits in an index."""
    lane_bits: int
    n_results: int
    """Real results for each row. With none, the result is the final state."""
    opcode_mask: int
    """A bit for each opcode that the tape uses."""
    n_partitions: int
    n_buffer_vectors: int
    """The maximum number of vectors in a block that is copied."""
    n_scratch_vectors: int
    """The maximum number of scratch vectors that one instruction needs."""
    operation_count: int
    """Approximate processor cycles for each row."""

    @property
    def dtype(self) -> type:
        """The float type of the amplitudes' real and imaginary parts."""
        return np.float64 if self.lane_bits == LANE_BITS["double"] else np.float32

    @property
    def n_sums(self) -> int:
        """The number of accumulators for each row: three for each differentiated gate, followed by the results."""
        return 3 * len(self.differentiated_gates) + self.n_results

    @property
    def n_outputs(self) -> int:
        """The number of floats for each row: its results, or the real and imaginary parts of its final state."""
        return self.n_results or 2 << self.width
