"""Maps a `TrainConfig` to its losses and their data. No other module depends on which losses exist."""

from collections.abc import Callable, Sequence

import grain

from gmsa_jax.chat import Conversation, parse_messages
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data import synthetic
from gmsa_jax.data.sources import open_source
from gmsa_jax.data.sources.layouts import ParsedConversation
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.dataset import Dataset
from gmsa_jax.train.examples import RowSpec
from gmsa_jax.train.losses import dpo, kl, sft
from gmsa_jax.train.trainer import Loss

_HELD_OUT_COUNT = 128


def select_losses(config: TrainConfig) -> list[Loss]:
    """Return the losses of `config`: SFT or DPO, then KL unless its weight is 0."""
    optimizer = config.optimizer
    main_loss = dpo.create_loss(optimizer.dpo_beta) if optimizer.dpo_beta else sft.create_loss()
    return [main_loss, kl.create_loss(optimizer.kl_weight)] if optimizer.kl_weight else [main_loss]


def open_data(config: TrainConfig, held_out: bool = False) -> list[RowSpec]:
    """Open the data of each loss of `config`. With `held_out`, generated data is disjoint from that for training."""
    count = config.data.conversations
    indices = range(count, count + _HELD_OUT_COUNT) if held_out else range(count)
    main_data = _open_pairs(config, indices) if config.optimizer.dpo_beta else _open_conversations(config, indices)
    return [main_data, _open_ordinary_text(config, held_out)] if config.optimizer.kl_weight else [main_data]


def build_dataset(config: TrainConfig, lm: LanguageModel, held_out: bool = False) -> Dataset:
    """Return the rows of `open_data(config, held_out)`, encoded for `lm`."""
    return Dataset(open_data(config, held_out), lm, config.data, config.seed)


def _open_conversations(config: TrainConfig, indices: range) -> RowSpec:
    data = config.data

    def generate_conversation(index: int) -> Conversation:
        return synthetic.generate_conversation(config.seed, index, data.recipe, data.style, data.memory_share)

    generated = _create_source(indices, generate_conversation, "Generated conversation")
    sources = {
        f"conversations {index}" if index else "conversations": generated if x.path is None else _open_file(x.path)
        for index, x in enumerate(data.sources)
    }
    weights = [source.weight for source in data.sources]
    return RowSpec(sources, data.length, weights=weights, skip_too_long=data.too_long == "skip")


def _open_pairs(config: TrainConfig, indices: range) -> RowSpec:
    if config.data.path is not None or config.data.mixture:
        raise GmsaError("DPO trains on generated pairs. Remove data.path or optimizer.dpo_beta.")
    conversations = [x for index in indices for x in synthetic.generate_preference_pair(config.seed, index)]
    source = _create_source(range(len(conversations)), conversations.__getitem__, "Generated DPO conversation")
    return RowSpec({"pairs": source}, config.data.length, group_size=2)


def _open_ordinary_text(config: TrainConfig, held_out: bool) -> RowSpec:
    data = config.data
    if held_out or data.ordinary_path is None:
        conversations = synthetic.generate_ordinary_conversations(config.seed, "dev" if held_out else "train")
        source = _create_source(range(len(conversations)), conversations.__getitem__, "Built-in ordinary conversation")
    else:
        source = _open_file(data.ordinary_path)
    skip_too_long = data.too_long == "skip"
    return RowSpec({"ordinary": source}, data.ordinary_length, "data.ordinary_length", skip_too_long=skip_too_long)


def _open_file(name: str) -> grain.MapDataset:
    source = open_source(name)
    return grain.MapDataset.range(len(source)).map(source.read_conversation)


def _create_source(indices: Sequence[int], get_messages: Callable[[int], Conversation], label: str) -> grain.MapDataset:
    return grain.MapDataset.source(indices).map(
        lambda index: (f"{label} {index}", ParsedConversation(parse_messages(get_messages(index))))
    )
