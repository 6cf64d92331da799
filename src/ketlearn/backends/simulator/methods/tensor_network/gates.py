"""Apply a program's gates to a network, each as a sum of products of one-qubit operators."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ketlearn.arrays import PAULIS, Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.lanes import pad_rows
from ketlearn.backends.simulator.method_protocol import UnsupportedRequestError
from ketlearn.backends.simulator.noisy_steps import fold_narrow_parities
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.fusion import commutes_with_axes, fold_parities, merge_gate_axes
from ketlearn.circuits.program import ANY_AXIS, Gate, Pauli, Program, decode_square_matrix
from ketlearn.circuits.transfer import PAULI_LETTERS, build_rotation_transfer, compute_kraus_transfer, make_channel_gate
from ketlearn.engine.network.recorder import NetworkTooLargeError, Tensor
from ketlearn.engine.network.state import Network, TwoQubitGate
from ketlearn.noise import Noise
from ketlearn.noise.insertion import combine_readout_errors

Factors = tuple[NDArray[Any], ...]
"""For each qubit, (previous term, next term, out, in). A rotation's first "previous" runs over (1, cos, sin)."""

# A gate with more entries than this is not factorized.
_MAX_GATE_SIZE = 1 << 16
# The measured time to record one truncation, and the limit on recording one tape.
_TRUNCATION_SECONDS, _MAX_PLANNING_SECONDS = 4e-4, 30.0


def _factorize_matrices(matrices: NDArray[Any], order: Sequence[int]) -> Factors:
    """Split the multi-qubit `matrices` into a matrix product operator, with one tensor for each qubit in `order`.

    Each tensor has the axes (previous term, next term, out, in), with the fewest terms that are exact.

    `matrices` has shape (coefficients, out, in), and the lowest digit of `out` and `in` is the gate's first qubit.
    """
    n = len(order)
    size = round(matrices.shape[1] ** (1 / n))
    axes = [axis for index in order for axis in (n - index, 2 * n - index)]
    remainder, factors = matrices.reshape(-1, *[size] * 2 * n).transpose(0, *axes), []
    for _ in range(n - 1):
        left, singular_values, right = np.linalg.svd(
            remainder.reshape(len(remainder) * size**2, -1), full_matrices=False
        )
        retained_mask = singular_values > 1e-14 * singular_values[0]
        factors.append(
            (left * singular_values)[:, retained_mask].reshape(len(remainder), size, size, -1).transpose(0, 3, 1, 2)
        )
        remainder = right[retained_mask]
    return (*factors, remainder.reshape(-1, 1, size, size))


def _factorize_pure_rotation(axes: str) -> Factors:
    """Return the rotation cos - i sin P as one tensor for each qubit, where `axes` spells the Pauli string P.

    The tensors form a matrix product operator of two terms, with the axes (previous term, next term, out, in). The
    first tensor's first axis runs over (1, cos, sin).
    """
    factors = [np.einsum("ab,aij->abij", np.eye(2), PAULIS[[0, PAULI_LETTERS.index(axis)]]) for axis in axes]
    factors[-1] = factors[-1].sum(axis=1, keepdims=True)
    factors[0] = np.tensordot([[0, 0], [1, 0], [0, -1j]], factors[0], 1)
    return tuple(factors)


@lru_cache(maxsize=4096)
def _factorize_gate(name: str, axes: str, data: bytes, order: tuple[int, ...], is_mixed: bool) -> Factors:
    """Return a gate as a matrix product operator: one tensor for each of its qubits, in `order`.

    The operator is the gate's Pauli transfer matrix if `is_mixed`, and otherwise its unitary. If `name` is "rotation",
    the Pauli letters `axes` define the gate, and otherwise the matrix bytes `data` do. Raise `NetworkTooLargeError` if
    the matrix is too large to factorize.
    """
    if name == "rotation" and not is_mixed:
        return _factorize_pure_rotation("".join(axes[index] for index in order))
    if (16 if is_mixed else 4) ** len(order) > _MAX_GATE_SIZE:
        raise NetworkTooLargeError((16 if is_mixed else 4) ** len(order))
    if name == "rotation":
        constant_part, *trigonometric_parts = (
            build_rotation_transfer(axes, *cos_sin) for cos_sin in ((0, 0), (1, 0), (0, 1))
        )
        return _factorize_matrices(
            np.array([constant_part, *(transfer - constant_part for transfer in trigonometric_parts)]), order
        )
    if name == "channel":
        return _factorize_matrices(decode_square_matrix(data)[None], order)
    unitary = decode_square_matrix(data, complex)
    return _factorize_matrices((compute_kraus_transfer([unitary]) if is_mixed else unitary)[None], order)


def apply_gates(network: Network, gates: Sequence[Gate], chain_positions: Mapping[int, int] | None = None) -> None:
    """Record the tensor operations that apply `gates` to `network`. Their input k is the program's angle k.

    The tensors of any two qubits that share a gate are joined by an edge. If `chain_positions` maps each qubit to its
    position in a matrix product state, only neighbours are joined, and a gate passes through the sites between its
    qubits.
    """
    recorder = network.recorder
    identity = np.eye(4 if network.is_mixed else 2)
    for gate in gates:
        positions = gate.qubits if chain_positions is None else [chain_positions[qubit] for qubit in gate.qubits]
        order = tuple(sorted(range(len(positions)), key=positions.__getitem__))
        data = gate.matrix or gate.transfer
        site_arrays = dict(
            zip(sorted(positions), _factorize_gate(gate.name, gate.axes, data, order, network.is_mixed), strict=True)
        )
        sites = list(site_arrays) if chain_positions is None else list(range(min(site_arrays), max(site_arrays) + 1))
        factors: list[Tensor] = []
        for site in sites:
            if (array := site_arrays.get(site)) is None:
                array = np.multiply.outer(np.eye(factors[-1].get_dimension("next")), identity)
            legs: tuple[str, ...] = ("previous", "next", "out", "in")
            if site == sites[-1]:
                array, legs = array[:, 0], ("previous", "out", "in")
            if factors:
                factors.append(recorder.add_constant(array, *legs))
            elif gate.name == "rotation":
                factors.append(
                    recorder.contract(recorder.add_phasor(gate.slot, "previous"), recorder.add_constant(array, *legs))
                )
            else:
                factors.append(recorder.add_constant(array[0], *legs[1:]))
        if len(sites) == 1:
            network.apply_matrix(sites[0], factors[0])
        elif len(sites) == 2:
            first, second = (factor.with_legs("term", "out", "in") for factor in factors)
            network.apply_two_qubit_gate(TwoQubitGate((sites[0], sites[1]), (first, second)))
        else:
            network.apply_path(sites, factors)
    network.flush_gates()


def build_angle_inputs(batch: CircuitBatch, is_mixed: bool = False) -> Floats:
    """Return the gate angles of `batch`, with shape (angles, rows padded to LANES), as inputs of a `NetworkTape`.

    The recorded operations take the cosine and sine of half of each input. So if `is_mixed`, the angles are doubled, as
    Pauli transfer matrices require.
    """
    program = batch.program
    angles = program.angles.gather_values(program.angles.evaluate_reduced(pad_rows(batch.rows), batch.weights))
    return 2 * angles if is_mixed else angles


@lru_cache(maxsize=16)
def get_folded_gates(program: Program, is_mixed: bool) -> list[Gate]:
    """Return the gates of `program`, with each sequence cx, rz, cx merged into one multi-qubit Z rotation.

    If `is_mixed` and any merged rotation would have too large a Pauli transfer matrix, return the gates unmerged.
    """
    return (fold_narrow_parities if is_mixed else fold_parities)(program.gates)


def build_readout_channels(noises: Sequence[Noise], n_qubits: int) -> list[Gate]:
    """Return the readout errors in `noises` as final channels, each an affine map of one qubit's expectation values."""
    errors = ((qubit, *combine_readout_errors(noises, qubit)) for qubit in range(n_qubits))
    return [
        make_channel_gate((qubit,), np.array([[1, 0, 0, 0], *np.column_stack([[offset] * 3, slope * np.eye(3)])]))
        for qubit, offset, slope in errors
        if (offset, slope) != (0, 1)
    ]


def select_light_cone_gates(gates: Sequence[Gate], paulis: Sequence[Pauli], is_mixed: bool) -> list[Gate]:
    """Return, in order, the `gates` that can affect the expectation value of any Pauli string in `paulis`.

    A gate that commutes with the Pauli strings and all later selected gates is omitted. If `is_mixed`, only the Pauli
    strings' qubits count, and not their axes.
    """
    axes: dict[int, str] = {}
    for pauli in paulis:
        merge_gate_axes(Gate("rotation", pauli.qubits, ANY_AXIS * len(pauli.axes) if is_mixed else pauli.axes), axes)
    selected_gates = []
    for gate in reversed(gates):
        if not commutes_with_axes(gate, axes):
            merge_gate_axes(gate, axes)
            selected_gates.append(gate)
    return selected_gates[::-1]


def get_gate_edges(gates: Sequence[Gate]) -> frozenset[tuple[int, int]]:
    """Return the (smaller, larger) pairs of qubits that `gates` connect, which are a tensor network's edges.

    A gate on more than two qubits contributes each consecutive pair of its sorted qubits.
    """
    return frozenset(edge for gate in gates for edge in pairwise(sorted(gate.qubits)))


def check_planning_time(gates: Sequence[Gate], is_chain: bool, context: SimulationContext) -> None:
    """Raise `UnsupportedRequestError` if planning a truncated tensor network for `gates` would take too long.

    The time is estimated from the number of bond truncations, and limited to three times `context.max_trial_seconds`
    and to _MAX_PLANNING_SECONDS. If `is_chain`, the network is a matrix product state, where a gate between distant
    sites takes about two truncations for each edge that it crosses.
    """
    positions = compute_chain_positions(gates) if is_chain else None
    spans = (
        len(gate.qubits) - 1 if positions is None else int(np.ptp([positions[qubit] for qubit in gate.qubits]))
        for gate in gates
    )
    planning_seconds = _TRUNCATION_SECONDS * sum(max(0, 2 * span - 1) for span in spans)
    if planning_seconds > min(3 * context.max_trial_seconds, _MAX_PLANNING_SECONDS):
        raise UnsupportedRequestError("has too many two-qubit gates to plan")


def compute_chain_positions(gates: Sequence[Gate]) -> dict[int, int]:
    """Return a map from each qubit of `gates` to its position in a matrix product state.

    The order is by qubit index or reverse Cuthill-McKee, whichever gives the gates the smaller total span.
    """
    qubits = sorted({qubit for gate in gates for qubit in gate.qubits})
    natural = {qubit: position for position, qubit in enumerate(qubits)}
    if not qubits:
        return natural
    edges = np.array([(natural[a], natural[b]) for gate in gates for a in gate.qubits for b in gate.qubits], np.int32)
    graph = csr_array((np.ones(len(edges)), tuple(edges.T)), shape=(len(qubits),) * 2)
    banded = {qubits[k]: position for position, k in enumerate(reverse_cuthill_mckee(graph, symmetric_mode=True))}

    def compute_total_span(positions: dict[int, int]) -> int:
        return sum(max(sites) - min(sites) for sites in ([positions[qubit] for qubit in gate.qubits] for gate in gates))

    return min(natural, banded, key=compute_total_span)
