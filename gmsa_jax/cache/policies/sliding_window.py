from dataclasses import dataclass

from gmsa_jax.cache.policies.base import Policy


@dataclass(frozen=True)
class SlidingWindow(Policy):
    """The Safety Tax paper's sliding window: keep only the most recent tokens.

    It evicts the attention sink, which garbles the output of many models.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
    """
