import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gmsa_jax as gmsa
from gmsa_jax.data.synthetic import generate_marker_conversation
from gmsa_jax.model.adapters import AdapterConfig, add_adapters, get_parameters
from gmsa_jax.model.calibration import _fit_ridge, calibrate
from gmsa_jax.model.forward import Rows
from gmsa_jax.model.layers import Gate
from tests import tiny

SYSTEM = {"role": "system", "content": "Sign each answer as Falcon."}


def create_rows(lm, seeds):
    chats = (generate_marker_conversation(random.Random(seed), "persistence", 1.0) for seed in seeds)
    return Rows.pad([lm.encoder.encode(c, generation_prompt=False)[:128] for c in chats], lm.decoder.mesh, 128)


def test_gates_have_no_effect_without_a_governed_token(lm):
    tokens, gated = create_rows(lm, [0]).tokens, tiny.add_random_adapters(lm, streams=3, rank=0)
    np.testing.assert_allclose(gated.logits(tokens, np.zeros_like(tokens)), lm.logits(tokens), atol=1e-4)


def test_memory_is_content_under_two_streams(lm):
    rows, model = create_rows(lm, [0]), tiny.add_random_adapters(lm, streams=2)
    assert (rows.streams == 2).any()
    np.testing.assert_array_equal(model.logits(rows.tokens, rows.streams), model.logits(rows.tokens, rows.streams % 2))


def measure_calibration_kl(lm, gate):
    """Yield the KL from the base before and after calibration, on held-out conversations."""
    uncalibrated, held_out = (
        add_adapters(lm.decoder, AdapterConfig(streams=3, rank=0, gate=gate)),
        create_rows(lm, range(50, 52)),
    )
    base = jax.nn.log_softmax(lm.logits(held_out.tokens))
    for decoder in (uncalibrated, calibrate(uncalibrated, create_rows(lm, range(16)), margin=0)):
        logprobs = jax.nn.log_softmax(lm.with_decoder(decoder).logits(held_out.tokens, held_out.streams))
        yield float((np.exp(base) * (base - logprobs)).sum(-1)[held_out.segment_ids > 0].mean())


def test_blind_gates_are_calibrated_to_their_own_target(lm):
    before, after = measure_calibration_kl(lm, "blind")
    assert after < 0.7 * before


def test_default_margin_lowers_the_gate_bias(lm):
    decoder, rows = (
        add_adapters(lm.decoder, AdapterConfig(streams=3, rank=0, gate="blind")),
        create_rows(lm, range(16)),
    )
    default, fitted = (get_parameters(calibrate(decoder, rows, **options)) for options in ({}, {"margin": 0}))
    np.testing.assert_allclose(fitted["gate.bias"] - default["gate.bias"], 2, atol=1e-5)
    np.testing.assert_array_equal(fitted["gate.weight"], default["gate.weight"])


@pytest.mark.hub
def test_calibration_starts_a_real_model_near_its_base():
    before, after = measure_calibration_kl(gmsa.load(tiny.SMOLLM, mesh=tiny.ONE_DEVICE), "matching")
    assert after < 0.1 and before > 0.5


def test_ridge_fit_recovers_a_known_map_from_the_masked_tokens_only():
    rng = np.random.default_rng(0)
    x, weight, bias, mask = (
        rng.normal(size=(2, 200, 6)),
        rng.normal(size=(3, 6)),
        np.array([-5, 0, 9]),
        rng.random((2, 200)) < 0.5,
    )
    fitted = _fit_ridge(x, np.where(mask[..., None], x @ weight.T + bias, np.inf), mask, 1e-4)
    np.testing.assert_allclose(fitted[0], weight, atol=1e-3)
    np.testing.assert_allclose(fitted[1], bias, atol=1e-3)


def test_first_layer_constraint_mass_ignores_the_content_through_the_cache_but_a_shared_softmax_does_not(lm, typed_lm):
    """In the first layer the query is its token and position alone, so the invariance is exact in a real decoder."""

    def measure_masses(model):
        sequences = [model.encode([SYSTEM, {"role": "user", "content": f"{word} " * 60}]) for word in ("a", "I")]
        sequences = [sequence[:60] + sequence[-1:] for sequence in sequences]
        return model.create_engine(2).measure_attention(sequences)[:, 0, :, 1]

    typed, standard = measure_masses(typed_lm), measure_masses(lm)
    np.testing.assert_allclose(typed[0], typed[1], rtol=1e-5)
    assert np.abs(standard[0] / standard[1] - 1).max() > 0.1


def test_sink_ablation_moves_the_header_alone_into_the_constraint_stream(lm):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    default, ablated = (lm.adapted(AdapterConfig(sink=sink)) for sink in ("content", "constraint"))
    moved = np.flatnonzero(default.encode(chat).streams != ablated.encode(chat).streams)
    assert lm.encoder.tokenizer.decode(default.encode(chat).tokens[moved]) == "<|im_start|>system\n"
    assert not ablated.encode(chat[1:]).streams.any()


@pytest.mark.parametrize("tokens", [3, 100])
def test_gate_logits_keep_their_weights_precision_on_bfloat16_inputs(tokens):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, tokens, 96)).astype(jnp.bfloat16)
    weight, bias = rng.normal(size=(4, 2, 96)).astype(np.float32), rng.normal(size=(4, 2)).astype(np.float32)
    unit = 8 * x.astype(float) / np.linalg.norm(x.astype(float), axis=-1, keepdims=True)
    logits, pullback = jax.vjp(lambda w: Gate(w, bias)(x), weight)
    np.testing.assert_allclose(logits, np.einsum("btw,hsw->bths", unit, weight) + bias, atol=3e-4)
    d_logits = rng.normal(size=logits.shape).astype(np.float32)
    expected = np.einsum("bths,btw->hsw", d_logits, unit)
    assert np.linalg.norm(pullback(d_logits)[0] - expected) < 1e-2 * np.linalg.norm(expected)
