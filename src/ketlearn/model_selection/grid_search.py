"""Search a one-dimensional grid of hyperparameters, and extend the range while its best point is on the boundary."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# A boundary point must have a loss this fraction below that of its neighbour for the range to be extended.
_MIN_RELATIVE_GAIN = 0.02


class GridSelection[Result](NamedTuple):
    """The best of several grid points."""

    result: Result
    grid_index: int
    is_final: bool = False
    """Whether to stop even if `grid_index` is on the boundary."""


def search_grid[Result](
    select_best: Callable[[Sequence[int]], GridSelection[Result]], initial_indices: Sequence[int], grid: range
) -> Result:
    """Select among `initial_indices`, then compare the best with its untried neighbours in `grid` until it has none.

    `select_best` must give a tie to the earliest index that it is passed, and use the same folds in every call.
    """
    tried_indices = set(initial_indices)
    selection = select_best(initial_indices)
    while not selection.is_final:
        neighbours = (selection.grid_index - 1, selection.grid_index + 1)
        new_indices = [index for index in neighbours if index in grid and index not in tried_indices]
        if not new_indices:
            break
        tried_indices.update(new_indices)
        selection = select_best([selection.grid_index, *new_indices])
    return selection.result


def minimize_grid_loss(compute_loss: Callable[[int], float], initial_indices: range, grid: range) -> int:
    """Run `search_grid` on the loss of each index, and return the best index.

    A tie goes to the index nearest the centre of `initial_indices`. The search stops at a boundary point that improves
    on its neighbour by less than `_MIN_RELATIVE_GAIN`.
    """
    losses: dict[int, float] = {}

    def select_best(indices: Sequence[int]) -> GridSelection[int]:
        losses.update({index: compute_loss(index) for index in indices if index not in losses})
        best_index = min(indices, key=losses.__getitem__)
        neighbour_losses = [losses[index] for index in (best_index - 1, best_index + 1) if index in losses]
        is_improving = all(losses[best_index] < (1 - _MIN_RELATIVE_GAIN) * loss for loss in neighbour_losses)
        return GridSelection(best_index, best_index, is_final=not is_improving)

    centre = (initial_indices[0] + initial_indices[-1]) / 2
    return search_grid(select_best, sorted(initial_indices, key=lambda index: abs(index - centre)), grid)
