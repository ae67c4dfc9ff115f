"""Whether a command may resume a stored run."""

from collections.abc import Mapping
from typing import Any

from gmsa_jax.core.config import flatten_dict
from gmsa_jax.core.errors import format_value

# These keys do not change the results.
_MUTABLE_KEYS = (
    *("out", "mesh", "hosts", "logging", "plan"),
    *("optimizer.accumulation", "optimizer.remat", "optimizer.unroll"),
)


def find_difference(
    configs: tuple[Mapping[str, Any], Mapping[str, Any]],
    inputs: tuple[Mapping[str, Any], Mapping[str, Any]],
    is_older_format: bool,
) -> str | None:
    """Describe the first difference between the (stored, current) configs or inputs that forbids resuming."""
    stored, current = map(flatten_dict, inputs)
    models = [key.removesuffix(".name") for key in stored if key.endswith(".name")]
    models = [model for model in models if f"{model}.revision" in stored]
    # The inputs identify each model, so its name in the config may change. With a fingerprint, so may its path.
    model_keys = {key for model in models for key in (model, f"{model}.model")}
    path_keys = {f"{model}.name" for model in models if f"{model}.weights" in stored}
    # A newer format may record more inputs.
    input_keys = (stored.keys() if is_older_format else stored.keys() | current.keys()) - path_keys
    stored_config, current_config = map(flatten_dict, configs)
    config_keys = {
        key
        for key in (stored_config.keys() | current_config.keys()) - model_keys
        if not any(f"{key}.".startswith(f"{mutable}.") for mutable in _MUTABLE_KEYS)
    }
    for kind, keys, old, new in (
        ("config", config_keys, stored_config, current_config),
        ("input", input_keys, stored, current),
    ):
        for key in sorted(keys):
            if old.get(key) != new.get(key):
                before, after = format_value(old.get(key)), format_value(new.get(key))
                return f"a different {kind}: {key} was {before} and is now {after}"
    return None
