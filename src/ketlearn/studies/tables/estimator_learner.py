"""The user's own estimator as the model of a table study."""

from dataclasses import dataclass
from typing import Any

from ketlearn.backends import Backend, Device, exact_simulator, replace_backends
from ketlearn.persistence.backend_attachment import attach_backend
from ketlearn.studies.findings import Section
from ketlearn.studies.hardware import ReportPart
from ketlearn.studies.number_formatting import describe_simulation_error
from ketlearn.studies.tables.data import TableData
from ketlearn.studies.tables.tuning import TrainingSet
from ketlearn.studies.user_estimators import clone_with_seed, keep_devices_in_process, list_devices


@dataclass
class EstimatorLearner:
    """The `Learner` for a user's own estimator: it fits clones of `estimator` without tuning them."""

    estimator: Any

    @property
    def label(self) -> str:
        """The name of the estimator in the report."""
        return f"{type(self.estimator).__name__} model"

    def fit(self, training: TrainingSet, backend: Backend | None, final: bool = False) -> Any:
        """Return a seeded clone of `estimator` fitted on `training`, on `backend` or, if None, on its own backends.

        Unless `final`, which marks the fit of the saved model, an exact simulator replaces each `Device`.
        """
        model = clone_with_seed(self.estimator, training.seed)
        if backend is not None:
            model = attach_backend(model, backend)
        if not final and list_devices(model):
            model = replace_backends(model, lambda old: exact_simulator(old) if isinstance(old, Device) else old)
        with keep_devices_in_process(model):
            model.fit(training.X.copy(), training.y.copy())  # The baselines share these arrays.
        return model

    def describe_model(self, fitted: Any, training: TrainingSet, data: TableData, columns: list[str]) -> ReportPart:
        """Return the appendix that lists the parameters of `fitted`."""
        sentence = "The final model is your estimator, trained on all rows."
        return ReportPart(sentence, [Section("Your model", [sentence], listing=repr(fitted))], {})

    def describe_simulation(self, fitted: Any, training: TrainingSet, error: float | None) -> ReportPart:
        """Return a sentence on the simulation `error` of the fits, or empty text if none reported one."""
        if error is None:
            return ReportPart("", [], {})
        sentence = f"The model was simulated {describe_simulation_error(error)}."
        return ReportPart(sentence, [], {"simulation": {"exact": False, "error": error}})
