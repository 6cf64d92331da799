"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DataPath = Annotated[Path, typer.Argument(metavar="DATA", help="The data file.", show_default=False)]
OutputDirectory = Annotated[
    Path, typer.Option(file_okay=False, metavar="DIR", help="The directory to write the results into.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Seeds every random choice.")]
Target = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="The column to predict: its name, or a position such as 0, -1 or last."),
]
Task = Annotated[
    str | None, typer.Option(metavar="classification|regression", help="By default, inferred from the target.")
]
Ignore = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out. May be repeated.")]
Decimal = Annotated[str | None, typer.Option(metavar=".|,", help="The decimal mark, if the numbers are ambiguous.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet to read, if several hold tables.")]
Keep = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Keep a column that looks like a row number or an ID. May be repeated."),
]
Categorical = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN", help="Treat a column of numbers, such as postcodes, as categories. May be repeated."
    ),
]
DayFirst = Annotated[
    bool | None, typer.Option("--day-first/--month-first", help="How to read 01/02/2024, if the dates are ambiguous.")
]
BackendName = Annotated[
    str | None,
    typer.Option(
        "--backend",
        metavar="NAME",
        help="Where the chosen model runs: simulator; a device's simulated twin, such as fake_toronto; aer; "
        "or a real device of your IBM account, such as ibm_fez.",
    ),
]
Shots = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="For each circuit. By default chosen for a device, or exact on the simulator."
    ),
]
MaxShots = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Refuse a run that needs more. By default, ten million on a real device."),
]
MaxCost = Annotated[
    float | None,
    typer.Option(min=0, metavar="AMOUNT", help="The most to spend on a device. On IBM, give your rate with --price."),
]
DeviceTime = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="The budget, such as 90s or 10min. By default, ten minutes on IBM's free plan."),
]
Price = Annotated[
    list[str] | None,
    typer.Option(metavar="RATE", help="Your rate, such as 1.6/second, 0.001/shot or 0.3/circuit. May be repeated."),
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", help="Address of a Dask scheduler, such as tcp://host:8786, whose workers share the work."
    ),
]
