import json

import pytest

import gmsa_jax as gmsa
from tests.cache import reference
from tests.cache.cases import FIRST, SAMPLING, build_compression, run_two_turns

EXPECTED = json.loads(reference.FILE.read_text())


@pytest.mark.parametrize("case", reference.CASES)
def test_two_turns_in_a_batch_equal_a_sliced_transformers_cache(lm, case):
    _, first, second = run_two_turns(lm.create_engine(4, build_compression(case)))
    assert [[a.tokens, b.tokens] for a, b in zip(first, second, strict=True)] == EXPECTED[case]


def test_the_reference_differs_between_all_cases():
    assert len({json.dumps(replies) for replies in EXPECTED.values()}) == len(reference.CASES)


def test_a_sweep_gives_every_case_its_own_replies(lm):
    replies = lm.sweep(FIRST + FIRST[:3], [build_compression(case) for case in EXPECTED], batch_size=4, max_tokens=12)
    for found, (case, rows) in zip(replies, EXPECTED.items(), strict=True):
        assert [reply.tokens for reply in found] == [turns[0] for turns in rows + rows[:3]], case


def test_rows_and_heads_can_be_sharded_over_devices(tiny_model_directory):
    case = "h2o+streaming@36"
    lm = gmsa.load(tiny_model_directory, dtype="float32", mesh={"data": 2, "fsdp": 1, "tensor": 2})
    replies = lm.create_engine(4, build_compression(case)).complete(FIRST, SAMPLING)
    assert [reply.tokens for reply in replies] == [turns[0] for turns in EXPECTED[case]]
