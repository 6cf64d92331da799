"""Score held-out outputs: the metrics that a search can tune, decision thresholds and calibrated probabilities."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn import config_context, metrics

from ketlearn.arrays import Floats
from ketlearn.backends.model_api import TieTolerance
from ketlearn.kernels.svm.solvers import compute_class_margins
from ketlearn.model_selection.thresholds import score_thresholds, select_threshold

RARE_CLASS_METRICS = ("balanced_accuracy", "roc_auc", "average_precision", "f1")
CLASSIFICATION_METRICS = ("accuracy", "log_loss", *RARE_CLASS_METRICS)
REGRESSION_METRICS = ("r2", "rmse", "mae")


class HeldOutScorer(NamedTuple):
    """The targets and weights of the rows that cross-validation tests, and the metric that scores outputs for them."""

    metric: str
    y: NDArray[Any]
    weights: Floats
    n_classes: int = 0

    def compute_loss(self, outputs: Floats) -> float:
        """Return the loss of `outputs`: the mean squared or absolute error, the log loss, or 1 minus the metric."""
        if self.metric in REGRESSION_METRICS:
            return float(np.average(np.abs(outputs[:, 0] - self.y) ** self._error_exponent, weights=self.weights))
        margins, classes = compute_class_margins(outputs, self.n_classes), np.unique(self.y)
        if self.metric == "log_loss":
            return self.fit_softmax(margins)[0]
        if self.metric == "accuracy" or len(classes) < 2:
            return float(np.average(margins.argmax(axis=1) != self.y, weights=self.weights))
        with config_context(assume_finite=True, skip_parameter_validation=True):
            if self.metric in ("roc_auc", "average_precision"):
                score = getattr(metrics, f"{self.metric}_score")
                positives = [self._rare_class] if self.n_classes == 2 else classes
                return 1 - float(
                    np.mean([score(self.y == k, margins[:, k], sample_weight=self.weights) for k in positives])
                )
            if self.n_classes == 2:
                rare_class = self._rare_class
                _, scores = score_thresholds(self.y == rare_class, margins[:, rare_class], self.metric, self.weights)
                return 1 - float(scores.max())
            score = metrics.f1_score if self.metric == "f1" else metrics.recall_score
            return 1 - float(
                score(self.y, margins.argmax(axis=1), labels=classes, average="macro", sample_weight=self.weights)
            )

    @property
    def _error_exponent(self) -> int:
        """The exponent of the absolute error in a regression loss."""
        return 1 if self.metric == "mae" else 2

    @property
    def _rare_class(self) -> int:
        """The rarer of two classes, which counts as positive. A tie goes to class 1."""
        return int(self.weights[self.y == 1].sum() <= self.weights[self.y == 0].sum())

    def make_tie_tolerance(self, row_count: int) -> TieTolerance:
        """Return the `TieTolerance`, which decides when two losses of `metric` on `row_count` rows count as equal."""
        if self.metric not in REGRESSION_METRICS:
            return TieTolerance(row_count)
        trivial_loss = float(np.mean(np.abs(self.y - self.y.mean()) ** self._error_exponent))
        return TieTolerance(row_count, trivial_loss, self._error_exponent)

    def estimate_standard_error(self, loss: float) -> float:
        """Return the approximate standard error of `loss`."""
        row_count = len(self.y)
        if self.metric in RARE_CLASS_METRICS:
            class_counts = np.unique(self.y, return_counts=True)[1]
            row_count = len(class_counts) * int(class_counts.min())
        return self.make_tie_tolerance(row_count).estimate_standard_error(loss)

    def tune_threshold(self, outputs: Floats) -> float:
        """Return the threshold on `outputs` that maximises a binary rare-class metric, or 0 for any other metric."""
        if self.metric not in RARE_CLASS_METRICS or self.n_classes != 2 or self.y.min() == self.y.max():
            return 0.0
        rare_class = self._rare_class
        rare_margins = compute_class_margins(outputs, 2)[:, rare_class]
        threshold = select_threshold(self.y == rare_class, rare_margins, self.metric, self.weights)
        return threshold if rare_class == 1 else -threshold

    def fit_softmax(self, margins: Floats) -> tuple[float, float, Floats]:
        """Minimise the log loss of softmax(margins / temperature + offsets). Return the loss, temperature and offsets.

        The offsets undo class weights and a tuned threshold, so they stay 0 for a metric that has neither.
        """
        # Platt's label smoothing, so that separable data does not give probabilities of 0 and 1.
        targets = (np.eye(self.n_classes)[self.y] * len(self.y) + 1) / (len(self.y) + self.n_classes)
        weight_fractions = self.weights[:, None] / self.weights.sum()

        def compute_loss_and_gradient(point: Floats) -> tuple[float, Floats]:
            logits = margins * np.exp(point[0])
            log_probabilities = log_softmax(logits + point[1:], axis=1)
            errors = weight_fractions * (np.exp(log_probabilities) - targets)
            gradient = np.append(np.vdot(errors, logits), errors.sum(axis=0))
            return -(weight_fractions * targets * log_probabilities).sum(), gradient

        max_offset = 20 if self.metric in RARE_CLASS_METRICS else 0
        bounds = [(-8, 8), *[(-max_offset, max_offset)] * self.n_classes]
        result = minimize(compute_loss_and_gradient, np.zeros(1 + self.n_classes), jac=True, bounds=bounds, tol=1e-8)
        return float(result.fun), float(np.exp(-result.x[0])), result.x[1:]
