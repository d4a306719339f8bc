import json

import pytest

import prep
from tests.support.commands import run_prep

FILES = {"a.jsonl": ["first", "", "naïve ☃\nline"], "more/b.jsonl": ["", "last"]}
PAIRS = {"a.jsonl": [{"text": "2+2", "answer": "four"}, {"text": "3+3", "answer": "six"}]}


def show(data, *flags):
    done = run_prep("show", data, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def traced(passage):
    return passage["origin"]["path"], passage["origin"]["number"], passage["text"]


def eos_text(data):
    config = prep.open_dataset(data).tokenizer_path / "tokenizer_config.json"
    return json.loads(config.read_text())["eos_token"]


@pytest.mark.parametrize("markers", [(), ("tokenizer.eos=false",), ("tokenizer.bos=<s>",)])
def test_a_document_reads_as_its_source_and_names_its_line(built, markers):
    special = ['tokenizer.special=["<s>"]'] * ("tokenizer.bos=<s>" in markers)
    data = built(FILES, *markers, *special)
    assert [traced(show(data, "--doc", number)) for number in (0, 1, -1)] == [
        ("a.jsonl", 1, "first"),
        ("a.jsonl", 3, "naïve ☃\nline"),
        ("more/b.jsonl", 2, "last"),
    ]


def test_a_document_comes_with_its_ids_or_under_a_heading(built):
    data = built(FILES)
    shown = show(data, "--doc", -1)
    assert (shown["document"], shown["split"]) == (2, "train")
    assert shown["ids"] == [*b"last", prep.open_dataset(data).tokenizer.eos_id]
    done = run_prep("show", data, "--doc", 2)
    assert done.stdout == "--- train document 2: more/b.jsonl, line 2 (5 tokens)\nlast\n"


def test_a_row_is_cut_into_the_parts_of_its_documents(built):
    data = built(FILES, "pack.seq_len=4")
    eos = eos_text(data)
    assert [traced(part) for part in show(data, "--row", 1)["documents"]] == [
        ("a.jsonl", 1, f"t{eos}"),
        ("a.jsonl", 3, "na"),
    ]
    row = show(data, "--row", 0, "--pack", "best_fit", "--seq-len", 32)
    assert row["padding"] == 32 - (6 + 16 + 5)
    assert sorted(map(traced, row["documents"])) == [
        ("a.jsonl", 1, f"first{eos}"),
        ("a.jsonl", 3, f"naïve ☃\nline{eos}"),
        ("more/b.jsonl", 2, f"last{eos}"),
    ]


@pytest.mark.parametrize("pack", ["concat", "best_fit", "document"])
def test_every_part_of_every_row_is_from_the_document_it_names(built, pack):
    texts = [letter * length for letter, length in zip("abcdef", [1, 9, 2, 4, 1, 6], strict=True)]
    data = built({"a.jsonl": texts}, "tokenizer.eos=false", f"pack.mode={pack}", "pack.seq_len=4")
    for number, row in enumerate(prep.open_dataset(data)["train"].rows()):
        parts = show(data, "--row", number)["documents"]
        assert all(part["text"] in texts[part["origin"]["number"] - 1] for part in parts)
        held = row["input_ids"][row["attention_mask"].astype(bool)].tolist()
        assert [token for part in parts for token in part["ids"]] == held


def test_a_pair_shows_its_input_and_its_target_apart(built):
    data = built(PAIRS, "source.target_field=answer", "pack.mode=pairs", "pack.seq_len=8")
    document = show(data, "--doc", 1)
    assert (document["text"], document["target"]) == ("3+3", "six")
    assert run_prep("show", data, "--doc", 1).stdout.endswith("\n3+3\n--- target\nsix\n")
    row = show(data, "--row", 0)
    [part] = row["documents"]
    assert part["text"].startswith("2+2") and part["target"].startswith("four")
    assert row["padding"] == 16 - 4 - 5


@pytest.mark.parametrize("flags", [("--doc", 0), ("--row", 0), ("--doc", 0, "--json")])
def test_escape_codes_in_text_and_file_names_do_not_reach_the_terminal(built, flags):
    text = "a\x1b[2Jb\x07c\rd\x9b1me\u202ef\x7f"
    data = built({"\x1b[31m.jsonl": [text]}, "pack.mode=document")
    printed = run_prep("show", data, *flags).stdout
    assert "[2Jb" in printed and "[31m.jsonl" in printed
    assert printed.replace("\n", "").isprintable()
    assert show(data, "--doc", 0)["text"] == text


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (("--doc", 3), "from 0 to 2"),
        (("--doc", -4), "from 0 to 2"),
        (("--row", 0), "no rows at all"),
        (("--doc", 0, "--split", "val"), "no documents at all"),
        (("--doc", 0, "--split", "test"), "train or val"),
        (("--doc", 0, "--seq-len", 8), "with --row"),
        (("--row", 0, "--pack", "pairs"), "target_field"),
    ],
)
def test_a_wrong_request_says_what_to_ask_for(built, flags, advice):
    done = run_prep("show", built(FILES), *flags)
    assert done.returncode == 2 and advice in done.stderr
