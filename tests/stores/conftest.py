import pytest

from tests.support.served import serve, write_shards


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Tests must not change it."""
    return write_shards(tmp_path_factory.mktemp("stored") / "counting", train=40)


@pytest.fixture
def url(hub, folder):
    return serve(hub, folder)
