"""The commands that only read, on a bucket: the tests of tests/versions/test_any_store.py."""

import pytest

from tests.support.served import files_of
from tests.versions.conftest import kind, nightly  # noqa: F401
from tests.versions.test_any_store import (  # noqa: F401
    test_a_copy_of_only_the_published_files_is_read,
    test_a_damaged_file_is_named_and_not_copied,
    test_an_old_version_is_found_by_its_first_digits,
    test_each_command_prints_what_it_does_for_the_folder,
    versions,
)

pytestmark = pytest.mark.interop


@pytest.fixture(params=["tests", "reader"])
def upload(request, s3_client, remote, tmp_path, monkeypatch):
    """The key "reader" may neither list nor write."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", request.param)

    def upload(folder):
        prefix = f"{remote.removeprefix('s3://bucket/')}/{folder.name}"
        for name, data in files_of(folder).items():
            s3_client.put_object(Bucket="bucket", Key=f"{prefix}/{name}", Body=data)
        return f"s3://bucket/{prefix}"

    return upload
