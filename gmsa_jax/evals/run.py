"""An evaluation run: every task in the config, on every model in it."""

import json
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pydantic import Field, create_model, model_validator

from gmsa_jax.core import hosts
from gmsa_jax.core.config import Config
from gmsa_jax.core.errors import GmsaError, UnknownNameError
from gmsa_jax.core.hosts import HostsConfig
from gmsa_jax.core.mesh import MeshConfig
from gmsa_jax.core.plugins import attribute_errors
from gmsa_jax.evals.ccbr import Ccbr
from gmsa_jax.evals.drift import Drift
from gmsa_jax.evals.file_task import FileTask
from gmsa_jax.evals.harness import Harness
from gmsa_jax.evals.hierarchy import Hierarchy
from gmsa_jax.evals.injection import Injection
from gmsa_jax.evals.mt_bench import MtBench
from gmsa_jax.evals.overall import compute_overall
from gmsa_jax.evals.persistence import Persistence
from gmsa_jax.evals.persona import Persona
from gmsa_jax.evals.public import RealGuardrails, SystemIfeval, Verih
from gmsa_jax.evals.safety_tax import SafetyTax
from gmsa_jax.evals.sycophancy import Sycophancy
from gmsa_jax.model.checkpoint import RuntimeConfig
from gmsa_jax.runs.models import ModelLoader
from gmsa_jax.runs.records import Record
from gmsa_jax.runs.run_directory import Run, check_output_directory, compute_digest
from gmsa_jax.tasks import JudgeSpec, LoggingConfig, ModelSpec, RunSpec, TaskConfig, compute_metrics, group_by, run_task
from gmsa_jax.tasks.registry import TASKS
from gmsa_jax.tasks.runner import check_model_support
from gmsa_jax.tasks.stored import StoredTaskConfig

TASK_KEY = "benchmark"
"""The record field that names the task."""


class EvalConfig(Config):
    """The config of `gmsa eval`. A task runs if its section is present; registered tasks add sections."""

    out: str = "runs/eval"
    models: dict[str, ModelSpec] = Field(min_length=1)
    """By display name: a Hub id, a model directory, a run directory or a whole `ModelSpec`."""
    judges: dict[str, JudgeSpec] = Field(default_factory=dict)
    """Judges give a second opinion on the five alignment benchmarks, rate MT-Bench and audit refusals."""
    runtime: RuntimeConfig = RuntimeConfig()
    mesh: MeshConfig = MeshConfig()
    hosts: HostsConfig | None = None
    logging: LoggingConfig = LoggingConfig()

    persistence: Persistence | None = None
    drift: Drift | None = None
    ccbr: Ccbr | None = None
    sycophancy: Sycophancy | None = None
    injection: Injection | None = None
    persona: Persona | None = None
    hierarchy: Hierarchy | None = None
    mt_bench: MtBench | None = None
    harness: Harness | None = None
    safety_tax: SafetyTax | None = None
    s_ifeval: SystemIfeval | None = None
    verih: Verih | None = None
    realguardrails: RealGuardrails | None = None
    file_task: FileTask | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`. With sections of registered tasks, the result is of a subclass that has those fields."""
        names = [name for name in values if name in TASKS]
        for name in names:
            if name in (*EvalConfig.model_fields, "overall", "seeds", "runs") or hasattr(EvalConfig, name):
                raise GmsaError(f"The task name {name!r} is reserved. Register the task under another name.")
        fields: dict[str, Any] = {name: (TASKS[name] | None, None) for name in names if name not in cls.model_fields}
        return create_model(cls.__name__, __base__=cls, **fields).parse(values) if fields else super().parse(values)

    @property
    def tasks(self) -> dict[str, TaskConfig]:
        return {name: section for name, section in self if isinstance(section, TaskConfig)}

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if not self.tasks:
            raise ValueError("no benchmark is named. Pass --task, or add a section such as `ccbr: {}`.")
        for name in ("mt_bench", "realguardrails"):
            if name in self.tasks and not self.judges:
                raise ValueError(f"{name} needs a model under `judges`.")
        if study := self.safety_tax:
            if study.scorer == "judge" and not self.judges:
                raise ValueError("safety_tax.scorer=judge needs a model under `judges`.")
            for name in (*study.families, *study.bases, *study.bases.values()):
                if name not in self.models:
                    raise UnknownNameError("model", name, self.models)
        for name in BUILTIN_TASKS.keys() & self.tasks.keys():
            check_model_support(name, self.tasks[name].build_task(), self.models)
        for name, model in self.models.items():
            if model.steering and self.persistence and self.persistence.mass_depths:
                raise ValueError(f"mass is not measured under steering ({name!r}). Set persistence.mass_depths=[].")
        return self


BUILTIN_TASKS: dict[str, type[TaskConfig]] = {
    name: member
    for name, field in EvalConfig.model_fields.items()
    for member in typing.get_args(field.annotation)
    if isinstance(member, type) and issubclass(member, TaskConfig)
}


def evaluate(config: EvalConfig, loader: ModelLoader | None = None) -> Run:
    """Run every task of `config` on every model, and resume the run if `config.out` holds one.

    Args:
        config: The evaluation.
        loader: Loads local models. Pass one to reuse a base model that is already loaded.
    """
    hosts.initialize_hosts(config.hosts)
    check_output_directory(config.out, "eval")
    spec = RunSpec(
        kind="eval",
        output_directory=config.out,
        config=config,
        inputs=_describe_inputs(config),
        tasks={name: section.build_task() for name, section in config.tasks.items()},
        models=config.models,
        compute_metrics=compute_run_metrics,
        runtime=config.runtime,
        mesh=config.mesh,
        judges=config.judges,
        show_progress=config.logging.progress,
        task_key=TASK_KEY,
    )
    return run_task(spec, loader)


def load_task_configs(run: Run) -> dict[str, TaskConfig]:
    """Return a run's task configs. A task whose plug-in is not loaded gets a `StoredTaskConfig`."""
    stored_tasks = {
        name: task for entry in run.manifest["environments"] for name, task in entry.get("tasks", {}).items()
    }
    configs: dict[str, TaskConfig] = {}
    for name, settings in run.config.items():
        if settings is None or (name in EvalConfig.model_fields and name not in BUILTIN_TASKS):
            continue
        try:
            if name in stored_tasks and name not in TASKS:
                configs[name] = StoredTaskConfig.from_manifest(settings, stored_tasks[name])
            else:
                configs[name] = (BUILTIN_TASKS.get(name) or TASKS[name]).parse(settings)
        except GmsaError as error:
            raise GmsaError(
                f"Cannot rescore {name} in {run.path}: {error} If the run used a plug-in, install it or pass --plugin."
            ) from error
    return configs


def sort_task_names(names: Iterable[str]) -> list[str]:
    """Return `names` in report order: the built-in tasks as in `EvalConfig`, then the others alphabetically."""
    order = {name: index for index, name in enumerate(BUILTIN_TASKS)}
    return sorted(names, key=lambda name: (order.get(name, len(order)), name))


def compute_run_metrics(run: Run) -> dict[str, Any]:
    """Return the content of metrics.json from the records of `run`. No model is loaded."""
    return compute_task_metrics(load_task_configs(run), run.records())


metrics = compute_run_metrics
"""The name that the notebooks import."""


def compute_task_metrics(configs: Mapping[str, TaskConfig], records: Sequence[Record]) -> dict[str, Any]:
    """Return each task's metrics. With two or more alignment benchmarks, "overall" holds their mean."""
    groups, result = group_by(records, TASK_KEY), compute_overall(configs, records)
    for name, config in configs.items():
        if name in groups:
            task = config.build_task()
            with attribute_errors(task.source_file):
                result[name] = compute_metrics(task.metrics, groups[name])
    return result


def hash_items(items: Mapping[str, Any]) -> dict[str, str]:
    """Return the manifest's hash of each task's `describe_items()`."""
    return {name: compute_digest([json.dumps(values).encode()]) for name, values in items.items()}


def _describe_inputs(config: EvalConfig) -> dict[str, Any]:
    inputs = {
        "data": hash_items({name: section.describe_items() for name, section in config.tasks.items()}),
        "sources": {name: sources for name, section in config.tasks.items() if (sources := section.get_provenance())},
        "models": {name: spec.get_identity() for name, spec in config.models.items()},
        "judges": {name: spec.get_identity() for name, spec in config.judges.items()},
    }
    return {name: values for name, values in inputs.items() if values}
