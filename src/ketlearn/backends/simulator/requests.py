"""The simulator's request types. Each method supports some of them, and returns values before any shots are drawn."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ketlearn.arrays import Floats
from ketlearn.backends.protocols import FisherForm
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.program import Pauli
from ketlearn.circuits.steps import Step

Batch = Any
"""Any batch class in `circuits.batches`. A method's estimator returns None for a class that it does not support."""


class States(NamedTuple):
    """Requests the (rows, 2**qubits) amplitudes of `batch`."""

    batch: Batch


class Samples(NamedTuple):
    """Requests (rows, shots, qubits) measured bits of `batch`."""

    batch: CircuitBatch
    shots: int


class Expectations(NamedTuple):
    """Requests the (rows, strings) expectation values of `paulis`."""

    batch: Batch
    paulis: tuple[Pauli, ...]


class Overlaps(NamedTuple):
    """Requests the fidelity of each row of `batch` with each row of `right`, or of `batch` if `right` is None."""

    batch: Batch
    right: Batch
    protocol: str = "inversion"


class FisherKernelValues(NamedTuple):
    """Requests the Fisher kernel of `form` on each pair of rows.

    The method draws the shots, separately for each term.
    """

    batch: CircuitBatch
    right: CircuitBatch | None
    form: FisherForm


class Jacobian(NamedTuple):
    """Requests the (rows, observables) expectation values, and their (rows, observables, weights) derivatives."""

    batch: CircuitBatch
    observables: Observables


class ExpectationGradient(NamedTuple):
    """Requests each row's gradient of sum(cotangents * expectation values). `cotangents` has shape (rows, strings)."""

    batch: CircuitBatch
    paulis: tuple[Pauli, ...]
    cotangents: Floats


class ProbabilityGradient(NamedTuple):
    """Requests each row's gradient of sum(cotangents * probabilities). `cotangents` has shape (rows, 2**qubits)."""

    batch: CircuitBatch
    cotangents: Floats


class OverlapGradient(NamedTuple):
    """Requests the gradient of a loss on the Gram matrix. `cotangents` maps that matrix to its symmetric derivative."""

    batch: CircuitBatch
    cotangents: Callable[[Floats], Floats]


class Trajectories(NamedTuple):
    """Requests the reservoirs' outputs and final state for (sequences, steps, inputs). The method draws the shots."""

    steps: tuple[Step, ...]
    inputs: Floats
    state: Any


def get_operand_batches(request: Overlaps | FisherKernelValues) -> list[Any]:
    """Return [batch] if `request` is for a Gram matrix, and otherwise [batch, right]."""
    return [request.batch, request.right] if request.right else [request.batch]


def count_pairs(request: Overlaps | FisherKernelValues) -> int:
    """Return the number of matrix entries to compute for `request`: only the upper triangle of a Gram matrix."""
    n_rows = len(request.batch.rows)
    return n_rows * len(request.right.rows) if request.right else n_rows * (n_rows + 1) // 2
