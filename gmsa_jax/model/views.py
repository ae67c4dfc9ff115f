"""Zero-copy views of stacked weights, for a CPU's matrix library.

A scan copies each layer's weight out of its stack before calling the library. A view of one layer is a separate array
that aliases the stack's memory, and a branch per layer passes the right view to the library.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

_MIN_VIEW_BYTES = 4 << 20  # Copying a smaller weight costs less than the branches do.


class LayerViews(NamedTuple):
    """One view per layer, and the index of the scan's current layer."""

    layers: tuple[Float[Array, "outputs inputs"], ...]
    layer_index: Int[Array, ""] | int = 0


class ViewCache:
    """Creates the views of each weight once, on one CPU device. The cache keeps those weights alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Array, LayerViews]] = {}

    def get_views(self, weight: Float[Array, "layers outputs inputs"], mesh: Mesh) -> LayerViews | Array:
        """Return the views of `weight`, or `weight` itself if its layers are too small to gain from them."""
        if math.prod(weight.shape[1:]) * weight.dtype.itemsize < _MIN_VIEW_BYTES:
            return weight
        if id(weight) not in self._entries:
            layers = jax.device_put(list(np.asarray(weight)), jax.NamedSharding(mesh, jax.P()), may_alias=True)
            self._entries[id(weight)] = weight, LayerViews(tuple(layers))
        return self._entries[id(weight)][1]


def remove_views(layers: Any) -> Any:
    """Return the part of the pytree `layers` that a scan can slice: the stacks, without the views."""
    return jax.tree.map(lambda weight: None if _is_views(weight) else weight, layers, is_leaf=_is_views)


def restore_views(layers: Any, sliced: Any, index: Int[Array, ""]) -> Any:
    """Return the weights of layer `index`, given `sliced`, its slice of `remove_views(layers)`."""
    return jax.tree.map(
        lambda weight, part: weight._replace(layer_index=index) if _is_views(weight) else part,
        layers,
        sliced,
        is_leaf=_is_views,
    )


def _is_views(node: Any) -> bool:
    return isinstance(node, LayerViews)
