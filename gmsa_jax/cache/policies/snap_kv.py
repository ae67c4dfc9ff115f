from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from gmsa_jax.cache.eviction import Ranking
from gmsa_jax.cache.policies.base import Policy
from gmsa_jax.cache.slots import Slots


@dataclass(frozen=True)
class SnapKV(Policy):
    """SnapKV (Li et al. 2024, arXiv 2404.14469): keep the tokens that the end of the prompt attended to most.

    Attention is summed over layers and heads, and the scores of a prefill apply until the next one. The paper selects
    per head and evicts only once.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
        window: The number of final prompt tokens whose attention is the score, and of newest tokens that are kept.
        radius: Scores are max-pooled over this distance, so that whole phrases are kept.
    """

    window: int = 32
    radius: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers(window=1, radius=0)

    @property
    def observes(self) -> int:
        return self.window

    @property
    def recent_tokens(self) -> int:
        return self.window

    @property
    def ranking(self) -> Ranking:
        return Partial(_max_pool_scores, np.int32(self.radius))


def _max_pool_scores(
    radius: Int[Array, ""], slots: Slots, scores: Float[Array, "batch slots"]
) -> Float[Array, "batch slots"]:
    indices = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    position, scores, order = jax.lax.sort((jnp.where(slots.live, slots.position, 2**30), scores, indices), num_keys=1)

    def add_neighbor(shift: Array, best: Array) -> Array:
        near = jnp.abs(jnp.roll(position, shift, 1) - position) <= radius
        return jnp.where(near, jnp.maximum(best, jnp.roll(scores, shift, 1)), best)

    best = jax.lax.fori_loop(-radius, radius + 1, add_neighbor, scores)
    return jnp.zeros_like(best).at[jnp.arange(len(best))[:, None], order].set(best)
