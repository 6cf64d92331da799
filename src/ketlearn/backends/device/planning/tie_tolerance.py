"""When two validation losses tie, and the search for the cheapest option that ties with the exact model."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

# A regression loss is not resolved below this fraction of the trivial model's loss.
_MIN_TRIVIAL_LOSS_FRACTION = 5e-3
_MIN_CLASSIFICATION_TOLERANCE = 0.01
_MAX_CLASSIFICATION_TOLERANCE = 0.015
_TOLERATED_ROW_COUNT = 2


@dataclass(frozen=True)
class TieTolerance:
    """A loss ties with a reference loss if it exceeds it by at most one standard error.

    For a classifier the tolerance is clipped to [0.01, 0.015], and then raised to the weight of two rows.
    """

    row_count: float
    """The number of independent validation rows."""
    trivial_loss: float | None = None
    """For regression, the loss of a model that ignores its inputs. None means classification."""
    error_power: int = 2
    """For regression, 2 if the loss is in squared units of the target, and 1 if it is in the target's units."""
    max_trivial_loss_fraction: float | None = None
    """For regression, the upper bound of the tolerance as a fraction of `trivial_loss`."""

    def estimate_standard_error(self, loss: float) -> float:
        """Return the approximate standard error of a validation `loss`."""
        if self.trivial_loss is not None:
            sampling_error = self.error_power * loss / math.sqrt(self.row_count)
            return max(sampling_error, _MIN_TRIVIAL_LOSS_FRACTION * self.trivial_loss)
        variance = min(loss, 0.25) + 3 / self.row_count  # The second term keeps it positive when loss is 0.
        return math.sqrt(variance / self.row_count)

    def compute_tolerance(self, reference_loss: float) -> float:
        """Return the amount by which a validation loss may exceed `reference_loss` and still count as equally good:
        about one standard error.
        """
        standard_error = self.estimate_standard_error(reference_loss)
        if self.trivial_loss is not None:
            if self.max_trivial_loss_fraction is None:
                return standard_error
            return min(standard_error, self.max_trivial_loss_fraction * self.trivial_loss)
        clipped = min(max(standard_error, _MIN_CLASSIFICATION_TOLERANCE), _MAX_CLASSIFICATION_TOLERANCE)
        return max(clipped, _TOLERATED_ROW_COUNT / self.row_count)

    def is_tie(self, loss: float, reference_loss: float) -> bool:
        """Return whether `loss` is below `reference_loss` or within the tolerance of it."""
        return bool(loss <= reference_loss + self.compute_tolerance(reference_loss))


class LossTarget(NamedTuple):
    """The exact model's validation loss, and the tolerance of a tie with it."""

    exact_loss: float
    tolerance: TieTolerance


class ScoredOption[Option](NamedTuple):
    """A way to run a model, and its validation loss."""

    option: Option
    loss: float


class SearchResult[Option](NamedTuple):
    """The outcome of `search_cheapest_tie`."""

    trials: list[ScoredOption[Option]]
    """Every option that was scored, cheapest first."""
    tie: ScoredOption[Option] | None
    """The cheapest trial that ties with the exact model, if any does."""
    cheapest_near_best: ScoredOption[Option]
    """The cheapest trial that ties with the best trial."""


def search_cheapest_tie[Option](
    options: Iterable[Option],
    compute_loss: Callable[[Option], float],
    target: LossTarget,
    is_worth_scoring: Callable[[Option, list[ScoredOption[Option]]], bool] | None = None,
) -> SearchResult[Option]:
    """Apply `compute_loss` to `options` in order, until a loss is within the tolerance of `target.exact_loss`.

    `options` is sorted by cost and not empty. `is_worth_scoring(option, earlier_trials)` may skip any option after the
    first. Return all the trials, the one that met the target or None, and the cheapest within the tolerance of the
    best.
    """
    trials: list[ScoredOption[Option]] = []
    tie = None
    for option in options:
        if trials and is_worth_scoring is not None and not is_worth_scoring(option, trials):
            continue
        trials.append(ScoredOption(option, compute_loss(option)))
        if target.tolerance.is_tie(trials[-1].loss, target.exact_loss):
            tie = trials[-1]
            break
    best = min(trials, key=lambda trial: trial.loss)
    cheapest_near_best = next((trial for trial in trials if target.tolerance.is_tie(trial.loss, best.loss)), best)
    return SearchResult(trials, tie, cheapest_near_best)
