"""Closed-form one- and two-qubit expectation values, for commuting two-qubit gates between any one-qubit gates."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationMethod, SimulationResult
from ketlearn.backends.simulator.methods.tensor_network.gates import build_angle_inputs, get_folded_gates
from ketlearn.backends.simulator.requests import Expectations
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.derivatives import build_scatter_add_matrix
from ketlearn.circuits.program import BACK_QUARTER_TURN, QUARTER_TURN, Gate, Pauli, Program
from ketlearn.engine.commuting_phases import Couplings, fill_coherences
from ketlearn.engine.gram import split_into_aligned_slices
from ketlearn.noise.insertion import has_only_global_noise

# The measured time for a gate or a string on a whole batch, and for one coupling on one row.
_STEP_SECONDS, _COUPLING_SECONDS = 1e-5, 2e-8
_MAX_CHUNK_COUPLINGS = 1 << 20


class _ClosedFormPlan(NamedTuple):
    """A circuit as one-qubit gates `before` and `after` a graph of commuting two-qubit rotations."""

    before: list[Gate]
    after: list[Gate]
    axes: Any
    """For each qubit, 0 to 2 for the Pauli that its two-qubit gates commute with."""
    graph: Couplings
    angles: csr_array
    """The matrix that maps the program's angles to each coupling's angle."""


@lru_cache(maxsize=16)
def _plan_closed_form(program: Program) -> _ClosedFormPlan | None:
    """Split `program` into one-qubit gates before and after a layer of commuting two-qubit rotations.

    Return None if it does not have that structure, which the closed form for expectation values needs.
    """
    before: list[Gate] = []
    axes: dict[int, str] = {}
    trailing_gates: dict[int, list[Gate]] = defaultdict(list)
    slots = defaultdict(list)
    for gate in get_folded_gates(program, False):
        if gate.name not in ("rotation", "h", "cx", "cz") or len(gate.qubits) > 2:
            return None
        if len(gate.qubits) == 1:
            (trailing_gates[gate.qubits[0]] if gate.qubits[0] in axes else before).append(gate)
            continue
        for qubit, axis in zip(gate.qubits, gate.axes, strict=True):
            # A one-qubit gate between two-qubit gates must commute with them, so that it can be moved after them.
            if axes.setdefault(qubit, axis) != axis or any(earlier.axes != axis for earlier in trailing_gates[qubit]):
                return None
            if gate.name != "rotation":
                before.append(Gate("rotation", (qubit,), axis, QUARTER_TURN))
        for pair in (gate.qubits, gate.qubits[::-1]):
            slots[pair].append(gate.slot if gate.name == "rotation" else BACK_QUARTER_TURN)
    pairs = sorted(slots)
    owners, neighbours = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
    graph = Couplings(np.searchsorted(owners, np.arange(program.n_qubits + 1)), neighbours)
    entries = np.array([(k, slot) for k, pair in enumerate(pairs) for slot in slots[pair]], np.int64).reshape(-1, 2)
    angles = csr_array((np.ones(len(entries)), tuple(entries.T)), shape=(len(pairs), len(program.expressions)))
    axis_indices = np.array(["XYZ".index(axes.get(qubit, "Z")) for qubit in range(program.n_qubits)])
    return _ClosedFormPlan(
        before, [gate for gates in trailing_gates.values() for gate in gates], axis_indices, graph, angles
    )


def _rotate_bloch_vectors(vectors: Floats, gates: Sequence[Gate], angles: Floats) -> None:
    """Apply the one-qubit `gates` to the (qubits, 3, ..., rows) Bloch `vectors` in place. `angles` is (slots, rows)."""
    for gate in gates:
        vector = vectors[gate.qubits[0]]
        if gate.name == "h":
            vector[:] = vector[2].copy(), -vector[1], vector[0].copy()
        else:
            first, second = ("XYZ".index(gate.axes) + np.array([1, 2])) % 3
            rotated = (vector[first] + 1j * vector[second]) * np.exp(1j * angles[gate.slot])
            vector[first], vector[second] = rotated.real, rotated.imag


def _compute_expectations(plan: _ClosedFormPlan, batch: CircuitBatch, paulis: Sequence[Pauli]) -> Floats:
    """Return the (rows, strings) expectation values of `paulis`, each on at most two qubits, for `batch`."""
    n_qubits, n_rows = batch.n_qubits, len(batch.rows)
    angles, frames = build_angle_inputs(batch)[:, :n_rows], (plan.axes[:, None] + np.array([1, 2, 0], int)) % 3
    initial_vectors = np.zeros((n_qubits, 3, n_rows))
    initial_vectors[:, 2] = 1
    _rotate_bloch_vectors(initial_vectors, plan.before, angles)
    # In each qubit's local frame, its two-qubit gates rotate about Z. Observables are transformed into that frame.
    x, y, z = initial_vectors[np.arange(n_qubits)[:, None], frames].transpose(1, 0, 2)
    final_frames = np.repeat(np.eye(3)[frames].transpose(0, 2, 1)[..., None], n_rows, axis=3)
    _rotate_bloch_vectors(final_frames, plan.after, angles)

    couplings, owners = plan.angles @ angles, np.repeat(np.arange(n_qubits), np.diff(plan.graph.starts))
    fields = build_scatter_add_matrix(owners, n_qubits)
    local_coherence, phasors = (
        (x + 1j * y) * np.exp(1j * (fields @ couplings)),
        np.exp(-2j * np.ascontiguousarray(couplings.T)),
    )
    pairs = list(dict.fromkeys(pauli.qubits for pauli in paulis if len(pauli.qubits) == 2))
    singles, products = np.empty((n_rows, n_qubits), complex), np.empty((n_rows, len(pairs), 4), complex)
    fill_coherences(
        plan.graph, phasors, (1 - z.T).copy() / 2, np.array(pairs, np.int64).reshape(-1, 2), singles, products
    )

    coherence = local_coherence * singles.T
    tables: dict[tuple[int, ...], Floats] = {
        (qubit,): np.array([coherence[qubit].real, coherence[qubit].imag, z[qubit]]) for qubit in range(n_qubits)
    }
    for (u, v), (only_u, only_v, both, opposed) in zip(pairs, products.transpose(1, 2, 0), strict=True):
        mutual = phasors[:, (owners == u) & (plan.graph.neighbours == v)].prod(axis=1)
        u_z, z_v = (
            local_coherence[a] * spectator_product * (1 + z[b] - (1 - z[b]) * mutual) / 2
            for a, b, spectator_product in ((u, v, only_u), (v, u, only_v))
        )
        both, opposed = (
            local_coherence[u] * local_coherence[v] * both * mutual / 2,
            local_coherence[u] * local_coherence[v].conj() * opposed / 2,
        )
        tables[u, v] = np.array(
            [
                [(both + opposed).real, (both - opposed).imag, u_z.real],
                [(both + opposed).imag, (opposed - both).real, u_z.imag],
                [z_v.real, z_v.imag, z[u] * z[v]],
            ]
        )
    out = np.ones((n_rows, len(paulis)))
    for column, pauli in enumerate(paulis):
        table = tables.get(pauli.qubits, out[:, column])
        for qubit, axis in zip(*pauli, strict=True):
            table = np.einsum("ar,a...r->...r", final_frames[qubit, "XYZ".index(axis)], table)
        out[:, column] = table
    return out


def _estimate_expectations(
    request: Expectations, context: SimulationContext, max_seconds: float
) -> MethodEstimate | None:
    """Return the cost estimate for the expectation values of `request` from an analytic formula.

    The formula covers Pauli strings on at most two qubits, after one layer of commuting two-qubit rotations between
    one-qubit gates. Return None for any other request, under local noise, or if it cannot finish within `max_seconds`.
    """
    batch, paulis = request
    if not isinstance(batch, CircuitBatch) or not has_only_global_noise(context.noise):
        return None
    overhead_seconds = _STEP_SECONDS * (len(paulis) + 2 * batch.n_qubits + 100)
    if (
        max_seconds < overhead_seconds
        or any(len(pauli.qubits) > 2 for pauli in paulis)
        or not (plan := _plan_closed_form(batch.program))
    ):
        return None
    n_couplings, n_rows = len(plan.graph.neighbours) + 4 * batch.n_qubits, len(batch.rows)
    row_slices = split_into_aligned_slices(n_rows, max(8, _MAX_CHUNK_COUPLINGS // n_couplings))

    def compute_values() -> SimulationResult:
        batches = [batch._replace(rows=batch.rows[rows]) for rows in row_slices]
        return SimulationResult(
            np.vstack(context.workers.map(lambda chunk: _compute_expectations(plan, chunk, paulis), batches))
        )

    coupling_visits = n_couplings * (1 + sum(len(pauli.qubits) == 2 for pauli in paulis) / batch.n_qubits)
    memory = 16 * n_rows * len(paulis) + 64 * context.workers.count * row_slices[0].stop * (n_couplings + len(paulis))
    return MethodEstimate(
        len(row_slices) * overhead_seconds + _COUPLING_SECONDS * coupling_visits * n_rows,
        memory,
        compute_values,
        f"{batch.n_qubits} qubits",
    )


METHOD = SimulationMethod("closed form", {Expectations: _estimate_expectations})
