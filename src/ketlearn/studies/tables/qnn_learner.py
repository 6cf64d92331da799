"""The quantum neural network as `ketlearn fit --model qnn` trains it."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.class_weight import compute_sample_weight

from ketlearn.backends import Backend, Cost, Simulator, SupportsExpectations, Twin
from ketlearn.backends.capabilities import get_shot_count
from ketlearn.backends.gradients import ParameterShift
from ketlearn.backends.model_api import count_request_cost, get_max_error, has_auto_shots, record_simulations
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.feature_maps import CircuitMap
from ketlearn.kernels import KernelSearch
from ketlearn.kernels.search.scoring import HeldOutScorer
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.plotting.style import Figure
from ketlearn.plotting.variational import plot_log_curves
from ketlearn.studies.findings import Section
from ketlearn.studies.hardware import Hardware, ReportPart
from ketlearn.studies.number_formatting import format_count
from ketlearn.studies.tables.data import TableData
from ketlearn.studies.tables.kernel_learner import KernelLearner
from ketlearn.studies.tables.kernel_sections import build_circuit_section
from ketlearn.studies.tables.tuning import TrainingSet
from ketlearn.variational import LayeredAnsatz, QNNClassifier, QNNRegressor

_CHECK_ROW_COUNT = 100


def _fit_balanced(model: Any, training: TrainingSet) -> QNNClassifier:
    """Fit `model` with balanced class weights. For two classes, tune its threshold to the metric on the
    training rows.
    """
    X, y = training.X, training.y
    model.fit(X, y, compute_sample_weight("balanced", y))
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    model.offsets_ = np.log(counts / len(y))
    if len(counts) == 2 and training.metric.name in ("f1", "average_precision"):
        # Equal weights already suit the other metrics. The simulator gives the scores, so a device pays nothing.
        scores = copy(model).set_params(backend=None).decision_function(X)
        shift = np.array(
            [0.0, HeldOutScorer(training.metric.name, codes, np.ones(len(y)), 2).tune_threshold(scores[:, None])]
        )
        model.intercept_, model.offsets_ = model.intercept_ - shift, model.offsets_ + shift
    return model


@dataclass
class QNNLearner:
    """The `Learner` of a quantum neural network on a `LayeredAnsatz`."""

    label: str = "quantum neural network"

    def _fit_network(self, training: TrainingSet, backend: Backend | None = None, **ansatz_params: Any) -> Any:
        """Fit a network on `training`, with `ansatz_params` passed to `LayeredAnsatz`."""
        estimator_class = QNNClassifier if training.task == CLASSIFICATION else QNNRegressor
        model = estimator_class(LayeredAnsatz(**ansatz_params), backend=backend, random_state=training.seed)
        return _fit_balanced(model, training) if training.class_weight else model.fit(training.X, training.y)

    def fit(self, training: TrainingSet, backend: Backend | None, final: bool = False) -> Any:
        """Return a quantum neural network trained on `training` on the simulator, with `backend` attached.

        If `backend` has `shots="auto"`, the network's readout is also refitted on `backend`. `final` is unused.
        """
        if has_auto_shots(backend):
            return self._fit_network(training, backend)
        return self._fit_network(training).set_params(backend=backend)

    def fit_unentangled(self, training: TrainingSet, exhaustive: bool = False) -> Any:
        """Fit the network without entangling gates or, if `exhaustive`, the best unentangled kernel SVM."""
        if exhaustive:
            return KernelLearner().fit_unentangled(training, exhaustive)
        return self._fit_network(training, entangle=False)

    def describe_simulation(self, fitted: Any, training: TrainingSet, error: float | None) -> ReportPart:
        """Return the report text on the simulation error of `fitted`, or empty text if it has no tolerance or error.

        The weights are trained exactly, so only the backend's predictions and the readout can have an error.
        """
        if isinstance(fitted.backend, Simulator | Twin) and fitted.backend.tolerance is not None:
            rows = training.X[sample_rows(len(training.X), _CHECK_ROW_COUNT, training.seed)]
            with record_simulations() as records:
                copy(fitted).set_params(backend=clone(fitted.backend)).predict(rows)
            error = max(filter(None, [error, get_max_error(records)]), default=None)
        elif error is None:
            return ReportPart("", [], {})
        sentence = (
            "The network was simulated exactly, so the tolerance was not needed."
            if error is None
            else f"The weights were trained exactly, and the outputs simulated to an estimated error of {error:.1g}."
        )
        return ReportPart(sentence, [], {"simulation": {"exact": error is None, "error": error}})

    def make_device_model(self, fitted: Any, training: TrainingSet) -> Any:
        """Return an unfitted projected-kernel SVM, which is the alternative to recommend for a device."""
        return training.make_svm(KernelSearch(["projected"]))

    def describe_model(self, fitted: Any, training: TrainingSet, data: TableData, columns: list[str]) -> ReportPart:
        """Return the appendix on the training curve and circuit of `fitted`, whose inputs are named `columns`."""
        model, losses = fitted.model_, np.array(fitted.history_["loss"])
        summary = {"n_qubits": len(columns), "n_weights": model.n_weights, "epochs": fitted.n_iter_}
        sentence = (
            f"The saved model is trained on all rows: a re-uploading circuit on {format_count(len(columns), 'qubit')}, "
            f"with {model.n_weights:,} weights and a linear readout of Z on each qubit."
        )
        stop_reason = "the loss had settled" if fitted.stopped_by_ == "early_stopping" else "the limit was reached"
        text = (
            f"The loss went from {losses[0]:.3g} to {losses[-1]:.3g} in {format_count(len(losses), 'epoch')}, when "
            f"{stop_reason}."
        )

        def draw_losses(figure: Figure) -> None:
            axes = figure.subplots(subplot_kw={"xlabel": "epoch"})
            plot_log_curves(
                axes, {"training loss": [(np.arange(1, len(losses) + 1, dtype=np.float64), losses.clip(1e-12))]}
            )

        circuit_map = CircuitMap(
            model.circuit, model.inputs, dict(zip(model.weights, fitted.weights_.tolist(), strict=True))
        )
        return ReportPart(
            sentence,
            [Section("Saved model", [sentence, text], draw=draw_losses), build_circuit_section(circuit_map, columns)],
            summary,
        )

    def count_costs(self, fitted: Any, training: TrainingSet, hardware: Hardware) -> tuple[dict[str, Cost], Any, str]:
        """Return (device costs by operation, score check, note on the method) for the network `fitted`.

        The operations are training, refitting the readout and predicting one row. The score check is (name, score with
        shots, exact score) on a sample of `training`, or None without shots.
        """
        score_check = None
        device, model, X = hardware.target_device, fitted.model_, training.X
        if get_shot_count(hardware.backend):
            sample = training.take_rows(sample_rows(len(X), _CHECK_ROW_COUNT, training.seed))
            exact_score = copy(fitted).set_params(backend=None).score(sample.X, sample.y)
            score_check = f"score on {len(sample.y)} training rows", fitted.score(sample.X, sample.y), exact_score
        row = fitted.scaler_.transform(X[:1])
        program, observables = model.lowered()
        n_circuits = 1 + 2 * len(ParameterShift(Simulator(), program, observables).shift_mask)

        def predict_row(backend: SupportsExpectations) -> None:
            backend.expectations(CircuitBatch(program, row, fitted.weights_), observables.paulis)

        epoch_cost = count_request_cost(device, predict_row, n_rows=len(X) * n_circuits)
        costs = {
            "training": epoch_cost * fitted.n_iter_,
            "refitting the readout": count_request_cost(device, predict_row, n_rows=len(X)),
            "predicting one row": count_request_cost(device, predict_row),
        }
        note = (
            f"Training is costed for the simulator's {format_count(fitted.n_iter_, 'epoch')}, by parameter shifts. "
            "With --backend the weights are still trained on the simulator. Without --shots, the readout is then "
            "refitted on the device."
        )
        return costs, score_check, note
