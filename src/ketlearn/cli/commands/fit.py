from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ketlearn.cli.options import (
    BackendName,
    Categorical,
    DataPath,
    Decimal,
    DeviceTime,
    Ignore,
    Keep,
    MaxCost,
    MaxShots,
    OutputDirectory,
    Price,
    Scheduler,
    Seed,
    Sheet,
    Shots,
    Target,
    Task,
)
from ketlearn.cli.terminal import run_study_and_write_report
lazy from ketlearn.backends.model_api import open_backend
lazy from ketlearn.studies.compare import compare


def run_fit_command(
    data: DataPath,
    out: OutputDirectory,
    target: Target = None,
    task: Task = None,
    model: Annotated[str, typer.Option(metavar="kernel|qnn", help="The kind of quantum model for a table.")] = "kernel",
    metric: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="What models are tuned and judged on: accuracy, balanced_accuracy, roc_auc, average_precision or f1; "
            "r2, log_r2, rmse or mae. By default, chosen from the target.",
        ),
    ] = "auto",
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Test on subjects, named here, that training never saw.")
    ] = None,
    time: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Test on rows that come later, by this column, than training. May be repeated.",
        ),
    ] = None,
    test: Annotated[Path | None, typer.Option(metavar="FILE", help="Test on this table in place of folds.")] = None,
    smiles: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Learn from the molecules in this column, as graphs.")
    ] = None,
    circuit: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Your own feature map, in OpenQASM 3 or QPY, with one parameter for each column."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="T", help="The error allowed in simulated values, such as 0.01. By default, none."),
    ] = None,
    ignore: Ignore = None,
    keep: Keep = None,
    categorical: Categorical = None,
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
    """Train a quantum model and compare it with classical ones.

    DATA is a table (CSV, TSV, Excel, Parquet or Feather), a UCR sequence file (.ts, or .tsv with no --target) or
    a TU graph directory. Writes model.ketlearn, report.html and summary.json.
    """
    study = partial(
        compare,
        data,
        target,
        metric=metric,
        group=group,
        time=time,
        test=test,
        backend=open_backend(backend, shots, max_shots, seed, max_cost, price or ()),
        circuit=circuit,
        tolerance=tolerance,
        task=task,
        model=model,
        ignore=ignore or (),
        keep=keep or (),
        categorical=categorical or (),
        smiles=smiles,
        price=price or (),
        device_time=device_time,
        decimal=decimal,
        sheet=sheet,
        verbose=True,
        random_state=seed,
    )
    inputs = [data, test, circuit, study.keywords["backend"]]
    output_names = ["model.ketlearn"]
    run_study_and_write_report(lambda: study().findings, out, scheduler, inputs=inputs, output_names=output_names)
