"""Sets of Pauli strings, and their expectations under a feature map."""

import math
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from ketlearn.arrays import Floats
from ketlearn.backends import Simulator
from ketlearn.circuits.batches import Batch
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import as_feature_map
from ketlearn.kernels.analysis.splits import fill_pauli_expectations
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.runtime.simd import pad_to_lanes


def format_pauli_label(pauli: Pauli, n_qubits: int) -> str:
    """Return the Qiskit label of `pauli` on `n_qubits` qubits, with qubit 0 last."""
    letters = dict(zip(*pauli, strict=True))
    return "".join(letters.get(qubit, "I") for qubit in reversed(range(n_qubits)))


def parse_pauli_label(label: str, n_qubits: int) -> Pauli:
    """Return the Pauli string of the Qiskit `label`, or raise ValueError unless it has `n_qubits` valid letters."""
    if not isinstance(label, str) or len(label) != n_qubits or label.strip("IXYZ"):
        raise ValueError(f"A Pauli label must have {n_qubits} letters from I, X, Y and Z, not {label!r}.")
    return Pauli(tuple(q for q, letter in enumerate(label[::-1]) if letter != "I"), label[::-1].replace("I", ""))


def build_pauli_from_masks(x_mask: int, z_mask: int, n_qubits: int) -> Pauli:
    """Return the Pauli string with X on the bits of `x_mask`, Z on those of `z_mask`, and Y where both are set."""
    letters = ("IXZY"[(x_mask >> q & 1) + 2 * (z_mask >> q & 1)] for q in reversed(range(n_qubits)))
    return parse_pauli_label("".join(letters), n_qubits)


def count_paulis_by_weight(n_qubits: int, locality: int) -> list[int]:
    """Return the number of Pauli strings that act on exactly 1, 2, ..., `locality` of `n_qubits` qubits."""
    return [math.comb(n_qubits, weight) * 3**weight for weight in range(1, locality + 1)]


def iter_local_paulis(n_qubits: int, locality: int) -> Iterator[Pauli]:
    """Yield every Pauli string on 1 to `locality` of `n_qubits` qubits, in order of increasing weight."""
    for weight in range(1, locality + 1):
        axis_strings = ["".join(axes) for axes in product("XYZ", repeat=weight)]
        yield from (Pauli(qubits, axes) for qubits in combinations(range(n_qubits), weight) for axes in axis_strings)


def sample_local_paulis(n_qubits: int, locality: int, count: int, random: np.random.RandomState) -> list[Pauli]:
    """Return `count` distinct Pauli strings on at most `locality` qubits, drawn uniformly."""
    counts = count_paulis_by_weight(n_qubits, locality)
    total = sum(counts)
    if total <= 4 * count:
        paulis = list(iter_local_paulis(n_qubits, locality))
        return [paulis[k] for k in np.sort(random.permutation(total)[:count])]
    sampled_paulis: dict[Pauli, None] = {}
    while len(sampled_paulis) < count:
        for weight in 1 + random.choice(locality, count - len(sampled_paulis), p=[n / total for n in counts]):
            qubits = sorted(random.permutation(n_qubits)[:weight].tolist())
            sampled_paulis[Pauli(tuple(qubits), "".join(random.choice(list("XYZ"), weight)))] = None
    return sorted(sampled_paulis, key=lambda pauli: (len(pauli.qubits), pauli))


class AllPauliExpectations:
    """The expectations of all 4**n Pauli strings, a few X masks at a time."""

    def __init__(self, batch: Batch) -> None:
        self._n_rows, size = len(batch.rows), 1 << batch.n_qubits
        states = Simulator().states(batch)
        self._parts = np.zeros((2, size, pad_to_lanes(self._n_rows)))
        self._parts[0, :, : self._n_rows], self._parts[1, :, : self._n_rows] = states.real.T, states.imag.T

    def compute_expectations(self, x_masks: range) -> Floats:
        """Return each row's expectation values of the Pauli strings whose X bit mask is in `x_masks`.

        The result has shape (len(x_masks) * 2**n_qubits, n_rows), ordered by X mask and then by Z mask.
        """
        out = np.empty((len(x_masks), *self._parts.shape[1:]))
        for x_mask, block in zip(x_masks, out, strict=True):
            fill_pauli_expectations(self._parts[0], self._parts[1], x_mask, block)
        return out.reshape(-1, out.shape[2])[:, : self._n_rows]


def pauli_coefficients(feature_map: Any, X: ArrayLike) -> dict[str, Floats]:
    """Expand each row's state in Pauli strings P: rho = sum of a_P P.

    Parameters
    ----------
    feature_map : FeatureMap or QuantumCircuit
        The map that turns rows into states.
    X : array-like of shape (n_samples, n_features)
        The rows.

    Returns
    -------
    dict of str to ndarray of shape (n_samples,)
        The coefficient a_P in each row's state, under each string's Qiskit label.

    Examples
    --------
    >>> from ketlearn.feature_maps import ProductMap
    >>> {label: float(a[0].round(3)) for label, a in pauli_coefficients(ProductMap(), [[np.pi / 6]]).items()}
    {'I': 0.5, 'X': 0.433, 'Y': 0.0, 'Z': 0.25}
    """
    batch = as_feature_map(feature_map).encode(check_array(X, dtype=np.float64))
    n, size = batch.n_qubits, 1 << batch.n_qubits
    required_bytes = size**2 * (16 * pad_to_lanes(len(batch.rows)) + 300)
    require_memory(
        required_bytes, resolve_memory_limit(), f"Every Pauli coefficient of {n} qubits", "Use fewer qubits or rows."
    )
    labels = (format_pauli_label(build_pauli_from_masks(x, z, n), n) for x in range(size) for z in range(size))
    return dict(
        sorted(zip(labels, AllPauliExpectations(batch).compute_expectations(range(size)) / size + 0.0, strict=True))
    )
