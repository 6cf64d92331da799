"""Extract small neighbourhoods from a sparse graph, in a canonical order that does not depend on node indices."""

from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.sampling import Keys, derive_key


class Adjacency(NamedTuple):
    """Node v's neighbours are neighbours[starts[v]:starts[v + 1]], ascending. Each edge is stored both ways."""

    starts: Indices
    neighbours: Indices
    weights: Floats


class Balls(NamedTuple):
    """Ball k holds the nodes within `radius` edges of roots[starts[k]:starts[k + 1]]."""

    starts: Indices
    roots: Indices
    radius: int
    has_measured_roots: bool
    """Whether the roots are what is measured, and so must come first."""


@jit_internal
def _search_breadth_first(
    graph: Adjacency, balls: Balls, ball_index: int, ball_nodes: Indices, depths: Indices, local_indices: Indices
) -> int:
    """Write the nodes of neighbourhood `ball_index` to `ball_nodes` in breadth-first order, and return their count.

    A ball is the set of nodes within `balls.radius` edges of some root nodes. `depths` receives each node's
    distance from the roots, and the search stops when `ball_nodes` is full. `local_indices[node]`, which must be -1
    for every node, is set to the node's index in `ball_nodes`.
    """
    count = 0
    for offset in range(
        balls.starts[ball_index], min(balls.starts[ball_index + 1], balls.starts[ball_index] + len(ball_nodes))
    ):
        ball_nodes[count], depths[count], local_indices[balls.roots[offset]] = balls.roots[offset], 0, count
        count += 1
    head = 0
    while head < count < len(ball_nodes) and depths[head] < balls.radius:
        for offset in range(graph.starts[ball_nodes[head]], graph.starts[ball_nodes[head] + 1]):
            node = graph.neighbours[offset]
            if local_indices[node] < 0 and count < len(ball_nodes):
                ball_nodes[count], depths[count], local_indices[node] = node, depths[head] + 1, count
                count += 1
        head += 1
    return count


@jit_entry_point
def count_ball_nodes(graph: Adjacency, balls: Balls, max_size: int) -> Indices:
    """Return the number of nodes in each of `balls` (neighbourhoods of `graph`), counting up to `max_size + 1`.

    After the first ball above `max_size`, the remaining counts are left at 0.
    """
    sizes = np.zeros(len(balls.starts) - 1, np.int64)
    ball_nodes, depths = np.empty(max_size + 1, np.int64), np.empty(max_size + 1, np.int64)
    local_indices = np.full(len(graph.starts), -1)
    for k in range(len(sizes)):
        sizes[k] = _search_breadth_first(graph, balls, k, ball_nodes, depths, local_indices)
        if sizes[k] > max_size:
            break
        for i in range(sizes[k]):
            local_indices[ball_nodes[i]] = -1
    return sizes


@jit_internal
def _count_colour(colours: Keys, n: int, colour: np.uint64) -> int:
    """Return how many of the first `n` entries of `colours` equal `colour`."""
    count = 0
    for i in range(n):
        count += colours[i] == colour
    return count


@jit_internal
def _refine_colours(weight_bits: Keys, n: int, colours: Keys, scratch: Keys) -> np.uint64:
    """Hash the `colours` of `n` nodes with their neighbours' until no colour class splits. Return a hash of them all.

    `weight_bits` is the weight matrix, viewed as integers.
    """
    previous_tie_count, tie_count = -1, 0
    while tie_count != previous_tie_count:
        for i in range(n):
            total = np.uint64(0)
            for j in range(n):
                if weight_bits[i, j]:
                    total += derive_key(colours[j], weight_bits[i, j])
            scratch[i] = derive_key(colours[i], total)
        previous_tie_count, tie_count = tie_count, 0
        for i in range(n):
            colours[i] = scratch[i]
            tie_count += _count_colour(scratch, n, scratch[i])
    total = np.uint64(0)
    for i in range(n):
        total += colours[i]
    return total


@jit_internal
def _assign_canonical_colours(weight_bits: Keys, n: int, colours: Keys, trial: Keys, scratch: Keys) -> None:
    """Refine `colours` until each of the `n` nodes has a distinct one, independently of the order of the nodes.

    A tie is broken at the node whose choice refines to the smallest hash. `trial` and `scratch` are workspaces.
    """
    for level in range(n):
        _refine_colours(weight_bits, n, colours, scratch)
        tied_node = -1
        for i in range(n):
            if (tied_node < 0 or colours[i] < colours[tied_node]) and _count_colour(colours, n, colours[i]) > 1:
                tied_node = i
        if tied_node < 0:
            return
        best_node, min_hash = tied_node, ~np.uint64(0)
        for i in range(n):
            if colours[i] == colours[tied_node]:
                for j in range(n):
                    trial[j] = derive_key(colours[j], np.uint64(j == i))
                trial_hash = _refine_colours(weight_bits, n, trial, scratch)
                if trial_hash < min_hash:
                    best_node, min_hash = i, trial_hash
        colours[best_node] = derive_key(colours[best_node], np.uint64(level))


@jit_entry_point
def extract_balls(
    graph: Adjacency, balls: Balls, field_hashes: Keys, ball_indices: Indices, members: Indices, weights: Floats
) -> Keys:
    """Write the nodes and weight matrix of each ball in `ball_indices` to `members` and `weights`. Return their hashes.

    Balls with equal hashes are isomorphic. A ball's boundary nodes act only through their inward edges, so their
    `field_hashes` and other edges are omitted. To compute only the hashes, pass outputs with a single row.
    """
    width = members.shape[1]
    ball_nodes, depths, order = np.empty(width + 1, np.int64), np.empty(width + 1, np.int64), np.empty(width, np.int64)
    local_indices = np.full(len(graph.starts), -1)
    matrix, colour_buffers = np.empty((width, width)), np.empty((4, width), np.uint64)
    weight_bits, colours, initial_colours = matrix.view(np.uint64), colour_buffers[0], colour_buffers[1]
    hashes = np.zeros(len(ball_indices), np.uint64)
    for output_index in range(len(ball_indices)):
        n = _search_breadth_first(graph, balls, ball_indices[output_index], ball_nodes, depths, local_indices)
        matrix.fill(0.0)
        for i in range(n):
            is_root = balls.has_measured_roots and depths[i] == 0
            colours[i] = initial_colours[i] = derive_key(
                field_hashes[ball_nodes[i]] * np.uint64(depths[i] < balls.radius), np.uint64(is_root)
            )
            for offset in range(
                graph.starts[ball_nodes[i]], graph.starts[ball_nodes[i] + 1] if depths[i] < balls.radius else 0
            ):
                j = local_indices[graph.neighbours[offset]]
                matrix[i, j] = matrix[j, i] = graph.weights[offset]
        _assign_canonical_colours(weight_bits, n, colours, colour_buffers[2], colour_buffers[3])
        for i in range(n):
            local_indices[ball_nodes[i]] = -1
            rank, key = 0, (balls.has_measured_roots and depths[i] > 0, colours[i], i)
            for j in range(n):
                rank += (balls.has_measured_roots and depths[j] > 0, colours[j], j) < key
            order[rank] = i
        row = min(output_index, len(members) - 1)
        for i in range(n):
            members[row, i] = ball_nodes[order[i]]
            hashes[output_index] = derive_key(hashes[output_index], initial_colours[order[i]])
            for j in range(i):
                weights[row, i, j] = weights[row, j, i] = matrix[order[i], order[j]]
                hashes[output_index] = derive_key(hashes[output_index], weight_bits[order[i], order[j]])
    return hashes
