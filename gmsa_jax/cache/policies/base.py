"""The base class of eviction policies."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from gmsa_jax.cache.compression import ROLES, STREAMS, Compression, build_bitmask, is_in_bitmask, parse_labels
from gmsa_jax.cache.eviction import Eviction, Ranking
from gmsa_jax.cache.slots import Slots
from gmsa_jax.chat import Encoding, Role, Stream
from gmsa_jax.core.errors import GmsaError

POLICY_PINS = ("system", "constraint")


@dataclass(frozen=True)
class Policy(Compression):
    """The base class of eviction policies. A subclass overrides `ranking`.

    The same tokens are kept in every layer and head. In order of priority: the sinks, the latest token, the pins, the
    `recent_tokens`, and the highest by `ranking`.

    Args:
        budget: The number of tokens to keep.
        sinks: The number of initial tokens that are always kept.
        pins: Roles and streams that are kept.
        overflow: If the pins, the sinks and one recent token exceed the budget, "error" raises and "newest" keeps the
            newest pins.
        streaming, chunk: Also compress during the prefill, after every `chunk` prompt tokens.
    """

    budget: int
    sinks: int = 0
    _: KW_ONLY
    pins: tuple[str, ...] = ()
    overflow: Literal["error", "newest"] = "error"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integers(budget=1, sinks=0)
        object.__setattr__(self, "pins", parse_labels(self.pins, "role or stream", ROLES | STREAMS))
        if self.overflow not in ("error", "newest"):
            raise GmsaError(f"overflow must be 'error' or 'newest', not {self.overflow!r}.")

    @property
    def ranking(self) -> Ranking:
        """A `jax.tree_util.Partial` from (slots, attention scores) to priorities. Ties go to the newest token."""
        return Partial(_rank_equally)

    @property
    def recent_tokens(self) -> int:
        """The number of newest tokens that take priority over the ranking."""
        return 1

    def pinned(self, *pins: str | Role | Stream, overflow: Literal["error", "newest"] | None = None) -> Self:
        """Return this policy with additional pins.

        Args:
            *pins: Roles and streams; by default the system role and the constraint stream.
            overflow: Replaces the policy's `overflow`.
        """
        added = parse_labels(pins or POLICY_PINS, "role or stream", ROLES | STREAMS)
        return dataclasses.replace(self, pins=(*self.pins, *added), overflow=overflow or self.overflow)

    def create_compressor(self, first_prompts: Sequence[Encoding]) -> Eviction:
        counts: Any = np.array([self.budget, self.sinks, self.recent_tokens], np.int32)
        pins: Any = (build_bitmask(self.pins, ROLES), build_bitmask(self.pins, STREAMS))
        return Eviction(counts[0], counts[1], counts[2], pins[0], pins[1], self.ranking)

    def count_slots(self, sequence: Encoding, max_tokens: int) -> int:
        return min(len(sequence) + max_tokens, self.budget + 1)

    def get_pinned_mask(self, sequence: Encoding) -> Bool[np.ndarray, " length"]:
        by_role, by_stream = build_bitmask(self.pins, ROLES), build_bitmask(self.pins, STREAMS)
        return np.asarray(is_in_bitmask(sequence.roles, by_role) | is_in_bitmask(sequence.streams, by_stream))

    def check_prompts(self, prompts: Sequence[Encoding], max_tokens: int) -> None:
        pins = 0
        if self.overflow == "error":
            pins = max((int(self.get_pinned_mask(prompt)[self.sinks :].sum()) for prompt in prompts), default=0)
            pins += max_tokens if {"assistant", "content"} & set(self.pins) else 0
        if (needed := pins + self.sinks + 1) > self.budget:
            raise GmsaError(
                f"{type(self).__name__} must keep {self.sinks} sinks, {pins} more pinned tokens and one recent token, "
                f"which a budget of {self.budget} cannot hold. The smallest budget that fits is {needed}."
            )


def _rank_equally(slots: Slots, scores: Float[Array, "batch slots"]) -> Float[Array, "batch slots"]:
    return jnp.zeros_like(scores)
