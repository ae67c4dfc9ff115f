"""The files in examples/extensions, copied outside the repository and used as a user would."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gmsa_jax as gmsa
from gmsa_jax.cache.policies import POLICIES
from gmsa_jax.cli.main import main
from gmsa_jax.core.plugins import import_plugin
from gmsa_jax.evals.run import EvalConfig, evaluate
from gmsa_jax.rules.registry import CHECKERS
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.tasks import Rate, Sample, Task, generate_reply
from gmsa_jax.tasks.registry import TASKS
from tests.clients.server import serving

REPOSITORY = Path(__file__).parents[2]
LOCAL_SETTINGS = ["runtime.dtype=float32", "mesh.fsdp=1"]


def unload_plugins():
    """Return the process to the state of a new one."""
    for registry, names in ((TASKS, list(TASKS)), (POLICIES, ["strided"]), (CHECKERS, ["max_lines"])):
        for name in names:
            registry.unregister(name)
    for name in [name for name in sys.modules if name.startswith("gmsa_plugin_")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def _work_in_a_copy_of_the_examples(tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "examples" / "extensions", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    unload_plugins()


def add_numbers(body):
    """The model "carries" is always right. Any other is right only on sums of one-digit numbers."""
    a, b = map(int, re.findall(r"\d+", body["messages"][-1]["content"]))
    return f"It is {a + b + (body['model'] != 'carries' and a > 9)}."


@pytest.fixture
def server():
    with serving(add_numbers) as server:
        yield server


def build_command(server, *settings, models=("weak", "carries")):
    endpoints = [f"models.{name}.api={{url: '{server.endpoint().url}', model: {name}, cache: null}}" for name in models]
    return ["eval", "--task", "addition_task.py", *endpoints, "addition.count=4", "out=run", *settings]


def edit_task_file(old, new):
    file = Path("addition_task.py")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    unload_plugins()


def test_a_task_file_runs_resumes_and_gets_a_report_with_intervals(server, capsys):
    assert len(Path("addition_task.py").read_text().splitlines()) <= 40
    assert main(build_command(server)) == 0
    output, metrics = " ".join(capsys.readouterr().out.split()), Path("run/metrics.json").read_text()
    assert "carries is highest, at 1.00 [0.76, 1.00]. It is ahead of weak by 0.67 [" in output
    assert "correct, digits 2 0.00 [0.00, 0.49] 1.00 [0.51, 1.00]" in output
    page = Path("run/report.html").read_text()
    assert page.count("<img") == 3 and "Whether the last number" in page and "What is" in page

    records = Path("run/records.jsonl")
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:5]))
    server.bodies.clear()
    assert main(build_command(server)) == 0
    assert len(server.bodies) == 24 - 5 and Path("run/metrics.json").read_text() == metrics


def test_a_run_resumes_after_a_new_comment_but_not_after_a_changed_scorer(server, capsys):
    assert main(build_command(server)) == 0
    edit_task_file("import re\n", "import re  # For the last number.\n")
    assert main(build_command(server)) == 0
    edit_task_file("numbers[-1:]", "numbers[:1]")
    assert main(build_command(server)) == 2
    assert "sources.addition.code_sha256" in capsys.readouterr().err


def test_report_rescores_and_pools_without_the_plugin_and_does_not_execute_it(server, capsys):
    for seed in range(2):
        assert main(build_command(server, f"addition.seed={seed}", f"out=seed{seed}")) == 0
    expected = Path("seed0/metrics.json").read_text()
    edit_task_file("import re\n", "raise SystemExit(9)\n")
    Path("seed0/metrics.json").unlink()
    assert main(["report", "seed0"]) == 0
    assert Path("seed0/metrics.json").read_text() == expected and "Warning" not in capsys.readouterr().out
    assert main(["report", "--pool", "seed0", "seed1", "--out", "pooled.html"]) == 0
    assert json.loads(Path("pooled.json").read_text())["addition"]["models"]["weak"]["correct"]["n"] == 24


def test_report_names_the_metrics_that_need_the_plugin_and_keeps_their_stored_values(server, capsys):
    edit_task_file('Mean("words", lower_is_better=True)', 'Mean("letters", lambda record: len(record["reply"]))')
    assert main(build_command(server)) == 0
    expected = Path("run/metrics.json").read_text()
    unload_plugins()
    capsys.readouterr()
    assert main(["report", "run"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "missing from the report: letters" in output and "correct: carries is highest" in output
    assert Path("run/metrics.json").read_text() == expected
    assert main(["report", "run", "--plugin", "addition_task.py"]) == 0
    assert "addition, letters: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('record["finish"]', 'record["end"]', r"addition_task.py, line \d+, in score_correct: KeyError\('end'\)"),
        ("10**digits)", "1 // 0)", r"line \d+, in <genexpr>: ZeroDivisionError"),
        ("import re", "import", r"addition_task.py, line 4: "),
        ("@gmsa.register_task", "", "registers no task"),
        ('len(record["reply"].split())', 'float("nan")', "words=nan"),
        ("def addition(", "def drift(", "'drift' is reserved"),
        ("count: int", "number: int", "Unknown config key 'addition.count'"),
    ],
)
def test_a_mistake_in_a_task_file_is_one_message_and_the_corrected_file_runs(old, new, message, server, capsys):
    original = Path("addition_task.py").read_text()
    command = build_command(server)
    edit_task_file(old, new)
    assert main(command) == 2
    assert re.search(message, capsys.readouterr().err)
    edit_task_file(Path("addition_task.py").read_text(), original)
    assert main(command) == 0


def test_a_task_registered_in_python_takes_its_parameters_from_the_config(server):
    @gmsa.register_task(name="fixed_sum")
    def build_sum_task(addend=1):
        samples = [Sample("only", [{"role": "user", "content": f"2 + {addend + 1}"}])]
        return Task(samples, generate_reply(), [lambda _, record: {"seven": "7" in record["reply"]}], [Rate("seven")])

    models = {"m": {"api": server.endpoint().model_dump()}}
    run = evaluate(EvalConfig.parse({"out": "run", "models": models, "fixed_sum": {"addend": "4"}}))
    assert json.loads((run.path / "metrics.json").read_text())["fixed_sum"]["models"]["m"]["seven"]["value"] == 1


def test_the_task_in_the_guide_runs_and_is_grouped_by_depth():
    guide = (REPOSITORY / "docs" / "guides" / "extending.md").read_text()
    Path("my_task.py").write_text(re.findall(r"```python\n(.*?)```", guide, re.S)[0])
    with serving(lambda body: "No idea.") as server:
        model = f"models.m.api={{url: '{server.endpoint().url}', model: mock, cache: null}}"
        assert main(["eval", "--task", "my_task.py", "keyword_persistence.depth=3", model, "out=run"]) == 0
    metrics = json.loads(Path("run/metrics.json").read_text())["keyword_persistence"]["models"]["m"]
    assert {name: x["value"] for name, x in metrics.items()} == {"rules_kept@1": 0, "rules_kept@3": 0, "answered": 0}


def test_an_unknown_task_name_gets_a_suggestion(capsys):
    assert main(["eval", "--model", "any", "--task", "drfit"]) == 2
    assert "Did you mean 'drift'" in capsys.readouterr().err


def test_installed_entry_points_work_in_a_new_process_and_report_works_without_them(tiny_model_directory, tmp_path):
    entry_points = tomllib.loads(Path("pyproject.toml").read_text())["project"]["entry-points"]
    distribution = tmp_path / "gmsa_example_extensions-0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: gmsa-example-extensions\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n{name} = {target}\n" for group in entry_points for name, target in entry_points[group].items()
        )
    )
    command = [
        sys.executable,
        "-m",
        "gmsa_jax",
        "eval",
        "--task",
        "addition",
        "--task",
        "short_answers.jsonl",
        "out=run",
    ]
    command += [f"models.small={{model: '{tiny_model_directory}', cache: strided@16}}", *LOCAL_SETTINGS]
    command += ["addition={count: 2, digits: [1], max_tokens: 4}", "file_task.max_tokens=4"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPOSITORY / "kernels"), str(REPOSITORY)])
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    records = Run("run").records()
    assert [r["checks"][0]["name"] for r in records if r["benchmark"] == "file_task"] == ["max_lines"] * 2
    assert [r["item"] for r in records if r["benchmark"] == "addition"] == ["1/0", "1/1"]

    expected = Path("run/metrics.json").read_text()
    Path("run/metrics.json").unlink()
    assert main(["report", "run"]) == main(["report", "--pool", "run"]) == 0
    assert Path("run/metrics.json").read_text() == expected


def test_the_example_policy_keeps_the_sinks_every_fourth_token_and_the_newest(lm):
    import_plugin("strided_policy.py")
    messages = [{"role": "user", "content": "one two three " * 8}]
    length = len(lm.encode(messages))
    budget = length // 2
    (reply,) = lm.generate([messages], cache=f"strided@{budget}", max_tokens=1)
    priorities = sorted(range(length), key=lambda i: (i < 4 or i == length - 1, i % 4 == 0, i), reverse=True)
    assert reply.trace.kept.tolist() == sorted(priorities[:budget])
