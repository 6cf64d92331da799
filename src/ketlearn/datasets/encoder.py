"""Encoding of a table's columns as an array of numbers."""

import re
import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats
from ketlearn.datasets.categories import (
    compute_cross_fitted_means,
    compute_target_means,
    find_category_indices,
    flag_missing_categories,
    normalize_categories,
    warn_of_unseen_categories,
)
from ketlearn.datasets.io.cell_parsing import as_numbers, is_mostly_numeric
from ketlearn.datasets.io.tables import match_columns
from ketlearn.datasets.missing_values import is_missingness_informative, is_value_or_blank
from ketlearn.datasets.targets import REGRESSION, TASKS, infer_task
from ketlearn.datasets.time.calendar_features import (
    compute_calendar_features,
    is_date_column,
    list_day_orders,
    parse_date_column,
    select_calendar_features,
)
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_count, check_flag

NUMBER, CALENDAR, ONE_HOT, ORDINAL, TARGET = "number", "calendar", "one-hot", "ordinal", "target"
_ID_NAME_PATTERN = re.compile(
    r"(?i:(.*[\s_.-])?(id|uuid|index|idx|key|row|rowid|no|nr)\.?|id[\s_.-].*|unnamed.*)|.*[a-z]I[dD]"
)
_AMBIGUOUS_DATES_MESSAGE = "its dates could put the day or the month first; write them as year-month-day"


@dataclass
class ColumnEncoding:
    """How a `TableEncoder` turns one column into numbers.

    Attributes
    ----------
    method : {"number", "calendar", "one-hot", "ordinal", "target"}
    outputs : list of str
        The label of each output: a calendar feature, category or class. A single output may have the label "".
    fill : list of float
        The outputs for a missing cell or an unseen category.
    categories : list of str
        The categories seen in training.
    codes : ndarray of shape (n_categories, n_outputs), optional
        The outputs for each category.
    day_first : bool, optional
        Whether training dates such as 01/02/2024 put the day first.
    has_missing_indicator : bool
        Whether one more output follows `outputs`, which is 1 for a missing cell and 0 otherwise.

    Examples
    --------
    >>> TableEncoder().fit(pd.DataFrame({"sex": ["f", "m", "f"]})).columns_[0].categories
    ['f', 'm']
    """

    method: str
    outputs: list[str]
    fill: list[float]
    categories: list[str] = field(default_factory=list)
    codes: Floats | None = None
    day_first: bool | None = None
    has_missing_indicator: bool = False

    def encode(self, column: pd.Series) -> Floats:
        """Encode a column, with a warning if it holds a category that training never saw.

        Parameters
        ----------
        column : Series
            The cells.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            The outputs for each cell.
        """
        if self.method == NUMBER:
            values = as_numbers(column).to_numpy()[:, None]
            is_missing = np.isnan(values[:, 0])
        elif self.method == CALENDAR:
            values = compute_calendar_features(parse_date_column(column, self.day_first), self.outputs).to_numpy()
            is_missing = np.isnan(values[:, 0])
        else:
            category_indices, unseen = find_category_indices(column, self.categories)
            if unseen:
                warn_of_unseen_categories(column.name, unseen)
            values = np.vstack([np.asarray(self.codes), self.fill])[category_indices]
            is_missing = self.has_missing_indicator and flag_missing_categories(column, category_indices)
        values = np.where(np.isnan(values), self.fill, values)
        return np.column_stack([values, is_missing]) if self.has_missing_indicator else values


def _count_outputs(encoding: ColumnEncoding) -> int:
    """Return the number of columns that `encoding` produces, including its missing indicator."""
    return len(encoding.outputs) + encoding.has_missing_indicator


def _list_present_values(column: pd.Series, is_categorical: bool) -> pd.Series:
    """Return the non-missing cells of `column`, with their spellings normalised if it `is_categorical`."""
    return normalize_categories(column) if is_categorical else column.dropna()


def _as_table(X: Any) -> pd.DataFrame:
    """Convert `X` to a DataFrame. Arrays are validated by scikit-learn; lists and dicts may mix types."""
    if isinstance(X, pd.DataFrame | pd.Series) or type(X) in (dict, list):
        return pd.DataFrame(X)
    return pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False))


def _build_one_hot_encoding(categories: list[str], frequencies: list[float]) -> ColumnEncoding:
    """Return the one-hot encoding with an indicator column for each of the first len(`frequencies`) `categories`.

    Any later category becomes all zeros. A missing cell becomes `frequencies`, the categories' training
    frequencies.
    """
    return ColumnEncoding(
        ONE_HOT, categories[: len(frequencies)], frequencies, categories, np.eye(len(categories), len(frequencies))
    )


def _build_ordinal_encoding(column: pd.Series) -> ColumnEncoding:
    """Return the encoding of an ordered categorical `column` by rank. A missing cell gets the median rank."""
    categories = normalize_categories(pd.Series(column.cat.categories)).tolist()
    ranks = column.cat.codes[column.notna()]
    fill = float(ranks.median()) if len(ranks) else 0.0
    return ColumnEncoding(ORDINAL, [""], [fill], categories, np.arange(float(len(categories)))[:, None])


class TableEncoder(TransformerMixin, BaseEstimator):
    """Turn a DataFrame into finite numbers, finding its columns by name.

    Numbers stay, durations become seconds, and ordered categories become their ranks. Dates become calendar
    features. Two categories become one column of 0 and 1, and up to `max_categories` become one column each.
    More are target-encoded: each becomes its mean target, or its share of each class. A missing number or date
    takes the training median. A missing or unseen category takes the training mean, and an unseen one raises
    an `UnseenCategoryWarning`. A column of one value among blanks, such as "yes" or nothing, has two states.

    Encode the training rows with `fit_transform`, as a `Pipeline` does. It cross-fits the target encoding, whereas
    `fit` then `transform` would show each row its own target.

    Parameters
    ----------
    max_categories : int, default=16
        The maximum number of outputs for a column of categories.
    task : {"auto", "classification", "regression"}, default="auto"
        Whether the target is categorical or continuous.
    day_first : bool, optional
        Whether 01/02/2024 is in February. Needed only when no day in the column is past the 12th.
    indicate_missing : bool, default=True
        Whether a column gets one more output, 1 where it is missing, if those rows' targets differ from the others'
        at a significance level of 0.001.
    random_state : int, RandomState or None, default=0
        Draws the folds of the cross-fitting.

    Attributes
    ----------
    columns_ : list of ColumnEncoding
        One for each input column.
    sources_ : ndarray of str
        The input column of each output.
    feature_names_in_ : ndarray of str
    n_features_in_ : int

    Examples
    --------
    >>> table = pd.DataFrame({"mass": [1.0, None, 3.0], "sex": ["f", "M", "f"]})
    >>> TableEncoder().fit_transform(table)
    array([[1., 1.],
           [2., 0.],
           [3., 1.]])
    """

    def __init__(
        self,
        max_categories: int = 16,
        *,
        task: str = "auto",
        day_first: bool | None = None,
        indicate_missing: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.max_categories = max_categories
        self.task = task
        self.day_first = day_first
        self.indicate_missing = indicate_missing
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn each column's encoding.

        Parameters
        ----------
        X : DataFrame of shape (n_rows, n_columns)
            Columns of numbers, categories and dates, which may have gaps.
        y : array-like of shape (n_rows,), optional
            The target. Only a column of many categories, or one with missing cells, uses it.

        Returns
        -------
        self
            The fitted encoder.
        """
        check_count("max_categories", self.max_categories)
        check_choice("task", self.task, ("auto", *TASKS))
        if self.day_first is not None:
            check_flag("day_first", self.day_first)
        check_flag("indicate_missing", self.indicate_missing)
        self._draw_seed()
        table = _as_table(X)
        if table.empty:
            raise ValueError(f"A table of {table.shape[0]} rows and {table.shape[1]} columns has nothing to encode.")
        names = pd.Index([str(name) for name in table.columns])
        if names.has_duplicates:
            raise ValueError(f"The table has more than one column named {names[names.duplicated()][0]!r}.")
        self.feature_names_in_ = names.to_numpy(object)
        self.n_features_in_ = table.shape[1]
        self.columns_ = [self._fit_column(column, y) for _, column in table.items()]
        if self.indicate_missing and y is not None and table.isna().any(axis=None):
            self._select_missing_indicators(table, y)
        return self

    def fit_transform(self, X: Any, y: Any = None, groups: Any = None) -> Floats:
        """Fit the encoder and encode `X`, cross-fitting target encodings so that no row's own target leaks.

        Parameters
        ----------
        X : DataFrame of shape (n_rows, n_columns)
            Columns of numbers, categories and dates, which may have gaps.
        y : array-like of shape (n_rows,), optional
            The target. Only a column of many categories, or one with missing cells, uses it.
        groups : array-like of shape (n_rows,), optional
            The subject of each row. A row then sees no target of its own subject either.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            The encoded rows.
        """
        table = _as_table(X)
        self.fit(table, y)
        if groups is not None:
            check_consistent_length(table, groups)
            groups = pd.factorize(np.asarray(groups), use_na_sentinel=False)[0]
        seed, blocks = self._draw_seed(), []
        for (_, column), encoding in zip(table.items(), self.columns_, strict=True):
            block = encoding.encode(column)
            if encoding.method == TARGET:
                codes, _ = find_category_indices(column, encoding.categories)
                targets = self._build_target_table(y).to_numpy()
                means = compute_cross_fitted_means(codes, len(encoding.categories), targets, groups, seed)
                block[:, : len(encoding.outputs)] = means
            blocks.append(block)
        return np.hstack(blocks)

    def transform(self, X: Any) -> Floats:
        """Encode the table `X` as finite numbers, with the column encodings learned by `fit`.

        Parameters
        ----------
        X : DataFrame
            It must have the training columns, in any order. Other columns are ignored.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            The encoded rows.
        """
        check_is_fitted(self)
        table = select_columns(_as_table(X), self.feature_names_in_.tolist())
        return np.hstack([encoding.encode(table[name]) for name, encoding in self._list_named_encodings()])

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        """Return the name of each output column of `transform`.

        Parameters
        ----------
        input_features : array-like of str, optional
            Ignored: the names come from the training columns.

        Returns
        -------
        ndarray of str, of shape (n_outputs,)
            Names such as "colour=red".
        """
        names = []
        for name, encoding in self._list_named_encodings():
            separator = "=" if encoding.method == ONE_HOT else ": "
            names += [f"{name}{separator}{output}" if output else name for output in encoding.outputs]
            if encoding.has_missing_indicator:
                names.append(f"{name} is missing")
        return np.array(names, dtype=object)

    @property
    def sources_(self) -> NDArray[Any]:
        """For each output column, the name of the input column that it encodes."""
        return np.repeat(self.feature_names_in_, [_count_outputs(encoding) for encoding in self.columns_])

    def text_columns(self) -> list[str]:
        """Return the names of the input columns that are encoded as categories or dates.

        Returns
        -------
        list of str
            Their names, to pass as the `text` of `read_table`.
        """
        return [name for name, encoding in self._list_named_encodings() if encoding.method != NUMBER]

    def describe(self) -> pd.DataFrame:
        """Describe how each input column is encoded.

        Returns
        -------
        DataFrame
            A row for each column: what it was read as, how it is encoded, and on how many qubits.
        """
        rows = []
        for name, encoding in self._list_named_encodings():
            category_count_text = (
                f"{len(encoding.categories):,} {'category' if len(encoding.categories) == 1 else 'categories'}"
            )
            read_as, encoded_as = {
                NUMBER: ("number", "itself"),
                CALENDAR: ("date", ", ".join(encoding.outputs)),
                ONE_HOT: (category_count_text, "one-hot"),
                ORDINAL: (category_count_text, "their order"),
                TARGET: (category_count_text, "cross-fitted target encoding"),
            }[encoding.method]
            if encoding.has_missing_indicator:
                encoded_as += ", and whether it is missing"
            rows.append((name, read_as, encoded_as, _count_outputs(encoding)))
        return pd.DataFrame(rows, columns=["column", "read as", "encoded as", "qubits"])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def _list_named_encodings(self) -> list[tuple[str, ColumnEncoding]]:
        """Return (column name, encoding) for each input column."""
        check_is_fitted(self)
        return list(zip(self.feature_names_in_, self.columns_, strict=True))

    def _draw_seed(self) -> int:
        """Draw an integer seed from `random_state`, which also validates it."""
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _build_target_table(self, y: Any) -> pd.DataFrame:
        """Return the columns that target encoding averages: each continuous target of `y`, or indicators of its
        commonest classes.
        """
        table = pd.DataFrame(np.asarray(y)).infer_objects()
        if table.isna().any(axis=None):
            raise ValueError("y has missing values. Leave those rows out.")
        if table.shape[1] > 1:
            return pd.DataFrame(check_array(table, dtype=float)).add_prefix("mean of target ")
        if (infer_task(table[0]) if self.task == "auto" else self.task) == REGRESSION:
            return as_numbers(table[0].rename("y")).to_frame("mean target")
        classes = table[0].value_counts(sort=False).sort_values(ascending=False, kind="stable").index
        classes = classes[1:] if len(classes) == 2 else classes[: self.max_categories]
        return pd.DataFrame({f"share of {label}": table[0] == label for label in classes}, dtype=float)

    def _select_missing_indicators(self, table: pd.DataFrame, y: Any) -> None:
        """Add a missing indicator to each of `columns_` whose missing cells in `table` are informative about `y`."""
        check_consistent_length(table, y)
        targets = self._build_target_table(y).to_numpy()
        for (_, column), encoding in zip(table.items(), self.columns_, strict=True):
            if not column.hasnans:
                continue
            values = _list_present_values(column, encoding.method == ONE_HOT)
            is_indicator = encoding.method in (NUMBER, ONE_HOT) and is_value_or_blank(values, len(column))
            if not is_indicator:
                encoding.has_missing_indicator = is_missingness_informative(column.isna().to_numpy(), targets)

    def _fit_column(self, column: pd.Series, y: Any) -> ColumnEncoding:
        """Detect the type of `column` and return its encoding. `y` is used only for target encoding."""
        if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
            return _build_ordinal_encoding(column)
        if column.notna().any() and is_date_column(column):
            day_first, *alternatives = list_day_orders(column) if self.day_first is None else [self.day_first]
            if not alternatives:
                dates = parse_date_column(column, day_first)
                names = select_calendar_features(dates)
                fill = compute_calendar_features(dates, names).median().tolist()
                return ColumnEncoding(CALENDAR, names, fill, day_first=day_first)
            warnings.warn(f"Column {column.name!r} is taken as categories: {_AMBIGUOUS_DATES_MESSAGE}.", stacklevel=2)
        if column.isna().all() and not pd.api.types.is_numeric_dtype(column):  # Other rows may hold any text.
            return ColumnEncoding(ONE_HOT, [""], [0.0], [], np.empty((0, 1)))
        if is_mostly_numeric(column) or column.isna().all():
            numbers = as_numbers(column).dropna()
            if is_value_or_blank(numbers, len(column)):
                return ColumnEncoding(NUMBER, [""], [float(numbers.iloc[0] == 0)])
            return ColumnEncoding(NUMBER, [""], [float(numbers.median()) if len(numbers) else 0.0])
        return self._fit_categories(column, y)

    def _fit_categories(self, column: pd.Series, y: Any) -> ColumnEncoding:
        """Return a one-hot encoding of `column`, or a target encoding on `y` if it has more than `max_categories`
        categories.
        """
        keys = normalize_categories(column)
        if is_value_or_blank(keys, len(column)):
            return _build_one_hot_encoding([keys.iloc[0]], [0.0])
        frequencies = keys.value_counts(normalize=True, sort=False)
        frequencies = frequencies.sort_values(ascending=False, kind="stable")
        categories, max_categories = frequencies.index.tolist(), self.max_categories
        if len(categories) <= max(2, max_categories):
            return _build_one_hot_encoding(
                categories, frequencies.iloc[: 1 if len(frequencies) == 2 else max_categories].tolist()
            )
        if y is None:
            warnings.warn(
                f"Column {column.name!r} has {len(categories):,} categories, and those past the commonest "
                f"{max_categories} "
                "are not distinguished. Pass y to encode them all by the target, or raise max_categories.",
                stacklevel=2,
            )
            return _build_one_hot_encoding(categories, frequencies.iloc[:max_categories].tolist())
        check_consistent_length(column, y)
        targets = self._build_target_table(y)
        means = compute_target_means(find_category_indices(column, categories)[0], len(categories), targets.to_numpy())
        return ColumnEncoding(TARGET, list(targets.columns), means[-1].tolist(), categories, means[:-1])


def select_columns(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return the columns of `table` that match `names`, in that order and renamed to `names`.

    A table without a header is matched by position if it has len(`names`) columns. Raise ValueError if a name
    matches no column.
    """
    is_headerless = [str(name) for name in table.columns] == [str(k) for k in range(table.shape[1])]
    if is_headerless and table.shape[1] == len(names) and not any(name.isdigit() for name in names):
        return table.set_axis(names, axis=1)
    return table[match_columns(list(table.columns), names)].set_axis(names, axis=1)


def find_unusable_columns(table: pd.DataFrame) -> dict[str, str]:
    """Map each constant, empty, free-text or identifier column of `table` to the reason for excluding it."""
    reasons = {}
    for name, column in table.items():
        present = column.dropna()
        is_date = is_date_column(column)
        is_numeric = not is_date and is_mostly_numeric(column)
        values = _list_present_values(column, not (is_numeric or is_date))
        if len(values) > 1 and is_value_or_blank(values, len(column)):
            continue
        n_distinct = values.nunique()
        if n_distinct <= 1:
            reasons[name] = "it is constant" if n_distinct else "it is empty"
        elif 2 * n_distinct <= len(present) or (is_date and len(list_day_orders(column)) == 1):
            continue
        elif not is_numeric and n_distinct > 10:
            reasons[name] = _AMBIGUOUS_DATES_MESSAGE if is_date else "nearly every row has its own text"
        elif is_numeric and column.dtype.kind != "m" and _is_identifier(str(name), present, table.shape[1]):
            reasons[name] = "it identifies rows"
    return reasons


def _is_identifier(name: str, cells: pd.Series, n_columns: int) -> bool:
    """Return whether the numeric `cells` of column `name` identify rows, judging by the name or by consecutive values.

    Consecutive values do not count if the table has only one column (`n_columns`).
    """
    numbers = pd.to_numeric(cells, errors="coerce")
    if (numbers.dropna() % 1 != 0).any():
        return False
    is_row_number = numbers.is_unique and len(numbers) > 10 and numbers.max() - numbers.min() == len(numbers) - 1
    # "body_mass_index" and "sample_id" look alike; only an identifier never repeats.
    is_named = _ID_NAME_PATTERN.fullmatch(name) and (numbers.is_unique or re.search(r"(?i)id$|^id", name))
    return bool(is_named) or (is_row_number and n_columns > 1)
