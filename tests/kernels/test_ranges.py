import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gmsa_kernels import NO_KEY, causal_ranges
from tests.kernels import oracle

compute_ranges = jax.jit(causal_ranges, static_argnums=1)


@given(seed=st.integers(0, 2**16), count=st.sampled_from([1, 3]), packed=st.booleans(), window=st.integers(1, 45))
def test_counting_gives_the_stable_sort_and_exactly_the_visible_keys(seed, count, packed, window):
    rng = np.random.default_rng(seed)
    streams = rng.integers(0, count, (2, 40))
    segment_ids = np.repeat(rng.integers(0, 3, (2, 8)), 5, axis=1) if packed else np.ones((2, 40), int)
    ranges = jax.device_get(compute_ranges(streams, count, segment_ids if packed else None, window))

    rank = np.vectorize([*range(1, count), 0, NO_KEY].index)(np.where(segment_ids == 0, NO_KEY, streams))
    np.testing.assert_array_equal(ranges.order, np.argsort(rank, kind="stable"))
    sorted_index = ranges.inverse[:, None, None]
    visible = (ranges.start[..., None] <= sorted_index) & (sorted_index < ranges.stop[..., None])
    np.testing.assert_array_equal(visible.swapaxes(0, 1), oracle.causal_masks(streams, count, segment_ids, window))
