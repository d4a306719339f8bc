"""The real s3fs driver against a small S3 server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest

from prep.core.errors import DataError, UsageError
from prep.recipe.settings import SourceSettings
from prep.sources import is_unchanged, list_sources
from tests.support.archives import tar, zipped
from tests.support.commands import build, run_prep
from tests.support.hub import parquet
from tests.support.reading import COMPRESS, built_texts, jsonl, listed

pytestmark = pytest.mark.slow

s3fs = pytest.importorskip("s3fs")

TEXTS = [f"Document {number}." for number in range(300)]


def etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class Bucket(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        bucket, _, key = unquote(url.path[1:]).partition("/")
        if bucket == "unsupported":
            self.answer(501, b"<Error><Code>NotImplemented</Code></Error>")
        elif bucket != "bucket":
            self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        elif not key:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            entries = [
                f"<Contents><Key>{key}</Key><Size>{len(data)}</Size><ETag>{etag(data)}</ETag>"
                "</Contents>"
                for key, data in sorted(objects.items())
                if key.startswith(prefix)
            ]
            body = f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries)}"
            self.answer(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())
        elif key not in objects:
            self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")
        elif self.headers["Range"]:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.answer(206, objects[key][first : last + 1])
        else:
            self.answer(200, objects[key])

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", etag(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def objects(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects = {
            "corpus/a.jsonl": jsonl(TEXTS[:100]),
            "corpus/b [1].parquet": parquet(TEXTS[100:200], 20),
            "corpus/more/c.jsonl.zst": COMPRESS["zst"](jsonl(TEXTS[200:])),
            "corpus/README.md": b"About.",
            "corpus/.partial/d.jsonl": b"{",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        options = {"endpoint_url": endpoint, "key": "key", "secret": "SECRET"}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield server.objects
        server.shutdown()


def test_a_prefix_is_built_and_then_rebuilt_by_etag(objects, tmp_path):
    arguments = "s3://bucket/corpus", "--out", tmp_path, "--tokenizer", "bytes"
    arguments += "--val-fraction", 0, "--set", "shard.source_mb=0.001"
    build(*arguments)
    assert built_texts(tmp_path) == TEXTS
    assert build(*arguments)["status"] == "unchanged"
    objects["corpus/more/c.jsonl.zst"] = jsonl(["New."])
    assert build(*arguments)["units"]["built"] == 1
    assert built_texts(tmp_path) == [*TEXTS[:200], "New."]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("corpus/b [1].parquet", ["b [1].parquet"]),
        ("corpus/**/*.jsonl*", ["a.jsonl", "more/c.jsonl.zst"]),
        ("corpus/more/", ["c.jsonl.zst"]),
    ],
)
def test_files_folders_and_patterns(objects, entry, expected):
    assert [file.path for file in listed(f"s3://bucket/{entry}")] == expected


def test_a_replaced_or_deleted_object_is_noticed(objects):
    (file,) = listed("s3://bucket/corpus/*.jsonl")
    assert is_unchanged(file)
    objects["corpus/a.jsonl"] = objects["corpus/a.jsonl"].upper()
    assert not is_unchanged(file)
    del objects["corpus/a.jsonl"]
    assert not is_unchanged(file)


@pytest.mark.parametrize(
    ("url", "kind", "message"),
    [
        ("s3://bucket/absent.jsonl", UsageError, "does not exist"),
        ("s3://bucket/corpus/*.csv", UsageError, "matches no file"),
        ("s3://closed/a.jsonl", DataError, "access is denied"),
        ("s3://key:SECRET/x@bucket/a.jsonl", UsageError, "cannot hold credentials"),
    ],
)
def test_mistakes_are_explained(objects, url, kind, message):
    with pytest.raises(kind, match=message) as caught:
        listed(url)
    assert "SECRET" not in str(caught.value)


def test_a_request_that_the_store_does_not_support_is_not_tried_later(objects):
    with pytest.raises(DataError, match="HTTP 501"):
        listed("s3://unsupported/a.jsonl")


def test_a_build_to_a_store_that_lacks_a_feature_is_not_tried_later(objects, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", fsspec.config.conf["s3"]["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
    done = run_prep("build", "s3://bucket/corpus", "--out", "s3://unsupported/out")
    assert (done.returncode, "conditional writes" in done.stderr) == (1, True)


@pytest.mark.parametrize("entry", ["table", "table/*/*.parquet", "table/day=1"])
def test_a_delta_table_in_a_bucket_gives_its_newest_version(objects, entry):
    objects |= {f"table/day=1/{name}.parquet": parquet([name]) for name in ("old", "new")}
    objects[f"table/_delta_log/{0:020}.json"] = b'{"add": {"path": "day=1/old.parquet"}}'
    objects[f"table/_delta_log/{1:020}.json"] = (
        b'{"add": {"path": "day=1/new.parquet"}}\n{"remove": {"path": "day=1/old.parquet"}}'
    )
    assert [file.shown for file in listed(f"s3://bucket/{entry}")] == [
        "s3://bucket/table/day=1/new.parquet"
    ]


def test_split_names_and_exclude_apply_in_a_bucket(objects):
    names = "train-0", "train-1", "test"
    objects |= {f"clone/{name}.jsonl": jsonl([name]) for name in names}
    settings = SourceSettings(train=("s3://bucket/clone",), exclude=("*-1.*",))
    assert [f.path for f in list_sources(settings, "/nowhere").splits["train"]] == ["train-0.jsonl"]


def test_a_prefix_of_archives_is_read_as_folders(objects, tmp_path):
    objects["packed/a.tar.zst"] = tar({"x.jsonl": jsonl(TEXTS[:100])}, codec="zst")
    objects["packed/b.zip"] = zipped({"x.parquet": parquet(TEXTS[100:], 20)})
    build("s3://bucket/packed", "--out", tmp_path, "--tokenizer", "bytes", "--val-fraction", 0)
    assert built_texts(tmp_path) == TEXTS
