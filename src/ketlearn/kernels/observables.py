"""Parse the `observables` parameter of projected kernels, quantum features and networks on a feature map."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, pairwise, product
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from qiskit.quantum_info import Pauli as QiskitPauli
from qiskit.quantum_info import SparsePauliOp
from scipy.sparse import csr_array, diags_array

from ketlearn.arrays import Floats
from ketlearn.circuits.observables import compute_error_gain, read_observables
from ketlearn.circuits.program import Pauli
from ketlearn.errors import ResourceError
from ketlearn.validation import check_list

type ObservablesLike = str | SparsePauliOp | Sequence[Any]
_MAX_PAULI_COUNT = 100_000


class PauliReadout(NamedTuple):
    """Features defined as linear combinations of the expectation values of Pauli strings.

    Feature k is `offsets[k]` plus the sum over p of `factors[p, k]` times the expectation value of `paulis[p]`.
    """

    paulis: tuple[Pauli, ...]
    factors: csr_array
    offsets: Floats
    metric: Floats
    """The weight of each feature in twice the squared distance of a projected kernel."""
    names: list[str]
    error_gain: float = 1.0
    """The most by which `factors` multiplies the error of the expectation values."""

    def compute_features(self, expectation_values: Floats) -> Floats:
        """Return the features, from `expectation_values` of shape (n_rows, len(paulis))."""
        return np.ascontiguousarray(expectation_values @ self.factors + self.offsets)

    @property
    def coordinate_matrix(self) -> csr_array:
        """The matrix that maps a row's Pauli expectation values to Euclidean coordinates for the projected kernel.

        The squared distance between two rows' coordinates is twice the squared distance in the kernel's exponent.
        """
        return csr_array(self.factors * np.sqrt(self.metric))


def _build_pauli_readout(weight_by_pauli: dict[Pauli, float]) -> PauliReadout:
    """Return a `PauliReadout` whose features are the expectation values of the Pauli strings in `weight_by_pauli`.

    Each string's weight multiplies its squared difference in the distance of a projected kernel.
    """
    names = [" ".join(f"{axis}{qubit}" for qubit, axis in zip(*pauli, strict=True)) for pauli in weight_by_pauli]
    identity = csr_array(diags_array(np.ones(len(weight_by_pauli))))
    return PauliReadout(
        tuple(weight_by_pauli),
        identity,
        np.zeros(len(weight_by_pauli)),
        np.array(list(weight_by_pauli.values())),
        names,
    )


def _build_reduced_state_readout(groups: Sequence[tuple[int, ...]]) -> PauliReadout:
    """Return a `PauliReadout` with a feature for each Pauli string within each of the qubit `groups`.

    The features are weighted to give the distance between reduced density matrices: the squared Frobenius distance
    of two k-qubit states is that of their Pauli expectation values divided by 2**k. Raise ResourceError above
    100,000 Pauli strings.
    """
    if (count := sum(4 ** len(group) for group in groups)) > _MAX_PAULI_COUNT:
        raise ResourceError(
            f"These observables are about {count:,} Pauli strings, and the limit is {_MAX_PAULI_COUNT:,}. "
            'Use "neighbors", or fewer or smaller groups of qubits.'
        )
    metric: dict[Pauli, float] = defaultdict(float)
    for group in groups:
        for size in range(1, len(group) + 1):
            for qubits, axes in product(combinations(sorted(group), size), product("XYZ", repeat=size)):
                metric[Pauli(qubits, "".join(axes))] += 2.0 ** (1 - len(group))
    return _build_pauli_readout(dict(sorted(metric.items(), key=lambda item: (len(item[0].qubits), item[0]))))


@lru_cache(maxsize=16)
def _build_named_readout(name: str, n_qubits: int) -> PauliReadout:
    """Return the `PauliReadout` (the Pauli strings to measure on `n_qubits` qubits) that `name` specifies.

    "pairs" is every Pauli string on one or two qubits, "neighbors" limits the pairs to adjacent qubits, and
    letters such as "XZ" are the axes to measure on each qubit. Raise ValueError for any other name, or for pairs
    on one qubit.
    """
    if name in ("pairs", "neighbors"):
        if n_qubits < 2:
            raise ValueError(f"observables={name!r} needs at least two qubits, and the map has one.")
        return _build_reduced_state_readout(
            list(combinations(range(n_qubits), 2) if name == "pairs" else pairwise(range(n_qubits)))
        )
    if not name or name.strip("XYZ") or len(set(name)) < len(name):
        raise ValueError(
            f'observables must be axes to measure on each qubit, such as "XYZ" or "Z", or "pairs", "neighbors" or a '
            f"list, not {name!r}. Put a Pauli string's label in a list."
        )
    return _build_pauli_readout({Pauli((qubit,), axis): 1.0 for qubit in range(n_qubits) for axis in name})


def _check_qubit_group(qubits: Sequence[Any], n_qubits: int) -> tuple[int, ...]:
    """Return `qubits` as a tuple, or raise ValueError unless they are distinct indices below `n_qubits`."""
    is_valid = all(isinstance(qubit, Integral) and 0 <= int(qubit) < n_qubits for qubit in qubits)
    if not qubits or not is_valid or len(set(qubits)) < len(qubits):
        raise ValueError(f"A group in observables must hold different qubits below {n_qubits}, not {qubits!r}.")
    return tuple(map(int, qubits))


def as_readout(observables: ObservablesLike, n_qubits: int) -> PauliReadout:
    """Convert `observables` to a `PauliReadout`: the Pauli strings to measure, and how they combine into features.

    `observables` is a string of axes such as "XZ", "pairs", "neighbors", a list of qubit groups, or one or more
    operators on `n_qubits` qubits.
    """
    if isinstance(observables, str):
        return _build_named_readout(observables, n_qubits)
    is_single_operator = isinstance(observables, SparsePauliOp | QiskitPauli)
    items = [observables] if is_single_operator else check_list("observables", observables)
    if items and all(isinstance(item, tuple | list) for item in items):
        return _build_reduced_state_readout([_check_qubit_group(item, n_qubits) for item in items])
    paulis, factors, offsets = read_observables(items, n_qubits)
    names = [item if isinstance(item, str) else f"observable{index}" for index, item in enumerate(items)]
    return PauliReadout(paulis, csr_array(factors), offsets, np.ones(len(offsets)), names, compute_error_gain(factors))
