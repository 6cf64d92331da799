"""Programs whose weights can differ from row to row, as the parameter-shift rule needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Integers, Mask
from ketlearn.circuits.angles import Angle
from ketlearn.circuits.cones import LightCones
from ketlearn.circuits.derivatives import check_differentiable_by_rotations
from ketlearn.circuits.program import ANY_AXIS, Pauli, Program


class ShiftPlan(NamedTuple):
    """The setup of the parameter-shift rule: a weight-free `program` in which each trainable rotation of `original`
    reads its angle from a new input.

    The new inputs follow those of `original`. A final input, which no gate reads, holds a repetition index: the job
    journal identifies a call by its rows, so that input distinguishes repeated measurements.
    """

    original: Program
    program: Program
    positions: Integers
    slots: Integers
    """The gate index and the angle slot of each trainable rotation in `original`."""

    def build_rows(self, inputs: Floats, weights: Floats, repetition_index: int) -> Floats:
        """Return the input rows on which `program` prepares the states that `original` does for `inputs` and `weights`.

        Each row holds the original inputs, the angle of each trainable rotation, and `repetition_index`.
        """
        angles = self.original.angles.gather_values(self.original.angles.evaluate_reduced(inputs, weights), self.slots)
        return np.hstack([inputs, angles.T, np.full((len(inputs), 1), repetition_index)])

    def shift_rows(self, rows: Floats, shift_mask: Mask) -> Floats:
        """Return the input `rows` with trainable rotation angles shifted by +pi/2 and by -pi/2, with shape (2,
        n_circuits, n_rows, n_inputs).

        `shift_mask[c, r]` is True if circuit c shifts trainable rotation r.
        """
        out = np.empty((2, len(shift_mask), *rows.shape))
        out[:] = rows
        circuits, rotations = np.nonzero(shift_mask)
        for shifted_rows, shift in zip(out, (np.pi / 2, -np.pi / 2), strict=True):
            shifted_rows[circuits, :, self.original.n_inputs + rotations] += shift
        return out


@lru_cache(maxsize=16)
def plan_shifts(program: Program) -> ShiftPlan:
    """Return a `ShiftPlan`: `program` with each trainable angle made an input, for the parameter-shift rule.

    Raise ValueError if that rule does not apply to `program`.
    """
    check_differentiable_by_rotations(program)
    slot_weights = program.angles.weights_by_slot
    positions = [k for k, gate in enumerate(program.gates) if gate.name == "rotation" and slot_weights[gate.slot]]
    gates = list(program.gates)
    for rotation_index, position in enumerate(positions):
        gates[position] = gates[position]._replace(
            slot=-1, angles=(Angle.from_variable(program.n_inputs + rotation_index),)
        )
    expressions = tuple(
        Angle.from_constant(0) if weights else angle
        for angle, weights in zip(program.expressions, slot_weights, strict=True)
    )
    weight_free_program = replace(
        program, n_inputs=program.n_inputs + len(positions) + 1, n_weights=0, expressions=expressions
    )
    slots = [program.gates[position].slot for position in positions]
    return ShiftPlan(
        program,
        weight_free_program.with_gates(gates, program.sources),
        np.array(positions, np.int64),
        np.array(slots, np.int64),
    )


@lru_cache(maxsize=16)
def compute_light_cone_mask(program: Program, paulis: Sequence[Pauli]) -> Mask:
    """Return whether each trainable rotation (row) is in the light cone of each Pauli string of `paulis` (column).

    The cones are not pruned by commutation, so the result is valid under local noise too.
    """
    positions = plan_shifts(program).positions
    cones = LightCones(program.gates, prune=False)
    by_support = {
        support: np.isin(
            positions, list(cones.compute_cone_or_full_circuit(support, ANY_AXIS * len(support)).positions)
        )
        for support in {pauli.qubits for pauli in paulis}
    }
    return np.column_stack([by_support[pauli.qubits] for pauli in paulis])


def group_independent_shifts(light_cone_mask: Mask) -> Integers:
    """Return a circuit index for each rotation (row of `light_cone_mask`).

    Rotations that affect no common Pauli string can share a circuit, in which they are shifted together.
    """
    group_masks: list[int] = []
    groups = []
    for row in np.packbits(light_cone_mask, axis=1):
        pauli_mask = int.from_bytes(row.tobytes())
        group = next((k for k, group_mask in enumerate(group_masks) if not pauli_mask & group_mask), len(group_masks))
        groups.append(group)
        if group == len(group_masks):
            group_masks.append(0)
        group_masks[group] |= pauli_mask
    return np.array(groups, np.int64)


@lru_cache(maxsize=16)
def add_offset_inputs(program: Program) -> Program:
    """Return `program` with one new input added to each weight, so that rows can have different weights."""

    def replace_variable(k: int) -> Angle:
        return Angle.from_variable(k) if k < program.n_inputs else Angle("{} + {}", (k, k + program.n_weights))

    return replace(_substitute_variables(program, replace_variable), n_inputs=program.n_inputs + program.n_weights)


@lru_cache(maxsize=64)
def add_offset_weights(program: Program, inputs: Sequence[int]) -> Program:
    """Return `program` with one new weight added to each input whose index is in `inputs`.

    Where these weights are 0, the derivatives with respect to them equal those with respect to the inputs.
    """
    offsets = {k: program.n_inputs + program.n_weights + offset_index for offset_index, k in enumerate(inputs)}
    substituted = _substitute_variables(
        program, lambda k: Angle("{} + {}", (k, offsets[k])) if k in offsets else Angle.from_variable(k)
    )
    return replace(substituted, n_weights=program.n_weights + len(inputs))


@lru_cache(maxsize=64)
def convert_weights_to_inputs(program: Program) -> Program:
    """Return `program` with its weights converted to inputs, which follow the original inputs in each row."""
    return replace(program, n_inputs=program.n_inputs + program.n_weights, n_weights=0)


def _substitute_variables(program: Program, replacement: Callable[[int], Angle]) -> Program:
    """Return `program` with `replacement(k)` substituted for variable k in every angle."""
    expressions = tuple(angle.substitute(replacement) for angle in program.expressions)
    gates = tuple(gate._replace(angles=(expressions[gate.slot],)) if gate.angles else gate for gate in program.gates)
    return replace(program, gates=gates, expressions=expressions)
