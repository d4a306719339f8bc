import gzip
import json
import time

import pytest
import xxhash

from prep.core.errors import TryLater
from prep.store import open_output
from prep.versions.gc import collect
from tests.support.commands import run_prep, spawn_prep
from tests.support.corpus import (
    SMALL_UNITS,
    build_small,
    jsonl,
    published,
    sentences,
    texts_of,
    write_jsonl,
)
from tests.support.faults import Trap
from tests.support.s3 import SECRET

pytestmark = pytest.mark.interop

SETTINGS = ("--set", "clean.dedup=true", "--set", "pack.mode=best_fit", "--val-fraction", 0.1)


def key(url):
    return {"Bucket": "bucket", "Key": url.removeprefix("s3://bucket/")}


def test_ray_builds_from_and_to_a_bucket_what_a_disk_would_hold(s3_client, remote, tmp_path):
    files = {"a.jsonl": jsonl(sentences(200)), "b.jsonl.gz": gzip.compress(jsonl(sentences(250)))}
    for name, data in files.items():
        s3_client.put_object(**key(f"{remote}/in/{name}"), Body=data)
        (tmp_path / name).write_bytes(data)
    build_small(tmp_path / "*.jsonl*", tmp_path / "local", *SETTINGS)
    build_small(f"{remote}/in", f"{remote}/out", *SETTINGS, "--executor", "ray", run=spawn_prep)

    assert run_prep("verify", f"{remote}/out").returncode == 0
    assert run_prep("sync", f"{remote}/out", tmp_path / "copy").returncode == 0
    assert published(tmp_path / "copy") == published(tmp_path / "local")
    assert build_small(f"{remote}/in", f"{remote}/out", *SETTINGS)["status"] == "unchanged"

    s3_client.put_object(
        **key(f"{remote}/in/b.jsonl.gz"), Body=gzip.compress(jsonl(sentences(260)))
    )
    assert build_small(f"{remote}/in", f"{remote}/out", *SETTINGS)["units"]["built"] == 1


def test_sync_up_then_roll_back_and_collect(s3_client, remote, tmp_path):
    versions = []
    for night in range(3):
        source = write_jsonl(tmp_path / "in.jsonl", sentences(100, night))
        versions.append(build_small(source, tmp_path / "out", "--val-fraction", 0)["version"])
        assert run_prep("sync", tmp_path / "out", remote).returncode == 0
    assert run_prep("sync", tmp_path / "out", remote).stdout.startswith("Copied 0 files")

    run_prep("rollback", remote)
    run_prep("gc", remote, "--keep", 1)
    listed = json.loads(run_prep("versions", remote, "--json").stdout)
    assert [entry["version"] for entry in listed] == versions[1:]
    shards = s3_client.list_objects_v2(Bucket="bucket", Prefix=key(remote)["Key"] + "/shards/")
    assert len(shards["Contents"]) == 2 * 2 * 3
    run_prep("sync", remote, tmp_path / "back")
    assert texts_of(tmp_path / "back") == sentences(100, 1)


def test_a_purge_erases_an_excluded_document_from_a_bucket(s3_client, remote, tmp_path):
    texts, listed = sentences(200), tmp_path / "takedowns.txt"
    source = write_jsonl(tmp_path / "in.jsonl", texts + texts[7:8])

    def objects_holding_it():
        ids = texts[7].encode().decode("latin-1").encode("utf-16-le")  # A byte in each uint16.
        objects = s3_client.list_objects_v2(Bucket="bucket", Prefix=key(remote)["Key"])["Contents"]
        bodies = (
            s3_client.get_object(Bucket="bucket", Key=each["Key"])["Body"] for each in objects
        )
        return sum(ids in body.read() for body in bodies)

    build_small(source, remote, *SETTINGS)
    listed.write_text(xxhash.xxh3_128_hexdigest(texts[7].encode()))
    done = build_small(source, remote, *SETTINGS, "--set", f"clean.exclude={listed}")
    assert (done["units"]["built"], objects_holding_it()) == (2, 2)
    listed.unlink()
    assert "holds the excluded document" in run_prep("rollback", remote).stderr
    assert run_prep("gc", remote, "--purge").returncode == 0
    assert (objects_holding_it(), run_prep("verify", remote).returncode) == (0, 0)


@pytest.mark.parametrize("before", [None, b"old"])
def test_the_server_refuses_a_manifest_that_lost_a_race(s3_client, remote, monkeypatch, before):
    storage = open_output(remote)
    if before:
        storage.put("manifest.json", before)
    call = storage.call

    def overtaken(operation, name, **arguments):
        if operation == "put_object":
            s3_client.put_object(**key(f"{remote}/manifest.json"), Body=b"theirs")
        return call(operation, name, **arguments)

    monkeypatch.setattr(storage, "call", overtaken)
    with pytest.raises(TryLater):
        storage.swap("manifest.json", b"ours", before)
    assert storage.read("manifest.json") == b"theirs"


def test_the_lock_stops_a_second_build_and_does_not_outlive_a_killed_one(remote, tmp_path):
    trap = Trap(tmp_path / "trap")
    source = write_jsonl(tmp_path / "in.jsonl", [*sentences(110), "TRAP"])
    with trap.holding(source, "--out", remote, *SMALL_UNITS) as (first, _):
        assert run_prep("build", source, "--out", remote, *SMALL_UNITS).returncode == 75
        first.kill()
        first.wait()
    assert build_small(source, remote, *trap.args)["units"]["built"] == 1


def test_another_machines_lock_lapses(s3_client, remote, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", sentences(5))
    build_small(source, remote)
    s3_client.put_object(**key(f"{remote}/lock"), Body=b'{"host": "elsewhere", "pid": 1}')
    assert run_prep("gc", remote, "--keep", 1).returncode == 75
    monkeypatch.setattr("prep.store.s3._EXPIRY_SECONDS", 0)
    time.sleep(1.1)
    assert run_prep("gc", remote, "--keep", 1).returncode == 0


def test_wrong_credentials_or_bucket_are_explained(remote, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", sentences(5))
    done = run_prep("build", source, "--out", "s3://absent/x", *SMALL_UNITS)
    assert (done.returncode, "no bucket absent" in done.stderr) == (2, True)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"not-{SECRET}")
    done = run_prep("build", source, "--out", remote, *SMALL_UNITS)
    assert (done.returncode, "credentials" in done.stderr) == (1, True)
    assert SECRET not in done.stderr


def test_a_build_that_is_refused_the_lock_leaves_the_run_log_alone(s3_client, remote, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", sentences(5))
    build_small(source, remote)
    before = open_output(remote).read("runs.jsonl")
    s3_client.put_object(**key(f"{remote}/lock"), Body=b'{"host": "elsewhere", "pid": 1}')
    assert run_prep("build", source, "--out", remote, *SMALL_UNITS).returncode == 75
    assert open_output(remote).read("runs.jsonl") == before


def test_two_commands_that_log_at_once_both_keep_their_line(remote, monkeypatch):
    storage, theirs = open_output(remote), ["theirs"]
    storage.add_line("runs.jsonl", "first")
    call = storage.call

    def overtaken(operation, name, **arguments):
        if operation == "put_object" and theirs:
            open_output(remote).add_line(name, theirs.pop())
        return call(operation, name, **arguments)

    monkeypatch.setattr(storage, "call", overtaken)
    storage.add_line("runs.jsonl", "ours")
    assert storage.read("runs.jsonl") == b"first\ntheirs\nours\n"


@pytest.mark.parametrize("released", [False, True])
def test_a_command_that_lost_its_lease_neither_deletes_nor_publishes(
    s3_client, remote, tmp_path, released
):
    for night in range(2):
        build_small(write_jsonl(tmp_path / "in.jsonl", sentences(5, night)), remote)
    storage = open_output(remote)
    with storage.lock():
        s3_client.put_object(**key(f"{remote}/lock"), Body=b'{"host": "elsewhere", "pid": 1}')
        if released:
            s3_client.delete_object(**key(f"{remote}/lock"))
        before = storage.sizes()
        with pytest.raises(TryLater, match="lost the lock"):
            collect(storage, 1)
        with pytest.raises(TryLater, match="lost the lock"):
            storage.swap("manifest.json", b"ours", storage.read("manifest.json"))
    assert storage.sizes() == before


def test_a_mix_is_built_rolled_back_and_collected_in_a_bucket(remote, tmp_path):
    recipe = tmp_path / "mix.toml"
    table = '[sources.{0}]\ntrain = "{0}.jsonl"\nweight = 1\n'
    recipe.write_text(table.format("web") + table.format("code"))
    write_jsonl(tmp_path / "web.jsonl", sentences(60))
    write_jsonl(tmp_path / "code.jsonl", sentences(70))
    first = build_small(recipe, remote, *SETTINGS)["version"]
    assert build_small(recipe, tmp_path / "local", *SETTINGS)["version"] == first
    assert "in web@" in run_prep("dropped", remote, "--limit", 1).stdout
    write_jsonl(tmp_path / "web.jsonl", sentences(50))
    build_small(recipe, remote, *SETTINGS)

    for args in ("rollback", remote), ("gc", f"{remote}/web", "--keep", 1):
        assert run_prep(*args).returncode == 0
    for args in ("gc", remote, "--keep", 1), ("verify", f"{remote}@{first[:6]}"):
        assert run_prep(*args).returncode == 0
    assert run_prep("sync", remote, tmp_path / "copy").returncode == 0
    for name in "web", "code":
        assert published(tmp_path / "copy" / name) == published(tmp_path / "local" / name)
