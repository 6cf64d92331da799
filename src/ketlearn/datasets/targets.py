"""Inference of the task from a target column, and conversion of its values for that task."""

import warnings

import pandas as pd

from ketlearn.datasets.io.cell_parsing import as_numbers, is_mostly_numeric, normalize_name

CLASSIFICATION, REGRESSION = TASKS = ("classification", "regression")
_MAX_CLASS_CODES = 10


def infer_task(column: pd.Series) -> str:
    """Return "classification" if `column` holds text, at most 3 values, or at most 10 integer codes from 0 or 1.

    Otherwise return "regression".
    """
    if not is_mostly_numeric(column):
        return CLASSIFICATION
    values = as_numbers(column).dropna().drop_duplicates()
    are_codes = (values % 1 == 0).all() and len(values) <= _MAX_CLASS_CODES and values.min() in (0, 1)
    return CLASSIFICATION if len(values) <= 3 or are_codes else REGRESSION


def read_target_values(column: pd.Series, task: str) -> pd.Series:
    """Return the non-missing cells of `column`: floats if `task` is regression, else integer or text class labels."""
    if task == REGRESSION:
        return as_numbers(column).dropna()
    labels = column.dropna()
    if isinstance(labels.dtype, pd.CategoricalDtype):
        labels = labels.astype(labels.dtype.categories.dtype)
    if pd.api.types.is_numeric_dtype(labels) and not pd.api.types.is_bool_dtype(labels) and (labels % 1 == 0).all():
        return labels.astype("int64")
    labels = labels.astype(str)
    if (labels == "NA").any():
        warnings.warn(
            f"'NA' is taken as a class of {column.name!r}. If it means that the class is unknown, empty those cells.",
            stacklevel=2,
        )
    spellings: dict[str, str] = {}
    for spelling in labels.value_counts().index:  # "Yes" and "yes" are one class, in its commonest spelling.
        spellings.setdefault(normalize_name(spelling), spelling)
    return labels.map({spelling: spellings[normalize_name(spelling)] for spelling in labels.unique()}).astype(object)
