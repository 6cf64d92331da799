"""Print results to standard output, and progress, warnings and errors to standard error."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Column, Table

from ketlearn.progress import show_progress as progress
lazy from ketlearn.report.input_protection import check_inputs_preserved, collect_input_paths
lazy from ketlearn.report.text import format_cells
lazy from ketlearn.report.writer import write_findings
lazy from ketlearn.runtime.cluster import on_cluster
lazy from ketlearn.studies.findings import Findings

__all__ = ["print_error", "progress", "run_study_and_write_report"]


def _strip_control_characters(text: str) -> str:
    """Replace each control character but newline in `text` by a space, so that a file cannot control the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def print_error(message: str) -> None:
    """Print `message` to standard error, without control characters."""
    print(_strip_control_characters(message), file=sys.stderr)


def _check_writable(output_directory: Path, output_names: Sequence[str]) -> None:
    """Raise ValueError unless the files `output_names` can be created in `output_directory`."""
    absolute_path = output_directory.absolute()
    existing = next(path for path in (absolute_path, *absolute_path.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"Cannot write into {output_directory}: {existing} is not a writable directory.")
    for name in output_names:
        if (output_directory / name).is_dir():
            raise ValueError(f"Cannot write {output_directory / name}: it is a directory.")


def run_study_and_write_report(
    study: Callable[[], Findings],
    output_directory: Path,
    scheduler: str | None = None,
    *,
    inputs: Sequence[Any],
    output_names: Sequence[str],
) -> None:
    """Run `study`, on the cluster at `scheduler` if there is one; then write its files and print its verdict.

    `inputs` holds the paths that the study reads and its backend, and `output_names` the files that it writes into
    `output_directory` besides report.html and summary.json. Both are checked before the study starts.
    """
    input_paths = collect_input_paths(*inputs)
    output_names = ["report.html", "summary.json", *output_names]
    check_inputs_preserved(output_directory, output_names, input_paths)
    _check_writable(output_directory, output_names)
    with on_cluster(scheduler):
        findings = study()
    written_paths = write_findings(findings, output_directory, input_paths)

    is_piped = not sys.stdout.isatty()
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=is_piped, width=160 if is_piped else None)
    if findings.sections and (first_table := findings.sections[0].table) is not None:
        table = Table(
            *(Column(_strip_control_characters(str(name)), overflow="fold") for name in first_table),
            box=box.SIMPLE_HEAD,
        )
        for row in format_cells(first_table):
            table.add_row(*map(_strip_control_characters, row))
        console.print(table, soft_wrap=False)
    for paragraph in filter(
        None, [findings.headline, *findings.verdict, f"Wrote {', '.join(map(str, written_paths))}"]
    ):
        console.print(_strip_control_characters(paragraph), end="\n\n")
