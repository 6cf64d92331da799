"""The metrics that score models, and the predictions that they take."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from scipy.stats import rankdata
from sklearn import config_context, metrics

from ketlearn.arrays import Floats, Indices
from ketlearn.datasets.targets import CLASSIFICATION, REGRESSION
from ketlearn.errors import suppress_diagnostic_warnings
from ketlearn.studies.number_formatting import format_number
from ketlearn.validation import check_choice

# A class is rare if its size is below this fraction of the mean class size.
_RARE_CLASS_FRACTION = 0.4


class Predictions(NamedTuple):
    """One model's predicted values, and optionally its class scores, for held-out rows."""

    values: NDArray[Any]
    scores: Floats | None = None
    """Shape (rows, classes), with the classes sorted. A larger score means a more probable class."""

    def take_rows(self, rows: NDArray[Any]) -> Predictions:
        """Return the predictions at `rows`, an index array or a mask."""
        return Predictions(self.values[rows], None if self.scores is None else self.scores[rows])


def predict_with_scores(model: Any, X: Any, classes: NDArray[Any] | None = None) -> Predictions:
    """Return the predictions of the fitted `model` for `X`, with class scores if it provides them.

    `classes` is `np.unique` of all the labels, or None for regression. A class that `model` never saw scores -inf.
    Each call receives a copy of `X`, since a step such as `StandardScaler(copy=False)` overwrites its input.
    """
    values = model.predict(copy(X))
    score_method = getattr(model, "decision_function", None) or getattr(model, "predict_proba", None)
    if classes is None or score_method is None:
        return Predictions(values)
    model_scores = np.asarray(score_method(copy(X)), float).reshape(len(values), -1)
    if model_scores.shape[1] < len(model.classes_):
        model_scores = np.hstack([-model_scores, model_scores])
    elif hasattr(model, "decision_function"):
        model_scores = log_softmax(model_scores, axis=1)  # One logit alone does not rank its class against the rest.
    scores = np.full((len(values), len(classes)), -np.inf)
    scores[:, np.searchsorted(classes, model.classes_)] = model_scores
    return Predictions(values, scores)


def pool_predictions(
    fold_predictions: Sequence[Predictions | NDArray[Any]], classes: NDArray[Any] | None
) -> Predictions:
    """Concatenate `fold_predictions`, and replace each label by its index in `classes` (None for regression).

    Scores become ranks within their fold, because each fold's model scores on a different scale.
    """
    folds = [
        predictions if isinstance(predictions, Predictions) else Predictions(np.asarray(predictions))
        for predictions in fold_predictions
    ]
    values = np.concatenate([fold.values for fold in folds])
    if classes is None:
        return Predictions(values.astype(float))
    scores = [fold.values[:, None] == classes if fold.scores is None else fold.scores for fold in folds]
    ranks = [(rankdata(score, axis=0) - 0.5) / len(score) for score in scores]
    return Predictions(np.searchsorted(classes, values), np.concatenate(ranks))


@dataclass(frozen=True)
class Metric:
    """A scoring function with its name, range and display format."""

    name: str
    label: str
    task: str
    function: Callable[[NDArray[Any], Predictions], float]
    """Takes the true targets and a model's predictions. Classes are indices from 0."""
    perfect: float = 1.0
    worst: float = 0.0
    is_percentage: bool = False
    """Whether values are formatted as percentages."""

    @property
    def sign(self) -> int:
        """1 if higher scores are better, and -1 otherwise."""
        return 1 if self.perfect > self.worst else -1

    def __call__(self, truth: NDArray[Any], predicted: Predictions) -> float:
        """Return the score of `predicted` against `truth`, or NaN if the metric is undefined on these rows."""
        with config_context(assume_finite=True, skip_parameter_validation=True), suppress_diagnostic_warnings():
            return float(self.function(truth, predicted)) if len(truth) else np.nan

    def format_score(self, value: float) -> str:
        """Format the score `value` for a report."""
        if self.is_percentage:
            return f"{value:.1%}"
        return f"{value:z.3f}" if self.perfect == 1 else format_number(value, 3)

    def format_difference(self, value: float, unit: str = "") -> str:
        """Format the score difference `value` for a report, with `unit` appended if the metric is a percentage."""
        if self.perfect != 1:
            return format_number(value)
        decimal_count = 4 if 0 < abs(value) < 0.001 else 3
        return f"{100 * value:z.{decimal_count - 2}f}{unit}" if self.is_percentage else f"{value:z.{decimal_count}f}"


def _compute_balanced_accuracy(truth: Indices, predicted: Predictions) -> float:
    """Return the mean recall over the classes in `truth`.

    Intervals need hundreds of scores, so scikit-learn's input validation would take longer than the fits.
    """
    counts = np.bincount(truth)
    return float(np.mean(np.bincount(truth, truth == predicted.values)[counts > 0] / counts[counts > 0]))


def _select_scored_classes(truth: Indices) -> Indices:
    """Return the classes to score: only the rarer class if the labels `truth` have two, and otherwise every class."""
    present, counts = np.unique(truth, return_counts=True)
    return present[[int(counts[1] <= counts[0])]] if len(present) == 2 else present


def _make_ranking_scorer(function: Callable[..., float]) -> Callable[[Indices, Predictions], float]:
    """Wrap a binary ranking metric `function`, such as ROC AUC, as a one-vs-rest scorer of `Predicted.scores`."""

    def score_one_vs_rest(truth: Indices, predicted: Predictions) -> float:
        assert predicted.scores is not None
        if np.ptp(truth) == 0:
            return np.nan
        return float(np.mean([function(truth == k, predicted.scores[:, k]) for k in _select_scored_classes(truth)]))

    return score_one_vs_rest


def _compute_f1(truth: Indices, predicted: Predictions) -> float:
    """Return the F1 score of the rarer of two classes, or the macro average over more classes."""
    return float(metrics.f1_score(truth, predicted.values, labels=_select_scored_classes(truth), average="macro"))


def _make_value_scorer(function: Callable[..., float]) -> Callable[[NDArray[Any], Predictions], float]:
    """Wrap `function(y_true, y_pred)` as a scorer of `Predicted.values`."""
    return lambda truth, predicted: function(truth, predicted.values)


def _make_classification_metric(
    name: str, label: str, function: Callable[..., float], is_percentage: bool = False
) -> Metric:
    """Return a classification metric that ranges from 0 (worst) to 1 (perfect)."""
    return Metric(name, label, CLASSIFICATION, function, is_percentage=is_percentage)


def _make_error_metric(name: str, function_name: str) -> Metric:
    """Return the regression error metric that `sklearn.metrics` computes under `function_name`."""
    return Metric(name, name.upper(), REGRESSION, _make_value_scorer(getattr(metrics, function_name)), 0, np.inf)


METRICS = {
    metric.name: metric
    for metric in (
        _make_classification_metric(
            "accuracy", "accuracy", lambda truth, predicted: np.mean(truth == predicted.values), True
        ),
        _make_classification_metric("balanced_accuracy", "balanced accuracy", _compute_balanced_accuracy, True),
        _make_classification_metric("roc_auc", "ROC AUC", _make_ranking_scorer(metrics.roc_auc_score)),
        _make_classification_metric(
            "average_precision", "average precision", _make_ranking_scorer(metrics.average_precision_score)
        ),
        _make_classification_metric("f1", "F1", _compute_f1),
        Metric("r2", "R\u00b2", REGRESSION, _make_value_scorer(metrics.r2_score), 1, -np.inf),
        _make_error_metric("rmse", "root_mean_squared_error"),
        _make_error_metric("mae", "mean_absolute_error"),
    )
}
# For forecasts, `truth` counts the values observed from each origin, and `values` sums their squared errors.
NRMSE = Metric("nrmse", "NRMSE", "forecasting", lambda n, sums: np.sqrt(sums.values.sum() / n.sum()), 0, np.inf)


def has_rare_class(y: NDArray[Any]) -> bool:
    """Return whether the smallest class in `y` is under `_RARE_CLASS_FRACTION` of the mean class size."""
    counts = np.unique(y, return_counts=True)[1]
    return bool(counts.min() < _RARE_CLASS_FRACTION * counts.mean())


def select_metric(name: str, task: str, y: NDArray[Any]) -> Metric:
    """Return the metric called `name`, or raise ValueError if it does not apply to `task`.

    "auto" selects R^2 for regression and accuracy for classification. If `y` has a rare class, it selects ROC AUC
    for two classes and balanced accuracy for more.
    """
    names = tuple(key for key, metric in METRICS.items() if metric.task == task)
    if check_choice(f"metric, for {task},", name, ("auto", *names)) != "auto":
        return METRICS[name]
    if task == CLASSIFICATION and has_rare_class(y):
        return METRICS["roc_auc" if len(np.unique(y)) == 2 else "balanced_accuracy"]
    return METRICS[names[0]]
