import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gmsa_jax.model.adapters import get_parameters
from gmsa_jax.train.config import OptimizerConfig, TrainConfig
from gmsa_jax.train.losses import sft
from gmsa_jax.train.objective import build_dataset, select_losses
from gmsa_jax.train.trainer import Loss, Trainer, create_state
from tests.train.jobs import write_job


@pytest.fixture(scope="module")
def dataset(typed_lm, tmp_path_factory):
    job = write_job(tmp_path_factory.mktemp("trainer"), "unused", data={"rows": 1}, optimizer={"kl_weight": 0})
    return build_dataset(TrainConfig.load(job), typed_lm)


def compute_gradients(lm, losses, batch, **optimizer):
    function = jax.jit(Trainer(losses, OptimizerConfig(**optimizer)).compute_gradients)
    return function(lm.decoder, get_parameters(lm.decoder), batch)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


def test_a_custom_loss_is_minimized_and_reported_under_its_name(typed_lm, dataset):
    def sum_squares(decoder, packed, hidden):
        return jnp.where(packed.loss_mask, (hidden[..., 0] - 2) ** 2, 0).sum()

    trainer = Trainer([Loss("squared_error", sum_squares)], OptimizerConfig(steps=30, lora_rate=0.02))
    state = create_state(typed_lm.decoder)
    state, metrics = trainer.compile_steps(state)(typed_lm.decoder, state, dataset.get_step_batches(0, 30, 30), 30)
    assert state.optimizer["count"] == 30
    assert metrics["squared_error"][-1] < 0.2 * metrics["squared_error"][0]


def test_a_weight_scales_the_gradient_and_not_the_reported_loss(typed_lm, dataset):
    loss, batch = sft.create_loss(), dataset.get_rows(0, 1)
    gradients, metrics = compute_gradients(typed_lm, [loss], batch)
    actual = compute_gradients(typed_lm, [loss, Loss("copy", loss.compute_sum, weight=0.5)], batch * 2)
    assert_close(actual, (jax.tree.map(lambda x: 1.5 * x, gradients), metrics | {"copy": metrics["loss"]}))


@pytest.mark.parametrize("remat", ["mlp", "layer"])
def test_rematerialization_changes_no_gradient(typed_lm, dataset, remat):
    arguments = (typed_lm, [sft.create_loss()], dataset.get_rows(0, 1))
    assert_close(compute_gradients(*arguments, remat=remat), compute_gradients(*arguments))


def test_accumulation_weights_dpo_micro_batches_by_their_pairs(typed_lm):
    settings = {"data": {"conversations": 8, "length": 640}, "optimizer": {"dpo_beta": 0.1, "kl_weight": 0}}
    config = TrainConfig.parse(settings)
    rows = build_dataset(config, typed_lm).get_rows(0, 4)
    pair_counts = rows[0].rows.segment_ids.max(-1) // 2
    assert pair_counts.min() < pair_counts.max()
    batch = jax.tree.map(lambda x: x[[pair_counts.argmin(), pair_counts.argmax()]], rows)
    arguments = (typed_lm, select_losses(config), batch)
    assert_close(compute_gradients(*arguments, accumulation=2), compute_gradients(*arguments))
