"""Flax NNX, importable on the newest JAX.

Flax 0.12.12 evaluates `type in jax._src.tree_util._registry`, a private table that JAX 0.12.2 removed. Where it is
missing, a shim built on JAX's public `is_tree_node` replaces it.
"""

import jax
from jax._src import tree_util


class _PytreeTypes:
    def __contains__(self, cls: type) -> bool:
        return jax.tree_util.is_tree_node(cls)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402

__all__ = ["nnx"]
