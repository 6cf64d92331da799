"""Data re-uploading maps (Suzuki, 2024, Eq. 3.11), which differ only in the qubit pairs of their CZ gates."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qiskit.circuit import QuantumCircuit

from ketlearn.arrays import Floats
from ketlearn.feature_maps.template import CircuitTemplate, TemplateMap, check_gate_count
from ketlearn.validation import check_count

CzPattern = Callable[[int, int], Iterable[int]]


def _build_reuploading_circuit(
    inputs: list[Any], weights: list[Any], n_qubits: int, list_cz_qubits: CzPattern
) -> QuantumCircuit:
    """Return a data re-uploading circuit: rounds of RY and RZ by `inputs`, RY and RZ by `weights`, then CZ gates.

    There is one round for each `2 * n_qubits` weights. `list_cz_qubits(round_index, n_qubits)` returns each qubit
    q that has a CZ gate with q + 1 in that round.
    """
    n_features = len(inputs)
    rounds_per_layer = -(-n_features // n_qubits)
    if n_qubits > n_features:
        inputs = inputs + [(k // n_features + 1) * inputs[k % n_features] for k in range(n_features, n_qubits)]
    circuit = QuantumCircuit(n_qubits)
    for round_index in range(len(weights) // (2 * n_qubits)):
        input_offset = round_index % rounds_per_layer * n_qubits
        for qubit, x in enumerate(inputs[input_offset : input_offset + n_qubits]):
            circuit.ry(x, qubit)
            circuit.rz(x, qubit)
        for qubit in range(n_qubits):
            circuit.ry(weights[2 * (round_index * n_qubits + qubit)], qubit)
            circuit.rz(weights[2 * (round_index * n_qubits + qubit) + 1], qubit)
        for qubit in list_cz_qubits(round_index, n_qubits):
            circuit.cz(qubit, qubit + 1)
    return circuit


class LayeredMap(TemplateMap):
    """Rounds of RY(x) RZ(x) on each qubit, RY(w) RZ(w) on each qubit, then CZ gates.

    Parameters
    ----------
    layers : int, default=2
        How many times each column is uploaded.
    n_qubits : int, optional
        One per column by default. With fewer, a layer takes several rounds to upload every column. With
        more, the columns repeat along the qubits, the r-th repeat multiplied by r (Suzuki, 2024, section 4.2.7).
    scale : float, default=1.0
        Multiplies the columns.
    weights : array, optional
        (rounds, qubits, 2) angles, or the same flattened; uniform in [-pi, pi) by default.
    random_state : int, RandomState or None, default=0
        Draws the weights.
    """

    @staticmethod
    @abstractmethod
    def _list_cz_qubits(round_index: int, n_qubits: int) -> Iterable[int]:
        """Return each qubit q such that round `round_index` of the circuit has a CZ gate on qubits q and q + 1."""

    def __init__(
        self,
        layers: int = 2,
        n_qubits: int | None = None,
        scale: float = 1.0,
        weights: Sequence[float] | Floats | None = None,
        random_state: Any = 0,
    ) -> None:
        self.layers = layers
        self.n_qubits = n_qubits
        self.scale = scale
        self.weights = weights
        self.random_state = random_state

    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Return the re-uploading circuit's template for `n_features` columns, with 2 weights per qubit and round."""
        n_qubits = n_features if self.n_qubits is None else check_count("n_qubits", self.n_qubits)
        n_rounds = check_count("layers", self.layers) * -(-n_features // n_qubits)
        check_gate_count(5 * n_qubits * n_rounds)
        return CircuitTemplate(_build_reuploading_circuit, (n_qubits, self._list_cz_qubits), 2 * n_qubits * n_rounds)


class AlternatingMap(LayeredMap):
    """A data re-uploading map with CZ on qubits (0, 1), (2, 3), ... in one round and (1, 2), (3, 4), ... in the next.

    Its light cones grow by two qubits a round, so the Fisher and projected kernels take any width.

    Parameters
    ----------
    layers : int, default=2
        How many times each column is uploaded.
    n_qubits : int, optional
        One per column by default. With fewer, a layer takes several rounds to upload every column. With
        more, the columns repeat along the qubits, the r-th repeat multiplied by r (Suzuki, 2024, section 4.2.7).
    scale : float, default=1.0
        Multiplies the columns.
    weights : array, optional
        (rounds, qubits, 2) angles, or the same flattened; uniform in [-pi, pi) by default.
    random_state : int, RandomState or None, default=0
        Draws the weights.

    Examples
    --------
    >>> mapped = AlternatingMap(layers=2).circuit(4)
    >>> len(mapped.weights), mapped.circuit.count_ops()["cz"]
    (16, 3)
    """

    @staticmethod
    def _list_cz_qubits(round_index: int, n_qubits: int) -> Iterable[int]:
        """Return each q with a CZ gate on qubits q and q + 1: even q if `round_index` is even, and otherwise odd q."""
        return range(round_index % 2, n_qubits - 1, 2)


class HardwareEfficientMap(LayeredMap):
    """A data re-uploading map: rounds of data rotations, weight rotations and CZ gates on all adjacent qubits.

    Parameters
    ----------
    layers : int, default=2
        How many times each column is uploaded.
    n_qubits : int, optional
        One per column by default. With fewer, a layer takes several rounds to upload every column. With
        more, the columns repeat along the qubits, the r-th repeat multiplied by r (Suzuki, 2024, section 4.2.7).
    scale : float, default=1.0
        Multiplies the columns.
    weights : array, optional
        (rounds, qubits, 2) angles, or the same flattened; uniform in [-pi, pi) by default.
    random_state : int, RandomState or None, default=0
        Draws the weights.

    Examples
    --------
    >>> HardwareEfficientMap(layers=2).circuit(4).circuit.count_ops()["cz"]
    6
    """

    @staticmethod
    def _list_cz_qubits(round_index: int, n_qubits: int) -> Iterable[int]:
        """Return each q with a CZ gate on qubits q and q + 1, which is every qubit but the last, in every round."""
        return range(n_qubits - 1)


class TensorProductMap(LayeredMap):
    """A data re-uploading map without entanglement: rounds of data rotations and weight rotations on each qubit.

    Parameters
    ----------
    layers : int, default=2
        How many times each column is uploaded.
    n_qubits : int, optional
        One per column by default. With fewer, a layer takes several rounds to upload every column. With
        more, the columns repeat along the qubits, the r-th repeat multiplied by r (Suzuki, 2024, section 4.2.7).
    scale : float, default=1.0
        Multiplies the columns.
    weights : array, optional
        (rounds, qubits, 2) angles, or the same flattened; uniform in [-pi, pi) by default.
    random_state : int, RandomState or None, default=0
        Draws the weights.

    Examples
    --------
    >>> "cz" in TensorProductMap().circuit(4).circuit.count_ops()
    False
    """

    @staticmethod
    def _list_cz_qubits(round_index: int, n_qubits: int) -> Iterable[int]:
        """Return no qubits, since this map has no CZ gates."""
        return ()
