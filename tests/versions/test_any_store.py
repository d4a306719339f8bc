"""Every command that only reads says of a URL what it says of the folder that was uploaded there.

tests/interop/test_commands_on_s3.py runs these tests on a bucket.
"""

import json
import re
import shutil

import pytest

from tests.support.commands import run_prep
from tests.support.corpus import sentences
from tests.support.nightly import kept, rotate_logs
from tests.support.served import files_of, serve

CLEAN = "--set", "clean.min_chars=3"


@pytest.fixture(params=["disk", "web", "web that denies what it lacks", "hub"])
def upload(request, hub, tmp_path):
    """Copies a folder to a store, and gives its location there."""

    def upload(folder):
        if request.param == "disk":
            return str(shutil.copytree(folder, tmp_path / "uploaded" / folder.name))
        if request.param == "hub":
            hub.add("us/tokens", {f"{folder.name}/{n}": d for n, d in files_of(folder).items()})
            return f"hf://datasets/us/tokens/{folder.name}"
        if request.param != "web":  # As a public bucket does, if it may not be listed.
            present = "|".join(map(re.escape, files_of(folder)))
            hub.fail(rf"/web/{folder.name}/(?!({present})(\?|$))", 403, times=10**6)
        return serve(hub, folder)

    return upload


@pytest.fixture
def versions(nightly):
    """Three, of which the last has dropped a record."""
    made = [nightly.build(night, *CLEAN)["version"] for night in range(2)]
    nightly.write([*sentences(100, 2), "ab"])
    return [*made, nightly.rebuild(*CLEAN)["version"]]


def printed(*args):
    done = run_prep(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_command_prints_what_it_does_for_the_folder(nightly, versions, upload, tmp_path):
    rotate_logs(nightly.out)
    url = upload(nightly.out)
    assert kept(url) == versions
    for command, *flags in [
        ("versions",),
        ("verify",),
        ("inspect", "--json"),
        ("show", "--doc", 2),
        ("search", "2.57 "),
    ]:
        assert printed(command, url, *flags) == printed(command, nightly.out, *flags) != ""
    assert "Since version" in printed("inspect", url)
    dropped = json.loads(printed("dropped", url, "--json"))
    assert (dropped["reason"], dropped["origin"]["number"]) == ("too_short", 101)
    for name, origin in ("there", url), ("here", nightly.out):
        printed("export", origin, "--format", "nanogpt", "--to", tmp_path / name)
    assert files_of(tmp_path / "there") == files_of(tmp_path / "here")


def test_an_old_version_is_found_by_its_first_digits(nightly, versions, upload, tmp_path):
    url, copy = upload(nightly.out), tmp_path / "copy"
    old = f"{url}@{versions[0][:6]}"
    assert f"Version {versions[0]} is whole" in printed("verify", old)
    assert sentences(1, 0)[0] in printed("show", old, "--doc", 0)
    printed("sync", old, copy)
    assert nightly.texts(copy) == sentences(100, 0)
    printed("sync", url, copy)
    assert nightly.published(copy) == nightly.published()


def test_a_copy_of_only_the_published_files_is_read(nightly, upload, tmp_path):
    version, bare = nightly.build(0)["version"], tmp_path / "bare"
    for name, data in nightly.published().items():
        (bare / name).parent.mkdir(parents=True, exist_ok=True)
        (bare / name).write_bytes(data)
    url = upload(bare)
    assert kept(url) == [version]
    printed("verify", url)
    printed("sync", url, tmp_path / "copy")
    assert nightly.published(tmp_path / "copy") == nightly.published()


def test_a_damaged_file_is_named_and_not_copied(nightly, upload, tmp_path):
    nightly.build(0)
    victim = min(nightly.data.glob("shards/*.bin"))
    victim.write_bytes(victim.read_bytes()[::-1])
    url = upload(nightly.out)
    for done in run_prep("verify", url), run_prep("sync", url, tmp_path / "copy"):
        assert (done.returncode, victim.name in done.stderr) == (1, True)
    assert not (tmp_path / "copy" / nightly.manifest.name).exists()


def test_a_password_reaches_every_source_and_no_message(nightly, hub, tmp_path):
    nightly.build(0)
    min(nightly.data.glob("shards/*.bin")).unlink()
    url = serve(hub, nightly.out).replace("://", "://jane:hunter2@") + "?token=hunter3"
    for command in ["verify"], ["versions"], ["sync", tmp_path / "copy"], ["gc", "--keep", 1]:
        done = run_prep(command[0], url, *command[1:])
        assert done.returncode == {"versions": 0, "gc": 2}.get(command[0], 1)
        assert "hunter" not in done.stdout + done.stderr
    assert all("Authorization" in request.headers for request in hub.requests)
