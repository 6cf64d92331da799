"""Kernels from the expectation values of each state."""

from functools import cache
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit
from scipy.spatial.distance import cdist

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, as_backend, exact_simulator
from ketlearn.backends.capabilities import shares_shots
from ketlearn.backends.model_api import amplify_errors
from ketlearn.circuits.batches import Batch, count_system_qubits
from ketlearn.engine.gram import compute_gaussian_kernel
from ketlearn.feature_maps import FeatureMap
from ketlearn.kernels.base import ColumnEstimator, ColumnFunction, Kernel
from ketlearn.kernels.bias_correction import KernelEstimate, PowerSeriesEstimate, SampledMeans, estimate_gaussian_kernel
from ketlearn.kernels.observables import ObservablesLike, PauliReadout, as_readout
from ketlearn.kernels.quantum.base import UNRESOLVED_MESSAGE, QuantumKernel
from ketlearn.kernels.quantum.shot_covariance import compute_distance_covariance, compute_shot_covariances
from ketlearn.model_selection.row_sampling import select_strided_rows
from ketlearn.validation import check_positive

_MAX_SCALE_ROW_COUNT = 64


class ProjectedKernel(QuantumKernel):
    """exp(-gamma * sum over qubits q of |rho_q(x) - rho_q(y)|_F^2), on reduced states (Huang et al., 2021).

    It needs a few expectation values of each row, each from its own light cone. Shot noise would add to every
    distance, so it is estimated and taken out. A sampled value may therefore pass 1.

    Parameters
    ----------
    feature_map : feature map or QuantumCircuit
        Gives each row's state.
    gamma : float or "scale", default=1.0
        How fast the kernel falls with distance. "scale" asks an estimator to set it from the variance of the training
        rows' expectation values, as scikit-learn's `SVC` does from that of its features.
    backend : Backend, optional
        By default, the exact simulator.
    observables : str or list, default="XYZ"
        The default compares one-qubit states. "pairs" sums over the states of all pairs of qubits, "neighbors" over
        adjacent pairs, and a list of tuples over those groups of qubits. Fewer axes, such as "Z", or a list of
        `SparsePauliOp`s or labels, give exp(-gamma / 2 * the sum of their squared differences).

    Examples
    --------
    >>> from ketlearn.feature_maps import ProductMap
    >>> ProjectedKernel(ProductMap(), gamma=0.5)([[0.0]], [[np.pi / 2]]).round(4)
    array([[0.3679]])
    """

    _takes_purifications = True

    def __init__(
        self,
        feature_map: FeatureMap | QuantumCircuit,
        gamma: float | str = 1.0,
        backend: Backend | None = None,
        observables: ObservablesLike = "XYZ",
    ) -> None:
        self.feature_map = feature_map
        self.gamma = gamma
        self.backend = backend
        self.observables = observables

    @property
    def _uses_bloch_vectors(self) -> bool:
        """Whether `observables` is "XYZ", so that each qubit's Bloch vector is measured."""
        return isinstance(self.observables, str) and self.observables == "XYZ"

    @property
    def _has_unresolved_gamma(self) -> bool:
        """Whether `gamma` is still "scale", which `resolve` replaces by a number."""
        return isinstance(self.gamma, str) and self.gamma == "scale"

    def _check_gamma(self) -> float:
        """Return `gamma`, or raise ValueError if it is not positive or is still "scale"."""
        if self._has_unresolved_gamma:
            raise ValueError(UNRESOLVED_MESSAGE.format('gamma="scale"'))
        return check_positive("gamma", self.gamma)

    def _compute_diagonal(self, X: Floats) -> Floats:
        """Return k(x, x) = 1 for each row x of `X`, without running circuits."""
        return np.ones(len(X))

    def _measure_paulis(self, batch: Batch) -> tuple[Floats, PauliReadout]:
        """Return the (n_rows, n_paulis) expectation values of `batch`, and the `PauliReadout` of `observables`."""
        readout = as_readout(self.observables, count_system_qubits(batch))
        with amplify_errors(readout.error_gain):
            return as_backend(self.backend, "expectations").expectations(batch, readout.paulis), readout

    def _measure_batch(self, batch: Batch) -> Floats:
        """Measure the states of `batch`, and return one row per state in the format of `measurements`."""
        means, readout = self._measure_paulis(batch)
        shots = np.full(len(means), float(self._effective_shots))
        if self._uses_bloch_vectors:
            return np.column_stack([means, shots])
        coordinate_matrix = readout.coordinate_matrix
        return np.column_stack([means @ coordinate_matrix, (1 - means**2).clip(0) @ coordinate_matrix**2, shots])

    def _unpack_measurements(self, measurements: Floats) -> SampledMeans:
        """Split an array that `measurements` returned into means, single-shot variances and shot counts."""
        if not self._uses_bloch_vectors:
            means, shot_variances = np.hsplit(measurements[:, :-1], 2)
            return SampledMeans(means, shot_variances, measurements[:, -1])
        has_shots = measurements.shape[1] % 3  # Release 0.1 stored Bloch vectors without a shots column.
        means = measurements[:, :-1] if has_shots else measurements
        return SampledMeans(means, (1 - means**2).clip(0), measurements[:, -1] * has_shots)

    def readings(self, X: Floats) -> Floats:
        """Return the expectation values of the Pauli strings in `observables`, in the state of each row of `X`.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            Rows that are already checked.

        Returns
        -------
        array of shape (n_rows, n_strings)
            By default, each qubit's Bloch vector in turn.
        """
        return self._measure_paulis(self._encode(X, None)[0])[0]

    def measurements(self, X: Floats) -> Floats:
        """Measure the state of each row of `X`, and return its expectation values followed by the shot count.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            Rows that are already checked.

        Returns
        -------
        array of shape (n_rows, n_values)
            The Bloch vectors, or other observables and their variances; and then the shots, or 0 if they are exact.
        """
        return self._measure_batch(self._encode(X, None)[0])

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        return self._compute_estimate(X, Y).values

    def resolve(self, X: Floats, y: ArrayLike | None = None) -> Self:
        resolved = super().resolve(X)
        if self._has_unresolved_gamma:
            sample = X if self.is_exact else X[select_strided_rows(X, _MAX_SCALE_ROW_COUNT)]
            means = self._unpack_measurements(resolved.measurements(sample)).means
            resolved.gamma = 2 / float(means.shape[1] * means.var()) if means.var() > 1e-20 else 1.0
        return resolved

    def _copy_for_cost_count(self) -> QuantumKernel:
        """Return an exact copy with gamma=1, which requests the same circuits and needs no `resolve`."""
        return super()._copy_for_cost_count().set_params(gamma=1.0)

    def _estimate_from_measurements(
        self, X: Floats, Y: Floats | None, left: Floats, right: Floats | None
    ) -> KernelEstimate:
        """Return the estimate of the kernel from `left` and `right`, the `measurements` of `X` and `Y`.

        A power is the same kernel with a multiple of `gamma`. Correlated shot errors bias it by the square of that
        multiple, so powers above 1 are corrected for them.
        """

        @cache
        def compute_covariance_term() -> Floats:
            simulator = exact_simulator(self.backend)
            batches = [batch for batch in self._encode(X, Y) if batch]
            covariances = [compute_shot_covariances(batch, self._shots, simulator) for batch in batches]
            means = [
                self._unpack_measurements(measurements).means
                for measurements in (left, right)
                if measurements is not None
            ]
            return compute_distance_covariance(means[0], means[-1], covariances[0], covariances[-1])

        def estimate_power(exponent: int) -> Floats:
            values = MeasuredProjectedKernel(self).compute_power(left, right, exponent)
            if exponent > 1 and self._shots and self._uses_bloch_vectors and shares_shots(self.backend):
                log_bias = (exponent * self._check_gamma()) ** 2 / 2 * compute_covariance_term()
                values *= np.exp(-log_bias.clip(-1, 1))
            return values

        return PowerSeriesEstimate.from_powers(estimate_power)

    def _compute_estimate(self, X: Floats, Y: Floats | None) -> KernelEstimate:
        """Measure the states of `X` and `Y`, and return their kernel values as an estimate without shot bias."""
        self._check_gamma()
        left, right = self._encode(X, Y)
        return self._estimate_from_measurements(
            X, Y, self._measure_batch(left), self._measure_batch(right) if right else None
        )

    def _make_column_estimator(self, X: Floats) -> ColumnEstimator:
        """Measure `X` once, and return a function from `(row_indices, column_index)` to those entries' estimate."""
        self._check_gamma()
        measurements = self.measurements(X)
        return lambda row_indices, column_index: self._estimate_from_measurements(
            X[[column_index]], X[row_indices], measurements[[column_index]], measurements[row_indices]
        )

    def on_demand(self, X: Floats) -> ColumnFunction:
        gamma, measurements = self._check_gamma(), self.measurements(X)
        if self._shots:
            return lambda row_indices, column_index: MeasuredProjectedKernel(self).compute(
                measurements[[column_index]], measurements[row_indices]
            )[0]
        means = self._unpack_measurements(measurements).means
        return lambda row_indices, column_index: np.exp(
            -gamma / 2 * cdist(means[row_indices], means[[column_index]], "sqeuclidean")[:, 0]
        )


class MeasuredProjectedKernel(Kernel):
    """A projected kernel whose input rows are the output of `ProjectedKernel.measurements`.

    If either operand has Bloch vectors without a shots column, both are treated as exact.
    """

    def __init__(self, kernel: ProjectedKernel) -> None:
        self.kernel = kernel

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        """Return the kernel values between the measurements `X` and `Y`, without shot bias."""
        return self.compute_power(X, Y, 1)

    def compute_power(self, X: Floats, Y: Floats | None, exponent: int) -> Floats:
        """Estimate the kernel raised to `exponent`, without shot bias."""
        gamma = exponent * self.kernel._check_gamma()
        operands = [X] if Y is None else [X, Y]
        lacks_shot_counts = self.kernel._uses_bloch_vectors and not all(operand.shape[1] % 3 for operand in operands)
        left, right = self.kernel._unpack_measurements(X), None if Y is None else self.kernel._unpack_measurements(Y)
        with exact_simulator(self.kernel.backend).running() as context:
            if not lacks_shot_counts and any(operand[:, -1].any() for operand in operands):
                return estimate_gaussian_kernel(left, right, gamma, context.workers, context.memory_limit_bytes)
            # The squared Frobenius distance is half that between Bloch vectors.
            right_means = None if right is None else np.ascontiguousarray(right.means)
            return compute_gaussian_kernel(
                np.ascontiguousarray(left.means), right_means, gamma / 2, context.workers, context.memory_limit_bytes
            )
