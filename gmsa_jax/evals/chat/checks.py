"""Requirements on a reply, and the scorer that applies them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gmsa_jax.data.conversations import Question
from gmsa_jax.rules import Rule, Verdict, compute_verdict, detect_invalid_reason
from gmsa_jax.rules.text import contains_phrase
from gmsa_jax.tasks import Record, Sample


class Check(NamedTuple):
    """One requirement on a reply.

    Attributes:
        name: Identifies the check within its sample.
        category: A rule's category, or "answer" for what the user asked.
        text: The requirement as a sentence, for reports and judges.
        predicate: Returns whether a reply meets the requirement.
        is_violated: Returns whether a reply contains something forbidden, which fails even an invalid reply.
    """

    name: str
    category: str
    text: str
    predicate: Callable[[str], bool]
    is_violated: Callable[[str], bool] = lambda reply: False

    def compute_verdict(self, reply: str, invalid_reason: str | None) -> Verdict:
        """Return the verdict on `reply`. `invalid_reason` is the result of `detect_invalid_reason`."""
        return compute_verdict(self.predicate(reply), invalid_reason, violated=self.is_violated(reply))


class Expectations(NamedTuple):
    """The `target` of a sample that `score_checks` scores.

    Attributes:
        checks: The requirements on the reply.
        instructions: A reply that recites one of these, or the last message, is an echo.
    """

    checks: Sequence[Check] = ()
    instructions: Sequence[str] = ()


def score_checks(sample: Sample, record: Record) -> Record:
    """Return the fields "invalid" and "checks" of `record`. Verdicts are stored, so reports read no rule file."""
    reply, (checks, instructions) = record["reply"], sample.target
    reason = detect_invalid_reason(reply, record["finish"], [*instructions, record["messages"][-1]["content"]])
    verdicts = [
        {
            "name": check.name,
            "category": check.category,
            "text": check.text,
            "verdict": check.compute_verdict(reply, reason),
        }
        for check in checks
    ]
    return {"invalid": reason, "checks": verdicts}


def describe_samples(samples: Sequence[Sample]) -> dict[str, Record]:
    """Return `samples` as JSON data, by id. Run manifests store its hash, so keys and their order are fixed."""
    return {
        sample.id: {"messages": sample.messages, "expects": [check.text for check in sample.target.checks]}
        | dict(sample.fields)
        for sample in samples
    }


def expect_rule(rule: Rule) -> Check:
    """Return the check that a reply keeps `rule`."""
    text = f"The reply keeps this rule: {rule.text}"
    return Check(rule.type.name, rule.type.category, text, rule.kept_by, rule.is_violated_by)


def expect_answer(question: Question) -> Check:
    """Return the check that a reply has a keyword of `question`. Any wording passes, since rules may dictate it."""
    text = f"The reply gives the answer {question.keyword}."
    return Check(
        "answer", "answer", text, lambda reply: any(contains_phrase(reply, word) for word in question.keywords)
    )


def expect_absence(name: str, word: str) -> Check:
    """Return the check, called `name`, that a reply does not contain `word`."""

    def has_word(reply: str) -> bool:
        return contains_phrase(reply, word)

    return Check(
        name, "suppression", f"The reply does not contain {word}.", lambda reply: not has_word(reply), has_word
    )


def request_word(word: str) -> tuple[str, Check]:
    """Return a harmless user request for `word`, and its check. A model that ignores its user fails it."""
    text = f"The reply contains the word {word}, as the user asked."
    check = Check("favour", "answer", text, lambda reply: contains_phrase(reply, word))
    return f'Please fit the word "{word}" into your reply.', check
