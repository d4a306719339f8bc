import json

import pytest

from tests.support.by_hand import write_mix
from tests.support.commands import run_prep
from tests.support.corpus import build_small, sentences, write_jsonl
from tests.support.served import cached_bytes, files_of, serve

pytestmark = pytest.mark.slow

SMALL_CACHE = ("--cache-gb", 0.00005)  # The ids alone are 200 kB.


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    home = tmp_path_factory.mktemp("built")
    for seed, (name, count) in enumerate({"web": 1500, "code": 200}.items()):
        source = write_jsonl(home / f"{name}.jsonl", sentences(count, seed))
        build_small(source, home / "mix" / name, "--val-fraction", 0.05)
    return write_mix(home / "mix", web=2, code=1)


def output(*args):
    done = run_prep(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("inside", ["", "/web"], ids=["mix", "dataset"])
def test_inspect_gives_the_figures_of_a_disk(hub, built, tmp_path, inside):
    there = output("inspect", serve(hub, built) + inside, "--json", *SMALL_CACHE)
    assert json.loads(there) == json.loads(output("inspect", f"{built}{inside}", "--json"))
    assert cached_bytes(tmp_path / "cache") <= 50_000


def test_the_report_is_written_from_a_url(hub, built, tmp_path):
    output("inspect", serve(hub, built / "web"), "--html", tmp_path / "report.html", *SMALL_CACHE)
    output("inspect", built / "web", "--html", tmp_path / "local.html")
    assert (tmp_path / "report.html").read_text() == (tmp_path / "local.html").read_text()


def test_show_fetches_only_the_shard_that_it_needs(hub, built):
    there = output("show", serve(hub, built), "--source", "web", "--doc", 700)
    assert there == output("show", built / "web", "--doc", 700)
    assert len([request for request in hub.requests if request.path.endswith(".bin")]) == 1


def test_search_reads_through_a_small_cache(hub, built):
    there = output("search", serve(hub, built / "web"), "0.123", *SMALL_CACHE)
    assert there == output("search", built / "web", "0.123")
    assert "line 1235" in there


@pytest.mark.parametrize("format", ["megatron", "nanogpt", "llmc", "datatrove", "parquet"])
def test_an_export_through_a_small_cache_writes_the_files_of_a_disk(hub, built, tmp_path, format):
    url = serve(hub, built / "web")
    output("export", url, "--format", format, "--to", tmp_path / "there", *SMALL_CACHE)
    output("export", built / "web", "--format", format, "--to", tmp_path / "here")
    there, here = files_of(tmp_path / "there"), files_of(tmp_path / "here")
    assert there.keys() == here.keys()
    # datatrove's metadata names the tokenizer's folder, and the record has that file's size.
    differing = {name.rpartition(".")[2] for name in here if there[name] != here[name]}
    assert differing == ({"metadata", "json"} if format == "datatrove" else set())


def test_a_shuffled_export_needs_room_for_every_shard(hub, built, tmp_path):
    url, options = serve(hub, built / "web"), ("--format", "nanogpt", "--shuffle", 1, "--to")
    refused = run_prep("export", url, *options, tmp_path / "there", *SMALL_CACHE)
    assert refused.returncode == 2
    assert "or leave out --shuffle" in refused.stderr
    output("export", url, *options, tmp_path / "there")
    output("export", built / "web", *options, tmp_path / "here")
    assert files_of(tmp_path / "there") == files_of(tmp_path / "here")


def test_a_source_that_a_mix_lacks_is_named(hub, built):
    refused = run_prep("show", serve(hub, built), "--source", "books", "--doc", 0)
    assert (refused.returncode, "Its sources are: web, code" in refused.stderr) == (2, True)
