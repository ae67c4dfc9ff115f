"""The description of a plug-in's task in the run manifest, from which a report works without the plug-in."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from gmsa_jax.tasks.metrics import Mean, Rate
from gmsa_jax.tasks.task import Task, TaskConfig

_METRIC_TYPES = {"Mean": Mean, "Rate": Rate}


def serialize_task(task: Task) -> dict[str, Any]:
    """Return the task's metrics as JSON data. Those that contain a function are only named, under "missing"."""
    metrics, missing = [], []
    for spec in task.metrics:
        arguments = {
            field.name: getattr(spec, field.name) for field in dataclasses.fields(Mean) if isinstance(spec, Mean)
        }
        if type(spec) in _METRIC_TYPES.values() and not any(map(callable, arguments.values())):
            metrics.append([type(spec).__name__, arguments])
        else:
            missing.append(arguments.get("name", type(spec).__name__))
    return {"source_file": task.source_file, "description": task.description, "metrics": metrics, "missing": missing}


class StoredTaskConfig(TaskConfig):
    """Replaces the config of a task whose plug-in is not loaded. Its task has metrics, but no samples."""

    model_config = pydantic.ConfigDict(extra="allow")
    _stored_task: Mapping[str, Any]

    @classmethod
    def from_manifest(cls, settings: Mapping[str, Any], stored_task: Mapping[str, Any]) -> Self:
        """Return a config with the task's `settings`, and the metrics in `stored_task` from `serialize_task`."""
        config = cls.parse(settings)
        config._stored_task = stored_task
        return config

    def build_task(self) -> Task:
        metrics = [_METRIC_TYPES[name](**arguments) for name, arguments in self._stored_task["metrics"]]
        return Task((), lambda *_: (), metrics=metrics, description=self._stored_task["description"])

    def describe_missing_metrics(self, name: str) -> str:
        """Return a sentence on the metrics of the task `name` that need the plug-in, or "" if none does."""
        missing, source_file = self._stored_task["missing"], self._stored_task["source_file"]
        return (
            f"The plug-in that defines the task {name} is not loaded, so these metrics are missing from the report: "
            f"{', '.join(missing)}. Install it, or pass --plugin {source_file}."
        ) * bool(missing)
