"""A name-to-implementation mapping that other packages can extend through entry points."""

import functools
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Any

from gmsa_jax.core.errors import GmsaError, UnknownNameError


class Registry[T](Mapping[str, T]):
    """Registered values, and installed entry points, each of which is imported on its first lookup.

    An entry point's target is either the value itself or anything whose import registers the entry point's name.

    Args:
        kind: What a value is called in error messages, such as "task".
        group: The entry point group, such as "gmsa_jax.tasks".
        adapt: Converts an entry point's name and target to a value. By default the target is the value.
    """

    def __init__(self, kind: str, group: str, adapt: Callable[[str, Any], T] = lambda name, target: target) -> None:
        self._kind, self._group, self._adapt = kind, group, adapt
        self._values: dict[str, T] = {}

    def register(self, name: str, value: T) -> T:
        """Add `value` under `name`, and return it. Running a definition again, as a notebook does, replaces it."""
        if name in self._values and _get_definition(self._values[name]) != _get_definition(value):
            raise GmsaError(f"A {self._kind} named {name!r} is already registered. Choose another name.")
        self._values[name] = value
        return value

    def __setitem__(self, name: str, value: T) -> None:
        self._values[name] = value

    def unregister(self, name: str) -> None:
        self._values.pop(name, None)

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise UnknownNameError(self._kind, name, self)
        if name not in self._values:
            self._load_entry_point(name)
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __contains__(self, name: object) -> bool:
        return name in self._values or name in self._entry_points.names

    def __iter__(self) -> Iterator[str]:
        return iter([*self._values, *sorted(self._entry_points.names - self._values.keys())])

    def __len__(self) -> int:
        return len(self._entry_points.names | self._values.keys())

    @functools.cached_property
    def _entry_points(self) -> metadata.EntryPoints:
        return metadata.entry_points(group=self._group)

    def _load_entry_point(self, name: str) -> None:
        targets = sorted({entry_point.value for entry_point in self._entry_points.select(name=name)})
        if len(targets) > 1:
            raise GmsaError(f"Several packages provide the {self._kind} {name!r}: {', '.join(targets)}.")
        try:
            target = self._entry_points[name].load()
        except Exception as error:
            raise GmsaError(f"Cannot load the {self._kind} {name!r} from {targets[0]}: {error!r}") from error
        if name not in self._values:
            if self._entry_points[name].attr is None:
                raise GmsaError(f"Importing {targets[0]} did not register the {self._kind} {name!r}.")
            self._values[name] = self._adapt(name, target)


def _get_definition(value: Any) -> object:
    """Return the qualified name of a function or class, or any other value itself."""
    return (value.__module__, value.__qualname__) if hasattr(value, "__qualname__") else value
