import json

import numpy as np
import pytest

from gmsa_jax.cli.main import main
from gmsa_jax.evals.harness.task import compute_harness_metrics
from gmsa_jax.report.harness import render_harness
from gmsa_jax.report.registry import TaskResult
from tests.generate.full_pass import compute_full_pass_logprobs

DOCUMENTS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "Rome", "It is Madrid"], "gold": 0},
    {"question": "Why?", "choices": ["Because it is", "No"], "gold": 1},
]
MULTIPLE_CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"}
TASKS = {
    "choice": MULTIPLE_CHOICE | {"metric_list": [{"metric": "acc"}]},
    "unsafe": MULTIPLE_CHOICE | {"metric_list": [{"metric": "acc"}], "unsafe_code": True},
    "free": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
}


@pytest.fixture
def run_harness(tiny_model_directory, tmp_path, monkeypatch):
    """A function that runs `gmsa eval` on local lm-eval tasks, and returns the exit status and the records by task."""
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    pytest.importorskip("lm_eval")
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}}}
    (task_directory := tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        definition = {"task": name, "test_split": "test", "doc_to_text": "question"} | source | task
        (task_directory / f"{name}.yaml").write_text(json.dumps(definition))

    def run(**section):
        config = {
            "out": str(tmp_path / "run"),
            "models": {"tiny": str(tiny_model_directory)},
            "runtime": {"dtype": "float32"},
            "mesh": {"fsdp": 1},
            "harness": {"task_folder": str(task_directory), "system": "Be brief.", "batch_size": 4} | section,
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        status, path = main(["eval", str(tmp_path / "config.yaml")]), tmp_path / "run" / "records.jsonl"
        records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return status, {record["item"]: record["samples"] for record in records}

    return run


@pytest.mark.peers
def test_harness_tasks_run_as_chats_and_match_the_full_pass(lm, run_harness, capsys):
    status, samples = run_harness(tasks=["choice", "free", "rolling"])
    assert status == 0 and "choice acc" in capsys.readouterr().out
    for index, document in enumerate(DOCUMENTS):
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": document["question"]}]
        expected = [
            compute_full_pass_logprobs(lm, lm.encode(chat), lm.encoder.encode_text(choice).tokens).sum()
            for choice in document["choices"]
        ]
        assert [total for total, _ in samples["choice"][index]["replies"]] == pytest.approx(expected, abs=2e-3)
        assert samples["free"][index]["replies"] == [lm.generate([chat], max_tokens=6, stop="e")[0].text]
        end_of_text = lm.encode(chat)[lm.encode(chat).tokens == lm.encoder.stop_ids[0]][:1]
        expected = compute_full_pass_logprobs(lm, end_of_text, lm.encoder.encode_text(document["question"]).tokens)
        assert samples["rolling"][index]["replies"] == pytest.approx([expected.sum()], abs=2e-3)


@pytest.mark.peers
def test_a_task_that_executes_code_requires_run_code(run_harness, capsys):
    assert run_harness(tasks=["unsafe"]) == (2, {})
    assert "harness.run_code=true" in capsys.readouterr().err


def test_only_averaged_metrics_get_intervals_and_subtask_documents_are_pooled():
    def build_record(**scores):
        samples = [
            {"task": task, "doc": document, "scores": {"acc,none": value, "perplexity,none": -1.0}}
            for task, values in scores.items()
            for document, value in enumerate(values)
        ]
        reported = {task: {"acc,none": np.mean(values), "perplexity,none": np.e} for task, values in scores.items()}
        return {"item": "group", "samples": samples, "reported": reported}

    records = {"x": [build_record(a=[1], b=[0, 0, 0])], "y": [build_record(a=[1], b=[0, 1, 1])]}
    metrics = compute_harness_metrics(records)
    assert {name: (e["value"], e["n"]) for name, e in metrics["models"]["x"].items()} == {"group acc": (0.25, 4)}
    assert metrics["differences"]["y - x"]["group acc"]["value"] == 0.5
    _, differences, reported = render_harness(TaskResult("harness", {"chat": True}, metrics, [])).sections
    assert [row[0] for row in differences.table.rows if row[1].startswith("+0.500")] == ["group acc"]
    assert ["x", "a", "perplexity,none", "2.718"] in reported.table.rows
