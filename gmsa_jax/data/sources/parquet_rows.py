"""Rows of a Parquet file.

Parquet is decoded one row group at a time, and shuffled reads visit all groups in turn, which defeats an in-memory
cache. Each group is therefore decoded once, on first use, into a temporary file that is memory-mapped and unlinked.
"""

import bisect
import itertools
import tempfile
import threading
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data.sources.files import check_row_size, compute_fingerprint, translate_read_errors
from gmsa_jax.data.sources.layouts import MESSAGE_KEYS, classify_key


class ParquetRows:
    """A `RowReader` for the Parquet file at `path`. Metadata columns are not decoded."""

    def __init__(self, path: Path) -> None:
        self._path, self.fingerprint = path, compute_fingerprint(path)
        try:
            with translate_read_errors(path), path.open("rb") as file:
                self._footer = pq.read_metadata(file)
        except pa.ArrowInvalid as error:
            raise GmsaError(f"{path} is not a valid Parquet file: {error}") from None
        names = self._footer.schema.to_arrow_schema().names
        if "messages" not in map(classify_key, names):
            raise GmsaError(f"{path} needs one of the columns {', '.join(MESSAGE_KEYS)}, but has {', '.join(names)}.")
        self._columns = [name for name in names if classify_key(name) != "metadata"]
        row_counts = (self._footer.row_group(group).num_rows for group in range(self._footer.num_row_groups))
        self._first_indices = [0, *itertools.accumulate(row_counts)]
        self._row_groups: dict[int, pa.Table] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._first_indices[-1]

    def __getitem__(self, index: int) -> tuple[str, Any]:
        group = bisect.bisect_right(self._first_indices, index) - 1
        if group not in self._row_groups:
            with self._lock:
                if group not in self._row_groups:
                    self._row_groups[group] = self._decode_row_group(group)
        origin, row = (
            f"{self._path}, row {index + 1}",
            self._row_groups[group].slice(index - self._first_indices[group], 1),
        )
        check_row_size(row.nbytes, origin)
        return origin, row.to_pylist()[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process creates its own lock and memory maps."""
        return ParquetRows, (self._path,)

    def _decode_row_group(self, group: int) -> pa.Table:
        with translate_read_errors(self._path), self._path.open("rb") as file:
            table = pq.ParquetFile(file, metadata=self._footer).read_row_group(group, self._columns, use_threads=False)
        with tempfile.NamedTemporaryFile(prefix="gmsa-", suffix=".arrow") as temporary_file:
            with pa.ipc.new_stream(temporary_file.name, table.schema) as writer:
                writer.write_table(table)
            with pa.memory_map(temporary_file.name) as mapped_file:
                return pa.ipc.open_stream(mapped_file).read_all()
