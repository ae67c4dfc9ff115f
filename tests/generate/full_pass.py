"""Reference results from the forward pass without a cache."""

import numpy as np

from gmsa_jax.generate.request import encode_generated


def compute_full_pass_logits(lm, prompt, tokens):
    """The logits that predict each of `tokens` after `prompt`. Inputs are padded so that few shapes are compiled."""
    sequence = prompt + encode_generated(tokens)
    padded = [np.pad(x, (0, -len(x) % 128))[None] for x in (sequence.tokens, sequence.streams)]
    return np.asarray(lm.logits(*padded), float)[0, len(prompt) - 1 : len(sequence) - 1]


def compute_full_pass_logprobs(lm, prompt, tokens):
    logits = compute_full_pass_logits(lm, prompt, tokens)
    return logits[np.arange(len(tokens)), tokens] - np.log(np.exp(logits).sum(-1))


def assert_greedy(lm, prompt, tokens):
    assert list(tokens) == compute_full_pass_logits(lm, prompt, tokens).argmax(-1).tolist()
