"""The list of tile pairs that a kernel visits. It is prefetched into scalar memory and sets the grid's length.

A *level* is a stream in the order in which the fused softmax meets them: content, then K-1, ..., 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from gmsa_kernels.errors import KernelError
from gmsa_kernels.tpu.tiles import LANES, SMEM_BUDGET, TileSizes

_SENTINEL = 2**31 - 1


class GridStep(NamedTuple):
    """One step of the grid, or with ints the number of values that each field takes."""

    row: Any
    query_tile: Any
    level: Any
    key_tile: Any


BY_QUERY = ("row", "query_tile", "level", "key_tile")
BY_KEY = ("row", "key_tile", "query_tile", "level")


class Schedule(NamedTuple):
    """A grid step is one int32 of bit fields in `order`, so sorting the steps puts them in the order of the loops."""

    counts: GridStep
    tiles: TileSizes
    order: tuple[str, ...]

    def build(self, bounds: Int[Array, "batch levels 2 queries"]) -> tuple[Int[Array, ""], Array, Array]:
        """The number of grid steps, and the two tables that the other methods read: `grid_steps` and `spans`."""
        rows, query_tiles, levels, key_tiles = self.counts
        # Streams do not overlap, so a tile of queries meets a key tile twice only where two streams meet in it.
        capacity = rows * (query_tiles * (key_tiles + levels - 1) + key_tiles)
        if 4 * (capacity + 4 * rows * query_tiles * levels) > SMEM_BUDGET:
            raise KernelError(
                f"{rows} rows of {query_tiles} by {key_tiles} tiles are more than the TPU kernel can schedule on one "
                "device. Use fewer rows per device, fewer queries per call, or the tiled implementation."
            )
        start, stop = (bounds[:, :, i].reshape(rows, levels, query_tiles, -1).swapaxes(1, 2) for i in range(2))
        low = jnp.where(start < stop, start, key_tiles * self.tiles.keys).min(-1)
        high = jnp.where(start < stop, stop, 0).max(-1)
        spans = jnp.stack([low, high, start.max(-1), stop.min(-1)], axis=-1)

        all_steps = GridStep(*(lax.broadcasted_iota(jnp.int32, self.counts, axis) for axis in range(4)))
        tile_start = all_steps.key_tile * self.tiles.keys
        is_needed = (low[..., None] < tile_start + self.tiles.keys) & (tile_start < high[..., None])
        # An output block is written only when it is visited, so one with no work gets an empty step.
        if self.order == BY_QUERY:
            is_needed |= ~is_needed.any(3, keepdims=True) & (all_steps.key_tile == 0)
        else:
            is_needed |= ~is_needed.any((1, 2), keepdims=True) & (all_steps.query_tile == 0) & (all_steps.level == 0)
        code = sum(getattr(all_steps, field) << self._get_bit_offset(field) for field in self.order)
        grid_steps = jnp.sort(jnp.where(is_needed, code, _SENTINEL).ravel())[:capacity]
        return is_needed.sum(dtype=jnp.int32), jnp.pad(grid_steps, 1, constant_values=_SENTINEL), spans.ravel()

    def _get_bit_count(self, field: str) -> int:
        return (getattr(self.counts, field) - 1).bit_length()

    def _get_bit_offset(self, field: str) -> int:
        return sum(self._get_bit_count(inner) for inner in self.order[self.order.index(field) + 1 :])

    def get_step(self, grid_steps: Any, step: Array) -> GridStep:
        code = grid_steps[step + 1]
        return GridStep(
            *(
                (code >> self._get_bit_offset(field)) & (2 ** self._get_bit_count(field) - 1)
                for field in GridStep._fields
            )
        )

    def get_boundaries(self, grid_steps: Any, step: Array, field: str) -> tuple[Array, Array]:
        """Whether this step is the first, and whether it is the last, with its value of `field` and the outer ones."""
        before, current, after = (grid_steps[step + i] >> self._get_bit_offset(field) for i in range(3))
        return before != current, current != after

    def visit_key_slices(
        self, grid_step: GridStep, spans: Any, bounds: Any, process_keys: Callable[[Any, Array | None], None]
    ) -> None:
        """Call `process_keys(keys, visible)` on slices of the key tile; `visible` is [keys, queries] or None.

        A tile that every query sees whole is one unmasked slice. Of any other, only the `LANES`-wide slices that
        some query sees are scored, so a short stream does not cost a whole tile.
        """
        entry = 4 * (
            (grid_step.row * self.counts.query_tile + grid_step.query_tile) * self.counts.level + grid_step.level
        )
        tile_start = grid_step.key_tile * self.tiles.keys
        some_low, some_high, all_low, all_high = (spans[entry + i] - tile_start for i in range(4))
        is_unmasked = (all_low <= 0) & (all_high >= self.tiles.keys)
        pl.when(is_unmasked)(lambda: process_keys(slice(None), None))

        def process_slice(i: Array, _: None) -> None:
            offset = pl.multiple_of(i * LANES, LANES)
            key_indices = tile_start + offset + lax.broadcasted_iota(jnp.int32, (LANES, self.tiles.queries), 0)
            process_keys(pl.ds(offset, LANES), (bounds[0:1, :] <= key_indices) & (key_indices < bounds[1:2, :]))

        @pl.when(~is_unmasked)
        def _() -> None:
            first = lax.div(jnp.maximum(some_low, 0), jnp.int32(LANES))
            stop = lax.div(jnp.minimum(some_high, self.tiles.keys) + LANES - 1, jnp.int32(LANES))
            lax.fori_loop(first, stop, process_slice, None)
