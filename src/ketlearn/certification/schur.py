"""Nested weak Schur sampling: measure each source's Young diagram, and then the diagram of all the copies."""

from collections.abc import Callable

import numpy as np

from ketlearn.arrays import Complexes, Integers
from ketlearn.certification import qubits, qudits
from ketlearn.certification.collection import ROUNDING_TOLERANCE
from ketlearn.certification.tableaux import insert_blocks
from ketlearn.errors import ResourceError
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import draw_key
from ketlearn.runtime.threads import call_with_stop_flag

_MAX_INSERTION_STEPS = 10**9
_MIN_TIMING_DRAWS = 30


def _group_equal_states(states: Complexes) -> tuple[Complexes, Integers]:
    """Return the distinct `states`, and for each state its index among them."""
    groups, representatives = np.full(len(states), -1), []
    while (ungrouped := np.flatnonzero(groups < 0)).size:
        is_equal = np.abs(states[ungrouped] - states[ungrouped[0]]).max(axis=(1, 2)) <= ROUNDING_TOLERANCE
        representatives.append(ungrouped[0])
        groups[ungrouped[is_equal]] = len(representatives) - 1
    return states[representatives], groups


class SchurSampler:
    """Nested weak Schur sampling, which measures the Young diagram of each state's copies and then of all copies
    together, by the cheapest exact algorithm. Raises ResourceError for too many `copies`.
    """

    def __init__(self, states: Complexes, copies: float) -> None:
        distinct, self._groups = _group_equal_states(states)
        values, vectors = interruptible_linalg.eigh(distinct)
        self._cumulative, bases = values[:, ::-1].clip(0).cumsum(axis=1), vectors[:, :, ::-1]
        levels = values.shape[1]
        self._interruptible_copy_count = _MAX_INSERTION_STEPS // 100 // levels
        self._coupler: qubits.QubitCoupler | qudits.QuditCoupler | None = None
        if len(distinct) == 1:
            self.name, max_copies = "identical", _MAX_INSERTION_STEPS // levels
        elif levels == 2:
            self.name, max_copies, self._coupler = "qubits", qubits.MAX_COPIES, qubits.QubitCoupler(bases)
        elif levels > qudits.MAX_LEVELS:
            raise qudits.build_resource_error(f"is limited to {qudits.MAX_LEVELS} levels, and these span {levels}")
        else:
            self.name, max_copies, self._coupler = "qudits", qudits.MAX_COPIES, qudits.QuditCoupler(bases)
        if copies > max_copies:
            raise ResourceError(
                f"Exact sampling of these states is limited to {max_copies:,} copies, not {copies:,.0f}. "
                f"{qudits.RESOURCE_HINT}"
            )

    def _sample_tableaux(self, copy_counts: Integers, rng: np.random.Generator) -> tuple[Integers, Integers, Integers]:
        """Sample the Young diagram of `copy_counts[i]` copies of each state i, by weak Schur sampling.

        Return each state's diagram content (the sum over its boxes of column - row), then the content of each group of
        equal states, and then each group's tableau as counts[row, letter].
        """
        arguments = draw_key(rng), self._cumulative, self._groups, copy_counts
        return call_with_stop_flag(
            insert_blocks, *arguments, is_long=copy_counts.sum() > self._interruptible_copy_count
        )

    def check_feasibility(
        self, draw_copy_counts: Callable[[], Integers], rng: np.random.Generator, n_draws: int
    ) -> None:
        """Raise ResourceError if one of the next `n_draws` samples would exceed a size limit, or all the time limit.

        `draw_copy_counts` returns each state's number of copies. `rng` should be a copy of the caller's generator, so
        that the Young diagrams checked here equal those of the real samples. Only the "qudits" algorithm is checked.
        """
        if self.name != "qudits":
            return
        seconds = 0.0
        for count in range(1, n_draws + 1):
            tableaux = self._sample_tableaux(draw_copy_counts(), rng)[2]
            seconds += qudits.QuditCoupler.estimate_draw_seconds(tableaux)
            if (n_drawn := np.count_nonzero(tableaux.any(axis=(1, 2)))) > 1:
                rng.random(n_drawn + 1)  # The coupler draws a weight for each source, and then a value.
            if (
                count >= min(n_draws, _MIN_TIMING_DRAWS)
                and (total_seconds := seconds * n_draws / count) > qudits.MAX_SECONDS
            ):
                limit = f"the limit for one call is {qudits.MAX_SECONDS // 60}"
                raise qudits.build_resource_error(
                    f"would take about {total_seconds / 60:,.0f} minutes for {n_draws:,} draws, and {limit}"
                )

    def sample_contents(self, copy_counts: Integers, rng: np.random.Generator) -> tuple[Integers, float]:
        """Sample Young diagrams of `copy_counts[i]` copies of each state i, and of all the copies together.

        Return an array of each state's diagram content (the sum over its boxes of column - row), and the joint one's.
        """
        source_contents, group_contents, tableaux = self._sample_tableaux(copy_counts, rng)
        return source_contents, self._coupler.sample_joint_content(
            group_contents, tableaux, rng
        ) if self._coupler else float(group_contents[0])
