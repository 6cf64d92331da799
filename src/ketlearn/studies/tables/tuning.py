"""The training rows of a table, and hyperparameter tuning on their inner folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

from ketlearn.arrays import Floats, Indices
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.kernels import QSVC, QSVR
from ketlearn.model_selection.folds import make_time_folds
from ketlearn.model_selection.grid_search import minimize_grid_loss
from ketlearn.studies.verdict import Fold, Metric, Predictions, predict_with_scores
from ketlearn.studies.verdict.metrics import pool_predictions
from ketlearn.studies.verdict.splits import MIN_SINGLE_FOLD_ROW_COUNT, make_task_folds

_INNER_FOLD_COUNT = 3


@dataclass(frozen=True)
class TrainingSet:
    """Encoded but unscaled training rows. A skewed target is on its log scale."""

    X: Floats
    y: NDArray[Any]
    metric: Metric
    seed: int
    groups: Indices | None = None
    times: Indices | None = None

    @property
    def task(self) -> str:
        """ "classification" or "regression"."""
        return self.metric.task

    @cached_property
    def classes(self) -> NDArray[Any] | None:
        """The sorted labels, or None for regression."""
        return np.unique(self.y) if self.task == CLASSIFICATION else None

    @property
    def class_weight(self) -> str | None:
        """ "balanced" for a classification metric other than accuracy, and otherwise None."""
        return "balanced" if self.task == CLASSIFICATION and self.metric.name != "accuracy" else None

    def take_rows(self, rows: Any) -> TrainingSet:
        """Return the subset at `rows`, an index array or a slice."""
        groups, times = (None if values is None else values[rows] for values in (self.groups, self.times))
        return replace(self, X=self.X[rows], y=self.y[rows], groups=groups, times=times)

    @cached_property
    def folds(self) -> list[Fold]:
        """The inner cross-validation folds for hyperparameter tuning, which respect `groups` and `times`.
        May be empty.
        """
        if self.times is not None:
            folds = make_time_folds(self.times, _INNER_FOLD_COUNT, 2 * _INNER_FOLD_COUNT)[::-1]
        else:
            folds = make_task_folds(self.y, self.task, self.seed, self.groups, _INNER_FOLD_COUNT)
        folds = [(train, test) for train, test in folds if len(np.unique(self.y[train])) > 1]
        return folds[:1] if 2 * len(self.y) >= MIN_SINGLE_FOLD_ROW_COUNT else folds

    def predict_inner_folds(self, model: Any) -> list[Predictions]:
        """Fit a clone of `model` on each inner fold, and return its predictions for that fold's test rows."""
        return [
            predict_with_scores(clone(model).fit(self.X[train], self.y[train]), self.X[test], self.classes)
            for train, test in self.folds
        ]

    def compute_loss(self, fold_predictions: Sequence[Predictions]) -> float:
        """Return the distance from a perfect score of `fold_predictions`, one for each of the first inner folds.

        The loss is infinite if there are no predictions or the metric is undefined.
        """
        if not fold_predictions:
            return np.inf
        truth = self.y[np.concatenate([test for _, test in self.folds[: len(fold_predictions)]])]
        truth = truth if self.classes is None else np.searchsorted(self.classes, truth)
        loss = abs(self.metric.perfect - self.metric(truth, pool_predictions(fold_predictions, self.classes)))
        return np.inf if np.isnan(loss) else loss

    def select_model(self, models: Sequence[Any], first_index: int, last_index: int) -> Any:
        """Return the one of `models`, unfitted and ordered by a hyperparameter, with the lowest inner-fold loss.

        The search starts with the indices from `first_index` to `last_index` inclusive, and extends from the best one.
        """

        def compute_model_loss(index: int) -> float:
            return self.compute_loss(self.predict_inner_folds(models[index]))

        return models[minimize_grid_loss(compute_model_loss, range(first_index, last_index + 1), range(len(models)))]

    def make_svm(self, kernel: Any, **params: Any) -> QSVC | QSVR:
        """Return an unfitted SVM on `kernel`, with `params` overriding the defaults.

        Quantum and classical kernels thus share one solver, scaler, search and set of folds.
        """
        params = {"C": "auto", "standardize": True, "scoring": self.metric.name, **params}
        if self.task == CLASSIFICATION:
            return QSVC(kernel, random_state=self.seed, **{"probability": False, **params})
        params.pop("probability", None)
        return QSVR(kernel, random_state=self.seed, **params)

    def fit_svm(self, svm: QSVC | QSVR) -> Any:
        """Fit `svm` on these rows, with inner folds that respect `groups` and `times`, and return it."""
        return svm.fit(self.X, self.y, groups=self.groups, time=self.times)
