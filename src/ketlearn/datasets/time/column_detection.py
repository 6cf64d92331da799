"""Detection of a table's time column, and of the time grid that it follows."""

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from ketlearn.datasets.io.cell_parsing import as_numbers, describe_location
from ketlearn.datasets.io.tables import find_column, normalize_column_name
from ketlearn.datasets.time.date_parsing import is_date_name, is_time_of_day, parse_date_candidates
from ketlearn.datasets.time.frequency_inference import TimeGrid, infer_time_grid

MIN_FILL_FRACTION = 0.5
# Times of day that come without a date are put on this one.
_PLACEHOLDER_DATE = pd.Timestamp("2000-01-01")
_TIME_NAMES = ("when", "time", "year", "month", "day", "week", "quarter", "period", "step", "ds", "t")
_DATE_COMPONENTS = ("year", "month", "day", "hour", "minute")


def find_time_column(table: pd.DataFrame, candidate_names: list[str], date: str | None) -> pd.Series | None:
    """Return the cells of the time column of `table`, joined with any columns that hold their other components.

    The column is `date` if given, and is otherwise detected among `candidate_names`. Return None if there is none.
    """
    keys = {normalize_column_name(name): name for name in candidate_names}
    if date is None and {"year", "month"} <= keys.keys() and not keys.keys() & {"date", "datetime", "timestamp"}:
        year, month, *finer_components = (
            table[keys[part]].astype(str).str.removesuffix(".0") for part in _DATE_COMPONENTS if part in keys
        )
        day, hour, minute = finer_components + ["1", "0", "0"][len(finer_components) :]
        return (year + "-" + month + "-" + day + " " + hour + ":" + minute).rename(keys["year"])

    def has_date_text(name: str) -> bool:
        is_text = not pd.api.types.is_numeric_dtype(table[name])
        return is_text and any(
            dates.notna().mean() > 0.5 for dates in parse_date_candidates(table[name].dropna().iloc[:50])
        )

    def is_counter(name: str) -> bool:
        """Return whether column `name` is the first, and holds distinct, evenly spaced numbers, such as years."""
        cells = table[name].dropna()
        if name != table.columns[0] or not pd.api.types.is_numeric_dtype(cells) or cells.nunique() < 2:
            return False
        return infer_time_grid(
            (parse_date_candidates(cells) or [cells])[0].dropna()
        ).fill_fraction > 0.9 and cells.nunique() > 0.9 * len(cells)

    time_named_columns = [name for key, name in keys.items() if is_date_name(name) or key in _TIME_NAMES]
    time_of_day_columns = [name for name in candidate_names if is_time_of_day(table[name])]
    candidates = chain(
        filter(has_date_text, candidate_names),
        time_named_columns,
        time_of_day_columns,
        filter(is_counter, candidate_names),
    )
    if (time_column := find_column(table, date) if date else next(candidates, None)) is None:
        return None
    cells = table[time_column]
    # If the dates are already unique, a time-of-day column such as "sunrise" is not one of their components.
    time_of_day_columns = [
        name
        for name in time_of_day_columns
        if name != time_column and (normalize_column_name(name) == "time" or not cells.is_unique)
    ]
    if time_of_day_columns and not is_time_of_day(cells):
        hour = table[keys["time"] if keys.get("time") in time_of_day_columns else time_of_day_columns[0]].astype(str)
        return (cells.astype(str).str.removesuffix(" 00:00:00") + " " + hour).rename(time_column)
    return cells


def _parse_time_candidates(cells: pd.Series, day_first: bool | None) -> list[pd.Series]:
    """Return each way to parse `cells` as times. Numbers that are not dates stay as they are.

    Bare times of day start on a placeholder date, which advances at each midnight.
    """
    if pd.api.types.is_datetime64_any_dtype(cells):
        return [cells]
    if not is_time_of_day(cells):
        return parse_date_candidates(cells, day_first) or [cells]
    times = parse_date_candidates(f"{_PLACEHOLDER_DATE:%Y-%m-%d} " + cells.astype(str))[0]
    midnights = np.rint(-times.diff().dt.total_seconds().fillna(0) / 86_400).cumsum()
    return [times + pd.to_timedelta(midnights - midnights.min(), unit="D")]


def read_time_grid(cells: pd.Series, day_first: bool | None, spacing: str | None = None) -> TimeGrid:
    """Return the time grid that `cells` follow. Raise ValueError for the first time that is invalid or off the grid.

    `day_first` fixes the order of day and month, and a grid with the expected `spacing` is preferred.
    """

    def describe_first_cell(mask: Any) -> str:
        return f"{describe_location(cells[mask])}, column {cells.name!r}: {str(cells[mask].iloc[0])!r}"

    if cells.isna().any():
        raise ValueError(f"{describe_location(cells[cells.isna()])} has a value but no date in column {cells.name!r}.")
    if pd.api.types.is_numeric_dtype(cells):
        as_numbers(cells)  # Raises ValueError for an infinite time.
    candidates = _parse_time_candidates(cells, day_first)
    valid = [times for times in candidates if times.notna().all()]
    if not valid:
        closest = min(candidates, key=lambda times: times.isna().sum())
        if closest.isna().mean() > 0.5:
            raise ValueError(
                f"{describe_first_cell(closest.isna())} is not a date with a year in a known format. Name another "
                "column with --date, or give --ignore-dates to take the rows in order (and --season for any cycle)."
            )
        raise ValueError(
            f"{describe_first_cell(closest.isna())} is not a date like the rest. "
            "Correct it, or name the column with --date."
        )
    if valid[0].min() == valid[0].max():
        raise ValueError(f"Column {cells.name!r} holds only one time. Name the column of dates with --date.")
    grid, *alternatives = sorted(
        (infer_time_grid(times, spacing) for times in valid), key=lambda grid: -grid.fill_fraction
    )
    if (
        alternatives
        and not valid[0].equals(valid[1])
        and alternatives[0].fill_fraction > MIN_FILL_FRACTION * grid.fill_fraction
    ):
        raise ValueError(
            f"{describe_first_cell(valid[0] != valid[1])} could have the day or the month first. "
            "Give --day-first or --month-first."
        )
    if grid.off_grid_mask.any():
        raise ValueError(
            f"{describe_first_cell(grid.off_grid_mask)} is off the usual spacing of {grid.spacing}. "
            "Resample to even steps, or give --ignore-dates to take the rows in order."
        )
    if grid.fill_fraction < MIN_FILL_FRACTION:
        step_indices = np.unique(grid.step_indices)
        step_after_gap = step_indices[np.diff(step_indices).argmax() + 1]
        raise ValueError(
            f"{describe_first_cell(grid.step_indices == step_after_gap)} ends the longest gap, and at a spacing of "
            f"{grid.spacing} most of the series would be missing. Correct the date, or keep one stretch."
        )
    return grid
