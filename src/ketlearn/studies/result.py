"""What `ketlearn.compare` and `ketlearn.forecast` return."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from ketlearn.report.html import render_report
from ketlearn.report.writer import write_findings
from ketlearn.studies.findings import Findings


@dataclass(frozen=True, repr=False)
class Result:
    """A verdict, its evidence and the fitted models. A notebook shows it as the report.

    Attributes
    ----------
    verdict : str
        The conclusion and its evidence, in plain words.
    summary : dict
        What `save` writes to summary.json. Its ``"outcome"`` is ``"quantum"``, ``"classical"``, ``"tie"``,
        ``"undecided"`` or ``"no_signal"``, and its ``"scores"`` gives every model's metrics.
    model : estimator
        The quantum model, fitted to all the training data.
    baselines : dict of str to estimator
        The classical models, fitted to the same data when first asked for.
    tables : dict of str to DataFrame
        What `save` writes as CSV files, such as ``"forecast.csv"``.
    findings : Findings
        All that the report is drawn from.
    input_paths : sequence of Path
        The files and directories that the study read. `save` never overwrites them.
    """

    findings: Findings
    input_paths: Sequence[Path] = ()

    @property
    def verdict(self) -> str:
        """The study's conclusion and its evidence, as paragraphs of text."""
        return "\n\n".join(filter(None, [self.findings.headline, *self.findings.verdict]))

    @property
    def summary(self) -> dict[str, Any]:
        """The study's outcome and scores, as `save` writes them to summary.json."""
        return self.findings.summary

    @property
    def model(self) -> Any:
        """The quantum model, fitted to all the training data."""
        return self.findings.model

    @cached_property
    def baselines(self) -> dict[str, Any]:
        """The classical models by name, fitted to the same data as `model` on first access."""
        return dict(self.findings.baselines())

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The output tables by file name, such as "forecast.csv", which `save` writes as CSV files."""
        return self.findings.tables

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write report.html, summary.json, model.ketlearn and any tables.

        Parameters
        ----------
        folder : path
            The output directory, which is created if missing. Files of the same names are replaced.

        Returns
        -------
        list of Path
            The files written.

        Raises
        ------
        ValueError
            If one of the files is an input of the study, or a link to one. Nothing is written then.
        """
        return write_findings(self.findings, Path(folder), self.input_paths)

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        """Return the report in a sandboxed iframe, which isolates its styles from the notebook."""
        page = escape(render_report(self.findings))
        return f'<iframe sandbox srcdoc="{page}" title="Report" style="width:100%;height:44rem;border:0"></iframe>'
