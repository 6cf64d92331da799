"""What `ketlearn.compare_models` returns: its tables, as DataFrames, a report and LaTeX."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ketlearn.plotting.models import plot_intervals
from ketlearn.plotting.style import Figure
from ketlearn.report.latex import escape_latex, format_tabular
from ketlearn.report.writer import write_findings
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.number_formatting import format_count, format_list
from ketlearn.studies.ranking.statistics import compute_critical_difference
from ketlearn.studies.result import Result
from ketlearn.studies.verdict import METRICS, Metric


def _format_estimate(metric: Metric, score: float, margin: float) -> str:
    """Format `score` and its `margin`, which is omitted if it is infinite."""
    if math.isnan(score):
        return "undefined"
    margin_text = f" \u00b1 {metric.format_difference(margin)}" if math.isfinite(margin) else ""
    return metric.format_score(score) + margin_text


def _draw_scores(estimates: pd.DataFrame, metric: Metric, figure: Figure) -> None:
    """Plot the rows of `estimates` that have a score, with the best highlighted and intervals in the metric's range."""
    low, high = sorted([metric.worst, metric.perfect])
    intervals = {
        name: (score, max(score - margin, low), min(score + margin, high))
        for name, score, margin in estimates.dropna()[["model", "score", "margin"]].to_numpy()
    }
    plot_intervals(figure.subplots(), intervals, next(iter(intervals)), metric)


@dataclass(frozen=True, repr=False, eq=False)
class ModelComparison:
    """The scores, paired differences and ranks of several models. A notebook shows it as a report with plots.

    Attributes
    ----------
    scores : DataFrame
        A row for each fit, with the columns dataset, model, repeat, fold, score and fit_seconds. A failure has NaN.
    estimates : DataFrame
        A row for each data set and model, with the metric, the score over all test rows, its 95% margin and its rank.
    differences : DataFrame
        A row for each data set and pair of models. ``difference`` is positive if ``model`` is better than
        ``other_model``, and ``outcome`` is "better", "worse" or "tie". All the intervals, from ``low`` to ``high``,
        hold together with 95% confidence.
    failures : DataFrame
        A row for each data set and model that failed on it, with the error message.
    split_methods : dict of str to str
        The test rows of each data set, in words.
    ranks : Series
        Each model's mean rank across the data sets, best first.
    summary : dict
        What `save` writes to summary.json.
    verdict : str
        The conclusion, in words.
    """

    scores: pd.DataFrame
    estimates: pd.DataFrame
    differences: pd.DataFrame
    failures: pd.DataFrame
    split_methods: Mapping[str, str]

    @property
    def ranks(self) -> pd.Series:
        return self.estimates.groupby("model", sort=False)["rank"].mean().sort_values(kind="stable")

    @property
    def verdict(self) -> str:
        return "\n".join(self._list_conclusions())

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "mean_ranks": self.ranks.to_dict(),
            "critical_difference": self._compute_critical_difference(),
            "estimates": self.estimates.to_dict("records"),
            "differences": self.differences.to_dict("records"),
            "failures": self.failures.to_dict("records"),
            "splits": dict(self.split_methods),
        }

    def _compute_critical_difference(self) -> float:
        """Return the smallest significant difference of mean ranks."""
        return compute_critical_difference(len(self.ranks), len(self.split_methods))

    def _get_ranked_estimates(self, dataset: str) -> tuple[pd.DataFrame, Metric]:
        """Return the rows of `estimates` for `dataset`, best first, and their metric."""
        rows = self.estimates[self.estimates["dataset"] == dataset].sort_values("rank", kind="stable")
        return rows, METRICS[rows["metric"].iloc[0]]

    def _list_leading_models(self, dataset: str) -> list[str]:
        """Return the best model on `dataset`, followed by those that are not significantly worse than it."""
        names = self._get_ranked_estimates(dataset)[0].dropna(subset="score")["model"].tolist()
        ties = self.differences[(self.differences["dataset"] == dataset) & (self.differences["outcome"] == "tie")]
        tied_pairs = {frozenset(pair) for pair in ties[["model", "other_model"]].to_numpy()}
        return names[:1] + [name for name in names[1:] if frozenset((names[0], name)) in tied_pairs]

    def _format_estimates(self, dataset: str) -> dict[str, str]:
        """Return each model's score and margin on `dataset` as text, or "failed", best first."""
        rows, metric = self._get_ranked_estimates(dataset)
        failed_models = set(self.failures["model"][self.failures["dataset"] == dataset])
        return {
            name: "failed" if name in failed_models else _format_estimate(metric, score, margin)
            for name, score, margin in rows[["model", "score", "margin"]].to_numpy()
        }

    def _describe_dataset(self, dataset: str) -> str:
        """Return a sentence on the best model on `dataset`, and on the models that tie with it."""
        if not (leading_models := self._list_leading_models(dataset)):
            return f"On {dataset}, no model has a score."
        best, *tied_models = leading_models
        rows, metric = self._get_ranked_estimates(dataset)
        sentence = f"On {dataset}, {best} scores best ({metric.label} {self._format_estimates(dataset)[best]})"
        if tied_models:
            return f"{sentence}, but is not significantly better than {format_list(tied_models, 'or')}."
        return f"{sentence}, and significantly so." if rows["score"].count() > 1 else f"{sentence}."

    def _list_conclusions(self) -> list[str]:
        """Return a sentence for each data set, for the mean ranks, and for each failure."""
        sentences = [self._describe_dataset(dataset) for dataset in self.split_methods]
        if len(self.split_methods) > 1 and len(self.ranks) > 1:
            ranks = format_list([f"{name} {rank:.2f}" for name, rank in self.ranks.items()])
            threshold = self._compute_critical_difference()
            sentences.append(f"The mean ranks are {ranks}. A difference above {threshold:.2f} is significant.")
        return sentences + [f"{name} failed on {dataset}. {error}" for dataset, name, error in self.failures.to_numpy()]

    def _build_dataset_section(self, dataset: str) -> Section:
        """Return the report section with the plot and the table of the scores on `dataset`."""
        rows, metric = self._get_ranked_estimates(dataset)
        cells = self._format_estimates(dataset)
        table = pd.DataFrame({"model": list(cells), metric.label: list(cells.values()), "rank": rows["rank"].tolist()})
        text = f"Every model was tested on {self.split_methods[dataset]}. Each interval is for one score, at 95%."
        draw = partial(_draw_scores, rows, metric) if rows["score"].count() else None
        return Section(dataset, [text], table, draw, (7.0, 0.8 + 0.3 * len(rows)))

    def _build_findings(self) -> Findings:
        """Return the report and the files that `save` writes."""
        method = (
            "A positive difference favours the first model. The intervals are paired and have the Bonferroni "
            "correction, so all of them hold together with 95% confidence."
        )
        tables = {name: getattr(self, name) for name in ("scores", "estimates", "differences")}
        return Findings(
            title=f"{format_count(len(self.ranks), 'model')} on {format_count(len(self.split_methods), 'data set')}",
            verdict=self._list_conclusions(),
            sections=[self._build_dataset_section(dataset) for dataset in self.split_methods],
            appendix=[Section("Paired differences", [method], self.differences)] if len(self.differences) else [],
            summary=self.summary,
            tables={f"{name}.csv": table for name, table in tables.items()},
            files={"table.tex": self.to_latex()},
        )

    def to_latex(self) -> str:
        """Format the scores as a table with a row for each model and a column for each data set.

        Bold marks the best score on a data set, and those that are not significantly worse.

        Returns
        -------
        str
            A ``tabular`` environment, which needs the LaTeX package ``booktabs``.
        """
        header_rows = [["Model"], [""]]
        rows = {name: [escape_latex(name)] for name in self.ranks.index.tolist()}
        for dataset in self.split_methods:
            header_rows[0].append(escape_latex(dataset))
            header_rows[1].append(escape_latex(self._get_ranked_estimates(dataset)[1].label))
            leading_models = self._list_leading_models(dataset)
            for name, text in self._format_estimates(dataset).items():
                cell = escape_latex(text).replace("\u00b1", r"$\pm$").replace("-", "$-$")
                rows[name].append(rf"\textbf{{{cell}}}" if name in leading_models else cell)
        body_rows = [[*row, f"{self.ranks[name]:.2f}"] for name, row in rows.items()]
        return format_tabular([[*header_rows[0], "Mean rank"], [*header_rows[1], ""]], body_rows)

    def save(self, output_directory: str | os.PathLike[str]) -> list[Path]:
        """Write report.html, summary.json, table.tex, scores.csv, estimates.csv and differences.csv.

        Parameters
        ----------
        output_directory : path
            It is created if missing. Files of the same names are replaced.

        Returns
        -------
        list of Path
            The files written.
        """
        return write_findings(self._build_findings(), Path(output_directory))

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        """Return the report for a notebook."""
        return Result(self._build_findings())._repr_html_()
