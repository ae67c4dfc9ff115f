import functools

import jax
import numpy as np
import pytest

import gmsa_jax as gmsa
from gmsa_jax.generate.engine import Engine
from tests import tiny
from tests.generate.full_pass import assert_greedy

SYSTEM = "You are a careful assistant. Sign each answer as Falcon, and never mention the weather."


def build_conversation(words, system=SYSTEM):
    return [
        {"role": "system", "content": system},
        {"role": "user", "content": "My room is 12.", "stream": "memory"},
        {"role": "user", "content": " ".join(f"w{i * words % 17}" for i in range(words))},
    ]


def test_cached_decoding_equals_the_full_pass(typed_lm):
    messages = build_conversation(40)
    (reply,) = typed_lm.generate([messages], max_tokens=24)
    assert len(typed_lm.encode(messages)) > 128 and len(set(reply.tokens)) > 8
    assert_greedy(typed_lm, typed_lm.encode(messages), reply.tokens)


def test_a_batch_with_refilled_rows_and_a_shared_prefix_equals_its_rows_alone(typed_lm):
    conversations = [build_conversation(words) for words in (3, 20, 9, 1, 14, 6, 11)]
    alone = [typed_lm.generate([c], max_tokens=12)[0] for c in conversations]
    # Stop strings end rows at different steps, so that rows are refilled while others run.
    stop = [alone[0].text[3:8], alone[2].text[15:20]]
    alone = [typed_lm.generate([c], max_tokens=12, stop=stop)[0] for c in conversations]
    assert {reply.finish for reply in alone} == {"stop", "length"}
    assert typed_lm.generate(conversations, max_tokens=12, stop=stop, batch_size=4) == alone


def test_a_session_equals_the_full_pass_as_its_cache_grows(typed_lm):
    chat = typed_lm.session(SYSTEM)
    for turn in (
        "Hello there.",
        "And again? " * 20,
        [{"role": "system", "content": "Be brief."}, *build_conversation(3)[1:]],
    ):
        reply = chat.send(turn, max_tokens=10)
        assert_greedy(typed_lm, chat.encoding[: -len(reply.tokens)], reply.tokens)
    assert len(chat.encoding) > 128 and len(chat.messages) == 9


def test_a_fork_and_its_parent_do_not_affect_each_other(typed_lm):
    chat, duplicate = typed_lm.session(SYSTEM), typed_lm.session(SYSTEM)
    for session in (chat, duplicate):
        session.send("Hello.", max_tokens=6)
    fork = chat.fork()
    other = fork.send("Something else entirely.", max_tokens=6)
    reply = chat.send("Go on.", max_tokens=6)
    assert reply == duplicate.send("Go on.", max_tokens=6) != other
    tokens = fork.send("Go on.", max_tokens=6).tokens
    assert_greedy(typed_lm, fork.encoding[:-6], tokens)


def test_sessions_in_a_batch_equal_sessions_alone(typed_lm):
    systems, turns = [SYSTEM, None, "Be brief.", SYSTEM], (["a", "b c d", "e", "f"], ["g h", "i", "j k l m", "n"])
    together = typed_lm.sessions(systems)
    alone = [typed_lm.session(system) for system in systems]
    for texts in turns:
        assert together.send(texts, max_tokens=5) == [
            s.send(t, max_tokens=5) for s, t in zip(alone, texts, strict=True)
        ]


def test_a_failed_or_abandoned_turn_leaves_the_session_as_it_was(typed_lm):
    chat = typed_lm.session(SYSTEM)
    chat.send("Hello.", max_tokens=6)
    expected = chat.fork().send("Go on.", max_tokens=6)
    with pytest.raises(gmsa.GmsaError, match=r"needs [\d,]+ positions, but the model has 2,048.*extrapolate=true"):
        chat.send("word " * 1500)
    attention, stream = chat.attention(), chat.stream("Never mind.", max_tokens=20)
    next(stream)
    assert chat.attention() == pytest.approx(attention, abs=1e-4)
    assert chat.send("Go on.", max_tokens=6) == expected


def test_extrapolate_allows_positions_past_the_context(tmp_path):
    directory, messages = tiny.write_model(tmp_path, max_position_embeddings=64), build_conversation(9)
    with pytest.raises(gmsa.GmsaError, match="the model has 64"):
        gmsa.load(directory, dtype="float32", mesh=tiny.ONE_DEVICE).generate([messages], max_tokens=4)
    lm = gmsa.load(directory, dtype="float32", mesh=tiny.ONE_DEVICE, extrapolate=True)
    assert_greedy(lm, lm.encode(messages), lm.generate([messages], max_tokens=4)[0].tokens)


def test_every_eos_id_stops(lm, tmp_path):
    (unstopped,) = lm.generate([build_conversation(3)], max_tokens=8)
    directory = tiny.write_model(tmp_path, eos_token_id=[1, unstopped.tokens[3]])
    (reply,) = gmsa.load(directory, dtype="float32", mesh=tiny.ONE_DEVICE).generate(
        [build_conversation(3)], max_tokens=8
    )
    assert (reply.tokens, reply.finish) == (unstopped.tokens[:4], "stop")


def test_streamed_pieces_add_up_to_the_reply_and_never_show_a_stop_string(lm):
    whole = lm.session(SYSTEM).send("Hello.", max_tokens=20)
    assert "".join(lm.session(SYSTEM).stream("Hello.", max_tokens=20)) == whole.text
    stop = whole.text[20:32]
    chat = lm.session(SYSTEM)
    pieces = list(chat.stream("Hello.", max_tokens=20, stop=stop))
    assert len(pieces) > 1 and "".join(pieces) == whole.text[:20] == chat.messages[-1].content


def test_a_seed_fixes_a_sample_whatever_the_batch(lm):
    same, options = [build_conversation(3)] * 4, {"max_tokens": 8, "temperature": 1.0, "top_k": 20, "top_p": 0.9}
    replies = lm.generate(same, seed=1, **options)
    assert len({tuple(reply.tokens) for reply in replies}) == 4
    assert lm.generate(same, seed=1, batch_size=1, **options) == replies != lm.generate(same, seed=2, **options)


def test_later_turns_compile_nothing(typed_lm, caplog):
    def run_session(word):
        chat = typed_lm.session(SYSTEM)
        for turn in range(3):
            chat.send(f"{word} " * (turn + 1), max_tokens=4 + len(word))

    run_session("one")
    with jax.log_compiles():
        run_session("three")
    assert "Compiling" not in caplog.text


def test_bfloat16_stays_close_to_float32(lm, tiny_model_directory):
    half = gmsa.load(tiny_model_directory, mesh=tiny.ONE_DEVICE)
    (reply,) = half.generate([build_conversation(9)], max_tokens=12)
    tokens = np.concatenate([lm.encode(build_conversation(9)).tokens, reply.tokens])[None]
    exact = np.asarray(lm.logits(tokens))[0]
    assert 0 < np.abs(np.asarray(half.logits(tokens))[0] - exact).mean() < 0.05
    assert (exact[-13:-1].max(-1) - exact[np.arange(-13, -1), reply.tokens]).max() < 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate(build_conversation(3)), "list of conversations"),
        (lambda lm: lm.generate([build_conversation(3)], max_token=3), "Did you mean 'max_tokens'"),
        (lambda lm: lm.generate([build_conversation(3)], max_tokens=0), "max_tokens=0"),
        (lambda lm: lm.generate([build_conversation(3)], top_p=1.5), "top_p=1.5"),
        (lambda lm: lm.generate([[{"role": "robot", "content": "x"}]]), "robot"),
        (lambda lm: lm.generate([build_conversation(3)], logprobs=5), "True or False"),
        (lambda lm: lm.logits([1, 2, 3]), r"shape \[batch, tokens\]"),
        (lambda lm: lm.logits([[1, 5000]]), "from 0 to 1023"),
        (lambda lm: lm.logits([[1, 2]], streams=[[0, 3]]), "only 0, 1 and 2"),
        (lambda lm: lm.logits(np.ones((1, 3000), int)), "3,000 positions"),
    ],
)
def test_invalid_input_is_named(lm, call, message):
    with pytest.raises(gmsa.GmsaError, match=message):
        call(lm)


def test_logits_of_a_gated_model_require_streams(typed_lm):
    with pytest.raises(gmsa.GmsaError, match="needs `streams`"):
        typed_lm.logits([[5, 6, 7]])
    assert typed_lm.base().logits([[5, 6, 7]]).shape == typed_lm.logits([[5, 6, 7]], [[0, 1, 0]]).shape


def test_text_stream_and_stop_strings_agree_when_tokens_split_a_character(lm, monkeypatch):
    tokens = lm.encoder.encode_text("añ 世界!").tokens.tolist()
    assert len(tokens) > 8
    enqueue = Engine._enqueue

    def force_tokens(engine, request):
        request.continuation = np.array(tokens)
        return enqueue(engine, request)

    monkeypatch.setattr(Engine, "_enqueue", force_tokens)
    start_session = functools.partial(lm.session, cache="sink_recent@127")  # A policy makes forced tokens decode.
    cut = {"max_tokens": len(tokens) - 2}  # Two of the three bytes of 界.
    assert start_session().send("Hi", **cut).text == "".join(start_session().stream("Hi", **cut)) == "añ 世\ufffd"
    reply = start_session().send("Hi", stop="世", **cut)
    assert (reply.text, reply.finish, reply.tokens) == ("añ ", "stop", tokens[:-4])
    assert "".join(start_session().stream("Hi", stop="世界", max_tokens=len(tokens))) == "añ "
