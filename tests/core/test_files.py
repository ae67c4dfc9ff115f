import errno
import os
from pathlib import Path

import pytest

from gmsa_jax import GmsaError
from gmsa_jax.core.files import find_unused_path, get_absolute_path, resolve_path, translate_write_errors, write_text


@pytest.mark.parametrize("name", ["gs://bucket/run", Path("gs://bucket/run")], ids=["string", "pathlib"])
def test_bucket_url_never_becomes_a_local_path(name):
    assert str(get_absolute_path(resolve_path(name) / "checkpoints")) == "gs://bucket/run/checkpoints"


@pytest.mark.parametrize("name", ["s3://bucket/run", Path("s3://bucket/run"), "GS://bucket/run", "a\0b"])
def test_other_urls_are_refused(name):
    with pytest.raises(GmsaError, match="neither a local path nor"):
        resolve_path(name)


def test_unused_path_skips_existing_files(tmp_path):
    for expected in ("page.html", "page-2.html", "page-3.html"):
        assert find_unused_path(tmp_path / "page.html") == tmp_path / expected
        (tmp_path / expected).touch()


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_write_error_is_a_gmsa_error_whichever_library_raises_it(code):
    for error in (OSError(code, os.strerror(code)), ValueError(f"Failed to open [OS error: {os.strerror(code)}]")):
        with pytest.raises(GmsaError, match=f"write out: {os.strerror(code)}"), translate_write_errors(Path("out")):
            raise error
    with pytest.raises(KeyError), translate_write_errors(Path("out")):
        raise KeyError


def test_failed_write_leaves_no_temporary_file(tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    for name in ("directory", "file/child", "missing/child"):
        with pytest.raises(GmsaError, match="Cannot write"):
            write_text(tmp_path / name, "text")
    assert sorted(os.listdir(tmp_path)) == ["directory", "file"]
