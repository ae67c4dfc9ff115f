"""Functions that all readers use: file access on a disk or in a bucket, error messages and the row size limit."""

import contextlib
import hashlib
import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import fsspec
import numpy as np

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.files import is_gcs_path

MAX_ROW_BYTES = 8 * 2**20
_FINGERPRINT_BYTES = 2**18


def check_row_size(byte_count: int, origin: str) -> None:
    """Raise a `GmsaError` that names `origin` if `byte_count` exceeds `MAX_ROW_BYTES`."""
    if byte_count > MAX_ROW_BYTES:
        raise GmsaError(f"{origin}: the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB.")


@contextlib.contextmanager
def prefix_errors(origin: str) -> Iterator[None]:
    """Prefix the message of a `GmsaError` with `origin`, the location of the row that caused it."""
    try:
        yield
    except GmsaError as error:
        raise GmsaError(f"{origin}: {error}") from None


@contextlib.contextmanager
def translate_read_errors(path: object) -> Iterator[None]:
    """Report a wrong `path` as a `GmsaError`. A timeout propagates unchanged, so that a launcher retries the job."""
    try:
        yield
    except FileNotFoundError:
        raise GmsaError(f"Cannot read {path}: No such file or directory.") from None
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise GmsaError(f"Cannot read {path}: {error.strerror or error}.") from None


def read_byte_range(path: Path, start: int, end: int) -> bytes:
    """Read bytes `start` to `end` in one ranged request. An open file in a bucket would prefetch megabytes."""
    with translate_read_errors(path):
        return _get_filesystem(path).cat_file(str(path), start, end)


def compute_fingerprint(path: Path) -> str:
    """Hash the size and both ends of `path`. Parquet and ArrayRecord store the size of every block at the end."""
    with translate_read_errors(path):
        size = _get_filesystem(path).size(str(path))
    head = read_byte_range(path, 0, min(size, _FINGERPRINT_BYTES))
    tail = read_byte_range(path, max(0, size - _FINGERPRINT_BYTES), size)
    return hashlib.sha256(b"%d %s" % (size, head + tail)).hexdigest()


def import_data_dependency(module: str) -> ModuleType:
    """Import `module` of the `data` extra, or raise a `GmsaError` with the installation command."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise GmsaError(f"Reading this data needs {module}: pip install 'gmsa-jax[data]'.") from None


def convert_to_json(value: Any) -> Any:
    """Convert the bytes and arrays of a TFDS example to strings and lists."""
    if isinstance(value, np.ndarray | np.generic):
        return convert_to_json(value.tolist())
    if isinstance(value, Mapping):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(convert_to_json, value))
    return value.decode() if isinstance(value, bytes) else value


def _get_filesystem(path: Path) -> fsspec.AbstractFileSystem:
    return fsspec.filesystem("gs" if is_gcs_path(path) else "file")
