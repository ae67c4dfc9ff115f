"""Conversations from files and data sets, as a random-access source."""

import bisect
import hashlib
import itertools
import operator
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, SupportsIndex

from gmsa_jax.chat import Message
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.files import resolve_path
from gmsa_jax.data.sources.files import import_data_dependency, prefix_errors, translate_read_errors
from gmsa_jax.data.sources.json_rows import JsonRows
from gmsa_jax.data.sources.layouts import ParsedConversation, is_message, parse_conversation

_ARRAY_RECORD_SUFFIX = re.compile(r"\.array_?record(-\d+-of-\d+)?$")
_WILDCARD = re.compile(r"[*?\[]")


class RowReader(Protocol):
    """The rows of one file or data set."""

    fingerprint: str

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[str, Any]:
        """Return the origin of row `index`, such as "chats.jsonl, line 2", and its JSON data."""


class Source:
    """The conversations of one or more files. Thread-safe and picklable; `open_source` creates it.

    Args:
        name: The name that was opened.
        readers: The readers of its files, in order.

    Attributes:
        fingerprint: A hash of the data that does not depend on its path.
    """

    def __init__(self, name: str, readers: Sequence[RowReader]) -> None:
        self._name, self._readers = name, readers
        self._first_indices = [0, *itertools.accumulate(map(len, readers))]
        self.fingerprint = hashlib.sha256(" ".join(reader.fingerprint for reader in readers).encode()).hexdigest()

    def __len__(self) -> int:
        return self._first_indices[-1]

    def __getitem__(self, index: SupportsIndex) -> tuple[str, tuple[Message, ...]]:
        """Return the origin and the messages of row `index`. A row with tools needs `read_conversation`."""
        origin, (messages, tools) = self.read_conversation(index)
        if tools:
            raise GmsaError(
                f"{origin}: the row has tools, which `source[index]` cannot return. Use `read_conversation`."
            )
        return origin, messages

    def __repr__(self) -> str:
        """Grain compares this value when it restores an iterator."""
        return f"Source({self._name!r}, rows={len(self)})"

    def read_row(self, index: SupportsIndex) -> tuple[str, Any]:
        """Return the origin and the unvalidated JSON data of row `index`."""
        row_index = range(len(self))[operator.index(index)]
        reader_index = bisect.bisect_right(self._first_indices, row_index) - 1
        return self._readers[reader_index][row_index - self._first_indices[reader_index]]

    def read_conversation(self, index: SupportsIndex) -> tuple[str, ParsedConversation]:
        """Return the origin of row `index`, and its validated messages and tool schemas."""
        origin, row = self.read_row(index)
        with prefix_errors(origin):
            return origin, parse_conversation(row)


def open_source(name: str) -> Source:
    """Open a non-empty source of conversations.

    Args:
        name: A local or `gs://` path or glob pattern, or `tfds:NAME/CONFIG:SPLIT@DATA_DIR`.
    """
    if name.startswith("tfds:"):
        import_data_dependency("tensorflow_datasets")
        from gmsa_jax.data.sources.tfds_rows import TfdsRows

        source = Source(name, [TfdsRows(name)])
    else:
        with ThreadPoolExecutor(8) as pool:  # Opening a file in a bucket is bound by latency.
            source = Source(name, list(pool.map(_open_file, _expand_pattern(name))))
    if not len(source):
        raise GmsaError(f"{name} holds no conversation.")
    return source


def _expand_pattern(name: str) -> list[Path]:
    """Return the matching files in sorted order, so that all hosts index the rows alike."""
    path = resolve_path(name)
    with translate_read_errors(name):
        if not _WILDCARD.search(name) or path.exists():
            if path.is_dir():
                raise GmsaError(f"{name} is a directory. Name its files with a pattern, such as '{path / '*.jsonl'}'.")
            return [path]
        if "**" in name:
            raise GmsaError(f"{name}: ** is not supported. Write one * for each level of directories.")
        root = next(parent for parent in path.parents if not _WILDCARD.search(str(parent)))
        matches = root.glob("/".join(path.parts[len(root.parts) :]))
        # As in a shell, * does not match hidden files, such as .DS_Store.
        files = sorted((file for file in matches if path.name[0] == "." or file.name[0] != "."), key=str)
    if not files:
        raise GmsaError(f"No file matches {name}.")
    return files


def _open_file(path: Path) -> RowReader:
    name = path.name.lower()
    if name.endswith((".gz", ".zst", ".bz2", ".xz", ".zip")):
        raise GmsaError(f"{path} is compressed, so its rows cannot be read in random order. Decompress it first.")
    if name.endswith(".parquet"):
        import_data_dependency("pyarrow")
        from gmsa_jax.data.sources.parquet_rows import ParquetRows

        return ParquetRows(path)
    if _ARRAY_RECORD_SUFFIX.search(name):
        from gmsa_jax.data.sources.array_record_rows import ArrayRecordRows

        return ArrayRecordRows(path)
    return JsonRows(path, is_row_element=is_message)
