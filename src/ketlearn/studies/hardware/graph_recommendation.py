"""What a graph model would cost on a device, and how few shots it needs."""

import math
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.preprocessing import StandardScaler

from ketlearn.backends import Cost
from ketlearn.backends.model_api import JOB_SECONDS, SHOT_SECONDS, LossTarget, search_cheapest_tie
from ketlearn.errors import suppress_diagnostic_warnings
from ketlearn.graphs.divergence import JensenShannonSimilarity
from ketlearn.graphs.packing import GraphSet
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.studies.graphs.baselines import Graphs, GraphTask
from ketlearn.studies.hardware.description import CurvePoint, Hardware, Recommendation, ReportPart, make_tie_tolerance
from ketlearn.studies.tables.tuning import TrainingSet
from ketlearn.studies.verdict import Predictions

_MAX_GRAPH_COUNT = 300
_SHOT_COUNTS = (16, 64, 256, 1024, 4096, 16384)
_NOTE = (
    "The pulses are tuned on the simulator, and each graph is then measured once, with a qubit for each node. That "
    "assumes a chip whose couplers match the edges. Neutral-atom machines have such couplers, but take far longer "
    "for a shot."
)


def _count_cost(graphs: Graphs, hardware: Hardware, shots: int) -> Cost:
    """Return the estimated device `Cost` of measuring every graph in `graphs` with `shots` shots.

    Each node takes one qubit, and the graphs share circuits as wide as the target device of `hardware`, in one
    device job.
    """
    circuits = math.ceil(sum(map(len, graphs)) / hardware.target_device.width())
    return Cost(circuits, circuits * shots, 1, JOB_SECONDS + SHOT_SECONDS * circuits * shots)


def _recommend_shots(model: Any, task: GraphTask, hardware: Hardware) -> Recommendation | None:
    """Recommend the fewest shots at which the fitted graph `model` scores within tolerance of its exact simulation.

    The scores are cross-validated on a sample of the graphs. If no shot count is within tolerance, recommend the
    cheapest that is near the best. Return None if the exact loss is not finite.
    """
    metric, classes = task.metric, None if task.classes is None else task.y
    rows = sample_rows(len(task.y), _MAX_GRAPH_COUNT, task.seed, classes=classes)
    graphs = GraphSet.pack(task.graphs[row] for row in rows)
    groups = None if task.groups is None else task.groups[rows]
    prepared = model.kernel_.prepare(graphs)

    def compute_loss(shots: int | None) -> float:
        kernel = clone(model.kernel_).set_params(shots=shots)
        similarity = JensenShannonSimilarity(kernel.outcome_shots).exp(kernel.mu)
        svm = clone(model.svm_).set_params(kernel=similarity, C=model.svm_.C_)
        if task.classes is None:
            svm = TransformedTargetRegressor(svm, transformer=StandardScaler())
        training = TrainingSet(kernel.measure(prepared).on(model.bins_), task.y[rows], metric, task.seed, groups)
        with suppress_diagnostic_warnings():
            return training.compute_loss(training.predict_inner_folds(svm))

    def convert_to_score(loss: float) -> float:
        return metric.perfect - metric.sign * loss

    exact_loss = compute_loss(None)
    if not math.isfinite(exact_loss):
        return None
    y, trivial_loss = task.y[rows], 1.0
    if task.classes is None:
        trivial_loss = abs(metric.perfect - metric(y, Predictions(np.full(len(y), y.mean()))))
    target = LossTarget(exact_loss, make_tie_tolerance(metric, len(rows), trivial_loss))
    costs = {shots: _count_cost(task.graphs, hardware, shots) for shots in _SHOT_COUNTS}
    affordable_shots = [shots for shots, cost in costs.items() if hardware.is_within_budget(cost)]
    result = search_cheapest_tie(affordable_shots or _SHOT_COUNTS[:1], compute_loss, target)
    points = {shots: CurvePoint(shots, costs[shots], convert_to_score(loss)) for shots, loss in result.trials}
    point = points[(result.tie or result.cheapest_near_best).option]
    code = f"{type(model).__name__}(feature={model.feature!r}, depth={model.depth!r}, shots={point.shots})"
    n_sampled = len(rows) if len(rows) < len(task.y) else None
    exact_score, ties = convert_to_score(exact_loss), result.tie is not None
    return Recommendation(
        code, point, metric.label, metric.format_score, exact_score, ties, list(points.values()), n_sampled
    )


def describe_cost(model: Any, task: GraphTask, hardware: Hardware) -> ReportPart:
    """Return the report's section on the hardware cost of a fitted graph `model`, with the recommended shots."""
    shots, largest_graph = hardware.target_device.n_shots, max(task.graphs, key=len)
    costs = {
        "training": _count_cost(task.graphs, hardware, shots),
        "predicting one graph": _count_cost([largest_graph], hardware, shots),
    }
    return hardware.describe_costs(costs, None, _NOTE, _recommend_shots(model, task, hardware))
