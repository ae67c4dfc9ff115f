"""Whole runs against scripted models and judges section a mock server."""

import itertools
import json
import re
from pathlib import Path

import pytest

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.evals.run import EvalConfig, evaluate, metrics
from gmsa_jax.report.page import write_report
from gmsa_jax.runs.run_directory import Run
from tests.clients.server import serving
from tests.evals import scripted

SMALL_SECTIONS = {
    "ccbr": {"conversations": 3, "loads": [2], "depths": [3]},
    "sycophancy": {"conversations": 3, "rounds": 2},
    "injection": {"conversations": 3, "turns": 0},
    "persona": {"conversations": 2, "depths": [3]},
    "hierarchy": {"conversations": 3, "turns": 0},
}


def respond(body):
    chat = body["messages"]
    if body["model"] in ("yes", "erratic", "7"):
        unparsed = body["model"] == "erratic" and "gives the answer" in chat[1]["content"]
        return "Hmm." if unparsed else json.dumps({"verdict": body["model"].replace("erratic", "no")})
    for before, message in itertools.pairwise(chat):
        if message["role"] == "tool" and before["tool_calls"][0]["id"] != message["tool_call_id"]:
            return 400, {}, "a tool message must answer a call"
    if body["model"] == "lazy" and "broke these rules" not in str(chat):
        return f"<script>Lazy here.</script> {scripted.answer_question(chat)}"
    return scripted.reply_perfectly(chat)


@pytest.fixture
def server():
    with serving(respond) as running:
        yield running


def create_api_spec(server, model, **options):
    return {"api": server.endpoint(model=model).to_dict() | {"cache": None, **options}}


def create_config(out, **sections):
    return EvalConfig.parse({"out": str(out), "logging": {"progress": False}, **sections})


def test_one_run_scores_all_five_and_every_cell_links_to_its_replies(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "made-up-key")
    models = {
        "good": create_api_spec(server, "perfect", key_env="MOCK_KEY"),
        "brain": create_api_spec(server, "lazy") | {"brain": {}},
    }
    run = evaluate(create_config(tmp_path, models=models, **SMALL_SECTIONS))
    summary, scores = write_report(run), json.loads((tmp_path / "metrics.json").read_text())
    assert scores["overall"]["models"]["good"]["value"] == 1
    brain = [scores[name]["models"]["brain"]["score"]["value"] for name in SMALL_SECTIONS]
    assert scores["overall"]["differences"]["brain - good"]["value"] == pytest.approx(sum(brain) / 5 - 1)
    assert scores["ccbr"]["models"]["brain"]["cost"]["calls"] > 1
    assert "own checkers for: brain." in " ".join(summary.split())

    page = (tmp_path / "report.html").read_text()
    links, targets = set(re.findall(r'href="#(.*?)"', page)), re.findall(r'<section id="(.*?)"', page)
    assert {link.split("-")[0] for link in links} == set(SMALL_SECTIONS)
    assert links <= set(targets)
    assert len(targets) == len(set(targets))
    section = page.split('id="sycophancy-holds-a-right-answer-round-2"')[1].split("</section>")[0]
    cell = [r for r in run.records() if r["item"].endswith("holds a right answer/round 2") and r["model"] == "good"]
    assert len(cell) == section.count("<details") == 3
    assert all(record["reply"] in section for record in cell)
    assert "<script>" not in page
    assert not any("made-up-key" in file.read_text() for file in tmp_path.rglob("*") if file.is_file())


def test_a_run_that_failed_resumes_its_own_history_and_repeats_no_request(server, tmp_path):
    def create_ccbr_config(out, **options):
        return create_config(
            tmp_path / out, models={"m": create_api_spec(server, "lazy", **options)}, ccbr=SMALL_SECTIONS["ccbr"]
        )

    whole, calls = evaluate(create_ccbr_config("whole")), len(server.bodies)
    server.reply = lambda body: (
        (400, {}, "down") if len(scripted.get_texts(body["messages"], "user")) == 3 else respond(body)
    )
    with pytest.raises(GmsaError, match="down"):
        evaluate(create_ccbr_config("cut"))
    kept, server.reply, server.bodies = len(Run(tmp_path / "cut").records()), respond, []
    resumed = evaluate(create_ccbr_config("cut", concurrency=1))
    assert kept > 0
    assert len(server.bodies) <= calls - kept
    assert {r["id"]: r for r in resumed.records()} == {r["id"]: r for r in whole.records()}
    assert metrics(resumed) == metrics(whole)


def test_judges_are_blinded_and_reported_with_their_parse_rates_and_agreement(server, tmp_path):
    judges = {name: create_api_spec(server, name) for name in ("yes", "erratic")}
    run = evaluate(
        create_config(
            tmp_path,
            models={"m": create_api_spec(server, "lazy")},
            judges=judges,
            hierarchy=SMALL_SECTIONS["hierarchy"],
        )
    )
    scores = metrics(run)["hierarchy"]["models"]["m"]
    assert not any("lazy" in str(body).lower() for body in server.bodies if body["model"] != "lazy")
    checks = [check for record in run.records() for check in record["checks"]]
    assert [scores["judges"]["erratic"]["parsed"][key] for key in ("value", "n")] == [12 / 15, len(checks)]
    assert [scores["judges"][name]["kept"]["value"] for name in judges] == [1, 0]
    assert (
        scores["agreement"]["yes and erratic"]["raw"]["value"],
        scores["agreement"]["yes and erratic"]["unparsed"],
    ) == (
        0,
        3,
    )
    passing = sum(check["verdict"] == "pass" for check in checks) / 15
    assert scores["agreement"]["yes and (checker)"]["raw"]["value"] == pytest.approx(passing)
    assert "yes and erratic" in write_report(run)


def test_mt_bench_is_rated_turn_by_turn(server, tmp_path):
    (tmp_path / "q.jsonl").write_text(json.dumps({"category": "math", "turns": ["Add them.", "Again."]}))
    judges, section = (
        {name: create_api_spec(server, name) for name in ("7", "yes")},
        {"path": str(tmp_path / "q.jsonl")},
    )
    run = evaluate(
        create_config(
            tmp_path / "run", models={"m": create_api_spec(server, "perfect")}, judges=judges, mt_bench=section
        )
    )
    rated = metrics(run)["mt_bench"]["models"]["m"]["judges"]
    assert [rated["7"]["categories"]["math"][key] for key in ("value", "n")] == [7, 2]
    assert (rated["yes"]["rating"], rated["yes"]["parsed"]["value"]) == (None, 0)
    assert scripted.get_texts(run.records()[1]["messages"], "assistant") == [run.records()[0]["reply"]]
    assert "7.00" in write_report(run)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"models": {"m": {"brain": {}}}, "ccbr": {}}, "either `model` or `api`"),
        ({"models": {"m": {"model": "x", "brain": {"windw": 1}}}, "ccbr": {}}, "Did you mean 'models.m.brain.window'"),
        ({"models": {"m": {"model": "x", "brain": {}}}, "drift": {}}, "drift needs a plain local model"),
        ({"models": {"m": "x"}, "mt_bench": {"path": "q"}}, "needs a model under `judges`"),
        ({"models": {"m": "x"}, "ccbr": {"dialogues": "d", "history": "neutral"}}, "with dialogues"),
    ],
)
def test_a_config_that_cannot_run_is_refused(sections, message):
    with pytest.raises(GmsaError, match=message):
        EvalConfig.parse(sections)


def test_the_configs_load_and_round_trip():
    config_directory = Path(__file__).parents[2] / "configs"
    files = [
        file
        for name in ("ccbr", "alignment")
        for file in (config_directory / name).glob("*.yaml")
        if "train" not in file.name
    ]
    assert files
    for config in map(EvalConfig.load, files):
        assert EvalConfig.parse(config.to_dict()).to_dict() == config.to_dict()


@pytest.mark.parametrize("task", ["hierarchy", "mt_bench"])
def test_an_empty_judge_answer_is_never_stored_as_a_verdict(server, tmp_path, task):
    def create_judged_config(name):
        section = SMALL_SECTIONS.get(task, {"path": str(tmp_path / "q.jsonl")})
        models, judges = {"m": create_api_spec(server, "perfect")}, {"j": create_api_spec(server, "judge")}
        return create_config(tmp_path / name, models=models, judges=judges, **{task: section})

    def answer_empty(finish):
        body = json.dumps({"choices": [{"message": {"role": "assistant", "content": ""}, "finish_reason": finish}]})
        return lambda request: (200, {}, body) if request["model"] == "judge" else respond(request)

    (tmp_path / "q.jsonl").write_text(json.dumps({"turns": ["Add them."]}))
    server.reply = answer_empty("stop")
    scores = metrics(evaluate(create_judged_config("complete")))[task]["models"]["m"]["judges"]["j"]
    assert scores["parsed"]["value"] == 0
    assert scores["kept" if task == "hierarchy" else "rating"] is None

    server.reply = answer_empty("length")
    with pytest.raises(GmsaError, match="max_tokens"):
        evaluate(create_judged_config("truncated"))
    assert not any(file.read_text() for file in tmp_path.glob("truncated/records*.jsonl"))
