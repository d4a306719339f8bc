"""Reading and training from buckets. tests/stores has the cache and the faults, over HTTP."""

import json
import os
import subprocess
import sys
import time

import pytest

import prep
from prep.store.bucket import Bucket
from prep.store.remote import Transient
from tests.support.commands import run_prep
from tests.support.corpus import build_small, sentences, write_jsonl
from tests.support.faults import without_network
from tests.support.paths import ROOT
from tests.support.s3 import SECRET
from tests.support.served import files_of, write_shards
from tests.support.training import SMALL, attempt, train, weights

pytestmark = pytest.mark.interop


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def publish(remote, tmp_path):
    """Builds a night's data on a disk, copies it to the bucket, and returns its version."""

    def publish(night):
        source = write_jsonl(tmp_path / "in.jsonl", sentences(600, night))
        version = build_small(source, tmp_path / "local", "--val-fraction", 0.05)["version"]
        assert run_prep("sync", tmp_path / "local", remote).returncode == 0
        return version

    return publish


def kept_versions(remote):
    assert run_prep("gc", remote, "--keep", 1).returncode == 0
    return [entry["version"] for entry in json.loads(run_prep("versions", remote, "--json").stdout)]


def test_a_version_in_a_bucket_is_compared_with_the_one_before(remote, publish):
    old, _ = publish(0), publish(1)
    assert json.loads(run_prep("inspect", remote, "--json").stdout)["changes"]["previous"] == old


def test_a_run_pins_its_version_in_the_bucket_until_it_finishes(remote, publish, tmp_path):
    first = publish(0)
    flags = [*SMALL, "--steps", 30, "--shuffle-window", 2, "--out"]
    train(*flags, tmp_path / "here", "--shards", tmp_path / "local")
    log = train(*flags, tmp_path / "there", "--shards", remote, "--stop-at", 5).stderr
    assert "may remove" not in log
    second = publish(1)
    assert kept_versions(remote) == [first, second]
    log += train("--out", tmp_path / "there", "--cache-dir", tmp_path / "empty").stderr
    assert weights(tmp_path / "there") == weights(tmp_path / "here")
    assert kept_versions(remote) == [second]
    assert SECRET not in log
    assert not any(SECRET.encode() in data for data in files_of(tmp_path / "there").values())


def test_a_key_that_may_only_read_trains_with_a_warning_and_is_told_of_gc(
    remote, publish, tmp_path, monkeypatch
):
    first = publish(0)
    command = [*SMALL, "--steps", 30, "--shards", remote, "--out", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "reader")
        assert f"`prep gc` may remove version {first}" in train(*command, "--stop-at", 5).stderr
    second = publish(1)
    assert kept_versions(remote) == [second]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    stopped = attempt(*command)
    assert stopped.returncode != 0
    assert first in stopped.stderr
    assert "--switch-data" in stopped.stderr
    train(*command, "--switch-data")


def test_a_wrong_key_bucket_or_name_is_explained(remote, publish, monkeypatch):
    publish(0)
    for url in f"{remote}/misspelt", "s3://absent/tokens":
        with pytest.raises(prep.DataError, match=f"No dataset at {url}"):
            prep.open_dataset(url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{SECRET}")
    with pytest.raises(prep.DataError, match="Check the credentials") as failure:
        prep.open_dataset(remote)
    assert SECRET not in str(failure.value)


def test_parts_that_fail_or_arrive_out_of_turn_are_put_in_order(
    remote, publish, tmp_path, monkeypatch
):
    publish(0)
    here, there = (prep.open_dataset(place)["train"] for place in (tmp_path / "local", remote))
    asked = []

    def unsteady(self, *arguments, start, end, call=Bucket._call):
        asked.append(start)
        if start == 2000 and asked.count(start) == 1:
            raise Transient("HTTP 503")
        time.sleep(0.1 * (start % 1000 == 0))
        return call(self, *arguments, start=start, end=end)

    monkeypatch.setattr("prep.store.bucket._REQUEST_BYTES", 500)
    monkeypatch.setattr(Bucket, "_call", unsteady)
    assert there.shard_bytes(0) == here.shard_bytes(0)
    assert (asked.count(1500), asked.count(2000)) == (1, 2)


def test_a_run_from_a_bucket_is_extended_to_the_one_planned_on_a_disk(remote, publish, tmp_path):
    publish(0)
    flags = [*SMALL, "--schedule", "wsd", "--warmup", 2, "--shuffle-window", 2, "--out"]
    train(*flags, tmp_path / "planned", "--shards", tmp_path / "local", "--steps", 20)
    train(*flags, tmp_path / "run", "--shards", remote, "--steps", 10)
    publish(1)
    train("--out", tmp_path / "run", "--device", "cpu", "--extend", "--steps", 20)
    assert weights(tmp_path / "run") == weights(tmp_path / "planned")


def test_forked_workers_read_from_google_cloud_storage_with_the_default_settings(tmp_path):
    """gcsfs's default class asks over gRPC what kind of bucket it has, and then a fork hangs."""
    script = f"""
import os, pathlib, prep
from tests.support.hub import StandInHub
from tests.support.served import assert_same, serve
from trainer.data import prefetch

folder = pathlib.Path({str(write_shards(tmp_path / "counting", train=20))!r})
with StandInHub() as hub:
    serve(hub, folder)
    os.environ["STORAGE_EMULATOR_HOST"] = hub.url
    here, there = (
        prep.Batches(prep.open_dataset(place)["train"].rows(seq_len=32), 20, shuffle_window=2)
        for place in (folder, "gs://web/counting")
    )
    assert_same(there[0], here[0])
    for number, batch in enumerate(prefetch(there, 0, here.batches_per_epoch, workers=2)):
        assert_same(batch, here[number])
    print(number + 1)
"""
    assert "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ
    command = [*without_network(), sys.executable, "-c", script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 10
