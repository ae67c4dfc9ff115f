"""What is particular to the Hopper kernels. The suites for all back ends hold their values and lowering."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmsa_kernels import causal_ranges, key_ranges
from tests.kernels import harness, oracle
from tests.kernels.harness import NO_WINDOW, Shape

if jax.__version_info__ < (0, 12, 2):
    pytest.skip("the GPU interpreter needs JAX 0.12.2", allow_module_level=True)

from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks import attention as benchmark
from gmsa_kernels import gpu
from gmsa_kernels.gpu import tile_schedule

LENGTH, STREAMS, QUERIES, KEYS = 256, 3, 16, 32
layouts = given(
    seed=st.integers(0, 2**16),
    governed=st.sampled_from([0, 0.03, 0.5, 1]),
    documents=st.sampled_from([1, 2, 9]),
    window=st.sampled_from([1, 70, NO_WINDOW]),
)


@jax.jit
def build_schedules(streams, segment_ids, window):
    ranges = causal_ranges(streams, STREAMS, segment_ids, window)
    bounds = jnp.stack([ranges.start, ranges.stop - ranges.start], axis=2)
    return (
        ranges.order,
        tile_schedule.schedule_key_tiles(bounds, QUERIES, KEYS),
        tile_schedule.schedule_query_tiles(bounds, QUERIES, KEYS, LENGTH),
    )


def sample_schedules(seed, governed, documents, window):
    """Both tile schedules, and which sorted keys each query sees: [stream, query, key], with room for overhang."""
    rng = np.random.default_rng(seed)
    streams = harness.sample_streams(rng, (1, LENGTH), STREAMS, governed)
    segment_ids = (1 + np.sort(rng.integers(0, documents, (1, LENGTH)), axis=1)) % 4
    order, *tables = (np.asarray(x[0]) for x in build_schedules(streams, segment_ids, window))
    masks = oracle.causal_masks(streams, STREAMS, segment_ids, window)[:, 0][..., order]
    return *tables, np.pad(masks, ((0, 0), (0, 0), (0, KEYS)))


def list_tiles(fields, size):
    origin, count, masked, turn = fields
    return [(origin + (turn + step) % count * size, step < masked) for step in range(count)]


@layouts
def test_key_tile_schedules_cover_each_pair_once_and_mask_only_boundary_tiles(seed, governed, documents, window):
    table, _, masks = sample_schedules(seed, governed, documents, window)
    covered = np.zeros(masks.shape, int)
    for stream, tile in np.ndindex(table.shape[:2]):
        rows = slice(tile * QUERIES, (tile + 1) * QUERIES)
        for key, masked in list_tiles(table[stream, tile], KEYS):
            block = masks[stream, rows, key : key + KEYS]
            assert masked != block.all()
            if documents == 1:  # With packing, a tile may lie between the ranges of two documents.
                assert block.any() or (stream == 0 and not masks[0, rows].any())
            covered[stream, rows, key : key + KEYS] += block
    np.testing.assert_array_equal(covered, masks)


@layouts
def test_query_tile_schedules_cover_each_pair_once_and_end_where_the_keys_are_last_seen(
    seed, governed, documents, window
):
    _, table, masks = sample_schedules(seed, governed, documents, window)
    covered = np.zeros(masks.shape, int)
    for stream, key, *fields in table:
        seen = masks[stream, :, key : key + KEYS].any(1).nonzero()[0]
        assert fields[1] == (seen[-1] // QUERIES - seen[0] // QUERIES + 1 if seen.size else 0)
        for query, masked in list_tiles(fields, QUERIES):
            block = (stream, slice(query, query + QUERIES), slice(key, key + KEYS))
            assert masked != masks[block].all()
            covered[block] += masks[block]
    np.testing.assert_array_equal(covered, masks)


@pytest.mark.parametrize(("tiles", "groups", "group"), [(16, 64, 7), (128, 32, 1), (32, 4, 7), (40, 24, 4), (3, 1, 2)])
def test_each_task_is_assigned_once_and_causal_work_is_even(tiles, groups, group):
    costs = np.arange(tiles) + 3
    task_table = tile_schedule.assign_tasks(tuple(costs), groups, group, tiles * 2**16, 132)
    assignments = [row[1 : 1 + row[0]] for row in task_table]
    assert sorted(np.concatenate(assignments)) == list(range(tiles * groups * group))
    work = [costs[assignment % tiles].sum() for assignment in assignments]
    assert max(work) <= max(1.04 * np.mean(work), costs[-1])


def test_pipelines_have_no_race(monkeypatch):
    # The interpreter orders nothing between blocks, so each kernel gets a single block that has work.
    monkeypatch.setattr(gpu.hopper.KernelOptions, "multiprocessors", 1)
    interpret = plgpu.InterpretGPUParams(detect_races=True, on_race="raise")
    options = {"scale": 128**-0.5, "soft_cap": None, "interpret": interpret}
    shape, rng = Shape(1, 384, 128, heads=1, kv_heads=1, dim=128, streams=1, dtype="float16"), np.random.default_rng(0)
    inputs, d_out = shape.sample_inputs(rng)
    layout = np.zeros((1, 128), np.int32), np.arange(128)[None], np.zeros((1, 384), np.int32), np.arange(384)[None]
    ranges = key_ranges(*layout, 1)

    @harness.jit_unoptimized
    def run(inputs, d_out):
        return harness.with_gradients(lambda *x: gpu.attend(*x[:3], ranges, *x[3:], **options), inputs, d_out)

    expected = oracle.attention(oracle.cache_masks(*layout, 1, NO_WINDOW), inputs, d_out)
    harness.assert_matches(run(inputs, d_out), expected, shape.dtype)


def test_a_nan_stays_in_its_own_row():
    shape = Shape(3, 256, 256, heads=1, kv_heads=1, dim=64, streams=2, dtype="float16", sinks=True)
    rng = np.random.default_rng(0)
    inputs, d_out = shape.sample_inputs(rng)
    streams = harness.sample_streams(rng, (3, 256), 2)
    expected = oracle.attention(oracle.causal_masks(streams, 2, np.ones_like(streams), NO_WINDOW), inputs, d_out)["out"]
    inputs[2][0] = np.nan
    attend = harness.jit_unoptimized(lambda *x: gpu.attend(*x, **shape.options, interpret=True))
    out = attend(*inputs[:3], causal_ranges(streams, 2), *inputs[3:])
    assert np.isnan(out[0]).all()
    harness.assert_matches({"out": out[1:]}, {"out": expected[1:]}, shape.dtype)


@pytest.mark.parametrize("gate_bias", [-14.0, 4.0])
def test_nearly_closed_and_nearly_open_gates_get_gradients_of_full_relative_precision(gate_bias):
    case = benchmark.Case(1, 128, 1, 1, 64, "random", gate_bias=gate_bias)
    *errors, _no_sinks = benchmark.compute_attention_errors(case, interpret=True)
    assert all(error < 1e-2 for error in errors)


def test_decode_with_more_pairs_of_stream_and_head_than_one_product_has_rows():
    (error,) = benchmark.compute_decode_errors(benchmark.Case(1, 384, 24, 1, 64, "random", live=0.6), interpret=True)
    assert 0 < error < 1e-2


def test_the_benchmark_stops_on_a_wrong_result(monkeypatch):
    monkeypatch.setattr(benchmark, "ATTENTION_CHECKS", [])
    monkeypatch.setattr(benchmark, "DECODE_CHECKS", [benchmark.Case(1, 128, 2, 1, 64)])
    monkeypatch.setattr(gpu, "decode", lambda q, *_, **__: q)
    with pytest.raises(benchmark.KernelError, match="disagree with the reference on: decode 1 × 128"):
        benchmark.check_kernels()


def test_an_interpreter_that_would_hang_is_refused(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    with pytest.raises(benchmark.KernelError, match="JAX_NUM_CPU_DEVICES"):
        benchmark.compute_decode_errors(benchmark.Case(1, 128, 2, 1, 64), interpret=True)


@pytest.mark.parametrize(("dtype", "dim", "cause"), [("float32", 64, "float32"), ("bfloat16", 96, "96")])
def test_unsupported_inputs_are_named(dtype, dim, cause):
    assert cause in gpu.get_unsupported_reason(dtype, dim)


def test_barriers_keep_a_kernel_from_being_merged_with_a_scans_slices():
    q, k = jnp.zeros((1, 2, 64), jnp.bfloat16), jnp.zeros((1, 1, 1, 128, 64), jnp.bfloat16)
    inputs = q, k, k, jnp.int32(0), jnp.zeros((1, 128), jnp.int32), jnp.zeros((1, 2, 1)), None
    equations = jax.make_jaxpr(lambda *inputs: gpu.decode(*inputs, scale=1.0, soft_cap=None))(*inputs).eqns
    before, after, *_ = (i for i, e in enumerate(equations) if e.primitive.name == "optimization_barrier")
    (kernel,) = equations[before + 1 : after]
    assert set(equations[before].outvars) <= set(kernel.invars)
    assert equations[after].invars == kernel.outvars
