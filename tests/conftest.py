import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.hub import StandInHub
from tests.support.s3 import s3_server

# No test may call a cloud metadata address or a usage counter.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["FSSPEC_GS_TOKEN"] = "anon"
os.environ["GCSFS_NO_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ.pop("RAY_ADDRESS", None)

# Kernels check their bounds in tests, and are compiled once for all of the processes.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "kernels")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in Hub that this process talks to, with hardly a pause between attempts."""
    monkeypatch.setattr("prep.store.remote.FIRST_WAIT_S", 0.001)
    with StandInHub(page_size=7) as hub:
        for name, value in hub.env(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield hub


@pytest.fixture(scope="module")
def s3_client(tmp_path_factory):
    """A client of a real S3 server, which the environment points this process at."""
    with (
        s3_server(tmp_path_factory.mktemp("s3")) as (env, client),
        pytest.MonkeyPatch.context() as m,
    ):
        for name, value in env.items():
            m.setenv(name, value)
        yield client
