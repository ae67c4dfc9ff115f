"""A KV cache whose slots record their role, stream and position, with eviction policies and quantization."""

from gmsa_jax.cache.compression import Compression
from gmsa_jax.cache.kv import Cache
from gmsa_jax.cache.policies import (
    H2O,
    Policy,
    PolicyPinned,
    RandomMatched,
    SinkRecent,
    SlidingWindow,
    SnapKV,
    StreamBudget,
    UserPinned,
)
from gmsa_jax.cache.quantized import Quantized
from gmsa_jax.cache.registry import CacheSpec, register_policy, resolve_cache
from gmsa_jax.cache.simulated import Patch, SimulatedInt4
from gmsa_jax.cache.slots import Slots
from gmsa_jax.cache.trace import Trace

__all__ = [
    "H2O",
    "Cache",
    "CacheSpec",
    "Compression",
    "Patch",
    "Policy",
    "PolicyPinned",
    "Quantized",
    "RandomMatched",
    "SimulatedInt4",
    "SinkRecent",
    "SlidingWindow",
    "Slots",
    "SnapKV",
    "StreamBudget",
    "Trace",
    "UserPinned",
    "register_policy",
    "resolve_cache",
]
