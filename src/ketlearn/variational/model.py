"""A circuit's expectations as a differentiable function of its weights."""

import pickle
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import Pauli, SparseObservable, SparsePauliOp
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, as_backend
from ketlearn.backends.gradients import Gradients, open_gradient_method
from ketlearn.circuits.lowering import lower_circuit
from ketlearn.circuits.observables import Observables, as_observable, read_observables
from ketlearn.circuits.program import Program
from ketlearn.feature_maps.base import get_parameter_names
from ketlearn.validation import check_count, check_list
from ketlearn.variational.pennylane import check_conversion, convert_qnode


class LoweredModel(NamedTuple):
    """A circuit compiled to a gate list, and its observables as Pauli sums: the form that backends run."""

    program: Program
    observables: Observables


# Lowering costs more than a small gradient, so each model's last result is reused while its parameters equal a
# snapshot.
_lowering_cache: WeakKeyDictionary[QuantumModel, tuple[Any, list[Any], LoweredModel]] = WeakKeyDictionary()


def check_circuit(circuit: Any, name: str = "circuit") -> QuantumCircuit:
    """Return `circuit`. Raise ValueError, naming the parameter `name`, unless it is a Qiskit circuit."""
    if not isinstance(circuit, QuantumCircuit):
        raise ValueError(f"{name} must be a Qiskit QuantumCircuit, not {type(circuit).__name__}.")
    return circuit


def check_weights(theta: ArrayLike, count: int, name: str = "theta") -> Floats:
    """Return `theta` as a float array. Raise ValueError, naming `name`, unless it is `count` finite real numbers."""
    weights = np.asarray(theta)
    if weights.shape != (count,) or weights.dtype.kind not in "iuf" or not np.isfinite(weights).all():
        raise ValueError(f"{name} must be {count} finite real numbers, one for each weight, not {weights!r}.")
    return weights.astype(np.float64)


def _snapshot_operation(operation: Any) -> object:
    """Return the pickled bytes of the Qiskit `operation`, to detect later in-place edits by comparison.

    A copy would share an operator that a user may edit. If pickling fails, return an object equal to nothing
    else.
    """
    try:
        return pickle.dumps(operation)
    except pickle.PicklingError, AttributeError, TypeError:
        return object()  # Equal to nothing, so the circuit is lowered each time.


def _snapshot_observable(operator: SparsePauliOp | SparseObservable) -> list[Any]:
    """Return a comparable snapshot of `operator`, which later in-place edits do not affect."""
    if isinstance(operator, SparseObservable):
        return [operator.copy()]
    return [array.tobytes() for array in (operator.paulis.x, operator.paulis.z, operator.coeffs)]


def snapshot_gates(circuit: QuantumCircuit) -> list[Any]:
    """Return the name, qubits and parameters of each gate of `circuit`, to detect later edits by comparison.

    Qiskit's own circuit comparison is slower, and tolerates rounding.
    """
    return [
        (i.name, i.qubits, i.params if i.is_standard_gate() else (i.clbits, _snapshot_operation(i.operation)))
        for i in circuit.data
    ]


class QuantumModel(BaseEstimator):
    """The expectations of observables after a circuit, and their gradients.

    An exact simulator uses the adjoint method, in each observable's light cone. With shots, noise or a device,
    the parameter-shift rule is used. Weights may be shared between gates and appear in expressions.

    Parameters
    ----------
    circuit : QuantumCircuit
        A circuit with no measurements. Each of its parameters is an input or a weight.
    inputs : sequence of Parameter or str
        The parameter that takes each column, in column order.
    weights : sequence of Parameter or str
        The parameter that takes each entry of `theta`.
    observables : list of SparsePauliOp, SparseObservable or str
        One for each output. A label such as "IZ" stands for its Pauli string.
    backend : Backend, optional
        Where the circuit runs. By default, on the exact simulator.

    Examples
    --------
    >>> x, t = Parameter("x"), Parameter("t")
    >>> circuit = QuantumCircuit(1)
    >>> _ = circuit.ry(x + t, 0), circuit.ry(2 * t, 0)
    >>> values, jacobian = QuantumModel(circuit, [x], [t], [SparsePauliOp("Z")]).value_and_jacobian([[0.0]], [0.3])
    >>> values.round(5), jacobian.round(5)
    (array([[0.62161]]), array([[[-2.34998]]]))
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        inputs: Iterable[Parameter | str],
        weights: Iterable[Parameter | str],
        observables: Sequence[SparsePauliOp | SparseObservable],
        backend: Backend | None = None,
    ) -> None:
        self.circuit = circuit
        self.inputs = inputs
        self.weights = weights
        self.observables = observables
        self.backend = backend

    @classmethod
    def from_pennylane(
        cls, qnode: Any, n_inputs: int, weight_shape: int | Sequence[int], backend: Backend | None = None
    ) -> Self:
        """Convert a PennyLane circuit once, and check the result against PennyLane's own values.

        This needs the `pennylane` extra; the model then runs, and saves, without it. Wire k becomes qubit k. Gate
        angles may be arithmetic on the inputs and weights, with NumPy's trigonometric functions, exp and log.

        Parameters
        ----------
        qnode : pennylane.QNode
            `qnode(inputs, weights)` takes one row, and returns one or more expectation values. Its device and its
            shots are not carried over.
        n_inputs : int
            The length of a row.
        weight_shape : int or tuple of int
            The shape of `weights`. The model takes them flat, as `weights.ravel()` gives them.
        backend : Backend, optional
            Where the model runs. By default, on the exact simulator.

        Returns
        -------
        QuantumModel
            Its observables are the QNode's, in order.

        Examples
        --------
        >>> import pennylane as qml
        >>> @qml.qnode(qml.device("default.qubit"))
        ... def circuit(inputs, weights):
        ...     qml.AngleEmbedding(inputs, wires=[0, 1])
        ...     qml.BasicEntanglerLayers(weights, wires=[0, 1])
        ...     return qml.expval(qml.Z(1))
        >>> QuantumModel.from_pennylane(circuit, 2, (1, 2))([[0.1, 0.2]], [0.3, 0.4]).round(4)
        array([[0.7602]])
        """
        sizes = [weight_shape] if isinstance(weight_shape, Integral) else check_list("weight_shape", weight_shape)
        shape = tuple(check_count("weight_shape", size, 0) for size in sizes)
        model = cls(*convert_qnode(qnode, check_count("n_inputs", n_inputs, 0), shape))
        check_conversion(qnode, model, n_inputs, shape)
        return model.set_params(backend=backend)

    def program(self) -> Program:
        """Return `circuit`, without the observables, compiled to the gate list (`Program`) that backends run.

        Returns
        -------
        Program
            The form that backends take.
        """
        circuit = check_circuit(self.circuit)
        inputs, weights = get_parameter_names(self.inputs, "inputs"), get_parameter_names(self.weights, "weights")
        circuit_names = {parameter.name for parameter in circuit.parameters}
        if unknown := [name for name in inputs + weights if name not in circuit_names]:
            raise ValueError(f"The circuit has no parameters named {unknown}.")
        if len({*inputs, *weights}) < len(inputs) + len(weights):
            raise ValueError("A parameter is listed twice among the inputs and weights.")
        return lower_circuit(circuit, inputs, weights)

    def lowered(self) -> LoweredModel:
        """Return `circuit` as a gate list and `observables` as Pauli sums, the cached form that backends run.

        Returns
        -------
        Lowered
            Both, in the form that backends take.
        """
        circuit = check_circuit(self.circuit)
        inputs, weights = get_parameter_names(self.inputs, "inputs"), get_parameter_names(self.weights, "weights")
        observables: Any = (
            [self.observables]
            if isinstance(self.observables, SparsePauliOp | SparseObservable | Pauli | str)
            else self.observables
        )
        operators = [as_observable(operator) for operator in check_list("observables", observables)]
        observable_snapshots = [_snapshot_observable(operator) for operator in operators]
        cache_key = (inputs, weights, observable_snapshots, list(circuit.qubits))
        if self in _lowering_cache:
            cached_key, cached_gates, cached_result = _lowering_cache[self]
            if cached_key == cache_key and cached_gates == snapshot_gates(circuit):
                return cached_result

        lowered = LoweredModel(self.program(), read_observables(operators, circuit.num_qubits, allow_projectors=True))
        _lowering_cache[self] = cache_key, snapshot_gates(circuit), lowered
        return lowered

    @property
    def n_weights(self) -> int:
        """The number of trainable weights."""
        return len(get_parameter_names(self.weights, "weights"))

    def _prepare_evaluation(
        self, X: ArrayLike | None, theta: ArrayLike
    ) -> tuple[AbstractContextManager[Gradients], Floats, Floats]:
        """Validate the input rows `X` and the circuit weights `theta` for an evaluation.

        Return a context manager that yields the backend's evaluator of expectation values and gradients, then `X` and
        `theta` as float arrays. If `X` is None, there is one row with no columns.
        """
        program, observables = self.lowered()
        rows = (
            np.empty((1, 0)) if X is None else check_array(X, dtype=np.float64, ensure_min_features=0, input_name="X")
        )
        if rows.shape[1] != program.n_inputs:
            raise ValueError(f"The circuit takes {program.n_inputs} inputs, but the data has {rows.shape[1]} columns.")
        weights = check_weights(theta, program.n_weights)
        return open_gradient_method(as_backend(self.backend, "expectations"), program, observables), rows, weights

    def __call__(self, X: ArrayLike | None, theta: ArrayLike) -> Floats:
        """Return the observables' expectation values for each row of `X`, with the circuit's weights set to `theta`.

        Parameters
        ----------
        X : array-like of shape (rows, inputs), or None
            A circuit with no inputs takes None, as one row.
        theta : array-like of shape (weights,)
            The value of each weight.

        Returns
        -------
        ndarray of shape (rows, observables)
            The expectation values.
        """
        method, rows, weights = self._prepare_evaluation(X, theta)
        with method as gradients:
            return gradients.values(rows, weights)

    def value_and_jacobian(self, X: ArrayLike | None, theta: ArrayLike) -> tuple[Floats, Floats]:
        """Return the expectation values on each row of `X`, and their derivatives by the weights at `theta`.

        Parameters
        ----------
        X : array-like of shape (rows, inputs), or None
            A circuit with no inputs takes None, as one row.
        theta : array-like of shape (weights,)
            The value of each weight.

        Returns
        -------
        values : ndarray of shape (rows, observables)
            The expectation values.
        jacobian : ndarray of shape (rows, observables, weights)
            Their derivatives by the weights.
        """
        method, rows, weights = self._prepare_evaluation(X, theta)
        with method as gradients:
            return gradients.jacobian(rows, weights)

    def gradient(self, X: ArrayLike | None, theta: ArrayLike, cotangents: ArrayLike) -> Floats:
        """Return the gradient, by the weights `theta`, of the sum of `cotangents` times the expectation values on `X`.

        Parameters
        ----------
        X : array-like of shape (rows, inputs), or None
            A circuit with no inputs takes None, as one row.
        theta : array-like of shape (weights,)
            The value of each weight.
        cotangents : array-like of shape (rows, observables)
            The factor of each value, such as the derivative of a loss by it.

        Returns
        -------
        ndarray of shape (weights,)
            The gradient of `(cotangents * self(X, theta)).sum()`.
        """
        method, rows, weights = self._prepare_evaluation(X, theta)
        cotangent_array = check_array(cotangents, dtype=np.float64, input_name="cotangents")
        if cotangent_array.shape != (shape := (len(rows), len(self.lowered().observables.offsets))):
            raise ValueError(f"cotangents must have the shape of the values, {shape}, not {cotangent_array.shape}.")
        with method as gradients:
            return gradients.vjp(rows, weights, lambda values: cotangent_array)
