"""Classical models for tables. Each function tunes one on the training rows alone, and fits it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, SplineTransformer, StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import ThreadpoolController

from ketlearn.arrays import Indices
from ketlearn.datasets.targets import CLASSIFICATION, REGRESSION
from ketlearn.kernels import KernelSearch
from ketlearn.model_selection.grid_search import minimize_grid_loss
from ketlearn.model_selection.thresholds import select_threshold
from ketlearn.runtime.threads import Workers
from ketlearn.studies.tables.tuning import TrainingSet
from ketlearn.studies.verdict import predict_with_scores

Fitter = Callable[[TrainingSet], Any]

TRIVIAL_BASELINE_NAMES = {CLASSIFICATION: "majority", REGRESSION: "mean"}
LABELS = {
    "majority": "majority class",
    "mean": "training mean",
    "linear": "linear model",
    "rbf_svm": "RBF SVM",
    "forest": "random forest",
    "gradient_boosting": "gradient boosting model",
    "thorough_rbf_svm": "thoroughly tuned RBF SVM",
    "quadratic": "quadratic model",
    "neighbours": "nearest-neighbour model",
    "extra_trees": "extra-trees model",
}
_LEAF_COUNTS = (2, 6, 31, 127, 511)
_MAX_BOOSTING_ROUNDS, _MIN_BOOSTING_ROUNDS = 500, 30
_ROWS_PER_TREE = 8000
_MAX_PRODUCT_COUNT = 600
_THREAD_POOLS = ThreadpoolController()


def _fit_with_threshold(model: Any, training: TrainingSet) -> Any:
    """Fit `model` on `training`. For two classes and a metric other than accuracy, tune its threshold on the inner
    folds.
    """
    X, y, classes = training.X, training.y, training.classes
    if training.class_weight and classes is not None and len(classes) == 2 and training.folds:
        rare_index = int(np.sum(y == classes[1]) <= len(y) / 2)
        truth = np.concatenate([y[test] == classes[rare_index] for _, test in training.folds])
        probabilities = np.concatenate(
            [
                clone(model).fit(X[train], y[train]).predict_proba(X[held_out])[:, rare_index]
                for train, held_out in training.folds
            ]
        )
        if truth.min() == truth.max():  # The inner folds test only one class.
            return model.fit(X, y)
        threshold = float(f"{max(select_threshold(truth, probabilities, training.metric.name), 0):.4g}")
        model = FixedThresholdClassifier(
            model, threshold=threshold, pos_label=classes.tolist()[rare_index], response_method="predict_proba"
        )
    return model.fit(X, y)


def fit_trivial_model(training: TrainingSet) -> Any:
    """Fit a model that predicts the majority class or the training mean."""
    return (DummyClassifier() if training.task == CLASSIFICATION else DummyRegressor()).fit(training.X, training.y)


def _fit_regularized_model(training: TrainingSet, *steps: Any) -> Any:
    """Return a ridge or logistic regression pipeline fitted on `training`, with its penalty tuned on inner folds.

    The pipeline standardizes the columns, and then applies the scikit-learn transformers `steps`.
    """
    penalties = [10.0**power for power in range(-4, 5)]
    if training.task == CLASSIFICATION:
        models = [
            LogisticRegression(alpha=alpha, class_weight=training.class_weight, max_iter=1000)
            for alpha in reversed(penalties)
        ]
    else:
        models = [Ridge(10 * alpha) for alpha in reversed(penalties)]
    preprocessor = make_pipeline(StandardScaler(), *steps)
    # The preprocessor uses no labels, so it is fitted once for the search.
    best_model = replace(training, X=preprocessor.fit_transform(training.X)).select_model(models, 3, 5)
    return _fit_with_threshold(make_pipeline(StandardScaler(), *steps, best_model), training)


def fit_linear_model(training: TrainingSet) -> Any:
    """Fit a ridge or logistic regression with a tuned penalty."""
    return _fit_regularized_model(training)


def fit_rbf_svm(training: TrainingSet) -> Any:
    """Fit an RBF SVM, tuned by the same search as the quantum kernel."""
    return training.fit_svm(training.make_svm("rbf"))


def fit_random_forest(training: TrainingSet) -> Any:
    """Fit a random forest, with at most `_ROWS_PER_TREE` rows for each tree."""
    max_samples = _ROWS_PER_TREE if len(training.y) > _ROWS_PER_TREE else None
    if training.task != CLASSIFICATION:
        feature_fraction = 1.0 if training.X.shape[1] <= 4 else 0.5
        model = RandomForestRegressor(max_features=feature_fraction, min_samples_leaf=2)
    else:
        model = RandomForestClassifier(
            class_weight=training.class_weight, min_samples_leaf=1 + bool(training.class_weight)
        )
    return _fit_with_threshold(model.set_params(max_samples=max_samples, random_state=training.seed), training)


def _tune_boosting_size(model: Any, training: TrainingSet, validation_rows: Indices) -> dict[str, int]:
    """Return the `max_leaf_nodes` and `max_iter` of `model`, tuned on the first inner fold.

    The number of rounds comes from early stopping on `validation_rows`.
    """
    X, y, (train, test) = training.X, training.y, training.folds[0]
    weights = compute_sample_weight(training.class_weight, y[validation_rows]) if training.class_weight else None
    max_leaf_count = len(train) / (3 * model.min_samples_leaf)
    leaf_counts = [leaves for k, leaves in enumerate(_LEAF_COUNTS) if k < 2 or _LEAF_COUNTS[k - 1] < max_leaf_count]
    round_counts = {}

    def compute_loss(grid_index: int) -> float:
        candidate = clone(model).set_params(
            max_leaf_nodes=leaf_counts[grid_index], max_iter=_MAX_BOOSTING_ROUNDS, early_stopping=True
        )
        candidate.fit(X[train], y[train], X_val=X[validation_rows], y_val=y[validation_rows], sample_weight_val=weights)
        round_counts[grid_index] = candidate.n_iter_
        return training.compute_loss([predict_with_scores(candidate, X[test], training.classes)])

    start = min(len(leaf_counts) - 1, 2)
    grid_index = minimize_grid_loss(compute_loss, range(start - 1, start + 1), range(len(leaf_counts)))
    return {"max_leaf_nodes": leaf_counts[grid_index], "max_iter": max(round_counts[grid_index], _MIN_BOOSTING_ROUNDS)}


def fit_gradient_boosting(training: TrainingSet) -> Any:
    """Fit histogram gradient boosting with a tuned tree size and number of rounds."""
    y = training.y
    min_leaf_size = int(np.clip(len(y) // 20, 1, 20))  # The default of 20 would leave a small table with no splits.
    model = HistGradientBoostingRegressor()
    if training.task == CLASSIFICATION:
        model = HistGradientBoostingClassifier(class_weight=training.class_weight)
    bin_count = int(np.clip(len(y) // 8, 32, 255))
    model.set_params(
        min_samples_leaf=min_leaf_size, max_bins=bin_count, early_stopping=False, random_state=training.seed
    )
    for train, test in training.folds[:1]:
        validation_rows = test if training.classes is None else test[np.isin(y[test], y[train])]
        if len(validation_rows):
            model.set_params(**_tune_boosting_size(model, training, validation_rows))
    return _fit_with_threshold(model, training)


def fit_exhaustive_rbf_svm(training: TrainingSet) -> Any:
    """Fit an RBF SVM with an exhaustive search of its hyperparameters."""
    return training.fit_svm(training.make_svm(KernelSearch(["rbf"], thorough=True)))


def fit_quadratic_model(training: TrainingSet) -> Any:
    """Fit a regularized model on all degree-2 products or, for a wide table, on quadratic splines of each column."""
    if training.X.shape[1] ** 2 > 2 * _MAX_PRODUCT_COUNT:
        return _fit_regularized_model(training, SplineTransformer(n_knots=3, degree=2))
    return _fit_regularized_model(training, PolynomialFeatures(include_bias=False))


def fit_nearest_neighbours(training: TrainingSet) -> Any:
    """Fit a distance-weighted nearest-neighbour model with a tuned number of neighbours."""
    estimator_class = KNeighborsClassifier if training.task == CLASSIFICATION else KNeighborsRegressor
    max_neighbours = min((len(train) for train, _ in training.folds), default=1)
    models = [
        make_pipeline(StandardScaler(), estimator_class(k, weights="distance"))
        for k in (1, 3, 7, 15, 31, 63)
        if k <= max_neighbours
    ]
    return _fit_with_threshold(training.select_model(models, 0, min(2, len(models) - 1)), training)


def fit_extra_trees(training: TrainingSet) -> Any:
    """Fit extremely randomized trees with a tuned minimum leaf size."""
    model = ExtraTreesRegressor()
    if training.task == CLASSIFICATION:
        model = ExtraTreesClassifier(max_features=0.5, class_weight=training.class_weight)
    model.set_params(random_state=training.seed)
    if len(training.y) > _ROWS_PER_TREE:
        model.set_params(bootstrap=True, max_samples=2 * _ROWS_PER_TREE)
    models = [clone(model).set_params(min_samples_leaf=leaf_size, n_estimators=30) for leaf_size in (1, 3, 10, 30)]
    return _fit_with_threshold(training.select_model(models, 0, 1).set_params(n_estimators=200), training)


def _fit_serially(fit: Fitter, training: TrainingSet) -> Any:
    """Return `fit(training)`, with OpenMP limited to one thread."""
    # Boosting's threads synchronize after every split, which costs more than it saves and stalls on a busy machine.
    with Workers(), _THREAD_POOLS.limit(limits=1, user_api="openmp"), config_context(skip_parameter_validation=True):
        return fit(training)


def _make_serial_fitter(fit: Fitter) -> Fitter:
    """Wrap `fit` so that it runs with OpenMP limited to one thread."""
    return partial(_fit_serially, fit)


def get_default_baselines(task: str) -> dict[str, Fitter]:
    """Return the fitting function of each baseline for `task` by name, with the trivial baseline first."""
    return {
        TRIVIAL_BASELINE_NAMES[task]: fit_trivial_model,
        "linear": _make_serial_fitter(fit_linear_model),
        "rbf_svm": fit_rbf_svm,
        "forest": _make_serial_fitter(fit_random_forest),
        "gradient_boosting": _make_serial_fitter(fit_gradient_boosting),
    }


def get_extended_baselines() -> dict[str, Fitter]:
    """Return the fitting functions, by name, that run only if the quantum model beats the default baselines."""
    return {
        "thorough_rbf_svm": fit_exhaustive_rbf_svm,
        "quadratic": _make_serial_fitter(fit_quadratic_model),
        "neighbours": _make_serial_fitter(fit_nearest_neighbours),
        "extra_trees": _make_serial_fitter(fit_extra_trees),
    }
