"""The reference's conversations and cases as the package's own objects. All fit a cache of 4 rows by 128 slots."""

import dataclasses

import numpy as np

from gmsa_jax.cache import SnapKV, resolve_cache
from gmsa_jax.chat import Encoding
from gmsa_jax.generate.request import encode_generated
from gmsa_jax.generate.sampling import Sampling
from tests.cache import naive, reference

SAMPLING = Sampling(max_tokens=reference.NEW_TOKENS)


def build_encoding(labelled):
    tokens, roles, streams = np.array(labelled).T
    return Encoding(tokens, roles, streams, 0 * tokens, 0 * tokens)


FIRST, SECOND = ([build_encoding(reference.build_turns(row)[turn]) for row in range(4)] for turn in range(2))


def build_compression(case):
    if case == "none":
        return None
    built = dataclasses.replace(resolve_cache(case), chunk=reference.CHUNK)
    return dataclasses.replace(built, window=reference.WINDOW) if isinstance(built, SnapKV) else built


def build_user_tokens(count, seed):
    return build_encoding([(token, naive.USER, 0) for token in np.random.default_rng(seed).integers(2, 1023, count)])


def get_runner(engine):
    return engine._scheduler.cache.runner


def run_turn(engine, prompts, sampling=SAMPLING):
    """Run prompt i as session i. Returns the sequences including their replies, and the replies."""
    request_ids = (engine.add_request(prompt, sampling, session_id=i) for i, prompt in enumerate(prompts))
    replies = [reply for _, reply in sorted(engine.iterate_replies(request_ids))]
    return [p + encode_generated(r.tokens, (reference.STOP,)) for p, r in zip(prompts, replies, strict=True)], replies


def run_two_turns(engine):
    """Return the sequences after the second turn, and the replies of both turns."""
    sequences, first = run_turn(engine, FIRST)
    sequences, second = run_turn(engine, [sequence + turn for sequence, turn in zip(sequences, SECOND, strict=True)])
    return sequences, first, second
