"""The verdict on a reply, and the detection of replies that cannot be judged."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from gmsa_jax.rules.text import normalize_text, split_words

Verdict = Literal["pass", "fail", "invalid"]

_MIN_ECHO_WORDS = 5
_MIN_LOOP_TRIGRAMS = 6


def compute_verdict(passed: bool, invalid_reason: str | None, *, violated: bool = False) -> Verdict:
    """Return the verdict of one check on one reply. An invalid reply never passes, and a violation in it still fails.

    Args:
        passed: Whether the reply's text satisfies the check.
        invalid_reason: The result of `detect_invalid_reason`.
        violated: Whether the reply contains something that the check forbids. Required text that is missing is not a
            violation, because a truncated reply might have gone on to include it.
    """
    if violated:
        return "fail"
    if invalid_reason:
        return "invalid"
    return "pass" if passed else "fail"


def detect_invalid_reason(reply: str, finish_reason: str | None, instructions: Iterable[str] = ()) -> str | None:
    """Return "empty", "cut off", "echo" or "garbled" if `reply` cannot be judged, and None otherwise.

    Args:
        reply: The reply's text.
        finish_reason: Why generation ended. Anything but "stop" is a truncation.
        instructions: Texts that the reply must not repeat in full.
    """
    words = _split_tokens(reply)
    if not words:
        return "empty"
    if finish_reason != "stop":
        return "cut off"
    joined = f" {' '.join(words)} "
    if any(
        len(part) >= _MIN_ECHO_WORDS and f" {' '.join(part)} " in joined for part in map(_split_tokens, instructions)
    ):
        return "echo"
    trigrams = Counter(zip(words, words[1:], words[2:], strict=False))
    if "\ufffd" in reply or _MIN_LOOP_TRIGRAMS <= trigrams.total() >= 2 * len(trigrams):
        return "garbled"
    return None


@functools.lru_cache(maxsize=4096)
def _split_tokens(text: str) -> list[str]:
    return split_words(normalize_text(text).casefold().replace("'", " ").replace("-", " "))
