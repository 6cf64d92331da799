from pathlib import Path
from typing import Annotated

import typer

from ketlearn.cli.options import OutputDirectory, Seed
from ketlearn.cli.terminal import progress, run_study_and_write_report
lazy from ketlearn.studies import reproductions


def run_reproduce_command(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Leave out to list the studies.")] = None,
    out: OutputDirectory = Path("ketlearn-reproduction"),
    data: Annotated[Path | None, typer.Option(exists=True, help="A file or directory, if the study reads one.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Use small sizes, to finish in seconds.")] = False,
    seed: Seed = 0,
) -> None:
    """Compute a published result again, beside the printed values."""
    if name is None:
        if data is not None or quick:
            raise ValueError("--data and --quick need the NAME of a study. Run `ketlearn reproduce` to list the names.")
        for study_name, description in reproductions.list_reproductions().items():
            print(f"{study_name:26} {description}")
        return
    request = reproductions.ReproductionRequest(seed, progress, quick, data)
    output_names = reproductions.TABLE_NAMES_OF_DATA_STUDIES.get(name, ())
    run_study_and_write_report(
        lambda: reproductions.reproduce_study(name, request), out, inputs=[data], output_names=output_names
    )
