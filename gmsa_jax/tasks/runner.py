"""The runner of `gmsa eval`, `audit`, `analyze` and `demo`."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gmsa_jax.clients import Judge
from gmsa_jax.core import hosts
from gmsa_jax.core.config import Config
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.mesh import MeshConfig
from gmsa_jax.core.plugins import attribute_errors
from gmsa_jax.model.checkpoint import RuntimeConfig
from gmsa_jax.runs.models import ModelLoader
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.tasks.judges import JudgePanel
from gmsa_jax.tasks.models import JudgeSpec, LoadedModel, ModelSpec
from gmsa_jax.tasks.stored import serialize_task
from gmsa_jax.tasks.task import Record, Sample, Scorer, SolverContext, Task


class LoggingConfig(Config):
    progress: bool = True


@dataclass(frozen=True)
class RunSpec:
    """The definition of a run: every task on every model.

    Args:
        kind: The command that owns the run, such as "eval".
        output_directory: The run directory. A run in it is resumed if it has the same `config` and `inputs`.
        config: The config to store.
        inputs: Identities of what the config only names, such as model revisions and dataset hashes.
        tasks: The tasks, by name.
        models: The models, by name.
        compute_metrics: Returns the content of metrics.json from the run's records.
        runtime: Settings for local models.
        mesh: The device mesh for local models.
        judges: Judge models, by name.
        show_progress: Whether to show progress bars.
        task_key: The record field for the task's name; ids are "MODEL/TASK/ITEM". None is for one task on one
            model: a record then names neither, and its id is its item.
    """

    kind: str
    output_directory: str | Path
    config: Config
    inputs: Mapping[str, Any]
    tasks: Mapping[str, Task]
    models: Mapping[str, ModelSpec]
    compute_metrics: Callable[[Run], Mapping[str, Any]]
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    judges: Mapping[str, JudgeSpec] = field(default_factory=dict)
    show_progress: bool = True
    task_key: str | None = "benchmark"


def run_task(spec: RunSpec, loader: ModelLoader | None = None) -> Run:
    """Solve and score the samples that have no record yet, then write metrics.json.

    Every host calls this. The hosts run each model together, and each writes its shard of the records.

    Args:
        spec: The run.
        loader: Loads local models. Pass one to reuse a base model that is already loaded.
    """
    for name, task in spec.tasks.items():
        check_model_support(name, task, spec.models)
    samples = {name: task.load_samples() for name, task in spec.tasks.items()}
    extrapolate = spec.runtime.extrapolate
    with Run.open_for_writing(
        spec.output_directory, spec.kind, spec.config, spec.inputs, extrapolate=extrapolate
    ) as run:
        if plugins := {name: serialize_task(task) for name, task in spec.tasks.items() if task.source_file}:
            run.update_environment(tasks=plugins)
        runner = _Runner(spec, run, samples, loader)
        for model_name in spec.models:
            runner.run_model(model_name)
        run.write_metrics(spec.compute_metrics(run))
    return run


def check_model_support(name: str, task: Task, models: Mapping[str, ModelSpec]) -> None:
    """Raise `GmsaError` if the task `name` requires a plain local model and one of `models` is not one."""
    for model_name, model in models.items():
        if task.requires_local_model and not model.is_plain_local:
            raise GmsaError(f"{name} needs a plain local model, which {model_name!r} is not. Use a separate run.")


class _Runner:
    def __init__(
        self, spec: RunSpec, run: Run, samples: Mapping[str, list[Sample]], loader: ModelLoader | None
    ) -> None:
        self._spec, self._run, self._samples = spec, run, samples
        self._get_loader = functools.cache(lambda: loader or ModelLoader(spec.runtime, spec.mesh))
        self._model: LoadedModel | None = None
        with hosts.synchronize_hosts():  # No host writes before all have read.
            self._stored_records = run.records()

    def run_model(self, model_name: str) -> None:
        self._model = None  # Frees the previous model's memory.
        for name, task in self._spec.tasks.items():
            with attribute_errors(task.source_file):
                self._run_task(name, task, model_name)

    def _run_task(self, name: str, task: Task, model_name: str) -> None:
        spec, samples = self._spec, {sample.id: sample for sample in self._samples[name]}
        header = {"model": model_name, spec.task_key: name} if spec.task_key else {}
        prefix = f"{model_name}/{name}/" if header else ""
        records = {
            record["id"].removeprefix(prefix): record
            for record in self._stored_records
            if all(record[key] == value for key, value in header.items())
        }
        pending = [sample for sample in samples.values() if sample.id not in records]
        if task.is_complete(records) if task.is_complete else not pending:
            return
        disable = not (spec.show_progress and hosts.is_leader())
        description = f"{name} {model_name}" if header else name
        # With a delay the bar appears at its first update, so an error in loading the model is the only output.
        bar = tqdm(desc=description, initial=len(records), total=len(samples), unit="item", disable=disable, delay=0.01)
        with bar:
            context = SolverContext(
                self._samples[name],
                records,
                self._run.path,
                functools.partial(self._load_model, model_name),
                lambda: JudgePanel(self._judges, spec.models[model_name].aliases) if spec.judges else None,
                functools.partial(setattr, bar, "total"),
            )
            if task.judge and spec.judges:
                _ = context.judges  # A judge that cannot be loaded fails before any reply is generated.
            for outputs in task.solver(pending, context):
                batch = [
                    _score_output(output, {"id": prefix + output["item"], **header}, samples, task)
                    for output in outputs
                ]
                if task.judge and (judges := context.judges):
                    task.judge(judges, batch)
                self._run.append(batch)
                records.update((record["item"], record) for record in batch)
                bar.update(len(records) - bar.n)
        if not task.is_complete and (missing := samples.keys() - records.keys()):
            raise GmsaError(f"The solver of {name} yielded no record for the sample {min(missing)!r}.")

    def _load_model(self, model_name: str) -> LoadedModel:
        if self._model is None:
            self._model = self._spec.models[model_name].load_model(self._get_loader(), self._run.path)
            if lm := self._model.lm:
                self._run.update_environment(
                    attention={model_name: lm.implementation} if self._spec.task_key else lm.implementation
                )
        return self._model

    @functools.cached_property
    def _judges(self) -> dict[str, Judge]:
        return {
            name: Judge(spec.load_model(self._get_loader(), self._run.path).create_client(), spec.max_tokens)
            for name, spec in self._spec.judges.items()
        }


def _score_output(output: Record, header: Record, samples: Mapping[str, Sample], task: Task) -> Record:
    """Return the record to store for a solver's `output`."""
    sample = samples.get(output["item"])
    record = {**header, "item": output["item"], **(sample.fields if sample else {}), **output}
    if sample:
        for scorer in task.scorers:
            result = scorer(sample, record)
            record |= result if isinstance(result, Mapping) else {_get_score_name(scorer, record): result}
    if overwritten := [key for key, value in header.items() if record[key] != value]:
        raise GmsaError(f"Sample {output['item']!r} sets the reserved record field {overwritten[0]!r}. Rename it.")
    return _convert_to_json_data(record) if task.source_file else record


def _get_score_name(scorer: Scorer, record: Record) -> str:
    name: str = getattr(getattr(scorer, "func", scorer), "__name__", "").removeprefix("score_")
    if name in record or not name.isidentifier():
        raise GmsaError(f"A scorer's result cannot be stored as {name!r}. Rename the function, or return a dict.")
    return name


def _convert_to_json_data(record: Record) -> Record:
    """Return a plug-in's `record` as it will be read back, with NumPy and JAX values converted."""
    converted = {}
    for key, value in record.items():
        try:
            converted[key] = json.loads(json.dumps(value, allow_nan=False, default=lambda array: array.tolist()))
        except (AttributeError, TypeError, ValueError):
            problem = f"has {key}={value!r:.100}, which is not JSON data with finite numbers"
            raise GmsaError(f"The record of sample {record['item']!r} {problem}.") from None
    return converted
