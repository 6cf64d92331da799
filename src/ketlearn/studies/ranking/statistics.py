"""Combine the folds into scores, simultaneous paired intervals, and ranks across data sets."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import studentized_range

from ketlearn.studies.ranking.datasets import Dataset
from ketlearn.studies.ranking.evaluation import FoldId
from ketlearn.studies.ranking.fold_cache import FoldResult
from ketlearn.studies.verdict import Comparison, ScoreEstimate
from ketlearn.studies.verdict.comparison import CONFIDENCE
from ketlearn.studies.verdict.metrics import pool_predictions

type FoldResults = Mapping[FoldId, FoldResult]


def build_scores_table(datasets: Mapping[str, Dataset], results: FoldResults) -> pd.DataFrame:
    """Return a row for each of `results`, with its score on its own test rows. The score of a failure is NaN."""
    rows = []
    for fold_id, result in results.items():
        dataset, score = datasets[fold_id.dataset], np.nan
        if result.predictions is not None:
            _, test = dataset.splits[fold_id.repeat].folds[fold_id.fold]
            class_indices = None if dataset.classes is None else np.arange(len(dataset.classes))
            score = dataset.metric(dataset.truth[test], pool_predictions([result.predictions], class_indices))
        rows.append((*fold_id, score, result.fit_seconds))
    return pd.DataFrame(rows, columns=[*FoldId._fields, "score", "fit_seconds"])


def build_failures_table(results: FoldResults) -> pd.DataFrame:
    """Return the first error message of each model that failed on a data set."""
    rows = [(key.dataset, key.model, result.error_message) for key, result in results.items() if result.error_message]
    table = pd.DataFrame(rows, columns=["dataset", "model", "error"])
    return table.drop_duplicates(["dataset", "model"], ignore_index=True)


def build_comparisons(name: str, dataset: Dataset, results: FoldResults) -> list[Comparison]:
    """Return a comparison for each repeat on the data set `name`, of the models that failed on none of its folds."""
    failed_models = {key.model for key, result in results.items() if key.dataset == name and result.error_message}
    fold_predictions: list[list[dict[str, Any]]] = [[{} for _ in split.folds] for split in dataset.splits]
    for key, result in results.items():
        if key.dataset == name and key.model not in failed_models:
            fold_predictions[key.repeat][key.fold][key.model] = result.predictions
    return [
        Comparison.from_folds(dataset.metric.task, dataset.truth, split, predictions, "", dataset.metric)
        for split, predictions in zip(dataset.splits, fold_predictions, strict=True)
    ]


def average_repeats(estimates: Iterable[ScoreEstimate]) -> ScoreEstimate:
    """Return the mean of `estimates`, with the root mean square of their margins.

    Repeats test the same rows, so they are correlated. The mean variance bounds the variance of the mean whatever
    that correlation is, whereas dividing by the repeat count would make any difference significant.
    """
    values, margins = np.transpose(list(estimates))
    return ScoreEstimate(float(values.mean()), float(np.sqrt(np.mean(margins**2))))


def build_estimates_table(comparisons: Mapping[str, Sequence[Comparison]], model_names: Sequence[str]) -> pd.DataFrame:
    """Return each model's score, margin and rank on each data set. A model without a score ranks last."""
    tables = []
    for dataset_name, repeats in comparisons.items():
        metric = repeats[0].metric
        estimates = [
            average_repeats(repeat.estimate_score(name) for repeat in repeats)
            if name in repeats[0].predictions
            else ScoreEstimate(np.nan, np.nan)
            for name in model_names
        ]
        scores, margins = np.transpose(estimates)
        # Equal means of different repeats' scores may differ by rounding.
        signed_scores = pd.Series([float(f"{metric.sign * score:.12g}") for score in scores])
        columns = {"dataset": dataset_name, "model": model_names, "metric": metric.name, "score": scores}
        ranks = signed_scores.rank(ascending=False, na_option="bottom")
        tables.append(pd.DataFrame(columns | {"margin": margins, "rank": ranks}))
    return pd.concat(tables, ignore_index=True)


def build_differences_table(comparisons: Mapping[str, Sequence[Comparison]]) -> pd.DataFrame:
    """Return the paired difference of each two models on each data set, positive if the first is better.

    By the Bonferroni correction, all the intervals hold together with probability `CONFIDENCE`.
    """
    pairs = [(name, *pair) for name, repeats in comparisons.items() for pair in combinations(repeats[0].predictions, 2)]
    confidence = 1 - (1 - CONFIDENCE) / max(len(pairs), 1)
    rows = []
    for name, model, other_model in pairs:
        difference, margin = average_repeats(
            repeat.estimate_improvement(other_model, model, confidence) for repeat in comparisons[name]
        )
        outcome = "better" if difference > margin else "worse" if difference < -margin else "tie"
        rows.append((name, model, other_model, difference, difference - margin, difference + margin, outcome))
    return pd.DataFrame(rows, columns=["dataset", "model", "other_model", "difference", "low", "high", "outcome"])


def compute_critical_difference(model_count: int, dataset_count: int) -> float:
    """Return the difference of mean ranks at which the Nemenyi test (Demšar, 2006) separates two models."""
    if model_count < 2:
        return math.inf
    quantile = float(studentized_range.ppf(CONFIDENCE, model_count, np.inf))
    return quantile * math.sqrt(model_count * (model_count + 1) / (12 * dataset_count))
