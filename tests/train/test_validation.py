import json

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gmsa_jax as gmsa
from gmsa_jax.analysis.mass import attention_masses
from gmsa_jax.chat import Role
from gmsa_jax.model.adapters import get_parameters
from gmsa_jax.runs.checkpoints import restore_checkpoint
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.loop import train
from tests import tiny
from tests.train.jobs import write_job

CHAT = [{"role": role, "content": text} for role, text in (("system", "Falcon"), ("user", "tea"), ("assistant", "the"))]


@pytest.fixture(scope="module")
def config(tiny_model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("monitored")
    (directory / "held_out.jsonl").write_text(json.dumps(CHAT))
    (directory / "eval.yaml").write_text("drift: {}\n")
    logging = {"validate_every": 4, "validation_rows": 4, "validation_path": str(directory / "held_out.jsonl")}
    logging |= {"peak_tflops": 0.001, "benchmarks": str(directory / "eval.yaml"), "benchmarks_every": 6}
    changes = {"adapter": {"full": True}, "optimizer": {"full_rate": 0.003}, "logging": logging}
    return TrainConfig.load(write_job(directory, tiny_model_directory, data={"gap_share": 0}, **changes))


@pytest.fixture(scope="module")
def run(config):
    return train(config)


@pytest.fixture(scope="module")
def trained(run):
    return gmsa.load(run.path, dtype="float32", mesh=tiny.ONE_DEVICE)


def test_validation_gives_the_loaded_models_loss_and_gate_mass(run, trained):
    assert [record["step"] for record in run.records() if "validation" in record] == [4, 8]
    example, last = trained.encode(CHAT, generation_prompt=False), run.records()[-1]
    log_p = np.asarray(jax.nn.log_softmax(trained.logits(example.tokens[None], example.streams[None])[0]))
    scored = np.flatnonzero(example.targets)
    assert last["validation"]["loss"] == pytest.approx(-log_p[scored - 1, example.tokens[scored]].mean(), abs=1e-3)
    (mass,) = attention_masses(trained, [example], [[]], [scored - 1])
    np.testing.assert_allclose(last["gate_mass"]["constraint"], mass.by_role[..., Role.SYSTEM].mean(1), atol=1e-4)


def test_tensorboard_reads_every_curve(run):
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    curves = {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    for name in ("loss", "kl", "mfu"):
        assert curves[name] == pytest.approx({record["step"]: record[name] for record in run.records()}, rel=1e-5)
    assert len(curves["tokens_per_second"]) == 8 and list(curves["gate_mass/memory/layer_01"]) == [4, 8]
    drift = json.loads((run.path / "evaluations/6/metrics.json").read_text())["drift"]["trained"]["kl"]["value"]
    assert list(curves["benchmarks/drift/kl"]) == [6, 8] and curves["benchmarks/drift/kl"][6] == pytest.approx(drift)
    assert 0 < drift != curves["benchmarks/drift/kl"][8]


def test_mfu_counts_six_operations_for_each_weight_and_token(run):
    layers = 2 * (32 * 32 * 2 + 32 * 16 * 2 + 32 * 64 * 3)
    for record in run.records():
        flops = record["mfu"] * record["seconds"] * 1e9 / record["tokens"]
        assert 6 * layers < flops < 8 * (layers + 1024 * 32 + 2 * 2 * 32 * 96)


def test_a_full_fine_tune_keeps_its_base_and_exports_all_weights(run, trained, lm, tmp_path):
    tokens = [[5, 6, 7]]
    np.testing.assert_array_equal(trained.base().logits(tokens), lm.logits(tokens))
    assert np.abs(trained.logits(tokens, np.zeros_like(tokens)) - lm.logits(tokens)).max() > 0.1
    gmsa.export(run.path, tmp_path / "export")
    exported = gmsa.load(tmp_path / "export", dtype="float32", mesh=tiny.ONE_DEVICE)
    jax.tree.map(np.testing.assert_array_equal, get_parameters(exported.decoder), get_parameters(trained.decoder))
    with pytest.raises(gmsa.GmsaError, match="full fine-tune"):
        gmsa.export(run.path, tmp_path / "merged", "merged")


def test_bfloat16_training_keeps_float32_weights_and_state(config, tmp_path):
    logging = {"validate_every": 0, "benchmarks": None}
    run = train(config.replace(out=str(tmp_path), runtime={"dtype": "bfloat16"}, logging=logging))
    stored = restore_checkpoint(run.path, 8, {"parameters": None})["parameters"]
    assert {x.dtype for x in stored.values()} == {np.dtype(np.float32)}
    assert (stored["full.head"].view(np.uint32) & 0xFFFF).any()  # Finer than bfloat16 could hold.
    float32_losses, bfloat16_losses = (
        [record["loss"] for record in Run(path).records()] for path in (train(config).path, run.path)
    )
    np.testing.assert_allclose(bfloat16_losses, float32_losses, rtol=0.03)
