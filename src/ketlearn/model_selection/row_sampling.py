"""Subsample the rows of a table, for work that is too slow or too expensive on all of them."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Indices
from ketlearn.seeds import check_random_state

# Duplicates are removed from about this multiple of the requested rows, which bounds the time on a large table.
_OVERSAMPLING_FACTOR = 4


def sample_rows(
    row_count: int,
    max_row_count: int,
    random_state: Any,
    *,
    classes: NDArray[Any] | None = None,
    min_class_row_count: int = 2,
) -> Indices:
    """Draw row indices at random, without replacement.

    Parameters
    ----------
    row_count : int
        The number of rows to draw from.
    max_row_count : int
        The size of the sample. It is exceeded only if the classes need more rows.
    random_state : int, RandomState, Generator or None
        Seeds the sample.
    classes : ndarray of shape (row_count,), optional
        Each row's class.
    min_class_row_count : int, default=2
        The rows that each class has in the sample, if it has that many.

    Returns
    -------
    ndarray of int
        The indices in ascending order: all of them if `row_count` is at most `max_row_count`.
    """
    order = check_random_state(random_state).permutation(row_count)
    if classes is not None and row_count > max_row_count:
        index_in_class = pd.Series(order).groupby(classes[order]).cumcount().to_numpy()
        is_reserved = index_in_class < min_class_row_count
        order = order[np.argsort(~is_reserved, kind="stable")]
        max_row_count = max(max_row_count, int(is_reserved.sum()))
    return np.sort(order[:max_row_count])


def select_strided_rows(X: Floats, max_row_count: int, *, distinct: bool = False) -> Indices:
    """Select evenly spaced rows, starting at the first. No random number is drawn.

    Parameters
    ----------
    X : ndarray of shape (n_rows, n_columns)
        The table, with at least one row.
    max_row_count : int
        The largest size of the sample. The stride is the smallest that does not exceed it.
    distinct : bool, default=False
        Whether to skip a row that equals an earlier one.

    Returns
    -------
    ndarray of int
        The indices in ascending order.
    """
    indices = np.arange(len(X))
    if distinct:
        indices = indices[:: max(1, len(X) // (_OVERSAMPLING_FACTOR * max_row_count))]
        indices = np.sort(indices[np.unique(X[indices], axis=0, return_index=True)[1]])
    return indices[:: math.ceil(len(indices) / max_row_count)]
