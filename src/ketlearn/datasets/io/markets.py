"""Expected returns and covariances of assets, from a table of prices or from an OR-Library file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ketlearn.arrays import Floats
from ketlearn.datasets.io.cell_parsing import as_numeric_table, flag_numeric_cells
from ketlearn.datasets.io.or_library import check_asset_count, find_header_line, read_moments
from ketlearn.datasets.io.tables import find_column, normalize_column_name, read_table
from ketlearn.datasets.time.date_parsing import parse_date_candidates
from ketlearn.validation import check_list

_MIN_PERIODS = 3
# The largest plausible return in one period. A misplaced decimal mark gives about 1000.
_MAX_RETURN = 500
_TIME_NAMES = frozenset({"date", "dates", "time", "datetime", "timestamp", "day", "week", "month", "year", "period"})
_PERIODS_PER_YEAR = {"year": 1, "month": 12, "week": 365.25 / 7}
_MAX_GAP_RATIO = 15
_OHLC_COLUMN_NAMES = frozenset({"open", "high", "low", "close"})


class Market(NamedTuple):
    """The assets available to a portfolio. Each return is a simple return over one period, the time between two prices.

    Attributes
    ----------
    names : list of str
    returns : ndarray of shape (n_assets,)
        The mean return of each asset.
    covariance : ndarray of shape (n_assets, n_assets)
    notes : list of str
        What was done to the file, in sentences.
    history : ndarray of shape (n_periods, n_assets), optional
        Each period's returns, oldest first. An OR-Library file has none.
    dates : list of str, optional
        When each period ends.
    periods_per_year : float, optional
        The number of periods in a year, if the dates determine it.

    Examples
    --------
    >>> Market.from_history(["A"], np.array([[0.1], [0.3]])).covariance
    array([[0.02]])
    """

    names: list[str]
    returns: Floats
    covariance: Floats
    notes: list[str]
    history: Floats | None = None
    dates: list[str] | None = None
    periods_per_year: float | None = None

    @classmethod
    def from_history(cls, names: list[str], history: Floats) -> Market:
        """Make a market from the sample means and covariances of past returns.

        With no more periods than assets, the sample covariance is singular and understates risk, so its correlations
        are shrunk towards their mean.

        Parameters
        ----------
        names : list of str
            The name of each asset.
        history : ndarray of shape (n_periods, n_assets)
            Each period's simple returns, oldest first.

        Returns
        -------
        Market
            It keeps the history.
        """
        covariance = np.atleast_2d(np.cov(history.T))
        if len(history) <= len(names):
            covariance = _shrink_correlations(covariance, history)
        return cls(names, history.mean(axis=0), covariance, [], history)


def _shrink_correlations(covariance: Floats, history: Floats) -> Floats:
    """Shrink the correlations in `covariance`, the sample covariance of `history`, towards their mean.

    The intensity is the correlations' estimated sampling variance over their squared distance from that mean, at most
    1. Variances do not change. scikit-learn's estimators shrink correlations towards 0 instead, which understates the
    risk that all assets share.
    """
    period_count, stds = len(history), np.sqrt(covariance.diagonal())
    is_pair = np.outer(stds > 0, stds > 0) & ~np.eye(len(stds), dtype=bool)
    if not is_pair.any():
        return covariance
    standardized = (history - history.mean(axis=0)) / np.where(stds > 0, stds, 1)
    product_means = (standardized.T @ standardized)[is_pair] / period_count
    product_mean_squares = (standardized.T**2 @ standardized**2)[is_pair] / period_count
    sampling_variance = np.sum(product_mean_squares - product_means**2) / period_count
    scales = np.outer(stds, stds)[is_pair]
    correlations = covariance[is_pair] / scales
    deviations = correlations - correlations.mean()
    squared_distance = deviations @ deviations
    intensity = sampling_variance / squared_distance if squared_distance > max(sampling_variance, 0) else 1.0
    shrunk_covariance = covariance.copy()
    shrunk_covariance[is_pair] -= intensity * deviations * scales
    return shrunk_covariance


def _is_time_column(column: pd.Series, is_first: bool) -> bool:
    """Return whether `column` holds times: it has a time-like name or date text, or `is_first` and counts the rows."""
    cells = column.dropna()
    is_named = normalize_column_name(column.name) in _TIME_NAMES
    if not pd.api.types.is_numeric_dtype(cells):
        return is_named or (
            _is_text_column(cells) and any(dates.notna().mean() > 0.5 for dates in parse_date_candidates(cells))
        )
    is_integer = not (cells % 1).any()
    if is_named:  # DAY and TIME are tickers too.
        return bool(is_integer or cells.is_monotonic_increasing or cells.is_monotonic_decreasing)
    return bool(is_first and is_integer and ((cells.diff()[1:].abs() == 1).all() or cells.min() > 1e7))


def _is_text_column(column: pd.Series) -> bool:
    """Return whether fewer than half of the cells of `column` are numbers."""
    return not pd.api.types.is_numeric_dtype(column) and flag_numeric_cells(column.dropna().astype(str)).mean() < 0.5


def _sort_time_candidates(cells: pd.Series) -> list[pd.Series]:
    """Return each valid parse of `cells` as times (day first, month first), sorted oldest first.

    Raise ValueError if a time is missing, invalid or repeated, or if the parses sort the rows differently.
    """
    if cells.isna().any():
        raise ValueError(f"Line {cells.index[cells.isna()][0]} has prices but no date in column {cells.name!r}.")
    candidates = parse_date_candidates(cells) or [cells]
    valid = [times for times in candidates if times.notna().all()]
    if not valid:
        line = min(candidates, key=lambda times: times.isna().sum()).isna().idxmax()
        raise ValueError(f"Line {line}, column {cells.name!r}: {cells[line]!r} is not a date like the rest.")
    if (repeats := valid[0].duplicated()).any():
        raise ValueError(
            f"Line {repeats.idxmax()} repeats a time in column {cells.name!r}. "
            "Give one row for each date, and one column for each asset."
        )
    ordered = [times for times in valid if times.is_monotonic_increasing or times.is_monotonic_decreasing]
    first, *others = (times.sort_values() for times in ordered or valid)
    if others and not first.index.equals(others[0].index):
        raise ValueError(f"Column {cells.name!r} could have the day or the month first. Write dates as 2024-01-31.")
    return [first, *others]


def _infer_calendar(candidates: list[pd.Series], name: str) -> tuple[pd.Series | None, float | None]:
    """Return each row's date as text and the number of periods per year, or None for either if it is undetermined.

    `candidates` are the possible parses of the time column `name`.
    """
    # With day and month swapped, some gaps are far longer than the median.
    if len(candidates) > 1 and not candidates[0].equals(candidates[1]):
        candidates = [times for times in candidates if times.diff().max() < _MAX_GAP_RATIO * times.diff().median()]
        if len(candidates) != 1:
            return None, None
    times = candidates[0]
    if times.dtype.kind == "M":
        years = (times.iloc[-1] - times.iloc[0]) / pd.Timedelta(days=365.25)
        return times.astype(str), (len(times) - 1) / years
    unit = _PERIODS_PER_YEAR.get(normalize_column_name(name))
    return None, unit if (times.diff().dropna() == 1).all() else None


def _build_market_from_prices(table: pd.DataFrame, path: Path) -> Market:
    """Return the `Market` of a `table` with one column of prices per asset. `path` is used in error messages."""
    # Of the columns of numbers, only the first, or one that is named as a time, can be anything but prices.
    ambiguous_columns = [
        name
        for k, (name, dtype) in enumerate(table.dtypes.items())
        if not k or dtype.kind != "f" or normalize_column_name(name) in _TIME_NAMES
    ]
    is_empty = dict(zip(table, table.isna().to_numpy().all(axis=0), strict=True))
    time_columns = [
        name
        for name in ambiguous_columns
        if not is_empty[name] and _is_time_column(table[name], name == table.columns[0])
    ]
    excluded_columns = [
        name
        for name in table
        if name not in time_columns and (is_empty[name] or (name in ambiguous_columns and _is_text_column(table[name])))
    ]
    notes = [f"Left out {', '.join(map(repr, excluded_columns))}, holding no prices."] if excluded_columns else []
    prices = table.drop(columns=time_columns + excluded_columns)
    if prices.empty:
        raise ValueError(f"{path} has no column of prices.")
    check_asset_count(prices.shape[1], path)
    if set(map(normalize_column_name, prices.columns)) >= _OHLC_COLUMN_NAMES:
        raise ValueError(
            f"{path} has the columns Open, High, Low and Close, which are prices of one asset. "
            "Give one column of closing prices for each asset."
        )
    prices = as_numeric_table(prices).dropna(how="all")
    candidates, time_column = [], ""
    if time_columns:  # Among several time columns, prefer dates to a row counter.
        time_column = max(
            time_columns, key=lambda name: time_columns[1:] and (table[name].nunique(), _is_text_column(table[name]))
        )
        candidates = _sort_time_candidates(table.loc[prices.index, time_column])
        prices = prices.loc[candidates[0].index]
    else:
        notes.append("There are no dates, so the first row is taken to be the oldest.")
    if len(invalid_indices := np.argwhere(prices.to_numpy() <= 0)):
        row, column = invalid_indices[0]
        raise ValueError(
            f"Line {prices.index[row]}, column {prices.columns[column]!r}: {prices.iat[row, column]:g} is not a price "
            "above 0. Give prices, not returns, and leave a missing one empty."
        )
    changes = prices.iloc[1:] / prices.to_numpy()[:-1] - 1
    if len(invalid_indices := np.argwhere(changes.to_numpy() > _MAX_RETURN)):
        row, column = invalid_indices[0]
        raise ValueError(
            f"Line {changes.index[row]}, column {prices.columns[column]!r}: the price jumps from "
            f"{prices.iat[row, column]:g} to {prices.iat[row + 1, column]:g}. Correct it or leave it empty."
        )
    returns = changes.dropna()
    if 2 * len(returns) < len(changes):
        name = prices.isna().sum().idxmax()
        raise ValueError(
            f"Most periods in {path} lack a price. Column {name!r} lacks the most, {prices[name].isna().sum():,}: "
            "fill it, or leave it out with --ignore."
        )
    if len(returns) < _MIN_PERIODS:
        raise ValueError(f"{path} gives {len(returns)} returns, and estimating risk takes at least {_MIN_PERIODS}.")
    if len(returns) < len(changes):
        notes.append(f"Left out {len(changes) - len(returns):,} of {len(changes):,} periods, which lack a price.")
    if len(returns) <= prices.shape[1]:
        notes.append(
            f"There are only {len(returns):,} returns for {prices.shape[1]:,} assets, so their correlations were "
            "shrunk towards the mean correlation."
        )
    dates, periods_per_year = _infer_calendar(candidates, time_column) if candidates else (None, None)
    return Market.from_history(list(prices.columns), returns.to_numpy())._replace(
        notes=notes, dates=None if dates is None else dates[returns.index].tolist(), periods_per_year=periods_per_year
    )


def read_market(
    path: str | os.PathLike[str], ignore: Sequence[str] = (), decimal: str | None = None, sheet: str | None = None
) -> Market:
    """Read an OR-Library portfolio file, or a table with a row for each date and a column of prices for each asset.

    Parameters
    ----------
    path : str or path
        The file. A table's rows are put in order of their dates.
    ignore : sequence of str, default=()
        Columns to leave out.
    decimal : {".", ","}, optional
        The decimal mark. It is needed only when the numbers themselves leave it open.
    sheet : str, optional
        A spreadsheet's sheet. It is needed only when several sheets hold tables.

    Returns
    -------
    Market
        The assets' names, mean returns and covariances, and for a table their history.
    """
    path, ignore = Path(path), check_list("ignore", ignore)
    if (first_line_number := find_header_line(path)) is None:
        table = read_table(path, (), decimal, sheet)
        return _build_market_from_prices(table.drop(columns=[find_column(table, name) for name in ignore]), path)
    if ignore or decimal or sheet:
        raise ValueError(f"--ignore, --decimal and --sheet apply to tables, and {path} is an OR-Library file.")
    returns, covariance = read_moments(path, first_line_number)
    return Market([f"asset {index + 1}" for index in range(len(returns))], returns, covariance, [])
