import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmsa_jax.core.mesh import MeshConfig
from gmsa_jax.generate.chunking import select_chunk_shape


def plan_calls(remaining, capacity, devices=1):
    batch_size, mesh, shapes = len(remaining), MeshConfig(fsdp=devices).build(), []
    while remaining := sorted((n for n in remaining if n > 0), reverse=True):
        count, length = select_chunk_shape(remaining, batch_size, capacity, mesh)
        remaining = [n - length for n in remaining[:count]] + remaining[count:]
        shapes.append((count, length))
    return shapes


@pytest.mark.parametrize(
    ("remaining", "capacity", "expected"),
    [
        ([5], 128, [(1, 32)]),
        ([512], 1024, [(1, 512)]),
        ([280], 512, [(1, 128), (1, 128), (1, 32)]),
        ([39] * 16, 128, [(16, 32), (16, 8)]),
        ([20] * 16, 4096, [(16, 32)]),  # Three shorter calls would read a long cache three times.
    ],
)
def test_prompts_are_chunked_with_little_padding(remaining, capacity, expected):
    assert plan_calls(remaining, capacity) == expected


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40))
def test_any_prompts_need_at_most_four_shapes_of_bounded_size(remaining):
    shapes = plan_calls(remaining, 1024)
    assert len(set(shapes)) <= 4 and np.prod(shapes, axis=1).max() <= 512


def test_a_sharded_batch_is_prefilled_in_all_rows():
    assert {count for count, _ in plan_calls([700, 3, 40, 1] * 2, 1024, devices=4)} == {8}
