"""The simple update: truncate each bond's smallest Schmidt values, with messages as the bond's environment."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ketlearn.engine.network.recorder import Leg, Legs, Shape, TapeRecorder, Tensor
from ketlearn.engine.network.state import QUBIT, Network, TwoQubitGate

_SWEEP_COUNT = 5
# In a truncation, each X, Y or Z of a mixed state has this weight relative to I, which favours short strings.
PAULI_WEIGHT = 0.45


class TruncatedNetwork(Network):
    """A tensor-network state whose bond dimensions are truncated to at most `max_bond`.

    The tensor at each end of an edge includes the square roots of that edge's Schmidt values.
    """

    def __init__(self, recorder: TapeRecorder, max_bond: int) -> None:
        super().__init__(recorder)
        self.max_bond = max_bond
        self.schmidt_roots: dict[Leg, Tensor] = {}
        """For each bond, the square roots of its Schmidt values, largest first."""
        self.truncated_legs: list[int] = []
        """The bond of each entry of `retained_fractions`."""

    def _reduce_site(self, site: int, leg: int) -> Tensor:
        """Return the tensor of `site`, compressed for a two-qubit gate across the axis `leg`.

        The axes other than `leg` and the qubit's are weighted by the square roots of their Schmidt values, and merged
        into one axis "outer". That axis is shortened, with the same Gram matrix, if it is longer than the product of
        the other two.
        """
        recorder, tensor = self.recorder, self.tensors[site]
        outer = [other for other in tensor.legs if other not in (leg, QUBIT)]
        weights = self.schmidt_roots[outer[0]] if outer else recorder.add_constant(1)
        for other in outer[1:]:
            weights = recorder.contract(weights, self.schmidt_roots[other])
        weighted = recorder.contract(weights, tensor, (*outer, leg, QUBIT)).fuse_legs(0, len(outer), "outer")
        n_outer, *inner_shape = weighted.shape
        if n_outer <= inner_shape[0] * inner_shape[1]:
            return weighted
        gram = recorder.contract(weighted, recorder.conjugate(weighted).with_legs("outer", "bond", "bra"))
        return Tensor(
            recorder.compute_cholesky_factor(gram).node,
            (leg, QUBIT, "outer"),
            (*inner_shape, inner_shape[0] * inner_shape[1]),
        )

    def _apply_pauli_weights(self, factor: Tensor) -> Tensor:
        """Return the gate tensor `factor` with the X, Y and Z entries of its output axis scaled by `PAULI_WEIGHT`.

        Truncation then favours short Pauli strings. If the state is pure, return `factor` unchanged.
        """
        if not self.is_mixed:
            return factor
        weights = self.recorder.add_constant([1, PAULI_WEIGHT, PAULI_WEIGHT, PAULI_WEIGHT], factor.legs[1])
        return self.recorder.contract(factor, weights, factor.legs)

    def _contract_path_gate(self, sites: Sequence[int], factors: Sequence[Tensor]) -> None:
        """Contract the matrix product operator `factors` into the tensors of `sites`, and truncate the result.

        Each bond dimension between consecutive `sites` is reduced to at most `max_bond`.
        """
        recorder = self.recorder
        for leg, factor in zip(self._contract_factors(sites, factors), factors, strict=False):
            terms = recorder.add_constant(np.ones(factor.get_dimension("next")), "term")
            self.schmidt_roots[leg] = recorder.contract(
                self.schmidt_roots.get(leg) or recorder.add_constant([1], leg), terms
            ).fuse_legs(0, 2, leg)
        if self.is_mixed:
            for pair in (*pairwise(sites), *pairwise(reversed(sites))):
                self.messages[pair] = self.compute_message(*pair)
        # The forward sweep restores the Schmidt bases, so that the backward sweep truncates the smallest values.
        identity = recorder.add_constant(np.eye(factors[0].get_dimension("in"))[None], "term", "out", "in")
        for pair in pairwise(sites[:-1]):
            self._contract_pair_gate(TwoQubitGate(pair, (identity, identity)), may_truncate=False)
        for pair in pairwise(reversed(sites)):
            self._contract_pair_gate(TwoQubitGate(pair, (identity, identity)))

    def _contract_pair_gate(self, gate: TwoQubitGate, may_truncate: bool = True) -> None:
        """Contract a two-qubit `gate` into its sites, and split them in their Schmidt basis.

        If `may_truncate`, keep at most `max_bond` Schmidt values.
        """
        recorder, contract, leg = self.recorder, self.recorder.contract, self._ensure_bond(*gate.sites)
        # The eigenvectors are those of the narrower side.
        (narrow, narrow_site, narrow_factor), (wide, wide_site, wide_factor) = sorted(
            ((self._reduce_site(site, leg), site, factor) for site, factor in zip(*gate, strict=True)),
            key=lambda prefix: prefix[0].size,
        )
        narrow, wide = (
            narrow.rename_legs({"outer": "n", QUBIT: "n in"}),
            wide.rename_legs({"outer": "w", QUBIT: "w in"}),
        )
        wide_factor, narrow_factor = (
            wide_factor.with_legs("term", "w out", "w in"),
            narrow_factor.with_legs("term", "n out", "n in"),
        )
        wide_weighted, narrow_weighted = (
            self._apply_pauli_weights(wide_factor),
            self._apply_pauli_weights(narrow_factor),
        )
        pair = contract(contract(wide, narrow), contract(wide_weighted, narrow_weighted), ("w", "w out", "n", "n out"))
        mirrored = recorder.conjugate(pair).rename_legs({"n": "n'", "n out": "n out'"})
        rank = min(narrow.get_dimension(leg) * narrow_factor.shape[0], pair.shape[2] * pair.shape[3])
        count = min(rank, self.max_bond) if may_truncate else rank
        vectors = recorder.compute_eigenvectors(contract(mirrored, pair), count)
        vectors = Tensor(vectors.node, ("new", "n", "n out"), (count, *pair.shape[2:]))

        # The images' lengths are the Schmidt values, with less rounding than the eigenvalues have.
        images = contract(pair, vectors)
        mirrored_images = recorder.conjugate(images)
        squares = contract(mirrored_images, images, ("new",))
        total = contract(squares, recorder.add_constant(np.ones(count), "new"))
        inverse = recorder.raise_to_quarter_power(total, -4)
        weights = contract(squares, inverse)
        if count < rank:
            self.truncated_legs.append(leg)
            self.retained_fractions.append(
                contract(total, recorder.raise_to_quarter_power(contract(recorder.conjugate(pair), pair), -4))
            )

        # Each tensor is multiplied by a small matrix made from the other side, so no weight is ever divided out.
        for site, prefix, other_site_tensors, gate_factors, quarters, scale in (
            (
                wide_site,
                "w",
                (vectors, narrow),
                (wide_factor, narrow_weighted),
                -1,
                recorder.raise_to_quarter_power(total, -2),
            ),
            (narrow_site, "n", (mirrored_images, wide), (wide_weighted, narrow_factor), -3, inverse),
        ):
            matrix = contract(contract(*other_site_tensors), contract(*gate_factors))
            matrix = contract(matrix, contract(recorder.raise_to_quarter_power(weights, quarters), scale), matrix.legs)
            tensor = self.tensors[site].rename_legs({QUBIT: f"{prefix} in"})
            self.tensors[site] = contract(tensor, matrix).rename_legs({"new": leg, f"{prefix} out": QUBIT})
        self.schmidt_roots[leg] = recorder.raise_to_quarter_power(weights, 1).with_legs(leg)
        self._update_messages(gate.sites, leg, weights)

    def _update_messages(self, sites: tuple[int, int], leg: int, weights: Tensor) -> None:
        """Recompute the belief-propagation messages in both directions between the two `sites`.

        `leg` labels the axis that their tensors share, and `weights` holds that axis's squared Schmidt values.
        """
        recorder = self.recorder
        for sender, receiver in (sites, sites[::-1]):
            if self.is_mixed:  # Truncation uses the 2-norm, whereas expectation values use the trace.
                message = recorder.normalize_tensor(self.compute_message(sender, receiver))
            else:
                identity = recorder.add_constant(np.eye(weights.size), leg, leg + 1)
                message = recorder.contract(
                    identity, recorder.raise_to_quarter_power(weights, 2).with_legs(leg), identity.legs
                )
            self.messages[sender, receiver] = message

    def converge_messages(self) -> None:
        """Update the belief-propagation messages by _SWEEP_COUNT sweeps, with no test for convergence.

        Truncations on other edges leave the messages outdated.
        """
        for sweep in range(_SWEEP_COUNT):
            for pair in sorted(self.messages, reverse=sweep % 2 == 1):
                self.messages[pair] = self.recorder.normalize_tensor(self.compute_message(*pair))

    def create_bonds(self, n_sites: int, edges: Iterable[tuple[int, int]]) -> None:
        """Create tensors for `n_sites` qubits, joined along each of `edges` by an axis of length 1.

        Creating all the edges at once gives a stored mixed state the same shapes at every time step.
        """
        for site in range(n_sites):
            self.tensors[site], self.bonds[site] = self.tensors[site], {}
        for first, second in edges:
            leg = self._ensure_bond(first, second)
            one = self.schmidt_roots[leg] = self.recorder.add_constant([1], leg)
            self.messages[first, second] = self.messages[second, first] = one

    def _iterate_stored_tensors(self) -> Iterator[tuple[dict[Any, Tensor], Any, Legs, Shape]]:
        """Yield (dictionary, key, stored legs, stored shape) for each site tensor, Schmidt vector and message."""
        for table in (self.tensors, self.schmidt_roots, self.messages):
            for key, tensor in sorted(table.items()):
                legs = tuple(sorted(tensor.legs, key=str))
                yield table, key, legs, tuple(4 if leg == QUBIT else self.max_bond for leg in legs)

    def export_tensors(self) -> list[Tensor]:
        """Return every site tensor, Schmidt vector and message, with each bond padded or truncated to `max_bond`."""
        recorder, padded = self.recorder, []
        for table, key, legs, shape in self._iterate_stored_tensors():
            tensor = table[key]
            for leg, size in zip(legs, shape, strict=True):
                if tensor.get_dimension(leg) != size:
                    padding_matrix = recorder.add_constant(np.eye(tensor.get_dimension(leg), size), "narrow", leg)
                    tensor = recorder.contract(tensor.rename_legs({leg: "narrow"}), padding_matrix)
            padded.append(recorder.contract(tensor, recorder.add_constant(1), legs))
        return padded

    def load_resident_tensors(self) -> list[Tensor]:
        """Replace the state by per-row tensors that persist across time steps, and return those tensors.

        They are read at run time from the `resident` array of `run_network_tape`, in the layout of `export_tensors`.
        """
        for table, key, legs, shape in self._iterate_stored_tensors():
            table[key] = self.recorder.add_resident(legs, shape)
        return [table[key] for table, key, *_ in self._iterate_stored_tensors()]

    def copy(self) -> TruncatedNetwork:
        """Return a shallow copy, on which one-qubit gates and `converge_messages` do not change this network."""
        other = copy.copy(self)
        other.tensors, other.messages = copy.copy(self.tensors), dict(self.messages)
        return other
