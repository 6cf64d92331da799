"""The record of every evaluated string and its cost."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

from ketlearn.arrays import Floats, Integers
from ketlearn.generative.bitstring_space import BitstringSpace, as_keys
from ketlearn.generative.born_chain import Bits

_RANDOM_ATTEMPTS = 5
# A Gaussian process takes cubic time, so it is fitted to this many of the best strings and as many of the latest.
_WINDOW_SIZE = 128


@dataclass(frozen=True)
class Result:
    """The lowest-cost bit string that a search found, and every cost evaluation.

    Attributes
    ----------
    x : ndarray of shape (n_bits,)
        The string of least cost. It is empty if nothing was evaluated.
    fun : float
        The cost of `x`, or inf if nothing was evaluated.
    nfev : int
        The number of new evaluations.
    strings : ndarray of shape (n_evaluations, n_bits)
        Every evaluated string in order, those that the search started from included.
    costs : ndarray of shape (n_evaluations,)
        The cost of each.
    """

    x: Integers
    fun: float
    nfev: int
    strings: NDArray[np.int8] = field(repr=False)
    costs: Floats = field(repr=False)


def check_cost(value: Any) -> float:
    """Return the cost `value` as a float, where inf marks an infeasible bit string. Raise ValueError unless it is one
    real number.
    """
    try:
        cost = math.nan if isinstance(value, str | bytes | complex) else float(np.asarray(value).item())
    except TypeError, ValueError:
        cost = math.nan
    if math.isnan(cost):
        raise ValueError(f"A cost must be one real number, or inf for an infeasible string, not {value!r}.")
    return cost


class EvaluationHistory:
    """The evaluated bit strings of `space` and their costs, in evaluation order."""

    def __init__(self, space: BitstringSpace) -> None:
        self.space = space
        self.cost_by_key: dict[bytes, float] = {}
        """The cost of each string, whose key holds a byte for each bit."""
        # The best of the first `_n_ranked` strings, so that a round need not sort the whole history.
        self._ranked_keys: list[bytes] = []
        self._ranked_key_limit = self._n_ranked = 0

    def __len__(self) -> int:
        return len(self.cost_by_key)

    def add_evaluations(self, strings: ArrayLike, costs: ArrayLike) -> None:
        """Record the `costs` of the bit `strings`, replacing any earlier cost. Invalid input raises ValueError, and
        records nothing.
        """
        if not np.size(strings) and not np.size(costs):
            return
        bits, values = (
            self.space.validate_strings(np.atleast_2d(strings)),
            list(map(check_cost, np.atleast_1d(costs).tolist())),
        )
        if len(bits) != len(values):
            raise ValueError(f"There are {len(bits):,} strings, but {len(values):,} costs.")
        expected = len(self) + len(bits)
        self.cost_by_key.update(zip(as_keys(bits).tolist(), values, strict=True))
        if len(self) < expected:
            self._ranked_key_limit = 0

    def decode_keys(self, keys: Iterable[bytes]) -> Bits:
        """Return the bit strings that the bytes `keys` encode, of shape (n_keys, n_bits)."""
        return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, self.space.n_bits)

    @property
    def costs(self) -> Floats:
        """The cost of each evaluated bit string, in evaluation order."""
        return np.fromiter(self.cost_by_key.values(), float, len(self))

    def _find_best_keys(self, count: int) -> list[bytes]:
        """Return the bytes keys of the `count` bit strings of lowest cost, best first. If possible, only the
        evaluations since the last call are sorted.
        """
        if count > self._ranked_key_limit:
            self._ranked_keys, self._ranked_key_limit, self._n_ranked = [], count, 0
        unranked_keys = islice(reversed(self.cost_by_key), len(self) - self._n_ranked)
        self._ranked_keys = sorted(chain(unranked_keys, self._ranked_keys), key=self.cost_by_key.__getitem__)[
            : self._ranked_key_limit
        ]
        self._n_ranked = len(self)
        return self._ranked_keys[:count]

    def find_best(self, count: int) -> tuple[Bits, Floats]:
        """Return up to `count` bit strings of finite cost and their costs, lowest cost first.

        Ties go to the latest string, so that a search crosses plateaus.
        """
        keys = [key for key in self._find_best_keys(count) if self.cost_by_key[key] < math.inf]
        return self.decode_keys(keys), np.array([self.cost_by_key[key] for key in keys])

    def select_training_window(self) -> tuple[Bits, Floats]:
        """Return the training data of a surrogate model: the `_WINDOW_SIZE` best and latest bit strings, and their
        targets.

        A target is the standard normal quantile of the cost's rank among these strings, so it ignores scale and
        outliers.
        """
        costs = {
            key: self.cost_by_key[key]
            for key in chain(self._find_best_keys(_WINDOW_SIZE), islice(reversed(self.cost_by_key), _WINDOW_SIZE))
        }
        _, inverse, tie_counts = np.unique(list(costs.values()), return_inverse=True, return_counts=True)
        ranks = np.cumsum(tie_counts) - (tie_counts - 1) / 2
        return self.decode_keys(costs), ndtri(ranks / (len(costs) + 1))[inverse]

    def select_unseen(
        self, proposals: Iterable[Bits], count: int, random: np.random.Generator, excluded_keys: Container[bytes] = ()
    ) -> Bits:
        """Return the first `count` bit strings in the batches `proposals` that are neither evaluated nor in
        `excluded_keys`.

        Random strings make up any shortfall. There are fewer only if the space is exhausted.
        """
        fallback = (self.space.draw_strings(4 * count + 16, random) for _ in range(_RANDOM_ATTEMPTS))
        selected: dict[bytes, None] = {}
        cost_by_key = self.cost_by_key
        # Random draws keep failing only where nearly every string is known, so the space is small enough to list.
        for batch in chain(proposals, fallback, (row[None] for row in self.space)):
            selected |= {
                key: None for key in as_keys(batch).tolist() if key not in cost_by_key and key not in excluded_keys
            }
            if len(selected) >= count:
                break
        return self.decode_keys(islice(selected, count))

    def build_result(self, nfev: int) -> Result:
        """Return a `Result` of the lowest-cost bit string and every cost evaluation, with `nfev` as the number of new
        evaluations.
        """
        strings, costs = self.decode_keys(self.cost_by_key).astype(np.int8), self.costs
        if not len(costs):
            return Result(np.empty(0, np.int64), math.inf, nfev, strings, costs)
        return Result(strings[costs.argmin()].astype(np.int64), float(costs.min()), nfev, strings, costs)
