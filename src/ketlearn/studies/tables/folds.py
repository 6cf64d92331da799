"""Encode a table's folds as arrays, fitting the encoder on training rows only, and transform a skewed target."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import skew
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from ketlearn.arrays import Floats
from ketlearn.datasets import TableEncoder, UnseenCategoryWarning
from ketlearn.datasets.log_target import LogTargetRegressor
from ketlearn.datasets.targets import REGRESSION
from ketlearn.studies.tables.data import TableData
from ketlearn.studies.tables.tuning import TrainingSet
from ketlearn.studies.verdict import (
    METRICS,
    Metric,
    Predictions,
    Split,
    predict_with_scores,
    select_metric,
)

LOG_R2 = "log_r2"
_MIN_SKEWNESS = 1.0
_MAX_LOG_VALUE = 300.0


class TargetScale(NamedTuple):
    """The metric that scores the models, and the scale (linear or logarithmic) on which they learn the target."""

    metric: Metric
    offset: float | None = None
    """If not None, models learn log(y + offset)."""

    @classmethod
    def from_metric_name(cls, name: str, task: str, y: NDArray[Any]) -> TargetScale:
        """Resolve the metric `name` for the targets `y`. "auto" selects the log scale if that removes most of a large
        skew.
        """
        if task != REGRESSION or name not in ("auto", LOG_R2):
            return cls(select_metric(name, task, y))
        offset = float(y.min() == 0)
        if y.min() < 0 and name == LOG_R2:
            raise ValueError(f"The metric {LOG_R2} needs a target that is never negative, but it reaches {y.min():g}.")
        if name == "auto" and (
            y.min() < 0 or not skew(y / y.max()) > max(_MIN_SKEWNESS, 2 * abs(skew(np.log(y + offset))))
        ):
            return cls(METRICS["r2"])
        min_value = y.min() + offset

        def compute_log_r2(truth: NDArray[Any], predicted: Predictions) -> float:
            logs = [
                np.log(np.where(values + offset > 0, values + offset, min_value))
                for values in (truth, predicted.values)
            ]
            return METRICS["r2"].function(logs[0], Predictions(logs[1]))

        return cls(replace(METRICS["r2"], name=LOG_R2, label="R\u00b2 on a log scale", function=compute_log_r2), offset)

    def transform_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        """Convert `y` from the units of the target to the scale (linear or logarithmic) that models are trained on."""
        return y if self.offset is None else np.log(y + self.offset)

    @property
    def tuning_metric(self) -> Metric:
        """The metric for hyperparameter tuning, on the target scale (linear or logarithmic) that models are
        trained on.
        """
        return self.metric if self.offset is None else METRICS["r2"]

    def restore_units(self, predicted: Predictions) -> Predictions:
        """Convert `predicted` from the scale (linear or logarithmic) that models are trained on to the
        target's units.
        """
        if self.offset is None:
            return predicted
        return Predictions(np.exp(predicted.values.clip(max=_MAX_LOG_VALUE)) - self.offset)

    def predict_targets(self, model: Any, X: Floats, classes: NDArray[Any] | None) -> Predictions:
        """Return the predictions and class scores of `model` for `X`, in the units of the target."""
        return self.restore_units(predict_with_scores(model, X, classes))

    def wrap_model(self, fitted: Any) -> Any:
        """Return a model that predicts in the target's units, given `fitted`, which may be trained on the
        log target.
        """
        if self.offset is None:
            return fitted
        wrapper = LogTargetRegressor(clone(fitted), self.offset)
        wrapper.regressor_ = fitted
        if hasattr(fitted, "n_features_in_"):
            wrapper.n_features_in_ = fitted.n_features_in_
        return wrapper

    def build_pipeline(self, encoder: TableEncoder, fitted: Any) -> Pipeline:
        """Join the fitted `encoder` and `fitted` into a pipeline that takes the user's table and predicts
        in its units.
        """
        # The model was fitted on an ndarray, so the encoder must return one under any global `transform_output`.
        return Pipeline([("encoder", encoder.set_output(transform="default")), ("model", self.wrap_model(fitted))])


class EncodedFold(NamedTuple):
    """One fold's fitted encoder, with its encoded training set and test features."""

    encoder: TableEncoder
    training: TrainingSet
    X_test: Floats


class TableExperiment(NamedTuple):
    """The targets, split and encoded folds that all models of one table share."""

    target: TargetScale
    y: NDArray[Any]
    """The targets of the training rows, followed by those of the user's test rows."""
    classes: NDArray[Any] | None
    split: Split
    folds: list[EncodedFold]
    encoder: TableEncoder
    training: TrainingSet
    """All the training rows, for the saved model."""

    def predict_targets(self, model: Any, X: Floats) -> Predictions:
        """Return the predictions and class scores of `model` for the encoded rows `X`, in the units of the target."""
        return self.target.predict_targets(model, X, self.classes)


def build_experiment(data: TableData, metric: str, seed: int) -> TableExperiment:
    """Split `data` into folds, and encode each with an encoder fitted on its training rows. `metric` may be "auto"."""
    target = TargetScale.from_metric_name(metric, data.task, data.y)
    y, groups = data.all_targets, data.all_groups
    split = data.make_split(seed)
    times = None if data.time is None else data.time.values
    # The inner folds must also keep duplicate rows together.
    inner_groups = data.originals if groups is None and len(np.unique(data.originals)) < len(data.y) else groups
    full_training = TrainingSet(
        np.empty((len(data.y), 0)), target.transform_targets(data.y), target.tuning_metric, seed, inner_groups, times
    )

    def encode_rows(rows: Any) -> tuple[TableEncoder, TrainingSet]:
        encoder = TableEncoder(task=data.task, indicate_missing=data.indicate_missing, random_state=seed)
        training = full_training.take_rows(rows)
        X = encoder.fit_transform(data.features.iloc[rows], training.y, groups=training.groups)
        return encoder, replace(training, X=X)

    encoder, training = encode_rows(slice(len(data.y)))  # First, so that an invalid cell fails early.
    if data.test is not None:
        folds = [EncodedFold(encoder, training, encoder.transform(data.test.features))]
    else:
        folds = []
        for train, test in split.folds:
            with warnings.catch_warnings(action="ignore", category=UnseenCategoryWarning):
                fold_encoder, fold_training = encode_rows(train)
                folds.append(EncodedFold(fold_encoder, fold_training, fold_encoder.transform(data.features.iloc[test])))
    return TableExperiment(
        target, y, None if data.task == REGRESSION else np.unique(y), split, folds, encoder, training
    )
