"""The only caller of the cost function. It counts and records evaluations, and never repeats one."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Integers
from ketlearn.generative.born_chain import Bits
from ketlearn.generative.evaluations import EvaluationHistory, Result, check_cost
from ketlearn.generative.journal import EvaluationJournal

CostFunction = Callable[[Integers], float]


class EvaluationBudget:
    """Evaluates the function `cost` on bit strings, within limits on the evaluation count and the time. Evaluations
    already in the file `journal` count as used.
    """

    def __init__(
        self,
        cost: CostFunction,
        evaluations: EvaluationHistory,
        max_evaluations: int,
        max_seconds: float | None,
        journal: EvaluationJournal | None,
    ) -> None:
        self.cost, self.evaluations, self.journal = cost, evaluations, journal
        self.max_evaluations = max_evaluations - (0 if journal is None else journal.load_evaluations(evaluations))
        self.used_count, self._space_size = 0, evaluations.space.size
        self._start, self._max_seconds = time.perf_counter(), max_seconds

    @property
    def progress(self) -> float:
        """The fraction of the budget that is used: of the evaluations or of the time, whichever is larger."""
        time_fraction = 0.0 if self._max_seconds is None else (time.perf_counter() - self._start) / self._max_seconds
        return max(time_fraction, self.used_count / self.max_evaluations) if self.max_evaluations > 0 else 1.0

    @property
    def remaining_count(self) -> int:
        """The number of new bit strings that may still be evaluated. It is 0 once the time limit is reached or every
        bit string is evaluated.
        """
        return (
            0
            if self.progress >= 1
            else min(self.max_evaluations - self.used_count, self._space_size - len(self.evaluations))
        )

    def evaluate_string(self, bits: Bits) -> float:
        """Return the cost of `bits`. A new bit string is evaluated, counted and written to the journal file."""
        key, cost_by_key = bits.tobytes(), self.evaluations.cost_by_key
        if key not in cost_by_key:
            cost_by_key[key] = check_cost(self.cost(bits.astype(np.int64)))
            self.used_count += 1
            if self.journal is not None:
                self.journal.append_evaluation(key, cost_by_key[key])
        return cost_by_key[key]

    def evaluate_all(self, strings: NDArray[Any]) -> None:
        """Evaluate the cost of each bit string in `strings`, in order, until the evaluation budget is exhausted."""
        for bits in strings.astype(np.uint8):
            if self.remaining_count:
                self.evaluate_string(bits)

    def build_result(self) -> Result:
        """Return a `Result` of every cost evaluation so far, with the number of new evaluations as `nfev`."""
        return self.evaluations.build_result(self.used_count)
