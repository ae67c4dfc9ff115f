"""Paths and atomic writes, on a local disk or in Google Cloud Storage."""

import contextlib
import errno
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from gmsa_jax.core.errors import GmsaError, format_value

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def resolve_path(name: str | Path) -> Path:
    """Return a local path with `~` expanded, or for a `gs://` URL an object with the methods of a path."""
    text = str(name)
    if is_gcs_path(text):
        import fsspec.config
        from etils import epath

        # A cached listing would hide what other hosts write.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("cache_timeout", 0)
        return cast(Path, epath.Path(re.sub("^gs:/+", "gs://", text)))
    if "://" in text or "\0" in text or re.match(r"(?i)(gs|s3|https?):/", text):
        raise GmsaError(f"{format_value(text)} is neither a local path nor a gs:// URL.")
    return Path(os.path.expanduser(text))


def is_gcs_path(path: str | Path) -> bool:
    """Return whether `path` is in a bucket. `pathlib` collapses `gs://bucket` to `gs:/bucket`, so both count."""
    return str(path).startswith("gs:/")


def get_absolute_path(path: Path) -> Path:
    """Like `path.resolve()`, which would prefix a bucket URL with the working directory."""
    return resolve_path(path) if is_gcs_path(path) else path.resolve()


def find_unused_path(path: Path) -> Path:
    """Return `path`, or if it exists, the first of `NAME-2.EXT`, `NAME-3.EXT`, ... that does not."""
    numbered = (path.with_name(f"{path.stem}-{index}{path.suffix}") for index in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())


def check_writable(directory: Path) -> None:
    """Raise a `GmsaError` if a local `directory` can be neither written nor created. Creates nothing."""
    if is_gcs_path(directory):
        return
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise GmsaError(f"Cannot write {directory}: {existing} is not a directory.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise GmsaError(f"Cannot write {directory}: {existing} is read-only.")


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise a `GmsaError` if the block fails to write `path`, for example on a full or read-only disk."""
    try:
        yield
    except GmsaError:
        raise
    except Exception as error:
        # TensorStore and safetensors report an errno only in the text of their own exceptions.
        reasons = [reason for reason in map(os.strerror, _WRITE_ERRORS) if reason in str(error)]
        if reason := next(iter(reasons), getattr(error, "strerror", None)):
            raise GmsaError(f"Cannot write {path}: {reason}.") from error
        raise


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically, so that a killed process leaves either the old file or the new one."""
    data = text.encode("utf-8", "backslashreplace")  # JSON input can hold unpaired surrogates.
    with translate_write_errors(path):
        if is_gcs_path(path):
            resolve_path(path).write_bytes(data)
            return
        temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            temporary.write_bytes(data)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
