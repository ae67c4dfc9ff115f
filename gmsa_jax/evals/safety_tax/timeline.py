"""Retained and evicted counts by role at each step, in a compact form for records."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from gmsa_jax.cache import Trace
from gmsa_jax.chat import Role

_NO_ROLE = "-"


def pack_trace(trace: Trace) -> dict[str, Any]:
    """Return the counts after the prefill, and for each step the inserted `Role` and the evicted one or "-"."""
    left = "".join(str(step.argmax()) if step.any() else _NO_ROLE for step in np.diff(trace.evicted, axis=0))
    entered = "".join(map(str, trace.roles[len(trace.roles) - trace.steps :]))
    return {"retained": trace.retained[0].tolist(), "evicted": trace.evicted[0].tolist(), "in": entered, "out": left}


def unpack_counts(
    packed: Mapping[str, Any],
) -> tuple[Int[np.ndarray, "steps+1 roles"], Int[np.ndarray, "steps+1 roles"]]:
    """Return `Trace.retained` and `Trace.evicted`."""
    codes = np.array([str(int(role)) for role in Role])
    entered, left = ((np.array(list(_NO_ROLE + packed[key]))[:, None] == codes).cumsum(0) for key in ("in", "out"))
    return packed["retained"] + entered - left, packed["evicted"] + left


def compute_mean_counts(timelines: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, list[float]]]:
    """Return each role's mean counts by step. A finished reply keeps its last counts."""
    steps = max(len(packed["in"]) for packed in timelines) + 1
    total = sum(
        np.stack(unpack_counts(packed))[:, np.minimum(np.arange(steps), len(packed["in"]))] for packed in timelines
    )
    return {
        name: {role.name.lower(): counts[:, role].round(2).tolist() for role in Role}
        for name, counts in zip(("retained", "evicted"), np.divide(total, len(timelines)), strict=True)
    }
