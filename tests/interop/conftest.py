import uuid

import pytest


@pytest.fixture
def remote(s3_client):
    return f"s3://bucket/{uuid.uuid4().hex}"
