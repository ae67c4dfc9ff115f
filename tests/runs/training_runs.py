"""Training run directories with known parameters, written without training."""

import jax
import numpy as np

from gmsa_jax.model.adapters import AdapterConfig, add_adapters, get_parameters
from gmsa_jax.runs.checkpoints import open_checkpointer
from gmsa_jax.runs.models import identify_model
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.train.config import TrainConfig

ADAPTER = {"streams": 1, "rank": 16}


def open_training_run(path, model_directory):
    config = TrainConfig.parse({"model": str(model_directory), "adapter": ADAPTER, "optimizer": {"steps": 4}})
    return Run.open_for_writing(path, "train", config, {"model": identify_model(str(model_directory))})


def create_parameters(lm, step):
    """The values are random so that they do not compress into the inline nodes of a checkpoint."""
    rng, shapes = np.random.default_rng(step), get_parameters(add_adapters(lm.decoder, AdapterConfig(**ADAPTER)))
    return {name: rng.normal(0, 0.1, array.shape).astype(np.float32) for name, array in shapes.items()}


def save_steps(run, lm, steps):
    with open_checkpointer(run.path, max_to_keep=2) as save:
        for step in steps:
            parameters = jax.device_put(create_parameters(lm, step))
            run.append([{"id": f"step/{index}", "step": index} for index in (step - 1, step)])
            save(step, {"parameters": parameters, "optimizer": parameters}, wait=True)
