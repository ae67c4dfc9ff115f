"""The types that define a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gmsa_jax.clients import ModelClient
from gmsa_jax.core.config import Config
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.plugins import attribute_errors
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.runs.records import Record
from gmsa_jax.tasks.judges import JudgePanel
from gmsa_jax.tasks.metrics import MetricSpec
from gmsa_jax.tasks.models import LoadedModel


@dataclass(frozen=True)
class Sample:
    """One item of a dataset.

    Args:
        id: Unique in the task. It is stored as the record's "item".
        messages: The chat. `{"role": "assistant", "reply_to": id}` stands for the model's reply to an earlier sample.
        fields: JSON values that are copied into the record, for metrics to group and cluster by.
        target: Any object that the solver or the scorers need, such as the expected answer. It is not stored.
    """

    id: str
    messages: Sequence[Mapping[str, Any]] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)
    target: Any = None


@dataclass(frozen=True)
class SolverContext:
    """A solver's access to the run. The model and the judges are loaded on first use.

    Args:
        samples: All samples of the task, including the completed ones.
        records: The model's records for the task, by item. The runner adds each batch that the solver yields.
        run_directory: The run's directory, for messages. Only the runner writes to it.
        get_model: Returns the loaded model.
        get_judges: Returns the loaded judges, or None if the run has none.
        set_total: Sets the task's record count in the progress bar, where it differs from `len(samples)`.
    """

    samples: Sequence[Sample]
    records: Mapping[str, Record]
    run_directory: Path
    get_model: Callable[[], LoadedModel]
    get_judges: Callable[[], JudgePanel | None] = lambda: None
    set_total: Callable[[int], None] = lambda total: None

    @property
    def model(self) -> LoadedModel:
        return self.get_model()

    @property
    def judges(self) -> JudgePanel | None:
        return self.get_judges()

    @property
    def lm(self) -> LanguageModel:
        """The local model."""
        if (lm := self.model.lm) is None:
            raise GmsaError("This task's solver needs a local model, and the run has an API model.")
        return lm

    def create_client(self, batch_size: int = 16) -> ModelClient:
        """Return a client of the model. A local client decodes `batch_size` chats at a time."""
        return self.model.create_client(batch_size)


type Solver = Callable[[Sequence[Sample], SolverContext], Iterable[Sequence[Record]]]
"""Takes the pending samples and yields batches of records, each with its sample's id as "item"."""

type Scorer = Callable[[Sample, Record], Any]
"""Returns a bool, a number, a verdict or None, stored under the scorer's name without `score_`, or a dict of fields."""


@dataclass(frozen=True)
class Task:
    """A dataset, the solver that runs a model on it, and the scorers and metrics of the results.

    Args:
        dataset: The samples, or a function that returns them. A function is not called by `gmsa report`.
        solver: Produces a record for each sample, such as `generate_reply()`.
        scorers: Functions of a sample and its record. Their results are stored in the record.
        metrics: Aggregates of the records, such as `Rate("correct")`.
        description: A summary of the method, for the report.
        judge: Adds judges' verdicts to a batch of scored records, in place. Called only if the run has judges.
        is_complete: Whether the records, by item, finish the task. By default every sample needs a record.
        requires_local_model: Refuse an API model, a cache policy or a wrapper before the run starts.
        source_file: The file that defines a task from outside the package. `register_task` sets it.
    """

    dataset: Iterable[Sample] | Callable[[], Iterable[Sample]]
    solver: Solver
    scorers: Sequence[Scorer] = ()
    metrics: Sequence[MetricSpec] = ()
    description: str = ""
    judge: Callable[[JudgePanel, Sequence[Record]], None] | None = None
    is_complete: Callable[[Mapping[str, Record]], bool] | None = None
    requires_local_model: bool = False
    source_file: str | None = None

    def load_samples(self) -> list[Sample]:
        """Return the dataset, after checking that it holds samples with unique string ids."""
        samples: dict[str, Sample] = {}
        with attribute_errors(self.source_file):
            dataset = list(self.dataset() if callable(self.dataset) else self.dataset)
        for sample in dataset:
            if not isinstance(sample, Sample) or not isinstance(sample.id, str):
                raise GmsaError(f"A dataset must hold Sample objects with string ids, but got {sample!r:.100}.")
            if sample.id in samples:
                raise GmsaError(f"Two samples have the id {sample.id!r}.")
            samples[sample.id] = sample
        return list(samples.values())


class TaskConfig(Config, ABC):
    """A config section that defines a task."""

    @abstractmethod
    def build_task(self) -> Task:
        """Return the task. Reports call this too, so it must not read data files: pass a function as the dataset."""

    def describe_items(self) -> Any:
        """Return the JSON data whose hash identifies the dataset in the run manifest."""
        samples = self.build_task().load_samples()
        return {sample.id: {"messages": sample.messages, **sample.fields} for sample in samples}

    def get_provenance(self) -> dict[str, Any]:
        """Return the dataset's sources, such as files and their hashes, for the run manifest."""
        return {}

    def merge_model_settings(self, configs: Sequence[tuple[Self, Mapping[str, str]]]) -> Self:
        """Return this config with the per-model settings of all `configs`, each with new names for its models."""
        return self
