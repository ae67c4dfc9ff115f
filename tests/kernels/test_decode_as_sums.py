import jax
import numpy as np
import pytest

from gmsa_kernels import decode
from tests.kernels import harness, oracle
from tests.kernels.harness import Shape


@pytest.mark.parametrize(
    "shape",
    [
        Shape(3, 1, 768, heads=6, kv_heads=2, dim=16, streams=3, dtype="bfloat16", sinks=True),
        Shape(2, 1, 128, heads=2, kv_heads=2, dim=40, streams=1, soft_cap=3.0),
        Shape(1, 1, 12, heads=8, kv_heads=1, dim=8, streams=2),
    ],
    ids=["three_blocks", "one_block", "odd_size"],
)
def test_sums_match_float64_without_a_matrix_product(shape):
    rng = np.random.default_rng(0)
    slot_streams, (inputs, d_out) = harness.sample_slot_streams(rng, shape, live=0.7), shape.sample_inputs(rng)

    with decode.use_reduction_products(True):
        program = harness.jit_unoptimized(
            lambda *xs: harness.decode_step(decode.decode, shape, slot_streams, *xs)
        ).lower(*inputs)
    assert "dot_general" not in program.as_text()
    masks = np.stack([slot_streams[:, None] == s for s in range(shape.streams)])
    expected = oracle.attention(masks, inputs, d_out, shape.soft_cap, shape.blind)
    harness.assert_matches({"out": program.compile()(*inputs)}, expected, shape.dtype)


def test_a_caller_who_does_not_ask_for_sums_gets_matrix_products():
    shape, rng = Shape(1, 1, 128, heads=2, kv_heads=1, dim=8, streams=2), np.random.default_rng(0)
    step = jax.jit(
        lambda *xs: harness.decode_step(decode.decode, shape, harness.sample_slot_streams(rng, shape, live=1), *xs)
    )
    assert step.lower(*shape.sample_inputs(rng)[0]).as_text().count("dot_general") == 2
