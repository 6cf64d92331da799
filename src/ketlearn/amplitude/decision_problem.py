"""A tabular decision problem, read from arrays or from a Gymnasium transition table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ketlearn.arrays import Floats, Indices
from ketlearn.runtime.distributions import as_array, check_distributions


class DecisionProblem(NamedTuple):
    """A Markov decision problem. The state-action pair i = state * n_actions + action leads to the state successors[i,
    k] with probability weights[i, k].
    """

    successors: Indices
    weights: Floats
    rewards: Floats
    """The expected reward, of shape (states, actions)."""
    n_states: int
    """The number of the user's states. An absorbing state for ended episodes may follow them."""


def read_decision_problem(transitions: Any, rewards: Any) -> DecisionProblem:
    """Validate dense `transitions` and `rewards`, or a Gymnasium table, and return a `DecisionProblem`."""
    table = getattr(getattr(transitions, "unwrapped", transitions), "P", transitions)
    if isinstance(table, Mapping):
        if rewards is not None:
            raise ValueError(
                "A transition table holds its own rewards. Omit rewards, and pass gamma and epsilon by keyword."
            )
        return _read_transition_table(table)
    dense = as_array("transitions", transitions)
    if dense.ndim != 3 or dense.shape[0] != dense.shape[2]:
        raise ValueError(f"transitions must have the shape (states, actions, states), not {dense.shape}.")
    dense = check_distributions("transitions", dense)
    rewards = as_array("rewards", rewards)
    if rewards.shape == dense.shape:
        rewards = np.vecdot(dense, rewards)
    if rewards.shape != dense.shape[:2]:
        raise ValueError(f"rewards must have the shape {dense.shape[:2]} or {dense.shape}, not {rewards.shape}.")
    matrix = sparse.csr_array(dense.reshape(-1, len(dense)))
    return DecisionProblem(*_pad_ragged_rows(matrix.indptr, matrix.indices, matrix.data), rewards, len(dense))


def _pad_ragged_rows(row_offsets: Any, successors: Any, weights: Any) -> tuple[Indices, Floats]:
    """Return `successors` and `weights` as matrices, with row i taken from `row_offsets[i]:row_offsets[i + 1]`.

    Short rows are padded with zeros on the left, because NumPy's multinomial assigns the rounding error to the last
    entry.
    """
    lengths = np.diff(row_offsets)
    filled_mask = np.arange(lengths.max())[::-1] < lengths[:, None]
    columns, values = np.zeros(filled_mask.shape, np.intp), np.zeros(filled_mask.shape)
    columns[filled_mask], values[filled_mask] = successors, weights
    return columns, values


def _read_transition_table(table: Mapping[Any, Any]) -> DecisionProblem:
    """Convert a Gymnasium `table[state][action]` to a `DecisionProblem` with an absorbing state for terminated
    episodes.
    """
    format_message = "transitions[state][action] must list (probability, next state, reward, terminated)"
    try:
        n_states, n_actions = len(table), max(map(len, table.values()))
        pairs = [list(table[state][action]) for state in range(n_states) for action in range(n_actions)]
        pairs += [[(1.0, 0, 0.0, True)]] * n_actions
        probabilities, next_states, step_rewards, terminated = as_array(
            "transitions", [row for pair in pairs for row in pair]
        ).T
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{format_message}, for every state and action, both numbered from 0.") from error
    if (invalid_states := next_states[~np.isin(next_states, np.arange(n_states))]).size:
        raise ValueError(f"transitions leads to state {invalid_states[0]:g}, and the states are 0 to {n_states - 1}.")
    row_offsets = np.cumsum([0, *map(len, pairs)])
    # A table may list rewards after `terminated`, so those transitions lead to an absorbing state with reward 0.
    successors, weights = _pad_ragged_rows(row_offsets, np.where(terminated, n_states, next_states), probabilities)
    weights = check_distributions("transitions", weights.reshape(n_states + 1, n_actions, -1)).reshape(weights.shape)
    rewards = np.vecdot(weights, _pad_ragged_rows(row_offsets, next_states, step_rewards)[1]).reshape(-1, n_actions)
    return DecisionProblem(successors, weights, rewards, n_states)
