from typing import Any

import ml_dtypes
import numpy as np

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.model.families.base import Llama
from gmsa_jax.model.tensors import LazyTensor, TensorStore

# Gate and up are the even and the odd outputs of one stored projection.
_EXPERT_PROJECTIONS = {
    "gate_proj": ("gate_up_proj", slice(0, None, 2)),
    "up_proj": ("gate_up_proj", slice(1, None, 2)),
    "down_proj": ("down_proj", slice(None)),
}


class GptOss(Llama):
    """Sink logits, alternating windows, and experts with a clamped SwiGLU that may be stored as MXFP4."""

    supports_window = True
    ignored_settings = frozenset(
        {"output_router_logits", "router_aux_loss_coef", "experts_per_token", "initial_context_length"}
    )

    def get_family_fields(self) -> dict[str, Any]:
        method = self.get_setting("quantization_config", {}).get("quant_method", "mxfp4")
        if method != "mxfp4":
            raise GmsaError(
                f"This checkpoint is quantised with {method}; gpt-oss loads from MXFP4 or unquantised weights."
            )
        clamp = (self.get_setting("swiglu_alpha", 1.702), self.get_setting("swiglu_limit", 7.0))
        return (
            self.get_attention_bias_fields()
            | self.get_expert_fields()
            | {"sinks": True, "mlp_bias": True, "glu_clamp": clamp}
        )

    def get_tensor(self, tensors: TensorStore, name: str) -> LazyTensor:
        if ".experts." not in name:
            return tensors[name]
        experts, projection, field = name.rsplit(".", 2)
        stored_name, outputs = _EXPERT_PROJECTIONS[projection]
        stored_name = f"{experts}.{stored_name}"
        if field == "bias":
            source = tensors[f"{stored_name}_bias"]
        elif f"{stored_name}_blocks" in tensors:
            source = _dequantize_mxfp4(tensors[f"{stored_name}_blocks"], tensors[f"{stored_name}_scales"])
        else:
            unquantized = tensors[stored_name]  # [experts, inputs, outputs]
            source = LazyTensor.from_function(
                (unquantized.shape[0], *unquantized.shape[:0:-1]), lambda: unquantized.read_all().swapaxes(1, 2)
            )
        shape = (source.shape[0], len(range(source.shape[1])[outputs]), *source.shape[2:])
        return LazyTensor.from_function(shape, lambda: source.read_all()[:, outputs])


def _dequantize_mxfp4(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Blocks of 32 four-bit floats, two a byte with the low half first, times a power of two. Exact in bfloat16."""
    shape = (*blocks.shape[:2], blocks.shape[2] * 32)

    def unpack() -> np.ndarray:
        values = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        pairs = np.stack([np.tile(values, 16), np.repeat(values, 16)], axis=1)
        out = np.empty(shape, ml_dtypes.bfloat16)
        for expert, (codes, exponents) in enumerate(zip(blocks.read_all(), scales.read_all(), strict=True)):
            out[expert] = np.ldexp(pairs[codes], exponents.astype(np.int32)[..., None, None] - 127).reshape(shape[1:])
        return out

    return LazyTensor.from_function(shape, unpack)
