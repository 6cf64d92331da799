"""Split the simulator's work into tasks for a cluster. Without a cluster, each function makes one direct call.

So does a call with a tolerance, whose error is estimated over all of its values.
"""

import math
import pickle
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.methods.density.mixed_states import ProcessSet
from ketlearn.circuits.batches import Batch
from ketlearn.engine.gram import allocate_kernel_matrix, mirror_upper_triangle, split_into_aligned_slices
from ketlearn.runtime.cluster import count_cluster_slots, has_cluster, map_on_cluster, partition_range
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.runtime.threads import Workers

# Two tasks for each slot balance the load. Every tile prepares its own states, so more would repeat more work.
_TASKS_PER_SLOT = 2
# Below these sizes a round trip costs more than the work.
_MIN_TILE_SIZE = 64
_MIN_ROW_COUNT = 256
_MIN_UPDATE_COUNT = 1 << 30
# A tile is at most 32 MiB.
_MAX_TILE_SIZE = 2048


def _call_on_worker(function: Callable[..., Any], context_fields: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    """Return function(context, *arguments), with this worker's threads and at most its memory.

    `context_fields` holds the caller's context without its first field, `workers`.
    """
    memory_limit_bytes, *other_fields = context_fields
    with Workers() as workers:
        return function(
            SimulationContext(workers, min(memory_limit_bytes, resolve_memory_limit()), *other_fields), *arguments
        )


def _map_tasks(function: Callable[..., Any], context: SimulationContext, tasks: list[tuple[Any, ...]]) -> Any:
    """Return function(context, *task) for each of `tasks`, computed on the cluster's workers if there are several.

    All tasks get the same seed, so shots are drawn as on one machine.
    """
    if len(tasks) == 1 or context.request_recorder is not None:
        return [function(context, *task) for task in tasks]
    return map_on_cluster(partial(_call_on_worker, function, context[1:]), tasks)


def _slice_batch(batch: Batch, rows: slice) -> Batch:
    """Return `batch` with only the slice `rows` of its rows."""
    return batch._replace(rows=batch.rows[rows])


def _compute_tile(
    function: Callable[..., Floats], context: SimulationContext, first_rows: tuple[int, int], *arguments: Any
) -> Floats:
    """Return function(context, *arguments) for the tile whose operands start at the row indices `first_rows`."""
    return function(context._replace(row_offsets=first_rows), *arguments)


def map_tiles(
    function: Callable[..., Floats], context: SimulationContext, left: Batch, right: Batch | None, *arguments: Any
) -> Floats:
    """Return the matrix function(context, left, right, *arguments), computed in tiles if there is a cluster.

    The matrix has a value for each pair of rows. If `right` is None it is symmetric, and only its upper tiles are
    computed.
    """
    n_left, n_right = len(left.rows), len((right or left).rows)
    if n_left * n_right < 4 * _MIN_TILE_SIZE**2 or context.tolerance or not has_cluster():
        return function(context, left, right, *arguments)
    n_tasks = _TASKS_PER_SLOT * count_cluster_slots() * (1 if right else 2)
    area = max(_MIN_TILE_SIZE**2, n_left * n_right // n_tasks)
    tile_size = min(_MAX_TILE_SIZE, max(math.isqrt(area), area // min(n_left, n_right)))
    tiles = [
        (rows, columns)
        for rows, columns in product(
            split_into_aligned_slices(n_left, tile_size), split_into_aligned_slices(n_right, tile_size)
        )
        if right or rows.start <= columns.start
    ]
    # Diagonal tiles are triangles and take half the time, so they run last.
    tiles.sort(key=lambda tile: tile[0] == tile[1])
    offset = n_left if right else 0
    tasks = []
    for rows, columns in tiles:
        right_tile = _slice_batch(right or left, columns) if right or rows != columns else None
        tasks.append(((rows.start, offset + columns.start), _slice_batch(left, rows), right_tile, *arguments))
    out = allocate_kernel_matrix(n_left, n_right, context.memory_limit_bytes)
    for tile, values in zip(tiles, _map_tasks(partial(_compute_tile, function), context, tasks), strict=True):
        out[tile] = values
    if right is None:
        mirror_upper_triangle(out, context.workers)
    return out


def map_row_shards(
    function: Callable[..., Floats], context: SimulationContext, batch: Batch, *arguments: Any
) -> Floats:
    """Return function(context, batch, *arguments), which has one row for each of `batch`, split over any cluster."""
    n_rows = len(batch.rows)
    if n_rows < _MIN_ROW_COUNT or context.tolerance or not has_cluster():
        return function(context, batch, *arguments)
    row_slices = partition_range(n_rows, min(_TASKS_PER_SLOT * count_cluster_slots(), n_rows // _MIN_TILE_SIZE))
    return np.vstack(
        list(_map_tasks(function, context, [(_slice_batch(batch, rows), *arguments) for rows in row_slices]))
    )


@lru_cache(maxsize=2)
def _serialize_members(processes: ProcessSet, n_shards: int) -> list[bytes]:
    """Split the independent density-matrix processes of `processes` into `n_shards` lists, and pickle each.

    The result is cached, since each chunk of time steps sends the same processes to the workers.
    """
    return [
        pickle.dumps(processes.members[member_slice])
        for member_slice in partition_range(len(processes.members), n_shards)
    ]


@lru_cache(maxsize=16)
def _deserialize_processes(members: bytes) -> ProcessSet:
    """Unpickle `members`, a list of gate sequences for density matrices, and return them ready to run.

    The result is cached, so that a cluster worker plans each list once.
    """
    return ProcessSet(pickle.loads(members))


def _advance_shard(
    context: SimulationContext, members: bytes, signals: Floats, states: Floats
) -> tuple[Floats, Floats]:
    """Run the pickled density-matrix processes `members` from `states`, and return their outputs and final states.

    `signals` has the (sequences, steps, signals) values on which their angles depend. `states` is not modified.
    """
    processes, states = _deserialize_processes(members), states.copy()
    required_bytes = processes.estimate_bytes(
        context, len(states), 8 * signals.shape[0] * signals.shape[1] * processes.n_expectations
    )
    require_memory(
        required_bytes,
        context.memory_limit_bytes,
        "A worker's share of the reservoirs",
        "Give each worker more memory.",
    )
    return processes.advance_states(context, signals, states, fresh=False), states


def advance_process_shards(
    context: SimulationContext, processes: ProcessSet, signals: Floats, states: Floats
) -> Floats:
    """Run the density-matrix gate sequences `processes` for each time step, and return their expectation values.

    `signals` has the (sequences, steps, signals) values on which the gate angles depend, and `states` is updated in
    place. The gate sequences are independent, so on a cluster they are split into tasks, if each has enough work.
    """
    members = processes.members
    update_count = sum(len(member.gates) * 4**member.n_qubits for member in members) if has_cluster() else 0
    max_shard_count = min(len(members), update_count * signals.shape[0] * signals.shape[1] // _MIN_UPDATE_COUNT)
    if max_shard_count < 2:
        return processes.advance_states(context, signals, states, fresh=False)
    member_slices = partition_range(len(members), min(max_shard_count, _TASKS_PER_SLOT * count_cluster_slots()))
    state_slices = [
        slice(processes.state_starts[member_slice.start], processes.state_starts[member_slice.stop])
        for member_slice in member_slices
    ]
    tasks = [
        (pickled, signals, states[:, state_slice])
        for pickled, state_slice in zip(_serialize_members(processes, len(member_slices)), state_slices, strict=True)
    ]
    outputs, final_states = zip(*_map_tasks(_advance_shard, context, tasks), strict=True)
    states[:] = np.hstack(final_states)
    return np.concatenate(outputs, axis=2)
