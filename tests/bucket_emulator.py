"""An emulated bucket for scripts that run in a network namespace. Import it before any cloud client."""

import contextlib
import fcntl
import os
import socket
import struct

PORT = 9023
with socket.socket() as control:
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: bring loopback up.
os.environ |= {
    "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{PORT}",
    "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{PORT}",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    "GOOGLE_CLOUD_PROJECT": "test",
    "NO_GCE_CHECK": "true",
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


@contextlib.contextmanager
def serve_bucket():
    """Serve gs://bucket from memory."""
    from gcp_storage_emulator.server import create_server

    server = create_server("127.0.0.1", PORT, in_memory=True, default_bucket="bucket")
    server.start()
    try:
        yield
    finally:
        server.stop()
