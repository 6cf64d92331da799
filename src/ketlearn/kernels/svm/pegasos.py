"""Kernelised Pegasos (Shalev-Shwartz et al. 2011), asking only for the kernel values that it will use."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Floats, Indices
from ketlearn.backends import Backend
from ketlearn.backends.model_api import check_cost, track_fit
from ketlearn.kernels.analysis.concentration_check import warn_if_concentrated
from ketlearn.kernels.base import ColumnFunction
from ketlearn.kernels.kernel_model import KernelParameter, KernelSelection
from ketlearn.kernels.quantum.base import copy_fitted_state, resolve_with_plan
from ketlearn.kernels.scaling import BoundedScaler
from ketlearn.kernels.svm.estimators import KernelClassifier
from ketlearn.kernels.svm.solvers import LinearSolution, build_one_vs_one_signs
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_count, check_positive, is_auto

# The kernel plus this constant has an intercept among its weights.
_KERNEL_OFFSET = 1.0
_MIN_AUTO_STEPS = 5000
_MAX_AUTO_STEPS = 10**6


class _KernelColumnCache:
    """A cache of the Gram columns of the support vectors, which computes each pair of rows at most once."""

    def __init__(self, compute_column: ColumnFunction, n_rows: int) -> None:
        self._compute_column = compute_column
        self._values = np.empty((n_rows, n_rows))  # Pages are only touched as support vectors arrive.
        self._slots = np.full(n_rows, -1)
        self._cached_columns: list[int] = []
        self.computed_entry_count = 0

    def get_column(self, row_indices: Indices, column_index: int) -> Floats:
        """Return the Gram entries `[row_indices, column_index]`, computing those that are cached in neither order."""
        if self._slots[column_index] < 0:
            self._slots[column_index] = slot = len(self._cached_columns)
            self._values[slot] = np.nan
            self._cached_columns.append(column_index)
        column = self._values[self._slots[column_index]]
        missing = row_indices[np.isnan(column[row_indices])]
        mirrored = missing[self._slots[missing] >= 0]
        column[mirrored] = self._values[self._slots[mirrored], column_index]
        missing = missing[np.isnan(column[missing])]
        if len(missing):
            column[missing] = self._compute_column(missing, column_index)
            self.computed_entry_count += len(missing)
        return column[row_indices]


def _run_pegasos(cache: _KernelColumnCache, visits: Indices, signs: Floats, gains: Floats) -> Floats:
    """Take a sub-gradient step on each row index in `visits`, and return the coefficients, of shape (n_rows, n_pairs).

    `signs` has that shape too, and is 0 where a row is in neither class of a pair. A pair's output is its entry in
    `gains`, divided by its step count, times the sum of sign * kernel over its margin violations so far. Each
    violation is added to the sums of the rows still to be visited, so that a step is a single comparison.
    """
    last_visit = np.zeros(len(signs), int)
    last_visit[visits] = np.arange(len(visits))
    is_in_pair = signs != 0
    pairs_by_row = [np.flatnonzero(row).tolist() for row in is_in_pair]
    step_counts = [0] * signs.shape[1]
    violations, sums = np.zeros(signs.shape), np.zeros(signs.shape)
    signed_gains = signs * gains
    for step, row in enumerate(visits.tolist()):
        for pair in pairs_by_row[row]:
            if signed_gains[row, pair] * sums[row, pair] <= step_counts[pair]:
                violations[row, pair] += 1
                pending_rows = np.flatnonzero((last_visit > step) & is_in_pair[:, pair])
                sums[pending_rows, pair] += signs[row, pair] * (cache.get_column(pending_rows, row) + _KERNEL_OFFSET)
            step_counts[pair] += 1
    return violations * signed_gains / np.maximum(step_counts, 1)


class PegasosQSVC(KernelClassifier):
    """The primal SVM (Shalev-Shwartz et al. 2011) by stochastic sub-gradient steps, on exact or noisy kernels.

    It never forms the kernel matrix: a row that violates its margin is compared with the rows that later
    steps will visit, and no pair is measured twice. The intercept is penalised like any weight.

    Parameters
    ----------
    kernel : "auto", "rbf", KernelSearch, Kernel or a list of these, default="auto"
        "auto" is `KernelSearch()`: it tunes a projected, Fisher or fidelity kernel, at one qubit per column. "rbf"
        tunes the classical Gaussian kernel in the same way. Searches and lists are cross-validated on an exact
        simulator, unless only the backend can run the circuit.
    C : float, default=1.0
        The penalty on margin errors. Pegasos's lambda is 1 / (C * rows).
    n_steps : int or "auto", default="auto"
        Rows visited. The error falls as C * rows / n_steps, so "auto" takes 20 * C * rows, from 5,000 to a million.
    class_weight : dict or "balanced", optional
        The weight of each class, which sets how often its rows are visited.
    standardize : bool, "auto" or BoundedScaler, default="auto"
        Put the columns through `BoundedScaler`. "auto" does so only for a searched kernel.
    backend : Backend, optional
        Where the chosen kernel runs, if not on its own backend. On a device, whatever is "auto" here or there is
        chosen for its twin and its budget.
    random_state : int, RandomState, Generator or None, default=0
        Draws the rows that are visited, and the folds of a search.

    Attributes
    ----------
    n_entries_, n_circuits_, n_shots_ : int
        The kernel values that training asked for, and what its backend ran for them.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> from ketlearn.datasets import make_circle
    >>> X, y = make_circle(200, random_state=0)
    >>> model = PegasosQSVC().fit(X, y)
    >>> model.score(X, y) > 0.95, model.n_entries_ < 200 * 201 / 2
    (True, True)
    """

    def __init__(
        self,
        kernel: KernelParameter = "auto",
        C: float = 1.0,
        n_steps: int | str = "auto",
        *,
        class_weight: dict[Any, float] | str | None = None,
        standardize: bool | str | BoundedScaler = "auto",
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.n_steps = n_steps
        self.class_weight = class_weight
        self.standardize = standardize
        self.backend = backend
        self.random_state = random_state

    def _measure_selection(self, selection: KernelSelection) -> Floats:
        """Set `kernel_`, run Pegasos on `selection`, and return the (n_visited_rows, n_class_pairs) coefficients.

        Training and measurement are one step here, since the descent decides which kernel values are measured.
        """
        rows, task, weights = selection.X, selection.task, selection.task.weights
        n_steps = int(np.clip(20 * self.C_ * weights.sum(), _MIN_AUTO_STEPS, _MAX_AUTO_STEPS))
        n_steps = n_steps if is_auto(self.n_steps) else check_count("n_steps", self.n_steps)
        required_bytes = 8 * min(len(rows), n_steps) ** 2 + 64 * n_steps
        require_memory(
            required_bytes,
            resolve_memory_limit(),
            f"Taking {n_steps:,} steps",
            "Use fewer steps, or QSVC with landmarks.",
        )
        self.kernel_ = resolve_with_plan(selection.kernel, self.plan_, rows, task.y)
        if not self._list_searches():
            warn_if_concentrated(self.kernel_, rows)

        sampled_rows = selection.random.choice(len(rows), n_steps, p=weights / weights.sum())
        visited, visits = np.unique(sampled_rows, return_inverse=True)
        signs = build_one_vs_one_signs(task.y, task.n_classes)
        kernel = self._get_planned_kernel()
        with self._make_workers():
            cache = _KernelColumnCache(kernel.on_demand(rows[visited]), len(visited))
            coefficients = _run_pegasos(cache, visits, signs[visited], self.C_ * weights @ np.abs(signs))
        copy_fitted_state(self.kernel_, kernel)
        self._store_basis_and_usage(rows[visited], None, len(visited), cache.computed_entry_count)
        return coefficients

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Select the kernel if it is searched, and train.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows.
        y : array-like of shape (n_rows,)
            The class of each row.
        sample_weight : array-like of shape (n_rows,), optional
            The weight of each row, which sets how often it is visited.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            self.C_ = check_positive("C", self.C)
            rows, task = self._build_task(X, y, sample_weight, "accuracy", None, None)
            selection = self._select_model(rows, task)
            check_cost(self._measure_selection, selection)
            coefficients = self._measure_selection(selection)
            self._store_solution(LinearSolution(coefficients, _KERNEL_OFFSET * coefficients.sum(axis=0)))
        return self
