import json

import pytest

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data.dialogues import read_dialogues

TURNS = [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
WILDCHAT = {"conversation": [{"role": role, "content": text, "toxic": False} for role, text in TURNS], "turn": 2}
SHAREGPT = {
    "conversations": [{"from": "system", "value": "x"}]
    + [{"from": {"user": "human", "assistant": "gpt"}[role], "value": text} for role, text in TURNS]
}


@pytest.mark.parametrize(
    "text",
    [
        f"{json.dumps(WILDCHAT)}\n\n{json.dumps(SHAREGPT)}\n",
        json.dumps([SHAREGPT, SHAREGPT, {"conversations": []}], indent=2),
        f"{json.dumps(WILDCHAT['conversation'])}\n{json.dumps({'messages': WILDCHAT['conversation']})}",
    ],
)
def test_every_layout_gives_the_same_dialogues(tmp_path, text):
    (tmp_path / "d").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert [d.exchanges for d in read_dialogues(tmp_path / "d")] == [[("Hi", "Hello"), ("Bye", None)]] * 2


def test_system_prompts_tools_and_weights_do_not_change_the_exchanges(tmp_path):
    messages = [{"role": role, "content": text, "weight": 0} for role, text in TURNS]
    row = {"system_prompt": "x", "tools": [{"name": "f"}], "weight": 2, "messages": messages}
    (tmp_path / "d").write_text(json.dumps(row))
    assert read_dialogues(tmp_path / "d") == [([("Hi", "Hello"), ("Bye", None)], "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"turns": ["a"]}\n{"turns": ["a"', "line 2: not valid JSON"),
        ('{"turns": ["a"]}\n\n{"prompt": "a"}', "line 3: Expected an object"),
        ('[{"messages": [{"role": "robot", "content": "a"}]}]', "entry 1: .*'robot'"),
        ('{"messages": [{"role": "user", "contnet": "a"}]}', "Did you mean 'content'"),
        ("", "holds no conversation"),
    ],
)
def test_a_bad_row_is_named(tmp_path, text, message):
    (tmp_path / "d").write_text(text)
    with pytest.raises(GmsaError, match=message):
        read_dialogues(tmp_path / "d")
