import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ketlearn
from ketlearn.amplitude import solve_mdp

METHODS = ["variance", "search", "classical"]


def make_random_problem(seed, n_states, n_actions):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.full(n_states, 0.3), (n_states, n_actions)), rng.random((n_states, n_actions))


def assert_epsilon_optimal(solution, transitions, rewards, gamma, epsilon):
    q = np.zeros_like(rewards)
    for _ in range(int(40 / (1 - gamma))):
        q = rewards + gamma * transitions @ q.max(axis=1)
    policy_index = np.arange(len(q)), solution.policy
    policy_values = np.linalg.solve(np.eye(len(q)) - gamma * transitions[policy_index], rewards[policy_index])
    assert (q.max(axis=1) - epsilon <= solution.values).all()
    assert (solution.values <= policy_values + 1e-9).all()
    assert np.abs(solution.q_values - q).max() <= epsilon


@pytest.mark.parametrize(("method", "n_problems"), [("variance", 20), ("search", 5), ("classical", 3)])
def test_solution_is_epsilon_optimal(method, n_problems):
    for seed in range(n_problems):
        problem = make_random_problem(seed, 8, 4)
        assert_epsilon_optimal(solve_mdp(*problem, 0.9, 0.1, seed, method=method, delta=0.1), *problem, 0.9, 0.1)


@settings(max_examples=15)
@given(st.integers(1, 4), st.integers(1, 3), st.floats(0, 0.8), st.floats(-50, 50), st.sampled_from(METHODS))
def test_solution_is_epsilon_optimal_for_any_reward_scale(n_states, n_actions, gamma, scale, method):
    transitions, rewards = make_random_problem(0, n_states, n_actions)
    rewards = scale * rewards - 7
    solution = solve_mdp(transitions.tolist(), rewards.tolist(), gamma, 0.5, 0, method=method)
    assert_epsilon_optimal(solution, transitions, rewards, gamma, 0.5)


@pytest.mark.parametrize(
    ("name", "method"), [*(("FrozenLake-v1", m) for m in METHODS), ("CliffWalking-v1", "variance")]
)
def test_gymnasium_tables_are_solved_to_epsilon(name, method):
    environment = gymnasium.make(name)
    table = environment.unwrapped.P
    transitions, rewards = np.zeros((len(table), 4, len(table))), np.zeros((len(table), 4))
    for state, action in np.ndindex(rewards.shape):
        for probability, next_state, reward, terminated in table[state][action]:
            transitions[state, action, next_state] += probability * (not terminated)
            rewards[state, action] += probability * reward
    solution = solve_mdp(table if method == "search" else environment, None, 0.9, 0.01, 0, method=method)
    assert_epsilon_optimal(solution, transitions, rewards, 0.9, 0.01)


def test_calls_match_the_reference_and_scale():
    problem, epsilons = make_random_problem(0, 8, 4), 0.4 / 4.0 ** np.arange(4)
    solutions = [solve_mdp(*problem, 0.9, epsilon, 0, delta=0.1) for epsilon in epsilons]
    calls = np.array([[solution.oracle_calls, solution.classical_calls] for solution in solutions], float)
    np.testing.assert_allclose(calls[1], [4e11, 7e12], rtol=0.35)
    np.testing.assert_allclose(np.polyfit(np.log(epsilons), np.log(calls), 1)[0], [-1.2, -2.08], atol=0.15)
    sampled = solve_mdp(*problem, 0.9, 0.1, 0, method="classical", delta=0.1)
    assert sampled.oracle_calls == pytest.approx(calls[1, 1], rel=1e-3)


def test_search_calls_grow_as_the_root_of_the_actions():
    calls = [
        solve_mdp(*make_random_problem(0, 4, n), 0.8, 0.5, 0, method="search", delta=0.1).oracle_calls
        for n in (4, 16, 64)
    ]
    np.testing.assert_allclose(calls, [9e9, 2.6e10, 6e10], rtol=0.3)


def test_larger_slack_or_smaller_budget_reduces_oracle_calls():
    problem = (*make_random_problem(0, 3, 3), 0.5, 0.1, 0)
    assert solve_mdp(*problem, slack=0.1).oracle_calls < solve_mdp(*problem).oracle_calls / 5
    assert (
        solve_mdp(*problem, method="search", budget=4).oracle_calls < solve_mdp(*problem, method="search").oracle_calls
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transitions": [[[1, 0]], [[0.5, 0.4]]]}, r"transitions\[1, 0\] must sum to 1, not 0.9"),
        ({"transitions": [[[1, 0]], [[1.5, -0.5]]]}, "negative"),
        ({"transitions": np.eye(2)}, "shape"),
        ({"transitions": {0: {0: [(1.0, 3, 0.0, False)]}}, "rewards": None}, "state 3"),
        ({"transitions": {0: {0: [(0.5, 0, 0.0, False)]}}, "rewards": None}, "sum to 1"),
        ({"transitions": {"a": {0: []}}, "rewards": None}, "numbered from 0"),
        ({"rewards": [[0, 1]]}, "rewards"),
        ({"rewards": [[0], [np.inf]]}, "rewards"),
        ({"rewards": None}, "rewards"),
        ({"gamma": 1}, "gamma"),
        ({"gamma": None}, "gamma"),
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": 100}, "epsilon"),
        ({"budget": 3}, "budget"),
    ],
)
def test_invalid_input_raises_descriptive_error(overrides, message):
    valid_arguments = {"transitions": [[[1, 0]], [[0, 1]]], "rewards": [[0], [1]], "gamma": 0.9, "epsilon": 0.1}
    with pytest.raises(ValueError, match=message):
        solve_mdp(**valid_arguments | overrides)


def test_gamma_near_one_raises_resource_error():
    with pytest.raises(ketlearn.ResourceError, match="Lower gamma"):
        solve_mdp(*make_random_problem(0, 2, 2), 1 - 1e-6, 100)
