import functools

import jax
import numpy as np
import pytest

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.model.steering import SteeringConfig, _create_backend, apply_steering
from gmsa_kernels import causal_ranges

STREAMS = np.array([0, 1, 1, 0, 0, 1, 0, 0], np.int32)


def compute_reference(config, q, k, v, sinks):
    """Each paper's formula on the whole score matrix. The sink is one more key, whose value is zero."""
    scores = np.where(np.tri(len(q), dtype=bool), np.einsum("thd,shd->hts", q, k), -np.inf)
    exps = np.exp(np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))], -1))
    weights, is_constraint = exps / exps.sum(-1, keepdims=True), np.append(STREAMS == 1, False)
    mass = (weights * is_constraint).sum(-1, keepdims=True).clip(1e-300)
    if config.method == "split_softmax":
        weights = weights * np.where(is_constraint, mass**config.power / mass, (1 - mass**config.power) / (1 - mass))
    else:
        exps = exps * np.where(is_constraint & (mass < config.target), config.target / mass, 1)
        weights = exps / exps.sum(-1, keepdims=True)
    return np.einsum("hts,shd->thd", weights[..., :-1], v)


@pytest.mark.parametrize(
    "config", [SteeringConfig(method="split_softmax"), SteeringConfig(method="spotlight", target=0.4)]
)
def test_prefill_and_decoding_follow_the_papers_formula(config):
    rng = np.random.default_rng(0)
    (q, k, v), sinks = rng.normal(size=(3, 8, 2, 4)).astype(np.float32), np.float32([0.5, -1])
    expected, gates = (
        compute_reference(config, *(x.astype(np.float64) for x in (q, k, v, sinks))),
        np.zeros((1, 8, 2, 1)),
    )
    attend, decode = (functools.partial(op, scale=1.0, soft_cap=None) for op in _create_backend(config)[1:])
    out = jax.jit(lambda: attend(q[None], k[None], v[None], causal_ranges(STREAMS[None], 2), gates, sinks))()
    np.testing.assert_allclose(out[0], expected, atol=1e-5)
    cached = (x.swapaxes(0, 1)[None, None] for x in (k, v))
    out = jax.jit(decode)(q[-1:], *cached, 0, STREAMS[None], gates[:, 0], sinks)
    np.testing.assert_allclose(out[0], expected[-1], atol=1e-5)


def test_steering_changes_a_model_only_after_a_constraint(lm, typed_lm):
    config, tokens = SteeringConfig(method="split_softmax"), np.arange(4 * 8).reshape(4, 8)
    streams = np.tile([0, 0, 0, 1, 1, 0, 0, 0], (4, 1))
    change = np.abs(lm.with_decoder(apply_steering(lm.decoder, config)).logits(tokens, streams) - lm.logits(tokens))
    assert change[:, :3].max() < 1e-4 < 1e-2 < change[:, -1].max()
    assert lm.decoder.num_streams == 1
    with pytest.raises(GmsaError, match="has gates"):
        apply_steering(typed_lm.decoder, config)
