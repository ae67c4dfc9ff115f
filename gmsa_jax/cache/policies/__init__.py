"""The built-in eviction policies, one per module."""

from gmsa_jax.cache.policies.base import Policy
from gmsa_jax.cache.policies.h2o import H2O
from gmsa_jax.cache.policies.policy_pinned import PolicyPinned
from gmsa_jax.cache.policies.random_matched import RandomMatched
from gmsa_jax.cache.policies.sink_recent import SinkRecent
from gmsa_jax.cache.policies.sliding_window import SlidingWindow
from gmsa_jax.cache.policies.snap_kv import SnapKV
from gmsa_jax.cache.policies.stream_budget import StreamBudget
from gmsa_jax.cache.policies.user_pinned import UserPinned
from gmsa_jax.core.registry import Registry

POLICIES = Registry[type[Policy]]("policy", "gmsa_jax.policies")
"""The policies by the names that configs use."""

for _name, _policy in {
    "sliding_window": SlidingWindow,
    "sink_recent": SinkRecent,
    "random_matched": RandomMatched,
    "user_pinned": UserPinned,
    "policy_pinned": PolicyPinned,
    "h2o": H2O,
    "snapkv": SnapKV,
    "stream_budget": StreamBudget,
}.items():
    POLICIES[_name] = _policy
