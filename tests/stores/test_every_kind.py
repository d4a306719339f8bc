"""What holds for every kind of store: as bytes, as a source, and as a dataset."""

import pickle
import random
import uuid

import fsspec
import pytest

import prep
from prep.store import Location, open_output, open_store
from tests.support.commands import build
from tests.support.corpus import manifest_of
from tests.support.reading import built_texts, jsonl, write
from tests.support.served import assert_same, bins, files_of, write_shards
from trainer.data import prefetch

pytestmark = pytest.mark.slow

S3 = pytest.param("s3", marks=pytest.mark.interop)
URLS = [S3, "web", "hub"]
PLACES = ["disk", *URLS]
KINDS = [*PLACES, "memory"]  # The last stands for any other of fsspec's drivers.

NOISE = random.Random(0).randbytes(700_000)
FILES = {
    "a.bin": NOISE,
    "empty": b"",
    "sub/é [1].txt": b"one\ntwo\n",
    "sub/in/c": b"c",
    "subway": b"",
}


@pytest.fixture
def upload(kind, request, hub, tmp_path):
    """Adds files to one folder, with the store's own tool, and returns the folder's location."""
    folder, everything = uuid.uuid4().hex, {}
    s3_client = request.getfixturevalue("s3_client") if kind == "s3" else None

    def upload(files):
        for name, data in files.items():
            everything[path := f"{folder}/{name}"] = data
            if kind == "disk":
                write(tmp_path / path, data)
            elif kind == "s3":
                s3_client.put_object(Bucket="bucket", Key=path, Body=data)
            elif kind == "web":
                hub.put(path, data)
            elif kind == "memory":
                fsspec.filesystem("memory").pipe_file(f"/bucket/{path}", data)
        if kind == "hub":
            hub.add("me/corpus", everything)
        roots = {"disk": tmp_path, "web": f"{hub.url}/web", "hub": "hf://datasets/me/corpus"}
        return f"{roots.get(kind, f'{kind}://bucket')}/{folder}"

    return upload


@pytest.fixture
def store(upload):
    return open_store(Location.of(upload(FILES)))


@pytest.mark.parametrize("kind", KINDS)
def test_files_are_read_whole_and_in_ranges(store):
    for name, data in FILES.items():
        assert (store.read(name), store.stat(name).size) == (data, len(data))
    with store.open("a.bin") as file:
        for start, size in (600_000, 200_000), (5, 10), (15, 400_000):
            file.seek(start)
            assert file.read(size) == NOISE[start : start + size]
    with store.open("sub/é [1].txt") as file:
        assert list(file) == [b"one\n", b"two\n"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_file_is_told_from_an_empty_one(store):
    assert (store.read("absent"), store.stat("absent"), store.stat("sub")) == (None, None, None)
    with pytest.raises(FileNotFoundError):
        store.open("absent")


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_lists_its_files_or_says_that_it_cannot(store, kind):
    assert store.can_list == (kind != "web")
    if not store.can_list:
        with pytest.raises(prep.UsageError, match="Cannot list"):
            store.sizes()
        return
    assert store.sizes() == {name: len(data) for name, data in FILES.items()}
    assert store.sizes("sub") == {"sub/é [1].txt": 8, "sub/in/c": 1}
    assert store.sizes("absent") == store.sizes("subway") == store.child("absent").sizes() == {}
    assert sorted(store.top_level()) == ["a.bin", "empty", "sub", "subway"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_reaches_other_folders_and_other_processes(store):
    assert pickle.loads(pickle.dumps(store.child("sub").child("in"))).read("c") == b"c"
    assert store.child("absent").sibling("sub").read("in/c") == b"c"


@pytest.mark.parametrize("kind", ["disk", S3])
def test_an_output_is_swapped_only_if_nobody_else_changed_it(upload):
    store = open_output(upload({"old": b"old"}))
    with store.lock():
        store.put("sub/new", b"new")
        store.swap("current", b"one", None)
        with pytest.raises(prep.TryLater, match="meanwhile"):
            store.swap("current", b"three", b"two")
        store.delete(["old", "absent"])
        with pytest.raises(prep.TryLater, match="holds the lock"), open_output(store.url).lock():
            pass
    assert [store.read(name) for name in ("old", "sub/new", "current")] == [None, b"new", b"one"]


@pytest.mark.parametrize("kind", ["web", "hub", "memory"])
def test_a_store_that_cannot_be_built_in_says_so_before_any_request(store, hub):
    assert not store.can_write
    for change in (
        store.lock,
        lambda: store.swap("a", b"", None),
        lambda: open_output(store.location),
    ):
        with pytest.raises(prep.UsageError, match=f"Cannot write to {store.url}: .* s3://"):
            change()
    assert not hub.requests


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_source_builds_the_dataset_of_a_disk_and_again_when_it_changes(upload, tmp_path):
    texts = [f"Document {number}." for number in range(200)]
    options = "--tokenizer", "bytes", "--val-fraction", 0, "--set", "shard.source_mb=0.001"
    here = build(write(tmp_path / "a.jsonl", jsonl(texts)), "--out", tmp_path / "here", *options)
    command = f"{upload({'a.jsonl': jsonl(texts)})}/a.jsonl", "--out", tmp_path / "there", *options
    assert build(*command)["version"] == here["version"]
    assert build(*command)["status"] == "unchanged"
    upload({"a.jsonl": jsonl(texts[::-1])})
    build(*command)
    assert built_texts(tmp_path / "there") == texts[::-1]


def batches_of(location, **pack):
    return prep.Batches(prep.open_dataset(location)["train"].rows(**pack), 20, shuffle_window=3)


@pytest.mark.parametrize("kind", URLS)
@pytest.mark.parametrize(
    "pack",
    [
        {"mode": "document", "seq_len": 64},
        {"mode": "concat", "seq_len": 32},
        {"mode": "concat", "seq_len": 2000},  # A row spans up to three shards.
        {"mode": "concat", "seq_len": 32, "stride": 20},
        {"mode": "best_fit", "seq_len": 64},
    ],
    ids=str,
)
def test_a_url_gives_the_batches_of_a_disk(upload, folder, pack):
    here, there = batches_of(folder, **pack), batches_of(upload(files_of(folder)), **pack)
    for number in range(here.batches_per_epoch + 3):
        assert_same(there[number], here[number])


@pytest.mark.parametrize("kind", URLS)
def test_forked_workers_read_the_batches_of_a_disk(upload, folder):
    here, there = batches_of(folder, seq_len=64), batches_of(upload(files_of(folder)), seq_len=64)
    assert_same(there[0], here[0])
    for number, batch in enumerate(prefetch(there, 0, here.batches_per_epoch, workers=2)):
        assert_same(batch, here[number])


@pytest.mark.parametrize("kind", PLACES)
def test_an_older_version_is_found_by_its_digits(upload, kind, tmp_path):
    folders = [write_shards(tmp_path / str(seed), train=2, seed=seed) for seed in range(2)]
    old, new = (manifest_of(folder)["version"] for folder in folders)
    location, _ = (upload(files_of(folder)) for folder in folders)
    assert prep.open_dataset(f"{location}/").version == new
    assert prep.open_dataset(f"{location}@{new[:6]}").version == new
    assert prep.open_dataset(f"{location}@{old}").version == old
    if kind == "web":
        with pytest.raises(prep.UsageError, match="Give all 16 digits"):
            prep.open_dataset(f"{location}@{old[:6]}")
    else:
        assert prep.open_dataset(f"{location}@{old[:6]}").version == old


@pytest.mark.parametrize("kind", URLS)
@pytest.mark.parametrize("left", [0, 700, 1000])
def test_a_file_that_was_cut_is_named_as_damaged(upload, folder, monkeypatch, left):
    monkeypatch.setattr("prep.store.bucket._REQUEST_BYTES", 500)
    files, name = files_of(folder), bins(folder)[0]
    split = prep.open_dataset(upload(files | {name: files[name][:left]}))["train"]
    with pytest.raises(prep.DataError, match=f"{name} failed .* the store's copy is damaged"):
        split[0]


@pytest.mark.parametrize(
    ("text", "address", "version", "request_url"),
    [
        ("data/news@1f", "data/news", "1f", None),
        ("file:///data/me@home", "/data/me@home", None, None),
        ("S3://bucket/news@1f/", "s3://bucket/news", "1f", None),
        (f"hf://datasets/o/n@{'a' * 40}", f"hf://datasets/o/n@{'a' * 40}", None, None),
        ("https://a:b@host/x@1f?c=@d", "https://host/x", "1f", "https://a:b@host/x/f?c=@d"),
        ("https://host/x/?c=@1f", "https://host/x", None, "https://host/x/f?c=@1f"),
    ],
)
def test_a_location_is_split_from_its_version_and_credentials(text, address, version, request_url):
    location = Location.parse(text)
    assert (location.address, location.version) == (address, version)
    assert location.with_credentials("f") == (request_url or f"{address}/f")
