import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gmsa_jax as gmsa
from gmsa_jax.generate.request import encode_generated
from tests.cache.cases import FIRST, SAMPLING
from tests.generate.full_pass import compute_full_pass_logprobs

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
PAIRS = st.tuples(st.integers(0, 3), st.sampled_from([1, 2, 37, 200]), st.lists(st.integers(0, 1023), max_size=40))


@pytest.mark.parametrize("cache", [None, "sink_recent@127"])
@settings(max_examples=8)
@given(st.lists(PAIRS, min_size=3, max_size=9))
def test_logprobs_of_unequal_lengths_equal_the_full_pass(typed_lm, cache, pairs):
    prompts, continuations = [FIRST[row][:length] for row, length, _ in pairs], [tokens for *_, tokens in pairs]
    actual = typed_lm.compute_logprobs(prompts, continuations, cache, batch_size=4)
    for prompt, tokens, values in zip(prompts, continuations, actual, strict=True):
        assert len(values) == len(tokens)
        if tokens:
            np.testing.assert_allclose(values, compute_full_pass_logprobs(typed_lm, prompt, tokens), atol=2e-3)


@pytest.mark.parametrize("cache", [None, "sink_recent@500"])
def test_a_continuation_may_span_several_chunks_and_decode_calls(lm, cache):
    tokens = np.random.default_rng(0).integers(1024, size=300)
    (values,) = lm.compute_logprobs([CHAT], [tokens], cache)
    np.testing.assert_allclose(values, compute_full_pass_logprobs(lm, lm.encode(CHAT), tokens), atol=2e-3)


def test_text_is_scored_as_the_start_of_the_reply(lm):
    text = "It is Madrid, I think."
    encoding = lm.encode([*CHAT, {"role": "assistant", "content": text}], generation_prompt=False)
    tokens = encoding.tokens[encoding.roles == gmsa.Role.ASSISTANT]
    values, empty = lm.compute_logprobs([CHAT, CHAT], [text, ""])
    np.testing.assert_allclose(values, compute_full_pass_logprobs(lm, lm.encode(CHAT), tokens), atol=2e-3)
    assert empty.shape == (0,) and lm.compute_logprobs([], []) == []


@pytest.mark.parametrize("cache", [None, "sliding_window@33", "h2o@40"])
def test_generation_returns_the_logprobs_that_scoring_gives(lm, cache):
    replies = lm.generate(FIRST, cache=cache, logprobs=True, max_tokens=12, temperature=0.7, top_k=5, stop="e ")
    scored = lm.compute_logprobs(FIRST, [reply.tokens for reply in replies], cache)
    for prompt, reply, values in zip(FIRST, replies, scored, strict=True):
        np.testing.assert_allclose(reply.logprobs, values, atol=2e-3)
        equals_intact = np.allclose(values, compute_full_pass_logprobs(lm, prompt, reply.tokens), atol=2e-3)
        assert equals_intact == (reply.trace is None or not reply.trace.active)
    assert lm.generate(FIRST, max_tokens=2)[0].logprobs is None


@pytest.mark.parametrize("cache", [None, "sliding_window@33"])
def test_scoring_reports_greedy_continuations_and_evicts_like_generation(lm, cache):
    engine = lm.create_engine(4, cache)
    replies = engine.complete(FIRST, SAMPLING)
    continuations = [reply.tokens for reply in replies]
    scored = engine.score(FIRST + FIRST[:1], [*continuations, [*continuations[0][:-1], continuations[0][-1] ^ 1]])
    assert [reply.is_greedy for reply in scored] == [True] * 4 + [False]
    if cache:
        for generated, forced in zip(replies, scored, strict=False):
            np.testing.assert_array_equal(forced.trace.evicted_at, generated.trace.evicted_at)


def test_a_cached_continuation_is_scored_again_without_its_prompt(lm, prefill_counts):
    engine, tokens = lm.create_engine(4), [5, 6, 7]
    engine.complete([FIRST[1] + encode_generated([*tokens, 8])], SAMPLING)
    prefill_counts.clear()
    (reply,) = engine.score([FIRST[1]], [tokens])
    assert prefill_counts == [3]
    np.testing.assert_allclose(reply.logprobs, compute_full_pass_logprobs(lm, FIRST[1], tokens), atol=2e-3)


@pytest.mark.parametrize(
    ("continuations", "message"),
    [
        ("Yes", "must be a list"),
        (["a", "b"], "got 2 for 1"),
        ([[5000]], "from 0 to 1023"),
        ([[-1]], "from 0 to 1023"),
        ([[1.5]], "must be integers"),
        ([7], r"shape \[tokens\]"),
        ([[5] * 3000], "the model has 2,048"),
    ],
)
def test_invalid_continuations_are_named(lm, continuations, message):
    with pytest.raises(gmsa.GmsaError, match=message):
        lm.compute_logprobs([CHAT], continuations)
