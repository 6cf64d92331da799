"""The Fisher kernel on the simulator: exact, or by sampled Hadamard tests."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ketlearn.arrays import Complexes, Floats
from ketlearn.backends.protocols import FisherForm
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.methods.statevector import tapes
from ketlearn.backends.simulator.methods.statevector.fisher_plan import FisherBlock, FisherPlan, plan_fisher
from ketlearn.backends.simulator.sampling.hadamard_tests import VarianceForm
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.derivatives import build_scatter_add_matrix
from ketlearn.engine.gram import CombineFunction, FeatureBlock, compute_pairwise_matrix, make_product_sum_combiner
from ketlearn.engine.statevector.tape import TapeInputs
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.memory import require_memory
from ketlearn.runtime.sampling import add_hadamard_tests, sample_signs
from ketlearn.runtime.simd import pad_to_lanes

_ROWS_PER_CHUNK = 256
_TESTS_PER_TASK = 1 << 18


def compute_fisher_kernel(
    context: SimulationContext, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm
) -> Floats:
    """Return the Fisher kernel matrix under `form` between the rows of `left` and `right`, or of `left` if it is None.

    It is sampled by Hadamard tests if `context` has shots, and exact otherwise.
    """
    plan = plan_fisher(left.program)
    batches = [batch for batch in (left, right) if batch]
    sizes = len(left.rows), len(right.rows) if right else None
    is_diagonal = form.metric.ndim == 1
    scales = np.sqrt(form.metric) if is_diagonal else np.ones(len(form.metric))
    operand_inputs, derivatives = zip(
        *(plan.build_inputs(batch.rows, left.weights, scales) for batch in batches), strict=True
    )

    combine = make_product_sum_combiner(context.workers)
    if context.shots:
        blocks = [tapes.build_feature_block(block.tape, operand_inputs, context.workers) for block in plan.blocks]
        combine = _make_hadamard_test_combiner(context, plan, batches, derivatives, form)
    elif is_diagonal:
        blocks = [_build_fisher_block(context, block, operand_inputs, form.centered) for block in plan.blocks]
    else:
        blocks = [_build_metric_block(context, plan, operand_inputs, form)]
    return compute_pairwise_matrix(blocks, *sizes, combine, context.workers, context.memory_limit_bytes)


def compute_fisher_information(context: SimulationContext, batch: CircuitBatch, centered: bool) -> Floats:
    """Return the (weights, weights) matrix of Re <f_i|f_j> for the weights' features f, averaged over `batch`.

    If `centered`, each feature's component along |0...0> is removed first.
    """
    plan, n_weights, n_rows = plan_fisher(batch.program), len(batch.weights), len(batch.rows)
    require_memory(
        32 * n_weights**2, context.memory_limit_bytes, f"The information of {n_weights:,} weights", "Use fewer weights."
    )
    inputs = plan.build_inputs(batch.rows, batch.weights, np.ones(n_weights))[0]
    total = np.zeros((n_weights, n_weights))
    column_groups = list(_group_columns_by_state(plan, context))
    for start in range(0, n_rows, _ROWS_PER_CHUNK):
        rows = range(start, min(start + _ROWS_PER_CHUNK, pad_to_lanes(n_rows)))
        features = _compute_all_features(context, plan, [inputs], 0, rows, centered)[: n_rows - start]
        for weights, columns in column_groups:
            state_features = features[:, columns]
            total[np.ix_(weights, weights)] += (state_features.conj().T @ state_features).real
    return total / n_rows


def _build_fisher_block(
    context: SimulationContext, block: FisherBlock, operand_inputs: Sequence[TapeInputs], centered: bool
) -> FeatureBlock:
    """Return a `FeatureBlock` that computes, on demand, the Fisher features of `block.weights`. If `centered`, each
    feature's |0...0> amplitude is zero.
    """
    uncentered_block = tapes.build_feature_block(block.tape, operand_inputs, context.workers)

    def fill_rows(operand: int, rows: range, out: Floats) -> None:
        uncentered_block.fill(operand, rows, out)
        out.view(np.complex128)[:, block.starts[:-1]] = 0  # The amplitude of |0...0> is the expectation.

    return uncentered_block._replace(fill=fill_rows) if centered else uncentered_block


def _compute_all_features(
    context: SimulationContext,
    plan: FisherPlan,
    operand_inputs: Sequence[TapeInputs],
    operand: int,
    rows: range,
    centered: bool,
) -> Complexes:
    """Return the complex Fisher features of all the weights of `plan`, side by side, for `rows` of
    `operand_inputs[operand]`.
    """
    parts = []
    for block in plan.blocks:
        parts.append(np.empty((len(rows), block.tape.n_outputs)))
        _build_fisher_block(context, block, operand_inputs, centered).fill(operand, rows, parts[-1])
    return np.hstack(parts).view(np.complex128)


def _group_columns_by_state(plan: FisherPlan, context: SimulationContext) -> Iterator[tuple[list[int], list[int]]]:
    """Return, for each basis state, the weights whose features include it and the matching feature columns
    of `plan`.
    """
    n_columns = sum(block.tape.n_outputs for block in plan.blocks)
    required_bytes = 24 * _ROWS_PER_CHUNK * n_columns
    require_memory(
        required_bytes,
        context.memory_limit_bytes,
        "Mixing the Fisher terms",
        "Use a shallower map, or leave out information.",
    )
    columns_by_state: dict[int, list[tuple[int, int]]] = defaultdict(list)
    column = 0
    for weight in plan.cones:
        for state in plan.list_basis_states(weight):
            columns_by_state[state].append((weight, column))
            column += 1
    return (([w for w, _ in pairs], [c for _, c in pairs]) for pairs in columns_by_state.values())


def _build_metric_block(
    context: SimulationContext, plan: FisherPlan, operand_inputs: Sequence[TapeInputs], form: FisherForm
) -> FeatureBlock:
    """Return a feature block whose Euclidean inner products give the Fisher kernel under the full matrix `form.metric`.

    Terms of different weights overlap only on basis states that both include, so each state's features are
    multiplied by the square root of the metric restricted to the weights that include it.
    """
    entries, sources, targets = [], [], []
    roots: dict[tuple[int, ...], Floats] = {}
    for weights, columns in _group_columns_by_state(plan, context):
        if tuple(weights) not in roots:
            spectrum, vectors = interruptible_linalg.eigh(form.metric[np.ix_(weights, weights)])
            roots[tuple(weights)] = vectors * np.sqrt(spectrum.clip(0))
        entries.append(roots[tuple(weights)].ravel())
        sources.append(np.repeat(columns, len(columns)))
        targets.append(np.tile(columns, len(columns)))
    mixing = csr_array((np.concatenate(entries), (np.concatenate(targets), np.concatenate(sources))))

    def fill_rows(operand: int, rows: range, out: Floats) -> None:
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            chunk_rows = rows[start : start + _ROWS_PER_CHUNK]
            features = np.ascontiguousarray(
                _compute_all_features(context, plan, operand_inputs, operand, chunk_rows, form.centered).T
            )
            mixed = (mixing @ features.view(np.float64)).view(np.complex128)
            out.view(np.complex128)[start : start + len(chunk_rows)] = mixed.T

    return FeatureBlock(fill_rows, 2 * mixing.shape[0])


def _make_hadamard_test_combiner(
    context: SimulationContext,
    plan: FisherPlan,
    batches: Sequence[CircuitBatch],
    derivatives: Sequence[Floats],
    form: FisherForm,
) -> CombineFunction:
    """Return a combine function that samples a Hadamard test for each weight of `plan` and each pair of rows.

    A weight in several gates is a sum over them. Each shot picks a gate of either operand in proportion to the
    magnitude of its entry in `derivatives`, so an outcome is plus or minus the product of the two total magnitudes.
    """
    assert context.shots
    shots, centered, adds_variance = context.shots, form.centered, isinstance(form, VarianceForm)
    summation_matrix = build_scatter_add_matrix(plan.chain.weights, plan.program.n_weights)
    derivative_norms = [
        np.broadcast_to((summation_matrix @ np.abs(derivative)).T[: len(b.rows)], (len(b.rows), plan.program.n_weights))
        for derivative, b in zip(derivatives, batches, strict=True)
    ]
    keys = context.make_row_keys(batches[0], batches[1] if len(batches) > 1 else None)

    def combine_block(
        left: Floats, right: Floats | None, out: Floats, block_index: int, rows: range, columns: range
    ) -> None:
        block = plan.blocks[block_index]
        terms = np.array(block.weights, np.uint64)

        def build_operand(
            features: Floats, operand: int, row_range: range
        ) -> tuple[Floats, Floats, Floats, NDArray[np.uint64]]:
            """Return the tuple that `add_hadamard_tests` takes for `row_range` of the left (0) or right
            (-1) `operand`.
            """
            norms = np.ascontiguousarray(derivative_norms[operand][row_range.start : row_range.stop, block.weights])
            streams = keys[operand][row_range.start : row_range.stop]
            means = np.zeros_like(norms)
            if centered:  # The tapes give -i f, so the expectation is minus an imaginary part.
                np.divide(-features[:, 2 * block.starts[:-1] + 1], norms, out=means, where=norms > 0)
                sample_signs(means, streams, terms, shots)
            return features, norms, means, streams

        left_operand = build_operand(left, 0, rows)
        right_operand = left_operand if right is None else build_operand(right, -1, columns)
        if block_index == 0:
            out[:] = 0

        def sample_rows(row_slice: slice) -> None:
            start = row_slice.start if right is None else 0
            left_arrays, right_arrays = (
                tuple(a[row_slice] for a in left_operand),
                tuple(a[start:] for a in right_operand),
            )
            add_hadamard_tests(
                left_arrays,
                right_arrays,
                2 * block.starts,
                terms,
                shots,
                centered,
                adds_variance,
                out[row_slice, start:],
            )

        rows_per_task = max(1, min(8, _TESTS_PER_TASK // (out.shape[1] * len(terms))))
        context.workers.map(
            sample_rows, (slice(row, row + rows_per_task) for row in range(0, len(left), rows_per_task))
        )

    return combine_block
