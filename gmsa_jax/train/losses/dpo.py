"""Direct preference optimization (Rafailov et al. 2023), with the base model as the reference."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gmsa_jax.data.packing import PackedRows
from gmsa_jax.model.adapters import remove_adapters
from gmsa_jax.model.decoder import Decoder
from gmsa_jax.model.forward import forward
from gmsa_jax.train.losses.sft import compute_token_losses
from gmsa_jax.train.trainer import Loss


def create_loss(beta: float) -> Loss:
    """Return the mean over pairs of −log σ(`beta`·(r_preferred − r_rejected)), where r = log p − log p_base.

    It is named "loss". Segments 2n − 1 and 2n of a row are the preferred and the rejected conversation of pair n, as
    `pack_dataset` arranges them with `group_size=2`.
    """
    return Loss("loss", functools.partial(_compute_sum, beta=beta), count_items=_count_pairs, uses_base_model=True)


def _count_pairs(packed: PackedRows) -> Array:
    return packed.rows.segment_ids.max(-1).sum() // 2


def _compute_sum(
    decoder: Decoder, packed: PackedRows, hidden: Float[Array, "batch tokens hidden"], beta: float
) -> Array:
    base, ids = remove_adapters(jax.lax.stop_gradient(decoder)), jnp.asarray(packed.rows.segment_ids)
    base_losses = compute_token_losses(base, packed, forward(base, packed.rows).hidden)
    rewards = base_losses - compute_token_losses(decoder, packed, hidden)
    sum_by_pair = jax.vmap(lambda values, pair_ids: jax.ops.segment_sum(values, pair_ids, ids.shape[1] // 2 + 1))
    margins = sum_by_pair(jnp.where(ids % 2 == 1, rewards, -rewards), (ids + 1) // 2)
    is_pair = sum_by_pair(packed.loss_mask.astype(jnp.float32), (ids + 1) // 2) > 0
    return jnp.where(is_pair, -jax.nn.log_sigmoid(beta * margins), 0).sum()
