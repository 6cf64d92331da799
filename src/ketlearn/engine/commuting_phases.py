"""One layer of commuting two-qubit phases on a product state, in closed form, at any width and connectivity.

A neighbour that is excited with probability s multiplies a qubit's coherence by 1 - s + s * phasor, where `phasor` is
the phase factor that the two gain when both are excited. The state of the other qubits does not affect it.
"""

from typing import NamedTuple

from ketlearn.arrays import Complexes, Floats, Indices
from ketlearn.runtime.jit import jit_entry_point, jit_internal

Phasors = Complexes
Probabilities = Floats


class Couplings(NamedTuple):
    """A sparse graph: qubit u's neighbours, in ascending order, are `neighbours[starts[u]:starts[u + 1]]`."""

    starts: Indices
    neighbours: Indices


@jit_internal
def compute_coherence(graph: Couplings, edge_phasors: Phasors, excited_probabilities: Probabilities, u: int) -> complex:
    """Return the factor by which the two-qubit phases on qubit `u` multiply its coherence, the entry <0|rho|1>.

    Each neighbour contributes 1 - p + p * phasor. p is its probability of being 1, from `excited_probabilities`, and
    the phasor is the edge's phase factor, from `edge_phasors`, which is aligned with `graph.neighbours`.
    """
    product = 1 + 0j
    for edge in range(graph.starts[u], graph.starts[u + 1]):
        product *= 1 + excited_probabilities[graph.neighbours[edge]] * (edge_phasors[edge] - 1)
    return product


@jit_internal
def compute_pair_coherences(
    graph: Couplings, edge_phasors: Phasors, excited_probabilities: Probabilities, u: int, v: int
) -> tuple[complex, complex, complex, complex]:
    """Return the factors by which all the other qubits multiply four coherences of qubits `u` and `v`.

    These are the coherences in which only u flips, only v flips, both flip the same way, and they flip opposite ways.
    """
    u_edge, v_edge = graph.starts[u], graph.starts[v]
    only_u = only_v = both = opposed = 1 + 0j
    while u_edge < graph.starts[u + 1] or v_edge < graph.starts[v + 1]:
        u_neighbour = graph.neighbours[u_edge] if u_edge < graph.starts[u + 1] else len(excited_probabilities)
        v_neighbour = graph.neighbours[v_edge] if v_edge < graph.starts[v + 1] else len(excited_probabilities)
        a, b = (
            (edge_phasors[u_edge] if u_neighbour <= v_neighbour else 1 + 0j),
            (edge_phasors[v_edge] if v_neighbour <= u_neighbour else 1 + 0j),
        )
        u_edge, v_edge, other = (
            u_edge + (u_neighbour <= v_neighbour),
            v_edge + (v_neighbour <= u_neighbour),
            min(u_neighbour, v_neighbour),
        )
        if other != u and other != v:
            only_u *= 1 + excited_probabilities[other] * (a - 1)
            only_v *= 1 + excited_probabilities[other] * (b - 1)
            both *= 1 + excited_probabilities[other] * (a * b - 1)
            opposed *= 1 + excited_probabilities[other] * (a * b.conjugate() - 1)
    return only_u, only_v, both, opposed


@jit_entry_point
def fill_coherences(
    graph: Couplings,
    edge_phasors: Phasors,
    excited_probabilities: Probabilities,
    pairs: Indices,
    single_out: Phasors,
    pair_out: Phasors,
) -> None:
    """For each row of `edge_phasors` and `excited_probabilities`, compute the coherence factors of qubits and `pairs`.

    `single_out` has shape (rows, qubits), and `pair_out` has shape (rows, pairs, 4).
    """
    for row in range(len(edge_phasors)):
        for u in range(single_out.shape[1]):
            single_out[row, u] = compute_coherence(graph, edge_phasors[row], excited_probabilities[row], u)
        for k in range(len(pairs)):
            factors = compute_pair_coherences(
                graph, edge_phasors[row], excited_probabilities[row], pairs[k, 0], pairs[k, 1]
            )
            pair_out[row, k, 0], pair_out[row, k, 1], pair_out[row, k, 2], pair_out[row, k, 3] = factors
