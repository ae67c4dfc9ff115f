"""Public test sets for system-prompt adherence. Users supply the files; none is used for training."""

from gmsa_jax.evals.public.realguardrails import RealGuardrails
from gmsa_jax.evals.public.s_ifeval import SystemIfeval
from gmsa_jax.evals.public.verih import Verih

__all__ = ["RealGuardrails", "SystemIfeval", "Verih"]
