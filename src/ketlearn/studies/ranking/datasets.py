"""Validate the data sets of `compare_models`, and split each one once for all models."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing, indexable

from ketlearn.datasets.targets import CLASSIFICATION, infer_task
from ketlearn.model_selection.folds import Fold
from ketlearn.studies.tables.data import MIN_ROW_COUNT
from ketlearn.studies.tables.leakage_detection import find_original_rows
from ketlearn.studies.verdict import METRICS, Metric, Split, make_holdout_split, make_split, select_metric


@dataclass(frozen=True)
class Dataset:
    """A validated data set, with its metric and the split of each repeat."""

    X: Any
    X_test: Any
    """The user's test rows, or None for cross-validation."""
    y: NDArray[Any]
    """The targets of `X`, followed by those of `X_test`."""
    classes: NDArray[Any] | None
    truth: NDArray[Any]
    """`y`, with each label replaced by its index in `classes`."""
    metric: Metric
    splits: Sequence[Split]

    def take_features(self, fold: Fold) -> tuple[Any, Any]:
        """Return copies of the training rows and the test rows of `fold`."""
        train, test = fold
        if self.X_test is None:
            return _safe_indexing(self.X, train), _safe_indexing(self.X, test)
        return _safe_indexing(self.X, train), _safe_indexing(self.X_test, test - len(train))


def _check_rows(X: Any, y: Any) -> tuple[Any, NDArray[Any]]:
    """Return `X` in a form that can be indexed by row, and `y` as an array with one target for each row."""
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim != 1:
        raise ValueError(f"y must have one target for each row, not the shape {y.shape}.")
    if (is_missing := pd.isna(y)).any():
        raise ValueError(f"y is missing in row {is_missing.argmax()}.")
    if isinstance(X, str | bytes) or not hasattr(X, "__len__") or getattr(X, "shape", None) == ():
        raise ValueError(f"X must be an array, a DataFrame or a list of rows, not a {type(X).__name__}.")
    return indexable(X, y)[0], y


def _select_task(y: NDArray[Any], metric: str, declared_tasks: Collection[str]) -> str:
    """Return the task of `metric`, or else the one task that the models declare, or else the task inferred from `y`."""
    if metric in METRICS:
        return METRICS[metric].task
    return next(iter(declared_tasks)) if len(declared_tasks) == 1 else infer_task(pd.Series(y))


def _encode_targets(y: NDArray[Any], task: str) -> tuple[NDArray[Any] | None, NDArray[Any]]:
    """Return the sorted classes of `y` and each row's class index or, for regression, None and `y` as floats."""
    if task == CLASSIFICATION:
        classes, class_indices = np.unique(y, return_inverse=True)
        return classes, class_indices
    values = y.astype(float)
    if not np.isfinite(values).all():
        raise ValueError(f"y is not finite in row {np.isfinite(values).argmin()}.")
    return None, values


def prepare_dataset(arrays: Any, metric: str, declared_tasks: Collection[str], seeds: Sequence[int]) -> Dataset:
    """Validate `arrays`, which is (X, y) or (X_train, y_train, X_test, y_test), and split it for each of `seeds`."""
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 4):
        raise ValueError("It must be a tuple (X, y) or (X_train, y_train, X_test, y_test).")
    X, y_train = _check_rows(*arrays[:2])
    if len(y_train) < MIN_ROW_COUNT:
        raise ValueError(f"It has {len(y_train)} training rows, and a comparison needs at least {MIN_ROW_COUNT}.")
    task = _select_task(y_train, metric, declared_tasks)
    if len(arrays) == 4:
        X_test, y_test = _check_rows(*arrays[2:])
        if len(y_test) < 2:
            raise ValueError(f"y_test has length {len(y_test)}, and a comparison needs at least 2 test rows.")
        y = np.concatenate([y_train, y_test])
        splits = [make_holdout_split(len(y_train), len(y_test), "the test set")] * len(seeds)
    else:
        X_test, y = None, y_train
        is_table = isinstance(X, pd.DataFrame) or (isinstance(X, np.ndarray) and X.ndim == 2)
        originals = find_original_rows(pd.DataFrame(X), y) if is_table else None
        splits = [make_split(y, task, seed, originals=originals) for seed in seeds]
    return Dataset(X, X_test, y, *_encode_targets(y, task), select_metric(metric, task, y_train), splits)
