"""Incremental decoding, compared with the tokenizer's own decoder and with Python's UTF-8 codec."""

import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.chat.families import get_encoder, get_token_id

FRAGMENTS = ["Paris", "é", "日本", "😀", "\ufffd", " ", "  ", "\n", ".", "<0xE2>", "Ġ"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join)
# Byte-level BPE, and byte fallback with and without a stripped leading space.
TOKENIZER_KINDS = ["smollm2", "mixtral", "gemma2"]


def run_detokenizer(encoder, tokens, stop=()):
    """Return the stable text after each consumed token, and the final message."""
    detokenizer, stable_texts = encoder.create_detokenizer(stop), []
    for token in tokens:
        is_finished = detokenizer.add_token(token)
        stable_texts.append(detokenizer.stable_text)
        if is_finished:
            break
    return stable_texts, detokenizer.get_message()


def tokenize_text(encoder, text):
    return encoder.tokenizer.encode(text, add_special_tokens=False)


def assert_only_grows(texts):
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(texts)), texts


@pytest.mark.parametrize("name", TOKENIZER_KINDS)
@given(text=TEXTS)
def test_every_prefix_of_a_reply_decodes_to_a_prefix_of_its_text(name, text):
    encoder = get_encoder(name)
    tokens = tokenize_text(encoder, text)
    expected = encoder.tokenizer.decode(tokens)
    stable_texts, message = run_detokenizer(encoder, tokens)
    assert stable_texts[-1] == message.content == expected
    assert_only_grows(stable_texts)
    for length, stable_text in enumerate(stable_texts, 1):
        assert encoder.decode(tokens[:length]) in (stable_text, stable_text + "\ufffd")


@given(data=st.binary(max_size=12))
@example(data="\n😀日".encode()[:-1])
@example(data=b"\n\xffa")
def test_byte_tokens_decode_as_utf8_with_replacement(data):
    encoder = get_encoder("gemma2")
    tokens = encoder.tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])
    assert encoder.decode(tokens) == run_detokenizer(encoder, tokens)[1].content == data.decode(errors="replace")


@given(tokens=st.lists(st.integers(0, 399), max_size=12))
def test_arbitrary_byte_level_tokens_decode_as_the_tokenizer_does(tokens):
    encoder = get_encoder("smollm2")
    tokens = [token for token in tokens if token not in encoder.stop_ids]
    assert encoder.decode(tokens) == encoder.tokenizer.decode(tokens)


@pytest.mark.parametrize("name", TOKENIZER_KINDS)
@settings(max_examples=60)
@given(text=TEXTS, stop=st.sampled_from(["\n", "本", "😀.", "is ", "é日", "  \n"]))
@example(text="Paris\n😀日本", stop="\n")
def test_a_stop_string_ends_the_reply_at_the_token_that_completes_it(name, text, stop):
    encoder = get_encoder(name)
    tokens = tokenize_text(encoder, text)
    stable_texts, message = run_detokenizer(encoder, tokens, [stop])
    assert message.content == encoder.tokenizer.decode(tokens).partition(stop)[0]
    assert_only_grows([*stable_texts, message.content])
    lengths = (length for length in range(len(tokens)) if stop in encoder.decode(tokens[:length]))
    assert len(stable_texts) == next(lengths, len(tokens))


@pytest.mark.parametrize(
    ("name", "generated"),
    [
        ("qwen3", "\n<think>\nHm.\n</think>\n\nBlue. Red"),
        ("olmo3-think", "Hm.</think>\nBlue. Red"),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Blue. Red"),
    ],
)
def test_reasoning_is_neither_streamed_nor_searched_for_stop_strings(name, generated):
    encoder = get_encoder(name)
    stable_texts, message = run_detokenizer(encoder, tokenize_text(encoder, generated), ["."])
    assert (message.reasoning, message.content) == ("Hm.", "Blue")
    assert_only_grows([*stable_texts, "Blue"])


def test_a_stop_id_ends_the_reply_and_has_no_text():
    encoder = get_encoder("smollm2")
    tokens = [*tokenize_text(encoder, "Blue"), get_token_id(encoder, "<|im_end|>"), *tokenize_text(encoder, "Red")]
    assert run_detokenizer(encoder, tokens)[1].content == "Blue"
