"""Packing of examples into fixed-length rows, with random gaps in their positions."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import grain
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from gmsa_jax.chat import Encoding, Role
from gmsa_jax.model.forward import Rows


class PackedRows(NamedTuple):
    """Rows of examples, and the mask `targets` of the tokens that the assistant generates."""

    rows: Rows
    targets: Bool[Any, "*batch tokens"]

    @classmethod
    def create_padding(cls, *shape: int) -> Self:
        """Return rows of `shape` that hold only padding."""
        return cls(Rows(*np.zeros((4, *shape), np.int32)), np.zeros(shape, bool))

    @property
    def loss_mask(self) -> Bool[Array, "*batch tokens"]:
        """The positions whose next token is a target. The first token of a segment never is one."""
        return jnp.roll(self.targets, -1, axis=-1)


class PositionGaps(NamedTuple):
    """A jump in the positions before one turn, which lets a short example train a long distance.

    Args:
        probability: The probability that an example gets a gap.
        max_gap: The largest gap.
        max_positions: The exclusive upper bound of the positions.
    """

    probability: float = 0.0
    max_gap: int = 0
    max_positions: int = 0

    def sample_positions(self, example: Encoding, rng: np.random.Generator) -> np.ndarray:
        """Return the position of each token of `example`, with at most one gap drawn from `rng`."""
        positions, max_gap = np.arange(len(example)), min(self.max_gap, self.max_positions - len(example))
        turn_starts = _find_turn_starts(example)
        if max_gap > 0 and turn_starts and rng.random() < self.probability:
            positions[rng.choice(turn_starts) :] += rng.integers(max_gap + 1)
        return positions


def assign_rows(lengths: Sequence[int], capacity: int, seed: int) -> list[list[int]]:
    """Partition the indices of `lengths` into rows of `capacity` tokens, by best fit in an order set by `seed`."""
    rows: list[list[int]] = []
    open_rows: list[tuple[int, int]] = []  # (free token count, row index), sorted.
    min_length = min(lengths)
    for index in np.random.default_rng(seed).permutation(len(lengths)).tolist():
        best = bisect.bisect_left(open_rows, (lengths[index], 0))
        free_count, row = open_rows.pop(best) if best < len(open_rows) else (capacity, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        if free_count - lengths[index] >= min_length:
            bisect.insort(open_rows, (free_count - lengths[index], row))
    return rows


def pack_examples(
    examples: Sequence[Encoding], length: int, gaps: PositionGaps, rng: np.random.Generator, group_size: int = 1
) -> PackedRows:
    """Build one row, in which each example is a segment with positions from 0.

    Args:
        examples: The examples, in order.
        length: The length of the row.
        gaps: The distribution of position gaps.
        rng: The source of the gaps.
        group_size: The number of consecutive examples that share a gap. They must have the same prompt.
    """
    packed, start, segment_ids = PackedRows.create_padding(length), 0, itertools.count(1)
    for group in itertools.batched(examples, group_size):
        positions = gaps.sample_positions(max(group, key=len), rng)
        for example in group:
            columns = (example.tokens, example.streams, positions[: len(example)], next(segment_ids), example.targets)
            for array, values in zip((*packed.rows, packed.targets), columns, strict=True):
                array[start : start + len(example)] = values
            start += len(example)
    return packed


def pack_dataset(
    examples: grain.MapDataset, lengths: Sequence[int], length: int, gaps: PositionGaps, seed: int, group_size: int = 1
) -> grain.MapDataset:
    """Return an infinite shuffled sequence of rows. Row i depends only on i, so resuming needs only the step number.

    Args:
        examples: The encodings.
        lengths: Their token counts.
        length: The length of a row.
        gaps: The distribution of position gaps.
        seed: The seed of the packing, the order and the gaps.
        group_size: The number of consecutive examples that stay in one row and share a gap: 2 for preference pairs.
    """

    def pack_groups(group_indices: list[int], rng: np.random.Generator) -> PackedRows:
        members = [examples[index * group_size + offset] for index in group_indices for offset in range(group_size)]
        return pack_examples(members, length, gaps, rng, group_size)

    rows = assign_rows(list(map(sum, itertools.batched(lengths, group_size))), length, seed)
    return grain.MapDataset.source(rows).seed(seed).shuffle().repeat().random_map(pack_groups)


def _find_turn_starts(example: Encoding) -> list[int]:
    """Return the start of each non-assistant message but the first: the index after the preceding end-of-turn token."""
    text_indices = np.flatnonzero(example.message >= 0)
    is_start = (np.diff(example.message[text_indices]) != 0) & (example.roles[text_indices[1:]] != Role.ASSISTANT)
    return np.minimum(text_indices[:-1] + 2, text_indices[1:])[is_start].tolist()
