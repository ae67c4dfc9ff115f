"""The models and the work that the end-to-end benchmarks give to both sides. Weights and tokens are random."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SYSTEM_TOKENS = 64
"""How many tokens near the start of a sequence are in the constraint stream."""

TURN_TOKENS, REPLY_TOKENS = 26, 16
LORA_RANK = 16


def _build_config(
    model_type: str,
    vocab_size: int,
    hidden_size: int,
    intermediate_size: int,
    layers: int,
    heads: int,
    kv_heads: int,
    tied: bool,
) -> dict:
    return {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 32768,
    }


SHAPES = {
    "SmolLM2-135M": _build_config("llama", 49152, 576, 1536, 30, 9, 3, True),
    "SmolLM2-360M": _build_config("llama", 49152, 960, 2560, 32, 15, 5, True),
    "Qwen2.5-0.5B": _build_config("qwen2", 151936, 896, 4864, 24, 14, 2, True),
    "Qwen3-0.6B": _build_config("qwen3", 151936, 1024, 3072, 28, 16, 8, True) | {"head_dim": 128},
    "Llama-3.2-1B": _build_config("llama", 128256, 2048, 8192, 16, 32, 8, True),
    "Qwen2.5-1.5B": _build_config("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "Qwen2.5-7B": _build_config("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
}


class Workload(NamedTuple):
    task: str
    """decode, prefill, train or converse."""
    model: str
    batch: int
    tokens: int
    """Tokens per row: the prompt's, or for converse the number of turns."""
    variant: str
    remat: bool = False
    steps: int = 48
    """Tokens to decode."""


Timer = Callable[[], float]
"""Does the work once and returns seconds: per step for decode and train, otherwise for all of it."""


def sample_token_ids(batch: int, length: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).integers(3, 40_000, (batch, length), dtype=np.int32)
