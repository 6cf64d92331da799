"""Neutral atoms: their positions, and the interaction strength of each pair."""

import math
from dataclasses import dataclass

import networkx as nx
import numpy as np
from scipy.spatial.distance import pdist, squareform

from ketlearn.arrays import Floats, Mask
from ketlearn.graphs.packing import GraphSet
from ketlearn.graphs.subgraph_extraction import Subgraphs
from ketlearn.validation import check_positive

# Optical tweezers hold atoms a few micrometres apart. Anything closer is a drawing's coordinates.
_MIN_ATOM_DISTANCE = 2.0


@dataclass(frozen=True)
class Rydberg:
    """The Hamiltonian of driven Rydberg atoms, whose interactions stay on during pulses.

    H = (omega / 2) sum Y + sum c6 n_i n_j / r_ij^6, where n_i is 1 if atom i is excited and r_ij is a distance.

    A pulse of angle a lasts 2 |a| / omega, and times are in microseconds.

    Parameters
    ----------
    omega : float, default=2 pi
        The Rabi frequency, in rad/us.
    c6 : float, default=865723.02
        In rad um^6 / us. The default is rubidium's level 60; level 70 has 5420158.53.
    spacing : float, default=7.0
        For graphs whose nodes have no "pos": the distance of the closest atoms in a computed layout, in um.
    """

    omega: float = 2 * math.pi
    c6: float = 865723.02
    spacing: float = 7.0

    def __post_init__(self) -> None:
        for name in ("omega", "c6", "spacing"):
            check_positive(name, getattr(self, name))


def has_positions(graphs: GraphSet) -> Mask:
    """Return, for each of `graphs`, whether any of its nodes has a "pos" attribute (an atom's coordinates)."""
    return np.array([any(position is not None for _, position in graph.nodes(data="pos")) for graph in graphs.graphs])


def _compute_position_distances(positions: list[object], graph_name: str) -> Floats:
    """Return the pairwise distances of the atom `positions` in micrometres, in SciPy's condensed form.

    Raise a ValueError that begins with `graph_name` if a position is missing or invalid, or if two atoms are less
    than 2 micrometres apart.
    """
    try:
        points = np.array(positions, float)
    except TypeError, ValueError:
        points = np.empty(0)
    if points.ndim != 2 or not np.isfinite(points).all():
        raise ValueError(f'{graph_name} must give every node a "pos" of equally many finite coordinates, or give none.')
    if (distances := pdist(points)).min(initial=np.inf) < _MIN_ATOM_DISTANCE:
        raise ValueError(
            f"{graph_name} has atoms {distances.min():.3g} um apart, and the least is {_MIN_ATOM_DISTANCE:g}. "
            'Give "pos" in micrometres, or delete it to have a layout computed.'
        )
    return distances


def _compute_layout_distances(weights: Floats, spacing: float, graph_name: str) -> Floats:
    """Return the pairwise atom distances, in SciPy's condensed form, of a layout of the adjacency matrix `weights`.

    The Kamada-Kawai layout gives an edge of weight w the target length at which atoms interact w times as strongly
    as at the distance `spacing`. Raise a ValueError that begins with `graph_name` if a weight is negative.
    """
    if weights.min() < 0:
        raise ValueError(
            f"{graph_name} has a negative weight, but Rydberg atoms only repel. Use the Ising Hamiltonian."
        )
    if len(weights) == 1:
        return np.empty(0)
    lengths = np.power(weights, -1 / 6, out=np.zeros_like(weights), where=weights > 0)
    layout = nx.kamada_kawai_layout(nx.from_numpy_array(lengths))
    distances = pdist(np.array(list(layout.values())))
    return distances * (spacing * lengths[lengths > 0].min() / distances.min())


def compute_interactions(atoms: Rydberg, graphs: GraphSet, subgraphs: Subgraphs) -> Floats:
    """Return the van der Waals interaction `atoms.c6` / r^6 of each pair of nodes in each of `subgraphs`.

    The distance r comes from the nodes' "pos" attributes, or from a computed layout if the graph has none. The
    result has shape (n_subgraphs, max_nodes, max_nodes).
    """
    positions = [position for graph in graphs.graphs for _, position in graph.nodes(data="pos")]
    has_user_positions, couplings = has_positions(graphs), np.zeros_like(subgraphs.weights)
    for subgraph_index, row in enumerate(subgraphs.members):
        nodes = row[row >= 0]
        owner, n = graphs.owners[nodes[0]], len(nodes)
        if has_user_positions[owner]:
            distances = _compute_position_distances([positions[node] for node in nodes], graphs.describe_graph(owner))
        else:
            distances = _compute_layout_distances(
                subgraphs.weights[subgraph_index, :n, :n], atoms.spacing, graphs.describe_graph(owner)
            )
        couplings[subgraph_index, :n, :n] = squareform(atoms.c6 / distances**6)
    return couplings
