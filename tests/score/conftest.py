import pytest

from prep.sources import local
from tests.support.scoring import Scored


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_SETTLING_NS", 0)
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.chdir(tmp_path)
    return Scored(tmp_path, monkeypatch)
