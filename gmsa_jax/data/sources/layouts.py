"""The row layouts of conversation data: OpenAI, ShareGPT, WildChat, LMSYS-Chat and MT-Bench.

Every reader passes its rows through `parse_conversation`, so a key is read, refused or ignored alike in all formats.
"""

import difflib
import functools
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from gmsa_jax.chat import Message, Tools, parse_messages, parse_tools
from gmsa_jax.core.csv_reader import normalize_key
from gmsa_jax.core.errors import GmsaError, format_value
from gmsa_jax.core.readers import parse_json

type KeyKind = Literal["messages", "system", "tools", "category", "weight", "unsupported", "metadata"]

MAX_MESSAGES = 50_000
MESSAGE_KEYS = ("messages", "conversations", "conversation", "turns")
_SYSTEM_KEYS = ("system", "systemprompt", "systemmessage", "systeminstruction", "systeminstructions")
_TOOL_KEYS = ("tools", "functions")
# Keys under which other layouts store a part of the conversation.
_UNSUPPORTED_KEYS = (
    *("instruction", "instructions", "preamble", "developer", "context", "documents", "history", "chathistory"),
    *("completion", "response", "toolcalls", "chattemplatekwargs"),
)
_KEY_KINDS: dict[str, KeyKind] = {
    **dict.fromkeys(MESSAGE_KEYS, "messages"),
    **dict.fromkeys(_SYSTEM_KEYS, "system"),
    **dict.fromkeys(_TOOL_KEYS, "tools"),
    **dict.fromkeys(_UNSUPPORTED_KEYS, "unsupported"),
    "category": "category",
    "weight": "weight",
}
# Both patterns match normalized keys: `system_prompt_id` is metadata, and `default_system_prompt` is not.
_METADATA_KEY = re.compile(r"^num|(ids?|index|hash|fingerprint|version|names?|type|source|count|length|tokens|used)$")
_SYSTEM_OR_TOOLS_KEY = re.compile(
    r"^sys|(system|developer)(prompt|message|msg|instruction)|(tools|functions)$|^(tool|function)s?(def|schema|spec|list|decl)"
)


class ParsedConversation(NamedTuple):
    """The validated messages of a row, and its tool schemas, if any."""

    messages: tuple[Message, ...]
    tools: Tools = None


@functools.lru_cache(1024)
def classify_key(key: str) -> KeyKind:
    """Return the meaning of a row-level `key`. A variant or misspelling of a system or tools key is "unsupported"."""
    if (name := normalize_key(key)[:100]) in _KEY_KINDS:
        return _KEY_KINDS[name]
    is_similar = _SYSTEM_OR_TOOLS_KEY.search(name) or difflib.get_close_matches(name, _SYSTEM_KEYS + _TOOL_KEYS, 1, 0.8)
    return "unsupported" if is_similar and not _METADATA_KEY.search(name) else "metadata"


def has_content(value: Any) -> bool:
    """Whether `value` holds any text. Tables fill absent fields with nulls or empty values; numbers are metadata."""
    if isinstance(value, dict | list):
        return any(map(has_content, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.strip() not in ("", "[]", "{}")


def is_message(value: Any) -> bool:
    """Whether the JSON `value` is a message, and not a row."""
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(normalize_key, value))


def parse_conversation(row: Any, ignore_weights: bool = False) -> ParsedConversation:
    """Validate a row. Its system prompt becomes the first message, unless that message is already equal to it.

    Args:
        row: A list of messages, or an object that holds one. A string in the list is a user message, as in MT-Bench.
        ignore_weights: Whether a `weight` is metadata, because nothing is trained on the row.
    """
    fields = row if isinstance(row, dict) else {"messages": row if isinstance(row, list) else None}
    raw_messages = [{"role": "user", "content": x} if isinstance(x, str) else x for x in _get_message_list(fields)]
    if ignore_weights:
        raw_messages = [x | {"weight": None} if isinstance(x, dict) else x for x in raw_messages]
    messages = parse_messages(raw_messages)
    if (system_prompt := _get_field(fields, "system")) is not None:
        if not isinstance(system_prompt, str | list):
            raise GmsaError(f"The row's system prompt must be a string, not {format_value(system_prompt)}.")
        system = parse_messages([{"role": "system", "content": system_prompt}])
        messages = messages if messages[:1] == system else system + messages
    for key, value in fields.items():
        kind = classify_key(key)
        if kind == "weight" and value not in (None, 1) and not ignore_weights:
            raise GmsaError(
                f"The row has weight {format_value(value)}, but all rows are trained on equally. Remove it."
            )
        if kind == "unsupported" and has_content(value) and not _is_repeated_text(value, messages):
            raise GmsaError(
                f"The row's key {format_value(key)} is not read, so its content would be lost. Use 'system' for a "
                "system prompt, 'tools' for tool schemas and 'messages' for other text, or remove the key."
            )
    return ParsedConversation(messages, parse_tools(_get_field(fields, "tools")) or None)


def _get_message_list(fields: Mapping[str, Any]) -> list[Any]:
    value = _get_field(fields, "messages")
    if value is None:  # An empty or malformed list.
        value = next((x for key, x in fields.items() if classify_key(key) == "messages" and isinstance(x, list)), None)
    if isinstance(value, str):
        value = parse_json(value, "The text in place of the list of messages")
    if isinstance(value, list) and len(value) > MAX_MESSAGES:
        raise GmsaError(f"The row has {len(value):,} messages, which exceeds the limit of {MAX_MESSAGES:,}.")
    if not isinstance(value, list):
        raise GmsaError(f'Expected an object with a "messages" list, or a list under {", ".join(MESSAGE_KEYS[1:])}.')
    return value


def _get_field(fields: Mapping[str, Any], kind: KeyKind) -> Any:
    """Return the one non-empty value under the keys of `kind`, or None."""
    matches = {key: value for key, value in fields.items() if classify_key(key) == kind and has_content(value)}
    first = next(iter(matches.values()), None)
    if any(value != first for value in matches.values()):
        raise GmsaError(f"The row has different values under {format_value(list(matches))}. Keep one of them.")
    return first


def _is_repeated_text(value: Any, messages: tuple[Message, ...]) -> bool:
    return isinstance(value, str) and any(value.strip() in message.content for message in messages)
