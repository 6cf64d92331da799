"""Extract the small spin systems that determine the features of a set of graphs. Isomorphic ones are simulated once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from ketlearn.arrays import Floats, Indices, Mask
from ketlearn.errors import ResourceError
from ketlearn.graphs.dynamics.single_state import MIN_QUBITS
from ketlearn.graphs.dynamics.subgraphs import Balls, count_ball_nodes, extract_balls
from ketlearn.graphs.packing import GraphSet
from ketlearn.runtime.memory import require_memory, resolve_memory_limit

_MAX_CHEAP_CONE_SIZE = 20
_MAX_CHEAP_MEAN_AMPLITUDES = 1 << 12


@dataclass(frozen=True)
class Subgraphs:
    """The distinct subgraphs to simulate for a set of graphs, and where each subgraph occurs.

    An occurrence, or site, is a connected component or a light cone (the nodes that can affect one node or edge).
    """

    members: Indices
    """With shape (n_subgraphs, width): the node indices of each subgraph, padded with -1."""
    weights: Floats
    """With shape (n_subgraphs, width, width): the edge weights."""
    subgraph_indices: Indices
    """The index of each site's subgraph."""
    owners: Indices
    """The index of each site's graph."""

    @property
    def qubit_counts(self) -> Indices:
        """The number of qubits on which each subgraph is simulated."""
        return np.maximum((self.members >= 0).sum(axis=1), MIN_QUBITS)

    def get_first_graph_index(self, subgraph_index: int) -> int:
        """Return the index of the first graph that contains the subgraph `subgraph_index`."""
        return int(self.owners[self.subgraph_indices == subgraph_index].min())


def _extract_subgraphs(graphs: GraphSet, balls: Balls, sizes: Indices, is_never_merged: Mask) -> Subgraphs:
    """Return the distinct subgraphs among `balls` (node neighbourhoods), whose node counts are `sizes`.

    Isomorphic balls share one subgraph, except those marked in `is_never_merged`.
    """
    width = int(sizes.max(initial=MIN_QUBITS))

    def extract(ball_indices: Indices, n_rows: int) -> tuple[Indices, Floats, NDArray[np.uint64]]:
        members, weights = np.full((n_rows, width), -1), np.zeros((n_rows, width, width))
        return (
            members,
            weights,
            extract_balls(graphs.adjacency, balls, graphs.field_hashes, ball_indices, members, weights),
        )

    hashes = extract(np.arange(len(sizes)), 1)[2]
    hashes[is_never_merged] = np.flatnonzero(is_never_merged)
    _, ball_indices, subgraph_indices = np.unique(hashes, return_index=True, return_inverse=True)
    operation_name = f"Holding {len(ball_indices):,} spin systems"
    require_memory(
        32 * len(ball_indices) * width**2, resolve_memory_limit(), operation_name, "Use fewer graphs or a lower depth."
    )
    members, weights, _ = extract(ball_indices, len(ball_indices))
    return Subgraphs(members, weights, subgraph_indices, graphs.owners[balls.roots[balls.starts[:-1]]])


def label_components(graphs: GraphSet, is_single_system: Mask) -> Indices:
    """Return each node's component index. A graph marked in `is_single_system` counts as one component."""
    count, components = connected_components(graphs.matrix, directed=False)
    return np.unique(np.where(is_single_system[graphs.owners], count + graphs.owners, components), return_inverse=True)[
        1
    ]


def extract_components(graphs: GraphSet, is_single_system: Mask, max_qubits: int, hint: str) -> Subgraphs:
    """Return the connected components of `graphs`. A graph marked in `is_single_system` counts as one component.

    Raise a ResourceError that ends with `hint` if a component has more than `max_qubits` nodes.
    """
    groups = label_components(graphs, is_single_system)
    sizes, nodes = np.bincount(groups), np.argsort(groups, kind="stable")
    if len(oversized_nodes := np.flatnonzero(sizes[groups] > max_qubits)):
        other_graph_count = len(np.unique(graphs.owners[oversized_nodes])) - 1
        other_graphs_note = f" ({other_graph_count:,} more graphs exceed it too)" if other_graph_count else ""
        node = oversized_nodes[0]
        raise ResourceError(
            f"{graphs.describe_graph(graphs.owners[node])} has {sizes[groups[node]]:,} interacting nodes, and "
            f"max_qubits is {max_qubits}{other_graphs_note}. {hint}"
        )
    starts = np.concatenate([[0], np.cumsum(sizes)])
    return _extract_subgraphs(
        graphs, Balls(starts, nodes, 1, False), sizes, is_single_system[graphs.owners[nodes[starts[:-1]]]]
    )


def _build_light_cone_balls(graphs: GraphSet, depth: int) -> Balls:
    """Return the light cones of `graphs`: the nodes within `depth` edges of each node, and then of each edge.

    The `Balls` result holds only each light cone's root nodes and the radius.
    """
    n_nodes, edges = len(graphs.owners), graphs.edges
    starts = np.concatenate([np.arange(n_nodes), n_nodes + 2 * np.arange(len(edges) + 1)])
    return Balls(starts, np.concatenate([np.arange(n_nodes), edges.ravel()]), depth, True)


def has_cheap_light_cones(graphs: GraphSet, depth: int) -> bool:
    """Return whether the light cones of `graphs` are small enough to simulate in every trial of a pulse search.

    A light cone is the nodes within `depth` edges of one node or edge. No light cone may have more than 20 nodes,
    and their state vectors must average at most 4,096 amplitudes.
    """
    sizes = count_ball_nodes(graphs.adjacency, _build_light_cone_balls(graphs, depth), _MAX_CHEAP_CONE_SIZE)
    return bool(
        sizes.max(initial=0) <= _MAX_CHEAP_CONE_SIZE and (1 << sizes).sum() <= _MAX_CHEAP_MEAN_AMPLITUDES * len(sizes)
    )


def extract_light_cones(graphs: GraphSet, depth: int, max_qubits: int) -> Subgraphs:
    """Return the light cone (the subgraph within `depth` edges) of every node of `graphs`, and then of every edge.

    Isomorphic light cones are stored once, and the measured nodes come first in each. Raise ResourceError if a
    light cone has more than `max_qubits` nodes.
    """
    balls = _build_light_cone_balls(graphs, depth)
    sizes = count_ball_nodes(graphs.adjacency, balls, max_qubits)
    if sizes.max(initial=0) > max_qubits:
        root_node = balls.roots[balls.starts[sizes.argmax()]]
        raise ResourceError(
            f"{graphs.describe_graph(graphs.owners[root_node])} has a light cone of more than "
            f"max_qubits={max_qubits} nodes at depth {depth}. Lower the depth: depth 1 computes any graph."
        )
    return _extract_subgraphs(graphs, balls, sizes, np.zeros(len(sizes), bool))
