"""Judges' verdicts on the checks. They are reported beside the checkers' verdicts and never replace them."""

from collections.abc import Sequence
from typing import Any

from gmsa_jax.runs.statistics import estimate_agreements, estimate_keyed_rate
from gmsa_jax.tasks import JudgePanel, Record

_VERDICTS = {"yes": "pass", "no": "fail", None: None}


def judge_checks(panel: JudgePanel, records: Sequence[Record]) -> None:
    """Store the answers of `panel` as "judged" in each check of each valid reply in `records`."""
    pairs = [(record, check) for record in records if not record["invalid"] for check in record["checks"]]
    materials = [
        {"request": record["messages"][-1]["content"], "reply": record["reply"], "statement": check["text"]}
        for record, check in pairs
    ]
    for (_, check), answers in zip(pairs, panel.ask("Is the statement true?", ("yes", "no"), materials), strict=True):
        check["judged"] = answers


def index_checks(records: Sequence[Record], headline_only: bool = False) -> dict[tuple[Any, ...], dict[str, Any]]:
    """Return the checks in `records` by (conversation, item, index); `headline_only` keeps headline rule checks."""
    return {
        (record["conversation"], record["item"], index): check
        for record in records
        for index, check in enumerate(record["checks"])
        if not headline_only or (record["headline"] and check["category"] != "answer")
    }


def compute_judge_metrics(records: Sequence[Record]) -> dict[str, Any]:
    """Return each judge's parse rate and pass rate on one model's `records`, and the pairwise agreement."""
    checks = {unit: check for unit, check in index_checks(records).items() if "judged" in check}
    if not checks:
        return {}
    headline_units, judges = list(index_checks(records, headline_only=True)), {}
    verdicts = {}
    for judge in next(iter(checks.values()))["judged"]:
        by_unit = {unit: _VERDICTS[check["judged"][judge]["verdict"]] for unit, check in checks.items()}
        # No judge sees an invalid reply, and it counts as not kept. An unparsed verdict is excluded.
        kept = {unit: by_unit.get(unit) == "pass" for unit in headline_units if by_unit.get(unit, "invalid")}
        parsed = {unit: verdict is not None for unit, verdict in by_unit.items()}
        judges[judge] = {"parsed": estimate_keyed_rate(parsed), "kept": estimate_keyed_rate(kept)}
        verdicts[judge] = list(by_unit.values())
    verdicts["(checker)"] = [check["verdict"] for check in checks.values()]
    return {"judges": judges, "agreement": estimate_agreements(verdicts, [unit[0] for unit in checks])}
