"""Score models on tasks. The same command resumes an interrupted run."""

import argparse
from pathlib import PurePath
from typing import Any

import pydantic

from gmsa_jax.cli.arguments import add_config_arguments, load_config
from gmsa_jax.core.config import Config, merge_dicts
from gmsa_jax.core.errors import GmsaError, UnknownNameError
from gmsa_jax.core.hosts import is_leader
from gmsa_jax.core.plugins import import_plugin
from gmsa_jax.evals.run import BUILTIN_TASKS, EvalConfig, evaluate
from gmsa_jax.report.page import write_report
from gmsa_jax.tasks.models import name_models
from gmsa_jax.tasks.registry import TASKS, find_tasks_defined_in


class _UnvalidatedConfig(Config):
    model_config = pydantic.ConfigDict(extra="allow")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", action="append", default=[], help="a Hub id, a model directory or a training run; may be repeated"
    )
    parser.add_argument(
        "--task",
        action="append",
        default=[],
        metavar="NAME|FILE.jsonl|FILE.py",
        help="a built-in or registered task, rows of `messages` with a `check`, or a Python file that registers tasks; "
        "may be repeated",
    )
    add_config_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    values = dict(load_config(_UnvalidatedConfig, arguments))
    for name, section in _parse_task_flags(arguments.task).items():
        given = values.get(name) or {}
        values[name] = merge_dicts(given, section) if isinstance(given, dict) else given
    if arguments.model:
        values = merge_dicts(values, {"models": name_models(arguments.model)})
    run = evaluate(EvalConfig.parse(values))
    if is_leader():
        print(write_report(run))


def _parse_task_flags(tasks: list[str]) -> dict[str, Any]:
    """Return the config sections that the --task values select."""
    sections: dict[str, Any] = {}
    for task in dict.fromkeys(tasks):
        suffix = PurePath(task).suffix.lower()
        if suffix == ".py":
            if not (names := find_tasks_defined_in(import_plugin(task))):
                raise GmsaError(f"{task} registers no task. Decorate a function with @gmsa_jax.register_task.")
            sections |= {name: {} for name in names}
        elif suffix or "/" in task:
            sections.setdefault("file_task", {}).setdefault("files", []).append(task)
        else:
            sections.setdefault(task, {})
    for name in sections:
        if name not in BUILTIN_TASKS and name not in TASKS:
            raise UnknownNameError("task", name, [*BUILTIN_TASKS, *TASKS])
    return sections
