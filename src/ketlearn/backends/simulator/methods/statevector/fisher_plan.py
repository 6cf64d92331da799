"""Tapes for the Fisher kernel's features.

Weight w has the feature f_w = sum over its gates g of (d angle_g / dw) U_g^dagger P_g U_g |0>, where U_g is
the circuit before g. Each summand is |0> outside g's light cone. P_g is applied as a half turn, -i P_g, so the
tapes give -i f_w; the common factor drops out of every inner product.

In a deep circuit, most cones hold every earlier gate. Those gates are written once, and each feature's passes point
into them, so that a plan grows with the depth and not with its square.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Indices, Integers
from ketlearn.backends.simulator.lanes import build_tape_inputs, pad_rows
from ketlearn.backends.simulator.method_protocol import cache_plan
from ketlearn.backends.simulator.methods.statevector.assembler import (
    Assembler,
    Instruction,
    Pass,
    count_sweeps,
    invert_passes,
    make_full_state_pass,
    split_leading_gates,
)
from ketlearn.backends.simulator.methods.statevector.schedule import split_into_layers
from ketlearn.circuits.cones import Cone, LightCones
from ketlearn.circuits.derivatives import WeightOccurrences
from ketlearn.circuits.fusion import fuse_program_gates
from ketlearn.circuits.program import HALF_TURN, Gate, Program
from ketlearn.engine.statevector.tape import ACCUMULATE, BLOCK_QUBITS, RESTORE, SAVE, SINGLE, Tape, TapeInputs

# Complex features on one tape: enough for BLAS to run at full speed, few enough to stay in cache.
_TAPE_FEATURES = 4096
# A cone is deep once it has this many gates, and every qubit that is connected to its gate.
_DEEP_GATES = 48
# Shared gates are split into segments this long. Beyond one block, each split costs a pass over the state, so segments
# are longer.
_SEGMENT_GATES, _BLOCKED_SEGMENT_GATES = 16, 256

PassRecord = tuple[int, int, int, int]
"""A row of `Tape.passes`: qubit count, local mask, start instruction and stop instruction."""


class FisherBlock(NamedTuple):
    """An encoded circuit, `tape`, that outputs the Fisher features of the weight indices `weights`."""

    tape: Tape
    weights: list[int]
    starts: Integers
    """Weight weights[k] has complex features starts[k] to starts[k + 1]; the first is that of |0...0>."""


class FisherPlan(NamedTuple):
    """The encoded circuits that compute the Fisher features of `program`, and the derivatives of its angles by its
    weights.
    """

    program: Program
    chain: WeightOccurrences
    cones: dict[int, set[frozenset[int]]]
    """The qubits of the cones of each weight's occurrences. A weight in no gate has no entry, and a zero feature."""
    blocks: list[FisherBlock]

    def build_inputs(self, inputs: Floats, weights: Floats, scales: Floats) -> tuple[TapeInputs, Floats]:
        """Return the encoded circuits' angles and coefficients for `inputs` and `weights`, and the derivative of the
        angle at each occurrence of a weight, for each row.

        The feature and the derivatives of weight w are multiplied by `scales[w]`.
        """
        derivatives = self.chain.compute_derivatives(pad_rows(inputs), weights) * scales[self.chain.weights, None]
        varying, fixed, _ = build_tape_inputs(self.program, inputs, weights)
        varies = self.chain.is_varying
        varying = np.vstack([varying, derivatives[varies]]) if varies.any() else varying
        return TapeInputs(varying, np.concatenate([fixed, derivatives[~varies, 0]])), derivatives

    def list_basis_states(self, weight: int) -> NDArray[Any]:
        """Return the basis state of each feature of `weight`, as an array of Python integers."""
        return _find_common_basis(self.cones[weight])[0]


def _list_basis_states(qubits: frozenset[int]) -> NDArray[Any]:
    """Return the basis states in which only `qubits` may be 1, in ascending order, as an array of Python integers."""
    states = np.zeros(1, dtype=object)
    for qubit in sorted(qubits):
        states = np.concatenate([states, states + (1 << qubit)])
    return states


def _find_common_basis(cones: Iterable[frozenset[int]]) -> tuple[NDArray[Any], dict[frozenset[int], Indices]]:
    """Return the sorted union of the basis states of `cones`, and the indices in it of each cone's states."""
    states_by_cone = {qubits: _list_basis_states(qubits) for qubits in cones}
    common = np.unique(np.concatenate(list(states_by_cone.values())))
    return common, {qubits: np.searchsorted(common, states) for qubits, states in states_by_cone.items()}


def _find_gate_cones(gates: Sequence[Gate], target_positions: set[int]) -> dict[int, tuple[Cone, bool]]:
    """Return (light cone, is deep) for the gate at each of `target_positions`. A deep cone lists only its
    last gates.
    """
    light_cones, cones = LightCones(gates), {}
    component_by_qubit = {qubit: [qubit] for gate in gates for qubit in gate.qubits}
    for position, gate in enumerate(gates):
        component = component_by_qubit[gate.qubits[0]]
        for qubit in gate.qubits[1:]:
            if component_by_qubit[qubit] is not component:
                smaller, component = sorted((component_by_qubit[qubit], component), key=len)
                component += smaller
                component_by_qubit.update(dict.fromkeys(smaller, component))
        if position in target_positions:
            cone = light_cones.compute_cone(gate.qubits, gate.axes, position, (len(component), _DEEP_GATES))
            cones[position] = cone, len(cone.qubits) == len(component) and len(cone.positions) >= _DEEP_GATES
    return cones


def _extend_passes(records: list[PassRecord], new_records: Iterable[PassRecord]) -> list[PassRecord]:
    """Append the instruction ranges `new_records` to `records` in place, and return `records`.

    Adjacent ranges are merged if they act on the same state, and it fits in one cache block.
    """
    for record in new_records:
        # Without blocks, neighbouring passes are the same loop.
        if records and record[0] <= BLOCK_QUBITS and records[-1][:2] == record[:2] and records[-1][3] == record[2]:
            records[-1] = (*records[-1][:3], record[3])
        else:
            records.append(record)
    return records


class _SharedPrefix(NamedTuple):
    """The `positions` of all the gates on some qubits, and the instructions that apply and undo their prefixes.

    `forward[k]` prepares the state of the first `cuts[k]` gates, and `backward[k]` undoes it.
    """

    positions: list[int]
    cuts: list[int]
    forward: list[list[PassRecord]]
    backward: list[list[PassRecord]]


class _FisherTapeWriter(Assembler):
    """Encodes one circuit for each group of weights. The circuits run separate ranges of one shared
    instruction list.
    """

    def __init__(self, program: Program, gates: Sequence[Gate]) -> None:
        super().__init__(program)
        self._gates = gates
        self._instructions: list[Instruction] = []
        self._pass_records: list[PassRecord] = []
        self._blocks: list[tuple[list[PassRecord], list[int], list[int]]] = []
        self.shared_prefixes: dict[frozenset[int], _SharedPrefix] = {}

    def _store_passes(self, passes: Iterable[Pass]) -> list[PassRecord]:
        """Append the instructions of `passes` to the shared list, and return a record for each non-empty pass."""
        records = []
        for n_qubits, mask, instructions in passes:
            if instructions:
                records.append((n_qubits, mask, len(self._instructions), len(self._instructions) + len(instructions)))
                self._instructions += instructions
        return records

    def add_passes(self, *passes: Pass) -> None:
        """Append the instruction lists `passes` to the encoded circuit of the current group of weights."""
        _extend_passes(self._pass_records, self._store_passes(passes))

    def _write_shared_prefix(self, qubits: frozenset[int]) -> _SharedPrefix:
        """Encode the gates within `qubits` once, in segments, and return the instruction ranges that apply and undo
        each prefix.
        """
        positions = [k for k, gate in enumerate(self._gates) if qubits.issuperset(gate.qubits)]
        gates, order, cuts = [self._gates[k] for k in positions], sorted(qubits), [0]
        length = _SEGMENT_GATES if len(qubits) <= BLOCK_QUBITS else _BLOCKED_SEGMENT_GATES
        for k, gate in enumerate(gates):
            # A diagonal run is one sweep, and is not split.
            if k >= cuts[-1] + length and not gate.is_diagonal:
                cuts.append(k)
        block_records, self._pass_records = self._pass_records, []
        forward: list[list[PassRecord]] = [[]]
        inverse_segments = []
        for start, stop in pairwise(cuts):
            if start:
                passes = self.translate_gates(gates[start:stop], order)
                self.add_passes(*passes)
                inverse_segments.append(invert_passes(passes))
            else:
                inverse_segments.append(self.add_state_preparation(gates[:stop], order))
            forward.append(self._pass_records.copy())
        self._pass_records = block_records
        backward: list[list[PassRecord]] = [[]]
        for records in reversed([self._store_passes(passes) for passes in reversed(inverse_segments)]):
            backward.append(_extend_passes(_extend_passes([], records), backward[-1]))
        return _SharedPrefix(positions, cuts, forward, backward)

    def _add_cone_state(self, cone: Cone, is_deep: bool) -> tuple[list[Pass], list[PassRecord]]:
        """Append passes (instruction lists) that prepare the state of the light cone `cone`, reusing a shared prefix if
        `is_deep`.

        Return the passes that undo it: first those of its remaining gates, and then the records of the shared prefix.
        """
        qubits, positions = sorted(cone.qubits), sorted(cone.positions)
        if is_deep:
            if cone.qubits not in self.shared_prefixes:
                self.shared_prefixes[cone.qubits] = self._write_shared_prefix(cone.qubits)
            prefix = self.shared_prefixes[cone.qubits]
            n_earlier = bisect_left(prefix.positions, positions[0])
            cut = bisect_right(prefix.cuts, n_earlier) - 1
            positions[:0] = prefix.positions[prefix.cuts[cut] : n_earlier]
            if cut:
                _extend_passes(self._pass_records, prefix.forward[cut])
                passes = self.translate_gates([self._gates[k] for k in positions], qubits)
                self.add_passes(*passes)
                return invert_passes(passes), prefix.backward[cut]
        return self.add_state_preparation([self._gates[k] for k in positions], qubits), []

    def _translate_generator(self, gate: Gate, part: int, qubits: list[int]) -> list[Pass]:
        """Return instruction lists that apply -i P on `qubits`, where P generates `gate`, or rotation `part` of a fused
        `gate`.

        For a fused gate, P is conjugated by the rotations before `part`.
        """
        if gate.name != "fused":
            return self.translate_gates([gate._replace(slot=HALF_TURN)], qubits)
        earlier_factors, generator_factors = (
            self.convert_to_factors(gate.parts[:part]),
            self.convert_to_factors([gate.parts[part]._replace(slot=HALF_TURN)]),
        )
        matrix = self.add_matrix(
            [*earlier_factors, *generator_factors, *((axis, angle, 1) for axis, angle, _ in earlier_factors[::-1])]
        )
        return [make_full_state_pass(len(qubits), (SINGLE, 0, 1 << qubits.index(gate.qubits[0]), matrix, 0))]

    def add_gate(self, position: int, cone: Cone, is_deep: bool, terms: Sequence[tuple[int, Instruction]]) -> None:
        """Append instructions that add the summands of the gate at `position`, whose light cone is `cone`, to the
        Fisher features.

        Each of `terms` is (index of the rotation in a fused gate, the instruction that accumulates it into a feature).
        """
        qubits, (inverse_passes, inverse_prefix) = sorted(cone.qubits), self._add_cone_state(cone, is_deep)
        for term_index, (part, accumulate) in enumerate(terms):
            if len(terms) > 1:  # The occurrences in one gate share the state before it.
                self.add_passes(make_full_state_pass(len(qubits), (RESTORE if term_index else SAVE, 0, 0, 0, 0)))
            self.add_passes(*self._translate_generator(self._gates[position], part, qubits), *inverse_passes)
            _extend_passes(self._pass_records, inverse_prefix)
            self.add_passes(make_full_state_pass(len(qubits), accumulate))

    def finish_block(self, weights: list[int], starts: list[int]) -> None:
        """Store the instructions added so far as the encoded circuit for the weight indices `weights`, and start a new
        circuit.

        `weights[k]` has the output features `starts[k]` to `starts[k + 1]`.
        """
        self._blocks.append((self._pass_records, weights, starts))
        self._pass_records = []

    def iter_blocks(self) -> Iterable[FisherBlock]:
        """Yield a `FisherBlock` for each finished group of weights. Their encoded circuits share instructions and
        tables.
        """
        super().add_passes(Pass(0, 0, self._instructions))
        full_tape = self.build_tape()
        count_range_sweeps = cache(lambda start, stop: count_sweeps(self._instructions[start:stop]))
        for records, weights, starts in self._blocks:
            operation_count = min(
                2**60,
                sum(count_range_sweeps(start, stop) * (4 + (1 << n_qubits)) for n_qubits, _, start, stop in records),
            )
            width, passes = max(record[0] for record in records), np.array(records, np.int64)
            tape = full_tape._replace(
                passes=passes, width=width, n_results=2 * starts[-1], operation_count=operation_count
            )
            yield FisherBlock(tape, weights, np.array(starts, np.int64))


@cache_plan
def plan_fisher(program: Program) -> FisherPlan:
    """Return the encoded circuits that compute the Fisher feature of each weight of `program`, one for each group of
    weights.
    """
    leading, remaining_gates = split_leading_gates(fuse_program_gates(program))
    gates = [*leading.values(), *(gate for layer in split_into_layers(remaining_gates) for gate in layer)]
    parts = [(position, k) for position, gate in enumerate(gates) for k in range(len(gate.parts) or 1)]
    chain = WeightOccurrences.from_gates(program, (part for gate in gates for part in gate.parts or (gate,)))
    occurrence_parts = [parts[k] for k in chain.angles.tolist()]
    cones = _find_gate_cones(gates, {position for position, _ in occurrence_parts})
    # The derivatives follow the angles in `TapeInputs`, the varying and the fixed each in their own array.
    n_varying, varies = program.angles.n_varying, chain.is_varying
    n_fixed = len(program.expressions) - n_varying
    sources = np.where(varies, n_varying + np.cumsum(varies) - 1, -n_fixed - np.cumsum(~varies)).tolist()

    plan, writer = FisherPlan(program, chain, {}, []), _FisherTapeWriter(program, gates)
    pending_weights = list(chain.group_by_weight().items())[::-1]
    while pending_weights:
        weights, starts, terms = [], [0], defaultdict(list)
        while pending_weights and starts[-1] < _TAPE_FEATURES:
            weight, occurrences = pending_weights.pop()
            cone_qubits = plan.cones[weight] = {cones[occurrence_parts[k][0]][0].qubits for k in occurrences}
            n_features, offset_by_cone = 1 << max(map(len, cone_qubits)), {}
            if len(cone_qubits) > 1:
                common, indices_by_cone = _find_common_basis(cone_qubits)
                n_features, offset_by_cone = (
                    len(common),
                    {qubits: writer.add_operands(indices_by_cone[qubits] + starts[-1]) for qubits in cone_qubits},
                )
            for k in occurrences:
                position, part = occurrence_parts[k]
                target = offset_by_cone.get(cones[position][0].qubits, -1)
                terms[position].append((part, (ACCUMULATE, 0, starts[-1], target, sources[k])))
            weights.append(weight)
            starts.append(starts[-1] + n_features)
        for position, summands in terms.items():
            writer.add_gate(position, *cones[position], summands)
        writer.finish_block(weights, starts)
        if not (
            writer.shared_prefixes and pending_weights
        ):  # A tape evaluates all of its writer's angles, so writers stay small.
            plan.blocks.extend(writer.iter_blocks())
            writer = _FisherTapeWriter(program, gates)
    return plan
