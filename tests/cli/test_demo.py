import argparse

import pytest

from gmsa_jax.cli import demo
from gmsa_jax.core.errors import GmsaError


def run_demo(output_directory, monkeypatch):
    """Return the directories that the demo passes to training and evaluation, without running either."""
    directories = []
    for name in ("train", "evaluate"):
        monkeypatch.setattr(demo, name, lambda config, loader: directories.append(config.out))
    monkeypatch.setattr(demo, "write_report", lambda run: "")
    parser = argparse.ArgumentParser()
    demo.add_arguments(parser)
    demo.main(parser.parse_args(["--out", str(output_directory)]))
    return directories


def test_an_occupied_output_directory_is_refused_before_training(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("Keep this.")
    with pytest.raises(GmsaError, match=r"not empty \(notes.txt\)"):
        run_demo(tmp_path, monkeypatch)


def test_a_bucket_url_does_not_become_a_local_path(monkeypatch):
    monkeypatch.setattr(demo, "check_output_directory", lambda path, kind: None)  # It would contact the bucket.
    assert run_demo("gs://bucket/demo", monkeypatch) == [f"gs://bucket/demo{name}" for name in ("/lora", "/gmsa", "")]
