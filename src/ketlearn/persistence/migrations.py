"""Convert the fields of an object in an older model archive to the current format version.

Each row of a table names the format `version` that introduced the change, and the classes that it applies to, as
space-separated keys of `schema.CLASS_FIELDS`. Loading applies the versions in order. Within a version it renames,
removes and adds fields, then runs the conversions. Nested objects are migrated before the object that holds them.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from ketlearn.noise import AsWritten, GlobalDepolarizing, Noise, OnQubits
lazy from ketlearn.datasets import ColumnEncoding
lazy from ketlearn.reservoirs import Adjustment, IntervalScale

FORMAT_VERSION = 3

type State = dict[str, Any]


class RenamedField(NamedTuple):
    """A field that archives older than `version` store as `old_field`."""

    version: int
    class_names: str
    old_field: str
    new_field: str


class RemovedField(NamedTuple):
    """A field that only archives older than `version` store."""

    version: int
    class_names: str
    field: str


class AddedField(NamedTuple):
    """A field that archives older than `version` lack. A fitted attribute is added to fitted estimators only.

    `value` must preserve the stored model's predictions. It is a constant, or a function of the object's `State`.
    """

    version: int
    class_names: str
    field: str
    value: Any


class Conversion(NamedTuple):
    """A change that the other tables cannot express. `convert` edits the object's `State` in place."""

    version: int
    class_names: str
    convert: Callable[[State], None]


_DEVICES = "backends.Device backends.Twin"
_GRAPH_MODELS = "graphs.GraphClassifier graphs.GraphRegressor"
_SVM_CLASSIFIERS = "kernels.QSVC kernels.DualQSVC"
_SVM_MODELS = f"{_SVM_CLASSIFIERS} kernels.QSVR kernels.PegasosQSVC"
_QNN_MODELS = "variational.QNNClassifier variational.QNNRegressor"
_FORECASTER = "reservoirs.ReservoirForecaster"
_RESERVOIR_MODELS = f"reservoirs.ReservoirClassifier reservoirs.ReservoirRegressor {_FORECASTER}"
_V1_GRAM_MODELS = f"{_SVM_MODELS} kernels.KernelTransformer"
_V1_RESERVOIRS = "reservoirs.CircuitReservoir reservoirs.IsingReservoir reservoirs.NoiseInducedReservoir"
_V1_SHOT_OPTIMIZERS = "variational.Adam variational.GCANS variational.ICANS variational.SGDDS"


def _list_noises(state: State) -> list[Noise]:
    """Return the Noise objects in `state["noise"]`, which is one value or a sequence."""
    values = state["noise"] if isinstance(state["noise"], list | tuple) else [state["noise"]]
    return [value for value in values if isinstance(value, Noise)]


def _convert_v1_simulator_noise(state: State) -> None:
    """Append `AsWritten()` to a version 1 simulator's `state["noise"]`, unless all of it is global depolarizing.

    That applies the noise at the same points of the circuit as version 1 did.
    """
    noises = _list_noises(state)
    if not all(isinstance(noise, GlobalDepolarizing) for noise in noises):
        state["noise"] = [*noises, AsWritten()]


def _convert_v1_reservoir_noise(state: State) -> None:
    """Append `AsWritten()` to a version 1 reservoir's `state["noise"]` if it has gate noise, to keep its placement.

    A reservoir applies any other noise after the full step in both versions.
    """
    noises = _list_noises(state)
    if any(noise.in_gates for noise in noises):
        state["noise"] = [*noises, AsWritten()]


def _convert_v1_disjoint_qubits(state: State) -> None:
    """Replace nested `OnQubits` with disjoint qubits, which version 1 accepted, by noise that also does nothing."""
    inner_noise = state["noise"]
    if isinstance(inner_noise, OnQubits) and set(state["qubits"]).isdisjoint(inner_noise.qubits):
        state["noise"] = AsWritten()


def _convert_v1_table_encoder(state: State) -> None:
    """Merge the parallel lists `categories_` and `fills_` into one `ColumnEncoding` per column."""
    if "categories_" not in state:
        return
    state["columns_"] = []
    for categories, fill in zip(state.pop("categories_"), state.pop("fills_"), strict=True):
        if categories is None:
            encoding = ColumnEncoding("number", [""], fill)
        else:
            codes = np.eye(len(categories), len(fill))
            encoding = ColumnEncoding("one-hot", categories[: len(fill)], fill, categories, codes)
        state["columns_"].append(encoding)


def _convert_v1_forecaster(state: State) -> None:
    """Give a fitted forecaster no classical adjustment, no bounds, and intervals of constant width."""
    if "errors_" not in state:
        return
    _, horizon, series_count = state["errors_"].shape
    state.update(
        adjust=False,
        adjustment_=Adjustment.identity(series_count),
        scale_=IntervalScale.steady(horizon, series_count),
        drift_=np.full((2, series_count), np.inf),
        is_nonnegative_=np.zeros(series_count, bool),
    )


def _make_zero_offsets(state: State) -> np.ndarray:
    """Return a zero offset for each class in `state["classes_"]`."""
    return np.zeros(len(state["classes_"]))


def _convert_v2_fisher_protocol(state: State) -> None:
    """Copy a Fisher kernel's `backend.fisher_protocol` to `state["protocol_"]`, unless it is "auto".

    The measurement protocol then survives a change of backend.
    """
    protocol = getattr(state["backend"], "fisher_protocol", "auto")
    if protocol != "auto":
        state["protocol_"] = protocol


def _count_basis_entries(state: State) -> int:
    """Return the number of distinct entries in the symmetric Gram matrix of `state["basis_"]`."""
    row_count = len(state["basis_"])
    return row_count * (row_count + 1) // 2


# Maps a type name in an older archive to the current one, both starting with "ketlearn.".
RENAMED_CLASSES: dict[str, str] = {}

RENAMED_FIELDS = [
    RenamedField(2, _SVM_MODELS, "basis_readings_", "basis_measurements_"),
]

REMOVED_FIELDS = [
    RemovedField(2, "backends.SimulatedState", "histories"),
]

ADDED_FIELDS = [
    AddedField(2, _DEVICES, "fisher_protocol", "pairwise"),
    AddedField(2, _DEVICES, "pass_manager", None),
    AddedField(2, _DEVICES, "sampler_options", None),
    AddedField(2, "backends.Device", "max_seconds", "auto"),
    AddedField(2, "backends.Device", "shadows", True),
    AddedField(2, "backends.NominalDevice backends.Twin", "max_seconds", None),
    AddedField(2, "backends.Simulator", "precision", "double"),
    AddedField(2, "backends.Simulator backends.Twin", "tolerance", None),
    AddedField(2, "backends.Twin", "idle_decay", False),
    AddedField(2, "backends.Twin", "shadows", False),
    AddedField(2, "datasets.Market", "dates", None),
    AddedField(2, "datasets.Market", "history", None),
    AddedField(2, "datasets.Market", "periods_per_year", None),
    AddedField(2, "datasets.TableEncoder", "day_first", None),
    AddedField(2, "datasets.TableEncoder", "random_state", 0),
    AddedField(2, "datasets.TableEncoder", "task", "auto"),
    AddedField(2, "graphs.JensenShannonSimilarity", "shots", None),
    AddedField(2, f"{_GRAPH_MODELS} {_SVM_CLASSIFIERS} kernels.QSVR", "scoring", "auto"),
    AddedField(2, "kernels.BoundedScaler", "column_scales", None),
    AddedField(2, "kernels.KernelTransformer", "backend", None),
    AddedField(2, "kernels.ProjectedKernel", "observables", "XYZ"),
    AddedField(2, _V1_GRAM_MODELS, "basis_measurements_", None),
    AddedField(2, _V1_GRAM_MODELS, "n_entries_", _count_basis_entries),
    AddedField(2, _V1_GRAM_MODELS, "n_measured_rows_", lambda state: len(state["basis_"])),
    AddedField(2, _V1_GRAM_MODELS, "usage_", None),
    AddedField(2, _SVM_MODELS, "n_landmarks_", None),
    AddedField(2, _SVM_MODELS, "scoring_", lambda state: "accuracy" if "classes_" in state else "r2"),
    AddedField(2, f"{_SVM_CLASSIFIERS} variational.QNNClassifier", "offsets_", _make_zero_offsets),
    AddedField(2, f"{_SVM_MODELS} {_QNN_MODELS} {_RESERVOIR_MODELS}", "plan_", None),
    AddedField(2, f"{_V1_GRAM_MODELS} {_QNN_MODELS} {_RESERVOIR_MODELS}", "simulation_error_", None),
    AddedField(2, "noise.DeviceNoise", "dt", None),
    AddedField(2, "noise.DeviceNoise", "max_circuits", None),
    AddedField(2, "noise.DeviceNoise", "max_executions", None),
    AddedField(2, "noise.DeviceNoise", "max_shots", None),
    AddedField(2, "noise.DeviceNoise", "rep_delay", 0.00025),
    AddedField(2, _FORECASTER, "adjust", True),
    AddedField(2, _FORECASTER, "cycles", ()),
    AddedField(2, _FORECASTER, "is_loop_", False),
    AddedField(2, _FORECASTER, "known_", None),
    AddedField(2, _FORECASTER, "smoothing_", None),
    AddedField(2, _QNN_MODELS, "initial_weights", None),
    AddedField(2, _QNN_MODELS, "loss", None),
    AddedField(2, _QNN_MODELS, "observables", None),
    AddedField(2, _QNN_MODELS, "warm_start", False),
    AddedField(2, _V1_SHOT_OPTIMIZERS, "sampling", "groups"),
    AddedField(2, "variational.EnergyResult", "simulation_error", None),
    AddedField(2, "variational.GCANS", "averaging", True),
    AddedField(2, "variational.KernelAligner", "C", 1.0),
    AddedField(2, "variational.KernelAligner", "loss", "alignment"),
    AddedField(2, "variational.KernelAligner", "simulation_error_", None),
    AddedField(3, "backends.Cost", "charge", None),
    AddedField(3, "backends.Device", "max_cost", None),
    AddedField(3, "backends.Device", "price", None),
    AddedField(3, "backends.Plan", "kernel_variant", None),
    AddedField(3, "datasets.ColumnEncoding", "has_missing_indicator", False),
    AddedField(3, "datasets.TableEncoder", "indicate_missing", False),
    AddedField(3, "graphs.GraphClassifier graphs.GraphRegressor", "label_frequencies_", lambda state: {}),
    AddedField(3, "reservoirs.IntervalScale", "detects_breaks", False),
    AddedField(3, "reservoirs.ReservoirRegressor", "history_", None),
]

CONVERSIONS = [
    Conversion(2, "backends.Simulator", _convert_v1_simulator_noise),
    Conversion(2, "datasets.TableEncoder", _convert_v1_table_encoder),
    Conversion(2, "noise.OnQubits", _convert_v1_disjoint_qubits),
    Conversion(2, _FORECASTER, _convert_v1_forecaster),
    Conversion(2, _V1_RESERVOIRS, _convert_v1_reservoir_noise),
    Conversion(3, "kernels.FisherKernel", _convert_v2_fisher_protocol),
]


def migrate_state(class_name: str, state: State, archive_version: int) -> None:
    """Edit `state`, the fields of a `class_name` in an archive of `archive_version`, into the current version's."""
    # scikit-learn sets these two before fitting, so they also remain after a fit that failed.
    is_fitted = any(name.endswith("_") for name in state.keys() - {"n_features_in_", "feature_names_in_"})
    for version in range(archive_version + 1, FORMAT_VERSION + 1):
        for renamed in _select_rows(RENAMED_FIELDS, class_name, version):
            if renamed.old_field in state:
                state[renamed.new_field] = state.pop(renamed.old_field)
        for removed in _select_rows(REMOVED_FIELDS, class_name, version):
            state.pop(removed.field, None)
        for added in _select_rows(ADDED_FIELDS, class_name, version):
            if added.field not in state and (is_fitted or not added.field.endswith("_")):
                state[added.field] = added.value(state) if callable(added.value) else deepcopy(added.value)
        for conversion in _select_rows(CONVERSIONS, class_name, version):
            conversion.convert(state)


def list_added_fields(class_name: str) -> list[str]:
    """Return the current names of the fields that `ADDED_FIELDS` gives to `class_name`, except those since removed."""
    fields: list[str] = []
    for version in range(2, FORMAT_VERSION + 1):
        new_names = {row.old_field: row.new_field for row in _select_rows(RENAMED_FIELDS, class_name, version)}
        removed = {row.field for row in _select_rows(REMOVED_FIELDS, class_name, version)}
        fields = [new_names.get(field, field) for field in fields if field not in removed]
        fields += [row.field for row in _select_rows(ADDED_FIELDS, class_name, version)]
    return fields


def _select_rows[Row: (RenamedField, RemovedField, AddedField, Conversion)](
    table: Iterable[Row], class_name: str, version: int
) -> list[Row]:
    """Return the rows of the migration `table` that apply to `class_name` in format `version`."""
    return [row for row in table if row.version == version and class_name in row.class_names.split()]
