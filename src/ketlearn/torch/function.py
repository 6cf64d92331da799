"""A model's outputs and their vector-Jacobian products, on NumPy arrays."""

import pickle
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from qiskit.quantum_info import SparsePauliOp

from ketlearn.arrays import Floats
from ketlearn.backends import as_backend
from ketlearn.backends.capabilities import supports_adjoint
from ketlearn.backends.gradients import Gradients, SmallAdjoint, open_gradient_method, open_probability_gradient_method
from ketlearn.circuits.program import Program
from ketlearn.circuits.projectors import has_projectors
from ketlearn.circuits.shifts import add_offset_weights, convert_weights_to_inputs
from ketlearn.variational.model import QuantumModel, check_circuit, snapshot_gates

_NO_WEIGHTS = np.empty(0)
# Operation counts, in single-amplitude updates, both measured: the most that runs faster without threads, and the
# equivalent of one simulator call's overhead.
_MAX_SERIAL_OPERATIONS, _CALL_OVERHEAD_OPERATIONS = 1 << 22, 1 << 19


def _snapshot_model(model: QuantumModel, has_custom_gates: bool) -> tuple[Any, ...]:
    """Return a value that changes when the circuit, inputs, weights or observables of `model` do.

    It is compared in every forward pass, where `model.lowered()` would take as long as a small circuit's simulation.
    Only a gate that is not one of Qiskit's standard gates can be edited in place, so the slow `snapshot_gates` is used
    only if `has_custom_gates`.
    """
    circuit = check_circuit(model.circuit)
    observables = model.observables if isinstance(model.observables, list | tuple) else [model.observables]
    return (
        list(circuit.qubits),
        snapshot_gates(circuit) if has_custom_gates else list(circuit.data),
        list(model.inputs),
        list(model.weights),
        [
            (operator.coeffs.tobytes(), operator.paulis.x.tobytes(), operator.paulis.z.tobytes())
            if isinstance(operator, SparsePauliOp)
            else pickle.dumps(operator)
            for operator in observables
        ],
    )


class CircuitFunction:
    """The outputs and derivatives of `model`, on NumPy arrays. The model's backend is read at each call.

    `weights` is one vector for all rows, or a matrix with one row for each input row. If `qubits` is not None, the
    outputs are the probabilities of the outcomes on those qubits.
    """

    def __init__(self, model: QuantumModel, qubits: tuple[int, ...] | None) -> None:
        self.model, self.qubits = model, qubits
        self.program = model.program()
        self.observables = None if qubits else model.lowered().observables
        self.n_outputs = 2 ** len(qubits or ()) if self.observables is None else len(self.observables.offsets)
        self._has_projectors = self.observables is not None and has_projectors(self.observables.paulis)
        self._operations_per_row = len(self.program.gates) << self.program.n_qubits
        self._small_adjoint_cache: dict[Program, AbstractContextManager[Gradients]] = {}
        self._has_custom_gates = not all(item.is_standard_gate() or item.is_directive() for item in model.circuit.data)
        self._model_snapshot = _snapshot_model(model, self._has_custom_gates)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_small_adjoint_cache": {}, "_model_snapshot": ()}

    def _check_model_unchanged(self) -> None:
        """Raise ValueError if the model no longer compiles to `self.program` and `self.observables`."""
        snapshot = _snapshot_model(self.model, self._has_custom_gates)
        if snapshot == self._model_snapshot:
            return
        # An equivalent model can have another snapshot, as after unpickling.
        is_unchanged = self.model.program() == self.program
        if is_unchanged and self.observables is not None:
            paulis, coefficients, offsets = self.model.lowered().observables
            is_unchanged = (
                paulis == self.observables.paulis
                and np.array_equal(coefficients, self.observables.coefficients)
                and np.array_equal(offsets, self.observables.offsets)
            )
        if not is_unchanged:
            raise ValueError(
                "The model's circuit, inputs, weights or observables changed after this QuantumLayer was created. "
                "Create a new layer, with initial_weight=layer.weight to keep the trained weights."
            )
        self._model_snapshot = snapshot

    @property
    def _backend(self) -> Any:
        """The model's current backend."""
        return as_backend(self.model.backend, "expectations")

    def _open_gradient_method(self, program: Program, n_rows: int) -> AbstractContextManager[Gradients]:
        """Return a context manager for the gradient method that evaluates and differentiates `program` on `n_rows`
        input rows.
        """
        if self.observables is None:
            return open_probability_gradient_method(self._backend, program, self.qubits or ())
        is_small = n_rows * self._operations_per_row <= _MAX_SERIAL_OPERATIONS
        if self.model.backend is not None or not is_small or program.has_evolution or self._has_projectors:
            return open_gradient_method(self._backend, program, self.observables)
        if program not in self._small_adjoint_cache:
            self._small_adjoint_cache[program] = nullcontext(SmallAdjoint(program, self.observables))
        return self._small_adjoint_cache[program]

    def _prepare_arguments(self, rows: Floats, weights: Floats) -> tuple[Program, Floats, Floats]:
        """Return the (compiled circuit, input rows, weight vector) that compute the outputs.

        If `weights` has a row for each of `rows`, it is appended to `rows` as extra inputs, and the weight vector is
        empty.
        """
        if weights.ndim == 1:
            return self.program, rows, weights
        return convert_weights_to_inputs(self.program), np.hstack([rows, weights]), _NO_WEIGHTS

    def _prepare_gradient_arguments(
        self, rows: Floats, weights: Floats, include_inputs: bool
    ) -> tuple[Program, Floats, Floats]:
        """Return the (compiled circuit, input rows, weight vector) to differentiate by the weight vector.

        That gradient has an entry for each of the model's weights, followed by one for each input if `include_inputs`.
        Inputs and per-row `weights` are differentiated through added offset weights of 0.
        """
        program, rows, weights = self._prepare_arguments(rows, weights)
        n_inputs = self.program.n_inputs
        offset_inputs = (*range(n_inputs, program.n_inputs), *range(n_inputs if include_inputs else 0))
        if offset_inputs:
            return (
                add_offset_weights(program, offset_inputs),
                rows,
                np.concatenate([weights, np.zeros(len(offset_inputs))]),
            )
        return program, rows, weights

    def compute_values(self, rows: Floats, weights: Floats) -> Floats:
        """Return the outputs for `rows` and `weights`, with shape (n_rows, n_outputs)."""
        self._check_model_unchanged()
        if not len(rows):
            return np.empty((0, self.n_outputs))
        program, rows, weights = self._prepare_arguments(rows, weights)
        with self._open_gradient_method(program, len(rows)) as method:
            return method.values(rows, weights)

    def should_compute_jacobian(self, n_rows: int) -> bool:
        """Return whether the Jacobian on `n_rows` rows costs less than another simulator call in the backward pass."""
        operation_count = self.n_outputs * n_rows * self._operations_per_row
        return (
            0 < operation_count <= _CALL_OVERHEAD_OPERATIONS
            and self.observables is not None
            and supports_adjoint(self._backend)
        )

    def compute_jacobian(self, rows: Floats, weights: Floats, include_inputs: bool) -> tuple[Floats, Floats]:
        """Return the outputs, and their derivatives with shape (n_rows, n_outputs, n_variables).

        The variables are the weights, followed by the inputs if `include_inputs`.
        """
        self._check_model_unchanged()
        program, rows, weights = self._prepare_gradient_arguments(rows, weights, include_inputs)
        with self._open_gradient_method(program, len(rows)) as method:
            return method.jacobian(rows, weights)

    def compute_vjp(self, rows: Floats, weights: Floats, cotangents: Floats, include_inputs: bool) -> Floats:
        """Return each row's gradient of sum(outputs * `cotangents`), with shape (n_rows, n_variables).

        The variables are the weights, followed by the inputs if `include_inputs`.
        """
        program, rows, weights = self._prepare_gradient_arguments(rows, weights, include_inputs)
        if not len(rows):
            return np.empty((0, len(weights)))
        with self._open_gradient_method(program, len(rows)) as method:
            return method.compute_row_gradients(rows, weights, cotangents)
