from dataclasses import dataclass

from jax.tree_util import Partial
from jaxtyping import Array, Float

from gmsa_jax.cache.compression import EVERY_QUERY
from gmsa_jax.cache.eviction import Ranking
from gmsa_jax.cache.policies.base import Policy
from gmsa_jax.cache.slots import Slots


@dataclass(frozen=True)
class H2O(Policy):
    """H2O (Zhang et al. 2023, arXiv 2306.14048): keep recent tokens and those with the most accumulated attention.

    Attention is summed over layers and heads, whereas the paper selects per head.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
        recent: The number of newest tokens to keep; by default half the budget.
    """

    recent: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recent is not None:
            self._check_integers(recent=1)

    @property
    def observes(self) -> int:
        return EVERY_QUERY

    @property
    def recent_tokens(self) -> int:
        return self.recent or max(self.budget // 2, 1)

    @property
    def ranking(self) -> Ranking:
        return Partial(_rank_by_attention)


def _rank_by_attention(slots: Slots, scores: Float[Array, "batch slots"]) -> Float[Array, "batch slots"]:
    return scores
