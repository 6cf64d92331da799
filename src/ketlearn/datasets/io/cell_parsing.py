"""Parsing of text cells as numbers in any common notation, missing values or text."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Integers, Mask

MISSING_MARKERS = frozenset({"", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "\\n"})
# In a numeric column these also mark a missing value. In a text column they may be real values.
MISSING_NUMBER_MARKERS = MISSING_MARKERS | {
    "-",
    "--",
    "\u2013",
    "\u2014",
    ".",
    "..",
    "none",
    "missing",
    "n.a.",
    "unknown",
}
MISSING_NUMBER_MARKERS |= {"-nan", "nan(ind)", "-nan(ind)", "#div/0!", "#value!", "#num!", "#ref!", "#null!"}

# Two capitals other than NA, NO and OK, or a sales region.
_REGION_CODE_PATTERN = "^(?:[A-MP-Z][A-Z]|N[B-NP-Z]|O[A-JL-Z]|EMEA|APAC|LATAM)$"

_SAMPLE_SIZE = 4
_MAX_MAGNITUDE = 1e150  # Sums of squares must not overflow.
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_SPACES = " \u00a0\u202f\u2009'\u2019"
_ASCII_SIGNS = str.maketrans("\uff0b\uff0c\uff0d\uff0e\u2212", "+,-.-")
# Parentheses and a trailing minus are accounting notations for a negative number.
_SIGN_AND_UNIT_REWRITES = (
    (r"^\((.*)\)$", r"-\1"),
    (r"^(\d.*[.,]\d+|\d+)-$", r"-\1"),
    (f"^-{_CURRENCY}", "-"),
    (f"^{_CURRENCY} *|[ \u00a0\u202f]*(?:%|{_CURRENCY})$|^'", ""),
)
_GROUP_SEPARATORS = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"(?i)^[-+]?(?:(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:e[-+]?\d+)?|inf(?:inity)?)$"
    )
    for mark, group in _GROUP_SEPARATORS.items()
}
_NON_NUMERIC_PATTERN = re.compile(r"[a-df-zA-DF-Z/:]|\d-\d")
_BOUND_PREFIX_PATTERN = re.compile("^(?:[<>]=?|[\u2264\u2265]) *")
_MIN_DISTINCT_NUMBER_COUNT = 11
_MAX_PLACEHOLDER_COUNT = 3


def normalize_name(value: Any) -> str:
    """Return a key that is equal for spellings of `value` that differ in case, spacing or number format."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    if re.fullmatch(r"[-+]?\d{1,15}(\.0*)?", text):
        return str(int(float(text)))
    # Single letters are often distinct codes.
    return text if len(text) == 1 else re.sub(r"(?<=\w\w)\.$", "", text.casefold())


def _convert_to_ascii_digits(cell: str) -> str:
    """Replace the non-ASCII digits, signs and decimal marks of `cell` by their ASCII forms."""
    return cell if cell.isascii() else re.sub(r"(?![0-9])\d", lambda d: str(int(d[0])), cell).translate(_ASCII_SIGNS)


def is_number(cell: str, decimal_marks: str = ".,") -> bool:
    """Return whether `cell` is a number under one of `decimal_marks`, with or without a currency or percent sign."""
    if (match := _NUMBER_PATTERNS[decimal_marks[0]].match(cell)) or (
        _NON_NUMERIC_PATTERN.search(cell) and "inf" not in cell.lower()
    ):
        return bool(match)
    cell = _convert_to_ascii_digits(cell)
    for pattern, replacement in _SIGN_AND_UNIT_REWRITES:
        cell = re.sub(pattern, replacement, cell)
    return any(_NUMBER_PATTERNS[mark].match(cell) for mark in decimal_marks)


def _is_bound(cell: str) -> bool:
    """Return whether `cell` is a censored measurement, such as "<3" or ">=100"."""
    number, prefix_count = _BOUND_PREFIX_PATTERN.subn("", cell)
    return bool(prefix_count) and is_number(number)


def flag_numeric_cells(cells: pd.Series) -> pd.Series:
    """Return a mask of the `cells` that are numbers under either decimal mark."""
    return cells.isin([cell for cell in cells.unique().tolist() if is_number(cell)])


def flag_missing_cells(cells: pd.Series) -> pd.Series:
    """Return a mask of the `cells` that mark a missing number, such as "", "n/a" or "-"."""
    return cells.str.lower().isin(MISSING_NUMBER_MARKERS)


def get_bytes_and_offsets(cells: pa.StringArray) -> tuple[NDArray[np.uint8], Integers]:
    """Return the concatenated UTF-8 bytes of `cells`, and the len(cells) + 1 offsets that delimit them."""
    _, offsets, text = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return np.frombuffer(text, np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def _flag_marker_cells(cells: pa.StringArray, markers: frozenset[str]) -> Mask:
    """Return a mask of the `cells` that are empty or equal one of the lowercase `markers` in any letter case.

    No marker is long or ends in a digit, so most numeric cells skip the lookup.
    """
    text, bounds = get_bytes_and_offsets(cells)
    is_marker: Mask = bounds[1:] == bounds[:-1]
    if len(text) and (is_candidate := text.take(bounds[1:] - 1) - np.uint8(ord("0")) > 9).any():
        is_candidate &= np.diff(bounds) <= max(map(len, markers))
        lowered = pc.ascii_lower(cells if is_candidate.all() else pc.filter(cells, is_candidate))
        is_marker[is_candidate] = pc.is_in(lowered, pa.array(list(markers), pa.string())).to_numpy(zero_copy_only=False)
    return is_marker


def _has_zero_padded_codes(cells: pa.StringArray) -> bool:
    """Return whether `cells` are all digits and some have a leading zero, such as 007. Such codes must stay text."""
    text, bounds = get_bytes_and_offsets(cells)
    are_digits = len(text) and ord("0") <= text.min() <= text.max() <= ord("9")
    return bool(are_digits and ((text.take(bounds[:-1]) == ord("0")) & (np.diff(bounds) > 1)).any())


def _cast_to_floats(cells: pa.StringArray, decimal_mark: str) -> Floats | None:
    """Cast `cells` to floats under `decimal_mark`, or return None if any needs cleaning or is not a number."""
    text, bounds = get_bytes_and_offsets(cells)
    if (b"," if decimal_mark == "." else b".") in (joined := text.tobytes()):
        return None
    if decimal_mark == ",":
        cells = pa.StringArray.from_buffers(len(cells), pa.py_buffer(bounds), pa.py_buffer(joined.replace(b",", b".")))
    try:
        return np.asarray(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _parse_floats(cells: pa.StringArray, decimal_mark: str) -> Floats | None:
    """Parse `cells` as floats, allowing group separators and units. Return None unless all are numbers under
    `decimal_mark`.
    """
    if not all(is_number(cell, decimal_mark) for cell in cells[:_SAMPLE_SIZE].to_pylist()) or _has_zero_padded_codes(
        cells
    ):
        return None
    if (floats := _cast_to_floats(cells, decimal_mark)) is not None:
        return floats
    if unmatched_cells := cells.filter(
        pc.invert(pc.match_substring_regex(cells, _NUMBER_PATTERNS[decimal_mark].pattern))
    ):
        if not all(is_number(cell, decimal_mark) for cell in unmatched_cells[:_SAMPLE_SIZE].to_pylist()):
            return None
        if pc.string_is_ascii(unmatched_cells).false_count:
            cells = pa.array(map(_convert_to_ascii_digits, cells.to_pylist()), pa.string())
        for pattern, replacement in _SIGN_AND_UNIT_REWRITES:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        if pc.match_substring_regex(
            cells, _NUMBER_PATTERNS[decimal_mark].pattern
        ).false_count or _has_zero_padded_codes(cells):
            return None
    return _cast_to_floats(pc.replace_substring_regex(cells, _GROUP_SEPARATORS[decimal_mark], ""), decimal_mark)


def _parse_text_column(cells: pa.StringArray, markers: frozenset[str]) -> Any:
    """Return `cells` as a pandas string array, in which the `markers` are missing values.

    Beside region codes such as EU and AS, "NA" stays, as North America or Namibia. Elsewhere it is R's missing value.
    """
    if (missing := _flag_marker_cells(cells, markers)).any():
        is_na = pc.equal(cells, "NA")
        if is_na.true_count and pc.match_substring_regex(cells, _REGION_CODE_PATTERN).true_count:
            missing &= ~is_na.to_numpy(zero_copy_only=False)
        cells = pc.if_else(missing, None, cells)
    return pd.arrays.ArrowStringArray(cells.cast(pa.large_string()))


def parse_columns(
    text: Mapping[str, pa.StringArray], lines: pd.Index, decimal: str | None, verbatim_columns: Collection[str]
) -> dict[str, Any]:
    """Parse each column of stripped `text` as floats if every cell is a number or missing, and otherwise as text.

    An ambiguous column such as "1,234" takes the decimal mark of the other columns, unless `decimal` gives it.
    `verbatim_columns` stay text, and `lines` holds the line numbers for error messages.
    """
    present_cells, missing_masks = {}, {}
    for name, cells in text.items():
        first = "".join(cells[:1].to_pylist())
        if name not in verbatim_columns and (is_number(first) or first.lower() in MISSING_NUMBER_MARKERS):
            missing_masks[name] = _flag_marker_cells(cells, MISSING_NUMBER_MARKERS)
            present_cells[name] = pc.filter(cells, ~missing_masks[name]) if missing_masks[name].any() else cells
    floats_by_mark: dict[str, dict[str, Floats]] = {name: {} for name in text}
    # If every column parses with a decimal point and no number has a comma, the decimal comma is not tried.
    joined = ((name, str(get_bytes_and_offsets(cells)[0].data, "utf-8")) for name, cells in present_cells.items())
    columns_with_commas = {name for name, column_text in joined if "," in column_text or "\uff0c" in column_text}
    for mark in decimal or ".,":
        for name, cells in present_cells.items():
            if (floats := _parse_floats(cells, mark)) is not None:
                floats_by_mark[name][mark] = floats
        if not columns_with_commas and all(floats_by_mark[name] for name in present_cells):
            break
    unambiguous_marks = "".join(
        {mark for candidates in floats_by_mark.values() if len(candidates) == 1 for mark in candidates}
    )

    def parse_column(name: str) -> Any:
        if not (candidates := floats_by_mark[name]):
            return _parse_text_column(text[name], frozenset({""}) if name in verbatim_columns else MISSING_MARKERS)
        if len(candidates) > 1 and len(unambiguous_marks) != 1 and name in columns_with_commas:
            row = pc.index(pc.match_substring_regex(text[name], "[,\uff0c]"), True).as_py()
            raise ValueError(
                f"Line {lines[row]}, column {name!r}: in {text[name][row].as_py()!r} the comma could mark decimals "
                'or thousands. Say which is the decimal mark with --decimal "," or --decimal ".".'
            )
        floats = candidates.get(unambiguous_marks, next(iter(candidates.values())))
        if len(floats) < len(lines):
            floats, present_floats = np.full(len(lines), np.nan), floats
            floats[~missing_masks[name]] = present_floats
        return floats

    return {name: parse_column(name) for name in text}


def as_numbers(column: pd.Series) -> pd.Series:
    """Return `column` as finite floats, with NaN for missing cells and with durations in seconds.

    Raise ValueError for the first cell that is not a real number, or whose magnitude is above `_MAX_MAGNITUDE`.
    """
    numbers = column
    if column.dtype.kind == "m":
        numbers = column.dt.total_seconds()
    elif column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, in column {column.name!r}. Split it into two real columns.")
    elif not pd.api.types.is_numeric_dtype(column):
        cells = column.dropna().astype(str).str.strip()
        invalid_cells = cells[~(flag_numeric_cells(cells) | flag_missing_cells(cells))]
        numbers = pd.to_numeric(cells.mask(flag_missing_cells(cells)), errors="coerce")
        invalid_cells = invalid_cells if len(invalid_cells) else cells[numbers.isna() & ~flag_missing_cells(cells)]
        if len(invalid_cells):
            cell = invalid_cells.iloc[0]
            hint = "Replace each such bound by an estimate," if _is_bound(cell) else "Correct it"
            raise ValueError(
                f"{describe_location(invalid_cells)}, column {column.name!r}: {cell!r} is not a number like the rest. "
                f"{hint} or leave the cell empty."
            )
        numbers = pd.to_numeric(column.astype(str).str.strip(), errors="coerce")
    numbers = pd.Series(numbers.to_numpy(float, na_value=np.nan), column.index, name=column.name)
    if (is_too_large := np.abs(numbers.to_numpy()) > _MAX_MAGNITUDE).any():
        location = f"{describe_location(numbers[is_too_large])}, column {column.name!r}"
        raise ValueError(f"{location} is infinite or above {_MAX_MAGNITUDE:g}. Correct it or leave it empty.")
    return numbers


def as_numeric_table(table: pd.DataFrame) -> pd.DataFrame:
    """Apply `as_numbers` to every column of `table`. A table of valid floats is returned unchanged."""
    is_ready = set(table.dtypes) == {np.dtype(float)} and not (np.abs(table.to_numpy()) > _MAX_MAGNITUDE).any()
    return table if is_ready else table.apply(as_numbers)


def is_mostly_numeric(column: pd.Series) -> bool:
    """Return whether `column` holds numeric measurements, allowing for a few invalid cells.

    Any number of cells may be bounds, such as "<3", or, if most numbers are distinct, placeholders such as "trace".
    """
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind in "bM":
        return False
    if pd.api.types.is_numeric_dtype(column) or column.dtype.kind == "m":
        return True
    counts = column.dropna().astype(str).str.strip().value_counts()
    numeric = counts[flag_numeric_cells(counts.index.to_series()).to_numpy(bool)]
    if len(numeric) < _MIN_DISTINCT_NUMBER_COUNT:
        return False
    words = counts.drop([*numeric.index, *filter(_is_bound, counts.index)])
    are_placeholders = len(words) <= _MAX_PLACEHOLDER_COUNT and 2 * len(numeric) > numeric.sum()
    return bool(5 * words.sum() <= counts.sum() or are_placeholders)


def describe_location(cells: pd.Series) -> str:
    """Return the location of the first of `cells`, as "Line N" or "Row N", to begin an error message."""
    return f"{'Line' if cells.index.name == 'line' else 'Row'} {cells.index[0]}"
