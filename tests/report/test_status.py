import json
from pathlib import Path

import pytest

from gmsa_jax.cli.main import main
from tests.evals import scripted
from tests.report.runs import create_eval_run, edit_manifest

TASKS = {"hierarchy": {"conversations": 2, "turns": 0}}


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_run(name):
    return create_eval_run(Path(name), {name: scripted.reply_perfectly}, TASKS)


def truncate_records(run, kept_count):
    file = run.path / "records.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:kept_count]))


def convert_to_format_2(manifest):
    del manifest["record_count"]
    manifest["format_version"] = 2


@pytest.mark.parametrize(
    ("change_manifest", "state"),
    [
        (lambda manifest: None, "damaged"),
        (lambda manifest: manifest.update(record_count=None), "unfinished"),
        (convert_to_format_2, "unfinished"),
    ],
)
@pytest.mark.parametrize("options", [[], ["whole", "--out", "page.html"], ["whole", "--pool", "--out", "page.html"]])
def test_an_incomplete_run_is_named_in_the_terminal_and_on_the_page(change_manifest, state, options, capsys):
    create_run("whole")
    truncate_records(edit_manifest(create_run("partial"), change_manifest), 3)
    for _ in range(2):  # The first report must not make the run look finished.
        assert main(["report", "partial", *options]) == 0
        for text in (capsys.readouterr().out, Path("page.html" if options else "partial/report.html").read_text()):
            assert f"partial is {state}" in text and "whole is unfinished" not in text


def test_a_complete_run_of_format_2_without_metrics_is_rescored_with_no_warning(capsys):
    run = edit_manifest(create_run("old"), convert_to_format_2)
    assert main(["report", "old"]) == 0
    assert "Warning" not in capsys.readouterr().out and (run.path / "metrics.json").exists()


def test_a_run_that_lost_all_records_is_an_error(capsys):
    truncate_records(create_run("emptied"), 0)
    assert main(["report", "emptied"]) == 2
    assert "emptied is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--pool"], ["--pool", "--out", "runs/results.html"]])
def test_report_overwrites_no_file_that_was_not_named(options):
    create_run("a"), create_run("b")
    Path("runs").mkdir()
    existing = [Path("runs", name) for name in ("comparison.html", "comparison.json", "results.json")]
    for file in existing:
        file.write_text('{"mine": true}')
    assert main(["report", "a", "b", *options]) == 0
    assert {file.read_text() for file in existing} == {'{"mine": true}'}
    created = sorted(file.suffix for file in Path("runs").iterdir() if file not in existing)
    assert created == ([".html", ".json"] if options else [".html"])


def test_pooling_into_a_named_page_again_updates_its_metrics():
    create_run("a"), create_run("b")
    for runs in (["a"], ["a", "b"]):
        assert main(["report", "--pool", *runs, "--out", "page.html"]) == 0
        assert json.loads(Path("page.json").read_text())["runs"] == runs
