"""The built-in circuit of the quantum neural networks."""

from functools import lru_cache

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import BaseEstimator

from ketlearn.arrays import Floats
from ketlearn.feature_maps.template import check_gate_count
from ketlearn.validation import check_count, check_flag
from ketlearn.variational.model import QuantumModel

_INITIAL_INPUT_SCALE = 0.5
_INITIAL_WEIGHT_STD = 0.3


class LayeredAnsatz(BaseEstimator):
    """Rounds of RY(s x + w) RZ(w') on each qubit, then CZ on alternating pairs; a last RY, and Z on each qubit.

    The input scales s are weights too. Each round widens a light cone by two qubits, so any width can be trained.

    Parameters
    ----------
    layers : int or "auto", default="auto"
        "auto" is 8 for one qubit, 4 for up to 3, 3 for up to 8, and 2 for more: few qubits need more frequencies.
    reupload : bool, default=True
        Upload the columns in every layer. Otherwise only in the first, as a feature map before a plain ansatz.
    n_qubits : int, optional
        One per column by default. With fewer, a layer takes several rounds; with more, the columns repeat.
    entangle : bool, default=True
        Without it there are no CZ gates.

    Examples
    --------
    >>> model = LayeredAnsatz(layers=2).model(n_features=4)
    >>> model.n_weights, model.circuit.count_ops()["cz"], len(model.observables)
    (28, 3, 4)
    """

    def __init__(
        self, layers: int | str = "auto", reupload: bool = True, n_qubits: int | None = None, entangle: bool = True
    ) -> None:
        self.layers = layers
        self.reupload = reupload
        self.n_qubits = n_qubits
        self.entangle = entangle

    def model(self, n_features: int) -> QuantumModel:
        """Return the layered circuit for `n_features` input columns, as a model that measures Z on each qubit.

        Parameters
        ----------
        n_features : int
            The number of columns.

        Returns
        -------
        QuantumModel
            Its weights are the scales s, then the angles w, and its outputs are each qubit's <Z>.
        """
        n_qubits = (
            check_count("n_features", n_features) if self.n_qubits is None else check_count("n_qubits", self.n_qubits)
        )
        layers = 2 + (n_qubits <= 8) + (n_qubits <= 3) + 4 * (n_qubits == 1) if self.layers == "auto" else self.layers
        sizes = n_features, n_qubits, check_count('layers (if not "auto")', layers)
        circuit, inputs, weights = _build_layered_circuit(
            *sizes, check_flag("reupload", self.reupload), check_flag("entangle", self.entangle)
        )
        observables = [SparsePauliOp.from_sparse_list([("Z", [qubit], 1)], n_qubits) for qubit in range(n_qubits)]
        return QuantumModel(circuit.copy(), list(inputs), list(weights), observables)

    def initial_weights(self, model: QuantumModel, random: np.random.Generator) -> Floats:
        """Draw initial weights for the layered circuit `model` that are far from a barren plateau.

        The angles are small, but for a last quarter turn. Each qubit's <Z> then starts nearly linear in its column.

        Parameters
        ----------
        model : QuantumModel
            What `model` returned.
        random : Generator
            Draws the weights.

        Returns
        -------
        ndarray of shape (n_weights,)
            The weights, in the model's order.
        """
        is_scale = np.array([str(name).startswith("s") for name in model.weights])
        n_qubits = model.circuit.num_qubits
        weights = random.normal(0, _INITIAL_WEIGHT_STD, len(is_scale))
        weights[is_scale] = _INITIAL_INPUT_SCALE * (1 + weights[is_scale])
        weights[-n_qubits:] += np.pi / 2
        return weights


@lru_cache(maxsize=8)
def _build_layered_circuit(
    n_features: int, n_qubits: int, layers: int, reupload: bool, entangle: bool
) -> tuple[QuantumCircuit, list[str], list[str]]:
    """Return the circuit of `LayeredAnsatz`, the names of its inputs, and the names of its weights.

    The weights are the input scales, followed by the rotation angles. If `reupload` is true, every one of the
    `layers` layers encodes the inputs; otherwise only the first does. `entangle` adds the CZ gates.
    """
    rounds_per_layer = -(-n_features // n_qubits)
    n_rounds = layers * rounds_per_layer if reupload else rounds_per_layer + layers - 1
    check_gate_count(3 * n_rounds * n_qubits)
    n_uploads = n_rounds if reupload else rounds_per_layer
    x, scales = ParameterVector("x", n_features), ParameterVector("s", n_uploads * n_qubits)
    angles = ParameterVector("w", (2 * n_rounds + 1) * n_qubits)
    circuit = QuantumCircuit(n_qubits)
    for round_index in range(n_rounds):
        for qubit in range(n_qubits):
            index = round_index * n_qubits + qubit
            column = (round_index % rounds_per_layer * n_qubits + qubit) % n_features
            upload = scales[index] * x[column] if round_index < n_uploads else 0
            circuit.ry(upload + angles[2 * index], qubit)
            circuit.rz(angles[2 * index + 1], qubit)
        if entangle:
            for qubit in range(round_index % 2, n_qubits - 1, 2):
                circuit.cz(qubit, qubit + 1)
    for qubit in range(n_qubits):
        circuit.ry(angles[qubit - n_qubits], qubit)
    return circuit, [p.name for p in x], [p.name for p in (*scales, *angles)]
