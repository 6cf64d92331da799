"""Fisher kernel terms from tensor networks.

Each occurrence of a weight has a feature state: its light cone, its generator, and the inverse of the light cone.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationResult, UnsupportedRequestError
from ketlearn.backends.simulator.methods.tensor_network.bond_search import BondPlan, BondTrial
from ketlearn.backends.simulator.methods.tensor_network.gates import (
    apply_gates,
    build_angle_inputs,
    check_planning_time,
    get_folded_gates,
)
from ketlearn.backends.simulator.methods.tensor_network.overlaps import (
    map_overlap_tiles,
    record_normalized_tensors,
    record_overlap,
)
from ketlearn.backends.simulator.methods.tensor_network.plan_cache import cache_network_plan
from ketlearn.backends.simulator.methods.tensor_network.truncated_overlaps import (
    estimate_kernel_matrix,
    estimate_matrix_seconds,
)
from ketlearn.backends.simulator.requests import FisherKernelValues, count_pairs, get_operand_batches
from ketlearn.backends.simulator.sampling.hadamard_tests import sum_hadamard_tests
from ketlearn.circuits.cones import LightCones
from ketlearn.circuits.derivatives import WeightOccurrences
from ketlearn.circuits.program import HALF_TURN, STANDARD_ANGLES, Program, invert_gates
from ketlearn.engine.network.contraction import contract_overlap
from ketlearn.engine.network.interpreter import NetworkTape, run_network_tape
from ketlearn.engine.network.recorder import TapeRecorder
from ketlearn.engine.network.state import QUBIT, Network
from ketlearn.engine.network.truncation import TruncatedNetwork

# The limit on occurrences times gates. Each occurrence records its light cone twice, and this takes about 30 s.
_MAX_PLANNED_GATES = 2_000_000


class _Feature(NamedTuple):
    """The recorded tensor operations for U^dagger B U |0...0>, for one trainable gate with generator B
    after gates U.
    """

    program: Program
    state_tape: NetworkTape
    """Writes the `n_entries` tensor entries, their amplitude on |0...0>, and each truncation's retained fraction."""
    n_entries: int


class _FisherNetworkPlan(NamedTuple):
    """The recorded tensor operations for every term of a Fisher kernel."""

    features: dict[int, _Feature]
    """Keyed by occurrence."""
    pair_tapes: dict[tuple[int, int], NetworkTape]
    """Keyed by the (bra, ket) occurrences of one weight."""
    bond: int

    def estimate_seconds(self, n_rows: int, n_pairs: int) -> float:
        """Return the estimated seconds to prepare the tensor networks of `n_rows` rows, and contract
        `n_pairs` pairs.
        """
        state_seconds = sum(feature.state_tape.estimate_seconds(n_rows) for feature in self.features.values())
        pair_seconds = sum(
            tape.estimate_seconds(n_pairs * (1 if bra == ket else 2)) for (bra, ket), tape in self.pair_tapes.items()
        )
        return state_seconds + pair_seconds

    def estimate_memory(self, request: FisherKernelValues, context: SimulationContext) -> int:
        """Return the peak bytes for `request`: its kernel matrices, one weight's network tensors, and thread
        workspaces.
        """
        n_rows = [len(batch.rows) + 8 for batch in get_operand_batches(request)]
        tapes = [*self.pair_tapes.values(), *(feature.state_tape for feature in self.features.values())]
        max_entries = max(
            sum(self.features[ket].n_entries for bra, ket in self.pair_tapes if bra == occurrence)
            for occurrence in self.features
        )
        workspace_bytes = context.workers.count * max(tape.workspace_bytes for tape in tapes)
        return 40 * n_rows[0] * n_rows[-1] + 32 * sum(n_rows) * max_entries + workspace_bytes


@lru_cache(maxsize=8)
def _get_chain_rule(program: Program) -> WeightOccurrences:
    """Return the chain rule from the angles of the folded gates of `program` to its weights."""
    return WeightOccurrences.from_gates(program, get_folded_gates(program, False))


@lru_cache(maxsize=8)
def _get_light_cones(program: Program) -> LightCones:
    """Return the light cones of the folded gates of `program`, with no limit on their width."""
    return LightCones(get_folded_gates(program, False), is_limited=False)


def _build_feature_program(program: Program, position: int) -> Program:
    """Return the program that prepares -i U^dagger B U |0...0>, the feature state of the folded gate at `position`.

    B is that gate's generator, and U is the gates in its light cone. The -i cancels in inner products.
    """
    gates = get_folded_gates(program, False)
    gate = gates[position]
    light_cone = [
        gates[k] for k in sorted(_get_light_cones(program).compute_cone(gate.qubits, gate.axes, position).positions)
    ]
    generator = gate._replace(slot=HALF_TURN, angles=(STANDARD_ANGLES[HALF_TURN],))
    return program.with_gates([*light_cone, generator, *invert_gates(light_cone)], ())


@cache_network_plan
def _plan_fisher_network(parent_recorder: TapeRecorder, program: Program, max_bond: int | None) -> _FisherNetworkPlan:
    """Record the tensor operations for the Fisher kernel of `program`, and return them as a plan.

    The plan prepares a state for each gate that uses a weight, and contracts each pair of states of the same weight.
    `max_bond` limits the bond dimension unless it is None.
    """
    chain, plan = _get_chain_rule(program), _FisherNetworkPlan({}, {}, 1)
    for occurrences in reversed(chain.group_by_weight().values()):  # The deepest are likeliest to be too large.
        programs = {k: _build_feature_program(program, int(chain.angles[k])) for k in occurrences}
        sites = sorted(
            {qubit for feature_program in programs.values() for gate in feature_program.gates for qubit in gate.qubits}
        )
        networks: dict[int, Network] = {}
        for occurrence, feature_program in programs.items():
            recorder = parent_recorder.create_sibling()
            network = networks[occurrence] = TruncatedNetwork(recorder, max_bond) if max_bond else Network(recorder)
            apply_gates(network, feature_program.gates)
            tensors = record_normalized_tensors(network, sites)
            zero = recorder.add_constant([1, 0], QUBIT)
            amplitude = contract_overlap(
                recorder, [network], {site: [tensor, zero] for site, tensor in zip(sites, tensors, strict=True)}
            )
            tape = recorder.build_tape([*tensors, amplitude, *network.retained_fractions])
            plan.features[occurrence] = _Feature(feature_program, tape, sum(tensor.size for tensor in tensors))
            plan = plan._replace(bond=max(plan.bond, network.max_bond_dimension))
        for bra, ket in product(occurrences, repeat=2):
            pair_recorder = parent_recorder.create_sibling()
            plan.pair_tapes[bra, ket] = pair_recorder.build_tape(
                [record_overlap(pair_recorder, networks[bra], networks[ket], sites)[0]]
            )
    return plan


def _compute_kernel(
    plan: _FisherNetworkPlan, request: FisherKernelValues, context: SimulationContext
) -> tuple[Floats, Floats]:
    """Return the Fisher kernel matrix of `request` from the tensor networks of `plan`, and truncation amounts.

    That amount is the discarded squared norm, averaged over the trainable gates' states. The rows of `request.batch`
    come first, and then those of `request.right`.
    """
    batches, chain = get_operand_batches(request), _get_chain_rule(request.batch.program)
    discarded, by_weight = np.zeros(sum(len(batch.rows) for batch in batches)), chain.group_by_weight()

    def compute_feature_outputs(feature: _Feature) -> list[np.ndarray]:
        inputs = (build_angle_inputs(batch._replace(program=feature.program))[None] for batch in batches)
        results = [
            run_network_tape(feature.state_tape, angles, context.workers)[0, : len(batch.rows)]
            for angles, batch in zip(inputs, batches, strict=True)
        ]
        discarded[:] += (1 - np.vstack([result[:, feature.n_entries + 1 :] for result in results]).real).sum(axis=1)
        return results

    def compute_term(weight: int, derivatives: Sequence[Floats]) -> tuple[Floats, list[Floats]]:
        occurrences = by_weight[weight]
        states = {k: compute_feature_outputs(plan.features[k]) for k in occurrences}
        total = np.zeros((len(batches[0].rows), len(batches[-1].rows)))
        is_triangle = len(batches) == len(occurrences) == 1
        for bra, ket in product(occurrences, repeat=2):

            def add_tile(rows: slice, columns: slice, overlaps: np.ndarray, bra: int = bra, ket: int = ket) -> None:
                total[rows, columns] += (
                    np.outer(derivatives[0][bra, rows], derivatives[-1][ket, columns]) * overlaps.real
                )

            bras, kets = (states[k][operand][:, : plan.features[k].n_entries] for k, operand in ((bra, 0), (ket, -1)))
            map_overlap_tiles(plan.pair_tapes[bra, ket], bras, kets, is_triangle, add_tile, context.workers)
        expectation_values: list[Any] = [
            -sum(operand_derivatives[k] * states[k][operand][:, plan.features[k].n_entries].imag for k in occurrences)
            for operand, operand_derivatives in enumerate(derivatives)
        ]
        return np.triu(total) + np.triu(total, 1).T if is_triangle else total, expectation_values

    return sum_hadamard_tests(request, context, chain, compute_term), discarded / len(plan.features)


def supports_request(request: FisherKernelValues, context: SimulationContext) -> bool:
    """Return whether tensor networks can compute the Fisher kernel of `request` under `context`.

    That requires a diagonal metric, a trainable gate and no noise. A full metric would need every pair of weights, and
    noise would need a network for each Hadamard test.
    """
    return (
        not context.noise and request.form.metric.ndim == 1 and len(_get_chain_rule(request.batch.program).angles) > 0
    )


def _count_rows_and_pairs(request: FisherKernelValues) -> tuple[int, int]:
    """Return the number of rows in both operands of `request`, and the number of pairs to compute."""
    return sum(len(batch.rows) for batch in get_operand_batches(request)), count_pairs(request)


def estimate_exact_fisher(
    request: FisherKernelValues, context: SimulationContext, max_seconds: float
) -> MethodEstimate:
    """Return the cost estimate for the exact Fisher kernel of `request`.

    Raise `UnsupportedRequestError` if one SIMD group of LANES rows would exceed `max_seconds`.
    """
    program = request.batch.program
    if len(_get_chain_rule(program).angles) * len(program.gates) > _MAX_PLANNED_GATES:
        raise UnsupportedRequestError("has too many weights and gates to plan")
    plan = _plan_fisher_network(False, max_seconds, program, None)
    total_seconds, memory = (
        plan.estimate_seconds(*_count_rows_and_pairs(request)),
        plan.estimate_memory(request, context),
    )
    return MethodEstimate(
        total_seconds, memory, lambda: SimulationResult(_compute_kernel(plan, request, context)[0]), f"bond {plan.bond}"
    )


def _bound_kernel_values(request: FisherKernelValues) -> float:
    """Return an upper bound on the magnitude of any entry of the Fisher kernel matrix of `request`.

    The bound is the sum of the magnitudes of the terms' coefficients, which also scale the terms' truncation errors.
    """
    chain = _get_chain_rule(request.batch.program)
    sizes = [
        np.abs(chain.compute_derivatives(batch.rows, batch.weights)).max(axis=1)
        for batch in get_operand_batches(request)
    ]
    return sum(
        abs(request.form.metric[weight]) * sizes[0][occurrences].sum() * sizes[-1][occurrences].sum()
        for weight, occurrences in chain.group_by_weight().items()
    )


def estimate_truncated_fisher(
    request: FisherKernelValues, context: SimulationContext, time_limit: float
) -> MethodEstimate:
    """Return the cost estimate for the Fisher kernel of `request`, from tensor networks of limited bond dimension.

    Raise `UnsupportedRequestError` if `context.tolerance` cannot be met within `time_limit` seconds.
    """
    program = request.batch.program
    check_planning_time(get_folded_gates(program, False) * (len(_get_chain_rule(program).angles) // 2), False, context)

    def plan_bond(subrequest: FisherKernelValues, bond: int, max_seconds: float) -> BondPlan:
        plan = _plan_fisher_network(False, max_seconds, program, bond)

        def run_rows(_: Indices) -> BondTrial:
            values, weights = _compute_kernel(plan, subrequest, context._replace(shots=None))
            weights = weights.clip(0)
            discarded = weights[: len(values)] + weights[-values.shape[1] :].max()
            return BondTrial(values, discarded, discarded * _bound_kernel_values(subrequest))

        return BondPlan(
            run_rows,
            partial(estimate_matrix_seconds, subrequest, plan.estimate_seconds),
            plan.estimate_memory(subrequest, context),
        )

    estimate, search = estimate_kernel_matrix(request, plan_bond, context, time_limit)

    def run_with_shots() -> SimulationResult:
        error = estimate.execute().error
        return SimulationResult(
            _compute_kernel(_plan_fisher_network(False, time_limit, program, search.bond), request, context)[0], error
        )

    return estimate._replace(execute=run_with_shots) if context.shots else estimate
