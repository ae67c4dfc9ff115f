"""Remake `eager.safetensors`: Transformers' eager attention weights on the tiny checkpoints, summed over groups.

Needs the `peers` extra:  python -m tests.analysis.make_references
"""

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.analysis.families import EAGER, FAMILIES, GROUPS, QUERY_MASKS
from tests.model.cases import REFERENCES

if __name__ == "__main__":
    masses = {}
    for family in FAMILIES:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            REFERENCES / family, attn_implementation="eager", dtype=torch.float32
        )
        tokens = torch.from_numpy(load_file(REFERENCES / family / "expected.safetensors")["tokens"])
        with torch.no_grad():
            weights = torch.cat(model(tokens, output_attentions=True).attentions).numpy()
        for name, query_mask in QUERY_MASKS.items():
            masses[f"{family}/{name}"] = np.ascontiguousarray(weights[:, :, query_mask].mean(2) @ GROUPS, np.float32)
    save_file(masses, EAGER)
