import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def test_bucket_run_resumes_past_a_truncated_checkpoint_and_writes_nothing_locally(tiny_model_directory, tmp_path):
    unshare = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("Network namespaces are not allowed.")
    command = [*unshare, sys.executable, "-m", "tests.runs.bucket", tiny_model_directory, tmp_path]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr[-4000:]
    assert json.loads(process.stdout.splitlines()[-1]) == {"states": ["finished", "damaged", "finished"], "step": 2}
    assert os.listdir(tmp_path) == ["export"]
