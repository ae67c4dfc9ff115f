"""Rows with named columns, from a CSV or JSON file, the Hugging Face Hub or TFDS."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gmsa_jax.core.csv_reader import normalize_key, read_csv_rows
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data.sources.files import convert_to_json, import_data_dependency
from gmsa_jax.data.sources.json_rows import JsonRows


class Table(NamedTuple):
    """Each row's origin and its cells by normalized column name, and the revision of a downloaded data set."""

    rows: list[tuple[str, dict[str, Any]]]
    revision: str | None = None


def read_table(path: Path, expected_columns: Collection[str]) -> Table:
    """Read the file at `path`. The header of a CSV file is the first row that names one of `expected_columns`."""
    if (suffix := path.suffix.lower()) in (".csv", ".tsv"):
        return Table(read_csv_rows(path, expected_columns))
    if suffix not in (".jsonl", ".json"):
        raise GmsaError(f"{path} must be a .csv, .tsv, .jsonl or .json file.")
    rows = JsonRows(path)
    return Table([_normalize_row(*rows[index]) for index in range(len(rows))])


def load_hub_table(name: str, subset: str | None, split: str, revision: str | None) -> Table:
    """Load `split` of `subset` of the Hugging Face data set `name` at `revision`."""
    datasets = import_data_dependency("datasets")
    try:
        dataset = datasets.load_dataset(name, subset, split=split, revision=revision)
    except Exception as error:  # The library's errors have no common base class.
        raise _create_load_error(f"{name} from the Hugging Face Hub", error) from error
    # The library caches a data set in a directory that is named after its commit.
    commit = re.search(r"[/\\]([0-9a-f]{40})[/\\]", " ".join(file["filename"] for file in dataset.cache_files))
    return Table(_normalize_rows(name, dataset), commit[1] if commit else revision)


def load_tfds_table(name: str, split: str) -> Table:
    """Load `split` of the TFDS data set `name`."""
    tfds = import_data_dependency("tensorflow_datasets")
    try:
        source = tfds.data_source(name, split=split)
    except Exception as error:
        raise _create_load_error(f"{name} from TFDS", error) from error
    return Table(_normalize_rows(name, map(convert_to_json, source)), str(source.dataset_info.version))


def _create_load_error(description: str, error: Exception) -> GmsaError:
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return GmsaError(f"Cannot load {description}: {cause}. To use a local copy, set the suite's `file`.")


def _normalize_rows(name: str, rows: Iterable[Any]) -> list[tuple[str, dict[str, Any]]]:
    return [_normalize_row(f"{name}, row {number}", row) for number, row in enumerate(rows, 1)]


def _normalize_row(origin: str, row: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(row, Mapping):
        raise GmsaError(f"{origin}: expected an object with named fields, not {type(row).__name__}.")
    if len(cells := {normalize_key(name): value for name, value in row.items()}) < len(row):
        raise GmsaError(f"{origin}: two keys differ only in case, spaces, hyphens or underscores.")
    return origin, cells
