import gzip
import json

import pytest

from tests.support.commands import build, run_prep
from tests.support.reading import built_texts, write

HOSTS = "fe80::1%lo0 localhost\nff02::1 ip6-allnodes\n0.0.0.0 ads.example ads.news.example\n"
DOMAINS = f"# Mine\r\nSpam.example\r\n{HOSTS}*.junk.example\nbücher.example"
VERDICTS = {
    "http://spam.example": "domain",
    "https://me@WWW.spam.example.:8080/a": "domain",
    "ads.news.example/a": "domain",
    "http://a.b.junk.example/": "domain",
    "http://xn--bcher-kva.example/": "domain",
    "http://news.example/Best_CASINO?a": "word",
    "http://news.example/free%20money": "word",
    "http://news.example/?from=spam.example": None,
    "http://nospam.example/casinos/free/a/money": None,
    "http://spam.example.org/": None,
    "http://[broken": None,
    None: None,
}


@pytest.fixture
def flags(tmp_path):
    records = [json.dumps({"text": str(url), "url": url}) + "\n" for url in VERDICTS]
    write(tmp_path / "pages.jsonl", "".join(records))
    write(tmp_path / "domains.gz", gzip.compress(DOMAINS.encode()))
    write(tmp_path / "words", "casino\nfree-money\n")
    recipe = """[source]
        train = ["pages.jsonl"]
        val_fraction = 0
        [clean]
        steps = [{ step = "url", domains = "domains.gz", words = "words" }]"""
    return write(tmp_path / "a.toml", recipe), "--out", tmp_path / "out", "--tokenizer", "bytes"


def test_pages_go_by_their_domain_or_a_word_of_their_address(flags, tmp_path):
    dropped = build(*flags)["records"]["dropped"]
    assert (dropped["url.domain"], dropped["url.word"]) == (5, 2)
    assert built_texts(tmp_path / "out") == [str(url) for url in VERDICTS if not VERDICTS[url]]


def test_an_edited_list_builds_again(flags, tmp_path):
    build(*flags)
    write(tmp_path / "words", "casino\n")
    assert build(*flags)["records"]["dropped"]["url.word"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("domains.gz", gzip.compress(b"http://spam.example/a\n"), "is not a domain"),
        ("words", "# Nothing\n", "is empty"),
        ("pages.jsonl", '{"text": "a", "link": "http://spam.example"}\n', 'the field "url"'),
    ],
    ids=["address", "empty", "no field"],
)
def test_a_step_that_could_match_nothing_stops_the_build(flags, tmp_path, name, content, message):
    write(tmp_path / name, content)
    done = run_prep("build", *flags)
    assert done.returncode == 1 and message in done.stderr
