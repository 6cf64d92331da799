"""The fit that supervised kernel models share: select a kernel, check the cost, then measure and solve."""

from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats, Indices
from ketlearn.backends import Plan, budgeted, exact_simulator
from ketlearn.backends.model_api import check_cost, has_auto_shots
from ketlearn.backends.replacement import iter_devices
from ketlearn.errors import ResourceError
from ketlearn.kernels.analysis.concentration_check import select_simulated_kernel
from ketlearn.kernels.base import Kernel, as_kernel
from ketlearn.kernels.gram import GramModel, TrainingInputs
from ketlearn.kernels.input_validation import requires_unscaled_rows, validate_rows
from ketlearn.kernels.quantum.base import copy_with_backend, get_shared_device, resolve_with_plan
from ketlearn.kernels.scaling import BoundedScaler
from ketlearn.kernels.search.candidates import KernelSearch
from ketlearn.kernels.search.cross_validation import CrossValidation, Grams, LearningTask
from ketlearn.kernels.search.device_candidates import GIVEN, TUNED, KernelCandidate, KernelPlanner, iter_kernel_variants
from ketlearn.kernels.search.selection import (
    SEARCH_ROW_COUNT,
    THOROUGH_SEARCH_ROW_COUNT,
    PenaltyGrid,
    can_simulate,
    make_candidates,
    search_kernels,
    select_penalty,
)
from ketlearn.kernels.svm.solvers import LinearSolution
from ketlearn.model_selection.folds import encode_row_values
from ketlearn.runtime.threads import Workers
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_count, check_positive, is_auto

KernelParameter = Kernel | KernelSearch | str | Sequence[Kernel | KernelSearch | str]
MAX_FULL_GRAM_ROW_COUNT = 8000
AUTO_LANDMARK_COUNT = 1000
# A low-margin row is measured again at this multiple of its shots, which halves its noise.
_REMEASURE_SHOT_FACTOR = 3
_SEARCH_BY_NAME = {"auto": KernelSearch(), "rbf": KernelSearch(("rbf",))}


def drop_zero_weight_rows(X: Floats, y: NDArray[Any], weights: Floats) -> tuple[Floats, NDArray[Any], Floats]:
    """Return `X`, `y` and `weights` without the rows whose sample weight is 0.

    Raise ValueError if a weight is negative or all weights are 0.
    """
    if weights.min() < 0 or not weights.any():
        raise ValueError("Sample weights must be at least 0, and not all zero.")
    return (X, y, weights) if weights.all() else (X[weights > 0], y[weights > 0], weights[weights > 0])


def encode_groups_and_time(weights: Floats, groups: ArrayLike | None, time: ArrayLike | None) -> list[Any]:
    """Return `[group_codes, time_codes]`: `groups` and `time` as integers, for the rows of positive `weights`.

    An entry is None if its argument is None. Cross-validation uses the codes to split the rows.
    """
    encoded = encode_row_values("groups", groups, len(weights)), encode_row_values("time", time, len(weights))
    return [None if codes is None else codes[weights > 0] for codes in encoded]


class KernelSelection(NamedTuple):
    """The result of model selection: the kernel to measure, and the values of C to compare on the measured matrix."""

    kernel: Kernel
    """Not yet resolved, since resolving may measure."""
    X: Floats
    """The scaled training rows."""
    task: LearningTask
    calibration: str | None
    validation: CrossValidation
    penalties: PenaltyGrid
    fold_grams: Grams | None
    """For a kernel that learns from labels, its matrices learned without each fold."""
    outputs: Floats | None
    """The outputs on the held-out rows, if a search computed them."""
    random: np.random.RandomState


class KernelModel(GramModel):
    """The base of the kernel estimators, whose outputs are `kernel_(scaled X, basis_) @ coefficients_ + intercept_`."""

    kernel: KernelParameter
    C: float | Sequence[float] | str | None
    standardize: bool | str | BoundedScaler
    random_state: Any
    plan_: Plan | None

    def _list_kernels(self) -> list[Kernel | KernelSearch]:
        """Return the `kernel` parameter as a list, with "auto" and "rbf" replaced by their searches."""
        items: Any = self.kernel if isinstance(self.kernel, list | tuple) else [self.kernel]
        if not items:
            raise ValueError("A list of kernels must not be empty.")
        kernels = (
            _SEARCH_BY_NAME[check_choice("kernel", item, _SEARCH_BY_NAME)] if isinstance(item, str) else item
            for item in items
        )
        return [kernel if isinstance(kernel, KernelSearch) else as_kernel(kernel) for kernel in kernels]

    def _list_searches(self) -> list[KernelSearch]:
        """Return the `KernelSearch` entries of the `kernel` parameter."""
        return [kernel for kernel in self._list_kernels() if isinstance(kernel, KernelSearch)]

    def _make_scaler(self) -> BoundedScaler | None:
        """Return the unfitted scaler that `standardize` specifies, or None if the rows are not scaled."""
        if requires_unscaled_rows(self, self.standardize):
            return None
        if isinstance(self.standardize, BoundedScaler):
            return clone(self.standardize)
        if not is_auto(self.standardize) and self.standardize not in (True, False):
            raise ValueError(f'standardize must be True, False, "auto" or a BoundedScaler, not {self.standardize!r}.')
        is_scaled = self._list_searches() if is_auto(self.standardize) else self.standardize
        return BoundedScaler() if is_scaled else None

    def _make_penalty_grid(self, is_thorough: bool) -> PenaltyGrid:
        """Return the candidate values of the regularisation parameter `C`, or raise ValueError if `C` is invalid.

        A searched `C` gives a grid that the search may extend. That grid starts with four values if `is_thorough`, and
        otherwise with one value.
        """
        if is_auto(self.C) or (self.C is None and self._list_searches()):
            return PenaltyGrid((3.0, 0.3, 30.0, 300.0) if is_thorough else (3.0,), is_extensible=True)
        values: Any = [1.0] if self.C is None else [self.C] if isinstance(self.C, Real | str) else self.C
        if not np.iterable(values) or not list(values):
            raise ValueError(f'C must be a number, "auto" or a list of numbers, not {self.C!r}.')
        return PenaltyGrid([check_positive("C", C) for C in values])

    def _scale_rows(self, X: Floats) -> Floats:
        """Return `X` transformed by `scaler_`, or unchanged if there is no scaler."""
        return X if self.scaler_ is None else self.scaler_._transform_array(X)

    def _make_workers(self) -> Workers:
        """Return a thread pool with the `n_jobs` of `backend`."""
        return Workers(exact_simulator(self.backend).n_jobs)

    def _get_plan(self) -> Plan | None:
        """Return `plan_`: the shots and model selected for a device, or None if there was no such selection."""
        return self.plan_

    def _is_selection_on_device(self, X: Floats) -> bool:
        """Return whether model selection must run circuits on a quantum device that has a cost budget.

        That is so if no simulator can run some candidate kernel on the rows `X`, unless the only candidate is a fixed
        kernel that does not learn from labels.
        """
        if not any(device.has_budget for device in iter_devices([self.backend, self.kernel])):
            return False
        kernels = self._list_kernels()
        if len(kernels) == 1 and isinstance(kernels[0], Kernel) and not kernels[0].needs_labels:
            return False
        return not all(can_simulate(kernel, X, self.backend) for kernel in kernels)

    def _select_and_measure(self, *selection_args: Any) -> None:
        """Select a kernel by `_select_model(*selection_args)`, and evaluate the kernel on the training rows.

        The two steps are one method so that `check_cost` can estimate their total device cost.
        """
        self._measure_selection(self._select_model(*selection_args))

    def _select_model(
        self, rows: Floats, task: LearningTask, n_landmarks: int | str | None = None, calibration: str | None = "auto"
    ) -> KernelSelection:
        """Select a kernel and the candidate values of C for `task` on `rows`, and return them as a `KernelSelection`.

        Set `scoring_`, `scaler_`, `n_landmarks_` and `plan_` (the shots and model selected for a device). Selection
        runs on the simulator and on the device's twin (a local noisy simulation), so it uses no device time. The
        exception is a circuit that only the device can run, whose cost is first checked against the budget.
        """
        selection_args = rows, task, n_landmarks, calibration
        # Landmarks are always denoised, so they would override another calibration.
        selects_landmarks = is_auto(n_landmarks) and calibration in ("auto", "denoise")
        if is_auto(n_landmarks):
            n_landmarks = AUTO_LANDMARK_COUNT if len(rows) > MAX_FULL_GRAM_ROW_COUNT else None
        landmark_count = None if n_landmarks is None else check_count("n_landmarks", n_landmarks)
        kernels, searches = self._list_kernels(), self._list_searches()
        random = check_random_state(self.random_state)
        is_thorough = any(kernel_search.thorough for kernel_search in searches)
        n_jobs = exact_simulator(self.backend).n_jobs
        self.scoring_ = task.metric
        self.scaler_ = self._make_scaler()
        penalties = self._make_penalty_grid(is_thorough)
        if self.scaler_ is not None:
            self.scaler_.fit(rows, sample_weight=task.weights)
        X = self._scale_rows(rows)
        if self._is_selection_on_device(X[:SEARCH_ROW_COUNT]):
            check_cost(self._select_and_measure, *selection_args)
        validation = CrossValidation.from_task(
            task, THOROUGH_SEARCH_ROW_COUNT if is_thorough else SEARCH_ROW_COUNT, random, X
        )
        kernel: Any = kernels[0]
        outputs = column_scales = None
        initial_penalties = penalties
        if searches or len(kernels) > 1:
            can_scale_columns = (
                self.scaler_ is not None and self.scaler_.column_scales is None and bool(validation.folds)
            )
            with Workers(n_jobs):
                sample, is_large_table = X[validation.rows], len(X) > MAX_FULL_GRAM_ROW_COUNT
                candidates = list(
                    make_candidates(kernels, sample, validation, self.backend, can_scale_columns, is_large_table)
                )
            beam_width = 4 if is_thorough else 1 if searches else 3
            kernel, C, column_scales, outputs = search_kernels(candidates, penalties, validation, beam_width, n_jobs)
            penalties = PenaltyGrid([C])
        kernel = kernel if self.backend is None else copy_with_backend(kernel, self.backend)
        self.plan_ = None
        if not kernel.is_exact and (device := get_shared_device(kernel)) is not None:
            planner = KernelPlanner(X, task, initial_penalties, calibration, device, random)
            exact_best = KernelCandidate(TUNED if searches else GIVEN, kernel, column_scales, landmark_count)
            variants = list(iter_kernel_variants(searches[0], exact_best, X)) if searches else [exact_best]
            if planned := planner.select_kernel(variants, selects_landmarks):
                (_, kernel, column_scales, landmark_count), self.plan_ = planned
                kernel, penalties, outputs = copy_with_backend(kernel, device), initial_penalties, None
        if column_scales is not None and self.scaler_ is not None:
            X = self.scaler_.set_params(column_scales=column_scales)._transform_array(rows)
        fold_grams = None
        if kernel.needs_labels:
            fold_grams = validation.compute_fold_grams(select_simulated_kernel(kernel, X), X[validation.rows])
        self.n_landmarks_ = landmark_count
        return KernelSelection(kernel, X, task, calibration, validation, penalties, fold_grams, outputs, random)

    def _measure_selection(self, selection: KernelSelection) -> Any:
        """Set `kernel_` to the kernel in `selection`, and evaluate the kernel on the scaled training rows.

        Return the `TrainingInputs`: the Gram matrix or Nystrom features for the solver.
        """
        self.kernel_ = resolve_with_plan(selection.kernel, self.plan_, selection.X, selection.task.y)
        return self._measure_training_inputs(
            selection.X,
            self.n_landmarks_,
            selection.calibration,
            selection.random,
            checks_concentration=not self._list_searches(),
        )

    def _store_solution(self, solution: LinearSolution) -> None:
        """Store `solution` as `coefficients_` and `intercept_`, keeping only the support vectors.

        Rows whose coefficients are all 0 are removed from `basis_`, the rows that predictions are compared with.
        """
        is_support = solution.coefficients.any(axis=1)
        self.coefficients_, self.intercept_ = solution.coefficients[is_support], solution.intercepts
        self._restrict_basis(is_support)

    def _fit_task(
        self,
        rows: Floats,
        task: LearningTask,
        n_landmarks: int | str | None,
        calibration: str | None,
        validates: bool = False,
    ) -> tuple[CrossValidation, Floats | None]:
        """Select a kernel for `task` (the targets, solver and metric), evaluate it on `rows`, and train the model.

        Return the cross-validation folds, and the decision values on their held-out rows or None if none were
        computed. `validates` requests those values even if no hyperparameter needs them.
        """
        selection = self._select_model(rows, task, n_landmarks, calibration)
        check_cost(self._measure_selection, selection)
        measured = self._measure_selection(selection)
        return selection.validation, self._solve_selection(selection, measured, validates)

    def _solve_selection(self, selection: KernelSelection, measured: TrainingInputs, validates: bool) -> Floats | None:
        """Select the regularisation parameter `C_`, and train on `measured`, the Gram matrix or Nystrom features.

        Set `coefficients_`, `intercept_` and `validation_loss_` too. Return the decision values on the held-out rows
        of cross-validation, or None if none were computed. `validates` requests those values even if `C` is fixed.
        """
        task, validation, penalties = selection.task, selection.validation, selection.penalties
        fold_grams, outputs = selection.fold_grams, selection.outputs
        self.C_, self.validation_loss_ = penalties.values[0], None
        has_choice = penalties.is_extensible or len(penalties.values) > 1
        has_valid_outputs = outputs is not None and self.kernel_.is_exact and self.n_landmarks_ is None
        if validation.folds and not has_valid_outputs and (has_choice or validates or self.backend is not None):
            gram = fold_grams or measured.get_gram(validation.rows)
            n_jobs = exact_simulator(self.backend).n_jobs
            _, self.C_, _, outputs = select_penalty(self.kernel_, gram, penalties, validation, n_jobs)
        if self.backend is not None and outputs is not None:
            self.validation_loss_ = validation.held_out.compute_loss(outputs)
        with self._make_workers() as workers:
            if measured.has_landmarks:
                solution = task.solver.solve_linear(measured.inputs, task.y, task.weights, self.C_, workers)
            else:
                solution = task.solver.solve(measured.inputs, task.y, task.weights, self.C_)
        if measured.projection is not None:
            solution = solution._replace(coefficients=measured.projection @ solution.coefficients)
        self._store_solution(solution)
        return outputs

    @property
    def best_params_(self) -> dict[str, Any]:
        """The parameters with which a clone trains the same model without a search."""
        check_is_fitted(self, "coefficients_")
        scaler = False if self.scaler_ is None else clone(self.scaler_)
        params = {"kernel": self.kernel_, "C": self.C_, "standardize": scaler, "scoring": self.scoring_}
        if self.plan_ is not None:
            params["n_landmarks"] = self.n_landmarks_
        return {name: value for name, value in params.items() if hasattr(self, name)}

    @budgeted
    def _compute_outputs(self, X: ArrayLike) -> Floats:
        """Validate and scale `X`, and return its decision values, of shape (n_rows, n_outputs).

        On a device with shots="auto", rows near the decision boundary are measured again with three times the shots,
        if the budget allows, and the two results are averaged by shot count.
        """
        check_is_fitted(self, "coefficients_")
        rows = self._scale_rows(validate_rows(self, X, dtype=np.float64, reset=False))
        outputs = self._compute_basis_kernel(rows, self.coefficients_) + self.intercept_
        if self.plan_ is None or not self.plan_.shots:
            return outputs
        device = get_shared_device(self.kernel_)
        if not has_auto_shots(device):
            return outputs
        indices = self._find_low_margin_rows(outputs, device)
        if len(indices):
            plan = self.plan_._replace(shots=_REMEASURE_SHOT_FACTOR * self.plan_.shots)
            with suppress(ResourceError):  # If the budget allows no more shots, the first outputs are returned.
                remeasured = self._compute_basis_kernel(rows[indices], self.coefficients_, plan) + self.intercept_
                outputs[indices] += _REMEASURE_SHOT_FACTOR * remeasured
                outputs[indices] /= 1 + _REMEASURE_SHOT_FACTOR
        return outputs

    def _find_low_margin_rows(self, outputs: Floats, device: Any) -> Indices:
        """Return the indices of the rows to measure again on `device`, because shot noise could change their class.

        `outputs` holds each row's decision values. This base class returns an empty array.
        """
        return np.empty(0, np.intp)
