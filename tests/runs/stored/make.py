"""Writes an archive of run directories with the importable release: python make.py FILE.tar.xz

Each run is truncated, and `expected.json` holds the results of the complete run.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import gmsa_jax as gmsa
from gmsa_jax.evals.run import EvalConfig, evaluate
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.loop import train
from tests import tiny

with tempfile.TemporaryDirectory() as temporary:
    root = Path(temporary).resolve()
    common = {"runtime": {"dtype": "float32"}, "mesh": tiny.ONE_DEVICE}
    settings = {
        "out": f"{root}/train",
        "model": str(tiny.write_model(root / "model")),
        "adapter": {"rank": 2},
        "data": {"conversations": 6, "rows": 1, "length": 448, "ordinary_length": 192},
        "calibration": {"tokens": 600},
        "optimizer": {"steps": 4},
        "logging": {"checkpoint_every": 2},
    }
    losses = [record["loss"] for record in train(TrainConfig.parse(common | settings)).records()]
    gmsa.export(root / "train", root / "export")
    lm = gmsa.load(root / "export", dtype="float32", mesh=tiny.ONE_DEVICE)
    logits = np.asarray(lm.logits([[5, 6, 7, 8]], [[0, 1, 1, 0]]))[0, -1, :8].tolist()
    settings = {"out": f"{root}/eval", "models": {"m": f"{root}/export"}}
    run = evaluate(EvalConfig.parse(common | settings | {"hierarchy": {"conversations": 2, "max_tokens": 4}}))
    replies = {record["id"]: record["reply"] for record in run.records()}

    shutil.rmtree(root / "train/checkpoints/4")
    for name in ("train", "eval"):
        file = root / name / "records.jsonl"
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:3]))
    (root / "model/model.safetensors").unlink()  # tests/tiny.py generates the same weights.
    for file in (*root.glob("*/*.json"), *root.glob("*/*.yaml")):
        file.write_text(file.read_text().replace(str(root), "ROOT"))
    (root / "expected.json").write_text(json.dumps({"losses": losses, "logits": logits, "replies": replies}))
    with tarfile.open(sys.argv[1], "w:xz") as archive:
        archive.add(root, ".")
