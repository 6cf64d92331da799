"""The feature map for quantum data, in which each row is already a state."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from qiskit.circuit import ParameterVector, QuantumCircuit
from sklearn.base import clone

from ketlearn.arrays import Complexes, Floats
from ketlearn.circuits.batches import Batch, CircuitBatch, DensityBatch, PurifiedBatch, ShadowBatch, StateBatch
from ketlearn.circuits.loading import build_preparation_circuit, compute_preparation_angles
from ketlearn.circuits.lowering import lower_circuit, sort_parameters_naturally
from ketlearn.circuits.program import Program
from ketlearn.circuits.shadows import estimate_densities
from ketlearn.errors import ResourceError
from ketlearn.feature_maps.base import FeatureMap, get_parameter_names
from ketlearn.feature_maps.state_rows import pack_states, unpack_states
from ketlearn.runtime.distributions import as_array
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_instance

# Preparing an n-qubit state takes up to 2**(n + 2) gates.
MAX_PREPARED_QUBITS = 12


def _purify_density_matrices(matrices: Complexes) -> Complexes:
    """Return a purification, on twice the qubits, of the density matrix nearest to each Hermitian matrix in `matrices`.

    The lower half of the qubits is the system.
    """
    spectra, vectors = np.linalg.eigh(matrices)
    # The nearest distribution subtracts one constant from every eigenvalue and clips at 0 (Smolin et al., 2012).
    shifts = ((np.cumsum(spectra[:, ::-1], axis=1) - 1) / np.arange(1, spectra.shape[1] + 1)).max(axis=1)
    roots = np.sqrt((spectra - shifts[:, None]).clip(0))
    return (vectors * roots[:, None] @ vectors.conj().mT).mT.reshape(len(matrices), -1)


def _compute_amplitudes(batch: StateBatch | DensityBatch | ShadowBatch) -> NDArray[Any]:
    """Return a state vector for each quantum state in `batch`.

    Density matrices, and those estimated from classical shadows, are purified on twice the qubits. Raise
    ResourceError if the purification exceeds the memory limit.
    """
    if isinstance(batch, StateBatch):
        return batch.rows
    operation_name = f"Purifying {len(batch.rows):,} states of {batch.n_qubits} qubits"
    require_memory(
        80 * len(batch.rows) << 2 * batch.n_qubits, resolve_memory_limit(), operation_name, "Use fewer rows or qubits."
    )
    return _purify_density_matrices(estimate_densities(batch) if isinstance(batch, ShadowBatch) else batch.rows)


def _lower_with_initial_state(circuit: QuantumCircuit, names: list[str], n_qubits: int) -> Program:
    """Compile `circuit`, whose weights are named `names`, to a gate list that acts on a supplied initial state.

    The state has `n_qubits` qubits. The compiler drops a reset of a qubit that no gate has acted on, which is
    valid only for the initial state |0...0>. A temporary H gate on every qubit prevents that optimisation.
    """
    prefix = QuantumCircuit(n_qubits)
    prefix.h(range(n_qubits))
    program = lower_circuit(prefix.compose(circuit, range(circuit.num_qubits), copy=False), (), names)
    return replace(program, gates=program.gates[n_qubits:], sources=(), has_initial_state=True)


class StateMap(FeatureMap):
    """A feature map for data that already consists of quantum states, optionally followed by a trainable circuit.

    With this map, kernels and estimators take any of these as X, in Qiskit's order of qubits:

    - real or complex state vectors of norm 1, with shape (rows, 2**n), or a list of `Statevector`;
    - density matrices, with shape (rows, 2**n, 2**n), or a list of `DensityMatrix`;
    - classical shadows from random Pauli measurements, with shape (rows, 2, snapshots, n). Each row holds the measured
      bits and then the bases, with 0, 1 and 2 for X, Y and Z, as PennyLane's `classical_shadow` gives them.

    Parameters
    ----------
    circuit : QuantumCircuit, optional
        Acts on each state. All its parameters are weights. A mixed state or a shadow then takes twice its qubits.
        The simulator uses the amplitudes as its initial state. Under noise or on a device, gates prepare them, on up
        to 12 qubits.
    weights : array of shape (n_weights,), optional
        The values of the circuit's parameters, in natural order (w2 before w10). By default they are drawn.
    random_state : int, RandomState or None, default=0
        Draws the weights, uniformly from -pi to pi.

    Examples
    --------
    >>> from ketlearn.kernels import FidelityKernel
    >>> FidelityKernel(StateMap())([[1, 0], [0.6, 0.8j]]).round(2)
    array([[1.  , 0.36],
           [0.36, 1.  ]])
    """

    def __init__(
        self, circuit: QuantumCircuit | None = None, weights: ArrayLike | None = None, random_state: Any = 0
    ) -> None:
        self.circuit = circuit
        self.weights = weights
        self.random_state = random_state

    def _resolve_weights(self) -> Floats:
        """Return `self.weights` as a vector, or draw one weight for each circuit parameter if it is None."""
        circuit = check_instance("circuit", self.circuit, QuantumCircuit | None, "a Qiskit QuantumCircuit or None")
        count = 0 if circuit is None else circuit.num_parameters
        rng = check_random_state(self.random_state)
        values = rng.uniform(-np.pi, np.pi, count) if self.weights is None else as_array("weights", self.weights)
        if values.size != count:
            raise ValueError(
                f"weights must be {count} numbers, one for each of the circuit's parameters, not {values}."
            )
        return values.ravel()

    def resolve(self, n_features: int) -> Self:
        """Return a copy in which `weights` holds explicit values, drawn from `random_state` if none were given.

        Parameters
        ----------
        n_features : int
            The number of columns.

        Returns
        -------
        StateMap
            The copy.
        """
        values = self._resolve_weights()
        return clone(self).set_params(weights=values.copy() if len(values) else None)

    def encode(self, X: NDArray[Any]) -> Batch:
        """Return the states in `X`, with `circuit` applied if there is one.

        Parameters
        ----------
        X : array-like
            A quantum state in each row.

        Returns
        -------
        Batch
            The states, in the form that a backend takes.
        """
        return self._encode_states(X, as_gates=True)

    def _encode_states(self, X: NDArray[Any], as_gates: bool) -> Batch:
        """Return the quantum states `X`, followed by `circuit` if there is one, as a batch that a backend runs.

        With `as_gates`, gates prepare each state. Otherwise the amplitudes are passed as the initial state where the
        circuit allows, which only a noiseless simulator supports. Raise ValueError if the qubit counts of `circuit`
        and `X` differ, and ResourceError if gates must prepare more than 12 qubits.
        """
        weights = self._resolve_weights()
        batch = unpack_states(pack_states(X))
        if self.circuit is None:
            return batch
        if self.circuit.num_qubits != batch.n_qubits:
            raise ValueError(f"The circuit has {self.circuit.num_qubits} qubits, but the states have {batch.n_qubits}.")
        is_pure = isinstance(batch, StateBatch)
        n_qubits = batch.n_qubits if is_pure else 2 * batch.n_qubits
        batch_class = CircuitBatch if is_pure else PurifiedBatch
        names = get_parameter_names(sort_parameters_naturally(self.circuit.parameters))
        if not as_gates:
            program = _lower_with_initial_state(self.circuit, names, n_qubits)
            if not program.has_evolution:
                rows = np.ascontiguousarray(_compute_amplitudes(batch), complex).view(float)
                return batch_class(program, rows, weights)
        if n_qubits > MAX_PREPARED_QUBITS:
            raise ResourceError(
                f"Loading these states by gates takes {n_qubits} qubits, and the limit is {MAX_PREPARED_QUBITS}. "
                "Noise, devices, parameter shifts, the natural gradient and Fisher kernels need those gates. Do "
                "without them, or use fewer qubits."
            )
        amplitudes = _compute_amplitudes(batch)
        preparation, inputs = build_preparation_circuit(n_qubits, np.iscomplexobj(amplitudes))
        # The user's parameter names may collide with those of the preparation circuit.
        renamed = ParameterVector("w", len(weights))
        circuit = self.circuit.assign_parameters(dict(zip(names, renamed, strict=True)))
        program = lower_circuit(
            preparation.compose(circuit, range(circuit.num_qubits)), inputs, get_parameter_names(renamed)
        )
        return batch_class(program, compute_preparation_angles(amplitudes), weights)
