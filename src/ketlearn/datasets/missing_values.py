"""Detection of missing values that carry information about the target."""

import numpy as np
import pandas as pd
from scipy.stats import hypergeom, norm, rankdata

from ketlearn.arrays import Floats, Mask

_SIGNIFICANCE_LEVEL = 1e-3


def is_value_or_blank(values: pd.Series, row_count: int) -> bool:
    """Return whether a column has exactly one distinct value and at least one missing cell.

    `values` holds the column's non-missing cells, and `row_count` is the column's length.
    """
    return values.nunique() == 1 and len(values) < row_count


def _compute_p_value(is_missing: Mask, target: Floats) -> float:
    """Return the two-sided p-value of the hypothesis that `is_missing` is independent of `target`.

    The test is Fisher's for a target of two values, and otherwise Wilcoxon's rank-sum test.
    """
    row_count, missing_count = len(target), int(is_missing.sum())
    is_maximum = target == target.max()
    if (is_maximum | (target == target.min())).all():
        overlap, parameters = (is_missing & is_maximum).sum(), (row_count, is_maximum.sum(), missing_count)
        return float(2 * min(hypergeom.cdf(overlap, *parameters), hypergeom.sf(overlap - 1, *parameters)))
    correlation = np.corrcoef(is_missing, rankdata(target))[0, 1]
    return float(2 * norm.sf(abs(correlation) * np.sqrt(row_count - 1)))


def is_missingness_informative(is_missing: Mask, targets: Floats) -> bool:
    """Return whether the mask `is_missing` is significantly associated with any column of `targets`."""
    if is_missing.all() or not is_missing.any():
        return False
    return any(_compute_p_value(is_missing, target) * targets.shape[1] < _SIGNIFICANCE_LEVEL for target in targets.T)
