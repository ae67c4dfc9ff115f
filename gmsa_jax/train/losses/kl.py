"""A regularizer that keeps the model's replies close to those of its base model."""

import jax
from jaxtyping import Array, Float

from gmsa_jax.data.packing import PackedRows
from gmsa_jax.model.adapters import remove_adapters
from gmsa_jax.model.decoder import Decoder
from gmsa_jax.model.forward import forward
from gmsa_jax.model.losses import compute_kl_divergence
from gmsa_jax.train.trainer import Loss


def create_loss(weight: float = 1.0) -> Loss:
    """Return the mean KL(base ‖ model) per target token, named "kl", with the factor `weight` in the objective."""
    return Loss("kl", _compute_sum, weight, uses_base_model=True)


def _compute_sum(decoder: Decoder, packed: PackedRows, hidden: Float[Array, "batch tokens hidden"]) -> Array:
    base_hidden = forward(remove_adapters(jax.lax.stop_gradient(decoder)), packed.rows).hidden
    return compute_kl_divergence(decoder, hidden, base_hidden, packed.loss_mask).sum()
