"""Graph classification by quantum evolution, beside classical graph kernels (Henry et al., QTML 2021).

`--data` takes a TU directory. Without it, the study generates random graphs with and without two communities.
"""

from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ketlearn.datasets.io.tu import read_tu
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.studies.findings import Findings
from ketlearn.studies.graphs.baselines import BASELINES, EXTENDED_BASELINES, GraphTask, make_trivial_baseline
from ketlearn.studies.graphs.study import compare_predictions, cross_predict_baselines, make_quantum_model, predict_fold
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.studies.verdict import METRICS, QUANTUM, Verdict, make_split

PUBLISHED_MAX_NODE_COUNT = 16
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    QUANTUM: ("Ising kernel of depth 4", {"depth": 4, "feature": "energy"}),
    "depth_1": ("Ising kernel of depth 1", {"depth": 1, "feature": "energy"}),
    "closed_form": ("closed form of depth 1", {"feature": "closed_form"}),
}


def _make_community_graphs(count: int, seed: int) -> tuple[list[nx.Graph], NDArray[Any]]:
    """Return `count` random graphs of 12 nodes and equal expected edge count, and labels: 1 for two communities."""
    random, y = np.random.default_rng(seed), np.arange(count) % 2
    edge_probabilities = ((0.4, 0.4), (0.7, 0.15))
    return [
        nx.planted_partition_graph(2, 6, *edge_probabilities[label], seed=int(random.integers(2**31))) for label in y
    ], y


def _load_small_graphs(request: ReproductionRequest) -> tuple[list[nx.Graph], NDArray[Any], str]:
    """Return graphs, their labels and a note on their source: generated, or those of up to 16 nodes in
    `request.data`.
    """
    if request.data is None:
        graphs, y = _make_community_graphs(30 if request.quick else 300, request.seed)
        return (
            graphs,
            y,
            f"These are {len(y)} generated graphs; give --data a TU folder to use one of the paper's sets.",
        )
    data = read_tu(request.data)
    if data.labels is None:
        raise ValueError(f"{request.data} has no NAME_graph_labels.txt.")
    rows = np.flatnonzero([len(graph) <= PUBLISHED_MAX_NODE_COUNT for graph in data.graphs])
    if len(rows) < 20:
        raise ValueError(f"Only {len(rows)} graphs have at most {PUBLISHED_MAX_NODE_COUNT} nodes. Use `ketlearn fit`.")
    note = f"As published, the study keeps the {len(rows):,} of {len(data.graphs):,} graphs with at most 16 nodes."
    if request.quick:
        rows = np.random.default_rng(request.seed).permutation(rows)[:60]
        note += f" This quick run takes {len(rows)} of them."
    return [data.graphs[row] for row in rows], data.labels[rows], note


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Cross-validate three evolution kernels and the classical baselines on small graphs."""
    graphs, y, note = _load_small_graphs(request)
    task, split = GraphTask(graphs, y, METRICS["accuracy"], request.seed), make_split(y, CLASSIFICATION, request.seed)
    baselines, quantum_predictions = make_trivial_baseline(task) | BASELINES | EXTENDED_BASELINES, {}
    for name in request.progress(list(_MODELS), "Testing the evolution kernels"):
        model = make_quantum_model(task, n_trials=3 if request.quick else 30, **_MODELS[name][1])
        quantum_predictions[name] = [predict_fold(model, task, fold) for fold in split.folds]
    baseline_predictions = cross_predict_baselines(baselines, task, split, request.progress)
    labels = {name: label for name, (label, *_) in (_MODELS | baselines).items()}
    comparison = compare_predictions(task, split, quantum_predictions | baseline_predictions)

    # The other evolution kernels appear in the table, but must not count as classical baselines.
    verdict = Verdict(
        compare_predictions(task, split, {QUANTUM: quantum_predictions[QUANTUM]} | baseline_predictions),
        labels,
        "graph",
    )
    is_walk_described = "random_walk" in (verdict.comparison.select_best_model(), verdict.comparison.reference_baseline)
    claim = (
        "Henry et al. (2021) report that some quantum kernel beats the graphlet and random-walk kernels on every data "
        "set. They tuned pulses on the final score; here the test graphs play no part in tuning."
    )
    scores = pd.DataFrame([(labels[name], *comparison.estimate_score(name)) for name in comparison.values])
    return Findings(
        title="The quantum evolution kernel",
        verdict=[
            note,
            claim,
            verdict.describe_evidence("" if is_walk_described else verdict.describe_difference("random_walk")),
        ],
        sections=[Verdict(comparison, labels).build_scores_section(f"Every model was tested on {split.method}.")],
        summary={
            **comparison.to_summary(),
            "outcome": verdict.comparison.outcome,
            "best_baseline": verdict.comparison.select_best_model(),
            "n_rows": len(y),
            "seed": request.seed,
        },
        tables={"accuracy.csv": scores.set_axis(["model", "accuracy", "margin"], axis=1)},
    )
