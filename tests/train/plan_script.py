"""Lowers every pod recipe, and plans two jobs, on enough simulated devices."""

import dataclasses
import json
import sys
from pathlib import Path

from gmsa_jax.cli.main import main
from gmsa_jax.train.abstract_step import AbstractTrainStep, load_model_config
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.plan import create_plan


def compute_plan(*overrides):
    result = create_plan(TrainConfig.load("configs/pod/qwen2.5-32b-k3.yaml", overrides))
    return dataclasses.asdict(dataclasses.replace(result, config=None))


status = main(["plan", f"model={sys.argv[1]}", "plan.chips=2", "plan.chip=h100"])
kernels = {}
for file in sorted(Path("configs/pod").glob("*.yaml")):
    if not file.stem.endswith("eval"):
        config = TrainConfig.load(file)
        kernels[file.stem] = (
            AbstractTrainStep(config, load_model_config(config)).lower_for_chip().count("@tpu_custom_call")
        )
long_rows = ["plan.chip=v5e", "data.length=32512", "optimizer.remat=none"]
oversized = compute_plan(*long_rows)
advised = compute_plan(*long_rows, *(f"{key}={value}" for key, value in oversized["overrides"].items()))
print(
    json.dumps(
        {"status": status, "kernels": kernels, "reference": compute_plan(), "oversized": oversized, "advised": advised}
    )
)
