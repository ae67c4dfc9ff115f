"""A copy of a tokenizer in which control tokens match only secret aliases.

The chat template's source is rewritten to use the aliases, and messages are not. So whatever a message spells, alone
or together with the adjacent text, is tokenized as plain text, while all other text gets the tokenizer's usual ids.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from gmsa_jax.chat.messages import TooLongError
from gmsa_jax.core.errors import GmsaError

# One per process, so that encoders of one model share Transformers' compiled template. Ids never depend on it.
_SECRET = f"~{secrets.randbits(64):020d}"

# Some added tokens are ordinary vocabulary: runs of whitespace, words, and the HTML tags of Gemma's tokenizer.
_WHITESPACE_TOKEN = re.compile(r"[\s▁]+")
_ORDINARY_TOKEN = re.compile(
    r"[\w ]+|</?(table|caption|t(head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[bius]|su[bp]|code)>"
)

# Tokenizing takes about 200 bytes per character, so a longer text is first counted in chunks of this many characters.
_CHUNK_LENGTH = 2**17
_CHUNK_BOUNDARY_TOKENS = 128  # An upper bound on the tokens that cutting an alias or a word adds to the count.


class TokenizedText(NamedTuple):
    """Token ids, the character range of each, and which of them are control tokens."""

    ids: Int[np.ndarray, " length"]
    starts: Int[np.ndarray, " length"]
    ends: Int[np.ndarray, " length"]
    is_control: Bool[np.ndarray, " length"]

    def find_overlap(self, start: int, end: int) -> slice:
        """Return the tokens that cover any character from `start` up to `end`."""
        return slice(int(self.ends.searchsorted(start, "right")), int(self.starts.searchsorted(end, "left")))


def compile_alternatives(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `spellings`, as a tokenizer does, or nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


class Vocabulary:
    """Tokenizes text in which control tokens are written as aliases.

    Args:
        tokenizer: A Transformers tokenizer with a `tokenizers` back end.
        template_source: The chat template. A tag that it writes is a control token.
        stop_ids: Ids that are control tokens whatever their spelling.
    """

    def __init__(self, tokenizer: Any, template_source: str, stop_ids: Iterable[int]) -> None:
        from tokenizers import AddedToken, Tokenizer

        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise GmsaError(f"{type(tokenizer).__name__} gives no token offsets; the model needs a tokenizer.json.")
        added = backend.get_added_tokens_decoder()
        stop_ids = set(stop_ids)
        self.secret = _SECRET
        self.control_ids: dict[str, int] = {
            token.content: i for i, token in added.items() if i in stop_ids or _is_control(token, template_source)
        }
        self.control_pattern = compile_alternatives(self.control_ids)
        self.alias_pattern = re.compile(self.secret + r"#(\d+)~")
        self._spellings = {i: spelling for spelling, i in self.control_ids.items()}
        self._unknown_id = tokenizer.unk_token_id if tokenizer.unk_token_id not in stop_ids else None

        self._tokenizer = Tokenizer(backend.model)
        self._tokenizer.normalizer = backend.normalizer
        self._tokenizer.pre_tokenizer = backend.pre_tokenizer
        aliased = {
            i: AddedToken(self.get_alias(i), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for i, token in added.items()
            if i in self._spellings
        }
        tokens = added | aliased
        self._tokenizer.add_tokens(list(tokens.values()))
        copy_ids: dict[int, Any] = {i: self._tokenizer.token_to_id(token.content) for i, token in tokens.items()}
        size = max([backend.get_vocab_size(with_added_tokens=False) - 1, *copy_ids, *copy_ids.values()]) + 1
        self._model_ids = np.arange(size, dtype=np.int32)
        self._model_ids[list(copy_ids.values())] = list(copy_ids)
        self._is_alias = np.isin(np.arange(size), [copy_ids[i] for i in aliased])
        self._is_control = np.isin(np.arange(size), list(aliased))

    def get_alias(self, token_id: int) -> str:
        return f"{self.secret}#{token_id}~"

    def apply_aliases(self, trusted_text: str) -> str:
        """Replace each control token that `trusted_text` spells with its alias."""
        return self.control_pattern.sub(lambda match: self.get_alias(self.control_ids[match[0]]), trusted_text)

    def restore_spellings(self, text: str) -> str:
        return self.alias_pattern.sub(lambda match: self._spellings[int(match[1])], text)

    def find_control_ids(self, text: str) -> list[int]:
        """Return the ids of the aliases in `text`, in order."""
        return [int(number) for number in self.alias_pattern.findall(text)]

    def tokenize_text(self, text: str, max_tokens: int | None = None) -> TokenizedText:
        """Tokenize `text`. One that far exceeds `max_tokens` is refused after a prefix; the caller checks the rest."""
        if max_tokens is not None and len(text) > _CHUNK_LENGTH:
            token_count = 0
            for start in range(0, len(text), _CHUNK_LENGTH):
                token_count += len(self._tokenizer.encode(text[start : start + _CHUNK_LENGTH])) - _CHUNK_BOUNDARY_TOKENS
                if token_count > max_tokens:
                    raise TooLongError(f"The text has more than {token_count:,} tokens; the limit is {max_tokens:,}.")
        encoded = self._tokenizer.encode(text)
        ids = np.array(encoded.ids, np.intp)
        offsets = np.fromiter(chain.from_iterable(encoded.offsets), np.int64, 2 * len(ids))
        tokens = TokenizedText(self._model_ids[ids], offsets[0::2].copy(), offsets[1::2].copy(), self._is_alias[ids])
        is_merged = self._is_control[tokens.ids] & ~tokens.is_control
        return self._split_merged_controls(tokens, is_merged, text) if is_merged.any() else tokens

    def _split_merged_controls(
        self, tokens: TokenizedText, is_merged: Bool[np.ndarray, " length"], text: str
    ) -> TokenizedText:
        """Split into characters the control tokens that merges built from plain text, as SentencePiece's can."""
        groups = [[i] for i in tokens.ids.tolist()]
        for index in np.flatnonzero(is_merged):
            token_id, covered = groups[index][0], text[tokens.starts[index] : tokens.ends[index]]
            if token_id == self._unknown_id and self._spellings[token_id] not in covered:
                continue
            groups[index] = [piece.id for character in covered for piece in self._tokenizer.model.tokenize(character)]
            if self._is_control[groups[index]].any():
                raise GmsaError(f"The tokenizer can write {covered!r} only as a control token.")
        ids, counts = np.fromiter(chain.from_iterable(groups), np.int32), list(map(len, groups))
        return TokenizedText(ids, *(np.repeat(column, counts) for column in tokens[1:]))


def _is_control(token: Any, template_source: str) -> bool:
    if token.special:
        return True
    if _WHITESPACE_TOKEN.fullmatch(token.content):
        return False
    if token.content.startswith("<") and token.content in template_source:
        return True
    return not _ORDINARY_TOKEN.fullmatch(token.content)
