"""Detect data leakage in a table: duplicate rows, columns that determine the target, subjects and time orders."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ketlearn.arrays import Indices
from ketlearn.datasets.io.cell_parsing import is_mostly_numeric
from ketlearn.datasets.io.tables import normalize_column_name
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.datasets.time.calendar_features import is_date_column
from ketlearn.studies.number_formatting import format_column_option, format_list

# Column names that give a part of a time, from the most significant to the least.
TIME_PARTS = ("year", "quarter", "month", "week", "date", "day", "time", "hour", "minute", "second")
# A repeated row is a duplicate if its expected count of equal rows under independent columns is below this value, and
# at most this fraction of the rows equal it.
_DUPLICATE_THRESHOLD = 0.1
_SAMPLE_ROW_COUNT = 2000
_ROWS_PER_VALUE = 5
_MIN_SUBJECT_COUNT = 8
_SUBJECT_NAME = re.compile(
    r"(?i)(subj(ect)?|patient|participant|person|user|customer|client|speaker|donor|household|animal|session|group)"
    r"([\s_.-]*(id|no|nr|number|code|name))?|(.*[\s_.-])?id|(?-i:.*[a-z]I[dD])"
)
_TIME_NAME = re.compile(r"(?i)(.*[\s_.-])?(timestamp|datetime|date)|time|year|period|epoch")
_STEP_NAME = re.compile(r"(?i)t|ts|step|tick|day|week|month|quarter")
_MAX_WARNING_COUNT = 2


class LeakageWarningRecord(NamedTuple):
    """Columns that suggest that a random split inflates the scores, with the command option that corrects it."""

    columns: Sequence[str]
    option: str
    message: str


def describe_resemblance(column_names: Sequence[str], structure: str) -> str:
    """Return the report clause "`column_names` look like `structure`", with the names quoted."""
    verb = "looks" if len(column_names) == 1 else "look"
    return f"{format_list([repr(name) for name in column_names])} {verb} like {structure}"


def build_target_table(y: NDArray[Any], task: str) -> pd.DataFrame:
    """Return `y` as one column if `task` is regression, and otherwise as an indicator column for each class."""
    return pd.get_dummies(y, dtype=float) if task == CLASSIFICATION else pd.DataFrame(y)


def find_original_rows(features: pd.DataFrame, y: NDArray[Any]) -> Indices:
    """Return, for each row of `features` and `y`, the index of the first row that it duplicates, or its own index.

    Rows of low-cardinality columns repeat at random, so they count as separate observations.
    """
    row_indices = np.arange(len(y))
    row_codes = pd.factorize(pd.util.hash_pandas_object(features.set_index(pd.Index(y))))[0]
    _, first_indices, counts = np.unique(row_codes, return_index=True, return_counts=True)
    if len(first_indices) == len(y):
        return row_indices
    expected_matches = np.full(len(y), float(len(y)))
    for _, column in features.items():
        codes = pd.factorize(column, use_na_sentinel=False)[0]
        expected_matches *= np.bincount(codes)[codes] / len(y)
    return np.where(
        (expected_matches < _DUPLICATE_THRESHOLD) & (counts[row_codes] <= _DUPLICATE_THRESHOLD * len(y)),
        first_indices[row_codes],
        row_indices,
    )


def find_leaking_columns(features: pd.DataFrame, y: NDArray[Any], task: str) -> list[str]:
    """Return the names of the columns of `features` that alone determine `y`, by their categories or their order."""
    stride = -(-len(y) // _SAMPLE_ROW_COUNT)
    return [
        str(name) for name, column in features[::stride].items() if _is_target_determined(column, y[::stride], task)
    ]


def _is_target_determined(column: pd.Series, y: NDArray[Any], task: str) -> bool:
    """Return whether `column` alone determines the target `y`, which suggests target leakage.

    `y` must be a function of `column`, which must be present in at least half of the rows. For regression the
    function must be monotonic. For classification each class must be one interval of values, or the values must
    repeat often.
    """
    is_present = column.notna().to_numpy()
    value_ranks, target_ranks = (
        pd.factorize(column[is_present], sort=True)[0],
        pd.factorize(y[is_present], sort=True)[0],
    )
    if 2 * len(value_ranks) < len(y) or not target_ranks.any():
        return False
    order = np.argsort(value_ranks, kind="stable")
    is_tied, target_changes = np.diff(value_ranks[order]) == 0, np.diff(target_ranks[order])
    if target_changes[is_tied].any():
        return False
    if task == CLASSIFICATION:
        return bool(
            np.count_nonzero(target_changes) == target_ranks.max()
            or _ROWS_PER_VALUE * value_ranks.max() < len(value_ranks)
        )
    return bool((target_changes >= 0).all() or (target_changes <= 0).all())


def count_shared_rows(training: pd.DataFrame, test: pd.DataFrame) -> int:
    """Return the number of rows of `test` that duplicate a row of `training`."""
    combined = pd.concat([training, test], ignore_index=True)
    return int((find_original_rows(combined, np.zeros(len(combined)))[len(training) :] < len(training)).sum())


def _compute_between_group_fraction(values: pd.DataFrame, codes: Indices) -> float:
    """Return the fraction of the variance of `values` that the groups `codes` explain, averaged over the columns.

    Like adjusted R^2, it is corrected for the number of groups.
    """
    within_variance = (values - values.groupby(codes).transform("mean")).pow(2).sum() / (len(codes) - codes.max() - 1)
    return float((1 - within_variance / values.var()).mean())


def find_subject_columns(
    table: pd.DataFrame, features: pd.DataFrame, y: NDArray[Any], task: str
) -> list[LeakageWarningRecord]:
    """Return a warning for up to `_MAX_WARNING_COUNT` columns of `table` that seem to identify subjects.

    Such a column has many repeated codes, and is named like a subject or explains most variance of `y` or `features`.
    """
    numbers = features.select_dtypes("number", exclude="timedelta").iloc[:, : _MIN_SUBJECT_COUNT * 4].astype(float)
    target = build_target_table(y, task)
    # Categories often explain most of a continuous target, so regression needs a higher threshold.
    min_explained, records = 0.9 if task == CLASSIFICATION else 0.99, []
    for name, column in table.items():
        codes = pd.factorize(column, use_na_sentinel=False)[0]
        n_codes = codes.max() + 1
        if not _MIN_SUBJECT_COUNT <= n_codes <= len(codes) * 2 / 3 or is_date_column(column):
            continue
        if _SUBJECT_NAME.fullmatch(str(name)):
            is_subject = True
        elif is_mostly_numeric(column):  # A measurement repeats too, but not in runs.
            is_subject = (
                np.count_nonzero(np.diff(codes)) < n_codes
                and _compute_between_group_fraction(target, codes) > min_explained
            )
        else:
            is_subject = (
                _compute_between_group_fraction(target, codes) > min_explained
                or _compute_between_group_fraction(numbers, codes) > 0.7
            )
        if is_subject:
            message = (
                f"{name!r} looks like repeated subjects: {n_codes:,} of them, with rows in both training and test. "
                "If you will predict for new ones, the scores are too high: use "
                f"{format_column_option('--group', [str(name)])}."
            )
            records.append(LeakageWarningRecord([str(name)], "--group", message))
    return records[:_MAX_WARNING_COUNT]


def _find_time_parts(table: pd.DataFrame) -> list[str]:
    """Return the numeric columns of `table` that together give a time, most significant first, or an empty list."""
    names_by_part = {normalize_column_name(name): str(name) for name in table}
    names = [names_by_part[part] for part in TIME_PARTS if part in names_by_part]
    # An hour and a minute, or a week and a day, may be a position in a cycle and no time order.
    has_date = "year" in names_by_part or {"month", "day"} <= names_by_part.keys()
    if len(names) < 2 or not has_date or not all(pd.api.types.is_numeric_dtype(table[name]) for name in names):
        return []
    return names if len(table[names].drop_duplicates()) >= _MIN_SUBJECT_COUNT else []


def find_time_column(table: pd.DataFrame) -> list[LeakageWarningRecord]:
    """Return a list with a warning for the parts of a time in `table`, or for its first time column, or an empty list.

    A time column has dates, or numbers that are named like a time, or increasing numbers that are named like a step.
    """

    def is_time_column(name: str, column: pd.Series) -> bool:
        if is_date_column(column):
            return column.nunique() > 2
        if not pd.api.types.is_numeric_dtype(column) or column.nunique() < _MIN_SUBJECT_COUNT:
            return False
        return bool(_TIME_NAME.fullmatch(name)) or bool(_STEP_NAME.fullmatch(name) and column.is_monotonic_increasing)

    single_columns = ([str(name)] for name, column in table.items() if is_time_column(str(name), column))
    names = _find_time_parts(table) or next(single_columns, [])
    if not names:
        return []
    message = (
        f"{describe_resemblance(names, 'a time order')}, and the models trained on rows later than those they were "
        f"tested on. If you will predict the future, use {format_column_option('--time', names)}."
    )
    return [LeakageWarningRecord(names, "--time", message)]
