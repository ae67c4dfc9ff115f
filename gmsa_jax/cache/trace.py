"""What a compressed cache held while a reply was generated."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from gmsa_jax.chat import Role

NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True, eq=False)
class Trace:
    """Step 0 is the state after the prefill, and step i the state after the reply's token i was produced."""

    roles: Int[np.ndarray, " length"]
    """The role of every token that entered the cache, in this turn or before."""
    pinned: Bool[np.ndarray, " length"]
    evicted_at: Int[np.ndarray, " length"]
    """How many tokens had entered the cache when each was evicted, or `NEVER`."""
    steps: int
    quantized: bool
    """Whether any token lost precision."""

    @property
    def active(self) -> bool:
        """False if the reply was produced from an intact cache, and so is no evidence about the compression."""
        return self.quantized or bool((self.evicted_at < len(self.roles)).any())

    @property
    def evicted(self) -> Int[np.ndarray, "steps+1 roles"]:
        """How many tokens of each `Role` had been evicted by each step."""
        return self._count_by_step(self.evicted_at)

    @property
    def retained(self) -> Int[np.ndarray, "steps+1 roles"]:
        """How many tokens of each `Role` were in the cache at each step."""
        return self._count_by_step(np.arange(1, len(self.roles) + 1)) - self.evicted

    @property
    def kept(self) -> Int[np.ndarray, " count"]:
        """The positions in the cache at the end."""
        return np.flatnonzero(self.evicted_at == NEVER)

    @property
    def pin_overflow(self) -> int:
        """How many pinned tokens did not fit."""
        return int((self.pinned & (self.evicted_at != NEVER)).sum())

    def _count_by_step(self, times: Int[np.ndarray, " length"]) -> Int[np.ndarray, "steps+1 roles"]:
        counts = np.zeros((self.steps + 2, len(Role)), int)
        np.add.at(counts, (np.clip(times - (len(self.roles) - self.steps), 0, self.steps + 1), self.roles), 1)
        return counts[:-1].cumsum(0)
