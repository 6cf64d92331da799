"""NetworkX graphs, checked and packed into one sparse matrix."""

import hashlib
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ketlearn.arrays import Floats, Indices
from ketlearn.graphs.dynamics.subgraphs import Adjacency
from ketlearn.runtime.sampling import Keys
from ketlearn.validation import check_number

Fields = float | Mapping[Any, float]


def as_graphs(graphs: Any) -> list[nx.Graph]:
    """Return `graphs` (an iterable or a one-column DataFrame) as a list of undirected NetworkX graphs.

    Raise ValueError for a single graph, an empty collection, a directed graph or an item that is not a graph.
    """
    if isinstance(graphs, nx.Graph):
        raise ValueError("Expected a list of graphs, not one graph. Write [graph].")
    if isinstance(graphs, pd.DataFrame):
        if graphs.shape[1] != 1:
            raise ValueError(f"A DataFrame of graphs must have one column, not {graphs.shape[1]}.")
        graphs = graphs.iloc[:, 0]
    if not isinstance(graphs, Iterable) or not (graph_list := list(graphs)):
        raise ValueError(f"Expected a list of at least one NetworkX graph, not {graphs!r}.")
    for index, graph in enumerate(graph_list):
        if not isinstance(graph, nx.Graph):
            raise ValueError(f"Item {index} is a {type(graph).__name__}, not a NetworkX graph.")
        if graph.is_directed():
            raise ValueError(
                f"{describe_graph(graph, index)} is directed, but couplings have no direction. "
                "Use graph.to_undirected()."
            )
    return graph_list


def describe_graph(graph: nx.Graph, index: int) -> str:
    """Return the phrase that identifies `graph`, at `index` in the user's list, in an error message."""
    name = f" ({graph.name})" if graph.name else ""
    return f"The graph at position {index}{name}"


def _hash_text(text: str) -> int:
    """Return a 64-bit hash of `text` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _format_label(label: Hashable) -> str:
    """Return `label` as text, with equal numbers of different types formatted alike."""
    return repr(float(label)) if isinstance(label, Real | np.bool_) else str(label)


def _compute_label_field(label: Hashable) -> float:
    """Return the default on-site energy of a node with `label`: 0 for None, and the label itself for a number.

    Any other label gives a value in [0.5, 1.5) from a hash of its text, which is the same in every process.
    """
    if label is None:
        return 0.0
    if isinstance(label, Real | np.bool_):
        return check_number("A numeric node label", float(label))
    return 0.5 + _hash_text(_format_label(label)) / 2**64


def _list_incident_edges(graph: nx.Graph) -> list[Any]:
    """Return, for each node of `graph` in order, its (neighbour, edge attributes) pairs."""
    adjacency = dict(graph.adjacency())
    if graph.is_multigraph():
        return [[(v, edge) for v, edges in adjacency[u].items() for edge in edges.values()] for u in graph]
    return [adjacency[u].items() for u in graph]


def _check_edge_weights(weights: list[Any], graphs: list[nx.Graph]) -> Floats:
    """Return `weights` as floats, or raise a ValueError that names an edge of `graphs` with an invalid weight."""
    if not all(issubclass(cls, Real) for cls in set(map(type, weights))) or not all(map(math.isfinite, weights)):
        for index, graph in enumerate(graphs):
            for u, v, weight in graph.edges(data="weight", default=1.0):
                check_number(f"{describe_graph(graph, index)}: the weight of edge {(u, v)}", weight)
    return np.array(weights, float)


@dataclass(frozen=True)
class GraphSet:
    """Graphs packed into one adjacency matrix, with consecutive node indices.

    The weights of parallel edges are summed, and the weight of a self-loop is a field on its node.
    """

    graphs: list[nx.Graph]
    adjacency: Adjacency
    owners: Indices
    """The index of each node's graph."""
    labels: list[Hashable]
    """Each distinct label, None included."""
    codes: Indices
    """The index of each node's label in `labels`."""
    loops: Floats
    """The total weight of each node's self-loops."""

    @classmethod
    def pack(cls, graphs: Any) -> GraphSet:
        """Validate the NetworkX `graphs`, and return a `GraphSet` with one sparse adjacency matrix for all of them.

        Raise ValueError for a directed graph, an unhashable node label or an edge weight that is not a finite number.
        """
        graph_list = as_graphs(graphs)
        neighbours: list[int] = []
        degrees: list[int] = []
        weights: list[Any] = []
        labels: list[Any] = []
        for graph in graph_list:
            node_indices = {node: index for index, node in enumerate(graph, len(labels))}
            labels += [label for _, label in graph.nodes(data="label")]
            incident_edges = _list_incident_edges(graph)
            degrees += map(len, incident_edges)
            neighbours += [node_indices[v] for node_edges in incident_edges for v, _ in node_edges]
            weights += [edge.get("weight", 1.0) for node_edges in incident_edges for _, edge in node_edges]
        try:
            code_by_label = {label: code for code, label in enumerate(dict.fromkeys(labels))}
        except TypeError as error:
            raise ValueError(f"A node's label must be a number or a name ({error}).") from None

        n_nodes = len(labels)
        rows, columns = np.repeat(np.arange(n_nodes), np.array(degrees, int)), np.array(neighbours, int)
        values, is_loop = _check_edge_weights(weights, graph_list), rows == columns
        matrix = csr_array((values * ~is_loop, (rows, columns)), shape=(n_nodes, n_nodes))
        matrix.eliminate_zeros()
        return cls(
            graph_list,
            Adjacency(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data),
            np.repeat(np.arange(len(graph_list)), list(map(len, graph_list))),
            list(code_by_label),
            np.array([code_by_label[label] for label in labels], np.int64),
            np.bincount(rows[is_loop], values[is_loop], n_nodes).astype(float),
        )

    def __len__(self) -> int:
        return len(self.graphs)

    def describe_graph(self, index: int) -> str:
        """Return the phrase that identifies the graph at `index` in an error message."""
        return describe_graph(self.graphs[index], index)

    @property
    def matrix(self) -> csr_array:
        """The weighted adjacency matrix of all the graphs."""
        starts, neighbours, weights = self.adjacency
        return csr_array((weights, neighbours, starts), shape=(len(self.owners),) * 2)

    @property
    def edges(self) -> Indices:
        """The (n_edges, 2) array of each edge's node indices (u, v), with u < v, in the order of `adjacency`."""
        rows = np.repeat(np.arange(len(self.owners)), np.diff(self.adjacency.starts))
        return np.column_stack([rows, self.adjacency.neighbours])[rows < self.adjacency.neighbours]

    @property
    def field_hashes(self) -> Keys:
        """A 64-bit hash of each node's label and self-loop weight, which together determine its on-site energy."""
        digests = np.array([_hash_text(f"{isinstance(x, str)}{_format_label(x)}") for x in self.labels], np.uint64)
        return digests[self.codes] ^ self.loops.view(np.uint64)

    def compute_fields(self, label_fields: Fields) -> Floats:
        """Return each node's field (its on-site energy): that of its label, plus the weight of its self-loops.

        `label_fields` is a dict from label to field, in which a missing label has field 0, or a factor on the default
        field of each label.
        """
        if isinstance(label_fields, Mapping):
            field_by_code = [check_number(f"fields[{label!r}]", label_fields.get(label, 0.0)) for label in self.labels]
        else:
            scale = check_number("fields (a scale, or a dict from label to field)", label_fields)
            field_by_code = [scale and scale * _compute_label_field(label) for label in self.labels]
        return np.array(field_by_code, float)[self.codes] + self.loops
