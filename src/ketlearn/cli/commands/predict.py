import io
import os
import sys
from pathlib import Path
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
    Price,
    Seed,
    Sheet,
    Shots,
)
from ketlearn.cli.terminal import print_error
lazy from ketlearn.persistence import load
lazy from ketlearn.report.text import to_aligned_csv
lazy from ketlearn.studies.dispatch import attach_named_backend, predict_file


def _check_standard_output(input_paths: list[Path]) -> None:
    """Raise ValueError if the shell redirected standard output into one of `input_paths`."""
    try:
        output_status = os.fstat(sys.stdout.fileno())
    except io.UnsupportedOperation:  # An in-memory stream has no file descriptor.
        return
    for path in input_paths:
        if path.is_file() and os.path.samestat(path.stat(), output_status):
            raise ValueError(f"Standard output is redirected into the input {path}. Redirect it into another file.")


def run_predict_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model, or the directory that `fit` wrote.")],
    data: DataPath,
    id_columns: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="COLUMN", help="Copy a column of a table to the output. May be repeated."),
    ] = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    day_first: DayFirst = None,
    backend: BackendName = None,
    shots: Shots = None,
    max_shots: MaxShots = None,
    max_cost: MaxCost = None,
    device_time: DeviceTime = None,
    price: Price = None,
    seed: Seed = 0,
) -> None:
    """Print a saved model's predictions as CSV.

    There is a header, then a row for each input row, prediction first. Columns are matched by name.
    If the data has labels, the scores go to standard error. A model that was fitted on a real device needs --backend.
    """
    model_path = model / "model.ketlearn" if model.is_dir() else model
    _check_standard_output([model_path, data])
    loaded_model = load(model_path)
    attached_model = attach_named_backend(
        loaded_model, backend, shots, max_shots, seed, device_time, max_cost, price or ()
    )
    predictions = predict_file(attached_model, data, decimal, sheet, day_first, print_error, id_columns or ())
    sys.stdout.buffer.write(to_aligned_csv(predictions).encode())
