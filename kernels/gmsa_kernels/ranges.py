"""Which keys each query sees, as one contiguous range per stream.

After a stable sort by stream, causality, packing, padding, windows and eviction all reduce to a `start` and a
`stop` per query and stream. Every back end consumes this one description.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

NO_KEY = -1
"""The stream of a key that nothing may see: padding, or an empty cache slot."""

_INDEX_BITS = 26  # A sort key is an int32: the stream's rank above the token's index.
MAX_STREAMS = 2 ** (31 - _INDEX_BITS) - 1


class KeyRanges(NamedTuple):
    """Query t sees the sorted keys `start[b, s, t] <= j < stop[b, s, t]` of stream s; start == stop if none.

    Keys are sorted as stream 1, 2, ..., K-1, then content, then `NO_KEY`.
    """

    order: Int[Array, "batch keys"]
    """The original index of each sorted key."""
    inverse: Int[Array, "batch keys"]
    """The sorted index of each original key."""
    start: Int[Array, "batch streams queries"]
    stop: Int[Array, "batch streams queries"]

    def sort(self, x: Float[Array, "batch keys *rest"]) -> Float[Array, "batch keys *rest"]:
        """Put keys or values into sorted order. The gradient is a gather too, never a scatter."""
        return _permute(x, self.order, self.inverse)


def key_ranges(
    key_streams: Int[Array, "batch keys"],
    key_index: Int[Array, "batch keys"],
    first: Int[Array, "batch queries"],
    last: Int[Array, "batch queries"],
    num_streams: int,
    window: int | Int[Array, ""] | None = None,
) -> KeyRanges:
    """Ranges for queries that see the keys with `first <= key_index <= last`. Keys may come in any order.

    `last` is the query's own index, or below `first` for a padding row. `window` binds the content stream only.
    """
    rank = _get_stream_rank(key_streams, num_streams)
    indices = jax.lax.broadcasted_iota(jnp.int32, key_streams.shape, 1)
    sort_keys = (rank.astype(jnp.int32) << _INDEX_BITS) + jnp.where(key_streams < 0, 0, key_index).astype(jnp.int32)
    sort_keys, order = jax.lax.sort((sort_keys, indices), num_keys=1)

    content_first = first if window is None else jnp.maximum(first, last - window + 1)
    low = jnp.stack([content_first] + [first] * (num_streams - 1), axis=1)
    high = jnp.maximum(last[:, None] + 1, low)
    base = ((jnp.arange(num_streams, dtype=jnp.int32) - 1) % num_streams << _INDEX_BITS)[:, None]
    search_sorted = jax.vmap(
        lambda sort_keys, targets: jnp.searchsorted(sort_keys, targets, method="scan_unrolled").astype(jnp.int32)
    )
    return KeyRanges(
        order, _invert_permutation(order), search_sorted(sort_keys, base + low), search_sorted(sort_keys, base + high)
    )


def causal_ranges(
    streams: Int[Array, "batch tokens"],
    num_streams: int,
    segment_ids: Int[Array, "batch tokens"] | None = None,
    window: int | Int[Array, ""] | None = None,
) -> KeyRanges:
    """Ranges for causal self-attention. A segment is a maximal run of equal ids, and id 0 is padding."""
    index = jax.lax.broadcasted_iota(jnp.int32, streams.shape, 1)
    streams, first = streams.astype(jnp.int32), None
    if segment_ids is not None:
        is_segment_start = segment_ids != jnp.roll(segment_ids, 1, axis=1)
        first = jax.lax.cummax(jnp.where(is_segment_start, index, 0), axis=1)
        streams = jnp.where(segment_ids != 0, streams, NO_KEY)

    # The keys come in order, so counting replaces sorting and searching.
    member = _get_stream_rank(streams, num_streams)[:, None] == jnp.arange(num_streams + 1)[:, None]
    counts = jnp.cumsum(member, axis=2, dtype=jnp.int32)
    sizes = counts[..., -1:]
    base = sum(
        (sizes[:, r : r + 1] * (jnp.arange(num_streams + 1)[:, None] > r) for r in range(num_streams)), jnp.int32(0)
    )
    after, before = base + counts, base + counts - member
    inverse = jnp.where(member, before, 0).sum(1, dtype=jnp.int32)

    ranks = [(s - 1) % num_streams for s in range(num_streams)]
    lows = [first] * num_streams
    if window is not None:
        lows[0] = jnp.clip(index - window + 1, 0 if first is None else first, index)
    starts = (
        jnp.broadcast_to(base[:, r], index.shape) if low is None else _gather_rows(before[:, r], low, unique=False)
        for r, low in zip(ranks, lows, strict=True)
    )
    start, stop = jnp.stack(list(starts), axis=1), jnp.stack([after[:, r] for r in ranks], axis=1)
    if segment_ids is not None:
        stop = jnp.where(segment_ids[:, None] != 0, stop, start)
    return KeyRanges(_invert_permutation(inverse), inverse, start, stop)


def _get_stream_rank(streams: Array, num_streams: int) -> Array:
    """A stream's rank in the sorted order."""
    return jnp.where(streams < 0, num_streams, (streams - 1) % num_streams)


def _invert_permutation(permutation: Array) -> Array:
    indices = jnp.arange(permutation.shape[1], dtype=jnp.int32)
    return jax.vmap(lambda p: jnp.zeros_like(indices).at[p].set(indices, unique_indices=True))(permutation)


def _gather_rows(x: Array, indices: Array, unique: bool = True) -> Array:
    return jax.vmap(lambda row, p: row.at[p].get(mode="promise_in_bounds", unique_indices=unique))(x, indices)


@jax.custom_vjp
def _permute(x: Array, order: Array, inverse: Array) -> Array:
    return _gather_rows(x, order)


def _unpermute(inverse: Array, dy: Array) -> tuple[Array, None, None]:
    # Without the barrier, XLA recomputes a key's index for each of its elements.
    return _gather_rows(dy, jax.lax.optimization_barrier(inverse)), None, None


_permute.defvjp(lambda x, order, inverse: (_gather_rows(x, order), inverse), _unpermute)
