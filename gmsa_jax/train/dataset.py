"""The batches of a training run. They depend on the data config and the seed, never on the adapter or the mesh."""

import itertools
from collections.abc import Sequence

import grain
import jax
import jax.numpy as jnp
import numpy as np

from gmsa_jax.core.mesh import get_sharding, shard_arrays
from gmsa_jax.data.packing import PackedRows, PositionGaps, pack_dataset
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.model.forward import Rows
from gmsa_jax.train.config import DataConfig
from gmsa_jax.train.examples import Examples, RowSpec, load_examples

type Batch = tuple[PackedRows, ...]
"""The rows of each loss."""

PADDING_INDEX = -1
"""The index of a row that holds only padding."""


def concatenate_rows(batch: Batch) -> Rows:
    """Join the parts of `batch` along the token axis, with distinct segment ids, for one forward pass."""
    offsets = itertools.accumulate((packed.targets.shape[1] for packed in batch), initial=0)
    parts = [
        rows._replace(segment_ids=jnp.where(rows.segment_ids != 0, rows.segment_ids + offset, 0))
        for (rows, _), offset in zip(batch, offsets, strict=False)
    ]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *parts)


class Dataset:
    """An infinite sequence of rows, with random access.

    Args:
        specs: The data of each loss.
        lm: The model whose encoder, context length and mesh are used.
        config: The number of rows per step, and the distribution of position gaps.
        seed: The seed of the packing, the order and the gaps.

    Attributes:
        examples: The validated examples, by source name.
        has_system_prompt: Whether any conversation of the first loss has text in the constraint stream.
    """

    def __init__(self, specs: Sequence[RowSpec], lm: LanguageModel, config: DataConfig, seed: int) -> None:
        max_positions = lm.decoder.config.max_positions
        max_gap = int(0.8 * max_positions) if config.longest_gap is None else config.longest_gap
        if lm.max_length is None:
            max_positions = max(max_positions, max_gap + config.length)
        gaps = PositionGaps(config.gap_share, max_gap, max_positions)
        self._mesh, self._rows_per_step, self._lengths = lm.decoder.mesh, config.rows, [spec.length for spec in specs]
        self.examples: dict[str, Examples] = {}
        self._parts: list[grain.MapDataset] = []
        for spec in specs:
            examples = {name: load_examples(source, lm, spec) for name, source in spec.sources.items()}
            rows = [
                pack_dataset(x.encodings, x.lengths, spec.length, gaps, seed, spec.group_size)
                for x in examples.values()
            ]
            self._parts.append(grain.MapDataset.mix(rows, spec.weights) if len(rows) > 1 else rows[0])
            self.examples |= examples
        self.has_system_prompt = any(self.examples[name].has_system_prompt for name in specs[0].sources)

    def get_rows(self, start: int, count: int) -> Batch:
        """Return `count` rows from index `start`, in host memory."""
        return self._read_rows(np.arange(start, start + count))

    def get_sharded_rows(self, indices: np.ndarray) -> Batch:
        """Return the rows at `indices`, sharded along the last axis. A host reads only the rows of its devices."""
        axes, local_indices = "_ " * (indices.ndim - 1) + "batch", np.full_like(indices, PADDING_INDEX)
        sharding = get_sharding(self._mesh, axes, indices.shape)
        for shard in sharding.addressable_devices_indices_map(indices.shape).values():
            local_indices[shard] = indices[shard]
        return shard_arrays(self._read_rows(local_indices), self._mesh, axes)

    def get_step_batches(self, first_step: int, step_count: int, capacity: int) -> Batch:
        """Return the sharded batches of `step_count` steps from `first_step`, in a stack padded to `capacity`."""
        indices = np.arange(capacity * self._rows_per_step).reshape(capacity, -1) + first_step * self._rows_per_step
        indices[step_count:] = PADDING_INDEX
        return self.get_sharded_rows(indices)

    def _read_rows(self, indices: np.ndarray) -> Batch:
        batch = tuple(PackedRows.create_padding(*indices.shape, length) for length in self._lengths)
        for position in map(tuple, np.argwhere(indices != PADDING_INDEX)):
            row = [part[int(indices[position])] for part in self._parts]
            for array, values in zip(jax.tree.leaves(batch), jax.tree.leaves(row), strict=True):
                array[position] = values
        return batch
