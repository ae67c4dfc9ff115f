import pytest

import gmsa_jax as gmsa
from gmsa_jax.clients.local import LocalClient
from tests.cache.cases import FIRST, SAMPLING

CHATS = [
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why? " * n}] for n in (9, 2, 5, 7, 12)
]


def test_a_sweep_prefills_each_prompt_token_once(lm, prefill_counts):
    caches = [None, gmsa.SlidingWindow(33), gmsa.PolicyPinned(40), gmsa.H2O(40), gmsa.SimulatedInt4()]
    lm.sweep(FIRST, caches, max_tokens=12)
    assert sum(prefill_counts) == sum(len(prompt) - 1 for prompt in FIRST) - 3 * 36


def test_sweep_equals_generate(lm):
    caches, options = [None, "sliding_window@12", 24], {"max_tokens": 5, "temperature": 0.8, "batch_size": 4}
    assert lm.sweep(CHATS, caches, **options) == [lm.generate(CHATS, cache=cache, **options) for cache in caches]


@pytest.mark.parametrize("branches", [[], ["snapkv@40"]])
def test_a_branch_does_not_depend_on_earlier_use_of_its_parent(lm, branches):
    engine, expected = lm.create_engine(4, branches=branches), lm.generate(FIRST, cache="snapkv@40", max_tokens=12)
    engine.complete([prompt[:-3] for prompt in FIRST], SAMPLING.replace(max_tokens=1))
    for _ in range(2):
        assert engine.branch(FIRST, 12, "snapkv@40").complete(FIRST, SAMPLING) == expected
        assert engine.complete(FIRST, SAMPLING) == lm.generate(FIRST, max_tokens=12)


def test_a_client_with_a_cache_shares_the_prefill_of_its_parent(lm, prefill_counts):
    expected, client = lm.generate(CHATS, cache=32, max_tokens=12, batch_size=4), LocalClient(lm, 4)
    intact = client.complete(CHATS[:4], SAMPLING)
    prefill_counts.clear()
    completions = client.with_cache(32).complete(CHATS[:4], SAMPLING)
    assert prefill_counts == [] and completions != intact == client.with_cache(None).complete(CHATS[:4], SAMPLING)
    assert [(c.text, c.notes) for c in client.with_cache(32).complete(CHATS, SAMPLING)] == [
        (reply.text, {"evicted": reply.trace.active}) for reply in expected
    ]
