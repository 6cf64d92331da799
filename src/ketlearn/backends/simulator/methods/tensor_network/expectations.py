"""Exact expectation values and their gradients, from a tensor network."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.backends.simulator.method_protocol import UnsupportedRequestError
from ketlearn.backends.simulator.methods.tensor_network.gates import (
    apply_gates,
    build_angle_inputs,
    get_folded_gates,
    get_gate_edges,
    select_light_cone_gates,
)
from ketlearn.backends.simulator.methods.tensor_network.plan_cache import cache_network_plan
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.cones import LightCones
from ketlearn.circuits.program import Pauli, Program
from ketlearn.circuits.transfer import PAULI_LETTERS
from ketlearn.engine.network.interpreter import NetworkTape, run_network_tape
from ketlearn.engine.network.loops import (
    ExpectationReadout,
    ExpectationRecorder,
    PauliFactors,
    count_loops,
    find_connecting_edges,
)
from ketlearn.engine.network.recorder import TapeRecorder
from ketlearn.engine.network.state import Network, TreeLikeNetwork
from ketlearn.runtime.threads import Workers


def convert_pauli_strings(paulis: Sequence[Pauli]) -> list[PauliFactors]:
    """Return each Pauli string in `paulis` as sorted (qubit, index of the letter in "IXYZ") pairs.

    The identity becomes I on qubit 0.
    """
    return [
        sorted(zip(pauli.qubits, map(PAULI_LETTERS.index, pauli.axes), strict=True)) or [(0, 0)] for pauli in paulis
    ]


@lru_cache(maxsize=16)
def has_light_cone_loop(program: Program, paulis: tuple[Pauli, ...], is_mixed: bool) -> bool | None:
    """Return whether the light cone in `program` of any Pauli string in `paulis` has a loop of connected qubits.

    Return None if even the union of the light cones has no loop, and False if only the union has one. `is_mixed` says
    whether the state is a density matrix.
    """
    gates = select_light_cone_gates(get_folded_gates(program, is_mixed), paulis, is_mixed)
    if not count_loops(edges := get_gate_edges(gates)):
        return None
    neighbours = defaultdict(list)
    for first, second in edges:
        neighbours[first].append(second)
        neighbours[second].append(first)
    cones = LightCones(gates, prune=not is_mixed, is_limited=False)
    return any(
        count_loops(
            get_gate_edges([gates[k] for k in cones.compute_cone(*pauli).positions])
            | find_connecting_edges(neighbours, sorted(pauli.qubits))
        )
        for pauli in paulis
    )


class ExpectationPlan(NamedTuple):
    """Recorded tensor operations for exact expectation values or their gradient, and how to read the outputs."""

    tape: NetworkTape
    readout: ExpectationReadout
    bond: int
    n_sites: int
    n_entries: int
    """The outputs that the readout takes. Any others follow them."""
    slots: Integers = np.empty(0, np.int64)
    """The angles that a gradient's tape differentiates by."""

    def compute_expectations(self, batch: CircuitBatch, workers: Workers) -> Floats:
        """Return the expectation value of each planned Pauli string on each row of `batch`, with shape
        (rows, strings).
        """
        inputs = build_angle_inputs(batch, is_mixed=self.tape.constants.dtype.kind == "f")
        outputs = run_network_tape(self.tape, inputs[None], workers)[0, : len(batch.rows)].real
        return self.readout.compute_expectations(outputs)

    def compute_vjp(self, batch: CircuitBatch, cotangents: Floats, workers: Workers) -> Floats:
        """Return the derivatives of sum(cotangents * expectation values) by each trainable gate angle, for each row.

        `cotangents` has shape (rows of `batch`, Pauli strings). The result has shape (len(self.slots), rows).
        """
        angles, n_rows = build_angle_inputs(batch), len(batch.rows)
        seeds = np.zeros((self.n_entries, angles.shape[1]))
        np.add.at(seeds[:, :n_rows], self.readout.numerators, self.readout.sums.T @ cotangents.T)
        return run_network_tape(self.tape, np.vstack([angles, seeds])[None], workers)[0, :n_rows].real.T


@cache_network_plan
def _plan_expectation_tape(
    recorder: TapeRecorder, program: Program, paulis: tuple[Pauli, ...], uses_messages: bool, is_gradient: bool
) -> ExpectationPlan:
    """Record the tensor operations for the exact expectation values of the Pauli strings `paulis` after `program`.

    Return the operations as an `ExpectationPlan`, which computes the gradient by the gate angles if `is_gradient`. If
    `uses_messages`, the values come from belief propagation, and otherwise from contracting the whole network.
    """
    network, expectations = (
        (TreeLikeNetwork if uses_messages else Network)(recorder),
        ExpectationRecorder(convert_pauli_strings(paulis)),
    )
    apply_gates(network, select_light_cone_gates(get_folded_gates(program, network.is_mixed), paulis, network.is_mixed))
    if uses_messages:
        expectations.add_beliefs(network)
    else:
        expectations.add_full_contraction(network)
    plan_fields = (
        expectations.build_readout(),
        network.max_bond_dimension,
        len(network.bonds),
        4 * len(expectations.outputs),
    )
    if not is_gradient:
        return ExpectationPlan(recorder.build_tape(expectations.outputs), *plan_fields)
    # An exact state's norm is 1, so the denominators have no derivative.
    seed_offset, slots = (
        len(program.expressions),
        [slot for slot, weight_indices in enumerate(program.angles.weights_by_slot) if weight_indices],
    )
    seeds = [
        (output, recorder.add_input(seed_offset + 4 * k, 4, "pauli")) for k, output in enumerate(expectations.outputs)
    ]
    return ExpectationPlan(
        recorder.build_tape(recorder.compute_angle_derivatives(seeds, slots)), *plan_fields, np.array(slots, np.int64)
    )


def plan_network_expectations(
    program: Program, paulis: tuple[Pauli, ...], is_mixed: bool, max_seconds: float, is_gradient: bool = False
) -> ExpectationPlan:
    """Return the fastest recorded tensor operations for the exact expectation values of `paulis` after `program`.

    The candidates are a full contraction and, if only the union of the light cones has loops, belief propagation.
    `is_mixed` selects density matrices, and `is_gradient` the gradient by the gate angles. Raise
    `UnsupportedRequestError` if one SIMD group of LANES rows would exceed `max_seconds`.
    """
    plans, is_tree_like = [], has_light_cone_loop(program, paulis, is_mixed) is False
    for uses_messages in (True, False) if is_tree_like else (False,):
        try:
            plans.append(_plan_expectation_tape(is_mixed, max_seconds, program, paulis, uses_messages, is_gradient))
            max_seconds = plans[-1].tape.estimate_seconds(1)
        except UnsupportedRequestError:
            if not uses_messages and not plans:
                raise
    return min(plans, key=lambda plan: plan.tape.estimate_seconds(1))
