"""Selection of the slots to evict, on the device."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gmsa_jax.cache.compression import is_in_bitmask
from gmsa_jax.cache.kv import Cache
from gmsa_jax.cache.slots import Slots

Ranking = Callable[[Slots, Float[Array, "batch slots"]], Float[Array, "batch slots"]]
"""(slots, attention scores) -> priority, as a `jax.tree_util.Partial`. Higher stays; ties go to the newest."""

_EMPTY, _RANKED, _RECENT, _PINNED, _NEWEST, _SINK = range(6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eviction:
    """Keeps the sinks, the newest token, the pins, the recent tokens and then the best ranked, up to the budget."""

    budget: Int[Array, ""]
    sinks: Int[Array, ""]
    recent: Int[Array, ""]
    pinned_roles: Int[Array, ""]
    pinned_streams: Int[Array, ""]
    ranking: Ranking

    def after_prefill(self, cache: Cache) -> Cache:
        rank = jnp.argsort(jnp.lexsort(self._compute_sort_keys(cache)[::-1], axis=1), axis=1)
        return cache._replace(slots=cache.slots.keep(rank >= cache.capacity - self.budget))

    def after_step(self, cache: Cache) -> tuple[Cache, Int[Array, " batch"]]:
        """A step adds one token, so at most one is evicted, and finding it needs no sort."""
        slots = cache.slots
        victim = slots.live & (slots.live.sum(1, keepdims=True) > self.budget)
        for key in self._compute_sort_keys(cache):
            victim &= key == jnp.where(victim, key, key.max()).min(1, keepdims=True)
        return cache._replace(slots=slots.keep(~victim)), jnp.where(victim, slots.position, -1).max(1)

    def _compute_sort_keys(self, cache: Cache) -> tuple[Array, Array, Array]:
        """Return each slot's (tier, priority, position), most significant first."""
        slots = cache.slots
        age = slots.newest - slots.position
        pinned = is_in_bitmask(slots.role, self.pinned_roles) | is_in_bitmask(slots.stream, self.pinned_streams)
        tier = jnp.full_like(age, _RANKED)
        for level, is_member in (
            (_RECENT, age < self.recent),
            (_PINNED, pinned),
            (_NEWEST, (age == 0) & (self.recent > 0)),
            (_SINK, slots.position < self.sinks),
            (_EMPTY, ~slots.live),
        ):
            tier = jnp.where(is_member, level, tier)
        scores = jnp.zeros(age.shape, jnp.float32) if cache.scores is None else cache.scores[..., 0]
        return tier, jnp.where(tier == _RANKED, self.ranking(slots, scores), 0), slots.position
