"""Expectation values as features for any scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from qiskit.circuit import QuantumCircuit
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, as_backend, budgeted
from ketlearn.backends.capabilities import takes_amplitudes
from ketlearn.backends.model_api import amplify_errors
from ketlearn.circuits.batches import count_system_qubits
from ketlearn.feature_maps import FeatureMap, as_feature_map
from ketlearn.kernels.input_validation import encode_rows, validate_rows
from ketlearn.kernels.observables import ObservablesLike, as_readout
from ketlearn.validation import check_input_features


class QuantumFeatures(TransformerMixin, BaseEstimator):
    """Transforms each row into expectation values of observables in the quantum state that encodes the row.

    Followed by a linear model, the transformer is a quantum extreme learning machine.

    It computes on the numbers given, so scale the columns first. The circuits that it runs are linear in the rows.

    Parameters
    ----------
    feature_map : feature map or QuantumCircuit
        Gives each row's state.
    observables : str or list, default="XYZ"
        Letters are axes to measure on each qubit. "pairs" is every Pauli string on one or two qubits, and "neighbors"
        those on adjacent qubits. A list holds `SparsePauliOp`s or labels such as "IZZ"; or tuples of qubits, which
        stand for every string within each tuple.
    backend : Backend, optional
        By default, the exact simulator.

    Attributes
    ----------
    feature_map_ : FeatureMap
        The map in use, with its weights resolved.
    n_qubits_ : int
        The qubits that can be measured.

    Examples
    --------
    >>> from ketlearn.feature_maps import ProductMap
    >>> features = QuantumFeatures(ProductMap(), observables="XZ")
    >>> features.fit_transform([[np.pi / 8, 0.0]]).round(3)
    array([[0.707, 0.707, 0.   , 1.   ]])
    >>> features.get_feature_names_out().tolist()
    ['X0', 'Z0', 'X1', 'Z1']
    """

    def __init__(
        self,
        feature_map: FeatureMap | QuantumCircuit,
        observables: ObservablesLike = "XYZ",
        backend: Backend | None = None,
    ) -> None:
        self.feature_map = feature_map
        self.observables = observables
        self.backend = backend

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Fix the feature map's weights and qubit count for the columns of `X`, and validate the parameters.

        No circuit is run.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The training rows.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted model.
        """
        rows = validate_rows(self, X, dtype=np.float64)
        feature_map = as_feature_map(self.feature_map).resolve(rows.shape[1])
        n_qubits = count_system_qubits(encode_rows(feature_map, rows[:1], takes_amplitudes(self.backend)))
        as_readout(self.observables, n_qubits)
        as_backend(self.backend, "expectations")
        self.feature_map_, self.n_qubits_ = feature_map, n_qubits
        return self

    @budgeted
    def transform(self, X: ArrayLike) -> Floats:
        """Return the expectation values of `observables` in the state of each row of `X`.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows, n_observables)
            The expectation values, in the order of `get_feature_names_out`.
        """
        check_is_fitted(self)
        rows = validate_rows(self, X, dtype=np.float64, reset=False)
        batch = encode_rows(self.feature_map_, rows, takes_amplitudes(self.backend))
        readout = as_readout(self.observables, self.n_qubits_)
        with amplify_errors(readout.error_gain):
            expectation_values = as_backend(self.backend, "expectations").expectations(batch, readout.paulis)
        return readout.compute_features(expectation_values)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the name of each output column, which identifies the measured observable.

        Parameters
        ----------
        input_features : array of str, optional
            Only checked against the training columns.

        Returns
        -------
        array of str
            Names such as "X0" or "Z0 Z1".
        """
        check_is_fitted(self)
        check_input_features(self, input_features)
        return np.array(as_readout(self.observables, self.n_qubits_).names, object)
