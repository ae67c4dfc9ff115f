"""Merging the records of several runs, to compare their models or to pool replicates."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gmsa_jax.core.config import flatten_dict
from gmsa_jax.runs.records import Record
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.tasks.metrics import group_by
from gmsa_jax.tasks.task import TaskConfig

_SELECTION_KEYS = ("controls", "conversations")
"""Settings that select a subset of the items and change none of them."""


@dataclass(frozen=True, eq=False)
class TaskRun:
    """One task of one run."""

    run: Run
    name: str
    config: TaskConfig
    records: list[Record]

    @property
    def seed(self) -> int | None:
        return getattr(self.config, "seed", None)

    def get_settings(self, exclude: Container[str] = ()) -> dict[str, Any]:
        return {self.name: {key: value for key, value in self.config.to_dict().items() if key not in exclude}}

    def has_same_items(self, other: "TaskRun") -> bool:
        """Whether an id means the same prompt in both, given equal settings. Code and data files can differ."""
        if self._get_input("sources") != other._get_input("sources"):
            return False
        if all(getattr(self.config, key, None) == getattr(other.config, key, None) for key in _SELECTION_KEYS):
            return bool(self._get_input("data") == other._get_input("data"))
        first, second = self._get_prompts(), other._get_prompts()
        return all(first[item] == second[item] for item in first.keys() & second.keys())

    def _get_input(self, key: str) -> Any:
        return self.run.manifest["inputs"].get(key, {}).get(self.name)

    def _get_prompts(self) -> dict[str, list[Any]]:
        """Return each item's messages without the assistant's turns, which can depend on the model."""
        return {r["item"]: [m for m in r.get("messages", ()) if m["role"] != "assistant"] for r in self.records}


def split_runs(configs: Mapping[Run, Mapping[str, TaskConfig]], task_key: str) -> dict[str, list[TaskRun]]:
    """Group the tasks of several runs by name. `task_key` is the record field that names the task."""
    task_runs: dict[str, list[TaskRun]] = {}
    for run, run_configs in configs.items():
        records = group_by(run.records(), task_key)
        for name, config in run_configs.items():
            task_runs.setdefault(name, []).append(TaskRun(run, name, config, records.get(name, [])))
    return task_runs


def merge_task_runs(
    task_runs: Sequence[TaskRun], labels: Mapping[Run, Mapping[str, str]] | None = None, seeds: Sequence[int] = ()
) -> tuple[TaskConfig, list[Record]]:
    """Return one config and one list of records for several runs of a task.

    Args:
        task_runs: The runs. The caller checks that they are compatible.
        labels: New model names, by run and model. By default, equal names in different runs are one model.
        seeds: If given, the task's seeds across all runs. Items and conversations are renamed to differ by seed.
    """
    records = []
    for task_run in task_runs:
        for record in task_run.records:
            record = record | {"model": labels[task_run.run][record["model"]]} if labels else record
            records.append(_add_seed(record, task_run, seeds) if task_run.seed in seeds else record)
    config = max((t.config for t in task_runs), key=lambda config: getattr(config, "conversations", None) or 0)
    return (config.merge_model_settings([(t.config, labels[t.run]) for t in task_runs]) if labels else config), records


def describe_first_difference(settings: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Return "KEY is X in A and Y in B" for the first key that differs among the nested `settings` of A, B, …."""
    flat = {owner: flatten_dict(values) for owner, values in settings.items()}
    for key in dict.fromkeys(key for values in flat.values() for key in values):
        first, *others = (values.get(key) for values in flat.values())
        if any(value != first for value in others):
            return f"{key} is " + " and ".join(f"{values.get(key)!r} in {owner}" for owner, values in flat.items())
    return None


def _add_seed(record: Record, task_run: TaskRun, seeds: Sequence[Any]) -> Record:
    seed, conversation = task_run.seed, record.get("conversation", record["item"])
    count: Any = getattr(task_run.config, "conversations", None)
    is_index = isinstance(count, int) and conversation in range(count)
    return record | {
        "seed": seed,
        "item": f"{seed}/{record['item']}",
        "conversation": seeds.index(seed) * count + conversation if is_index else f"{seed}/{conversation}",
        "origin": f"{conversation} of seed {seed}",
    }
