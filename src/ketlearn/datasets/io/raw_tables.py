"""A text file or a spreadsheet as raw text cells, before its header is identified."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv
from python_calamine import CalamineError, CalamineWorkbook

from ketlearn.arrays import Integers, Mask
from ketlearn.datasets.io.cell_parsing import get_bytes_and_offsets
from ketlearn.errors import ResourceError
from ketlearn.files import decode_text, read_text

MAX_FILE_BYTES = 1 << 29
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# In order of preference: a file with semicolons may also have a comma in every number.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_SAMPLE_LINES = 200
_MAX_LINES_PER_ROW = 50


class RawTable(NamedTuple):
    """The nonempty lines of a file, as stripped text cells."""

    lines: Integers
    """The line numbers of the rows that have the modal number of cells."""
    columns: list[pa.StringArray]
    nonempty_mask: Mask
    """(lines, columns): which cells are not empty."""
    irregular_rows: dict[int, list[str]]
    """The cells of each line with another number of cells, by line number."""

    def get_row(self, row_index: int) -> list[str]:
        """Return the cells of row `row_index`."""
        return [cells[row_index].as_py() for cells in self.columns]

    def select_rows(self, rows: Integers) -> RawTable:
        """Return the table restricted to the row indices `rows`, in that order."""
        is_contiguous = len(rows) and (np.diff(rows) == 1).all()
        selection = slice(int(rows[0]), int(rows[-1]) + 1) if is_contiguous else rows
        columns = [cells[selection] if is_contiguous else cells.take(rows) for cells in self.columns]
        return RawTable(self.lines[selection], columns, self.nonempty_mask[selection], self.irregular_rows)

    def insert_rows(self, rows: dict[int, list[str]]) -> RawTable:
        """Return the table with `rows` (cells by line number) inserted in line order, and with no irregular rows."""
        added = _tabulate_records(rows.items())
        columns = [pa.concat_arrays(pair) for pair in zip(self.columns, added.columns, strict=True)]
        lines = np.append(self.lines, added.lines)
        return RawTable(lines, columns, np.vstack([self.nonempty_mask, added.nonempty_mask]), {}).select_rows(
            lines.argsort(kind="stable")
        )


def _build_raw_table(lines: Integers, columns: list[pa.StringArray], irregular_rows: dict[int, list[str]]) -> RawTable:
    """Return a `RawTable` of `columns`, whose rows are at `lines`, with cells stripped and empty rows dropped."""
    nonempty_mask = np.empty((len(lines), len(columns)), bool, order="F")
    for k, cells in enumerate(columns):
        text, bounds = get_bytes_and_offsets(cells)
        if text.view(np.int8).min(initial=127) <= ord(" "):  # The bytes of other alphabets are negative.
            columns[k] = pc.utf8_trim_whitespace(cells)
            bounds = get_bytes_and_offsets(columns[k])[1]
        nonempty_mask[:, k] = bounds[1:] > bounds[:-1]
    irregular_rows = {line: [cell.strip() for cell in cells] for line, cells in irregular_rows.items()}
    return RawTable(lines, columns, nonempty_mask, irregular_rows).select_rows(
        np.flatnonzero(nonempty_mask.any(axis=1))
    )


def _drop_empty_records(records: Iterable[tuple[int, list[str]]]) -> dict[int, list[str]]:
    """Return the cells of each (line number, cells) record that is not blank, by line number."""
    return {line: cells for line, cells in records if any(map(str.strip, cells))}


def _find_modal_width(rows: dict[int, list[str]]) -> tuple[int, float]:
    """Return the commonest cell count of `rows` (the largest, if tied), and the fraction of rows that have it."""
    count, width = max(((n, width) for width, n in Counter(map(len, rows.values())).items()), default=(0, 1))
    return width, count / max(len(rows), 1)


def _tabulate_records(records: Iterable[tuple[int, list[str]]]) -> RawTable:
    """Return a `RawTable` of (line number, cells) `records`. Those not of the modal width become its irregular rows."""
    rows = _drop_empty_records(records)
    width, _ = _find_modal_width(rows)
    irregular_rows = {line: rows.pop(line) for line in list(rows) if len(rows[line]) != width}
    columns = [pa.array([cells[k] for cells in rows.values()], pa.string()) for k in range(width)]
    return _build_raw_table(np.array(list(rows), np.int64), columns, irregular_rows)


def _iter_records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (first line number, cells) for each record of `text`, parsed by the `csv` module with `separator`."""
    lines = map(str.strip, text.splitlines()) if separator == " " else text.split("\n")
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        yield line, cells
        line = reader.line_num + 1


def _parse_with_arrow(text: str, separator: str, width: int) -> RawTable | None:
    """Parse `text` into `width` columns at `separator` with Arrow's CSV reader.

    Return None if a quote may be unclosed, a space precedes a quoted cell, or `width` is not the modal width.
    """
    has_quotes = '"' in text
    skipped: list[Any] = []

    def skip_row(row: Any) -> str:
        skipped.append(row)
        return "skip"

    if separator == " ":
        text = "\n".join(map(str.strip, text.splitlines()))
        if has_quotes and "  " in text:
            return None
        text = re.sub("  +", " ", text)
    # Arrow must own the buffer, since its reader thread may release it while Python is shutting down.
    names, data = list(map(str, range(width))), pa.scalar(text, pa.large_string()).as_buffer()
    table = arrow_csv.read_csv(
        data,
        arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=skip_row,
        ),
        arrow_csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )
    columns = [cells.chunk(0) for cells in table.combine_chunks().columns]
    line_counts = np.ones(len(table) + len(skipped), int)
    skipped_indices = [row.number - 1 for row in skipped]
    regular = np.delete(np.arange(len(line_counts)), skipped_indices)
    if has_quotes:
        multiline_columns = (
            cells for cells in columns if get_bytes_and_offsets(cells)[0].min(initial=255) <= ord("\n")
        )
        line_counts[regular] += sum(np.asarray(pc.count_substring(cells, "\n")) for cells in multiline_columns)
        line_counts[skipped_indices] = [row.text.count("\n") + 1 for row in skipped]
        indented_columns = (cells for cells in columns if pc.starts_with(cells, " ").true_count)
        if line_counts[-1] > 1 or line_counts.max() > _MAX_LINES_PER_ROW or any(' "' in row.text for row in skipped):
            return None
        if any(pc.match_substring_regex(cells, '^ +"').true_count for cells in indented_columns):
            return None
    lines = line_counts.cumsum() - line_counts + 1
    irregular_rows = _drop_empty_records(
        (int(lines[k]), next(_iter_records(row.text, separator), (0, []))[1])
        for k, row in zip(skipped_indices, skipped, strict=True)
    )
    raw_table = _build_raw_table(lines[regular], columns, irregular_rows)
    return (
        raw_table
        if len(irregular_rows) < len(raw_table.lines) and width not in map(len, irregular_rows.values())
        else None
    )


def _detect_layout(text: str) -> tuple[str, int]:
    """Return the separator that splits the most lines of `text` into the same number of cells, and that number."""
    end = 0
    for _ in range(_SAMPLE_LINES):
        end = text.find("\n", end) + 1 or len(text)
    sample, best = text[:end], (0.0, "\t", 1)
    for separator in _SEPARATORS:
        # Spaces are common inside cells, so they separate only when nothing else does.
        max_score = 0.2 if separator == " " else 0.8
        if best[0] < max_score and separator in sample:
            width, fraction = _find_modal_width(_drop_empty_records(_iter_records(sample, separator)))
            best = (min(fraction, max_score), separator, width) if width > 1 and fraction > best[0] else best
    return best[1:]


def _read_table_text(path: Path) -> str:
    """Return the text of the file at `path`, decompressed if its name ends in ".gz"."""
    if path.suffix.lower() != ".gz":
        return read_text(path)
    try:
        with gzip.open(path) as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as gzip: {error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ResourceError(f"{path} decompresses to more than the limit of {MAX_FILE_BYTES:,} bytes. Use fewer rows.")
    return decode_text(content, path)


def read_delimited(path: Path) -> RawTable:
    """Read the delimited text file at `path` as a `RawTable`, detecting its separator."""
    text = _read_table_text(path)
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it with the UTF-8 encoding.")
    try:
        separator, width = _detect_layout(text)
        if text and (raw_table := _parse_with_arrow(text, separator, width)):
            return raw_table
        *records, (line, last) = _iter_records(text + "\n\0", separator)
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as a table ({error}). Look for an unclosed quote.") from None
    if last != ["\0"]:
        raise ValueError(f"Line {line} of {path} opens a quote that is never closed. Close it or remove it.")
    return _tabulate_records(records)


def list_row_lines(path: Path, lines: range) -> dict[int, bool]:
    """Map each line number in `lines` that starts a row of the file at `path` to whether that line is blank.

    A line with a separator is not blank, nor is any row of a spreadsheet. A line that continues a quoted cell is
    omitted.
    """
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        return dict.fromkeys(lines, False)
    text = _read_table_text(path)
    records = _iter_records(text, _detect_layout(text)[0])
    return {line: cells in ([], [""]) for line, cells in records if line in lines}


def _format_spreadsheet_cell(cell: object) -> str:
    """Return a spreadsheet `cell` as text that parses back to the same value."""
    if not isinstance(cell, float):
        return str(cell)
    # The exponent keeps a typed 1.234 from being taken for a thousand.
    return str(int(cell)) if cell.is_integer() else f"{cell:.17e}"


def read_spreadsheet(path: Path, sheet: str | None = None) -> RawTable:
    """Read the named `sheet` of the spreadsheet at `path`, or by default the only sheet that holds a table."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise ValueError(f"{path} has no sheet {sheet!r}; its sheets are {book.sheet_names}.")
            names = book.sheet_names if sheet is None else [sheet]
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
            tables = [name for name, cells in sheets.items() if cells.width > 1 and cells.height > 1]
            if len(tables) > 1:
                raise ValueError(f"{path} has tables on the sheets {tables}. Choose one with --sheet.")
            rows = sheets[(tables or list(sheets))[0]].to_python(skip_empty_area=False)
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a spreadsheet: {error}") from None
    return _tabulate_records(
        (line, [_format_spreadsheet_cell(cell) for cell in row]) for line, row in enumerate(rows, 1)
    )
