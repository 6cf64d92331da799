"""Tapes for adjoint gradients. Each light cone runs forward, applies its observable, and runs back with its costate."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.backends.simulator.lanes import build_tape_inputs
from ketlearn.backends.simulator.method_protocol import cache_plan
from ketlearn.backends.simulator.methods.statevector.state_plans import find_covering_cones
from ketlearn.backends.simulator.methods.statevector.tape_selection import TapeWriter, select_tape_writer
from ketlearn.backends.simulator.methods.statevector.tapes import AnyTape, run_tape_on_rows
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.cones import check_statevector_width
from ketlearn.circuits.derivatives import WeightOccurrences
from ketlearn.circuits.fusion import fuse_program_gates
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.program import Pauli, Program
from ketlearn.engine.statevector.adjoint import apply_chain_rule
from ketlearn.engine.statevector.tape import TapeInputs
from ketlearn.runtime.threads import Workers


class GradientPlan(NamedTuple):
    """A circuit encoded for adjoint differentiation, and the chain rule from derivatives by angles to derivatives by
    weights.
    """

    tape: AnyTape
    """Its first results are the sums' values, and each of the rest is one sum's derivative by one angle."""
    chain: WeightOccurrences
    """The derivatives of those angles by the weights."""
    sources: Integers
    targets: Integers
    """For each occurrence of a weight in `chain`, its index among the results and in a flat (sums, weights) array."""
    n_sums: int

    def compute_weight_derivatives(self, batch: CircuitBatch, results: Floats) -> Floats:
        """Return the (rows, observables, weights) derivatives for `batch`, from the encoded circuit's (rows, n_results)
        `results`.
        """
        factors, shape = self.chain.compute_derivatives(batch.rows, batch.weights), (self.n_sums, len(batch.weights))
        flat = apply_chain_rule(results, self.sources, factors, self.targets, shape[0] * shape[1])
        return flat.reshape(len(results), *shape)


class JacobianPlan(NamedTuple):
    """A circuit encoded to differentiate some observables, with their Pauli coefficients and constant offsets."""

    gradients: GradientPlan
    coefficients: Floats
    """The coefficients of the strings of each observable, concatenated."""
    offsets: Floats

    def evaluate_batch(self, batch: CircuitBatch, workers: Workers) -> tuple[Floats, Floats]:
        """Return the observables' (rows, observables) values on `batch`, and their (rows, observables, weights)
        Jacobian.
        """
        varying, fixed, amplitudes = build_tape_inputs(batch.program, batch.rows, batch.weights)
        inputs = TapeInputs(varying, np.concatenate([fixed, self.coefficients]), amplitudes)
        results = run_tape_on_rows(self.gradients.tape, inputs, len(batch.rows), workers)
        return results[:, : len(self.offsets)] + self.offsets, self.gradients.compute_weight_derivatives(batch, results)


def _build_gradient_plan(program: Program, writer: TapeWriter, n_sums: int) -> GradientPlan:
    """Return the circuit that `writer` encoded to differentiate `n_sums` observables, with the chain rule
    of `program`.
    """
    sums, slots = np.array(list(writer.derivative_indices), np.int64).reshape(-1, 2).T
    chain = WeightOccurrences(program, slots)
    targets = sums[chain.angles] * program.n_weights + chain.weights
    return GradientPlan(writer.build_tape(n_sums + len(slots)), chain, n_sums + chain.angles, targets, n_sums)


@cache_plan
def plan_gradients(
    program: Program, sums: tuple[tuple[Pauli, ...], ...], coefficients_vary: bool, precision: str
) -> GradientPlan:
    """Encode `program` to compute the values and derivatives of `sums`, each a tuple of one observable's Pauli strings.

    The strings' coefficients follow the program's angles in the `TapeInputs`: in `varying` if `coefficients_vary`, and
    otherwise in `fixed`.
    """
    cones = [find_covering_cones(program, strings) if strings else [] for strings in sums]
    writer = select_tape_writer(program, [cone[:2] for sum_cones in cones for cone in sum_cones], precision, len(sums))
    first_source = (
        program.angles.n_varying if coefficients_vary else len(program.expressions) - program.angles.n_varying
    )
    for sum_index, strings in enumerate(sums):
        for gates, qubits, pauli_indices in cones[sum_index]:
            writer.add_state(gates, qubits)
            writer.add_observable(
                [(strings[k], first_source + k if coefficients_vary else ~(first_source + k)) for k in pauli_indices],
                sum_index,
            )
            writer.add_adjoint_sweep(sum_index)
        first_source += len(strings)
    return _build_gradient_plan(program, writer, len(sums))


def plan_jacobian(program: Program, observables: Observables, precision: str) -> JacobianPlan:
    """Plan the Jacobian of `observables` by the weights of `program`, with one adjoint sweep for each observable."""
    coefficient_rows = observables.coefficients.T
    sums = tuple([tuple(compress(observables.paulis, coefficients)) for coefficients in coefficient_rows.tolist()])
    return JacobianPlan(
        plan_gradients(program, sums, False, precision), coefficient_rows[coefficient_rows != 0], observables.offsets
    )


@cache_plan
def plan_state_gradient(program: Program, precision: str) -> GradientPlan:
    """Plan the derivatives of 2 Re <costate|state> by the weights of `program`, for a costate supplied at run time.

    The state has the same global phase as in `plan_state`.
    """
    check_statevector_width(program.n_qubits, "the circuit")
    gates, qubits = fuse_program_gates(program), range(program.n_qubits)
    writer = select_tape_writer(program, [(gates, qubits)], precision, 1)
    writer.add_state(gates, qubits)
    writer.add_costate_input()
    writer.add_adjoint_sweep(0)
    return _build_gradient_plan(program, writer, 1)
