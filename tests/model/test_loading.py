import json
import shutil
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gmsa_jax as gmsa
from gmsa_jax.model.families import read_family
from tests import tiny
from tests.model.cases import REFERENCES

TOKENS = [[5, 9, 200, 7]]
PARTIAL_LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}
ALTERNATING_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def directory(tiny_model_directory, tmp_path):
    return shutil.copytree(tiny_model_directory, tmp_path / "model")


def load_float32(directory):
    return gmsa.load(directory, dtype="float32", mesh=tiny.ONE_DEVICE)


def write_config(directory, **changes):
    (directory / "config.json").write_text(json.dumps(tiny.CONFIG | changes))


def change_tensors(directory, changes):
    tensors = load_file(directory / "model.safetensors") | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, directory / "model.safetensors")


def test_tied_embeddings_load_with_or_without_a_stored_head(directory, lm):
    write_config(directory, tie_word_embeddings=True)
    np.testing.assert_array_equal(
        load_float32(directory).logits(TOKENS), lm.logits(TOKENS)
    )  # A head that differs is used.
    change_tensors(
        directory, {"lm_head.weight": load_file(directory / "model.safetensors")["model.embed_tokens.weight"]}
    )
    with_head = load_float32(directory)
    change_tensors(directory, {"lm_head.weight": None})
    assert with_head.decoder.head is None
    np.testing.assert_array_equal(load_float32(directory).logits(TOKENS), with_head.logits(TOKENS))


def test_tied_matrix_is_found_under_each_stored_name(directory):
    write_config(directory, tie_word_embeddings=True)
    change_tensors(directory, {"lm_head.weight": None})
    expected, tensors = load_float32(directory).logits(TOKENS), load_file(directory / "model.safetensors")
    for rename_tensor in (lambda n: n.replace("model.embed_tokens", "lm_head"), lambda n: n.removeprefix("model.")):
        save_file({rename_tensor(name): x for name, x in tensors.items()}, directory / "model.safetensors")
        model = load_float32(directory)
        assert model.decoder.head is None
        np.testing.assert_array_equal(model.logits(TOKENS), expected)


def test_partial_rotary_factor_does_not_change_default_rope_in_llama():
    settings = tiny.CONFIG | {"rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 0.5}}
    assert read_family(settings).config == read_family(tiny.CONFIG).config


def write_adapter_config(directory, base, **changes):
    directory.mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base)} | changes
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize("name", ["pissa_niter_4", "OLORA", "astra", "corda", "loftq", "lora_ga", "future_method"])
def test_adapter_initialization_outside_the_allow_list_is_refused(directory, tmp_path, name):
    with pytest.raises(gmsa.GmsaError, match=f"init_lora_weights='{name}'"):
        load_float32(write_adapter_config(tmp_path / "adapter", directory, init_lora_weights=name))


def test_cycle_of_adapter_bases_is_refused(tmp_path):
    write_adapter_config(tmp_path / "first", tmp_path / "second")
    with pytest.raises(gmsa.GmsaError, match="names itself as its base model"):
        load_float32(write_adapter_config(tmp_path / "second", tmp_path / "first"))


@pytest.mark.parametrize("case", ["llama", "qwen2", "gemma2", "phi3", "gpt_oss"])
def test_config_in_transformers_4s_layout_reads_the_same(case):
    new = json.loads((REFERENCES / case / "config.json").read_text())
    old = {key: value for key, value in new.items() if key not in ("rope_parameters", "layer_types", "dtype")}
    scaling = dict(new["rope_parameters"])
    old |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    scaling["type"] = scaling.pop("rope_type")
    old |= {"torch_dtype": "bfloat16", "rope_scaling": None if scaling["type"] == "default" else scaling}
    assert read_family(old).config == read_family(new).config


def rename_weights(directory, name):
    (directory / "model.safetensors").rename(directory / name)


def truncate_file(file):
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: write_config(f, model_type="gpt2"), "'gpt2' is not supported; these are: llama"),
        (lambda f: write_config(f, rope_interleaved=True), "sets rope_interleaved=True"),
        (lambda f: write_config(f, hidden_act="relu2"), "'relu2' is not supported"),
        (lambda f: write_config(f, rope_scaling={"rope_type": "dynamic", "factor": 2.0}), "'dynamic' is not supported"),
        (lambda f: write_config(f, rope_scaling={"rope_type": "yarn", "factor": 2.0, "mscale": 0.7}), "'mscale'"),
        (lambda f: write_config(f, rope_parameters=PARTIAL_LINEAR_ROPE), "partial_rotary_factor with 'linear'"),
        (lambda f: write_config(f, model_type="qwen3", rope_parameters={"full_attention": {}}), "rope"),
        (lambda f: write_config(f, model_type="phi3", pad_token_id=0, **ALTERNATING_WINDOW), "sets layer_types"),
        (lambda f: change_tensors(f, {"lm_head.weight": None}), "lacks the tensor 'lm_head.weight'"),
        (lambda f: change_tensors(f, {"norm.weight": np.ones(32, np.float32)}), "does not use"),
        (lambda f: write_config(f, quantization_config={"quant_method": "gptq"}), "quantised with gptq"),
        (lambda f: write_config(f, intermediate_size=48), r"gate_proj.weight' has shape \(64, 32\)"),
        (lambda f: write_config(f, num_hidden_layers=1), "does not use, such as 'model.layers.1."),
        (lambda f: change_tensors(f, {"model.norm.weight": None}), "lacks the tensor 'model.norm.weight'"),
        (lambda f: truncate_file(f / "model.safetensors"), "model.safetensors is truncated or damaged"),
        (lambda f: truncate_file(f / "config.json"), "config.json is not valid JSON"),
        (lambda f: rename_weights(f, "pytorch_model.bin"), "pickle checkpoint"),
        (lambda f: (rename_weights(f, "model.Q4.gguf"), (f / "config.json").unlink()), "GGUF checkpoint"),
    ],
)
def test_bad_checkpoint_raises_a_specific_error(directory, corrupt, message):
    corrupt(directory)
    with pytest.raises(gmsa.GmsaError, match=message):
        load_float32(directory)


@pytest.mark.parametrize(
    ("error", "message"),
    [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "neither a directory nor a readable model")],
)
def test_hub_refusal_is_explained(monkeypatch, error, message):
    def raise_error(*_, **__):
        raise getattr(huggingface_hub.errors, error)("refused", response=mock.MagicMock())

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_error)
    with pytest.raises(gmsa.GmsaError, match=message):
        gmsa.load("someone/some-model")
