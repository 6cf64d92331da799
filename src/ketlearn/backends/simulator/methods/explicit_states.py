"""States supplied as amplitudes, density matrices or classical shadows, which need no circuit simulation."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ketlearn.arrays import Complexes, Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationMethod, SimulationResult
from ketlearn.backends.simulator.methods.statevector.assembler import compute_pauli_masks
from ketlearn.backends.simulator.requests import Expectations, Overlaps, States, get_operand_batches
from ketlearn.circuits.batches import CircuitBatch, DensityBatch, ShadowBatch, StateBatch
from ketlearn.circuits.program import STANDARD_ANGLES, Pauli, Program
from ketlearn.circuits.shadows import estimate_densities, estimate_expectations
from ketlearn.engine.gram import PRODUCT_SECONDS, compute_fidelities, compute_inner_products
from ketlearn.noise.insertion import has_only_global_noise
lazy from ketlearn.backends.simulator.dispatch import dispatch_request  # The method registry imports this module.


def _compute_states(request: States, context: SimulationContext) -> Complexes:
    """Return the tensor product of `copies` copies of each state in `request.batch`, with shape (rows, 2**n_qubits)."""
    rows, copies = request.batch
    product_states = reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).reshape(len(rows), -1), [rows] * copies)
    return product_states.astype(np.complex128)


def _compute_overlaps(request: Overlaps, context: SimulationContext) -> Floats:
    """Return the fidelities between the states of the two batches in `request`, raised to the number of copies."""
    (rows, copies), right, _ = request
    products = compute_fidelities(rows, right.rows if right else None, context.workers, context.memory_limit_bytes)
    return products if copies == 1 else np.power(products, copies, out=products)


def _compute_expectations(request: Expectations, context: SimulationContext) -> Floats:
    """Return the (rows, strings) expectation values of `request.paulis` in the product of copies of each state.

    Each is the product, over the registers, of the expectation values of the string's parts, which an empty circuit
    measures.
    """
    width, index_by_string, factor_indices = request.batch.register_qubits, dict[Pauli, int](), []
    for pauli in request.paulis:
        parts = defaultdict(list)
        for qubit, axis in zip(*pauli, strict=True):
            parts[qubit // width].append((qubit % width, axis))
        strings = (Pauli(tuple(q for q, _ in part), "".join(a for _, a in part)) for part in parts.values())
        factor_indices.append([index_by_string.setdefault(string, len(index_by_string)) for string in strings])
    if not index_by_string:
        return np.ones((len(request.batch.rows), len(factor_indices)))
    program = Program(width, 0, 0, (), STANDARD_ANGLES, (), (), has_initial_state=True)
    batch = CircuitBatch(program, np.ascontiguousarray(request.batch.rows, complex).view(float), np.empty(0))
    expectation_values = dispatch_request(
        Expectations(batch, tuple(index_by_string)), context._replace(precision="double")
    )
    return np.column_stack([expectation_values[:, indices].prod(axis=1) for indices in factor_indices])


def _compute_mixed_overlaps(request: Overlaps, context: SimulationContext) -> Floats:
    """Return Tr(rho sigma) for each pair of density matrices or shadows in `request`: the fidelity, if
    either is pure.
    """
    matrices = (
        estimate_densities(batch) if isinstance(batch, ShadowBatch) else batch.rows
        for batch in get_operand_batches(request)
    )
    left, *right = (
        (batch_matrices.real + batch_matrices.imag).reshape(len(batch_matrices), -1) for batch_matrices in matrices
    )
    return compute_inner_products(left, right[0] if right else None, context.workers, context.memory_limit_bytes)


def _compute_density_expectations(request: Expectations, context: SimulationContext) -> Floats:
    """Return the (rows, strings) expectation values of `request.paulis` in the density matrices of `request.batch`."""
    batch, columns = request.batch, []
    indices, bits = np.arange(2**batch.n_qubits), {qubit: qubit for qubit in range(batch.n_qubits)}
    for pauli in request.paulis:
        x_mask, z_mask = compute_pauli_masks(pauli, bits)
        signs, phase = (-1.0) ** np.bitwise_count(indices & z_mask), 1j ** (x_mask & z_mask).bit_count()
        columns.append((phase * (batch.rows[:, indices, indices ^ x_mask] @ signs)).real)
    return np.column_stack(columns)


_HANDLERS: dict[tuple[type, type], Callable[[Any, SimulationContext], Any]] = {
    (StateBatch, States): _compute_states,
    (StateBatch, Overlaps): _compute_overlaps,
    (StateBatch, Expectations): _compute_expectations,
    (DensityBatch, Overlaps): _compute_mixed_overlaps,
    (DensityBatch, Expectations): _compute_density_expectations,
    (ShadowBatch, Overlaps): _compute_mixed_overlaps,
    (ShadowBatch, Expectations): lambda request, context: estimate_expectations(*request),
}


def _estimate_request(request: Any, context: SimulationContext, _: float) -> MethodEstimate | None:
    """Return the estimate for `request` on explicit states, or None if its batch or its type is not supported.

    Raise ValueError if `context` has gate noise, or has shots and the batch is a classical shadow.
    """
    batch = request.batch
    handler = _HANDLERS.get((type(batch), type(request)))
    if handler is None:
        return None
    if not has_only_global_noise(context.noise):
        raise ValueError(
            "This feature map supplies amplitudes and has no gates for noise to follow. "
            "Use GlobalDepolarizing alone, or a map that is a circuit."
        )
    if isinstance(batch, ShadowBatch) and context.shots:
        raise ValueError("Classical shadows are measurements already, so they take no more shots. Use Simulator().")
    memory_bytes = 24 * len(batch.rows) << batch.n_qubits if handler is _compute_states else 0
    if handler is _compute_mixed_overlaps:
        memory_bytes = 32 * sum(len(batch.rows) for batch in get_operand_batches(request)) << 2 * batch.n_qubits
    return MethodEstimate(
        PRODUCT_SECONDS * batch.rows.size,
        memory_bytes,
        lambda: SimulationResult(handler(request, context)),
        f"{batch.n_qubits} qubits",
    )


METHOD: SimulationMethod = SimulationMethod(
    "given amplitudes", dict.fromkeys((States, Overlaps, Expectations), _estimate_request)
)
