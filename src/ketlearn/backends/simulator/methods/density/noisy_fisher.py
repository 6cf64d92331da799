"""Fisher terms under noise, as the Hadamard tests that a device would run.

For generators B (of row x) and C (of row y), the circuit is the light cone of C on y, C controlled by an ancilla,
the cone undone, the cone of B on x, and B controlled. The ancilla and its two gates are ideal. The mean outcome is
an inner product of two Pauli vectors: B carried back through x's cone, and (C rho + rho C) / 2 carried back through
y's inverse cone. The two orders of x and y are averaged.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, cache_plan
from ketlearn.backends.simulator.methods.density.mixed_states import ProcessSet, build_estimate
from ketlearn.backends.simulator.methods.density.noisy_states import (
    PlanKey,
    average_orders,
    build_noisy_circuit,
    compute_batch_signals,
    fill_final_states,
    make_plan_key,
)
from ketlearn.backends.simulator.methods.density.processes import build_process, make_expectation_gate
from ketlearn.backends.simulator.requests import FisherKernelValues, get_operand_batches
from ketlearn.backends.simulator.sampling.hadamard_tests import sum_hadamard_tests
from ketlearn.circuits.derivatives import WeightOccurrences
from ketlearn.circuits.program import Pauli, invert_gates
from ketlearn.circuits.transfer import PAULI_LETTERS, compute_pauli_products, make_channel_gate
from ketlearn.engine.gram import FeatureBlock, compute_pairwise_matrix, make_product_sum_combiner


class _Occurrence(NamedTuple):
    """The density-matrix gate sequences for one occurrence of a weight in a gate."""

    occurrence_index: int
    observable: ProcessSet
    state: ProcessSet
    mean: ProcessSet


def _build_anticommutator_transfer(axes: str) -> Floats:
    """Return the Pauli transfer matrix of rho -> (P rho + rho P) / 2, for the Pauli string P that `axes` spells."""
    products, powers = compute_pauli_products(axes)
    matrix = np.zeros((len(products), len(products)))
    matrix[products, np.arange(len(products))] = np.array([1.0, 0, -1, 0])[powers]
    return matrix


@cache_plan
def _plan_fisher_processes(key: PlanKey) -> tuple[WeightOccurrences, dict[int, list[_Occurrence]]]:
    """Return the chain rule of the program in `key`, and by weight index the processes (sequences of gates and
    channels) to simulate for each gate that uses the weight.

    `key` is (program, weights, noise). Each gate has three density-matrix processes: the observable and the state of
    its Hadamard test, and the expectation value of its generator.
    """
    noiseless, circuit = key[0], build_noisy_circuit(key)
    positions = [position for position, gate in enumerate(circuit.program.gates) if gate.name != "channel"]
    chain, plan = WeightOccurrences.from_gates(noiseless, noiseless.gates), defaultdict(list)
    gates = [noiseless.gates[k] for k in chain.angles]
    cones = [
        circuit.cones.compute_cone(g.qubits, g.axes, positions[k]) for g, k in zip(gates, chain.angles, strict=True)
    ]
    for weight, indices in chain.group_by_weight().items():
        qubits = frozenset().union(*(cones[index].qubits for index in indices))
        for index in indices:
            gate, cone = gates[index], cones[index]
            letters = dict(zip(gate.qubits, gate.axes, strict=True))
            forward_gates, inverse_gates = circuit.get_gates(cone.positions), circuit.get_inverse_gates(cone.positions)
            generator = [
                make_channel_gate((q,), np.outer(np.eye(4)[PAULI_LETTERS.index(letters.get(q, "I"))], [1, 0, 0, 0]))
                for q in qubits
            ]
            processes = (
                build_process(generator + invert_gates(forward_gates), qubits),
                build_process(
                    [
                        *forward_gates,
                        make_channel_gate(gate.qubits, _build_anticommutator_transfer(gate.axes)),
                        *inverse_gates,
                    ],
                    qubits,
                ),
                build_process([*forward_gates, make_expectation_gate(Pauli(gate.qubits, gate.axes), ())], cone.qubits),
            )
            plan[weight].append(_Occurrence(index, *(ProcessSet([process]) for process in processes)))
    return chain, dict(plan)


class _FisherOperand(NamedTuple):
    """The values on which a batch's gate angles depend, and each trainable angle's derivative by its weight on each
    row.
    """

    signals: Floats
    derivatives: Floats


def _compute_ordered_term(
    context: SimulationContext,
    occurrences: Sequence[_Occurrence],
    operands: tuple[_FisherOperand, _FisherOperand],
    memory_limit_bytes: int,
) -> Floats:
    """Return the matrix of one weight's Hadamard tests between the rows of the two `operands`, in that order.

    `occurrences` has the processes of each gate that uses the weight. The first operand supplies the observables, and
    the second the states.
    """

    def fill_rows(operand: int, rows: range, out: Floats) -> None:
        out[:] = 0
        for occurrence in occurrences:
            derivative = operands[operand].derivatives[occurrence.occurrence_index][rows.start : rows.stop]
            vectors = np.empty((len(derivative), out.shape[1]))
            fill_final_states(
                context,
                occurrence.state if operand else occurrence.observable,
                operands[operand].signals,
                rows,
                vectors,
            )
            vectors *= derivative[:, None]
            out[: len(derivative)] += vectors

    size = occurrences[0].state.n_entries
    sizes = len(operands[0].signals), len(operands[1].signals)
    return compute_pairwise_matrix(
        [FeatureBlock(fill_rows, size, 8 * size)],
        *sizes,
        make_product_sum_combiner(context.workers),
        context.workers,
        memory_limit_bytes // 2,
    )


def estimate_fisher_kernel(request: FisherKernelValues, context: SimulationContext, _: float) -> MethodEstimate | None:
    """Return the estimate for the Fisher kernel matrix in `request` under noise, or None if `context` has no noise."""
    if not context.noise:
        return None
    n_rows = [len(batch.rows) for batch in get_operand_batches(request)]
    usages = [
        (occurrence.state, 32, 2 * sum(n_rows))
        for occurrences in _plan_fisher_processes(make_plan_key(context, request.batch))[1].values()
        for occurrence in occurrences
    ]
    return build_estimate(
        usages, context, 32 * n_rows[0] * n_rows[-1], partial(_compute_fisher_kernel, request, context)
    )


def _compute_fisher_kernel(request: FisherKernelValues, context: SimulationContext) -> Floats:
    """Return the Fisher kernel matrix in `request` under the noise of `context`, as a sum of Hadamard tests."""
    key = make_plan_key(context, request.batch)
    chain, plan = _plan_fisher_processes(key)
    signals = [compute_batch_signals(build_noisy_circuit(key).signals, batch) for batch in get_operand_batches(request)]
    memory_limit_bytes = context.memory_limit_bytes - 16 * len(signals[0]) * len(signals[-1])

    def compute_mean(operand: _FisherOperand, occurrence: _Occurrence) -> Floats:
        """Return each row's expectation value of the generator of `occurrence`, times the derivative of its angle."""
        return (
            operand.derivatives[occurrence.occurrence_index]
            * occurrence.mean.advance_states(context, operand.signals, None, True)[:, 0, 0]
        )

    def compute_term(weight: int, derivatives: list[Floats]) -> tuple[Floats, list[Any]]:
        """Return the kernel matrix's term for `weight`, and each operand's mean of its generator if the form is
        centred.
        """
        operands = list(map(_FisherOperand, signals, derivatives, strict=True))
        forward = _compute_ordered_term(context, plan[weight], (operands[0], operands[-1]), memory_limit_bytes)
        backward = (
            _compute_ordered_term(context, plan[weight], (operands[-1], operands[0]), memory_limit_bytes)
            if request.right
            else None
        )
        means = [
            sum(compute_mean(operand, occurrence) for occurrence in plan[weight])
            for operand in operands
            if request.form.centered
        ]
        return average_orders(forward, backward), means

    return sum_hadamard_tests(request, context, chain, compute_term)
