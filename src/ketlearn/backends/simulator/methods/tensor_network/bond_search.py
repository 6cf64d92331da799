"""Raise each row's bond until its estimated root-mean-square error is within a tolerance.

The difference between two bonds understates the error wherever convergence is slow. So the error is modelled as a power
of the row's discarded weight, and the differences only set the factor. No row's estimate depends on a sample of other
rows: a sample only predicts the cost.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_protocol import UnsupportedRequestError
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.engine.network.truncation import PAULI_WEIGHT

BONDS = (2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# The cost of a loop correction grows as about the eighth power of its bond, so it takes a smaller step from 4.
CORRECTION_BONDS = tuple(sorted({*BONDS, 5}))
# The rounding error that the smallest retained Schmidt values leave in a value.
ROUNDING_ERROR = 1e-7
# The error falls at least as this power of the discarded weight. A loop correction is as slow as a mixed state.
PURE_EXPONENT, MIXED_EXPONENT = 2 / 3, 0.4
# The error of a one-qubit expectation value, as a multiple of the amplitude that a mixed state discarded on one edge.
_MIXED_FACTOR = 1.5
# The difference between two bonds can be accidentally small, especially in a row with few values.
_FIRST_DIFFERENCE_MARGIN, _FEW_VALUES_MARGIN, _MARGIN = 4.0, 2.0, 1.0
_FEW_VALUES = 16
_MAX_STRING_LENGTH = 100
SAMPLE_ROW_COUNT = 8
# A trial shorter than this runs even if the error is not expected to converge.
_SHORT_TRIAL_SECONDS = 1.5
# The same limit while the error exceeds the range of the values, as it does on a flat spectrum.
_SHORT_UNBOUNDED_TRIAL_SECONDS = 0.25


class BondTrial(NamedTuple):
    """The simulated values of a set of input rows at one bond dimension, with their truncation amounts."""

    values: Floats
    discarded: Floats
    """For each row, the weight that all its truncations discarded."""
    min_errors: Floats
    """For each row, a floor on the estimate. A flat spectrum can give the same wrong values at every bond."""


class BondPlan(NamedTuple):
    """A function that simulates input rows as tensor networks at one bond dimension, with its time and bytes."""

    run_rows: Callable[[Indices], BondTrial]
    estimate_seconds: Callable[[int], float]
    """Takes a row count."""
    memory: int


class RowEstimates(NamedTuple):
    """The values of a set of input rows at the final bond dimension, with their estimated truncation errors."""

    values: Floats
    errors: Floats
    """For each row, the estimated root-mean-square error of its values, times the context's `error_gain`."""


@dataclass
class _RowProgress:
    """For each input row of a `BondSearch`, the results at the largest bond dimension simulated so far."""

    row_indices: Indices
    trial_counts: Indices
    errors: Floats
    discarded: Floats
    factors: Floats
    """The change of value from the previous bond, per change of discarded weight."""
    values: Floats


def compute_local_weight(discarded: Floats, legs: Sequence[int], edge_count: int) -> Floats:
    """Return the largest total weight that truncations discarded on any `edge_count` edges of a tensor network.

    `discarded` has shape (..., truncations), and holds the fraction of the squared norm that each truncation removed.
    `legs[k] // 2` is the edge of truncation k. The result has the leading shape of `discarded`.
    """
    by_edge = np.zeros((max(legs, default=0) // 2 + 1, *discarded.shape[:-1]))
    np.add.at(by_edge, np.array(legs, np.intp) // 2, np.moveaxis(discarded, -1, 0))
    return np.sort(by_edge, axis=0)[-edge_count:].sum(axis=0)


def compute_min_errors(local_weight: Floats, string_length: int, is_mixed: bool) -> Floats:
    """Return a lower limit on the truncation error of a Pauli string's expectation value in a tensor network.

    The Pauli string acts on `string_length` qubits. `local_weight` is the fraction of the squared norm discarded on the
    worst edges. The limit is twice `local_weight` or, if `is_mixed`, proportional to its square root, because an
    expectation value is linear in a mixed state.
    """
    if not is_mixed:
        return 2 * local_weight
    # A truncation scales each factor of a string by PAULI_WEIGHT, so its discarded weight understates long strings.
    return _MIXED_FACTOR * np.sqrt(local_weight) / PAULI_WEIGHT ** (min(string_length - 1, _MAX_STRING_LENGTH) / 2)


class BondSearch:
    """Raises the bond dimension through `bonds` until the estimated truncation error is within a tolerance.

    `plan_bond(bond, max_seconds)` must raise `UnsupportedRequestError` if a sample of rows would take longer. If
    `is_separable`, each row stops at the first bond dimension that meets its tolerance. Otherwise all rows stop
    together.
    """

    def __init__(
        self,
        plan_bond: Callable[[int, float], BondPlan],
        exponent: float,
        row_count: int,
        max_seconds: float,
        context: SimulationContext,
        *,
        is_separable: bool = True,
        min_bond: int = 0,
        bonds: Sequence[int] = BONDS,
    ) -> None:
        self._plan_bond, self._exponent, self._row_count = plan_bond, exponent, row_count
        self._max_seconds, self._context, self._is_separable, self._min_bond = (
            max_seconds,
            context,
            is_separable,
            min_bond,
        )
        # An estimate uses the two bonds before its own.
        self._bonds = bonds[max(0, int(np.searchsorted(bonds, min_bond)) - 2) :]
        self.bond, self.memory = 0, 0
        self.seconds = 0.0
        """The time for all rows, extrapolated from those of the last `converge_rows`."""
        self._progress: _RowProgress
        self._trial_seconds: dict[int, float] = {}

    def _build_error(self, errors: Sequence[float], reason: str) -> UnsupportedRequestError:
        """Return, without raising it, the exception that ends the bond dimension search for `reason`.

        `errors` has the largest estimated truncation error at each bond dimension tried.
        """
        if not errors or errors[-1] > self._context.error_gain:
            return UnsupportedRequestError(f"does not converge at any bond that it can afford: {reason}")
        return UnsupportedRequestError(
            f"reaches an error of about {errors[-1]:.2g} at bond {self.bond}, and {reason}", errors[-1]
        )

    def _plan_within_limits(self, bond: int, row_count: int, errors: Sequence[float]) -> BondPlan:
        """Return the function that simulates rows at bond dimension `bond`, with its cost, as a `BondPlan`.

        Raise `UnsupportedRequestError` if `row_count` rows exceed the time or memory limit. `errors`, the largest error
        at each earlier bond dimension, goes into the message.
        """
        try:
            plan = self._plan_bond(bond, min(self._context.max_trial_seconds, self._max_seconds))
        except UnsupportedRequestError as reason:
            raise self._build_error(errors, f"bond {bond} {reason}") from None
        if plan.memory > self._context.memory_limit_bytes:
            raise self._build_error(errors, f"bond {bond} needs more memory than the budget")
        if (
            plan.estimate_seconds(1) > self._context.max_trial_seconds
            or plan.estimate_seconds(row_count) > self._max_seconds
        ):
            raise self._build_error(errors, f"bond {bond} would take too long")
        return plan

    def _is_converging(self, errors: Sequence[float], trial_seconds: Sequence[float], tolerance: float) -> bool:
        """Return whether a larger bond dimension may still bring the error within `tolerance`, within the time limit.

        This assumes that `errors` fall twice as fast as they recently did. `errors` and `trial_seconds` have one entry
        for each bond dimension tried, and `trial_seconds` also one for the next.
        """
        if len(errors) < 3:
            return True
        is_unbounded = errors[-1] > self._context.error_gain
        if trial_seconds[-1] < (_SHORT_UNBOUNDED_TRIAL_SECONDS if is_unbounded else _SHORT_TRIAL_SECONDS):
            return True
        time_ratio = min(self._context.max_trial_seconds, self._max_seconds) / trial_seconds[-1]
        step_count = 1 + math.floor(math.log(time_ratio) / math.log(max(2.0, trial_seconds[-1] / trial_seconds[-2])))
        # The first bond has no estimate, and an infinite error is no evidence of a trend.
        ratio = min([1.0, *(after / before for before, after in pairwise(errors[-3:]) if math.isfinite(before))])
        return errors[-1] * (ratio / 2) ** step_count <= tolerance

    def _estimate_errors(self, trial: BondTrial, slopes: Sequence[Floats]) -> Floats:
        """Return each row's estimated truncation error in `trial`, the results at one bond dimension.

        The estimate is error_gain * max(margin * max(slopes) * discarded_weight**exponent, trial.min_errors). `slopes`
        holds, for each row, the observed change of its values divided by the change of discarded_weight**exponent
        between
        earlier bond dimensions. A row that discarded nothing has only rounding error. With no `slopes`, any other row's
        error is infinite.
        """
        if len(slopes) > 1:
            margin = _MARGIN if trial.values.shape[-1] > _FEW_VALUES else _FEW_VALUES_MARGIN
        else:
            margin = _FIRST_DIFFERENCE_MARGIN
        errors = margin * np.max(slopes, axis=0) * trial.discarded**self._exponent if slopes else np.inf
        errors = np.where(trial.discarded < 100 * ROUNDING_ERROR**2, 0.0, np.maximum(errors, trial.min_errors))
        is_finite = np.isfinite(trial.values).reshape(len(errors), -1).all(axis=1) & np.isfinite(errors)
        errors = np.where(is_finite, errors, np.inf)
        return self._context.error_gain * np.maximum(errors, ROUNDING_ERROR)

    def _compute_factors(self, trial: BondTrial, previous_values: Floats, previous_discarded: Floats) -> Floats:
        """Return each row's change of value between two bond dimensions, per change of (discarded weight)**exponent.

        `trial` has the results at the larger bond dimension, and `previous_values` and `previous_discarded` those at
        the smaller.
        """
        # A reservoir's row is a sequence, and the tolerance holds for each of its steps.
        squares = np.square(trial.values - previous_values).mean(axis=-1)
        changes = np.sqrt(squares.reshape(len(squares), -1).max(axis=1, initial=0.0))
        before, after = previous_discarded**self._exponent, trial.discarded**self._exponent
        return changes / np.maximum(before - after, after / 10).clip(min=ROUNDING_ERROR**2)

    def _extrapolate_row_count(self, pending_count: int) -> int:
        """Return `pending_count`, a number of rows of the current search, scaled up to the whole request's rows.

        The search may cover only a sample of the request's rows. The result is rounded up, and predicts the total time.
        """
        return math.ceil(self._row_count * pending_count / len(self._progress.row_indices))

    def _run_trial(self, bond_index: int, plan: BondPlan, pending: Indices) -> None:
        """Simulate the unconverged rows at the bond dimension with index `bond_index`, and store their results.

        `plan` runs that bond dimension. `pending` holds the rows' indices in the current search, and those rows must
        have run at every smaller bond dimension. Their values and estimated errors, and the search's time and memory,
        are updated.
        """
        progress, bond = self._progress, self._bonds[bond_index]
        trial, factors = plan.run_rows(progress.row_indices[pending]), []
        self.bond, self.memory = max(self.bond, bond), max(self.memory, plan.memory)
        self.seconds += plan.estimate_seconds(self._extrapolate_row_count(len(pending)))
        self._trial_seconds[bond_index] = plan.estimate_seconds(1)
        with np.errstate(invalid="ignore", over="ignore"):  # A row with non-finite values gets an infinite error.
            if bond_index == 0:
                progress.values = np.empty_like(trial.values)
            else:
                factors = [progress.factors[pending]] if bond_index > 1 else []
                factors.append(self._compute_factors(trial, progress.values[pending], progress.discarded[pending]))
                progress.factors[pending] = factors[-1]
            progress.errors[pending] = self._estimate_errors(trial, factors)
        progress.values[pending], progress.discarded[pending] = trial.values, trial.discarded
        progress.trial_counts[pending] = bond_index + 1

    def converge_rows(
        self,
        row_indices: Indices,
        tolerance: float | Floats,
        update_tolerances: Callable[[Floats, float], Floats] | None = None,
    ) -> RowEstimates:
        """Raise the bond dimension until the rows `row_indices` are within `tolerance`. Return their values and errors.

        `tolerance` may differ by row. Raise `UnsupportedRequestError` if it cannot be met within the time and memory
        limits. After each bond dimension, `update_tolerances(errors, trial_seconds)` may return larger tolerances.
        """
        row_count = len(row_indices)
        tolerances, pending = np.broadcast_to(tolerance, row_count), np.arange(row_count)
        progress = _RowProgress(row_indices, np.zeros(row_count, np.intp), *np.empty((4, row_count)))
        self._progress, self.bond, self.seconds = progress, 0, 0.0
        max_errors: list[float] = []
        trial_seconds: list[float] = []
        for bond_index, bond in enumerate(self._bonds):
            plan = self._plan_within_limits(bond, self._extrapolate_row_count(len(pending)), max_errors)
            trial_seconds.append(plan.estimate_seconds(1))
            if not self._is_converging(max_errors, trial_seconds, tolerances[pending].max()):
                raise self._build_error(max_errors, "falls too slowly with the bond")
            self._run_trial(bond_index, plan, pending)
            max_errors.append(float(progress.errors.max()))
            if update_tolerances:
                tolerances = update_tolerances(progress.errors, trial_seconds[-1])
            is_pending = (progress.errors[pending] > tolerances[pending]) | (bond < self._min_bond)
            if not is_pending.any():
                return RowEstimates(progress.values, progress.errors)
            if self._is_separable:
                pending = pending[is_pending]
        raise self._build_error(max_errors, "no larger bond is tried")

    def refine_rows(self, tolerances: Floats, max_trial_seconds: float) -> RowEstimates:
        """Raise the bond dimension further for the rows of the last `converge_rows`, towards `tolerances`.

        Return the values and errors of all those rows, even if a time or memory limit ends the search early. A row
        stops after a trial that took over `max_trial_seconds`. Without `is_separable`, nothing more is run.
        """
        progress = self._progress
        for bond_index, bond in enumerate(self._bonds if self._is_separable else ()):
            pending = np.flatnonzero((progress.trial_counts == bond_index) & (progress.errors > tolerances))
            if not len(pending) or self._trial_seconds[bond_index - 1] > max_trial_seconds:
                continue
            try:
                plan = self._plan_within_limits(bond, self._extrapolate_row_count(len(pending)), [])
            except UnsupportedRequestError:
                break
            self._run_trial(bond_index, plan, pending)
        return RowEstimates(progress.values, progress.errors)


def select_sample_indices(row_count: int) -> Indices:
    """Return up to SAMPLE_ROW_COUNT evenly spaced indices from 0 to `row_count - 1`, including both ends."""
    return np.linspace(0, row_count - 1, min(row_count, SAMPLE_ROW_COUNT)).round().astype(np.intp)


def select_sample_rows(batch: CircuitBatch) -> CircuitBatch:
    """Return `batch` with up to SAMPLE_ROW_COUNT evenly spaced rows, from which a simulation's cost is predicted."""
    return batch._replace(rows=batch.rows[select_sample_indices(len(batch.rows))])
