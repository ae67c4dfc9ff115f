"""Which tiles each block visits, and which of them need a mask. Computed once for all heads, outside the kernels.

`bounds` holds, for each stream and query, the first sorted key that the query sees and the number that it sees.
"""

import functools
import heapq
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

_ALIGN = 8  # A copy into swizzled shared memory starts at a multiple of 8 rows.
_MAX_INDEX = 2**30
_L2_BYTES = 2**25  # The L2 cache budget for data that blocks share.


class TileRange(NamedTuple):
    """`tile_count` consecutive tiles from `origin`, visited cyclically from tile `first_tile`.

    The tiles that need no mask are consecutive, so the cycle starts after them and visits the masked tiles first.
    """

    origin: Array
    tile_count: Array
    masked_count: Array
    first_tile: Array

    def get_offset(self, step: Array | int, size: int) -> Array:
        tile = self.first_tile + step
        return self.origin + size * jnp.where(tile < self.tile_count, tile, tile - self.tile_count)


def _build_tile_range(origin: Array, count: Array, unmasked_start: Array, unmasked_stop: Array) -> TileRange:
    unmasked = jnp.maximum(unmasked_stop - unmasked_start, 0)
    return TileRange(origin, count, count - unmasked, jnp.where(unmasked > 0, unmasked_stop, 0))


def _compute_extents(bounds: Array, size: int) -> tuple[Array, Array, Array, Array]:
    """For each tile of queries, the range of keys that some query sees, and the range that all of them see."""
    start, width = (bounds[:, :, i].reshape(*bounds.shape[:2], -1, size) for i in range(2))
    stop, has_keys = start + width, width > 0
    return (
        jnp.where(has_keys, start, _MAX_INDEX).min(-1),
        jnp.where(has_keys, stop, 0).max(-1),
        start.max(-1),
        stop.min(-1),
    )


def _cover_range(low: Array, high: Array, size: int) -> tuple[Array, Array]:
    """The origin and the number of the key tiles that cover a range."""
    origin = jnp.where(low < high, low // _ALIGN * _ALIGN, 0)
    return origin, -((origin - high) // size)


def get_head_group_size(count: int, bytes_per_head: int) -> int:
    """How many of `count` heads to work on at once: the largest divisor whose data fit the L2 cache."""
    return max(n for n in range(1, max(1, _L2_BYTES // bytes_per_head) + 1) if count % n == 0)


@functools.lru_cache(maxsize=64)
def assign_tasks(
    costs: tuple[int, ...], groups: int, group: int, group_bytes: int, blocks: int
) -> Int[np.ndarray, "blocks n"]:
    """Assign the tasks `head * tiles + tile`, given what each tile costs. A row is a count, then that many tasks.

    Each task goes to the block that would be free first. Tasks are ordered by head group, then last tile first.
    """
    tasks = np.arange(groups * group * len(costs)).reshape(
        -1, get_head_group_size(groups, 2 * group_bytes) * group, len(costs)
    )
    assignments: list[list[int]] = [[] for _ in range(min(blocks, tasks.size))]
    finish_times = [(0, block) for block in range(len(assignments))]
    for task in tasks[..., ::-1].swapaxes(1, 2).ravel().tolist():
        time, block = finish_times[0]
        assignments[block].append(task)
        heapq.heapreplace(finish_times, (time + costs[task % len(costs)], block))
    max_task_count = max(map(len, assignments))
    return np.array(
        [[len(assignment), *assignment] + [0] * (max_task_count - len(assignment)) for assignment in assignments],
        np.int32,
    )


def schedule_key_tiles(
    bounds: Int[Array, "batch streams 2 queries"], queries: int, keys: int
) -> Int[Array, "batch streams query_tiles 4"]:
    """The `TileRange` of each tile of queries over each stream's keys. Content has a tile even if it has no key."""
    low, high, all_low, all_high = _compute_extents(bounds, queries)
    origin, count = _cover_range(low, high, keys)
    count = jnp.maximum(count, jnp.arange(bounds.shape[1])[:, None] == 0)
    return jnp.stack(
        _build_tile_range(origin, count, -((origin - all_low) // keys), (all_high - origin) // keys), axis=-1
    )


def schedule_query_tiles(
    bounds: Int[Array, "batch streams 2 queries"],
    queries: int,
    keys: int,
    length: int,
) -> Int[Array, "batch key_tiles 6"]:
    """Split each stream's keys into tiles. A row is the tile's stream, first key and `TileRange` over queries.

    The number of tiles is a bound that holds for any `length` keys; unused tiles have empty ranges.
    """
    streams = bounds.shape[1]
    extents = [jnp.roll(x, -1, axis=1) for x in _compute_extents(bounds, queries)]  # In the order of the sorted keys.
    origin, count = _cover_range(extents[0].min(-1), extents[1].max(-1), keys)
    ends = jnp.cumsum(count, axis=1)
    tile = jnp.arange((length + streams * (keys + _ALIGN - 2)) // keys, dtype=jnp.int32)
    rank = jnp.minimum((tile[:, None] >= ends[:, None]).sum(-1), streams - 1)
    key = jnp.take_along_axis(origin - (ends - count) * keys, rank, axis=1) + tile * keys

    low, high, all_low, all_high = (jnp.take_along_axis(x, rank[..., None], axis=1) for x in extents)
    touched = (low < key[..., None] + keys) & (key[..., None] < high)
    unmasked = (all_low <= key[..., None]) & (key[..., None] + keys <= all_high)
    index = jnp.arange(low.shape[-1], dtype=jnp.int32)
    end = jnp.where(touched, index + 1, 0).max(-1)
    first, unmasked_start = (jnp.minimum(jnp.where(x, index, _MAX_INDEX).min(-1), end) for x in (touched, unmasked))
    unmasked_stop = jnp.where(~unmasked & (index >= unmasked_start[..., None]), index, index.size).min(-1)
    tile_range = _build_tile_range(
        first * queries, end - first, unmasked_start - first, jnp.minimum(unmasked_stop, end) - first
    )
    return jnp.stack([(rank + 1) % streams, key, *tile_range], axis=-1).astype(jnp.int32)
