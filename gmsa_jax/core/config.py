"""Typed, immutable configuration, loaded from YAML files and `key=value` overrides."""

import functools
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic

from gmsa_jax.core.errors import GmsaError, UnknownNameError, format_value
from gmsa_jax.core.files import get_absolute_path, resolve_path
from gmsa_jax.core.readers import MAX_DEPTH, parse_yaml, read_yaml

MAX_CONFIG_FILES = 32


class Config(pydantic.BaseModel):
    """Base of every config class. An unknown key is an error."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    previous_defaults: ClassVar[Mapping[str, Any]] = {}
    """The defaults that dotted keys had in run formats 1 and 2, where they have changed since."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a config. The error message names the first invalid key.

        Args:
            values: Nested dicts. A missing key takes its default.
        """
        try:
            return cls.model_validate(values)._mark_explicit(values)
        except pydantic.ValidationError as error:
            first = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
            key = ".".join(str(part) for part in first["loc"])
            if first["type"] == "extra_forbidden":
                raise UnknownNameError("config key", key, dict(_iter_fields(cls, values))) from None
            if first["type"] == "missing":
                raise GmsaError(f"The config needs {key!r}.") from None
            if first["type"] == "value_error":
                raise GmsaError(f"Bad config{f' at {key!r}' if key else ''}: {first['ctx']['error']}") from None
            raise GmsaError(f"Bad config value {key}={format_value(first['input'])}: {first['msg']}.") from None

    @classmethod
    def load(
        cls, path: str | Path | None = None, overrides: Sequence[str] = (), base: Mapping[str, Any] | None = None
    ) -> Self:
        """Load a config. Overrides take precedence over `base`, `base` over the file, and the file over defaults.

        Args:
            path: A YAML file, which may name other files under `extends`.
            overrides: Assignments such as `optimizer.steps=100`.
            base: Nested values, such as those of command-line flags.
        """
        values = merge_dicts({} if path is None else _read_config_file(resolve_path(path), (), []), base or {})
        for override in overrides:
            key, separator, text = override.partition("=")
            if not separator:
                raise GmsaError(f"Expected key=value, but got {format_value(override)}.")
            if key.count(".") >= MAX_DEPTH:
                raise GmsaError(f"The key {format_value(key)} is nested deeper than the limit of {MAX_DEPTH} levels.")
            key = key.strip()
            is_string = dict(_iter_fields(cls, unflatten_dict({key: text}))).get(key) in (str, str | None)
            values = merge_dicts(values, unflatten_dict({key: _parse_override(text, is_string, override)}))
        return cls.parse(values)

    def to_dict(self) -> dict[str, Any]:
        """Return every value, including defaults, as JSON types."""
        return self.model_dump(mode="json")

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy.

        Args:
            changes: New values. A dict changes only the keys that it names.
        """
        explicit = merge_dicts(self.model_dump(exclude_unset=True), changes)
        return self.parse(merge_dicts(self.to_dict(), changes))._mark_explicit(explicit)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _keep_section_defaults(cls, values: Any) -> Any:
        """Setting one key of a section leaves the others at this class's defaults, not at the section's own."""
        if not isinstance(values, Mapping):
            return values
        sections = {
            name: merge_dicts(field.default.model_dump(), values[name])
            for name, field in cls.model_fields.items()
            if isinstance(field.default, Config) and isinstance(values.get(name), Mapping)
        }
        return {**values, **sections}

    def _mark_explicit(self, values: Mapping[str, Any]) -> Self:
        """Remove from `model_fields_set` the keys that `values` lacks, which were filled in from defaults."""
        for name, section_values in values.items():
            section = self.__dict__.get(name)
            if isinstance(section, Config) and isinstance(section_values, Mapping):
                section._mark_explicit(section_values)
        self.model_fields_set.intersection_update(values)
        return self


def merge_dicts(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively with `changes`."""
    merged = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_dicts(merged[key], value) if is_nested else value
    return merged


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested dicts to one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def unflatten_dict(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a dict with dotted keys to nested dicts."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        nested = merge_dicts(nested, functools.reduce(lambda inner, name: {name: inner}, key.split(".")[::-1], value))
    return nested


def _parse_override(text: str, is_string: bool, override: str) -> Any:
    """Only null, a quoted string, a list or a mapping is YAML. Other text is literal, so `#` starts no comment."""
    is_collection = not is_string and text.lstrip().startswith(("[", "{"))
    if is_collection or re.fullmatch(r"""\s*(|null|Null|NULL|~|'([^']|'')*'|"([^"\\]|\\.)*")\s*""", text):
        return parse_yaml(text, format_value(override))
    return text


def _read_config_file(path: Path, descendants: tuple[Path, ...], visited: list[Path]) -> dict[str, Any]:
    """Return a file's values merged over those of the files that it `extends`."""
    if get_absolute_path(path) in descendants:
        raise GmsaError(f"{path} extends itself.")
    visited.append(path)
    if len(visited) > MAX_CONFIG_FILES:
        raise GmsaError(f"{visited[0]} extends more than the limit of {MAX_CONFIG_FILES} files.")
    values, inherited = read_yaml(path), dict[str, Any]()
    parents = values.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str) or "\0" in parent:
            raise GmsaError(f"{path}: `extends` takes a path, or a list of paths.")
        parent_values = _read_config_file(path.parent / parent, (*descendants, get_absolute_path(path)), visited)
        inherited = merge_dicts(inherited, parent_values)
    return merge_dicts(inherited, values)


def _iter_fields(annotation: Any, values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every valid dotted key below a type, with its annotation. `values` supplies dict keys and list indices."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None and isinstance(annotation, type) and issubclass(annotation, Config):
        for name, field in annotation.model_fields.items():
            yield prefix + name, field.annotation
            child = values.get(name) if isinstance(values, Mapping) else None
            yield from _iter_fields(field.annotation, child, f"{prefix}{name}.")
    elif origin is dict and isinstance(values, Mapping):
        for name, child in values.items():
            yield from _iter_fields(arguments[1], child, f"{prefix}{name}.")
    elif origin is tuple and isinstance(values, list):
        for index, child in enumerate(values):
            yield from _iter_fields(arguments[0], child, f"{prefix}{index}.")
    else:
        for argument in arguments:
            yield from _iter_fields(argument, values, prefix)
