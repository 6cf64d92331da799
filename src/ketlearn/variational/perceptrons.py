"""The two-input models of the teacher-student study. Each reads Z on an ancilla that a Toffoli gate sets."""

from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from ketlearn.validation import check_choice, check_count
from ketlearn.variational.model import QuantumModel


class _PerceptronBuilder:
    """Builds a two-input circuit of perceptrons, creating a weight for each rotation."""

    def __init__(self, n_qubits: int, variant: str) -> None:
        self._is_figure_variant = check_choice("variant", variant, ("code", "figure")) == "figure"
        self.circuit, self._inputs = QuantumCircuit(n_qubits), ParameterVector("x", 2)
        self._weights: list[Parameter] = []

    def encode_inputs(self, *qubits: int) -> None:
        """Append RX(x1) and RX(x2) on the two `qubits`."""
        for x, qubit in zip(self._inputs, qubits, strict=True):
            self.circuit.rx(x, qubit)

    def _add_rotations(self, *qubits: int) -> None:
        """Append a general rotation RZ RY RZ, with three new weights, on each of `qubits`."""
        for qubit in qubits:
            for gate in (self.circuit.rz, self.circuit.ry, self.circuit.rz):
                self._weights.append(Parameter(f"w{len(self._weights)}"))
                gate(self._weights[-1], qubit)

    def add_perceptron(self, first: int, second: int, ancilla: int, layers: int = 2, reupload: bool = False) -> None:
        """Append `layers` trainable layers on the qubits `first` and `second`, then a Toffoli gate onto `ancilla`.

        If `reupload` is true, the inputs are encoded again before each layer after the first.
        """
        for layer in range(layers):
            if layer and reupload:
                self.encode_inputs(first, second)
            self._add_rotations(first, second)
            if not self._is_figure_variant:
                self.circuit.cx(first, second)
            elif layer < layers - 1:
                self.circuit.cz(first, second)
        self.circuit.ccx(first, second, ancilla)

    def build_model(self) -> QuantumModel:
        """Return the circuit as a model that measures Z on its last qubit."""
        output = SparsePauliOp("Z" + "I" * (self.circuit.num_qubits - 1))
        return QuantumModel(self.circuit, list(self._inputs), self._weights, [output])


def _build_single_perceptron(layers: int, variant: str, reupload: bool) -> QuantumModel:
    """Return a quantum perceptron with two input qubits, one output ancilla and `layers` trainable layers.

    If `reupload` is true, the inputs are encoded before every layer. `variant` selects the entangling gates:
    "code" has CX in every layer, and "figure" has CZ between layers.
    """
    builder = _PerceptronBuilder(3, variant)
    builder.encode_inputs(0, 1)
    builder.add_perceptron(0, 1, 2, check_count("layers", layers), reupload)
    return builder.build_model()


def perceptron(layers: int = 2, variant: str = "code") -> QuantumModel:
    """Build the quantum perceptron of Gratsea and Huembeli (2021).

    It encodes two inputs once, as RX(x1) and RX(x2), and then has layers of general rotations and an entangling gate.

    Parameters
    ----------
    layers : int, default=2
        The number of layers of weights.
    variant : {"code", "figure"}, default="code"
        The authors' code ends each layer with CX. Their figure draws CZ, and none after the last layer.

    Returns
    -------
    QuantumModel
        A model of two inputs and one output, on three qubits.

    Examples
    --------
    >>> perceptron()([[0.5, -1.0]], [0.3 * k for k in range(1, 13)]).round(6)
    array([[0.609583]])
    """
    return _build_single_perceptron(layers, variant, reupload=False)


def reuploading_model(layers: int = 2, variant: str = "code") -> QuantumModel:
    """Build the two-input quantum perceptron with its inputs encoded again before every layer (data re-uploading).

    Parameters
    ----------
    layers : int, default=2
        The number of layers of weights.
    variant : {"code", "figure"}, default="code"
        The authors' code ends each layer with CX. Their figure draws CZ, and none after the last layer.

    Returns
    -------
    QuantumModel
        A model of two inputs and one output, on three qubits.
    """
    return _build_single_perceptron(layers, variant, reupload=True)


def dissipative_network(depth: int = 2, copies: int = 1, variant: str = "code") -> QuantumModel:
    """Build a network of quantum perceptrons, in which each layer's output ancillas are the next layer's inputs.

    Each hidden layer has two perceptrons, and the output layer has one.

    Parameters
    ----------
    depth : int, default=2
        The layers of perceptrons, at least 2.
    copies : {1, 2}, default=1
        With 1, the first two perceptrons share one encoded pair of qubits. With 2, each has its own. Only more copies
        of the data add frequencies to the output.
    variant : {"code", "figure"}, default="code"
        The authors' code ends each layer with CX. Their figure draws CZ, and none after the last layer.

    Returns
    -------
    QuantumModel
        A model of two inputs and one output, on 2 * (copies + depth) - 1 qubits.

    Examples
    --------
    >>> network = dissipative_network(depth=2, copies=2)
    >>> network.circuit.num_qubits, network.n_weights
    (7, 36)
    """
    if check_count("copies", copies) > 2:
        raise ValueError(f"copies must be 1 or 2, not {copies}.")
    builder = _PerceptronBuilder(2 * (copies + check_count("depth", depth, 2)) - 1, variant)
    pairs = [(0, 1), (2 * copies - 2, 2 * copies - 1)]
    for pair in pairs[:copies]:
        builder.encode_inputs(*pair)
    for ancilla in range(2 * copies, builder.circuit.num_qubits - 1, 2):
        builder.add_perceptron(*pairs[0], ancilla)
        builder.add_perceptron(*pairs[1], ancilla + 1)
        pairs = [(ancilla, ancilla + 1)] * 2
    builder.add_perceptron(*pairs[0], builder.circuit.num_qubits - 1)
    return builder.build_model()
