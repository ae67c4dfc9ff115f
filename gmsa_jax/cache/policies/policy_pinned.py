from dataclasses import KW_ONLY, dataclass

from gmsa_jax.cache.policies.base import POLICY_PINS
from gmsa_jax.cache.policies.sink_recent import SinkRecent


@dataclass(frozen=True)
class PolicyPinned(SinkRecent):
    """The Safety Tax paper's mitigation: `SinkRecent` that never evicts the system role or the constraint stream.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
        pins: Roles and streams that are kept.
    """

    _: KW_ONLY
    pins: tuple[str, ...] = POLICY_PINS
