import pytest

from gmsa_jax.generate import steps


@pytest.fixture
def prefill_counts(monkeypatch):
    """A list that receives the number of real tokens in each prefill call."""
    counts, prefill_chunk = [], steps.prefill_chunk

    def count_tokens(decoder, cache, chunk):
        counts.append(int(chunk.labels.live.sum()))
        return prefill_chunk(decoder, cache, chunk)

    monkeypatch.setattr(steps, "prefill_chunk", count_tokens)
    return counts
