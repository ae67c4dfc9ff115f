"""Checkers by name: the built-in ones, and those that other packages register."""

import functools
from collections.abc import Callable
from typing import Any

from gmsa_jax.core.errors import GmsaError, UnknownNameError
from gmsa_jax.core.registry import Registry
from gmsa_jax.rules.checks import Check
from gmsa_jax.rules.library import get_rule_types, read_builtin_file
from gmsa_jax.rules.rule import Category, RuleType, Stage, keep_reply
from gmsa_jax.rules.schema import GENERIC_CHECKERS

type CheckFunction = Callable[[str, str], bool]


def _create_factory(
    name: str, function: CheckFunction, prohibition: bool = False, repair: Callable[[str, str], str] = keep_reply
) -> Callable[[], RuleType]:
    """The factory has the qualified name of `function`, by which the registry recognises a repeated definition."""

    def check(reply: str, value: str) -> bool:
        try:
            return bool(function(reply, value))
        except Exception as error:
            raise GmsaError(f"The checker {name!r} raised {type(error).__name__}: {error}") from error

    category: Category = "suppression" if prohibition else "prescriptive"
    rule_type = RuleType(name, (), check, repair, category, stage=Stage.REMOVAL if prohibition else Stage.BODY)
    return functools.update_wrapper(lambda: rule_type, function)


CHECKERS = Registry[Callable[[], RuleType]]("checker", "gmsa_jax.checkers", _create_factory)


def register_checker(
    function: CheckFunction | None = None,
    /,
    *,
    name: str | None = None,
    prohibition: bool = False,
    repair: Callable[[str, str], str] = keep_reply,
) -> Any:
    """Register a checker, which rule files and task rows can then name in `check`. Works as a decorator.

    Args:
        function: `(reply, value) -> bool`, true if the reply passes. `value` is the rule's value as text, or "".
        name: The checker's name. By default it is the function's name.
        prohibition: Whether a failure means that the reply contains something forbidden. Such a failure also counts in
            a truncated or otherwise invalid reply.
        repair: `(reply, value) -> str`, the reply modified to pass. Only benchmarks and training data need it.
    """
    if function is None:
        return functools.partial(register_checker, name=name, prohibition=prohibition, repair=repair)
    if not callable(function):
        raise GmsaError(f"register_checker takes a function, not {function!r}. Pass a name as name=….")
    name = name or function.__name__
    if _normalize_name(name) in {*_get_builtin_checkers(), *map(_normalize_name, Check.model_fields)}:
        raise GmsaError(f"{name!r} is the name of a built-in check. Choose another name.")
    CHECKERS.register(name, _create_factory(name, function, prohibition, repair))
    return function


def get_checker(name: str) -> RuleType:
    """Return the checker `name`. A built-in name may be spelled as in a spreadsheet, such as "Max words"."""
    builtin = _get_builtin_checkers()
    if _normalize_name(name) in builtin:
        return builtin[_normalize_name(name)]
    if name not in CHECKERS:
        raise UnknownNameError("check", name, [*(checker.name for checker in builtin.values()), *CHECKERS])
    return CHECKERS[name]()


@functools.cache
def _get_builtin_checkers() -> dict[str, RuleType]:
    checkers = [*get_rule_types().values(), *read_builtin_file("unsplit"), *GENERIC_CHECKERS.values()]
    return {_normalize_name(checker.name): checker for checker in checkers}


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
