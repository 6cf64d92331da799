"""The base class of the quantum kernels, and functions that copy a kernel to other backends."""

import math
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, Cost, Plan, exact_simulator
from ketlearn.backends.capabilities import get_exact_backend, get_shot_count, is_exact, takes_amplitudes
from ketlearn.backends.model_api import apply_plan, count_request_cost
from ketlearn.backends.replacement import clone_on_same_backends, iter_devices, iter_parts
from ketlearn.circuits.batches import PurifiedBatch
from ketlearn.feature_maps import FeatureMap, as_feature_map
from ketlearn.kernels.base import Kernel
from ketlearn.kernels.input_validation import encode_rows

UNRESOLVED_MESSAGE = "{} needs training rows: use the kernel in an estimator or KernelTransformer, or call resolve(X)."


class QuantumKernel(Kernel):
    """A kernel on the states of one feature map."""

    feature_map: FeatureMap | QuantumCircuit
    backend: Backend | None
    _takes_purifications = False

    def _encode(self, X: Floats, Y: Floats | None, as_gates: bool = False) -> tuple[Any, Any]:
        """Return the feature map's batches of states for `X` and for `Y` (None if `Y` is None).

        Both batches share one circuit and one draw of its weights. With `as_gates`, input states are prepared by gates
        even if the backend accepts amplitudes.
        """
        from_amplitudes = not as_gates and takes_amplitudes(self.backend)
        batch: Any = encode_rows(
            as_feature_map(self.feature_map), X if Y is None else np.vstack([X, Y]), from_amplitudes
        )
        if isinstance(batch, PurifiedBatch) and not self._takes_purifications:
            raise ValueError(
                "After a circuit, mixed states and shadows serve only a ProjectedKernel. A circuit changes no overlap, "
                "so for a FidelityKernel use StateMap() without one."
            )
        if Y is None:
            return batch, None
        return batch._replace(rows=batch.rows[: len(X)]), batch._replace(rows=batch.rows[len(X) :])

    def resolve(self, X: Floats, y: ArrayLike | None = None) -> Self:
        resolved = clone_on_same_backends(self)
        resolved.feature_map = as_feature_map(self.feature_map).resolve(X.shape[1])
        return resolved

    @property
    def is_exact(self) -> bool:
        """Whether `backend` has no shot noise and no device noise."""
        return is_exact(self.backend)

    @property
    def _shots(self) -> int:
        """The backend's shots per circuit, or 0 if it does not sample."""
        return get_shot_count(self.backend)

    @property
    def _effective_shots(self) -> int:
        """The shots per circuit, divided by the factor by which the backend's error mitigation raises the variance."""
        return math.ceil(self._shots / getattr(self.backend, "variance_gain", 1))

    @property
    def _has_shot_model(self) -> bool:
        """Whether `backend` samples shots, so that functions of the values need a bias correction."""
        return bool(self._shots)

    def _copy_fitted_state(self, source: QuantumKernel) -> None:
        """Copy the fitted attributes of `source`, a kernel with the same parameters."""

    def _make_exact(self) -> None:
        """Replace `backend`, in place, by one without shots or noise."""
        self.backend = get_exact_backend(self.backend)

    def _copy_for_cost_count(self) -> QuantumKernel:
        """Return an exact copy that requests the same circuits and can be evaluated without `resolve`."""
        return cast(QuantumKernel, copy_with_exact_simulator(self))

    def usage(self, X: Floats, n_entries: int) -> Cost:
        def make_request(backend: Backend) -> None:
            self._copy_for_cost_count().set_params(backend=backend).compute(X[:1], None)

        return count_request_cost(self.backend, make_request, len(X), n_entries)


def list_quantum_kernels(kernel: Kernel) -> list[QuantumKernel]:
    """Return every `QuantumKernel` in `kernel`, including `kernel` itself."""
    return [part for part in iter_parts(kernel) if isinstance(part, QuantumKernel)]


def get_max_tolerance(kernel: Kernel) -> float | None:
    """Return the largest simulation tolerance of the backends in `kernel`, or None if none has one."""
    return max(
        filter(None, (exact_simulator(part.backend).tolerance for part in list_quantum_kernels(kernel))), default=None
    )


def copy_fitted_state(target: Kernel, source: Kernel) -> None:
    """Copy the fitted attributes of each quantum kernel in `source` to the corresponding kernel in `target`."""
    if isinstance(target, QuantumKernel):
        target._copy_fitted_state(cast(QuantumKernel, source))
    for target_operand, source_operand in zip(
        target._get_operands().values(), source._get_operands().values(), strict=True
    ):
        copy_fitted_state(target_operand, source_operand)


def _copy_kernel(kernel: Kernel) -> Kernel:
    """Return a clone of `kernel` that keeps its backends and its fitted state."""
    copy = clone_on_same_backends(kernel)
    copy_fitted_state(copy, kernel)
    return copy


def copy_with_backend(kernel: Kernel, backend: Backend | None) -> Kernel:
    """Return a copy of `kernel` whose quantum kernels run on `backend`. With None, their backends are unchanged."""
    copy = _copy_kernel(kernel)
    if backend is not None:
        for part in list_quantum_kernels(copy):
            part.backend = backend
    return copy


def apply_kernel_plan(kernel: Kernel, plan: Plan | None) -> Kernel:
    """Return a copy of `kernel` whose devices use the shot count in `plan` in place of shots="auto".

    If `plan` is None, return `kernel` itself.
    """
    if plan is None:
        return kernel
    copy = _copy_kernel(kernel)
    for part in list_quantum_kernels(copy):
        part.backend = apply_plan(part.backend, plan)
    return copy


def resolve_with_plan(kernel: Kernel, plan: Plan | None, X: Floats, y: ArrayLike | None = None) -> Kernel:
    """Return `kernel.resolve(X, y)`, measured with the shots of `plan`. The result keeps the backends of `kernel`."""
    if plan is None:
        return kernel.resolve(X, y)
    planned = apply_kernel_plan(kernel, plan)
    part_pairs = zip(list_quantum_kernels(planned), list_quantum_kernels(kernel), strict=True)
    original_backends = {id(planned_part.backend): part.backend for planned_part, part in part_pairs}
    resolved = planned.resolve(X, y)
    for part in list_quantum_kernels(resolved):
        part.backend = original_backends.get(id(part.backend), part.backend)
    return resolved


def get_shared_device(kernel: Kernel) -> Any:
    """Return the device (or twin, its local simulation) that is the backend of every quantum kernel in `kernel`.

    Return None if their backends differ, or if the backend is not a device.
    """
    first, *others = [part.backend for part in list_quantum_kernels(kernel)] or [None]
    is_device = next(iter_devices(first), None) is first
    return first if is_device and all(backend is first for backend in others) else None


def copy_with_exact_simulator(kernel: Kernel) -> Kernel:
    """Return a copy of `kernel` without shots, noise or error mitigation."""
    copy = _copy_kernel(kernel)
    for part in list_quantum_kernels(copy):
        part._make_exact()
    return copy
