"""A state as one tensor for each qubit, with a bond wherever two qubits have shared a gate.

On a complex recorder the tensors hold amplitudes. On a real one they hold a density matrix's (I, X, Y, Z) expectation
values, and gates are transfer matrices, so they may be noisy. A bond's leg is an even number, and the next is the
bra's.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import PAULIS
from ketlearn.engine.network.recorder import TapeRecorder, Tensor

QUBIT = "qubit"
# A tape holds each identity that it uses, so a wider one would take much memory before anything is checked.
_MAX_IDENTITY_SIZE = 512


class TwoQubitGate(NamedTuple):
    """A two-qubit gate as a sum of products: each factor has the legs ("term", "out", "in")."""

    sites: tuple[int, int]
    factors: tuple[Tensor, Tensor]


class Network:
    """An untruncated quantum state as a tensor network, with one tensor for each site (qubit), from |0...0>.

    Its operations are recorded on `recorder`, to be run later. A gate multiplies the bond dimension between its sites
    by the gate's number of product terms.
    """

    def __init__(self, recorder: TapeRecorder) -> None:
        self.recorder, self.is_mixed = recorder, recorder.dtype.kind == "f"
        zero_state = recorder.add_constant([1, 0, 0, 1] if self.is_mixed else [1, 0], QUBIT)
        self.tensors: dict[int, Tensor] = defaultdict(lambda: zero_state)
        self.bonds: dict[int, dict[int, int]] = defaultdict(dict)
        """For each site, the leg to each of its neighbours."""
        self.messages: dict[tuple[int, int], Tensor] = {}
        """For (sender, receiver), the contraction of the sender's side of their bond, as if there were no loops."""
        self.retained_fractions: list[Tensor] = []
        """For each truncation that could discard weight, the fraction of the squared norm that it retained."""
        self._n_bonds = 0
        self._pending_matrices: dict[int, Tensor] = {}
        self._pending_pair_gates: dict[int, TwoQubitGate] = {}

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The pairs of sites (qubits) whose tensors share an axis, each with its smaller site first."""
        return [(site, other) for site, others in self.bonds.items() for other in others if site < other]

    @property
    def max_bond_dimension(self) -> int:
        """The greatest length of an axis that two sites' tensors share, or 1 if there is none."""
        return max((self.tensors[site].get_dimension(self.bonds[site][other]) for site, other in self.edges), default=1)

    def apply_matrix(self, site: int, matrix: Tensor) -> None:
        """Apply the one-qubit gate `matrix`, whose axes are ("out", "in"), to the qubit `site`.

        The contraction is deferred until the next multi-qubit gate on `site`, or `flush_gates`.
        """
        self._pending_matrices[site] = self._absorb_pending_matrix(matrix, site)

    def apply_two_qubit_gate(self, gate: TwoQubitGate) -> None:
        """Apply a two-qubit `gate`. It is deferred, so that consecutive gates on one pair are composed into one."""
        first, second = gate.sites
        factors = [*map(self._absorb_pending_matrix, gate.factors, gate.sites, strict=True)]
        earlier = self._pending_pair_gates.get(first)
        if earlier is not None and earlier is self._pending_pair_gates.get(second):
            factors = self._compose_pair_gates(factors, earlier.factors[:: 1 if earlier.sites[0] == first else -1])
        else:
            self._flush_pair_gate(first)
            self._flush_pair_gate(second)
        self._pending_pair_gates[first] = self._pending_pair_gates[second] = TwoQubitGate(
            gate.sites, (factors[0], factors[1])
        )

    def apply_path(self, sites: Sequence[int], factors: Sequence[Tensor]) -> None:
        """Apply a multi-qubit gate, given as a matrix product operator, to the consecutively joined qubits `sites`.

        `factors` has one tensor for each site, with the axes "out" and "in", and "previous" or "next" or both.
        """
        for site in sites:
            self._flush_pair_gate(site)
        self._contract_path_gate(sites, [*map(self._absorb_pending_matrix, factors, sites, strict=True)])

    def flush_gates(self) -> None:
        """Apply all deferred gates, so that `tensors` can be read."""
        for site in list(self._pending_pair_gates):
            self._flush_pair_gate(site)
        for site in list(self._pending_matrices):
            tensor = self.tensors[site]
            matrix = self._pending_matrices.pop(site).with_legs(QUBIT, "in")
            self.tensors[site] = self.recorder.contract(tensor.rename_legs({QUBIT: "in"}), matrix, tensor.legs)

    def _absorb_pending_matrix(self, gate: Tensor, site: int) -> Tensor:
        """Return the tensor `gate` times the deferred one-qubit matrix of `site`, which is then no longer deferred.

        If `site` has no deferred matrix, return `gate` unchanged.
        """
        if site not in self._pending_matrices:
            return gate
        return self.recorder.contract(
            gate.rename_legs({"in": "between"}), self._pending_matrices.pop(site).with_legs("between", "in")
        )

    def _compose_pair_gates(self, later: Sequence[Tensor], earlier: Sequence[Tensor]) -> list[Tensor]:
        """Compose two two-qubit gates, `later` after `earlier`, and return the result's tensor for each qubit.

        Each gate is a sum of products, given as two tensors with the axes ("term", "out", "in"). The result has no more
        terms than a one-qubit matrix has entries.
        """
        contract, legs = self.recorder.contract, ("term", "other", "out", "in")
        first, second = (
            contract(new.with_legs("term", "out", "between"), old.with_legs("other", "between", "in"), legs).fuse_legs(
                0, 2, "term"
            )
            for new, old in zip(later, earlier, strict=True)
        )
        n_terms, size, _ = first.shape
        if n_terms <= size**2:
            return [first, second]
        units = self.recorder.add_constant(np.eye(size**2).reshape(-1, size, size), "term", "out", "in")
        return [contract(second.fuse_legs(1, 3, "unit"), first).with_legs("term", "out", "in"), units]

    def _flush_pair_gate(self, site: int) -> None:
        """Apply the deferred two-qubit gate on `site`, if there is one."""
        if (gate := self._pending_pair_gates.get(site)) is not None:
            del self._pending_pair_gates[gate.sites[0]], self._pending_pair_gates[gate.sites[1]]
            self._contract_pair_gate(gate)

    def _ensure_bond(self, first: int, second: int) -> int:
        """Return the label of the axis that the tensors of sites `first` and `second` share.

        If there is no such axis, add one of length 1 to both tensors.
        """
        if second not in self.bonds[first]:
            leg = self.bonds[first][second] = self.bonds[second][first] = 2 * self._n_bonds
            self._n_bonds += 1
            for site in (first, second):
                self.tensors[site] = self.tensors[site].fuse_legs(0, 0, leg)
        return self.bonds[first][second]

    def _contract_pair_gate(self, gate: TwoQubitGate) -> None:
        """Contract a two-qubit `gate` into the tensors of its sites."""
        first, second = gate.factors
        self._contract_path_gate(
            gate.sites, [first.rename_legs({"term": "next"}), second.rename_legs({"term": "previous"})]
        )

    def _contract_factors(self, sites: Sequence[int], factors: Sequence[Tensor]) -> list[int]:
        """Contract each tensor in `factors`, a gate as a matrix product operator, into the tensor of its site.

        The gate's term axes are merged into the axes that consecutive `sites` share. Return the labels of those axes.
        """
        bonds = [self._ensure_bond(*pair) for pair in pairwise(sites)]
        for k, (site, factor) in enumerate(zip(sites, factors, strict=True)):
            bond_terms = [
                (bonds[bond_index], term)
                for bond_index, term in ((k - 1, "previous"), (k, "next"))
                if term in factor.legs
            ]
            tensor, fused_legs = self.tensors[site], sum(bond_terms, ())
            legs = (*fused_legs, *(leg for leg in tensor.legs if leg not in fused_legs))
            tensor = self.recorder.contract(tensor.rename_legs({QUBIT: "in"}), factor.rename_legs({"out": QUBIT}), legs)
            for axis, (leg, _) in enumerate(bond_terms):
                tensor = tensor.fuse_legs(axis, axis + 2, leg)
            self.tensors[site] = tensor
        return bonds

    def _contract_path_gate(self, sites: Sequence[int], factors: Sequence[Tensor]) -> None:
        """Contract the matrix product operator `factors` into the tensors of `sites`, without truncation.

        A bond dimension that exceeds the product of a tensor's other dimensions is then reduced exactly.
        """
        self._contract_factors(sites, factors)
        for site, other in (*pairwise(sites), *pairwise(reversed(sites))):
            # A bond's rank is at most the size of a tensor's other legs. That tensor is then merged into its neighbour.
            tensor, leg = self.tensors[site], self.bonds[site][other]
            rank = tensor.size // tensor.get_dimension(leg)
            if rank < min(tensor.get_dimension(leg), _MAX_IDENTITY_SIZE + 1):
                other_axes = (axis for axis in zip(tensor.legs, tensor.shape, strict=True) if axis[0] != leg)
                legs, shape = zip(*other_axes, strict=True)
                identity = self.recorder.add_constant(np.eye(rank).reshape(rank, *shape), "rank", *legs)
                merged = self.recorder.contract(self.recorder.contract(identity, tensor), self.tensors[other])
                self.tensors[site] = identity.rename_legs({"rank": leg})
                self.tensors[other] = merged.rename_legs({"rank": leg})

    def merge_small_sites(self) -> None:
        """Contract neighbouring sites' tensors into one wherever the result is no larger than the two, in place.

        Sites then no longer correspond to qubits, so the network supports only overlaps.
        """
        for site, other in self.edges:
            if other not in self.bonds.get(site, ()) or self.bonds[site].keys() & self.bonds[other].keys():
                continue
            first, second, leg = self.tensors[site], self.tensors[other], self.bonds[site][other]
            if first.size * second.size > (first.size + second.size) * first.get_dimension(leg) ** 2:
                continue
            outer_legs = [other_leg for other_leg in first.legs + second.legs if other_leg not in (leg, QUBIT)]
            merged = self.recorder.contract(first, second.rename_legs({QUBIT: "other"}), (*outer_legs, QUBIT, "other"))
            self.tensors[site] = merged.fuse_legs(len(outer_legs), len(outer_legs) + 2, QUBIT)
            del self.tensors[other], self.bonds[site][other], self.bonds[other][site]
            for neighbour in self.bonds.pop(other):
                self.bonds[site][neighbour] = self.bonds[neighbour][site] = self.bonds[neighbour].pop(other)

    def get_bra_tensor(self, site: int) -> Tensor:
        """Return the complex conjugate of the tensor of `site`, as a part of the bra in an inner product.

        Each axis to a neighbour is relabelled from k to k + 1, so that it is not contracted with the ket's.
        """
        return self.recorder.conjugate(self.tensors[site]).rename_legs(
            {leg: leg + 1 for leg in self.bonds[site].values()}
        )

    def get_expectation_tensors(self, site: int, operator: Tensor | None = None) -> list[Tensor]:
        """Return the tensors that `site` contributes to an expectation value.

        `operator` holds the Pauli coefficients of the observable on this qubit. None means the identity.
        """
        tensor, recorder = self.tensors[site], self.recorder
        if self.is_mixed:
            return [tensor, (operator or recorder.add_constant([1, 0, 0, 0], QUBIT)).with_legs(QUBIT)]
        if operator is not None:
            matrix = recorder.contract(operator.with_legs("pauli"), recorder.add_constant(PAULIS, "pauli", QUBIT, "in"))
            tensor = recorder.contract(tensor.rename_legs({QUBIT: "in"}), matrix, tensor.legs)
        return [tensor, self.get_bra_tensor(site)]

    def compute_pauli_values(self, site: int, environment: Sequence[Tensor]) -> Tensor:
        """Return the unnormalised expectation values of I, X, Y and Z on `site`, given the tensors of its
        `environment`.
        """
        if self.is_mixed:
            return self.recorder.contract_all([self.tensors[site], *environment])
        density = self.recorder.contract_all(
            [self.tensors[site], *environment, self.get_bra_tensor(site).rename_legs({QUBIT: "bra"})]
        )
        return self.recorder.contract(self.recorder.add_constant(PAULIS, "pauli", "bra", QUBIT), density)

    def compute_message(self, sender: int, receiver: int) -> Tensor:
        """Return the belief-propagation message from `sender` to `receiver`, from the sender's
        other incoming messages.
        """
        incoming = [self.messages[other, sender] for other in self.bonds[sender] if other != receiver]
        tensor, *other_tensors = self.get_expectation_tensors(sender)
        return self.recorder.contract_all([tensor, *incoming, *other_tensors])


class TreeLikeNetwork(Network):
    """An untruncated tensor-network state that keeps its belief-propagation messages up to date.

    The messages give the exact expectation value of any operator whose light cone has no loop. A gate preserves the
    trace, so it changes only the messages between its own sites.
    """

    def _contract_path_gate(self, sites: Sequence[int], factors: Sequence[Tensor]) -> None:
        """Contract the matrix product operator `factors` into the tensors of `sites`, and update their messages.

        The belief-propagation messages between consecutive `sites` are recomputed in both directions.
        """
        super()._contract_path_gate(sites, factors)
        for sender, receiver in (*pairwise(sites), *pairwise(reversed(sites))):
            self.messages[sender, receiver] = self.compute_message(sender, receiver)
