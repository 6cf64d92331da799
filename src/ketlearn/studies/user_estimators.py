"""Validate, seed and run a scikit-learn estimator that the user supplies."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import joblib
from sklearn.base import clone, is_classifier, is_regressor

from ketlearn.backends import Device
from ketlearn.backends.replacement import iter_parts
from ketlearn.datasets.targets import CLASSIFICATION, REGRESSION


def check_estimator(name: str, value: Any) -> Any:
    """Return `value`. Raise ValueError that names the parameter `name` unless it is a predictor that can be cloned."""
    if isinstance(value, type) or not all(hasattr(value, method) for method in ("fit", "predict", "get_params")):
        raise ValueError(
            f"{name} must be an instance of a scikit-learn estimator, with fit, predict and get_params, not {value!r}."
        )
    return value


def get_declared_task(estimator: Any) -> str | None:
    """Return the task that the scikit-learn tags of `estimator` declare, or None if they declare neither."""
    if not hasattr(estimator, "__sklearn_tags__"):
        return None
    if is_classifier(estimator):
        return CLASSIFICATION
    return REGRESSION if is_regressor(estimator) else None


def check_declared_task(estimator: Any, task: str) -> None:
    """Raise ValueError if `estimator` declares another task than `task`."""
    if (declared_task := get_declared_task(estimator)) not in (None, task):
        raise ValueError(f"{type(estimator).__name__} is a model for {declared_task}, but the task is {task}.")


def list_devices(estimator: Any) -> list[Device]:
    """Return every `Device` in `estimator`, including those in the parameter grid of a search."""
    return [part for part in iter_parts(estimator, object) if isinstance(part, Device)]


def clone_with_seed(estimator: Any, seed: int) -> Any:
    """Return a clone of `estimator` in which each `random_state` that is None becomes `seed`.

    A `Device` keeps its `random_state`, which determines the journal records that it reuses.
    """
    cloned = clone(estimator)
    params = cloned.get_params()
    seeds = {}
    for path, value in params.items():
        owner_path, _, name = path.rpartition("__")
        if name == "random_state" and value is None and not isinstance(params.get(owner_path), Device):
            seeds[path] = seed
    return cloned.set_params(**seeds) if seeds else cloned


def keep_devices_in_process(estimator: Any) -> AbstractContextManager[Any]:
    """Return a context in which joblib starts no worker if `estimator` has a `Device`.

    A worker process would receive a copy of the device with an empty usage ledger, and so a new spending limit.
    """
    return joblib.parallel_config("sequential") if list_devices(estimator) else nullcontext()
