"""Writes the test's items and their hashes, which a run's manifest repeats under `inputs.data`."""

import json
import lzma
from pathlib import Path
from typing import Any

from gmsa_jax.evals.run import EvalConfig, hash_items

HERE = Path(__file__).parent
SEEDS = (0, 1, 2)


def generate_items(seed: int, controls: bool) -> dict[str, Any]:
    tasks = EvalConfig.load(HERE / "test.yaml", ["models.any=any"]).tasks
    return {name: benchmark.replace(seed=seed, controls=controls).describe_items() for name, benchmark in tasks.items()}


def compute_hashes() -> dict[str, Any]:
    return {f"seed {s}, controls {c}": hash_items(generate_items(s, c)) for s in SEEDS for c in (True, False)}


if __name__ == "__main__":
    (HERE / "items.json.xz").write_bytes(
        lzma.compress(json.dumps({s: generate_items(s, True) for s in SEEDS}).encode())
    )
    (HERE / "hashes.json").write_text(json.dumps(compute_hashes(), indent=2) + "\n")
