from typing import Any

from gmsa_jax.model.families.base import Llama


class Phi3(Llama):
    """Phi-3 and Phi-4: q, k and v share one stored matrix, as do the MLP's gate and up."""

    supports_window = True
    supports_layer_types = False
    supports_partial_rope = True
    ignored_settings = frozenset(
        """resid_pdrop embd_pdrop original_max_position_embeddings partial_rotary_factor auto_map full_attn_mod
        interpolate_factor""".split()  # noqa: SIM905
    )

    def get_family_fields(self) -> dict[str, Any]:
        return {}

    def locate_rows(self, name: str) -> tuple[str, slice]:
        query_size, key_size = (
            self.config.num_heads * self.config.head_dim,
            self.config.num_kv_heads * self.config.head_dim,
        )
        fused = {
            "q_proj": ("qkv_proj", slice(0, query_size)),
            "k_proj": ("qkv_proj", slice(query_size, query_size + key_size)),
            "v_proj": ("qkv_proj", slice(query_size + key_size, None)),
            "gate_proj": ("gate_up_proj", slice(0, self.config.intermediate_size)),
            "up_proj": ("gate_up_proj", slice(self.config.intermediate_size, None)),
        }
        module = name.split(".")[-2]
        stored_name, rows = fused.get(module, (module, slice(None)))
        return name.replace(f"{module}.", f"{stored_name}."), rows
