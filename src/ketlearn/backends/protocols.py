"""The protocols that a backend may implement. A backend has only the methods that it supports.

In each method, `right` holds other rows of the same map, and None asks for a Gram matrix.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from ketlearn.arrays import Complexes, Floats, Mask
from ketlearn.circuits.batches import Batch, CircuitBatch
from ketlearn.circuits.program import Pauli
from ketlearn.circuits.projectors import PROJECTORS
from ketlearn.circuits.steps import Step

PROTOCOLS = ("inversion", "swap")


def check_paulis(batch: Batch, paulis: Sequence[Pauli]) -> None:
    """Raise ValueError if any of `paulis` has a qubit outside `batch`, or a letter that `batch` does not support."""
    letters = "XYZ" + ("".join(PROJECTORS) if isinstance(batch, CircuitBatch) else "")
    for pauli in paulis:
        if not all(0 <= qubit < batch.n_qubits for qubit in pauli.qubits) or pauli.axes.strip(letters):
            raise ValueError(f"{pauli} is not a Pauli string of X, Y and Z on {batch.n_qubits} qubits.")


class FisherForm(NamedTuple):
    """What a Fisher kernel computes: the sum over weights i, j of metric[i, j] Re <f_i(x)|f_j(y)>.

    Parameters
    ----------
    metric : ndarray of shape (n_weights, n_weights) or (n_weights,)
        A positive semi-definite matrix, or the diagonal of a diagonal one.
    centered : bool, default=False
        Whether to subtract each generator's expectation value from it.
    """

    metric: Floats
    centered: bool = False


@runtime_checkable
class SupportsOverlaps(Protocol):
    """A backend for fidelity kernels."""

    def overlaps(self, left: Batch, right: Batch | None = None, protocol: str = "inversion") -> Floats:
        """Compute the fidelity |<a|b>|**2 between each state a of `left` and each state b of `right`.

        Parameters
        ----------
        left : Batch
            The states of some rows.
        right : Batch, optional
            The states of other rows. Without it, `left` is compared with itself.
        protocol : {"inversion", "swap"}, default="inversion"
            The test that estimates each fidelity.

        Returns
        -------
        ndarray of shape (n_left, n_right)
            The fidelities.
        """


@runtime_checkable
class SupportsExpectations(Protocol):
    """A backend for projected kernels, neural networks and energies."""

    def expectations(self, batch: Batch, paulis: Sequence[Pauli]) -> Floats:
        """Compute the expectation value of each Pauli string in each state.

        Parameters
        ----------
        batch : Batch
            The states of some rows.
        paulis : sequence of Pauli
            Each holds the `qubits` that it acts on, and in `axes` a letter for each.

        Returns
        -------
        ndarray of shape (n_rows, n_paulis)
            The expectation values.
        """


@runtime_checkable
class SupportsFisher(Protocol):
    """A backend for Fisher kernels."""

    def fisher(self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm) -> Floats:
        """Compute the quantum Fisher kernel `form` between each input row of `left` and each input row of `right`.

        Parameters
        ----------
        left : CircuitBatch
            A circuit, its weights and some rows of inputs.
        right : CircuitBatch or None
            The same circuit on other rows. With None, `left` is compared with itself.
        form : FisherForm
            The metric on the weights, and whether to centre the generators.

        Returns
        -------
        ndarray of shape (n_left, n_right)
            The kernel values.
        """


@runtime_checkable
class SupportsTrajectories(Protocol):
    """A backend for reservoirs."""

    def trajectories(
        self, steps: Sequence[Step], inputs: Floats, state: Any = None, read: bool = True
    ) -> tuple[Floats, Any]:
        """Run independent quantum reservoirs on the same input sequences, and return each time step's outputs and the
        final state.

        Parameters
        ----------
        steps : sequence of Step
            The circuit of one time step, for each reservoir.
        inputs : ndarray of shape (n_sequences, n_steps, n_inputs)
            The values that drive them.
        state : object, optional
            What an earlier call returned, to continue from there.
        read : bool, default=True
            If False, only the final state is computed: a device measures nothing, and the outputs are meaningless.

        Returns
        -------
        outputs : ndarray of shape (n_sequences, n_steps, n_outputs)
            Each reservoir's expectation values in turn.
        state : object
            Opaque to all but the backend. It can be saved, and running from it does not change it.
        """


class SupportsGradients(SupportsExpectations, Protocol):
    """A backend that differentiates its own expectation values, so that training needs no parameter shifts."""

    def expectation_gradient(self, batch: CircuitBatch, paulis: Sequence[Pauli], cotangents: Floats) -> Floats:
        """Differentiate a weighted sum of expectation values by the circuit's weights.

        Parameters
        ----------
        batch : CircuitBatch
            A circuit, its weights and some rows of inputs.
        paulis : sequence of Pauli
            Each holds the `qubits` that it acts on, and in `axes` a letter for each.
        cotangents : ndarray of shape (n_rows, n_paulis)
            The coefficient of each expectation value.

        Returns
        -------
        ndarray of shape (n_weights,)
            The gradient of `(cotangents * expectations(batch, paulis)).sum()`.
        """


class SupportsStates(Protocol):
    """An exact backend that returns state vectors, so that a solver prepares each row only once."""

    def states(self, batch: Batch) -> Complexes:
        """Compute the state vector that `batch` prepares for each of its input rows.

        Parameters
        ----------
        batch : Batch
            The states of some rows.

        Returns
        -------
        ndarray of shape (n_rows, 2**n_qubits)
            The amplitudes, up to a global phase.
        """


class SupportsSamples(Protocol):
    """A backend that returns each shot, for Qiskit's Sampler."""

    def samples(self, batch: CircuitBatch, shots: int, seed: int | None = None) -> Mask:
        """Sample `shots` bit strings from the state of each input row of `batch`, measuring every qubit in the
        computational basis.

        Parameters
        ----------
        batch : CircuitBatch
            A circuit, its weights and some rows of inputs.
        shots : int
            The measurements of each row.
        seed : int, optional
            The seed of this call, instead of one derived from the backend's `random_state`.

        Returns
        -------
        ndarray of bool, of shape (n_rows, shots, n_qubits)
            The measured bits.
        """


Backend = SupportsOverlaps | SupportsExpectations | SupportsFisher | SupportsTrajectories
