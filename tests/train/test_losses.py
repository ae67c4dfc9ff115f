"""Each loss on packed rows equals its formula on the logits of separate conversations."""

import jax
import numpy as np
import pytest

from gmsa_jax.data.packing import PositionGaps, pack_examples
from gmsa_jax.train.config import OptimizerConfig
from gmsa_jax.train.losses import dpo, kl, sft
from gmsa_jax.train.trainer import Trainer
from tests import tiny


@pytest.fixture(scope="module")
def tuned_lm(lm):
    return tiny.add_random_adapters(lm, streams=1)


def compute_log_distributions(lm, preference_encodings):
    """Return, for each example, the log-probabilities over the vocabulary at the positions that predict a target."""
    tokens = np.stack([np.pad(example.tokens, (0, 32 - len(example))) for example in preference_encodings])
    log_p = np.asarray(jax.nn.log_softmax(lm.logits(tokens)))
    return [row[np.flatnonzero(example.targets) - 1] for row, example in zip(log_p, preference_encodings, strict=True)]


def compute_reply_logprobs(lm, preference_encodings):
    pairs = zip(compute_log_distributions(lm, preference_encodings), preference_encodings, strict=True)
    return np.array([log_p[np.arange(len(log_p)), x.tokens[x.targets]].sum() for log_p, x in pairs])


def compute_losses(losses, lm, preference_encodings):
    packed = jax.tree.map(
        lambda x: x[None], pack_examples(preference_encodings, 128, PositionGaps(), np.random.default_rng(0))
    )
    return jax.jit(Trainer(losses, OptimizerConfig()).compute_losses)(lm.decoder, (packed,) * len(losses))


def test_sft_and_kl_are_means_over_target_tokens_in_one_forward_pass(lm, tuned_lm, preference_encodings):
    base, tuned = (np.concatenate(compute_log_distributions(model, preference_encodings)) for model in (lm, tuned_lm))
    expected = {
        "loss": -compute_reply_logprobs(tuned_lm, preference_encodings).sum() / len(tuned),
        "kl": (np.exp(base) * (base - tuned)).sum(-1).mean(),
    }
    assert expected["kl"] > 0.01
    actual = compute_losses([sft.create_loss(), kl.create_loss()], tuned_lm, preference_encodings)
    assert actual == pytest.approx(expected, abs=1e-4)


def test_the_base_model_has_no_kl_to_itself(lm, preference_encodings):
    assert abs(compute_losses([kl.create_loss()], lm, preference_encodings)["kl"]) < 1e-5


def test_dpo_is_the_mean_over_pairs(lm, tuned_lm, preference_encodings):
    rewards = compute_reply_logprobs(tuned_lm, preference_encodings) - compute_reply_logprobs(lm, preference_encodings)
    expected = np.log1p(np.exp(-0.1 * (rewards[::2] - rewards[1::2]))).mean()
    assert abs(expected - np.log(2)) > 0.01
    assert compute_losses([dpo.create_loss(0.1)], tuned_lm, preference_encodings)["loss"] == pytest.approx(
        expected, abs=1e-4
    )
