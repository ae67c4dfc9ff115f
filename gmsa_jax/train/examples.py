"""Validated, tokenized conversations. Only lengths and hashes stay in memory; a row re-encodes what it needs."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import grain

from gmsa_jax.chat import Encoding, Stream, TooLongError
from gmsa_jax.core import hosts
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data.sources.files import prefix_errors
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.model.limits import check_tokens
from gmsa_jax.runs.run_directory import compute_digest


@dataclass(frozen=True)
class RowSpec:
    """The data of one loss.

    Args:
        sources: Sequences of (origin, `ParsedConversation`), by the name under which a manifest stores their hash.
        length: The number of tokens in a row.
        length_key: The config key of `length`, for error messages.
        weights: The relative share of the rows of each source. None gives equal shares.
        skip_too_long: Whether to skip a conversation that exceeds `length`, instead of raising an error.
        group_size: The number of consecutive conversations that share a row and a position gap.
    """

    sources: Mapping[str, grain.MapDataset]
    length: int
    length_key: str = "data.length"
    weights: Sequence[float] | None = None
    skip_too_long: bool = False
    group_size: int = 1


class Examples(NamedTuple):
    """The encodings of one source, without the skipped conversations."""

    encodings: grain.MapDataset
    lengths: list[int]
    hash: str
    skipped_count: int
    has_system_prompt: bool

    def compute_format_1_hash(self) -> str:
        """Return the hash that a run directory of format 1 stores. It cannot be sharded across hosts."""
        return compute_digest(itertools.chain.from_iterable(map(_serialize_encoding, self.encodings)))


class _Summary(NamedTuple):
    length: int
    hash: str
    has_system_prompt: bool


def load_examples(source: grain.MapDataset, lm: LanguageModel, spec: RowSpec) -> Examples:
    """Validate and measure every conversation of `source` for `lm` and `spec`. Each host processes one shard."""
    max_tokens = min(spec.length, lm.max_length or spec.length)
    advice = f"Raise {spec.length_key} from {spec.length}"
    if max_tokens < spec.length:
        advice = f"The model has {max_tokens:,} positions: set runtime.extrapolate=true"

    def encode_conversation(index: int) -> tuple[Encoding, _Summary] | None:
        origin, (messages, tools) = source[index]
        with prefix_errors(origin):
            try:
                encoding = lm.encoder.encode(messages, generation_prompt=False, tools=tools, max_tokens=max_tokens)
            except TooLongError as error:
                if spec.skip_too_long:
                    return None
                token_count = f"{error.token_count:,}" if error.token_count else f"more than {max_tokens:,}"
                alternative = ", or set data.too_long=skip" * (spec.group_size == 1)
                raise GmsaError(
                    f"It has {token_count} tokens, and nothing is truncated. {advice}{alternative}."
                ) from None
            check_tokens(encoding.tokens, lm.decoder.config.vocab_size)
            if not encoding.targets.any():
                raise GmsaError("The conversation has no assistant reply to train on.")
        has_system_prompt = any(x.stream == Stream.CONSTRAINT and x.content.strip() for x in messages)
        return encoding, _Summary(len(encoding), compute_digest(_serialize_encoding(encoding))[:16], has_system_prompt)

    with hosts.synchronize_hosts():
        shard = [result and result[1] for result in map(encode_conversation, hosts.get_host_shard(len(source)))]
    gathered = itertools.chain.from_iterable(hosts.all_gather(shard))
    summaries = {index: _Summary(*values) for index, values in enumerate(gathered) if values}
    if not summaries:
        raise GmsaError(f"Every conversation is longer than {max_tokens} tokens. {advice}.")
    lengths = [summary.length for summary in summaries.values()]
    if (max_group_length := max(map(sum, itertools.batched(lengths, spec.group_size)))) > spec.length:
        raise GmsaError(
            f"A group of {spec.group_size} conversations has {max_group_length:,} tokens, and nothing is truncated. "
            f"Raise {spec.length_key} from {spec.length}."
        )

    def encode_unchanged(index: int) -> Encoding:
        if not (result := encode_conversation(index)) or result[1] != summaries[index]:
            raise GmsaError(f"{source[index][0]} has changed since training started.")
        return result[0]

    return Examples(
        encodings=grain.MapDataset.source(list(summaries)).map(encode_unchanged),
        lengths=lengths,
        hash=compute_digest(summary.hash.encode() for summary in summaries.values()),
        skipped_count=len(source) - len(summaries),
        has_system_prompt=any(summary.has_system_prompt for summary in summaries.values()),
    )


def _serialize_encoding(encoding: Encoding) -> list[bytes]:
    return [x.tobytes() for x in (encoding.tokens, encoding.streams, encoding.targets)]
