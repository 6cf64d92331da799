"""Correct belief propagation for a circuit's loops, on every row.

The correction is the contraction of the whole network minus its belief-propagation value. It usually converges at a
smaller bond than the values do, so it has a network and a bond search of its own.
"""

from collections.abc import Sequence

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.simulator.method_protocol import UnsupportedRequestError
from ketlearn.backends.simulator.methods.tensor_network.bond_search import BondSearch, RowEstimates
from ketlearn.engine.network.contraction import Edge
from ketlearn.engine.network.loops import compute_girth

# The fraction of the tolerance that truncation may use. The correction gets what remains in each row.
_TRUNCATION_FRACTION = 0.7
# Truncation is refined to make room for a correction only if its error is below this fraction of the tolerance.
_MAX_CORRECTION_FRACTION = 0.95
# A loop effect that truncation removes scales with one more power of the discarded weight per this many loop edges.
_EDGES_PER_POWER = 4
_MAX_POWER = 3


def compute_loop_power(edges: Sequence[Edge], string_length: int) -> float:
    """Return the exponent that turns a state's minimum truncation error into that of its loop correction.

    It grows with the shortest loop in `edges`, less the Pauli string's `string_length`. A loop's term is a product
    along its edges, so it is small on a long loop unless the string lies along it. A flat spectrum has a minimum error
    near 1, which no exponent reduces.
    """
    return float(np.clip((compute_girth(edges) + 1 - string_length) / _EDGES_PER_POWER, 1, _MAX_POWER))


def compute_correction_floor(state_floor: Floats, boundary_weights: Floats, power: float) -> Floats:
    """Return a lower limit on the error of the loop correction to belief propagation.

    It is the larger of `state_floor`, the state's own lower limit, and twice the largest of `boundary_weights`, which
    the contraction's boundaries discarded, raised to `power`.
    """
    return np.maximum(state_floor, 2 * boundary_weights.max(axis=-1, initial=0.0)) ** power


def converge_with_loops(
    search: BondSearch, loop_search: BondSearch | None, row_indices: Indices, tolerance: float
) -> RowEstimates:
    """Return the expectation values of the rows `row_indices` within `tolerance`, and their estimated errors.

    `search` raises the bond dimension for the belief-propagation values. `loop_search`, if not None, does so for their
    correction for the network's loops, which is added. Raise `UnsupportedRequestError` if either fails.
    """
    if loop_search is None:
        return search.converge_rows(row_indices, tolerance)
    try:
        beliefs = search.converge_rows(row_indices, _TRUNCATION_FRACTION * tolerance)
    except UnsupportedRequestError as reason:
        min_error = reason.min_error / _TRUNCATION_FRACTION if reason.min_error else None
        raise UnsupportedRequestError(str(reason), min_error) from None

    def refine_beliefs(correction_errors: Floats, trial_seconds: float) -> Floats:
        # A larger bond for belief propagation usually costs far less than a larger one for the correction.
        nonlocal beliefs
        can_fit = correction_errors < _MAX_CORRECTION_FRACTION * tolerance
        beliefs = search.refine_rows(np.where(can_fit, tolerance - correction_errors, np.inf), 2 * trial_seconds)
        return tolerance - beliefs.errors

    try:
        correction = loop_search.converge_rows(row_indices, tolerance - beliefs.errors, refine_beliefs)
    except UnsupportedRequestError as reason:
        min_error = reason.min_error / (1 - _TRUNCATION_FRACTION) if reason.min_error else None
        raise UnsupportedRequestError(
            f"needs a correction for the circuit's loops, which {reason}", min_error
        ) from None
    return RowEstimates(beliefs.values + correction.values, beliefs.errors + correction.errors)
