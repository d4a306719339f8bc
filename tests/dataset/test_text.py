"""A stored document's exact text: decoded where its ids allow, and kept where they do not."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prep
from prep.core.ragged import Ragged
from prep.dataset import spelling
from prep.dataset.text import read_text
from prep.store import Mismatch
from tests.support.chats import build_chats, byte_tokenizer, chat
from tests.support.commands import build, run_prep
from tests.support.corpus import build_small, files_holding, manifest_of, sentences, write_jsonl
from tests.support.takedowns import SECRET, hash_of

KEEP, NO_VAL = ("--set", "shard.keep_text=true"), ("--val-fraction", 0)
LOWERCASE = [text.lower() for text in sentences(120)]


@pytest.fixture
def lossy(tmp_path):
    """The flags for a tokenizer that loses capitals, and nothing else."""
    file = byte_tokenizer(tmp_path / "lowercase") / "tokenizer.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "Lowercase"}})
    )
    return "--tokenizer", file.parent, *NO_VAL


def texts(folder):
    split = prep.open_dataset(folder)["train"]
    return [split.text(n) for n in range(len(split))]


@given(st.lists(st.binary(max_size=30), min_size=1, max_size=9, unique=True), st.data())
def test_the_table_spells_ids_as_joining_their_tokens_does(tokens, data):
    names = ["".join(spelling.BYTE_ALPHABET[byte] for byte in token) for token in tokens]
    model = {"vocab": {name: n for n, name in enumerate(names)}}
    steps = {"pre_tokenizer": {"type": "ByteLevel"}, "normalizer": None, "added_tokens": []}
    table = spelling.Spellings(json.dumps({"model": model, **steps}).encode(), len(tokens))
    rows = data.draw(st.lists(st.lists(st.integers(0, len(tokens) - 1)), min_size=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spelling, "_STEP", 5)
        spelled = table.spell(Ragged.from_rows([np.array(row) for row in rows]))
    assert list(spelled) == [b"".join(tokens[n] for n in row) for row in rows]


def test_asking_for_text_that_the_ids_give_reads_no_source_and_keeps_the_version(tmp_path):
    written = [*sentences(120), " <|endoftext|> \0\r\n"]
    source, out = write_jsonl(tmp_path / "a.jsonl", written), tmp_path / "out"
    build_small(source, out, *NO_VAL)
    assert texts(out) == written
    again = build_small(source, out, *NO_VAL, *KEEP)
    assert (again["status"], again["units"]["built"]) == ("unchanged", 0)


def test_sentencepiece_needs_no_kept_text_for_plain_sentences(tmp_path):
    written = [" ".join(text.split()) for text in sentences(300)]
    source, out = write_jsonl(tmp_path / "a.jsonl", written), tmp_path / "out"
    build(source, "--out", out, *NO_VAL, "--set", "tokenizer.train.vocab_size=330")
    assert texts(out) == written


def test_text_is_kept_only_for_the_documents_and_units_that_need_it(tmp_path, lossy):
    written = [*LOWERCASE, "One Capital"]
    source, out = write_jsonl(tmp_path / "a.jsonl", written), tmp_path / "out"
    without = build_small(source, out, *lossy)
    with pytest.raises(prep.UsageError, match=r"shard\.keep_text"):
        prep.open_dataset(out)["train"].text(-1)

    assert build_small(source, out, *lossy, *KEEP)["units"]["built"] == 1
    assert texts(out) == written
    [kept] = (out / "columns").iterdir()
    assert b"One Capital" in kept.read_bytes() and LOWERCASE[-1].encode() not in kept.read_bytes()
    assert prep.open_dataset(out)["train"].table().column_names == ["tokens"]
    build_small(source, tmp_path / "clean", *lossy, *KEEP)
    assert manifest_of(out) == manifest_of(tmp_path / "clean")

    again = build_small(source, out, *lossy)
    assert (again["version"], again["units"]["built"]) == (without["version"], 0)


def test_kept_text_follows_its_document_through_deduplication_and_batches(tmp_path, lossy):
    written = [text.upper() if n % 3 else text for n, text in enumerate(LOWERCASE)]
    source, out = write_jsonl(tmp_path / "a.jsonl", written[:9] + written), tmp_path / "out"
    build(source, "--out", out, *lossy, *KEEP, "--set", "clean.dedup=true")
    dataset = prep.open_dataset(out)
    [shard], keep = dataset["train"].shards, np.arange(len(written)) % 2 == 0
    batches = list(read_text(dataset.store, shard, dataset.decoder, 500, keep))
    assert len(batches) > 5
    for rows, batch in batches:
        wanted = [text for text, is_kept in zip(written[rows], keep[rows], strict=True) if is_kept]
        assert [text.decode() for text in batch.texts] == wanted
    assert sum(len(batch) for _, batch in batches) == 60


def test_a_pair_gives_both_sides_and_a_conversation_its_messages(tmp_path, lossy):
    pairs = [("ask", "answer"), ("ask again", "ANSWER")]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": a, "to": b} for a, b in pairs])
    build(source, "--out", tmp_path / "pairs", "--target-field", "to", *lossy, *KEEP)
    assert texts(tmp_path / "pairs") == pairs

    build_chats(tmp_path, [messages := chat("Why?", "Because.", system="Be brief.")], *KEEP)
    assert json.loads(*texts(tmp_path / "data")) == [messages, None]


def test_damaged_ids_are_reported_as_damage(tmp_path):
    build_small(write_jsonl(tmp_path / "a.jsonl", ["One."]), tmp_path / "out", *NO_VAL)
    [ids] = (tmp_path / "out/shards").glob("*.bin")
    ids.write_bytes(ids.read_bytes().replace(b"O", b"X"))
    with pytest.raises(Mismatch, match="checksum"):
        texts(tmp_path / "out")


@pytest.mark.parametrize("still_kept", [KEEP, ()])
def test_after_a_purge_no_file_holds_the_kept_text(tmp_path, lossy, still_kept):
    written = [*sentences(50), SECRET, *sentences(50)]
    source, out = write_jsonl(tmp_path / "a.jsonl", written), tmp_path / "out"
    flags = *lossy, "--set", "clean.dedup=true"
    build_small(source, out, *flags, *KEEP)
    assert files_holding(out, SECRET)
    (tmp_path / "list.txt").write_text(hash_of(SECRET))
    build_small(source, out, *flags, *still_kept, "--set", f"clean.exclude={tmp_path}/list.txt")
    assert run_prep("gc", out, "--purge").returncode == 0
    assert not (files_holding(out, SECRET) or files_holding(out, SECRET.lower()))
    assert run_prep("verify", shutil.copytree(out, tmp_path / "copy")).returncode == 0
