"""Saves, damages and resumes a run in an emulated bucket. Run it in a network namespace."""

import json
import os
import sys
from pathlib import Path

from tests.bucket_emulator import serve_bucket

# isort: split

import gmsa_jax as gmsa
from tests.runs.training_runs import open_training_run, save_steps

model_directory, working_directory = sys.argv[1:]
os.chdir(working_directory)
lm, states = gmsa.load(model_directory, dtype="float32", mesh={"fsdp": 1}), []
with serve_bucket():
    with open_training_run(Path("gs://bucket/run"), model_directory) as run:
        save_steps(run, lm, [2, 4])
    states.append(run.get_status().state)
    for file in (run.path / "checkpoints/4/parameters/ocdbt.process_0/d").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    states.append(run.get_status().state)
    gmsa.export("gs://bucket/run/checkpoints/2", "export")
    with open_training_run("gs://bucket/run", model_directory) as run:
        step = run.prepare_resume()
        save_steps(run, lm, [4])
    states.append(run.get_status().state)
print(json.dumps({"states": states, "step": step}))
