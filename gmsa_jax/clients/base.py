"""The interface through which tasks, judges and wrappers use any model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from gmsa_jax.chat import Message, Role, ToolCall, Tools, parse_tool_call
from gmsa_jax.generate.sampling import Sampling

type Chat = Sequence[Mapping[str, Any]]
"""Messages as JSON data."""

type Schema = Mapping[str, Any] | None


class Usage(NamedTuple):
    """The cost of a reply. Prompt tokens are counted in full, cached or not; a server that reports none gives 0."""

    calls: int = 1
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


def sum_usage(usages: Iterable[Usage]) -> Usage:
    """Return the field-wise sum of `usages`."""
    return Usage(*map(sum, zip((0, 0, 0), *usages, strict=True)))


@dataclass(frozen=True)
class Completion:
    """A model's reply to one chat.

    Args:
        text: The answer, without reasoning.
        finish: "stop" if the model ended the reply; otherwise "length", "tool_calls", "content_filter" or the
            server's own reason.
        usage: The calls and tokens spent.
        notes: JSON data from the client, such as the number of Brain's drafts.
        reasoning: The model's reasoning, which is not scored.
        tool_calls: The functions that the model calls.
        provider_fields: Fields that the server attached to the message and expects back.
    """

    text: str
    finish: str = "stop"
    usage: Usage = field(default_factory=Usage)
    notes: Mapping[str, Any] = field(default_factory=dict)
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    provider_fields: Mapping[str, Any] = field(default_factory=dict)

    def to_message(self) -> dict[str, Any]:
        """Return the assistant message that continues the chat."""
        fields: dict[str, Any] = {key: getattr(self, key) for key in ("reasoning", "tool_calls", "provider_fields")}
        message = Message(Role.ASSISTANT, self.text, **fields).to_dict()
        del message["stream"]
        return message

    def to_dict(self) -> dict[str, Any]:
        """Return the completion as JSON data."""
        return vars(self) | {"tool_calls": [call.to_dict() for call in self.tool_calls]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Return the completion whose `to_dict` is `data`."""
        tool_calls = tuple(map(parse_tool_call, data["tool_calls"]))
        fields: dict[str, Any] = {**data, "usage": Usage(*data["usage"]), "tool_calls": tool_calls}
        return cls(**fields)


class ModelClient(Protocol):
    """A local model, an API model, or a wrapper around another client."""

    def complete(
        self, chats: Sequence[Chat], sampling: Sampling, schema: Schema = None, tools: Tools = None
    ) -> list[Completion]:
        """Return a reply to each chat, in order.

        Args:
            chats: The conversations to continue.
            sampling: The decoding parameters.
            schema: A JSON schema for the replies. An API server enforces it; a local model does not.
            tools: JSON schemas of the functions that the model may call in any of the chats.
        """


def bind_request(
    client: ModelClient, sampling: Sampling, schema: Schema, tools: Tools
) -> Callable[[Sequence[Chat]], list[Completion]]:
    """Return `client.complete` as a function of the chats. A client that never gets tools need not accept them."""
    options = {"tools": tools} if tools else {}
    return lambda chats: client.complete(chats, sampling, schema, **options)
