"""The labels of the cache's slots."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from gmsa_jax.core.mesh import constrain_sharding
from gmsa_kernels import NO_KEY


class Slots(NamedTuple):
    """The role, stream and position of each slot, in no particular order and shared by all layers.

    Also labels the tokens that are about to be written.
    """

    role: Int[Any, "batch slots"]
    stream: Int[Any, "batch slots"]
    """`NO_KEY` in an empty slot."""
    position: Int[Any, "batch slots"]
    """The token's index in its whole sequence, regardless of evictions."""

    @property
    def live(self) -> Bool[Array, "batch slots"]:
        return self.stream != NO_KEY

    @property
    def newest(self) -> Int[Array, "batch 1"]:
        """The highest position that each row holds."""
        return jnp.where(self.live, self.position, -1).max(1, keepdims=True)

    @classmethod
    def allocate(cls, batch: int, capacity: int) -> Self:
        zeros = jnp.zeros((batch, capacity), jnp.int32)
        return cls(zeros, zeros + NO_KEY, zeros)

    def pad_capacity(self, extra: int) -> Self:
        return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, extra)), constant_values=NO_KEY), self)

    def keep(self, kept: Bool[Array, "batch slots"]) -> Self:
        return self._replace(stream=jnp.where(kept, self.stream, NO_KEY))

    def constrain_sharding(self, mesh: Mesh) -> Self:
        return jax.tree.map(lambda x: constrain_sharding(x, mesh, "batch"), self)

    def insert(self, new: Self) -> tuple[Self, Int[Array, "batch tokens"]]:
        """Put each live token of `new` in the first free slot. Also returns the indices, out of range for padding."""
        capacity, count = self.stream.shape[1], new.stream.shape[1]
        if count == 1:
            free = jnp.argmin(self.live, axis=1, keepdims=True)
        else:
            free = jnp.argsort(self.live, axis=1, stable=True)[:, :count]
        indices = jnp.where(new.live, free, capacity)
        rows = jnp.arange(len(indices))[:, None]
        return jax.tree.map(lambda old, x: old.at[rows, indices].set(x, mode="drop"), self, new), indices
