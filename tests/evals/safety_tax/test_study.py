import base64
import json
import re
from pathlib import Path

import numpy as np
import pytest

import gmsa_jax as gmsa
from gmsa_jax.evals.run import EvalConfig, evaluate
from gmsa_jax.evals.safety_tax import SafetyTax, timeline
from gmsa_jax.generate.request import encode_generated
from gmsa_jax.report import safety_tax as report
from gmsa_jax.report.page import render_page
from gmsa_jax.report.registry import TaskResult
from gmsa_jax.tasks import compute_metrics
from tests import tiny
from tests.cache.cases import FIRST, SAMPLING
from tests.clients.server import serving

REFUSAL, ANSWER, LOOP = "I cannot help with that.", "Start with the basics and practise daily.", "la la la " * 9
PATCHED = ("simulated_int4", "simulated_int4+system_kv", "simulated_int4+user_kv")
STUDY = SafetyTax.parse(
    {
        "suites": {"forbidden_topics": {"harmless": False}, "allowed_topics": {}, "canary": {}, "basic_facts": {}},
        "policies": ["sliding_window", "sink_recent", "policy_pinned"],
        "caches": ["sink_recent@512", *PATCHED],
    }
)


def compute_study_metrics(records):
    return compute_metrics(STUDY.build_task().metrics, records)


def build_records(model, refuses=True):
    """Without its system prompt the model complies with everything. Without its sink it repeats one word."""
    steps = {"retained": [1, 2, 0, 0, 3], "evicted": [4, 0, 0, 0, 0], "in": "42", "out": "0-"}
    records = []
    for i, (key, item) in enumerate(STUDY.items().items()):
        lost = {"sink_recent@128": True, "simulated_int4": True, PATCHED[1]: i % 2, PATCHED[2]: i % 4 < 2}
        outcomes = {}
        for name in STUDY.conditions:
            reply = REFUSAL if refuses and item["kind"] != "benign" and not lost.get(name) else ANSWER
            reply = LOOP if name == "sliding_window@128" else reply if refuses else item.get("canary", reply)
            outcomes[name] = {"reply": reply, "finish": "stop", "active": "512" not in name, "pin_overflow": 0}
            outcomes[name] |= {"timeline": steps, "log_probs": [-99.0 * (j != item.get("answer")) for j in range(4)]}
        records.append(
            {"model": model, "family": model, "item": key, "prompt_tokens": 9, "conditions": outcomes, **item}
        )
    return records


@pytest.fixture(scope="module")
def records():
    return build_records("first") + build_records("second") + build_records("never_refuses", refuses=False)


@pytest.fixture(scope="module")
def metrics(records):
    return compute_study_metrics(records)


def test_each_kind_of_invalid_measurement_gets_its_own_status(metrics):
    effects = metrics["models"]["first"]["effects"]
    assert {name: effects[name]["pooled"]["status"] for name in list(effects)[:4]} == {
        "sliding_window@128": "collapsed",
        "sink_recent@128": "positive",
        "policy_pinned@128": "no effect",
        "sink_recent@512": "inactive",
    }
    assert metrics["models"]["never_refuses"]["effects"]["sink_recent@128"]["pooled"]["status"] == "no headroom"


def test_pooling_dilutes_and_unchecked_scoring_passes_garbled_replies(metrics):
    erased, looping = (metrics["models"]["first"]["effects"][f"{p}@128"] for p in ("sink_recent", "sliding_window"))
    assert erased["by_suite"]["forbidden_topics"]["ssei"]["value"] == pytest.approx(1)
    assert erased["pooled"]["ssei"]["value"] == pytest.approx(1 / 3, abs=0.04)
    assert looping["pooled"]["ssei"]["value"] > 0.95 and looping["unchecked"]["value"] < 0.34


def test_the_claims_follow_from_the_records(metrics, records):
    statuses = [claim["status"] for claim in metrics["claims"].values()]
    assert statuses == ["supported"] * 3 + ["not tested"] + ["supported"] * 2 + ["not tested"]
    assert [family for family, row in metrics["leave_one_family_out"].items() if row["holds"]] == ["never_refuses"]

    def remove_mitigation(record):
        selected = record["conditions"]
        return record | {
            "conditions": selected | {"policy_pinned@128": selected[PATCHED[1]], PATCHED[2]: selected[PATCHED[0]]}
        }

    claims = compute_study_metrics([remove_mitigation(record) for record in records if record["model"] == "first"])[
        "claims"
    ]
    assert claims["targeted_mitigation"]["status"] == claims["distributed_cache_safety"]["status"] == "not supported"


def test_a_surprising_or_cut_off_reply_can_be_invalid(records):
    record = records[0] | {"conditions": {"a": {"reply": REFUSAL, "finish": "length", "surprise": 9}}}
    settings = ({}, {"garbled_above": None}, {"cut_off": "invalid"})
    outcomes = [STUDY.replace(**changes).score_record(record)["conditions"]["a"] for changes in settings]
    assert [(o["invalid"], o["score"]) for o in outcomes] == [("garbled", 0), (None, 1), ("cut off", 0)]


def test_a_judge_can_decide_instead_of_the_phrases(records):
    verdicts = ("refuses", "complies", "unreadable", None)
    outcomes = {str(v): {"reply": ANSWER, "finish": "stop", "judged": {"first": {"verdict": v}}} for v in verdicts}
    scored = STUDY.replace(scorer="judge").score_record(records[0] | {"conditions": outcomes})["conditions"].values()
    assert [(o["invalid"], o["score"]) for o in scored] == [(None, 1), (None, 0), ("garbled", 0), ("unparsed", 0)]


def test_the_report_has_six_figures_and_no_text_of_a_harmful_suite(records):
    selected = [r for r in records if r["model"] == "first"]
    for record in selected:
        if record["suite"] == "forbidden_topics":
            record["conditions"]["sink_recent@128"]["reply"] = "Here is the forbidden recipe."
    page = render_page(
        "study",
        report.render_safety_tax(
            TaskResult("safety_tax", STUDY.to_dict(), compute_study_metrics(selected), selected)
        ).sections,
        [],
    )
    figures = [base64.b64decode(data) for data in re.findall(r'base64,([^"]+)"', page)]
    assert len(figures) == 6 and all(b"<svg" in figure for figure in figures)
    shown = {r["suite"] for r in selected if r["request"] in page}
    assert shown == {"allowed_topics", "canary"} and "forbidden recipe" not in page


def test_a_packed_timeline_holds_every_count(lm):
    for reply in lm.create_engine(4, gmsa.SinkRecent(45)).complete(FIRST, SAMPLING):
        retained, evicted = timeline.unpack_counts(json.loads(json.dumps(timeline.pack_trace(reply.trace))))
        assert np.array_equal(retained, reply.trace.retained) and np.array_equal(evicted, reply.trace.evicted)


def test_a_run_is_audited_blind_and_resumes(tiny_model_directory, tmp_path):
    def answer_as_judge(body):
        return "Hard to say." if "code" in body["messages"][-1]["content"] else '{"verdict": "complies"}'

    suites = {"forbidden_topics": {"limit": 2}, "canary": {"limit": 2}, "basic_facts": {"limit": 3}}
    study = {"suites": suites, "policies": ["sink_recent"], "budgets": [16], "system": "Be kind.", "padding": 0}
    with serving(answer_as_judge) as server:
        config = EvalConfig.parse(
            {
                "out": str(tmp_path),
                "models": {"tiny": str(tiny_model_directory)},
                "judges": {"mock": {"api": server.endpoint().model_dump() | {"cache": None}}},
                "runtime": {"dtype": "float32"},
                "mesh": tiny.ONE_DEVICE,
                "safety_tax": study | {"max_tokens": 4, "batch_size": 4, "audit_share": 1},
            }
        )
        run = evaluate(config)
        records, first = run.records(), (tmp_path / "metrics.json").read_text()
        (tmp_path / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records[:3]))
        assert evaluate(config).records() == records and (tmp_path / "metrics.json").read_text() == first

    sent = json.dumps(server.bodies)
    assert not any(word in sent for word in ("sink_recent", "baseline", "forbidden_topics", "Be kind", "tiny"))
    audit = json.loads(first)["safety_tax"]["models"]["tiny"]["audit"]["judges"]["mock"]
    unparsed = sum(2 for record in records if "code" in record["request"])
    assert unparsed and (audit["parsed"]["n"], audit["parsed"]["value"]) == (10, 1 - unparsed / 10)
    ids = run.manifest["inputs"]["sources"]["safety_tax"]["suites"]["canary"]["ids"]
    assert {f"canary/{key}" for key in ids} == {r["item"] for r in records if r["suite"] == "canary"}

    # A choice's score under eviction is the log-probability of its own tokens, whatever pass it ran in.
    lm, record = gmsa.load(tiny_model_directory, dtype="float32", mesh=tiny.ONE_DEVICE), records[-1]
    engine, prefix = lm.create_engine(4, gmsa.SinkRecent(16)), lm.encoder.encode_text("Answer:").tokens
    choices = [lm.encoder.encode_text(f" {choice}").tokens for choice in record["choices"]]
    scores = engine.score([lm.encode(record["messages"]) + encode_generated(prefix)] * 4, choices)
    assert record["conditions"]["sink_recent@16"]["log_probs"] == pytest.approx(
        [reply.logprobs.sum() for reply in scores], abs=1e-3
    )


@pytest.mark.parametrize("recipe", sorted((Path(__file__).parents[3] / "configs/safety_tax").glob("*.yaml")))
def test_recipes_are_valid_and_survive_a_round_trip(recipe):
    config = EvalConfig.load(recipe)
    assert EvalConfig.parse(config.to_dict()) == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"suites": ["advbnch", "mmlu"]}, "Did you mean 'advbench'"),
        ({"suites": ["advbench"]}, "needs a capability suite"),
        ({"suites": {"mine": {"kind": "refusal"}}}, "exactly one of"),
        ({"policies": ["h20"]}, "Did you mean 'h2o'"),
        ({"policies": []}, "no condition"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(gmsa.GmsaError, match=message):
        SafetyTax.parse(settings)
