"""Random circuits, and reference values built from Qiskit alone."""

import numpy as np
from qiskit.circuit import (
    AnnotatedOperation,
    ControlModifier,
    Gate,
    InverseModifier,
    Parameter,
    ParameterExpression,
    PowerModifier,
    QuantumCircuit,
    library,
)
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.quantum_info import Pauli, SparsePauliOp, Statevector, partial_trace, random_hermitian, random_unitary

from ketlearn.feature_maps import CircuitMap

STANDARD_GATES = [
    gate
    for name, gate in get_standard_gate_name_mapping().items()
    if name not in ("measure", "reset", "delay", "global_phase")
]
PAULI_ROTATIONS = {"rx": "X", "ry": "Y", "rz": "Z", "rxx": "XX", "ryy": "YY", "rzz": "ZZ", "rzx": "XZ"}


def make_random_angle(rng, parameters):
    a, b = (parameters[k] for k in rng.integers(len(parameters), size=2))
    forms = [a, a, 2.5 * a - 1, a * b, (np.pi - a) * (np.pi - b), a.sin() + b / 3, abs(a - 0.2), rng.normal()]
    return forms[rng.integers(len(forms))]


def make_random_map(seed, n_qubits, n_gates, n_inputs=3, n_weights=0, names=None):
    """Return a random CircuitMap of standard gates. Every parameter is used, most of them more than once."""
    rng = np.random.default_rng(seed)
    inputs = [Parameter(f"x{k}") for k in range(n_inputs)]
    weights = [Parameter(f"a{k}") for k in range(n_weights)]
    pool = [g for g in STANDARD_GATES if g.num_qubits <= n_qubits and (names is None or g.name in names)]
    circuit = QuantumCircuit(n_qubits)
    for parameter in inputs + weights:
        circuit.ry(parameter, rng.integers(n_qubits))
    for _ in range(n_gates):
        gate = pool[rng.integers(len(pool))]
        angles = [make_random_angle(rng, inputs + weights) for _ in gate.params]
        circuit.append(gate.base_class(*angles), rng.permutation(n_qubits)[: gate.num_qubits].tolist())
    return CircuitMap(circuit, inputs, {weight: rng.uniform(-3, 3) for weight in weights})


def bind_parameters(feature_map, row):
    return {
        **dict(zip(feature_map.inputs, feature_map.scale * np.asarray(row), strict=True)),
        **(feature_map.weights or {}),
    }


def compute_statevectors(feature_map, X):
    return [Statevector(feature_map.circuit.assign_parameters(bind_parameters(feature_map, row))) for row in X]


def compute_fidelity_kernel(feature_map, X, Y):
    left, right = (np.array([state.data for state in compute_statevectors(feature_map, rows)]) for rows in (X, Y))
    return np.abs(left.conj() @ right.T) ** 2


def compute_projected_kernel(feature_map, X, Y, gamma):
    def compute_reduced_states(rows):
        qubits = range(feature_map.circuit.num_qubits)
        others = [[k for k in qubits if k != qubit] for qubit in qubits]
        return np.array(
            [[partial_trace(s, traced).data for traced in others] for s in compute_statevectors(feature_map, rows)]
        )

    return np.exp(
        -gamma * (np.abs(compute_reduced_states(X)[:, None] - compute_reduced_states(Y)[None]) ** 2).sum(axis=(2, 3, 4))
    )


def compute_fisher_features(feature_map, X, centered=False):
    """Return features of shape (n_rows, n_weights, 2**n_qubits). All weights must be in Pauli rotations."""
    circuit = feature_map.circuit
    features = np.zeros((len(X), len(feature_map.weights), 2**circuit.num_qubits), complex)
    for r, row in enumerate(X):
        values = bind_parameters(feature_map, row)
        before = circuit.copy_empty_like()
        for symbolic, bound in zip(circuit.data, circuit.assign_parameters(values).data, strict=True):
            angle = symbolic.params[0] if symbolic.params else None
            for w, weight in enumerate(feature_map.weights):
                if isinstance(angle, ParameterExpression) and weight in angle.parameters:
                    qubits = [circuit.find_bit(qubit).index for qubit in symbolic.qubits]
                    state = Statevector(before).evolve(Pauli(PAULI_ROTATIONS[symbolic.name]), qubits)
                    features[r, w] += _differentiate_angle(angle, weight, values) * state.evolve(before.inverse()).data
            before.append(bound)
    if centered:
        features[:, :, 0] = 0
    return features


def _differentiate_angle(angle, weight, values):
    derivative = angle.gradient(weight)
    return derivative.bind_all(values) if isinstance(derivative, ParameterExpression) else derivative


def compute_fisher_kernel(feature_map, X, Y, metric=None, centered=False):
    metric = np.eye(len(feature_map.weights)) / len(feature_map.weights) if metric is None else metric
    left, right = compute_fisher_features(feature_map, X, centered), compute_fisher_features(feature_map, Y, centered)
    return np.einsum("aid,ij,bjd->ab", left.conj(), metric, right, optimize=True).real


def make_random_evolution(rng, n_qubits, time):
    labels = ["".join(rng.choice(list("IXYZ"), n_qubits)) for _ in range(rng.integers(1, 4))]
    return library.PauliEvolutionGate(SparsePauliOp(labels, rng.normal(size=len(labels))), time)


def _make_random_base_gate(rng, n_qubits, parameters, depth):
    def draw_angle():
        return make_random_angle(rng, parameters) if parameters else rng.normal(0, 3)

    width, category = int(rng.integers(1, n_qubits + 1)), rng.integers(8 if depth else 6)
    if category == 0:
        pool = [gate for gate in STANDARD_GATES if gate.num_qubits <= n_qubits]
        gate = pool[rng.integers(len(pool))]
        return gate.base_class(*[draw_angle() for _ in gate.params])
    if category == 1:
        return make_random_evolution(rng, width, draw_angle())
    if category == 2:
        return library.HamiltonianGate(random_hermitian(2**width, seed=rng), draw_angle())
    if category == 3:
        return library.RVGate(*[draw_angle() if rng.integers(4) else 0.0 for _ in range(3)])
    if category == 4:
        return library.UnitaryGate(random_unitary(2**width, seed=rng))
    if category == 5:
        return [
            library.PermutationGate(rng.permutation(width).tolist()),
            library.QFTGate(width),
            library.DiagonalGate(np.exp(1j * rng.normal(size=2**width)).tolist()),
            library.UCRYGate(rng.normal(size=2 ** (width - 1)).tolist()),
        ][rng.integers(4)]
    inner = QuantumCircuit(
        width, name=str(rng.choice(["h", "permutation", "mcx", "id", "own"])), global_phase=draw_angle()
    )
    for _ in range(2):
        part = make_random_operation(rng, width, parameters, depth - 1)
        inner.append(part, rng.permutation(width)[: part.num_qubits].tolist())
    gate = Gate(inner.name, width, list(inner.parameters))
    gate.definition = inner
    return gate


def make_random_operation(rng, n_qubits, parameters, depth=2):
    """Return a library, evolution or composite gate, with up to three control, inverse and power modifiers."""
    n_controls = int(rng.integers(min(n_qubits, 3)))
    modifiers = [ControlModifier(1, int(rng.integers(2))) for _ in range(n_controls)]
    modifiers += [
        [InverseModifier(), PowerModifier(2), PowerModifier(-2)][k] for k in rng.integers(3, size=rng.integers(2))
    ]
    if rng.integers(5):
        base = _make_random_base_gate(rng, n_qubits - n_controls, parameters, depth)
    else:  # A root has a formula in its parameters only if the gate is one evolution.
        modifiers.append(PowerModifier(rng.uniform(-2, 2)))
        base = _make_random_base_gate(rng, n_qubits - n_controls, [], depth)
        if parameters and rng.integers(2):
            time = make_random_angle(rng, parameters)
            base = make_random_evolution(rng, base.num_qubits, time) if rng.integers(2) else library.PhaseGate(time)
    return AnnotatedOperation(base, [modifiers[k] for k in rng.permutation(len(modifiers))]) if modifiers else base


def make_random_composite_map(seed, n_qubits, n_operations):
    """Return a CircuitMap of `n_operations` random operations, with two inputs and one weight."""
    rng, parameters = np.random.default_rng(seed), [Parameter(name) for name in ("x0", "x1", "a")]
    circuit = QuantumCircuit(n_qubits)
    for qubit in range(n_qubits):
        circuit.u(parameters[0] + qubit, parameters[1], parameters[2], qubit)
    for _ in range(n_operations):
        operation = make_random_operation(rng, n_qubits, parameters)
        circuit.append(operation, rng.permutation(n_qubits)[: operation.num_qubits].tolist())
    return CircuitMap(circuit, parameters[:2], {parameters[2]: rng.uniform(-3, 3)})
