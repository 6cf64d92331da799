from functools import partial
from typing import Annotated

import typer

from ketlearn.cli.options import (
    BackendName,
    DataPath,
    DayFirst,
    Decimal,
    DeviceTime,
    MaxCost,
    MaxShots,
    OutputDirectory,
    Price,
    Scheduler,
    Seed,
    Sheet,
    Shots,
)
from ketlearn.cli.terminal import progress, run_study_and_write_report
lazy from ketlearn.backends.model_api import open_backend
lazy from ketlearn.studies.series import forecasting


def run_forecast_command(
    data: DataPath,
    column: Annotated[list[str], typer.Option(metavar="NAME", help="The series to forecast. May be repeated.")],
    horizon: Annotated[int, typer.Option(min=1, metavar="H", help="How many steps ahead.")],
    out: OutputDirectory,
    id: Annotated[
        str | None, typer.Option("--id", metavar="COLUMN", help="The column that names each row's series.")
    ] = None,
    known: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A driver that is known ahead, such as a price. May be repeated."),
    ] = None,
    date: Annotated[str | None, typer.Option(metavar="NAME", help="The column of dates. By default, found.")] = None,
    season: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Steps in a cycle; 1 for none. By default, the calendar's.")
    ] = None,
    coverage: Annotated[float, typer.Option(min=0, max=1, metavar="P", help="Of the intervals.")] = 0.9,
    day_first: DayFirst = None,
    average_duplicates: Annotated[
        bool, typer.Option("--average-duplicates", help="Average rows that share a date and disagree.")
    ] = False,
    missing: Annotated[
        str, typer.Option(metavar="previous|zero", help="What a missing row or value stands for.", show_default=False)
    ] = "auto",
    ignore_dates: Annotated[bool, typer.Option("--ignore-dates", help="Take the rows as the steps, in order.")] = False,
    decimal: Decimal = None,
    sheet: Sheet = None,
    backend: BackendName = None,
    shots: Shots = None,
    max_shots: MaxShots = None,
    max_cost: MaxCost = None,
    device_time: DeviceTime = None,
    price: Price = None,
    scheduler: Scheduler = None,
    seed: Seed = 0,
) -> None:
    """Forecast a dated series with a quantum reservoir, back-tested beside classical models.

    Writes forecast.csv, classical_forecast.csv, model.ketlearn, report.html and summary.json.
    """
    study = partial(
        forecasting.forecast,
        data,
        column,
        horizon,
        id=id,
        known=known or (),
        backend=open_backend(backend, shots, max_shots, seed, max_cost, price or ()),
        date=date,
        season=season,
        coverage=coverage,
        day_first=day_first,
        average_duplicates=average_duplicates,
        missing=missing,
        ignore_dates=ignore_dates,
        decimal=decimal,
        sheet=sheet,
        price=price or (),
        device_time=device_time,
        random_state=seed,
        progress=progress,
    )
    inputs = [data, study.keywords["backend"]]
    output_names = ["model.ketlearn", "forecast.csv", "classical_forecast.csv"]
    run_study_and_write_report(lambda: study().findings, out, scheduler, inputs=inputs, output_names=output_names)
