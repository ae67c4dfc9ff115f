"""Pallas TPU kernels for typed attention."""

from gmsa_kernels.tpu.attention import attend
from gmsa_kernels.tpu.decoding import decode
from gmsa_kernels.tpu.tiles import get_unsupported_reason

__all__ = ["attend", "decode", "get_unsupported_reason"]
