import base64
import io
import logging
import random
import sys
import time
import traceback

import pytest

from prep import readers
from prep.core.errors import DataError, TryLater, UsageError
from prep.recipe.settings import SourceSettings
from prep.sources import is_unchanged, open_file
from tests.support.commands import build, run_prep
from tests.support.hub import StandInHub, parquet
from tests.support.reading import COMPRESS, built_texts, jsonl, listed, read_all

pytestmark = pytest.mark.slow

TEXTS = [f"Document {number}." for number in range(200)]
NOISE = random.Random(0).randbytes(12_000_000)


def with_secrets(url):
    return url.replace("://", "://ada:SECRET1@") + "?X-Amz-Signature=SECRET2"


@pytest.mark.parametrize(
    "server", [{}, {"ranges": False}, {"ranges": False, "length": False, "etag": False}], ids=str
)
@pytest.mark.parametrize("name", ["a.jsonl", "é [1].jsonl.gz", "a.parquet"])
def test_files_are_read_from_plain_servers_too(hub, name, server):
    data = parquet(TEXTS, 20) if "parquet" in name else jsonl(TEXTS)
    url = hub.put(name, COMPRESS["gz"](data) if name.endswith("gz") else data, **server)
    got = read_all(url, unit_bytes=1000)
    assert got.texts == TEXTS
    assert (got.pieces > 1) == (not server and not name.endswith("gz"))
    assert [(file.path, is_unchanged(file)) for file in listed(url)] == [(name, True)]


def test_an_empty_file_has_no_records(hub):
    assert read_all(hub.put("a.jsonl", b"")).texts == []


@pytest.mark.parametrize("ranges", [True, False])
def test_seeks_and_reads_match_a_local_file(hub, ranges):
    (file,) = listed(hub.put("a", NOISE, ranges=ranges))
    chance, reference = random.Random(1), io.BytesIO(NOISE)
    with open_file(file, 5_000_000) as stream:
        for _ in range(25):
            if chance.random() < 0.5:
                place = chance.randrange(len(NOISE))
                assert stream.seek(place) == reference.seek(place)
            size = chance.choice([0, 1, 1000, 300_000, 3_000_000])
            assert stream.read(size) == reference.read(size)


def test_a_whole_file_takes_few_requests_and_is_fetched_ahead(hub):
    (file,) = listed(hub.put("a.txt", NOISE))
    with open_file(file) as stream:
        data = stream.read(1000) + stream.read(300_000)
        while hub.bytes_sent() < 5_000_000:  # Arrives though nobody is reading.
            time.sleep(0.01)
        data += stream.read()
    assert data == NOISE
    assert len(hub.requests) <= 5
    assert hub.bytes_sent() == len(NOISE) + 1


def test_a_piece_is_not_fetched_past_its_end(hub):
    (file,) = listed(hub.put("a.jsonl", jsonl(["x" * 1000] * 9000)))
    survey = readers.survey(file, SourceSettings(), 3_000_000)
    assert hub.bytes_sent() < 1_200_000
    hub.requests.clear()
    start, end = survey.borders[1:3]
    with readers.open_range(file, survey.options, start, end) as reader:
        assert sum(map(len, readers.read(reader))) > 2900
    assert hub.bytes_sent() == end - start


@pytest.mark.parametrize("fault", [429, 500, 503, "drop"])
@pytest.mark.parametrize("ranges", [True, False])
def test_passing_faults_are_retried(hub, fault, ranges):
    (file,) = listed(hub.put("a", NOISE, ranges=ranges))
    hub.fail("/web/a", fault, times=3, after=int(ranges))
    with open_file(file) as stream:
        assert stream.read(1000) + stream.read() == NOISE
    assert hub.faults[0].times == 0


@pytest.mark.parametrize("headers", [{"Retry-After": "7"}, {"RateLimit": '"api";r=0;t=7'}])
def test_waits_double_and_heed_the_server(hub, monkeypatch, headers):
    url, waits = hub.put("a", b"one"), []
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.fail("/web/a", 503, times=3)
    hub.fail("/web/a", 429, headers=headers)
    listed(url)
    assert waits == [0.001, 0.002, 0.004, 7]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_lasting_outage_is_not_mistaken_for_damage(hub, name):
    texts = [NOISE[at : at + 5000].hex() for at in range(0, 2_000_000, 5000)]
    data = parquet(texts, 50) if "parquet" in name else jsonl(texts)
    (file,) = listed(hub.put(name, COMPRESS["gz"](data, 1) if name.endswith("gz") else data))
    options = readers.survey(file, SourceSettings(), 10**9).options
    hub.fail("/web/", 503, times=100, after=1)
    with (
        pytest.raises(TryLater, match="HTTP 503"),
        readers.open_range(file, options, 0, file.size) as reader,
    ):
        list(readers.read(reader))


def test_a_changed_file_is_noticed_and_never_mixed_with_the_old(hub):
    url = hub.put("a", b"one")
    (file,) = listed(url)
    assert listed(with_secrets(url))[0].signature == file.signature
    hub.put("a", b"two")
    assert not is_unchanged(file)
    with pytest.raises(TryLater, match="changed"), open_file(file) as stream:
        stream.read()
    hub.web.clear()
    assert not is_unchanged(file)


def test_a_file_without_a_validator_is_never_taken_as_known(hub):
    url = hub.put("a", b"one", etag=False)
    assert listed(url)[0].signature != listed(url)[0].signature


def test_urls_that_differ_only_in_their_queries_are_both_read(hub):
    url = hub.put("get", b"one")
    assert len({file.path for file in listed(f"{url}?id=1", f"{url}?id=2")}) == 2


def test_a_redirect_to_another_host_is_not_given_the_password(hub):
    with StandInHub() as other:
        hub.fail("/web/a", 302, times=100, headers={"Location": other.put("b.jsonl", jsonl(TEXTS))})
        assert read_all(with_secrets(f"{hub.url}/web/a")).texts == TEXTS
        assert not any("Authorization" in request.headers for request in other.requests)


def test_credentials_reach_the_server_and_nothing_else(hub, tmp_path):
    url = with_secrets(hub.put("a.jsonl", jsonl(TEXTS) + b"{broken\n"))
    hub.fail("/web/", 500, after=1)
    options = "--out", tmp_path / "out", "--tokenizer", "bytes"
    runs = [run_prep("build", url, *options, *more) for more in ((), ("--max-bad", 1))]
    hub.web.clear()
    runs.append(run_prep("build", url, *options))
    assert [run.returncode for run in runs] == [1, 0, 1]
    assert (
        hub.requests[-1]
        .headers["Authorization"]
        .endswith(base64.b64encode(b"ada:SECRET1").decode())
    )
    assert not any("SECRET" in run.stdout + run.stderr for run in runs)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"SECRET" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(403, DataError), (503, TryLater), ("closed", TryLater), ("malformed", UsageError)],
)
def test_errors_hold_no_credentials(hub, caplog, fault, kind):
    caplog.set_level(logging.INFO)
    url = with_secrets(hub.put("a", b"one"))
    assert "SECRET" not in repr(listed(url))
    if fault == "closed":
        with StandInHub() as gone:
            url = with_secrets(gone.put("a", b"one"))
    elif fault == "malformed":
        url = url.replace("SECRET1", "SECRET1/x")
    else:
        hub.fail("/web/", fault, times=100)
    with pytest.raises(kind) as caught:
        listed(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_an_unchanged_file_is_not_downloaded_again(hub, tmp_path):
    arguments = hub.put("a.jsonl", jsonl(TEXTS)), "--out", tmp_path / "out", "--tokenizer", "bytes"
    build(*arguments)
    hub.requests.clear()
    assert build(*arguments)["status"] == "unchanged"
    assert hub.bytes_sent() <= 2


def test_a_trial_downloads_little(hub, tmp_path):
    data = jsonl([f"{number:01000}" for number in range(1000)]) * 60
    urls = [hub.put(name, data) for name in ("a.jsonl", "b.jsonl")]
    done = build(*urls, "--out", tmp_path / "out", "--tokenizer", "bytes", "--limit", 10)
    assert done["records"]["kept"] == 10
    assert hub.bytes_sent("a.jsonl") < len(data) / 2
    assert hub.bytes_sent("b.jsonl") <= 1


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UsageError, match="the extra `gcs`"):
        listed("gs://bucket/a.jsonl")


def test_a_query_that_chooses_the_file_is_part_of_its_identity(hub, tmp_path):
    """Many servers give every answer the same date, or the same weak ETag."""
    options = "--out", tmp_path, "--tokenizer", "bytes", "--val-fraction", 0
    for number in 1, 2:
        url = hub.put("get.jsonl", jsonl([f"Text {number}."]), etag="same")
        build(f"{url}?id=SECRET{number}", *options)
        assert built_texts(tmp_path) == [f"Text {number}."]
    assert not any(b"SECRET" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    "signed",
    [
        "X-Amz-Algorithm=A&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Signature={0}",
        "X-Goog-Date={0}&X-Goog-Expires={0}&X-Goog-Signature={0}",
        "AWSAccessKeyId={0}&Expires={0}&Signature={0}",
        "Policy={0}&Signature={0}&Key-Pair-Id={0}",
        "sv={0}&st={0}&se={0}&sp=r&sig={0}",
    ],
)
def test_a_signature_is_not_part_of_a_files_identity(hub, signed):
    url = hub.put("a", b"one", etag="tag")

    def identity(query):
        return listed(f"{url}?{query}")[0].signature

    assert identity(signed.format(1)) == listed(url)[0].signature == f'{url}:"tag":3'
    assert identity(f"id=1&{signed.format(1)}") == identity(f"{signed.format(2)}&id=1")
    assert identity(f"id=1&{signed.format(1)}") != identity(f"id=2&{signed.format(1)}")
    assert identity("policy=1&st=1") != identity("policy=2&st=1")


class GoogleError(Exception):
    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (OSError("Forbidden: b/bucket/o/a\nSECRET"), DataError),
        (ValueError("Bad Request: b/bucket/o/a\nSECRET is invalid"), DataError),
        (GoogleError(401), DataError),
        (GoogleError(503), TryLater),
        (ConnectionResetError(), TryLater),
    ],
    ids=repr,
)
def test_only_a_stores_passing_errors_mean_try_later(hub, monkeypatch, error, kind):
    """The errors are those that gcsfs raises."""

    def info(*args, **options):
        raise error

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.info", info)
    with pytest.raises(kind) as caught:
        listed("memory://bucket/a.jsonl")
    assert "SECRET" not in str(caught.value)
