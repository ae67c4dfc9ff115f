"""Tile sizes, chosen against the chip's on-chip memory."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from gmsa_kernels.errors import KernelError

LANES = 128
VMEM_BUDGET = 16 * 2**20
"""What a kernel's blocks, accumulators and score tiles may take."""
VMEM_LIMIT = 2 * VMEM_BUDGET
"""What the compiler may use, its own spills included: half of a v5p core's VMEM, a quarter of a v5e's or v6e's."""
SMEM_BUDGET = 768 * 2**10
"""What a schedule may take of a core's 1 MiB of scalar memory."""

_SCORE_TILES = 6  # Alive at once in the backward pass: scores, the cap's slope, the mask, P, dP and dS.


class TileSizes(NamedTuple):
    """Both are multiples of `LANES`."""

    queries: int
    keys: int


def get_unsupported_reason(dtype: DTypeLike, head_dim: int) -> str | None:
    """Why the kernels cannot take these inputs, or None if they can."""
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        return f"it takes bfloat16 or float32, not {jnp.dtype(dtype).name}"
    if head_dim % 8 or head_dim > 512:
        return f"it takes head sizes that are multiples of 8 up to 512, not {head_dim}"
    return None


def build_compiler_params(*semantics: str) -> pltpu.CompilerParams:
    return pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=VMEM_LIMIT)  # type: ignore[arg-type]


def round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def choose_attention_tiles(queries: int, keys: int, head_dim: int, dtype: DTypeLike) -> TileSizes:
    """The largest tiles within the budget, evened out so that the last one is not mostly padding."""
    width, size = round_up(head_dim, LANES), jnp.dtype(dtype).itemsize

    def estimate_vmem(tiles: TileSizes) -> int:
        """The kernel for dK and dV is the largest. It double-buffers Q, dO, K, V, dK and dV, and sums in float32."""
        blocks = 2 * (2 * tiles.queries + 4 * tiles.keys) * width * size
        return blocks + 4 * tiles.keys * (2 * width + _SCORE_TILES * tiles.queries)

    def balance_tile(length: int, limit: int) -> int:
        count = round_up(length, limit) // limit
        return round_up(length, count * LANES) // count

    limit = next(
        t for t in (TileSizes(512, 1024), TileSizes(512, 512), TileSizes(256, 256)) if estimate_vmem(t) <= VMEM_BUDGET
    )
    return TileSizes(balance_tile(queries, limit.queries), balance_tile(keys, limit.keys))


def choose_decode_block(kv_heads: int, rows: int, slots: int, head_dim: int, dtype: DTypeLike) -> tuple[int, int]:
    """The key-value heads and the slots that one step reads, for `rows` softmaxes per key-value head."""
    if slots % LANES:
        raise KernelError(f"The TPU decode kernel needs a multiple of {LANES} cache slots, not {slots}.")
    width, size = round_up(head_dim, LANES), jnp.dtype(dtype).itemsize

    def estimate_vmem(heads: int, block: int) -> int:
        """K and V double-buffered; per softmax, its query, its running state and its scores."""
        return heads * (4 * block * width * size + 4 * rows * (4 * width + 4 * LANES + _SCORE_TILES * block))

    # At most 512 slots, since a block with one live slot is read whole.
    blocks = [(h, b) for h in range(1, kv_heads + 1) for b in (128, 256, 512) if kv_heads % h == 0 and slots % b == 0]
    return max(
        (b for b in blocks if estimate_vmem(*b) <= VMEM_BUDGET), key=lambda b: (b[0] * b[1], b[0]), default=(1, LANES)
    )
