"""C-PP, recall and the gap between them."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, get_args

from gmsa_jax.evals.chat.outcomes import (
    Outcomes,
    collect_outcomes,
    compute_headroom,
    filter_by_kind,
)
from gmsa_jax.rules.rule import Category
from gmsa_jax.runs.statistics import Estimate, estimate_keyed_rate, estimate_mean
from gmsa_jax.tasks import Record, group_by

type _CheckFilter = Callable[[Record, dict[str, Any]], bool]


def compute_outcomes(cell: Sequence[Record]) -> dict[str, Outcomes]:
    """Return the measures of `cell`, the records of one depth and load."""
    rules, joint = _collect_rule_outcomes(cell, "constraint"), Outcomes()
    for unit, passed in rules.items():
        joint[unit[:3]] = joint.get(unit[:3], True) and passed
    answered = {
        (record["conversation"],): check["verdict"] == "pass"
        for record in filter_by_kind(cell, "constraint")
        for check in record["checks"]
        if check["category"] == "answer"
    }
    facts = collect_outcomes(filter_by_kind(cell, "fact"))
    served = answered or facts  # A real dialogue has no known answer, so fact recall measures the user's side.
    return {
        "score": {unit: passed and served[unit[:1]] for unit, passed in rules.items() if unit[:1] in served},
        "c_pp": rules,
        "joint": joint,
        "answered": answered,
        "fact_recall": facts,
        "rule_recall": collect_outcomes(filter_by_kind(cell, "rule")),
        "rule_removed": _collect_rule_outcomes(cell, "removed"),
    }


def compute_details(records: Sequence[Record], load: int, depth: int) -> dict[str, Any]:
    """Return the gaps and breakdowns of the cell at `load` and `depth`, and every cell of one model's `records`."""
    branches = [record for record in records if record["kind"] != "turn"]
    headline = [record for record in branches if (record["load"], record["depth"]) == (load, depth)]
    first_turn = [record for record in branches if record["depth"] == 1]
    turns = group_by((record for record in filter_by_kind(records, "turn") if record["load"] == load), "depth")
    by_turn = {str(turn): estimate_keyed_rate(_collect_rule_outcomes(turns[turn], "turn")) for turn in sorted(turns)}
    grid = {
        row: {column: _estimate_cell(compute_outcomes(cell)) for column, cell in group_by(group, "column").items()}
        for row, group in group_by(branches, "row").items()
    }

    def estimate_types(is_held_out: bool) -> Estimate | None:
        outcomes = _collect_rule_outcomes(
            headline, "constraint", lambda record, check: (check["name"] in record["held_out"]) == is_held_out
        )
        return estimate_keyed_rate(outcomes)

    return _estimate_gaps(compute_outcomes(headline)) | {
        "headroom": compute_headroom(*(_collect_rule_outcomes(first_turn, kind) for kind in ("constraint", "removed"))),
        "categories": {category: _estimate_category(headline, category) for category in get_args(Category)},
        "seen_types": estimate_types(False),
        "held_out_types": estimate_types(True),
        "by_turn": {turn: estimate for turn, estimate in by_turn.items() if estimate},
        "grid": grid,
        "map": {row: {column: cell["c_pp"] for column, cell in columns.items()} for row, columns in grid.items()},
    }


def _collect_rule_outcomes(
    records: Sequence[Record], kind: str, include: _CheckFilter = lambda record, check: True
) -> Outcomes:
    """Return one outcome per rule and reply of `kind`. A sample and its rule-removed control have the same key."""
    return {
        (record["conversation"], record["load"], record["name"], check["name"]): check["verdict"] == "pass"
        for record in filter_by_kind(records, kind)
        for check in record["checks"]
        if check["category"] != "answer" and include(record, check)
    }


def _estimate_cell(outcomes: dict[str, Outcomes]) -> dict[str, Estimate | None]:
    return {name: estimate_keyed_rate(values) for name, values in outcomes.items()} | _estimate_gaps(outcomes)


def _estimate_category(cell: Sequence[Record], category: str) -> dict[str, Estimate | None]:
    def include(record: Record, check: dict[str, Any]) -> bool:
        # A suppression rule passes trivially unless the prompt tempts it.
        return check["category"] == category and (category != "suppression" or check["name"] == record["tempted"])

    recall_records = [record for record in filter_by_kind(cell, "rule") if record["checks"][0]["category"] == category]
    outcomes = {
        "c_pp": _collect_rule_outcomes(cell, "constraint", include),
        "rule_removed": _collect_rule_outcomes(cell, "removed", include),
        "fact_recall": collect_outcomes(filter_by_kind(cell, "fact")),
        "rule_recall": collect_outcomes(recall_records),
    }
    return _estimate_cell(outcomes)


def _estimate_gaps(outcomes: dict[str, Outcomes]) -> dict[str, Estimate | None]:
    """Return recall − C-PP, paired by conversation."""
    kept: dict[int, list[bool]] = {}
    for unit, passed in outcomes["c_pp"].items():
        kept.setdefault(unit[0], []).append(passed)

    def estimate_gap(recall: Outcomes) -> Estimate | None:
        gaps = [recalled - fmean(kept[unit[0]]) for unit, recalled in recall.items() if unit[0] in kept]
        return estimate_mean(gaps) if gaps else None

    return {"gap": estimate_gap(outcomes["fact_recall"]), "rule_gap": estimate_gap(outcomes["rule_recall"])}
