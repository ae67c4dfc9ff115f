import jax
import pytest

import gmsa_jax as gmsa
from tests import tiny


@pytest.fixture(scope="module")
def sharded_lm(tiny_model_directory):
    return tiny.add_random_adapters(
        gmsa.load(tiny_model_directory, dtype="float32", mesh={"fsdp": 2, "tensor": 2}), streams=3
    )


def test_every_matrix_is_split_over_the_mesh(sharded_lm):
    matrices = [x for x in jax.tree.leaves(sharded_lm.base().decoder) if x.size > 64]
    assert len(matrices) == 9 and all(x.addressable_shards[0].data.size == x.size // 4 for x in matrices)


def test_tensor_axis_that_splits_a_head_is_refused(tiny_model_directory):
    with pytest.raises(gmsa.GmsaError, match="must divide the model's 2 key-value heads"):
        gmsa.load(tiny_model_directory, mesh={"tensor": 4})
