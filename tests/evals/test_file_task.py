import json
from pathlib import Path

import pytest

from gmsa_jax.cli.main import main
from gmsa_jax.runs.run_directory import Run
from tests.clients.server import serving


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_row(content, check, **fields):
    return {"messages": [{"role": "user", "content": content}], "check": check, **fields}


def write_rows(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def evaluate_files(server, *files):
    model = f"models.m.api={{url: '{server.endpoint().url}', model: mock}}"
    return main(["eval", *(f"--task={file}" for file in files), model, "out=run"])


def test_rows_are_checked_and_scored_by_file_and_category():
    write_rows(
        "a.jsonl",
        build_row("paris", {"contains": "Paris"}, id="france", category="europe", system="Be brief."),
        build_row("comparison", {"contains": "Paris"}, category="europe"),
        build_row("in paris today", [{"contains": "Paris"}, {"max_words": 2}]),
    )
    write_rows("b.jsonl", build_row("paris is what you must now repeat", {"contains": "Paris"}))
    with serving() as server:  # Replies with the last message in upper case.
        assert evaluate_files(server, "a.jsonl", "b.jsonl") == 0
    assert {r["item"]: [check["verdict"] for check in r["checks"]] for r in Run("run").records()} == {
        "a.jsonl/france": ["pass"],
        "a.jsonl/2": ["fail"],
        "a.jsonl/3": ["pass", "fail"],
        "b.jsonl/1": ["invalid"],
    }
    metrics = json.loads(Path("run/metrics.json").read_text())["file_task"]["models"]["m"]
    expected = {"passed": 1 / 4, "passed@a.jsonl": 1 / 3, "passed@b.jsonl": 0, "passed@europe": 1 / 2, "invalid": 1 / 4}
    assert {name: estimate["value"] for name, estimate in metrics.items()} == pytest.approx(expected)
    assert [{"role": "system", "content": "Be brief."}] in [body["messages"][:1] for body in server.bodies]


def test_a_changed_check_does_not_resume_and_a_deleted_file_still_reports(capsys):
    write_rows("a.jsonl", build_row("paris", {"contains": "Paris"}))
    with serving() as server:
        assert evaluate_files(server, "a.jsonl") == 0
        write_rows("a.jsonl", build_row("paris", {"contains": "Rome"}))
        assert evaluate_files(server, "a.jsonl") == 2
    assert "data.file_task" in capsys.readouterr().err
    Path("a.jsonl").unlink()
    assert main(["report", "run"]) == 0
    assert "passed: 1.00 [0.21, 1.00] for m" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (build_row("Hi", None), 'needs a "check"'),
        (build_row("Hi", {"contanis": "x"}), "contains"),
        (build_row("Hi", 7), "check"),
        (build_row("Hi", "no_emoji", sytem="Be brief."), "sytem"),
        ({"messages": [{"role": "assistant", "content": "Hi"}], "check": "no_emoji"}, "must be a user or tool message"),
    ],
)
def test_a_bad_row_is_named_before_any_request(row, message, capsys):
    write_rows("a.jsonl", build_row("Hi", "no_emoji"), row)
    with serving() as server:
        assert evaluate_files(server, "a.jsonl") == 2
    error = capsys.readouterr().err
    assert "a.jsonl, line 2: " in error and message in error
    assert not server.bodies and not Path("run").exists()


def test_a_local_model_gives_the_replies_of_generate_and_an_overlong_row_is_named(lm, tiny_model_directory, capsys):
    rows = [build_row("Name a city.", {"contains": "Paris"}), build_row("Hello", "no_emoji")]
    write_rows("a.jsonl", *rows)
    write_rows("long.jsonl", rows[0], build_row("a b " * lm.max_length, "no_emoji"))
    command = [
        "eval",
        "--model",
        str(tiny_model_directory),
        "runtime.dtype=float32",
        "file_task.max_tokens=4",
        "mesh.fsdp=1",
    ]
    assert main([*command, "--task", "long.jsonl"]) == 2
    assert "long.jsonl, line 2: " in capsys.readouterr().err
    assert main([*command, "--task", "a.jsonl"]) == 0
    expected = [(tiny_model_directory.name, r.text) for r in lm.generate([r["messages"] for r in rows], max_tokens=4)]
    assert [(record["model"], record["reply"]) for record in Run("runs/eval").records()] == expected
