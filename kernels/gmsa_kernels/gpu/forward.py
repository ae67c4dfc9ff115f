"""The forward kernel.

One block stays on each multiprocessor and works through a list of tasks, each a tile of one head's queries. Its
consumers alternate on the tensor cores, and a step multiplies this tile's scores together with the last tile's values.
That pipeline never drains: the first step of a stream finishes the stream before it, even that of another task.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from gmsa_kernels.gpu import hopper, tile_schedule
from gmsa_kernels.gpu.hopper import (
    LOG2E,
    MIN_LOGIT,
    ROWS,
    KernelOptions,
    RingBuffer,
    broadcast_along,
    div,
    full,
    load_row_values,
    rem,
)

KEYS = 128
_CONSUMER_COUNT = 2
QUERIES = _CONSUMER_COUNT * ROWS


class _State(NamedTuple):
    step: Array
    out: Array
    """Lacks the last step's values."""
    weights: Array
    """The last step's, still to be multiplied with its values."""
    running_max: Array
    total: Array


def compute_output(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    bounds: Int[Array, "batch streams 2 queries"],
    prior_logits: Float[Array, "batch heads streams queries"],
    options: KernelOptions,
) -> Float[Array, "batch queries heads dim"]:
    """Typed attention in one accumulator: the partial output is an extra key with logit `prior_logits`."""
    # Converted to base 2 outside the kernel. Inside, the compiler would fuse this product into
    # `running_max - new_max`, which for a row with no key yet must be exactly 0. It would be the product's
    # rounding error instead: 1e21 at MIN_LOGIT.
    return _launch_kernel(
        q, k, v, bounds, prior_logits * LOG2E, [jax.ShapeDtypeStruct((1, *q.shape), q.dtype)], options
    )[0][0]


def compute_readouts(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    bounds: Int[Array, "batch streams 2 queries"],
    options: KernelOptions,
) -> tuple[Float[Array, "streams batch queries heads dim"], Float[Array, "batch heads streams queries"]]:
    """Each stream's own read-out and log-sum-exp. Where a query sees none of a stream's keys they may be unwritten."""
    batch, length, heads, _ = q.shape
    streams = bounds.shape[1]
    lse = jax.ShapeDtypeStruct((batch, heads, streams, length), jnp.float32)
    return _launch_kernel(q, k, v, bounds, None, [jax.ShapeDtypeStruct((streams, *q.shape), q.dtype), lse], options)


def _launch_kernel(
    q: Array, k: Array, v: Array, bounds: Array, prior_logits: Array | None, out: Any, options: KernelOptions
) -> Any:
    batch, length, heads, dim = q.shape
    costs = tuple(max(k.shape[1] - offset, 0) // KEYS + bounds.shape[1] for offset in range(length, 0, -QUERIES))
    task_table = tile_schedule.assign_tasks(
        costs, batch * k.shape[2], heads // k.shape[2], 4 * k.shape[1] * dim, options.multiprocessors
    )
    table = tile_schedule.schedule_key_tiles(bounds, QUERIES, KEYS)
    stages = 256 // dim
    scratch = [
        RingBuffer.allocate(2, _CONSUMER_COUNT, hopper.allocate_swizzled((2, QUERIES, dim), q.dtype)),
        *(
            RingBuffer.allocate(stages, _CONSUMER_COUNT, hopper.allocate_swizzled((stages, KEYS, dim), q.dtype))
            for _ in "kv"
        ),
        hopper.allocate_swizzled((_CONSUMER_COUNT, ROWS, dim), q.dtype),
        plgpu.Barrier(num_barriers=_CONSUMER_COUNT),
    ]
    inputs = [q, k, v, bounds, jnp.asarray(task_table), _append_successors(table)]
    body = functools.partial(_kernel, options, prior_logits is not None)
    kernel = hopper.build_kernel(
        body, "typed_attention_forward", options, {"block": len(task_table)}, _CONSUMER_COUNT, out, scratch
    )
    return kernel(*inputs) if prior_logits is None else kernel(*inputs, prior_logits)


def _append_successors(table: Array) -> Array:
    """Add the stream to visit next: after content come K-1, ..., 1, less those with no tile; 0 ends the task."""
    stream = jnp.arange(table.shape[1], dtype=jnp.int32)
    later = (stream < stream[:, None]) | (stream[:, None] == 0)
    candidates = jnp.where(later[..., None] & (table[:, None, ..., 1] > 0), stream[:, None], 0)
    return jnp.concatenate([table, candidates.max(axis=2)[..., None]], axis=-1)


def _kernel(options: KernelOptions, mix: bool, *refs: Any) -> None:
    (
        q_ref,
        k_ref,
        v_ref,
        bounds_ref,
        task_table_ref,
        table_ref,
        *rest,
        q_ring,
        k_ring,
        v_ring,
        staging,
        order_barriers,
    ) = refs
    padded: list[Any] = [*rest, None] if mix else [None, *rest]
    prior_logits_ref, out_ref, lse_ref = padded
    consumer_count, _, dim = staging.shape
    queries, group, dtype = consumer_count * ROWS, q_ref.shape[2] // k_ref.shape[2], q_ref.dtype

    block, heads, tiles = lax.axis_index("block"), q_ref.shape[2], q_ref.shape[1] // queries
    task_count = task_table_ref[block, 0]

    def decode_task(n: Array) -> tuple[Array, Array, Array]:
        """The row, head and tile of this block's nth task."""
        task_id = task_table_ref[block, n + 1]
        return div(task_id, heads * tiles), rem(div(task_id, tiles), heads), rem(task_id, tiles)

    def fold_streams(row: Array, tile: Array, visit: Any, carry: Any) -> Any:
        def body(state: Any) -> Any:
            _, stream, carry = state
            *tile_range, successor = (table_ref[row, stream, tile, i] for i in range(5))
            return successor, successor, visit(stream, tile_schedule.TileRange(*tile_range), carry)

        return lax.while_loop(lambda state: state[0] > 0, body, (jnp.int32(1), jnp.int32(0), carry))[2]

    def produce() -> None:
        # A step's values are item step + 1. Item 0 is a placeholder with zero weight.
        v_ring.fill(0, v_ref.at[0, pl.ds(0, KEYS), 0])

        def load_queries(n: Array) -> None:
            row, head, tile = decode_task(n)
            q_ring.fill(n, q_ref.at[row, pl.ds(tile * queries, queries), head])

        def run_task(n: Array, step: Array) -> Array:
            row, head, tile = decode_task(n)

            def visit(stream: Array, tile_range: tile_schedule.TileRange, step: Array) -> Array:
                @pl.loop(0, tile_range.tile_count)
                def _(i: Array) -> None:
                    indices = (row, pl.ds(pl.multiple_of(tile_range.get_offset(i, KEYS), 8), KEYS), div(head, group))
                    k_ring.fill(step + i, k_ref.at[indices])
                    v_ring.fill(step + i + 1, v_ref.at[indices])
                    can_prefetch = (stream == 0) & (
                        i == jnp.minimum(1, tile_range.tile_count - 1)
                    )  # The last task's stage is free now.
                    pl.when(can_prefetch & (n + 1 < task_count))(lambda: load_queries(n + 1))

                return step + tile_range.tile_count

            return fold_streams(row, tile, visit, step)

        load_queries(jnp.int32(0))
        tile_count = lax.fori_loop(0, task_count, run_task, jnp.int32(0))
        k_ring.fill(tile_count, k_ref.at[0, pl.ds(0, KEYS), 0])  # Every step awaits the next one's keys, even the last.
        q_ring.drain(task_count)
        k_ring.drain(tile_count + 1)
        v_ring.drain(tile_count + 1)

    def consume(consumer: Array) -> None:
        successor = jnp.where(consumer == consumer_count - 1, 0, consumer + 1)

        def advance(q: Any, state: _State, visible: Any = None) -> tuple[_State, Array]:
            """One step. The caller scales the output by the decay that comes with the state."""

            def overlap_softmax(refs: Any) -> None:
                out_acc, *results = refs

                def run_matmuls(scores_acc: Any) -> Array:
                    plgpu.barrier_wait(order_barriers.at[consumer])
                    plgpu.wgmma(scores_acc, q, k_ring.get_buffers(state.step)[0].transpose((1, 0)))
                    v_ring.wait(state.step)
                    plgpu.wgmma(out_acc, state.weights, v_ring.get_buffers(state.step)[0])
                    plgpu.barrier_arrive(order_barriers.at[successor])
                    return plgpu.wgmma_accumulator_load(scores_acc, wait_n=1)

                dots = pl.run_scoped(run_matmuls, plgpu.ACC((ROWS, KEYS), jnp.float32))
                k_ring.release(state.step)
                scores = options.apply_soft_cap(dots)
                if visible is not None:
                    scores = jnp.where(visible(), scores, -jnp.inf)
                softmax = hopper.update_softmax(scores, state.running_max, state.total, options.to_log2)
                for result, value in zip(results, lax.optimization_barrier(softmax), strict=True):
                    result[...] = value
                # The softmax is there to hide the values' product, which is awaited next. The barrier above and this
                # loop keep LLVM and ptxas from moving that wait ahead of it.
                k_ring.wait(state.step + 1)

            initial_values = (full((ROWS, KEYS), 0), state.running_max, state.total, state.total)
            out, weights, running_max, total, decay = pl.run_state(overlap_softmax)(
                (plgpu.ACC.init(state.out), *initial_values)
            )
            v_ring.release(state.step)
            return _State(state.step + 1, out, weights.astype(dtype), running_max, total), decay

        def store(n: Array, stream: Array, out: Array, running_max: Array, total: Array) -> None:
            row, head, tile = decode_task(n)
            rows = pl.ds(tile * queries + consumer * ROWS, ROWS)
            hopper.write_staging_buffer(
                (out * broadcast_along(0, 1 / total, out.shape)).astype(dtype), staging.at[consumer]
            )
            plgpu.copy_smem_to_gmem(staging.at[consumer], out_ref.at[0 if mix else stream, row, rows, head])
            if lse_ref is not None:
                lse_ref[row, head, stream, rows] = running_max / LOG2E + jnp.log(total)

        def run_task(n: Array, carry: tuple[_State, Array]) -> tuple[_State, Array]:
            row, head, tile = decode_task(n)
            rows = pl.ds(tile * queries + consumer * ROWS, ROWS)
            q = q_ring.get_buffers(n)[0].at[pl.ds(pl.multiple_of(consumer * ROWS, ROWS), ROWS)]

            def visit(
                stream: Array, tile_range: tile_schedule.TileRange, carry: tuple[_State, Array]
            ) -> tuple[_State, Array]:
                old, old_stream = carry
                start, width = (load_row_values(bounds_ref.at[row, stream, i, rows]) for i in range(2))
                prior_logit = (
                    load_row_values(prior_logits_ref.at[row, head, stream, rows]) if mix else full((ROWS,), MIN_LOGIT)
                )

                def visible(i: Array | int) -> Array:
                    return hopper.mask_columns(start - tile_range.get_offset(i, KEYS), width, KEYS)

                def step(i: Array, state: _State, use_mask: bool) -> _State:
                    state, decay = advance(q, state, functools.partial(visible, i) if use_mask else None)
                    return state._replace(out=state.out * broadcast_along(0, decay, state.out.shape))

                state, decay = advance(
                    q, old._replace(running_max=prior_logit, total=full((ROWS,), 1)), lambda: visible(0)
                )

                task_index = jnp.where(stream == 0, n - 1, n)
                finished = (task_index >= 0) & (stream == 0) if mix else task_index >= 0
                pl.when(finished)(lambda: store(task_index, old_stream, state.out, old.running_max, old.total))
                out = full((ROWS, dim), 0)
                if mix:  # Selected, not scaled by zero, so that a NaN stays in its own task.
                    out = jnp.where(stream == 0, out, state.out * broadcast_along(0, decay / old.total, out.shape))
                state = state._replace(out=out)
                masked_count = jnp.maximum(tile_range.masked_count, 1)
                state = lax.fori_loop(1, masked_count, functools.partial(step, use_mask=True), state)
                return lax.fori_loop(
                    masked_count, tile_range.tile_count, functools.partial(step, use_mask=False), state
                ), stream

            q_ring.wait(n)
            carry = fold_streams(row, tile, visit, carry)
            q_ring.release(n)
            return carry

        pl.when(successor == 0)(lambda: plgpu.barrier_arrive(order_barriers.at[0]))
        k_ring.wait(0)
        ones = full((ROWS,), 1)
        state = _State(jnp.int32(0), full((ROWS, dim), 0), full((ROWS, KEYS), 0, dtype), ones, ones)
        state, stream = lax.fori_loop(0, task_count, run_task, (state, jnp.int32(0)))

        k_ring.release(state.step)
        v_ring.wait(state.step)
        (values,) = v_ring.get_buffers(state.step)
        out = pl.run_state(lambda acc: plgpu.wgmma(acc, state.weights, values))(plgpu.ACC.init(state.out))
        v_ring.release(state.step)
        store(task_count - 1, stream, out, state.running_max, state.total)
        pl.when(consumer == 0)(lambda: plgpu.barrier_wait(order_barriers.at[0]))
        plgpu.wait_smem_to_gmem(0)

    hopper.specialize_warpgroups(consumer_count, produce, consume)
