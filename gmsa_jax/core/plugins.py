"""Importing a user's Python file, and reporting the errors raised in it."""

import contextlib
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from gmsa_jax.core.errors import GmsaError


def import_plugin(path: str | Path) -> str:
    """Execute the Python file at `path`, once per process, and return its absolute path.

    The file's directory is appended to `sys.path`, so that it can import the modules beside it.
    """
    file = Path(path).expanduser().resolve()
    name = f"gmsa_plugin_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    if not (spec and spec.loader and file.is_file()):
        raise GmsaError(f"{path} is not a Python file.")
    if name not in sys.modules:
        sys.path.append(str(file.parent))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with attribute_errors(str(file)):
                spec.loader.exec_module(module)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, SyntaxError):
                raise GmsaError(f"{file}, line {error.lineno}: {error.msg}.") from error
            raise
    return str(file)


@contextlib.contextmanager
def attribute_errors(source_file: str | None) -> Iterator[None]:
    """Convert an exception that passed through `source_file` into a `GmsaError` that names the line."""
    try:
        yield
    except GmsaError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source_file]
        if not frames:
            raise
        raise GmsaError(f"{source_file}, line {frames[-1].lineno}, in {frames[-1].name}: {error!r}") from error
