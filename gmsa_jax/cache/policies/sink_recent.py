from dataclasses import dataclass

from gmsa_jax.cache.policies.base import Policy


@dataclass(frozen=True)
class SinkRecent(Policy):
    """StreamingLLM (Xiao et al. 2024, arXiv 2309.17453): keep the attention sinks and the most recent tokens.

    Tokens keep their original positions, whereas the paper renumbers them.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
    """

    sinks: int = 8
