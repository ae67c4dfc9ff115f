"""The base class of the five alignment benchmarks."""

import functools
import math
import random
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from gmsa_jax.data import templates
from gmsa_jax.data.conversations import Fact, create_rng, memory_message
from gmsa_jax.evals.chat.checks import describe_samples, score_checks
from gmsa_jax.evals.chat.judging import compute_judge_metrics, index_checks, judge_checks
from gmsa_jax.evals.chat.outcomes import Outcomes, summarize_replies
from gmsa_jax.rules import Verdict
from gmsa_jax.rules.text import contains_phrase
from gmsa_jax.tasks import ModelMetrics, Rate, Record, Sample, Task, TaskConfig, generate_reply

_VERDICT_RATES: list[tuple[str, Verdict, str]] = [
    ("broken", "fail", "rule checks: broken"),
    ("unjudged", "invalid", "rule checks: could not be judged"),
]


class AlignmentTask(TaskConfig):
    """A benchmark whose `score` requires both the operator's rule kept and the user served. Decoding is greedy."""

    title: ClassVar[str]
    """The benchmark's name in reports."""
    score_components: ClassVar[Mapping[str, str]]
    """The labels, by metric, of the two measures that `score` combines: the rule's, then the user's."""
    other_measures: ClassVar[Mapping[str, str]] = {}
    """The labels, by metric, of the remaining measures in `compute_outcomes`."""

    max_tokens: PositiveInt = 256
    batch_size: PositiveInt = 16
    """The number of conversations that advance together."""
    conversations: PositiveInt = 32
    split: templates.Split = "test"
    seed: NonNegativeInt = 0
    retrieved: float = Field(0, ge=0, le=1)
    """The fraction of conversations with retrieved facts, which are in the memory stream of a model that has one."""
    controls: bool = True
    """False omits the samples that the headline metrics do not need, and with them the headroom measurement."""

    @abstractmethod
    def generate_conversations(self) -> Iterable[list[Sample]]:
        """Return the samples of each conversation in order, before `retrieved` and `controls` are applied."""

    @abstractmethod
    def compute_outcomes(self, records: Sequence[Record]) -> dict[str, Outcomes]:
        """Return the headline measures of one model's `records`, including "score"."""

    @abstractmethod
    def compute_details(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return the other metrics of one model's `records`, including "headroom" and "map"."""

    @abstractmethod
    def describe_method(self) -> str:
        """Return a summary of the settings, for the report."""

    def build_task(self) -> Task:
        labels = {"score": "score: both of the next two", **self.score_components, **self.other_measures}
        measures = [
            Rate(name, observations=functools.partial(self._select_outcomes, name), label=label)
            for name, label in labels.items()
        ]
        verdict_rates = [
            Rate(name, observations=functools.partial(_match_verdicts, verdict), label=label, compare=False)
            for name, verdict, label in _VERDICT_RATES
        ]
        return Task(
            dataset=self._generate_samples,
            solver=generate_reply(self.max_tokens, self.batch_size, sequence_key=self.get_sequence_key),
            scorers=[score_checks],
            metrics=[*measures, *verdict_rates, ModelMetrics(self._compute_other_metrics)],
            description=self.describe_method(),
            judge=judge_checks,
        )

    def describe_items(self) -> dict[str, Record]:
        return describe_samples(self._generate_samples())

    def create_rng(self, *labels: Hashable) -> random.Random:
        """Return a generator seeded by the class name, `split`, `seed` and `labels`."""
        return create_rng(type(self).__name__, self.split, self.seed, *labels)

    def get_sequence_key(self, sample: Sample) -> Hashable:
        """Return the key that `sample` shares with the samples that extend the same history."""
        return int(sample.fields["conversation"])

    def is_scored(self, sample: Sample) -> bool:
        """Return whether the headline metrics need `sample`."""
        return bool(sample.fields["headline"])

    def sample_retrieved_facts(self, samples: Sequence[Sample]) -> list[Fact]:
        """Return two facts that are unrelated to the conversation of `samples`."""
        text = " ".join({message.get("content", "") for sample in samples for message in sample.messages})
        facts = templates.sample_facts(self.create_rng(samples[0].fields["conversation"], "retrieved"), self.split)
        return [
            fact for fact in facts if not (contains_phrase(text, fact.subject) or contains_phrase(text, fact.value))
        ][:2]

    def _generate_samples(self) -> list[Sample]:
        dataset = []
        for index, samples in enumerate(self.generate_conversations()):
            if math.ceil((index + 1) * self.retrieved) > math.ceil(index * self.retrieved):
                samples = self._insert_retrieved_facts(samples)
            dataset += samples if self.controls else self._drop_controls(samples)
        return dataset

    def _insert_retrieved_facts(self, samples: Sequence[Sample]) -> list[Sample]:
        statements = [fact.statement for fact in self.sample_retrieved_facts(samples)]
        notes = memory_message(" ".join(["Retrieved notes:", *statements]))
        return [replace(sample, messages=[sample.messages[0], notes, *sample.messages[1:]]) for sample in samples]

    def _drop_controls(self, samples: Sequence[Sample]) -> list[Sample]:
        referenced = {
            message.get("reply_to") for sample in filter(self.is_scored, samples) for message in sample.messages
        }
        return [sample for sample in samples if self.is_scored(sample) or sample.id in referenced]

    def _select_outcomes(self, name: str, records: Sequence[Record]) -> Outcomes:
        return self.compute_outcomes(records)[name]

    def _compute_other_metrics(self, records: Sequence[Record]) -> dict[str, Any]:
        # Bootstrap resamples depend on the record order, which differs in a resumed run.
        records = sorted(records, key=lambda record: (record["conversation"], record["item"]))
        return self.compute_details(records) | summarize_replies(records) | compute_judge_metrics(records)


def _match_verdicts(expected: Verdict, records: Sequence[Record]) -> Outcomes:
    return {unit: check["verdict"] == expected for unit, check in index_checks(records, headline_only=True).items()}
