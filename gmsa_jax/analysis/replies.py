"""Replies to the same prompts under several interventions."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int

from gmsa_jax.chat import Encoding
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.generate.request import Reply, encode_generated
from gmsa_jax.generate.sampling import Sampling
from gmsa_jax.model.decoder import Decoder


def replies_under(
    lm: LanguageModel, prompts: Sequence[Encoding], decoders: Mapping[str, Decoder], max_tokens: int = 96
) -> dict[str, list[Reply]]:
    """Generate greedy replies with each of several decoders, from one prefill.

    Args:
        lm: The model that prefills the prompts.
        prompts: The encoded conversations. They run as one batch.
        decoders: Interventions by name. Each processes the last token of a prompt and the tokens of its reply.
        max_tokens: The token limit of a reply.
    """
    engine, sampling = lm.create_engine(len(prompts)), Sampling(max_tokens=max_tokens)
    return {
        name: engine.branch(prompts, max_tokens, decoder=decoder).complete(prompts, sampling)
        for name, decoder in decoders.items()
    }


def append_reply(
    lm: LanguageModel, prompt: Encoding, tokens: Sequence[int]
) -> tuple[Encoding, Int[np.ndarray, " tokens"]]:
    """Return the model's input when it generated the last of `tokens`, and the indices that predicted `tokens`."""
    sequence = (prompt + encode_generated(tokens, lm.encoder.stop_ids))[:-1]
    return sequence, np.arange(len(prompt) - 1, len(sequence))
