"""Format tables and summaries as text, CSV and JSON."""

import csv
import io
import json
import math
import re
from typing import Any

import numpy as np
import pandas as pd

_FORMULA_PATTERN = re.compile(r"\s*[=@]|[\t\r]|\s*[-+](?!\d*\.?\d*$)")


def _select_format_spec(column: pd.Series) -> str:
    """Return the format spec of `column`: fixed decimals if its magnitudes are similar, else 4 significant digits."""
    if not pd.api.types.is_float_dtype(column):
        return ".4g"
    magnitudes = column[np.isfinite(column) & (column != 0)].abs()
    if magnitudes.empty or not 1e-4 <= magnitudes.min() <= magnitudes.max() < min(100 * magnitudes.min(), 9999):
        return ".4g"
    return f".{max(len(f'{magnitude:.4g}'.partition('.')[2]) for magnitude in magnitudes)}f"


def _format_cell(value: Any, format_spec: str) -> str:
    """Format `value`, with `format_spec` if it is a float. None and NaN become an empty string."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return format(value, format_spec) if isinstance(value, float) else str(value)


def format_cells(table: pd.DataFrame) -> list[list[str]]:
    """Return the cells of `table` as display strings, in a list for each row."""
    format_specs = [_select_format_spec(column) for _, column in table.items()]
    return [list(map(_format_cell, row, format_specs, strict=True)) for row in table.itertuples(index=False)]


def find_text_columns(table: pd.DataFrame) -> list[bool]:
    """Return, for each column of `table`, whether it holds text and so is left-aligned."""
    return [any(str(value)[:1].isalpha() for value in column.dropna()) for _, column in table.items()]


def _escape_formula(value: Any) -> Any:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + value if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


def to_csv(table: pd.DataFrame) -> str:
    """Format `table` as CSV, with a leading apostrophe on text that a spreadsheet would evaluate as a formula."""
    escaped = table.apply(
        lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(_escape_formula)
    )
    return escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")


def to_aligned_csv(table: pd.DataFrame) -> str:
    """Format `table` as `to_csv` does, with a blank line at each row position that its ascending index lacks."""
    text = to_csv(table)
    if table.index.equals(pd.RangeIndex(len(table))):
        return text
    header, *rows = csv.reader(io.StringIO(text))
    rows_by_position = dict(zip(table.index, rows, strict=True))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows_by_position.get(position, []) for position in range(table.index[-1] + 1))
    return output.getvalue()


def _to_json_types(value: Any) -> Any:
    """Recursively convert `value` to built-in JSON types, with None for each non-finite float."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(summary: dict[str, Any]) -> str:
    """Format `summary` as strict JSON, with null for each non-finite number."""
    return json.dumps(_to_json_types(summary), indent=2, ensure_ascii=False) + "\n"
