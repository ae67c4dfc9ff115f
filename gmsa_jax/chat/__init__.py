"""Messages to tokens, roles and streams through the model's own chat template, and generated tokens back to text."""

from gmsa_jax.chat.detokenizer import Detokenizer
from gmsa_jax.chat.encoder import DEFAULT_DATE, ChatEncoder
from gmsa_jax.chat.encoding import Encoding
from gmsa_jax.chat.messages import (
    MAX_CHARACTERS,
    Conversation,
    Message,
    Role,
    Stream,
    ToolCall,
    TooLongError,
    Tools,
    check_text,
)
from gmsa_jax.chat.parsing import parse_message, parse_messages, parse_role, parse_tool_call, parse_tools

__all__ = [
    "DEFAULT_DATE",
    "MAX_CHARACTERS",
    "ChatEncoder",
    "Conversation",
    "Detokenizer",
    "Encoding",
    "Message",
    "Role",
    "Stream",
    "TooLongError",
    "ToolCall",
    "Tools",
    "check_text",
    "parse_message",
    "parse_messages",
    "parse_role",
    "parse_tool_call",
    "parse_tools",
]
