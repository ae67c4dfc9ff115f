import gc
import weakref

import jax
import numpy as np
import pytest

import gmsa_jax as gmsa
from gmsa_jax.generate import steps
from gmsa_jax.generate.request import encode_generated
from gmsa_jax.generate.sampling import Sampling
from gmsa_jax.model import views
from gmsa_jax.model.layers import Frozen
from gmsa_jax.model.views import LayerViews, ViewCache
from tests import tiny

CONVERSATIONS = [[{"role": "user", "content": "Count to three. " * n}] for n in range(1, 10)]


@pytest.fixture
def small_views(monkeypatch):
    """The tiny model's MLP gets views, and its key and value projections stay in their stacks."""
    monkeypatch.setattr(views, "_MIN_VIEW_BYTES", 32 * 64 * 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_views_alias_their_stack_and_are_cached(tiny_model_directory, small_views, dtype):
    decoder, view_cache = gmsa.load(tiny_model_directory, dtype=dtype, mesh=tiny.ONE_DEVICE).decoder, ViewCache()
    first, second = (decoder.with_views(view_cache).layers.mlp.up.weight.get_value() for _ in range(2))
    stack = decoder.layers.mlp.up.weight.get_value()
    offsets = [layer.unsafe_buffer_pointer() - stack.unsafe_buffer_pointer() for layer in first.layers]
    assert offsets == [0, stack.nbytes // 2] and first.layers[0].dtype == dtype
    assert first.layers[0] is second.layers[0]


def test_replies_through_views_match_the_full_pass(typed_lm, small_views, monkeypatch):
    decoders = []
    for name in ("prefill_chunk", "decode_tokens"):
        program = getattr(steps, name)
        monkeypatch.setattr(steps, name, lambda d, *rest, program=program: decoders.append(d) or program(d, *rest))
    replies = typed_lm.generate(CONVERSATIONS, max_tokens=6, batch_size=16)
    assert decoders and all(
        isinstance(w.get_value(), LayerViews) for d in decoders for w in (d.head, d.layers.mlp.down.weight)
    )
    sequences = [typed_lm.encode(c) + encode_generated(r.tokens) for c, r in zip(CONVERSATIONS, replies, strict=True)]
    for sequence, reply in [(sequences[i], replies[i]) for i in (0, -1)]:
        logits = np.asarray(typed_lm.logits(sequence.tokens[None], sequence.streams[None]))
        assert reply.tokens == logits[0, -7:-1].argmax(-1).tolist()


def test_replaced_weight_gets_new_views(lm, small_views):
    decoder, view_cache = lm.decoder.replace(), ViewCache()
    decoder.with_views(view_cache)
    decoder.layers.mlp.up.weight = Frozen(jax.numpy.asarray(-np.asarray(decoder.layers.mlp.up.weight[...])))
    layers = decoder.with_views(view_cache).layers.mlp.up.weight.get_value().layers
    np.testing.assert_array_equal(np.stack(layers), -lm.decoder.layers.mlp.up.weight[...])


def test_views_do_not_outlive_their_engine(tiny_model_directory, small_views):
    lm = gmsa.load(tiny_model_directory, dtype="float32", mesh=tiny.ONE_DEVICE)
    lm.create_engine(1).complete([lm.encode(CONVERSATIONS[3])], Sampling(max_tokens=1))
    weight = weakref.ref(lm.decoder.layers.mlp.up.weight.get_value())
    del lm
    gc.collect()
    jax.block_until_ready(jax.numpy.zeros(1) + 1)  # JAX releases aliased host memory at its next call.
    gc.collect()
    assert weight() is None


def test_sharded_model_has_no_views(tiny_model_directory, small_views):
    decoder = gmsa.load(tiny_model_directory, dtype="float32", mesh={"fsdp": 2}).decoder
    assert decoder.with_views(ViewCache()) is decoder
