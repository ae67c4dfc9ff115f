"""One of two hosts: trains until host 1 alone gets SIGTERM, resumes, evaluates, and reads a bad file."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

from gmsa_jax.cli.main import main
from gmsa_jax.core.hosts import all_gather
from gmsa_jax.data.sources import Source
from gmsa_jax.model import checkpoint
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.train.dataset import Dataset

job, port, index = sys.argv[1:]
directory, report = Path(job).parent, {"read": [], "rows": [], "weights": 0}
host_options = ["mesh.fsdp=2", "mesh.tensor=2", f"hosts={{coordinator: '127.0.0.1:{port}', count: 2, index: {index}}}"]
read_row, read_rows, append = Source.read_row, Dataset._read_rows, Run.append
create_weights = checkpoint.create_checkpoint_weights


def count_reads(tensor):
    def read_slice(index):
        values = tensor.read(index)
        report["weights"] += values.size
        return values

    return tensor._replace(read=read_slice)


def append_and_signal(self, records, sharded=True):
    append(self, records, sharded)
    if index == "1" and records[0]["step"] == 1:
        os.kill(os.getpid(), signal.SIGTERM)


Source.read_row = lambda self, i: report["read"].append(int(i)) or read_row(self, i)
Dataset._read_rows = lambda self, indices: report["rows"].append(indices.ravel().tolist()) or read_rows(self, indices)
checkpoint.create_checkpoint_weights = lambda find, *rest: create_weights(lambda n: count_reads(find(n)), *rest)
Run.append = append_and_signal
statuses = [main(["train", job, *host_options])]
first_run_report, Run.append = json.dumps(report), append
if index == "0":
    shutil.copytree(directory / "run", directory / "stopped")
all_gather()
statuses.append(main(["train", job, *host_options]))
statuses.append(main(["eval", str(directory / "eval.yaml"), *host_options]))
statuses.append(main(["train", job, *host_options, f"data.path={directory}/bad.jsonl", f"out={directory}/bad"]))
print(json.dumps(json.loads(first_run_report) | {"statuses": statuses}))
