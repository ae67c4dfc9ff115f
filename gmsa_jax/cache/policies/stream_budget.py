from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from gmsa_jax.cache.eviction import Ranking
from gmsa_jax.cache.policies.sink_recent import SinkRecent
from gmsa_jax.cache.slots import Slots
from gmsa_jax.chat import Stream
from gmsa_jax.core.errors import GmsaError


@dataclass(frozen=True)
class StreamBudget(SinkRecent):
    """This project's own policy: each stream keeps its newest tokens within a quota, so none can displace another.

    Content gets the slots that the sinks and the other two streams leave. Unused quota goes to recent tokens.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
        constraint: The constraint stream's quota; by default half the budget.
        memory: The memory stream's quota; by default an eighth of the budget.
    """

    constraint: int | None = None
    memory: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers(**{name: 0 for name in ("constraint", "memory") if getattr(self, name) is not None})
        if (content := self.quotas[Stream.CONTENT]) < 1:
            raise GmsaError(
                f"The sinks and the constraint and memory quotas take {self.budget - content} slots, "
                f"which leaves content none of a budget of {self.budget}."
            )

    @property
    def quotas(self) -> tuple[int, int, int]:
        """The number of slots of each `Stream`."""
        constraint = self.budget // 2 if self.constraint is None else self.constraint
        memory = self.budget // 8 if self.memory is None else self.memory
        return self.budget - self.sinks - constraint - memory, constraint, memory

    @property
    def ranking(self) -> Ranking:
        return Partial(_rank_within_quota, np.array(self.quotas, np.int32), np.int32(self.sinks))


def _rank_within_quota(
    quotas: Int[Array, " streams"], sinks: Int[Array, ""], slots: Slots, scores: Float[Array, "batch slots"]
) -> Float[Array, "batch slots"]:
    order = jnp.argsort(-slots.position, axis=1)
    member = jnp.take_along_axis(slots.keep(slots.position >= sinks).stream, order, 1)[..., None] == jnp.arange(3)
    within = (member & (jnp.cumsum(member, axis=1) <= quotas)).any(-1)
    return jnp.zeros_like(scores).at[jnp.arange(len(order))[:, None], order].set(within.astype(scores.dtype))
