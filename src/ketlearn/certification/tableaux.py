"""Weak Schur sampling of copies of one state: row insertion (RSK) of a word drawn from its eigenvalues.

A tableau is held as counts[row, letter], so a letter costs O(d) however long the rows are.
"""

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.sampling import draw_uniform
from ketlearn.runtime.threads import StopFlag


@jit_internal
def _insert_letter(tableau: Integers, letter: int) -> None:
    """Row-insert `letter` into `tableau`, stored as counts[row, letter], in place."""
    # A bumped letter is larger than the one that bumps it, so one pass over the letters visits every row.
    row = 0
    tableau[0, letter] += 1
    for larger in range(letter + 1, len(tableau)):
        bumped = 1 if tableau[row, larger] else 0
        tableau[row, larger] -= bumped
        row += bumped
        tableau[row, larger] += bumped


@jit_internal
def _compute_content(tableau: Integers) -> int:
    """Return the content of the diagram of `tableau`: the sum over its boxes of column minus row."""
    total = 0
    for row in range(len(tableau)):
        length = 0
        for letter in range(row, len(tableau)):
            length += tableau[row, letter]
        total += length * (length - 1) // 2 - row * length
    return total


@jit_entry_point
def insert_blocks(
    key: np.uint64, cumulative: Floats, groups: Integers, sizes: Integers, stop: StopFlag
) -> tuple[Integers, Integers, Integers]:
    """Sample and row-insert a word for each block. Return each block's content, and the content and tableau of each
    group's concatenated words.

    Block i has sizes[i] letters, drawn from the cumulative distribution of group groups[i]. A diagram's content
    is the sum over its boxes of column minus row.
    """
    n_groups, d = cumulative.shape
    block_contents, group_contents = np.zeros(len(sizes), np.int64), np.zeros(n_groups, np.int64)
    tableaux, block_tableau = np.zeros((n_groups, d, d), np.int64), np.zeros((d, d), np.int64)
    group_sizes, counter = np.zeros(n_groups, np.int64), 0
    for group in groups:
        group_sizes[group] += 1
    for block in range(len(sizes)):
        group = groups[block]
        group_tableau, bounds = tableaux[group], cumulative[group]
        block_tableau[:] = 0
        for _ in range(sizes[block]):
            if stop[0]:
                break
            uniform_value, letter = draw_uniform(key, counter), 0
            counter += 1
            for k in range(d - 1):
                letter += bounds[k] < uniform_value
            _insert_letter(group_tableau, letter)
            if group_sizes[group] > 1:
                _insert_letter(block_tableau, letter)
        block_contents[block] = _compute_content(block_tableau if group_sizes[group] > 1 else group_tableau)
    for group in range(n_groups):
        group_contents[group] = _compute_content(tableaux[group])
    return block_contents, group_contents, tableaux
