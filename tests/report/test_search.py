import json
import random

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import prep
from prep.report import search as searching
from prep.report.search import TokenScan
from tests.support.commands import run_prep
from tests.support.corpus import sentences, write_jsonl
from tests.support.libraries import (
    AWKWARD,
    CODE,
    GPT2,
    MINILM,
    PROSE,
    T5,
    sentencepiece_model,
    word_tokenizer,
)


def search(data, text, *flags):
    done = run_prep("search", data, "--json", *flags, "--", text)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def lines(data, text):
    return sorted(match.origin.number for match in searching.search(prep.open_dataset(data), text))


def build_with(tokenizer, texts, folder, settings=None):
    source = write_jsonl(folder / "a.jsonl", texts)
    keys = {"tokenizer.name": tokenizer, "source.val_fraction": 0} | (settings or {})
    return prep.build(source, folder / "data", set=keys, executor="inline").path


@given(
    wanted=st.text("ab", min_size=1, max_size=6).map(str.encode),
    spellings=st.lists(st.text("ab", max_size=5).map(str.encode), min_size=6, max_size=6),
    ids=st.lists(st.integers(0, 5), max_size=30),
)
def test_the_scan_gives_the_tokens_in_which_a_match_starts(wanted, spellings, ids):
    spellings, ids = [*spellings, b"end"], [*ids, 6]
    text = b"".join(spellings[i] for i in ids)
    token_of_byte = [position for position, i in enumerate(ids) for _ in spellings[i]]
    expected = {token_of_byte[n] for n in range(len(text)) if text.startswith(wanted, n)}
    assert set(TokenScan(wanted, spellings).starts(np.array(ids, np.uint16))) == expected


def test_a_match_names_its_document_origin_and_hash(built):
    data = built({"a.jsonl": ["first", "", "a naïve ☃"], "b.jsonl": ["naive", "naïve"]})
    hashes = [xxhash.xxh3_128_hexdigest(text.encode()) for text in ("a naïve ☃", "naïve")]
    places = [(1, "a.jsonl", 3), (3, "b.jsonl", 2)]
    assert search(data, "aïv") == [
        {"split": "train", "document": n, "hash": hash_}
        | {"origin": {"path": path, "number": line, "kind": "line"}}
        for (n, path, line), hash_ in zip(places, hashes, strict=True)
    ]
    done = run_prep("search", data, "☃")
    assert done.stdout == f"{hashes[0]}  # train document 1: a.jsonl, line 3\n"
    assert done.stderr == "Found 1 document.\n"
    assert json.loads(run_prep("show", data, "--doc", 1, "--json").stdout)["hash"] == hashes[0]
    assert hashes[0] in run_prep("show", data, "--doc", 1).stderr


def test_matches_come_in_order_from_every_shard_and_split(built, monkeypatch):
    monkeypatch.setattr(searching, "_PART_TOKENS", 200)
    texts = sentences(400)
    data = built({"a.jsonl": texts}, "source.val_fraction=0.3", "shard.source_mb=0.004")
    dataset = prep.open_dataset(data)
    expected = [
        (name, number)
        for name in dataset
        for number, ids in enumerate(dataset[name])
        if "Zoë 雨".encode() in bytes(ids[:-1].tolist())
    ]
    assert {name for name, _ in expected} == {"train", "val"}
    for flags, count in ((), None), (("--limit", 3), 3):
        found = search(data, "Zoë 雨", *flags)
        assert [(match["split"], match["document"]) for match in found] == expected[:count]


@pytest.mark.parametrize("eos", ["true", "false"])
def test_no_match_spans_two_documents_or_takes_in_a_marker(built, eos):
    data = built({"a.jsonl": ["one ab", "cd two", "quotes <|endoftext|>"]}, f"tokenizer.eos={eos}")
    assert lines(data, "abcd") == []
    assert lines(data, "endoftext") == [3]


def test_spaces_count_and_long_runs_of_them_are_crossed(built):
    gap = " " * 300
    data = built({"a.jsonl": ["a b", "ab", f"a{gap}b", "x" * 70 + "y", "x" * 70 + "z"]})
    asked = {"a b": [1], "ab": [2], f"a{gap}b": [3], "  ": [3], "x" * 65 + "z": [5]}
    assert {text: lines(data, text) for text in asked} == asked


def test_both_halves_of_a_pair_are_searched_each_by_itself(built):
    records = [{"text": "red", "answer": "boat"}, {"text": "boat", "answer": "boat"}]
    data = built({"a.jsonl": records}, "source.target_field=answer", "tokenizer.eos=false")
    assert [lines(data, text) for text in ("red", "oat", "redboat")] == [[1], [1, 2], []]
    assert search(data, "red")[0]["hash"] == xxhash.xxh3_128_hexdigest(b"red\xffboat")


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, "bytes", "sentencepiece"])
def test_any_cut_of_real_text_is_found_wherever_the_tokens_end(tmp_path, name):
    if name == "sentencepiece":
        exact = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        name = sentencepiece_model(tmp_path / "m.model", byte_fallback=True, **exact)
    texts = [text[:1500] for text in PROSE[:20] + CODE] + AWKWARD[2:]
    data, draw = build_with(name, texts, tmp_path), random.Random(0)
    cuts = ["好，世", "👍", "\ufffd", "\0", "ё"]
    for text in draw.choices(texts, k=12):
        start = draw.randrange(len(text))
        cuts.append(text[start : start + draw.choice([1, 2, 4, 9, 30, 90])])
    for cut in cuts:
        assert lines(data, cut) == [n for n, text in enumerate(texts, 1) if cut in text], cut


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "asked"),
    [
        (MINILM, {"ane.Doe@exam": [1, 2], "CAFÉ": [3], "believab": [3], "Doe\nlives": [4]}),
        (T5, {"ane.Doe@exam": [1], "fine": [3], "Doe\nlives": [4], "Doe lives": [4], "Doel": []}),
    ],
)
def test_text_is_compared_as_a_normalizing_tokenizer_stores_it(tmp_path, name, asked):
    texts = ["Jane.Doe@example.com", "jane.doe@example.com", "an unbelievably ﬁne cafe"]
    data = build_with(name, [*texts, "Doe  \n lives here"], tmp_path, {"tokenizer.eos": False})
    assert {text: lines(data, text) for text in asked} == asked
    assert "stores this text as" in run_prep("search", data, "Doe\nlives").stderr
    done = run_prep("search", data, "\x07")
    assert (done.returncode, "keeps nothing" in done.stderr) == (2, True)


def test_a_word_outside_the_vocabulary_matches_other_unknown_words_with_a_warning(tmp_path):
    name = word_tokenizer(tmp_path / "words", {"?": 0, "red": 1, "boat": 2})
    settings = {"tokenizer.eos": False, "tokenizer.max_unknown": 1}
    data = build_with(name, ["red boat", "red kettle"], tmp_path, settings)
    assert [lines(data, text) for text in ("ed bo", "red kettle")] == [[1], [2]]
    assert "warning: The tokenizer cannot spell" in run_prep("search", data, "red kettle").stderr


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("caf\udce9", "not UTF-8")])
def test_text_that_cannot_be_searched_for_is_refused(built, text, message):
    done = run_prep("search", built({"a.jsonl": ["one"]}), text)
    assert (done.returncode, message in done.stderr) == (2, True)
