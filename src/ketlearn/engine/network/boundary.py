"""Contract a network with loops by sweeping a boundary matrix product state across it.

The boundary has one tensor for each edge between the absorbed sites and the others. It includes loops of every length,
and the result converges to the exact contraction as its bond grows (Rudolph and Tindall, arXiv:2507.11424).
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ketlearn.engine.network.contraction import Edge
from ketlearn.engine.network.interpreter import MIN_WEIGHT
from ketlearn.engine.network.recorder import Leg, Legs, Tensor
from ketlearn.engine.network.singular_vectors import compute_singular_vectors
from ketlearn.engine.network.truncation import TruncatedNetwork

Boundary = list[Tensor]
"""Each tensor has the legs "left" and "right", and those of one edge. The first tensor has no edge."""


class SweepStep(NamedTuple):
    """One step of contracting a tensor network into a boundary matrix product state.

    Contracting `site` replaces the boundary's `old_edges`, which begin at index `start`, by `new_edges`.
    """

    site: int
    start: int
    old_edges: list[Edge]
    new_edges: list[Edge]

    def reverse(self) -> SweepStep:
        """Return the step that contracts the same site when the tensor network is swept from the opposite end."""
        return SweepStep(self.site, self.start, self.new_edges, self.old_edges)


class _SplitKey(NamedTuple):
    """Identifies one truncation of a sweep: that which splits off `edge` at the step `step_index`."""

    step_index: int
    is_reversed: bool
    edge: Edge


def compute_distances(
    neighbours: Mapping[int, Iterable[int]], source: int, excluded: Collection[int] = (), targets: Collection[int] = ()
) -> dict[int, int]:
    """Return a map from site to its distance from `source` in the graph `neighbours`, in breadth-first order.

    Paths avoid the sites in `excluded`. The map ends at the first site in `targets` that is reached.
    """
    distances, queue = {source: 0}, [source]
    for site in queue:
        if site in targets:
            return {earlier: distances[earlier] for earlier in queue[: queue.index(site) + 1]}
        for other in neighbours[site]:
            if other not in distances and other not in excluded:
                distances[other] = distances[site] + 1
                queue.append(other)
    return distances


def _score_direction(
    neighbours: Mapping[int, list[int]], absorbed: set[int], directions: Mapping[int, int], edge: Edge
) -> float:
    """Return a sort key that places a new `edge` on the boundary, near the edges that it is close to in the graph.

    `directions` maps the outer site of each other boundary edge to -1 (before) or 1 (after). The key is that of the
    nearest such site to `edge[1]`, divided by 1 + its distance in `neighbours` without the `absorbed` sites. It is 0 if
    none is reachable.
    """
    nearest, distance = compute_distances(neighbours, edge[1], absorbed, directions).popitem()
    return directions.get(nearest, 0) / (1 + distance)


@lru_cache(maxsize=16)
def plan_sweep(sites: tuple[int, ...], edges: tuple[Edge, ...]) -> list[SweepStep]:
    """Return the steps that contract the tensor network of `sites` and `edges` into a boundary, one site each.

    The boundary is a matrix product state on the edges between contracted and remaining sites. Sites are taken breadth
    first, and the boundary's edges are ordered so that they rarely cross on a planar graph.
    """
    neighbours: dict[int, list[int]] = defaultdict(list)
    for first, second in edges:
        neighbours[first].append(second)
        neighbours[second].append(first)
    steps: list[SweepStep] = []
    absorbed: set[int] = set()
    for root in sites:
        if root in absorbed:
            continue
        site = compute_distances(neighbours, root).popitem()[0]
        depths = compute_distances(neighbours, site)
        frontier: list[Edge] = []  # Each is (absorbed site, other site).
        for _ in depths:
            site = min((target for _, target in frontier), key=depths.__getitem__, default=site)
            absorbed.add(site)
            indices = [index for index, (_, target) in enumerate(frontier) if target == site]
            start, stop = (indices[0], indices[-1] + 1) if indices else (0, 0)
            old_edges = frontier[start:stop]
            new_edges = [edge for edge in old_edges if edge[1] != site]
            new_edges += [(site, other) for other in neighbours[site] if other not in absorbed]
            directions = {target: -1 for _, target in frontier[:start]} | {target: 1 for _, target in frontier[stop:]}
            new_edges.sort(key=partial(_score_direction, neighbours, absorbed, directions))
            frontier[start:stop] = new_edges
            steps.append(SweepStep(site, 1 + start, old_edges, new_edges))
    return steps


class BoundaryContraction:
    """Records expectation values in a tensor `network` with loops, by boundary matrix product states.

    The boundaries are swept across the network, and their bond dimension is truncated to `max_bond`.
    """

    def __init__(self, network: TruncatedNetwork, sites: Iterable[int], max_bond: int) -> None:
        self._network, self._recorder, self._max_bond = network, network.recorder, max_bond
        self._steps = plan_sweep(tuple(sorted({*sites, *network.bonds})), tuple(sorted(network.edges)))
        self.step_indices = {step.site: index for index, step in enumerate(self._steps)}
        self.discarded_weights: list[Tensor] = []
        """For each truncation, the squared norm that it removed. A boundary with no operators has norm 1."""
        self._scales: dict[_SplitKey, Tensor] = {}
        self._edges = {self._get_legs(edge)[0]: edge for step in self._steps for edge in step.new_edges}
        self._metrics: dict[Edge, Tensor] = {}
        empty = [self._recorder.add_constant([[1]], "left", "right")]
        self._forward, self._backward = [empty], [empty]

    def _get_legs(self, edge: Edge) -> tuple[Leg, ...]:
        """Return the axis labels of the network's `edge`: one if the state is mixed, else the ket's and the bra's."""
        leg = self._network.bonds[edge[0]][edge[1]]
        return (leg,) if self._network.is_mixed else (leg, leg + 1)

    def _build_metric(self, edge: Edge) -> Tensor:
        """Return the matrix that weights the boundary's axes at `edge` when a truncation ranks singular values.

        The row axes come first. The direction of the incoming belief-propagation message has weight 1, so a boundary of
        bond dimension 1 is belief propagation. The other directions are weighted by the edge's Schmidt values, since
        rare states matter little to the result.
        """
        recorder, contract, legs = self._recorder, self._recorder.contract, self._get_legs(edge)
        message = contract(self._network.messages[edge[::-1]], recorder.add_constant(1), legs)
        vector = message.fuse_legs(0, len(legs), "column")
        projector = contract(recorder.conjugate(vector).with_legs("row"), vector)
        identity = recorder.add_constant(np.eye(vector.size), "row", "column")
        complement = recorder.add(identity, contract(projector, recorder.add_constant(-1)))
        weights = recorder.add_constant(1)
        for leg in legs:
            weights = contract(weights, self._network.schmidt_roots[legs[0]].with_legs(leg))
        weighted = contract(complement, weights.fuse_legs(0, len(weights.legs), "column"), complement.legs)
        metric = recorder.add(
            projector, contract(weighted.with_legs("row", "inner"), complement.with_legs("inner", "column"))
        )
        return Tensor(metric.node, (*(("weighted", leg) for leg in legs), *legs), 2 * message.shape)

    def _apply_metric(self, tensor: Tensor, is_reversed: bool, *, is_transposed: bool = False) -> Tensor:
        """Return the boundary `tensor` with the axes of each network edge multiplied by that edge's weight matrix.

        The matrices come from `_build_metric`, and are transposed if `is_transposed`. `is_reversed` selects the sweep
        from the opposite end.
        """
        for edge in [self._edges[leg] for leg in tensor.legs if leg in self._edges]:
            directed_edge = edge[::-1] if is_reversed else edge
            if directed_edge not in self._metrics:
                self._metrics[directed_edge] = self._build_metric(directed_edge)
            metric, legs = self._metrics[directed_edge], self._get_legs(edge)
            if is_transposed:
                metric = metric.with_legs(*legs, *metric.legs[: len(legs)])
            tensor = self._recorder.contract(tensor, metric).rename_legs({("weighted", leg): leg for leg in legs})
        return tensor

    def _join_tensors(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the contraction of the "right" leg of `first` with the "left" leg of `second`."""
        return self._recorder.contract(first.rename_legs({"right": "inner"}), second.rename_legs({"left": "inner"}))

    def _merge_range(self, boundary: Boundary, step: SweepStep) -> Tensor:
        """Return the contraction of the tensors for `step.old_edges` in the matrix product state `boundary`.

        If there are no such edges, return an identity matrix. The end axes are "left" and "right".
        """
        if not step.old_edges:
            return self._recorder.add_constant(np.eye(boundary[step.start - 1].get_dimension("right")), "left", "right")
        merged, *others = boundary[step.start : step.start + len(step.old_edges)]
        for tensor in others:
            merged = self._join_tensors(merged, tensor)
        return merged

    def _contract_ladder(self, pairs: Iterable[tuple[Tensor, Tensor]], near: str, far: str) -> Tensor:
        """Contract two matrix product states with each other, given as `pairs` of (upper, lower) tensors.

        `pairs` starts at the end named `far`, which is "left" or "right". The result is a matrix over the two open axes
        on the side `near`, named "upper" and "lower".
        """
        result, contract = self._recorder.add_constant([[1]], "upper", "lower"), self._recorder.contract
        for upper, lower in pairs:
            result = contract(
                contract(result, upper.rename_legs({far: "upper"})), lower.rename_legs({far: "lower", near: "end"})
            )
            result = result.with_legs("upper", "lower")
        return result

    def _factor_environment(self, tensors: Sequence[Tensor], near: str, far: str, is_reversed: bool) -> Tensor:
        """Return a Cholesky factor of the weighted Gram matrix of `tensors`, one end of a boundary state.

        `tensors` starts at the end named `far`, which is "left" or "right", and is open on the side `near`. The
        result's axes are named `far` and "weighted " + `far`. `is_reversed` selects the sweep from the opposite end.
        """
        weighted = (self._apply_metric(tensor, is_reversed) for tensor in tensors)
        gram = self._contract_ladder(((tensor, self._recorder.conjugate(tensor)) for tensor in weighted), near, far)
        # Rounding can make a singular Gram matrix indefinite, so a multiple of its trace is added to the diagonal.
        identity = np.eye(gram.shape[0])
        ridge = self._recorder.contract(gram, self._recorder.add_constant(MIN_WEIGHT * identity, *gram.legs))
        gram = self._recorder.add(
            gram, self._recorder.contract(self._recorder.add_constant(identity, *gram.legs), ridge)
        )
        return self._recorder.compute_cholesky_factor(gram).with_legs(far, f"weighted {far}")

    def _split_edge(self, merged: Tensor, environments: tuple[Tensor, Tensor], key: _SplitKey) -> tuple[Tensor, Tensor]:
        """Split the boundary tensor `merged` by a truncated SVD. Return the tensor for `key.edge`, and the rest.

        At most `max_bond` singular values of the whole boundary matrix product state are kept, and the discarded
        squared norm is appended to `discarded_weights`. `environments` are the Cholesky factors of the boundary to the
        left and to the right of `merged`.
        """
        recorder, contract, (left, right) = self._recorder, self._recorder.contract, environments
        weighted = contract(contract(left, self._apply_metric(merged, key.is_reversed)), right)
        squared_norm = contract(recorder.conjugate(weighted), weighted)
        # A sweep with operators reuses the scale of the sweep without them, so their ratio is unchanged.
        scale = self._scales.setdefault(key, recorder.raise_to_quarter_power(squared_norm, -2))
        row_legs = ("weighted left", *self._get_legs(key.edge))
        column_legs = tuple(leg for leg in weighted.legs if leg not in row_legs)
        weighted = contract(weighted, scale, (*row_legs, *column_legs))
        matrix = weighted.fuse_legs(len(row_legs), len(weighted.legs), "column").fuse_legs(0, len(row_legs), "row")
        count = min(*matrix.shape, self._max_bond)
        vectors, images = compute_singular_vectors(recorder, matrix, count)
        squares = contract(recorder.conjugate(images), images, ("new",))
        if count < min(matrix.shape):
            negative_sum = contract(squares, recorder.add_constant(-np.ones(count), "new"))
            self.discarded_weights.append(recorder.add(contract(squared_norm, contract(scale, scale)), negative_sum))
        factors = contract(recorder.raise_to_quarter_power(squares, -2), scale)

        def project_side(directions: Tensor, legs: Legs, environment: Tensor) -> Tensor:
            # The metrics and the environment multiply `directions`, which is much smaller than `merged`.
            directions = contract(directions, factors, directions.legs)
            directions = Tensor(directions.node, ("new", *legs), (count, *map(weighted.get_dimension, legs)))
            directions = self._apply_metric(contract(directions, environment), key.is_reversed, is_transposed=True)
            return contract(merged, directions)

        return (
            project_side(vectors, column_legs, right).rename_legs({"new": "right"}),
            project_side(recorder.conjugate(images), row_legs, left).rename_legs({"new": "left"}),
        )

    def _absorb_site(self, boundary: Boundary, index: int, is_reversed: bool, operator: Tensor | None) -> Boundary:
        """Return the matrix product state `boundary` after the site of sweep step `index` is contracted into it.

        `operator`, unless None, is the observable on that site. `is_reversed` selects the sweep from the opposite end.
        """
        step = self._steps[index].reverse() if is_reversed else self._steps[index]
        before, after = boundary[: step.start], boundary[step.start + len(step.old_edges) :]
        merged = self._recorder.contract_all(
            [self._merge_range(boundary, step), *self._network.get_expectation_tensors(step.site, operator)]
        )
        if not step.new_edges:
            return [*before[:-1], self._join_tensors(before[-1], merged), *after]
        for edge in step.new_edges[:-1]:
            left = self._factor_environment(before, "right", "left", is_reversed)
            right = self._factor_environment(after[::-1], "left", "right", is_reversed)
            first, merged = self._split_edge(merged, (left, right), _SplitKey(index, is_reversed, edge))
            before.append(first)
        return [*before, merged, *after]

    def compute_pauli_values(self, site: int, operators: Mapping[int, Tensor]) -> Tensor:
        """Return the unnormalised expectation values of I, X, Y and Z on `site`, each times the `operators`.

        `operators` maps sites that come earlier in the sweep to the Pauli coefficients of their observables.
        """
        stop, step_count, contract = self.step_indices[site], len(self._steps), self._recorder.contract
        for index in range(len(self._forward) - 1, stop):
            self._forward.append(self._absorb_site(self._forward[-1], index, False, None))
        for index in range(step_count - len(self._backward), stop, -1):
            self._backward.append(self._absorb_site(self._backward[-1], index, True, None))
        start = min((self.step_indices[other] for other in operators), default=stop)
        forward, backward, step = self._forward[start], self._backward[step_count - 1 - stop], self._steps[stop]
        for index in range(start, stop):
            forward = self._absorb_site(forward, index, False, operators.get(self._steps[index].site))
        pairs_before = zip(forward[: step.start], backward[: step.start], strict=True)
        pairs_after = zip(
            forward[step.start + len(step.old_edges) :], backward[step.start + len(step.new_edges) :], strict=True
        )
        left = self._contract_ladder(pairs_before, "right", "left")
        right = self._contract_ladder(reversed(list(pairs_after)), "left", "right")
        upper = contract(left, self._merge_range(forward, step).rename_legs({"left": "upper"}))
        lower = self._merge_range(backward, step.reverse()).rename_legs({"left": "lower", "right": "end"})
        return self._network.compute_pauli_values(site, [upper, contract(right.with_legs("right", "end"), lower)])


def estimate_boundary_multiplies(network: TruncatedNetwork, max_bond: int) -> int:
    """Return about how many multiply-adds it takes to truncate a boundary matrix product state across `network`.

    `max_bond` is the boundary's bond dimension, and the count is for one sweep.
    """
    power = 1 if network.is_mixed else 2
    split_sizes = (
        max_bond * max(network.tensors[site].get_dimension(leg) for leg in legs.values()) ** power
        for site, legs in network.bonds.items()
        if len(legs) > 2
    )
    return sum((2 * size // max_bond + 8 * max_bond + 100) * size**2 for size in split_sizes)
