import re

import numpy as np
import pytest

from gmsa_jax import GmsaError
from gmsa_jax.runs.checkpoints import find_latest_step
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.loop import train
from gmsa_jax.train.trainer import Trainer
from tests.train.jobs import get_unshare_command, read_checkpoint_vector, start_script, wait_for_result, write_job


@pytest.fixture(scope="module")
def job(tiny_model_directory, tmp_path_factory):
    changes = {"optimizer": {"steps": 150}, "logging": {"checkpoint_every": 3, "keep_checkpoints": 1}}
    return write_job(tmp_path_factory.mktemp("preempted"), tiny_model_directory, **changes)


@pytest.fixture(scope="module")
def reference_run(job):
    return train(TrainConfig.load(job, ["logging.checkpoint_every=1000"]))


@pytest.fixture(scope="module")
def killed(job, reference_run):
    return wait_for_result(start_script("tests.train.interrupt_script", "kills", job))[0]


def read_losses(path):
    return {record["step"]: record["loss"] for record in Run(path).records()}


def test_a_run_killed_twenty_times_ends_with_the_same_bits(job, reference_run, killed):
    assert killed["finished"] == 0 and killed["during_saves"] >= 3
    np.testing.assert_array_equal(
        read_checkpoint_vector(job.parent / "killed"), read_checkpoint_vector(reference_run.path)
    )
    assert read_losses(job.parent / "killed") == read_losses(reference_run.path)


def test_sigterm_saves_the_step_that_it_reached_and_another_mesh_resumes_from_it(job, reference_run, killed):
    stopped = job.parent / "stopped"
    assert killed["stopped"] == 143 and 0 < find_latest_step(stopped) < 150
    other = ["mesh={fsdp: 2, tensor: 2}", "optimizer.accumulation=2", "logging.checkpoint_every=1000"]
    train(TrainConfig.load(job, [f"out={stopped}", *other]))
    np.testing.assert_allclose(read_checkpoint_vector(stopped), read_checkpoint_vector(reference_run.path), atol=2e-3)


def test_a_full_disk_stops_the_run_with_a_message_and_loses_nothing(job, reference_run):
    statuses, errors = wait_for_result(
        start_script("tests.train.interrupt_script", "full_disk", job, prefix=get_unshare_command("--mount"))
    )
    assert statuses == {"full": 2, "finished": 0}
    assert re.search(r"gmsa: Cannot write .*: No space left on device\.", errors)
    np.testing.assert_array_equal(
        read_checkpoint_vector(job.parent / "after_full_disk"), read_checkpoint_vector(reference_run.path)
    )


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(job, tmp_path, monkeypatch):
    compile_steps = Trainer.compile_steps

    def compile_with_nan(*arguments):
        steps = compile_steps(*arguments)

        def run_steps(decoder, state, batches, count):
            if state.optimizer["count"] >= 4:
                state.parameters["q.lora.b"] *= np.nan
            return steps(decoder, state, batches, count)

        return run_steps

    monkeypatch.setattr(Trainer, "compile_steps", compile_with_nan)
    with pytest.raises(GmsaError, match=r"Step \d is not finite"):
        train(TrainConfig.load(job, [f"out={tmp_path}"]))
    assert (
        find_latest_step(tmp_path) == max(read_losses(tmp_path)) // 3 * 3 > 0
        and np.isfinite(read_checkpoint_vector(tmp_path)).all()
    )
