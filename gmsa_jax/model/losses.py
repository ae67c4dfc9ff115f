"""Losses over the vocabulary that never hold more than a slice of the logits."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gmsa_jax.core.compilation import round_up
from gmsa_jax.core.mesh import constrain_sharding, get_shard_count
from gmsa_jax.model.adapters import remove_adapters
from gmsa_jax.model.decoder import Decoder

_LossFunction = Callable[[Decoder, Array, Array], Array]


def compute_cross_entropy(
    decoder: Decoder,
    hidden: Float[Array, "batch tokens width"],
    targets: Int[Array, "batch tokens"],
    scored: Bool[Array, "batch tokens"],
) -> Float[Array, "batch tokens"]:
    """Return −log p(target) at the `scored` positions and 0 elsewhere."""
    return _compute_token_losses(_compute_slice_cross_entropy, decoder, hidden, targets, scored)


def compute_kl_divergence(
    decoder: Decoder,
    hidden: Float[Array, "batch tokens width"],
    teacher: Float[Array, "batch tokens width"],
    scored: Bool[Array, "batch tokens"],
) -> Float[Array, "batch tokens"]:
    """Return KL(teacher ‖ student) in nats. `teacher` holds the hidden states of the base model of `decoder`."""
    return _compute_token_losses(_compute_slice_kl, decoder, hidden, teacher, scored)


def _compute_slice_cross_entropy(decoder: Decoder, hidden: Array, targets: Array) -> Array:
    logits = _compute_sharded_logits(decoder, hidden)
    target_logits = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, axis=-1) - target_logits


def _compute_slice_kl(decoder: Decoder, hidden: Array, teacher: Array) -> Array:
    student = jax.nn.log_softmax(_compute_sharded_logits(decoder, hidden))
    teacher = jax.nn.log_softmax(_compute_sharded_logits(remove_adapters(decoder), teacher))
    return (jnp.exp(teacher) * (teacher - student)).sum(-1)


def _compute_sharded_logits(decoder: Decoder, hidden: Array) -> Array:
    return constrain_sharding(decoder.logits(hidden), decoder.mesh, "pieces _ vocab")


def _compute_token_losses(
    loss: _LossFunction, decoder: Decoder, hidden: Array, reference: Array, scored: Array
) -> Array:
    """Each device's shard of a row becomes a row, so that gathering the scored positions needs no communication."""
    shard_count = math.gcd(get_shard_count(decoder.mesh, "tokens"), scored.shape[1])
    shards = (x.reshape(len(x) * shard_count, -1, *x.shape[2:]) for x in (hidden, reference, scored))
    compute = _compute_scored_slices if decoder.pretrained is None else _compute_all_slices
    return compute(loss, decoder, *(constrain_sharding(x, decoder.mesh, "pieces") for x in shards)).reshape(
        scored.shape
    )


def get_slice_length(decoder: Decoder, batch: int, length: int) -> int:
    """Return how many positions of each of `batch` rows have their logits in memory at once."""
    # A CPU reads the whole head for every slice, and a wide one does not stay in its cache.
    rows_per_device = max(128, decoder.config.hidden_size // 8) if decoder.on_cpu else 2048
    slice_count = -(-length // max(1, rows_per_device * get_shard_count(decoder.mesh, "pieces") // batch))
    return -(-length // slice_count)


def _compute_all_slices(loss: _LossFunction, decoder: Decoder, hidden: Array, reference: Array, scored: Array) -> Array:
    """The loss for a trainable head. The backward pass recomputes each slice's logits."""
    batch, length = scored.shape
    size = get_slice_length(decoder, batch, length)

    def split_slices(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, round_up(length, size) - length), *[(0, 0)] * (x.ndim - 2)))
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    values = jax.lax.map(
        jax.checkpoint(lambda pair: loss(decoder, *pair)), (split_slices(hidden), split_slices(reference))
    )
    return jnp.where(scored, values.swapaxes(0, 1).reshape(batch, -1)[:, :length], 0)


def _scan_scored_slices(
    loss: _LossFunction, decoder: Decoder, hidden: Array, reference: Array, scored: Array, gradient: bool
) -> tuple[Array, Array | None]:
    """Return each position's loss and, if `gradient`, its gradient. Slices without a scored position are skipped."""
    batch, length = scored.shape
    size = get_slice_length(decoder, batch, length)
    order = jnp.argsort(~scored, axis=1, stable=True)
    padded = jnp.pad(order, ((0, 0), (0, round_up(length, size) - length)))
    gather_rows = jax.vmap(lambda x, indices: x[indices])

    def compute_slice(i: Array, results: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
        indices = jax.lax.dynamic_slice_in_dim(padded, i * size, size, axis=1)
        values, pullback = jax.vjp(
            lambda x: loss(decoder, x, gather_rows(reference, indices)), gather_rows(hidden, indices)
        )
        updates = (values, pullback(jnp.ones_like(values))[0] if gradient else None)
        return jax.tree.map(
            lambda buffer, x: jax.lax.dynamic_update_slice_in_dim(buffer, x, i * size, 1), results, updates
        )

    grads = jnp.zeros((*padded.shape, hidden.shape[-1]), hidden.dtype) if gradient else None
    results = jax.lax.fori_loop(
        0, -(-scored.sum(1).max() // size), compute_slice, (jnp.zeros(padded.shape, jnp.float32), grads)
    )
    values, grads = jax.tree.map(lambda x: gather_rows(x, jnp.argsort(order, axis=1)), results)
    return jnp.where(scored, values, 0), None if grads is None else jnp.where(scored[..., None], grads, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_scored_slices(
    loss: _LossFunction, decoder: Decoder, hidden: Array, reference: Array, scored: Array
) -> Array:
    return _scan_scored_slices(loss, decoder, hidden, reference, scored, gradient=False)[0]


def _scale_gradients(loss: _LossFunction, grads: Array, cotangent: Array) -> tuple[Array | None, ...]:
    return None, (grads * cotangent[..., None]).astype(grads.dtype), None, None


# A position's loss depends on its own hidden state alone, so its gradient is taken while its logits are in memory.
_compute_scored_slices.defvjp(functools.partial(_scan_scored_slices, gradient=True), _scale_gradients)
