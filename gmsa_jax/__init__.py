"""Governed Multi-Stream Attention for Hugging Face chat models."""

import importlib
from typing import Any

# Imported on first use, so that `gmsa --help` does not import JAX.
_LAZY_EXPORTS = {
    "gmsa_jax.api": ("export", "load"),
    "gmsa_jax.cache": (
        "H2O",
        "Patch",
        "Policy",
        "PolicyPinned",
        "Quantized",
        "RandomMatched",
        "SimulatedInt4",
        "SinkRecent",
        "SlidingWindow",
        "SnapKV",
        "StreamBudget",
        "UserPinned",
        "register_policy",
    ),
    "gmsa_jax.chat": ("Role", "Stream"),
    "gmsa_jax.core.errors": ("GmsaError",),
    "gmsa_jax.rules.refusal": ("is_refusal",),
    "gmsa_jax.rules.registry": ("register_checker",),
    "gmsa_jax.tasks": ("Mean", "Rate", "Sample", "Task", "generate_reply", "register_task"),
    "gmsa_kernels": ("typed_attention",),
}
__all__ = sorted(name for names in _LAZY_EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'gmsa_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
