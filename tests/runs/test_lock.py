"""The lease is tested on TensorStore's file driver, which has the same conditional writes as a bucket."""

import time

import pytest

from gmsa_jax import GmsaError
from gmsa_jax.runs.lock import LOCK_FILE, acquire_lease, acquire_lock


def test_lock_excludes_a_second_writer_until_released(tmp_path):
    with acquire_lock(tmp_path), pytest.raises(GmsaError, match="Another process is writing"), acquire_lock(tmp_path):
        pass
    with acquire_lock(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_lock_preserves_a_foreign_file_with_the_same_name(tmp_path):
    (tmp_path / LOCK_FILE).write_text("user data")
    with acquire_lock(tmp_path):
        pass
    assert (tmp_path / LOCK_FILE).read_text() == "user data"


def test_renewed_lease_excludes_a_second_writer(tmp_path):
    with acquire_lease(tmp_path, 0.1) as check_lease:
        with pytest.raises(GmsaError, match="Another process is writing"), acquire_lease(tmp_path, 0.5):
            pass
        check_lease()
    assert not (tmp_path / LOCK_FILE).exists()


def test_expired_lease_is_taken_over(tmp_path):
    (tmp_path / LOCK_FILE).write_text("expired")
    with acquire_lease(tmp_path, 0.01):
        assert (tmp_path / LOCK_FILE).read_text() != "expired"


def test_stalled_holder_detects_that_it_lost_the_lease(tmp_path):
    with acquire_lease(tmp_path, 0.5) as check_stalled, acquire_lease(tmp_path, 0.001) as check_successor:
        with pytest.raises(GmsaError, match="Another process is writing"):
            for _ in range(200):
                check_stalled()
                time.sleep(0.05)
        check_successor()
