"""MindQuantum's fastest routes. `operations` holds the (name, qubits, value) that follow an RY of each input."""

from mindquantum.core import Circuit, Hamiltonian, QubitOperator, gates
from mindquantum.simulator import Simulator

_ROTATIONS = {"rx": gates.RX, "ry": gates.RY, "rz": gates.RZ, "rzz": gates.Rzz}


def _build_circuit(operations, n_qubits, is_trainable):
    encoder = Circuit([gates.RY(f"x{qubit}").on(qubit) for qubit in range(n_qubits)])
    ansatz = Circuit()
    for index, (name, qubits, value) in enumerate(operations):
        if name in _ROTATIONS:
            ansatz += _ROTATIONS[name](f"w{index}" if is_trainable else value).on(list(qubits))
        elif name in ("cx", "cz"):
            ansatz += (gates.X if name == "cx" else gates.Z).on(qubits[1], qubits[0])
        else:
            ansatz += (gates.SWAP if name == "swap" else gates.UnivMathGate("U", value)).on(list(qubits))
    return encoder.no_grad().as_encoder() + ansatz.as_ansatz()


def prepare_states(operations, X):
    """Return a function that gives each row's state."""
    circuit, simulator = _build_circuit(operations, X.shape[1], False), Simulator("mqvector", X.shape[1])

    def simulate_row(row):
        simulator.reset()
        simulator.apply_circuit(circuit, row)
        return simulator.get_qs()

    return lambda: [simulate_row(row) for row in X]


def prepare_gradients(operations, X, weights, thread_count):
    """Return a function that gives each row's sum of Z, and its derivatives by `weights`."""
    n_qubits = X.shape[1]
    observable = Hamiltonian(sum(QubitOperator(f"Z{qubit}") for qubit in range(n_qubits)))
    circuit = _build_circuit(operations, n_qubits, True)
    evaluate = Simulator("mqvector", n_qubits).get_expectation_with_grad(observable, circuit, None, None, thread_count)

    def compute_gradients():
        values, _, derivatives = evaluate(X, weights)
        return values[:, 0].real, derivatives[:, 0].real

    return compute_gradients
