"""Dispatch the `predict` command to the study for the model's type of data. Only that study is imported."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import is_classifier

from ketlearn.backends import Device, Simulator, Twin
from ketlearn.backends.model_api import open_backend
from ketlearn.backends.replacement import iter_devices
from ketlearn.datasets import LogTargetRegressor, read_sequences, read_tu
from ketlearn.persistence.backend_attachment import attach_backend
from ketlearn.persistence.class_registry import find_type_name
from ketlearn.studies.hardware import limit_device_time, parse_device_time
from ketlearn.studies.tables.predict import describe_scores, predict_table
lazy from ketlearn.studies.graphs.fit import predict_graphs
lazy from ketlearn.studies.series.sequence_fit import predict_sequences


def attach_named_backend(
    model: Any,
    backend_name: str | None,
    shots: int | None,
    max_shots: int | None,
    seed: int,
    device_time: str | None = None,
    max_cost: float | None = None,
    prices: Sequence[str] = (),
) -> Any:
    """Return the loaded `model` on the backend called `backend_name`, with the given limits, or unchanged if None.

    Raise ValueError if `backend_name` is None and `model` was fitted on a device, since neither billing nor simulating
    is a safe default. On the backend that it was fitted on, the model keeps its measurement settings.
    """
    training_backend = next(iter_devices(model), None)
    if backend_name is None:
        if isinstance(training_backend, Device):
            raise ValueError(
                f"This model was fitted on {training_backend.name}. Give --backend {training_backend.name} to run it "
                "there, or --backend simulator to simulate it."
            )
        if prices or any(value is not None for value in (shots, max_shots, max_cost, device_time)):
            raise ValueError("--shots, --max-shots, --max-cost, --price and --device-time need --backend.")
        return model
    backend = open_backend(backend_name, shots, max_shots, seed, max_cost, prices) or Simulator()
    if prices and max_cost is None:
        raise ValueError("predict uses --price only to enforce --max-cost. Give both, or neither.")
    if device_time is not None:
        if not isinstance(backend, Device):
            raise ValueError(
                f"--device-time limits what a device is sent, and nothing is sent with --backend {backend_name}."
            )
        backend = limit_device_time(backend, parse_device_time(device_time))
    training_name, new_name = (getattr(item, "name", "the simulator") for item in (training_backend, backend))
    if training_name != new_name:
        warnings.warn(
            f"This model was fitted on {training_name}, and its predictions on {new_name} may be worse.", stacklevel=2
        )
    elif isinstance(training_backend, Device | Twin) and isinstance(backend, type(training_backend)):
        inherited_params = {
            "qubits",
            "mitigate",
            "max_width",
            "window",
            "sampler_options",
            "fisher_protocol",
            "shadows",
            "idle_decay",
            "pass_manager",
        }
        if shots is None:
            inherited_params.add("shots")
        backend.set_params(
            **{key: value for key, value in training_backend.get_params(deep=False).items() if key in inherited_params}
        )
    return attach_backend(model, backend)


def predict_file(
    model: Any,
    path: Path,
    decimal: str | None,
    sheet: str | None,
    day_first: bool | None,
    log_message: Callable[[str], Any],
    id_columns: Sequence[str] = (),
) -> pd.DataFrame:
    """Return the predictions of `model` for the table, series, sequences or graphs at `path`.

    If the data has labels, call `log_message` with the scores. `decimal`, `sheet` and `day_first` control the parsing.
    The `id_columns` of a table are copied to the result.
    """
    if day_first is not None and not hasattr(model, "horizon_"):
        raise ValueError("--day-first and --month-first apply to forecasts only, and this model reads no dates.")
    estimator = model.regressor_ if isinstance(model, LogTargetRegressor) and hasattr(model, "regressor_") else model
    # The stored name is part of the archive format, and testing it imports no other model family.
    type_name = find_type_name(type(estimator)) or ""
    if id_columns and type_name.startswith(("ketlearn.reservoirs.", "ketlearn.graphs.")):
        raise ValueError("--id applies to tables only, and this model reads series, sequences or graphs.")
    if type_name.startswith("ketlearn.reservoirs."):
        predictions = predict_sequences(model, path, decimal, sheet, day_first)
        labels = read_sequences(path).y if hasattr(model, "classes_") else None
    elif type_name.startswith("ketlearn.graphs."):
        if decimal is not None or sheet is not None:
            raise ValueError("--decimal and --sheet apply to tables only, and this model reads a directory of graphs.")
        predictions, graphs = predict_graphs(model, path), read_tu(path)
        labels = graphs.labels if is_classifier(model) or graphs.values is None else graphs.values
    else:
        return predict_table(model, path, decimal, sheet, log_message, id_columns)
    if labels is not None:
        log_message(describe_scores(pd.Series(labels, name="label"), predictions, getattr(model, "classes_", None)))
    return predictions
