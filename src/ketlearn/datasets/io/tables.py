"""Reading of tables, with detection of the header, titles, notes and totals."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ketlearn.datasets.io.cell_parsing import MISSING_NUMBER_MARKERS, is_number, normalize_name, parse_columns
from ketlearn.datasets.io.raw_tables import (
    MAX_FILE_BYTES,
    SPREADSHEET_SUFFIXES,
    RawTable,
    read_delimited,
    read_spreadsheet,
)
from ketlearn.files import check_file_size
from ketlearn.validation import check_list

_PARQUET_SUFFIXES = (".parquet", ".pq")
_FEATHER_SUFFIXES = (".feather", ".arrow")
_MAX_TITLE_LINES = 30
_MIN_ROWS_BELOW_UNITS = 10
_SAMPLE_ROWS = 1000
_TOTAL_LABEL_PATTERN = r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|average|mean)\s*:?"


def read_table(
    path: str | os.PathLike[str] | pd.DataFrame | pa.Table,
    expected: Collection[str] = (),
    decimal: str | None = None,
    sheet: str | None = None,
    text: Collection[str] = (),
) -> pd.DataFrame:
    """Read CSV, TSV, Excel, Parquet or Feather into columns of floats and of text.

    The separator, the decimal mark and the header are found from the contents; titles above the header,
    notes and totals below the table, and empty rows are left out. Without a header, the columns are
    named "0", "1", ... The index holds line numbers.

    Parameters
    ----------
    path : path, DataFrame or pyarrow.Table
        A text file may be compressed, as ".csv.gz", and Parquet may be a directory. A table in memory is treated
        like a Parquet file: its types stay, its text is read as a file's would be, a named index becomes columns,
        and its rows are numbered from 1.
    expected : collection of str, default=()
        Columns that the caller will look for; a row that holds one is the header.
    decimal : "." or ",", optional
        Needed only when the numbers themselves leave it open.
    sheet : str, optional
        Needed only when several sheets hold tables.
    text : collection of str, default=()
        Columns to keep as they are written, where only an empty cell is missing.

    Returns
    -------
    DataFrame
        The table, indexed by line number.
    """
    return read_table_with_start(path, expected, decimal, sheet, text)[0]


def read_table_with_start(
    path: str | os.PathLike[str] | pd.DataFrame | pa.Table,
    expected: Collection[str],
    decimal: str | None,
    sheet: str | None,
    text: Collection[str],
) -> tuple[pd.DataFrame, int]:
    """Return the table that `read_table` returns, and the line number at which its data starts.

    That is the line after the header or, without a header, the first line of data.
    """
    expected, text = check_list("expected", expected), check_list("text", text)
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}.')
    if isinstance(path, pa.Table):
        path = path.to_pandas()
    if isinstance(path, pd.DataFrame):
        if sheet is not None:
            raise ValueError(f"A DataFrame has no sheet {sheet!r}.")
        return _normalize_frame(path, "The DataFrame", decimal, text), 1
    path = Path(path)
    check_file_size(path, MAX_FILE_BYTES, "rows")
    if sheet is not None and path.suffix.lower() not in SPREADSHEET_SUFFIXES:
        raise ValueError(f"{path} is not a spreadsheet, so it has no sheet {sheet!r}.")
    if path.suffix.lower() in (*_PARQUET_SUFFIXES, *_FEATHER_SUFFIXES) or is_parquet_directory(path):
        return _normalize_frame(_read_columnar_table(path), path, decimal, text), 1
    raw_table = read_spreadsheet(path, sheet) if path.suffix.lower() in SPREADSHEET_SUFFIXES else read_delimited(path)
    if not len(raw_table.lines):
        raise ValueError(f"{path} is empty.")
    raw_table = _repair_irregular_rows(raw_table, path)
    header, first_data_row = _find_header(raw_table, expected)
    names = [""] * len(raw_table.columns) if header is None else raw_table.get_row(header)
    last_header_line = None if header is None else int(raw_table.lines[first_data_row - 1])
    is_data = np.arange(len(raw_table.lines)) >= first_data_row
    if header is not None:
        repeats = np.flatnonzero(is_data & pc.equal(raw_table.columns[0], names[0]).to_numpy(zero_copy_only=False))
        for cells, name in zip(raw_table.columns, names, strict=True) if len(repeats) else ():
            repeats = repeats[pc.equal(cells.take(repeats), name).to_numpy(zero_copy_only=False)]
        is_data[repeats] = False
    raw_table = _drop_notes_and_totals(raw_table.select_rows(np.flatnonzero(is_data)), has_header=header is not None)
    if not len(raw_table.lines):
        raise ValueError(f"{path} has no rows of data.")
    used_indices = [k for k, name in enumerate(names) if name or raw_table.nonempty_mask[:, k].any()]
    if header is None:  # An empty column inside the table keeps its index.
        used_indices = list(range(used_indices[0], used_indices[-1] + 1))
    column_names = _check_unique_names([names[k] or str(position) for position, k in enumerate(used_indices)], path)
    columns = {name: raw_table.columns[k] for name, k in zip(column_names, used_indices, strict=True)}
    index = pd.Index(raw_table.lines, name="line")
    start_line = int(index[0]) if last_header_line is None else last_header_line + 1
    return pd.DataFrame(_parse_column_types(columns, index, decimal, text), index), start_line


def _parse_column_types(
    columns: dict[str, pa.Array], lines: pd.Index, decimal: str | None, text: Collection[str]
) -> dict[str, Any]:
    """Parse `columns` as floats or text, as `parse_columns` does. Those that match a name in `text` stay verbatim."""
    text_keys = {normalize_column_name(name) for name in text}
    return parse_columns(
        columns, lines, decimal, {name for name in columns if text_keys and normalize_column_name(name) in text_keys}
    )


def is_parquet_directory(path: Path) -> bool:
    """Return whether `path` is a directory with Parquet files in it or in its partitions."""
    return path.is_dir() and any(member.suffix.lower() in _PARQUET_SUFFIXES for member in path.rglob("*"))


def _read_columnar_table(path: Path) -> pd.DataFrame:
    """Read the Feather file, Parquet file or Parquet directory at `path`, raising ValueError if it is invalid."""
    is_feather = path.suffix.lower() in _FEATHER_SUFFIXES
    try:
        return pd.read_feather(path) if is_feather else pd.read_parquet(path)
    except (ValueError, OSError, pa.ArrowException) as error:
        raise ValueError(f"{path} cannot be read as {'Feather' if is_feather else 'Parquet'}: {error}") from None


def _normalize_frame(
    table: pd.DataFrame, source: Path | str, decimal: str | None, text: Collection[str]
) -> pd.DataFrame:
    """Return `table` as a file would be read: text columns parsed, named index levels as columns, rows numbered from 1.

    `source` names the table in error messages, and the columns named in `text` stay verbatim.
    """
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    table = (table.reset_index(levels) if levels else table).reset_index(drop=True)
    table.columns = _check_unique_names([str(name) for name in table.columns], source)
    table.index += 1
    strings = [name for name in table if pd.api.types.infer_dtype(table[name]) in ("string", "decimal", "mixed")]
    stripped = pa.table({name: table[name].astype("string").fillna("").str.strip() for name in strings})
    cells = {name: stripped[name].combine_chunks().cast(pa.string()) for name in strings}
    return pd.DataFrame(
        dict(table.items()) | _parse_column_types(cells, table.index, decimal or ".", text), table.index
    )


def _check_unique_names(names: list[str], path: Path | str) -> list[str]:
    """Return the column `names` of the table at `path`, or raise ValueError if one is repeated."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} has more than one column named {repeated[0]!r}. Rename or remove one.")
    return names


def _repair_irregular_rows(raw_table: RawTable, path: Path) -> RawTable:
    """Return `raw_table` with its irregular rows padded or trimmed to its width, and its titles and notes left out.

    Raise ValueError for a row whose width differs by more than empty cells.
    """
    width, first_row_mask, repaired_rows = len(raw_table.columns), raw_table.nonempty_mask[0], {}
    for line, cells in raw_table.irregular_rows.items():
        is_above = line < raw_table.lines[0]
        is_outside = is_above or line > raw_table.lines[-1]
        if width > 1 and (cells[0].startswith("#") or (is_outside and 2 * len(cells) <= width)):
            continue
        if is_above and len(cells) == width - 1 and cells[-1] and first_row_mask[-1]:
            repaired_rows[line] = ["", *cells]  # R writes no header over row names.
        elif not (any(cells[width:]) or (len(cells) < width and first_row_mask[len(cells)])):
            repaired_rows[line] = cells[:width] + [""] * (width - len(cells))
        elif not is_above:
            raise ValueError(
                f"Line {line} of {path} has {len(cells)} cells, but most lines have {width}. "
                "Look for a missing separator, or an unquoted one inside a cell."
            )
    return raw_table.insert_rows(repaired_rows) if repaired_rows else raw_table


def _has_mostly_numbers(cells: pa.Array, sample_size: int) -> bool:
    """Return whether most of the first `sample_size` non-missing `cells` are numbers."""
    chunks = (cells[start : start + sample_size].to_pylist() for start in range(0, len(cells), sample_size))
    sample = list(
        islice((cell for chunk in chunks for cell in chunk if cell.lower() not in MISSING_NUMBER_MARKERS), sample_size)
    )
    return 2 * sum(map(is_number, sample)) > len(sample)


def _find_header(raw_table: RawTable, expected: Collection[str]) -> tuple[int | None, int]:
    """Return the index of the header row (None if there is none), and of the first data row, below any row of units.

    A row that holds one of the `expected` column names is the header.
    """
    n_rows = min(len(raw_table.lines), _SAMPLE_ROWS)
    body_rows = slice(min(n_rows - 1, n_rows // 2, _MAX_TITLE_LINES), n_rows)
    sample_size = max(5, 200 // len(raw_table.columns))
    is_numeric = np.array([_has_mostly_numbers(cells[body_rows], sample_size) for cells in raw_table.columns])
    n_columns, n_numeric = int(raw_table.nonempty_mask[body_rows].any(axis=0).sum()), is_numeric.sum()
    expected_keys = {normalize_column_name(name) for name in expected if not re.fullmatch(r"-?\d+", name)}

    def count_text_in_numeric_columns(cells: list[str]) -> int:
        """Return how many of a row's `cells` hold text in a numeric column."""
        return sum(
            not is_number(cell) and cell.lower() not in MISSING_NUMBER_MARKERS for cell in compress(cells, is_numeric)
        )

    def find_header_bounds(row: int) -> tuple[int, int]:
        """Return `row` as the header, and the first data row, which skips a line of dashes or a row of units."""
        next_row = raw_table.get_row(row + 1) if row + _MIN_ROWS_BELOW_UNITS < n_rows and n_numeric > 1 else []
        is_separator_line = set("".join(next_row)) == {"-"}
        return row, row + 1 + (
            is_separator_line or (not any(map(is_number, next_row)) and count_text_in_numeric_columns(next_row) > 1)
        )

    def has_expected_name(row: int) -> bool:
        return (
            bool(expected_keys)
            and row < n_rows
            and not expected_keys.isdisjoint(map(normalize_column_name, filter(None, raw_table.get_row(row))))
        )

    for row in range(min(n_rows, _MAX_TITLE_LINES)):
        values = list(filter(None, cells := raw_table.get_row(row)))
        if len(values) < max(min(2, n_columns), 0.7 * n_columns - 0.5):
            continue  # A title.
        is_counting = len(values) > 2 and values == [str(k) for k in range(len(values))]
        if has_expected_name(row) or (is_counting and n_rows > 1):
            return find_header_bounds(row)
        if n_numeric and has_expected_name(row + 1) and not any(map(is_number, cells + raw_table.get_row(row + 1))):
            return find_header_bounds(row + 1)  # This row names groups of columns.
        if n_numeric:
            is_header = 2 * count_text_in_numeric_columns(cells) >= n_numeric
        else:
            pairs = zip(cells, raw_table.columns, strict=True)
            is_header = not any(cell and pc.equal(column[row + 1 : n_rows], cell).true_count for cell, column in pairs)
        return find_header_bounds(row) if is_header else (None, 0)
    return None, 0


def _drop_notes_and_totals(raw_table: RawTable, has_header: bool) -> RawTable:
    """Return `raw_table` without one-cell notes at its ends, and without a final row of totals."""
    multi_cell_rows = np.flatnonzero(raw_table.nonempty_mask.sum(axis=1, dtype=np.int32) > 1)
    if not len(multi_cell_rows):
        return raw_table

    def get_first_cell(row: int) -> tuple[pa.Array, str]:
        cells = raw_table.columns[raw_table.nonempty_mask[row].argmax()]
        return cells, cells[row].as_py()

    margin_rows = [
        *range(0 if has_header else multi_cell_rows[0]),
        *range(multi_cell_rows[-1] + 1, len(raw_table.lines)),
    ]
    # With two columns, a lone cell is more likely a row that lacks its other value.
    single_cells = (
        {row: get_first_cell(row)[1] for row in margin_rows} if raw_table.nonempty_mask.any(axis=0).sum() > 2 else {}
    )
    dropped = [row for row, cell in single_cells.items() if re.search(r"[\s:]", cell) and not is_number(cell)]
    cells, last = get_first_cell(multi_cell_rows[-1])
    if re.fullmatch(_TOTAL_LABEL_PATTERN, last) and pc.equal(cells, last).true_count == 1 and len(multi_cell_rows) > 2:
        dropped.append(multi_cell_rows[-1])
    return raw_table.select_rows(np.delete(np.arange(len(raw_table.lines)), dropped)) if dropped else raw_table


def normalize_column_name(name: object) -> str:
    """Return a key that is equal for column names that differ in case, or in spaces, hyphens and underscores."""
    return re.sub(r"(?<=\w)[\s_-]+", " ", normalize_name(name).casefold())


def match_columns(columns: Sequence[object], names: Sequence[str]) -> list[object]:
    """Return the one of `columns` that each of `names` refers to: the exact match, or the only normalised match.

    Raise ValueError, with a suggestion, if a name matches none.
    """
    exact = {str(column): column for column in columns}
    columns_by_key: dict[str, list[object]] = {}
    for column in columns:
        columns_by_key.setdefault(normalize_column_name(column), []).append(column)
    if missing := [
        name for name in names if name not in exact and len(columns_by_key.get(normalize_column_name(name), ())) != 1
    ]:
        close = difflib.get_close_matches(missing[0], exact, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]!r}?" if close else f"Its columns are {format_quoted_names(list(exact))}."
        raise ValueError(f"The table has no column {format_quoted_names(missing)}. {hint}")
    return [exact[name] if name in exact else columns_by_key[normalize_column_name(name)][0] for name in names]


def find_column(table: pd.DataFrame, name: str) -> str:
    """Return the name of the column of `table` that `name` refers to, by column name or else by index.

    "first" and "last" stand for the indices 0 and -1. Raise ValueError if no column matches.
    """
    columns = list(table.columns)
    position = {"first": "0", "last": "-1"}.get(name.lower(), name)
    is_named = name in columns or normalize_column_name(name) in map(normalize_column_name, columns)
    if not is_named and re.fullmatch(r"-?\d+", position) and -len(columns) <= int(position) < len(columns):
        return str(columns[int(position)])
    return str(match_columns(columns, [name])[0])


def format_quoted_names(names: Sequence[str]) -> str:
    """Return `names` quoted and comma-separated for a message, abbreviated if there are more than 12."""
    quoted = [*map(repr, names[:10]), "...", repr(names[-1])] if len(names) > 12 else map(repr, names)
    return ", ".join(quoted)
