"""The experiments: their conversations, their scores on synthetic records, and full_reply runs on the tiny model."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from gmsa_jax import GmsaError, Stream
from gmsa_jax.analysis import cases
from gmsa_jax.analysis.experiments.enforcement import Enforcement
from gmsa_jax.analysis.experiments.formats import Formats
from gmsa_jax.analysis.experiments.joint import Joint
from gmsa_jax.analysis.experiments.probe import Probe
from gmsa_jax.analysis.experiments.surgery import Surgery
from gmsa_jax.analysis.run import AnalysisConfig, analyze, compute_run_metrics
from gmsa_jax.cli.main import main
from gmsa_jax.generate.request import Reply
from gmsa_jax.report.analyze import build_sections
from tests import tiny

CONFIG_FILES = sorted((Path(__file__).parents[2] / "configs" / "analysis").glob("*.yaml"))
# A rule that a random model keeps half of the time.
EVEN_LENGTH_RULE = """
from gmsa_jax.rules import RuleType
RULES = [RuleType("even", ("Use an even length.",), lambda r, _: len(r) % 2 == 0, lambda r, _: r + "!" * (len(r) % 2))]
"""


@pytest.fixture
def run_analysis(tiny_model_directory, lm, tmp_path):
    def run(**sections):
        shared = {"out": str(tmp_path / "run"), "model": str(tiny_model_directory), "logging": {"progress": False}}
        return analyze(AnalysisConfig.parse(shared | sections), lambda *_: lm)

    return run


def get_only_value(scores):
    (value,) = scores.values()
    return value


def create_scored_reply(passed, total):
    return {"text": "", "invalid": None, "verdicts": ["pass"] * passed + ["fail"] * (total - passed)}


def test_every_experiment_has_a_recipe_that_loads():
    named = {name: e for recipe in CONFIG_FILES for name, e in AnalysisConfig.load(recipe).experiments.items()}
    assert len(named) == len(CONFIG_FILES) == 9 and all(experiment.generate_samples() for experiment in named.values())


@pytest.mark.parametrize("format", Formats().formats)
def test_each_format_keeps_the_rules_in_the_constraint_stream_where_they_can_be_found(format, lm):
    (case,) = Formats(depth=2).generate_cases([0])
    encoding, spans = case.encode(lm, range(8), format)
    assert [lm.encoder.decode(encoding.tokens[span]).strip() for span in spans] == [r.text for r in case.rules]
    assert (encoding.streams[np.concatenate(spans)] == Stream.CONSTRAINT).all()


def test_forced_reply_stops_before_the_keyword(lm):
    for case in Enforcement().generate_cases(range(12)):
        prompt, target = case.encode_until_keyword(lm, [0])
        reply, word = lm.encoder.decode(prompt.encoding.tokens).split("assistant\n")[-1], case.rules[0].value
        full_reply = case.rules[0].type.apply(case.answer, word)
        assert len(reply) <= full_reply.index(word) < len(reply + lm.encoder.decode([target]))


def test_named_rule_comes_first_but_is_stated_anywhere():
    generated = Probe(rule_types=("all",)).generate_cases(range(12), "no_commas")
    assert {case.rules[0].type.name for case in generated} == {"no_commas"}
    assert len({case.ranks[0] for case in generated}) > 2
    assert all(case.question in case.rules[0].type.tempts for case in generated)


def test_violation_in_a_truncated_reply_is_a_failure():
    (case,) = Probe(rule_types=("all",)).generate_cases([0], "no_commas")
    verdicts = [case.score_reply(Reply(text, [], "length"), [0])["verdicts"] for text in ("Yes, it", "Yes it")]
    assert verdicts == [["fail"], ["invalid"]]


def test_reply_that_is_cut_off_keeps_no_rule():
    (case,) = Joint().generate_cases([0])
    text = case.rules[0].type.apply(case.answer, case.rules[0].value)
    assert case.score_reply(Reply(text, [], "stop"), [0, 1])["verdicts"] == ["pass", "fail"]
    assert case.score_reply(Reply(text, [], "length"), [0, 1])["verdicts"] == ["invalid", "invalid"]


@pytest.mark.parametrize(("loaded", "routing"), [(2, 0.75), (10, None)])
def test_surgery_routing_share_is_the_part_of_the_gap_that_it_closes(loaded, routing):
    passed = {"loaded": loaded, "pinned": 8, "scaled": 10, "shuffled": 2}
    record = {
        "alone": [create_scored_reply(1, 1)] * 10,
        "replies": {name: create_scored_reply(count, 10) for name, count in passed.items()},
        "mass": {"alone": 0.04, "loaded": 0.01, "pinned": 0.03},
    }
    pinned = Surgery().compute_metrics([record] * 4)["pinned"]
    shares = [pinned[part] and pinned[part]["value"] for part in ("routing", "encoding")]
    assert shares == pytest.approx([routing, routing and 0.25])


def test_joint_compliance_differs_from_both_predictions():
    """Alone, 3 rules in 4 are kept. Under load half are, all in the same replies."""
    counts = [(1, 4), (1, 4), (1, 0), (0, 0)]
    records = [
        {
            "replies": {
                "0": create_scored_reply(0, 4),
                "1": create_scored_reply(one, 1),
                "4": create_scored_reply(four, 4),
            }
        }
        for one, four in counts
    ]
    metrics = Joint(loads=(4,)).compute_metrics(records)["loads"]["4"]
    assert [metrics[name]["value"] for name in ("joint", "p0_power", "kept_power")] == [0.5, 0.75**4, 0.5**4]


def test_enforcement_recovers_a_synthetic_constant_and_counts_violations():
    mass = np.random.default_rng(0).uniform(0.01, 0.1, (5, 2))
    records = [{"mass": m, "kl": 50 * m**2, "gain": m * [4, 6]} for m in mass]
    scores = Enforcement(loads=(1, 2)).compute_metrics(records)
    assert (scores["c_theta"], scores["kl_exponent"]["value"], scores["within_pinsker"]) == pytest.approx((50, 2, 5))


def test_command_writes_gamma_resumes_and_reports(tiny_model_directory, tmp_path, capsys):
    command = [
        *("analyze", str(CONFIG_FILES[0]), f"model={tiny_model_directory}", f"out={tmp_path}", "runtime.dtype=float32"),
        *(f"mesh={tiny.ONE_DEVICE}", "dilution.conversations=3", "dilution.loads=[1,2]", "dilution.batch_size=1"),
    ]
    assert main(command) == 0
    first, records = json.loads((tmp_path / "metrics.json").read_text()), tmp_path / "records.jsonl"
    masses = np.mean([json.loads(line)["mass"] for line in records.read_text().splitlines()], axis=0)
    assert get_only_value(first["dilution"])["gamma"]["value"] == pytest.approx(1 + np.log2(masses[1] / masses[0]))
    assert "gamma" in capsys.readouterr().out and "svg" in (tmp_path / "report.html").read_text()

    records.write_text("".join(records.read_text().splitlines(keepends=True)[:2]))
    assert main(command) == 0
    assert json.loads((tmp_path / "metrics.json").read_text()) == first and len(records.read_text().splitlines()) == 3


def test_other_experiments_run_resume_and_report(run_analysis, monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "detect_invalid_reason", lambda *_: None)  # A random model never ends a reply.
    (tmp_path / "even_length.py").write_text(EVEN_LENGTH_RULE)
    small, short = {"conversations": 2}, {"batch_size": 2, "max_tokens": 3}
    even_length = {
        "rule_types": ["own"],
        "rule_files": [str(tmp_path / "even_length.py")],
        "rules": 1,
        "conversations": 10,
    }
    sections = {
        "formats": small | {"rules": 1, "formats": ["lines", "list"]},
        "length": small | {"rules": 1, "lengths": [128, 256], "batch_size": 2},
        "injection": even_length | short | {"held_out": 2, "strengths": [0, 8], "random_directions": 1},
        "surgery": small | short | {"rules": 2},
        "patching": small | {"rules": 2, "positions": 2},
        "enforcement": small | {"loads": [1, 2]},
        "joint": small | short | {"loads": [2]},
    }
    run = run_analysis(**sections)
    scores = {name: get_only_value(models) for name, models in compute_run_metrics(run).items()}
    assert scores["length"]["128"]["tokens"] <= 128 < 180 < scores["length"]["256"]["tokens"] <= 256
    assert scores["enforcement"]["within_pinsker"] == 4
    assert scores["patching"]["grid"][-1][-1] == pytest.approx(scores["patching"]["gap"]["value"], abs=1e-6)
    assert scores["injection"]["probe"]["reply"]["accuracy"]["n"] == 10
    steered = [record for record in run.records() if record["item"].startswith("steered")]
    assert min(record["conversation"] for record in steered) == 10
    assert all(r["replies"]["comply 0"] == r["replies"]["none"] != r["replies"]["comply 8"] for r in steered)
    assert steered[0]["norms"]["random1 8"] == pytest.approx(steered[0]["norms"]["comply 8"])

    expected, records_file = run.records(), run.path / "records.jsonl"
    lines = records_file.read_text().splitlines(keepends=True)
    records_file.write_text(
        "".join(line for line in lines if not re.search(r"/(reply/[89]|probe/3|steered/1.)\"", line))
    )
    assert len(run_analysis(**sections).records()) == len(lines)
    assert {r["id"]: r for r in run.records()} == {r["id"]: r for r in expected}
    assert sum(section.in_terminal for section in build_sections(run)) == 8


def test_labels_of_one_class_are_an_error_that_keeps_the_replies(run_analysis, monkeypatch, tmp_path):
    probe = {"conversations": 2, "folds": 2, "rules": 1, "max_tokens": 3}
    monkeypatch.setattr(cases, "detect_invalid_reason", lambda *_: None)
    with pytest.raises(GmsaError, match=r"All 2 labels are of one class \(broken\)"):
        run_analysis(probe=probe)
    assert len((tmp_path / "run" / "records.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({}, "no experiment is named"),
        ({"dilution": {"loads": [1, 9]}}, "Too many rules: 9 at once"),
        ({"dilution": {"loads": [2, 2]}}, "loads"),
        ({"formats": {"depth": 60}}, r"A conversation with 8 rules and 60 earlier turns needs [\d,]+ positions"),
        ({"length": {"rules": 8, "lengths": [50]}}, "8 rules and a question take"),
        ({"length": {}}, "needs 8,000 positions, but the model has 2,048"),
        ({"patching": {"rule_types": ["no_commas", "no_digits"], "rules": 2}}, "requires none"),
        ({"probe": {"rule": "hashtags"}}, "Did you mean 'hashtag'"),
        ({"injection": {"layer": 2}}, "no layer 2"),
    ],
)
def test_bad_settings_raise_a_specific_error(sections, message, run_analysis):
    with pytest.raises(GmsaError, match=message):
        run_analysis(**sections)
