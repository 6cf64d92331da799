"""Fit and test every model on every fold: from the cache, on the cluster, or in this process."""

import pickle
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from ketlearn.model_selection.folds import Fold
from ketlearn.runtime.cluster import map_on_cluster
from ketlearn.studies.findings import Progress
from ketlearn.studies.ranking.content_hash import hash_content
from ketlearn.studies.ranking.datasets import Dataset
from ketlearn.studies.ranking.fold_cache import FoldResult, read_fold_result, write_fold_result
from ketlearn.studies.user_estimators import check_declared_task, clone_with_seed, keep_devices_in_process, list_devices
from ketlearn.studies.verdict import Predictions, predict_with_scores

_RANKING_METRIC_NAMES = ("roc_auc", "average_precision")


class FoldId(NamedTuple):
    """Identifies one fit. The fields are the leading columns of `ModelComparison.scores`."""

    dataset: str
    model: str
    repeat: int
    fold: int


class _FoldTask(NamedTuple):
    """The arguments of one fit."""

    model: Any
    seed: int
    dataset: Dataset
    fold: Fold

    @property
    def needs_class_scores(self) -> bool:
        """Whether the metric ranks rows. Otherwise the second prediction, which a device would bill, is omitted."""
        return self.dataset.metric.name in _RANKING_METRIC_NAMES


def _encode_predictions(predicted: Predictions, dataset: Dataset, row_count: int) -> Predictions:
    """Return `predicted` as floats or as class indices. Raise ValueError unless it has `row_count` valid values."""
    values = np.asarray(predicted.values)
    if values.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"predict returned the shape {values.shape} for {row_count} rows.")
    values = values.ravel()
    if dataset.classes is None:
        if not np.isfinite(values.astype(float)).all():
            raise ValueError("predict returned a value that is NaN or infinite.")
        return Predictions(values.astype(float))
    class_indices = pd.Index(dataset.classes, dtype=object).get_indexer(values.astype(object))
    if class_indices.min() < 0:
        raise ValueError(f"predict returned {values.tolist()[class_indices.argmin()]!r}, which is not a class of y.")
    if predicted.scores is not None and np.isnan(predicted.scores).any():
        raise ValueError("decision_function or predict_proba returned NaN.")
    return Predictions(class_indices, predicted.scores)


def _run_fold(task: _FoldTask) -> FoldResult:
    """Fit a clone of the model of `task`, and return its test predictions or the message of any exception."""
    dataset, (train, test) = task.dataset, task.fold
    X_train, X_test = dataset.take_features(task.fold)
    try:
        check_declared_task(task.model, dataset.metric.task)
        model = clone_with_seed(task.model, task.seed)
        with keep_devices_in_process(model):
            start_time = time.perf_counter()
            model.fit(X_train, dataset.y[train])
            fit_seconds = time.perf_counter() - start_time
            predicted = predict_with_scores(model, X_test, dataset.classes if task.needs_class_scores else None)
        return FoldResult(_encode_predictions(predicted, dataset, len(test)), fit_seconds)
    except Exception as error:
        return FoldResult(None, error_message=f"{type(error).__name__}: {error}")


def _hash_input(label: str, value: Any) -> str:
    """Return the content hash of `value`, or raise ValueError that names it by `label`."""
    try:
        return hash_content(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(f"{label} cannot be hashed for the cache ({error}). Set cache_directory=None.") from error


def _get_cache_paths(tasks: Mapping[FoldId, _FoldTask], cache_directory: Path) -> dict[FoldId, Path]:
    """Return the cache file of each of `tasks`. Its name is a hash of everything that the predictions depend on."""
    model_hashes, dataset_hashes, paths = {}, {}, {}
    for fold_id, task in tasks.items():
        if fold_id.model not in model_hashes:
            model_hashes[fold_id.model] = _hash_input(f"The model {fold_id.model!r}", clone(task.model))
        if fold_id.dataset not in dataset_hashes:
            content = task.dataset.X, task.dataset.X_test, task.dataset.y, task.dataset.metric.task
            dataset_hashes[fold_id.dataset] = _hash_input(f"The data set {fold_id.dataset!r}", content)
        key = model_hashes[fold_id.model], dataset_hashes[fold_id.dataset], task.seed, task.fold
        paths[fold_id] = cache_directory / f"{hash_content([key, task.needs_class_scores])}.npz"
    return paths


def evaluate_models(
    models: Mapping[str, Any],
    datasets: Mapping[str, Dataset],
    seeds: Sequence[int],
    cache_directory: Path | None,
    progress: Progress,
) -> dict[FoldId, FoldResult]:
    """Return the result of each of `models` on each fold of `datasets`, in one repeat for each of `seeds`.

    Each successful fold is written to `cache_directory` when it finishes. Failures are not, so a rerun retries them.
    """
    tasks = {
        FoldId(dataset_name, model_name, repeat, fold_index): _FoldTask(model, seeds[repeat], dataset, fold)
        for dataset_name, dataset in datasets.items()
        for model_name, model in models.items()
        for repeat, split in enumerate(dataset.splits)
        for fold_index, fold in enumerate(split.folds)
    }
    paths = {}
    if cache_directory is not None:
        paths = _get_cache_paths(tasks, cache_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
    cached = {fold_id: read_fold_result(path, len(tasks[fold_id].fold[1])) for fold_id, path in paths.items()}
    results = {fold_id: result for fold_id, result in cached.items() if result is not None}

    # A cluster may run a task twice, and would give each copy of a device its own spending limit.
    device_models = {name for name, model in models.items() if list_devices(model)}
    pending_ids = [fold_id for fold_id in tasks if fold_id not in results]
    free_ids = [fold_id for fold_id in pending_ids if fold_id.model not in device_models]
    billed_ids = [fold_id for fold_id in pending_ids if fold_id.model in device_models]
    free_results = map_on_cluster(_run_fold, [tasks[fold_id] for fold_id in free_ids])
    failures: dict[tuple[str, str], FoldResult] = {}
    for fold_id in progress(free_ids + billed_ids, "Testing each model on each fold") if pending_ids else ():
        if fold_id.model not in device_models:
            result = next(free_results)
        else:  # After one failure the model has no score on this data set, so further folds are not paid for.
            result = failures.get((fold_id.dataset, fold_id.model)) or _run_fold(tasks[fold_id])
        results[fold_id] = result
        if result.predictions is None:
            failures[fold_id.dataset, fold_id.model] = result
        elif paths:
            write_fold_result(paths[fold_id], result.predictions, result.fit_seconds)
    return {fold_id: results[fold_id] for fold_id in tasks}
