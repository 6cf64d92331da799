"""Cross-validate a solver on the Gram matrix of a sample of the training rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Indices
from ketlearn.kernels.alignment import build_target_matrix
from ketlearn.kernels.base import Kernel
from ketlearn.kernels.search.scoring import HeldOutScorer
from ketlearn.kernels.svm.solvers import Solver
from ketlearn.model_selection.folds import Fold, make_random_folds, make_time_folds
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.runtime.threads import Workers

_SMALL_SAMPLE_ROW_COUNT = 500

Grams = Floats | list[Floats]
"""The sample's Gram matrix; or one for each fold, if the kernel learns from labels."""


class LearningTask(NamedTuple):
    """The targets and weights of a fit, with its solver, its metric, and the groups and times that folds respect."""

    solver: Solver
    metric: str
    y: NDArray[Any]
    """Class codes, or continuous targets."""
    weights: Floats
    groups: Indices | None = None
    time: Indices | None = None
    n_classes: int = 0


def _merge_duplicates(task: LearningTask, X: Floats) -> tuple[Indices, Floats]:
    """Return the indices of the distinct observations in `task`, in row order, and the total weight of each.

    Equal rows of one group are copies of one observation, so they validate as one row with their summed weight.
    Without `task.groups` they are independent observations, as in a table of categorical columns.
    """
    if task.groups is None:
        return np.arange(len(X)), task.weights
    columns = [X, task.y, task.groups] if task.time is None else [X, task.y, task.groups, task.time]
    _, first_indices, codes = np.unique(np.column_stack(columns), axis=0, return_index=True, return_inverse=True)
    order = np.argsort(first_indices)
    return first_indices[order], np.bincount(codes, task.weights)[order]


def _sample_search_rows(
    y: NDArray[Any], class_count: int, max_row_count: int, random: np.random.RandomState
) -> Indices:
    """Return the indices of about `max_row_count` random rows of the labels `y`.

    With `class_count` above 0, each class gets at least `max_row_count // (2 * class_count)` rows if it has them,
    so that a rare class affects the search.
    """
    if not class_count:
        return sample_rows(len(y), max_row_count, random)
    min_class_row_count = max(2, max_row_count // (2 * class_count))
    return sample_rows(len(y), max_row_count, random, classes=y, min_class_row_count=min_class_row_count)


class CrossValidation(NamedTuple):
    """A sample of the training rows, and its folds."""

    solver: Solver
    rows: Indices
    y: NDArray[Any]
    weights: Floats
    folds: list[Fold]
    held_out: HeldOutScorer
    """The folds' test rows, one fold after another."""

    @classmethod
    def from_task(
        cls, task: LearningTask, max_row_count: int, random: np.random.RandomState, X: Floats
    ) -> CrossValidation:
        """Sample about `max_row_count` of the training rows `X`, and split them into folds for `task`."""
        distinct_rows, distinct_weights = _merge_duplicates(task, X)
        distinct_y = task.y[distinct_rows]
        sample = _sample_search_rows(distinct_y, task.n_classes, max_row_count, random)
        rows, y, weights = distinct_rows[sample], distinct_y[sample], distinct_weights[sample]
        if task.n_classes:  # Each class keeps the fraction of the weight that it has in the full table.
            weights = weights * (np.bincount(distinct_y) / np.bincount(y) * len(y) / len(distinct_y))[y]
        groups = None if task.groups is None else task.groups[rows]
        fold_count = 5 if len(rows) <= _SMALL_SAMPLE_ROW_COUNT else 3
        if task.time is None:
            class_codes = y if task.n_classes else None
            folds = make_random_folds(
                len(rows), fold_count, random, class_codes=class_codes, groups=groups, test_singletons=False
            )
        else:
            folds = make_time_folds(task.time[rows], fold_count, fold_count + 1, groups)
        test_indices = np.concatenate([rows[:0], *(test for _, test in folds)])
        return cls(
            task.solver,
            rows,
            y,
            weights,
            folds,
            HeldOutScorer(task.metric, y[test_indices], weights[test_indices], task.n_classes),
        )

    def sample_targets(self, max_row_count: int) -> tuple[Indices, Floats]:
        """Return up to `max_row_count` indices into the sample, and their centred targets (one-hot for classes)."""
        sample_indices = _sample_search_rows(self.y, self.held_out.n_classes, max_row_count, np.random.RandomState(0))
        return sample_indices, build_target_matrix(self.y[sample_indices], len(sample_indices))

    def compute_fold_grams(self, kernel: Kernel, X: Floats) -> list[Floats]:
        """Return, for each fold, the Gram matrix on `X` of `kernel` resolved on that fold's training rows."""
        return [kernel.resolve(X[train], self.y[train]).compute(X, None) for train, _ in self.folds]

    def predict_held_out(self, gram: Grams, C_values: list[float], workers: Workers) -> list[Floats]:
        """Return, for each of `C_values`, the outputs on all the folds' test rows, from the sample's `gram`."""

        def predict_fold(fold_index: int) -> list[Floats]:
            train, test = self.folds[fold_index]
            columns = (gram[fold_index] if isinstance(gram, list) else gram).take(train, axis=1)
            train_gram, test_kernel = columns[train], columns[test]
            y, weights = self.y[train], self.weights[train]
            return [self.solver.predict_held_out(train_gram, y, weights, C, test_kernel) for C in C_values]

        # A small fit runs mostly in Python, so threads would only contend for the GIL.
        fold_indices = range(len(self.folds))
        results = (
            workers.map(predict_fold, fold_indices)
            if len(self.y) > _SMALL_SAMPLE_ROW_COUNT
            else map(predict_fold, fold_indices)
        )
        return [np.vstack(parts) for parts in zip(*results, strict=True)]
