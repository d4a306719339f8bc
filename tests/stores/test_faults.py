import base64
import gc
import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import prep
from prep.core.errors import TryLater
from prep.dataset import fetcher
from tests.support.corpus import manifest_of
from tests.support.plain_rows import epoch_key, windowed_epoch
from tests.support.served import assert_same, bins, cached_bytes, downloads, serve

pytestmark = pytest.mark.slow


def first_document(location):
    return prep.open_dataset(location)["train"][0].tolist()


def damage(hub, name, change):
    hub.put(f"counting/{name}", change(hub.web[f"counting/{name}"][0]))


@pytest.mark.parametrize("how", [500, 502, 503, 429, "drop"])
def test_passing_failures_of_any_request_are_retried(hub, url, folder, how):
    for pattern in "manifest", r"\.bin", r"\.idx":
        hub.fail(pattern, how, times=3)
    assert first_document(url) == first_document(folder)
    assert not any(fault.times for fault in hub.faults)


def test_a_dropped_download_goes_on_from_where_it_was(hub, url, folder, monkeypatch):
    monkeypatch.setattr("prep.store.web.CHUNK_BYTES", 100)
    hub.fail(r"\.bin", "drop", times=2)
    assert first_document(url) == first_document(folder)
    assert hub.bytes_sent(r"\.bin") < (folder / bins(folder)[0]).stat().st_size + 200


def test_a_request_that_gets_no_answer_is_made_again(hub, url, folder, monkeypatch):
    monkeypatch.setattr("prep.store.web._TIMEOUTS_S", (5, 0.3))
    hub.fail(r"\.bin", "hang")
    assert first_document(url) == first_document(folder)


def test_a_store_that_stays_down_says_to_try_later_and_a_later_read_works(hub, url, folder):
    split = prep.open_dataset(url)["train"]
    hub.fail(r"\.bin", 503, times=100)
    with pytest.raises(TryLater, match=f"Cannot reach {url}/{bins(folder)[0]}: .*503"):
        split[0]
    hub.faults.clear()
    assert split[0].tolist() == first_document(folder)


def test_readers_do_not_each_wait_out_a_dead_store_in_turn(hub, url, monkeypatch):
    monkeypatch.setattr("prep.store.remote.FIRST_WAIT_S", 0.01)
    splits = [prep.open_dataset(url)["train"] for _ in range(4)]
    hub.requests.clear()
    hub.fail("", 503, times=1000)
    with ThreadPoolExecutor(4) as pool:
        reads = [pool.submit(split.shard_bytes, 0) for split in splits]
    assert [type(read.exception()) for read in reads] == [TryLater] * 4
    assert len(hub.requests) < 4 * 8


def test_a_damaged_shard_is_warned_of_early_and_not_fetched_over_and_over(hub, url, folder, caplog):
    late = windowed_epoch([60] * 40, 8, epoch_key(0, 0, 0))[-1] // 60
    damage(hub, bins(folder)[late], lambda data: data[::-1])
    rows = prep.open_dataset(url)["train"].rows(mode="document")
    with pytest.raises(prep.DataError, match="failed its checksum"):
        for _ in prep.Batches(rows, 10, shuffle_window=8):
            time.sleep(0.002)
    assert caplog.text.count("will soon be needed") == 1
    assert downloads(hub, folder)[late] <= 9


def test_a_store_that_is_too_slow_is_given_up_on(hub, url, monkeypatch):
    monkeypatch.setattr(fetcher, "WAIT_FOR_FILE_S", 0.2)
    hub.fail(r"\.idx", "hang")
    with pytest.raises(TryLater, match="the store is too slow"):
        first_document(url)


@pytest.mark.parametrize("kind", ["bin", "idx", "docs"])
@pytest.mark.parametrize(
    "change",
    [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:-2], lambda data: b""],
    ids=["flipped", "short", "empty"],
)
def test_a_damaged_file_is_named_and_never_cached(hub, url, folder, kind, change):
    name = manifest_of(folder)["splits"]["train"]["shards"][0][kind]
    damage(hub, name, change)
    split = prep.open_dataset(url)["train"]
    with pytest.raises(prep.DataError, match=f"{name} failed its checksum"):
        split[0], split.origin(0)
    serve(hub, folder)
    assert (split[0].tolist(), split.origin(0).number) == (first_document(folder), 1)


@pytest.mark.parametrize("kind", ["bin", "idx"])
def test_a_maintenance_page_never_becomes_the_end_of_a_row(hub, url, folder, kind):
    """The last `concat` row of a shard reads a few tokens of the next."""
    shards = manifest_of(folder)["splits"]["train"]["shards"]
    last = shards[0]["tokens"] // 32
    assert shards[0]["tokens"] % 32
    damage(hub, shards[1][kind], lambda data: b"<html>Back soon</html>" * 500)
    with pytest.raises(prep.DataError, match=f"{shards[1][kind]} failed its checksum"):
        prep.open_dataset(url)["train"].rows(seq_len=32)[last]
    serve(hub, folder)
    assert_same(*(prep.open_dataset(at)["train"].rows(seq_len=32)[last] for at in (url, folder)))


def test_a_download_that_was_damaged_on_its_way_is_fetched_again(hub, url, folder):
    name = f"counting/{bins(folder)[0]}"
    good, answers = hub.web[name], iter([(bytes(len(hub.web[name][0])), True, True, True)])

    class DamagedOnce(dict):
        def get(self, path):
            return next(answers, good) if path == name else super().get(path)

    hub.web = DamagedOnce(hub.web)
    assert first_document(url) == first_document(folder)
    assert hub.bytes_sent(r"\.bin") == 2 * len(good[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b'"eos_id":256', b'"eos_id":255'),
        lambda data: data[:100],
        lambda data: b"<html>Sign in</html>",
        lambda data: b"[]",
        lambda data: b"\xff\xfe",
        lambda data: b"",
    ],
)
def test_a_manifest_that_does_not_match_its_version_is_refused(hub, url, change):
    damage(hub, "manifest.json", change)
    with pytest.raises(prep.DataError, match=r"manifest.json is damaged or is not a shardmill"):
        prep.open_dataset(url)


def test_a_version_that_gc_removed_is_named(hub, url, folder):
    split, version = prep.open_dataset(url)["train"], manifest_of(folder)["version"]
    hub.web.clear()
    with pytest.raises(prep.DataError, match=f"gone. `prep gc` may have removed version {version}"):
        split[0]
    with pytest.raises(prep.DataError, match=f"has no version {version}"):
        prep.open_dataset(f"{url}@{version}")
    with pytest.raises(prep.DataError, match=f"No dataset at {url}"):
        prep.open_dataset(url)


def test_after_a_power_cut_only_the_files_that_it_damaged_are_fetched_again(
    hub, url, folder, tmp_path
):
    def read(place):
        return [ids.tolist() for ids in prep.open_dataset(place)["train"]]

    assert read(url) == read(folder)
    gc.collect()  # As the end of the process would, this drops its maps.
    lost = (folder / bins(folder)[3]).read_bytes()
    for path in tmp_path.glob("cache/*/*.shard"):
        if path.read_bytes() == lost:
            path.write_bytes(bytes(len(lost)))
        os.utime(path, (0, 0))  # Last used before the machine started.
    hub.requests.clear()
    assert read(url) == read(folder)
    assert hub.bytes_sent("shards/") == len(lost)


def test_the_cache_may_be_deleted_while_it_is_in_use(url, folder, tmp_path):
    here, there = (
        prep.Batches(prep.open_dataset(place)["train"].rows(seq_len=32), 20, shuffle_window=3)
        for place in (folder, url)
    )
    for number in range(60):
        assert_same(there[number], here[number])
        if number % 20 == 10:
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert cached_bytes(tmp_path / "cache")


def test_credentials_reach_the_server_and_no_message(hub, url, folder, caplog):
    caplog.set_level(logging.DEBUG, "prep")
    secret = f"{url.replace('://', '://me:SECRET@')}?sig=SECRET"
    dataset = prep.open_dataset(secret)
    assert dataset["train"][0].tolist() == first_document(folder)
    login = f"Basic {base64.b64encode(b'me:SECRET').decode()}"
    assert {(r.headers["Authorization"], r.path[-11:]) for r in hub.requests} == {
        (login, "?sig=SECRET")
    }
    shown = [repr(dataset), dataset.path, repr(dataset["train"].rows())]
    for status in 403, 404, 503:
        hub.faults.clear()
        hub.fail("", status, times=100)
        for read in (lambda: dataset["train"][-1]), (lambda: prep.open_dataset(secret)):
            with pytest.raises(prep.ShardmillError, match=url) as failure:
                read()
            shown.append(str(failure.value))
    assert "SECRET" not in " ".join([*shown, caplog.text])


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://me:SECRET@127.0.0.1/data", "Cannot read a dataset at ftp://"),
        ("s3://key:SECRET@bucket/data", "cannot hold credentials"),
        ("s3://key:12/SECRET@bucket/data", "cannot hold credentials"),
        ("http://me:12/SECRET@127.0.0.1/data", "Percent-encode"),
        ("s3://bucket/data?X-Amz-Signature=SECRET", "has no query"),
        ("s3://", "malformed"),
        ("hf://SECRET", "hf://datasets/OWNER/NAME"),
    ],
)
def test_a_malformed_url_is_refused_and_not_quoted(hub, url, message):
    with pytest.raises(prep.UsageError, match=message) as refusal:
        prep.open_dataset(url)
    assert "SECRET" not in str(refusal.value)
