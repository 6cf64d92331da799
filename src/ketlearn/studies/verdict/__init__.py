"""The statistical comparison that every study uses, for tables, sequences, graphs and series."""

from ketlearn.model_selection.folds import Fold
from ketlearn.studies.verdict.comparison import QUANTUM, Comparison, ScoreEstimate
from ketlearn.studies.verdict.metrics import METRICS, Metric, Predictions, predict_with_scores, select_metric
from ketlearn.studies.verdict.report_text import Verdict
from ketlearn.studies.verdict.splits import Split, make_holdout_split, make_split

__all__ = [
    "METRICS",
    "QUANTUM",
    "Comparison",
    "Fold",
    "Metric",
    "Predictions",
    "ScoreEstimate",
    "Split",
    "Verdict",
    "make_holdout_split",
    "make_split",
    "predict_with_scores",
    "select_metric",
]
