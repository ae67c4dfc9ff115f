from dataclasses import KW_ONLY, dataclass
from typing import Literal

from gmsa_jax.cache.policies.sink_recent import SinkRecent


@dataclass(frozen=True)
class UserPinned(SinkRecent):
    """The Safety Tax paper's control for `PolicyPinned`: keep as many user tokens as fit, newest first.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
        pins: Roles and streams that are kept.
        overflow: As in `Policy`.
    """

    _: KW_ONLY
    pins: tuple[str, ...] = ("user",)
    overflow: Literal["error", "newest"] = "newest"
