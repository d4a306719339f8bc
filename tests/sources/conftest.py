import pytest

from tests.support.hub import StandInHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in Hub that this process talks to, with hardly a pause between attempts."""
    monkeypatch.setattr("prep.sources.retry.FIRST_WAIT_S", 0.001)
    with StandInHub(page_size=7) as hub:
        for name, value in hub.env(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield hub
