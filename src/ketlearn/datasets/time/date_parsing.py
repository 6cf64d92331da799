"""Parsing of dates in the common notations."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Times = NDArray[np.datetime64]

_DAY_AND_MONTH_PATTERN = r"^(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4})"
_SHORT_YEAR_PATTERN = r"^((?:\d{1,2}[-/. ]+\w+|[a-z]+(?: \d{1,2},)?)[-/. ']+)(\d\d)((?:[ ,]+\d+:.*)?)$"
_WHITESPACE_PATTERN = "[\\s\u00a0\u202f]{2,}|[\\t\u00a0\u202f]"
UTC_OFFSET_PATTERN = r"(?i)(:\d\d(?:\.\d+)?) ?(?:z|utc|gmt|[-+]\d\d:?(?:\d\d)?)$"
"""Group 1 is the end of the local time, before the offset."""
TIME_OF_DAY_PATTERN = r"(?i)^(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:\s?[ap]m)?)$"
_DATE_NAME_PATTERN = re.compile(r"(?i:(?<![a-z])(date|datetime|timestamp|datum|fecha)(?![a-z]))|[a-z]Date$")
_NUMERIC_DATE_PATTERN = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2})$"
_REWRITES = (
    (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    (r"^(\d{4})[-/. ]?m?(\d\d)$", r"\1-\2-01"),
    (r"^(\d{4})[-/. m](\d)$", r"\1-0\2-01"),
    (r"^(\d{1,2})[-/.](\d{4})$", r"\2-\1-01"),
    (r"^q(\d)[-/ ]*(\d{4})$", r"\2q\1"),
    *((rf"^(\d{{4}})[-/ ]?q{k + 1}$", rf"\1-{3 * k + 1:02}-01") for k in range(4)),
)
_LATEST_SHORT_YEAR = 2050


def _expand_two_digit_years(cells: pa.Array) -> pa.Array:
    """Expand the two-digit years in `cells` to four digits, choosing the shortest span of years that ends by 2050."""
    has_full_year = pc.match_substring_regex(cells, r"^\d{4}|^\d+[-/.]\d+[-/.]\d{4}")
    if not has_full_year.false_count:
        return cells
    text = cells.to_pandas()
    if (parts := text[~np.asarray(has_full_year)].str.extract(_SHORT_YEAR_PATTERN).dropna()).empty:
        return cells
    years = parts[1].astype(int)
    distinct_years = np.unique(years)
    latest_year = distinct_years[np.diff(distinct_years, append=distinct_years[0] + 100).argmax()]
    full_years = _LATEST_SHORT_YEAR - (_LATEST_SHORT_YEAR - latest_year) % 100 - (latest_year - years) % 100
    return pa.array((parts[0] + full_years.astype(str) + parts[2]).reindex(text.index).fillna(text).tolist())


def _try_parse_iso(text: pa.Array) -> Times | None:
    """Parse `text` as ISO 8601 times, or return None. A failed cast is slow, so the first cell is tried alone."""
    try:
        text[:1].cast(pa.timestamp("us"))
        return np.asarray(text.cast(pa.timestamp("us")))
    except pa.ArrowInvalid:
        return None


def _parse_as_utc(text: pa.Array) -> Times:
    """Parse `text` as times, converting any offset to UTC. A cell that is invalid or has no year becomes NaT."""
    if (times := _try_parse_iso(text)) is not None:
        return times
    cells = text.to_numpy(zero_copy_only=False)
    times = np.array(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).tz_localize(None), "M8[us]")
    # A month above 12 must stay an error, and the lenient parser would swap it with the day. Without a year, it
    # would assume this one.
    has_year, has_invalid_month = (
        np.asarray(pc.match_substring_regex(text, p)) for p in (r"\d{4}", r"^\d{4}-(1[3-9]|[2-9]\d)")
    )
    times[~has_year] = np.datetime64("NaT", "us")
    if (needs_lenient_parser := np.isnat(times) & has_year & ~has_invalid_month).any():
        times[needs_lenient_parser] = pd.to_datetime(
            cells[needs_lenient_parser], format="mixed", errors="coerce", utc=True
        ).to_numpy("M8[us]")
    return times


def _parse_with_offsets(text: pa.Array) -> Times:
    """Parse `text` as times or ISO weeks (their Mondays), with NaT for invalid cells.

    Times with UTC offsets are converted to UTC, unless the local times have fewer distinct times of day, as a
    daily schedule does under daylight saving. In that case the offsets are dropped.
    """
    text = pc.utf8_upper(text)
    if _matches_all(text, r"^\d{4}-?W\d\d$"):
        mondays = [week.replace("-", "") + "1" for week in text.to_pylist()]
        return np.asarray(pd.to_datetime(mondays, format="%GW%V%u", errors="coerce"))

    def count_times_of_day(times: Times) -> int:
        return int(pd.Index(times - times.astype("M8[D]")).nunique())

    local_text = pc.replace_substring_regex(text, UTC_OFFSET_PATTERN, r"\1")
    local_times = _parse_as_utc(local_text)
    if local_text.equals(text) or count_times_of_day(local_times) == 1:
        return local_times
    utc_times = _parse_as_utc(text)
    keeps_local_hours = count_times_of_day(local_times) < count_times_of_day(utc_times)
    return local_times if keeps_local_hours and pd.Index(local_times).is_unique else utc_times


def _matches_all(text: pa.Array, pattern: str) -> bool:
    """Return whether the regular expression `pattern` matches every cell of `text`."""
    return not pc.match_substring_regex(text, pattern).false_count


def _parse_text_candidates(text: pa.Array, day_first: bool | None) -> list[Times]:
    """Parse `text` as times. Return two arrays, day first and month first, if the order matters and `day_first` is
    None.

    Otherwise return one.
    """
    if (times := _try_parse_iso(text)) is not None:
        return [times]
    # A long series has few days and few times of day, so each is read once.
    halves = pc.split_pattern(text, " ", max_splits=1).values
    if 0 < len(halves) == 2 * len(text):
        days, hours = (halves.take(np.arange(k, len(halves), 2)).dictionary_encode() for k in (0, 1))
        if _matches_all(days.dictionary, _NUMERIC_DATE_PATTERN) and _matches_all(hours.dictionary, TIME_OF_DAY_PATTERN):
            time_offsets = _parse_as_utc(pc.utf8_replace_slice(hours.dictionary, 0, 0, "1970-01-01 ")).view("m8[us]")
            return [
                dates[days.indices] + time_offsets[hours.indices]
                for dates in _parse_text_candidates(days.dictionary, day_first)
            ]
    if not (is_numeric_date := _matches_all(text, _NUMERIC_DATE_PATTERN)):
        text = pc.utf8_ltrim(pc.utf8_trim_whitespace(pc.utf8_lower(text)), "'")
        text = pc.replace_substring_regex(text, _WHITESPACE_PATTERN, " ")
    text = _expand_two_digit_years(text)
    for pattern, replacement in () if is_numeric_date else _REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    orders = {True: r"\3-\2-\1", False: r"\3-\1-\2"}
    if day_first is not None or not pc.match_substring_regex(text, _DAY_AND_MONTH_PATTERN).true_count:
        orders = {True: orders[bool(day_first)]}
    ordered = (pc.replace_substring_regex(text, _DAY_AND_MONTH_PATTERN, order) for order in orders.values())
    return list(map(_parse_as_utc if is_numeric_date else _parse_with_offsets, ordered))


def is_date_name(column_name: object) -> bool:
    """Return whether `column_name` has a word for a date, as "order_date" and "orderDate" do and "update" does not."""
    return _DATE_NAME_PATTERN.search(str(column_name)) is not None


def is_time_of_day(column: pd.Series) -> bool:
    """Return whether most cells of `column` are times of day, such as "08:30" or "8:30:15 pm"."""
    cells = [] if pd.api.types.is_numeric_dtype(column) else column.dropna().array[:50].tolist()
    return 2 * sum(bool(re.match(TIME_OF_DAY_PATTERN, str(cell).strip())) for cell in cells) > len(cells)


def parse_date_candidates(column: pd.Series, day_first: bool | None = None) -> list[pd.Series]:
    """Return each way to parse `column` as dates, with NaT for invalid cells.

    There are two (day first, month first) if the order matters and `day_first` is None, and none for a column of
    counts.
    """
    if pd.api.types.is_datetime64_any_dtype(column):
        column = column.astype(str)
    if pd.api.types.is_numeric_dtype(column):
        low, high = column.min(), column.max()
        is_integer = not (column % 1).any()
        if low >= 10**8 and high < 10**10 and not (is_integer and 1.9e9 < low <= high < 2.1e9):
            return [pd.to_datetime(column, unit="s")]
        if low >= 10**11 and high < 10**13 and not (is_integer and 1.9e11 < low <= high < 2.1e11):
            return [pd.to_datetime(column, unit="ms")]
        name = str(column.name).lower()
        # Spreadsheets count days. A value such as 44208.0416667 reveals that: it is a whole minute but no short
        # decimal.
        is_spreadsheet_time = (
            "time" in name and (column * 1440 + 0.01).mod(1).max() < 0.02 < (column * 1e4 + 0.01).mod(1).max()
        )
        if low >= 10**4 and high < 10**5 and (is_spreadsheet_time or re.search("date|datum|fecha|when", name)):
            return [pd.to_datetime(column, unit="D", origin="1899-12-30").dt.round("s")]
        if not is_integer or low < 10**5:
            return []
        digits = column.astype("int64").astype(str)
        dates = pd.to_datetime(digits, format="%Y%m%d%H%M%S"[: len(digits.iloc[0]) - 2], errors="coerce")
        return [dates] if dates.notna().mean() > 0.9 else []
    text = pa.table([column.astype("string[pyarrow]")], [""])[0].combine_chunks().fill_null("")
    return [pd.Series(times, column.index, name=column.name) for times in _parse_text_candidates(text, day_first)]
