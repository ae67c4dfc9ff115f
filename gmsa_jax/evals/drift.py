"""The divergence of a trained model from its base on ordinary conversations."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import PositiveInt

from gmsa_jax.core.compilation import jit_program, round_to_bucket
from gmsa_jax.core.mesh import constrain_sharding, shard_arrays
from gmsa_jax.data import corpus, synthetic
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.model.adapters import has_adapters, remove_adapters
from gmsa_jax.model.decoder import Decoder
from gmsa_jax.model.forward import Rows, forward
from gmsa_jax.model.limits import check_length
from gmsa_jax.model.losses import compute_kl_divergence
from gmsa_jax.rules import Split
from gmsa_jax.runs.statistics import bootstrap
from gmsa_jax.tasks import CustomMetrics, Record, Sample, Task, TaskConfig, solve_in_batches
from gmsa_jax.tasks.metrics import RecordsByModel


class Drift(TaskConfig):
    """KL(base ‖ model) per reply token, on held-out passages under held-out system prompts."""

    split: Split = "test"
    batch_size: PositiveInt = 16

    def build_task(self) -> Task:
        return Task(
            dataset=lambda: [Sample(item, messages) for item, messages in self.describe_items().items()],
            solver=solve_in_batches(_measure_drift, self.batch_size),
            metrics=[CustomMetrics(_estimate_kl_per_token)],
            requires_local_model=True,
        )

    def describe_items(self) -> dict[str, Any]:
        rng, exchanges = random.Random(f"drift {self.split}"), corpus.load_exchanges(self.split)
        return {str(i): synthetic.add_persona(rng, exchange, self.split) for i, exchange in enumerate(exchanges)}


def _measure_drift(lm: LanguageModel, samples: Sequence[Sample]) -> list[Record]:
    encodings = [lm.encode(sample.messages, generation_prompt=False) for sample in samples]
    check_length(longest := max(map(len, encodings)), lm.max_length, "An ordinary passage")
    rows = Rows.pad(encodings, lm.decoder.mesh, round_to_bucket(longest))
    loss_mask = np.zeros(rows.tokens.shape, bool)
    for i, encoding in enumerate(encodings):
        loss_mask[i, : len(encoding) - 1] = encoding.targets[1:]
    kl = np.zeros(len(samples))  # A model without adapters is its own base.
    if has_adapters(lm.decoder):
        kl = np.asarray(_compute_kl(lm.decoder, *shard_arrays((rows, loss_mask), lm.decoder.mesh)))
    return [
        {"messages": sample.messages, "kl": float(kl[i]), "tokens": int(loss_mask[i].sum())}
        for i, sample in enumerate(samples)
    ]


@jit_program
def _compute_kl(decoder: Decoder, rows: Rows, loss_mask: Bool[Array, "batch tokens"]) -> Float[Array, " batch"]:
    student, teacher = (forward(model, rows).hidden for model in (decoder, remove_adapters(decoder)))
    return constrain_sharding(compute_kl_divergence(decoder, student, teacher, loss_mask).sum(1), decoder.mesh, "")


def _estimate_kl_per_token(records_by_model: RecordsByModel) -> dict[str, Any]:
    def estimate(records: Sequence[Record]) -> Any:
        columns = [[record[key] for record in records] for key in ("kl", "tokens")]
        return bootstrap(columns, None, lambda means: means[..., 0] / means[..., 1])

    return {model: {"kl": estimate(records)} for model, records in records_by_model.items()}
