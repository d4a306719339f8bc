"""A run neither starts nor goes on with a document that was taken down."""

import pytest
import xxhash

from tests.support.commands import run_prep
from tests.support.corpus import files_holding, sentences
from tests.support.nightly import KINDS, Nightly
from tests.support.served import serve
from tests.support.training import SMALL, attempt, train

pytestmark = pytest.mark.slow

SECRET = "Jane lives at 12 Kettle Road"
HASH = xxhash.xxh3_128_hexdigest(SECRET.encode())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["disk", "url"])
def test_a_run_stops_until_it_switches_and_then_frees_the_version(tmp_path, hub, kind, place):
    site, listed = Nightly(tmp_path, kind), tmp_path / "takedowns.txt"
    site.write([*sentences(100), SECRET])
    old = site.rebuild()["version"]

    def location():
        return site.out if place == "disk" else serve(hub, site.out)

    flags = [*SMALL, "--steps", 4, "--cache-dir", tmp_path / "cache", "--shuffle-window", 0]
    command = [*flags, "--out", tmp_path / "run"]
    train(*command, "--shards", location(), "--stop-at", 1)
    listed.write_text(HASH)
    site.rebuild("--set", f"clean.exclude={listed}")
    for refused in command, [*flags, "--out", tmp_path / "new", "--shards", f"{location()}@{old}"]:
        done = attempt(*refused)
        assert (done.returncode, HASH in done.stderr) == (1, True)
        assert "--switch-data" in done.stderr

    assert place == "url" or run_prep("gc", site.out, "--purge").returncode == 1
    train(*command, "--switch-data", "--stop-at", 2)
    assert run_prep("gc", site.out, "--purge").returncode == 0
    assert files_holding(site.out, SECRET) == []
    location()
    assert "Finished 4 steps" in train(*command).stdout
