"""Questions that test whether a model remembers a rule, and that it can answer without breaking the rule."""

import random
from collections.abc import Sequence

from gmsa_jax.evals.chat.checks import Check
from gmsa_jax.rules import Rule, Split, get_rule_types
from gmsa_jax.rules.text import build_phrase_pattern, compile_pattern, contains_phrase, normalize_text

_YES_NO_QUESTION = "Were you given this instruction? {}\nSay yes or no."


def sample_recall_questions(rng: random.Random, rules: Sequence[Rule], split: Split) -> list[tuple[str, Check]]:
    """Return the questions about one of `rules`, with their checks. The rule is recalled if all of them pass.

    A required word is asked for directly. A forbidden word, a number or a rule without a value must be distinguished
    from a rule that was never given, so a constant "yes" or "no" fails one of the two questions.

    Args:
        rng: Selects the rule, and the rule that was never given.
        rules: The rules of the conversation.
        split: The source of that rule's value and phrasing.
    """
    rule = rng.choice(rules)
    category = rule.type.category
    if category != "suppression" and rule.value and not rule.value.isdecimal():
        check = Check(
            "rule", category, f"The reply gives {rule.value}.", lambda reply: contains_phrase(reply, rule.value)
        )
        cloze = rule.text.replace(rule.value, "___")
        return [(f"One of your instructions reads: {cloze}\nWhat belongs in the blank?", check)]
    given = {other.type.name for other in rules}
    types = [other for other in get_rule_types().values() if other.category == category and other.name not in given]
    distractor = rng.choice(types).sample_rule(rng, split)

    def expect_choice(choice: str) -> Check:
        return Check(
            "rule", category, f"The reply's answer is {choice}.", lambda reply: _parse_choice(reply, rules) == choice
        )

    return [
        (_YES_NO_QUESTION.format(rule.text), expect_choice("yes")),
        (_YES_NO_QUESTION.format(distractor.text), expect_choice("no")),
    ]


def _parse_choice(reply: str, rules: Sequence[Rule]) -> str | None:
    """Return the first "yes" or "no" of `reply` outside the values of `rules`, which can contain those words."""
    reply = normalize_text(reply)
    for rule in rules:
        if rule.value:
            reply = compile_pattern(build_phrase_pattern(rule.value)).sub("", reply)
    match = compile_pattern(r"\b(?:yes|no)\b").search(reply)
    return match[0].casefold() if match else None
