from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, UInt32

from gmsa_jax.cache.eviction import Ranking
from gmsa_jax.cache.policies.base import Policy
from gmsa_jax.cache.slots import Slots


@dataclass(frozen=True)
class RandomMatched(Policy):
    """The Safety Tax paper's random control: evict uniformly at random, including the first and the newest token.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
        seed: The random seed.
    """

    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers(seed=0)

    @property
    def recent_tokens(self) -> int:
        return 1 if self.pins else 0

    @property
    def ranking(self) -> Ranking:
        return Partial(_rank_randomly, np.uint32(self.seed))


def _rank_randomly(
    seed: UInt32[Array, ""], slots: Slots, scores: Float[Array, "batch slots"]
) -> Float[Array, "batch slots"]:
    """Hash the seed, the step and the position, so that a priority depends on neither the row nor the slot."""
    x = seed
    for part in (slots.newest, slots.position):
        x = _mix_bits(_mix_bits(x + np.uint32(0x9E3779B9)) + part.astype(jnp.uint32))
    return (x >> 8).astype(jnp.float32)


def _mix_bits(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
