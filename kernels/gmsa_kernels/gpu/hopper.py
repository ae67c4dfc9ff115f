"""What the kernels share: their launch, their shared-memory pipelines and one step of the online softmax."""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from gmsa_kernels.errors import KernelError

ROWS = 64
"""The rows of one warpgroup's matrix product."""
LOG2E = math.log2(math.e)
MIN_LOGIT = -1e30
"""The running maximum before any key. Finite, so that a masked score gives exp(-inf) and never NaN."""

_MATRIX = plgpu.Layout.WGMMA
_PER_ROW = _MATRIX.reduce(1)
_PER_COLUMN = _MATRIX.reduce(0)


class KernelOptions(NamedTuple):
    scale: float
    soft_cap: float | None
    interpret: Any
    """A bool, or the interpreter's own `InterpretGPUParams`."""

    def apply_soft_cap(self, dots: Array) -> Array:
        """Scores without the factor `to_log2`, which is left to fuse with the subtraction inside the exponential."""
        return dots if self.soft_cap is None else jnp.tanh(dots * (self.scale / self.soft_cap))

    @property
    def to_log2(self) -> float:
        return LOG2E * (self.scale if self.soft_cap is None else self.soft_cap)

    @property
    def multiprocessors(self) -> int:
        """The interpreter gets few, so that small inputs give a block several tiles, as large ones do on a GPU."""
        device = jax.local_devices()[0]
        return 2 if self.interpret else device.core_count if device.platform == "gpu" else 132


def build_kernel(
    body: Callable[..., None],
    name: str,
    options: KernelOptions,
    grid: dict[str, int],
    consumer_count: int,
    out: Any,
    scratch: Any,
) -> Callable[..., Any]:
    """A kernel whose blocks have `consumer_count` consumer warpgroups, and one producer."""
    kernel = plgpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=consumer_count + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,  # Every store to shared memory is between a wait and a commit.
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # Layouts are stated here, not inferred.
        ),
        interpret=_get_interpreter_params(options),
    )
    # In a scan, XLA would merge the kernel with the slices that it reads and writes. It then forgets which outputs are
    # updated in place, which gives wrong sums, and runs the kernel a second time for any other user of its outputs.
    return lambda *inputs: lax.optimization_barrier(kernel(*lax.optimization_barrier(inputs)))


def _get_interpreter_params(options: KernelOptions) -> Any:
    if not options.interpret:
        return None
    # Each simulated warpgroup occupies a thread of XLA's pool, which has one for each core or for each CPU device.
    if max(os.cpu_count() or 1, jax.local_device_count()) < 4:
        raise KernelError("The GPU interpreter hangs with fewer than 4 threads. Set JAX_NUM_CPU_DEVICES=4.")
    return plgpu.InterpretGPUParams() if options.interpret is True else options.interpret  # type: ignore[attr-defined]


def specialize_warpgroups(consumer_count: int, produce: Callable[[], None], consume: Callable[[Array], None]) -> None:
    """Run `consume(index)` on the consumer warpgroups and `produce()` on the last, which releases registers."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup < consumer_count)
    def _() -> None:
        if consumer_count > 1:
            plgpu.set_max_registers({2: 240, 3: 160}[consumer_count], action="increase")
        consume(warpgroup)

    @pl.when(warpgroup == consumer_count)
    def _() -> None:
        if consumer_count > 1:
            plgpu.set_max_registers({2: 24, 3: 32}[consumer_count], action="decrease")
        produce()


def allocate_swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory laid out for the tensor cores."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))  # type: ignore[abstract]


class RingBuffer(NamedTuple):
    """Buffers that the producer fills cyclically and the consumers release. Item n lies in stage n mod stages."""

    buffers: tuple[Any, ...]
    filled: Any
    released: Any

    @classmethod
    def allocate(cls, stages: int, consumer_count: int, *buffers: Any) -> "RingBuffer":
        """The allocation, from buffers whose first axis is the stage."""
        barriers = (plgpu.Barrier(num_arrivals=n, num_barriers=stages) for n in (len(buffers), consumer_count))
        return cls(buffers, *barriers)

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def _get_stage(self, n: Array | int) -> Array:
        return jnp.int32(n) & (self.stages - 1) if self.stages.bit_count() == 1 else rem(n, self.stages)

    def fill(self, n: Array | int, *sources: Any) -> None:
        stage = self._get_stage(n)
        pl.when(n >= self.stages)(lambda: plgpu.barrier_wait(self.released.at[stage]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.filled.at[stage])

    def drain(self, count: Array | int) -> None:
        """Wait for the last items' release: a thread that waits on a barrier must observe all of its phases."""
        pl.loop(jnp.maximum(count - self.stages, 0), count)(
            lambda n: plgpu.barrier_wait(self.released.at[self._get_stage(n)])
        )

    def wait(self, n: Array | int) -> None:
        plgpu.barrier_wait(self.filled.at[self._get_stage(n)])

    def get_buffers(self, n: Array | int) -> list[Any]:
        return [buffer.at[self._get_stage(n)] for buffer in self.buffers]

    def release(self, n: Array | int) -> None:
        plgpu.barrier_arrive(self.released.at[self._get_stage(n)])


def rem(a: Array | int, b: int) -> Array:
    """For a >= 0, where `%` would spend instructions on the sign."""
    return lax.rem(jnp.int32(a), jnp.int32(b))


def div(a: Array | int, b: int) -> Array:
    return lax.div(jnp.int32(a), jnp.int32(b))


def full(shape: tuple[int, ...], value: float, dtype: DTypeLike = jnp.float32) -> Array:
    """A constant matrix, or a constant for each of its rows, in registers."""
    return plgpu.layout_cast(jnp.full(shape, value, dtype), _MATRIX if len(shape) == 2 else _PER_ROW)


def load_row_values(ref: Any) -> Array:
    """Load a value for each row of a matrix, straight from device memory."""
    return plgpu.load(ref, layout=_PER_ROW, optimized=False)  # type: ignore[call-arg]


def load_column_values(ref: Any) -> Array:
    """Load a value for each column from shared memory, and broadcast it over a matrix."""
    return broadcast_along(1, plgpu.load(ref, layout=_PER_COLUMN), (ROWS, *ref.shape))  # type: ignore[call-arg]


def broadcast_along(axis: int, x: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast a value for each row (axis 0) or column (axis 1) over a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), _MATRIX)


def iota(axis: int, shape: tuple[int, ...]) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_MATRIX)


def is_in_range(offset: Array, width: Array) -> Array:
    """0 <= offset < width, in one comparison."""
    return offset.astype(jnp.uint32) < width.astype(jnp.uint32)


def mask_columns(first: Array, width: Array, columns: int) -> Array:
    """Whether a column is among the `width[row]` that begin at `first[row]`."""
    column = iota(1, (ROWS, columns))
    # One thread's columns differ from another's in bits 1 and 2 alone. With those taken apart, the rest is a constant
    # to the compiler, which would otherwise keep a register for every column. The maximum only keeps them apart.
    offset = jnp.maximum((column & 6) - broadcast_along(0, first, column.shape), -(2**30)) + (column & ~6)
    return is_in_range(offset, broadcast_along(0, width, column.shape))


def update_softmax(
    scores: Float[Array, "rows keys"], running_max: Float[Array, " rows"], total: Float[Array, " rows"], to_log2: float
) -> tuple[Float[Array, "rows keys"], Float[Array, " rows"], Float[Array, " rows"], Float[Array, " rows"]]:
    """The tile's weights, the new maximum (base 2) and total, and the factor by which earlier weights shrink."""
    new_max = jnp.maximum(running_max, scores.max(axis=1) * to_log2)
    decay = jnp.exp2(running_max - new_max)
    weights = jnp.exp2(scores * to_log2 - broadcast_along(0, new_max, scores.shape))
    return weights, new_max, total * decay + weights.sum(axis=1), decay


def write_staging_buffer(value: Array, buffer: Any) -> None:
    """Write `value` where the TMA unit can send it from, once this warpgroup's earlier copies have completed."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    buffer[...] = value
    plgpu.commit_smem()
