"""Detect numeric columns that hold category codes, such as postcodes."""

import numpy as np
import pandas as pd
from scipy.stats import f as f_distribution

_MIN_CODE_COUNT = 8
_SIGNIFICANCE_LEVEL = 1e-4
# For arbitrary codes, adjacent values differ in their target as much as any two do, and this ratio is about 1.
_MIN_ADJACENT_VARIANCE_RATIO = 0.5


def find_code_columns(features: pd.DataFrame, targets: pd.DataFrame) -> list[str]:
    """Return the names of the integer columns of `features` that seem to be category codes, not quantities.

    In such a column, the mean rank of `targets` differs between values but does not vary smoothly with them.
    `targets` has one column for a continuous target, or an indicator column for each class.
    """
    ranks = targets.rank()
    numbers = features.select_dtypes("number", exclude="timedelta").astype(float).set_axis(ranks.index)
    return [str(name) for name, column in numbers.items() if _has_unordered_effect(column.dropna(), ranks)]


def _has_unordered_effect(column: pd.Series, ranks: pd.DataFrame) -> bool:
    """Return whether the integer `column` affects the target ranks `ranks` as an unordered category would.

    The mean rank must differ between the column's values by an F test, and adjacent values must account for more
    than `_MIN_ADJACENT_VARIANCE_RATIO` of that variance. Return False if `column` has non-integers, or too few or
    too many distinct values.
    """
    code_count = column.nunique()
    if not _MIN_CODE_COUNT <= code_count <= len(column) / 2 or (column % 1 != 0).any():
        return False
    ranks = ranks.loc[column.index]
    groups = ranks.groupby(column)
    means, counts = groups.mean().to_numpy(), groups.size().to_numpy()[:, None]
    degrees_of_freedom = code_count - 1, len(column) - code_count
    between_variance = (counts * (means - ranks.mean().to_numpy()) ** 2).sum() / degrees_of_freedom[0]
    within_variance = ((ranks - groups.transform("mean")) ** 2).to_numpy().sum() / degrees_of_freedom[1]
    if between_variance <= within_variance * f_distribution.isf(_SIGNIFICANCE_LEVEL, *degrees_of_freedom):
        return False
    adjacent_variance = (np.diff(means, axis=0) ** 2 / (1 / counts[1:] + 1 / counts[:-1])).sum() / (code_count - 1)
    ratio = (adjacent_variance - within_variance) / (between_variance - within_variance)
    return bool(ratio > _MIN_ADJACENT_VARIANCE_RATIO)
