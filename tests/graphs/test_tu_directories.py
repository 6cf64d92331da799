"""TU data set directories, and the commands that read them."""

import io
import json
import os
from collections import Counter
from itertools import compress

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold
from sklearn.svm import SVC

from ketlearn import ResourceError
from ketlearn.datasets.io.tu import MAX_FILE_BYTES, MAX_NODES, read_tu
from ketlearn.graphs import EvolutionKernel
from ketlearn.graphs.packing import GraphSet
from ketlearn.studies.graphs.baselines import BASELINES, EXTENDED_BASELINES
from ketlearn.studies.reproductions import ReproductionRequest, reproduce_study
from tests.graphs.damage import corrupt_text, read_unless_rejected

SMALL_DATASET = {
    "A": "1, 2\n2, 1\n2, 3\n3, 2\n3, 2\n",
    "graph_indicator": "1\n1\n1\n2\n",
    "graph_labels": "-1\n1\n",
    "node_labels": "0\n3\n0\n1\n",
    "edge_attributes": "0.5\n0.5\n2\n2\n2\n",
    "edge_labels": "0\n0\n1\n1\n1\n",
}


def write_tu_files(directory, parts):
    directory.mkdir(exist_ok=True)
    for part, text in parts.items():
        (directory / f"DS_{part}.txt").write_bytes(text.encode())
    return directory


def write_graphs(directory, graphs, **columns):
    columns["graph_indicator"] = [index for index, graph in enumerate(graphs, 1) for _ in graph]
    columns["A"] = [f"{u + 1}, {v + 1}" for u, v in nx.disjoint_union_all(graphs).edges]
    return write_tu_files(directory, {part: "\n".join(map(str, rows)) for part, rows in columns.items()})


@pytest.mark.parametrize(
    "respell",
    [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), lambda text: text.replace(", ", "\t").strip()],
)
def test_directory_is_read_with_any_separator_and_line_ending(respell, tmp_path):
    write_tu_files(tmp_path / "inner", {part: respell(text) for part, text in SMALL_DATASET.items()})
    data = read_tu(tmp_path)
    assert list(data.graphs[0].edges(data="weight")) == [(0, 1, 0.5), (1, 2, 2)]
    assert [list(dict(graph.nodes(data="label")).values()) for graph in data.graphs] == [[0, 3, 0], [1]]
    assert (data.labels.tolist(), data.values, data.unused) == ([-1, 1], None, ["DS_edge_labels.txt"])


@pytest.mark.parametrize(
    ("part", "text", "message"),
    [
        ("A", "0, 1\n", "numbered from 1 to 4"),
        ("A", "1, 2\n3, 4\n", "Row 2 .* two different graphs"),
        ("A", "1, 2\n2\n", "different lengths.* row 2"),
        ("A", "1, 2\n2, x\n", "Row 2 .* not a whole number"),
        ("A", "1, 1e300\n", "Row 1 .* 15 digits"),
        ("A", "1, 999999999999\n", "numbered from 1 to 4"),
        ("graph_indicator", "1\n1\n1\n999999999999\n", "only 2 of 999,999,999,999"),
        ("node_labels", "0.5\n1\nNaN\n2\n", "Row 3 .* need a label"),
        pytest.param("A", "1 " * 10**5 + "\n1" * 10**5, "different lengths", id="a wide first row"),
        ("A", "1, 2\n2, 3, 1\n", "different lengths"),
        ("graph_indicator", "1\n1\n1\n3\n", "2 rows, but there are 3 graphs"),
        ("graph_indicator", "0\n0\n0\n1\n", "count from 1"),
        ("graph_labels", "class\n-1\n1\n", "Row 1 .* no header"),
        ("graph_labels", "-1\n1\nSource: a survey\n", "Row 3 .* or notes"),
        ("graph_labels", "1\n", "1 rows, but there are 2 graphs"),
        ("edge_attributes", "1\n2\n2\n2\n2\n", "Row 2 .* second weight"),
        ("graph_attributes", "1.5\nnan\n", "Row 2 .* not a number"),
    ],
)
def test_malformed_file_error_names_cause(part, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_tu(write_tu_files(tmp_path, SMALL_DATASET | {part: text}))


@pytest.mark.parametrize(
    ("labels", "sizes", "message"),
    [("0\n1\n0\n1", [2, 2, 0, 2], "1 graph has no nodes.* graph 3"), ("0\n1\n0\n1\n1", [2, 2, 0, 2, 0], "graphs 3, 5")],
)
def test_empty_graphs_are_counted_and_named(labels, sizes, message, tmp_path):
    parts = {"A": "1, 2\n5, 6", "graph_indicator": "1\n1\n2\n2\n4\n4", "graph_labels": labels}
    with pytest.warns(UserWarning, match=message):
        assert list(map(len, read_tu(write_tu_files(tmp_path, parts)).graphs)) == sizes


@pytest.mark.parametrize("feature", ["energy", "excitations", "local", "closed_form"])
@pytest.mark.parametrize("size", [0, 3])
def test_an_empty_graph_changes_no_other_value(feature, size):
    kernel, graphs = EvolutionKernel(feature=feature), [nx.path_graph(size), nx.cycle_graph(size + size // 3)]
    gram = kernel([nx.Graph(), *graphs, nx.Graph()])
    np.testing.assert_allclose(gram[1:3, 1:3], kernel(graphs))
    assert gram[0, 3] == 1
    assert (gram[0, 1] < 1) == (size > 0)


def test_labels_may_be_names_or_numbers(tmp_path):
    data = read_tu(
        write_tu_files(tmp_path, SMALL_DATASET | {"graph_labels": 'not active\n"7"', "node_labels": "Na\nC\n1.0\n0.5"})
    )
    assert data.labels.tolist() == ["not active", "7"]
    assert [label for graph in data.graphs for _, label in graph.nodes(data="label")] == ["Na", "C", 1, 0.5]


def test_directory_above_size_limit_raises_resource_error(tmp_path):
    with pytest.raises(ResourceError, match="2,000,001 nodes"):
        read_tu(write_tu_files(tmp_path, SMALL_DATASET | {"graph_indicator": "1\n" * (MAX_NODES + 1)}))
    os.truncate(write_tu_files(tmp_path, SMALL_DATASET) / "DS_A.txt", MAX_FILE_BYTES + 1)
    with pytest.raises(ResourceError, match="bytes"):
        read_tu(tmp_path)


@settings(max_examples=50)
@given(part=st.sampled_from(list(SMALL_DATASET)), data=st.data())
def test_corrupted_file_is_read_or_rejected_with_location(part, data, tmp_path_factory):
    directory = write_tu_files(
        tmp_path_factory.getbasetemp() / "damaged", SMALL_DATASET | {part: data.draw(corrupt_text(SMALL_DATASET[part]))}
    )
    if dataset := read_unless_rejected(read_tu, directory):
        assert len(GraphSet.pack(dataset.graphs)) == len(dataset.labels)


def test_filter_counts_match_published_values(data_directory):
    ptc, imdb = (read_tu(data_directory / "graphs" / name) for name in ("PTC_FM", "IMDB-MULTI"))
    small = [len(graph) <= 16 for graph in ptc.graphs]
    assert sorted(Counter(ptc.labels[small]).values()) == [99, 135]
    assert sum(len(graph) <= 16 for graph in imdb.graphs) == 1185
    assert EvolutionKernel(feature="local")(imdb.graphs).shape == (1500, 1500)


@pytest.mark.parametrize(("feature", "expected"), [("energy", 0.625), ("closed_form", 0.59)])
def test_published_protocol_reaches_published_accuracy(feature, expected, data_directory):
    data = read_tu(data_directory / "graphs/PTC_FM")
    small = [len(graph) <= 16 for graph in data.graphs]
    gram = EvolutionKernel(feature=feature, fields=0)(compress(data.graphs, small))
    folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=3, random_state=0)
    search = GridSearchCV(SVC(kernel="precomputed"), {"C": np.logspace(-3, 3, 7)}, cv=folds)
    assert search.fit(gram, data.labels[small]).best_score_ == pytest.approx(expected, abs=0.015)


def test_fit_and_predict_commands_classify_graphs(reduced_trial_count, command, tmp_path):
    graphs = [g for n in range(20, 30) for g in (nx.cycle_graph(n), nx.wheel_graph(n))]
    directory = write_graphs(tmp_path / "train", graphs, graph_labels=["ring", "wheel"] * 10)
    outcome = command("fit", directory, "--out", tmp_path / "out")
    assert outcome.code == 0, outcome.err
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["score"], summary["n_rows"], summary["feature"]) == (1, 20, "local")
    assert set(summary["baselines"]) == {"majority", "size", "degrees", "random_walk", "weisfeiler_lehman"}
    assert (summary["baselines"]["degrees"], summary["harder_search"]) == (1, False)
    outcome = command("predict", tmp_path / "out", write_graphs(tmp_path / "new", [nx.wheel_graph(31), graphs[0]]))
    assert pd.read_csv(io.StringIO(outcome.out))["prediction"].tolist() == ["wheel", "ring"]


def test_fit_command_regresses_and_reports_empty_graphs(reduced_trial_count, command, tmp_path):
    graphs = [nx.gnm_random_graph(7, 4 + k // 2, seed=k) for k in range(24)]
    graphs[2] = graphs[-1] = nx.Graph()
    directory = write_graphs(tmp_path / "train", graphs, graph_attributes=[10.5 * len(graph.edges) for graph in graphs])
    assert command("fit", directory, "--out", tmp_path).code == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["metric"], summary["empty_graphs"]) == ("r2", [3, 24])
    assert "graphs 3, 24" in (tmp_path / "report.html").read_text()
    assert min(summary["score"], summary["baselines"]["size"]) > 0.8


@pytest.mark.parametrize(("parts", "message"), [({}, "not a TU graph folder"), (SMALL_DATASET, "at least 10")])
def test_fit_command_rejects_invalid_or_tiny_dataset(parts, message, command, tmp_path):
    outcome = command("fit", write_tu_files(tmp_path / "data", parts), "--out", tmp_path / "out")
    assert (outcome.code, message in outcome.err) == (1, True)


def test_reproduction_compares_with_classical_kernels():
    summary = reproduce_study("evolution-kernel", ReproductionRequest(quick=True)).summary
    assert {"closed_form", *BASELINES, *EXTENDED_BASELINES} <= set(summary["baselines"])
    assert summary["n_held_out"] == 30
    # Triangle counts separate the generated classes, so a baseline that counts triangles rules out a quantum win.
    assert summary["baselines"]["structure_svm"] > summary["baselines"]["majority"]
    assert summary["outcome"] != "quantum"


def test_skewed_graph_target_is_learnt_on_log_scale(reduced_trial_count, command, tmp_path):
    graphs = [nx.gnm_random_graph(7, 4 + k // 2, seed=k) for k in range(24)]
    values = [4.5 ** len(graph.edges) for graph in graphs]
    directory = write_graphs(tmp_path / "train", graphs, graph_attributes=values)
    assert command("fit", directory, "--out", tmp_path).code == 0
    assert json.loads((tmp_path / "summary.json").read_text())["metric"] == "log_r2"
    predictions = pd.read_csv(io.StringIO(command("predict", tmp_path, directory).out))["prediction"]
    assert np.median(np.abs(np.log(predictions / values))) < 1
