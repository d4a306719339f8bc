"""A column follows its documents: into shards, through a rewrite, and into copies and purges."""

import struct
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep import steps
from prep.core.columns import ColumnEncoder, Numbers, Strings, TokenFlags, decode
from prep.core.documents import Documents
from prep.core.ragged import Ragged
from prep.dataset.manifest import Manifest
from prep.select import rewrite
from prep.select.decisions import Decisions, read_shard_table
from prep.select.drop_log import VersionDrops
from prep.steps.step import Step
from prep.store import open_store
from prep.tasks.shard_writer import read_columns
from tests.support.commands import run_prep
from tests.support.corpus import build_small, files_holding, manifest_of, texts_of, write_jsonl
from tests.support.steps import as_documents, as_pairs

DEDUP = ("--set", "clean.dedup=true")


def file_of(column, cuts=()):
    encoder, borders = ColumnEncoder(), [0, *sorted(cuts), None]
    parts = [bytes(encoder.add(column.view(rows))) for rows in map(slice, borders, borders[1:])]
    return b"".join(parts) + bytes(encoder.finish())


def as_list(column):
    values = column.values
    rows = list(map(bytes.decode, values)) if isinstance(column, Strings) else values.tolist()
    nulls = [False] * len(rows) if column.nulls is None else column.nulls
    return [None if null else row for row, null in zip(rows, nulls, strict=True)]


def numbers(rows, dtype, unset):
    values = np.array([unset if row is None else row for row in rows], dtype)
    return Numbers(values, np.array([row is None for row in rows], bool))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (Numbers(np.array([[1, 2], [3, 4]], ">u8")), struct.pack("<4Q", 1, 2, 3, 4)),
        (numbers([0.5, None, 2], "f4", 7), struct.pack("<3fB", 0.5, 0, 2, 0b010)),
        (Strings.of(["é", "", None]), "é".encode() + struct.pack("<3IB", 2, 0, 0, 0b100)),
        (TokenFlags(Ragged.from_lengths(np.arange(9) % 4 == 0, [2, 7])), b"\x11\x01"),
    ],
)
def test_the_bytes_of_each_type(column, expected):
    assert file_of(column) == file_of(column, [1]) == expected


ROWS = {
    "text": st.text(),
    "int32": st.integers(-9, 9),
    "float64": st.lists(st.floats(allow_nan=False), min_size=3, max_size=3),
}


@pytest.mark.parametrize("kind", ROWS)
@given(data=st.data())
def test_a_column_is_read_back_however_it_was_batched(kind, data):
    rows = data.draw(st.lists(st.none() | ROWS[kind], min_size=1, max_size=30))
    unset = [1, 1, 1] if kind == "float64" else 1
    column = Strings.of(rows) if kind == "text" else numbers(rows, kind, unset)
    stored = file_of(column, data.draw(st.lists(st.integers(0, len(rows)), max_size=4)))
    assert stored == file_of(column)
    assert as_list(decode(column.type, stored, np.ones(len(rows), np.int64))) == rows


def test_columns_stay_with_their_documents_when_batches_are_joined_and_filtered():
    first = as_pairs([("a", "1"), ("b", "2")]).with_column("tag", Strings.of(["A", None]))
    second = as_pairs([("c", "3")]).with_column("tag", Strings.of(["C"]))
    joined = Documents.concatenate([as_documents([]), first, second])
    left = joined.drop(np.array([True, False, False]), "test")
    assert (list(left.texts), as_list(left.columns["tag"])) == ([b"b", b"c"], [None, "C"])


def described(text):
    """A document's values in the columns that `Describe` adds."""
    n = int(text.split()[1])
    return {"title": f"Nº {n}!" if n % 3 else None, "half": n / 2 if n % 4 else None, "n": [n, -n]}


@dataclass(frozen=True)
class Describe(Step):
    name = "describe"

    def key(self):
        return {"describe": True}

    def apply(self, documents):
        rows = [described(text.decode()) for text in documents.texts]
        title, half, n = ([row[name] for row in rows] for name in ("title", "half", "n"))
        documents = documents.with_column("title", Strings.of(title))
        documents = documents.with_column("half", numbers(half, "f4", 0))
        return documents.with_column("n", Numbers(np.array(n, np.int64).reshape(-1, 2)))


@pytest.fixture
def describing(monkeypatch):
    plain = steps._plain
    monkeypatch.setattr(steps, "_plain", lambda settings: [Describe(), *plain(settings)])
    monkeypatch.setattr(rewrite, "_COPY_TOKENS", 100)


def opened(folder):
    return open_store(str(folder)), Manifest.parse((folder / "manifest.json").read_bytes(), folder)


def stored_rows(folder, split):
    store, manifest = opened(folder)
    rows = []
    for shard in manifest.splits[split].shards:
        columns = read_columns(store, shard, np.ones(shard.documents, np.int64))
        columns.pop("copies", None)  # Deduplication adds it.
        values = zip(*map(as_list, columns.values()), strict=True)
        rows += [dict(zip(columns, row, strict=True)) for row in values]
    return rows


def assert_in_step(folder):
    for split in "train", "val":
        assert stored_rows(folder, split) == list(map(described, texts_of(folder, split))) != []


PAGES = [f"page {n * n % 211}" for n in range(400)]


@pytest.mark.parametrize("dedup", ["true", pytest.param("near", marks=pytest.mark.slow)])
def test_columns_follow_their_documents_through_a_rewrite(tmp_path, describing, dedup):
    source, out = write_jsonl(tmp_path / "in.jsonl", PAGES), tmp_path / "out"
    done = build_small(source, out, "--set", f"clean.dedup={dedup}", "--val-fraction", 0.2)
    assert done["records"]["kept"] == len(set(PAGES)) < len(PAGES)
    assert_in_step(out)
    assert run_prep("verify", out).returncode == 0


def test_columns_are_synced_verified_and_purged_with_their_shard(tmp_path, describing):
    source, out, copy = write_jsonl(tmp_path / "in.jsonl", PAGES), tmp_path / "out", tmp_path / "to"
    listed = tmp_path / "gone.txt"
    listed.write_text("")
    flags = (*DEDUP, "--val-fraction", 0.2, "--set", f"clean.exclude={listed}")
    build_small(source, out, *flags)
    assert run_prep("sync", out, copy).returncode == 0
    assert_in_step(copy)
    damaged = next(copy.glob("columns/*.text"))
    damaged.write_bytes(b"X" + damaged.read_bytes()[1:])
    verified = run_prep("verify", copy)
    assert verified.returncode == 1 and damaged.name in verified.stdout + verified.stderr

    assert files_holding(out, "Nº 196!")
    listed.write_text(run_prep("search", out, "page 196").stdout)
    build_small(source, out, *flags)
    assert run_prep("gc", out, "--purge").returncode == 0
    assert not files_holding(out, "Nº 196!")
    assert_in_step(out)


@pytest.mark.slow
def test_signatures_are_stored_but_not_published(tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", PAGES), tmp_path / "out"
    build_small(source, out, "--set", "clean.dedup=near", "--val-fraction", 0)
    assert sum(path.stat().st_size for path in out.glob("signatures/*.minhash")) == 400 * 272
    assert not any("columns" in shard for shard in manifest_of(out)["splits"]["train"]["shards"])


class EveryThird:
    """A selector that keeps no document in a dropped one's place, and adds a detail."""

    def key(self):
        return ("every third",)

    def search(self, corpus, executor):
        return {number: [] for number, _ in corpus.own_partitions()}

    def decide(self, partition, found):
        documents = np.array([n for n in partition.documents if n % 3 == 0], np.int64)
        yield Decisions("third", documents, details={"similarity": documents / 10})


def test_the_decisions_of_several_selectors_share_one_table(tmp_path, monkeypatch):
    selectors = rewrite._selectors
    monkeypatch.setattr(rewrite, "_selectors", lambda clean: [*selectors(clean), EveryThird()])
    source, out = write_jsonl(tmp_path / "in.jsonl", [*"abcbdaef"]), tmp_path / "out"
    done = build_small(source, out, *DEDUP, "--val-fraction", 0)
    assert done["records"]["dropped"] == {"duplicate": 2, "empty": 0, "third": 2}
    assert texts_of(out) == [*"bcdf"]

    drops = VersionDrops(*opened(out))
    found = drops.of_unit(0, ["duplicate", "third"])
    reasons = [(0, "third"), (3, "duplicate"), (5, "duplicate"), (6, "third")]
    assert found[["line", "reason"]].tolist() == reasons
    # The second "a" lost to the first, which was then dropped with nothing in its place.
    kept = [drops.kept(number) for number in found["displaced_by"].tolist()]
    assert [each and each.origin.number for each in kept] == [None, 2, None, None]
    table = read_shard_table(opened(out)[0], drops.shards[0].decisions)
    assert table.rows["similarity"].tolist() == [0, 0, 0, 0.6]
