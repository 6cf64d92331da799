"""The batches that a feature map passes to a backend. A batch describes one quantum state for each row."""

import hashlib
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ketlearn.arrays import Floats
from ketlearn.circuits.program import Program


class CircuitBatch(NamedTuple):
    """The states that `program` prepares with `weights`, one for each input row in `rows`."""

    program: Program
    rows: Floats
    weights: Floats

    @property
    def n_qubits(self) -> int:
        """The number of qubits of each state."""
        return self.program.n_qubits

    @property
    def digest(self) -> int:
        """A 64-bit hash of the compiled circuit `program` and `weights`. It does not depend on the rows."""
        return self.program.digest ^ int.from_bytes(hashlib.blake2b(self.weights.tobytes(), digest_size=8).digest())


class PurifiedBatch(CircuitBatch):
    """Mixed states, each stored on the lower half of the qubits of a pure state. Only expectation values are valid."""

    __slots__ = ()


class StateBatch(NamedTuple):
    """States specified by real or complex amplitudes. Each is the tensor product of `copies` copies of one amplitude
    vector in `rows`.
    """

    rows: NDArray[Any]
    copies: int

    @property
    def register_qubits(self) -> int:
        """The number of qubits of one amplitude vector, before the tensor product of `copies` copies is taken."""
        return self.rows.shape[1].bit_length() - 1

    @property
    def n_qubits(self) -> int:
        """The number of qubits of each state, counting all `copies`."""
        return self.register_qubits * self.copies

    @property
    def digest(self) -> int:
        """The batch's identifier apart from its rows: `copies`, which is its only parameter."""
        return self.copies


class DensityBatch(NamedTuple):
    """States specified by density matrices, with shape (n_rows, 2**n_qubits, 2**n_qubits)."""

    rows: NDArray[Any]

    @property
    def n_qubits(self) -> int:
        """The number of qubits of each density matrix."""
        return self.rows.shape[1].bit_length() - 1

    @property
    def digest(self) -> int:
        """The batch's identifier apart from its rows: always 0, since it has no parameters."""
        return 0


class ShadowBatch(NamedTuple):
    """States specified by classical shadows, with shape (n_rows, n_snapshots, n_qubits).

    An entry is the measured bit plus twice the basis, which is 0, 1 or 2 for X, Y or Z.
    """

    rows: NDArray[Any]

    @property
    def n_qubits(self) -> int:
        """The number of qubits measured in each snapshot."""
        return self.rows.shape[2]

    @property
    def digest(self) -> int:
        """The batch's identifier apart from its rows: always 0, since it has no parameters."""
        return 0


Batch = CircuitBatch | StateBatch | DensityBatch | ShadowBatch


def has_initial_state(batch: Any) -> bool:
    """Return whether the rows of `batch` are the amplitudes of initial states, to which its program is applied."""
    return isinstance(batch, CircuitBatch) and batch.program.has_initial_state


def count_system_qubits(batch: Batch) -> int:
    """Return the number of measurable qubits of `batch`, which excludes the ancillas of a purification."""
    return batch.n_qubits // 2 if isinstance(batch, PurifiedBatch) else batch.n_qubits
