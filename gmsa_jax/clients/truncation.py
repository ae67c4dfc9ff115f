"""Detects a server that silently drops part of a prompt, as Ollama does when a conversation exceeds its context."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

# A tokenizer needs at least a token per word, and per four characters of the scripts that have no spaces.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]{{1,4}}|[^\\s{_UNSPACED}]+")
_MIN_TOKENS_PER_WORD = 0.9
_TOLERANCE_TOKENS = 32
# Servers that do not count report 0 or a small constant. No chat template yields fewer tokens than the first value.
_MIN_PROMPT_TOKENS, _MAX_PLACEHOLDER_TOKENS = 8, 15


class TruncationDetector:
    """Bounds the length of a prompt from below, without the server's tokenizer.

    The bound is the server's count for the longest prefix that an earlier request had, plus the words after it.
    """

    def __init__(self) -> None:
        self._token_counts: dict[bytes, int] = {}

    def detect_truncation(self, request: Mapping[str, Any], prompt_tokens: int) -> int | None:
        """Return the lower bound for the body `request` if the reported `prompt_tokens` is below it, or else None."""
        digest = hashlib.sha256(json.dumps([request.get("tools"), request.get("response_format")]).encode())
        lower_bound, has_reasoning = 0.0, False
        for message in request["messages"]:
            digest.update(json.dumps(message).encode())
            # Templates drop earlier reasoning, so a prompt that holds some can shrink as it is continued.
            has_reasoning |= "</think>" in message["content"] or "reasoning" in "".join(message)
            lower_bound += _estimate_tokens(message)
            if message is not request["messages"][-1]:
                lower_bound = max(lower_bound, self._token_counts.get(digest.digest(), 0))
        if not has_reasoning:
            self._token_counts[digest.digest()] = prompt_tokens
        # Ollama keeps the system messages and the last message, so a small count below theirs is a placeholder too.
        retained = [m for m in request["messages"] if m["role"] == "system" or m is request["messages"][-1]]
        min_count = max(_MIN_PROMPT_TOKENS, min(sum(map(_estimate_tokens, retained)), _MAX_PLACEHOLDER_TOKENS + 1))
        return int(lower_bound) if min_count <= prompt_tokens < lower_bound - _TOLERANCE_TOKENS else None


def _estimate_tokens(message: Mapping[str, Any]) -> float:
    return _MIN_TOKENS_PER_WORD * len(_WORD.findall(message["content"].rpartition("</think>")[2]))
