"""How fast this machine's cores read memory, and so the least time in which they could take a decoding step."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.end_to_end import PARTS
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import SHAPES

_BYTES, _ROUNDS = 1 << 30, 15


def measure_read_rates() -> list[float]:
    """Bytes a second in each round, with every core taking the maximum of its own part of a large array."""
    parts = np.array_split(np.arange(_BYTES // 4, dtype=np.uint32), os.cpu_count() or 1)
    rates = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            rates.append(_BYTES / (time.perf_counter() - start))
    return rates


def count_weight_bytes(shape: dict) -> int:
    """The bfloat16 matrices that one step reads."""
    hidden_size, heads = shape["hidden_size"], shape["num_attention_heads"]
    attention = 2 * (heads + shape["num_key_value_heads"]) * shape.get("head_dim", hidden_size // heads)
    layer = attention + 3 * shape["intermediate_size"]
    return 2 * hidden_size * (shape["num_hidden_layers"] * layer + shape["vocab_size"])


if __name__ == "__main__":
    rates = measure_read_rates()
    title = f"reading memory: at best {max(rates) / 1e9:.1f} GB/s, median {statistics.median(rates) / 1e9:.1f}"
    print_header(f"{title}, {_ROUNDS} rounds", ["model", "weights, MB", "least ms per step"])
    for model in dict.fromkeys(group.workloads[0].model for group in PARTS["cpu-decode"]):
        size = count_weight_bytes(SHAPES[model])
        print_row([model, round(size / 1e6), f"{1e3 * size / max(rates):.1f}"])
