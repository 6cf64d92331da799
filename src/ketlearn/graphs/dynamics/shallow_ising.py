"""Ising evolution of depth 1 in closed form, on graphs of any size."""

import cmath
import math

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.engine.commuting_phases import Couplings, compute_coherence, compute_pair_coherences
from ketlearn.graphs.dynamics.subgraphs import Adjacency
from ketlearn.runtime.jit import jit_entry_point


@jit_entry_point
def compute_local_means(
    graph: Adjacency, fields: Floats, pulses: Floats, time: float, node_means: Floats, edge_means: Floats
) -> None:
    """Write each node's <n_v> to `node_means`, and <n_u n_v> of each edge with u < v to `edge_means`.

    The sequence is `pulses[0]`, Ising evolution for `time` under `graph` and `fields`, and `pulses[1]`.
    """
    excitation_probability = math.sin(pulses[0]) ** 2
    path_amplitudes = np.empty(2)  # The amplitudes of ending excited, through the intermediate states 0 and 1.
    path_amplitudes[0], path_amplitudes[1] = (
        math.cos(pulses[0]) * math.sin(pulses[1]),
        math.sin(pulses[0]) * math.cos(pulses[1]),
    )
    edge_phasors, field_phasors = np.empty(len(graph.weights), np.complex128), np.empty(len(fields), np.complex128)
    for edge_index in range(len(edge_phasors)):
        is_repeated_weight = edge_index > 0 and graph.weights[edge_index] == graph.weights[edge_index - 1]
        edge_phasors[edge_index] = (
            edge_phasors[edge_index - 1] if is_repeated_weight else cmath.rect(1.0, -time * graph.weights[edge_index])
        )
    for u in range(len(fields)):
        field_phasors[u] = cmath.rect(1.0, -time * fields[u])
    couplings, excited = Couplings(graph.starts, graph.neighbours), np.full(len(fields), excitation_probability)
    diagonal_term, cross_term, count = (
        path_amplitudes[0] ** 2 + path_amplitudes[1] ** 2,
        path_amplitudes[0] * path_amplitudes[1],
        0,
    )
    for u in range(len(fields)):
        node_means[u] = (
            diagonal_term
            + 2 * cross_term * (field_phasors[u] * compute_coherence(couplings, edge_phasors, excited, u)).real
        )
        for edge_index in range(graph.starts[u], graph.starts[u + 1]):
            v = graph.neighbours[edge_index]
            if u < v:
                only_u, only_v, both, opposed = compute_pair_coherences(couplings, edge_phasors, excited, u, v)
                one_flip = (field_phasors[u] * only_u + field_phasors[v] * only_v) * (
                    path_amplitudes[0] ** 2 + path_amplitudes[1] ** 2 * edge_phasors[edge_index]
                )
                two_flips = field_phasors[u] * (
                    field_phasors[v] * both * edge_phasors[edge_index] + field_phasors[v].conjugate() * opposed
                )
                edge_means[count] = (
                    diagonal_term**2 + 2 * cross_term * one_flip.real + 2 * cross_term**2 * two_flips.real
                )
                count += 1


@jit_entry_point
def accumulate_frequency_spectra(
    graph: Adjacency, fields: Floats, excitation_probability: float, graph_indices: Indices, out: Floats
) -> None:
    """Add each node v's distribution of |field + weights of its excited neighbours| to `out[graph_indices[v]]`.

    Each neighbour is excited with `excitation_probability`. `fields` and the weights of `graph` are in units of one
    bin.
    """
    centre = out.shape[1]
    masses, shifted = np.zeros(2 * centre + 1), np.zeros(2 * centre + 1)
    for v in range(len(fields)):
        low = high = centre
        masses[centre] = 1.0
        for edge_index in range(graph.starts[v] - 1, graph.starts[v + 1]):
            shift, probability = (
                (fields[v], 1.0)
                if edge_index < graph.starts[v]
                else (graph.weights[edge_index], excitation_probability)
            )
            below, above = math.floor(shift), math.ceil(shift)
            for k in range(low, high + 1):
                shifted[k] += (1 - probability) * masses[k]
                shifted[k + below] += probability * masses[k] * (1 - (shift - below))
                shifted[k + above] += probability * masses[k] * (shift - below)
                masses[k] = 0.0
            low, high = low + min(below, 0), high + max(above, 0)
            masses, shifted = shifted, masses
        for k in range(low, high + 1):
            out[graph_indices[v], abs(k - centre)] += masses[k]
            masses[k] = 0.0
