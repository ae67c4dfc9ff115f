"""XLA's compiled program for an H100. This needs no GPU, only its compiler: pip install 'jax[cuda13]'."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gmsa_jax.core import compilation
from gmsa_jax.core.mesh import MeshConfig
from gmsa_jax.data.packing import PackedRows
from gmsa_jax.model.adapters import AdapterConfig, add_adapters
from gmsa_jax.model.decoder import Decoder
from gmsa_jax.model.families import read_family
from gmsa_jax.model.forward import Rows
from gmsa_jax.train.config import OptimizerConfig
from gmsa_jax.train.losses import sft
from gmsa_jax.train.trainer import Trainer, create_state
from gmsa_kernels import select
from tests import tiny

pytest.importorskip("jax_cuda13_plugin")

H100 = """platform_name: "CUDA" device_description_str: "H100" dnn_version_info {major: 9} runtime_version {major: 13}
gpu_device_info {
  cuda_compute_capability {major: 9} core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  l2_cache_size: 52428800 device_memory_size: 80000000000 memory_bandwidth: 3350000000000
}"""


@pytest.mark.parametrize(("remat", "forward_count"), [("none", 1), ("mlp", 1), ("layer", 2)])
def test_no_kernel_is_fused_with_the_layer_loops_slices_or_run_twice(remat, forward_count):
    """Fused, the backward kernel would not start from the zeros that it adds to."""
    host = MeshConfig(**tiny.ONE_DEVICE).build()
    topology = jax._src.xla_bridge._topology_factories["cuda"]("", target_config=H100, topology="1x1x1")
    devices = np.reshape(topology._make_compile_only_devices(), host.devices.shape)
    mesh = Mesh(devices, host.axis_names, axis_types=host.axis_types)
    config = read_family(tiny.CONFIG | {"model_type": "llama", "head_dim": 64, "num_hidden_layers": 4}).config

    def get_weight(name, shape, axes):
        return jnp.ones((4, *shape) if "{layer}" in name else shape, jnp.bfloat16)

    decoder, ones = add_adapters(Decoder(config, get_weight, host), AdapterConfig()), np.ones((1, 512), np.int32)
    hopper = decoder.replace(mesh=mesh, implementation=select("gpu", jnp.bfloat16, 64, platform="cuda"))
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, PartitionSpec())),
        (hopper, create_state(decoder), (PackedRows(Rows(ones, ones, ones, ones), ones > 0),)),
    )
    step = jax.jit(Trainer([sft.create_loss()], OptimizerConfig(remat=remat, unroll=False)).train_step)
    computations = step.lower(*inputs).compile(compilation._OPTIONS["gpu"]).as_text().split("\n\n")
    kernel_parents = [text.split()[0] for text in computations for _ in re.findall('custom_call_target="mosaic', text)]
    assert not [name for name in kernel_parents if "fusion" in name]
    assert len(kernel_parents) == forward_count + 1
