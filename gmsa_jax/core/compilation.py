"""Compiler options per platform, shape buckets and the persistent compilation cache."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax

from gmsa_kernels.decode import use_reduction_products
from gmsa_kernels.self_check import NO_AUTOTUNE_OPTIONS

_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # Softmax takes much of the attention time on a CPU, and 512-bit vectors halve it.
        "xla_cpu_prefer_vector_width": 512,
        # Slice each layer's weight just before its matmul, so that the copy is still in the CPU cache.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    },
    "gpu": {
        # Merging the q, k and v matmuls would concatenate their weights at every step.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # Autotuning is slow, and finds no matmul faster than cuBLAS's default.
        **NO_AUTOTUNE_OPTIONS,
        # A scan writes every slice of its stacked residuals, so they need no zero initialization.
        "xla_gpu_enable_dus_accumulator_zero_init_elimination": True,
    },
}
# YNNPACK is several times slower than XLA's own code for multiply-reduce fusions, as in a backward pass.
_XLA_REDUCTION_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_enable_fast_min_max": True,
}
# The first pass would materialize the products before reducing them; the second removes barriers before fusion.
_FUSED_REDUCTION_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "tree_reduction_rewriter,cse_barrier_expander"}

matmul_as_reduction = jax.make_user_context(False)
"""Whether matmuls are traced as multiply-reduce operations, which are fast only with `jit_program`'s options."""


def select_matmul_mode(row_count: int, hidden_size: int = 0) -> AbstractContextManager[Any]:
    """Return the context in which to call a `jit_program` function whose matmuls have at most `row_count` rows."""
    max_rows = 8 if hidden_size <= 1024 else 4  # The rows are read for every output, so they must fit the L1 cache.
    return matmul_as_reduction(row_count <= max_rows and jax.default_backend() == "cpu")


def jit_program(
    function: Callable[..., Any], backward: bool = False, decodes: bool = False, **jit_options: Any
) -> Callable[..., Any]:
    """Apply `jax.jit` with the platform's compiler options. No backend is initialized until the first call.

    Args:
        function: A top-level program; compiler options do not apply to nested ones.
        backward: Whether it contains a backward pass, which needs fast reductions on a CPU.
        decodes: Whether it is a decoding step, whose attention is traced as reductions on a CPU.
        jit_options: Further arguments of `jax.jit`.
    """

    @functools.cache
    def get_jitted(has_reduction_matmuls: bool) -> Any:
        platform = jax.default_backend()
        options, use_reductions = _OPTIONS.get(platform, {}), platform == "cpu" and (decodes or has_reduction_matmuls)
        if use_reductions or (platform == "cpu" and backward):
            options = options | _XLA_REDUCTION_OPTIONS | (_FUSED_REDUCTION_OPTIONS if use_reductions else {})

        @functools.wraps(function)
        def trace_function(*args: Any, **kwargs: Any) -> Any:
            with use_reduction_products(use_reductions):
                return function(*args, **kwargs)

        return jax.jit(trace_function, compiler_options=options or None, **jit_options)

    @functools.wraps(function)
    def call_jitted(*args: Any, **kwargs: Any) -> Any:
        return get_jitted(matmul_as_reduction.value)(*args, **kwargs)

    call_jitted.lower = lambda *args: get_jitted(matmul_as_reduction.value).lower(*args)  # type: ignore[attr-defined]
    return call_jitted


def enable_compilation_cache() -> None:
    """Cache compiled programs under the user's cache directory, unless JAX already has a cache directory."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "gmsa" / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def round_to_bucket(size: int, smallest: int = 1) -> int:
    """Round `size` up to 2^k, or above 1,024 also to 1.5·2^k, to limit the number of compiled shapes."""
    power = max(smallest, 1 << max(size - 1, 0).bit_length())
    return power * 3 // 4 if power > 1024 and size <= power * 3 // 4 else power
