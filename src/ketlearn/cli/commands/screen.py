from ketlearn.cli.options import (
    Categorical,
    DataPath,
    Decimal,
    Ignore,
    Keep,
    OutputDirectory,
    Scheduler,
    Seed,
    Sheet,
    Target,
    Task,
)
from ketlearn.cli.terminal import progress, run_study_and_write_report
lazy from ketlearn.studies.tables.data import TableRequest
lazy from ketlearn.studies.tables.screen_table import screen_table


def run_screen_command(
    data: DataPath,
    out: OutputDirectory,
    target: Target = None,
    task: Task = None,
    ignore: Ignore = None,
    keep: Keep = None,
    categorical: Categorical = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    scheduler: Scheduler = None,
    seed: Seed = 0,
) -> None:
    """Rank dozens of feature maps on a table, without training.

    Says which to try, the shots it would need, and whether any advantage is plausible. Writes report.html,
    summary.json and maps.csv.
    """
    request = TableRequest(data, target, task, ignore or (), decimal, sheet, keep or (), categorical=categorical or ())
    run_study_and_write_report(
        lambda: screen_table(request.read_data(), seed, progress),
        out,
        scheduler,
        inputs=[data],
        output_names=["maps.csv"],
    )
