"""Optimization steps for a weighted sum of losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from gmsa_jax.core.compilation import jit_program
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.mesh import constrain_sharding, get_shard_count, get_sharding, shard_arrays
from gmsa_jax.data.packing import PackedRows
from gmsa_jax.model.adapters import Parameters, get_parameters, replace_parameters
from gmsa_jax.model.decoder import Decoder
from gmsa_jax.model.forward import forward
from gmsa_jax.train.chips import count_flops
from gmsa_jax.train.config import OptimizerConfig
from gmsa_jax.train.dataset import Batch, concatenate_rows

type Metrics = dict[str, Array]
type LossFunction = Callable[[Decoder, PackedRows, Float[Array, "batch tokens hidden"]], Float[Array, ""]]


@dataclass(frozen=True)
class Loss:
    """One term of a training objective.

    Args:
        name: The key of the term in the metrics.
        compute_sum: Takes the decoder, the term's rows and their final hidden states, and returns the sum of the loss
            over all items of the rows.
        weight: The factor of the term's mean in the objective.
        count_items: Returns the number of items in the rows. The default counts target tokens.
        uses_base_model: Whether `compute_sum` runs a forward pass of the base model. Only FLOP counts depend on it.
    """

    name: str
    compute_sum: LossFunction
    weight: float = 1.0
    count_items: Callable[[PackedRows], Array] = lambda packed: packed.targets.sum()
    uses_base_model: bool = False


class TrainState(NamedTuple):
    """The trained parameters and Adam's `count`, `mu` and `nu`. Checkpoints store these names, not Optax classes."""

    parameters: Parameters
    optimizer: dict[str, Any]


def create_state(decoder: Decoder) -> TrainState:
    """Return a copy of the trainable parameters of `decoder`, with a zero optimizer state."""
    parameters = jax.tree.map(jnp.copy, get_parameters(decoder))
    mu, nu = (jax.tree.map(jnp.zeros_like, parameters) for _ in range(2))
    return TrainState(parameters, {"count": shard_arrays(jnp.int32(0), decoder.mesh), "mu": mu, "nu": nu})


def check_row_count(row_count: int, accumulation: int, mesh: Mesh) -> None:
    """Raise a `GmsaError` unless `row_count` divides into `accumulation` micro-batches that `mesh` shards evenly."""
    if row_count % ((shard_count := get_shard_count(mesh, "batch")) * accumulation):
        factor = f", times optimizer.accumulation={accumulation}" * (accumulation > 1)
        raise GmsaError(
            f"data.rows={row_count} must be a multiple of the {shard_count} devices that share a batch{factor}."
        )


def get_jit_options(state: TrainState) -> dict[str, Any]:
    """Return `jax.jit` options that update a state laid out like `state` in place, and replicate the metrics."""
    shardings = jax.tree.map(lambda x: x.sharding, state)
    return {"donate_argnums": 1, "out_shardings": (shardings, get_sharding(shardings.optimizer["count"].mesh, "", ()))}


class Trainer:
    """Minimizes a weighted sum of losses with Adam. It holds no state: every method is a pure function.

    Args:
        losses: The terms of the objective. A batch holds one `PackedRows` for each, in the same order, and all of them
            share one forward pass.
        config: The learning rates, schedule, gradient clipping, accumulation and rematerialization.
    """

    def __init__(self, losses: Sequence[Loss], config: OptimizerConfig) -> None:
        self.losses, self.config = tuple(losses), config

    def count_items(self, batch: Batch) -> Metrics:
        """Return the number of items in `batch` that each loss is a mean over."""
        return {loss.name: loss.count_items(packed) for loss, packed in zip(self.losses, batch, strict=True)}

    def compute_losses(self, decoder: Decoder, batch: Batch, item_counts: Metrics | None = None) -> Metrics:
        """Return each loss of `decoder`: its sum over `batch`, divided by `item_counts` (default: those of `batch`)."""
        remat, unroll = self.config.remat, self.config.unroll
        if unroll is None:
            # The GPU kernels' gradients are confirmed on hardware only outside a loop that saves their residuals.
            unroll = decoder.backend.name == "gpu" and remat != "layer"
        hidden = forward(decoder, concatenate_rows(batch), remat=remat, unroll=unroll).hidden
        item_counts, means, start = item_counts or self.count_items(batch), {}, 0
        for loss, packed in zip(self.losses, batch, strict=True):
            end = start + packed.targets.shape[1]
            means[loss.name] = loss.compute_sum(decoder, packed, hidden[:, start:end]) / item_counts[loss.name]
            start = end
        return means

    def compute_gradients(self, decoder: Decoder, parameters: Parameters, batch: Batch) -> tuple[Parameters, Metrics]:
        """Return the gradient of the objective on `batch` at `parameters` of `decoder`, and each loss."""
        # Micro-batches are normalized by the counts of the whole batch, so their gradients add up to its gradient.
        item_counts, accumulation = self.count_items(batch), self.config.accumulation

        def compute_objective(parameters: Parameters, micro_batch: Batch) -> tuple[Any, Metrics]:
            means = self.compute_losses(replace_parameters(decoder, parameters), micro_batch, item_counts)
            return sum(loss.weight * means[loss.name] for loss in self.losses), means

        differentiate = jax.grad(compute_objective, has_aux=True)
        if accumulation == 1:
            return differentiate(parameters, batch)

        def split_rows(x: Array) -> Array:  # Strided, so that every row stays on its device.
            return constrain_sharding(x.reshape(-1, accumulation, x.shape[-1]).swapaxes(0, 1), decoder.mesh, "_ batch")

        def accumulate(total: Any, micro_batch: Batch) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, differentiate(parameters, micro_batch)), None

        zeros = jax.tree.map(jnp.zeros_like, parameters), dict.fromkeys(item_counts, jnp.float32(0))
        return jax.lax.scan(accumulate, zeros, jax.tree.map(split_rows, batch))[0]

    def train_step(self, decoder: Decoder, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """Update `state` of `decoder` on `batch`. The metrics are the losses, `gradient_norm`, `tokens` and `flops`."""
        config = self.config
        gradients, metrics = self.compute_gradients(decoder, state.parameters, batch)
        clipped, _ = optax.clip_by_global_norm(config.clip_norm).update(gradients, optax.EmptyState())
        updates, moments = optax.scale_by_adam(b2=0.99).update(clipped, optax.ScaleByAdamState(**state.optimizer))
        warmup = round(config.warmup * config.steps)
        schedule = optax.warmup_cosine_decay_schedule(1 / (warmup + 1), 1.0, warmup, max(config.steps, warmup + 1), 0.1)
        scale = schedule(state.optimizer["count"])
        parameters = {
            name: value - scale * config.get_learning_rate(name) * updates[name]
            for name, value in state.parameters.items()
        }
        metrics |= {"gradient_norm": optax.tree.norm(gradients)} | self._count_work(decoder, batch)
        return TrainState(parameters, moments._asdict()), metrics

    def train_steps(
        self, decoder: Decoder, state: TrainState, batches: Batch, step_count: int
    ) -> tuple[TrainState, Metrics]:
        """Run `train_step` on the first `step_count` of the stacked `batches`, and return the stacked metrics.

        Every compiled call maps its scratch memory anew, which can cost a fifth of a step on a CPU.
        """

        def run_step(index: Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
            state, metrics = self.train_step(decoder, carry[0], jax.tree.map(lambda x: x[index], batches))
            return state, {name: carry[1][name].at[index].set(value) for name, value in metrics.items()}

        names = (*(loss.name for loss in self.losses), "gradient_norm", "tokens", "flops")
        return jax.lax.fori_loop(
            0, step_count, run_step, (state, dict.fromkeys(names, jnp.zeros(len(batches[0].targets))))
        )

    def compile_steps(
        self, state: TrainState
    ) -> Callable[[Decoder, TrainState, Batch, int], tuple[TrainState, Metrics]]:
        """Return `train_steps`, compiled for states that are laid out like `state`. A call donates its state."""
        return jit_program(self.train_steps, backward=True, **get_jit_options(state))

    def _count_work(self, decoder: Decoder, batch: Batch) -> Metrics:
        """Count the tokens and FLOPs of a step, without padding."""
        tokens = flops = jnp.float32(0)
        for loss, packed in zip(self.losses, batch, strict=True):
            ids = packed.rows.segment_ids
            index = jax.lax.broadcasted_iota(jnp.int32, ids.shape, 1)
            segment_start = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, axis=1), index, 0), axis=1)
            token_count = (ids != 0).sum(dtype=jnp.float32)
            pair_count = jnp.where(ids != 0, index - segment_start + 1, 0).sum(dtype=jnp.float32)
            counts = count_flops(decoder.config, token_count, pair_count, packed.targets.sum(dtype=jnp.float32))
            tokens += token_count
            flops += counts.get_training_total(decoder.pretrained is not None) + loss.uses_base_model * counts.forward
        return {"tokens": tokens, "flops": flops}
