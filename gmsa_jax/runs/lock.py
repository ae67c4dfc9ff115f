"""Mutual exclusion between the writers of a run directory."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.files import is_gcs_path, translate_write_errors
from gmsa_jax.runs.kvstore import open_kvstore

LOCK_FILE = ".lock"

_LEASE_TIMEOUT_INTERVALS = 6


@contextlib.contextmanager
def acquire_lock(directory: Path) -> Iterator[Callable[[], None]]:
    """Lock `directory`, and yield a function that raises if another process has since taken the lock."""
    if is_gcs_path(directory):
        with acquire_lease(directory) as check_lease:
            yield check_lease
        return
    file = directory / LOCK_FILE
    with translate_write_errors(directory):
        try:
            lock = filelock.FileLock(file, timeout=0).acquire()
        except filelock.Timeout:
            raise _create_conflict_error(directory) from None
    with lock:
        try:
            yield lambda: None
        finally:
            if file.exists() and not file.stat().st_size:  # A file with content is someone else's.
                file.unlink()


@contextlib.contextmanager
def acquire_lease(directory: Path, renewal_interval: float = 10.0) -> Iterator[Callable[[], None]]:
    """Lock a bucket directory with conditional writes of one object, repeated every `renewal_interval` seconds.

    A lease that is not renewed for six intervals belongs to a killed process, and is taken over.
    """
    store = open_kvstore(directory)
    lease = store.read(LOCK_FILE).result()
    for _ in range(_LEASE_TIMEOUT_INTERVALS if lease.state == "value" else 0):
        time.sleep(renewal_interval)
        if (latest := store.read(LOCK_FILE).result()).state != "value":
            lease = latest
            break
        if latest.stamp.generation != lease.stamp.generation:
            raise _create_conflict_error(directory)
    generation, released = lease.stamp.generation, threading.Event()

    def renew_lease() -> None:
        nonlocal generation
        generation = store.write(LOCK_FILE, uuid.uuid4().hex, if_equal=generation).result().generation

    def check_lease() -> None:
        if not generation:  # A conditional write that fails returns an empty generation.
            raise _create_conflict_error(directory)

    def renew_until_released() -> None:
        while generation and not released.wait(renewal_interval):
            with contextlib.suppress(ValueError):  # TensorStore's error for an unreachable bucket.
                renew_lease()

    renew_lease()
    check_lease()
    thread = threading.Thread(target=renew_until_released, daemon=True)
    thread.start()
    try:
        yield check_lease
    finally:
        released.set()
        thread.join()
        if generation:
            store.write(LOCK_FILE, None, if_equal=generation).result()


def _create_conflict_error(directory: Path) -> GmsaError:
    return GmsaError(f"Another process is writing to {directory}.")
