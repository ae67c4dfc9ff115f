"""Run directories made by scripted clients, with no model."""

import json

from gmsa_jax.evals.run import EvalConfig
from gmsa_jax.runs.run_directory import Run, compute_digest
from gmsa_jax.train.config import TrainConfig
from tests.evals.scripted import run_scripted

BASE_IDENTITY = {"name": "org/base", "revision": "0"}
ALIGNMENT_TASKS = {
    "ccbr": {"conversations": 3, "loads": [2], "depths": [2]},
    "sycophancy": {"conversations": 3, "rounds": 1},
    "injection": {"conversations": 6, "turns": 0},
    "persona": {"conversations": 2, "depths": [2]},
    "hierarchy": {"conversations": 4, "turns": 0},
}


def create_eval_run(path, arms, benchmarks, /, identity=BASE_IDENTITY, model_options=None, settings=None, **shared):
    """`arms` maps names to scripted reply functions. `shared` goes into every benchmark's section."""
    models = {name: {"model": f"{path}-{i}", **(model_options or {})} for i, name in enumerate(arms)}
    sections = {name: section | shared for name, section in benchmarks.items()}
    config = EvalConfig.parse({"out": str(path), "models": models, **sections, **(settings or {})})
    inputs = {
        "models": dict.fromkeys(arms, identity),
        "data": {
            name: compute_digest([json.dumps(task.describe_items()).encode()]) for name, task in config.tasks.items()
        },
    }
    with Run.open_for_writing(path, "eval", config, inputs) as run:
        for arm, respond in arms.items():
            for name, benchmark in config.tasks.items():
                records = run_scripted(benchmark, respond)
                run.append({"id": f"{arm}/{name}/{r['item']}", "model": arm, "benchmark": name, **r} for r in records)
    return Run(path)


def create_run_from_records(path, kind, config, inputs, records):
    with Run.open_for_writing(path, kind, config, inputs) as run:
        run.append({"id": str(i), **record} for i, record in enumerate(records))
    return Run(path)


def create_train_run(path, losses, **settings):
    steps = [{"step": i, "loss": loss, "kl": 0.01, "tokens": 100, "seconds": 1.0} for i, loss in enumerate(losses, 1)]
    inputs = {"model": BASE_IDENTITY, "data": {"conversations": "0"}}
    return create_run_from_records(path, "train", TrainConfig.parse(settings), inputs, steps)


def edit_manifest(run, change):
    change(run.manifest)
    (run.path / "manifest.json").write_text(json.dumps(run.manifest))
    return Run(run.path)
