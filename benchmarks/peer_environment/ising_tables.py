"""Diagonal operators of a graph's Ising model, for the peers of the evolution kernel."""

import numpy as np


def build_ising_tables(graph):
    """Return the Ising energy and the sum of the integer node fields in each basis state."""
    energy, field = np.zeros(1, np.int16), np.zeros(1, np.int16)
    for node, label in graph.nodes(data="label"):
        neighbour_mask = sum(1 << neighbour for neighbour in graph[node] if neighbour < node)
        excited_neighbour_count = np.bitwise_count(np.arange(1 << node, dtype=np.uint16) & neighbour_mask)
        energy = np.concatenate([energy, energy + excited_neighbour_count])
        field = np.concatenate([field, field + label])
    return energy, field
