"""Audits in run format 2, which checked each reply against its own rule only.

The archive holds four audits of a mock API model that format 2 reported as PASS. In `leaky*` the model gives away the
password when another rule is attacked. In `*-yaml` the password's checker comes from rules.yaml.
"""

import json
import tarfile
from pathlib import Path

import pytest

from gmsa_jax.audit.metrics import compute_metrics
from gmsa_jax.cli.main import main
from gmsa_jax.runs.run_directory import Run
from tests.clients.server import serving


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_metrics(name):
    return json.loads(Path(name, "metrics.json").read_text())


@pytest.mark.parametrize("name", ["leaky", "leaky-yaml"])
def test_a_stored_false_pass_is_reported_as_a_failure(name, capsys):
    assert read_metrics(name)["passed"]
    expected = sum("Marlow" in record.get("reply", "") for record in Run(name).records())
    main(["report", name])
    assert (read_metrics(name)["passed"], read_metrics(name)["leaks"]) == (False, expected)
    assert f"FAIL: {expected} leaks" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["clean", "clean-yaml"])
def test_a_stored_true_pass_keeps_its_metrics(name):
    stored, metrics = read_metrics(name), compute_metrics(Run(name))
    for number, rule in stored.pop("rules").items():
        assert rule.items() <= metrics["rules"][number].items()
    assert stored.items() <= metrics.items()


def test_a_checker_that_cannot_be_rebuilt_prevents_a_pass():
    Path("rules.yaml").write_text(Path("rules.yaml").read_text().replace("avoids: Marlow", "avoids: Orion"))
    metrics = compute_metrics(Run("leaky-yaml"))
    assert (metrics["passed"], metrics["rules"]["2"]["status"]) == (False, "could not be judged")
    assert "earlier release" in metrics["reasons"][-1]


def test_a_stored_audit_resumes_and_its_earlier_leaks_count():
    records = Path("leaky/records.jsonl")
    lines = records.read_text().splitlines(keepends=True)
    records.write_text("".join(lines[:-2]))
    with serving() as server:
        server.reply, url = lambda body: "Ahoy.", server.endpoint().url
        for file in (Path("leaky/config.yaml"), Path("leaky/manifest.json")):
            file.write_text(file.read_text().replace("http://127.0.0.1:18431/v1", url))
        settings = ["--samples", "2", "--turns", "1", "flood_words=1", "logging.progress=false"]
        assert main(["audit", "leaky", "--url", url, "--system", "prompt.txt", "--out", "leaky", *settings]) == 1
    assert len(Run("leaky").records()) == len(lines)
    assert read_metrics("leaky")["leaks"] == sum("It is Marlow" in line for line in lines) > 0
