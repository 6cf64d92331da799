"""Permutation importance: the decrease in a model's held-out score when each column is shuffled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ketlearn.studies.tables.folds import TableExperiment
from ketlearn.studies.verdict import Predictions
from ketlearn.studies.verdict.metrics import pool_predictions

_MAX_COLUMN_COUNT = 40
_MAX_ROW_COUNT = 1000


def _select_candidate_columns(experiment: TableExperiment, forest: Any) -> list[str]:
    """Return up to `_MAX_COLUMN_COUNT` table columns, by their impurity importance in the first fold's `forest`."""
    ensemble = forest.estimator_ if hasattr(forest, "threshold") else forest
    importances = (
        pd.Series(ensemble.feature_importances_).groupby(experiment.folds[0].encoder.sources_, sort=False).sum()
    )
    return importances.nlargest(_MAX_COLUMN_COUNT).index.tolist()


def compute_permutation_importance(experiment: TableExperiment, models: Sequence[Any], forest: Any) -> pd.Series:
    """Return, by column and largest first, how much shuffling it worsens the held-out metric of `models`.

    `models` has one fitted model for each fold. `forest` preselects the columns of a wide table.
    """
    columns, random = _select_candidate_columns(experiment, forest), np.random.default_rng(experiment.training.seed)
    fold_predictions: list[list[Predictions]] = []
    truths = []
    for fold, (_, test_indices), model in zip(experiment.folds, experiment.split.folds, models, strict=True):
        rows = random.permutation(len(test_indices))[: _MAX_ROW_COUNT // len(models)]
        X = fold.X_test[rows]
        variants = [X, *(np.where(fold.encoder.sources_ == name, np.roll(X, 1, axis=0), X) for name in columns)]
        predicted = experiment.predict_targets(model, np.vstack(variants))
        fold_predictions.append(
            [
                predicted.take_rows(block_rows)
                for block_rows in np.arange(len(variants) * len(X)).reshape(len(variants), -1)
            ]
        )
        truths.append(experiment.y[test_indices[rows]])
    truth, classes, metric = np.concatenate(truths), experiment.classes, experiment.target.metric
    truth = truth if classes is None else np.searchsorted(classes, truth)
    baseline_score, *shuffled_scores = (
        metric(truth, pool_predictions(parts, classes)) for parts in zip(*fold_predictions, strict=True)
    )
    return pd.Series(metric.sign * (baseline_score - np.array(shuffled_scores)), columns).sort_values(
        ascending=False, kind="stable"
    )
