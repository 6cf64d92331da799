"""Light cones and connected components: the gates and qubits that an expectation value depends on."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ketlearn.circuits.fusion import commutes_with_axes, merge_gate_axes
from ketlearn.circuits.program import Gate
from ketlearn.errors import ResourceError
from ketlearn.runtime.memory import format_bytes

# A state vector on more qubits exceeds any machine's memory, so planning stops at this width.
MAX_STATEVECTOR_QUBITS = 40


class Cone(NamedTuple):
    """A backward light cone: the qubits and gates that an operator's expectation value depends on."""

    qubits: frozenset[int]
    positions: frozenset[int]
    """The indices of its gates. Including more of the circuit's earlier gates never changes the value."""


def compute_cone_union(cones: Iterable[Cone]) -> Cone:
    """Return the light cone that contains all the qubits and gates of `cones`."""
    qubits, positions = zip(*cones, strict=True)
    return Cone(frozenset().union(*qubits), frozenset().union(*positions))


class TooManyQubitsError(ResourceError):
    """A state vector would exceed any machine's memory. The message is a clause for use inside a longer one."""


def check_statevector_width(n_qubits: int, subject: str) -> None:
    """Raise `TooManyQubitsError` if `n_qubits` exceeds `MAX_STATEVECTOR_QUBITS`. The message starts with `subject`."""
    if n_qubits > MAX_STATEVECTOR_QUBITS:
        raise TooManyQubitsError(
            f"{subject} entangles {n_qubits} or more qubits, and one such state needs {format_bytes(16 << n_qubits)}"
        )


class LightCones:
    """Computes backward light cones in one gate list, in time proportional to the cone's size and not the circuit's."""

    def __init__(self, gates: Sequence[Gate], prune: bool = True, is_limited: bool = True) -> None:
        """Index `gates` by qubit.

        With `prune`, cones omit gates that commute with the operator, which is invalid under noise. With `is_limited`,
        a cone of more than `MAX_STATEVECTOR_QUBITS` qubits raises `TooManyQubitsError`.
        """
        self._gates, self._prune, self._is_limited = gates, prune, is_limited
        self._wires: dict[int, list[int]] = defaultdict(list)
        for position, gate in enumerate(gates):
            for qubit in gate.qubits:
                self._wires[qubit].append(position)

    def compute_cone(
        self, qubits: Sequence[int], axes: str, before: int | None = None, stop_size: tuple[int, int] | None = None
    ) -> Cone:
        """Return the backward light cone of an operator on `qubits`: the qubits and gates that can affect its value.

        `axes` has the Pauli axis that it commutes with on each qubit. It acts before gate index `before`, by default at
        the end.

        With `stop_size=(qubit_count, gate_count)`, earlier gates are omitted once the cone has reached both counts.
        """
        support = dict(zip(qubits, axes, strict=True))
        pending: list[tuple[int, int, int]] = []  # (-gate index, qubit, index among the qubit's gates)

        def enqueue_gate(qubit: int, rank: int) -> None:
            if rank >= 0:
                heapq.heappush(pending, (-self._wires[qubit][rank], qubit, rank))

        for qubit in qubits:
            enqueue_gate(qubit, bisect_left(self._wires[qubit], len(self._gates) if before is None else before) - 1)
        positions, gate_index = [], -1
        while pending:
            position, qubit, rank = heapq.heappop(pending)
            enqueue_gate(qubit, rank - 1)
            if -position == gate_index:
                continue
            gate_index = -position
            gate = self._gates[gate_index]
            if self._prune and commutes_with_axes(gate, support):
                continue
            for gate_qubit in gate.qubits:
                if gate_qubit not in support:
                    enqueue_gate(gate_qubit, bisect_left(self._wires[gate_qubit], gate_index) - 1)
            merge_gate_axes(gate, support)
            positions.append(gate_index)
            if self._is_limited:
                check_statevector_width(len(support), "a light cone")
            if stop_size and len(support) >= stop_size[0] and len(positions) >= stop_size[1]:
                break
        return Cone(frozenset(support), frozenset(positions))

    def compute_cone_or_full_circuit(
        self, qubits: Sequence[int], axes: str, before: int | None = None, n_qubits: int = 0
    ) -> Cone:
        """Return the backward light cone of an operator on `qubits` or, if that cone is too wide to simulate, all
        `n_qubits` qubits and every earlier gate.

        A device can run such a circuit, so this does not raise `TooManyQubitsError`.
        """
        try:
            return self.compute_cone(qubits, axes, before)
        except TooManyQubitsError:
            return Cone(frozenset(range(n_qubits)), frozenset(range(len(self._gates))[:before]))


def group_cones(cones: Iterable[tuple[int, Cone]], width: int | None = None) -> list[tuple[Cone, list[int]]]:
    """Merge (index, light cone) pairs into larger cones, and return each merged cone with the indices of its members.

    If `width` is None, only cones on the same qubits merge. Otherwise a cone joins the first group that contains it,
    that it contains, or with which it spans at most `width` qubits. Stored journals depend on this grouping.
    """
    groups: list[tuple[set[int], dict[int, Cone]]] = []
    groups_by_qubit: dict[int, list[int]] = defaultdict(list)
    for cone_index, cone in cones:
        cone_qubits = cone.qubits
        # Only a cone narrower than `width` can join a group with which it shares no qubit.
        candidate_groups = (
            range(len(groups))
            if len(cone_qubits) < (width or 0)
            else sorted({k for q in cone_qubits for k in groups_by_qubit[q]})
        )
        for k in candidate_groups:
            qubits = groups[k][0]
            if width is None:
                can_merge = qubits == cone_qubits
            else:
                can_merge = len(qubits | cone_qubits) <= max(width, len(qubits), len(cone_qubits))
            if can_merge:
                break
        else:
            k, qubits = len(groups), set()
            groups.append((qubits, {}))
        for qubit in cone_qubits - qubits:
            groups_by_qubit[qubit].append(k)
        qubits |= cone_qubits
        groups[k][1][cone_index] = cone
    return [(compute_cone_union(members.values()), list(members)) for _, members in groups]


def label_components(groups: Iterable[Sequence[int]], n_qubits: int) -> list[int]:
    """Return the connected-component label of each qubit, where each of `groups` connects all its qubits."""
    edges = np.array([(group[0], other) for group in groups for other in group[1:]], dtype=int).reshape(-1, 2)
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(n_qubits, n_qubits))
    labels: list[int] = connected_components(graph, directed=False)[1].tolist()
    return labels


def group_connected_hyperedges(
    hyperedges: Sequence[Sequence[int]], n_qubits: int, max_packed_qubits: int = 0
) -> list[tuple[list[int], list[int]]]:
    """Return (indices into `hyperedges`, sorted qubits) for each connected component. A hyperedge is a list of qubits.

    Consecutive components are merged while their total is at most `max_packed_qubits` qubits.
    """
    labels = label_components(hyperedges, n_qubits)
    components: dict[int, list[int]] = defaultdict(list)
    for index, hyperedge in enumerate(hyperedges):
        components[labels[hyperedge[0]]].append(index)
    groups: list[tuple[list[int], list[int]]] = []
    for indices in components.values():
        qubits = {qubit for index in indices for qubit in hyperedges[index]}
        if not groups or len(groups[-1][1]) + len(qubits) > max_packed_qubits:
            groups.append(([], []))
        groups[-1][0].extend(indices)
        groups[-1][1].extend(qubits)
    return [(indices, sorted(qubits)) for indices, qubits in groups]


def group_connected_gates(
    gates: Sequence[Gate], n_qubits: int, max_packed_qubits: int = 0
) -> list[tuple[list[Gate], list[int]]]:
    """Return (gates, sorted qubits) for each connected component of `gates`.

    Consecutive components are merged while their total is at most `max_packed_qubits` qubits.
    """
    groups = group_connected_hyperedges([gate.qubits for gate in gates], n_qubits, max_packed_qubits)
    return [([gates[index] for index in indices], qubits) for indices, qubits in groups]
