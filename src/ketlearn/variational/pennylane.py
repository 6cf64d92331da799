"""A PennyLane QNode as a Qiskit circuit.

The QNode's function runs once on arrays of symbols, so that each gate's angle comes out as an expression.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from qiskit.circuit import (
    AnnotatedOperation,
    ControlModifier,
    Instruction,
    Parameter,
    ParameterVector,
    QuantumCircuit,
    Qubit,
)
from qiskit.circuit.library import PauliEvolutionGate, StatePreparation, UnitaryGate, get_standard_gate_name_mapping
from qiskit.quantum_info import SparseObservable, SparsePauliOp

from ketlearn.circuits.definitions import decompose_operation
from ketlearn.circuits.loading import RAW_FEATURE_VECTOR
from ketlearn.errors import ResourceError
from ketlearn.extras import import_optional
from ketlearn.variational.symbols import Symbol, SymbolicBranchError

# PennyLane's gates that are Qiskit's, with the same order of wires and angles, and the same global phase.
_STANDARD_GATE_NAMES = {
    **{name: name.lower() for name in ("RX", "RY", "RZ", "S", "T", "SX", "CY", "CZ", "CH", "CRX", "CRY", "CRZ")},
    **{name: name.lower() for name in ("SWAP", "CSWAP", "ISWAP", "CCZ", "U1", "U2", "U3")},
    **{"PauliX": "x", "PauliY": "y", "PauliZ": "z", "Hadamard": "h", "CNOT": "cx", "Toffoli": "ccx"},
    **{"IsingXX": "rxx", "IsingYY": "ryy", "IsingZZ": "rzz", "PhaseShift": "p", "ControlledPhaseShift": "cp"},
}
_NO_OP_NAMES = ("Identity", "Snapshot", "WireCut")
_QISKIT_GATES = get_standard_gate_name_mapping()
_MAX_SIMULATED_WIRES = 22
# PennyLane decomposes the matrix of an observable on up to this many wires. A wider one is converted term by term.
_MAX_DECOMPOSED_WIRES = 6
_MAX_MATRIX_WIRES = 10
_SUPPORTED_FUNCTIONS_HINT = (
    "Use only arithmetic and NumPy's sin, cos, tan, arcsin, arccos, arctan, exp and log on inputs and weights."
)


class ConvertedQNode(NamedTuple):
    """The arguments of the `QuantumModel` that is equivalent to a QNode."""

    circuit: QuantumCircuit
    inputs: list[Parameter]
    weights: list[Parameter]
    observables: list[SparsePauliOp | SparseObservable]


def _make_symbol_array(name: str, shape: tuple[int, ...]) -> Any:
    """Return an object array of `shape`, whose entries are the Symbols name[0], name[1], ... in row-major order."""
    array = np.empty(math.prod(shape), object)
    array[:] = [Symbol(parameter) for parameter in ParameterVector(name, len(array))]
    return array.reshape(shape)


def _convert_angle(value: Any) -> Any:
    """Return the scalar gate argument `value` as a Qiskit expression if it is a Symbol, and otherwise as a float."""
    angle = np.asarray(value).item()
    return angle.expression if isinstance(angle, Symbol) else float(np.real_if_close(angle))


def _is_fixed(operation: Any) -> bool:
    """Return whether the PennyLane `operation` has no symbolic arguments."""
    return all(np.asarray(value).dtype != object for value in operation.data)


def _append_operation(circuit: QuantumCircuit, operation: Any, wire_to_qubit: dict[Any, int]) -> None:
    """Append the gates of the PennyLane `operation` to `circuit`, adding any new wires to `wire_to_qubit`.

    The global phase is included, since it is observable under a control.
    """
    qml, name = import_optional("pennylane", "pennylane"), operation.name
    qubits = [wire_to_qubit.setdefault(wire, len(wire_to_qubit)) for wire in operation.wires]
    circuit.add_bits([Qubit() for _ in range(circuit.num_qubits, len(wire_to_qubit))])
    if name in _NO_OP_NAMES:
        return
    if isinstance(operation, qml.operation.Channel):
        raise ValueError(f"The channel {name} is no gate. Leave it out, and give the backend noise=.")
    if name == "Barrier":
        if not operation.only_visual:
            circuit.barrier(qubits or circuit.qubits)
    elif name in _STANDARD_GATE_NAMES:
        circuit.append(
            _QISKIT_GATES[_STANDARD_GATE_NAMES[name]].base_class(*map(_convert_angle, operation.data)), qubits
        )
    elif name == "GlobalPhase":
        circuit.global_phase -= _convert_angle(operation.data[0])
    elif isinstance(operation, qml.StatePrep) and _is_fixed(operation):
        circuit.append(StatePreparation(np.asarray(operation.state_vector()).ravel(), normalize=True), qubits[::-1])
    elif isinstance(operation, qml.StatePrep):
        amplitudes = list(map(_convert_angle, operation.data[0]))
        circuit.append(Instruction(RAW_FEATURE_VECTOR, len(qubits), 0, amplitudes), qubits[::-1])
    elif isinstance(operation, qml.ops.Controlled) and operation.base.wires and not _is_fixed(operation):
        _append_controlled(circuit, operation, wire_to_qubit)
    elif isinstance(operation, qml.ops.Evolution) and _is_fixed(operation.base) and not _is_fixed(operation):
        generator = _convert_operator(qml, operation.base, {wire: qubit for qubit, wire in enumerate(operation.wires)})
        circuit.compose(
            decompose_operation(PauliEvolutionGate(generator, _convert_angle(operation.param))), qubits, inplace=True
        )
    elif operation.has_decomposition and name != "QubitUnitary":
        for part in operation.decomposition():
            _append_operation(circuit, part, wire_to_qubit)
    elif operation.has_matrix and _is_fixed(operation):
        circuit.append(UnitaryGate(np.asarray(operation.matrix(), complex)), qubits[::-1])
    else:
        raise ValueError(f"The operation {name} has no decomposition into gates.")


def _append_controlled(circuit: QuantumCircuit, operation: Any, wire_to_qubit: dict[Any, int]) -> None:
    """Append the controlled, symbolic `operation` to `circuit`, using Qiskit's decomposition.

    PennyLane would select a decomposition from the gate's matrix, which symbolic angles do not have.
    """
    target, targets = QuantumCircuit(), {wire: qubit for qubit, wire in enumerate(operation.base.wires)}
    _append_operation(target, operation.base, targets)
    state = sum(bool(value) << bit for bit, value in enumerate(operation.control_values))
    controlled = AnnotatedOperation(target.to_instruction(), ControlModifier(len(operation.control_wires), state))
    qubits = [wire_to_qubit[wire] for wire in [*operation.control_wires, *targets]]
    circuit.compose(decompose_operation(controlled), qubits, inplace=True)


def _convert_measurement(qml: Any, measurement: Any, wire_to_qubit: dict[Any, int]) -> SparsePauliOp | SparseObservable:
    """Return the observable of the PennyLane `measurement` as a Qiskit operator on the qubits of `wire_to_qubit`.

    `qml` is the PennyLane module. Raise ValueError unless `measurement` is the expectation value of an operator
    that depends on neither the inputs nor the weights.
    """
    if not isinstance(measurement, qml.measurements.ExpectationMP) or measurement.obs is None:
        raise ValueError(
            f"The QNode must return expectation values, not {measurement}. For probabilities, return any expval, and "
            'use QuantumLayer(model, output="probabilities").'
        )
    if not _is_fixed(operator := measurement.obs):
        raise ValueError(f"The observable {operator.name} depends on the inputs or weights. Only gates may.")
    if operator.pauli_rep is None and len(operator.wires) > _MAX_DECOMPOSED_WIRES:
        return _convert_wide_observable(qml, operator, wire_to_qubit)
    return _convert_operator(qml, operator, wire_to_qubit)


def _convert_wide_observable(qml: Any, operator: Any, wire_to_qubit: dict[Any, int]) -> SparseObservable:
    """Return the many-wire PennyLane `operator` as a `SparseObservable` on the qubits of `wire_to_qubit`.

    Sums, products and projectors are converted by their structure, without the matrix of the whole operator. Raise
    ResourceError for any other non-Pauli operand on more than `_MAX_MATRIX_WIRES` wires.
    """
    qubits = [wire_to_qubit[wire] for wire in operator.wires]
    if isinstance(operator, qml.ops.Sum | qml.ops.Prod):
        operands = [_convert_wide_observable(qml, operand, wire_to_qubit) for operand in operator.operands]
        combine = SparseObservable.__add__ if isinstance(operator, qml.ops.Sum) else SparseObservable.compose
        return reduce(combine, operands[::-1])  # a.compose(b) is the product b @ a.
    if isinstance(operator, qml.ops.SProd):
        return _convert_wide_observable(qml, operator.base, wire_to_qubit) * complex(operator.scalar)
    if isinstance(operator, qml.Projector) and len(operator.data[0]) == len(qubits):
        letters = "".join(str(int(bit)) for bit in operator.data[0])
        return SparseObservable.from_sparse_list([(letters, qubits, 1)], len(wire_to_qubit))
    if operator.pauli_rep is not None:
        return SparseObservable(_convert_operator(qml, operator, wire_to_qubit))
    if len(qubits) > _MAX_MATRIX_WIRES:
        raise ResourceError(
            f"The observable {operator.name} is a matrix on {len(qubits)} wires, and the limit is {_MAX_MATRIX_WIRES}. "
            "Write it as sums and products of smaller observables, or of projectors onto basis states."
        )
    terms = SparsePauliOp.from_operator(qml.matrix(operator), atol=1e-14, rtol=0)
    return SparseObservable(terms).apply_layout(qubits[::-1], len(wire_to_qubit))


def _convert_operator(qml: Any, operator: Any, wire_to_qubit: dict[Any, int]) -> SparsePauliOp:
    """Return the PennyLane `operator` as a Pauli sum on the qubits of `wire_to_qubit`."""
    sentence = operator.pauli_rep
    if sentence is None:
        sentence = qml.pauli_decompose(qml.matrix(operator), wire_order=operator.wires, pauli=True)
    terms = [
        ("".join(pauli_word.values()), [wire_to_qubit[wire] for wire in pauli_word], complex(c))
        for pauli_word, c in sentence.items()
    ]
    return SparsePauliOp.from_sparse_list(terms, len(wire_to_qubit))


@contextmanager
def _translate_tracing_errors() -> Iterator[None]:
    """Re-raise errors from running a QNode on symbols as a ValueError that says what is supported."""
    try:
        yield
    except SymbolicBranchError as error:
        raise ValueError(
            f"The QNode cannot be converted with symbols for its numbers: {error}. It must apply the same gates to "
            "every row. For a gate that depends on a bit x, use a rotation such as qml.RX(np.pi * x, wire)."
        ) from error
    except (TypeError, AttributeError, ImportError, RuntimeError) as error:
        raise ValueError(
            f"The QNode cannot be read with symbols for its numbers: {error}. {_SUPPORTED_FUNCTIONS_HINT}"
        ) from error


def _allow_symbolic_amplitudes(qml: Any) -> Any:
    """Return a context manager that patches `qml.StatePrep` to accept symbolic amplitudes.

    `qml` is the PennyLane module. Symbolic amplitudes are padded but not normalised; they are normalised later,
    when their numeric values are loaded.
    """
    original_preprocess = qml.StatePrep._preprocess

    def preprocess_state(state: Any, wires: Any, pad_with: Any, **options: Any) -> Any:
        if np.asarray(state).dtype != object:
            return original_preprocess(state, wires, pad_with, **options)
        padding_count = 0 if pad_with is None else 2 ** len(qml.wires.Wires(wires)) - len(state)
        return original_preprocess(
            np.array([*state, *[pad_with] * padding_count]), wires, None, normalize=False, validate_norm=False
        )

    return patch.object(qml.StatePrep, "_preprocess", staticmethod(preprocess_state))


def _trace_qnode(
    qml: Any, qnode: Any, n_inputs: int, weight_shape: tuple[int, ...]
) -> tuple[Any, list[Parameter], list[Parameter]]:
    """Run the function of `qnode` on symbolic inputs and weights.

    Return the PennyLane tape (its recorded operations and measurements), and the lists of Qiskit parameters that
    stand for the inputs and for the weights.
    """
    arrays = _make_symbol_array("inputs", (n_inputs,)), _make_symbol_array("weights", weight_shape)
    inputs, weights = ([symbol.expression for symbol in array.flat] for array in arrays)
    with _translate_tracing_errors(), _allow_symbolic_amplitudes(qml):
        return qml.tape.make_qscript(qnode.func)(*arrays), inputs, weights


def convert_qnode(qnode: Any, n_inputs: int, weight_shape: tuple[int, ...]) -> ConvertedQNode:
    """Convert `qnode(inputs, weights)` to a circuit, for `n_inputs` inputs and weights of shape `weight_shape`.

    Wires 0, 1, ... become the qubits with those indices. Other wire labels are numbered in order.
    """
    qml = import_optional("pennylane", "pennylane")
    if not isinstance(qnode, qml.QNode):
        raise ValueError(f"qnode must be a PennyLane QNode, not {qnode!r}.")
    # PennyLane's own arithmetic finds a number's library through autoray, and NumPy's functions serve symbols.
    import_optional("autoray", "pennylane").register_backend(Symbol, "numpy")
    tape, inputs, weights = _trace_qnode(qml, qnode, n_inputs, weight_shape)
    wires = list(qnode.device.wires or tape.wires)
    if all(isinstance(wire, int | np.integer) and wire >= 0 for wire in wires):
        wires = list(range(max(wires, default=0) + 1))
    wire_to_qubit = {wire: qubit for qubit, wire in enumerate(wires)}
    circuit = QuantumCircuit(len(wires))
    with qml.QueuingManager.stop_recording(), _translate_tracing_errors():
        for operation in tape.operations:
            _append_operation(circuit, operation, wire_to_qubit)
        observables = [_convert_measurement(qml, measurement, wire_to_qubit) for measurement in tape.measurements]
    # A model knows only the parameters of its circuit. A global phase keeps the unused ones, and adds no gate.
    circuit.global_phase = 0
    circuit.global_phase = sum({*inputs, *weights}.difference(circuit.parameters), 0.0)
    return ConvertedQNode(circuit, inputs, weights, observables)


def _describe_tape(qml: Any, tape: Any, values: dict[Parameter, float]) -> tuple[list[Any], Any]:
    """Return a comparable description of the PennyLane `tape`, which records operations and measurements.

    The results are the (name, wires) of each operation and observable, and one flat array of all their numeric
    arguments, with symbols replaced by their entries in `values`.
    """
    structure, arrays = [], [np.empty(0)]
    for item in [*tape.operations, *(measurement.obs for measurement in tape.measurements)]:
        structure.append((item.name, item.wires))
        for data in item.data:
            array = np.ravel(data)
            if array.dtype == object:
                array = np.array([x.expression.bind_all(values) if isinstance(x, Symbol) else x for x in array])
            arrays.append(array / np.linalg.norm(array) if isinstance(item, qml.StatePrep) else array)
    return structure, np.concatenate(arrays)


def _check_tape(qml: Any, qnode: Any, row: Any, weights: Any) -> None:
    """Raise ValueError unless tracing `qnode` on symbols gives the gates that it runs on `row` and `weights`.

    No state is simulated, so this works for any number of qubits. Non-finite gate arguments skip the check.
    """
    with np.errstate(all="ignore"):
        tapes, _ = qml.workflow.construct_batch(qnode, level="user")(row, weights)
    expected_structure, expected_data = _describe_tape(qml, tapes[0], {})
    if not np.isfinite(expected_data).all():
        return
    tape, input_parameters, weight_parameters = _trace_qnode(qml, qnode, len(row), weights.shape)
    values = dict(zip([*input_parameters, *weight_parameters], [*row.tolist(), *weights.ravel().tolist()], strict=True))
    structure, data = _describe_tape(qml, tape, values)
    is_same_shape = len(tapes) == 1 and structure == expected_structure and data.shape == expected_data.shape
    if not (is_same_shape and np.allclose(data, expected_data, rtol=1e-6, atol=1e-6)):
        raise ValueError(
            "On a trial row PennyLane builds other gates than were converted. The QNode must build the same gates at "
            "each call and, at this width, have no transform that changes them."
        )


def check_conversion(qnode: Any, model: Any, n_inputs: int, weight_shape: tuple[int, ...]) -> None:
    """Raise ValueError unless the converted `model` matches the PennyLane `qnode` on random inputs and weights.

    The QNode's transforms are applied. The check compares exact expectation values or, if the circuit has too
    many qubits to simulate, the gates and their arguments.
    """
    qml, rng = import_optional("pennylane", "pennylane"), np.random.default_rng(0)
    # PennyLane builds the matrix of most observables that are not Pauli sums.
    has_wide_observable = any(isinstance(observable, SparseObservable) for observable in model.observables)
    is_wide = model.circuit.num_qubits > (_MAX_MATRIX_WIRES if has_wide_observable else _MAX_SIMULATED_WIRES)
    exact_qnode = qml.set_shots(
        qnode.update(device=qml.device("default.qubit"), diff_method=None, interface=None), None
    )
    # Positive numbers suit every function's domain. Negative ones may take another branch of the user's code.
    for sign in (1, -1):
        row, weights = sign * rng.uniform(0.1, 0.9, n_inputs), sign * rng.uniform(0.1, 0.9, weight_shape)
        if RAW_FEATURE_VECTOR in model.circuit.count_ops():  # The QNode may expect rows of norm 1.
            row /= np.linalg.norm(row)
        if is_wide:
            _check_tape(qml, exact_qnode, row, np.asarray(weights))
            continue
        with np.errstate(all="ignore"):
            expected = np.array(exact_qnode(row, np.asarray(weights)), float).ravel()
        if not np.isfinite(expected).all():
            continue
        actual = model(row[None], np.ravel(weights))[0]
        if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-6, atol=1e-6):
            raise ValueError(
                f"On a trial row the converted circuit gives {actual}, but PennyLane gives {expected}. The QNode must "
                "build the same gates at each call, with no transform that changes its values."
            )
