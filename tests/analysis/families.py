"""The token groups and queries of the stored eager attention masses."""

from pathlib import Path

import numpy as np

EAGER = Path(__file__).with_name("eager.safetensors")
FAMILIES = ("llama", "mistral", "gemma2", "gpt_oss")
GROUPS = np.random.default_rng(0).random((64, 6)) < 0.3
QUERY_MASKS = {"all": np.ones(64, bool), "few": np.isin(np.arange(64), [3, 30, 63])}
