"""Immutable descriptions of hardware measurements: the circuits, their input rows, and how their bits are decoded."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.circuits.angles import Angle
from ketlearn.circuits.cones import Cone
from ketlearn.circuits.directives import DIRECTIVE_NAMES, Directive, list_directives, merge_directives
from ketlearn.circuits.program import Gate, Program, decode_square_matrix

ANCILLA = -1
SIMULATOR_HINT = "A device has noise of its own: leave this out, or use a Simulator."
_NATIVE_CHANNELS = {"reset": np.outer([1, 0, 0, 1], [1, 0, 0, 0]), "measure": np.diag([1, 0, 0, 1])}
SIGN, ALL_ZERO, SINGLET = (1.0, -1.0), (1.0, 0.0), (1.0, 1.0, 1.0, -1.0)


Block = tuple[Gate, ...]
"""A sequence of gates. Angles are functions of one step's inputs. A measurement's `slot` is its bit in the block."""


class Register(NamedTuple):
    """A group of qubits that is mapped to a chip as a unit, with the gate sequences (`blocks`) that act on those
    qubits.

    Each block is transpiled once, however many circuits use it.
    """

    qubits: tuple[int, ...]
    """For each wire, its qubit in the model, or ANCILLA."""
    blocks: tuple[Block, ...]
    verbatim: bool = False
    """Whether gates must not be optimised away. If so, each block also undoes the swaps that routing adds."""
    noise_factor: int = 1
    """An odd number: how many times each native gate G runs, as G, G^-1, G and so on."""
    v1_register: Register | None = None
    """The register that releases up to 0.2.0 built, without the user's barriers and delays, if it differs."""

    def count_bits(self, block_indices: Iterable[int]) -> int:
        """Return the number of classical bits that the gate sequences `blocks[i]` write, for i in `block_indices`: one
        bit for each measurement gate.
        """
        return sum(gate.name == "measure" for index in block_indices for gate in self.blocks[index])


class MeasurementCircuit(NamedTuple):
    """One circuit, as indices of its register's gate sequences: `head`, then `body` for each time step but the last,
    then `tail`.
    """

    register: int
    """An index into `Experiment.registers`."""
    products: tuple[tuple[int, ...], ...]
    """Each gives one result: the mean over shots of the product of the outcomes of these groups of bits."""
    outcomes: tuple[float, ...] = SIGN
    """The value of each pattern of a group of consecutive bits."""
    head: tuple[int, ...] = ()
    body: tuple[int, ...] = ()
    tail: tuple[int, ...] = (0,)

    @property
    def group_size(self) -> int:
        """The number of consecutive measured bits that are decoded together into one value of `outcomes`."""
        return len(self.outcomes).bit_length() - 1

    def list_scheduled_blocks(self, n_steps: int) -> list[tuple[int, int]]:
        """Return, in execution order for `n_steps` time steps, the (index of a gate sequence in the register, time step
        whose inputs set its angles) pairs.
        """
        parts = [(self.head, 0), *((self.body, step) for step in range(n_steps - 1)), (self.tail, n_steps - 1)]
        return [(block, step) for blocks, step in parts for block in blocks]


class Experiment(NamedTuple):
    """Measurement circuits that run on the same input rows, and can therefore be packed onto one chip."""

    registers: tuple[Register, ...]
    circuits: tuple[MeasurementCircuit, ...]
    n_rows: int
    get_rows: Callable[[int, int], Floats]
    """`get_rows(start, stop)` returns that range of input rows, with shape (rows, steps, inputs)."""
    data: tuple[Floats, ...]
    """The arrays from which `get_rows` builds the rows."""
    n_steps: int = 1
    is_pairwise: bool = False
    shot_multiplier: float = 1.0
    """The factor on the backend's `shots` for each circuit. It is equal for all experiments of one call."""


def restore_v1_experiments(experiments: Sequence[Experiment]) -> Sequence[Experiment]:
    """Return `experiments` with the circuits that releases up to 0.2.0 built (without the user's barriers and delays),
    to match old job journal keys. Return `experiments` itself if no circuit differs.
    """
    distinct = {id(experiment.registers): experiment.registers for experiment in experiments}
    if not any(register.v1_register for registers in distinct.values() for register in registers):
        return experiments

    def restore_register(register: Register) -> Register:
        return (register.v1_register or register)._replace(noise_factor=register.noise_factor)

    restored = {key: tuple(map(restore_register, registers)) for key, registers in distinct.items()}
    return [experiment._replace(registers=restored[id(experiment.registers)]) for experiment in experiments]


def compute_circuit_shots(experiments: Sequence[Experiment], shots: int) -> int:
    """Return the shot count of each circuit of `experiments`: the backend's `shots` times their common
    `shot_multiplier`, rounded up.
    """
    if not experiments or experiments[0].shot_multiplier == 1:
        return shots
    return math.ceil(shots * experiments[0].shot_multiplier)


def build_row_experiment(
    registers: Sequence[Register], circuits: Sequence[MeasurementCircuit], rows: Floats
) -> Experiment:
    """Return an experiment that runs `circuits` once for each of `rows`, which has shape (n_rows, n_inputs)."""
    return Experiment(tuple(registers), tuple(circuits), len(rows), lambda start, stop: rows[start:stop, None], (rows,))


def get_pair_indices(n_left: int, n_right: int | None, start: int, stop: int) -> tuple[Indices, Indices]:
    """Return the left and the right row index of pairs `start` to `stop`, in row-major order.

    If `n_right` is None, the pairs are the upper triangle of a Gram matrix, including the diagonal.
    """
    pairs = np.arange(start, stop)
    if n_right is not None:
        return pairs // n_right, pairs % n_right
    row_offsets = np.concatenate([[0], np.cumsum(np.arange(n_left, 0, -1))])
    left = np.searchsorted(row_offsets, pairs, "right") - 1
    return left, pairs - row_offsets[left] + left


def build_pair_experiment(
    registers: Sequence[Register], circuits: Sequence[MeasurementCircuit], left: Floats, right: Floats | None
) -> Experiment:
    """Return an experiment that runs `circuits` once for each pair of a `left` row and a `right` row.

    The inputs of a pair are the two rows concatenated. If `right` is None, `left` is paired with itself, once for each
    unordered pair.
    """
    right_rows = left if right is None else right
    n_right = None if right is None else len(right)

    def get_rows(start: int, stop: int) -> Floats:
        i, j = get_pair_indices(len(left), n_right, start, stop)
        return np.hstack([left[i], right_rows[j]])[:, None]

    n_pairs = len(left) * (len(left) + 1) // 2 if n_right is None else len(left) * n_right
    data = (left,) if right is None else (left, right)
    return Experiment(tuple(registers), tuple(circuits), n_pairs, get_rows, data, is_pairwise=True)


def _convert_channel(gate: Gate) -> Gate:
    """Return the reset or measurement gate that equals the channel `gate`. Raise ValueError for any other channel,
    which a device cannot run.
    """
    for name, transfer in _NATIVE_CHANNELS.items():
        if len(gate.qubits) == 1 and np.allclose(decode_square_matrix(gate.transfer), transfer):
            return Gate(name, gate.qubits)
    raise ValueError(f"The Kraus channel on qubits {list(gate.qubits)} is simulated noise. {SIMULATOR_HINT}")


def bind_gates(program: Program, weights: Sequence[float], input_offset: int = 0) -> list[Gate]:
    """Return the gates of `program` under Qiskit's names, with `weights` bound and inputs shifted by `input_offset`."""
    program.require_gates("A device")
    constant_angles = program.angles.evaluate(np.zeros((1, program.n_inputs)), np.array(weights, float)).fixed.tolist()
    angles = [
        angle.bind(program.n_inputs, weights, input_offset)
        if source >= 0
        else Angle.from_constant(constant_angles[~source])
        for angle, source in zip(program.expressions, program.angles.sources.tolist(), strict=True)
    ]

    def convert_gate(gate: Gate) -> Gate:
        if gate.name == "rotation":
            return Gate(f"r{gate.axes.lower()}", gate.qubits, angles=(angles[gate.slot],), preparation=gate.preparation)
        if gate.transfer:
            return _convert_channel(gate)
        return Gate(gate.name, gate.qubits, unitary=gate.unitary, preparation=gate.preparation)

    return [convert_gate(gate) for gate in program.gates]


class BoundCircuit(NamedTuple):
    """A circuit's gates with the trainable weights substituted, and its barriers and delays (`directives`)."""

    gates: list[Gate]
    directives: list[Directive]

    def select_gates(self, cone: Cone | None = None, stop: int | None = None) -> list[Gate]:
        """Return the gates in the light cone `cone`, or all gates if it is None, with their barriers and delays.

        With a `cone`, barriers and delays are restricted to its qubits, and those after gate index `stop` are omitted.
        """
        if cone is None:
            return merge_directives(list(enumerate(self.gates)), self.directives)
        directives = [
            (index, gate.with_qubits(qubit for qubit in gate.qubits if qubit in cone.qubits))
            for index, gate in self.directives
            if (stop is None or index <= stop) and not cone.qubits.isdisjoint(gate.qubits)
        ]
        return merge_directives([(index, self.gates[index]) for index in cone.positions], directives)


def bind_circuit(program: Program, weights: Sequence[float], input_offset: int = 0) -> BoundCircuit:
    """Return the gates of `program` with `weights` bound, together with its barriers and delays.

    `input_offset` is added to each input index in the angles.
    """
    return BoundCircuit(bind_gates(program, weights, input_offset), list_directives(program.sources))


def make_rotation(name: str, qubit: int, angle: float) -> Gate:
    """Return the rotation gate `name` on `qubit`, with a constant `angle`."""
    return Gate(name, (qubit,), angles=(Angle.from_constant(angle),))


def build_basis_rotations(axes: dict[int, str]) -> list[Gate]:
    """Return the rotations after which a Z measurement of each qubit in `axes` measures its axis (X, Y or Z)."""
    rotations = {"X": ("ry", -np.pi / 2), "Y": ("rx", np.pi / 2)}
    return [make_rotation(rotations[axis][0], qubit, rotations[axis][1]) for qubit, axis in axes.items() if axis != "Z"]


def build_measurements(qubits: Iterable[int]) -> list[Gate]:
    """Return a computational-basis measurement gate for each of `qubits`, without a classical bit; `build_register`
    assigns the bits.
    """
    return [Gate("measure", (qubit,)) for qubit in qubits]


def build_register(
    qubits: Iterable[int],
    blocks: Iterable[Iterable[Gate]],
    n_model_qubits: int,
    verbatim: bool = False,
    qubit_offset: int = 0,
) -> Register:
    """Return a Register on `qubits`, with the gate sequences `blocks` restricted to those qubits, which are renumbered
    from 0.

    Qubits from `n_model_qubits` on are ancillas. The others have `qubit_offset` added to give their index in the model.
    `verbatim` is stored in the register.
    """
    wires = {qubit: wire for wire, qubit in enumerate(sorted(qubits))}

    def map_to_wires(gates: Iterable[Gate]) -> Block:
        block, n_bits = [], 0
        for gate in gates:
            if gate_wires := tuple([wires[qubit] for qubit in gate.qubits if qubit in wires]):
                block.append(
                    Gate("measure", gate_wires, slot=n_bits) if gate.name == "measure" else gate.with_qubits(gate_wires)
                )
                n_bits += gate.name == "measure"
        return tuple(block)

    model_qubits = tuple(qubit_offset + qubit if qubit < n_model_qubits else ANCILLA for qubit in wires)
    register = Register(model_qubits, tuple(map(map_to_wires, blocks)), verbatim)
    if verbatim:  # A reservoir's top-level barriers were always kept, so its planner sets v1_register.
        return register
    v1_blocks = tuple(tuple(gate for gate in block if gate.name not in DIRECTIVE_NAMES) for block in register.blocks)
    return (
        register if v1_blocks == register.blocks else register._replace(v1_register=Register(model_qubits, v1_blocks))
    )
