"""Lower a Qiskit circuit to a Program."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
from qiskit.circuit import Barrier, Delay, Parameter, ParameterExpression, QuantumCircuit, Reset
from qiskit.circuit import Gate as QiskitGate
from qiskit.circuit.library import PauliEvolutionGate, StatePreparation, get_standard_gate_name_mapping
from qiskit.quantum_info import Pauli
from qiskit.synthesis import OneQubitEulerDecomposer
from qiskit.utils import apply_prefix

from ketlearn.circuits.angles import Angle
from ketlearn.circuits.definitions import decompose_operation, get_constant_matrix
from ketlearn.circuits.evolution import (
    ATOMIC_GATE_LABEL,
    MAX_DENSE_EVOLUTION_QUBITS,
    get_evolution_operator,
    has_commuting_terms,
)
from ketlearn.circuits.generators import EvolutionInstruction, as_terms
from ketlearn.circuits.loading import is_raw_feature_vector, iter_preparation_levels, iter_symbolic_preparation_angles
from ketlearn.circuits.program import (
    ANY_AXIS,
    STANDARD_ANGLES,
    Duration,
    Gate,
    Generator,
    Preparation,
    Program,
    SourceInstruction,
)

_ROTATIONS = {
    "rx": "X",
    "ry": "Y",
    "rz": "Z",
    "p": "Z",
    "u1": "Z",
    "rxx": "XX",
    "ryy": "YY",
    "rzz": "ZZ",
    "rzx": "ZX",
}
_FIXED_ROTATIONS = {
    "x": ("X", math.pi),
    "y": ("Y", math.pi),
    "z": ("Z", math.pi),
    "s": ("Z", math.pi / 2),
    "sdg": ("Z", -math.pi / 2),
    "t": ("Z", math.pi / 4),
    "tdg": ("Z", -math.pi / 4),
    "sx": ("X", math.pi / 2),
    "sxdg": ("X", -math.pi / 2),
}
_NATIVE_AXES = {"h": ANY_AXIS, "cx": "ZX", "cz": "ZZ"}
READ_LABEL = "read"
"""A barrier with this label reads a reservoir's observables within a step, in addition to the read at its end."""
# Noise models and devices match these instructions by name, so a user's gate with one of these names is renamed.
_RESERVED_NAMES = {
    **{name: operation.base_class for name, operation in get_standard_gate_name_mapping().items()},
    **dict.fromkeys(("barrier", "kraus", "quantum_channel", READ_LABEL), Barrier),
}


def sort_parameters_naturally(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Return `parameters` sorted by name, with runs of digits compared as integers: x2 before x10."""

    def get_sort_key(parameter: Parameter) -> list[Any]:
        return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", parameter.name))]

    return sorted(parameters, key=get_sort_key)


def lower_circuit(circuit: QuantumCircuit, inputs: Sequence[str], weights: Sequence[str] = ()) -> Program:
    """Compile the unitary Qiskit `circuit` to a Program, the gate list that backends run. `inputs` and `weights` are
    parameter names, in order.
    """
    return Lowering(circuit, inputs, weights).build_program()


@lru_cache(maxsize=8)
def _make_variables(count: int) -> list[Parameter]:
    """Return `count` parameters named v0, v1 and so on.

    Qiskit orders the terms of a sum by UUID, so the UUIDs are fixed to make an angle's text the same in every process.
    """
    return [Parameter(f"v{k}", uuid=UUID(int=k)) for k in range(count)]


@lru_cache(maxsize=256)
def _get_pauli_entries(n_qubits: int, qubit: int, axis: str) -> tuple[Any, Any]:
    """Return the column index and the value of the one nonzero entry in each row of the Pauli `axis` on `qubit`."""
    pauli = Pauli("I" * (n_qubits - 1 - qubit) + axis + "I" * qubit).to_matrix(sparse=True)
    return pauli.indices, pauli.data


def _find_commuting_axes(unitary: Any, n_qubits: int) -> str:
    """Return, for each qubit, a Pauli axis that the matrix `unitary` commutes with, or `ANY_AXIS` if there is none."""

    def is_commuting(qubit: int, axis: str, rows: slice) -> bool:
        columns, entries = _get_pauli_entries(n_qubits, qubit, axis)
        commutator = entries[rows, None] * unitary[columns[rows]] - unitary[rows][:, columns] * entries.conj()
        return bool(np.abs(commutator).max() < 1e-15)

    def find_axis(qubit: int) -> str:
        # Testing the first row alone rejects most matrices cheaply.
        return next(
            (axis for axis in "ZXY" if is_commuting(qubit, axis, slice(1)) and is_commuting(qubit, axis, slice(None))),
            ANY_AXIS,
        )

    return "".join(map(find_axis, range(n_qubits)))


class Lowering:
    """One pass that converts a Qiskit circuit to a Program, the gate list that backends run. Subclasses override
    `add_non_unitary` to accept channels.
    """

    max_decomposed_qubits = MAX_DENSE_EVOLUTION_QUBITS
    """An evolution on more qubits whose terms do not commute becomes one "evolution" gate, and is not decomposed."""

    def __init__(self, circuit: QuantumCircuit, inputs: Sequence[str], weights: Sequence[str] = ()) -> None:
        if circuit.num_qubits == 0:
            raise ValueError("The circuit has no qubits.")
        self._n_inputs, self._n_weights = len(inputs), len(weights)
        self._variables = _make_variables(len(inputs) + len(weights))
        variables_by_name = dict(zip((*inputs, *weights), self._variables, strict=True))
        if unbound := [p.name for p in circuit.parameters if p.name not in variables_by_name]:
            raise ValueError(f"The circuit's parameters {unbound} are neither inputs nor weights.")
        self._circuit = _rename_parameters(circuit, [variables_by_name[p.name] for p in circuit.parameters])
        self.gates: list[Gate] = []
        self._angles = {str(angle): (slot, (angle,)) for slot, angle in enumerate(STANDARD_ANGLES)}
        self._expressions_by_slot: dict[int, ParameterExpression] = {}
        self._unitaries: dict[bytes, tuple[int, str]] = {}

    def build_program(self) -> Program:
        """Compile the Qiskit circuit to a Program, the gate list that backends run. Call this method only once."""
        n_qubits = self._circuit.num_qubits
        sources = self._add_circuit(self._circuit, tuple(range(n_qubits)), is_outermost=True)
        sizes = (n_qubits, self._n_inputs, self._n_weights)
        expressions = tuple(angle for _, (angle,) in self._angles.values())
        program = Program(*sizes, tuple(self.gates), expressions, tuple(self._unitaries), sources)
        self._check_against_qiskit(program)
        return program

    def is_read_marker(self, instruction: Any) -> bool:
        """Return whether `instruction`, at the top level of the circuit, marks a point at which the observables'
        expectation values are recorded.
        """
        return False

    def _add_circuit(
        self, circuit: QuantumCircuit, qubits: tuple[int, ...], is_outermost: bool = False
    ) -> tuple[SourceInstruction, ...]:
        """Append the gates of `circuit`, acting on `qubits`, and return a `SourceInstruction` for each instruction."""
        qubit_map, sources = dict(zip(circuit.qubits, qubits, strict=True)), []
        for instruction in circuit.data:
            targets = tuple([qubit_map[qubit] for qubit in instruction.qubits])
            name = instruction.name
            parts: tuple[SourceInstruction, ...] = ()
            if instruction.is_standard_gate():
                self._add_standard_gate(instruction, targets)
            else:
                parts = self._add_operation(instruction.operation, targets)
                name = (
                    READ_LABEL
                    if is_outermost and self.is_read_marker(instruction)
                    else _get_source_name(instruction.operation)
                )
            duration = _read_duration(instruction.operation) if name == "delay" else None
            sources.append(SourceInstruction(name, targets, len(self.gates), parts, duration))
        return tuple(sources)

    def _add_standard_gate(self, instruction: Any, qubits: tuple[int, ...]) -> None:
        """Append the gates for `instruction`, one of Qiskit's standard gates, acting on `qubits`."""
        name = instruction.name
        if name in _NATIVE_AXES:
            self.gates.append(Gate(name, qubits, _NATIVE_AXES[name]))
        elif name in _ROTATIONS:
            self._add_rotation(qubits, _ROTATIONS[name], instruction.params[0])
        elif name in _FIXED_ROTATIONS:
            self._add_rotation(qubits, *_FIXED_ROTATIONS[name])
        elif name in ("u", "u3"):
            self._add_euler_rotations(qubits, *instruction.params)
        elif name != "id":
            self._add_operation(instruction.operation, qubits)

    def _add_operation(self, operation: Any, qubits: tuple[int, ...]) -> tuple[SourceInstruction, ...]:
        """Append the gates for `operation` on `qubits`, and return a `SourceInstruction` for each inner instruction if
        `operation` is composite.
        """
        if isinstance(operation, Barrier | Delay) or not qubits:
            return ()
        if generator := self._get_undecomposed_generator(operation):
            slot, angles = self._register_angle(qubits, operation.params[0])
            self.gates.append(
                Gate("evolution", qubits, ANY_AXIS * len(qubits), slot, angles=angles, generator=generator)
            )
        elif is_raw_feature_vector(operation) and operation.is_parameterized():
            self._add_state_preparation(operation.params, qubits)
        elif (matrix := get_constant_matrix(operation)) is not None:
            self._add_matrix(matrix, qubits)
        elif (decomposition := decompose_operation(operation)) is not None:
            start = len(self.gates)
            parts = self._add_circuit(decomposition, qubits)
            self._annotate_preparation(operation, qubits, start)
            return () if ATOMIC_GATE_LABEL in (decomposition.name, getattr(operation, "label", None)) else parts
        else:
            self.add_non_unitary(operation, qubits)
        return ()

    def _annotate_preparation(self, operation: Any, qubits: tuple[int, ...], start: int) -> None:
        """If `operation` on `qubits` prepares given amplitudes, record the amplitudes in the gates from index `start`
        on.
        """
        if type(operation) is not StatePreparation or len(operation.params) != 2 ** len(qubits):
            return
        amplitudes, is_inverse = np.array(operation.params, complex).tobytes(), operation.name.endswith("_dg")
        self.gates[start:] = [
            gate._replace(preparation=Preparation(start, amplitudes, is_inverse, tuple(map(qubits.index, gate.qubits))))
            for gate in self.gates[start:]
        ]

    def _get_undecomposed_generator(self, operation: Any) -> Generator | None:
        """Return the generator of `operation` if it must become one "evolution" gate, else None."""
        if isinstance(operation, PauliEvolutionGate) and operation.num_qubits > self.max_decomposed_qubits:
            operator = get_evolution_operator(operation)
            return None if has_commuting_terms(operator) else Generator(as_terms(operator))
        return operation.generator if isinstance(operation, EvolutionInstruction) else None

    def add_non_unitary(self, operation: Any, qubits: tuple[int, ...]) -> None:
        """Handle an `operation` that has no matrix or definition. Skip an initial reset, and otherwise raise
        ValueError.
        """
        if isinstance(operation, Reset) and not any(qubits[0] in gate.qubits for gate in self.gates):
            return  # `initialize` resets qubits that are still |0>.
        hint = "Call remove_final_measurements() first." if operation.name == "measure" else "Remove it."
        raise ValueError(
            f"The circuit must be unitary, but {operation.name!r} on qubits {list(qubits)} is not a gate "
            f"with a matrix or a definition. {hint}"
        )

    def _add_state_preparation(self, amplitudes: Sequence[Any], qubits: tuple[int, ...]) -> None:
        """Append the gates that prepare the symbolic `amplitudes` of `raw_feature_vector` on `qubits`."""
        if any(set(qubits) & set(gate.qubits) for gate in self.gates):
            raise ValueError("raw_feature_vector resets its qubits, so it must come before any gate on them.")
        angles = iter_symbolic_preparation_angles([Angle.parse(str(amplitude)) for amplitude in amplitudes])
        for (target, control), angle in zip(chain(*iter_preparation_levels(len(qubits))), angles, strict=True):
            slot, gate_angles = self._angles.setdefault(str(angle), (len(self._angles), (angle,)))
            self.gates.append(Gate("rotation", (qubits[target],), "Y", slot, angles=gate_angles))
            if control is not None:
                self.gates.append(Gate("cx", (qubits[control], qubits[target]), _NATIVE_AXES["cx"]))

    def _add_matrix(self, matrix: Any, qubits: tuple[int, ...]) -> None:
        """Append `matrix` as a "unitary" gate, or as Euler rotations if it acts on one qubit. Skip the identity."""
        if np.array_equal(matrix, np.eye(len(matrix))):
            return
        if len(qubits) == 1:
            self._add_euler_rotations(qubits, *OneQubitEulerDecomposer("U").angles(matrix))
            return
        data = np.asarray(matrix, complex).tobytes()
        if data not in self._unitaries:
            self._unitaries[data] = len(self._unitaries), _find_commuting_axes(matrix, len(qubits))
        slot, axes = self._unitaries[data]
        self.gates.append(Gate("unitary", qubits, axes, slot, unitary=data))

    def _add_euler_rotations(self, qubits: tuple[int, ...], theta: Any, phi: Any, lam: Any) -> None:
        """Append U(theta, phi, lam), up to a global phase, as Z, Y and Z rotations."""
        for axis, angle in (("Z", lam), ("Y", theta), ("Z", phi)):
            self._add_rotation(qubits, axis, angle)

    def _add_rotation(self, qubits: tuple[int, ...], axes: str, angle: Any) -> None:
        """Append a rotation by `angle` about the Pauli string `axes` on `qubits`, unless `angle` is the constant 0."""
        if isinstance(angle, ParameterExpression) or angle != 0:
            slot, angles = self._register_angle(qubits, angle)
            self.gates.append(Gate("rotation", qubits, axes, slot, (), b"", angles))

    def _register_angle(self, qubits: tuple[int, ...], angle: Any) -> tuple[int, tuple[Angle]]:
        """Add `angle` to the angle table if it is new, and return (its index in the table, (its parsed `Angle`,)).

        Raise ValueError, naming `qubits`, if `angle` is a number that is not finite.
        """
        is_symbolic = isinstance(angle, ParameterExpression)
        if not is_symbolic and not math.isfinite(angle):
            raise ValueError(f"The rotation on qubits {list(qubits)} has the angle {angle}.")
        text = str(angle if is_symbolic else float(angle))
        if text not in self._angles:
            if is_symbolic and not isinstance(angle, Parameter):
                self._expressions_by_slot[len(self._angles)] = angle
            self._angles[text] = len(self._angles), (Angle.parse(text) if is_symbolic else Angle.from_constant(angle),)
        return self._angles[text]

    def _check_against_qiskit(self, program: Program) -> None:
        """Raise ValueError if a parsed angle differs from Qiskit's value at a test point.

        The parser depends on how Qiskit prints expressions, which is not a stable interface.
        """
        if not self._expressions_by_slot:
            return
        point = np.random.default_rng(0).uniform(0.1, 0.9, len(self._variables))
        values = program.angles.evaluate(point[None, : self._n_inputs], point[self._n_inputs :])
        parsed_values = program.angles.gather_values(values)[:, 0].tolist()
        binding = dict(zip(self._variables, point.tolist(), strict=True))
        for slot, expression in self._expressions_by_slot.items():
            if math.isfinite(parsed_values[slot]):
                expected = expression.bind_all(binding)
                if abs(parsed_values[slot] - expected) > 1e-9 * (1 + abs(expected)):
                    raise ValueError(
                        f"The angle {expression} was read as {parsed_values[slot]}, but Qiskit gives {expected}."
                    )


def _read_duration(delay: Delay) -> Duration:
    """Return the duration of `delay`, in units of dt or in seconds."""
    if delay.unit == "expr" or delay.is_parameterized():
        return Duration(None, "s")
    if delay.unit == "dt":
        return Duration(float(delay.duration), "dt")
    return Duration(float(apply_prefix(float(delay.duration), delay.unit)), "s")


def _rename_parameters(circuit: QuantumCircuit, variables: list[Parameter]) -> QuantumCircuit:
    """Return `circuit` with its parameters replaced by `variables`, in order."""
    if not variables:
        return circuit
    if any(re.fullmatch(r"v\d+", parameter.name) for parameter in circuit.parameters):
        # Qiskit rejects two parameters with the same name, even between two substitutions.
        temporary_parameters = [Parameter(f"\0{k:09}") for k in range(len(variables))]
        circuit = circuit.assign_parameters(temporary_parameters)
    return circuit.assign_parameters(variables)


def _get_source_name(operation: Any) -> str:
    """Return the name of `operation`, prefixed with "custom_" if it is a user's gate that has a reserved name."""
    name = str(operation.name)
    if name not in _RESERVED_NAMES or isinstance(operation, _RESERVED_NAMES[name]):
        return name
    is_channel = not isinstance(operation, QiskitGate) and (name == "quantum_channel" or operation.definition is None)
    return name if is_channel else f"custom_{name}"
