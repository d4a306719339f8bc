"""Common Crawl's lists of paths, on a stand-in."""

import gzip

import pytest

from prep.sources import crawl_lists
from prep.store import remote
from tests.support.commands import build, run_prep
from tests.support.crawls import wet
from tests.support.reading import built_texts, write

pytestmark = pytest.mark.slow

CRAWL = "crawl-data/CC-MAIN-2024-10"
TEXTS = {f"{CRAWL}/segments/1/wet/{n:02}.warc.wet.gz": [f"{n} a", f"{n} b"] for n in range(12)}
FILES = {path: gzip.compress(wet(texts)) for path, texts in TEXTS.items()}
LIST = gzip.compress("".join(f"{path}\n" for path in FILES).encode())
ALL = [text for texts in TEXTS.values() for text in texts]


@pytest.fixture(autouse=True)
def crawl(hub, monkeypatch):
    monkeypatch.setattr(crawl_lists, "COMMON_CRAWL", f"{hub.url}/web")
    monkeypatch.setattr(remote, "FIRST_WAIT_S", 0.0005)
    for path, data in FILES.items():
        hub.put(path, data)
    return hub.put(f"{CRAWL}/wet.paths.gz", LIST)


@pytest.fixture
def flags(tmp_path):
    return "--out", tmp_path / "out", "--tokenizer", "bytes", "--val-fraction", 0


def test_a_list_stands_for_its_files(crawl, flags, tmp_path):
    version = build(crawl, *flags)["version"]
    assert built_texts(tmp_path / "out") == ALL
    assert build(write(tmp_path / "wet.paths.gz", LIST), *flags)["version"] == version


def test_a_list_beside_a_downloaded_tree_names_the_files_there(hub, flags, tmp_path):
    for path, data in FILES.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / path, data)
    build(write(tmp_path / "wet.paths.gz", LIST), *flags)
    assert (built_texts(tmp_path / "out"), hub.requests) == (ALL, [])


def test_a_limit_asks_only_for_the_files_that_it_reaches(hub, crawl, flags, tmp_path):
    build(crawl, *flags, "--limit", 3, "--set", "shard.source_mb=0.001")
    assert built_texts(tmp_path / "out") == ALL[:3]
    asked = {request.path.rpartition("/")[2] for request in hub.requests}
    assert asked == {"wet.paths.gz", "00.warc.wet.gz", "01.warc.wet.gz"}


@pytest.mark.parametrize("status", [403, 429, 503])
def test_throttling_is_waited_out(hub, crawl, flags, tmp_path, status):
    hub.fail("wet.paths", status, times=12)
    hub.fail("03.warc", status, times=12, after=1)
    build(crawl, *flags)
    assert built_texts(tmp_path / "out") == ALL


def test_endless_throttling_is_no_matter_of_credentials(hub, crawl, flags):
    hub.fail("03.warc", 403, times=1000)
    done = run_prep("build", crawl, *flags)
    assert done.returncode == 75
    assert "throttling" in done.stderr and "credentials" not in done.stderr


def test_a_saved_error_page_is_no_list(flags, tmp_path):
    done = run_prep("build", write(tmp_path / "wet.paths.gz", "<Error>SlowDown</Error>"), *flags)
    assert done.returncode == 1 and "not a list" in done.stderr
