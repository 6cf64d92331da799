"""Recommend the cheapest device model of a table that ties with the quantum model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import clone

from ketlearn.arrays import Floats
from ketlearn.backends import Cost, DryRun, Simulator
from ketlearn.backends.model_api import (
    LossTarget,
    has_auto_shots,
    limit_budget_fraction,
    make_surrogate_backend,
    search_cheapest_tie,
)
from ketlearn.errors import ConcentrationWarning
from ketlearn.feature_maps import LayeredMap
from ketlearn.kernels import QSVC, QSVR, BoundedScaler
from ketlearn.kernels.gram import count_entries
from ketlearn.kernels.quantum.base import copy_with_backend, copy_with_exact_simulator
from ketlearn.kernels.search.device_candidates import (
    RESCALED,
    SHOT_ROBUST,
    make_shot_robust_kernel,
    measures_row_pairs,
    rescale_kernel,
)
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.studies.hardware.description import CurvePoint, Hardware, Recommendation, make_tie_tolerance
from ketlearn.studies.tables.baselines import TRIVIAL_BASELINE_NAMES
from ketlearn.studies.tables.code_generation import CodeGenerator
from ketlearn.studies.tables.folds import EncodedFold, TableExperiment
from ketlearn.studies.tables.tuning import TrainingSet
from ketlearn.studies.verdict import QUANTUM, Comparison, Fold, Predictions

_MAX_ROW_COUNT = 1500
# Multiples of the planned shots: those that may be recommended, and those that the report always shows.
_SEARCHED_SHOT_FACTORS = (1, 2, 4)
_REPORTED_SHOT_FACTORS = (1 / 16, 1 / 4, 4)
_MIN_SHOTS = 4
_PLANNED = "planned"


def clone_with_best_params(fitted: QSVC | QSVR, **params: Any) -> QSVC | QSVR:
    """Return an unfitted copy of `fitted` with its `best_params_`, overridden by `params`."""
    return clone(fitted).set_params(**{**fitted.best_params_, **params})


def _clone_on_simulator(fitted: QSVC | QSVR) -> QSVC | QSVR:
    """Return an unfitted copy of `fitted`, with its selected kernel and hyperparameters, on the exact simulator."""
    return clone_with_best_params(fitted, backend=None, kernel=copy_with_exact_simulator(fitted.kernel_))


def scale_rows(fitted: QSVC | QSVR, X: Floats) -> Floats:
    """Return `X` transformed by the scaler of `fitted`, if it has one."""
    return X if fitted.scaler_ is None else fitted.scaler_.transform(X)


def _rebuild_for_fold(planned: QSVC | QSVR, fold_model: Any, training: TrainingSet) -> QSVC | QSVR:
    """Return an unfitted SVM like `planned`, the model selected for the device, to train on one fold's `training` rows.

    It has the same kernel variant and landmark count. The kernel comes from the fold's tuned `fold_model`, or is built
    from `training`, so that no test row leaks. Only if neither suits is the kernel of `planned` reused.
    """
    variant = planned.plan_.kernel_variant if planned.plan_ else None
    landmark_count, has_row_pairs = planned.n_landmarks_, measures_row_pairs(planned.kernel_)
    is_similar = isinstance(fold_model, QSVC | QSVR) and measures_row_pairs(fold_model.kernel_) == has_row_pairs
    if variant == SHOT_ROBUST or not (is_similar or has_row_pairs):
        kernel = make_shot_robust_kernel(BoundedScaler().fit(training.X)._transform_array(training.X))
        return training.make_svm(kernel, n_landmarks=landmark_count)
    model = _clone_on_simulator(fold_model if is_similar else planned).set_params(C="auto", n_landmarks=landmark_count)
    return model.set_params(kernel=rescale_kernel(model.kernel)) if variant == RESCALED else model


class _OuterFoldEvaluator:
    """Scores the SVM selected for a device on the outer cross-validation folds, or on a sample of a large fold."""

    def __init__(
        self, experiment: TableExperiment, models: Sequence[Any], fold_predictions: Sequence[Mapping[str, Predictions]]
    ) -> None:
        self.experiment, self.models, seed = experiment, models, experiment.training.seed
        self.trivial_baseline = TRIVIAL_BASELINE_NAMES[experiment.training.task]
        is_classification = experiment.classes is not None
        self.folds, self.fold_predictions = [], []
        tested_folds: list[Fold] = []
        self.is_sampled = max(len(fold.training.y) for fold in experiment.folds) > _MAX_ROW_COUNT
        for fold, (train, test), predictions in zip(
            experiment.folds, experiment.split.folds, fold_predictions, strict=True
        ):
            if self.is_sampled and sum(len(test_rows) for _, test_rows in tested_folds) >= _MAX_ROW_COUNT:
                break
            train_sample, test_sample = (
                sample_rows(len(rows), _MAX_ROW_COUNT, seed, classes=experiment.y[rows] if is_classification else None)
                for rows in (train, test)
            )
            self.folds.append(
                EncodedFold(fold.encoder, fold.training.take_rows(train_sample), fold.X_test[test_sample])
            )
            self.fold_predictions.append(
                {name: predictions[name].take_rows(test_sample) for name in (QUANTUM, self.trivial_baseline)}
            )
            tested_folds.append((train[train_sample], test[test_sample]))
        self.split = experiment.split._replace(folds=tested_folds)
        if self.is_sampled and isinstance(models[0], QSVC | QSVR):  # Both sides must learn from the same rows.
            for fold, model, predictions in zip(self.folds, models, self.fold_predictions, strict=False):
                predictions[QUANTUM] = self._predict_fold(_clone_on_simulator(model), fold)

    def _predict_fold(self, model: QSVC | QSVR, fold: EncodedFold) -> Predictions:
        """Fit `model` on the training rows of `fold`, and return its predictions for the test rows."""
        return self.experiment.predict_targets(fold.training.fit_svm(model), fold.X_test)

    def _compare_predictions(self, fold_predictions: Sequence[Mapping[str, Predictions]]) -> Comparison:
        """Return the comparison of `fold_predictions`, which maps model names to predictions for each tested fold."""
        metric = self.experiment.target.metric
        return Comparison.from_folds(
            metric.task, self.experiment.y, self.split, fold_predictions, self.trivial_baseline, metric
        )

    def compute_reference(self) -> tuple[float, LossTarget]:
        """Return the quantum model's test score, and the `LossTarget` that a device configuration must meet.

        The target holds the model's loss (its distance from a perfect score) and the largest excess loss that counts
        as equal.
        """
        metric, comparison = self.experiment.target.metric, self._compare_predictions(self.fold_predictions)
        score = comparison.values[QUANTUM]
        tolerance = make_tie_tolerance(metric, len(comparison.truth), comparison.headroom)
        return score, LossTarget(abs(metric.perfect - score), tolerance)

    def compare_variant(self, planned: QSVC | QSVR, backend: Any) -> Comparison:
        """Refit `planned`, the SVM selected for the device, on each fold on `backend`, and compare it with all models.

        In the returned comparison, its name is `_PLANNED`.
        """
        fold_predictions = []
        for fold, fold_model, predictions in zip(self.folds, self.models, self.fold_predictions, strict=False):
            model = _rebuild_for_fold(planned, fold_model, fold.training).set_params(backend=backend)
            fold_predictions.append({**predictions, _PLANNED: self._predict_fold(model, fold)})
        return self._compare_predictions(fold_predictions)


def _select_for_device(model: QSVC | QSVR, training: TrainingSet, hardware: Hardware) -> QSVC | QSVR:
    """Return a clone of the SVM `model`, whose `plan_` holds the kernel and shot count selected for the device.

    It is fitted to a sample of `training`, with a proportional part of the budget, on a dry run that submits no job.
    """
    classes = None if training.classes is None else training.y
    sample = training.take_rows(sample_rows(len(training.y), _MAX_ROW_COUNT, training.seed, classes=classes))
    device = limit_budget_fraction(hardware.auto_shots_device, len(sample.y) / len(training.y))
    return sample.fit_svm(clone(model).set_params(backend=DryRun(device)))


def recommend_table_model(
    device_model: QSVC | QSVR,
    fitted: Any,
    experiment: TableExperiment,
    models: Sequence[Any],
    fold_predictions: Sequence[Mapping[str, Predictions]],
    hardware: Hardware,
) -> Recommendation:
    """Recommend the fewest shots at which a device's SVM scores within tolerance of the quantum model on test rows.

    The SVM is `fitted` if that has already selected its shots for the device, and otherwise the configuration that the
    unfitted `device_model` selects. If no shot count is within tolerance, recommend the cheapest that is near the best.
    `models` holds each fold's fitted quantum model, and `fold_predictions` all models' predictions.
    """
    training, metric = experiment.training, experiment.target.metric
    evaluator = _OuterFoldEvaluator(experiment, models, fold_predictions)
    reference_score, target = evaluator.compute_reference()
    has_plan = has_auto_shots(hardware.backend) and isinstance(fitted, QSVC | QSVR) and fitted.plan_ is not None
    planned: Any = fitted if has_plan else _select_for_device(device_model, training, hardware)
    rows, planned_shots = scale_rows(planned, training.X), planned.plan_.shots
    points: dict[int, CurvePoint] = {}
    comparisons: dict[int, Comparison] = {}

    def count_cost(shots: int) -> Cost:
        kernel = copy_with_backend(planned.kernel_, clone(hardware.target_device).set_params(shots=shots))
        return kernel.usage(rows, count_entries(len(rows), planned.n_landmarks_))

    def list_shot_counts(factors: Sequence[float]) -> list[int]:
        counts = [int(factor * planned_shots) for factor in factors if factor * planned_shots >= _MIN_SHOTS]
        return [shots for shots in counts if shots <= planned_shots or hardware.is_within_budget(count_cost(shots))]

    def compute_loss(shots: int) -> float:
        if shots not in points:
            with_gate_noise = not measures_row_pairs(planned.kernel_)
            sampler = make_surrogate_backend(hardware.target_device, shots, training.seed, with_gate_noise)
            comparisons[shots] = evaluator.compare_variant(planned, sampler.set_params(tolerance=hardware.tolerance))
            points[shots] = CurvePoint(shots, count_cost(shots), comparisons[shots].values[_PLANNED])
        return abs(metric.perfect - points[shots].score)

    with warnings.catch_warnings(action="ignore", category=ConcentrationWarning):
        result = search_cheapest_tie(list_shot_counts(_SEARCHED_SHOT_FACTORS), compute_loss, target)
        for shots in list_shot_counts(_REPORTED_SHOT_FACTORS):
            compute_loss(shots)
    recommended = points[(result.tie or result.cheapest_near_best).option]
    curve = [points[shots] for shots in sorted(points)]
    code = _generate_code(_clone_on_simulator(planned).set_params(C="auto"), rows.shape[1])
    n_sampled = len(evaluator.folds[0].training.y) if evaluator.is_sampled else None
    ties = result.tie is not None
    has_signal = ties or comparisons[recommended.shots].has_signal(_PLANNED)
    return Recommendation(
        code, recommended, metric.label, metric.format_score, reference_score, ties, curve, n_sampled, has_signal
    )


def _generate_code(model: QSVC | QSVR, width: int) -> str:
    """Return Python source that constructs `model` for `width` input columns. This edits `model` in place.

    Simulator backends are omitted, and so are the feature map's weights if its seed reproduces them.
    """
    for part in model.get_params().values():
        if isinstance(getattr(part, "backend", None), Simulator):
            part.set_params(backend=None)
        if isinstance(part, LayeredMap):
            resolved = clone(part).set_params(weights=None).resolve(width)
            if np.array_equal(np.asarray(resolved.weights), np.asarray(part.weights)):
                part.set_params(weights=None)
    return CodeGenerator().format_value(model)
