"""Forecasts as tables: from the data that a model was fitted to, or from a newer file."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ketlearn.backends import budgeted
from ketlearn.datasets.io.cell_parsing import normalize_name
from ketlearn.datasets.io.series import Data, Series, SeriesDataset, read_dataset
from ketlearn.reservoirs import Panel
from ketlearn.studies.number_formatting import format_count, format_list

_RESERVED_COLUMNS = ("date", "forecast", "prediction", "lower", "upper", "series")
_MAX_LISTED_IDS = 5


def format_ids(ids: list[str]) -> str:
    """Format the first `_MAX_LISTED_IDS` of `ids` as a list, followed by the count of any others."""
    items = [repr(series_id) for series_id in ids[:_MAX_LISTED_IDS]]
    if len(ids) > _MAX_LISTED_IDS:
        items.append(f"{len(ids) - _MAX_LISTED_IDS:,} more")
    return format_list(items)


def check_future_exogenous(dataset: SeriesDataset, horizon: int) -> None:
    """Raise ValueError unless each series of `dataset` has exogenous values for the `horizon` steps after its end."""
    for key, series in dataset.series.items():
        if series.known is None:
            continue
        future_count = len(series.known) - len(series.values)
        if future_count < horizon:
            missing_time = series.format_times(series.get_future_times(future_count + 1))[-1]
            exogenous_names = format_list([*map(repr, dataset.exogenous)])
            raise ValueError(
                f"Forecasting {format_count(horizon, 'step')} ahead needs {exogenous_names} at each, "
                f"and there is none for {missing_time}{'' if key is None else f' of {key!r}'}. Add rows with those "
                f"times and drivers, and leave {format_list([*map(repr, series.values)])} empty in them."
            )


def _forecast_series(model: Any, series: Series, coverage: float, start: int | None) -> pd.DataFrame:
    """Return the date, forecast and `coverage` prediction interval of each step that `model` forecasts after `series`.

    `start` is the offset of `series` from the training data in steps, or None to infer it from the values.
    """
    horizon, columns = model.horizon_, series.values.columns
    known = None if model.known_ is None else series.known
    forecasts = model.forecast(horizon, coverage, series.values, known, start)
    dates = np.tile(series.format_times(series.get_future_times(horizon)), len(columns))
    table = pd.DataFrame(
        {"date": dates, **{k: v.T.ravel() for k, v in zip(("forecast", "lower", "upper"), forecasts, strict=True)}}
    )
    return table if len(columns) == 1 else table.assign(series=np.repeat(columns, horizon))


def build_forecast_table(
    models: list[Any], dataset: SeriesDataset, coverage: float, starts: Mapping[Any, int | None] | None = None
) -> pd.DataFrame:
    """Return a table with a row for each forecast step of each series in `dataset`, from that series' model in
    `models`.

    `starts` maps each id to its series' offset from the training data. By default the offsets are 0.
    """
    tables = []
    for model, (key, series) in zip(models, dataset.series.items(), strict=True):
        rows = _forecast_series(model, series, coverage, 0 if starts is None else starts[key])
        tables.append(
            rows if key is None else rows.assign(**{"id" if dataset.id in _RESERVED_COLUMNS else str(dataset.id): key})
        )
    return pd.concat(tables, ignore_index=True)


def store_read_options(model: Any, series: Series, read_options: Mapping[str, Any], coverage: float) -> None:
    """Store `read_options`, `coverage` and the time grid of `series` on `model`, for `forecast_file` to reuse."""
    model.reading_, model.spacing_, model.coverage_ = dict(read_options), series.time_grid.spacing, coverage
    model.first_time_ = str(series.values.index[0]) if series.has_times else None


def _compute_start_offset(model: Any, series: Series) -> int | None:
    """Return the steps from the first training value of `model` to the first of `series`, or None without dates."""
    if getattr(model, "first_time_", None) is None or not series.has_times:
        return None
    return int(series.time_grid.steps[0]) - series.time_grid.find_step_index(model.first_time_)


@budgeted
def forecast_file(
    model: Any, data: Data, decimal: str | None = None, sheet: str | None = None, day_first: bool | None = None
) -> pd.DataFrame:
    """Forecast from the end of each series in `data` with the fitted `model`, a forecaster or a `Panel`.

    `decimal` and `day_first` override the stored options. Series that the model has not seen are skipped with a
    warning.
    """
    ids, forecasters = model if isinstance(model, Panel) else ([None], [model])
    first_forecaster, by_id = forecasters[0], dict(zip(map(normalize_name, ids), forecasters, strict=True))
    if not hasattr(first_forecaster, "feature_names_in_"):
        raise ValueError("This forecaster does not know its columns' names. Fit it on a DataFrame.")
    user_options = {"day_first": day_first, "decimal": decimal}
    read_options: dict[str, Any] = {"missing": "previous"} | getattr(first_forecaster, "reading_", {})
    read_options |= {name: value for name, value in user_options.items() if value is not None}
    names, spacing = list(first_forecaster.feature_names_in_), getattr(first_forecaster, "spacing_", None)
    driver_means = {
        key: forecaster.known_[: len(forecaster.series_)].mean(axis=0)
        for key, forecaster in by_id.items()
        if forecaster.known_ is not None
    }
    dataset = read_dataset(data, names, sheet=sheet, spacing=spacing, driver_means=driver_means, **read_options)
    usable = {key: series for key, series in dataset.series.items() if normalize_name(key) in by_id}
    skipped_ids = [key for key in dataset.series if key not in usable] + dataset.unusable
    if skipped_ids:
        message = (
            f"There is no forecast for {format_ids(skipped_ids)}: the model has not seen it, or it has too few values."
        )
        if not usable:
            raise ValueError(f"{message} The model knows {format_ids(list(map(str, ids)))}.")
        warnings.warn(message, stacklevel=2)
    models = [by_id[normalize_name(key)] for key in usable]
    for forecaster, series in zip(models, usable.values(), strict=True):
        fitted_spacing = getattr(forecaster, "spacing_", series.time_grid.spacing)
        if fitted_spacing != series.time_grid.spacing:
            raise ValueError(
                f"The model was fitted on steps of {fitted_spacing}, but the new rows show steps of "
                f"{series.time_grid.spacing}."
            )
    renamed = {key: series._replace(values=series.values.set_axis(names, axis=1)) for key, series in usable.items()}
    dataset = dataset._replace(series=renamed)
    check_future_exogenous(dataset, first_forecaster.horizon_)
    starts = {
        key: _compute_start_offset(forecaster, renamed[key]) for forecaster, key in zip(models, renamed, strict=True)
    }
    table = build_forecast_table(models, dataset, getattr(first_forecaster, "coverage_", 0.9), starts)
    table.insert(0, "prediction", table.pop("forecast"))
    return table
