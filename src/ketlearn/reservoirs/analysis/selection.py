"""Choose the ensemble members whose capacity profile covers a task's (an open problem in Suzuki, 2024, 5.2.6)."""

from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.backends.replacement import clone_on_same_backends
from ketlearn.reservoirs.analysis.capacities import check_max_delay, resolve_max_terms, validate_aligned_series
from ketlearn.reservoirs.analysis.delays import find_delay_limits, iter_input_terms
from ketlearn.reservoirs.analysis.terms import compute_expansion_coefficients, whiten_states
from ketlearn.reservoirs.ensemble import ReservoirEnsemble
from ketlearn.runtime import interruptible_linalg
from ketlearn.validation import check_count, is_auto

# A direction of a member's profile with a smaller singular value is mostly estimation error.
_MIN_SINGULAR_VALUE = 1e-3


def select_members(
    ensemble: ReservoirEnsemble,
    u: ArrayLike,
    y: ArrayLike,
    n_members: int,
    max_degree: int = 3,
    max_delay: int | str = "auto",
) -> ReservoirEnsemble:
    """Choose the members of an ensemble that best cover a task's time-invariant capacity.

    The target and each member's states are expanded in the same orthonormal terms. Members are then taken one at a
    time, each time the one whose coefficients span most of what the target still lacks.

    Parameters
    ----------
    ensemble : ReservoirEnsemble
        The members to choose from.
    u : array-like of shape (n_steps,) or (n_steps, n_inputs)
        The inputs, on training steps only. The members receive them unscaled.
    y : array-like of shape (n_steps,) or (n_steps, n_targets)
        The target at each step.
    n_members : int
        How many to choose.
    max_degree : int, default=3
        The highest degree of a term in the inputs.
    max_delay : "auto" or int, default="auto"
        The longest delay of an input. Delays start at 0. "auto" extends them, from 10, to the end of `y`'s memory.

    Returns
    -------
    ReservoirEnsemble
        The chosen members, most useful first.
    """
    if not isinstance(ensemble, ReservoirEnsemble):
        raise ValueError(f"ensemble must be a ReservoirEnsemble, not {ensemble!r}.")
    max_delays = [check_max_delay(max_delay)] * check_count("max_degree", max_degree)
    targets, inputs = validate_aligned_series(y, u, max_delays[0])
    features = ensemble.run(inputs)[0]
    if check_count("n_members", n_members) > len(ensemble.members):
        raise ValueError(f"n_members={n_members} is more than the ensemble's {len(ensemble.members)}.")
    warmup_steps = max(max_delays[0], min(100, len(inputs) // 10))
    max_term_count = resolve_max_terms("auto", len(inputs) - warmup_steps)
    if is_auto(max_delay):
        max_delays = find_delay_limits(targets, inputs, max_degree, max_term_count, 1e-12).max_delays
        warmup_steps = max(warmup_steps, *max_delays)
    widths = [sum(part.n_features for part in member.lowered(inputs.shape[1])) for member in ensemble.members]
    parts = [
        whiten_states(part[warmup_steps:], 0, 1e-12) for part in (targets, *np.hsplit(features, np.cumsum(widths)[:-1]))
    ]
    terms = list(islice(iter_input_terms(inputs.shape[1], max_delays), max_term_count))
    coefficients = compute_expansion_coefficients(np.hstack(parts), inputs, inputs[:, :0], terms)
    residual, *profiles = np.hsplit(coefficients, np.cumsum([part.shape[1] for part in parts])[:-1])

    def compute_profile_basis(member: int) -> np.ndarray:
        vectors, values, _ = interruptible_linalg.svd(profiles[member], full_matrices=False)
        return vectors[:, values > _MIN_SINGULAR_VALUE]

    selected: list[int] = []
    while len(selected) < n_members:
        candidates = [member for member in range(len(profiles)) if member not in selected]
        selected.append(max(candidates, key=lambda member: np.square(compute_profile_basis(member).T @ residual).sum()))
        covered = compute_profile_basis(selected[-1])
        # `residual` and the profiles are views of this array.
        coefficients -= covered @ (covered.T @ coefficients)
    return clone_on_same_backends(
        ReservoirEnsemble([ensemble.members[member] for member in selected], ensemble.backend)
    )
