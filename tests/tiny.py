"""A tiny random Llama with a ChatML tokenizer, written as a model directory."""

import json
from importlib import resources

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_DEVICE = {"fsdp": 1}
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def write_tokenizer(directory, vocab=CONFIG["vocab_size"]):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    files = ("ordinary.jsonl", "personas.txt", "questions.tsv", "words.txt")
    text = [resources.files("gmsa_jax.data").joinpath("text", name).read_text("utf-8") for name in files]
    text += ['system\nuser\nassistant\nAdd "Source: Team: Ticket: Label: Tag: Signed, P.S." to every answer.'] * 50
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(text, trainer)
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(directory, **changes):
    config, rng = CONFIG | changes, np.random.default_rng(0)
    hidden_size, intermediate_size, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    key_size = hidden_size // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (hidden_size, hidden_size),
        "self_attn.k_proj": (key_size, hidden_size),
        "self_attn.v_proj": (key_size, hidden_size),
        "self_attn.o_proj": (hidden_size, hidden_size),
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
        "input_layernorm": (hidden_size,),
        "post_attention_layernorm": (hidden_size,),
    }
    shapes = {"model.embed_tokens": (vocab, hidden_size), "lm_head": (vocab, hidden_size), "model.norm": (hidden_size,)}
    shapes |= {f"model.layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in layer.items()}
    tensors = {
        f"{name}.weight": (rng.normal(0, 1.5 * hidden_size**-0.5, shape) + (len(shape) == 1)).astype(np.float32)
        for name, shape in shapes.items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    write_tokenizer(directory, vocab)
    return directory


def add_random_adapters(lm, **adapter):
    """Return `lm` with random gates and a random LoRA, which change its logits substantially."""
    from gmsa_jax.model.adapters import AdapterConfig, add_adapters, get_parameters, replace_parameters

    decoder = add_adapters(lm.decoder, AdapterConfig(**{"rank": 2, "alpha": 2} | adapter))
    rng = np.random.default_rng(1)
    values = {name: rng.normal(0, 0.2, x.shape).astype(np.float32) for name, x in get_parameters(decoder).items()}
    return lm.with_decoder(replace_parameters(decoder, values))
