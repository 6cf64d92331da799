"""Read a table, and separate its features, its target and the columns that define the split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ketlearn.arrays import Indices
from ketlearn.datasets import molecules
from ketlearn.datasets.categories import find_category_indices, normalize_categories
from ketlearn.datasets.encoder import find_unusable_columns, select_columns
from ketlearn.datasets.io.cell_parsing import as_numbers, is_mostly_numeric
from ketlearn.datasets.io.tables import find_column, match_columns, normalize_column_name, read_table
from ketlearn.datasets.targets import CLASSIFICATION, TASKS, infer_task, read_target_values
from ketlearn.datasets.time.calendar_features import is_date_column, parse_date_column
from ketlearn.errors import ResourceError
from ketlearn.studies.number_formatting import format_column_option, format_count, format_list
from ketlearn.studies.tables.code_detection import find_code_columns
from ketlearn.studies.tables.leakage_detection import (
    TIME_PARTS,
    LeakageWarningRecord,
    build_target_table,
    count_shared_rows,
    describe_resemblance,
    find_leaking_columns,
    find_original_rows,
    find_subject_columns,
    find_time_column,
)
from ketlearn.studies.verdict import Split, make_holdout_split, make_split
from ketlearn.studies.verdict.splits import N_FOLDS
from ketlearn.validation import check_choice

MIN_ROW_COUNT = 10
MAX_COLUMN_COUNT = 2000
MAX_CLASS_COUNT = 100
_MAX_EXCLUDED_ROW_FRACTION = 0.05
_MAX_CODE_COLUMN_COUNT = 3


class SplitColumn(NamedTuple):
    """The name and values of the group column or the time column, which constrain the split."""

    name: str
    values: NDArray[Any]


@dataclass(frozen=True)
class TableData:
    """A validated table: its features, its target `y`, and what is needed to split and describe it."""

    name: str
    features: pd.DataFrame
    target: str
    y: NDArray[Any]
    task: str
    excluded_columns: dict[str, str]
    """Each unused column, with the reason."""
    n_unlabelled: int
    group: SplitColumn | None = None
    time: SplitColumn | None = None
    test: TableData | None = None
    """The user-supplied test rows."""
    leakage_warnings: Sequence[LeakageWarningRecord] = ()
    source: str | None = None
    """The Python expression that reads the table, or None for a DataFrame that needs no preprocessing."""
    has_molecules: bool = False
    """Whether the only feature column contains SMILES."""
    excluded_classes: dict[Any, int] = field(default_factory=dict)
    """Each class that was too small to test, with its row count."""
    categorical_columns: Sequence[str] = ()
    """The columns that the user declared as categories."""
    indicate_missing: bool = True
    """The parameter of `TableEncoder`."""

    @cached_property
    def code_columns(self) -> list[str]:
        """The names of up to `_MAX_CODE_COLUMN_COUNT` integer features that seem to be category codes.

        The time column and the columns in `leakage_warnings` are excluded.
        """
        split_names = [name for warning in self.leakage_warnings for name in warning.columns]
        if self.time is not None:
            split_names += self.time.name.split(", ")
        candidates = self.features.drop(columns=split_names, errors="ignore")
        return find_code_columns(candidates, build_target_table(self.y, self.task))[:_MAX_CODE_COLUMN_COUNT]

    @property
    def suggested_options(self) -> dict[str, str]:
        """A mapping from column name to the command-line option, such as "--categorical", that the report suggests."""
        split_options = {name: warning.option for warning in self.leakage_warnings for name in warning.columns}
        return split_options | dict.fromkeys(self.code_columns, "--categorical")

    @cached_property
    def originals(self) -> Indices:
        """For each row, the index of the first row that it duplicates, or its own index."""
        if self.has_molecules:
            return molecules.find_first_occurrences(self.features.iloc[:, 0])
        return find_original_rows(self.features, self.y)

    @property
    def all_targets(self) -> NDArray[Any]:
        """The targets of these rows, followed by those of the test rows."""
        return self.y if self.test is None else np.concatenate([self.y, self.test.y])

    @property
    def all_groups(self) -> Indices | None:
        """Each row's group index, in the order of `all_targets`, or None without a group column."""
        group_columns = [table.group for table in (self, self.test) if table is not None and table.group is not None]
        return pd.factorize(np.concatenate([column.values for column in group_columns]))[0] if group_columns else None

    def make_split(self, seed: int) -> Split:
        """Return the split onto the user's test rows if there are any, and otherwise cross-validation folds."""
        if self.test is not None:
            return make_holdout_split(len(self.y), len(self.test.y), self.test.name, self.all_groups)
        times = None if self.time is None else self.time.values
        return make_split(self.y, self.task, seed, originals=self.originals, groups=self.all_groups, times=times)

    def describe_data(self) -> str:
        """Return the report's paragraph on the table's size, its excluded rows and columns, and possible leakage."""
        target_type = format_count(len(set(self.y)), "class") if self.task == CLASSIFICATION else "a quantity"
        size = f"{format_count(len(self.y), 'row')} and {format_count(self.features.shape[1], 'column')}"
        text = f"{size} predict {self.target!r}, taken as {target_type}."
        if self.n_unlabelled:
            text += f" Rows left out for having no target: {self.n_unlabelled:,}."
        if self.excluded_classes:
            classes = [f"{label!r} ({format_count(count, 'row')})" for label, count in self.excluded_classes.items()]
            text += f" Classes left out as too small to test, which no model will predict: {format_list(classes)}."
        if n_copies := len(self.y) - len(np.unique(self.originals)):
            text += f" Rows that copy another, and so are never scored: {n_copies:,}."
        exclusions = [f"{name!r} ({reason})" for name, reason in self.excluded_columns.items()]
        if exclusions:
            text += f" Columns left out: {', '.join(exclusions[:10])}{', and more' if exclusions[10:] else ''}."
        leaking_columns = [] if self.has_molecules else find_leaking_columns(self.features, self.y, self.task)
        if leaking_columns:
            text += (
                f" The target follows from {' or '.join(map(repr, leaking_columns[:3]))} alone. If that is not known "
                "when you predict, the scores are a leak: leave it out with --ignore."
            )
        if self.code_columns:
            text += (
                f" {describe_resemblance(self.code_columns, 'category codes')}: the value predicts the target, but its "
                f"size does not. If so, use {format_column_option('--categorical', self.code_columns)}."
            )
        if self.test is not None and (n_shared := count_shared_rows(self.features, self.test.features)):
            text += f" Test rows that are also training rows, which flatters every model: {n_shared:,}."
        if self.test is not None and self.group and self.test.group:
            n_shared = len(set(self.group.values) & set(self.test.group.values))
            if n_shared:
                text += f" Values of {self.group.name!r} in both training and test: {n_shared:,}."
        return " ".join([text, *(warning.message for warning in self.leakage_warnings)])


def _get_group_keys(column: pd.Series) -> NDArray[Any]:
    """Return each row's group key from `column`. A row with a missing value gets a unique key."""
    unique_keys = [f"none {k}" for k in range(len(column))]
    return np.where(column.isna(), unique_keys, normalize_categories(column).reindex(column.index).to_numpy(object))


def _rank_times(column: pd.Series) -> Indices:
    """Return the rank of each date or number in `column`. Raise ValueError if a value is missing."""
    timestamps = parse_date_column(column) if is_date_column(column) else as_numbers(column)
    if n_missing := int(timestamps.isna().sum()):
        raise ValueError(
            f"The time column {column.name!r} is empty in {format_count(n_missing, 'row')}. Fill or drop them."
        )
    return pd.factorize(timestamps, sort=True)[0]


def _combine_times(columns: pd.DataFrame) -> Indices:
    """Rank the rows by several time columns, the first being the most significant.

    If every column is named in `TIME_PARTS`, that order applies instead.
    """
    names = list(columns)
    if all(normalize_column_name(name) in TIME_PARTS for name in names):
        names.sort(key=lambda name: TIME_PARTS.index(normalize_column_name(name)))
    ranks = np.column_stack([_rank_times(columns[name]) for name in names])
    return np.unique(ranks, axis=0, return_inverse=True)[1].ravel()


def _find_untestable_classes(class_counts: pd.Series) -> dict[Any, int]:
    """Return the row count, by class label, of each class to exclude for having fewer than `N_FOLDS` rows.

    `class_counts` holds every class's row count. The result is empty if fewer than two classes would remain, or
    if more than `_MAX_EXCLUDED_ROW_FRACTION` of the rows would be excluded.
    """
    small_counts = class_counts[class_counts < N_FOLDS]
    if (
        len(class_counts) - len(small_counts) < 2
        or small_counts.sum() > _MAX_EXCLUDED_ROW_FRACTION * class_counts.sum()
    ):
        return {}
    return dict(zip(small_counts.index.tolist(), small_counts.tolist(), strict=True))


def prepare_table(
    table: pd.DataFrame,
    name: str,
    target: str,
    task: str | None = None,
    ignore: Sequence[str] = (),
    keep: Sequence[str] = (),
    group: str | None = None,
    time: Sequence[str] = (),
    smiles: str | None = None,
    categorical: Sequence[str] = (),
) -> TableData:
    """Validate `table`, and split it into features and the `target` column. Rows without a target are dropped.

    `name` labels the table in messages. Columns in `ignore`, and unusable ones such as IDs that are not in `keep`, are
    excluded. `group` and `time` name the columns that constrain the split. With `smiles`, that column is the only
    feature. Columns in `categorical` are kept, as categories. If `task` is None, it is inferred from the target.
    """
    target = find_column(table, target)
    task = infer_task(table[target]) if task is None else check_choice("task", task, TASKS)
    y = read_target_values(table[target], task)
    if task == CLASSIFICATION and pd.api.types.is_bool_dtype(table[target]):
        y = y == "True"
    if len(y) < MIN_ROW_COUNT:
        raise ValueError(
            f"{name} has {format_count(len(y), 'row')} with a value of {target!r}; a fair test needs at least "
            f"{MIN_ROW_COUNT}."
        )
    counts = y.value_counts()
    if len(counts) == 1:
        raise ValueError(f"Every row has the same {target!r} ({y.iloc[0]}), so there is nothing to learn.")
    if task == CLASSIFICATION and (len(counts) > MAX_CLASS_COUNT or counts.iloc[0] < 2 or 2 * len(counts) > len(y)):
        raise ValueError(
            f"{target!r} has {len(counts):,} classes in {len(y):,} rows; the limit is {MAX_CLASS_COUNT}, with two rows "
            "each on average. Choose another target, or use --task regression if it is a quantity."
        )
    n_unlabelled = len(table) - len(y)
    excluded_classes = _find_untestable_classes(counts) if task == CLASSIFICATION else {}
    y = y[~y.isin(excluded_classes)]

    excluded_columns = {find_column(table, column): "ignored on request" for column in ignore}
    group = None if group is None else find_column(table, group)
    time_columns = list(dict.fromkeys(find_column(table, column) for column in time))
    if target in (group, *time_columns):
        raise ValueError(f"{target!r} is the target, so it cannot be the group or the time too.")
    if group is not None:
        excluded_columns[group] = "it names the groups"
    if smiles is not None:
        smiles = find_column(table, smiles)
        keep = [smiles]
        excluded_columns = {
            column_name: "only the molecules are used" for column_name in table if column_name not in (target, smiles)
        } | excluded_columns
    labelled = table.loc[y.index]
    features = labelled.drop(columns=list({target, *excluded_columns}))
    if features.shape[1] > MAX_COLUMN_COUNT:
        raise ResourceError(f"{name} has {features.shape[1]:,} columns; the limit is {MAX_COLUMN_COUNT:,}. Use fewer.")
    categorical_columns = [find_column(table, column) for column in categorical]
    forced_columns = [*(find_column(table, column) for column in keep), *categorical_columns]
    if conflicts := {target, *excluded_columns}.intersection(forced_columns):
        raise ValueError(f"{conflicts.pop()!r} cannot be kept: it is the target, the group, or is ignored too.")
    excluded_columns |= find_unusable_columns(features.drop(columns=forced_columns))
    features = features.drop(columns=list(excluded_columns), errors="ignore")
    features = features.astype(dict.fromkeys(categorical_columns, "category"))
    if features.empty:
        raise ValueError(f"{name} has no column to learn {target!r} from. Left out: {excluded_columns or 'none'}.")
    candidate_columns, values = labelled.drop(columns=[target, smiles or target]), y.to_numpy()
    leakage_warnings = [] if group is not None else find_subject_columns(candidate_columns, features, values, task)
    leakage_warnings += [] if time_columns else find_time_column(candidate_columns)
    return TableData(
        name,
        features,
        target,
        values,
        task,
        excluded_columns,
        n_unlabelled,
        None if group is None else SplitColumn(group, _get_group_keys(labelled[group])),
        SplitColumn(", ".join(time_columns), _combine_times(labelled[time_columns])) if time_columns else None,
        leakage_warnings=leakage_warnings,
        has_molecules=smiles is not None,
        excluded_classes=excluded_classes,
        categorical_columns=categorical_columns,
    )


def parse_targets(column: pd.Series, task: str, classes: Any) -> pd.Series:
    """Return the non-missing targets in `column`, with each class spelled as in the training `classes`.

    Raise ValueError if, for classification, no value is one of `classes`.
    """
    y = read_target_values(column, task)
    if task != CLASSIFICATION:
        return y
    class_indices, _ = find_category_indices(y, normalize_categories(pd.Series(classes, dtype=object)).tolist())
    if len(y) and class_indices.max() < 0:
        raise ValueError(f"No value of {column.name!r}, such as {y.tolist()[0]!r}, is a class that training had.")
    labels = pd.Series([label if k < 0 else classes[k] for k, label in zip(class_indices, y, strict=True)], y.index)
    return labels.astype(str).astype(object) if isinstance(classes[0], str) else pd.to_numeric(labels)


def _attach_test_table(data: TableData, table: pd.DataFrame, name: str) -> TableData:
    """Return a copy of `data` with the labelled rows of `table`, called `name`, as its test set."""
    (target,) = match_columns(list(table.columns), [data.target])
    y = parse_targets(table[target], data.task, np.unique(data.y).tolist())
    if len(y) < 2:
        raise ValueError(
            f"{name} has {format_count(len(y), 'row')} with a value of {data.target!r}; a test needs more."
        )
    labelled = table.loc[y.index]
    features = select_columns(labelled, list(data.features.columns))
    group = None
    if data.group is not None:
        group = SplitColumn(data.group.name, _get_group_keys(labelled[find_column(table, data.group.name)]))
    test = TableData(name, features, data.target, y.to_numpy(), data.task, {}, len(table) - len(y), group)
    return replace(data, test=test, leakage_warnings=())


@dataclass(frozen=True)
class TableRequest:
    """The source of a table, with the options for reading and splitting it."""

    data: Path | pd.DataFrame
    target: str | None = None
    task: str | None = None
    ignore: Sequence[str] = ()
    decimal: str | None = None
    sheet: str | None = None
    keep: Sequence[str] = ()
    group: str | None = None
    time: Sequence[str] = ()
    test: Path | pd.DataFrame | None = None
    smiles: str | None = None
    categorical: Sequence[str] = ()

    def read_data(self) -> TableData:
        """Read and validate the table, and the test table if there is one."""
        if self.target is None:
            raise ValueError("Name the column to predict with --target: a name, or a position such as 0 or last.")
        name = self.data.name if isinstance(self.data, Path) else "the table"
        table = read_table(self.data, [self.target], self.decimal, self.sheet, [self.smiles] if self.smiles else [])
        ignore, source = list(self.ignore), None
        if isinstance(self.data, Path):
            options = "".join(f", {k}={v!r}" for k, v in {"decimal": self.decimal, "sheet": self.sheet}.items() if v)
            source = f"read_table({name!r}, {[self.target]!r}{options})"
        elif list(table.columns) != list(self.data.columns):
            # A named index may supply the groups or the times, but it is no feature, since prediction will not have it.
            original_columns, source = [str(column) for column in self.data.columns], "read_table(table)"
            ignore += [column for column in table if column not in (*original_columns, self.target, *self.keep)]
        split_columns = self.group, self.time, self.smiles
        data = replace(
            prepare_table(table, name, self.target, self.task, ignore, self.keep, *split_columns, self.categorical),
            source=source,
        )
        if self.test is None:
            return data
        text_columns = [name for name, column in table.items() if not is_mostly_numeric(column)]
        name = self.test.name if isinstance(self.test, Path) else "the test table"
        return _attach_test_table(data, read_table(self.test, [data.target], self.decimal, None, text_columns), name)
