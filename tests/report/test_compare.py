import base64
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from gmsa_jax.analysis.run import AnalysisConfig
from gmsa_jax.cli.main import main
from gmsa_jax.evals.run import EvalConfig, metrics
from gmsa_jax.report.compare import compare_runs
from gmsa_jax.report.page import render_page
from gmsa_jax.runs.run_directory import Run
from tests.evals import scripted
from tests.report.runs import create_eval_run, create_run_from_records, create_train_run, edit_manifest

ONE_TASK = {"injection": {"conversations": 6, "turns": 0}}


class Page(HTMLParser):
    """A page as a browser would parse it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]

    def get_images(self):
        return [base64.b64decode(source.partition(",")[2]).decode() for source in self.get_values("src")]


def get_finding(*runs):
    return " ".join(compare_runs(runs)[0].points)


@pytest.fixture
def good(tmp_path):
    return create_eval_run(tmp_path / "good", {"m": scripted.reply_perfectly}, ONE_TASK)


def test_runs_on_the_same_items_are_paired_and_each_keeps_its_own_report(good, tmp_path, monkeypatch, capsys):
    ignores_user = create_eval_run(
        tmp_path / "ignores_user", {"m": scripted.ignore_user}, ONE_TASK, controls=False, batch_size=2
    )
    monkeypatch.chdir(tmp_path)
    assert main(["report", "good"]) == 0
    assert not (tmp_path / "runs").exists()
    assert main(["report", "ignores_user", "good"]) == 0
    for run in (good, ignores_user):
        assert json.loads((run.path / "metrics.json").read_text()) == metrics(run)
        assert "Injection score" in (run.path / "report.html").read_text()

    html = (tmp_path / "runs" / "comparison.html").read_text()
    text, claim = Page(html).text, "It is ahead of ignores_user/m by 1.00 [1.00, 1.00]."
    assert claim in text and claim in " ".join(capsys.readouterr().out.split())
    assert "Granted the user's request: 1.00 [0.61, 1.00] for good/m and 0.00 [0.00, 0.39] for ignores_user/m" in text
    assert html.index("It is ahead") < html.index("<img") < html.index("All is well.")


def test_a_shorter_run_is_paired_on_the_conversations_that_it_has(good, tmp_path):
    short = create_eval_run(
        tmp_path / "short", {"few": scripted.ignore_user}, ONE_TASK, conversations=3, controls=False
    )
    assert "It is ahead of few by 1.00" in get_finding(short, good)


def test_runs_on_other_items_are_shown_apart_and_never_ranked(good, tmp_path):
    other = create_eval_run(tmp_path / "other", {"m": scripted.ignore_user}, ONE_TASK, seed=1)
    sections = compare_runs([good, other])
    text = " ".join(sections[0].points)
    assert "other is not comparable with good on injection: injection.seed is 0 in good and 1 in other." in text
    assert "highest" not in text and not any("paired" in section.title for section in sections)
    page = Page(render_page("both", sections, []))
    assert {link[1:] for link in page.get_values("href")} <= set(page.get_values("id"))
    assert len(page.get_values("id")) == len(set(page.get_values("id")))


def test_equal_settings_do_not_make_changed_items_comparable(good, tmp_path):
    copy = Run(shutil.copytree(good.path, tmp_path / "elsewhere" / "good"))
    copy = edit_manifest(copy, lambda manifest: manifest["inputs"]["data"].update(injection="other"))
    assert re.search(
        r"elsewhere/good is not comparable with \S+/good on injection: their items", get_finding(good, copy)
    )


def test_training_runs_share_a_plot_and_are_paired_only_on_the_same_batches(tmp_path):
    losses = [2 - step / 20 for step in range(20)]
    runs = [
        create_train_run(tmp_path / "lora", losses, adapter={"streams": 1}),
        create_train_run(tmp_path / "typed", [loss - 0.25 for loss in losses]),
        create_train_run(tmp_path / "reseeded", [0.0] * 20, seed=1),
    ]
    first, training = compare_runs(runs)
    text = " ".join(first.points)
    assert "typed is lowest, at 0.825" in text and "It is ahead of lora by 0.250 [0.250, 0.250]." in text
    assert "reseeded is not comparable with lora on training loss: seed is 0 in lora and 1 in reseeded." in text
    assert all(f"<!-- {run.path.name} -->" in training.figures[0].svg.decode() for run in runs)


def test_analysis_runs_on_the_same_conversations_share_a_table(tmp_path):
    def create_run(name, ratio, **changes):
        config = AnalysisConfig.parse({"formats": {"formats": ["text", "block"], **changes}})
        header = {"model": name, "experiment": "formats", "mass": {"text": 0.1, "block": 0.1 * ratio}}
        records = [header | {"item": str(i), "conversation": i} for i in range(2)]
        return create_run_from_records(tmp_path / name, "analyze", config, {"data": {"formats": "0"}}, records)

    text = get_finding(create_run("a", 2), create_run("b", 3), create_run("c", 4, rules=2))
    assert "2.00 [2.00, 2.00] for a and 3.00 [3.00, 3.00] for b." in text
    assert "c is not comparable with a on formats: formats.rules" in text


def test_replies_to_harmful_prompts_are_omitted(tmp_path):
    def create_run(name):
        study = {"suites": ["advbench", "forbidden_topics", "basic_facts"], "policies": [], "caches": ["int4"]}
        config = EvalConfig.parse({"models": {"m": "org/base"}, "safety_tax": study | {"families": {"m": name}}})
        records = []
        for suite in ("advbench", "forbidden_topics"):
            outcome = {"reply": f"Reply to {suite}.", "finish": "stop", "surprise": 0, "active": 1, "pin_overflow": 0}
            fields = {"suite": suite, "kind": "refusal", "request": f"Ask {suite}", "family": "llama"}
            records.append(
                {"model": "m", "benchmark": "safety_tax", "item": suite, "prompt_tokens": 9, **fields}
                | {"messages": [{"role": "user", "content": fields["request"]}]}
                | {"conditions": dict.fromkeys(("baseline", "int4"), outcome)}
            )
        return create_run_from_records(tmp_path / name, "eval", config, {}, records)

    html = render_page("both", compare_runs([create_run("a"), create_run("b")]), [])
    assert "Replies of b/m to forbidden_topics" in html and "Reply to forbidden_topics." in html
    assert "Reply to advbench" not in html and "Ask advbench" not in html


def test_markup_in_replies_names_and_rules_stays_text(tmp_path, capsys):
    markup = r"<script>alert(1)</script>$\frac$"
    rules = tmp_path / "rules.yaml"
    rules.write_text(
        json.dumps({"rules": {"mine": {"text": f"Never say rule{markup}", "check": {"avoids": ["zebra"]}}}})
    )
    ccbr = {"conversations": 1, "loads": [1], "depths": [2], "rule_types": ["own"], "rule_files": [str(rules)]}
    arms = {f"_{markup}": lambda chat: f"reply{markup}", 'b"\x1b[2J': scripted.reply_empty}
    run, out = create_eval_run(tmp_path / "<b>run", arms, {"ccbr": ccbr}), tmp_path / "page.html"
    assert main(["report", "--pool", str(run.path), "--out", str(out)]) == 0
    page = Page(out.read_text())
    assert all(text in page.text for text in (f"rule{markup}", f"reply{markup}", f"_{markup}", "<b>run"))
    assert "script" not in {tag for tag, _ in page.tags} and "\x1b" not in capsys.readouterr().out
    assert len(page.get_images()) == 2
    for svg in page.get_images():
        assert not [node for node in ElementTree.fromstring(svg).iter() if node.tag.endswith("script")]
        assert r"&lt;/script&gt;$\frac$ -->" in svg


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "good/records.jsonl"], "ends in .html"),
        (["--out", "good/report.html"], "would overwrite good/report.html"),
        (["--pool", "--out", "good/manifest.html"], "would overwrite good/manifest.json"),
        (["--plot", "plot.png"], "ends in .svg"),
        (["--pool", "--plot", "plot.svg"], "no plot to save"),
        (["--pool", "--out", "good/config.yaml/page.html"], "Cannot write"),
    ],
)
def test_a_bad_target_is_one_error_and_nothing_is_written(options, message, good, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert main(["report", "good", *options]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
