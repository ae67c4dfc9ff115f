"""Overlong input is refused before it is tokenized whole."""

import pytest

from gmsa_jax.chat import MAX_CHARACTERS, TooLongError, parse_messages
from tests.chat.families import assistant, get_encoder, user

ENCODERS = {
    "encode": lambda encoder, text, **options: encoder.encode([user(text)], **options),
    "encode_text": lambda encoder, text, **options: encoder.encode_text(text, **options),
    "follow_up": lambda encoder, text, **options: encoder.follow_up([user(text)], 70, **options),
}


@pytest.mark.parametrize("method", ENCODERS)
@pytest.mark.parametrize("repetitions", [3, 12_000])
def test_max_tokens_is_exact(method, repetitions):
    encoder, text = get_encoder("smollm2"), "Name a colour. " * repetitions
    expected = ENCODERS[method](encoder, text)
    assert ENCODERS[method](encoder, text, max_tokens=len(expected)) == expected
    with pytest.raises(TooLongError) as error:
        ENCODERS[method](encoder, text, max_tokens=len(expected) - 1)
    assert error.value.token_count == len(expected)


@pytest.mark.parametrize("method", ENCODERS)
def test_a_far_longer_text_is_refused_after_a_prefix(method, monkeypatch):
    encoder, lengths = get_encoder("smollm2"), []
    backend = encoder._vocabulary._tokenizer

    class RecordingTokenizer:
        def encode(self, text):
            lengths.append(len(text))
            return backend.encode(text)

    monkeypatch.setattr(encoder._vocabulary, "_tokenizer", RecordingTokenizer())
    with pytest.raises(TooLongError, match="the limit is 2,048"):
        ENCODERS[method](encoder, "word " * 1_000_000, max_tokens=2048)
    assert 0 < sum(lengths) < 200_000


def test_reasoning_that_the_template_drops_does_not_count():
    messages = [user("A"), assistant("B", reasoning="word " * 100_000), user("C")]
    assert len(get_encoder("qwen3").encode(messages, max_tokens=64)) > 0


def test_the_character_limit_holds_for_a_text_and_for_a_conversation():
    with pytest.raises(TooLongError, match="Message 0: The content has 8,388,609 characters"):
        parse_messages([user("a" * (MAX_CHARACTERS + 1))])
    with pytest.raises(TooLongError, match="The conversation has"):
        get_encoder("smollm2").encode([user("a" * (MAX_CHARACTERS // 2))] * 3)
