"""Supervised fine-tuning: cross-entropy on assistant tokens."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gmsa_jax.data.packing import PackedRows
from gmsa_jax.model.decoder import Decoder
from gmsa_jax.model.losses import compute_cross_entropy
from gmsa_jax.train.trainer import Loss


def create_loss() -> Loss:
    """Return the mean cross-entropy per target token, named "loss"."""
    return Loss("loss", lambda decoder, packed, hidden: compute_token_losses(decoder, packed, hidden).sum())


def compute_token_losses(
    decoder: Decoder, packed: PackedRows, hidden: Float[Array, "batch tokens hidden"]
) -> Float[Array, "batch tokens"]:
    """Return −log p(next token) from `hidden` where the next token of `packed` is a target, and 0 elsewhere."""
    return compute_cross_entropy(decoder, hidden, jnp.roll(packed.rows.tokens, -1, axis=1), packed.loss_mask)
