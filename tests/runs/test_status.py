import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import gmsa_jax as gmsa
from gmsa_jax import GmsaError
from gmsa_jax.core.config import Config
from gmsa_jax.runs import checkpoints
from gmsa_jax.runs.models import identify_model
from gmsa_jax.runs.run_directory import Run
from tests.runs.training_runs import create_parameters, open_training_run, save_steps


class SeedConfig(Config):
    seed: int = 0


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_model_directory, lm):
    with open_training_run(tmp_path_factory.mktemp("runs") / "try #2 ?%20", tiny_model_directory) as run:
        save_steps(run, lm, [2, 4])
    return run.path


@pytest.fixture
def run_path(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / finished_run.name)


def assert_exports_step(name, output_directory, lm, step):
    gmsa.export(name, output_directory, "gmsa")
    np.testing.assert_equal(load_file(output_directory / "gmsa_adapter.safetensors"), create_parameters(lm, step))


def assert_refused(run_path, message):
    for use_model in (gmsa.load, identify_model, lambda name: gmsa.export(name, run_path.parent / "refused")):
        with pytest.raises(GmsaError, match=message):
            use_model(str(run_path))
    assert not (run_path.parent / "refused").exists()


def test_finished_run_names_its_last_step(run_path, tmp_path, lm):
    assert Run(run_path).get_status() == ("finished", "")
    assert_exports_step(run_path, tmp_path / "last", lm, 4)
    assert_exports_step(run_path / "checkpoints/2", tmp_path / "earlier", lm, 2)
    with pytest.raises(GmsaError, match=r"no checkpoint '3'\. Its steps: 2, 4"):
        gmsa.load(run_path / "checkpoints/3")


def test_unfinished_run_is_refused_unless_a_step_is_named(run_path, tmp_path, lm):
    shutil.rmtree(run_path / "checkpoints/4")
    assert Run(run_path).get_status().state == "unfinished"
    assert_refused(run_path, "unfinished: its last checkpoint is step 2 of 4.*checkpoints/2$")
    assert_exports_step(run_path / "checkpoints/2", tmp_path / "export", lm, 2)


@pytest.mark.parametrize("operation", ["delete", "empty", "halve"])
def test_damage_to_any_checkpoint_file_is_detected_or_harmless(run_path, lm, operation):
    checkpoint, damaged_count, expected = run_path / "checkpoints/4", 0, create_parameters(lm, 4)
    for file in [path for path in checkpoint.rglob("*") if path.is_file() and "optimizer" not in path.parts]:
        content = file.read_bytes()
        if operation == "delete":
            file.unlink()
        else:
            os.truncate(file, 0 if operation == "empty" else len(content) // 2)
        if damage := checkpoints.find_damage(checkpoint):
            assert str(checkpoint) in damage
            damaged_count += 1
        else:
            restored = checkpoints.restore_checkpoint(run_path, 4, {"parameters": None})
            np.testing.assert_equal(restored["parameters"], expected)
        file.write_bytes(content)
    assert damaged_count >= 5


@pytest.mark.parametrize("item", ["parameters", "optimizer"])
def test_resuming_skips_a_truncated_checkpoint_and_saves_its_step_again(
    run_path, tmp_path, tiny_model_directory, lm, capsys, item
):
    for file in (run_path / "checkpoints/4" / item).glob("ocdbt.process_0/d/*"):
        os.truncate(file, 100)
    assert Run(run_path).get_status().state == "damaged"
    assert_refused(run_path, f"checkpoints/4 is damaged: a file under {item}/.*checkpoints/2$")
    with open_training_run(run_path, tiny_model_directory) as run:
        assert run.prepare_resume() == 2
        assert "checkpoints/4 is damaged" in capsys.readouterr().err
        save_steps(run, lm, [4])
    assert (run_path / "checkpoints/damaged-4.orbax" / item).is_dir()
    assert_exports_step(run_path, tmp_path / "export", lm, 4)


@pytest.mark.parametrize(("content", "message"), [("", "records of 4 of its"), ("[]\n", "line 1"), ("{x\n", "line 1")])
def test_lost_records_damage_a_run_but_not_its_steps(run_path, tmp_path, tiny_model_directory, lm, content, message):
    (run_path / "records.jsonl").write_text(content)
    assert_refused(run_path, message)
    with pytest.raises(GmsaError, match=message), open_training_run(run_path, tiny_model_directory) as run:
        run.prepare_resume()
    assert_exports_step(run_path / "checkpoints/4", tmp_path / "export", lm, 4)


@pytest.mark.parametrize("name", ["try [2]", "a*/run"])
def test_path_that_orbax_would_glob_is_refused_before_training(tmp_path, tiny_model_directory, name):
    with pytest.raises(GmsaError, match="glob pattern"), open_training_run(tmp_path / name, tiny_model_directory):
        pass
    assert not list(tmp_path.iterdir())


def test_evaluation_is_finished_only_after_its_writer_exits_normally(tmp_path):
    with pytest.raises(KeyboardInterrupt), Run.open_for_writing(tmp_path, "eval", SeedConfig(), {}) as run:
        run.append([{"id": "a"}])
        raise KeyboardInterrupt
    Run(tmp_path).write_metrics({})
    assert Run(tmp_path).get_status().state == "unfinished"
    with Run.open_for_writing(tmp_path, "eval", SeedConfig(), {}) as run:
        run.append([{"id": "b"}])
    assert Run(tmp_path).get_status().state == "finished"
    os.truncate(tmp_path / "records.jsonl", 15)
    state, message = Run(tmp_path).get_status()
    assert state == "damaged" and "1 of the 2 records" in message


def test_format_2_evaluation_without_metrics_stays_unfinished_after_a_report(tmp_path):
    manifest = {"format_version": 2, "kind": "eval", "inputs": {}, "environments": []}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "config.yaml").write_text("seed: 0")
    (tmp_path / "records.jsonl").write_text('{"id": "a"}\n')
    Run(tmp_path).write_metrics({})
    states = [Run(tmp_path).get_status(count).state for count in (None, 2, 1)]
    assert states == ["unfinished", "unfinished", "finished"]
