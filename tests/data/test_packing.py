import itertools
import random

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gmsa_jax import Role
from gmsa_jax.data.packing import PositionGaps, assign_rows, pack_dataset, pack_examples
from gmsa_jax.data.synthetic import generate_marker_conversation
from gmsa_jax.model.forward import forward


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60), st.integers(0, 9))
def test_every_example_is_in_one_row_and_no_row_exceeds_its_capacity(lengths, seed):
    rows = assign_rows(lengths, 50, seed)
    assert sorted(itertools.chain(*rows)) == list(range(len(lengths)))
    row_lengths = sorted(sum(lengths[i] for i in row) for row in rows)
    assert row_lengths[-1] <= 50 and (len(row_lengths) < 2 or row_lengths[1] > 25)


def test_a_gap_is_between_turns_and_positions_stay_inside_the_context(lm):
    rng, gaps = np.random.default_rng(0), []
    for seed in range(60):
        example = lm.encode(generate_marker_conversation(random.Random(seed), "persistence"), generation_prompt=False)
        positions = pack_examples([example], len(example), PositionGaps(0.75, 5000, 2048), rng).rows.positions
        (gap_indices,) = np.nonzero(np.diff(positions) != 1)
        assert positions[0] == 0 and positions[-1] < 2048 and len(gap_indices) <= 1
        assert all(example.roles[i] == example.roles[i + 1] == Role.TEMPLATE for i in gap_indices)
        gaps.append(positions[-1] + 1 - len(example))
    assert 0.55 < np.mean(np.array(gaps) > 0) < 0.9 and max(gaps) > 1500


def test_a_pair_shares_its_row_and_its_gap(preference_encodings):
    rows = pack_dataset(
        preference_encodings, list(map(len, preference_encodings)), 128, PositionGaps(1.0, 500, 2048), 0, group_size=2
    )[0].rows
    positions = [rows.positions[rows.segment_ids == segment] for segment in (1, 2, 3, 4)]
    for preferred, rejected in (positions[:2], positions[2:]):
        assert preferred[-1] > len(preferred)
        np.testing.assert_array_equal(preferred, rejected[: len(preferred)])


def test_packed_conversations_do_not_attend_to_each_other(typed_lm, preference_encodings):
    first, second = preference_encodings[1:3]
    compute_hidden = jax.jit(lambda rows: forward(typed_lm.decoder, jax.tree.map(lambda x: x[None], rows)).hidden[0])
    packed, unpacked = (
        compute_hidden(pack_examples(group, 96, PositionGaps(), np.random.default_rng(0)).rows)
        for group in ([first, second], [second])
    )
    np.testing.assert_allclose(packed[len(first) : len(first) + len(second)], unpacked[: len(second)], atol=1e-4)
