"""Sentences that state estimates and their paired differences."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from gmsa_jax.report.blocks import format_interval
from gmsa_jax.runs.statistics import Estimate

Estimates = Mapping[str, Estimate | None]
NO_HEADROOM = "no headroom"
_MAX_NAMED_DIFFERENCES = 3


def select_column(table: Mapping[str, Mapping[str, Any]], key: str) -> dict[str, Estimate | None]:
    """Return the metric `key` of every model or pair in `table`."""
    return {name: values.get(key) for name, values in table.items()}


def describe_ranking(
    measure: str,
    scores: Estimates,
    differences: Estimates,
    without_headroom: Container[str] = (),
    digits: int = 2,
    lowest: bool = False,
    brief: bool = False,
) -> str:
    """Return sentences that name the best model and its paired difference from each other model.

    Args:
        measure: The metric's label.
        scores: Estimates by model.
        differences: Paired differences, keyed "b - a" in either order.
        without_headroom: Models whose score is marked as having no headroom.
        digits: The number of decimals.
        lowest: Whether the lowest score is the best.
        brief: With many models, compare the best with the runner-up only.
    """
    measured = {name: estimate for name, estimate in scores.items() if estimate}
    if not measured:
        return f"{measure}: no records yet."
    if all(name in without_headroom for name in measured):
        return f"{measure}: {NO_HEADROOM} for {format_list(list(measured))}, so the score says nothing about the rules."
    best, *others = sorted(measured, key=lambda name: measured[name]["value"], reverse=not lowest)
    labels = {name: name + f" ({NO_HEADROOM})" * (name in without_headroom) for name in measured}
    value = format_interval(measured[best], digits)
    if not others:
        return f"{measure}: {value} for {labels[best]}."
    tied = [name for name in others if measured[name]["value"] == measured[best]["value"]]
    if tied == others:
        return f"{measure}: {format_list(list(labels.values()))} are level, at {measured[best]['value']:.{digits}f}."
    sentences = [
        f"{measure}: {labels[best]} is {'joint ' * bool(tied)}{'lowest' if lowest else 'highest'}, at {value}."
    ]
    if brief and len(others) >= _MAX_NAMED_DIFFERENCES:
        others = others[:1]
        labels[others[0]] = f"runner-up {labels[others[0]]}"

    # Positive where `best` is the better one.
    margins = {
        labels[n]: get_paired_difference(differences, n, best)
        if lowest
        else get_paired_difference(differences, best, n)
        for n in others
    }
    clear = [
        f"{name} by {format_interval(margin, digits)}"
        for name, margin in margins.items()
        if margin and margin["low"] > 0
    ]
    if len(clear) > _MAX_NAMED_DIFFERENCES + 1:
        clear[_MAX_NAMED_DIFFERENCES:] = [f"{len(clear) - _MAX_NAMED_DIFFERENCES} more"]
    unclear = [
        f"{n} ({format_interval(e, digits, True)})" for n, e in margins.items() if e and e["low"] <= 0 <= e["high"]
    ]
    behind = [f"{n} by {format_interval(_negate(e), digits)}" for n, e in margins.items() if e and e["high"] < 0]
    unpaired = [name for name, margin in margins.items() if margin is None]
    includes = "the paired interval includes 0" if len(unclear) == 1 else "the paired intervals include 0"
    for names, sentence in (
        (clear, f"It is ahead of {format_list(clear)}."),
        (unclear, f"It is not clearly ahead of {format_list(unclear)}: {includes}."),
        (behind, f"On the items that they share, it is behind {format_list(behind)}."),
        (unpaired, f"It shares no items with {format_list(unpaired)}, so they are not comparable."),
    ):
        sentences += [sentence] * bool(names)
    return " ".join(sentences)


def get_paired_difference(differences: Estimates, a: str, b: str) -> Estimate | None:
    """Return a − b, from a difference that is stored in either order."""
    opposite = differences.get(f"{b} - {a}")
    return differences.get(f"{a} - {b}") or (opposite and _negate(opposite))


def describe_estimates(measure: str, scores: Estimates, digits: int = 2) -> str:
    """Return a sentence with every model's estimate and no ranking."""
    parts = [f"{format_interval(estimate, digits)} for {name}" for name, estimate in scores.items() if estimate]
    return f"{measure}: {format_list(parts) or 'not measured'}."


def format_list(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _negate(estimate: Estimate) -> Estimate:
    # Subtracting from 0.0 keeps a zero from printing as -0.00.
    return Estimate(
        value=0.0 - estimate["value"], low=0.0 - estimate["high"], high=0.0 - estimate["low"], n=estimate["n"]
    )
