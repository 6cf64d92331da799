"""An evolution-kernel model of graphs, beside classical ones, under nested cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from ketlearn.graphs import GraphClassifier, GraphRegressor
from ketlearn.graphs.estimators import resolve_feature_and_depth
from ketlearn.graphs.packing import GraphSet
from ketlearn.plotting.searches import plot_trials
from ketlearn.runtime.cluster import map_on_cluster
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.studies.findings import Findings, Progress, Section, hide_progress
from ketlearn.studies.graphs.baselines import MAX_GRAM_COUNT, Baseline, GraphTask, make_trivial_baseline
from ketlearn.studies.hardware import SIMULATED, Hardware
from ketlearn.studies.hardware.graph_recommendation import describe_cost
from ketlearn.studies.number_formatting import format_count
from ketlearn.studies.tables.folds import TargetScale
from ketlearn.studies.verdict import QUANTUM, Comparison, Fold, Predictions, Split, Verdict, predict_with_scores

GraphModel = GraphClassifier | GraphRegressor
FoldPredictions = dict[str, list[Predictions]]
"""For each model name, its predictions in each fold."""

QUANTUM_LABEL = "quantum evolution kernel"
_FEATURE_NAMES = {"energy": "energy histograms of the whole state", "local": "exact local observables"}


def make_quantum_model(task: GraphTask, **params: Any) -> GraphModel:
    """Return an unfitted `GraphClassifier` or `GraphRegressor` for `task`, constructed with `params`.

    Its `feature` and `depth` parameters are resolved once from the structure of all graphs, without their
    targets, so that all cross-validation folds share them.
    """
    estimator_class = GraphRegressor if task.classes is None else GraphClassifier
    model = estimator_class(scoring=task.metric.name, random_state=task.seed, **params)
    feature, depth = resolve_feature_and_depth(
        GraphSet.pack(task.graphs), model.hamiltonian, model.depth, model.feature
    )
    return model.set_params(feature=feature, depth=depth)


def predict_fold(model: GraphModel, task: GraphTask, fold: Fold) -> Predictions:
    """Fit a clone of `model` on the training graphs of `fold`, and return its predictions for the test graphs."""
    train, test = ([task.graphs[row] for row in rows] for rows in fold)
    return predict_with_scores(task.fit_model(clone(model), train, fold[0]), test, task.classes)


def cross_predict_baselines(
    baselines: Mapping[str, Baseline], task: GraphTask, split: Split, progress: Progress = hide_progress
) -> FoldPredictions:
    """Return the held-out predictions of each of `baselines`, for each fold of `split`."""
    description = "Testing the classical models"
    return {name: baselines[name].cross_predict(task, split.folds) for name in progress(list(baselines), description)}


def compare_predictions(task: GraphTask, split: Split, predictions: FoldPredictions) -> Comparison:
    """Return the comparison of `predictions`, made on the folds of `split`, with the targets of `task`."""
    folds = [dict(zip(predictions, fold, strict=True)) for fold in zip(*predictions.values(), strict=True)]
    return Comparison.from_folds(
        task.metric.task, task.y, split, folds, next(iter(make_trivial_baseline(task))), task.metric
    )


def _build_pulses_section(model: GraphModel) -> Section:
    """Return the report section on the pulse angles and evolution times that the graph `model`'s search selected."""
    kernel = model.kernel_
    table = pd.DataFrame({"free evolution before it": [0.0, *kernel.times], "pulse angle": kernel.pulses})
    text = (
        f"The best of {len(model.trial_errors_)} trials of Bayesian optimisation on all the training data, with "
        f"mu = {kernel.mu:.3g} and C = {model.svm_.C_:g}. Each test fold had a search of its own."
    )
    return Section("Pulses", [text], table, lambda figure: plot_trials(figure.subplots(), model.trial_errors_))


@dataclass(frozen=True)
class GraphStudy:
    """The comparison of models that the studies of a graph directory and of a table of molecules share."""

    task: GraphTask
    split: Split
    baselines: Mapping[str, Baseline]
    extended_baselines: Mapping[str, Baseline]
    """Tried only if the quantum model beats all the others."""
    unit: str = "graph"
    feature: str = "auto"
    n_train: int | None = None
    """The final model learns from this many graphs, or from all."""
    target_scale: TargetScale | None = None
    """If given, `task` holds its transformed targets and its tuning metric."""

    @property
    def _target(self) -> TargetScale:
        """The metric and the scale on which models learn the target: `target_scale`, or by default the linear scale."""
        return self.target_scale or TargetScale(self.task.metric)

    def _compare_in_target_units(self, predictions: FoldPredictions) -> Comparison:
        """Score `predictions` in the units of the target."""
        target = self._target
        task = replace(self.task, y=target.restore_units(Predictions(self.task.y)).values, metric=target.metric)
        restored = {name: list(map(target.restore_units, folds)) for name, folds in predictions.items()}
        return compare_predictions(task, self.split, restored)

    @property
    def _training_task(self) -> GraphTask:
        """`task` restricted to its first `n_train` graphs."""
        task, n = self.task, self.n_train
        return replace(
            task, graphs=task.graphs[:n], y=task.y[:n], groups=None if task.groups is None else task.groups[:n]
        )

    def _cross_predict_and_fit(self, progress: Progress) -> tuple[GraphModel, list[Predictions]]:
        """Return the quantum model fitted to all training graphs, and its held-out predictions for each fold."""
        task, training = self.task, self._training_task
        model = make_quantum_model(task, feature=self.feature)
        predictions, results = [], map_on_cluster(lambda fold: predict_fold(model, task, fold), self.split.folds)
        for fold in progress([*self.split.folds, None], f"Testing each fold, then training on all {self.unit}s"):
            if fold is None:
                final_model = training.fit_model(clone(model), training.graphs, np.arange(len(training.y)))
            else:
                predictions.append(next(results))
        return final_model, predictions

    def run_comparison(
        self,
        title: str,
        target: str,
        description: Sequence[str],
        progress: Progress = hide_progress,
        hardware: Hardware = SIMULATED,
    ) -> Findings:
        """Cross-validate the quantum model and the baselines, and return the findings under `title`.

        `target` names the predicted value in the report, and `description` holds sentences on the data.
        """
        task, split, n_graphs = self.task, self.split, len(self.task.y)
        operation = f"Comparing kernels on {format_count(n_graphs, self.unit)}"
        hint = "Use fewer, or fit a graph model in Python."
        require_memory(8 * MAX_GRAM_COUNT * n_graphs**2, resolve_memory_limit(), operation, hint)
        model, quantum_predictions = self._cross_predict_and_fit(progress)
        baselines, notes = {**make_trivial_baseline(task), **self.baselines}, []
        predictions = {QUANTUM: quantum_predictions, **cross_predict_baselines(baselines, task, split, progress)}
        comparison = self._compare_in_target_units(predictions)
        is_challenged = comparison.outcome == "quantum"
        if is_challenged:
            baselines |= self.extended_baselines
            comparison = self._compare_in_target_units(
                predictions | cross_predict_baselines(self.extended_baselines, task, split, progress)
            )
            ending = "it beat those too" if comparison.outcome == "quantum" else "its win did not survive them"
            notes.append(
                f"It beat the usual baselines, so {format_count(len(self.extended_baselines), 'harder one')} ran, and "
                f"{ending}."
            )

        verdict = Verdict(comparison, {QUANTUM: QUANTUM_LABEL} | {k: b.label for k, b in baselines.items()}, self.unit)
        if "size" in baselines and "size" not in (comparison.select_best_model(), comparison.reference_baseline):
            notes.insert(0, verdict.describe_difference("size"))
        features = (
            f"Each {self.unit} is described by {_FEATURE_NAMES[model.feature]}, after Ising evolution of depth "
            f"{model.depth}."
        )
        method = f"Every model was tested on {split.method}. All tuning saw only the training {self.unit}s."
        costs = describe_cost(model, self._training_task, hardware)
        return Findings(
            title=title,
            headline=verdict.headline,
            verdict=[
                verdict.describe_evidence(*notes),
                " ".join(filter(None, [*description, features])),
                costs.sentence,
            ],
            sections=[verdict.build_scores_section(method), verdict.build_errors_section(target), *costs.sections],
            appendix=[_build_pulses_section(model)],
            summary={
                **verdict.to_summary(*notes),
                "harder_search": is_challenged,
                "n_rows": len(self._training_task.y),
                "n_features": model.bins_[1] - model.bins_[0],
                "feature": model.feature,
                "depth": model.depth,
                "pulses": list(model.kernel_.pulses),
                "times": list(model.kernel_.times),
                "seed": task.seed,
                **costs.summary,
            },
            model=self._target.wrap_model(model),
            baselines=lambda: {
                name: self._target.wrap_model(baseline.fit(self._training_task)) for name, baseline in baselines.items()
            },
        )
