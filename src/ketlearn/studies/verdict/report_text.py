"""Format a comparison as sentences and report sections."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix

from ketlearn.datasets.targets import CLASSIFICATION, REGRESSION
from ketlearn.plotting.models import plot_confusion, plot_intervals, plot_residuals
from ketlearn.studies.findings import Section
from ketlearn.studies.number_formatting import format_count
from ketlearn.studies.verdict.comparison import QUANTUM, Comparison
from ketlearn.studies.verdict.metrics import METRICS

_CONCLUSIONS = {
    "quantum": "It is the best model tried. That is no quantum advantage yet: an ordinary computer simulated it.",
    "classical": "The classical model wins, so there is no quantum advantage here.",
    "tie": "The quantum model works here, but it only matches a classical one: there is no quantum advantage.",
    "no_signal": "No model finds a signal, so there is no quantum advantage here.",
}
_NEGLIGIBLE_WIN_CONCLUSION = "The quantum model is ahead by too little to matter: there is no quantum advantage."
_SECONDARY_METRIC_NAMES = {CLASSIFICATION: ("accuracy", "balanced_accuracy", "roc_auc"), REGRESSION: ("r2", "mae")}


@dataclass(frozen=True)
class Verdict:
    """The report text, tables and plots of one comparison."""

    comparison: Comparison
    labels: Mapping[str, str]
    """Each model's display name, without an article."""
    unit: str = "row"
    """What was held out: a "row", "sequence", "graph" or "forecast"."""

    def _format_model_score(self, name: str) -> str:
        """Format the score of model `name`."""
        return self.comparison.metric.format_score(self.comparison.values[name])

    def _format_interval(self, name: str) -> str:
        """Format the 95% interval of the score of model `name`, or return "unknown" if its margin is infinite."""
        if np.isinf(self.comparison.estimate_score(name).margin):
            return "unknown"
        return " to ".join(map(self.comparison.metric.format_score, self.comparison.compute_score_interval(name)))

    def _format_improvement(self, baseline: str) -> str:
        """Format the quantum model's signed improvement over `baseline`, with its margin if that is finite."""
        metric, quantum_score = self.comparison.metric, self.comparison.values[QUANTUM]
        value, margin = self.comparison.estimate_improvement(baseline)
        if value == margin == 0:
            return "0"
        if metric.sign < 0 and 0 < quantum_score < np.inf:
            # Round to the fourth significant digit of the error, since the displayed errors have only three.
            step = 10.0 ** (math.floor(math.log10(quantum_score)) - 3)
            value = float(np.round(value / step)) * step + 0.0
            margin = max(margin, step)
        sign = "+" if value >= 0 else ""
        if np.isinf(margin):
            return sign + metric.format_difference(value, " points")
        return f"{sign}{metric.format_difference(value)} \u00b1 {metric.format_difference(margin, ' points')}"

    @property
    def headline(self) -> str:
        """The recommendation, in one sentence."""
        comparison, metric = self.comparison, self.comparison.metric
        reference, trivial = comparison.reference_baseline, comparison.trivial_baseline
        quantum_label, reference_label = self.labels[QUANTUM], self.labels[reference]

        def format_pair(first: str, second: str) -> str:
            first_score, second_score = self._format_model_score(first), self._format_model_score(second)
            direction = ", lower is better" if metric.sign < 0 else ""
            return f"({metric.label} {first_score} against {second_score}{direction})"

        match comparison.outcome:
            case "quantum":
                scores = format_pair(QUANTUM, comparison.select_best_model())
                return f"The quantum model is worth pursuing: it beats every classical one {scores}."
            case "classical":
                scores = format_pair(reference, QUANTUM)
                return f"Use a classical model: the {reference_label} beats the {quantum_label} {scores}."
            case "tie":
                scores = format_pair(QUANTUM, reference)
                return f"Stay classical: the {quantum_label} has no clear gain over the {reference_label} {scores}."
            case "undecided":
                test_size = format_count(len(comparison.truth), self.unit)
                return (
                    f"Collect more data before you choose: with {test_size} to test on, there is too little to tell "
                    "the models apart."
                )
        best = comparison.best_nontrivial_model
        return (
            f"Do not rely on any of these models: even the best, the {self.labels[best]}, does not clearly beat the "
            f"{self.labels[trivial]} {format_pair(best, trivial)}."
        )

    def describe_difference(self, baseline: str, role: str = "") -> str:
        """Return a sentence that compares the quantum model with `baseline`, which the phrase `role` introduces."""
        baseline_text = (
            f"{role}{', ' if role else ''}the {self.labels[baseline]} ({self._format_model_score(baseline)})"
        )
        if np.isinf(self.comparison.estimate_improvement(baseline).margin):
            return f"The test is too short to set it against {baseline_text}."
        openings = {"tie": "It cannot be told apart from", "better": "It beats", "worse": "It loses to"}
        if self.comparison.outcome in ("undecided", "no_signal"):  # No model is declared the winner.
            openings |= {"better": "It scores better than", "worse": "It scores worse than"}
        opening = openings[self.comparison.compare_to_baseline(baseline)]
        return f"{opening} {baseline_text}: its lead is {self._format_improvement(baseline)}."

    def _describe_conclusion(self) -> str:
        """Return the last sentence of the evidence. An undecided outcome names the pair of models that caused it."""
        comparison = self.comparison
        reference, trivial = comparison.reference_baseline, comparison.trivial_baseline
        if comparison.outcome == "tie" and comparison.compare_to_baseline(reference) == "better":
            return _NEGLIGIBLE_WIN_CONCLUSION
        if comparison.outcome != "undecided":
            return _CONCLUSIONS[comparison.outcome]
        if any(comparison.compare_to_baseline(trivial, name) == "better" for name in comparison.predictions):
            question = f"it differs from the {self.labels[reference]}"
        else:
            question = f"any model beats the {self.labels[trivial]}"
        return f"There is too little data to tell whether {question}, so no quantum advantage is shown."

    def describe_evidence(self, *extra_sentences: str) -> str:
        """Return the paragraph that supports the headline, with `extra_sentences` before its conclusion."""
        comparison, metric = self.comparison, self.comparison.metric
        best, reference, interval = (
            comparison.select_best_model(),
            comparison.reference_baseline,
            self._format_interval(QUANTUM),
        )
        interval_text = "" if interval == "unknown" else f" (95% interval: {interval})"
        sentences = [
            f"On {format_count(len(comparison.truth), f'held-out {self.unit}')}, the {self.labels[QUANTUM]}'s "
            f"{metric.label} is {self._format_model_score(QUANTUM)}{interval_text}.",
            self.describe_difference(best, "the best classical model"),
            self.describe_difference(reference) if reference != best else "",
            *extra_sentences,
            self._describe_conclusion(),
        ]
        return " ".join(filter(None, sentences))

    def to_summary(self, *extra_sentences: str) -> dict[str, Any]:
        """Return the entries of summary.json that every study shares, with `extra_sentences` added to the verdict."""
        verdict = f"{self.headline} {self.describe_evidence(*extra_sentences)}"
        return {**self.comparison.to_summary(), "headline": self.headline, "verdict": verdict}

    def build_scores_table(self) -> pd.DataFrame:
        """Return a table with a row for each model: its score, interval, the quantum lead and the secondary metrics."""
        comparison, metric = self.comparison, self.comparison.metric
        names = [QUANTUM, *comparison.baselines]
        secondary_metrics = [METRICS[key] for key in _SECONDARY_METRIC_NAMES.get(metric.task, ()) if key != metric.name]
        return pd.DataFrame(
            {
                "model": [self.labels[name] for name in names],
                metric.label: [self._format_model_score(name) for name in names],
                "95% interval": [self._format_interval(name) for name in names],
                "quantum lead": ["", *map(self._format_improvement, comparison.baselines)],
                **{
                    other.label: [other.format_score(comparison.scores[name][other.name]) for name in names]
                    for other in secondary_metrics
                },
            }
        )

    def build_scores_section(self, method: str) -> Section:
        """Return the report section that plots and tabulates the scores. `method` describes how data was held out."""
        comparison, names = self.comparison, [QUANTUM, *self.comparison.baselines]
        if comparison.outcome not in ("no_signal", "undecided"):
            # The trivial baseline's score would compress the others on the axis.
            names.remove(comparison.trivial_baseline)
        scores = {
            self.labels[name]: (comparison.values[name], *comparison.compute_score_interval(name)) for name in names
        }
        text = f"{method} Intervals allow for luck in both the training and the test data."

        def draw_intervals(figure: Any) -> None:
            plot_intervals(figure.subplots(), scores, self.labels[QUANTUM], comparison.metric)

        return Section("Scores", [text], self.build_scores_table(), draw_intervals, (7.0, 0.8 + 0.3 * len(names)))

    def build_errors_section(self, target: str) -> Section:
        """Return the report section with the quantum model's confusion matrix or residuals for the column `target`."""
        truth, classes = self.comparison.truth, self.comparison.classes
        predicted = self.comparison.predictions[QUANTUM].values
        text = [f"The {self.labels[QUANTUM]}'s predictions of {target}, on held-out {self.unit}s."]
        if classes is None:
            return Section("Residuals", text, draw=lambda f: plot_residuals(f.subplots(), truth, predicted, target))
        counts, names = confusion_matrix(truth, predicted, labels=np.arange(len(classes))), classes.tolist()
        return Section("Confusion", text, draw=lambda f: plot_confusion(f.subplots(), counts, names), size=(5, 4))
