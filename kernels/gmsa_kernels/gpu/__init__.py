"""Typed attention for Hopper GPUs, in Pallas Mosaic GPU."""

from gmsa_kernels.gpu.attention import attend, get_unsupported_reason
from gmsa_kernels.gpu.decoding import decode

__all__ = ["attend", "decode", "get_unsupported_reason"]
