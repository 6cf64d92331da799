"""Exact overlaps and expectations under noise."""

from functools import lru_cache, partial

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, cache_plan
from ketlearn.backends.simulator.methods.density.mixed_states import ProcessSet, build_estimate
from ketlearn.backends.simulator.methods.density.noisy_circuit import NoisyCircuit
from ketlearn.backends.simulator.methods.density.processes import build_process, make_expectation_gate
from ketlearn.backends.simulator.methods.density.signals import Signals
from ketlearn.backends.simulator.requests import Expectations, Overlaps, get_operand_batches
from ketlearn.circuits.batches import Batch, CircuitBatch
from ketlearn.circuits.cones import group_cones, group_connected_hyperedges
from ketlearn.circuits.program import Pauli, Program, invert_gates
from ketlearn.circuits.transfer import make_channel_gate
from ketlearn.engine.gram import CombineFunction, FeatureBlock, compute_pairwise_matrix, make_product_sum_combiner
from ketlearn.noise import Noise
from ketlearn.noise.insertion import combine_readout_errors, has_only_global_noise, insert_noise
from ketlearn.noise.validation import check_noise

# Components are packed up to this width: below it, a pass over the kernel matrix costs more than the product.
_PACKED_QUBITS = 3

PlanKey = tuple[Program, tuple[float, ...], tuple[Noise, ...]]


def make_plan_key(context: SimulationContext, batch: CircuitBatch) -> PlanKey:
    """Return the key under which the gate sequences for `batch` are cached: its program, its weights and `context`'s
    noise.
    """
    return batch.program, tuple(batch.weights.tolist()), context.noise


@lru_cache(maxsize=8)
def build_noisy_circuit(key: PlanKey) -> NoisyCircuit:
    """Return the program in `key` with the key's noise inserted and its weights bound."""
    program, weights, noises = key
    check_noise(noises, [program], n_ancillas=1)
    return NoisyCircuit(insert_noise(program, noises), weights)


@lru_cache(maxsize=8)
def _check_noise_without_ancilla(program: Program, noises: tuple[Noise, ...]) -> None:
    """Raise an error if `noises` does not fit the qubits and gates of `program`, run without an ancilla."""
    check_noise(noises, [program])


def compute_batch_signals(signals: Signals, batch: Batch) -> Floats:
    """Evaluate `signals` on the rows of `batch` as one time step, and return shape (rows, 1, signals).

    The signals are the inputs, followed by each angle expression that is not linear in them.
    """
    return signals.compute_signals(batch.rows[:, None])


def fill_final_states(
    context: SimulationContext, processes: ProcessSet, signals: Floats, rows: range, out: Floats
) -> None:
    """Write to `out` the density matrices, in the Pauli basis, that the gate sequences `processes` prepare from |0...0>
    for each of `rows`.

    `signals` has each row's values on which the angles depend. Rows beyond its end are padding, and are not written.
    """
    row_signals = signals[rows.start : rows.stop]
    processes.advance_states(context, row_signals, out[: len(row_signals)], fresh=True)


def average_orders(forward: Floats, backward: Floats | None) -> Floats:
    """Return (forward + backward.T) / 2, computed in place in `forward`. If `backward` is None, symmetrise
    `forward`.
    """
    if backward is not None:
        forward += backward.T
        forward /= 2
        return forward
    for start in range(0, len(forward), 256):
        rows = slice(start, start + 256)
        forward[rows, start:] = mean = (forward[rows, start:] + forward[start:, rows].T) / 2
        forward[start:, rows] = mean.T
    return forward


def _make_product_combiner(context: SimulationContext) -> CombineFunction:
    """Return the callback for `compute_pairwise_matrix` that multiplies the feature blocks' real inner products."""
    combine_first_block = make_product_sum_combiner(context.workers)

    def combine_block(left: Floats, right: Floats | None, out: Floats, block: int, rows: range, columns: range) -> None:
        def multiply_row_slice(row_slice: slice) -> None:
            start = row_slice.start if right is None else 0
            out[row_slice, start:] *= left[row_slice] @ (left if right is None else right)[start:].T

        if block == 0:
            combine_first_block(left, right, out, block, rows, columns)
        else:
            context.workers.map(multiply_row_slice, context.split_rows(len(left)))

    return combine_block


@lru_cache(maxsize=8)
def _plan_overlaps(key: PlanKey) -> list[tuple[ProcessSet, ProcessSet]]:
    """Return two processes (sequences of gates and channels) for each connected group of qubits in the circuit of
    `key`.

    The first prepares the group's state. The second gives the effect of its inverse circuit and an all-zero readout.
    """
    circuit = build_noisy_circuit(key)
    gates, n_qubits = circuit.program.gates, circuit.program.n_qubits
    edges = [gate.qubits for gate in gates] + [(qubit,) for qubit in range(n_qubits)]  # An idle qubit is misread too.
    plans = []
    for positions, qubits in group_connected_hyperedges(edges, n_qubits, _PACKED_QUBITS):
        gate_positions = [position for position in positions if position < len(gates)]
        errors = [combine_readout_errors(key[2], qubit) for qubit in qubits]
        zeros = [make_channel_gate((q,), np.diag([1 + a, 0, 0, b])) for q, (a, b) in zip(qubits, errors, strict=True)]
        state, effect = (
            circuit.get_gates(gate_positions),
            zeros + invert_gates(circuit.get_inverse_gates(gate_positions)),
        )
        plans.append((ProcessSet([build_process(state, qubits)]), ProcessSet([build_process(effect, qubits)])))
    return plans


def _compute_noisy_overlaps(
    context: SimulationContext, left: CircuitBatch, right: CircuitBatch | None, protocol: str
) -> Floats:
    """Return the noisy overlaps between the rows of `left` and `right`, or of `left` with itself if `right` is None.

    `protocol` is "swap" or "inversion". Inversion tests are averaged over the two orders of each pair.
    """
    key = make_plan_key(context, left)
    plans = _plan_overlaps(key)
    left_signals = compute_batch_signals(build_noisy_circuit(key).signals, left)
    right_signals = compute_batch_signals(build_noisy_circuit(key).signals, right) if right else left_signals

    def compute_products(operands: tuple[Floats, Floats], is_gram: bool, memory_limit_bytes: int) -> Floats:
        def build_block(state: ProcessSet, effect: ProcessSet) -> FeatureBlock:
            def fill_rows(operand: int, rows: range, out: Floats) -> None:
                fill_final_states(
                    context, effect if operand and protocol == "inversion" else state, operands[operand], rows, out
                )
                out[: len(operands[operand]) - rows.start] *= 2 ** (-state.width / 2)

            return FeatureBlock(fill_rows, state.n_entries, 8 * state.n_entries)

        sizes = len(operands[0]), None if is_gram else len(operands[1])
        return compute_pairwise_matrix(
            [build_block(*plan) for plan in plans],
            *sizes,
            _make_product_combiner(context),
            context.workers,
            memory_limit_bytes,
        )

    if protocol == "swap":
        return compute_products((left_signals, right_signals), right is None, context.memory_limit_bytes)
    forward = compute_products((left_signals, right_signals), False, context.memory_limit_bytes)
    if right is None:
        return average_orders(forward, None)
    backward = compute_products((right_signals, left_signals), False, context.memory_limit_bytes - forward.nbytes)
    return average_orders(forward, backward)


def estimate_overlaps(request: Overlaps, context: SimulationContext, _: float) -> MethodEstimate | None:
    """Return the estimate for the overlaps in `request` under noise, or None if the noise of `context` is
    only global.
    """
    if has_only_global_noise(context.noise):
        return None
    key, n_rows = make_plan_key(context, request.batch), sum(len(batch.rows) for batch in get_operand_batches(request))
    if request.protocol != "swap":
        _check_noise_without_ancilla(key[0], key[2])
    usages = [(state, 16, 2 * n_rows) for state, _ in _plan_overlaps(key)]
    return build_estimate(usages, context, 0, partial(_compute_noisy_overlaps, context, *request))


@cache_plan
def _plan_expectations(key: PlanKey, paulis: tuple[Pauli, ...]) -> tuple[ProcessSet, list[int]]:
    """Return a process (a sequence of gates and channels) for each group of light cones of `paulis`, and the index in
    `paulis` of each expectation value that the processes output.
    """
    _check_noise_without_ancilla(key[0], key[2])
    circuit = build_noisy_circuit(key)
    cones = sorted(
        enumerate(circuit.cones.compute_cone(*pauli) for pauli in paulis), key=lambda pair: -len(pair[1].qubits)
    )
    groups = group_cones(cones, width=0)  # A cone inside another adds almost nothing to it.
    processes = [
        build_process(
            circuit.get_gates(cone.positions) + [make_expectation_gate(paulis[k], key[2]) for k in indices],
            cone.qubits or {0},
        )
        for cone, indices in groups
    ]
    return ProcessSet(processes), [index for _, indices in groups for index in indices]


def estimate_expectations(request: Expectations, context: SimulationContext, _: float) -> MethodEstimate | None:
    """Return the estimate for the expectation values in `request` under noise, or None if the noise is only global."""
    if has_only_global_noise(context.noise):
        return None
    key, n_rows = make_plan_key(context, request.batch), len(request.batch.rows)
    processes, order = _plan_expectations(key, request.paulis)

    def compute_expectations() -> Floats:
        values = processes.advance_states(
            context, compute_batch_signals(build_noisy_circuit(key).signals, request.batch), None, fresh=True
        )
        return np.ascontiguousarray(values[:, 0, np.argsort(order)])

    return build_estimate([(processes, 0, n_rows)], context, 16 * n_rows * len(request.paulis), compute_expectations)
