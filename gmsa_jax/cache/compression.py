"""The base class of eviction policies and quantized caches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Array, Bool, Int

from gmsa_jax.cache.kv import Cache
from gmsa_jax.chat import Encoding, Role, Stream
from gmsa_jax.core.errors import GmsaError, UnknownNameError

EVERY_QUERY = 2**30
"""An observation window that covers the whole sequence, including generated tokens."""

ROLES = {role.name.lower(): role for role in Role}
STREAMS = {stream.name.lower(): stream for stream in Stream}


class Compressor(Protocol):
    """A compression as a pytree of arrays, so that another budget or other pins need no recompilation."""

    def after_prefill(self, cache: Cache) -> Cache: ...

    def after_step(self, cache: Cache) -> tuple[Cache, Int[Array, " batch"] | None]:
        """Return the compressed cache and the position that each row evicted, or -1."""


@dataclass(frozen=True)
class Compression(ABC):
    """Applied once all but the prompt's last token are cached, and again after every decode step.

    Args:
        streaming: Also apply it during the prefill, so that the cache never holds a whole prompt.
        chunk: With `streaming`, the number of prompt tokens between two applications.
    """

    _: KW_ONLY
    streaming: bool = False
    chunk: int = 128

    def __post_init__(self) -> None:
        self._check_integers(chunk=1)

    @abstractmethod
    def create_compressor(self, first_prompts: Sequence[Encoding]) -> Compressor:
        """`first_prompts` are the tokens that each row held when it was first compressed."""

    @abstractmethod
    def count_slots(self, sequence: Encoding, max_tokens: int) -> int:
        """Return the number of full-precision slots needed to generate `max_tokens` after `sequence`."""

    @property
    def observes(self) -> int | None:
        """The number of latest queries whose attention is added to the cache's scores; None if no scores are needed."""
        return None

    def check_prompts(self, prompts: Sequence[Encoding], max_tokens: int) -> None:  # noqa: B027
        """Raise `GmsaError` if the compression cannot be applied to `prompts` followed by `max_tokens`."""

    def get_pinned_mask(self, sequence: Encoding) -> Bool[np.ndarray, " length"]:
        """Return which tokens of `sequence` are pinned."""
        return np.zeros(len(sequence), bool)

    def _check_integers(self, **minimums: int) -> None:
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or not minimum <= value < 2**30:
                raise GmsaError(
                    f"{type(self).__name__}'s {name} must be an integer from {minimum} to 2**30 - 1, not {value!r}."
                )


def parse_labels(
    labels: str | Role | Stream | Iterable[str | Role | Stream], kind: str, known: Iterable[str]
) -> tuple[str, ...]:
    """Return the names of one or several roles or streams, each of which must be in `known`."""
    items = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    names = tuple(item.name.lower() if isinstance(item, Role | Stream) else item for item in items)
    for name in names:
        if name not in list(known):
            raise UnknownNameError(kind, name, known)
    return names


def build_bitmask(names: Iterable[str], members: dict[str, Role] | dict[str, Stream]) -> np.int32:
    """Encode the roles or streams of `members` that are in `names` as one integer."""
    return np.int32(sum(1 << member for name, member in members.items() if name in names))


def is_in_bitmask(labels: Int[Array | np.ndarray, "*shape"], mask: Int[Array, ""] | np.int32) -> Bool[Array, "*shape"]:
    return (mask >> labels) & 1 == 1  # type: ignore[return-value]
