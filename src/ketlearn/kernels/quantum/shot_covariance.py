"""Correlations between the shot errors of entangled qubits, which bias the powers of a projected kernel.

Measured Bloch vectors do not reveal them. They enter only a correction of order 1 / shots, so the ideal circuit's
values are accurate enough, and they cost no shots.
"""

from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends import Simulator
from ketlearn.backends.model_api import MAX_JOINT_QUBITS
from ketlearn.circuits.batches import Batch, CircuitBatch
from ketlearn.circuits.cones import label_components
from ketlearn.circuits.program import Pauli


class ShotCovariances(NamedTuple):
    """The covariances between Bloch components that are measured in the same shots."""

    column_pairs: list[tuple[int, int]]
    """Indices of two components, among the 3 * n_qubits of a row."""
    values: Floats
    """With shape (n_rows, n_pairs): the covariance of the two components' means."""


def compute_shot_covariances(batch: Batch, shots: int, simulator: Simulator) -> ShotCovariances:
    """Return the covariances, over `shots` shots, between qubits of one small connected group in each ideal state."""
    groups = defaultdict(list)
    if isinstance(batch, CircuitBatch):
        labels = label_components([gate.qubits for gate in batch.program.gates], batch.n_qubits)
        for qubit, label in enumerate(labels):
            groups[label].append(qubit)
    small_groups = [group for group in groups.values() if len(group) <= MAX_JOINT_QUBITS]
    qubit_pairs = [pair for group in small_groups for pair in combinations(group, 2)]
    if not qubit_pairs:
        return ShotCovariances([], np.empty((len(batch.rows), 0)))
    paulis, column_pairs = [], []
    for first, second in qubit_pairs:
        for offset, axis in enumerate("XYZ"):
            paulis += [Pauli((first, second), 2 * axis), Pauli((first,), axis), Pauli((second,), axis)]
            column_pairs.append((3 * first + offset, 3 * second + offset))
    values = simulator.expectations(batch, paulis)
    return ShotCovariances(column_pairs, (values[:, 0::3] - values[:, 1::3] * values[:, 2::3]) / shots)


def compute_distance_covariance(
    left: Floats, right: Floats, left_covariances: ShotCovariances, right_covariances: ShotCovariances
) -> Floats:
    """Return the sum over i != j of d_i d_j C_ij for each pair of rows, with shape (n_left, n_right).

    Here d is the difference between a row of `left` and a row of `right`, and C is the covariance of its shot error.
    The mean of exp(-g |d|^2 / 2) is too large by a factor of about exp(g^2 / 2 times this sum).
    """
    total = np.zeros((len(left), len(right)))
    for index, (first, second) in enumerate(left_covariances.column_pairs):
        covariance = np.add.outer(left_covariances.values[:, index], right_covariances.values[:, index])
        first_difference = np.subtract.outer(left[:, first], right[:, first])
        total += 2 * covariance * first_difference * np.subtract.outer(left[:, second], right[:, second])
    return total
