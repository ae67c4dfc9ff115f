"""Eviction policies and quantized caches by name, as configs and command lines give them."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from gmsa_jax.cache.compression import Compression
from gmsa_jax.cache.policies import POLICIES, Policy, PolicyPinned
from gmsa_jax.cache.quantized import Quantized
from gmsa_jax.cache.simulated import Patch, SimulatedInt4
from gmsa_jax.core.errors import GmsaError, UnknownNameError, format_value

type CacheSpec = Compression | int | str | None
"""A compression, its name, a token budget for `PolicyPinned`, or None for an uncompressed cache."""

_BITS = {"int4": 4, "int8": 8}
_SIMULATED = "simulated_int4"
_CONTROL_ROLES = {"system": "user", "user": "system"}


@overload
def register_policy[T: Policy](policy: type[T], name: str | None = None) -> type[T]: ...
@overload
def register_policy[T: Policy](policy: str | None = None, name: str | None = None) -> Callable[[type[T]], type[T]]: ...
def register_policy(policy: Any = None, name: str | None = None) -> Any:
    """Make a `Policy` subclass available as `NAME@BUDGET` wherever a cache is named. Also works as a decorator.

    Installed packages can use the entry point group `gmsa_jax.policies` instead.

    Args:
        policy: The class. The name lookup calls it with the budget as its only argument.
        name: Its name; by default the class name in snake case.
    """
    if isinstance(policy, str | None):
        return lambda decorated: register_policy(decorated, policy or name)
    if not (isinstance(policy, type) and issubclass(policy, Policy)):
        raise GmsaError(f"register_policy takes a subclass of gmsa_jax.Policy, not {format_value(policy)}.")
    name = name or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", policy.__name__).lower()
    if not re.fullmatch(r"[^\W\d]\w*", name) or name in (*_BITS, _SIMULATED):
        raise GmsaError(f"A policy's name must be an identifier that no quantized cache uses, not {name!r}.")
    return POLICIES.register(name, policy)


def resolve_cache(spec: CacheSpec) -> Compression | None:
    """Build the compression that `spec` names, as in "h2o+pinned@128", "int4+system" or "simulated_int4+user_kv"."""
    if isinstance(spec, Compression | None):
        return spec
    if isinstance(spec, int | np.integer):
        return PolicyPinned(spec)
    if not isinstance(spec, str) or not (match := re.fullmatch(r"([\w+]{1,200})(?:@([0-9]{1,20}))?", spec)):
        raise GmsaError(
            f"A cache must be a policy, a budget or a name such as 'sink_recent@128', not {format_value(spec)}."
        )
    if spec.isdecimal():
        return PolicyPinned(int(spec))
    (kind, *options), budget = match[1].split("+"), match[2]
    if kind not in POLICIES and kind not in (*_BITS, _SIMULATED):
        raise UnknownNameError("cache", kind, [*POLICIES, *_BITS, _SIMULATED])
    if (kind in POLICIES) != (budget is not None):
        advice = f"needs a budget, as in '{spec}@128'" if budget is None else "evicts nothing, so it takes no budget"
        raise GmsaError(f"The cache {spec!r} {advice}.")
    compression = _build_compression(kind, [option for option in options if option != "streaming"], budget)
    return dataclasses.replace(compression, streaming=True) if "streaming" in options else compression


def _build_compression(kind: str, options: list[str], budget: str) -> Compression:
    if kind in _BITS:
        return Quantized(_BITS[kind], keep=tuple(options))
    if kind in POLICIES:
        if not isinstance(policy := POLICIES[kind](int(budget)), Policy):
            raise GmsaError(f"The policy {kind!r} must be a subclass of gmsa_jax.Policy.")
        for option in options:
            policy = policy.pinned() if option == "pinned" else policy.pinned(option)
        return policy
    if not options:
        return SimulatedInt4()
    if len(options) > 1 or not (match := re.fullmatch(r"([a-z]+)_(k|v|kv)", options[0])):
        raise GmsaError(f"{_SIMULATED} takes one patch, such as +system_kv or +user_k, not +{'+'.join(options)}.")
    return SimulatedInt4(Patch(match[1], match[2], matched=_CONTROL_ROLES.get(match[1])))  # type: ignore[arg-type]
