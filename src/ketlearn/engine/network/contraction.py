"""Contract a region of a network exactly. Messages approximate everything outside the region.

The sites are absorbed one at a time, which defines a tree. Each edge of that tree carries the contraction of one
subtree, with open legs wherever a loop is cut. So one pass in each direction gives every site its environment.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from math import inf, log, prod

from ketlearn.engine.network.recorder import TapeRecorder, Tensor
from ketlearn.engine.network.state import Network

Edge = tuple[int, int]
Widths = Mapping[int, Mapping[int, float]]
"""For each site, the logarithm of the bond to each neighbour."""

_START_COUNT = 3


def _order_sites_greedily(widths: Widths, start: int) -> tuple[float, list[int]]:
    """Return (relative cost, site order) for contracting a tensor network one site at a time, from the site `start`.

    `widths[a][b]` is the logarithm of the bond dimension between sites a and b. Each step takes the site that leaves
    the smallest intermediate tensor.
    """
    growth = {start: sum(widths[start].values())}
    order: list[int] = []
    absorbed: set[int] = set()
    boundary = cost = 0.0
    while growth:
        site = min(reversed(growth), key=lambda candidate: round(growth[candidate], 6))
        old_boundary, boundary = boundary, boundary + growth.pop(site)
        cost += 2.0 ** min(1000, 1.5 * (old_boundary + boundary + sum(widths[site].values())))
        order.append(site)
        absorbed.add(site)
        for other, width in widths[site].items():
            if other not in absorbed:
                growth[other] = growth.pop(other, sum(widths[other].values())) - 2 * width
    return cost, order


def build_elimination_tree(widths: Widths) -> dict[int, int | None]:
    """Return a contraction order, as a map from each site to its parent (None for the root), children first.

    `widths[a][b]` is the logarithm of the bond dimension between sites a and b. Each leaf is contracted into its
    neighbour, and the sites that remain, which lie on or between loops, form a chain.
    """
    core = {site: dict(others) for site, others in widths.items()}
    parents: dict[int, int | None] = {}
    leaves = deque(site for site, others in core.items() if len(others) == 1)
    while leaves:
        if core[site := leaves.popleft()]:
            (parent,) = core.pop(site)
            parents[site] = parent
            del core[parent][site]
            if len(core[parent]) == 1:
                leaves.append(parent)
    swept: list[int] = []
    for start in sorted(core, key=lambda site: sum(core[site].values())):
        if start not in parents:
            cost, order = inf, [start]
            for _ in range(_START_COUNT):  # A sweep ends at the graph's periphery, which is a good start for the next.
                sweep_cost, sweep_order = _order_sites_greedily(core, start)
                cost, order = min((cost, order), (sweep_cost, sweep_order))
                start = sweep_order[-1]
            parents.update(dict.fromkeys(order))
            swept += order
    parents.update(pairwise(swept))
    return parents


def _add_widths(widths: dict[int, dict[int, float]], network: Network, edges: Iterable[Edge]) -> None:
    """Add to `widths[a][b]` and `widths[b][a]` the logarithm of the bond dimension of each (a, b) in `edges`.

    The bond dimension is the length of the axis that the two sites' tensors share in `network`.
    """
    for first, second in sorted(edges):
        width = log(network.tensors[first].get_dimension(network.bonds[first][second]))
        widths[first][second] = widths[second][first] = widths[first].get(second, 0.0) + width


def estimate_exact_multiplies(network: Network) -> int:
    """Return about how many multiply-adds one pass of an exact contraction of `network` takes."""
    widths: dict[int, dict[int, float]] = defaultdict(dict)
    _add_widths(widths, network, network.edges)
    dimensions = {
        leg: network.tensors[site].get_dimension(leg) for site in widths for leg in network.bonds[site].values()
    }
    open_legs: dict[int | None, set[int]] = defaultdict(set)
    total = 0
    for site, parent in build_elimination_tree(widths).items():
        legs = set(network.bonds[site].values())
        total += prod(dimensions[leg] for leg in open_legs[site] | legs) ** (1 if network.is_mixed else 2)
        open_legs[parent] ^= open_legs[site] ^ legs
    return total


def contract_overlap(
    recorder: TapeRecorder, networks: Sequence[Network], layers: Mapping[int, Sequence[Tensor]]
) -> Tensor:
    """Record on `recorder` the contraction of all the tensors in `layers` to a scalar, and return that scalar.

    `layers` maps each site to its tensors, such as a ket's and a bra's. The edges and bond dimensions of `networks`
    determine the contraction order.
    """
    widths: dict[int, dict[int, float]] = {site: {} for site in layers}
    for network in networks:
        _add_widths(widths, network, network.edges)
    mean_widths = {site: {other: width / len(networks) for other, width in widths[site].items()} for site in widths}
    children: dict[int | None, list[Tensor]] = defaultdict(list)
    for site, parent in build_elimination_tree(mean_widths).items():
        first, *others = layers[site]
        children[parent].append(recorder.contract_all([first, *children[site], *others]))
    return children[None][0]


class RegionContraction:
    """Computes expectation values of Pauli strings from the `sites` and `edges` of a region of `network`."""

    def __init__(self, network: Network, sites: Iterable[int], edges: Iterable[Edge]) -> None:
        self._network = network
        self._widths: dict[int, dict[int, float]] = {site: {} for site in sorted(sites)}
        _add_widths(self._widths, network, edges)
        self._parents = build_elimination_tree(self._widths)
        self._adjacent: dict[int, list[int]] = defaultdict(list)
        self._depths: dict[int, int] = {}
        for site, parent in reversed(self._parents.items()):
            self._depths[site] = 0 if parent is None else self._depths[parent] + 1
            if parent is not None:
                self._adjacent[site].append(parent)
                self._adjacent[parent].append(site)
        self._subtrees: dict[Edge, Tensor] = {}
        self._operators: dict[int, Tensor] = {}

    def _get_environment(self, site: int, excluded_site: int | None, overrides: Mapping[Edge, Tensor]) -> list[Tensor]:
        """Return the tensors that represent the rest of the network at `site`, except on the side of `excluded_site`.

        They are belief-propagation messages from outside the region, and contractions of subtrees inside it. A tensor
        in `overrides` replaces the cached subtree of its directed edge.
        """
        outside = (other for other in self._network.bonds[site] if other not in self._widths[site])
        inside = ((other, site) for other in self._adjacent[site] if other != excluded_site)
        return [
            *(self._network.messages[other, site] for other in outside),
            *(overrides.get(edge) or self._contract_subtree(edge) for edge in inside),
        ]

    def _absorb_site(
        self, site: int, receiver: int | None, operator: Tensor | None, overrides: Mapping[Edge, Tensor]
    ) -> Tensor:
        """Contract the tensors of `site` with the rest of the network, except on the side of the site `receiver`.

        Return the resulting tensor. `operator`, unless None, is the observable on `site`. A tensor in `overrides`
        replaces the cached subtree of its directed edge.
        """
        tensor, *other_tensors = self._network.get_expectation_tensors(site, operator or self._operators.get(site))
        return self._network.recorder.contract_all(
            [tensor, *self._get_environment(site, receiver, overrides), *other_tensors]
        )

    def _contract_subtree(self, edge: Edge) -> Tensor:
        """Return the cached contraction of the sites on the `edge[0]` side of `edge`, in the contraction order's tree.

        The traversal is iterative, because a chain may exceed the recursion limit.
        """
        pending = [] if edge in self._subtrees else [edge]
        for site, receiver in pending:
            incoming_edges = ((other, site) for other in self._adjacent[site] if other != receiver)
            pending += [earlier for earlier in incoming_edges if earlier not in self._subtrees]
        for site, receiver in reversed(pending):
            self._subtrees[site, receiver] = self._absorb_site(site, receiver, None, {})
        return self._subtrees[edge]

    def _find_tree_path(self, site: int, end: int) -> list[int]:
        """Return the sites on the path from `site` to `end` in the tree that defines the contraction order."""
        up, down = [site], [end]
        while up[-1] != down[-1]:
            deeper = up if self._depths[up[-1]] >= self._depths[down[-1]] else down
            parent = self._parents[deeper[-1]]
            assert parent is not None
            deeper.append(parent)
        return up + down[-2::-1]

    def compute_pauli_values(self, site: int, operators: Mapping[int, Tensor]) -> Tensor:
        """Return the unnormalised expectation values of I, X, Y and Z on `site`, each times
        `operators` on other sites.
        """
        distances: dict[Edge, int] = {}
        for path in (self._find_tree_path(other, site) for other in operators):
            distances.update({(path[k], path[k + 1]): len(path) - k for k in range(len(path) - 1)})
        overrides: dict[Edge, Tensor] = {}
        for sender, receiver in sorted(distances, key=distances.__getitem__, reverse=True):
            overrides[sender, receiver] = self._absorb_site(sender, receiver, operators.get(sender), overrides)
        return self._network.compute_pauli_values(site, self._get_environment(site, None, overrides))

    def measure_sites(self, uniforms: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Measure Z on each site with its random number in `uniforms`, and return each site's projector.

        A projector's last entry has the sign of the outcome. The traversal is depth first, so a subtree is contracted
        again only after all of its sites are measured.
        """
        stack = [next(iter(self._depths))]
        while stack:
            if (site := stack[-1]) not in self._operators:
                self._operators[site] = self._network.recorder.measure_qubit(
                    self.compute_pauli_values(site, {}), uniforms[site]
                )
            next_site = next((other for other in self._adjacent[site] if other not in self._operators), None)
            stack = stack[:-1] if next_site is None else [*stack, next_site]
            if stack:
                self._subtrees[site, stack[-1]] = self._absorb_site(site, stack[-1], None, {})
        return self._operators
