"""Whether a run is finished, unfinished or damaged."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from gmsa_jax.runs import checkpoints
from gmsa_jax.runs.records import Record

RESUME_ADVICE = "Run the same command again to resume it."


class RunStatus(NamedTuple):
    state: Literal["finished", "unfinished", "damaged"]
    message: str = ""
    """Complete sentences that name the run and the problem. Empty for a finished run."""


def get_training_status(run_directory: Path, total_steps: int, records: Sequence[Record]) -> RunStatus:
    """A training run is finished if it has an intact checkpoint of its last step, and a record of every step."""
    step = max(checkpoints.list_steps(run_directory), default=0)
    if step and (damage := checkpoints.find_damage(checkpoints.get_checkpoint_path(run_directory, step))):
        return RunStatus("damaged", f"{damage} {RESUME_ADVICE}")
    if missing := describe_missing_steps(run_directory, step, records):
        return RunStatus("damaged", missing)
    if step < total_steps:
        progress = f"its last checkpoint is step {step} of" if step else "it has no checkpoint of its steps 1 to"
        return RunStatus("unfinished", f"{run_directory} is unfinished: {progress} {total_steps}. {RESUME_ADVICE}")
    return RunStatus("finished")


def describe_missing_steps(run_directory: Path, step: int, records: Sequence[Record]) -> str | None:
    """Return a message if any of the steps 1 to `step` has no record."""
    missing_count = len(set(range(1, step + 1)) - {record.get("step") for record in records})
    if not missing_count:
        return None
    return f"{run_directory} is damaged: the records of {missing_count} of its first {step} steps are missing."
