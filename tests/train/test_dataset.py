import json

import jax
import numpy as np
import pytest

import gmsa_jax as gmsa
from gmsa_jax import GmsaError
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.objective import build_dataset
from tests import tiny

CHAT = [
    {"role": "system", "content": "Be café-brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yo"},
]
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "x", "parameters": {}}}]


def create_dataset(lm, **data):
    return build_dataset(TrainConfig.parse({"data": {"length": 64} | data, "optimizer": {"kl_weight": 0}}), lm)


def write_dataset(lm, file, content, **data):
    file.write_bytes(content.encode())
    return create_dataset(lm, path=str(file), **data)


def test_a_file_saved_on_windows_gives_the_same_batches_with_loss_on_replies_only(lm, tmp_path):
    line = json.dumps({"messages": CHAT, "source": "x"}, ensure_ascii=False)
    clean = write_dataset(lm, tmp_path / "clean", f"{line}\n")
    windows = write_dataset(lm, tmp_path / "windows", f"\ufeff\r\n{line}\r\n\r\n")
    jax.tree.map(np.testing.assert_array_equal, clean.get_rows(0, 2), windows.get_rows(0, 2))
    ((rows, targets),) = clean.get_rows(0, 1)
    assert lm.encoder.tokenizer.decode(rows.tokens[targets]) == "Yo<|im_end|>"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{oops", "not valid JSON"),
        ('{"text": "hi"}', 'Expected an object with a "messages" list'),
        ('[{"role": "robot", "content": "x"}]', ".*robot"),
        (json.dumps(CHAT[:2]), "The conversation has no assistant reply"),
        (json.dumps(CHAT * 9), "It has .* tokens, and nothing is truncated. Raise data.length"),
        (json.dumps([{"role": "user", "content": "word " * 10**6}, CHAT[2]]), "It has more than 64 tokens"),
        (json.dumps({"messages": CHAT, "tools": TOOLS}), ".*chat template .*tools"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_file_and_line(lm, tmp_path, line, message):
    with pytest.raises(GmsaError, match=f"chat.jsonl, line 2: {message}"):
        write_dataset(lm, tmp_path / "chat.jsonl", f"{json.dumps(CHAT)}\n{line}\n")


def test_a_rows_tools_are_encoded_as_transformers_encodes_them(tmp_path):
    directory = tiny.write_model(tmp_path / "model")
    header = "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    settings = json.loads((directory / "tokenizer_config.json").read_text()) | {"chat_template": header + tiny.TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    lm = gmsa.load(directory, dtype="float32", mesh=tiny.ONE_DEVICE)
    dataset = write_dataset(lm, tmp_path / "chat.jsonl", json.dumps({"messages": CHAT, "tools": TOOLS}), length=256)
    ((rows, _),) = dataset.get_rows(0, 1)
    expected = lm.encoder.tokenizer.apply_chat_template(CHAT, tools=TOOLS, tokenize=False)
    assert "get_weather" in expected == lm.encoder.tokenizer.decode(rows.tokens[rows.segment_ids != 0])


def test_a_file_that_changes_during_training_is_an_error(lm, tmp_path):
    dataset = write_dataset(lm, tmp_path / "chat.jsonl", json.dumps(CHAT))
    (tmp_path / "chat.jsonl").write_text(json.dumps(CHAT).replace("Yo", "No"))
    with pytest.raises(GmsaError, match="line 1 has changed since training started"):
        dataset.get_rows(0, 1)


def test_a_mixture_gives_each_source_its_share_of_rows_and_counts_skipped_conversations(lm, tmp_path):
    for reply in ("Yo", "Maple"):
        chat = [*CHAT[:-1], {"role": "assistant", "content": reply}]
        (tmp_path / reply).write_text(f"{json.dumps(chat)}\n{json.dumps(chat * 9)}\n")
    mixture = [{"path": str(tmp_path / "Yo"), "weight": 3}, {"path": str(tmp_path / "Maple")}]
    dataset = create_dataset(lm, mixture=mixture, too_long="skip")
    ((rows, targets),) = dataset.get_rows(0, 40)
    replies = [lm.encoder.tokenizer.decode(row[mask]) for row, mask in zip(rows.tokens, targets, strict=True)]
    assert (replies.count("Yo<|im_end|>"), replies.count("Maple<|im_end|>")) == (30, 10)
    assert [examples.skipped_count for examples in dataset.examples.values()] == [1, 1]


def test_a_pair_that_exceeds_the_row_length_is_refused(lm):
    config = TrainConfig.parse({"data": {"conversations": 1}, "optimizer": {"dpo_beta": 0.1, "kl_weight": 0}})
    pair_length = sum(build_dataset(config, lm).examples["pairs"].lengths)
    with pytest.raises(GmsaError, match=rf"2 conversations has {pair_length} tokens.*Raise data\.length"):
        build_dataset(config.replace(data={"length": pair_length - 1}), lm)


def test_the_batches_do_not_depend_on_the_adapter(lm, typed_lm):
    config = TrainConfig.parse({"seed": 3, "data": {"conversations": 4, "length": 448, "gap_share": 1}})
    control, gated = (build_dataset(config, model).get_rows(5, 2) for model in (lm, typed_lm))
    jax.tree.map(np.testing.assert_array_equal, control, gated)
    assert control[1].rows.positions.max() > config.data.ordinary_length
