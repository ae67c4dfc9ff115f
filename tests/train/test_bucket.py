from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.loop import train
from tests.train.jobs import get_unshare_command, start_script, wait_for_result, write_job


def test_a_run_in_a_bucket_resumes_past_a_partial_checkpoint_and_ends_like_one_on_a_disk(
    tiny_model_directory, tmp_path
):
    job = write_job(tmp_path, tiny_model_directory)
    report, _ = wait_for_result(start_script("tests.train.bucket_script", job, prefix=get_unshare_command("--net")))
    assert report["statuses"] == [143, 0, 0, 0] and report["saved"] == 2 and report["kl"] > 0
    assert report["files"] == [
        "checkpoints",
        "config.yaml",
        "manifest.json",
        "metrics.json",
        "report.html",
        "tensorboard",
    ]
    assert report["losses"] == [record["loss"] for record in train(TrainConfig.load(job)).records()]
