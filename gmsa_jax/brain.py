"""The public import path of Brain, the paper's inference-time method."""

from gmsa_jax.clients import Brain, BrainConfig

__all__ = ["Brain", "BrainConfig"]
