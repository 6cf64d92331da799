"""The quantum-kernel SVM as `ketlearn fit` trains it, on the default map or on the user's own circuit."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from sklearn.base import clone

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, Cost
from ketlearn.backends.capabilities import get_exact_backend, get_shot_count
from ketlearn.backends.model_api import count_request_cost
from ketlearn.errors import ResourceError
from ketlearn.feature_maps import FeatureMap
from ketlearn.kernels import BoundedScaler, FidelityKernel, Kernel, KernelSearch, ProjectedKernel
from ketlearn.kernels.gram import compute_kernel_expansion
from ketlearn.kernels.quantum.base import copy_with_backend, copy_with_exact_simulator
from ketlearn.kernels.search.candidates import QUANTUM_FAMILIES
from ketlearn.studies.findings import Section
from ketlearn.studies.hardware import Hardware, ReportPart
from ketlearn.studies.hardware.table_recommendation import clone_with_best_params, scale_rows
from ketlearn.studies.number_formatting import format_count
from ketlearn.studies.tables.circuits import as_circuit_map, check_column_count, get_feature_map, remove_entanglement
from ketlearn.studies.tables.data import TableData
from ketlearn.studies.tables.kernel_sections import (
    build_circuit_section,
    build_gram_section,
    describe_kernel,
    unwrap_exponential,
)
from ketlearn.studies.tables.simulation import describe_kernel_simulation, list_affordable_families
from ketlearn.studies.tables.tuning import TrainingSet


def _make_candidate_kernels(
    circuit: FeatureMap | Kernel, X: Floats, simulator: Backend | None, exhaustive: bool
) -> tuple[Any, Any]:
    """Return two values for an SVM's `kernel` parameter: for unscaled columns, and for standardized columns.

    If `circuit` is a kernel, both values are `circuit`. If it is a feature map, the candidates are the kernel
    families that `simulator` can search fast enough on the rows `X`. `exhaustive` widens that search.
    """
    if isinstance(circuit, Kernel):
        return circuit, circuit
    fidelity, families = FidelityKernel(circuit), list(QUANTUM_FAMILIES)
    with suppress(ValueError):  # Some maps take only bits or residues.
        families = list_affordable_families(circuit, BoundedScaler().fit_transform(X), simulator)
    search = KernelSearch(families, circuit, thorough=exhaustive)
    if "fidelity" in families:
        return fidelity, [fidelity, search]
    return KernelSearch(families[:1], circuit), search


def _fit_best_scaling(
    training: TrainingSet,
    circuit: FeatureMap | Kernel,
    backend: Backend | None,
    exhaustive: bool = False,
    **svm_params: Any,
) -> Any:
    """Fit an SVM on `circuit` with and without standardized columns, and return the one with lower validation loss.

    If one scaling raises an error, return the other. If both do, raise the first error.
    """
    models, errors = [], []
    for kernel, standardize in zip(
        _make_candidate_kernels(circuit, training.X, backend, exhaustive), (False, True), strict=True
    ):
        try:
            models.append(
                training.fit_svm(training.make_svm(kernel, standardize=standardize, backend=backend, **svm_params))
            )
        except (ValueError, ResourceError) as error:  # One scaling may be invalid for the map, or too costly.
            errors.append(error)
    if not models:
        raise errors[0]
    if errors:
        return models[0]
    return min(
        models, key=lambda model: training.compute_loss(training.predict_inner_folds(clone_with_best_params(model)))
    )


@dataclass
class KernelLearner:
    """The `Learner` of a quantum-kernel SVM, on `circuit` or, if that is None, on a searched feature map."""

    circuit: FeatureMap | Kernel | None = None
    simulator: Backend | None = None
    """Replaces a backend that uses shots during tuning, within the user's tolerance."""
    label: str = "quantum-kernel SVM"

    def fit(self, training: TrainingSet, backend: Backend | None, final: bool = False) -> Any:
        """Tune and fit the SVM on `backend`, with class probabilities if `final`. Tuning a user's circuit uses no
        shots.
        """
        if self.circuit is None:
            return training.fit_svm(training.make_svm("auto", probability=final, backend=backend))
        check_column_count(self.circuit, training.X.shape[1])
        is_sampled = bool(get_shot_count(backend))
        fitted = _fit_best_scaling(training, self.circuit, self.simulator if is_sampled else backend, probability=final)
        return training.fit_svm(clone_with_best_params(fitted, backend=backend)) if is_sampled else fitted

    def fit_unentangled(self, training: TrainingSet, exhaustive: bool = False) -> Any:
        """Tune and fit the SVM without entangling gates, over a larger search space if `exhaustive`."""
        if self.circuit is not None and (product := remove_entanglement(self.circuit, training.X.shape[1])) is not None:
            return _fit_best_scaling(training, product, None, exhaustive)
        families = ["projected", "fisher", "fidelity"] if exhaustive else ["projected"]
        return training.fit_svm(training.make_svm(KernelSearch(families, thorough=exhaustive, entangled=False)))

    def _copy_on_simulator(self, fitted: Any) -> Any:
        """Return a shallow copy of `fitted` on `self.simulator`, or `fitted` itself if that is None."""
        return fitted if self.simulator is None else copy(fitted).set_params(backend=self.simulator)

    def describe_simulation(self, fitted: Any, training: TrainingSet, error: float | None) -> ReportPart:
        """Return the report text on simulating the kernel of `fitted`. It is empty for an exactly simulated default
        map.
        """
        if self.circuit is None and error is None:
            return ReportPart("", [], {})
        kernel = copy_with_exact_simulator(self._copy_on_simulator(fitted).kernel_)
        return describe_kernel_simulation(kernel, scale_rows(fitted, training.X), error, self.simulator)

    def describe_model(self, fitted: Any, training: TrainingSet, data: TableData, columns: list[str]) -> ReportPart:
        """Return the appendix on the kernel, Gram matrix and circuit of `fitted`, whose inputs are named `columns`."""
        fitted, rows = self._copy_on_simulator(fitted), scale_rows(fitted, training.X)
        kernel, feature_map = describe_kernel(fitted.kernel_), get_feature_map(fitted.kernel_)
        n_qubits = feature_map.encode(rows[:1]).n_qubits
        scaling = "as they are" if fitted.scaler_ is None else "standardised"
        sentence = (
            f"The saved model is trained on all rows: {kernel}, on {format_count(n_qubits, 'qubit')}, with "
            f"C = {fitted.C_:.3g} and the columns {scaling}."
        )
        sections = [Section("Saved model", [sentence]), build_gram_section(fitted.kernel_, rows, data.y, data.target)]
        if scale := feature_map.get_params().get("scale"):  # Fewer digits keep the drawn gates narrow.
            feature_map = clone(feature_map).set_params(scale=float(f"{scale:.3g}"))
        if (circuit_map := as_circuit_map(feature_map, len(columns))) is not None:
            sections.append(build_circuit_section(circuit_map, columns))
        return ReportPart(sentence, sections, {"n_qubits": n_qubits, "kernel": kernel, "C": fitted.C_})

    def make_device_model(self, fitted: Any, training: TrainingSet) -> Any:
        """Return an unfitted SVM to evaluate for a device.

        If `circuit` is None, it has `kernel="auto"`. Otherwise it is a clone of `fitted` with its best parameters, its
        kernel on the exact simulator, and `n_landmarks="auto"`.
        """
        if self.circuit is None:
            return training.make_svm("auto")
        kernel = copy_with_exact_simulator(self._copy_on_simulator(fitted).kernel_)
        return clone_with_best_params(fitted, kernel=kernel, backend=None, n_landmarks="auto")

    def count_costs(self, fitted: Any, training: TrainingSet, hardware: Hardware) -> tuple[dict[str, Cost], Any, str]:
        """Return (device costs by operation, score check, note) for the SVM `fitted`.

        The operations are training and predicting one row. The score check is (name, validation loss with shots, exact
        validation loss), or None without shots. The note is empty unless the kernel needs more qubits than the device
        has.
        """
        score_check, device = None, hardware.target_device
        if get_shot_count(hardware.backend):
            exact_model = training.fit_svm(
                clone_with_best_params(fitted, backend=self.simulator or get_exact_backend(hardware.backend))
            )
            score_check = "loss in validation", fitted.validation_loss_, exact_model.validation_loss_
        row = scale_rows(fitted, training.X[:1])

        def predict_row(backend: Backend) -> None:
            kernel = copy_with_backend(fitted.kernel_, backend)
            if isinstance(kernel, ProjectedKernel):  # The training rows' expectation values are cached.
                kernel.readings(row)
            else:
                compute_kernel_expansion(kernel, row, fitted.basis_, fitted.coefficients_)

        note = ""
        if isinstance(quantum := unwrap_exponential(fitted.kernel_), FidelityKernel):
            n_qubits = get_feature_map(quantum).encode(row).n_qubits
            if n_qubits > device.width():
                note = f"This fidelity kernel needs {n_qubits:,} qubits at once, which is more than the device has."
        return (
            {"training": fitted.training_cost(device), "predicting one row": count_request_cost(device, predict_row)},
            score_check,
            note,
        )
