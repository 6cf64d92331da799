"""Matching of category spellings, and target encoding of categories."""

import unicodedata
import warnings
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold
from sklearn.preprocessing import TargetEncoder

from ketlearn.arrays import Floats, Indices, Mask
from ketlearn.datasets.io.cell_parsing import MISSING_MARKERS, normalize_name
from ketlearn.datasets.io.tables import format_quoted_names

_FOLD_COUNT = 5
_TWO_LETTER_WORDS = ("no", "ok", "on", "up")


class UnseenCategoryWarning(UserWarning):
    """A table has a category that was absent from the training data, so the model has no estimate for it."""


def warn_of_unseen_categories(column_name: object, values: list[str]) -> None:
    """Issue an `UnseenCategoryWarning` for `values`, which the caller encodes as the training mean."""
    warnings.warn(
        f"Column {column_name!r} holds {format_quoted_names(values)}, which training never saw. Such rows are "
        "treated as an average category, so trust their predictions less.",
        UnseenCategoryWarning,
        stacklevel=3,
    )


def normalize_category(value: str) -> str:
    """Return a key that is equal for all spellings of the category `value`.

    Two-letter codes, such as the genotypes "Aa" and "aa", keep their case.
    """
    key, code = normalize_name(value), unicodedata.normalize("NFKC", value).strip()
    return code if len(code) == 2 and code.isalpha() and key not in _TWO_LETTER_WORDS else key


def normalize_categories(column: pd.Series) -> pd.Series:
    """Return the normalised key of each cell of `column` that is not missing."""
    text = column.dropna().astype(str)
    return text.map({value: normalize_category(value) for value in text.unique()})


def find_category_indices(column: pd.Series, categories: list[str]) -> tuple[Indices, list[str]]:
    """Return each cell's index in `categories` (-1 if absent), and the unseen values of `column` that are not missing.

    Letter case counts only between categories that differ in nothing else.
    """
    casefold_counts = Counter(name.casefold() for name in categories)
    index_by_name = {name.casefold(): k for k, name in enumerate(categories) if casefold_counts[name.casefold()] == 1}
    index_by_name |= {name: k for k, name in enumerate(categories)}
    codes, values = pd.factorize(column.astype(str).mask(column.isna()))
    value_indices = [
        index_by_name.get(key, -1 if casefold_counts[key.casefold()] > 1 else index_by_name.get(key.casefold(), -1))
        for key in map(normalize_category, values)
    ]
    unseen = [
        value
        for value, k in zip(values, value_indices, strict=True)
        if k < 0 and value.strip().lower() not in MISSING_MARKERS
    ]
    return np.array([*value_indices, -1])[codes], unseen


def flag_missing_categories(column: pd.Series, category_indices: Indices) -> Mask:
    """Return a mask of the cells of `column` that are empty, or are a marker such as "NA" with no category index."""
    is_marker = column.astype(str).str.strip().str.lower().isin(MISSING_MARKERS)
    return np.asarray((column.isna() | is_marker) & (category_indices < 0))


def compute_target_means(codes: Indices, n_categories: int, targets: Floats) -> Floats:
    """Return each category's mean `targets`, shrunk towards the overall mean, of shape (n_categories + 1, n_targets).

    `codes` holds each row's category index. The last row of the result, for the code -1, is the overall mean.
    """
    category_codes = [np.arange(n_categories + 1)]
    column = np.where(codes < 0, n_categories, codes)[:, None]
    means = [TargetEncoder(category_codes, target_type="continuous").fit(column, y).encodings_[0] for y in targets.T]
    return np.vstack([np.column_stack(means)[:-1], targets.mean(axis=0)])


def compute_cross_fitted_means(
    codes: Indices,
    n_categories: int,
    targets: Floats,
    groups: Indices | None,
    random_state: Any,
) -> Floats:
    """Return the cross-fitted target encoding: each row's category mean of `targets`, from the other folds.

    `codes` holds each row's category index, below `n_categories`. The result has the shape of `targets`. Rows
    with equal `groups` share a fold, so no row's encoding depends on its own target or on a target of its group.
    """
    encoded = np.tile(targets.mean(axis=0), (len(codes), 1))
    n_folds = min(_FOLD_COUNT, len(codes) if groups is None else groups.max() + 1)
    if n_folds > 1:
        splitter = (KFold if groups is None else GroupKFold)(n_folds, shuffle=True, random_state=random_state)
        for train_rows, test_rows in splitter.split(codes, groups=groups):
            encoded[test_rows] = compute_target_means(codes[train_rows], n_categories, targets[train_rows])[
                codes[test_rows]
            ]
    return encoded
