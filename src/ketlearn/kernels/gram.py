"""The Gram stage of a kernel model: landmarks, calibration, stored measurements and cost. It needs no labels."""

from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, Cost, Plan, Simulator, as_backend
from ketlearn.errors import ResourceError
from ketlearn.kernels.analysis.concentration_check import warn_if_concentrated
from ketlearn.kernels.base import Kernel
from ketlearn.kernels.calibration import calibrate, is_above_noise_floor, resolve_calibration_method
from ketlearn.kernels.quantum import FidelityKernel, ProjectedKernel
from ketlearn.kernels.quantum.base import (
    apply_kernel_plan,
    copy_fitted_state,
    copy_with_backend,
    list_quantum_kernels,
    resolve_with_plan,
)
from ketlearn.kernels.quantum.projected import MeasuredProjectedKernel
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.runtime.threads import Workers
from ketlearn.validation import check_count

_ENTRIES_PER_BATCH = 1 << 22
_MIN_ROWS_PER_BATCH = 1024


def _make_row_slices(n_rows: int, batch_size: int) -> list[slice]:
    """Split `n_rows` rows into consecutive slices of `batch_size`."""
    return [slice(start, start + batch_size) for start in range(0, n_rows, batch_size)]


def compute_kernel_expansion(kernel: Kernel, X: Floats, basis: Floats, coefficients: Floats) -> Floats:
    """Return `kernel(X, basis) @ coefficients`, computed in batches of rows to limit memory."""
    shape = len(X), coefficients.shape[1]
    require_memory(8 * shape[0] * shape[1], resolve_memory_limit(), f"A result of shape {shape}", "Use fewer rows.")
    out = np.zeros(shape)
    if len(basis):
        with Workers() as workers:
            for rows in _make_row_slices(len(X), max(_MIN_ROWS_PER_BATCH, _ENTRIES_PER_BATCH // len(basis))):
                values, out_batch = kernel.compute(X[rows], basis), out[rows]
                tiles = _make_row_slices(len(values), _MIN_ROWS_PER_BATCH // 2)
                workers.map(lambda tile: np.matmul(values[tile], coefficients, out=out_batch[tile]), tiles)  # noqa: B023
    return out


def select_landmarks(row_count: int, n_landmarks: int | None, random_state: Any) -> Any:
    """Return the indices of `n_landmarks` random rows out of `row_count`, to serve as Nystrom landmarks.

    If `n_landmarks` is None or at least `row_count`, return `slice(None)`, which selects every row without a copy.
    """
    if n_landmarks is None or check_count("n_landmarks", n_landmarks) >= row_count:
        return slice(None)
    return sample_rows(row_count, n_landmarks, random_state)


def _compute_whitening_matrix(gram: Floats) -> Floats:
    """Return W such that `kernel(X, landmarks) @ W` are Nystrom features, from the landmarks' Gram matrix `gram`."""
    spectrum, vectors = interruptible_linalg.eigh(gram)
    is_retained = is_above_noise_floor(spectrum)
    return vectors[:, is_retained] / np.sqrt(spectrum[is_retained]) if is_retained.any() else np.zeros((len(gram), 1))


class TrainingInputs(NamedTuple):
    """The training matrix for a solver, with the linear map that converts new rows to the same form.

    A new row's inputs are its kernel values against the training rows (or the Nystrom landmarks, if
    `has_landmarks`), multiplied by `projection` unless that is None.
    """

    inputs: Floats
    """The Gram matrix or, with landmarks, each row's Nystrom features."""
    projection: Floats | None
    has_landmarks: bool

    def get_gram(self, row_indices: Any) -> Floats:
        """Return the Gram matrix of the training rows at `row_indices`."""
        if self.has_landmarks:
            return self.inputs[row_indices] @ self.inputs[row_indices].T
        return self.inputs if len(row_indices) == len(self.inputs) else self.inputs[np.ix_(row_indices, row_indices)]


def count_entries(n_rows: int, n_landmarks: int | None) -> int:
    """Return the number of kernel values that training on `n_rows` rows computes.

    `n_landmarks` is the number of Nystrom landmarks, or None for one triangle of the full Gram matrix.
    """
    n_basis = min(n_rows, n_landmarks or n_rows)
    return n_basis * (n_basis + 1) // 2 + (n_rows * n_basis if n_landmarks else 0)


def measure_training_inputs(
    kernel: Kernel,
    X: Floats,
    basis_indices: Any,
    has_landmarks: bool,
    calibration: str | None,
    only_basis: bool = False,
) -> tuple[TrainingInputs, Floats, Floats | None]:
    """Evaluate `kernel` between the training rows `X` and the basis `X[basis_indices]`, to prepare a solver's inputs.

    The basis is the Nystrom landmarks if `has_landmarks`, and otherwise all training rows. Return three values:
    (1) the Nystrom features of `X`, or else the Gram matrix made positive semi-definite by the method
    `calibration`; (2) the unrepaired Gram matrix of the basis; (3) the measured expectation values of the basis
    rows, or None unless `kernel` is a sampled or noisy `ProjectedKernel`. `only_basis` states that `X` equals the
    basis, which saves a second evaluation.
    """
    points = X
    if isinstance(kernel, ProjectedKernel) and not kernel.is_exact:
        kernel, points = MeasuredProjectedKernel(kernel), kernel.measurements(X)
    gram = kernel.compute(points[basis_indices], None)
    basis_measurements = None if points is X else points[basis_indices]
    if not has_landmarks:
        inputs, projection = (gram, None) if calibration is None else calibrate(gram, calibration)
        return TrainingInputs(inputs, projection, has_landmarks=False), gram, basis_measurements
    projection = _compute_whitening_matrix(gram)
    features = (
        gram @ projection if only_basis else compute_kernel_expansion(kernel, points, points[basis_indices], projection)
    )
    return TrainingInputs(features, projection, has_landmarks=True), gram, basis_measurements


class GramModel(BaseEstimator):
    """Base class of estimators that evaluate `kernel_` against `basis_`: stored training rows or Nystrom landmarks."""

    kernel: Any
    backend: Backend | None
    kernel_: Kernel
    basis_: Floats
    basis_measurements_: Floats | None
    """The projected kernel's measurements of `basis_`. Measuring again would cost shots and give other values."""

    def set_params(self, **params: Any) -> Self:
        """Set parameters as scikit-learn does. Setting a backend also moves a fitted `kernel_` to that backend.

        Parameters
        ----------
        **params : dict
            The new value of each parameter, by name.

        Returns
        -------
        self
            The model.
        """
        super().set_params(**params)
        if hasattr(self, "kernel_") and any("backend" in name.split("__") for name in params):
            as_backend(self.backend)
            self.kernel_ = copy_with_backend(self.kernel_, None)
            fitted_kernels = list_quantum_kernels(self.kernel_)
            user_kernels = list_quantum_kernels(self.kernel) if isinstance(self.kernel, Kernel) else []
            for index, fitted_kernel in enumerate(fitted_kernels):
                user_kernel = (
                    user_kernels[index if len(user_kernels) == len(fitted_kernels) else 0] if user_kernels else None
                )
                fitted_kernel.backend = user_kernel.backend if user_kernel and self.backend is None else self.backend
                if isinstance(fitted_kernel, FidelityKernel) and isinstance(user_kernel, FidelityKernel):
                    # A fitted mitigation is valid only on the backend that it was measured on.
                    fitted_kernel.mitigation = user_kernel.mitigation
        return self

    def _get_plan(self) -> Plan | None:
        """Return the `Plan` (the shots and model selected for a device), which is None in this base class."""
        return None

    def _get_planned_kernel(self) -> Kernel:
        """Return `kernel_` with the shot count that `fit` selected for the quantum device, if `fit` selected one."""
        return apply_kernel_plan(self.kernel_, self._get_plan())

    def _measure_training_inputs(
        self,
        X: Floats,
        n_landmarks: int | None,
        calibration: str | None,
        random_state: Any,
        checks_concentration: bool = True,
        only_basis: bool = False,
    ) -> TrainingInputs:
        """Evaluate `kernel_` on the training rows `X`, and return the Gram matrix or Nystrom features for a solver.

        Set `basis_` to `n_landmarks` random rows (Nystrom landmarks), or to all rows if `n_landmarks` is None, and
        record the circuit and shot counts. `calibration` names the method that makes the Gram matrix positive
        semi-definite. With `only_basis`, only the landmarks are evaluated. With `checks_concentration`, a
        `ConcentrationWarning` is issued if the kernel's values are concentrated (too similar to distinguish the rows).
        """
        method = resolve_calibration_method(calibration, self.kernel_, n_landmarks)
        basis_indices = select_landmarks(len(X), n_landmarks, random_state)
        if only_basis:
            X, basis_indices = X[basis_indices], slice(None)
        kernel = self._get_planned_kernel()
        inputs, gram, basis_measurements = measure_training_inputs(
            kernel, X, basis_indices, n_landmarks is not None, method, only_basis
        )
        copy_fitted_state(self.kernel_, kernel)
        if checks_concentration:
            warn_if_concentrated(self.kernel_, X[basis_indices], gram)
        self._store_basis_and_usage(
            X[basis_indices], basis_measurements, len(X), count_entries(len(X), None if only_basis else n_landmarks)
        )
        return inputs

    def _store_basis_and_usage(self, basis: Floats, measurements: Floats | None, n_rows: int, n_entries: int) -> None:
        """Store the rows that predictions are compared with, and the circuit and shot counts of training.

        `basis` holds the training rows or Nystrom landmarks, and `measurements` their expectation values for a noisy
        projected kernel, or None. Training computed `n_entries` kernel values among `n_rows` rows.
        """
        self.basis_, self.basis_measurements_ = basis, measurements
        self.n_measured_rows_, self.n_entries_ = n_rows, n_entries
        # Counting requires planning the circuit. An exact kernel's count cannot change, so it is computed on demand.
        self.usage_: tuple[int, int] | str | None = "exact" if self.kernel_.is_exact else None
        if self.usage_ is None:
            with suppress(ValueError, ResourceError):  # A state with no circuit has no cost, and still trains.
                self.usage_ = self._get_training_usage()

    def _restrict_basis(self, is_retained: Any) -> None:
        """Keep only the rows of `basis_` and `basis_measurements_` at which the mask `is_retained` is True."""
        self.basis_ = self.basis_[is_retained]
        if self.basis_measurements_ is not None:
            self.basis_measurements_ = self.basis_measurements_[is_retained]

    def _compute_basis_kernel(self, X: Floats, coefficients: Floats | None, plan: Plan | None = None) -> Floats:
        """Return `kernel_(X, basis_) @ coefficients`, or the kernel matrix alone if `coefficients` is None.

        `basis_` holds the stored training rows or Nystrom landmarks. `plan` gives the shot count for a device with
        shots="auto", and defaults to the one selected in `fit`. If a fidelity kernel's error mitigation is not yet
        fitted, `kernel_` is first replaced by a resolved copy.
        """
        plan = plan or self._get_plan()
        if any(
            isinstance(part, FidelityKernel) and part.mitigation == "fit" for part in list_quantum_kernels(self.kernel_)
        ):
            self.kernel_ = resolve_with_plan(self.kernel_, plan, self.basis_)
        kernel, basis = apply_kernel_plan(self.kernel_, plan), self.basis_
        if self.basis_measurements_ is not None and isinstance(kernel, ProjectedKernel):
            kernel, X, basis = MeasuredProjectedKernel(kernel), kernel.measurements(X), self.basis_measurements_
        return (
            kernel.compute(X, basis)
            if coefficients is None
            else compute_kernel_expansion(kernel, X, basis, coefficients)
        )

    def training_cost(self, backend: Backend | None = None) -> Cost:
        """Return the cost of measuring this model's training kernel values on `backend`. Nothing is run.

        Parameters
        ----------
        backend : Backend, optional
            By default, the one that the model runs on.

        Returns
        -------
        Cost
            The circuits, shots and seconds of the training matrix.
        """
        check_is_fitted(self, "n_entries_")
        if not self.n_measured_rows_:
            return Cost()
        row = self.basis_[0] if len(self.basis_) else np.ones(self.basis_.shape[1])
        rows = np.broadcast_to(row, (self.n_measured_rows_, len(row)))
        return apply_kernel_plan(copy_with_backend(self.kernel_, backend), self._get_plan()).usage(
            rows, self.n_entries_
        )

    def _get_training_usage(self) -> tuple[int, int]:
        """Return the number of circuits and of shots that training used."""
        check_is_fitted(self, "n_entries_")
        if isinstance(self.usage_, tuple):
            return self.usage_
        cost = self.training_cost(Simulator() if self.usage_ == "exact" else None)
        return cost.circuits, cost.shots

    @property
    def n_circuits_(self) -> int:
        """The number of circuits that the training kernel values took, on the backend used in `fit`."""
        return self._get_training_usage()[0]

    @property
    def n_shots_(self) -> int:
        """The total number of shots that the training kernel values took, on the backend used in `fit`."""
        return self._get_training_usage()[1]
