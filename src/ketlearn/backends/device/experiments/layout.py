"""Assign each register a connected region of working qubits. Routing stays inside it, so registers can be packed."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from itertools import combinations, islice
from typing import NamedTuple

import rustworkx as rx

from ketlearn.backends.device.experiments.experiment import ANCILLA, Register
from ketlearn.errors import ResourceError
from ketlearn.noise.calibration import DEAD_ERROR_THRESHOLD, DeviceNoise

_MAX_EMBEDDINGS = 400
_MAX_SEARCH_STEPS = 50_000

Edges = frozenset[tuple[int, int]]


class Layout(NamedTuple):
    """The region of a chip that is assigned to one register."""

    round_index: int
    """Registers with the same index have no qubit in common, and can run in one circuit."""
    qubits: tuple[int, ...]
    """The physical qubit of each wire, followed by any that routing needs."""
    is_order_fixed: bool
    """If False, the transpiler may permute the wires within the region."""


class Chip:
    """The coupling graph of a device's working qubits and couplers, with searches for regions in it.

    `neighbours[a][b]` is the error rate of the coupler between qubits a and b. `max_connected_qubits` is the size of
    the largest connected component.
    """

    def __init__(self, noise: DeviceNoise) -> None:
        self.noise = noise
        self.qubits = frozenset(range(noise.n_qubits)) - noise.dead_qubits
        self.neighbours: dict[int, dict[int, float]] = {qubit: {} for qubit in sorted(self.qubits)}
        couplers = [(pair, error) for _, pair, _, error in noise.gates if len(pair) == 2]
        if not couplers:  # A calibration without couplers has all-to-all connectivity.
            couplers = [(pair, 0.0) for pair in combinations(sorted(self.qubits), 2)]
        for (a, b), error in couplers:
            if error < DEAD_ERROR_THRESHOLD and self.qubits >= {a, b}:
                self.neighbours[a][b] = self.neighbours[b][a] = error
        self.max_connected_qubits = max(map(len, rx.connected_components(self.build_subgraph(self.qubits))), default=0)

    def build_subgraph(self, qubits: Collection[int]) -> rx.PyGraph:
        """Return the coupling graph restricted to `qubits`. Node indices are physical qubit indices."""
        graph = rx.PyGraph(multigraph=False)
        graph.add_nodes_from(range(self.noise.n_qubits))
        graph.add_edges_from_no_data([(a, b) for a, others in self.neighbours.items() for b in others if a < b])
        graph.remove_nodes_from([qubit for qubit in range(self.noise.n_qubits) if qubit not in qubits])
        return graph

    def _score_region_error(self, qubits: Sequence[int], edges: Iterable[tuple[int, int]]) -> float:
        """Return an error score, lower being better, for the physical `qubits`: the sum of their readout errors, plus
        four times the two-qubit gate error of each of `edges`.
        """
        readout_error = sum(sum(self.noise.readout[qubit]) / 2 for qubit in qubits)
        return readout_error + 4 * sum(self.neighbours[a][b] for a, b in edges)

    def find_embedding(
        self, width: int, edges: Edges, free_qubits: Collection[int], prefer_low_indices: bool
    ) -> tuple[int, ...] | None:
        """Return a physical qubit among `free_qubits` for each of `width` logical qubits, such that each logical pair
        in `edges` has a coupler. Return None if the search finds no such embedding.

        The result is the embedding with the lowest error among those searched or, with `prefer_low_indices`, the one
        with the lowest qubit indices.
        """
        pattern = rx.PyGraph()
        pattern.add_nodes_from(range(width))
        pattern.add_edges_from_no_data(sorted(edges))
        mappings = rx.vf2_mapping(
            self.build_subgraph(free_qubits), pattern, subgraph=True, induced=False, call_limit=_MAX_SEARCH_STEPS
        )
        inverted = ({wire: qubit for qubit, wire in mapping.items()} for mapping in islice(mappings, _MAX_EMBEDDINGS))
        embeddings = [tuple(qubit_by_wire[wire] for wire in range(width)) for qubit_by_wire in inverted]
        if prefer_low_indices:
            return min(embeddings, default=None, key=lambda qubits: (max(qubits), qubits))
        return min(
            embeddings,
            default=None,
            key=lambda qubits: self._score_region_error(qubits, ((qubits[a], qubits[b]) for a, b in edges)),
        )

    def _extend_region(
        self, region: list[int], width: int, free_qubits: Collection[int], prefer_low_indices: bool
    ) -> list[int] | None:
        """Extend the list of physical qubits `region` in place to `width` qubits, adding one neighbour from
        `free_qubits` at a time. Return `region`, or None if no neighbour is left.

        Each step adds the neighbour with the lowest error or, with `prefer_low_indices`, the lowest index.
        """
        while len(region) < width:
            boundary_edges = [
                (a, b) for a in region for b in self.neighbours[a] if b in free_qubits and b not in region
            ]
            if not boundary_edges:
                return None
            region.append(
                min(
                    boundary_edges,
                    key=lambda edge: edge[1] if prefer_low_indices else self._score_region_error(edge[1:], [edge]),
                )[1]
            )
        return region

    def find_connected_region(
        self, width: int, free_qubits: Collection[int], prefer_low_indices: bool
    ) -> tuple[int, ...] | None:
        """Return `width` connected qubits among `free_qubits`, or None. The region is grown greedily, and may need
        routing.
        """
        large_components = [
            component
            for component in rx.connected_components(self.build_subgraph(free_qubits))
            if len(component) >= width
        ]
        candidates = sorted(qubit for component in large_components for qubit in component)
        start = min(
            candidates,
            default=None,
            key=lambda qubit: qubit if prefer_low_indices else self._score_region_error([qubit], ()),
        )
        return (
            None if start is None else tuple(self._extend_region([start], width, free_qubits, prefer_low_indices) or ())
        )

    def complete_pinned_region(
        self, pinned_qubits: Sequence[int], edges: Edges, free_qubits: Collection[int]
    ) -> tuple[int, ...] | None:
        """Return a list of physical qubits that starts with the user's choice `pinned_qubits`, or None if `free_qubits`
        cannot supply it.

        Each ANCILLA entry is replaced by a nearby qubit. Qubits are appended until each wire pair of `edges` is
        connected.
        """
        model_qubits = [qubit for qubit in pinned_qubits if qubit != ANCILLA]
        if any(qubit not in free_qubits for qubit in model_qubits):
            return None
        extended = self._extend_region(model_qubits[:], len(pinned_qubits), free_qubits, prefer_low_indices=False)
        if not extended:
            return None
        ancilla_qubits, graph = iter(extended[len(model_qubits) :]), self.build_subgraph(free_qubits)
        region = [next(ancilla_qubits) if qubit == ANCILLA else qubit for qubit in pinned_qubits]
        for a, b in sorted(edges):
            if not rx.has_path(self.build_subgraph(region), region[a], region[b]):
                if not (paths := rx.dijkstra_shortest_paths(graph, region[a], region[b])):
                    return None
                region += [qubit for qubit in paths[region[b]] if qubit not in region]
        return tuple(region)


get_chip = lru_cache(maxsize=8)(Chip)


def _collect_edges(register: Register) -> Edges:
    """Return the pairs of qubits of `register`, by index within the register, on which some multi-qubit gate acts."""
    gate_qubits = {gate.qubits for block in register.blocks for gate in block if gate.name != "barrier"}
    return frozenset((a, b) for qubits in gate_qubits for a, b in combinations(sorted(qubits), 2))


def _get_pinned_qubits(register: Register, pinned_qubits: Sequence[int]) -> list[int]:
    """Return the physical qubit that the user's `pinned_qubits` assigns to each qubit of `register`, or ANCILLA for an
    ancilla. Raise ValueError if `pinned_qubits` is too short.
    """
    if max(register.qubits) >= len(pinned_qubits):
        raise ValueError(
            f"qubits names {len(pinned_qubits)} physical qubits, but the model has {max(register.qubits) + 1} or more."
        )
    return [qubit if qubit == ANCILLA else pinned_qubits[qubit] for qubit in register.qubits]


def assign_layouts(
    noise: DeviceNoise, registers: Sequence[Register], pinned_qubits: Sequence[int] | None
) -> list[Layout]:
    """Return the physical qubits for each of `registers` on the chip that `noise` describes, and its round index.

    A round is a set of registers on disjoint qubits, which can run at once. Each register joins the first round that
    has enough free qubits. `pinned_qubits`, if not None, has the physical qubit of each model qubit. A reservoir's
    noise is part of the model, so its (verbatim) register takes the lowest qubit indices, which do not change with the
    calibration.
    """
    chip = get_chip(noise)
    free_qubits_by_round: list[frozenset[int]] = []
    layouts = []

    @cache
    def find_region(
        width: int, edges: Edges, free_qubits: frozenset[int], prefer_low_indices: bool
    ) -> tuple[tuple[int, ...] | None, bool]:
        """Return `width` physical qubits among `free_qubits` (or None), and whether they couple each pair of `edges`
        without routing.
        """
        if width > len(free_qubits):
            return None, False
        if embedding := chip.find_embedding(width, edges, free_qubits, prefer_low_indices):
            return embedding, True
        # A register that needs no routing on an empty chip is deferred to a later round, to keep its depth.
        if free_qubits != chip.qubits and find_region(width, edges, chip.qubits, prefer_low_indices)[1]:
            return None, False
        return chip.find_connected_region(width, free_qubits, prefer_low_indices), False

    for register in registers:
        width, edges = len(register.qubits), _collect_edges(register)
        for round_index, free_qubits in enumerate([*free_qubits_by_round, chip.qubits]):
            if pinned_qubits is None:
                region, is_order_fixed = find_region(width, edges, free_qubits, register.verbatim)
            else:
                region, is_order_fixed = (
                    chip.complete_pinned_region(_get_pinned_qubits(register, pinned_qubits), edges, free_qubits),
                    True,
                )
            if region:
                free_qubits_by_round[round_index : round_index + 1] = [free_qubits.difference(region)]
                layouts.append(Layout(round_index, region, is_order_fixed))
                break
        else:
            if pinned_qubits is not None:
                raise ValueError(
                    f"Working couplers of {noise.name} do not join qubits={list(pinned_qubits)}. Choose others."
                )
            raise ResourceError(
                f"A circuit needs {width} connected qubits, and {noise.name} has {chip.max_connected_qubits} that "
                "work. Use fewer columns, or a shallow map with FisherKernel or ProjectedKernel, whose circuits are "
                "narrow."
            )
    return layouts
