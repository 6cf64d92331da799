"""The kernels and landmark counts among which a model selects for a device."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends import Cost, NominalDevice, Plan
from ketlearn.backends.capabilities import exact_simulator, get_shot_count
from ketlearn.backends.model_api import Candidate, LossTarget, estimate_required_shots, has_auto_shots, select_candidate
from ketlearn.backends.replacement import clone_on_same_backends
from ketlearn.errors import ResourceError
from ketlearn.kernels.analysis.concentration_check import SAMPLE_ROW_COUNT, copy_with_limited_simulator
from ketlearn.kernels.calibration import resolve_calibration_method
from ketlearn.kernels.gram import count_entries, measure_training_inputs, select_landmarks
from ketlearn.kernels.quantum import ProjectedKernel
from ketlearn.kernels.quantum.base import copy_with_backend, list_quantum_kernels
from ketlearn.kernels.search.candidates import KernelSearch, build_kernel_at_decay
from ketlearn.kernels.search.cross_validation import CrossValidation, LearningTask
from ketlearn.kernels.search.selection import PenaltyGrid, select_penalty
from ketlearn.model_selection.row_sampling import select_strided_rows

GIVEN, TUNED, RESCALED, SHOT_ROBUST = "given", "tuned", "rescaled", "shot_robust"
_MAX_SCORED_ROW_COUNT, _MAX_PAIRWISE_SCORED_ROW_COUNT = 800, 400
_LANDMARK_COUNTS = (16, 32, 64, 128)
_MIN_SHOTS_FOR_PAIRS = 64
# The shot noise of the first trial, as a fraction of the expectation values' variance between rows. It is multiplied by
# the square root of their count, because distances average the noise.
_INITIAL_NOISE_FRACTION = 0.02
# At a smaller input scale, the signal is below the shot noise.
_SHOT_ROBUST_SCALE, _SHOT_ROBUST_DECAY = 0.25, 0.75
# The most numbers that a twin may hold over all the pairs of rows that score a candidate.
_MAX_TWIN_VALUE_COUNT = 3 * 10**7


class KernelCandidate(NamedTuple):
    """A kernel, with the column scales and the landmark count of a model that uses it."""

    variant: str
    """GIVEN, TUNED, RESCALED or SHOT_ROBUST."""
    kernel: Any
    column_scales: Floats | None = None
    n_landmarks: int | None = None


def rescale_kernel(kernel: Any) -> Any:
    """Return a projected kernel close to `kernel` whose input scale is at least `_SHOT_ROBUST_SCALE`.

    Any other kernel, or one whose scale is already large enough, is returned unchanged.
    """
    scale = getattr(getattr(kernel, "feature_map", None), "scale", None)
    if not isinstance(kernel, ProjectedKernel) or scale is None:
        return kernel
    ratio = scale / _SHOT_ROBUST_SCALE
    if not 0 < ratio < 1:
        return kernel
    return clone_on_same_backends(kernel).set_params(
        feature_map__scale=_SHOT_ROBUST_SCALE, gamma=kernel.gamma * ratio**2
    )


def make_shot_robust_kernel(X: Floats, entangled: bool = True) -> Any:
    """Return a projected kernel for `X` that needs few shots. It is not searched, so no seed affects its cost."""
    ((family, feature_map),) = KernelSearch(["projected"], entangled=entangled).checked_families(X)
    return build_kernel_at_decay(family, feature_map.set_params(scale=_SHOT_ROBUST_SCALE), X, _SHOT_ROBUST_DECAY)


def iter_kernel_variants(search: KernelSearch, tuned: KernelCandidate, X: Floats) -> Iterator[KernelCandidate]:
    """Yield `tuned`, the best kernel of `search` in exact simulation, then variants more robust to shot noise."""
    yield tuned
    if (kernel := rescale_kernel(tuned.kernel)) is not tuned.kernel:
        yield tuned._replace(variant=RESCALED, kernel=kernel)
    if search.feature_map is None and "projected" in search.families:
        yield KernelCandidate(SHOT_ROBUST, make_shot_robust_kernel(X, search.entangled))


def measures_row_pairs(kernel: Any) -> bool:
    """Return whether the circuit count of `kernel` may grow with the pairs of rows, so that landmarks can reduce it."""
    return not all(isinstance(part, ProjectedKernel) for part in list_quantum_kernels(kernel))


def _list_landmark_counts(kernel: Any, X: Floats) -> list[int]:
    """Return the landmark counts that at least halve the circuits, in descending order."""

    def count_circuits(count: int | None) -> int:
        return copy_with_backend(kernel, NominalDevice()).usage(X, count_entries(len(X), count)).circuits

    counts = [count for count in reversed(_LANDMARK_COUNTS) if 5 * count <= len(X) and measures_row_pairs(kernel)]
    return [count for count in counts if 2 * count_circuits(count) <= count_circuits(None)]


def _can_simulate_quickly(kernel: Any, X: Floats) -> bool:
    """Return whether `kernel` needs no labels and can be simulated on `X` within a small memory limit."""
    if kernel.needs_labels:
        return False
    try:
        copy_with_limited_simulator(kernel).resolve(X).compute(X[:2], None)
    except ResourceError:
        return False
    return True


class KernelPlanner:
    """Selects a `KernelCandidate` for a device, by cross-validation on a sample of the scaled training rows X."""

    def __init__(
        self, X: Floats, task: LearningTask, penalties: PenaltyGrid, calibration: str | None, device: Any, random: Any
    ) -> None:
        self.X, self.task, self.penalties, self.calibration = X, task, penalties, calibration
        self.device, self.random = device, random

    def _get_rows(self, candidate: KernelCandidate, indices: Any = slice(None)) -> Floats:
        """Return the training rows at `indices`, multiplied by any column scales of `candidate`."""
        return self.X[indices] if candidate.column_scales is None else self.X[indices] * candidate.column_scales

    def _compute_loss(self, candidate: KernelCandidate, validation: CrossValidation, backend: Any) -> float:
        """Return the cross-validated loss of `candidate` at its best C, with its kernel measured on `backend`."""
        X, landmark_count = self._get_rows(candidate, validation.rows), candidate.n_landmarks
        kernel = copy_with_backend(candidate.kernel, backend).resolve(X)
        basis_indices = select_landmarks(len(X), landmark_count, getattr(backend, "random_state", None) or 0)
        method = resolve_calibration_method(self.calibration, kernel)
        measured, *_ = measure_training_inputs(kernel, X, basis_indices, bool(landmark_count), method)
        gram = measured.get_gram(np.arange(len(X)))
        n_jobs = exact_simulator(self.device).n_jobs
        outputs: Any = select_penalty(kernel, gram, self.penalties, validation, n_jobs).outputs
        return validation.held_out.compute_loss(outputs)

    def _describe_candidate(self, candidate: KernelCandidate, validation: CrossValidation | None) -> Candidate:
        """Return `candidate` as the device planner's `Candidate`, with functions for its circuits, cost and loss.

        The loss is cross-validated on `validation`. If that is None, the result has no loss function.
        """
        X, kernel, landmark_count = self._get_rows(candidate), candidate.kernel, candidate.n_landmarks
        basis_indices = select_landmarks(len(X), landmark_count, deepcopy(self.random))
        parts = list_quantum_kernels(kernel)
        name = " and ".join(type(part).__name__ for part in parts or [kernel]) + f" ({candidate.variant})"
        if landmark_count:
            name += f", {landmark_count} landmarks"

        def make_requests(backend: Any) -> None:
            resolved = copy_with_backend(kernel, backend).resolve(X, self.task.y)
            measure_training_inputs(resolved, X, basis_indices, bool(landmark_count), None)

        def count_cost(device: Any) -> Cost:
            return copy_with_backend(kernel, device).usage(X, count_entries(len(X), landmark_count))

        described = Candidate(name, candidate, make_requests, count_cost, None, _MIN_SHOTS_FOR_PAIRS)
        if validation is None:
            return described
        described = described._replace(compute_loss=partial(self._compute_loss, candidate, validation))
        if measures_row_pairs(kernel):
            n_qubits = max(part._encode(X[:1], None)[0].n_qubits for part in parts)
            value_count = count_entries(len(validation.rows), landmark_count) * 4**n_qubits
            return described._replace(is_twin_feasible=value_count <= _MAX_TWIN_VALUE_COUNT)
        if isinstance(kernel, ProjectedKernel):
            sample = X[select_strided_rows(X, SAMPLE_ROW_COUNT, distinct=True)]
            values = copy_with_backend(kernel, exact_simulator(self.device)).readings(sample)
            noise_fraction = _INITIAL_NOISE_FRACTION * np.sqrt(values.shape[1])
            return described._replace(min_shots=estimate_required_shots(values, noise_fraction))
        return described

    def select_kernel(
        self, variants: Sequence[KernelCandidate], selects_landmarks: bool
    ) -> tuple[KernelCandidate, Plan] | None:
        """Return the selected candidate and its device `Plan`, or None if there is one candidate and fixed shots.

        `variants[0]` is the best kernel in exact simulation. With `selects_landmarks`, each variant is also tried with
        smaller numbers of Nystrom landmarks.
        """
        X, exact_best = self.X, variants[0]
        candidates = []
        for variant in variants:
            landmark_counts = [exact_best.n_landmarks]
            if selects_landmarks and get_shot_count(self.device):
                landmark_counts += _list_landmark_counts(variant.kernel, X)
            candidates += [variant._replace(n_landmarks=count) for count in landmark_counts]
        if len(candidates) == 1 and not has_auto_shots(self.device):
            return None
        has_row_pairs = any(measures_row_pairs(candidate.kernel) for candidate in candidates)
        max_row_count = _MAX_PAIRWISE_SCORED_ROW_COUNT if has_row_pairs else _MAX_SCORED_ROW_COUNT
        validation = CrossValidation.from_task(self.task, max_row_count, deepcopy(self.random), X)
        target = None
        if validation.folds and _can_simulate_quickly(exact_best.kernel, self._get_rows(exact_best)):
            exact_loss = self._compute_loss(exact_best, validation, exact_simulator(self.device))
            target = LossTarget(exact_loss, validation.held_out.make_tie_tolerance(len(validation.rows)))
        described = [self._describe_candidate(candidate, validation if target else None) for candidate in candidates]
        selected, plan = select_candidate(self.device, described, target, len(validation.rows))
        return selected.model, plan._replace(kernel_variant=selected.model.variant)
