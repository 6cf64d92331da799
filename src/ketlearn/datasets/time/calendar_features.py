"""Dates in a table, and the calendar features that a model can learn from."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from ketlearn.datasets.io.cell_parsing import describe_location, flag_missing_cells
from ketlearn.datasets.time.date_parsing import (
    TIME_OF_DAY_PATTERN,
    UTC_OFFSET_PATTERN,
    is_date_name,
    parse_date_candidates,
)

_SAMPLE_SIZE = 50
_MIN_DATE_FRACTION = 0.8
# Lenient parsers find a date in "A-2041" and "room 1999", so text must have the shape of one.
_DATE_PATTERN = (
    r"(?i)^'?(?:\d{4}[-/.]\d{1,2}[-/.]\d|(?:19|20)\d\d(?:[-/]\d\d|[-/ ]?[qw]\d+)$|\d{1,2}[-/.] ?\d{1,2}[-/.] ?\d\d"
    r"|\d\d?/\d{4}$|q\d[-/ ]*\d{4}$|(?:[a-z]+,? )?(?:\d\w*[-/. ]+)?(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec))"
)
_MIN_SPAN_DAYS_FOR_SEASON, _MIN_SPAN_DAYS_FOR_DAY_OF_MONTH = 365, 60


def _compute_year_angle(dates: pd.Series) -> pd.Series:
    """Return the position of each of `dates` in its year, as an angle in radians."""
    return 2 * np.pi * (dates.dt.day_of_year - 1) / 365.25


# Saved encoders name these features, so a name never changes its meaning.
CALENDAR_FEATURES: dict[str, Callable[[pd.Series], pd.Series]] = {
    "days since 1970": lambda dates: (dates - pd.Timestamp(0)) / pd.Timedelta(days=1),
    "hour": lambda dates: (dates - dates.dt.normalize()) / pd.Timedelta(hours=1),
    "weekday": lambda dates: dates.dt.day_of_week,
    "weekend": lambda dates: dates.dt.day_of_week // 5,
    "day of month": lambda dates: dates.dt.day,
    "season (cosine)": lambda dates: np.cos(_compute_year_angle(dates)),
    "season (sine)": lambda dates: np.sin(_compute_year_angle(dates)),
}


def compute_calendar_features(dates: pd.Series, names: list[str]) -> pd.DataFrame:
    """Return a column for each calendar feature in `names`, with NaN where the date is missing."""
    return pd.DataFrame({name: CALENDAR_FEATURES[name](dates) for name in names}, dtype=float)


def select_calendar_features(dates: pd.Series) -> list[str]:
    """Return the names of the calendar features, such as "weekday", that can be learned from `dates`.

    A feature must vary, and `dates` must be frequent enough and span long enough for its cycle. If no feature
    qualifies, return ["days since 1970"].
    """
    days = dates.dropna().dt.normalize().drop_duplicates().sort_values()
    span, is_daily = (days.max() - days.min()).days, days.diff().min() < pd.Timedelta(days=28)
    is_identifiable = {
        "days since 1970": len(days) > 1,
        "weekday": is_daily,
        "weekend": is_daily,
        "day of month": is_daily and span >= _MIN_SPAN_DAYS_FOR_DAY_OF_MONTH,
        "season (cosine)": span > _MIN_SPAN_DAYS_FOR_SEASON,
        "season (sine)": span > _MIN_SPAN_DAYS_FOR_SEASON,
    }
    features = compute_calendar_features(dates, [name for name in CALENDAR_FEATURES if is_identifiable.get(name, True)])
    return [name for name in features if features[name].nunique() > 1] or ["days since 1970"]


def _normalize_date_text(column: pd.Series) -> pd.Series:
    """Return `column` as stripped text, with blank cells missing, UTC offsets removed, and bare times put on
    1970-01-01.
    """
    cells = column.astype("string[pyarrow]").fillna("").str.strip()
    cells = cells.str.replace(TIME_OF_DAY_PATTERN, r"1970-01-01 \1", regex=True)
    cells = cells.str.replace(UTC_OFFSET_PATTERN, r"\1", regex=True)
    return cells.mask(flag_missing_cells(cells))


def _has_date_type(column: pd.Series) -> bool:
    """Return whether `column` has a datetime or period dtype."""
    return column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype)


def _parse_numeric_dates(column: pd.Series) -> pd.Series | None:
    """Parse numbers such as 20240131, Unix times or spreadsheet day numbers as dates, or return None.

    Only a date-like column name distinguishes such a `column` from counts, so any other name gives None.
    """
    if not is_date_name(column.name) or column.dtype.kind in "bmc":
        return None
    present = (
        (_normalize_date_text(column) if column.dtype.kind not in "iuf" else column).reset_index(drop=True).dropna()
    )
    numbers = pd.to_numeric(present, errors="coerce").astype(float).rename("date")
    if numbers.empty or not np.isfinite(numbers).all():
        return None
    candidates = parse_date_candidates(numbers)
    if not candidates or candidates[0].isna().any():
        return None
    return candidates[0].astype("datetime64[us]").reindex(range(len(column))).set_axis(column.index)


def is_date_column(column: pd.Series) -> bool:
    """Return whether `column` holds dates or times of day, allowing for a few invalid cells."""
    if _has_date_type(column) or _parse_numeric_dates(column) is not None:
        return True
    if pd.api.types.is_numeric_dtype(column):
        return False
    present = column.dropna()
    sample = _normalize_date_text(present.iloc[:: len(present) // _SAMPLE_SIZE + 1]).dropna()
    if sample.empty or sample.str.contains(_DATE_PATTERN).mean() < _MIN_DATE_FRACTION:
        return False
    return any(dates.notna().mean() >= _MIN_DATE_FRACTION for dates in parse_date_candidates(sample))


def list_day_orders(column: pd.Series) -> list[bool | None]:
    """Return the values of `day_first` that parse the most cells of `column`.

    The result is [True, False] if the order is ambiguous, and [None] if it makes no difference.
    """
    if _has_date_type(column) or pd.api.types.is_numeric_dtype(column):
        return [None]
    cells = _normalize_date_text(column).dropna()
    candidates = parse_date_candidates(
        cells[cells.str.match(r"'?\d{1,2}[-/.]")].str.split(" ").str[0].drop_duplicates()
    )
    if len(candidates) < 2 or candidates[0].equals(candidates[1]):
        return [None]
    max_parsed_count = max(dates.count() for dates in candidates)
    return [order for order, dates in zip((True, False), candidates, strict=True) if dates.count() == max_parsed_count]


def parse_date_column(column: pd.Series, day_first: bool | None = None) -> pd.Series:
    """Return `column` as local datetimes, with NaT for missing cells. Raise ValueError for the first invalid cell.

    If `day_first` is None it is inferred, and an ambiguous order raises ValueError.
    """
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if _has_date_type(column):
        return column.dt.tz_localize(None).astype("datetime64[us]")
    if (dates := _parse_numeric_dates(column)) is not None:
        return dates
    if day_first is None:
        day_first, *alternatives = list_day_orders(column)
        if alternatives:
            raise ValueError(
                f"In column {column.name!r}, {column.dropna().iloc[0]!r} could put the day or the month first. "
                "Write the dates as year-month-day."
            )
    codes, distinct_cells = pd.factorize(_normalize_date_text(column))
    candidates = parse_date_candidates(pd.Series(distinct_cells), day_first)[0].astype("datetime64[us]")
    dates = pd.Series(candidates.array.take(codes, allow_fill=True), column.index, name=column.name)
    if len(invalid_cells := column[dates.isna() & (codes >= 0)]):
        raise ValueError(
            f"{describe_location(invalid_cells)}, column {column.name!r}: {invalid_cells.iloc[0]!r} is not a date "
            "like the rest. "
            "Correct it or leave the cell empty."
        )
    return dates


def as_dates(column: pd.Series) -> pd.Series | None:
    """Return `column` as local datetimes, or None unless it holds dates with an unambiguous order of day and month."""
    return parse_date_column(column) if is_date_column(column) and len(list_day_orders(column)) == 1 else None
