"""The effect of calibrated, untrained gates on recall: the loss on a name given five turns earlier (dev split)."""

import jax
import jax.numpy as jnp
import numpy as np

from gmsa_jax.core.compilation import jit_program
from gmsa_jax.evals.ccbr import Ccbr
from gmsa_jax.model.adapters import AdapterConfig, add_adapters
from gmsa_jax.model.calibration import calibrate
from gmsa_jax.model.decoder import Decoder
from gmsa_jax.model.forward import Rows, forward
from gmsa_jax.model.losses import compute_cross_entropy
from gmsa_jax.runs.models import ModelLoader
from gmsa_jax.runs.statistics import estimate_mean
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.dataset import concatenate_rows
from gmsa_jax.train.objective import build_dataset


@jit_program
def compute_name_loss(decoder: Decoder, rows: Rows, loss_mask: jax.Array) -> jax.Array:
    hidden = forward(decoder, rows).hidden
    return compute_cross_entropy(decoder, hidden, jnp.roll(rows.tokens, -1, 1), loss_mask).sum(1)


config = TrainConfig.load("studies/headline/train.yaml", ["data.conversations=200"])
lm = ModelLoader(config.runtime, config.mesh)(config.model)
benchmark = Ccbr(split="dev", conversations=16, loads=(4,), depths=(6,), history="neutral", controls=False)
pairs = []
for samples in benchmark.generate_conversations():
    (fact,) = benchmark.sample_retrieved_facts(samples)
    prefix, name = map(lm.encoder.encode_text, (f"We named our {fact.subject}", f" {fact.value}"))
    pairs.append((lm.encode(samples[-1].messages) + prefix, name))
rows = Rows.pad([prefix + name for prefix, name in pairs], lm.decoder.mesh, max(len(a) + len(b) for a, b in pairs))
loss_mask = np.zeros(rows.tokens.shape, bool)
for row, (prefix, name) in enumerate(pairs):
    loss_mask[row, len(prefix) - 1 : len(prefix) + len(name) - 1] = True

gated = add_adapters(lm.decoder, AdapterConfig(streams=3))
calibration_rows = concatenate_rows(build_dataset(config, lm).get_rows(0, 8))
models = {f"margin {margin}": calibrate(gated, calibration_rows, margin=margin) for margin in (0, 2)}
for label, decoder in ({"base": lm.decoder} | models).items():
    print(label, estimate_mean(np.asarray(compute_name_loss(decoder, rows, loss_mask)).tolist()))
