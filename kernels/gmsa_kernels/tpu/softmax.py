"""The steps of an online softmax, on VMEM references."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

MIN_LOGIT = -1e30
"""A logit that takes no mass. Finite, so that a softmax with no key gives zeros and never NaN."""


def dot(spec: str, a: Array, b: Array) -> Array:
    """`scores.compute_einsum` as one `dot_general`. An einsum may swap operands and transpose a large result."""
    left, right, out = spec.replace("->", ",").split(",")
    summed, batched = ([axis for axis in left if axis in right and (axis in out) == kept] for kept in (False, True))
    axes = tuple(tuple(tuple(map(side.index, names)) for side in (left, right)) for names in (summed, batched))
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(a, b.astype(a.dtype), axes, precision, jnp.float32)  # type: ignore[arg-type]


def accumulate(
    scores: Array,
    visible: Array | None,
    axis: int,
    running_max: Any,
    total: Any,
    acc: Any,
    read: Callable[[Array], Array],
) -> None:
    """Add the keys along `axis` to the running maximum, sum and output. `read` weighs their values."""
    if visible is not None:
        scores = jnp.where(visible, scores, -jnp.inf)
    new_max = jnp.maximum(running_max[...], scores.max(axis, keepdims=True))
    exps, decay = jnp.exp(scores - new_max), jnp.exp(running_max[...] - new_max)
    running_max[...] = new_max
    total[...] = total[...] * decay + exps.sum(axis, keepdims=True)
    acc[...] = acc[...] * decay + read(exps)
