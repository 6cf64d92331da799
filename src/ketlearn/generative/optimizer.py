"""Generator-enhanced optimisation (Alcazar and Perdomo-Ortiz, 2021), as ask and tell."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Integers
from ketlearn.generative.bitstring_space import BitstringSpace, as_keys
from ketlearn.generative.born_chain import Bits
from ketlearn.generative.born_machine import BornMachine
from ketlearn.generative.evaluations import EvaluationHistory, Result
from ketlearn.generative.surrogate import select_by_lower_confidence_bound
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count, check_flag

_MIN_ELITE_SIZE = 10
# The worst of the elite weighs exp(-this) as much as the best.
_SELECTION_PRESSURE = 3.0
# A well-trained model only repeats its data. Each round starts this many random bits away from the elite,
# whatever the length of the strings, and trains only part of the way back.
_MUTATED_BIT_COUNT = 12.0
_TOTAL_STEP = 0.1
_DRAWS_PER_STRING = 4
_MAX_EXTRA_MOVES = 3
_CANDIDATES_PER_STRING, _MAX_CANDIDATES = 40, 1000


def make_random_generator(random_state: Any) -> np.random.Generator:
    """Return a new NumPy generator seeded from `random_state`."""
    return np.random.default_rng(check_random_state(random_state).randint(2**32, size=4, dtype=np.uint32))


class Optimizer:
    """An ask-and-tell minimiser over bit strings, for costs that the caller evaluates. Proposals are sampled from a
    Born machine trained on the lowest-cost bit strings so far.

    Call `ask` and `tell` in turn. To boost another solver, `tell` its evaluations first.

    Parameters
    ----------
    n_bits : int
        The length of each string.
    cardinality : int, optional
        Try only strings with this many ones.
    bond_dimension : int, default=4
        The bond dimension of the Born machine. A larger one learns more correlations between bits.
    screen : bool, default=True
        Draw more strings than are needed, and keep those that a classical Gaussian process rates best. That
        saves evaluations and costs time. Without it the Born machine works alone, as published.
    random_state : int, Generator or RandomState, optional
        Seeds the proposals.

    Attributes
    ----------
    machine : BornMachine
        The model from which the latest proposals were drawn.

    Examples
    --------
    >>> optimizer = Optimizer(10, cardinality=3, random_state=0)
    >>> for _ in range(8):
    ...     strings = optimizer.ask(10)
    ...     optimizer.tell(strings, strings @ np.arange(10))
    >>> optimizer.result().x
    array([1, 1, 1, 0, 0, 0, 0, 0, 0, 0])
    """

    def __init__(
        self,
        n_bits: int,
        cardinality: int | None = None,
        *,
        bond_dimension: int = 4,
        screen: bool = True,
        random_state: Any = None,
    ) -> None:
        self.evaluations, self.screen = (
            EvaluationHistory(BitstringSpace(n_bits, cardinality)),
            check_flag("screen", screen),
        )
        # A sweep multiplies a bond by 4 at most.
        n_sweeps = max(1, math.ceil(math.log2(check_count("bond_dimension", bond_dimension)) / 2))
        self.machine = BornMachine(bond_dimension, cardinality, n_sweeps, _TOTAL_STEP / n_sweeps)
        self._random = make_random_generator(random_state)
        self._asked_keys: set[bytes] = set()

    def _iter_proposals(self, count: int, n_draws: int) -> Iterator[Bits]:
        """Train the Born machine on about `count` lowest-cost bit strings and yield `n_draws` samples, then batches of
        their neighbours.
        """
        space = self.evaluations.space
        elite, _ = self.evaluations.find_best(max(count, _MIN_ELITE_SIZE))
        if len(elite) < 2:
            return
        weights = np.exp(-_SELECTION_PRESSURE * np.arange(len(elite)) / len(elite))
        mixing_fraction = min(1.0, _MUTATED_BIT_COUNT / (2 * space.n_bits * space.density * (1 - space.density)))
        initial_probabilities = (1 - mixing_fraction) * np.average(
            elite, axis=0, weights=weights
        ) + mixing_fraction * space.density
        self.machine.reset(space.n_bits, initial_probabilities).partial_fit(elite, sample_weight=weights)
        drawn = self.machine.sample(n_draws, int(self._random.integers(2**32))).astype(np.uint8)
        yield drawn
        for _ in range(_MAX_EXTRA_MOVES):  # Reached only if too few of the draws were new.
            drawn = space.draw_neighbours(drawn, self._random)
            yield drawn

    def ask(self, count: int = 10) -> Integers:
        """Propose up to `count` bit strings of the required cardinality that neither `ask` has returned nor `tell` has
        received.

        Parameters
        ----------
        count : int, default=10
            The number of strings to propose.

        Returns
        -------
        ndarray of shape (count, n_bits)
            A string in each row. There are fewer rows only if no more strings are left.
        """
        count = min(check_count("count", count), self.evaluations.space.size)
        n_candidates = max(count, min(_CANDIDATES_PER_STRING * count, _MAX_CANDIDATES)) if self.screen else count
        proposals = self._iter_proposals(count, max(_DRAWS_PER_STRING * count, 2 * n_candidates))
        candidates = self.evaluations.select_unseen(proposals, n_candidates, self._random, self._asked_keys)
        strings = select_by_lower_confidence_bound(self.evaluations, candidates, count)
        self._asked_keys.update(as_keys(strings).tolist())
        return strings.astype(np.int64)

    def tell(self, strings: ArrayLike, costs: ArrayLike) -> None:
        """Record the `costs` of the bit `strings`, which need not come from `ask`. A repeated bit string takes the new
        cost.

        Parameters
        ----------
        strings : array-like of shape (n_strings, n_bits)
            The strings that were evaluated.
        costs : array-like of shape (n_strings,)
            The cost of each, or inf if it is infeasible.
        """
        self.evaluations.add_evaluations(strings, costs)

    def result(self) -> Result:
        """Return the lowest-cost bit string and every evaluation that `tell` has recorded.

        Returns
        -------
        Result
            `ketlearn.save` stores it. To resume, tell its `strings` and `costs` to a new optimiser.
        """
        return self.evaluations.build_result(len(self.evaluations))
