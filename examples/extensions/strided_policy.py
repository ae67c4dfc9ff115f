"""An eviction policy: gmsa eval --plugin strided_policy.py models.small.model=MODEL models.small.cache=strided@64"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

import gmsa_jax as gmsa
from gmsa_jax.cache.slots import Slots


def rank_by_stride(stride: int, slots: Slots, scores: jax.Array) -> jax.Array:
    return (slots.position % stride == 0).astype(jnp.float32)


@gmsa.register_policy("strided")
@dataclass(frozen=True)
class Strided(gmsa.Policy):
    """Keep every `stride`-th token, and fill the rest of the budget with the newest tokens."""

    sinks: int = 4
    stride: int = 4

    @property
    def ranking(self) -> Partial:
        return Partial(rank_by_stride, self.stride)
