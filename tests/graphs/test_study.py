"""The classical baselines for graphs and molecules, and the verdict beside them."""

import io
from collections import Counter

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from rdkit import Chem, DataStructs
from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

import ketlearn
from ketlearn.datasets import MoleculeGraphs
from ketlearn.graphs.packing import GraphSet
from ketlearn.studies.graphs import kernels, study
from ketlearn.studies.graphs.baselines import BASELINES, EXTENDED_BASELINES, GraphTask
from ketlearn.studies.graphs.molecules import build_fingerprint_grid
from ketlearn.studies.verdict import METRICS, make_holdout_split

GRAPHS = [nx.gnp_random_graph(n, 0.5, seed=n) for n in (4, 6, 7)] + [nx.path_graph(5), nx.path_graph(6), nx.Graph()]
CHAINS = ["C" * length + end for length in range(1, 9) for end in ("O", "N", "Cl")]


def test_walks_are_those_of_the_product_graph():
    matrices = [nx.to_numpy_array(graph) for graph in GRAPHS]
    walks = [[np.linalg.inv(np.eye(len(a) * len(b)) - 0.02 * np.kron(a, b)).sum() for a in matrices] for b in matrices]
    assert_allclose(kernels.compute_walk_gram(GraphSet.pack(GRAPHS), 0.02), walks)


def label_nodes(graph, labels):
    labelled = graph.copy()
    nx.set_node_attributes(labelled, dict(zip(graph, labels, strict=False)), "label")
    return labelled


def test_labelled_walks_are_those_of_the_product_graph_of_equal_labels():
    graphs = [label_nodes(graph, "CNCOCCN") for graph in GRAPHS[:5]]

    def sum_product_walks(first, second):
        matches = [a == b for _, a in first.nodes(data="label") for _, b in second.nodes(data="label")]
        product = np.kron(nx.to_numpy_array(first), nx.to_numpy_array(second))[np.ix_(matches, matches)]
        return sum(np.linalg.matrix_power(0.1 * product, length).sum() for length in range(5))

    walk_counts = kernels.count_labelled_walks(GraphSet.pack(graphs), len(graphs))
    expected = [[sum_product_walks(first, second) for first in graphs] for second in graphs]
    assert_allclose(kernels.compute_labelled_walk_gram(walk_counts, 0.1), expected)


@pytest.mark.parametrize("name", [name for name in BASELINES | EXTENDED_BASELINES if name != "size"])
def test_baseline_separates_graphs_that_differ_only_in_node_labels(name):
    graphs = [label_nodes(nx.cycle_graph(size), labels * size) for size in range(4, 14) for labels in ("CCN", "CCO")]
    y = np.arange(len(graphs)) % 2
    model = (BASELINES | EXTENDED_BASELINES)[name].fit(GraphTask(graphs, y, METRICS["accuracy"]))
    assert model.predict([label_nodes(nx.cycle_graph(9), labels * 3) for labels in ("CNC", "COC")]).tolist() == [0, 1]


@pytest.mark.parametrize("rounds", [1, 3])
def test_subtrees_agree_with_networkx(rounds):
    graphs = [graph.copy() for graph in GRAPHS]
    for graph in graphs:
        nx.set_node_attributes(graph, "C", "label")
    hashes = [nx.weisfeiler_lehman_subgraph_hashes(g, None, "label", rounds, 16, True).values() for g in graphs]
    counts = [Counter(pair for path in paths for pair in enumerate(path)) for paths in hashes]
    expected = [[sum(a[key] * b[key] for key in a) for a in counts] for b in counts]
    assert kernels.compute_subtree_gram(GraphSet.pack(graphs), rounds).tolist() == expected


def test_statistics_count_triangles_and_squares():
    sums = np.sinh(kernels.compute_structure_features(GRAPHS))
    for length, column in (3, 10), (4, 15):
        cycles = [sum(len(cycle) == length for cycle in nx.simple_cycles(graph, length)) for graph in GRAPHS]
        assert_allclose(sums[:, column] / length, cycles)


def test_tanimoto_agrees_with_rdkit():
    smiles = ["CCO", "c1ccccc1O", "CC(=O)Oc1ccccc1C(=O)O", "C", "CCCCCCCO"]
    fingerprints = [GetMorganGenerator(2).GetSparseCountFingerprint(Chem.MolFromSmiles(text)) for text in smiles]
    gram = build_fingerprint_grid(GraphSet.pack(MoleculeGraphs().fit_transform(smiles)), 5)(2)[0]
    assert_allclose(
        gram, [DataStructs.BulkTanimotoSimilarity(fingerprint, fingerprints) for fingerprint in fingerprints]
    )


@pytest.mark.parametrize("name", [*BASELINES, "optimal_assignment"])
def test_baseline_prediction_is_independent_of_other_new_graphs(name):
    graphs = [nx.gnm_random_graph(8, 5 + k // 2, seed=k) for k in range(30)]
    edges = np.array([graph.size() for graph in graphs], float)
    model = (BASELINES | EXTENDED_BASELINES)[name].fit(GraphTask(graphs[::2], edges[::2], METRICS["r2"]))
    batch_predictions = model.predict([*graphs[1::2], nx.complete_graph(20)])
    assert np.corrcoef(batch_predictions[:-1], edges[1::2])[0, 1] > 0.8
    assert_allclose(model.predict(graphs[1:2]), batch_predictions[:1])


def test_extended_baselines_tie_with_quantum_model_on_triangles(reduced_trial_count):
    """Both classes are 2-regular on 24 nodes, so degrees, walks and colour refinement cannot tell them apart."""
    rings = [(3, 3, 3, 3, 12), (4, 4, 4, 12), (3, 3, 3, 3, 6, 6), (6, 6, 6, 6)] * 25
    graphs = [nx.disjoint_union_all(map(nx.cycle_graph, sizes)) for sizes in rings]
    task = GraphTask(graphs, np.arange(100) % 2, METRICS["accuracy"])
    extended_names = ["optimal_assignment", "structure_forest"]
    run = study.GraphStudy(
        task,
        make_holdout_split(40, 60, "test"),
        BASELINES,
        {k: EXTENDED_BASELINES[k] for k in extended_names},
        feature="local",
    )
    summary = run.run_comparison("Rings", "kind", []).summary
    assert (summary["score"], summary["baselines"]["weisfeiler_lehman"]) == (1, 0.5)
    assert (summary["harder_search"], summary["baselines"]["optimal_assignment"], summary["outcome"]) == (
        True,
        1,
        "tie",
    )


def test_fit_and_predict_commands_classify_molecules(reduced_trial_count, command, tmp_path):
    table = pd.DataFrame({"id": range(25), "Smiles": [*CHAINS, "OCC"]})
    table.assign(alcohol=table["Smiles"].str.contains("O")).to_csv(tmp_path / "train.csv", index=False)
    outcome = command("fit", tmp_path / "train.csv", "--smiles", "smiles", "--target", "alcohol", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    assert "On 24 held-out molecules" in outcome.out
    (tmp_path / "new.csv").write_text("SMILES,alcohol\nOCCCCC,True\nNCCCCC,False\n")
    outcome = command("predict", tmp_path, tmp_path / "new.csv")
    assert pd.read_csv(io.StringIO(outcome.out))["prediction"].tolist() == [True, False]
    assert "accuracy 100.0%" in outcome.err


def test_compare_regresses_molecular_property(reduced_trial_count):
    table = pd.DataFrame({"smiles": CHAINS, "carbons": np.repeat(np.arange(1, 9) + 0.5, 3)})
    result = ketlearn.compare(table.drop(index=[4, 9, 17]), "carbons", smiles="smiles", test=table.loc[[4, 9, 17]])
    assert result.summary["scores"]["fingerprint"]["r2"] > 0.8
    for model in result.model, result.baselines["fingerprint"], result.baselines["descriptors"]:
        assert_allclose(model.predict(table.loc[[9, 17]]), [4.5, 6.5], atol=0.7)


def test_skewed_molecular_target_is_learnt_on_log_scale(reduced_trial_count, command, tmp_path):
    table = pd.DataFrame({"smiles": CHAINS, "ic50": np.repeat(10.0 ** np.arange(1, 9), 3)})
    result = ketlearn.compare(table, "ic50", smiles="smiles", task="regression")
    assert result.summary["metric"] == "log_r2"
    assert result.summary["score"] > 0.8
    for model in result.baselines["fingerprint"], result.baselines["descriptors"]:
        assert_allclose(np.log10(model.predict(table.loc[[0, 9]])), [1, 4], atol=0.7)
    result.save(tmp_path)
    table.loc[[0, 9]].to_csv(tmp_path / "new.csv", index=False)
    predictions = pd.read_csv(io.StringIO(command("predict", tmp_path, tmp_path / "new.csv").out))
    assert_allclose(np.log10(predictions["prediction"]), [1, 4], atol=0.7)
