import json
import random
import shutil
from collections import Counter
from itertools import chain

import pytest

import prep
from prep.select import cutting, rewrite
from prep.tokenization.engines import load_reference
from tests.support import plain_paragraphs as plain
from tests.support.commands import build, run_prep
from tests.support.corpus import (
    build_small,
    files_holding,
    manifest_of,
    published,
    shrink_chunks,
    texts_of,
    write_jsonl,
)
from tests.support.takedowns import Site, hash_of

CUT, DEDUP = ("--set", "clean.dedup_paragraphs=true"), ("--set", "clean.dedup=true")
NO_VAL = "--val-fraction", 0


def line(name):
    """A long one."""
    return f"{name} is the line that we tell by its first word, café and all\n"


def pages(count, seed=0):
    """With few lines to draw from, many lose some, lose most, or end up equal."""
    draw = random.Random(seed)

    def part():
        common = line(f"common{draw.randrange(12)}")
        short = draw.choice(
            ["Home, about us and contact\n", "Next page, or back to the top\n", "\n"]
        )
        own = line(f"own{seed}x{draw.randrange(10**6)}")
        return draw.choice([common, common.upper().replace("\n", "\r\n"), short, short, own])

    texts = ("".join(part() for _ in range(draw.randint(1, 5))) for _ in range(count))
    return [text[: draw.choice([None, -1])] for text in texts if text.strip()]


def listed(*command):
    done = run_prep(*command, "--json")
    assert done.returncode == 0, done.stderr
    return [json.loads(each) for each in done.stdout.splitlines()]


@pytest.mark.parametrize(("dedup", "chunk_entries"), [(True, 60), (False, 10**6)])
def test_cuts_what_the_plain_version_cuts(tmp_path, monkeypatch, dedup, chunk_entries):
    shrink_chunks(monkeypatch, chunk_entries)
    monkeypatch.setattr(rewrite, "_COPY_TOKENS", 900)
    train, val, out, seen = pages(300), pages(40, seed=1), tmp_path / "out", Counter()
    sources = write_jsonl(tmp_path / "t.jsonl", train), write_jsonl(tmp_path / "v.jsonl", val)
    records = build_small(sources[0], out, "--val", sources[1], *CUT, *DEDUP * dedup)["records"]

    expected = plain.published(val, train, dedup, seen)
    assert (texts_of(out, "val"), texts_of(out)) == expected
    assert not set(texts_of(out)) & set(texts_of(out, "val"))
    dropped = Counter(each["reason"] for each in listed("dropped", out))
    assert dropped == +Counter(records["dropped"]) and dropped["repeated_paragraphs"] > 10

    *_, row, last = manifest_of(out)["records"]["funnel"]
    assert (row["step"], last["step"]) == ("paragraphs", "dedup" if dedup else "validation")
    assert last["bytes"] == len("".join(expected[0] + expected[1]).encode())
    report = json.loads(run_prep("inspect", out, "--json").stdout)
    most = [(each["times"] + 1, plain.said(each["text"])) for each in report["repeated_lines"]]
    assert [times for times, _ in most] == [times for _, times in seen.most_common(10)]
    assert all(seen[said] == times for times, said in most)
    assert "Most repeated lines" in run_prep("inspect", out).stdout
    assert run_prep("verify", out).returncode == 0


def test_a_document_may_lose_four_fifths_and_no_more(tmp_path):
    long = line("x").rjust(80 - len("é".encode()) + 1, "-")
    texts = [long, long + "a" * 20, long + "b" * 19, long + " " * 40]
    build_small(write_jsonl(tmp_path / "in.jsonl", texts), tmp_path / "out", *CUT, *NO_VAL)
    assert len(long.encode()) == 80 and texts_of(tmp_path / "out") == [long, "a" * 20]


def test_a_rebuild_tokenizes_what_changed_and_equals_a_clean_build(tmp_path, monkeypatch):
    source, out, encoded = tmp_path / "in", tmp_path / "out", []
    encode = cutting.markers.encode

    def check(*files):
        encoded.clear()
        with monkeypatch.context() as patch:
            patch.setattr(
                cutting.markers, "encode", lambda d, *a: encoded.extend(d.texts) or encode(d, *a)
            )
            build_small(source, out, *CUT, *NO_VAL, "--allow-shrink")
        assert run_prep("gc", out, "--keep", 1).returncode == 0
        shutil.rmtree(tmp_path / "clean", ignore_errors=True)
        build_small(source, tmp_path / "clean", *CUT, *NO_VAL)
        assert published(out) == published(tmp_path / "clean")
        assert texts_of(out) == [*filter(None, plain.cut([*chain(*files)]))]

    first, second = pages(60), pages(60, seed=1)
    write_jsonl(source / "a.jsonl", first), write_jsonl(source / "b.jsonl", second)
    build_small(source, out, *NO_VAL)
    check(first, second)
    both = zip(first + second, plain.cut(first + second), strict=True)
    assert sorted(encoded) == sorted(new.encode() for old, new in both if new not in (old, None))
    check(first, second)
    assert encoded == []
    (source / "a.jsonl").unlink()
    check(second)


def _definition(lossy):
    """Its tokens span line ends, so the ids of a cut text are no slice of the old ones."""
    merges = [["\n", "H"], ["\n", "N"], ["\n", "\n"], ["l", "\n"], ["t", "h"]]
    letters = sorted({*"".join(pages(99)), *"".join(pages(99)).lower(), *"<|>eos"})
    names = ["<eos>", "<|go|>", "<unk>", *dict.fromkeys([*letters, "g"]), *map("".join, merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": names[n], "special": True, **flags} for n in range(3)
        ],
        "normalizer": {"type": "Lowercase"} if lossy else None,
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {name: n for n, name in enumerate(names)},
            "merges": merges,
        },
    }


def own_tokenizer(tmp_path, lossy=False):
    """Its flags, and the library's ids for a text in which no marker is a token."""
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition := _definition(lossy)))
    library = load_reference(
        "tokenizers", {"tokenizer.json": json.dumps(definition | {"added_tokens": []}).encode()}
    )
    flags = "--tokenizer", tmp_path / "tokenizer.json", "--set", "tokenizer.eos=<eos>"
    return flags, lambda text: library.encode([text.encode()], 1).values.tolist()


@pytest.mark.parametrize("lossy", [False, True])
def test_ids_are_those_of_the_new_text(tmp_path, lossy):
    (flags, encode), texts = own_tokenizer(tmp_path, lossy), pages(99)
    build(
        write_jsonl(tmp_path / "in.jsonl", texts), "--out", tmp_path / "out", *flags, *CUT, *NO_VAL
    )
    split, expected = (
        prep.open_dataset(tmp_path / "out")["train"],
        plain.published([], texts, False)[1],
    )
    assert [split.text(n) for n in range(len(split))] == expected
    assert [ids.tolist() for ids in split] == [[*encode(text), 0] for text in expected]


def test_a_marker_stays_a_token_or_text_as_it_was(tmp_path):
    flags, encode = own_tokenizer(tmp_path)
    texts = [f"{n}\n{line('own')}and <|go|> is what the page says {n}\n" for n in range(3)]
    flags += "--set", "clean.template=<|go|>{text}<|go|>", "--set", "tokenizer.markers=text"
    build(
        write_jsonl(tmp_path / "in.jsonl", texts), "--out", tmp_path / "out", *flags, *CUT, *NO_VAL
    )
    split = prep.open_dataset(tmp_path / "out")["train"]
    assert [ids.tolist() for ids in split] == [[1, *encode(t), 1, 0] for t in plain.cut(texts)]


@pytest.mark.parametrize("fields", [("--target-field", "to"), ("--messages-field", "messages")])
def test_is_refused_for_pairs_and_conversations(tmp_path, fields):
    source = write_jsonl(tmp_path / "in.jsonl", ["a"])
    done = run_prep("build", source, "--out", tmp_path / "out", *fields, *CUT)
    assert done.returncode == 2 and "clean.dedup_paragraphs" in done.stderr


def build_mix(folder, sources, *flags):
    """Each source is its validation texts, its training texts and its own settings."""
    recipe = ""
    for name, (val, train, settings) in sources.items():
        write_jsonl(folder / f"{name}.jsonl", train), write_jsonl(folder / f"{name}-v.jsonl", val)
        recipe += f'[sources.{name}]\ntrain = ["{name}.jsonl"]\nval = ["{name}-v.jsonl"]\n'
        recipe += f"weight = 1\n{settings}\n"
    (folder / "mix.toml").write_text(recipe)
    build_small(folder / "mix.toml", folder / "out", *flags)
    return [(texts_of(folder / "out" / n, "val"), texts_of(folder / "out" / n)) for n in sources]


def test_a_source_loses_the_lines_of_those_before_it(tmp_path, monkeypatch):
    shrink_chunks(monkeypatch, 100)
    sources = {name: (pages(9, n), pages(60, n + 5), "") for n, name in enumerate("abc")}
    seen, before, expected = Counter(), set(), []
    for val, train, _ in sources.values():
        whole = ([text for text in split if text not in before] for split in (val, train))
        earlier = {text for splits in expected for split in splits for text in split}
        expected.append(plain.published(*whole, seen=seen, earlier=earlier))
        before |= {*val, *train}
    assert build_mix(tmp_path, sources, *CUT, *DEDUP) == expected
    for each in listed("dropped", tmp_path / "out", "--reason", "duplicate"):
        assert not each["kept"] or each["kept"]["origin"]


def test_no_source_trains_on_what_a_cut_leaves_in_validation(tmp_path):
    one, two, three = (f"What is left of page {n}, which is short.\n" for n in "123")
    on = "clean.dedup_paragraphs = true"
    sources = {
        "a": (["First"], [line("x"), one], ""),
        "b": ([line("x") + one, line("x") + two], [line("x") + three, "Own"], on),
        "c": ([three], [two, line("x")], ""),
    }
    assert build_mix(tmp_path, sources) == [
        (["First"], [line("x"), one]),
        ([two], ["Own"]),
        ([three], [line("x")]),
    ]


SECRET = "Jane lives at 12 Kettle Road, by the third lamp"
FIRST, JANES = line("footer") + "Welcome", line("footer") + line("shared") + SECRET
LAST = line("shared") + "The last page has a few words of its own"


@pytest.fixture(params=["dataset", "mix"])
def site(request, tmp_path):
    site = Site(tmp_path, request.param)
    site.write([FIRST, JANES, LAST])
    return site


@pytest.mark.parametrize("form", ["read", "cleaned", "cut"])
def test_a_takedown_by_any_form_removes_the_document_and_frees_its_lines(site, form):
    flags = *CUT, "--set", "clean.lowercase=true"
    forms = {"read": JANES, "cleaned": JANES.lower(), "cut": (line("shared") + SECRET).lower()}
    before = site.build(*flags)["version"]
    assert site.texts() == [FIRST.lower(), forms["cut"], LAST.lower().partition("\n")[2]]
    found = [each["hash"] for each in listed("search", site.out, "kettle road")]
    assert found == [hash_of(forms["cut"]), hash_of(forms["cleaned"])]

    site.exclude(forms[form])
    if form != "read":  # Which only a build can trace.
        done = run_prep("export", site.out, "--format", "parquet", "--to", site.out / "../x")
        assert done.returncode == 1 and "excluded document" in done.stderr
    done = site.run(*flags)
    assert done.returncode == 0 and "no document" not in done.stderr
    assert site.texts() == [FIRST.lower(), LAST.lower()]
    assert site.published() == site.clean_build(*flags)
    assert run_prep("rollback", site.out, before).returncode == 1
    for folder in site.out, site.out.with_name("clean"):
        assert run_prep("gc", folder, "--purge").returncode == 0
        assert files_holding(folder, SECRET.lower()) == []
        assert "failed" not in (folder / "runs.jsonl").read_text().replace('"rollback"', "")

    site.exclude()
    site.build("--set", "clean.dedup_paragraphs=false")
    assert site.texts() == [FIRST, LAST]
    assert run_prep("restore", site.out, hash_of(forms[form])).returncode == 0
    assert site.build(*flags)["version"] == before


def test_a_search_finds_the_documents_that_a_line_was_cut_from(site):
    site.build(*CUT)
    site.list.write_text(run_prep("search", site.out, "shared is the line").stdout)
    site.build(*CUT, "--allow-shrink")
    assert site.texts() == [FIRST]
    assert run_prep("gc", site.out, "--purge").returncode == 0
    assert files_holding(site.out, "shared is the line") == []
