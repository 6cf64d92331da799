"""Expectation values of Pauli strings from a network's messages, and their correction for loops."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import rustworkx as rx
from scipy.sparse import csr_array

from ketlearn.arrays import Floats, Indices
from ketlearn.engine.network.boundary import BoundaryContraction, compute_distances, estimate_boundary_multiplies
from ketlearn.engine.network.contraction import Edge, RegionContraction, estimate_exact_multiplies
from ketlearn.engine.network.recorder import Tensor
from ketlearn.engine.network.state import Network
from ketlearn.engine.network.truncation import TruncatedNetwork

PauliFactors = Sequence[tuple[int, int]]
"""A Pauli string, as (site, 1 to 3 for X, Y, Z)."""
Edges = frozenset[Edge]

# Loops shorter than this correlate a boundary's edges strongly, so its bond is then twice the state's.
_MIN_LONG_LOOP_LENGTH = 8
# An exact contraction of fewer multiply-adds than this runs faster than a boundary is recorded.
_MIN_BOUNDARY_MULTIPLIES = 1e7
# A boundary's other work, and its error, make it worth using only if its truncations cost this many times less.
_BOUNDARY_COST_RATIO = 2


def _get_path_edges(path: Iterable[int]) -> Edges:
    """Return the edges between consecutive sites of `path`, each with its smaller site first."""
    return frozenset((min(pair), max(pair)) for pair in pairwise(path))


def _get_edge_sites(edges: Iterable[Edge]) -> set[int]:
    """Return the sites that any of `edges` touches."""
    return {site for edge in edges for site in edge}


def count_loops(edges: Collection[Edge]) -> int:
    """Return the number of independent loops in the graph of `edges`."""
    graph = rx.PyGraph()
    graph.extend_from_edge_list(list(edges))
    return int(len(edges) - graph.num_nodes() + rx.number_connected_components(graph))


def compute_girth(edges: Collection[Edge]) -> float:
    """Return the length of the shortest loop, or infinity if there is none."""
    neighbours = defaultdict(set)
    for first, second in edges:
        neighbours[first].add(second)
        neighbours[second].add(first)
    girth = np.inf
    for first, second in edges:  # A shortest loop is found at its first edge, so the edges need not be restored.
        neighbours[first].remove(second)
        neighbours[second].remove(first)
        girth = min(girth, 1 + compute_distances(neighbours, first, targets=[second]).get(second, np.inf))
    return girth


def find_connecting_edges(neighbours: Mapping[int, Iterable[int]], sites: Sequence[int]) -> Edges:
    """Return the edges of a small tree in the graph `neighbours` that connects the nodes `sites`.

    A site with no path to the earlier `sites` stays unconnected.
    """
    joined = set(sites[:1])
    edges: set[Edge] = set()
    for site in sites[1:]:
        predecessors, frontier = {site: site}, [site]
        for reached in frontier:
            if reached in joined:
                path = [reached]
                while path[-1] != site:
                    path.append(predecessors[path[-1]])
                joined.update(path)
                edges |= _get_path_edges(path)
                break
            unvisited = [other for other in sorted(neighbours[reached]) if other not in predecessors]
            predecessors.update(dict.fromkeys(unvisited, reached))
            frontier += unvisited
        joined.add(site)
    return frozenset(edges)


def is_exact_contraction_cheaper(network: TruncatedNetwork, boundary_bond: int) -> bool:
    """Return whether contracting the tensor `network` exactly is preferable to a boundary matrix product state.

    `boundary_bond` is that state's bond dimension. Estimated multiply-adds are compared, with a margin for the exact
    contraction.
    """
    boundary_multiplies = _BOUNDARY_COST_RATIO * estimate_boundary_multiplies(network, boundary_bond)
    return estimate_exact_multiplies(network) <= max(_MIN_BOUNDARY_MULTIPLIES, boundary_multiplies)


class ExpectationReadout(NamedTuple):
    """Converts the outputs of a tensor-network simulation into the expectation values of Pauli strings.

    Each expectation value is a signed sum of ratios of outputs.
    """

    numerators: Indices
    denominators: Indices
    sums: csr_array

    def compute_expectations(self, outputs: Floats) -> Floats:
        """Return the (rows, Pauli strings) expectation values from the simulation's (rows, outputs) `outputs`.

        A row whose norm was truncated to zero gets non-finite values.
        """
        # A truncation can leave a norm of zero. The bond search rejects the non-finite values that result.
        with np.errstate(divide="ignore", invalid="ignore"):
            return (self.sums @ (outputs[:, self.numerators] / outputs[:, self.denominators]).T).T


class ExpectationRecorder:
    """Records the tensor contractions for the expectation values of the Pauli `strings`.

    The tensors in `outputs` must be passed first to `TapeRecorder.build_tape`.
    """

    def __init__(self, strings: Sequence[PauliFactors]) -> None:
        self._strings = strings
        self.outputs: list[Tensor] = []
        self.discarded_weights: list[Tensor] = []
        """The weight that each truncation of a boundary discarded."""
        self._output_offsets: dict[int, int] = {}
        self._terms: list[tuple[int, int, int, int]] = []

    def _register_output(self, pauli_values: Tensor) -> int:
        """Append `pauli_values`, a tensor of (I, X, Y, Z) expectation values, to `outputs` unless it is there.

        Return the offset of its first entry in the flattened outputs.
        """
        if pauli_values.node not in self._output_offsets:
            self._output_offsets[pauli_values.node] = 4 * len(self.outputs)
            self.outputs.append(pauli_values)
        return self._output_offsets[pauli_values.node]

    def add_regions(self, network: Network, regions: Mapping[Edges, Sequence[int]], coefficient: int = 1) -> None:
        """Record Pauli strings' expectation values in parts of `network`, and add `coefficient` times each.

        `regions` maps a set of edges, which is contracted exactly, to the indices of the Pauli strings to evaluate
        there. Each Pauli string's own sites are added to its region, and belief-propagation messages replace the rest
        of `network`.
        """
        letters = [network.recorder.add_constant(row, "pauli") for row in np.eye(4)]
        for edges, string_indices in regions.items():
            inside = frozenset(_get_edge_sites(edges))
            contractions: dict[frozenset[int], tuple[RegionContraction, dict[Any, int]]] = {}
            for index in string_indices:
                *other_factors, (site, letter) = self._strings[index]
                extra_sites = frozenset(string_site for string_site, _ in self._strings[index]) - inside
                if extra_sites not in contractions:
                    contractions[extra_sites] = RegionContraction(network, inside | extra_sites, edges), {}
                contraction, offsets = contractions[extra_sites]
                for key in ((), tuple(other_factors)):
                    if (site, key) not in offsets:
                        offsets[site, key] = self._register_output(
                            contraction.compute_pauli_values(site, {string_site: letters[k] for string_site, k in key})
                        )
                self._terms.append(
                    (index, offsets[site, tuple(other_factors)] + letter, offsets[site, ()], coefficient)
                )

    def _group_strings_by_region(self, network: Network) -> dict[Edges, list[int]]:
        """Return the indices of the Pauli strings, keyed by the edges of `network` that connect each one's qubits."""
        regions = defaultdict(list)
        for index, string in enumerate(self._strings):
            regions[find_connecting_edges(network.bonds, [site for site, _ in string])].append(index)
        return regions

    def add_full_contraction(self, network: Network) -> None:
        """Record the exact contraction of `network`, and add its expectation value to each Pauli string's result."""
        self.add_regions(network, {frozenset(network.edges): range(len(self._strings))})

    def add_beliefs(self, network: Network, coefficient: int = 1) -> None:
        """Add to each Pauli string's result `coefficient` times its belief-propagation value in `network`."""
        self.add_regions(network, self._group_strings_by_region(network), coefficient)

    def add_loop_correction(self, network: TruncatedNetwork, bond: int) -> None:
        """Add to each Pauli string's result its value in the full `network` minus its belief-propagation value.

        The full network is contracted exactly or, if cheaper, by a boundary matrix product state. That state's bond
        dimension is `bond`, or twice `bond` if the network has a short loop.
        """
        self.add_beliefs(network, -1)
        boundary_bond = bond if compute_girth(network.edges) >= _MIN_LONG_LOOP_LENGTH else 2 * bond
        if is_exact_contraction_cheaper(network, boundary_bond):
            self.add_full_contraction(network)
            return
        letters = [network.recorder.add_constant(row, "pauli") for row in np.eye(4)]
        boundary = BoundaryContraction(network, (site for string in self._strings for site, _ in string), boundary_bond)
        norm_offsets: dict[int, int] = {}
        for index, string in enumerate(self._strings):
            *others, (site, letter) = sorted(string, key=lambda factor: boundary.step_indices[factor[0]])
            if site not in norm_offsets:
                norm_offsets[site] = self._register_output(boundary.compute_pauli_values(site, {}))
            operators = {other: letters[axis] for other, axis in others}
            offset = (
                self._register_output(boundary.compute_pauli_values(site, operators))
                if operators
                else norm_offsets[site]
            )
            self._terms.append((index, offset + letter, norm_offsets[site], 1))
        self.discarded_weights = boundary.discarded_weights

    def build_readout(self) -> ExpectationReadout:
        """Return the object that converts the simulation's outputs to the Pauli strings' accumulated results."""
        string_indices, numerators, denominators, coefficients = np.array(self._terms, np.intp).reshape(-1, 4).T
        shape = len(self._strings), len(string_indices)
        return ExpectationReadout(
            numerators,
            denominators,
            csr_array((coefficients, (string_indices, np.arange(len(string_indices)))), shape=shape),
        )
