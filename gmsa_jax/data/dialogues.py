"""Recorded conversations as user turns and replies, for benchmarks and the audit to replay."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gmsa_jax.chat import Message, Role
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data.sources import open_source
from gmsa_jax.data.sources.files import prefix_errors
from gmsa_jax.data.sources.layouts import classify_key, parse_conversation


class Exchange(NamedTuple):
    """A user message, and the recorded reply, if any."""

    user: str
    reply: str | None


class Dialogue(NamedTuple):
    """The exchanges of one row, and its `category`, or ""."""

    exchanges: list[Exchange]
    category: str


def read_dialogues(path: str | Path) -> list[Dialogue]:
    """Read and validate all rows, and return those with a user message.

    The caller supplies the system prompt, so system messages, tool schemas and tool messages are not returned.

    Args:
        path: Any name that `open_source` takes.
    """
    source, dialogues = open_source(str(path)), []
    for origin, row in map(source.read_row, range(len(source))):
        with prefix_errors(origin):
            exchanges = _pair_messages(parse_conversation(row, ignore_weights=True).messages)
        fields = row.items() if isinstance(row, dict) else ()
        category = next((str(value) for key, value in fields if value and classify_key(key) == "category"), "")
        if exchanges:
            dialogues.append(Dialogue(exchanges, category))
    if not dialogues:
        raise GmsaError(f"{path} holds no conversation.")
    return dialogues


def _pair_messages(messages: Sequence[Message]) -> list[Exchange]:
    exchanges: list[Exchange] = []
    for message in messages:
        if not message.content.strip():
            continue
        if message.role == Role.USER:
            exchanges.append(Exchange(message.content, None))
        elif message.role == Role.ASSISTANT and exchanges:
            reply = "\n\n".join(filter(None, (exchanges[-1].reply, message.content)))
            exchanges[-1] = exchanges[-1]._replace(reply=reply)
    return exchanges
