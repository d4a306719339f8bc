"""The tests here run on a dataset and on a mix, unless they set `kind` themselves."""

import pytest

from tests.support.nightly import KINDS, Nightly


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def nightly(tmp_path, kind):
    return Nightly(tmp_path, kind)
