import errno
import io
import os
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prep.sources import local
from tests.support.commands import run_prep
from tests.support.corpus import (
    SMALL_UNITS,
    build_small,
    jsonl,
    published,
    sentences,
    texts_of,
    write_jsonl,
)


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Three files of four units each, already built."""
    # Trust signatures at once, as a build does when files are more than a moment old.
    monkeypatch.setattr(local, "_SETTLING_NS", 0)
    for seed, name in enumerate("abc"):
        write_jsonl(tmp_path / f"in/{name}.jsonl", sentences(200, seed))
    assert build_small(tmp_path / "in", tmp_path / "out")["units"] == {"built": 12, "reused": 0}
    return tmp_path / "in"


def rebuild(corpus, *args):
    """The units tokenized by a rebuild, which must match a clean build and its own dry run."""
    out, clean = corpus.parent / "out", corpus.parent / "clean"
    foreseen = build_small(corpus, out, *args, "--dry-run")
    done = build_small(corpus, out, *args)
    shutil.rmtree(clean, ignore_errors=True)
    build_small(corpus, clean, *args)
    assert published(out) == published(clean)
    assert foreseen["units"] == done["units"]
    return [unit["reason"] for unit in foreseen["pending"]]


@pytest.mark.slow
def test_nothing_to_do_reads_no_source_and_imports_only_what_it_needs(corpus):
    script = f"""
import importlib.util, os, sys
from prep.cli import main
from prep.sources import local
local._SETTLING_NS = 0
is_source = lambda path: "/in/" in str(path) and os.path.exists(path)
sys.addaudithook(lambda event, args: event == "open" and is_source(args[0]) and print(args[0]))
main(["build", "in", "--out", "out", *{SMALL_UNITS}, "--executor", "ray", "--quiet"])
unused = "builder.mix select.rewrite steps.function dataset.reader export report.metrics"
unused = [f"prep.{{name}}" for name in unused.split()]
print(*sys.modules.keys() & {{"ray", "pyarrow", "datasets", "torch", *unused}})
assert all(map(importlib.util.find_spec, unused))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=corpus.parent, capture_output=True)
    assert (done.stdout, done.stderr) == (b"\n", b"")
    assert build_small(corpus, corpus.parent / "out")["status"] == "unchanged"


@pytest.mark.slow
def test_touching_or_copying_tokenizes_nothing(corpus):
    (corpus / "a.jsonl").touch()
    assert rebuild(corpus) == []
    copy = shutil.copytree(corpus, corpus.parent / "elsewhere")
    assert rebuild(copy) == []
    assert build_small(copy, corpus.parent / "out")["status"] == "unchanged"


def test_renaming_or_removing_a_file_tokenizes_nothing(corpus):
    (corpus / "a.jsonl").rename(corpus / "z.jsonl")
    (corpus / "b.jsonl").unlink()
    assert rebuild(corpus) == []


def test_a_new_file_costs_only_itself(corpus):
    write_jsonl(corpus / "ab.jsonl", sentences(20, seed=9))
    assert rebuild(corpus) == ["new file"]


@pytest.mark.slow
def test_an_append_redoes_the_last_unit(corpus):
    with open(corpus / "b.jsonl", "ab") as file:
        file.write(jsonl(["one more"]))
    assert rebuild(corpus) == ["content changed"]


def test_an_edit_that_keeps_size_and_time_is_noticed(corpus):
    file = corpus / "a.jsonl"
    before = file.stat()
    file.write_bytes(file.read_bytes().replace(b'"0.100 ', b'"EDITS '))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rebuild(corpus) == ["content changed"]


def test_parquet_columns_that_swap_names_are_noticed_though_only_the_footer_changes(tmp_path):
    first, second = sentences(200, seed=1), sentences(200, seed=2)
    for names, texts in ((["text", "more"], first), (["more", "text"], second)):
        table = pa.table([first, second], names=names)
        pq.write_table(table, tmp_path / "in.parquet", row_group_size=50)
        build_small(tmp_path / "in.parquet", tmp_path / "out", "--val-fraction", 0)
        assert texts_of(tmp_path / "out") == texts


@pytest.mark.slow
def test_a_new_small_file_disturbs_only_its_group(corpus):
    for n in range(300):
        write_jsonl(corpus / f"small/{n:03}.jsonl", [f"small file {n}"])
    assert 3 < len(rebuild(corpus)) < 30
    write_jsonl(corpus / "small/001b.jsonl", ["squeezed in"])
    assert len(rebuild(corpus)) in (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "reasons"),
    [
        ("pack.mode=best_fit", []),
        ("pack.seq_len=64", []),
        ("clean.dedup=true", []),
        ("tokenizer.fast=false", []),
        ("clean.lowercase=true", ["the cleaning changed"] * 12),
        ("tokenizer.eos=false", ["the tokenizer changed"] * 12),
        ("source.val_fraction=0.5", ["the split changed"] * 12),
    ],
)
def test_only_settings_that_affect_tokens_redo_them(corpus, setting, reasons):
    assert rebuild(corpus, "--set", setting) == reasons


def test_a_dry_run_writes_nothing(corpus):
    build_small(corpus, corpus.parent / "new", "--dry-run")
    assert not (corpus.parent / "new").exists()


@pytest.mark.slow
@pytest.mark.parametrize("wreck", [os.unlink, lambda path: path.write_bytes(b'{"products": 7')])
def test_a_lost_cache_costs_only_time(corpus, wreck):
    for path in (corpus.parent / "out/cache").iterdir():
        wreck(path)
    assert len(rebuild(corpus)) == 12


def test_a_source_that_lost_most_records_needs_a_flag(corpus):
    out = corpus.parent / "out"
    before = published(out)
    (corpus / "a.jsonl").unlink()
    (corpus / "b.jsonl").unlink()
    refused = run_prep("build", corpus, "--out", out, *SMALL_UNITS)
    assert (refused.returncode, "--allow-shrink" in refused.stderr) == (1, True)
    assert published(out) == before
    assert build_small(corpus, out, "--allow-shrink")["records"]["read"] == 200


def test_a_new_kind_of_file_does_not_push_out_the_corpus_unasked(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    (source / "notes").mkdir(parents=True)
    for n, text in enumerate(sentences(30)):
        (source / f"notes/{n}.md").write_text(text)
    build_small(source, out)
    write_jsonl(source / "export.jsonl", sentences(100))
    refused = run_prep("build", source, "--out", out, *SMALL_UNITS, "--quiet")
    assert (refused.returncode, "source.exclude" in refused.stderr) == (2, True)
    assert build_small(source, out, "--set", "source.exclude=notes")["records"]["read"] == 100


def test_a_failing_disk_is_not_taken_for_a_damaged_file(tmp_path, monkeypatch):
    class Failing(io.FileIO):
        def read(self, size=-1):
            if self.tell():
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    write_jsonl(tmp_path / "in/a.jsonl", sentences(5))
    pq.write_table(pa.table({"text": sentences(5000)}), tmp_path / "in/b.parquet")
    monkeypatch.setattr(local, "open_file", lambda file: Failing(file.url))
    flags = ("--out", tmp_path / "out", "--tokenizer", "bytes", "--skip-damaged")
    done = run_prep("build", tmp_path / "in", *flags)
    assert (done.returncode, "b.parquet cannot be read" in done.stderr) == (1, True)


@pytest.mark.slow
def test_damage_that_only_a_function_meets_is_forgotten_without_it(corpus):
    table = pa.table({"text": sentences(50, 7), "more": sentences(50, 8)})
    pq.write_table(table, file := corpus / "d.parquet", use_dictionary=False)
    at, data = pq.read_metadata(file).row_group(0).column(1).data_page_offset, file.read_bytes()
    file.write_bytes(data[:at] + b"\xff" * 30 + data[at + 30 :])
    (corpus.parent / "f.py").write_text("same = lambda text, record: text")
    function = ("--set", f"clean.function={corpus.parent}/f.py:same")
    out = corpus.parent / "out"
    assert build_small(corpus, out, "--skip-damaged", *function)["records"]["read"] == 600
    assert build_small(corpus, out, "--skip-damaged")["records"]["read"] == 650


_REWRITE = """
import pathlib

def rewrite(text, record):
    here = pathlib.Path(__file__).parent
    source, edits = here / "in.jsonl", here / "edits"
    if text.endswith(" 150") and edits.read_text():
        data = source.read_bytes()
        source.write_bytes(data.replace(b"old", b"new") if b"old" in data else data + data[:20])
        edits.write_text(edits.read_text()[1:])
    return text
"""


def changing_source(tmp_path, edits):
    (tmp_path / "rewrite.py").write_text(_REWRITE)
    (tmp_path / "edits").write_text("x" * edits)
    source = write_jsonl(tmp_path / "in.jsonl", [f"old {n:03}" for n in range(900)])
    function = f"clean.function={tmp_path}/rewrite.py:rewrite"
    flags = (*SMALL_UNITS, "--set", function, "--val-fraction", 0)
    return run_prep("build", source, "--out", tmp_path / "out", *flags)


@pytest.mark.slow
def test_a_file_that_changes_while_it_is_read_is_read_again(tmp_path):
    assert changing_source(tmp_path, edits=1).returncode == 0
    assert texts_of(tmp_path / "out") == [f"new {n:03}" for n in range(900)]


@pytest.mark.slow
def test_a_file_that_keeps_changing_is_not_published(tmp_path):
    done = changing_source(tmp_path, edits=9)
    assert (done.returncode, "in.jsonl changed" in done.stderr) == (75, True)
    assert not (tmp_path / "out/manifest.json").exists()
