"""Rows of a prepared TFDS data set. It is opened from its files: no builder code runs and nothing is downloaded."""

import hashlib
import re
from typing import Any

from tensorflow_datasets.core import read_only_builder, registered

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.files import resolve_path
from gmsa_jax.data.sources.files import check_row_size, compute_fingerprint, convert_to_json
from gmsa_jax.data.sources.layouts import classify_key

_NAME = re.compile(r"tfds:(?P<dataset>\w+(/[\w.-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?):(?P<split>[^@]+)(@(?P<data_dir>.+))?")


class TfdsRows:
    """A `RowReader` for the split that `name`, `tfds:NAME/CONFIG:SPLIT@DATA_DIR`, selects."""

    def __init__(self, name: str) -> None:
        if not (match := _NAME.fullmatch(name)):
            raise GmsaError(f"Expected tfds:NAME/CONFIG:SPLIT or tfds:NAME/CONFIG:SPLIT@DATA_DIR, but got {name!r}.")
        data_dir = match["data_dir"] and resolve_path(match["data_dir"])
        try:
            builder = read_only_builder.builder_from_files(match["dataset"], data_dir=data_dir)
        except registered.DatasetNotFoundError:
            location = data_dir or "TFDS_DATA_DIR or ~/tensorflow_datasets"
            raise GmsaError(f"No dataset {match['dataset']} has been prepared in {location}.") from None
        try:
            self._examples = builder.as_data_source(match["split"])
            shards = builder.info.splits[match["split"]].file_instructions
        except NotImplementedError:
            raise GmsaError(f"{name} cannot be read in random order. Prepare it as array_record.") from None
        except (ValueError, KeyError, AssertionError) as error:
            raise GmsaError(f"{name}: {error}") from None
        self._name = name
        shard_ranges = [(compute_fingerprint(resolve_path(shard.filename)), shard.skip, shard.take) for shard in shards]
        self.fingerprint = hashlib.sha256(repr(shard_ranges).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        origin, example = f"{self._name}, example {index + 1}", self._examples[index]
        keys = [key for key in example if classify_key(key) != "metadata"]
        try:
            row = {key: _transpose_sequence(convert_to_json(example[key])) for key in keys}
        except UnicodeDecodeError:
            raise GmsaError(f"{origin} is not UTF-8 text.") from None
        check_row_size(len(str(row)), origin)
        return origin, row


def _transpose_sequence(value: Any) -> Any:
    """TFDS stores a list of messages as one list per key, with "" where a message lacks the key."""
    if not isinstance(value, dict) or not all(isinstance(column, list | dict) for column in value.values()):
        return value
    columns = {key: _transpose_sequence(column) for key, column in value.items()}
    rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    return [{key: cell for key, cell in row if cell != "" or key in ("content", "value")} for row in rows]
