"""Value iteration from a generative model (Wang, Sundaram, Kothari, Kapoor and Roetteler, 2021).

Every estimate is lowered by its tolerance and only improvements are accepted, so the estimated values never exceed the
policy's true values.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ketlearn.amplitude.canonical import PhaseEstimationPlan, check_resolvable, count_hoeffding_samples
from ketlearn.amplitude.decision_problem import DecisionProblem, read_decision_problem
from ketlearn.amplitude.maximum import resolve_search_budget, search_row_maxima
from ketlearn.amplitude.means import MeanEstimator, QuantumMeanEstimator, SampleMeanEstimator
from ketlearn.amplitude.phase_estimation import compute_median_distribution
from ketlearn.arrays import Floats, Integers
from ketlearn.errors import ResourceError
from ketlearn.runtime.distributions import as_generator
from ketlearn.validation import check_choice, check_fraction, check_number, check_positive

Backup = Callable[[Floats], tuple[Floats, Integers]]
"""A Bellman backup: maps state values to each state's best estimated Q-value and its action."""

_DEFAULT_SLACK = 0.01
_MAX_SWEEPS = 10**7


@dataclass(frozen=True)
class MDPSolution:
    """A policy with its values and Q-function, each within epsilon of the optimum, in the rewards' own units.

    Attributes
    ----------
    policy : ndarray of shape (n_states,)
        The action to take in each state.
    values : ndarray of shape (n_states,)
        The expected discounted reward from each state.
    q_values : ndarray of shape (n_states, n_actions)
        The same after each first action.
    oracle_calls : int
        Calls of the generative model or its inverse. For the classical method, they are samples.
    classical_calls : int
        Samples that the same algorithm takes with classical sample means.
    plain_classical_calls : int
        Samples that classical value iteration takes without variance reduction. It is often the least of the three.
    """

    policy: Integers
    values: Floats
    q_values: Floats
    oracle_calls: int
    classical_calls: int
    plain_classical_calls: int


class _ScaledProblem(NamedTuple):
    """A Markov decision problem with rewards scaled into [0, 1], with its discount, tolerance and failure
    probability.
    """

    problem: DecisionProblem
    gamma: float
    epsilon: float
    delta: float

    @property
    def horizon(self) -> float:
        """The effective horizon 1 / (1 - gamma), in time steps. It bounds every state's value."""
        return 1 / (1 - self.gamma)

    @property
    def sweeps(self) -> int:
        """The number of value-iteration updates of all states that each epoch (one stage of the solver) makes, to
        converge within `epsilon`.
        """
        return math.ceil(self.horizon * math.ceil(math.log(4 * self.horizon / self.epsilon))) + 1

    @property
    def baseline_tolerance(self) -> float:
        """The error allowed in each mean when there is no variance reduction."""
        return self.epsilon / (4 * self.horizon)

    @property
    def baseline_sample_count(self) -> int:
        """The total number of samples that classical value iteration needs without variance reduction."""
        n_means = self.sweeps * self.problem.rewards.size
        return n_means * count_hoeffding_samples(self.baseline_tolerance / self.horizon, self.delta / n_means)

    def get_successor_distribution(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the successors' `values` and their probabilities, with one row for each state and action."""
        return values[self.problem.successors], self.problem.weights

    def compute_q_values(self, expected: Floats) -> Floats:
        """Return reward + gamma * `expected` next value, clipped at 0, of shape (n_states, n_actions)."""
        rewards = self.problem.rewards
        return np.maximum(rewards + self.gamma * expected.reshape(rewards.shape), 0)


class _VarianceReduction:
    """Variance-reduced value iteration. Each epoch halves the error: it estimates the expected next values of reference
    values once and accurately, and each sweep estimates only the change from them.
    """

    def __init__(self, task: _ScaledProblem, mean_estimator: MeanEstimator, slack: float) -> None:
        self.task, self.mean_estimator, self.slack = task, mean_estimator, slack
        self.n_epochs = max(1, math.ceil(math.log2(task.horizon / task.epsilon)))
        self.failure_probability = task.delta / (4 * self.n_epochs * task.sweeps * task.problem.rewards.size)

    def iter_epoch_backups(self, values: Floats) -> Iterator[Backup]:
        """Yield, for each epoch, a function from state values to each state's best estimated Q-value and its action.

        Each function uses the `values` at the start of its epoch as reference. The caller updates `values` in place.
        """
        task, horizon = self.task, self.task.horizon
        relative_tolerance = self.slack * task.epsilon / horizon**1.5
        for epoch in range(1, self.n_epochs + 1):
            reference_values = values.copy()
            mean_square = self.mean_estimator.estimate_bounded_means(
                *task.get_successor_distribution(reference_values**2), horizon**2, 1, self.failure_probability
            )
            mean = self.mean_estimator.estimate_bounded_means(
                *task.get_successor_distribution(reference_values), horizon, 1 / horizon, self.failure_probability
            )
            std = np.sqrt(np.maximum(mean_square - mean**2, 0) + 3)  # The 3 covers the error of the two estimates.
            expected = self.mean_estimator.estimate_means_with_std(
                *task.get_successor_distribution(reference_values),
                horizon,
                std,
                relative_tolerance,
                self.failure_probability,
            )
            yield partial(
                self._compute_backup, reference_values, expected - relative_tolerance * std, horizon / 2**epoch
            )

    def _compute_backup(
        self, reference_values: Floats, expected: Floats, error: float, values: Floats
    ) -> tuple[Floats, Any]:
        """Return each state's best Q-value and action, estimating only the expectation of `values - reference_values`.

        `expected` holds the expected next `reference_values`, and `error` is the epoch's error bound.
        """
        tolerance = self.slack * error / self.task.horizon
        gains = self.task.get_successor_distribution(np.minimum(values - reference_values, 2 * error))
        gain = self.mean_estimator.estimate_bounded_means(*gains, 2 * error, tolerance, self.failure_probability)
        self._latest_q_values = self.task.compute_q_values(expected + gain - tolerance)
        return self._latest_q_values.max(axis=1), self._latest_q_values.argmax(axis=1)

    def estimate_q_values(self, values: Floats) -> Floats:
        """Return the (n_states, n_actions) Q-values that the last `_compute_backup` estimated. `values` is unused."""
        return self._latest_q_values


class _ActionSearch:
    """Maximum finding over actions, with amplitude estimation running coherently inside it."""

    n_epochs = 1

    def __init__(self, task: _ScaledProblem, mean_estimator: QuantumMeanEstimator, budget: float | None) -> None:
        self.task, self.mean_estimator = task, mean_estimator
        n_states, self.n_actions = task.problem.rewards.shape
        self.budget = resolve_search_budget(self.n_actions, budget)
        n_searches = task.sweeps * n_states
        self.runs = math.ceil(math.log2(2 * n_searches / task.delta))
        # Grover steps amplify a failed estimate by up to the square of their number.
        self.failure_probability = task.delta / (8 * n_searches * self.runs * max(self.budget**2, self.n_actions))
        self.plan = PhaseEstimationPlan.from_tolerance(task.baseline_tolerance / task.horizon, self.failure_probability)

    def iter_epoch_backups(self, values: Floats) -> Iterator[Backup]:
        """Yield one function, from state values to each state's best Q-value and its action. `values` is unused."""
        yield self._compute_backup

    def _compute_backup(self, values: Floats) -> tuple[Floats, Any]:
        """Return each state's best Q-value under `values`, and its action, by quantum maximum finding. Add the oracle
        calls to `mean_estimator.calls`.
        """
        task, rewards = self.task, self.task.problem.rewards
        # The search runs over (action, outcome) pairs, so each action's estimate is sampled anew in each query.
        outcomes, probabilities = compute_median_distribution(
            np.vecdot(*task.get_successor_distribution(values)) / task.horizon, *self.plan
        )
        expected = task.horizon * self.plan.decode_amplitudes(outcomes) - task.baseline_tolerance
        q_values = np.maximum(rewards.reshape(-1, 1) + task.gamma * expected, 0).reshape(len(rewards), -1)
        weights = probabilities.reshape(q_values.shape) / self.n_actions
        best_columns, calls = search_row_maxima(
            q_values, weights, self.n_actions, self.budget, self.runs, self.mean_estimator.rng
        )
        self.mean_estimator.calls += calls * self.plan.calls
        return q_values[np.arange(len(best_columns)), best_columns], best_columns // outcomes.shape[1]

    def estimate_q_values(self, values: Floats) -> Floats:
        """Estimate the Q-value of every state and action under `values`, since the search yields only the maxima."""
        task = self.task
        return task.compute_q_values(
            self.mean_estimator.estimate_bounded_means(
                *task.get_successor_distribution(values),
                task.horizon,
                task.baseline_tolerance,
                self.failure_probability,
            )
        )


def _run_value_iteration(task: _ScaledProblem, method: _VarianceReduction | _ActionSearch) -> tuple[Integers, Floats]:
    """Run every epoch (stage) of the value-iteration `method` on the Markov decision problem `task`, from zero values.
    Return the policy and the state values. Raise ResourceError above `_MAX_SWEEPS` updates of all states.
    """
    values = np.zeros(len(task.problem.rewards))
    policy, sweeps = np.zeros(len(values), np.int64), task.sweeps
    if method.n_epochs * sweeps > _MAX_SWEEPS:
        raise ResourceError(
            f"gamma={task.gamma} needs {method.n_epochs * sweeps:,} sweeps, and the limit is {_MAX_SWEEPS:,}. "
            "Lower gamma."
        )
    for backup in method.iter_epoch_backups(values):
        for _ in range(sweeps):
            best, actions = backup(values)
            improved = best >= values
            np.copyto(policy, actions, where=improved)
            np.copyto(values, best, where=improved)
    return policy, values


def solve_mdp(
    transitions: Any,
    rewards: Any = None,
    gamma: float | None = None,
    epsilon: float | None = None,
    random_state: Any = None,
    *,
    method: str = "variance",
    delta: float = 0.01,
    slack: float = _DEFAULT_SLACK,
    budget: float | None = None,
) -> MDPSolution:
    """Solve a discounted Markov decision problem to within `epsilon`, except with probability `delta`.

    Parameters
    ----------
    transitions : array-like of shape (n_states, n_actions, n_states), a Gymnasium toy-text environment or its `P`
        The probability of each next state.
    rewards : array-like of shape (n_states, n_actions) or (n_states, n_actions, n_states), optional
        The rewards, in any units. Leave it out for an environment or its table, which holds them.
    gamma : float
        The discount, in [0, 1). It is required.
    epsilon : float
        The error allowed, in the rewards' units. It is required.
    random_state : int, Generator or RandomState, optional
        Seeds the measurements.
    method : {"variance", "search", "classical"}, default="variance"
        The quantum algorithm with variance reduction, the one that searches over actions (both by Wang et al., 2021),
        or the first with classical sample means.
    delta : float, default=0.01
        The probability of a larger error.
    slack : float, default=0.01
        Scales the tolerances of variance reduction. Calls fall as it rises; the guarantee is for the default.
    budget : float, optional
        Grover steps in one search over actions. The guarantee is for the default.

    Returns
    -------
    MDPSolution
        The policy, its values and Q-function, and the oracle calls.

    Examples
    --------
    >>> stay_or_move = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> solution = solve_mdp(stay_or_move, [[0, 0], [1, 0]], gamma=0.5, epsilon=0.01, random_state=0)
    >>> solution.policy, solution.values.round(2)
    (array([1, 0]), array([1., 2.]))
    """
    check_choice("method", method, ("variance", "search", "classical"))
    if (gamma := check_number("gamma", gamma, 0, 1)) == 1:
        raise ValueError("gamma must be below 1: without a discount, values have no bound.")
    epsilon, delta = check_positive("epsilon", epsilon), check_fraction("delta", delta)
    slack = check_fraction("slack", slack)
    if budget is not None and method != "search":
        raise ValueError(f'budget applies to method="search", not {method!r}.')
    if slack != _DEFAULT_SLACK and method == "search":
        raise ValueError('slack applies to variance reduction, which method="search" does not use.')
    problem = read_decision_problem(transitions, rewards)
    horizon = 1 / (1 - gamma)
    min_reward = problem.rewards.min()
    span = float(np.ptp(problem.rewards)) or 1.0
    if epsilon > (max_epsilon := max(span, 1) * horizon):
        raise ValueError(f"epsilon must be at most {max_epsilon:.6g}, which every policy meets; it is {epsilon:g}.")
    # The analysis covers errors up to sqrt(horizon), so a looser request is tightened.
    scaled = problem._replace(rewards=(problem.rewards - min_reward) / span)
    task = _ScaledProblem(scaled, gamma, min(epsilon / span, math.sqrt(horizon)), delta)
    check_resolvable(task.baseline_tolerance / horizon)

    rng = as_generator(random_state)
    solver: _VarianceReduction | _ActionSearch
    if method == "search":
        solver = _ActionSearch(task, QuantumMeanEstimator(rng), budget)
    else:
        solver = _VarianceReduction(
            task, SampleMeanEstimator(rng) if method == "classical" else QuantumMeanEstimator(rng), slack
        )
    policy, values = _run_value_iteration(task, solver)
    q_values = span * solver.estimate_q_values(values)[: problem.n_states] + min_reward * horizon
    values = span * values[: problem.n_states] + min_reward * horizon
    classical = task.baseline_sample_count if method == "search" else solver.mean_estimator.classical_calls
    return MDPSolution(
        policy[: problem.n_states], values, q_values, solver.mean_estimator.calls, classical, task.baseline_sample_count
    )
