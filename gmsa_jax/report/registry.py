"""Renderers for the tasks whose reports need more than their declared metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gmsa_jax.core.registry import Registry
from gmsa_jax.report.blocks import Section
from gmsa_jax.tasks import MetricSpec, Record


@dataclass(frozen=True)
class TaskResult:
    """A renderer's input.

    Args:
        name: The task's name.
        config: The task's config section.
        metrics: The task's entry in metrics.json.
        records: The records of all models.
        specs: The task's declared metrics.
        description: The task's summary of its method.
    """

    name: str
    config: Mapping[str, Any]
    metrics: Mapping[str, Any]
    records: Sequence[Record]
    specs: Sequence[MetricSpec] = ()
    description: str = ""


class TaskReport(NamedTuple):
    """A renderer's output: sentences for the top of the report, and the task's sections."""

    findings: list[str]
    sections: list[Section]


type Renderer = Callable[[TaskResult], TaskReport]

RENDERERS = Registry[Renderer]("renderer", "gmsa_jax.renderers")


def register_renderer(task_name: str) -> Callable[[Renderer], Renderer]:
    """Return a decorator that makes a function the renderer of the task `task_name`, in place of `render_metrics`."""
    return lambda renderer: RENDERERS.register(task_name, renderer)
