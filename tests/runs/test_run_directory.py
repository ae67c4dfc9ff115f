import json
import shutil
import subprocess
import sys
from typing import ClassVar

import pytest

from gmsa_jax import GmsaError
from gmsa_jax.core.config import Config
from gmsa_jax.core.mesh import MeshConfig
from gmsa_jax.runs.run_directory import Run, apply_stored_defaults


class Calibration(Config):
    tokens: int = 8
    margin: float = 2.0


class JobConfig(Config):
    previous_defaults: ClassVar = {"calibration.margin": 0.0}

    seed: int = 0
    model: str = "a"
    mesh: MeshConfig = MeshConfig()
    calibration: Calibration = Calibration()


def open_run(path, config=None, inputs=None):
    return Run.open_for_writing(path, "eval", config or JobConfig(), inputs or {"data": "abc"})


def write_format_2_run(path, config_text, inputs):
    manifest = {"format_version": 2, "kind": "eval", "inputs": inputs, "environments": []}
    (path / "manifest.json").write_text(json.dumps(manifest))
    (path / "config.yaml").write_text(config_text)


def test_partial_last_record_is_dropped_and_the_others_are_kept(tmp_path):
    with open_run(tmp_path) as run:
        run.append([{"id": "a", "text": "line\u2028break\n"}])
    with (tmp_path / "records.jsonl").open("a") as file:
        file.write('{"id": "b", "te')
    assert [record["id"] for record in Run(tmp_path).records()] == ["a"]
    with open_run(tmp_path, JobConfig().replace(mesh={"data": 2})) as run:
        run.append([{"id": "b"}])
        run.update_environment(attention="tiled")
        run.append([])
    assert Run(tmp_path).records() == [{"id": "a", "text": "line\u2028break\n"}, {"id": "b"}]
    assert [entry.get("attention") for entry in Run(tmp_path).manifest["environments"]] == [None, "tiled"]


def test_second_writer_is_refused(tmp_path):
    with open_run(tmp_path), pytest.raises(GmsaError, match="Another process is writing"), open_run(tmp_path):
        pass


@pytest.mark.parametrize("content", ['{"format_version": 2}', "[]", "not JSON"])
@pytest.mark.parametrize("names", [["config.yaml"], ["manifest.json"], ["notes.txt"], ["config.yaml", "manifest.json"]])
def test_directory_with_foreign_files_is_refused_and_unchanged(tmp_path, names, content):
    for name in names:
        (tmp_path / name).write_text(content)
    with pytest.raises(GmsaError, match=r"not a run directory and not empty|manifest\.json is"), open_run(tmp_path):
        pass
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == dict.fromkeys(names, content)


@pytest.mark.parametrize("name", ["tensorboard/events", "api_cache/run_id"])
def test_error_before_the_first_record_leaves_the_directory_reusable(tmp_path, name):
    with pytest.raises(GmsaError), open_run(tmp_path):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
        raise GmsaError("too long")
    with open_run(tmp_path, JobConfig(seed=1)) as run:
        assert run.config["seed"] == 1


@pytest.mark.parametrize(
    ("config", "inputs", "message"),
    [
        (JobConfig(seed=1), None, "config: seed was 0 and is now 1"),
        (JobConfig(model="b"), None, "config: model was 'a'"),
        (None, {"data": "abd"}, "input: data was 'abc' and is now 'abd'"),
        (None, {"data": "abc", "judge": "x"}, "input: judge was None"),
    ],
)
def test_different_config_or_input_is_named(tmp_path, config, inputs, message):
    with open_run(tmp_path):
        pass
    with pytest.raises(GmsaError, match=message), open_run(tmp_path, config, inputs):
        pass


def test_format_2_run_identifies_a_local_model_by_its_path(tmp_path):
    write_format_2_run(tmp_path, "calibration: {margin: 2}", {"model": {"name": "/a", "revision": None}})
    with open_run(tmp_path, inputs={"model": {"name": "/a", "revision": None, "weights": "1"}}):
        pass
    moved = {"model": {"name": "/b", "revision": None, "weights": "1"}}
    with pytest.raises(GmsaError, match=r"model\.name was '/a'"), open_run(tmp_path, inputs=moved):
        pass


@pytest.mark.parametrize(("stored", "expected"), [("", 0.0), (", margin: 0", 0.0), (", margin: 1.5", 1.5)])
def test_stored_run_keeps_a_default_that_has_changed(tmp_path, stored, expected):
    write_format_2_run(tmp_path, f"calibration: {{tokens: 4{stored}}}", {"data": "abc"})
    for config in (JobConfig.load(None, ["calibration.tokens=4"]), JobConfig().replace(calibration={"tokens": 4})):
        assert apply_stored_defaults(tmp_path / "new", config).calibration.margin == 2
        resumed = apply_stored_defaults(tmp_path, config)
        with open_run(tmp_path, resumed) as run:
            assert resumed.calibration.margin == run.parse_config(JobConfig).calibration.margin == expected
    explicit = apply_stored_defaults(tmp_path, JobConfig.load(None, ["calibration={tokens: 4, margin: 2}"]))
    with pytest.raises(GmsaError, match=r"calibration\.margin was"), open_run(tmp_path, explicit):
        pass


def test_newer_format_is_refused(tmp_path):
    with open_run(tmp_path):
        pass
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(GmsaError, match="newer gmsa-jax"):
        Run(tmp_path)


def test_read_only_file_system_is_refused_with_one_message(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("Mount namespaces are not allowed.")
    # The model does not exist, so the message shows that the output is checked before the model is loaded.
    script = 'mount --bind -o ro "$1" "$1" && "$0" -m gmsa_jax eval models.a=./missing/model drift={} "out=$1/run"'
    process = subprocess.run([*unshare, "sh", "-c", script, sys.executable, tmp_path], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (2, f"gmsa: Cannot write {tmp_path}/run: {tmp_path} is read-only.\n")
