"""Tune the decision threshold of a binary classifier on held-out scores."""

import numpy as np
from sklearn.metrics import roc_curve

from ketlearn.arrays import Floats, Mask

# Thresholds whose metric reaches this fraction of the best are tied.
_TIE_FRACTION = 0.99


def score_thresholds(
    is_positive: Mask, scores: Floats, metric: str, weights: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return the thresholds between the distinct `scores`, in descending order, and the value of the metric at each.

    A row is predicted positive if its score is above the threshold. The value is F1 if `metric` is "f1" or
    "average_precision", and otherwise balanced accuracy. `is_positive` must hold both classes.
    """
    weights = np.ones(len(scores)) if weights is None else weights
    false_positive_rates, recalls, edges = roc_curve(
        is_positive, scores, sample_weight=weights, drop_intermediate=False
    )
    if metric in ("f1", "average_precision"):
        negative_odds = weights[~is_positive].sum() / weights[is_positive].sum()
        metric_values = 2 * recalls / (1 + recalls + negative_odds * false_positive_rates)
    else:
        metric_values = (1 + recalls - false_positive_rates) / 2
    # edges[0] is infinite, and predicts no positive row.
    thresholds = (edges[1:] + np.append(edges[2:], edges[-1] - 1)) / 2
    return thresholds, metric_values[1:]


def select_threshold(is_positive: Mask, scores: Floats, metric: str, weights: Floats | None = None) -> float:
    """Return the median of the thresholds from `score_thresholds` that tie with the best, which limits overfitting."""
    thresholds, metric_values = score_thresholds(is_positive, scores, metric, weights)
    tied_thresholds = thresholds[metric_values >= _TIE_FRACTION * metric_values.max()]
    return float(tied_thresholds[len(tied_thresholds) // 2])
