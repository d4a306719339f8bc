import uuid

import pytest

from tests.support.s3 import s3_server


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        s3_server(tmp_path_factory.mktemp("s3")) as (env, client),
        pytest.MonkeyPatch.context() as m,
    ):
        for name, value in env.items():
            m.setenv(name, value)
        yield client


@pytest.fixture
def remote(client):
    return f"s3://bucket/{uuid.uuid4().hex}"
