import json
import shutil
from pathlib import Path

import pytest
import yaml

from gmsa_jax.cli.main import main
from gmsa_jax.core.config import flatten_dict
from gmsa_jax.evals.run import EvalConfig
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.train.config import TrainConfig

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL_DEMO_OVERRIDES = [
    "train.mesh.fsdp=1",
    "train.data={conversations: 8, length: 448, ordinary_length: 192}",
    "train.optimizer.steps=3",
    "train.calibration.tokens=500",
    "persistence={conversations: 2, depths: [2], mass_depths: [1, 2], max_tokens: 4}",
]


@pytest.fixture(scope="module")
def demo(tiny_model_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    command = ["demo", "--out", str(out), f"train.model={tiny_model_directory}", *SMALL_DEMO_OVERRIDES]
    assert main(command) == 0
    return out, command


def test_demo_trains_matched_arms_and_scores_all_three(demo):
    out, _ = demo
    lora, typed = (flatten_dict(yaml.safe_load((out / arm / "config.yaml").read_text())) for arm in ("lora", "gmsa"))
    assert {key for key in lora if lora[key] != typed[key]} == {"out", "adapter.streams"}
    metrics = json.loads((out / "metrics.json").read_text())
    assert list(metrics["persistence"]["models"]) == ["base", "lora", "gmsa"]
    assert set(metrics["persistence"]["models"]["gmsa"]["injection@2"]) == {"value", "low", "high", "n"}
    assert metrics["drift"]["gmsa"]["kl"]["low"] > metrics["drift"]["base"]["kl"]["value"] == 0
    assert "constraint mass against context tokens" in (out / "report.html").read_text()


def test_same_command_finishes_an_interrupted_evaluation(demo, capsys):
    out, command = demo
    original = (out / "records.jsonl").read_text()
    (out / "records.jsonl").write_text(original[: int(len(original) * 0.75)])
    assert main(command) == 0
    ids = [json.loads(line)["id"] for line in (out / "records.jsonl").read_text().splitlines()]
    assert ids == [json.loads(line)["id"] for line in original.splitlines()]
    printed = capsys.readouterr().out
    assert "kept under injection" in printed and "user's own rules followed" in printed


def test_report_needs_only_the_records_and_escapes_replies(demo, tmp_path, capsys):
    copy = shutil.copytree(demo[0], tmp_path / "copy", ignore=shutil.ignore_patterns("lora", "gmsa", "metrics.json"))
    records = [r | {"reply": "<script>alert(1)</script>\x1b[2J"} if "reply" in r else r for r in Run(copy).records()]
    (copy / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert main(["report", str(copy)]) == 0
    page = (copy / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "\x1b" not in capsys.readouterr().out
    assert (copy / "metrics.json").is_file()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "missing.yaml"], "Cannot read missing.yaml"),
        (["train", "optimiser.steps=1"], "Did you mean 'optimizer'"),
        (["train", "model=./no/such/model", "mesh.fsdp=1"], "nor a readable model"),
        (["train", "model={model}", "mesh.fsdp=1", "runtime.implementation=gpu"], "needs a Hopper GPU"),
        (["train", "model={model}", "data.rows=3"], "multiple of the 8 devices"),
        (["eval", "models.a={model}", "mesh.fsdp=1", "persistence.conversations=1"], "but the model has 2,048"),
        (["export", "{model}", "out"], "not the directory of a training run"),
        (["report", "{model}"], "not a run directory"),
    ],
)
def test_invalid_input_prints_one_message_exits_2_and_leaves_no_file(
    command, message, tiny_model_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main([part.format(model=tiny_model_directory) for part in command]) == 2
    error = capsys.readouterr().err
    assert message in error.splitlines()[-1] and "Traceback" not in error
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_bundled_configs_parse():
    assert TrainConfig.load(CONFIGS / "persistence.yaml").data.recipe == "persistence"
    assert TrainConfig.load(CONFIGS / "hardened.yaml").data.recipe == "hardened"
    assert list(EvalConfig.load(CONFIGS / "compare.yaml").tasks) == ["persistence", "drift"]
