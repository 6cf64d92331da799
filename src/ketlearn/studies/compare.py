"""`ketlearn.compare`, which dispatches each type of data to its study. Only that study is imported."""

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from sklearn import config_context

from ketlearn.backends.replacement import find_backend_users, iter_devices
from ketlearn.datasets.io.tables import is_parquet_directory
from ketlearn.kernels import Kernel
from ketlearn.kernels.quantum.base import copy_with_exact_simulator, get_max_tolerance
from ketlearn.report.input_protection import collect_input_paths
from ketlearn.seeds import check_random_state
from ketlearn.studies.findings import Findings, Progress, select_progress
from ketlearn.studies.hardware import Hardware
from ketlearn.studies.result import Result
from ketlearn.studies.tables.circuits import as_map_or_kernel
from ketlearn.studies.tables.data import TableRequest
from ketlearn.studies.user_estimators import check_declared_task, check_estimator, get_declared_task, list_devices
from ketlearn.validation import check_choice
lazy from ketlearn.studies.graphs.fit import fit_graphs
lazy from ketlearn.studies.graphs.molecules import fit_molecules
lazy from ketlearn.studies.series.sequence_fit import fit_sequences
lazy from ketlearn.studies.tables.estimator_learner import EstimatorLearner
lazy from ketlearn.studies.tables.fit import fit_table
lazy from ketlearn.studies.tables.kernel_learner import KernelLearner
lazy from ketlearn.studies.tables.qnn_learner import QNNLearner

type Table = pd.DataFrame | pa.Table | str | os.PathLike[str]
Column = str | int


@config_context(transform_output="default")
def compare(
    data: Table,
    target: Column | None = None,
    *,
    metric: str = "auto",
    group: Column | None = None,
    time: Column | Sequence[Column] | None = None,
    test: Table | None = None,
    circuit: Any = None,
    backend: Any = None,
    tolerance: float | None = None,
    task: str | None = None,
    model: Any = "kernel",
    ignore: Column | Sequence[Column] = (),
    keep: Column | Sequence[Column] = (),
    categorical: Column | Sequence[Column] = (),
    smiles: Column | None = None,
    price: str | Sequence[str] = (),
    device_time: float | str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    verbose: bool | str = "auto",
    random_state: Any = 0,
) -> Result:
    """Find out whether a quantum model beats tuned classical ones on your data, and what hardware would cost.

    This is the command `ketlearn fit`.

    Parameters
    ----------
    data : DataFrame, pyarrow.Table or path
        A table. A path may also name a UCR sequence file or a TU graph directory.
    target : str or int
        The table's column to predict, by name or position.
    metric : str, default="auto"
        What every model is tuned and scored on. For classification: "accuracy", "balanced_accuracy", "roc_auc",
        "average_precision" or "f1". For regression: "r2", "log_r2", "rmse" or "mae". "auto" selects accuracy or R²,
        unless a class is rare or the target is skewed.
    group : str or int, optional
        A column of subjects. Models are tested on subjects that they never trained on.
    time : column or list of columns, optional
        A column of dates or numbers. Models are tested on rows later than those they trained on. Several columns
        are combined, the first being the most significant; names such as "year" and "month" may come in any order.
    test : DataFrame, pyarrow.Table or path, optional
        Rows to test on, in place of cross-validation.
    circuit : QuantumCircuit, feature map, kernel or path, optional
        Your own, in place of the default map. A circuit needs one parameter for each encoded column. A path names an
        OpenQASM 3 or QPY file.
    backend : Backend or str, optional
        Where the quantum model runs. A `Device` runs only the final model, and the folds are simulated.
    tolerance : float, optional
        The root-mean-square error allowed in simulated values, as for `Simulator`. By default, the backend's own.
    task : {"classification", "regression"}, optional
        By default, inferred from the target.
    model : {"kernel", "qnn"} or estimator, default="kernel"
        A quantum-kernel SVM, a quantum neural network, or your own scikit-learn estimator, pipeline or search. That
        receives the encoded, unscaled columns, and has no unentangled control and no hardware cost in the report.
    ignore : column or list of columns, default=()
        Columns to leave out.
    keep : column or list of columns, default=()
        Columns to use although they look like IDs or row numbers.
    categorical : column or list of columns, default=()
        Columns of numbers to treat as categories, such as postcodes.
    smiles : str or int, optional
        A column of molecules, to learn from as graphs.
    price : str or list of str, default=()
        Your provider's rates, such as "1.6/second", "0.001/shot" or "0.3/circuit".
    device_time : float or str, optional
        The budget of a device, in seconds or as text such as "10min". The recommended model is chosen within it.
    decimal, sheet : str, optional
        The decimal mark and the sheet of a file in which they are ambiguous.
    verbose : bool or "auto", default="auto"
        Show progress and the time left. "auto" does so in a terminal or a notebook.
    random_state : int, RandomState or None, default=0
        Seeds every random choice.

    Returns
    -------
    Result
        The verdict, the summary and the fitted models. `Result.save` writes the report.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> result = compare(load_iris(as_frame=True).frame, "target")
    >>> result.summary["outcome"]
    'tie'
    """
    if isinstance(model, str):
        check_choice("model", model, ("kernel", "qnn"))
    else:
        _check_estimator_options(
            model, backend, circuit=circuit, tolerance=tolerance, price=price or None, device_time=device_time
        )
        task = task or get_declared_task(model)
    progress = select_progress(verbose)
    random_seed = check_random_state(random_state).randint(2**31 - 1)
    seed = int(random_state if isinstance(random_state, Integral) else random_seed)
    target, group, smiles = (None if column is None else str(column) for column in (target, group, smiles))
    time_columns = [] if time is None else _to_column_names(time)
    test_table = None if test is None else _check_table("test", test)
    request = TableRequest(
        _check_table("data", data),
        target,
        task,
        _to_column_names(ignore),
        decimal,
        sheet,
        _to_column_names(keep),
        group,
        time_columns,
        test_table,
        smiles,
        _to_column_names(categorical),
    )
    if not any(isinstance(table, Path) for table in (request.data, test_table)) and (decimal, sheet) != (None, None):
        raise ValueError("decimal and sheet apply to files, and not to a DataFrame.")
    input_paths = collect_input_paths(data, test, circuit)
    circuit = None if circuit is None else as_map_or_kernel(circuit)
    if tolerance is None and backend is None and isinstance(circuit, Kernel):
        tolerance = get_max_tolerance(circuit)
    hardware = Hardware.from_options(backend, price, seed, tolerance, device_time)
    if isinstance(circuit, Kernel) and (device := next(iter_devices(circuit), None)) is not None:
        # Remove the device from the kernel, where it would be billed for every fold and every search.
        circuit = copy_with_exact_simulator(circuit)
        hardware = Hardware.from_options(device, price, seed, tolerance, device_time) if backend is None else hardware
    input_paths += collect_input_paths(hardware.backend, list_devices(model))
    return Result(_dispatch_study(request, metric, model, circuit, seed, progress, hardware), input_paths)


def _check_estimator_options(model: Any, backend: Any, **circuit_options: Any) -> None:
    """Raise ValueError if the user's estimator `model` is invalid or conflicts with the other options.

    `model` must be an estimator, must have a backend parameter if `backend` is given, and requires every value in
    `circuit_options` to be None.
    """
    check_estimator("model", model)
    if backend is not None and not find_backend_users(model):
        raise ValueError(f"backend does not apply to a {type(model).__name__}, which has no backend parameter.")
    for name, value in circuit_options.items():
        if value is not None:
            raise ValueError(f"{name} does not apply if model is an estimator. Set it on the estimator or its backend.")


def _check_table(name: str, value: Any) -> Path | pd.DataFrame:
    """Return `value` as a DataFrame or a Path, or raise ValueError that names the parameter `name`."""
    if isinstance(value, pa.Table):
        value = value.to_pandas()
    if not isinstance(value, pd.DataFrame | str | os.PathLike):
        raise ValueError(f"{name} must be a pandas DataFrame, a pyarrow.Table or a path, not a {type(value).__name__}.")
    return value if isinstance(value, pd.DataFrame) else Path(value)


def _to_column_names(columns: Any) -> list[str]:
    """Return `columns`, one name or position or a list of them, as a list of strings."""
    return [str(name) for name in (columns if pd.api.types.is_list_like(columns) else [columns])]


def _dispatch_study(
    request: TableRequest, metric: str, model: Any, circuit: Any, seed: int, progress: Progress, hardware: Hardware
) -> Findings:
    """Run the table, sequence, graph or molecule study that `request` needs, and reject options that it ignores."""
    path = request.data if isinstance(request.data, Path) else None
    suffix = "" if path is None else path.suffix.lower()
    is_sequences = suffix == ".ts" or (suffix == ".tsv" and request.target is None)
    is_graph_directory = path is not None and path.is_dir() and not is_parquet_directory(path)
    is_graphs = request.smiles is not None or is_graph_directory
    if is_graphs and (hardware.backend is not None or hardware.tolerance is not None):
        raise ValueError("A graph kernel is no circuit, so --backend, --shots and --tolerance do not apply to it.")
    if (is_graphs or is_sequences) and (
        model != "kernel" or circuit is not None or request.keep or request.categorical
    ):
        raise ValueError("--model, --keep, --categorical and a circuit apply to tables only, and not with --smiles.")
    if path is not None and (is_sequences or is_graph_directory):
        table_options = [key for key, value in vars(request).items() if key not in ("data", "task") and _is_set(value)]
        if table_options:
            raise ValueError(f"--{table_options[0]} applies to tables only.")
        if is_sequences:
            return fit_sequences(path, request.task, seed, progress, hardware, metric=metric)
        return fit_graphs(path, request.task, seed, progress, metric, hardware)
    if request.smiles is not None:
        return _run_molecule_study(request, metric, seed, progress, hardware)

    if not isinstance(model, str):
        data = request.read_data()
        check_declared_task(model, data.task)
        return fit_table(data, EstimatorLearner(model), seed, progress, hardware, metric)
    if model == "kernel":
        learner = KernelLearner(circuit, hardware.simulator)
        # A supplied circuit may have a fixed number of inputs, so the encoded width must not depend on the targets.
        data = replace(request.read_data(), indicate_missing=circuit is None)
        return fit_table(data, learner, seed, progress, hardware, metric)
    if circuit is not None:
        raise ValueError('A circuit is the feature map of a kernel, so it does not apply to model="qnn".')
    return fit_table(request.read_data(), QNNLearner(), seed, progress, hardware, metric)


def _is_set(value: Any) -> bool:
    """Return whether the option `value` was supplied: it is neither None nor an empty list."""
    return bool(value) if isinstance(value, list) else value is not None


def _run_molecule_study(
    request: TableRequest, metric: str, seed: int, progress: Progress, hardware: Hardware
) -> Findings:
    """Read the table of `request`, and run the graph study on its column of SMILES."""
    data = request.read_data()
    return fit_molecules(
        pd.concat([part.features.iloc[:, 0] for part in (data, data.test) if part is not None]),
        data.all_targets,
        data.task,
        data.make_split(seed),
        metric,
        name=data.name,
        target=data.target,
        description=data.describe_data(),
        left_out=data.excluded_columns,
        n_train=len(data.y),
        groups=data.all_groups,
        seed=seed,
        progress=progress,
        hardware=hardware,
    )
