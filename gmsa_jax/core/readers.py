"""Readers for text, JSON and YAML that bound time and memory, and report invalid input as a `GmsaError`."""

import codecs
import contextlib
import io
import json
import os
import select
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gmsa_jax.core.errors import GmsaError, format_value

MAX_TEXT_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20
MAX_YAML_NODES = 100_000
MAX_DEPTH = 64

_PIPE_TIMEOUT_SECONDS = 2.0
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_DOCUMENT_SIGNATURES = {b"{\\rtf": "an RTF document", b"%PDF-": "a PDF document", b"PK\3\4": "a ZIP or Office file"}


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Read a file or pipe of at most `max_bytes`."""
    with _open_binary(path) as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise GmsaError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    return data


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a text file of at most `max_bytes`. See `decode_text`."""
    return decode_text(read_bytes(path, max_bytes), path)


def decode_text(data: bytes, source: object) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte order mark, and convert line endings to LF."""
    with _open_text(io.BufferedReader(io.BytesIO(data)), source) as file:
        return _reject_binary(file.read(), source)


@contextlib.contextmanager
def _open_binary(path: Path) -> Iterator[io.BufferedReader]:
    try:
        if not isinstance(path, Path):  # An object in a bucket.
            with path.open("rb") as remote:
                yield io.BufferedReader(remote)
            return
        # A blocking open of a named pipe with no writer would never return.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            is_pipe = stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
            if is_pipe:
                select.select([file], [], [], _PIPE_TIMEOUT_SECONDS)
            os.set_blocking(file.fileno(), True)
            if is_pipe and not file.peek(1):
                raise GmsaError(f"Cannot read {path}: it is a pipe, and no process writes to it.")
            yield file
    except OSError as error:
        raise GmsaError(f"Cannot read {path}: {error.strerror or 'no such file'}.") from error


@contextlib.contextmanager
def _open_text(binary: io.BufferedReader, source: object) -> Iterator[io.TextIOWrapper]:
    header = binary.peek(8)
    for signature, description in _DOCUMENT_SIGNATURES.items():
        if header.removeprefix(codecs.BOM_UTF8).startswith(signature):
            raise GmsaError(f"{source} is {description}. Save it as plain UTF-8 text.")
    encoding = next((name for name, marks in _BYTE_ORDER_MARKS.items() if header.startswith(marks)), "utf-8-sig")
    try:
        with io.TextIOWrapper(binary, encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        raise GmsaError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error


def _reject_binary(text: str, source: object) -> str:
    if "\0" in text:
        raise GmsaError(f"{source} is not UTF-8 text: it contains binary data (NUL bytes). Save it as UTF-8.")
    return text


def read_json(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    """Read a JSON file of at most `max_bytes`. See `parse_json`."""
    return parse_json(read_text(path, max_bytes), path)


def parse_json(text: str, source: object) -> Any:
    """Parse JSON that nests at most `MAX_DEPTH` levels and gives no key two values. `source` names it in errors."""
    try:
        value = _JSON_DECODER.decode(text)
    except RecursionError:
        raise _create_depth_error(source) from None
    except ValueError as error:
        raise GmsaError(f"{source} is not valid JSON: {error}.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            children = (node.values() if isinstance(node, dict) else node for node in level)
            level = [child for group in children for child in group if isinstance(child, dict | list)]
        if level:
            raise _create_depth_error(source)
    return value


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value != values[key]:
                raise ValueError(f"{format_value(key)} is set twice")
    return values


_JSON_DECODER = json.JSONDecoder(object_pairs_hook=_build_json_object)


def _create_depth_error(source: object) -> GmsaError:
    return GmsaError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels.")


def read_yaml(path: Path, typed: bool = False, max_bytes: int = MAX_YAML_BYTES) -> dict[str, Any]:
    """Read a YAML file of at most `max_bytes` that holds a mapping or is empty. See `parse_yaml`."""
    values = parse_yaml(read_text(path, max_bytes), path, typed, max_bytes)
    if not isinstance(values, dict | None):
        raise GmsaError(f"{path} must hold `key: value` lines.")
    return values or {}


def parse_yaml(text: str, source: object, typed: bool = False, max_length: int = MAX_YAML_BYTES) -> Any:
    """Parse one YAML document with unique keys.

    Args:
        text: The document.
        source: Its name in error messages.
        typed: Whether to infer numbers, booleans and dates. Otherwise `no` and `007` stay strings.
        max_length: The limit on the total length of all scalars, after alias expansion.
    """
    try:
        _check_yaml_limits(text, source, max_length)
        return yaml.load(text, _TypedLoader if typed else _StringLoader)
    except GmsaError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise GmsaError(f"{source}{line}: not valid YAML: {str(error.problem)[:300]}.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The last three: `!!int x` and such.
        raise GmsaError(f"{source}: not valid YAML: {str(error).splitlines()[0][:300]}.") from None


def _check_yaml_limits(text: str, source: object, max_length: int) -> None:
    """Measure the document as if its aliases were expanded, from parser events and without building it."""
    node_count = length = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # Node count, length and height of each anchored node.
    stack: list[tuple[str | None, int, int]] = []  # Anchor, node count and length at each open collection.
    max_depths = [0]  # The greatest depth reached inside the document and inside each open collection.
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, node_count, length))
            max_depths.append(len(stack))
            node_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start_count, start_length), depth = stack.pop(), max_depths.pop()
            anchors[anchor] = (node_count - start_count, length - start_length, depth - len(stack))
            max_depths[-1] = max(max_depths[-1], depth)
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (1, len(event.value), 0)
            if event.anchor not in anchors:
                raise GmsaError(f"{source}: the YAML alias {format_value(event.anchor)} is undefined or recursive.")
            added_count, added_length, height = anchors[event.anchor]
            node_count, length = node_count + added_count, length + added_length
            max_depths[-1] = max(max_depths[-1], len(stack) + height)
        if max_depths[-1] > MAX_DEPTH:
            raise _create_depth_error(source)
        if node_count > MAX_YAML_NODES or length > max_length:
            raise GmsaError(
                f"{source} exceeds the limit of {MAX_YAML_NODES:,} values or {max_length:,} characters, "
                "with aliases expanded."
            )


class _TypedLoader(yaml.CSafeLoader):
    """Rejects a duplicate key, of which PyYAML would keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _StringLoader(_TypedLoader):
    """Resolves only null and merge keys, and leaves other scalars for a schema to convert."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
