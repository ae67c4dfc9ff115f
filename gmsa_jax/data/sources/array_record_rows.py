"""Rows of an ArrayRecord file whose records are JSON."""

from pathlib import Path
from typing import Any

from array_record.python.array_record_data_source import ArrayRecordDataSource

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.readers import decode_text, parse_json
from gmsa_jax.data.sources.files import check_row_size, compute_fingerprint


class ArrayRecordRows:
    """A `RowReader` for the ArrayRecord file at `path`."""

    def __init__(self, path: Path) -> None:
        self._path, self.fingerprint = path, compute_fingerprint(path)
        try:
            self._records = ArrayRecordDataSource(str(path))
        except RuntimeError as error:
            raise GmsaError(f"{path} is not a valid ArrayRecord file: {error}") from None

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        origin, record = f"{self._path}, record {index + 1}", self._records[index]
        check_row_size(len(record), origin)
        return origin, parse_json(decode_text(record, origin), origin)
