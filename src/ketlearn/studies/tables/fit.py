"""The table study: compare a quantum model with classical ones under nested cross-validation."""

import warnings
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from sklearn.exceptions import ConvergenceWarning

from ketlearn.backends import Backend, Device
from ketlearn.errors import ConcentrationWarning, ResourceError
from ketlearn.persistence.codec import Encoder
from ketlearn.runtime.cluster import map_on_cluster
from ketlearn.studies.findings import Findings, Progress, hide_progress
from ketlearn.studies.hardware import SIMULATED, Hardware, ReportPart
from ketlearn.studies.hardware.table_recommendation import recommend_table_model
from ketlearn.studies.tables import baselines, sections
from ketlearn.studies.tables.baselines import Fitter
from ketlearn.studies.tables.code_generation import generate_baseline_code
from ketlearn.studies.tables.data import TableData
from ketlearn.studies.tables.folds import TableExperiment, build_experiment
from ketlearn.studies.tables.importance import compute_permutation_importance
from ketlearn.studies.tables.tuning import TrainingSet
from ketlearn.studies.verdict import QUANTUM, Comparison, Predictions, Verdict

UNENTANGLED = "unentangled"
EXHAUSTIVE_UNENTANGLED = "thorough_unentangled"
_ENTANGLEMENT_SENTENCES = {
    "tie": "Removing its entangling gates makes no clear difference.",
    "better": "Removing its entangling gates makes it worse.",
    "worse": "Removing its entangling gates makes it better.",
}


class Learner(Protocol):
    """Trains and describes the model that a table study compares with the baselines."""

    @property
    def label(self) -> str:
        """The model's name in the report."""

    def fit(self, training: TrainingSet, backend: Backend | None, final: bool = False) -> Any:
        """Return an estimator tuned and fitted on `training`, which runs on `backend`.

        Unless `final`, the estimator is only scored and not saved, so it may skip steps such as probability
        calibration.
        """

    def describe_model(self, fitted: Any, training: TrainingSet, data: TableData, columns: list[str]) -> ReportPart:
        """Return the report's appendix on the `fitted` model, whose encoded inputs are named `columns`."""

    def describe_simulation(self, fitted: Any, training: TrainingSet, error: float | None) -> ReportPart:
        """Return the report text, possibly empty, on simulating `fitted`. `error` is the largest estimate
        of any fit.
        """


@runtime_checkable
class CircuitLearner(Learner, Protocol):
    """A `Learner` whose circuit is known, so that it can be fitted without entangling gates and costed on hardware."""

    def fit_unentangled(self, training: TrainingSet, exhaustive: bool = False) -> Any:
        """Tune and fit the same model without entangling gates, over a larger search space if `exhaustive`."""

    def make_device_model(self, fitted: Any, training: TrainingSet) -> Any:
        """Return an unfitted kernel model that can replace `fitted` on a device, with its hyperparameters on "auto"."""

    def count_costs(self, fitted: Any, training: TrainingSet, hardware: Hardware) -> tuple[dict[str, Any], Any, str]:
        """Return (device costs by operation, score check, note) of `fitted`, for `Hardware.describe_costs`.

        The score check is (name, value with shots, exact value), or None if the backend takes no shots.
        """


class _CrossValidation:
    """Fits models on each fold of an experiment, and accumulates them and their test predictions."""

    def __init__(self, experiment: TableExperiment, progress: Progress) -> None:
        self.experiment, self.progress = experiment, progress
        self.fitters: dict[str, Fitter] = {}
        self.models: dict[str, list[Any]] = {}
        self.fold_predictions: list[dict[str, Predictions]] = [{} for _ in experiment.folds]

    def evaluate_models(self, fitters: Mapping[str, Fitter], description: str) -> Comparison:
        """Fit and test `fitters` on each fold, and return the comparison of all models evaluated so far.

        `description` labels the progress display.
        """
        experiment = self.experiment
        target, classes = experiment.target, experiment.classes

        def fit_and_predict(task: tuple[Fitter, TrainingSet, Any]) -> tuple[Any, Predictions]:
            fit, training, X_test = task
            model = _fit_without_warnings(fit, training)
            return model, target.predict_targets(model, X_test, classes)

        steps = [(fold_index, name) for fold_index in range(len(experiment.folds)) for name in fitters]
        results = map_on_cluster(
            fit_and_predict, [(fitters[name], *experiment.folds[fold_index][1:]) for fold_index, name in steps]
        )
        for fold_index, name in self.progress(steps, description):
            model, self.fold_predictions[fold_index][name] = next(results)
            self.models.setdefault(name, []).append(model)
        self.fitters |= fitters
        task = target.metric.task
        trivial_baseline = baselines.TRIVIAL_BASELINE_NAMES[task]
        controls = UNENTANGLED, EXHAUSTIVE_UNENTANGLED
        return Comparison.from_folds(
            task, experiment.y, experiment.split, self.fold_predictions, trivial_baseline, target.metric, controls
        )

    def get_tuned_model(self, name: str) -> Any:
        """Return the model `name` as fitted on the last fold, if that fold has the full table's encoded columns.

        Otherwise tune and fit it again on all rows, and return that.
        """
        fold, experiment = self.experiment.folds[-1], self.experiment
        has_same_columns = list(fold.encoder.get_feature_names_out()) == list(
            experiment.encoder.get_feature_names_out()
        )
        return (
            self.models[name][-1]
            if has_same_columns
            else _fit_without_warnings(self.fitters[name], experiment.training)
        )


def _fit_without_warnings(fit: Fitter, training: TrainingSet) -> Any:
    """Return `fit(training)` without the warnings about kernels, solvers and classes that the user cannot act on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConcentrationWarning)
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes|An ill-conditioned|Ill-conditioned")
        return fit(training)


def _compare_models(validation: _CrossValidation, learner: Learner, backend: Backend | None) -> Comparison:
    """Compare `learner` on `backend` with the default baselines and, only if it wins, with the extended ones."""
    default_fitters = {
        QUANTUM: lambda training: learner.fit(training, backend),
        **baselines.get_default_baselines(validation.experiment.training.task),
    }
    extended_fitters = baselines.get_extended_baselines()
    if isinstance(learner, CircuitLearner):
        default_fitters[UNENTANGLED] = learner.fit_unentangled
        extended_fitters[EXHAUSTIVE_UNENTANGLED] = lambda training: learner.fit_unentangled(training, True)
    comparison = validation.evaluate_models(default_fitters, "Testing each model on each fold")
    if comparison.outcome != "quantum":
        return comparison
    return validation.evaluate_models(
        extended_fitters, "The quantum model leads, so searching harder for a classical one"
    )


def _describe_entanglement(comparison: Comparison, with_scores: bool) -> str:
    """Return a sentence on the effect of removing the entangling gates, with both scores if `with_scores`."""
    if UNENTANGLED not in comparison.predictions:
        return ""
    sentence = _ENTANGLEMENT_SENTENCES[comparison.compare_to_baseline(UNENTANGLED)]
    if not with_scores:
        return sentence
    unentangled_score, entangled_score = (
        comparison.metric.format_score(comparison.values[name]) for name in (UNENTANGLED, QUANTUM)
    )
    effect = "helped" if comparison.compare_to_baseline(UNENTANGLED) == "better" else "did not help"
    return f"{sentence[:-1]} ({unentangled_score} without them, {entangled_score} with), so entanglement {effect}."


def _describe_hardware_cost(
    validation: _CrossValidation, learner: Learner, fitted: Any, hardware: Hardware, has_signal: bool
) -> ReportPart:
    """Return the report part on the hardware cost of `fitted`, or on why it cannot be costed.

    If `has_signal` (the model beats the trivial baseline), the part also recommends the cheapest device configuration
    that scores within tolerance of the quantum model.
    """
    if not isinstance(learner, CircuitLearner):
        return ReportPart("", [], {})
    experiment = validation.experiment
    training = experiment.training
    planned_hardware = hardware.with_plan(fitted.plan_)
    try:
        costs = learner.count_costs(fitted, training, planned_hardware)
        recommendation = None
        if has_signal:
            recommendation = recommend_table_model(
                learner.make_device_model(fitted, training),
                fitted,
                experiment,
                validation.models[QUANTUM],
                validation.fold_predictions,
                hardware,
            )
    except (ValueError, ResourceError) as error:  # The verdict is still valid if no device can prepare the state.
        return ReportPart(f"This model cannot be costed on hardware. {error}", [], {"hardware": {"recommended": None}})
    is_scored_on_backend = not isinstance(hardware.backend, Device)
    return planned_hardware.describe_costs(*costs, recommendation, is_scored_on_backend, has_signal)


def _describe_archive_error(model: Any) -> str:
    """Return a sentence on why `ketlearn.save` cannot store `model`, or an empty string if it can."""
    try:
        Encoder().encode(model)
    except ValueError as error:
        return f"The fitted model is in result.model, but is not written to model.ketlearn. {error}"
    return ""


def fit_table(
    data: TableData,
    learner: Learner,
    seed: int = 0,
    progress: Progress = hide_progress,
    hardware: Hardware = SIMULATED,
    metric: str = "auto",
) -> Findings:
    """Cross-validate the quantum model of `learner` and the baselines on `data`, and return the findings.

    The saved model is then trained on all rows, on the backend of `hardware`. `metric` is a metric's name or "auto".
    """
    experiment = build_experiment(data, metric, seed)
    target, encoder, training = experiment.target, experiment.encoder, experiment.training
    # A device charges for every fold, so it runs only the saved model.
    scoring_backend = hardware.simulator if isinstance(hardware.backend, Device) else hardware.backend
    validation = _CrossValidation(experiment, progress)
    comparison = _compare_models(validation, learner, scoring_backend)
    labels = baselines.LABELS | {
        QUANTUM: learner.label,
        UNENTANGLED: "circuit without entanglement",
        EXHAUSTIVE_UNENTANGLED: "thoroughly tuned circuit without entanglement",
    }
    verdict = Verdict(comparison, labels)
    best_baseline = comparison.select_best_model()
    explained_model = QUANTUM if comparison.outcome == "quantum" else best_baseline
    has_signal = comparison.outcome != "no_signal" and explained_model != comparison.trivial_baseline

    for step in progress(["train", "cost"], "Training on all rows, then costing hardware"):
        if step == "train":
            fitted = learner.fit(training, hardware.backend, final=True)
        else:
            costs = _describe_hardware_cost(validation, learner, fitted, hardware, comparison.has_signal())
    description = learner.describe_model(fitted, training, data, encoder.get_feature_names_out().tolist())
    importances = (
        compute_permutation_importance(experiment, validation.models[explained_model], validation.models["forest"][0])
        if has_signal
        else None
    )
    code = None
    if has_signal and comparison.outcome != "quantum":
        code = generate_baseline_code(validation.get_tuned_model(best_baseline), data, experiment)

    errors = [getattr(estimator, "simulation_error_", None) for estimator in (fitted, *validation.models[QUANTUM])]
    simulation = learner.describe_simulation(fitted, training, max(filter(None, errors), default=None))
    extra_sentences = [
        _describe_entanglement(comparison, bool(simulation.sentence)),
        *sections.describe_prediction_errors(verdict, data),
    ]
    if baselines.get_extended_baselines().keys() <= validation.models.keys():
        survived = "survived" if comparison.outcome == "quantum" else "did not survive"
        extra_sentences.append(f"Its lead over the usual baselines {survived} a second, harder classical search.")
    summary = verdict.to_summary(*extra_sentences)
    headline = " ".join([verdict.headline, *sections.describe_headline_caveat(data, comparison)])
    summary |= {"headline": headline, "verdict": f"{headline} {verdict.describe_evidence(*extra_sentences)}"}
    model = target.build_pipeline(encoder, fitted)
    model.target_name_ = data.target
    archive_error = "" if isinstance(learner, CircuitLearner) else _describe_archive_error(model)

    def refit_baselines() -> dict[str, Any]:
        return {
            name: target.build_pipeline(encoder, _fit_without_warnings(fit, training))
            for name, fit in fitters.items()
            if name != QUANTUM
        }

    fitters = validation.fitters
    method = (
        f"Every model was tested on {experiment.split.method}. Encoding, scaling and tuning saw only training rows."
    )
    return Findings(
        title=f"Predicting {data.target} from {data.name}",
        headline=headline,
        verdict=[
            verdict.describe_evidence(*extra_sentences),
            data.describe_data(),
            *filter(None, [simulation.sentence, costs.sentence, archive_error]),
        ],
        sections=[
            verdict.build_scores_section(method),
            *(
                []
                if importances is None
                else [sections.build_importance_section(importances, labels[explained_model], target.metric)]
            ),
            *simulation.sections,
            *costs.sections,
            *([] if code is None else [sections.build_code_section(code, labels[best_baseline])]),
        ],
        appendix=[
            verdict.build_errors_section(data.target),
            sections.build_columns_section(data, encoder),
            *description.sections,
        ],
        summary={
            **summary,
            "n_rows": len(data.y),
            "n_features": data.features.shape[1],
            **description.summary,
            **simulation.summary,
            **costs.summary,
            "target": data.target,
            "left_out": data.excluded_columns,
            "split": experiment.split.method,
            "suspects": data.suggested_options,
            "left_out_classes": data.excluded_classes,
            "importance": {} if importances is None else importances.to_dict(),
            "classical_code": code,
            "seed": seed,
        },
        model=model,
        baselines=refit_baselines,
        saves_model=not archive_error,
    )
