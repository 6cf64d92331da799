"""The probabilities of measured outcomes and their derivatives, on any backend."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.capabilities import supports_adjoint
from ketlearn.backends.gradients.adjoint import Adjoint
from ketlearn.backends.gradients.base import Gradients
from ketlearn.backends.gradients.selection import open_gradient_method
from ketlearn.backends.protocols import SupportsExpectations
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.dispatch import dispatch_request
from ketlearn.backends.simulator.requests import ProbabilityGradient, States
from ketlearn.backends.simulator.sampling.samples import compute_born_probabilities
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.derivatives import WeightOccurrences, build_scatter_add_matrix
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.outcomes import MAX_OUTCOME_QUBITS, build_outcome_observables
from ketlearn.circuits.program import Program
from ketlearn.circuits.shifts import plan_shifts
from ketlearn.errors import ResourceError
from ketlearn.runtime.memory import require_memory

# Z strings cost less than the state vector for at most _FEW_QUBITS measured qubits, or above _WIDE_CIRCUIT qubits.
_FEW_QUBITS, _WIDE_CIRCUIT = 3, 20
_MAX_CHUNK_AMPLITUDES = 1 << 22


class StateProbabilities(Adjoint):
    """Computes the probabilities of the bit strings measured on `qubits`, and their derivatives, from full state
    vectors. This avoids the 2**k Pauli strings that k qubits would need.
    """

    def __init__(self, context: SimulationContext, program: Program, qubits: tuple[int, ...]) -> None:
        required_bytes = 16 << program.n_qubits
        require_memory(
            required_bytes, context.memory_limit_bytes, f"A state of {program.n_qubits} qubits", "Measure fewer qubits."
        )
        super().__init__(context, program, Observables((), np.empty((0, 2 ** len(qubits))), np.zeros(2 ** len(qubits))))
        # Axis 0 holds the rows, and the last axis qubit 0.
        measured = [program.n_qubits - qubit for qubit in reversed(qubits)]
        self._axes = [0, *measured, *(axis for axis in range(1, program.n_qubits + 1) if axis not in measured)]
        self._tensor_shape = (-1, *[2] * program.n_qubits)

    def _split_rows(self, n_rows: int) -> list[slice]:
        """Return slices that split `n_rows` input rows into chunks of at most _MAX_CHUNK_AMPLITUDES amplitudes, or of
        one row.
        """
        chunk_size = max(1, _MAX_CHUNK_AMPLITUDES >> self.program.n_qubits)
        return [slice(start, start + chunk_size) for start in range(0, n_rows, chunk_size)]

    def _compute_probabilities(self, program: Program, rows: Floats, weights: Floats) -> Floats:
        """Simulate `program` on the inputs `rows` with `weights`, and return the (rows, outcomes) probabilities of each
        bit string of the measured qubits.
        """
        shape = len(rows), len(self.observables.offsets)
        require_memory(
            16 * shape[0] * shape[1], self._memory_limit_bytes, f"Probabilities of shape {shape}", "Use fewer rows."
        )
        out = np.empty(shape)
        for row_slice in self._split_rows(len(rows)):
            probabilities = compute_born_probabilities(
                dispatch_request(States(CircuitBatch(program, rows[row_slice], weights)), self.context)
            )
            out[row_slice] = (
                probabilities.reshape(self._tensor_shape)
                .transpose(self._axes)
                .reshape(len(probabilities), shape[1], -1)
                .sum(axis=2)
            )
        return out

    def values(self, rows: Floats, weights: Floats, draw: int = 0) -> Floats:
        return self._compute_probabilities(self.program, rows, weights)

    def jacobian(self, rows: Floats, weights: Floats, draw: int = 0) -> tuple[Floats, Floats]:
        """Return the (rows, outcomes) probabilities, and their (rows, outcomes, weights) derivatives.

        It uses parameter shifts, because the adjoint method would take one pass for each outcome.
        """
        plan, n_outcomes = plan_shifts(self.program), len(self.observables.offsets)
        chain, n_weights = WeightOccurrences(self.program, plan.slots), self.program.n_weights
        self._check_jacobian_memory(len(rows), len(chain.angles) * (n_outcomes + plan.program.n_inputs))
        shifted = plan.shift_rows(plan.build_rows(rows, weights, draw), np.eye(len(plan.slots), dtype=bool))
        measured = self._compute_probabilities(plan.program, shifted.reshape(-1, plan.program.n_inputs), np.empty(0))
        plus, minus = measured.reshape(2, -1, len(rows), n_outcomes)
        terms = (plus - minus)[chain.angles] * chain.compute_derivatives(rows, weights)[:, :, None] / 2
        total = build_scatter_add_matrix(chain.weights, n_weights) @ terms.reshape(len(terms), len(rows) * n_outcomes)
        return self.values(rows, weights), total.T.reshape(len(rows), n_outcomes, n_weights)

    def compute_row_gradients(self, rows: Floats, weights: Floats, cotangents: Floats) -> Floats:
        """Return the (rows, weights) gradients of sum(cotangents * outcome probabilities), separately for each input
        row. `cotangents` has shape (rows, outcomes).
        """
        out, n_copies = np.empty((len(rows), len(weights))), 2**self.program.n_qubits // cotangents.shape[1]
        for row_slice in self._split_rows(len(rows)):
            full_cotangents = (
                cotangents[row_slice]
                .repeat(n_copies, axis=1)
                .reshape(self._tensor_shape)
                .transpose(np.argsort(self._axes))
            )
            batch = CircuitBatch(self.program, rows[row_slice], weights)
            out[row_slice] = dispatch_request(
                ProbabilityGradient(batch, full_cotangents.reshape(len(full_cotangents), -1)), self.context
            )
        return out


@contextmanager
def open_probability_gradient_method(
    backend: SupportsExpectations, program: Program, qubits: tuple[int, ...]
) -> Iterator[Gradients]:
    """Yield a gradient method on `backend` for the probabilities of the bit strings measured on `qubits` after
    `program`.

    `qubits[0]` is the least significant bit of an outcome's index. Raise ResourceError for more than MAX_OUTCOME_QUBITS
    measured qubits, unless `backend` is an exact simulator.
    """
    prefers_strings = len(qubits) <= (MAX_OUTCOME_QUBITS if program.n_qubits > _WIDE_CIRCUIT else _FEW_QUBITS)
    if supports_adjoint(backend) and not prefers_strings:
        with backend.running() as context:
            yield StateProbabilities(context, program, qubits)
        return
    if len(qubits) > MAX_OUTCOME_QUBITS:
        raise ResourceError(
            f"With shots, noise or a device, probabilities cover at most {MAX_OUTCOME_QUBITS} qubits, not "
            f"{len(qubits)}. Measure fewer, or use an exact Simulator."
        )
    with open_gradient_method(backend, program, build_outcome_observables(qubits)) as gradients:
        yield gradients
