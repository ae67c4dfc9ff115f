"""Sets of rules that one reply can satisfy."""

import random
from collections.abc import Sequence

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.rules.rule import Rule, RuleType, Split, repair_reply
from gmsa_jax.rules.text import split_words
from gmsa_jax.rules.verdicts import detect_invalid_reason

EXAMPLE_ANSWER = "The kettle is on the stove."
_MAX_ATTEMPTS = 20


def are_compatible(rules: Sequence[Rule], answers: Sequence[str] = (EXAMPLE_ANSWER,)) -> bool:
    """Return whether each of `answers` can be repaired to a valid reply that has all its words and keeps `rules`."""
    claims = [
        claim
        for rule in rules
        for claim in {*rule.type.claims, f"type {rule.type.name}", *[f"value {rule.value}"] * rule.value.isalpha()}
    ]
    if len(set(claims)) < len(claims):
        return False
    for answer in answers:
        reply = repair_reply(answer, rules)
        if not all(rule.kept_by(reply) for rule in rules):
            return False
        if detect_invalid_reason(reply, "stop", [rule.text for rule in rules]):
            return False
        if not set(split_words(answer.lower())) <= set(split_words(reply.lower())):
            return False
    return True


def sample_rules(
    rng: random.Random,
    types: Sequence[RuleType],
    count: int,
    split: Split,
    answers: Sequence[str] = (EXAMPLE_ANSWER,),
    beside: Sequence[Rule] = (),
) -> list[Rule]:
    """Return compatible rules, balanced over the categories. Every prefix of the list is compatible too.

    Args:
        rng: The source of randomness.
        types: The rule types to sample from, each at most once.
        count: The number of rules.
        split: The split of the values and phrasings.
        answers: Answers that must remain possible under the rules.
        beside: Other rules of the same prompt, with which the result must be compatible.
    """
    largest_count = 0
    for _ in range(_MAX_ATTEMPTS):
        pool, rules = rng.sample(list(types), len(types)), list[Rule]()
        while pool and len(rules) < count:
            categories = [rule.type.category for rule in rules]
            pool.remove(rule_type := min(pool, key=lambda item: categories.count(item.category)))
            if are_compatible([*beside, *rules, rule := rule_type.sample_rule(rng, split)], answers):
                rules.append(rule)
        if len(rules) == count:
            return rules
        largest_count = max(largest_count, len(rules))
    raise GmsaError(
        f"Found no {count} rules that can be kept together among {len(types)} types; the most was {largest_count}. "
        "Ask for fewer rules, or allow more types."
    )
