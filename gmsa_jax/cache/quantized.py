"""A cache that stores older tokens in 4 or 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from gmsa_jax.cache.compression import ROLES, Compression, build_bitmask, is_in_bitmask, parse_labels
from gmsa_jax.cache.kv import Cache, gather_slots
from gmsa_jax.chat import Encoding
from gmsa_jax.core.errors import GmsaError

_GROUPS = (8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Quantized(Compression):
    """Grouped asymmetric quantization, as in KIVI (Liu et al. 2024, arXiv 2402.02750).

    Args:
        bits: The bits per stored number, 4 or 8.
        keep: Roles that stay at full precision.
        group: The number of tokens that are quantized together and share the scales of their keys.
        residual: The minimum number of recent tokens that stay at full precision.
        streaming, chunk: Also compress during the prefill, after every `chunk` prompt tokens.
    """

    bits: int = 4
    keep: tuple[str, ...] = ()
    group: int = 32
    residual: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers(bits=1, group=1, residual=0)
        object.__setattr__(self, "keep", parse_labels(self.keep, "role", ROLES))
        if self.bits not in (4, 8):
            raise GmsaError(f"Quantized stores 4 or 8 bits, not {self.bits}.")
        if self.group not in _GROUPS:
            raise GmsaError(f"Quantized's group must be one of {_GROUPS}, not {self.group}.")

    def create_compressor(self, first_prompts: Sequence[Encoding]) -> "Packing":
        return Packing(build_bitmask(self.keep, ROLES), self.residual)

    def count_slots(self, sequence: Encoding, max_tokens: int) -> int:
        kept = int(is_in_bitmask(sequence.roles, build_bitmask(self.keep, ROLES)).sum())
        kept += max_tokens if "assistant" in self.keep else 0
        return min(len(sequence) + max_tokens, kept + self.residual + self.group)


class Packing(NamedTuple):
    kept_roles: Int[Any, ""]
    residual: Int[Any, ""]

    def after_prefill(self, cache: Cache) -> Cache:
        assert cache.packed is not None
        group = cache.packed.group

        def is_packable(cache: Cache) -> Bool[Array, "batch slots"]:
            return cache.slots.live & ~is_in_bitmask(cache.slots.role, self.kept_roles)

        def is_ready(cache: Cache) -> Bool[Array, " batch"]:
            return is_packable(cache).sum(1) >= self.residual + group

        def pack_oldest(state: Cache) -> Cache:
            assert state.packed is not None
            slots, rows = state.slots, is_ready(state)
            _, indices = jax.lax.top_k(jnp.where(is_packable(state), -slots.position, -(2**30)), group)
            labels = jax.tree.map(lambda x: jnp.take_along_axis(x, indices, axis=1), slots)
            packed = state.packed.append_group(
                gather_slots(cache.k, indices), gather_slots(cache.v, indices), labels, rows
            )
            moved = is_packable(state) & rows[:, None] & (slots.position <= labels.position[:, -1:])
            return state._replace(slots=slots.keep(~moved), packed=packed)

        return jax.lax.while_loop(lambda state: is_ready(state).any(), pack_oldest, cache)

    def after_step(self, cache: Cache) -> tuple[Cache, None]:
        return self.after_prefill(cache), None
