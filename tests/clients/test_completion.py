import json

from gmsa_jax.chat import ToolCall
from gmsa_jax.clients import Completion, LocalClient, Usage
from gmsa_jax.generate.sampling import Sampling


def test_a_completion_survives_json():
    call = ToolCall("f", {"x": 1}, "c1", {"extra_content": {"a": "b"}})
    completion = Completion("Blue", "tool_calls", Usage(2, 3, 4), {"drafts": 2}, "Hm", (call,), {"vendor": [1]})
    restored = Completion.from_dict(json.loads(json.dumps(completion.to_dict())))
    assert restored == completion
    assert restored.usage.total_tokens == 7


def test_a_local_completion_matches_the_models_reply(lm):
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of Spain?", "Why?")]
    replies, expected = LocalClient(lm, 2).complete(chats, Sampling(max_tokens=6)), lm.generate(chats, max_tokens=6)
    assert [(r.text, r.finish, r.usage) for r in replies] == [
        (e.text, e.finish, (1, len(lm.encode(chat)), len(e.tokens))) for e, chat in zip(expected, chats, strict=True)
    ]
