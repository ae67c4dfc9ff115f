"""The backward kernel: five matrix products for each pair of tiles, as in FlashAttention-3.

A block holds one tile of one stream's keys, half for each consumer, and iterates over one head's queries. It keeps dK
and dV in registers and has the TMA unit add each tile of dQ to a float32 array.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from gmsa_kernels.gpu import hopper, tile_schedule
from gmsa_kernels.gpu.hopper import ROWS, KernelOptions, RingBuffer, div, full, load_column_values

_CONSUMER_COUNT = 2
_KEYS = _CONSUMER_COUNT * ROWS


def compute_gradients(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    d_out: Float[Array, "batch queries heads dim"],
    bounds: Int[Array, "batch streams 2 queries"],
    offsets: Float[Array, "batch heads streams 2 queries"],
    options: KernelOptions,
) -> tuple[Array, Array, Array]:
    """dQ, dK and dV. With `offsets` = (λ, δ), a key's weight is W = 2^(score·log2(e) − λ), and dS = W·(dO·Vᵀ − δ)."""
    batch, length, heads, dim = q.shape
    queries = _CONSUMER_COUNT * ROWS * ROWS // dim  # Each consumer computes a square of the tile's dQ.
    table = tile_schedule.schedule_query_tiles(bounds, queries, _KEYS, k.shape[1])
    head_group_size = tile_schedule.get_head_group_size(heads, 8 * length * dim)  # Q, dO and dQ.
    grid = {"head_group": batch * heads // head_group_size, "tile": table.shape[1], "head": head_group_size}

    stages = 2
    tile = hopper.allocate_swizzled((stages, queries, dim), q.dtype)
    per_query = (plgpu.SMEM((stages, 2, queries), dtype) for dtype in (jnp.float32, jnp.int32))
    scratch = [
        RingBuffer.allocate(1, _CONSUMER_COUNT, *[hopper.allocate_swizzled((1, _KEYS, dim), q.dtype)] * 2),
        RingBuffer.allocate(stages, _CONSUMER_COUNT, tile, tile, *per_query),
        hopper.allocate_swizzled((2, _KEYS, queries), q.dtype),
        plgpu.Barrier(num_arrivals=_CONSUMER_COUNT),
        hopper.allocate_swizzled((_CONSUMER_COUNT, ROWS, ROWS), jnp.float32),
    ]
    padded_shape = (batch, k.shape[1] + _KEYS, *k.shape[2:])  # A stream's last tile may extend past the end.
    sums = [jax.new_ref(jnp.zeros(shape, jnp.float32)) for shape in (q.shape, padded_shape, padded_shape)]
    body = functools.partial(_kernel, options, head_group_size, *sums)
    hopper.build_kernel(body, "typed_attention_backward", options, grid, _CONSUMER_COUNT, (), scratch)(
        q, k, v, d_out, bounds, offsets, table
    )
    dq, dk, dv = (jax.freeze(total)[:, : x.shape[1]] for total, x in zip(sums, (q, k, v), strict=True))
    return (dq * options.scale).astype(q.dtype), (dk * options.scale).astype(k.dtype), dv.astype(v.dtype)


def _kernel(options: KernelOptions, head_group_size: int, dq_ref: Any, dk_ref: Any, dv_ref: Any, *refs: Any) -> None:
    q_ref, k_ref, v_ref, do_ref, bounds_ref, offsets_ref, table_ref, kv_ring, ring, ds_smem, ds_ready, staging = refs
    heads, dim = q_ref.shape[2:]
    queries, dtype = ds_smem.shape[2], q_ref.dtype
    square = (ROWS, ROWS)

    flat_head = lax.axis_index("head_group") * head_group_size + lax.axis_index("head")
    row, head = div(flat_head, heads), hopper.rem(flat_head, heads)
    kv_head = div(head, heads // k_ref.shape[2])
    stream, key, *fields = (table_ref[row, lax.axis_index("tile"), i] for i in range(6))
    tile_range = tile_schedule.TileRange(*fields)

    def produce() -> None:
        keys = (row, pl.ds(pl.multiple_of(key, 8), _KEYS), kv_head)
        kv_ring.fill(0, k_ref.at[keys], v_ref.at[keys])

        @pl.loop(0, tile_range.tile_count)
        def _(i: Array) -> None:
            rows = pl.ds(pl.multiple_of(tile_range.get_offset(i, queries), ROWS), queries)
            per_query = offsets_ref.at[row, head, stream, :, rows], bounds_ref.at[row, stream, :, rows]
            ring.fill(i, q_ref.at[row, rows, head], do_ref.at[row, rows, head], *per_query)

        ring.drain(tile_range.tile_count)

    def consume(consumer: Array) -> None:
        row_offset = pl.multiple_of(consumer * ROWS, ROWS)
        own_rows = pl.ds(row_offset, ROWS)
        dq_rows, dq_columns = (own_rows, pl.ds(0, ROWS)) if dim == ROWS else (pl.ds(0, ROWS), own_rows)

        def atomic_add(value: Array, target: Any) -> None:
            if options.interpret:  # The interpreter has no reducing copy, but it runs one block at a time.
                target[...] += value
            else:
                hopper.write_staging_buffer(value, staging.at[consumer])
                plgpu.copy_smem_to_gmem(staging.at[consumer], target, reduction_op="add")

        def step(i: Array, carry: tuple[Array, Array], use_mask: bool) -> tuple[Array, Array]:
            q, d_out, offsets, bounds = ring.get_buffers(i)
            # Stage 0, in a form that depends on i. Otherwise the compiler hoists the addresses of all 24 slices that
            # the products read out of the loop, and spills registers to keep them.
            all_k, all_v = (buffer.at[i >> 30] for buffer in kv_ring.buffers)
            ds_tile = ds_smem.at[i & 1]  # The other consumer may still be reading the last one.

            def compute_score_gradient(part: Any, dv_acc: Any, scores_acc: Any, dp_acc: Any) -> Array:
                """dSᵀ for this consumer's keys and 64 queries. Each product overlaps use of the previous result."""
                plgpu.wgmma(scores_acc, all_k.at[own_rows], q.at[part].transpose((1, 0)))
                plgpu.wgmma(dp_acc, all_v.at[own_rows], d_out.at[part].transpose((1, 0)))
                shift = load_column_values(offsets.at[0, part])
                scores = options.apply_soft_cap(plgpu.wgmma_accumulator_load(scores_acc, wait_n=1))
                weights = jnp.exp2(scores * options.to_log2 - shift)
                if use_mask:
                    start, width = (load_column_values(bounds.at[j, part]) for j in range(2))
                    weights = jnp.where(
                        hopper.is_in_range(hopper.iota(0, square) + (key + row_offset) - start, width), weights, 0
                    )
                slope = weights if options.soft_cap is None else weights * (1 - scores * scores)
                plgpu.wgmma(dv_acc, weights.astype(dtype), d_out.at[part])
                delta = load_column_values(offsets.at[1, part])
                return (slope * (plgpu.wgmma_accumulator_load(dp_acc, wait_n=1) - delta)).astype(dtype)

            def run_matmuls(accs: Any) -> None:
                dk_acc, dv_acc = accs
                for first in range(0, queries, ROWS):  # More at once would not fit the registers.
                    part = pl.ds(first, ROWS)
                    body = functools.partial(compute_score_gradient, part, dv_acc)
                    ds_tile[own_rows, part] = ds = pl.run_scoped(body, *[plgpu.ACC(square, jnp.float32)] * 2)
                    if first + ROWS < queries:  # The last part's product waits, to run while dQ is sent.
                        plgpu.wgmma(dk_acc, ds, q.at[part])
                plgpu.commit_smem()
                plgpu.barrier_arrive(ds_ready)

                def compute_query_gradient(dq_acc: Any) -> Array:
                    plgpu.barrier_wait(ds_ready)
                    plgpu.wgmma(dq_acc, ds_tile.at[:, dq_rows].transpose((1, 0)), all_k.at[:, dq_columns])
                    plgpu.wgmma(dk_acc, ds, q.at[part])
                    return plgpu.wgmma_accumulator_load(dq_acc, wait_n=1)

                dq = pl.run_scoped(compute_query_gradient, plgpu.ACC(square, jnp.float32))
                rows = pl.ds(pl.multiple_of(tile_range.get_offset(i, queries) + dq_rows.start, ROWS), ROWS)
                atomic_add(dq, dq_ref.at[row, rows, head, dq_columns])

            ring.wait(i)
            carry = pl.run_state(run_matmuls)(tuple(plgpu.ACC.init(x) for x in carry))
            ring.release(i)
            return carry

        kv_ring.wait(0)
        carry = (full((ROWS, dim), 0), full((ROWS, dim), 0))
        carry = lax.fori_loop(0, tile_range.masked_count, functools.partial(step, use_mask=True), carry)
        carry = lax.fori_loop(
            tile_range.masked_count, tile_range.tile_count, functools.partial(step, use_mask=False), carry
        )
        keys = pl.ds(pl.multiple_of(key + row_offset, 8), ROWS)
        for gradient, ref in zip(carry, (dk_ref, dv_ref), strict=True):
            for column in range(0, dim, ROWS):
                atomic_add(gradient[:, column : column + ROWS], ref.at[row, keys, kv_head, pl.ds(column, ROWS)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.when(tile_range.tile_count > 0)(lambda: hopper.specialize_warpgroups(_CONSUMER_COUNT, produce, consume))
