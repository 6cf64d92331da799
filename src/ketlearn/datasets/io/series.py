"""Dated rows of a table as evenly spaced series."""

import os
import shlex
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ketlearn.arrays import Floats
from ketlearn.datasets.categories import warn_of_unseen_categories
from ketlearn.datasets.io.cell_parsing import as_numbers, describe_location, is_mostly_numeric, normalize_name
from ketlearn.datasets.io.tables import find_column, read_table
from ketlearn.datasets.time.column_detection import MIN_FILL_FRACTION, find_time_column, read_time_grid
from ketlearn.datasets.time.date_parsing import is_time_of_day
from ketlearn.datasets.time.frequency_inference import TimeGrid
from ketlearn.validation import check_choice, check_flag, check_instance

type Data = str | os.PathLike[str] | pd.DataFrame | pa.Table
ExogenousSchema = Mapping[str, list[str] | None]
"""For each exogenous column, whose values are known ahead: its categories, or None if it is numeric."""

_MAX_CATEGORIES = 30
# Smaller frequencies are rounding errors.
_MIN_CATEGORY_FREQUENCY = 1e-12
# At most this fraction of absent rows changes the level of a series too little to need the `missing` option.
_NEGLIGIBLE_ABSENT_FRACTION = 0.01
# 0 is a plausible count if it is within this many root-mean-square step changes of the smallest count.
_MAX_CHANGES_TO_ZERO = 2


class Series(NamedTuple):
    """One series on a regular time grid, with its exogenous inputs."""

    values: pd.DataFrame
    """A row for each step, indexed by its time. A missing value is 0 or the one before, so none uses the future."""
    observed: np.ndarray
    """False where a value was filled in."""
    time_grid: TimeGrid
    notes: list[str]
    """What was done to the file's rows."""
    known: np.ndarray | None = None
    """Exogenous inputs, (steps + future steps, inputs). Future steps end at the first gap after the last value."""
    has_dates: bool = True
    """False if the times are only times of day."""
    has_times: bool = True
    """False if there is no time column, and the row order gives the steps."""

    def get_future_times(self, count: int) -> Any:
        """Return the times of the `count` steps that follow the series."""
        return self.time_grid.get_times(np.arange(count) + int(self.time_grid.steps.max().round()) + 1)

    def format_times(self, times: Any) -> pd.Index:
        """Return `times` as text, in the format of the series' index.

        The time of day is omitted if it is midnight in `times` and in the last two steps. The date is omitted unless
        `has_dates`.
        """
        text = pd.Index(self.values.index[-2:]).append(pd.Index(times)).astype(str)[2:]
        return text if self.has_dates else text.str.replace(r"^\S+ ", "", regex=True)


class SeriesDataset(NamedTuple):
    """The series of one table."""

    series: dict[Any, Series]
    """By id, or under None if there is no column of ids."""
    id: str | None
    exogenous: ExogenousSchema
    unusable: list[str]
    """The ids with fewer than two values."""


def read_column_names(parameter_name: str, value: Any) -> list[str]:
    """Return `value`, one column name or several, as a list of strings. `parameter_name` is used in error messages."""
    names = list(value) if isinstance(value, list | tuple | pd.Index | np.ndarray) else [value]
    return [str(check_instance(parameter_name, name, str | int | np.integer, "a column's name")) for name in names]


def _read_input_table(
    data: Data, expected: list[str], text: list[str], decimal: str | None, sheet: str | None
) -> pd.DataFrame:
    """Apply `read_table` to `data`, treating an unnamed datetime index as a "date" column and periods as timestamps."""
    check_instance("data", data, str | os.PathLike | pd.DataFrame | pa.Table, "a DataFrame or a path")
    index = getattr(data, "index", None)
    if isinstance(data, pd.DataFrame) and isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) and index.name is None:
        data = data.rename_axis("date")
    table = read_table(data, expected, decimal, sheet, text)
    periods = [name for name in table if isinstance(table[name].dtype, pd.PeriodDtype)]
    return table.assign(**{name: table[name].dt.to_timestamp() for name in periods})


def _list_categories(cells: pd.Series) -> list[str] | None:
    """Return the sorted categories of the exogenous column `cells`, or None if it is numeric.

    A column that holds either one number or nothing is a flag, and so is categorical.
    """
    if is_mostly_numeric(cells) and (cells.notna().all() or cells.nunique() != 1):
        return None
    categories = sorted(set(_normalize_cells(cells)))
    if len(categories) > _MAX_CATEGORIES:
        raise ValueError(
            f"Column {cells.name!r} has {len(categories):,} kinds of text, and a driver may have {_MAX_CATEGORIES}."
        )
    return categories


def _normalize_cells(cells: pd.Series) -> pd.Series:
    """Return the normalised name of each of `cells`, with "" for a missing cell."""
    return cells.astype("string").fillna("").map(normalize_name)


def _encode_exogenous(table: pd.DataFrame, exogenous: ExogenousSchema, has_value: pd.Series) -> pd.DataFrame:
    """Encode each numeric `exogenous` column of `table` as one column, and each categorical one as indicator columns.

    A missing number raises ValueError in the rows marked by `has_value`.
    """
    columns = []
    for name, categories in exogenous.items():
        cells = table[find_column(table, name)]
        if categories is None:
            columns.append(as_numbers(cells))
            if len(invalid_cells := cells[columns[-1].isna() & has_value]):
                raise ValueError(
                    f"{describe_location(invalid_cells)} has a value to forecast, but none in {name!r}. Fill it in."
                )
            continue
        spellings = _normalize_cells(cells)
        columns += [(spellings == category).astype(float) for category in categories]
    return pd.DataFrame(dict(enumerate(columns)), table.index)


def _impute_unseen_categories(
    series: Series, exogenous: ExogenousSchema, cells: pd.DataFrame, training_means: Floats | None
) -> Series:
    """Replace each category that this series never had in training by the training mean of the indicators.

    `series.known` has the columns of `_encode_exogenous`. In the result, each exogenous column of several categories
    lacks the indicator of its first, which the others determine. `training_means` holds a fitted model's means of the
    result's columns; if it is None, the steps of `series` are the training steps. `cells` holds the series' rows of the
    table.
    """
    if series.known is None:
        return series
    blocks: list[Floats] = []
    input_offset = output_offset = 0
    for name, categories in exogenous.items():
        width = 1 if categories is None else len(categories)
        block = series.known[:, input_offset : input_offset + width]
        output_width = max(width - 1, 1)
        if categories is not None:
            if training_means is None:
                frequencies = block[: len(series.values)].mean(axis=0)
            else:
                other_frequencies = training_means[output_offset : output_offset + width - 1]
                frequencies = np.append(1 - other_frequencies.sum(), other_frequencies)
            is_seen = frequencies > _MIN_CATEGORY_FREQUENCY
            block = block * is_seen
            unseen_weights = 1 - block.sum(axis=1, keepdims=True)
            if unseen_weights.max() > _MIN_CATEGORY_FREQUENCY:
                unseen = sorted(
                    set(_normalize_cells(cells[find_column(cells, name)])) - set(compress(categories, is_seen))
                )
                warn_of_unseen_categories(name, unseen)
                block = block + unseen_weights * frequencies
        blocks.append(block[:, -output_width:])
        input_offset += width
        output_offset += output_width
    return series._replace(known=np.hstack(blocks))


def _describe_duplicate_dates(
    cells: pd.Series, is_duplicate: Any, step_indices: Any, other_columns: pd.DataFrame
) -> str:
    """Return the error message for the time `cells` marked by `is_duplicate`, which share a date but differ in value.

    If one of `other_columns` distinguishes all rows with equal `step_indices`, the message suggests it as the series
    id.
    """
    duplicate_cells = cells[is_duplicate]
    first_location = describe_location(duplicate_cells).replace(" ", "s ")
    rows = f"{first_location} and {duplicate_cells.index[-1]} have the same date, {str(duplicate_cells.iloc[0])!r}"
    n_distinct = {
        name: other_columns[name].nunique()
        for name in other_columns
        if not other_columns[[name]].assign(_=step_indices).duplicated().any()
    }
    if ids := [
        name for name in sorted(n_distinct, key=n_distinct.__getitem__) if n_distinct[name] <= len(other_columns) / 3
    ]:
        option = f"--id {shlex.quote(ids[0])}"
        return f"{rows}, and differ in {ids[0]!r}. To forecast a series for each of its values, give {option}."
    return f"{rows}, but different values. Keep one, or give --average-duplicates."


def _build_regular_series(
    values: pd.DataFrame,
    known: pd.DataFrame,
    cells: pd.Series,
    grid: TimeGrid,
    other_columns: pd.DataFrame,
    average_conflicts: bool,
    last_zero_step: int | None,
) -> Series:
    """Place `values` and the exogenous inputs `known` on the time `grid`, sorting, merging and forward-filling rows.

    Rows that share a date and disagree are averaged if `average_conflicts`, and otherwise raise ValueError. The time
    `cells` and the table's `other_columns` are used in that message. Unless `last_zero_step` is None, missing values
    are 0 instead, and the series extends to that step.
    """
    step_indices, names = grid.step_indices, list(values)
    notes = [grid.note] if grid.note else []
    if (np.diff(step_indices) < 0).any():
        notes.append("The rows were sorted by date.")
    merged = values.set_axis(step_indices)
    if not merged.index.is_unique:
        by_step = merged.groupby(level=0)
        has_conflict = (by_step.max() - by_step.min() > 0).any(axis=1)
        if has_conflict.any() and not average_conflicts:
            raise ValueError(
                _describe_duplicate_dates(cells, step_indices == has_conflict.idxmax(), step_indices, other_columns)
            )
        merged = by_step.mean() if has_conflict.any() else by_step.first()
        action = "averaged" if has_conflict.any() else "dropped"
        notes.append(f"Rows that repeated a date were {action}: {len(values) - len(merged):,}.")
    regular = merged.reindex(range(max(int(step_indices.max()), last_zero_step or 0) + 1))
    first, last = max(regular[name].first_valid_index() for name in names), regular.last_valid_index()
    if last_zero_step is not None:
        last = last_zero_step
        if zero_count := regular.loc[first:last].isna().to_numpy().sum():
            notes.append(f"Each missing value is 0 ({zero_count:,} in all).")
        regular = regular.fillna(0)
    observed = regular.loc[first:last].notna().to_numpy()
    if observed.mean(axis=0).min() < MIN_FILL_FRACTION:
        raise ValueError(
            f"More than half of the values of {names[observed.mean(axis=0).argmin()]!r} are missing. If they are 0, "
            "give --missing zero."
        )
    filled, exogenous = regular.ffill().loc[first:last], None
    filled.index = grid.get_times(filled.index.to_numpy())
    if known.shape[1]:
        rows = known.groupby(step_indices).mean().reindex(regular.index)
        ahead = rows.loc[last + 1 :]
        exogenous = np.vstack([rows.ffill().loc[first:last], ahead[ahead.notna().all(axis=1).cummin()]])
    grid = grid._replace(steps=np.arange(first, last + 1.0))
    series = Series(filled, observed, grid, notes, exogenous, not is_time_of_day(cells))
    if n_filled := (~observed).sum():
        earliest = series.format_times(filled.index[[observed.all(axis=1).argmin()]])[0]
        notes.append(f"Each missing value repeats the one before it ({n_filled:,} in all, the first at {earliest}).")
    return series


def _check_absent_rows(series: Series, step_indices: Any, count_names: list[str]) -> None:
    """Raise ValueError if the steps of `series` that have no row could mean either 0 or an unknown value.

    `step_indices` are the steps that have a row, and `count_names` the table's columns of positive integers.
    """
    is_absent = ~np.isin(series.time_grid.step_indices, step_indices)
    if is_absent.sum() <= max(1, _NEGLIGIBLE_ABSENT_FRACTION * len(is_absent)):
        return
    for name in count_names:
        counts = series.values[name].to_numpy(float)[~is_absent]
        if counts.min() <= max(1, _MAX_CHANGES_TO_ZERO * np.sqrt(np.mean(np.diff(counts) ** 2))):
            first_time = series.format_times(series.values.index[[is_absent.argmax()]])[0]
            raise ValueError(
                f"Column {name!r} holds counts that are never 0, and {is_absent.sum():,} of {len(is_absent):,} steps "
                f"have no row, the first at {first_time}. Run forecast with --missing zero if those counts are 0, or "
                "with --missing previous if they are unknown."
            )


def read_dataset(
    data: Data,
    columns: str | Sequence[str],
    *,
    id: str | None = None,
    known: str | Sequence[str] | ExogenousSchema = (),
    date: str | None = None,
    day_first: bool | None = None,
    average_duplicates: bool = False,
    decimal: str | None = None,
    sheet: str | None = None,
    missing: str = "auto",
    ignore_dates: bool = False,
    spacing: str | None = None,
    driver_means: Mapping[str, Floats] | None = None,
) -> SeriesDataset:
    """Read a series for each value of the column `id`, as `read_series` does.

    A fitted model passes its exogenous schema as `known`, its `spacing`, and `driver_means`: for each normalised id,
    the training means of the encoded exogenous inputs.
    """
    columns, exogenous_names = (
        read_column_names("column", columns),
        read_column_names("known", list(known) if isinstance(known, dict) else known),
    )
    ids, dates = ([] if name is None else read_column_names(key, [name]) for key, name in (("id", id), ("date", date)))
    average_conflicts = check_flag("average_duplicates", average_duplicates)
    day_first = None if day_first is None else check_flag("day_first", day_first)
    check_choice("missing", missing, ("auto", "previous", "zero"))
    if check_flag("ignore_dates", ignore_dates) and dates:
        raise ValueError("Give either --date or --ignore-dates, not both.")
    table = _read_input_table(data, [*columns, *exogenous_names, *ids, *dates], ids, decimal, sheet)
    names, exogenous_names, ids = (
        list(dict.fromkeys(find_column(table, n) for n in requested)) for requested in (columns, exogenous_names, ids)
    )
    if not names or len({*names, *exogenous_names, *ids}) < len(names + exogenous_names + ids):
        raise ValueError("Name at least one column to forecast, and give no column two of --column, --known and --id.")
    values = pd.DataFrame({name: as_numbers(table[name]) for name in names})
    other_names = [name for name in table if name not in names + exogenous_names + ids]
    cells = None if ignore_dates else find_time_column(table, other_names, next(iter(dates), None))
    has_value = values.notna().any(axis=1)
    exogenous = (
        known
        if isinstance(known, dict)
        else {name: _list_categories(table[name][has_value]) for name in exogenous_names}
    )
    encoded = _encode_exogenous(table, exogenous, has_value)
    is_used = np.ones(len(table), bool) if cells is None else (cells.notna() | has_value).to_numpy()
    count_names = [name for name in names if values[name].min() > 0 and not (values[name] % 1).any()]
    table_grid = None
    if missing == "zero" and ids and cells is not None and not is_time_of_day(cells):
        # A series with few rows reveals neither its spacing nor its trailing zeros, so all share the table's grid.
        table_grid = read_time_grid(cells[is_used], day_first, spacing)
        table_steps = np.zeros(len(table))
        table_steps[is_used] = table_grid.steps

    def read_one_series(key: Any, rows: Any) -> Series:
        times = pd.Series(np.arange(len(rows)), table.index[rows], name="row") if cells is None else cells.iloc[rows]
        if table_grid is None:
            grid = read_time_grid(times, day_first, spacing)
            value_steps = grid.steps[has_value.iloc[rows]]
        else:
            grid = table_grid._replace(steps=table_steps[rows])
            value_steps = table_steps[has_value]
        last_zero_step = round(value_steps.max()) if missing == "zero" else None
        other_columns = table[[] if ids else other_names].iloc[rows]
        series = _build_regular_series(
            values.iloc[rows], encoded.iloc[rows], times, grid, other_columns, average_conflicts, last_zero_step
        )
        if missing == "auto":
            _check_absent_rows(series, grid.step_indices, count_names)
        training_means = None if driver_means is None else driver_means.get(normalize_name(key))
        series = _impute_unseen_categories(series, exogenous, table.iloc[rows], training_means)
        if cells is None:
            reason = "The dates were ignored" if ignore_dates else "No column of dates was found"
            series.notes.insert(0, f"{reason}, so the rows were taken in order.")
        return series._replace(has_times=cells is not None)

    groups = _group_rows_by_id(table[ids[0]], is_used, has_value) if ids else {None: np.flatnonzero(is_used)}
    is_complete = values.notna().all(axis=1).to_numpy()
    series_by_id = {key: read_one_series(key, rows) for key, rows in groups.items() if is_complete[rows].sum() >= 2}
    if not series_by_id:
        where = f" for each {ids[0]!r}" if ids else ""
        raise ValueError(f"The table has fewer than two rows with a number in {', '.join(map(repr, names))}{where}.")
    return SeriesDataset(
        series_by_id, next(iter(ids), None), exogenous, [str(key) for key in groups if key not in series_by_id]
    )


def _group_rows_by_id(ids: pd.Series, is_used: Any, has_value: pd.Series) -> dict[Any, Any]:
    """Map the first spelling of each id in `ids` to the indices of its rows, among those marked by `is_used`.

    A missing id raises ValueError in the rows marked by `has_value`.
    """
    if len(invalid_cells := ids[ids.isna() & has_value]):
        raise ValueError(f"{describe_location(invalid_cells)} has a value but no id in column {ids.name!r}.")
    rows = np.flatnonzero(is_used & ids.notna().to_numpy())
    text = ids.iloc[rows].astype(str)
    keys = text.map({name: normalize_name(name) for name in text.unique()})
    return {
        text.iloc[indices[0]]: rows[indices] for indices in keys.groupby(keys.to_numpy(), sort=False).indices.values()
    }


def read_series(
    path: Data,
    columns: str | Sequence[str],
    date: str | None = None,
    day_first: bool | None = None,
    average_duplicates: bool = False,
    decimal: str | None = None,
    sheet: str | None = None,
    *,
    missing: str = "auto",
    ignore_dates: bool = False,
) -> Series:
    """Read columns in time order, at even steps.

    Parameters
    ----------
    path : str, path or DataFrame
        A table, as for `read_table`.
    columns : str or list of str
        The columns that hold the series.
    date : str, optional
        The column of times. By default it is found. Without one, the rows are the steps.
    day_first : bool, optional
        Needed only when both orders of day and month give evenly spaced dates.
    average_duplicates : bool, default=False
        Average the rows that share a date and disagree. Otherwise they are refused.
    decimal : {".", ","}, optional
        The decimal mark. It is needed only when the numbers themselves leave it open.
    sheet : str, optional
        A spreadsheet's sheet. It is needed only when several sheets hold tables.
    missing : {"auto", "previous", "zero"}, default="auto"
        Whether a missing row or value repeats the previous value, or is 0. "auto" is "previous", but raises
        ValueError if rows are absent from small counts that are never 0.
    ignore_dates : bool, default=False
        Take the rows as the steps, in order, whatever their dates.

    Returns
    -------
    Series
        Its `values` is a DataFrame indexed by time, `observed` is False where a value was filled in, and `notes`
        says what was done to the rows.

    Examples
    --------
    >>> table = pd.DataFrame({"month": ["2024-01", "2024-02", "2024-04", "2024-05"], "sold": [5, 7, 6, 8]})
    >>> read_series(table, "sold").values["sold"].tolist()
    [5.0, 7.0, 7.0, 6.0, 8.0]
    """
    options: dict[str, Any] = {"date": date, "day_first": day_first, "average_duplicates": average_duplicates}
    options |= {"missing": missing, "ignore_dates": ignore_dates}
    return read_dataset(path, columns, decimal=decimal, sheet=sheet, **options).series[None]
