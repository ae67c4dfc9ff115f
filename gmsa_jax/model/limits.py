"""Validation of a model's input."""

import numpy as np

from gmsa_jax.core.errors import GmsaError


def check_length(length: int, limit: int | None, description: str) -> None:
    if limit is not None and length > limit:
        raise GmsaError(
            f"{description} needs {length:,} positions, but the model has {limit:,}. "
            "Shorten it, or set extrapolate=true to go past the model's last position."
        )


def check_tokens(tokens: np.ndarray, vocab_size: int) -> None:
    if not tokens.size:
        raise GmsaError("There are no tokens to run the model on.")
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise GmsaError(
            f"Token ids must be from 0 to {vocab_size - 1}, but these range from {tokens.min()} to {tokens.max()}."
        )
