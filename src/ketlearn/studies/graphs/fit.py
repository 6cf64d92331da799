"""The graph study for a TU directory, and predictions for one."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from ketlearn.datasets.io.tu import GraphData, describe_empty_graphs, read_tu
from ketlearn.datasets.targets import CLASSIFICATION, REGRESSION, TASKS, infer_task, read_target_values
from ketlearn.graphs import GraphClassifier, GraphRegressor
from ketlearn.studies.findings import Findings, Progress, hide_progress
from ketlearn.studies.graphs.baselines import BASELINES, EXTENDED_BASELINES, GraphTask
from ketlearn.studies.graphs.study import GraphStudy
from ketlearn.studies.hardware import SIMULATED, Hardware
from ketlearn.studies.number_formatting import format_list
from ketlearn.studies.tables.folds import TargetScale
from ketlearn.studies.tables.predict import build_prediction_table
from ketlearn.studies.verdict import make_split
from ketlearn.validation import check_choice

_MIN_GRAPH_COUNT = 10


def _select_target(data: GraphData, directory: Path, task: str | None) -> tuple[NDArray[Any], str]:
    """Return the validated targets of `data`, its graph labels or attributes, and `task`, which is inferred if None."""
    if task is not None:
        check_choice("--task", task, TASKS)
    uses_attributes = data.labels is None or (task == REGRESSION and data.values is not None)
    values = data.values if uses_attributes else data.labels
    if values is None:
        raise ValueError(f"{directory} has nothing to predict: no NAME_graph_labels.txt or NAME_graph_attributes.txt.")
    column = pd.Series(values, name="graph attributes" if uses_attributes else "graph labels")
    if task is None:
        task = infer_task(column) if uses_attributes or values.dtype.kind == "f" else CLASSIFICATION
    y = read_target_values(column, task).to_numpy()
    if len(y) < len(values):
        raise ValueError(f"{len(values) - len(y):,} of the {column.name} in {directory} are missing.")
    if len(y) < _MIN_GRAPH_COUNT:
        raise ValueError(f"{directory} has {len(y)} graphs. Testing a model takes at least {_MIN_GRAPH_COUNT}.")
    if (n_distinct := len(set(y))) < 2:
        raise ValueError(f"All the {column.name} in {directory} are {y[0]}, so there is nothing to learn.")
    if task == CLASSIFICATION and 2 * n_distinct > len(y):
        raise ValueError(f"{len(y):,} graphs have {n_distinct:,} classes. For a quantity, use --task regression.")
    return y, task


def fit_graphs(
    directory: Path,
    task: str | None,
    seed: int = 0,
    progress: Progress = hide_progress,
    metric: str = "auto",
    hardware: Hardware = SIMULATED,
) -> Findings:
    """Run the graph study on the TU data set in `directory`, and return the findings."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* no nodes")  # The verdict names them.
        data = read_tu(directory)
    y, task = _select_target(data, directory, task)
    name, sizes = directory.resolve().name, list(map(len, data.graphs))
    description = [
        f"{name} has {len(y):,} graphs of {min(sizes):,} to {max(sizes):,} nodes, and none was left out.",
        describe_empty_graphs(data.graphs),
        f"No model used {format_list(data.unused)}." if data.unused else "",
    ]
    scale = TargetScale.from_metric_name(metric, task, y)
    graph_task = GraphTask(data.graphs, scale.transform_targets(y), scale.tuning_metric, seed)
    study = GraphStudy(graph_task, make_split(y, task, seed), BASELINES, EXTENDED_BASELINES, target_scale=scale)
    findings = study.run_comparison(
        f"Learning from the graphs of {name}", "the target", description, progress, hardware
    )
    empty_graph_numbers = [number for number, size in enumerate(sizes, 1) if not size]
    return replace(findings, summary=findings.summary | {"empty_graphs": empty_graph_numbers})


def predict_graphs(model: Any, directory: Path) -> pd.DataFrame:
    """Return the prediction table of the fitted `model` for the TU data set in `directory`."""
    if not isinstance(getattr(model, "regressor_", model), GraphClassifier | GraphRegressor):
        raise ValueError(f"The file holds a {type(model).__name__}, which is not a fitted model of graphs.")
    if directory.is_file():
        raise ValueError(f"This model takes a TU graph folder, but {directory} is a file.")
    return build_prediction_table(model, read_tu(directory).graphs)
