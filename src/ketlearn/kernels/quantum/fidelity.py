"""Kernels from the overlap of two states."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, as_backend
from ketlearn.backends.capabilities import supports_method
from ketlearn.backends.protocols import PROTOCOLS
from ketlearn.circuits.batches import CircuitBatch, DensityBatch, ShadowBatch
from ketlearn.errors import TruncationWarning
from ketlearn.feature_maps import FeatureMap
from ketlearn.kernels.base import ColumnFunction, check_kernel_inputs
from ketlearn.kernels.bias_correction import BinomialEstimate, KernelEstimate
from ketlearn.kernels.input_validation import takes_states
from ketlearn.kernels.quantum.base import UNRESOLVED_MESSAGE, QuantumKernel
from ketlearn.validation import check_choice, check_count, check_number

_MITIGATION_ROW_COUNT = 8
_MAX_CACHED_AMPLITUDES = 1 << 22


class FidelityKernel(QuantumKernel):
    """The fidelity |<psi(x)|psi(y)>|^2 between the states of two rows.

    Parameters
    ----------
    feature_map : FeatureMap or QuantumCircuit
        Turns each row into a state.
    backend : Backend, optional
        Where the circuits run. By default, the exact simulator.
    protocol : "inversion" or "swap", default="inversion"
        How the value is measured. They agree when exact, and differ in shot noise and under gate noise.
    mitigation : float or "fit", optional
        Undo a global depolarising channel: the probability that the measured circuit ends fully mixed.
        "fit" asks an estimator to measure it on the diagonal of its first few training rows.

    Examples
    --------
    >>> from ketlearn.feature_maps import ZZMap
    >>> FidelityKernel(ZZMap())([[0.1, 0.2], [0.3, 0.1]]).round(3)
    array([[1.   , 0.883],
           [0.883, 1.   ]])
    """

    def __init__(
        self,
        feature_map: FeatureMap | QuantumCircuit,
        backend: Backend | None = None,
        protocol: str = "inversion",
        mitigation: float | str | None = None,
    ) -> None:
        self.feature_map = feature_map
        self.backend = backend
        self.protocol = protocol
        self.mitigation = mitigation

    def _make_exact(self) -> None:
        """Replace `backend`, in place, by one without shots or noise, and set `mitigation` to None."""
        super()._make_exact()
        self.mitigation = None

    def _measure_overlaps(self, X: Floats, Y: Floats | None) -> tuple[Floats, float]:
        """Return the unmitigated kernel values of `X` and `Y`, and the value of a fully mixed state, 2**-n_qubits."""
        left, right = self._encode(X, Y)
        protocol = check_choice("protocol", self.protocol, PROTOCOLS)
        return as_backend(self.backend, "overlaps").overlaps(left, right, protocol), 0.5**left.n_qubits

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        if self.mitigation is None:
            return self._measure_overlaps(X, Y)[0]
        if self.mitigation == "fit":
            raise ValueError(UNRESOLVED_MESSAGE.format('mitigation="fit"'))
        depolarizing_probability = check_number("mitigation", self.mitigation, 0, 1)
        if depolarizing_probability == 1:
            raise ValueError("The state is fully mixed (mitigation=1), so no kernel value can be recovered.")
        values, mixed_value = self._measure_overlaps(X, Y)
        values -= depolarizing_probability * mixed_value
        values /= 1 - depolarizing_probability
        return values

    def resolve(self, X: Floats, y: ArrayLike | None = None) -> Self:
        resolved = super().resolve(X)
        if self.mitigation == "fit":
            gram, mixed_value = resolved._measure_overlaps(X[:_MITIGATION_ROW_COUNT], None)
            resolved.mitigation = float(np.clip((1 - np.diag(gram).mean()) / (1 - mixed_value), 0, 1))
        return resolved

    def _compute_estimate(self, X: Floats, Y: Floats | None) -> KernelEstimate:
        """Return the kernel values of `X` and `Y`, with a binomial model of their shot noise if the backend samples."""
        values = self.compute(X, Y)
        if not self._shots:
            return KernelEstimate(values)
        min_value = -1.0 if self.protocol == "swap" else 0.0
        depolarizing_probability = float(self.mitigation or 0)
        mixed_value = 0.5 ** self._encode(X[:1], None)[0].n_qubits
        offset = (min_value - depolarizing_probability * mixed_value) / (1 - depolarizing_probability)
        slope = (1 - min_value) / (1 - depolarizing_probability)
        return BinomialEstimate(values, self._effective_shots, offset, slope)

    def _compute_diagonal(self, X: Floats) -> Floats:
        """Return k(x, x) for each row x of `X`. For exact, pure, unmitigated states it is 1, and nothing is run."""
        is_one = self.is_exact and not self.mitigation and not takes_states(self)  # Input states may be mixed.
        return np.ones(len(X)) if is_one else super()._compute_diagonal(X)

    def on_demand(self, X: Floats) -> ColumnFunction:
        batch, backend = self._encode(X, None)[0], as_backend(self.backend)
        has_states = (
            self.is_exact and supports_method(backend, "states") and not isinstance(batch, DensityBatch | ShadowBatch)
        )
        if not has_states or self.mitigation or len(X) << batch.n_qubits > _MAX_CACHED_AMPLITUDES:
            return super().on_demand(X)
        states = backend.states(batch)
        return lambda row_indices, column_index: np.square(
            np.abs(states[row_indices] @ states[column_index].conj()), dtype=float
        )


class TruncatedFidelityKernel(QuantumKernel):
    """The fidelity of matrix product states truncated to `max_bond`, for maps too entangled to simulate exactly.

    A call warns with a bound on the error whenever a state was truncated; `with_error` returns that bound.

    Parameters
    ----------
    feature_map : FeatureMap or QuantumCircuit
        Turns each row into a state. It must be made of gates.
    max_bond : int, default=16
        The largest bond dimension.
    backend : Simulator, optional
        Sets the threads and the memory. It has no shots or noise.

    Examples
    --------
    >>> from ketlearn.feature_maps import HeisenbergMap
    >>> rows = np.linspace(0, 0.01, 80).reshape(2, 40)
    >>> values, error = TruncatedFidelityKernel(HeisenbergMap(steps=8), max_bond=4).with_error(rows)
    >>> error < 0.01
    True
    """

    def __init__(
        self, feature_map: FeatureMap | QuantumCircuit, max_bond: int = 16, backend: Backend | None = None
    ) -> None:
        self.feature_map = feature_map
        self.max_bond = max_bond
        self.backend = backend

    def _copy_for_cost_count(self) -> QuantumKernel:
        """Return an untruncated `FidelityKernel` on the same feature map, which has the circuits to count."""
        return FidelityKernel(self.feature_map)

    def with_error(self, X: ArrayLike, Y: ArrayLike | None = None) -> tuple[Floats, float]:
        """Return the kernel between `X` and `Y` and a bound on its truncation error, without issuing a warning.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The rows.
        Y : array-like of shape (n_others, n_columns), optional
            Other rows. Without them, X is compared with itself.

        Returns
        -------
        values : ndarray of shape (n_rows, n_others)
            The kernel values.
        error : float
            A bound on any one's distance from the exact fidelity.
        """
        left, right = self._encode(*check_kernel_inputs(self, X, Y), as_gates=True)
        backend = as_backend(self.backend)
        if not (self.is_exact and supports_method(backend, "truncated_overlaps") and isinstance(left, CircuitBatch)):
            raise ValueError("Truncation needs a map made of gates, on a Simulator without shots or noise.")
        return backend.truncated_overlaps(left, right, check_count("max_bond", self.max_bond))

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        values, error = self.with_error(X, Y)
        if error > 1e-10:
            message = f"With max_bond={self.max_bond}, a kernel value may be off by up to {error:.2g}."
            warnings.warn(message, TruncationWarning, stacklevel=3)
        return values
