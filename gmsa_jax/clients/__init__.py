"""One protocol for local and API models, with judges and wrappers built on it."""

from gmsa_jax.clients.api import ApiClient
from gmsa_jax.clients.base import Chat, Completion, ModelClient, Usage, sum_usage
from gmsa_jax.clients.baselines import ChainingClient, ReminderClient
from gmsa_jax.clients.brain import Brain, BrainConfig
from gmsa_jax.clients.endpoint import Endpoint
from gmsa_jax.clients.judge import Case, Judge, Judgement
from gmsa_jax.clients.local import LocalClient
from gmsa_jax.clients.sharded import ShardedClient

__all__ = [
    "ApiClient",
    "Brain",
    "BrainConfig",
    "Case",
    "ChainingClient",
    "Chat",
    "Completion",
    "Endpoint",
    "Judge",
    "Judgement",
    "LocalClient",
    "ModelClient",
    "ReminderClient",
    "ShardedClient",
    "Usage",
    "sum_usage",
]
