"""Opening a directory as a TensorStore key-value store."""

from pathlib import Path

import tensorstore

from gmsa_jax.core.files import get_absolute_path, is_gcs_path


def open_kvstore(directory: Path) -> tensorstore.KvStore:
    """Open `directory` from a spec, because a URL would misread `#`, `?` and `%` in its name."""
    path = f"{get_absolute_path(directory)}/"
    if is_gcs_path(directory):
        bucket, _, path = path.removeprefix("gs://").partition("/")
        return tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket, "path": path}).result()
    return tensorstore.KvStore.open({"driver": "file", "path": path}).result()
