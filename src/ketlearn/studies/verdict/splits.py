"""The training and test rows that every model shares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ketlearn.arrays import Indices
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.model_selection.folds import Fold, assign_time_blocks, make_random_folds, make_time_folds

N_FOLDS = 5
# From this many rows on, one fold is enough to test on.
MIN_SINGLE_FOLD_ROW_COUNT = 5000
_TIME_BLOCK_COUNT = 8


class Split(NamedTuple):
    """Cross-validation folds, with a description of how they were made."""

    folds: Sequence[Fold]
    """(training rows, test rows). No row is tested twice."""
    method: str
    """Completes the sentence "Every model was tested on ..."."""
    clusters: Indices | None = None
    """Each row's group or time block. Rows in one cluster may have correlated errors."""

    @property
    def test_indices(self) -> Indices:
        """The test row indices of all folds, concatenated."""
        return np.concatenate([test for _, test in self.folds])


def make_task_folds(y: NDArray[Any], task: str, seed: int, groups: Indices | None, fold_count: int) -> list[Fold]:
    """Return up to `fold_count` random cross-validation folds of `y`, stratified if `task` is classification.

    Rows with equal `groups` share a fold. A class of one row is tested too, and is misclassified: omitting that
    row would inflate every score.
    """
    # Codes follow the order of first appearance, so that the spelling of a label cannot change the folds.
    class_codes = pd.factorize(y)[0] if task == CLASSIFICATION else None
    group_codes = None if groups is None else pd.factorize(groups)[0]
    random = np.random.RandomState(seed)
    return make_random_folds(len(y), fold_count, random, class_codes=class_codes, groups=group_codes)


def _split_distinct_rows(y: NDArray[Any], task: str, seed: int, groups: Indices | None, times: Indices | None) -> Split:
    """Split rows that have no duplicates: by `times`, by `groups`, by both, or at random if both are None."""
    is_large = len(y) >= MIN_SINGLE_FOLD_ROW_COUNT
    if times is not None and groups is None:
        folds = make_time_folds(times, 1, 5) if is_large else make_time_folds(times, 4, 10)
        period = "the last fifth of the rows" if is_large else f"each of the last {len(folds)} periods in turn"
        test_count = sum(len(test) for _, test in folds) or 1
        clusters = assign_time_blocks(times, _TIME_BLOCK_COUNT * len(y) // test_count)
        return Split(folds, f"{period}, after training on earlier rows alone", clusters)
    folds = make_task_folds(y, task, seed, groups, N_FOLDS)
    # With few groups, one fold has too few of them for a reliable score, whatever the row count.
    if is_large and (groups is None or (times is None and len(np.unique(groups)) >= 100)):
        folds = folds[:1]
    method = f"each of {len(folds)} folds in turn" if len(folds) > 1 else "a fifth of the data"
    if times is not None:
        is_late = assign_time_blocks(times, 3) == 2
        folds = [(train[~is_late[train]], test[is_late[test]]) for train, test in folds]
        method = "the last third of the time, after training on earlier rows alone"
    if groups is not None:
        method += ", with no group on both sides"
    return Split(folds, method, groups)


def make_split(
    y: NDArray[Any],
    task: str,
    seed: int,
    *,
    originals: Indices | None = None,
    groups: Indices | None = None,
    times: Indices | None = None,
) -> Split:
    """Make folds that never divide one of `groups`, and that test only on `times` later than the training rows'.

    `originals` gives, for each row, the index of the row that it duplicates. A duplicate is never tested, and is in a
    training set only together with its original.
    """
    distinct, inverse = np.unique(np.arange(len(y)) if originals is None else originals, return_inverse=True)
    if task == CLASSIFICATION and (np.bincount(pd.factorize(y[distinct])[0]) > 1).sum() < 2:
        raise ValueError("A fair test needs at least two classes with two or more rows each.")
    split = _split_distinct_rows(
        y[distinct], task, seed, *(None if values is None else values[distinct] for values in (groups, times))
    )
    folds = [(np.flatnonzero(np.isin(inverse, train)), distinct[test]) for train, test in split.folds]
    folds = [(train, test) for train, test in folds if len(test) and len(train) > 1]
    if task == CLASSIFICATION:
        folds = [(train, test) for train, test in folds if (y[train] != y[train[0]]).any()]
    if not folds:
        raise ValueError(
            "No split by these groups or times leaves rows to test on and a varied target to train on. "
            "Choose a column with more distinct values."
        )
    return Split(folds, split.method, None if split.clusters is None else split.clusters[inverse])


def make_holdout_split(n_train: int, n_test: int, name: str, clusters: Indices | None = None) -> Split:
    """Return one fold that trains on the first `n_train` rows and tests on the next `n_test`, from the table `name`."""
    return Split([(np.arange(n_train), n_train + np.arange(n_test))], f"the rows of {name}", clusters)
