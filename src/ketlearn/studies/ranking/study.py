"""`ketlearn.compare_models`, which validates its arguments, runs the folds and computes the statistics."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from ketlearn.seeds import check_random_state
from ketlearn.studies.findings import select_progress
from ketlearn.studies.ranking import statistics
from ketlearn.studies.ranking.datasets import prepare_dataset
from ketlearn.studies.ranking.evaluation import evaluate_models
from ketlearn.studies.ranking.result import ModelComparison
from ketlearn.studies.user_estimators import check_estimator, get_declared_task
from ketlearn.studies.verdict import METRICS
from ketlearn.validation import check_choice, check_count, check_instance


def _check_named_items(name: str, items: Any) -> None:
    """Raise ValueError unless the parameter `name` is a non-empty mapping `items` with non-empty string keys."""
    if not isinstance(items, Mapping) or not items:
        raise ValueError(f"{name} must be a dict with at least one entry, keyed by name.")
    for key in items:
        if not isinstance(key, str) or not key:
            raise ValueError(f"Each key of {name} must be a non-empty string, not {key!r}.")


def _draw_seeds(random_state: Any, repeat_count: int) -> list[int]:
    """Return a seed for each repeat. The first is that of `compare`, and a higher `repeat_count` only appends seeds."""
    seeds: list[int] = check_random_state(random_state).randint(2**31 - 1, size=repeat_count).tolist()
    return [int(random_state), *seeds[1:]] if isinstance(random_state, Integral) else seeds


def compare_models(
    models: Mapping[str, Any],
    datasets: Mapping[str, tuple[Any, ...]],
    *,
    metric: str = "auto",
    repeat_count: int = 1,
    cache_directory: str | os.PathLike[str] | None = None,
    verbose: bool | str = "auto",
    random_state: Any = 0,
) -> ModelComparison:
    """Test any models on equal splits of any data sets, and find the differences that are significant.

    A model that raises an exception is recorded as failed on that data set. Inside `on_cluster` the folds run on the
    cluster, except those of a model on a `Device`: they run in this process, and share the device's spending limit.

    Parameters
    ----------
    models : dict of str to estimator
        Scikit-learn estimators, pipelines or searches, by name. Each fold fits a clone.
    datasets : dict of str to tuple
        By name, ``(X, y)`` for cross-validation, or ``(X_train, y_train, X_test, y_test)``. `X` reaches the models
        unchanged, so any scaling or encoding belongs in a pipeline.
    metric : str, default="auto"
        For classification: "accuracy", "balanced_accuracy", "roc_auc", "average_precision" or "f1". For regression:
        "r2", "rmse" or "mae". "auto" selects accuracy or R² for each data set, unless a class is rare.
    repeat_count : int, default=1
        The number of repeats, each with new folds and a new seed for the models.
    cache_directory : path, optional
        Stores each finished fold, so that a rerun fits only those that are missing or whose model or data changed.
    verbose : bool or "auto", default="auto"
        Show progress and the time left. "auto" does so in a terminal or a notebook.
    random_state : int, RandomState or None, default=0
        Seeds the folds, and each `random_state` of a model that is None.

    Returns
    -------
    ModelComparison
        The scores, paired differences and ranks. `ModelComparison.save` writes the report and the tables.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.dummy import DummyClassifier
    >>> from sklearn.svm import SVC
    >>> result = compare_models({"SVM": SVC(), "majority": DummyClassifier()}, {"iris": load_iris(return_X_y=True)})
    >>> result.differences["outcome"].tolist()
    ['better']
    """
    _check_named_items("models", models)
    _check_named_items("datasets", datasets)
    check_choice("metric", metric, ("auto", *METRICS))
    check_instance("cache_directory", cache_directory, str | os.PathLike | None, "a path or None")
    seeds = _draw_seeds(random_state, check_count("repeat_count", repeat_count))
    progress = select_progress(verbose)
    tasks = [get_declared_task(check_estimator(f"models[{name!r}]", model)) for name, model in models.items()]
    prepared = {}
    for name, arrays in datasets.items():
        try:
            prepared[name] = prepare_dataset(arrays, metric, set(filter(None, tasks)), seeds)
        except ValueError as error:
            raise ValueError(f"datasets[{name!r}] is invalid. {error}") from error

    cache_path = None if cache_directory is None else Path(cache_directory).expanduser()
    results = evaluate_models(models, prepared, seeds, cache_path, progress)
    comparisons = {name: statistics.build_comparisons(name, dataset, results) for name, dataset in prepared.items()}
    repeats_text = f", in {repeat_count} repeats" if repeat_count > 1 else ""
    return ModelComparison(
        statistics.build_scores_table(prepared, results),
        statistics.build_estimates_table(comparisons, list(models)),
        statistics.build_differences_table(comparisons),
        statistics.build_failures_table(results),
        {name: dataset.splits[0].method + repeats_text for name, dataset in prepared.items()},
    )
