"""Train LoRA and GMSA on the same data, then score both and their base model on held-out conversations."""

import argparse

from gmsa_jax.cli.arguments import add_config_arguments, load_config
from gmsa_jax.core.config import Config
from gmsa_jax.core.files import resolve_path
from gmsa_jax.evals.drift import Drift
from gmsa_jax.evals.persistence import Persistence
from gmsa_jax.evals.run import EvalConfig, evaluate
from gmsa_jax.report.page import write_report
from gmsa_jax.runs.models import ModelLoader
from gmsa_jax.runs.run_directory import check_output_directory
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.loop import train


class DemoConfig(Config):
    out: str = "runs/demo"
    train: TrainConfig = TrainConfig.parse(
        {
            "data": {"rows": 1, "length": 640, "ordinary_length": 128, "conversations": 800, "memory_share": 0},
            "optimizer": {"steps": 130, "lora_rate": 2e-3},
            "logging": {"checkpoint_every": 40, "keep_checkpoints": 1, "validate_every": 0},
        }
    )
    """The GMSA arm. The LoRA arm differs only in having one stream."""
    persistence: Persistence = Persistence()
    drift: Drift = Drift()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the run directory (default: runs/demo)")
    add_config_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    config = load_config(DemoConfig, arguments)
    output_directory, train_config = resolve_path(arguments.out or config.out), config.train
    check_output_directory(output_directory, "eval")
    loader = ModelLoader(train_config.runtime, train_config.mesh)
    models = {"base": train_config.model}
    for name, adapter in {"lora": {"streams": 1}, "gmsa": {}}.items():
        models[name] = str(output_directory / name)
        write_report(train(train_config.replace(out=models[name], adapter=adapter), loader))
    eval_config = EvalConfig.parse(
        {
            "out": str(output_directory),
            "models": models,
            "runtime": train_config.runtime,
            "mesh": train_config.mesh,
            "logging": {"progress": train_config.logging.progress},
            "persistence": config.persistence,
            "drift": config.drift,
        }
    )
    print(f"\n{write_report(evaluate(eval_config, loader))}")
