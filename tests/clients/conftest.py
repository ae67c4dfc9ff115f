import pytest

from tests.clients.server import serving


@pytest.fixture
def server():
    with serving() as running_server:
        yield running_server
