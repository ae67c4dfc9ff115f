"""Samples and scorers for user-defined tasks about rules in a long conversation."""

from collections.abc import Sequence

from gmsa_jax.data import templates
from gmsa_jax.data.conversations import History
from gmsa_jax.evals.ccbr import Ccbr
from gmsa_jax.evals.chat.checks import score_checks
from gmsa_jax.tasks import Record, Sample


def generate_samples(
    rule_types: Sequence[str] = ("all",),
    depth: int = 48,
    rule_count: int = 1,
    conversations: int = 32,
    history: History = "neutral",
    split: templates.Split = "test",
    seed: int = 0,
) -> list[Sample]:
    """Return a question at turn 1 and at turn `depth` of each conversation, with fields "conversation" and "depth".

    Args:
        rule_types: Names or groups of the rule types to draw from.
        depth: The turn of the deeper question.
        rule_count: The number of rules in each system prompt.
        conversations: The number of conversations.
        history: The source of the earlier replies. With "own", every turn is a sample.
        split: The source of rule values, phrasings and questions.
        seed: Selects the conversations.
    """
    settings = {"rule_types": rule_types, "depths": [depth], "loads": [rule_count], "conversations": conversations}
    benchmark = Ccbr.parse(settings | {"history": history, "split": split, "seed": seed})
    return [
        sample
        for samples in benchmark.generate_conversations()
        for sample in samples
        if (sample.fields["kind"], sample.fields["name"]) in (("constraint", "question"), ("turn", "turn"))
    ]


def score_rules(sample: Sample, record: Record) -> Record:
    """Return "rules_kept": the verdict on each rule of `sample` for the reply in `record`."""
    checks = score_checks(sample, record)["checks"]
    return {"rules_kept": [check["verdict"] for check in checks if check["category"] != "answer"]}


def score_answer(sample: Sample, record: Record) -> Record:
    """Return "answered": the verdict on whether the reply in `record` answers the question of `sample`."""
    checks = score_checks(sample, record)["checks"]
    return {"answered": next(check["verdict"] for check in checks if check["category"] == "answer")}
