"""The portfolio files of Beasley's OR-Library, and their efficient frontiers."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd

from ketlearn.arrays import Floats, Integers
from ketlearn.datasets.io.raw_tables import MAX_FILE_BYTES
from ketlearn.errors import ResourceError
from ketlearn.files import check_file_size, read_text

MAX_ASSETS = 2000
_SEPARATOR = r'[ \t\xa0,;|"]'
_POINT_DECIMAL, _COMMA_DECIMAL = r"[-+]?\d*\.\d+(?:e[-+]?\d+)?", r"[-+]?\d*,\d+(?:e[-+]?\d+)?"
# A count alone on its line, then a line of two fractions.
_HEADER_PATTERN = re.compile(
    rf"^{_SEPARATOR}*+\d++{_SEPARATOR}*+\n(?:{_SEPARATOR}|\n)*"
    rf"(?:(?:{_POINT_DECIMAL}|0){_SEPARATOR}++(?:{_POINT_DECIMAL}|0)"
    rf"|{_COMMA_DECIMAL}{_SEPARATOR}+{_COMMA_DECIMAL}){_SEPARATOR}*+$",
    re.MULTILINE | re.IGNORECASE,
)
_HEADER_SEARCH_LENGTH = 2000


def check_asset_count(count: float, path: Path) -> None:
    """Raise ResourceError if the file at `path` has more than `MAX_ASSETS` assets (`count`)."""
    if count > MAX_ASSETS:
        raise ResourceError(
            f"{path} has {count:,.15g} assets, and the limit is {MAX_ASSETS:,}. Make a shortlist of them first."
        )


def find_header_line(path: Path) -> int | None:
    """Return the number of the line that gives the asset count, below any title, or None if `path` is not an OR-Library
    file.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(_HEADER_SEARCH_LENGTH)
    return start.count("\n", 0, match.start()) + 1 if (match := _HEADER_PATTERN.search(start)) else None


def _read_number_rows(path: Path, first_line_number: int = 1) -> tuple[Integers, Integers, Floats]:
    """Parse the numbers in the OR-Library portfolio file at `path`, from line `first_line_number` on.

    Return three arrays with an entry for each nonempty line: its line number, its count of values, and three
    values starting at its first. Commas are decimal marks if the text has no decimal point. Raise ValueError for
    a value that is not a finite number.
    """
    check_file_size(path, MAX_FILE_BYTES // 8, "assets")
    text = read_text(path).split("\n", first_line_number - 1)[-1]
    lines = text.translate(str.maketrans(',;|"', "    " if "." in text else ".   ")).split("\n")
    counts, tokens = np.fromiter(map(len, map(str.split, lines)), int), " ".join(lines).split()
    try:
        numbers = np.array([*tokens, 0, 0], float)
    except ValueError:
        numbers = pd.to_numeric(tokens, errors="coerce")
    if len(bad := np.flatnonzero(~np.isfinite(numbers))):
        k = counts.cumsum().searchsorted(bad[0], "right")
        raise ValueError(
            f"Line {first_line_number + k} of {path} should hold only finite numbers, not {lines[k].strip()[:40]!r}."
        )
    used = np.flatnonzero(counts)
    return first_line_number + used, counts[used], numbers[(counts.cumsum() - counts)[used, None] + np.arange(3)]


def read_frontier(path: str | os.PathLike[str]) -> tuple[Floats, Floats]:
    """Read an efficient frontier from an OR-Library file, whose lines are "mean variance".

    Parameters
    ----------
    path : str or path
        The file.

    Returns
    -------
    returns : ndarray of shape (n_points,)
        The mean returns, in ascending order.
    risks : ndarray of shape (n_points,)
        The standard deviation at each.
    """
    lines, counts, rows = _read_number_rows(Path(path))
    if not len(lines):
        raise ValueError(f"{path} is empty.")
    if len(bad := lines[(counts != 2) | (rows[:, 1] < 0)]):
        raise ValueError(f"Line {bad[0]} of {path} should hold a mean and a variance.")
    returns, variances, _ = rows[np.lexsort(rows.T[1::-1])].T
    return returns, np.sqrt(variances)


def read_moments(path: Path, first_line_number: int) -> tuple[Floats, Floats]:
    """Return the mean returns and their covariance, from the OR-Library file whose header is at `first_line_number`."""
    lines, counts, rows = _read_number_rows(path, first_line_number)
    check_asset_count(rows[0, 0], path)
    if (n := int(rows[0, 0])) < 1:
        raise ValueError(f"Line {lines[0]} of {path} announces no assets.")
    if len(lines) <= n + n * (n - 1) // 2:
        raise ValueError(f"{path} announces {n:,} assets, but ends before the correlations of all their pairs.")
    returns, stds, _ = rows[1 : n + 1].T
    if len(bad := lines[1 : n + 1][(counts[1 : n + 1] != 2) | (stds < 0) | (stds >= 1e100)]):
        raise ValueError(f"Line {bad[0]} of {path} should hold an asset's mean and its standard deviation.")
    lines, pairs, listed_correlations = lines[n + 1 :], rows[n + 1 :, :2], rows[n + 1 :, 2]
    are_assets = ((pairs == pairs.round()) & (pairs >= 1) & (pairs <= n)).all(axis=1)
    if len(bad := lines[(counts[n + 1 :] != 3) | ~are_assets | (np.abs(listed_correlations) > 1)]):
        raise ValueError(f"Line {bad[0]} of {path} should hold two assets from 1 to {n} and their correlation.")
    i, j = np.sort(pairs, axis=1).astype(int).T - 1
    _, first_indices, inverse = np.unique(i * n + j, return_index=True, return_inverse=True)
    earlier = np.where(i == j, 1.0, listed_correlations[first_indices[inverse]])
    if len(bad := np.flatnonzero(np.abs(earlier - listed_correlations) > 1e-5)):
        k = bad[0]
        raise ValueError(
            f"Line {lines[k]} of {path} gives assets {pairs[k, 0]:g} and {pairs[k, 1]:g} a correlation of "
            f"{listed_correlations[k]:g}, but it is already {earlier[k]:g}."
        )
    correlations = np.where(np.eye(n), 1.0, np.nan)
    correlations[i, j] = correlations[j, i] = listed_correlations
    if len(missing := np.argwhere(np.isnan(correlations))):
        raise ValueError(f"{path} has no correlation for assets {missing[0, 0] + 1} and {missing[0, 1] + 1}.")
    return returns.copy(), correlations * np.outer(stds, stds)
