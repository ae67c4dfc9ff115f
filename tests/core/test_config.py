import pytest

from gmsa_jax import GmsaError
from gmsa_jax.cli.demo import DemoConfig
from gmsa_jax.core.mesh import MeshConfig
from gmsa_jax.evals.run import EvalConfig
from gmsa_jax.train.config import TrainConfig


def test_overrides_take_precedence_over_the_file_and_the_defaults(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_bytes("\ufeffoptimizer:\r\n  steps: 7\r\n  lora_rate: 3e-4\r\nruntime: {date: 2025-01-02}\r\n".encode())
    config = TrainConfig.load(file, ["optimizer.steps=9", "out=007", "runtime.extrapolate=True", "revision=1e10"])
    assert (config.optimizer.steps, config.optimizer.lora_rate, config.optimizer.gate_rate) == (9, 3e-4, 5e-3)
    assert (config.out, config.revision, config.runtime.date, config.runtime.extrapolate) == (
        "007",
        "1e10",
        "2025-01-02",
        True,
    )


def test_setting_one_key_keeps_the_other_defaults_of_its_section():
    changed = DemoConfig.load(None, ["train.data.recipe=hardened"]).train
    assert (
        changed
        == DemoConfig().train.replace(data={"recipe": "hardened"})
        != TrainConfig().replace(data={"recipe": "hardened"})
    )


@pytest.mark.parametrize(
    ("config_class", "override", "message"),
    [
        (TrainConfig, "optimizer.step=3", "Unknown config key 'optimizer.step'. Did you mean 'optimizer.steps'"),
        (TrainConfig, "adaptor.rank=3", "Did you mean 'adapter'"),
        (TrainConfig, "adapter.streams=4", "adapter.streams='4'"),
        (TrainConfig, "optimizer.lora_rate=nan", "finite"),
        (TrainConfig, "adapter={streams: 1, rank: 0}", "nothing to train"),
        (TrainConfig, "steps", "Expected key=value"),
        (TrainConfig, "data=[1", "not valid YAML"),
        (TrainConfig, "data={rows: 1, rows: 2}", "'rows' is set twice"),
        (EvalConfig, "persistence.depth=3", "Did you mean 'persistence.depths'"),
        (EvalConfig, "drift={}", "needs 'models'"),
    ],
)
def test_invalid_override_is_named(config_class, override, message):
    with pytest.raises(GmsaError, match=message):
        config_class.load(None, [override])


def test_mesh_that_needs_more_devices_is_refused():
    with pytest.raises(GmsaError, match="needs 64 devices"):
        MeshConfig(data=8, fsdp=8).build()


def test_file_extends_relative_paths_and_overrides_their_keys(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.yaml").write_text("extends: b.yaml\nseed: 1\noptimizer: {steps: 5}")
    (tmp_path / "parts/b.yaml").write_text("seed: 2\noptimizer: {steps: 6, warmup: 0.5}")
    (tmp_path / "job.yaml").write_text("extends: [parts/a.yaml]\nseed: 3")
    config = TrainConfig.load(tmp_path / "job.yaml")
    assert (config.seed, config.optimizer.steps, config.optimizer.warmup) == (3, 5, 0.5)
    (tmp_path / "parts/b.yaml").write_text("extends: ../job.yaml")
    with pytest.raises(GmsaError, match="extends itself"):
        TrainConfig.load(tmp_path / "job.yaml")


@pytest.mark.parametrize("setting", ["hosts=yes", "hosts.count=2"])
def test_hosts_are_auto_or_fully_specified(setting):
    assert TrainConfig.load(None, ["hosts=auto"]).hosts.coordinator is None
    with pytest.raises(GmsaError, match=r"set hosts=auto, or all of hosts\.coordinator"):
        TrainConfig.load(None, [setting])


@pytest.mark.parametrize(
    "name", ["runs/try #2", "#1", "a: b", "[draft] x", "{x}", "*a", "&a b", "!x", "it's", "- a", "%"]
)
def test_override_keeps_a_string_literally(name):
    assert TrainConfig.load(None, [f"out={name}"]).out == name
    assert EvalConfig.load(None, [f"models.a=/{name}", "drift={}"]).models["a"].model == f"/{name}"


def test_override_parses_null_and_quotes():
    config = TrainConfig.load(None, ["revision=main", "revision=null", "out='null'"])
    assert (config.revision, config.out) == (None, "null")


def test_base_values_take_precedence_over_the_file_but_not_over_overrides(tmp_path):
    (tmp_path / "job.yaml").write_text("seed: 1\nout: a\nmodel: a")
    config = TrainConfig.load(tmp_path / "job.yaml", ["model=c"], {"out": "b", "model": "b"})
    assert (config.seed, config.out, config.model) == (1, "b", "c")


def test_exponential_extends_and_deep_keys_are_refused(tmp_path):
    for index in range(30):
        (tmp_path / f"{index}.yaml").write_text(f"extends: [{index + 1}.yaml, {index + 1}.yaml]")
    (tmp_path / "30.yaml").touch()
    with pytest.raises(GmsaError, match="limit of 32 files"):
        TrainConfig.load(tmp_path / "0.yaml")
    with pytest.raises(GmsaError, match="nested deeper"):
        TrainConfig.load(None, ["a." * 5000 + "a=1"])


@pytest.mark.parametrize("override", ["seed=" + "x" * 100_000, "x" * 100_000 + "=1"], ids=["value", "key"])
def test_error_message_abbreviates_long_input(override):
    with pytest.raises(GmsaError) as error:
        TrainConfig.load(None, [override])
    assert len(str(error.value)) < 400
