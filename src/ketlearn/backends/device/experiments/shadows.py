"""Derandomised classical shadows (Huang, Kueng and Preskill, 2021): many bases, with a few shots in each."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ketlearn.circuits.program import Pauli

MAX_SHADOW_HITS = 8
# Each basis that measures a Pauli string multiplies the string's weight in later choices by this factor.
_WEIGHT_DECAY = 0.4


def select_shadow_bases(paulis: Sequence[Pauli], n_hits: int) -> list[list[int]]:
    """Return bases for derandomised classical shadows, such that at least `n_hits` bases measure each of `paulis`.

    A basis is returned as the indices of the Pauli strings that it measures. Each qubit in turn takes the axis that
    maximises the expected weight of the measured Pauli strings if the remaining axes were random.
    """
    entries = defaultdict(list)
    for pauli_index, pauli in enumerate(paulis):
        for qubit, axis in zip(*pauli, strict=True):
            entries[qubit].append((pauli_index, "XYZ".index(axis)))
    entries_by_qubit = [np.array(entries[qubit]).T for qubit in sorted(entries)]
    sizes = np.array([len(pauli.qubits) for pauli in paulis])
    hits, settings = np.where(sizes > 0, 0, n_hits), []
    while (hits < n_hits).any():
        weights, hit_probabilities = _WEIGHT_DECAY**hits * (hits < n_hits), 3.0**-sizes * (sizes > 0)
        for pauli_indices, axes in entries_by_qubit:
            best_axis = np.bincount(axes, weights[pauli_indices] * hit_probabilities[pauli_indices], 3).argmax()
            hit_probabilities[pauli_indices] *= 3 * (axes == best_axis)
        hits += hit_probabilities > 0
        settings.append(np.flatnonzero(hit_probabilities).tolist())
    return settings
