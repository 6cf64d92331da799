"""Classical baseline searches. Like the generative search, none evaluates a string twice."""

import math
import warnings
from collections import deque
from itertools import count
from statistics import median

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from ketlearn.generative.bitstring_space import BitstringSpace
from ketlearn.generative.budget import EvaluationBudget
from ketlearn.generative.evaluations import EvaluationHistory
from ketlearn.model_selection.acquisition import select_by_upper_confidence_bound
from ketlearn.runtime.threads import Workers

# Temperatures are fractions of the median recent increase in cost.
_INITIAL_TEMPERATURE, _FINAL_TEMPERATURE = 0.1, 0.01
_RECENT_STEPS = 31
_REFIT_EVERY = 5
_CANDIDATES_PER_BATCH, _MIN_CANDIDATES = 1500, 20
_NEIGHBOURHOOD_CENTRE_COUNT = 3


def run_random_search(budget: EvaluationBudget, batch_size: int, random: np.random.Generator) -> None:
    """Evaluate batches of `batch_size` random bit strings of the required cardinality (number of ones) until the
    evaluation `budget` is exhausted.
    """
    while budget.remaining_count:
        budget.evaluate_all(budget.evaluations.select_unseen((), min(batch_size, budget.remaining_count), random))


def run_uniform_search(budget: EvaluationBudget, batch_size: int, random: np.random.Generator) -> None:
    """Evaluate bit strings drawn uniformly from all 2**n_bits until the evaluation `budget` is exhausted. A bit string
    with the wrong number of ones is not evaluated, but is charged to `budget`.
    """
    space = budget.evaluations.space
    while budget.remaining_count:
        (bits,) = BitstringSpace(space.n_bits).draw_strings(1, random)
        if space.cardinality in (None, bits.sum()):
            budget.evaluate_string(bits)
        else:
            budget.used_count += 1


def run_annealing(budget: EvaluationBudget, batch_size: int, random: np.random.Generator) -> None:
    """Run simulated annealing from the best known bit string until `budget` is exhausted.

    It restarts at random after as many moves without a new string as there are neighbours. `batch_size` is unused.
    """
    evaluations, space = budget.evaluations, budget.evaluations.space
    n_moves = space.n_bits if space.cardinality is None else space.cardinality * (space.n_bits - space.cardinality)
    cost_increases: deque[float] = deque(maxlen=_RECENT_STEPS)
    current, costs = evaluations.find_best(1)
    cost, n_repeated = (costs[0], 0) if len(costs) else (math.inf, n_moves)
    while budget.remaining_count:
        if n_repeated >= n_moves:
            current, cost = evaluations.select_unseen((), 1, random), math.inf
            proposal = current
        else:
            proposal = space.draw_neighbours(current, random)
        previous_count = budget.used_count
        proposal_cost = budget.evaluate_string(proposal[0])
        n_repeated = 0 if budget.used_count > previous_count else n_repeated + 1
        accepted_increase = 0.0
        if cost < proposal_cost < math.inf:
            cost_increases.append(proposal_cost - cost)
            accepted_increase = (
                median(cost_increases)
                * _INITIAL_TEMPERATURE
                * (_FINAL_TEMPERATURE / _INITIAL_TEMPERATURE) ** budget.progress
                * random.exponential()
            )
        if proposal_cost <= cost + accepted_increase:
            current, cost = proposal, proposal_cost


def _sample_candidates(
    evaluations: EvaluationHistory, pool_size: int, random: np.random.Generator, local: bool
) -> NDArray[np.uint8]:
    """Return up to `pool_size` unevaluated bit strings of the required cardinality, in random order. If `local`, up to
    half are one or two moves (bit flips or swaps) from the lowest-cost bit strings of `evaluations`.
    """
    space = evaluations.space
    best_strings, _ = evaluations.find_best(_NEIGHBOURHOOD_CENTRE_COUNT)
    neighbours = space.draw_neighbours(best_strings[random.integers(len(best_strings), size=pool_size // 2)], random)
    neighbours[::2] = space.draw_neighbours(neighbours[::2], random)
    return random.permutation(evaluations.select_unseen([neighbours] if local else [], pool_size, random))


def run_bayesian_search(
    budget: EvaluationBudget, batch_size: int, random: np.random.Generator, local: bool = True
) -> None:
    """Run Bayesian optimisation until `budget` is exhausted, refitting after each `batch_size` evaluations.

    It maximises the upper confidence bound of a Gaussian process on the ranks of the costs. If `local`, half of the
    candidates are neighbours of the best strings.
    """
    evaluations = budget.evaluations
    length_scale = math.sqrt(evaluations.space.n_bits)
    process = GaussianProcessRegressor(
        Matern(length_scale, (0.3, 10 * length_scale), nu=2.5), alpha=1e-2, normalize_y=True
    )
    candidates_per_evaluation = max(_MIN_CANDIDATES, _CANDIDATES_PER_BATCH // batch_size)
    with Workers(), warnings.catch_warnings(), config_context(assume_finite=True):
        warnings.simplefilter("ignore", ConvergenceWarning)
        for iteration in count():
            if not budget.remaining_count:
                return
            if len(evaluations.find_best(2)[0]) < 2:
                budget.evaluate_all(evaluations.select_unseen((), min(batch_size, budget.remaining_count), random))
                continue
            process.optimizer = None if iteration % _REFIT_EVERY != 1 else "fmin_l_bfgs_b"
            strings, scores = evaluations.select_training_window()
            process.fit(strings, -scores)
            process.kernel = process.kernel_
            candidates = _sample_candidates(evaluations, candidates_per_evaluation * batch_size, random, local)
            for start in range(0, len(candidates), candidates_per_evaluation):
                if budget.remaining_count:
                    budget.evaluate_string(
                        select_by_upper_confidence_bound(process, candidates[start : start + candidates_per_evaluation])
                    )
