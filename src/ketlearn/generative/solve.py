"""Minimise a cost on bit strings."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from ketlearn.generative import baselines
from ketlearn.generative.budget import CostFunction, EvaluationBudget
from ketlearn.generative.evaluations import Result
from ketlearn.generative.journal import EvaluationJournal
from ketlearn.generative.optimizer import Optimizer, make_random_generator
from ketlearn.validation import check_choice, check_count, check_instance, check_positive

BASELINES: dict[str, Callable[..., None]] = {
    "annealing": baselines.run_annealing,
    "bayesian": baselines.run_bayesian_search,
    "bayesian_global": partial(baselines.run_bayesian_search, local=False),
    "random": baselines.run_random_search,
    "uniform": baselines.run_uniform_search,
}
METHODS = ("generative", *BASELINES)


def minimize(
    cost: CostFunction,
    n_bits: int,
    cardinality: int | None = None,
    budget: int = 1000,
    random_state: Any = None,
    *,
    method: str = "generative",
    initial: Result | tuple[ArrayLike, ArrayLike] | None = None,
    journal: str | os.PathLike[str] | None = None,
    max_seconds: float | None = None,
    batch_size: int | None = None,
    bond_dimension: int = 4,
    screen: bool = True,
) -> Result:
    """Search for the bit string that minimises the function `cost`, evaluating no bit string twice.

    If the cost raises or the user interrupts, the exception carries every evaluation as `partial_result`.

    Parameters
    ----------
    cost : callable
        Takes an array of 0s and 1s to a number, or to inf if the string is infeasible.
    n_bits : int
        The length of each string.
    cardinality : int, optional
        Try only strings with this many ones.
    budget : int, default=1000
        The maximum number of evaluations, counting those in the journal but not those in `initial`.
    random_state : int, Generator or RandomState, optional
        Seeds the search.
    method : {"generative", "annealing", "bayesian", "bayesian_global", "random", "uniform"}, default="generative"
        The Born machine, or a classical baseline. "bayesian" adds neighbours of the best strings to the random
        candidates of "bayesian_global". "uniform" ignores the cardinality, and each miss costs it an evaluation.
    initial : Result or (strings, costs), optional
        Evaluations to start from: another solver's, to boost it, or an earlier run's, to resume it.
    journal : path, optional
        A file that gets each evaluation at once. The same call then resumes after any crash.
    max_seconds : float, optional
        Start no evaluation after this long.
    batch_size : int, optional
        Evaluations between two fits of the model. By default a fiftieth of the budget, from 10 to 200.
    bond_dimension : int, default=4
        The bond dimension of the Born machine. A larger one learns more correlations between bits.
    screen : bool, default=True
        Draw more strings than are needed, and keep those that a classical Gaussian process rates best. That
        saves evaluations and costs time. Without it the Born machine works alone, as published.

    Returns
    -------
    Result
        The best string, its cost and every evaluation.

    Examples
    --------
    >>> prices = [7, 2, 9, 4, 1, 8, 6, 3, 5, 9, 7, 8]
    >>> result = minimize(lambda bits: bits @ prices, 12, cardinality=3, budget=100, random_state=0)
    >>> result.x.nonzero()[0], result.fun, result.nfev
    (array([1, 4, 7]), 6.0, 100)
    """
    check_choice("method", method, METHODS)
    check_instance("cost", cost, Callable, "a function of the bits")
    check_instance("journal", journal, str | os.PathLike | None, "a path or None")
    budget = check_count("budget", budget)
    batch_size = min(max(budget // 50, 10), 200) if batch_size is None else check_count("batch_size", batch_size)
    seconds = None if max_seconds is None else check_positive("max_seconds", max_seconds)
    optimizer = Optimizer(n_bits, cardinality, bond_dimension=bond_dimension, screen=screen, random_state=random_state)
    match initial:
        case Result(strings=strings, costs=costs) | (strings, costs):
            optimizer.tell(strings, costs)
        case _ if initial is not None:
            raise ValueError(f"initial must be a Result or a pair (strings, costs), not {initial!r}.")
    evaluation_budget = EvaluationBudget(
        cost, optimizer.evaluations, budget, seconds, None if journal is None else EvaluationJournal(journal)
    )
    try:
        if method == "generative":
            while evaluation_budget.remaining_count:
                evaluation_budget.evaluate_all(optimizer.ask(min(batch_size, evaluation_budget.remaining_count)))
        else:
            BASELINES[method](evaluation_budget, batch_size, make_random_generator(random_state))
    except BaseException as error:
        error.partial_result = evaluation_budget.build_result()  # type: ignore[attr-defined]
        error.add_note(
            f"The {len(optimizer.evaluations):,} evaluations so far are in this exception's partial_result. "
            "Pass that to minimize as `initial` to resume."
        )
        raise
    return evaluation_budget.build_result()
