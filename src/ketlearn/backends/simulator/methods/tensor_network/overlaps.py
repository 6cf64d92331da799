"""Fidelities from tensor networks: each row's tensors are made once, and then contracted with every other row's."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.lanes import pad_rows
from ketlearn.backends.simulator.method_protocol import UnsupportedRequestError
from ketlearn.backends.simulator.methods.tensor_network.gates import (
    apply_gates,
    build_angle_inputs,
    compute_chain_positions,
    get_gate_edges,
)
from ketlearn.backends.simulator.methods.tensor_network.plan_cache import cache_network_plan
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.fusion import select_overlap_gates
from ketlearn.circuits.program import Program
from ketlearn.engine.gram import (
    FeatureBlock,
    compute_pairwise_matrix,
    estimate_pairwise_bytes,
    split_into_aligned_slices,
)
from ketlearn.engine.network.contraction import contract_overlap
from ketlearn.engine.network.interpreter import NetworkTape, run_network_tape
from ketlearn.engine.network.loops import count_loops
from ketlearn.engine.network.recorder import TapeRecorder, Tensor
from ketlearn.engine.network.state import Network
from ketlearn.engine.network.truncation import TruncatedNetwork
from ketlearn.runtime.simd import pad_to_lanes
from ketlearn.runtime.threads import Workers

Tensors = Complexes

# The size of a matrix tile. Each of its kets is loaded into lanes once, and contracted with all of its bras.
_TILE_BRAS, _TILE_KETS = 32, 256


def map_overlap_tiles(
    pair_tape: NetworkTape,
    bras: Tensors,
    kets: Tensors,
    is_triangle: bool,
    callback: Callable[[slice, slice, Tensors], None],
    workers: Workers,
) -> None:
    """Call callback(row_slice, column_slice, overlaps) for each tile of the overlaps of `bras` with `kets`.

    `bras` and `kets` have shape (rows, entries), and `pair_tape` contracts one with the other. If `is_triangle`, the
    tiles cover only the upper triangle.
    """

    def compute_tile(tile_slices: tuple[slice, slice]) -> None:
        rows, columns = tile_slices
        tile_kets = np.ascontiguousarray(kets[columns])
        inputs = np.empty((len(bras[rows]), 0, pad_to_lanes(len(tile_kets))))
        resident = pad_rows(tile_kets.view(float))
        outputs = run_network_tape(pair_tape, inputs, workers.serial, resident, bras[rows].conj())
        callback(rows, columns, outputs[:, : len(tile_kets), 0])

    tiles = [
        (rows, slice(start, start + _TILE_KETS))
        for rows in split_into_aligned_slices(len(bras), _TILE_BRAS)
        for start in range(rows.start if is_triangle else 0, len(kets), _TILE_KETS)
    ]
    workers.map(compute_tile, tiles, are_long=pair_tape.estimate_seconds(len(bras) * len(kets)) > 0.5)


def record_normalized_tensors(network: Network, sites: Sequence[int]) -> list[Tensor]:
    """Return the tensor of each of `sites` in `network`, scaled so that the state has norm 1.

    Only if `network` was truncated, the operations that divide the first tensor by the norm are recorded.
    """
    recorder, tensors = network.recorder, [network.tensors[site] for site in sites]
    if network.retained_fractions:
        norm = contract_overlap(recorder, [network], {site: network.get_expectation_tensors(site) for site in sites})
        tensors[0] = recorder.contract(tensors[0], recorder.raise_to_quarter_power(norm, -2))
    return tensors


def record_overlap(
    recorder: TapeRecorder, bra: Network, ket: Network, sites: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """Record on `recorder` the contraction <bra|ket> over `sites`. Return the result and each site's ket tensor.

    `bra` and `ket` only supply shapes. At run time the conjugated bra's tensors come from the `shared` array of
    `run_network_tape`, which is the same for all rows, and the ket's from its per-row `resident` array.
    """
    layers = {
        site: (recorder.add_resident(*ket.tensors[site][1:]), recorder.add_shared(*bra.get_bra_tensor(site)[1:]))
        for site in sites
    }
    return contract_overlap(recorder, [bra, ket], layers), [resident for resident, _ in layers.values()]


class OverlapPlan(NamedTuple):
    """The recorded tensor operations of a fidelity matrix: for preparing each row's state, and for each pair."""

    state_tape: NetworkTape
    """Writes the `n_entries` entries of a row's tensors, and then each truncation's retained fraction."""
    pair_tape: NetworkTape
    """Writes the overlap of the resident tensors with the shared ones, which are already conjugated."""
    n_entries: int
    bond: int
    slots: Integers

    def build_features(
        self, batches: Sequence[CircuitBatch], retained_fractions: Sequence[Floats], workers: Workers
    ) -> FeatureBlock:
        """Return a `FeatureBlock` with which `compute_pairwise_matrix` obtains each row's flattened network tensors.

        `batches` holds the one or two operands. Computing an operand's rows also writes, to its (rows, truncations)
        array in `retained_fractions`, the fraction of the squared norm that each bond truncation kept.
        """

        def fill_rows(operand: int, rows: range, out: Floats) -> None:
            chunk = batches[operand]._replace(rows=batches[operand].rows[rows.start : rows.stop])
            outputs = run_network_tape(self.state_tape, build_angle_inputs(chunk)[None], workers)[0]
            out.view(complex)[:] = outputs[:, : self.n_entries]
            retained_fractions[operand][rows.start : rows.stop] = outputs[: len(chunk.rows), self.n_entries :].real

        return FeatureBlock(
            fill_rows,
            2 * self.n_entries,
            max(self.state_tape.workspace_bytes, 2 * self.pair_tape.workspace_bytes),
            copies=2,
        )

    def estimate_seconds(self, n_rows: int, n_pairs: int) -> float:
        """Return the estimated seconds to prepare the tensor networks of `n_rows` rows, and contract
        `n_pairs` pairs.
        """
        return self.state_tape.estimate_seconds(n_rows) + self.pair_tape.estimate_seconds(n_pairs)

    def estimate_memory(self, batches: Sequence[CircuitBatch], workers: Workers) -> int:
        """Return the peak bytes for the fidelity matrix of `batches` on `workers`."""
        n_rows = [len(batch.rows) for batch in batches]
        return estimate_pairwise_bytes([self.build_features((), (), workers)], *n_rows, workers=workers)

    def compute_fidelities(
        self, batches: Sequence[CircuitBatch], context: SimulationContext
    ) -> tuple[Floats, list[Floats]]:
        """Return the fidelity matrix between the rows of two `batches`, or within one, and the truncation amounts.

        The amounts are a (rows, truncations) array for each batch: the fraction of the squared norm that each bond
        truncation discarded.
        """
        retained_fractions = [
            np.empty((len(batch.rows), self.state_tape.n_outputs - self.n_entries)) for batch in batches
        ]

        def combine_blocks(left: Floats, right: Floats | None, out: Floats, *_: object) -> None:
            def write_fidelities(rows: slice, columns: slice, overlaps: Tensors) -> None:
                out[rows, columns] = overlaps.real**2 + overlaps.imag**2

            kets = left if right is None else right
            map_overlap_tiles(
                self.pair_tape, left.view(complex), kets.view(complex), right is None, write_fidelities, context.workers
            )

        sizes = len(batches[0].rows), len(batches[1].rows) if len(batches) > 1 else None
        matrix = compute_pairwise_matrix(
            [self.build_features(batches, retained_fractions, context.workers)],
            *sizes,
            combine_blocks,
            context.workers,
            context.memory_limit_bytes,
        )
        return matrix, [(1 - fractions).clip(0, 1) for fractions in retained_fractions]


@cache_network_plan
def _plan_overlap_tapes(
    recorder: TapeRecorder, program: Program, is_chain: bool, max_bond: int | None, is_gradient: bool
) -> OverlapPlan:
    """Record the tensor operations for the fidelities of `program` or, if `is_gradient`, for their backward pass.

    Return the operations as an `OverlapPlan`. `is_chain` selects a matrix product state, and `max_bond` limits the bond
    dimension unless it is None.
    """
    gates = select_overlap_gates(program)
    network = Network(recorder) if max_bond is None else TruncatedNetwork(recorder, max_bond)
    apply_gates(network, gates, compute_chain_positions(gates) if is_chain else None)
    bond = network.max_bond_dimension
    network.merge_small_sites()
    sites = sorted(network.tensors) or [0]
    tensors, pair_recorder = record_normalized_tensors(network, sites), recorder.create_sibling()
    amplitude, kets = record_overlap(pair_recorder, network, network, sites)
    sizes = sum(tensor.size for tensor in tensors), bond
    if not is_gradient:
        state_tape = recorder.build_tape(tensors + network.retained_fractions)
        return OverlapPlan(state_tape, pair_recorder.build_tape([amplitude]), *sizes, np.empty(0, np.int64))

    # Each pair adds to the cotangents of the ket's tensors, which follow the tensors in the resident array.
    seed = pair_recorder.contract(pair_recorder.conjugate(amplitude), pair_recorder.add_input(0, 1, "factor"))
    sums = [pair_recorder.add_resident(*ket[1:]) for ket in kets]
    cotangents = pair_recorder.compute_cotangents([(amplitude, seed)], kets)
    pair_tape = pair_recorder.build_tape(
        [], [(total, pair_recorder.add(total, cotangent)) for total, cotangent in zip(sums, cotangents, strict=True)]
    )
    slots = [slot for slot, weight_indices in enumerate(program.angles.weights_by_slot) if weight_indices]
    derivatives = recorder.compute_angle_derivatives(
        [(tensor, recorder.add_resident(*tensor[1:])) for tensor in tensors], slots
    )
    return OverlapPlan(recorder.build_tape(derivatives), pair_tape, *sizes, np.array(slots, np.int64))


@lru_cache(maxsize=16)
def list_layouts(program: Program) -> tuple[bool, ...]:
    """Return the tensor-network layouts to try for `program`, as values of the flag `is_chain`.

    False is a network with the circuit's connectivity. True is a matrix product state, and is included only if that
    connectivity has loops.
    """
    return (False, True) if count_loops(get_gate_edges(select_overlap_gates(program))) else (False,)


def plan_layout(
    program: Program, is_chain: bool, max_bond: int | None, max_seconds: float, is_gradient: bool = False
) -> OverlapPlan:
    """Return the cached tensor operations that compute the fidelities of `program`, as an `OverlapPlan`.

    `is_chain` selects a matrix product state, `max_bond` limits the bond dimension unless it is None, and `is_gradient`
    selects the backward pass. Raise `UnsupportedRequestError` if one SIMD group of LANES rows would exceed
    `max_seconds`.
    """
    return _plan_overlap_tapes(False, max_seconds, program, is_chain, max_bond, is_gradient)


def plan_exact_overlaps(program: Program, n_rows: int, n_pairs: int, max_seconds: float) -> tuple[OverlapPlan, bool]:
    """Return the fastest untruncated tensor-network plan for the fidelities of `program`, and the flag `is_chain`.

    `is_chain` says whether the network is a matrix product state. Speed is compared on `n_rows` rows and `n_pairs`
    pairs. Raise `UnsupportedRequestError` if one SIMD group of LANES rows would exceed `max_seconds` in every layout.
    """
    plans = []
    for is_chain in list_layouts(program):
        try:
            plans.append((plan_layout(program, is_chain, None, max_seconds), is_chain))
            max_seconds = min(max_seconds, plans[-1][0].estimate_seconds(1, 1))
        except UnsupportedRequestError:
            if not plans and is_chain == list_layouts(program)[-1]:
                raise
    return min(plans, key=lambda pair: pair[0].estimate_seconds(n_rows, n_pairs))


def compute_overlap_vjp(
    forward: OverlapPlan, backward: OverlapPlan, batch: CircuitBatch, cotangents: Floats, workers: Workers
) -> Floats:
    """Return the derivatives of sum(cotangents * fidelity Gram matrix) by each trainable gate angle of each row.

    `cotangents` is symmetric, with shape (rows, rows) for the rows of `batch`. `forward` computes the fidelities, and
    `backward` is the gradient plan in the same layout. The result has shape (len(backward.slots), rows).
    """
    angles, n_rows = build_angle_inputs(batch)[None], len(batch.rows)
    kets = run_network_tape(forward.state_tape, angles, workers)[0]
    resident = np.hstack([kets, np.zeros_like(kets)])
    # The derivative of |overlap|^2 gives a factor 2, and the bra's equal contribution another.
    coefficients = np.zeros((n_rows, 1, len(kets)))
    coefficients[:, 0, :n_rows] = 4 * cotangents
    run_network_tape(backward.pair_tape, coefficients, workers, resident, kets[:n_rows].conj())
    seeds = np.ascontiguousarray(resident[:, forward.n_entries :])
    return run_network_tape(backward.state_tape, angles, workers, seeds)[0, :n_rows].real.T
