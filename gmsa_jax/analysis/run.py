"""The config of `gmsa analyze`, which runs every experiment in it on every model in it."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, Self

from pydantic import model_validator

from gmsa_jax import tasks
from gmsa_jax.analysis.experiments.base import Experiment
from gmsa_jax.analysis.experiments.dilution import Dilution
from gmsa_jax.analysis.experiments.enforcement import Enforcement
from gmsa_jax.analysis.experiments.formats import Formats
from gmsa_jax.analysis.experiments.injection import Injection
from gmsa_jax.analysis.experiments.joint import Joint
from gmsa_jax.analysis.experiments.length import Length
from gmsa_jax.analysis.experiments.patching import Patching
from gmsa_jax.analysis.experiments.probe import Probe
from gmsa_jax.analysis.experiments.surgery import Surgery
from gmsa_jax.core.config import Config
from gmsa_jax.core.mesh import MeshConfig
from gmsa_jax.model.checkpoint import RuntimeConfig
from gmsa_jax.runs.models import ModelLoader, identify_model
from gmsa_jax.runs.run_directory import Run, check_output_directory, compute_digest

TASK_KEY = "experiment"


class AnalysisConfig(Config):
    """An experiment runs if its section is present."""

    out: str = "runs/analysis"
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id, a model directory or a run directory."""
    compare: tuple[str, ...] = ()
    """More models, which get the same conversations."""
    runtime: RuntimeConfig = RuntimeConfig()
    mesh: MeshConfig = MeshConfig()
    logging: tasks.LoggingConfig = tasks.LoggingConfig()

    dilution: Dilution | None = None
    formats: Formats | None = None
    length: Length | None = None
    probe: Probe | None = None
    injection: Injection | None = None
    surgery: Surgery | None = None
    patching: Patching | None = None
    enforcement: Enforcement | None = None
    joint: Joint | None = None

    @property
    def experiments(self) -> dict[str, Experiment]:
        return {name: section for name, section in self if isinstance(section, Experiment)}

    @property
    def models(self) -> dict[str, str]:
        """The models by their last path component, or by their full names if those components are not unique."""
        sources = dict.fromkeys((self.model, *self.compare))
        by_basename = {PurePath(source).name or source: source for source in sources}
        return by_basename if len(by_basename) == len(sources) else {source: source for source in sources}

    @model_validator(mode="after")
    def _check_has_experiment(self) -> Self:
        if not self.experiments:
            raise ValueError("no experiment is named. Add a section such as `dilution: {}`.")
        return self


def analyze(config: AnalysisConfig, loader: ModelLoader | None = None) -> Run:
    """Run the experiments, or resume them.

    Args:
        config: The experiments, the models and the run directory.
        loader: Loads the models. Pass one to reuse a base model that is already loaded.
    """
    check_output_directory(config.out, "analyze")
    inputs = {
        "models": {name: identify_model(source) for name, source in config.models.items()},
        "data": {
            name: compute_digest(str(sample.messages).encode() for sample in experiment.generate_samples())
            for name, experiment in config.experiments.items()
        },
    }
    spec = tasks.RunSpec(
        kind="analyze",
        output_directory=config.out,
        config=config,
        inputs=inputs,
        tasks={name: experiment.build_task() for name, experiment in config.experiments.items()},
        models={name: tasks.ModelSpec(model=source) for name, source in config.models.items()},
        compute_metrics=compute_run_metrics,
        runtime=config.runtime,
        mesh=config.mesh,
        show_progress=config.logging.progress,
        task_key=TASK_KEY,
    )
    return tasks.run_task(spec, loader)


def load_task_configs(run: Run) -> dict[str, Experiment]:
    return AnalysisConfig.parse(run.config).experiments


def compute_task_metrics(configs: Mapping[str, tasks.TaskConfig], records: Iterable[tasks.Record]) -> dict[str, Any]:
    """Return the metrics of `records` by experiment and model."""
    groups = tasks.group_by(records, TASK_KEY)
    return {name: tasks.compute_metrics(configs[name].build_task().metrics, group) for name, group in groups.items()}


def compute_run_metrics(run: Run) -> dict[str, Any]:
    return compute_task_metrics(load_task_configs(run), run.records())
