"""The feature map interface, and the feature map of a user's circuit."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from qiskit.circuit import Parameter, QuantumCircuit
from sklearn.base import BaseEstimator, clone

from ketlearn.arrays import Floats
from ketlearn.circuits.batches import Batch, CircuitBatch
from ketlearn.circuits.lowering import lower_circuit, sort_parameters_naturally
from ketlearn.validation import check_list, check_number


class FeatureMap(BaseEstimator, ABC):
    """Base class of encodings of a row of numbers as a quantum state. A feature map stores no data."""

    @abstractmethod
    def encode(self, X: Floats) -> Batch:
        """Encode the rows of `X` as quantum states, in the form that a backend accepts.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_columns)
            Finite numbers.

        Returns
        -------
        Batch
            The circuit with each row's inputs, or each row's amplitudes.
        """

    def resolve(self, n_features: int) -> Self:
        """Return a deterministic copy, in which randomly initialised weights are replaced by explicit values.

        Parameters
        ----------
        n_features : int
            The number of columns.

        Returns
        -------
        FeatureMap
            The copy.
        """
        return clone(self)


def get_parameter_names(parameters: Iterable[Parameter | str], name: str = "parameters") -> list[str]:
    """Return the names of `parameters`, a list of Qiskit Parameters or strings.

    Raise ValueError, naming the argument `name`, if an item has another type.
    """
    items = check_list(name, parameters)
    if not all(isinstance(parameter, Parameter | str) for parameter in items):
        raise ValueError(f"{name} must be a list of Qiskit Parameters or of their names, not {parameters!r}.")
    return [parameter.name if isinstance(parameter, Parameter) else parameter for parameter in items]


def check_rows(X: ArrayLike, allow_complex: bool = False) -> NDArray[Any]:
    """Return `X` as a two-dimensional float array, or as a complex array if `X` is complex and `allow_complex`.

    Raise ValueError if `X` is not two-dimensional, or is complex without `allow_complex`.
    """
    rows = np.asarray(X)
    is_complex = rows.dtype.kind == "c"
    if is_complex and not allow_complex:
        raise ValueError("This map takes real rows. Give real and imaginary parts their own columns.")
    if rows.ndim != 2:
        raise ValueError(f"X must have rows and columns, not the shape {rows.shape}.")
    return rows.astype(complex if is_complex else float, copy=False)


class CircuitMap(FeatureMap):
    """Any unitary Qiskit circuit as a feature map.

    Parameters
    ----------
    circuit : QuantumCircuit
        It has no measurements or control flow.
    inputs : sequence of Parameter or str
        The parameter that takes each column, in column order.
    weights : mapping from Parameter or str to float, optional
        The value of every other parameter. The Fisher kernel has a term for each, in this order.
    scale : float, default=1.0
        Multiplies the columns before they enter the circuit.

    Examples
    --------
    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> circuit = QuantumCircuit(2)
    >>> _ = circuit.ry(Parameter("x"), 0), circuit.ry(Parameter("w"), 1)
    >>> CircuitMap(circuit, inputs=["x"], weights={"w": 1.1}).encode(np.array([[0.3]])).n_qubits
    2
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        inputs: Iterable[Parameter | str],
        weights: Mapping[Parameter | str, float] | None = None,
        scale: float = 1.0,
    ) -> None:
        self.circuit = circuit
        self.inputs = inputs
        self.weights = weights
        self.scale = scale

    def encode(self, X: Floats) -> CircuitBatch:
        X = check_rows(X)
        if not isinstance(self.circuit, QuantumCircuit):
            raise ValueError(f"circuit must be a Qiskit QuantumCircuit, not {type(self.circuit).__name__}.")
        if not isinstance(self.weights, Mapping | None):
            raise ValueError(f"weights must map parameters to values, not be a {type(self.weights).__name__}.")
        inputs, weights = get_parameter_names(self.inputs, "inputs"), get_parameter_names(self.weights or {}, "weights")
        circuit_parameter_names = {parameter.name for parameter in self.circuit.parameters}
        if unknown_names := [name for name in inputs + weights if name not in circuit_parameter_names]:
            raise ValueError(f"The circuit has no parameters named {unknown_names}.")
        if len({*inputs, *weights}) < len(inputs) + len(weights):
            raise ValueError("A parameter is listed twice among the inputs and weights.")
        if X.shape[1] != len(inputs):
            raise ValueError(f"The circuit takes {len(inputs)} inputs, but the data has {X.shape[1]} columns.")
        values = np.array([check_number("A weight", value) for value in (self.weights or {}).values()])
        return CircuitBatch(lower_circuit(self.circuit, inputs, weights), check_number("scale", self.scale) * X, values)


def clone_with_weights(feature_map: Any, values: Floats) -> FeatureMap:
    """Return a clone of `feature_map` with its trainable weights set to `values`.

    `values` has the order of the weights in the `CircuitBatch` that `feature_map.encode` returns.
    """
    is_named = isinstance(feature_map, CircuitMap)
    weights = dict(zip(feature_map.weights, values.tolist(), strict=True)) if is_named else values.copy()
    return clone(feature_map).set_params(weights=weights)


def as_feature_map(feature_map: Any) -> FeatureMap:
    """Return `feature_map` as a `FeatureMap`. A circuit becomes a `CircuitMap` with one column per parameter.

    Raises ValueError if `feature_map` is neither a feature map nor a Qiskit circuit.

    Parameters
    ----------
    feature_map : FeatureMap or QuantumCircuit
        A circuit's parameters take the columns in the natural order of their names, with x2 before x10.

    Returns
    -------
    FeatureMap
        The one given, or a `CircuitMap`.
    """
    if isinstance(feature_map, FeatureMap):
        return feature_map
    if isinstance(feature_map, QuantumCircuit):
        return CircuitMap(feature_map, sort_parameters_naturally(feature_map.parameters))
    raise ValueError(f"feature_map must be a ketlearn feature map or a QuantumCircuit, not {feature_map!r}.")
