"""The sequence study: compare a reservoir classifier with classical ones on a file of labelled sequences."""

from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from ketlearn.backends import Cost
from ketlearn.backends.model_api import LossTarget, TieTolerance, count_request_cost
from ketlearn.datasets.io.sequences import Sequences, read_sequences
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.reservoirs import Panel, ReservoirClassifier, ReservoirForecaster
from ketlearn.runtime.cluster import map_on_cluster
from ketlearn.studies.findings import Findings, Progress, hide_progress
from ketlearn.studies.hardware import SIMULATED, Hardware, ReportPart
from ketlearn.studies.hardware.series_recommendation import recommend_reservoir_model, select_plan
from ketlearn.studies.number_formatting import format_count
from ketlearn.studies.series.forecast_files import forecast_file
from ketlearn.studies.series.forecast_report import describe_reservoir, describe_simulation
from ketlearn.studies.series.reservoir_baselines import fit_extended_sequence_baselines, fit_sequence_baselines
from ketlearn.studies.tables.predict import predict_table
from ketlearn.studies.verdict import QUANTUM, Comparison, Fold, Verdict, make_split, predict_with_scores, select_metric

_LABELS = {
    QUANTUM: "quantum reservoir",
    "majority": "commonest class",
    "linear": "linear classifier of each step",
    "nearest_neighbour": "nearest neighbour",
    "echo_state_network": "echo state network",
    "forest": "random forest",
    "larger_network": "larger echo state network",
}
_MIN_SEQUENCES_PER_CLASS = 2


def _fit_final_model(
    model: ReservoirClassifier, X: Any, y: Any, hardware: Hardware, has_signal: bool
) -> tuple[ReservoirClassifier, ReportPart]:
    """Return the fitted `model`, refitted on the backend of `hardware` if it has one, and the report part
    on its cost.
    """
    score_check, exact_score = None, model.validation_score_
    if hardware.backend is not None:
        model = clone(model).set_params(backend=hardware.backend).fit(X, y)
        score_check = "accuracy in validation", model.validation_score_, exact_score

    def count_sequence_cost(sequences: Any) -> Cost:  # Fitting and predicting need the same measurements.
        return count_request_cost(
            hardware.target_device, lambda backend: copy(model).set_params(backend=backend).predict(sequences)
        )

    plan = select_plan(model, lambda candidate: candidate.fit(X, y), hardware)
    recommendation = recommend_reservoir_model(
        model, plan, "accuracy", lambda loss: 1 - loss, LossTarget(1 - exact_score, TieTolerance(len(y)))
    )
    costs = {
        "training": count_sequence_cost(X),
        "classifying the longest sequence": count_sequence_cost([max(X, key=len)]),
    }
    return model, hardware.with_plan(model.plan_).describe_costs(
        costs, score_check, recommendation=recommendation, has_signal=has_signal
    )


def _describe_sequences(name: str, sequences: Sequences, n_classes: int, n_distinct: int) -> str:
    """Return the report's paragraph on the file `name`, in which `n_distinct` of `sequences` are not duplicates."""
    X, _, n_filled = sequences
    steps = " to ".join(f"{n:,}" for n in sorted({min(map(len, X)), max(map(len, X))}))
    text = (
        f"{name} has {format_count(len(X), 'sequence')} of {steps} steps, with "
        f"{format_count(X[0].shape[1], 'input')}, in {n_classes} classes."
    )
    if n_filled:
        text += f" Missing values that were interpolated: {n_filled:,}."
    if n_distinct < len(X):
        text += f" Sequences that copy another, and so are never scored: {len(X) - n_distinct:,}."
    return text


def fit_sequences(
    path: Path,
    task: str | None = None,
    seed: int = 0,
    progress: Progress = hide_progress,
    hardware: Hardware = SIMULATED,
    metric: str = "auto",
) -> Findings:
    """Cross-validate a reservoir classifier and the baselines on the sequence file at `path`, and return
    the findings.
    """
    if task not in (None, CLASSIFICATION):
        raise ValueError(f"A sequence file is a classification task, so --task cannot be {task!r}.")
    sequences = read_sequences(path)
    X, y, _ = sequences
    if y is None:
        raise ValueError(f"{path} has no class labels to learn from.")
    classes, counts = np.unique(y, return_counts=True)
    if len(classes) < 2 or counts.min() < _MIN_SEQUENCES_PER_CLASS:
        hint = (
            "" if path.suffix.lower() == ".ts" else " For an ordinary table, give --target with the column to predict."
        )
        raise ValueError(
            f"Training needs two or more classes with at least {_MIN_SEQUENCES_PER_CLASS} sequences each, but {path} "
            f"has {len(classes)}, and class {str(classes[counts.argmin()])!r} has {counts.min()} of them.{hint}"
        )
    resolved_metric = select_metric(metric, CLASSIFICATION, y)
    model = ReservoirClassifier(random_state=seed).fit(X, y)
    first_indices: dict[tuple[bytes, Any], int] = {}
    originals = np.array([first_indices.setdefault((sequence.tobytes(), y[k]), k) for k, sequence in enumerate(X)])
    split, n_features = make_split(y, CLASSIFICATION, seed, originals=originals), model.coef_.shape[1]

    def fit_default_models(X: Any, y: Any, n_nodes: int, seed: int) -> dict[str, Any]:
        return {
            QUANTUM: ReservoirClassifier(random_state=seed).fit(X, y),
            **fit_sequence_baselines(X, y, n_nodes, seed),
        }

    def cross_predict(fit: Callable[..., dict[str, Any]], description: str) -> list[dict[str, Any]]:
        def predict_fold(fold: Fold) -> dict[str, Any]:
            X_train, X_test = ([X[k] for k in rows] for rows in fold)
            return {
                name: predict_with_scores(classifier, X_test, classes)
                for name, classifier in fit(X_train, y[fold[0]], n_features, seed).items()
            }

        results = map_on_cluster(predict_fold, split.folds)
        return [next(results) for _ in progress(split.folds, description)]

    fold_predictions, baseline_fitters = (
        cross_predict(fit_default_models, "Testing each fold"),
        [fit_sequence_baselines],
    )
    comparison = Comparison.from_folds(CLASSIFICATION, y, split, fold_predictions, "majority", resolved_metric)
    if comparison.outcome == "quantum":
        baseline_fitters.append(fit_extended_sequence_baselines)
        fold_predictions = [
            a | b
            for a, b in zip(
                fold_predictions, cross_predict(baseline_fitters[1], "Trying harder baselines"), strict=True
            )
        ]
        comparison = Comparison.from_folds(CLASSIFICATION, y, split, fold_predictions, "majority", resolved_metric)
    verdict = Verdict(comparison, _LABELS, "sequence")
    model, costs = _fit_final_model(model, X, y, hardware, comparison.has_signal())
    method = (
        f"Every model was tested on {split.method}, and tuned on the other sequences. The echo state network has as "
        "many nodes as the reservoir has features. The nearest neighbour compares sequences stretched to one length."
    )
    simulation = describe_simulation(model.simulation_error_, hardware)
    data_text = _describe_sequences(path.name, sequences, len(classes), len(first_indices))
    return Findings(
        title=f"Classifying the sequences of {path.name}",
        headline=verdict.headline,
        verdict=[
            verdict.describe_evidence(),
            f"{data_text} {describe_reservoir(model)}",
            *filter(None, [simulation.sentence]),
            costs.sentence,
        ],
        sections=[verdict.build_scores_section(method), verdict.build_errors_section("the class"), *costs.sections],
        summary={
            **verdict.to_summary(),
            "n_rows": len(X),
            "n_features": X[0].shape[1],
            "seed": seed,
            **simulation.summary,
            **costs.summary,
        },
        model=model,
        baselines=lambda: {
            name: classifier for fit in baseline_fitters for name, classifier in fit(X, y, n_features, seed).items()
        },
    )


def predict_sequences(
    model: Any, path: Path, decimal: str | None = None, sheet: str | None = None, day_first: bool | None = None
) -> pd.DataFrame:
    """Return the predictions of the reservoir `model` for the file at `path`.

    A classifier gives a class for each sequence, a forecaster continues the series, and a regressor predicts each row.
    """
    if isinstance(model, ReservoirClassifier):
        if decimal or sheet:
            raise ValueError("--decimal and --sheet apply to tables only, and this model reads sequence files.")
        return pd.DataFrame({"prediction": model.predict(read_sequences(path).X)})
    if isinstance(model, ReservoirForecaster | Panel):
        return forecast_file(model, path, decimal, sheet, day_first)
    return predict_table(model, path, decimal, sheet)
