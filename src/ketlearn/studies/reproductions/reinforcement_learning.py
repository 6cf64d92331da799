"""Quantum value iteration on FrozenLake: calls against epsilon, and against the number of actions."""

from typing import Any

import numpy as np
import pandas as pd

from ketlearn.amplitude import MDPSolution, solve_mdp
from ketlearn.arrays import Floats
from ketlearn.plotting.power_laws import fit_power_law_exponent, plot_power_laws
from ketlearn.plotting.style import Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_GAMMA = 0.9
_METHODS = ("variance", "classical", "search")


def make_frozen_lake() -> tuple[Floats, Floats]:
    """Return the transitions (16, 4, 16) and rewards (16, 4) of slippery 4 x 4 FrozenLake.

    A step goes in the intended direction, or to either side, with equal probability.
    """
    holes, goal, moves = (5, 7, 11, 12), 15, np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])
    transitions = np.zeros((16, 4, 16))
    for state, action, slip in np.ndindex(16, 4, 3):
        row, column = (moves[(action + slip - 1) % 4] + divmod(state, 4)).clip(0, 3)
        transitions[state, action, state if state in (*holes, goal) else 4 * row + column] += 1 / 3
    return transitions, transitions[:, :, goal] * (np.arange(16) != goal)[:, None]


def _compute_errors(solution: MDPSolution, transitions: Floats, rewards: Floats) -> dict[str, float]:
    """Return the largest policy, value and Q-value errors of `solution`, relative to exact value iteration."""
    optimal_q = np.zeros_like(rewards)
    for _ in range(400):
        optimal_q = rewards + _GAMMA * transitions @ optimal_q.max(axis=1)
    policy_indices = np.arange(len(optimal_q)), solution.policy
    policy_values = np.linalg.solve(
        np.eye(len(optimal_q)) - _GAMMA * transitions[policy_indices], rewards[policy_indices]
    )
    return {
        "policy loss": round(float(np.abs(optimal_q.max(axis=1) - policy_values).max()), 12),
        "value error": float(np.abs(optimal_q.max(axis=1) - solution.values).max()),
        "Q error": float(np.abs(optimal_q - solution.q_values).max()),
    }


def _solve_frozen_lake(method: str, epsilon: float, rng: Any) -> dict[str, Any]:
    """Solve FrozenLake by `method` to accuracy `epsilon`, and return a table row of its errors and oracle calls."""
    lake = make_frozen_lake()
    solution = solve_mdp(*lake, _GAMMA, epsilon, rng, method=method)
    calls = {"calls": float(solution.oracle_calls), "plain classical calls": float(solution.plain_classical_calls)}
    return {"method": method, "epsilon": epsilon} | _compute_errors(solution, *lake) | calls


def _solve_random_mdp(n_actions: int, rng: Any) -> dict[str, float]:
    """Return a table row of each quantum method's oracle calls on a random MDP of 4 states and `n_actions` actions."""
    problem = rng.dirichlet(np.full(4, 0.3), (4, n_actions)), rng.random((4, n_actions))
    solutions = {method: solve_mdp(*problem, 0.8, 0.5, rng, method=method) for method in ("variance", "search")}
    return {"actions": n_actions} | {method: float(solution.oracle_calls) for method, solution in solutions.items()}


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on how quantum value iteration's oracle calls scale with the accuracy and the action count."""
    rng, point_count = np.random.default_rng(request.seed), 2 if request.quick else 5
    steps = [(method, 0.1 / 4**k) for method in _METHODS for k in range(point_count)]
    table = pd.DataFrame([_solve_frozen_lake(*step, rng) for step in request.progress(steps, "Solving FrozenLake")])
    actions = pd.DataFrame([_solve_random_mdp(4 ** (k + 1), rng) for k in range(point_count)])
    curves = {str(name): (rows["epsilon"], rows["calls"]) for name, rows in table.groupby("method", sort=False)}
    action_curves = {name: (actions["actions"], actions[name]) for name in ("variance", "search")}
    by_epsilon, by_actions = (
        {name: fit_power_law_exponent(*curve) for name, curve in group.items()} for group in (curves, action_curves)
    )
    worst = float((table[["policy loss", "value error", "Q error"]].max(axis=1) / table["epsilon"]).max())
    advantage_epsilons = table[(table["method"] == "variance") & (table["calls"] < table["plain classical calls"])][
        "epsilon"
    ]

    def draw_figure(figure: Figure) -> None:
        left, right = figure.subplots(1, 2)
        plot_power_laws(left, curves, "epsilon", "calls")
        plot_power_laws(right, action_curves, "actions", "calls")

    verdict = [
        f"The worst error of a policy, value or Q-value is {worst:.2g} epsilon.",
        f"Calls grow as epsilon to the power {by_epsilon['variance']:.2f} with variance reduction, "
        f"{by_epsilon['search']:.2f} with search and {by_epsilon['classical']:.2f} classically. Wang et al. (2021) "
        f"prove -1, -1 and -2, up to logarithms. With the number of actions, the quantum powers are "
        f"{by_actions['variance']:.2f} and {by_actions['search']:.2f}, against 1 and 0.5.",
        "Plain classical value iteration takes fewer calls than the quantum method with variance reduction "
        + (
            f"at every epsilon tried above {advantage_epsilons.max():.3g}."
            if len(advantage_epsilons)
            else "at every epsilon tried."
        ),
    ]
    sections = [
        Section("FrozenLake", [f"The slippery 4 x 4 lake, gamma {_GAMMA}, delta 0.01."], table, draw_figure),
        Section("Calls against actions", ["Random problems of 4 states, gamma 0.8, epsilon 0.5."], actions),
    ]
    summary = {"worst_error_over_epsilon": worst, "epsilon_slopes": by_epsilon, "action_slopes": by_actions}
    return Findings("Reinforcement learning", verdict, sections, summary, tables={"frozen_lake.csv": table})
