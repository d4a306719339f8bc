"""The tests here run on a dataset and on a mix, unless they set `kind` themselves."""

import pytest

from prep.sources import local
from tests.support.nightly import KINDS, Nightly
from tests.support.takedowns import Site


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def nightly(tmp_path, kind):
    return Nightly(tmp_path, kind)


@pytest.fixture
def site(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(local, "_SETTLING_NS", 0)  # --limit reuses nothing from a fresh file.
    return Site(tmp_path, kind)
