"""The record files of a run: one per host, or one per write in a bucket, whose objects cannot be appended to."""

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.files import is_gcs_path, translate_write_errors

RECORDS_FILE = "records.jsonl"

Record = dict[str, Any]
"""One line of records.jsonl. Its "id" is unique in the run."""


def list_record_files(run_directory: Path) -> list[Path]:
    return sorted(run_directory.glob("records*.jsonl"), key=lambda file: file.name)


def read_records(run_directory: Path) -> list[Record]:
    """Return the records of all files, merged by id. A record that was written again replaces the earlier one."""
    merged, files = dict[str, Record](), list_record_files(run_directory)
    with ThreadPoolExecutor(16) as pool:
        for file, data in zip(files, pool.map(lambda file: file.read_bytes(), files), strict=True):
            # Text after the last newline is a partial record from a killed process.
            for line_number, line in enumerate(data.split(b"\n")[:-1], 1):
                try:
                    record = json.loads(line)
                    merged[record["id"]] = record
                except (ValueError, RecursionError, LookupError, TypeError):
                    raise GmsaError(f"{file}, line {line_number} is damaged. Restore or delete that line.") from None
    return list(merged.values())


class RecordWriter:
    """Appends the records of one host. Every host of a run must call `append` the same number of times."""

    def __init__(self, run_directory: Path, host_index: int) -> None:
        self._directory, self._host_index = run_directory, host_index
        self._file = run_directory / (f"records_{host_index:05}.jsonl" if host_index else RECORDS_FILE)
        if is_gcs_path(run_directory):
            matches = (re.match(r"records_(\d+)_", file.name) for file in list_record_files(run_directory))
            self._write_count = max((int(match[1]) for match in matches if match), default=0)
        elif self._file.exists():
            with translate_write_errors(self._file):
                os.truncate(self._file, self._file.read_bytes().rfind(b"\n") + 1)

    def append(self, records: Sequence[Record]) -> None:
        file, mode = self._file, "a"
        if is_gcs_path(self._directory):
            self._write_count += 1
            file, mode = self._directory / f"records_{self._write_count:08}_{self._host_index:05}.jsonl", "w"
        if records:
            with translate_write_errors(file), file.open(mode, encoding="utf-8") as stream:
                stream.write("".join(json.dumps(record) + "\n" for record in records))
