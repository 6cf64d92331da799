"""Cross-validation folds that respect classes, groups and time order.

scikit-learn's stratified splitters reject a class with fewer rows than folds, and its `TimeSeriesSplit` separates
rows of equal time.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.model_selection import KFold

from ketlearn.arrays import Indices

type Fold = tuple[Indices, Indices]
"""The indices of the training rows and of the test rows."""


def encode_row_values(name: str, values: ArrayLike | None, row_count: int) -> Indices | None:
    """Replace one value per row by its rank among the distinct values. `name` is the parameter that errors name."""
    if values is None:
        return None
    if np.shape(values) != (row_count,):
        raise ValueError(
            f"{name} must have one entry for each of the {row_count} rows, not the shape {np.shape(values)}."
        )
    codes: Indices = pd.factorize(np.asarray(values), sort=True)[0]
    if codes.min() < 0:
        raise ValueError(f"{name} is missing in row {codes.argmin()}.")
    return codes


def _get_rarest_classes(class_codes: Indices, group_codes: Indices) -> Indices:
    """Return, for each group, the class among its rows that is rarest overall. A tie goes to the higher code."""
    classes_by_frequency = np.argsort(-np.bincount(class_codes), kind="stable")
    rarity_ranks = np.zeros(group_codes.max() + 1, np.intp)
    np.maximum.at(rarity_ranks, group_codes, np.argsort(classes_by_frequency)[class_codes])
    return classes_by_frequency[rarity_ranks]


def make_random_folds(
    row_count: int,
    fold_count: int,
    random: np.random.RandomState,
    *,
    class_codes: Indices | None = None,
    groups: Indices | None = None,
    test_singletons: bool = True,
) -> list[Fold]:
    """Split the rows at random into at most `fold_count` folds, or into none if they cannot be split.

    Parameters
    ----------
    row_count : int
        The number of rows.
    fold_count : int
        The number of folds, if there are that many rows or groups.
    random : RandomState
        Shuffles the rows or groups.
    class_codes : ndarray of int, optional
        Each row's class, from 0. The folds are then stratified, and a group counts as its rarest class.
    groups : ndarray of int, optional
        Each row's group. A group is never split between training and test rows.
    test_singletons : bool, default=True
        Whether to test a class that has only one row or group. If False, it is in the training rows of every fold.

    Returns
    -------
    list of Fold
        No row is tested twice.
    """
    if class_codes is None and groups is None:
        if row_count < 2:
            return []
        return list(KFold(min(fold_count, row_count), shuffle=True, random_state=random).split(np.arange(row_count)))

    group_codes = np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]
    class_codes = np.zeros(row_count, np.intp) if class_codes is None else class_codes
    strata = _get_rarest_classes(class_codes, group_codes)
    mean_classes = np.bincount(group_codes, class_codes) / np.bincount(group_codes)
    # Sorting the shuffled groups by class and assigning them round-robin gives the folds similar class frequencies.
    order = random.permutation(len(strata))
    order = order[np.lexsort([mean_classes[order], strata[order]])]
    if not test_singletons:
        order = order[np.bincount(strata)[strata[order]] > 1]
    test_masks = [np.isin(group_codes, order[start::fold_count]) for start in range(min(fold_count, len(order)))]
    return [(np.flatnonzero(~is_test), np.flatnonzero(is_test)) for is_test in test_masks]


def assign_time_blocks(times: Indices, block_count: int) -> Indices:
    """Return each row's block index, after dividing the sorted `times` into `block_count` nearly equal blocks.

    Rows with equal times are in the same block.
    """
    return np.searchsorted(np.sort(times), times) * block_count // len(times)


def make_time_folds(times: Indices, fold_count: int, block_count: int, groups: Indices | None = None) -> list[Fold]:
    """Test on each of the last `fold_count` of `block_count` time blocks, after training on all the earlier rows.

    With `groups`, every row takes the earliest time of its group, so that no group is split. There are fewer folds if
    ties in `times` leave blocks empty, and none if all times are equal.
    """
    if groups is not None:
        times = pd.Series(times).groupby(groups).transform("min").to_numpy()
    blocks = assign_time_blocks(times, block_count)
    if not blocks.any():  # The latest time has nearly all the rows.
        blocks = (times == times.max()).astype(np.intp)
    test_blocks = np.unique(blocks)[1:][-fold_count:]
    return [(np.flatnonzero(blocks < block), np.flatnonzero(blocks == block)) for block in test_blocks]
