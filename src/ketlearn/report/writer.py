"""Write a study's files into a directory."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from ketlearn.files import open_atomic_writer
from ketlearn.persistence import save
from ketlearn.report.html import render_report
from ketlearn.report.input_protection import check_inputs_preserved
from ketlearn.report.text import to_csv, to_json

if TYPE_CHECKING:
    from ketlearn.studies.findings import Findings


def write_findings(findings: Findings, output_directory: Path, input_paths: Sequence[Path] = ()) -> list[Path]:
    """Write the report, summary, tables and model of `findings` into `output_directory`, and return their paths.

    Every new file is complete before any existing one is replaced.

    If a file would replace one of `input_paths`, raise ValueError and write nothing.
    """
    texts = {"report.html": render_report(findings), "summary.json": to_json(findings.summary)}
    texts |= {name: to_csv(table) for name, table in findings.tables.items()} | findings.files
    model_names = ["model.ketlearn"] if findings.model is not None and findings.saves_model else []
    check_inputs_preserved(output_directory, [*texts, *model_names], input_paths)
    output_directory.mkdir(parents=True, exist_ok=True)
    written_paths = [output_directory / name for name in texts]
    with ExitStack() as open_files:
        for path in written_paths:
            file = open_files.enter_context(open_atomic_writer(path))
            file.write(texts[path.name].encode())
            file.flush()
        if model_names:
            written_paths.insert(0, output_directory / "model.ketlearn")
            save(findings.model, written_paths[0])
    return written_paths
