"""Work that an implementation must not do. A NaN in a key that is read spreads, even under a weight of zero."""

import functools

import jax
import numpy as np
import pytest

from gmsa_kernels import NO_KEY, typed_attention
from tests.kernels import harness
from tests.kernels.harness import ALL_BACKENDS_SLOW_GPU, CHUNK, PALLAS, STEP


@pytest.mark.parametrize(
    ("queries_from", "unseen"), [(0, slice(256, None)), (256, slice(128))], ids=["future", "before_the_window"]
)
@pytest.mark.parametrize("implementation", ALL_BACKENDS_SLOW_GPU)
def test_only_the_reference_reads_unseen_tiles(implementation, queries_from, unseen):
    shape = CHUNK.for_backend(implementation)
    inputs, d_out = shape.sample_inputs(np.random.default_rng(0))
    inputs[1][:, unseen] = inputs[2][:, unseen] = np.nan
    index = np.indices((shape.batch, shape.keys), np.int32)[1]
    last = index[:, queries_from : queries_from + shape.queries]
    actual = harness.run_cached(implementation, shape, inputs, d_out, index * 0, index, last * 0, last, 20)
    assert all(np.isfinite(x).all() for x in actual.values()) == (implementation != "reference")


@pytest.mark.parametrize("implementation", PALLAS)
def test_decode_kernels_read_live_blocks_only(implementation):
    shape, rng = STEP.for_backend(implementation), np.random.default_rng(0)
    inputs, _ = shape.sample_inputs(rng)
    slot_streams = harness.sample_slot_streams(rng, shape, live=1)
    for row, dead in enumerate([slice(512, None), slice(512, 1024), slice(1024)]):
        slot_streams[row, dead] = NO_KEY
        inputs[1][row, dead] = inputs[2][row, dead] = np.nan
    assert np.isfinite(harness.run_decode(implementation, shape, inputs, slot_streams)["out"]).all()


def measure_scratch_bytes(implementation, tokens):
    """What XLA allocates for the forward and backward passes, beyond their inputs and outputs."""

    def step(streams, q, gates):
        attend = functools.partial(typed_attention, streams=streams, implementation=implementation)
        return jax.grad(lambda q, gates: attend(q, q, q, gate_logits=gates).sum(), (0, 1))(q, gates)

    shapes = [((1, tokens), np.int32), ((1, tokens, 1, 16), np.float32), ((1, tokens, 1, 1), np.float32)]
    compiled = harness.jit_unoptimized(step).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_tiled_memory_is_linear_in_length():
    short, long = measure_scratch_bytes("tiled", 4096), measure_scratch_bytes("tiled", 32768)
    assert long <= 9 * short
    assert short < 4096**2 < measure_scratch_bytes("reference", 4096)  # Not even one byte for each pair of tokens.
