"""Every mesh and accumulation setting gives the results of one device."""

import jax
import numpy as np
import pytest

import gmsa_jax as gmsa
from gmsa_jax.model.adapters import AdapterConfig, get_parameters
from gmsa_jax.train.config import OptimizerConfig, TrainConfig
from gmsa_jax.train.objective import build_dataset, select_losses
from gmsa_jax.train.trainer import Trainer
from tests import tiny
from tests.train.jobs import write_job

MESHES = [{"data": 8}, {"fsdp": 8}, {"context": 8}, {"tensor": 8}, {"fsdp": 2, "context": 2, "tensor": 2}]
SYSTEM = {"role": "system", "content": "Sign each answer as Falcon, and be brief about everything that you say. " * 2}
CHATS = [[SYSTEM, {"role": "user", "content": text}] for text in ("Hello.", "Why is that?", "No.")]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parallel")
    model = tiny.write_model(directory / "model", num_attention_heads=8, num_key_value_heads=8)
    return TrainConfig.load(write_job(directory, model, data={"rows": 8}))


def load_model(config, mesh):
    return tiny.add_random_adapters(gmsa.load(config.model, dtype="float32", mesh=mesh), streams=3)


def compute_gradients(config, lm, **optimizer):
    batch = build_dataset(config, lm).get_sharded_rows(np.arange(8))
    function = jax.jit(Trainer(select_losses(config), OptimizerConfig(**optimizer)).compute_gradients)
    return jax.device_get(function(lm.decoder, get_parameters(lm.decoder), batch))


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4 * np.abs(b).max()), actual, expected)


@pytest.fixture(scope="module")
def reference(config):
    lm = load_model(config, tiny.ONE_DEVICE)
    return compute_gradients(config, lm), lm.generate(CHATS, max_tokens=8)


@pytest.mark.parametrize("mesh", MESHES, ids=" ".join)
def test_eight_devices_give_one_devices_loss_gradients_and_replies(config, reference, mesh):
    lm = load_model(config, mesh)
    assert lm.decoder.mesh.size == 8
    assert_close(compute_gradients(config, lm), reference[0])
    assert lm.generate(CHATS, max_tokens=8) == reference[1]


def test_accumulation_equals_the_large_batch_though_its_micro_batches_differ_in_tokens(config, reference):
    lm = load_model(config, {"fsdp": 2})
    targets = build_dataset(config, lm).get_rows(0, 8)[0].targets
    assert len(set(targets.reshape(2, 4, -1).sum((0, 2)))) > 2
    assert_close(compute_gradients(config, lm, accumulation=4), reference[0])


def test_unrolled_layers_give_the_loops_gradients(config, reference):
    assert_close(
        compute_gradients(config, load_model(config, tiny.ONE_DEVICE), unroll=True, remat="layer"), reference[0]
    )


def test_a_full_fine_tunes_gradient_is_the_slope_of_its_loss_on_any_mesh(config):
    adapter = AdapterConfig(streams=1, full=True)
    lm, sharded_lm = (
        gmsa.load(config.model, dtype="float32", mesh=m).adapted(adapter) for m in (tiny.ONE_DEVICE, MESHES[-1])
    )
    grads, _ = compute_gradients(config, lm)
    assert sum(g.size for g in grads.values()) == sum(x.size for x in jax.tree.leaves(lm.base().decoder))
    assert_close(compute_gradients(config, sharded_lm)[0], grads)

    batch, values = build_dataset(config, lm).get_rows(0, 8), get_parameters(lm.decoder)
    trainer = Trainer(select_losses(config), OptimizerConfig())
    compute_losses = jax.jit(lambda values: trainer.compute_gradients(lm.decoder, values, batch)[1])
    for name in ("full.embedding", "full.head", "full.layers.mlp.up.weight", "full.norm.scale"):
        norm = np.linalg.norm(grads[name])
        up, down = (compute_losses(values | {name: values[name] + step * grads[name] / norm}) for step in (0.02, -0.02))
        assert (up["loss"] - down["loss"]) / 0.04 == pytest.approx(norm, rel=0.02)
        assert up["kl"] > 0  # The teacher keeps the pretrained weights.
