"""The kernel from the derivatives of two states by a circuit's weights."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, FisherForm, as_backend
from ketlearn.backends.capabilities import supports_method
from ketlearn.backends.model_api import resolve_fisher_protocol
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.feature_maps import FeatureMap
from ketlearn.kernels.bias_correction import GaussianEstimate, KernelEstimate
from ketlearn.kernels.quantum.base import UNRESOLVED_MESSAGE, QuantumKernel
from ketlearn.runtime import interruptible_linalg
from ketlearn.validation import check_choice, check_flag


class FisherKernel(QuantumKernel):
    """The quantum Fisher kernel of Suzuki (2024): by default the mean over weights i of Re <f_i(x)|f_i(y)>.

    f_i(x) is U^dagger B_i U |0>, where B_i is the Pauli generator of weight i's gate and U is the circuit
    before it. A weight in several gates or inside an expression sums them by the chain rule.

    Parameters
    ----------
    feature_map : FeatureMap
        Turns each row into a state. It must have weights, as `AlternatingMap` has.
    backend : Backend, optional
        Where the circuits run. By default, the exact simulator.
    centered : bool, default=False
        Whether to subtract each generator's expectation value from it.
    term_weights : array-like of shape (n_weights,), optional
        Replace the mean by a sum with these non-negative weights.
    information : "fit" or array-like of shape (n_weights, n_weights), optional
        Weigh pairs of terms by this matrix's pseudo-inverse; with `centered=True` that is Suzuki's Eq. 4.38. "fit" asks
        an estimator or `KernelTransformer` to take the Fisher information of its training rows.

    Attributes
    ----------
    protocol_ : {"pairwise", "amplitudes"} or None
        On a kernel that an estimator resolved for a device or twin, the protocol of its first measurement. Noise
        biases the protocols differently, so it is used from then on wherever `fisher_protocol` is "auto".

    Examples
    --------
    >>> from ketlearn.feature_maps import AlternatingMap
    >>> rows = np.linspace(0, 1, 200).reshape(2, 100)
    >>> FisherKernel(AlternatingMap(layers=3))(rows).round(2)
    array([[1.  , 0.58],
           [0.58, 1.  ]])
    """

    protocol_: str | None

    def __init__(
        self,
        feature_map: FeatureMap,
        backend: Backend | None = None,
        centered: bool = False,
        term_weights: ArrayLike | None = None,
        information: ArrayLike | None = None,
    ) -> None:
        self.feature_map = feature_map
        self.backend = backend
        self.centered = centered
        self.term_weights = term_weights
        self.information = information

    def _encode(self, X: Floats, Y: Floats | None, as_gates: bool = True) -> tuple[Any, Any]:
        """Return the circuit batches of `X` and `Y`, or raise ValueError if the feature map has no weights in gates."""
        left, right = super()._encode(X, Y, as_gates)
        if not isinstance(left, CircuitBatch) or not any(left.program.angles.weights_by_slot):
            raise ValueError(
                "FisherKernel needs a feature map with weights in its gates, such as AlternatingMap() "
                "or CircuitMap(circuit, inputs, weights)."
            )
        return left, right

    def _compute_metric(self, n_weights: int) -> Floats:
        """Return the metric on `n_weights` terms: a vector of term weights, or the pseudo-inverse of `information`."""
        if self.information is None:
            if self.term_weights is None:
                return np.full(n_weights, 1 / n_weights)
            metric = np.asarray(self.term_weights, dtype=float)
            if metric.shape != (n_weights,) or not np.isfinite(metric).all() or metric.min() < 0:
                raise ValueError(f"term_weights must be {n_weights} finite numbers of at least 0, not {metric}.")
            return metric
        if self.term_weights is not None:
            raise ValueError("Give term_weights or information, not both.")
        if isinstance(self.information, str):
            check_choice("information", self.information, ["fit"])
            raise ValueError(UNRESOLVED_MESSAGE.format('information="fit"'))
        matrix = np.asarray(self.information, dtype=float)
        if matrix.shape != (n_weights, n_weights) or not np.allclose(matrix, matrix.T):
            raise ValueError(f"information must be a symmetric {n_weights} x {n_weights} matrix.")
        spectrum, vectors = interruptible_linalg.eigh(matrix)
        min_eigenvalue = 1e-10 * np.abs(spectrum).max()
        if spectrum[0] < -min_eigenvalue:
            raise ValueError(f"information must be positive semi-definite, but has the eigenvalue {spectrum[0]:g}.")
        is_retained = spectrum > min_eigenvalue
        return vectors[:, is_retained] / spectrum[is_retained] @ vectors[:, is_retained].T

    def _build_request(self, X: Floats, Y: Floats | None) -> tuple[CircuitBatch, CircuitBatch | None, FisherForm]:
        """Return the arguments of the backend's `fisher` method for `X` and `Y`."""
        left, right = self._encode(X, Y)
        return left, right, FisherForm(self._compute_metric(len(left.weights)), check_flag("centered", self.centered))

    def _prepare_backend(self, request: tuple[CircuitBatch, CircuitBatch | None, FisherForm]) -> Any:
        """Return the backend for `request`, configured with the measurement protocol `protocol_`.

        `request` has the arguments of the backend's `fisher` method. On a resolved kernel, the first request selects
        `protocol_`. An unresolved kernel has no `protocol_`, and its backend is returned unchanged.
        """
        backend = as_backend(self.backend, "fisher")
        if not hasattr(self, "protocol_"):
            return backend
        # A journal may decide the protocol, so it is not known before the rows of the first request are.
        if self.protocol_ is None and supports_method(backend, "select_fisher_protocol"):
            self.protocol_ = backend.select_fisher_protocol(*request)
        return resolve_fisher_protocol(backend, self.protocol_)

    def _copy_fitted_state(self, source: QuantumKernel) -> None:
        """Copy the measurement protocol `protocol_` from `source`, if it has that attribute."""
        if hasattr(source, "protocol_"):
            self.protocol_ = source.protocol_

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        request = self._build_request(X, Y)
        return self._prepare_backend(request).fisher(*request)

    def _compute_estimate(self, X: Floats, Y: Floats | None) -> KernelEstimate:
        """Return the kernel values of `X` and `Y`, with their shot variances if the backend reports them."""
        backend = as_backend(self.backend, "fisher")
        if not (self._shots and supports_method(backend, "fisher_with_variance")):
            return super()._compute_estimate(X, Y)
        request = self._build_request(X, Y)
        return GaussianEstimate(*self._prepare_backend(request).fisher_with_variance(*request))

    def count_terms(self, X: Floats) -> int:
        """Count the kernel's terms, one for each weight of the map.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_columns)
            Rows of the width that the map will get.

        Returns
        -------
        int
            The number of weights.
        """
        return len(self._encode(X[:1], None)[0].weights)

    def resolve(self, X: Floats, y: ArrayLike | None = None) -> Self:
        resolved = super().resolve(X)
        if hasattr(self, "protocol_") or supports_method(self.backend, "select_fisher_protocol"):
            resolved.protocol_ = getattr(self, "protocol_", None)
        if isinstance(self.information, str) and self.information == "fit":
            backend = as_backend(self.backend)
            if not (self.is_exact and supports_method(backend, "fisher_information")):
                raise ValueError(
                    "A Fisher information matrix needs a Hadamard test for every pair of weights, which is not "
                    "measured. Use an exact Simulator, or term_weights for a diagonal metric."
                )
            batch = resolved._encode(X, None)[0]
            resolved.information = backend.fisher_information(batch, check_flag("centered", self.centered))
        return resolved
