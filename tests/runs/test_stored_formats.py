"""Runs and exports of every format open, load and resume. `stored/make.py` writes the archives."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import gmsa_jax as gmsa
from gmsa_jax.cli.main import main
from gmsa_jax.runs.run_directory import FORMAT_VERSION, Run


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1), ids="format {}".format)
def root(request, tmp_path_factory, tiny_model_directory):
    root = tmp_path_factory.mktemp("stored").resolve()
    with tarfile.open(Path(__file__).parent / "stored" / f"format-{request.param}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    (root / "model/model.safetensors").write_bytes((tiny_model_directory / "model.safetensors").read_bytes())
    for file in (*root.glob("*/manifest.json"), *root.glob("*/config.yaml"), root / "export/gmsa_config.json"):
        file.write_text(file.read_text().replace("ROOT", str(root)))
    assert Run(root / "train").format_version == request.param
    return root


def read_expected(root, name):
    return json.loads((root / "expected.json").read_text())[name]


def test_training_resumes_and_the_run_and_its_export_give_the_stored_logits(root, capsys):
    assert main(["report", str(root / "train")]) == 0
    assert "unfinished: its last checkpoint is step 2 of 4" in " ".join(capsys.readouterr().out.split())
    assert main(["train", str(root / "train/config.yaml")]) == 0
    losses = [record["loss"] for record in Run(root / "train").records()]
    np.testing.assert_allclose(losses, read_expected(root, "losses"), rtol=1e-4)
    for name in ("train", "export"):
        logits = gmsa.load(root / name, dtype="float32", mesh={"fsdp": 1}).logits([[5, 6, 7, 8]], [[0, 1, 1, 0]])
        np.testing.assert_allclose(logits[0, -1, :8], read_expected(root, "logits"), atol=2e-3)


def test_evaluation_resumes(root):
    assert main(["eval", str(root / "eval/config.yaml")]) == 0
    run = Run(root / "eval")
    assert {record["id"]: record["reply"] for record in run.records()} == read_expected(root, "replies")
    assert run.get_status().state == "finished"
