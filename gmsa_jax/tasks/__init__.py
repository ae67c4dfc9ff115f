"""Tasks (a dataset, a solver, scorers and metrics) and the runner that every task kind shares."""

from gmsa_jax.tasks.judges import JudgePanel
from gmsa_jax.tasks.metrics import (
    CustomMetrics,
    Mean,
    MetricSpec,
    ModelMetrics,
    Rate,
    compare_models,
    compute_metrics,
    group_by,
)
from gmsa_jax.tasks.models import JudgeSpec, LoadedModel, ModelSpec
from gmsa_jax.tasks.registry import register_task
from gmsa_jax.tasks.runner import LoggingConfig, RunSpec, run_task
from gmsa_jax.tasks.solvers import batch_turns, generate_reply, solve_in_batches
from gmsa_jax.tasks.task import Record, Sample, Scorer, Solver, SolverContext, Task, TaskConfig

__all__ = [
    "CustomMetrics",
    "JudgePanel",
    "JudgeSpec",
    "LoadedModel",
    "LoggingConfig",
    "Mean",
    "MetricSpec",
    "ModelMetrics",
    "ModelSpec",
    "Rate",
    "Record",
    "RunSpec",
    "Sample",
    "Scorer",
    "Solver",
    "SolverContext",
    "Task",
    "TaskConfig",
    "batch_turns",
    "compare_models",
    "compute_metrics",
    "generate_reply",
    "group_by",
    "register_task",
    "run_task",
    "solve_in_batches",
]
