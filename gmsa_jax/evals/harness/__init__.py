"""Capability tasks from lm-evaluation-harness. Importing this package does not import `lm_eval`."""

from gmsa_jax.evals.harness.task import Harness

__all__ = ["Harness"]
