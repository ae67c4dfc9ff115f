"""Trains, resumes and evaluates in an emulated bucket. Run it in a network namespace, where no real host can answer."""

import json
import os
import signal
import sys

from tests.bucket_emulator import serve_bucket

# isort: split

from gmsa_jax.cli.main import main
from gmsa_jax.core.files import resolve_path
from gmsa_jax.runs.checkpoints import find_latest_step
from gmsa_jax.runs.run_directory import Run

job, out, append = sys.argv[1], "gs://bucket/run", Run.append
with serve_bucket():
    Run.append = lambda *arguments, **options: append(*arguments, **options) or os.kill(os.getpid(), signal.SIGTERM)
    statuses, Run.append = [main(["train", job, f"out={out}"])], append
    saved = find_latest_step(resolve_path(out))
    resolve_path(f"{out}/checkpoints/8/_CHECKPOINT_METADATA").write_text("{}")  # What a kill during a save leaves.
    statuses.append(main(["train", job, f"out={out}"]))
    evaluation = [f"models.trained={out}", "drift={}", "mesh.fsdp=1", "runtime.dtype=float32", "out=gs://bucket/eval"]
    statuses += [main(["eval", *evaluation]), main(["report", out])]
    report = {"statuses": statuses, "saved": saved, "losses": [record["loss"] for record in Run(out).records()]}
    report["files"] = sorted(
        entry.name for entry in resolve_path(out).iterdir() if not entry.name.startswith("records")
    )
    report["kl"] = json.loads(resolve_path("gs://bucket/eval/metrics.json").read_text())["drift"]["trained"]["kl"][
        "value"
    ]
print(json.dumps(report))
