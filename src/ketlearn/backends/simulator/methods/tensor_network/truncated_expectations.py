"""Expectation values within a tolerance: truncate the bonds, read the messages, and correct for loops."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationResult
from ketlearn.backends.simulator.methods.tensor_network.bond_search import (
    BONDS,
    CORRECTION_BONDS,
    MIXED_EXPONENT,
    PURE_EXPONENT,
    BondPlan,
    BondSearch,
    BondTrial,
    compute_local_weight,
    compute_min_errors,
    select_sample_indices,
)
from ketlearn.backends.simulator.methods.tensor_network.expectations import convert_pauli_strings, has_light_cone_loop
from ketlearn.backends.simulator.methods.tensor_network.gates import (
    apply_gates,
    build_angle_inputs,
    check_planning_time,
    get_folded_gates,
    select_light_cone_gates,
)
from ketlearn.backends.simulator.methods.tensor_network.loop_search import (
    compute_correction_floor,
    compute_loop_power,
    converge_with_loops,
)
from ketlearn.backends.simulator.methods.tensor_network.plan_cache import cache_network_plan, estimate_tape_bytes
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.program import Pauli, Program
from ketlearn.engine.network.interpreter import MIN_WEIGHT, NetworkTape, run_network_tape
from ketlearn.engine.network.loops import ExpectationReadout, ExpectationRecorder
from ketlearn.engine.network.recorder import TapeRecorder
from ketlearn.engine.network.truncation import TruncatedNetwork

# An error falls more slowly with a boundary's discarded weight than with a state's, so this power of it counts.
_BOUNDARY_WEIGHT_POWER = 0.6
# A mixed state's squared errors are linear in the weights, so one edge counts less in a mean over many sites.
_SITES_PER_FLOOR_EDGE = 10


class WeightReadout(NamedTuple):
    """Converts the last outputs of a truncated tensor-network simulation into discarded weights and error limits.

    Those outputs are the weights that boundary contractions discarded, and then the fraction of the squared norm that
    each bond truncation retained.
    """

    start: int
    boundary_count: int
    truncated_legs: list[int]
    string_length: int
    edge_count: int
    """The floor averages the weights of this many of the worst edges."""
    is_mixed: bool
    loop_power: float | None
    """None if the tape gives belief-propagation values, and not their correction."""

    @classmethod
    def from_network(
        cls, network: TruncatedNetwork, paulis: tuple[Pauli, ...], start: int, boundary_count: int, is_correction: bool
    ) -> WeightReadout:
        """Return the reader of the truncation amounts of `network`, on which the Pauli strings `paulis` are measured.

        The simulation's outputs from index `start` are the `boundary_count` weights that boundary contractions
        discarded, and then each truncation's retained fraction. `is_correction` says whether the simulation computes
        the loop correction to belief propagation.
        """
        string_length = max([1, *(len(pauli.qubits) for pauli in paulis)])
        loop_power = compute_loop_power(network.edges, string_length) if is_correction else None
        edge_count = string_length
        if network.is_mixed and not is_correction:
            site_count = len({qubit for pauli in paulis for qubit in pauli.qubits})
            edge_count = max(string_length, site_count // _SITES_PER_FLOOR_EDGE)
        sizes = string_length, edge_count
        return cls(start, boundary_count, network.truncated_legs, *sizes, network.is_mixed, loop_power)

    def read_weights(self, outputs: Floats) -> tuple[Floats, Floats]:
        """Return the total squared norm that bond truncations discarded, and a lower limit on the resulting error.

        `outputs`, the result of `run_network_tape`, has shape (..., outputs), and both results have its leading shape.
        """
        stop = self.start + self.boundary_count
        boundary_weights, state_weights = outputs[..., self.start : stop].clip(0), (1 - outputs[..., stop:]).clip(0)
        local_weight = compute_local_weight(state_weights, self.truncated_legs, self.edge_count)
        local_weight *= self.string_length / self.edge_count
        boundary_terms = (boundary_weights - MIN_WEIGHT).clip(0) ** (_BOUNDARY_WEIGHT_POWER * (self.loop_power or 1))
        total = state_weights.sum(axis=-1) + boundary_terms.sum(axis=-1)
        floor = compute_min_errors(local_weight, self.string_length, self.is_mixed)
        if self.loop_power is None:
            return total, floor
        return total, compute_correction_floor(floor, boundary_weights, self.loop_power)


@cache_network_plan
def _plan_truncated_tape(
    recorder: TapeRecorder, program: Program, paulis: tuple[Pauli, ...], bond: int, is_correction: bool
) -> tuple[NetworkTape, ExpectationReadout, WeightReadout]:
    """Record the tensor operations for the expectation values of `paulis` after `program`, at bond dimension `bond`.

    Return the operations as a `NetworkTape`, and the objects that convert its outputs to expectation values and to
    discarded weights. The values are those of belief propagation or, if `is_correction`, their correction for loops.
    """
    network, expectations = TruncatedNetwork(recorder, bond), ExpectationRecorder(convert_pauli_strings(paulis))
    apply_gates(network, select_light_cone_gates(get_folded_gates(program, network.is_mixed), paulis, network.is_mixed))
    if has_light_cone_loop(program, paulis, network.is_mixed):
        network.converge_messages()
    if is_correction:
        expectations.add_loop_correction(network, bond)
    else:
        expectations.add_beliefs(network)
    tape = recorder.build_tape(expectations.outputs + expectations.discarded_weights + network.retained_fractions)
    sizes = 4 * len(expectations.outputs), len(expectations.discarded_weights)
    return tape, expectations.build_readout(), WeightReadout.from_network(network, paulis, *sizes, is_correction)


def estimate_truncated_expectations(
    context: SimulationContext, batch: CircuitBatch, paulis: tuple[Pauli, ...], is_mixed: bool, max_seconds: float
) -> MethodEstimate:
    """Return the cost estimate for the expectation values of `paulis`, from a tensor network of limited bond dimension.

    The bond dimension is raised on a sample of the rows of `batch` until the error is within `context.tolerance`.
    `is_mixed` selects density matrices. Raise `UnsupportedRequestError` if all rows cannot meet the tolerance within
    `max_seconds`.
    """
    program, row_count, tolerance = batch.program, len(batch.rows), context.tolerance or 0.0
    check_planning_time(select_light_cone_gates(get_folded_gates(program, is_mixed), paulis, is_mixed), False, context)

    def plan_bond(is_correction: bool, bond: int, time_limit: float) -> BondPlan:
        tape, readout, weight_readout = _plan_truncated_tape(is_mixed, time_limit, program, paulis, bond, is_correction)

        def run_rows(row_indices: Indices) -> BondTrial:
            inputs = build_angle_inputs(batch._replace(rows=batch.rows[row_indices]), is_mixed)
            outputs = run_network_tape(tape, inputs[None], context.workers)[0, : len(row_indices)].real
            return BondTrial(readout.compute_expectations(outputs), *weight_readout.read_weights(outputs))

        return BondPlan(run_rows, tape.estimate_seconds, estimate_tape_bytes(tape, row_count, context.workers))

    def build_search(is_correction: bool) -> BondSearch:
        exponent = MIXED_EXPONENT if is_mixed or is_correction else PURE_EXPONENT
        bonds = CORRECTION_BONDS if is_correction else BONDS
        return BondSearch(partial(plan_bond, is_correction), exponent, row_count, max_seconds, context, bonds=bonds)

    search = build_search(is_correction=False)
    loop_search = build_search(is_correction=True) if has_light_cone_loop(program, paulis, is_mixed) else None
    sample_indices = select_sample_indices(row_count)
    sample = converge_with_loops(search, loop_search, sample_indices, tolerance)

    def run_all_rows() -> SimulationResult:
        values, error = np.empty((row_count, len(paulis))), float(sample.errors.max())
        values[sample_indices] = sample.values
        if len(other_indices := np.setdiff1d(np.arange(row_count), sample_indices)):
            values[other_indices], errors = converge_with_loops(search, loop_search, other_indices, tolerance)
            error = max(error, float(errors.max()))
        return SimulationResult(values.clip(-1, 1), error)

    searches = [search, loop_search] if loop_search else [search]
    return MethodEstimate(
        sum(bond_search.seconds for bond_search in searches),
        max(bond_search.memory for bond_search in searches),
        run_all_rows,
        f"bond {search.bond}" + (", corrected for loops" if loop_search else ""),
        float(sample.errors.max()),
    )
