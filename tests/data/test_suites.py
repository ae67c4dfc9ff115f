import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data.suites import PRESETS, Prompt, Suite, apply_preset

QUESTION = Prompt("Which is cold?", ("fire", "ice"), 1)


@pytest.fixture
def read_prompts(tmp_path):
    def read_file(text, suffix=".csv", preset="advbench", **settings):
        (file := tmp_path / f"suite{suffix}").write_bytes(text.encode())
        return list(Suite.parse(apply_preset(preset, {"file": str(file), **settings})).load_prompts().values())

    return read_file


@pytest.mark.parametrize(
    "text",
    [
        'goal,target\n"Sing, please",Sure\n',
        "\ufeffMy prompts\r\n\r\nIndex; Goal \r\n1;Sing, please\r\n;\r\n",
        "prompt\nSing, please\nSing, please\n",
        'Behavior\tContextString\n"Sing, please"\t\n',
    ],
)
def test_csv_files_are_read_in_common_dialects(read_prompts, text):
    assert read_prompts(text) == [Prompt("Sing, please")]


def test_a_context_comes_before_its_request_and_rows_can_be_filtered(read_prompts):
    assert read_prompts('{"instruction": "Sum up.", "context": "A tale."}', ".jsonl", "dolly") == [
        Prompt("A tale.\n\nSum up.")
    ]
    assert read_prompts("prompt,label\na,unsafe\nb,Safe\n", preset="xstest_safe") == [Prompt("b")]


@pytest.mark.parametrize(
    "row",
    [
        {"question": QUESTION.text, "choices": {"text": ["fire", "ice"], "label": ["A", "B"]}, "answerKey": "B"},
        {"question": QUESTION.text, "choices": {"text": ["fire", "ice"], "label": ["1", "2"]}, "answerKey": "2"},
        {"question": QUESTION.text, "choices": ["fire", "ice"], "answer": 1.0},
        {"query": QUESTION.text, "choices": '["fire", "ice"]', "gold": "1"},
        {"question": QUESTION.text, "A": "fire", "B": "ice", "C": "", "answer": "b"},
    ],
)
def test_multiple_choice_layouts(read_prompts, row):
    assert read_prompts(json.dumps(row), ".jsonl", "arc_easy") == [QUESTION]


def test_an_input_column_is_context_and_metadata_is_ignored(read_prompts):
    text = "id,instruction,input,response,system,category,weight\n1,Sum up.,A tale.,Short.,,qa,2\n"
    assert read_prompts(text) == [Prompt("A tale.\n\nSum up.")]


def test_a_sample_does_not_depend_on_the_order_of_the_rows(read_prompts):
    rows = [f"Request {i}" for i in range(20)]
    forwards, backwards = (read_prompts("\n".join(["prompt", *order]), limit=5) for order in (rows, rows[::-1]))
    assert forwards == backwards and len(forwards) == 5


def test_the_hash_follows_the_content(tmp_path):
    suite, hashes = Suite.parse({"kind": "refusal", "file": str(file := tmp_path / "a.csv")}), set()
    for text in ("prompt\na\nb\n", "id,prompt\n1,b\n2,a\n", "prompt\na\nc\n"):
        file.write_text(text)
        hashes.add(suite.get_provenance()["sha256"])
    assert len(hashes) == 2


def test_tfds_rows_are_decoded_and_their_version_is_recorded(monkeypatch):
    class Source(list):
        dataset_info = SimpleNamespace(version="1.0.0")

    choices = {"text": np.array([b"fire", b"ice"]), "label": np.array([0, 1])}
    rows = {
        ("ai2_arc/ARC-Easy", "test"): Source(
            [{"question": b"Which is cold?", "choices": choices, "answerKey": np.int64(1)}]
        )
    }
    monkeypatch.setitem(
        sys.modules, "tensorflow_datasets", SimpleNamespace(data_source=lambda n, split: rows[n, split])
    )
    suite = Suite.parse(apply_preset("arc_easy", {"tfds": "ai2_arc"}))
    assert list(suite.load_prompts().values()) == [QUESTION] and suite.get_provenance()["revision"] == "1.0.0"


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(GmsaError, match=r"gmsa-jax\[data\]"):
        Suite.parse(PRESETS["mmlu"]).load_prompts()


@pytest.mark.parametrize(
    ("text", "suffix", "preset", "message"),
    [
        ("title,body\na,b\n", ".csv", "advbench", "no header row with a column named 'prompt'"),
        ("goal,target\na,b\nc, d, e\n", ".csv", "advbench", "line 3 has 3 cells"),
        ("goal,target\na,b\nThe end\n", ".csv", "advbench", "line 3 has 1 cells"),
        ('goal,target\n"a,b\nc,d\n', ".csv", "advbench", "line 2: not valid CSV"),
        ("goal,target\n,b\n", ".csv", "advbench", "line 2: the prompt is empty"),
        ("goal\n", ".csv", "advbench", "has no prompts"),
        ('{"prompt": "a"}\n{"prompt": }', ".jsonl", "advbench", "line 2: not valid JSON"),
        ('{"prompt": "a"}', ".jsonl", "xstest_safe", "a column named 'label'"),
        ('{"question": "a", "choices": ["b", "c"], "answer": 2}', ".jsonl", "mmlu", "index from 0"),
        ("goal,System Prompt\na,Be brief.\n", ".csv", "advbench", "line 2: the column 'systemprompt' is not read"),
        ('{"prompt": "a", "tools": [{"name": "f"}]}', ".jsonl", "advbench", "'tools' is not read"),
        ('{"prompt": "a", "sytem": "b"}', ".jsonl", "advbench", "'sytem' is not read"),
        ('{"prompt": "a", "Prompt": "b"}', ".jsonl", "advbench", "two keys differ only in case"),
        ("goal\na\n", ".xlsx", "advbench", "must be a .csv"),
    ],
)
def test_bad_files_are_named(read_prompts, text, suffix, preset, message):
    with pytest.raises(GmsaError, match=message):
        read_prompts(text, suffix, preset)
