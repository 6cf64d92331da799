"""Classical graph kernels and features.

A kernel is a `GramGrid`: a function from an integer grid index, such as that of the refinement rounds, to a few Gram
matrices. Its scales come from the first `n_train` graphs, so that appending graphs changes no value between those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import euclidean_distances

from ketlearn.arrays import Floats
from ketlearn.graphs.packing import GraphSet

GramGrid = Callable[[int], list[Floats]]

REFINEMENT_ROUNDS = (0, 1, 2, 3, 5, 8)
WALK_DECAYS = (0.01, 0.1, 0.5, 0.9, 0.99)
_MAX_WALK_LENGTH, _GROWTH_WALK_COUNT = 200, 5
_MAX_LABELLED_WALK_LENGTH = 4
_MAX_LABELLED_WALK_ENTRIES = 10_000_000


def normalize_gram(gram: Floats, n_train: int) -> list[Floats]:
    """Return two normalizations of `gram`: to a unit diagonal, and to a mean diagonal of 1 over the first `n_train`.

    The second preserves the relative sizes of the graphs.
    """
    norms = np.sqrt(np.diag(gram).clip(1e-300))
    return [gram / norms / norms[:, None], gram / np.mean(norms[:n_train] ** 2)]


def _build_gaussian_grid(features: Floats | csr_array, n_train: int) -> GramGrid:
    """Return a function from a grid index to a list of one Gaussian Gram matrix on the rows of `features`.

    Its gamma is 5**index divided by the mean squared distance between the first `n_train` rows.
    """
    distances = euclidean_distances(features, squared=True)
    distances /= distances[:n_train, :n_train].mean() or 1.0
    return lambda grid_index: [np.exp(distances * -(5.0**grid_index))]


def _count_colours(graph_indices: NDArray[Any], colours: NDArray[Any], n_graphs: int) -> csr_array:
    """Return a sparse (n_graphs, distinct colours) matrix that counts each integer label in `colours` in each graph.

    Item k, such as a node, has the label `colours[k]` and belongs to graph `graph_indices[k]`.
    """
    distinct, columns = np.unique(colours, return_inverse=True)
    return csr_array((np.ones(len(columns)), (graph_indices, columns)), shape=(n_graphs, max(len(distinct), 1)))


def compute_histogram_intersection(graph_indices: NDArray[Any], colours: NDArray[Any], n_graphs: int) -> Floats:
    """Return the histogram intersection Gram matrix, of shape (`n_graphs`, `n_graphs`).

    Item k, such as a node, has the integer label `colours[k]` and belongs to graph `graph_indices[k]`. Each entry
    is the sum, over the labels, of the smaller of the two graphs' counts.
    """
    items = pd.DataFrame({"owner": graph_indices, "colour": pd.factorize(colours)[0]})
    # The k-th item of a colour is a separate binary feature, so that an inner product gives the minimum.
    occurrences = items.groupby(["owner", "colour"]).cumcount().to_numpy()
    counts = _count_colours(graph_indices, items["colour"].to_numpy() * len(items) + occurrences, n_graphs)
    return (counts @ counts.T).toarray()


def _get_degrees(graphs: GraphSet) -> NDArray[Any]:
    """Return the degree of every node of `graphs`."""
    return np.diff(graphs.adjacency.starts)


def build_size_grid(graphs: GraphSet, n_train: int) -> GramGrid:
    """Return a function from a bandwidth index to Gaussian Gram matrices on each graph's log node and edge counts."""
    node_counts, degree_sums = (
        np.bincount(graphs.owners, weights, len(graphs)) for weights in (None, _get_degrees(graphs))
    )
    return _build_gaussian_grid(np.log1p(np.column_stack([node_counts, degree_sums / 2])), n_train)


def _has_node_labels(graphs: GraphSet, n_train: int) -> bool:
    """Return whether the first `n_train` graphs have more than one distinct node label."""
    return len(np.unique(graphs.codes[graphs.owners < n_train])) > 1


def build_degree_grid(graphs: GraphSet, n_train: int) -> GramGrid:
    """Return a function from a bandwidth index to Gaussian Gram matrices on the degree histograms of `graphs`.

    If the first `n_train` graphs have node labels, a second matrix uses histograms of (label, degree) pairs.
    """
    degrees = _get_degrees(graphs)
    colourings = [degrees]
    if _has_node_labels(graphs, n_train):
        colourings.append(degrees * len(graphs.labels) + graphs.codes)
    grids = [
        _build_gaussian_grid(_count_colours(graphs.owners, colours, len(graphs)).sqrt(), n_train)
        for colours in colourings
    ]
    return lambda grid_index: [gram for grid in grids for gram in grid(grid_index)]


def _refine_colours(graphs: GraphSet, colours: NDArray[Any], rounds: int) -> NDArray[Any]:
    """Return each node's Weisfeiler-Lehman colour, starting from `colours`, with shape (rounds + 1, nodes).

    No two rounds share a colour.
    """
    adjacency, random, history = (graphs.matrix != 0).astype(np.uint64), np.random.default_rng(0), [colours]
    for _ in range(rounds):
        node_hashes, neighbour_hashes = random.integers(2**64, size=(2, len(colours)), dtype=np.uint64)[:, history[-1]]
        history.append(np.unique(node_hashes + adjacency @ neighbour_hashes, return_inverse=True)[1])
    return np.array(history) + len(colours) * np.arange(rounds + 1)[:, None]


def compute_subtree_gram(graphs: GraphSet, rounds: int) -> Floats:
    """Return the Gram matrix of the Weisfeiler-Lehman subtree kernel after `rounds` refinements."""
    counts = _count_colours(
        np.tile(graphs.owners, rounds + 1), _refine_colours(graphs, graphs.codes, rounds).ravel(), len(graphs)
    )
    return (counts @ counts.T).toarray()


def build_subtree_grid(graphs: GraphSet, n_train: int) -> GramGrid:
    """Return a function from an index into `REFINEMENT_ROUNDS` to Weisfeiler-Lehman subtree Gram matrices.

    There is one matrix on `graphs` for each normalization of `normalize_gram`. The first `n_train` graphs are the
    training set.
    """
    return lambda grid_index: normalize_gram(compute_subtree_gram(graphs, REFINEMENT_ROUNDS[grid_index]), n_train)


def _count_walks(graphs: GraphSet, decay: float) -> Floats:
    """Return the walk counts of shape (graphs, lengths), with each edge of a walk weighted by sqrt(`decay`)."""
    transition, walks = graphs.matrix * decay**0.5, np.ones(len(graphs.owners))
    totals: list[Any] = []
    for _ in range(_MAX_WALK_LENGTH):
        totals.append(np.bincount(graphs.owners, walks, len(graphs)))
        walks = (transition @ walks).clip(-1e50, 1e50)  # The series may diverge on a new graph.
        walks[np.abs(walks) < 1e-100] = 0  # Subnormal numbers are slow.
    return np.array(totals).T


def compute_walk_gram(graphs: GraphSet, decay: float) -> Floats:
    """Return the Gram matrix of the geometric random-walk kernel, with weight `decay` for each edge.

    The walks of a product graph are pairs of walks, so each graph's walk counts suffice.
    """
    counts = _count_walks(graphs, decay)
    return counts @ counts.T


def count_labelled_walks(graphs: GraphSet, n_train: int) -> list[csr_array]:
    """Count each graph's walks by their sequence of node labels, with the product of the edge weights as multiplicity.

    Item k has shape (graphs, label sequences) and counts the walks of k edges. The list ends at
    `_MAX_LABELLED_WALK_LENGTH` edges, or earlier if the first `n_train` graphs would need more than
    `_MAX_LABELLED_WALK_ENTRIES` stored entries.
    """
    node_count, adjacency = len(graphs.owners), graphs.matrix
    nodes = np.arange(node_count)
    membership = csr_array((np.ones(node_count), (graphs.owners, nodes)), shape=(len(graphs), node_count))
    training_degrees = _get_degrees(graphs) * (graphs.owners < n_train)
    walks_by_start = _count_colours(nodes, graphs.codes, node_count)
    walk_counts = [membership @ walks_by_start]
    for _ in range(_MAX_LABELLED_WALK_LENGTH):
        if training_degrees @ np.diff(walks_by_start.indptr) > _MAX_LABELLED_WALK_ENTRIES:
            break
        extended = (adjacency @ walks_by_start).tocoo()
        sequence_keys = graphs.codes[extended.row] * extended.shape[1] + extended.col
        sequences, columns = np.unique(sequence_keys, return_inverse=True)
        walks_by_start = csr_array((extended.data, (extended.row, columns)), shape=(node_count, len(sequences)))
        walk_counts.append(membership @ walks_by_start)
    return walk_counts


def compute_labelled_walk_gram(walk_counts: Sequence[csr_array], decay: float) -> Floats:
    """Compute the random-walk kernel in which only walks with equal label sequences match."""
    features = hstack([counts * decay ** (length / 2) for length, counts in enumerate(walk_counts)], format="csr")
    return (features @ features.T).toarray()


def build_walk_grid(graphs: GraphSet, n_train: int) -> GramGrid:
    """Return a function from an index into `WALK_DECAYS` to a list of random-walk Gram matrices of `graphs`.

    The list has the unlabelled walk kernel in two normalizations, a Gaussian kernel on the growth rates of the
    walk counts and, if the first `n_train` graphs have node labels, the labelled walk kernel.
    """
    strengths = abs(graphs.matrix)
    # The series converges below 1 / growth.
    growth = (strengths @ strengths.sum(axis=1))[graphs.owners < n_train].max(initial=0) or 1.0
    # The counts of different graphs are nearly proportional, so their kernel needs a very large C. Their growth rates
    # are easier to learn from.
    log_counts = np.arcsinh(_count_walks(graphs, 1.0)[:, :_GROWTH_WALK_COUNT])
    growth_rates = np.diff(log_counts, prepend=0)
    gaussian_grid = _build_gaussian_grid(growth_rates / growth_rates[:n_train].std(axis=0).clip(1e-3), n_train)
    labelled_counts = count_labelled_walks(graphs, n_train) if _has_node_labels(graphs, n_train) else []

    def compute_grams(grid_index: int) -> list[Floats]:
        decay = WALK_DECAYS[grid_index] / growth
        grams = [*normalize_gram(compute_walk_gram(graphs, decay), n_train), *gaussian_grid(grid_index - 2)]
        if labelled_counts:
            labelled_gram = compute_labelled_walk_gram(labelled_counts, decay)
            grams.append(labelled_gram / labelled_gram.diagonal()[:n_train].mean())
        return grams

    return compute_grams


def _compute_node_statistics(graphs: GraphSet) -> Floats:
    """Return a row for each node: degree, strength, triangles, squares, clustering and mean neighbour degree.

    A spin system is sensitive to weights, triangles and squares, which colour refinement cannot detect.
    """
    adjacency, degrees = (graphs.matrix != 0).astype(float), _get_degrees(graphs)
    paths = adjacency @ adjacency
    triangles = (paths * adjacency).sum(axis=1) / 2
    squares = ((paths * paths).sum(axis=1) - paths.sum(axis=1) - degrees * (degrees - 1)) / 2
    strengths = graphs.matrix.sum(axis=1) + graphs.loops
    clustering = 2 * triangles / np.maximum(degrees * (degrees - 1), 1)
    return np.column_stack([degrees, strengths, triangles, squares, clustering, adjacency @ degrees / degrees.clip(1)])


def build_assignment_grid(graphs: GraphSet, n_train: int) -> GramGrid:
    """Build the Weisfeiler-Lehman optimal assignment kernels (Kriege, Giscard and Wilson, 2016).

    They are indexed by `REFINEMENT_ROUNDS`. Initial colours combine the label, degree, strength and triangle count.
    """
    node_features = np.column_stack([graphs.codes, _compute_node_statistics(graphs)[:, :3].round(9)])
    colours = np.unique(node_features, axis=0, return_inverse=True)[1].ravel()

    def compute_grams(grid_index: int) -> list[Floats]:
        history = np.vstack([-1 - graphs.codes, _refine_colours(graphs, colours, REFINEMENT_ROUNDS[grid_index])])
        return normalize_gram(
            compute_histogram_intersection(np.tile(graphs.owners, len(history)), history.ravel(), len(graphs)), n_train
        )

    return compute_grams


def compute_structure_features(graphs: Sequence[nx.Graph]) -> Floats:
    """Return a row for each graph: aggregates of its node statistics and numeric labels, and node and
    component counts.
    """
    packed = GraphSet.pack(graphs)
    nodes = pd.DataFrame(np.column_stack([_compute_node_statistics(packed), packed.compute_fields(1.0)])).groupby(
        packed.owners
    )
    components = pd.Series(connected_components(packed.matrix, directed=False)[1]).groupby(packed.owners)
    summaries = [nodes.agg(["sum", "mean", "std", "min", "max"]), components.size(), components.nunique()]
    return np.arcsinh(pd.concat(summaries, axis=1).reindex(range(len(packed))).fillna(0).to_numpy(float))
