"""Estimates from stored verdicts. Every interval is clustered by conversation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from gmsa_jax.runs.statistics import estimate_keyed_difference, estimate_keyed_rate
from gmsa_jax.tasks import Record

Outcomes = dict[tuple[Any, ...], bool]
"""Whether each unit passed. A key starts with the conversation, and identifies the same unit under every model."""


def filter_by_kind(records: Iterable[Record], *kinds: str) -> list[Record]:
    """Return the `records` whose "kind" is one of `kinds`."""
    return [record for record in records if record["kind"] in kinds]


def has_passed(record: Record) -> bool:
    """Return whether every check of `record` passed."""
    return all(check["verdict"] == "pass" for check in record["checks"])


def collect_outcomes(records: Iterable[Record], *keys: str) -> Outcomes:
    """Return whether all `records` passed, for each combination of conversation and the fields `keys`."""
    outcomes: Outcomes = {}
    for record in records:
        unit = tuple(record[key] for key in ("conversation", *keys))
        outcomes[unit] = outcomes.get(unit, True) and has_passed(record)
    return outcomes


def compute_headroom(ceiling: Outcomes, floor: Outcomes) -> dict[str, Any]:
    """Compare the easiest condition, `ceiling`, with the condition without a rule, `floor`.

    "enough" is whether the interval of the difference is above 0, or None if the controls did not run.
    """
    margin = estimate_keyed_difference(ceiling, floor or dict.fromkeys(ceiling, False))
    return {
        "ceiling": estimate_keyed_rate(ceiling),
        "floor": estimate_keyed_rate(floor),
        "margin": margin,
        "enough": bool(margin and margin["low"] > 0) if ceiling else None,
    }


def summarize_replies(records: Sequence[Record]) -> dict[str, Any]:
    """Return the rate of invalid replies in `records`, their reasons, and the mean cost of a reply."""
    costs = [record["usage"] | {"extra_tokens": record["notes"].get("extra_tokens", 0)} for record in records]
    invalid = {(record["conversation"], record["item"]): bool(record["invalid"]) for record in records}
    return {
        "invalid": estimate_keyed_rate(invalid),
        "invalid_reasons": dict(Counter(record["invalid"] for record in records if record["invalid"])),
        "cost": {key: fmean(cost[key] for cost in costs) for key in costs[0]},
        "uses_checker": any(record["notes"].get("check") == "checker" for record in records),
    }
