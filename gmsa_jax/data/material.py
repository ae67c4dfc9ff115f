"""The short names of `corpus` functions that notebooks import."""

import random

from gmsa_jax.data import corpus
from gmsa_jax.data.conversations import Messages

exchanges, note, persona = corpus.load_exchanges, corpus.sample_note, corpus.sample_persona


def acknowledged(rng: random.Random, statement: str) -> Messages:
    """Return the messages of `corpus.acknowledge(rng, statement)`."""
    return corpus.acknowledge(rng, statement).messages
