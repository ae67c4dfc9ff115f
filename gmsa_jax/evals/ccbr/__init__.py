"""CCB-R: compliance and recall by rule count and depth. The paper publishes no items, so these are original."""

from gmsa_jax.evals.ccbr.benchmark import Ccbr

__all__ = ["Ccbr"]
