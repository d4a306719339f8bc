import csv
import gzip
import json
import pickle
import random
import shutil
import subprocess
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.core.errors import DataError, TryLater, UsageError
from prep.steps.by_name import parse_step
from prep.steps.decontaminate import Decontaminate
from prep.steps.kernels import ngrams
from prep.steps.kernels.ngrams import WORDS_AT_ONCE
from tests.support.archives import tar, zipped
from tests.support.commands import build, run_prep, spawn_prep
from tests.support.corpus import texts_of, write_jsonl
from tests.support.hub import StandInHub
from tests.support.plain_ngrams import any_text, ngrams_of
from tests.support.steps import as_texts, outcomes, reason

pytestmark = pytest.mark.slow

FERRY = "A ferry carries 12 cars on each of 7 trips. How many cars cross in all?"
BAKER = "The baker's café sells rye loaves, but only to those who come before the first tram."
CLEAN = "Nobody in the village knew what kept the owner of the red boat out so late."


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with StandInHub() as hub:
        for name, value in hub.env(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield hub


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def prepared(*against, **settings):
    step = Decontaminate(tuple(map(str, against)), **settings).load()
    step.prepare()
    return step


def dropped(step, *texts):
    return [text for text, (why, _) in zip(texts, outcomes([step], texts), strict=True) if why]


def write_recipe(folder, texts, step="", source=""):
    write_jsonl(folder / "in.jsonl", texts)
    (folder / "recipe.toml").write_text(
        f'out = "out"\ntokenizer.name = "bytes"\n'
        f'clean.steps = [{{ step = "decontaminate", against = "evals/*.jsonl" {step} }}]\n'
        f'[source]\ntrain = "in.jsonl"\nval_fraction = 0\n{source}'
    )
    return folder / "recipe.toml"


_TEXTS = st.lists(any_text | st.text("ab 中", max_size=12), max_size=4)


@given(st.lists(_TEXTS, min_size=1, max_size=3), _TEXTS, st.integers(1, 4))
def test_matches_are_those_of_plain_python(groups, texts, n):
    first_group = {}
    for number, group in enumerate(groups, 1):
        for ngram in (ngram for text in group for ngram in ngrams_of(text, n)):
            first_group.setdefault(ngram, number)
    expected = [next(filter(None, map(first_group.get, ngrams_of(text, n))), 0) for text in texts]
    index = ngrams.new_index(n, [ngrams.list_ngrams(as_texts(g), n).values for g in groups])
    assert ngrams.match(as_texts(texts), index).tolist() == expected


def test_every_run_of_13_words_is_found_and_no_run_of_12(tmp_path):
    words = [f"w{number}" for number in range(2 * WORDS_AT_ONCE + 100)]
    step = prepared(write(tmp_path / "a.jsonl", " ".join(words)))
    runs = [words[start : start + 13] for start in range(len(words) - 12)]
    assert len(dropped(step, *(f"x {' '.join(run)} y" for run in runs))) == len(runs)
    assert not dropped(step, *(f"x {' '.join(run[1:])} y" for run in runs))
    across_the_buffers_end = ["x " * (WORDS_AT_ONCE + n) + " ".join(runs[0]) for n in range(20)]
    assert len(dropped(step, *across_the_buffers_end)) == 20


def test_nothing_matches_by_chance(tmp_path):
    rng = random.Random(0)
    items, texts = (
        [" ".join(rng.choices(CLEAN.split(), k=200)) for _ in range(1000)] for _ in range(2)
    )
    assert not dropped(prepared(write(tmp_path / "a.jsonl", *items)), *texts)


def test_formatting_does_not_hide_a_leak_and_other_numbers_are_no_leak(tmp_path):
    step = prepared(write(tmp_path / "a.jsonl", {"q": FERRY}, {"q": BAKER}))
    leaks = f"Q7:\n{FERRY.upper()}".replace(" ", "\r\n"), BAKER.replace("'s café", "’s **cafe**")
    assert dropped(step, *leaks, FERRY.replace("12", "15"), CLEAN) == list(leaks)


def save_table(path, delimiter, encoding):
    with path.open("w", newline="", encoding=encoding) as file:
        rows = [["id", "Question"], [1, FERRY.replace(". ", ".\n")], [2, BAKER]]
        csv.writer(file, delimiter=delimiter).writerows(rows)


RECORDS = [{"id": 1, "question": FERRY}, {"id": 2, "question": None}, {"id": 3, "question": BAKER}]
LINES = "\n\n".join(map(json.dumps, RECORDS))
SAVERS = {
    "a.jsonl": lambda path: path.write_text(LINES, "utf-8-sig"),
    "a.zip": lambda path: path.write_bytes(zipped({"a.jsonl": LINES})),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "a.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "a.parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path),
    "a.csv": lambda path: save_table(path, ";", "utf-8-sig"),
    "a.tsv": lambda path: save_table(path, "\t", "utf-16"),
    "one-column.csv": lambda path: path.write_text(f"question\n{FERRY}\n{BAKER}\n"),
    "titled.csv": lambda path: path.write_text(f'Quiz\n\nid,question\n1,{FERRY}\n2,"{BAKER}"'),
    "a.txt": lambda path: path.write_text(f"{FERRY}\r\n\r\n{BAKER}"),
}


@pytest.mark.parametrize("fields", [(), ("question",)])
@pytest.mark.parametrize("name", SAVERS)
def test_any_format_is_read(tmp_path, name, fields):
    SAVERS[name](tmp_path / name)
    step = prepared(tmp_path / name, fields=fields)
    assert dropped(step, FERRY, CLEAN, BAKER) == [FERRY, BAKER]


@pytest.mark.parametrize("first", [FERRY, FERRY.replace(". ", ".\n")])
def test_a_table_with_no_header_loses_neither_a_row_nor_a_column(tmp_path, first):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[first, "A", "A"], ["Why?", BAKER, "B"]])
    assert dropped(prepared(tmp_path / "a.csv"), FERRY, CLEAN, BAKER) == [FERRY, BAKER]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ((), [FERRY, BAKER, CLEAN]),
        (("choices",), [FERRY]),
        (("choices.text", "turns.say"), [FERRY, BAKER]),
        (("choices_note",), [CLEAN]),
    ],
)
def test_fields_lead_into_objects_and_lists(tmp_path, name, fields, expected):
    record = {"choices": {"text": ["No", FERRY]}, "turns": [{"say": BAKER}], "choices_note": CLEAN}
    write(tmp_path / "a.jsonl", record)
    pq.write_table(pa.Table.from_pylist([record | {"image": b"\xff\xd8"}]), tmp_path / "a.parquet")
    assert dropped(prepared(tmp_path / name, fields=fields), FERRY, BAKER, CLEAN) == expected


def test_a_run_never_spans_two_strings(tmp_path):
    words = FERRY.split()  # No part is long enough to be matched whole.
    parts = [" ".join(words[start : start + 7]) for start in range(0, len(words), 7)]
    step = prepared(write(tmp_path / "a.jsonl", {"q": parts}, *parts, BAKER))
    assert dropped(step, FERRY, BAKER) == [BAKER]


def test_names_and_the_key_do_not_depend_on_where_the_files_lie(tmp_path):
    def step_in(folder, elsewhere):
        maths = write(folder / "maths/test.jsonl", FERRY)
        prose = write(folder / "prose/test.jsonl", BAKER)
        write(elsewhere / "en/dev.jsonl", CLEAN)
        return prepared(prose, maths, elsewhere, maths)

    step = step_in(tmp_path, tmp_path / "more")
    names = "maths/test.jsonl", "prose/test.jsonl", "en/dev.jsonl"
    for text, name in zip((FERRY, BAKER, CLEAN), names, strict=True):
        assert reason(step, text) == f"decontaminate.{name}"
    assert step_in(tmp_path / "a/b", tmp_path / "c").key() == step.key()


def test_a_worker_needs_no_file_and_a_url_is_fetched_once(tmp_path, hub):
    content = write(tmp_path / "a.jsonl", {"q": FERRY}).read_bytes()
    url = hub.put("b.jsonl.gz", gzip.compress(content.replace(b"12", b"15")))
    shipped = pickle.dumps(prepared(tmp_path / "a.jsonl", url))
    sent = hub.bytes_sent()
    prepared(url)
    assert hub.bytes_sent() - sent <= 1  # Finding its size takes one byte.
    (tmp_path / "a.jsonl").unlink()
    shutil.rmtree(tmp_path / "cache")
    assert reason(pickle.loads(shipped), FERRY) == "decontaminate.a.jsonl"
    assert reason(pickle.loads(shipped), FERRY.replace("12", "15")) == "decontaminate.b.jsonl.gz"


def test_a_file_that_changes_after_it_was_hashed_is_not_used(tmp_path):
    step = Decontaminate((str(write(tmp_path / "a.jsonl", FERRY)),)).load()
    write(tmp_path / "a.jsonl", BAKER)
    with pytest.raises(TryLater, match=r"benchmark .*a\.jsonl changed during the build"):
        step.prepare()


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("b.jsonl", b"", (), r"b\.jsonl holds no text"),
        ("b.jsonl", b'{"ctx": "a", "q": 1}', ("q",), r"b\.jsonl has no text .*\(found: ctx\)"),
        ("b.jsonl", b'{"q": "a"}', ("q", "anser"), r"field 'anser' \(found: q\)"),
        ("b.jsonl", b'{"q": "a"}\n\n{"q": "cut', (), r"b\.jsonl, line 3: not valid JSON"),
        ("b.jsonl", b'{"q": "a"}\n{"q": "caf\xe9"}', (), r"b\.jsonl, line 2: not valid UTF-8"),
        ("b.csv", b"id,q\n1,caf\xe9\n", (), r"b\.csv, line 2: not valid UTF-8"),
        ("b.jsonl.gz", gzip.compress(LINES.encode())[:-20], (), r"b\.jsonl\.gz is truncated"),
        ("b.tar", tar({"c.csv": b"question,answer\nwho,me\n"}), (), r"b\.tar/c\.csv .* Unpack it"),
        ("b.tar", tar({"c.jsonl": b'{"q": "a"}\n{"q"\n'}), (), r"b\.tar/c\.jsonl, line 2: "),
    ],
    ids=[
        "empty",
        "no field",
        "typo",
        "cut",
        "cp1252",
        "cp1252 table",
        "cut gzip",
        "table in tar",
        "cut in tar",
    ],
)
def test_one_bad_file_among_good_ones_is_an_error(tmp_path, name, content, fields, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        prepared(write(tmp_path / "a.jsonl", {"q": FERRY}), tmp_path / name, fields=fields)


@pytest.mark.parametrize(
    ("against", "ngram", "message"),
    [
        ([], 13, r"against is \[\]; it must be one name or more"),
        (["gone/*.jsonl"], 13, "matches no file"),
        (["a.jsonl"], 0, "ngram is 0; it must be a whole number from 1 to 100"),
    ],
)
def test_wrong_settings_are_refused(against, ngram, message):
    with pytest.raises(UsageError, match=message):
        parse_step({"step": "decontaminate", "against": against, "ngram": ngram}).load()


def test_a_benchmark_with_no_ngram_stops_the_build_and_the_advice_works(tmp_path):
    write(tmp_path / "evals/a.jsonl", {"q": "Which way does the tide run?"}, {"q": "Why?"})
    write(tmp_path / "evals/b.jsonl", {"q": FERRY})
    texts = ["So: which way does the tide run here?", CLEAN]
    done = run_prep("build", write_recipe(tmp_path, texts))
    assert done.returncode == 1
    assert f"none of the 2 items in {tmp_path}/evals/a.jsonl has 8 words" in done.stderr
    assert not (tmp_path / "out/manifest.json").exists()
    build(write_recipe(tmp_path, texts, ", ngram = 6"))
    assert texts_of(tmp_path / "out") == [CLEAN]


def test_a_build_reports_each_file_and_follows_its_edits(tmp_path):
    write(tmp_path / "evals/maths.jsonl", {"q": FERRY}, {"q": "Why?"}, {"q": None})
    write(tmp_path / "evals/prose.jsonl", {"ctx": BAKER})
    recipe, out = write_recipe(tmp_path, [FERRY, CLEAN, BAKER, f"1. {FERRY}"]), tmp_path / "out"
    done = run_prep("build", recipe, "--json")
    assert "maths.jsonl: 2 of 3 items are too short" in done.stderr
    assert "prose.jsonl: 0 of 1 items are too short" in done.stderr
    hits = {"decontaminate.maths.jsonl": 2, "decontaminate.prose.jsonl": 1, "empty": 0}
    assert json.loads(done.stdout)["records"]["dropped"] == hits
    report = run_prep("inspect", out, "--html", tmp_path / "page.html").stdout
    assert ["maths.jsonl", "3", "2", "2"] in map(str.split, report.splitlines())
    assert "prose.jsonl</th><td>1</td><td>0</td><td>1</td>" in (tmp_path / "page.html").read_text()
    listed = run_prep("dropped", out, "--reason", "decontaminate.prose.jsonl", "--json")
    assert json.loads(listed.stdout)["text"] == BAKER

    program = "import prep, sys; print(prep.build(sys.argv[1]).status, 'numba' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program, recipe], text=True)
    assert printed == "unchanged False\n"

    write(tmp_path / "evals/prose.jsonl", {"ctx": CLEAN})
    assert build(recipe, "--executor", "ray", run=spawn_prep, cwd="/")["executor"] == "ray"
    assert texts_of(out) == [BAKER]


def test_an_item_of_eight_words_or_more_is_matched_whole(tmp_path):
    items = [
        " ".join(CLEAN.split()[:8]),
        " ".join(BAKER.split()[:11]),
        "How many cars cross in all?",
    ]
    step = prepared(write(tmp_path / "a.jsonl", *({"q": item} for item in items)))
    texts = [CLEAN.upper(), f"Q: {BAKER}", " ".join(BAKER.split()[:10]) + " stay.", FERRY]
    found = [reason for reason, _ in outcomes([step], texts)]
    assert found == ["decontaminate.a.jsonl", "decontaminate.a.jsonl", None, None]


def test_only_a_benchmark_that_was_partly_missed_has_a_new_key(tmp_path):
    assert "revision" not in prepared(write(tmp_path / "a.jsonl", {"q": FERRY, "a": "84"})).key()
    assert "revision" in prepared(write(tmp_path / "b.jsonl", {"q": FERRY[:40]})).key()


def test_every_split_of_an_archive_is_matched(tmp_path):
    with zipfile.ZipFile(tmp_path / "quiz.zip", "w") as archive:
        archive.writestr("quiz/train.jsonl", json.dumps({"q": FERRY}))
        archive.writestr("quiz/test.jsonl", json.dumps({"q": BAKER}))
    found = outcomes([prepared(tmp_path / "quiz.zip")], [FERRY, BAKER, CLEAN])
    assert [text for _, text in found] == [None, None, CLEAN]


def test_a_pair_goes_if_either_half_leaks(tmp_path):
    write(tmp_path / "evals/a.jsonl", FERRY)
    pairs = [("Ask", FERRY), (FERRY, "84"), ("Tell", CLEAN)]
    records = [{"text": text, "to": target} for text, target in pairs]
    build(write_recipe(tmp_path, records, source='target_field = "to"'))
    assert texts_of(tmp_path / "out") == ["Tell", CLEAN]


def test_benchmarks_past_the_limit_are_refused(tmp_path, monkeypatch):
    for name in "ab":
        write(tmp_path / f"{name}.jsonl", {"q": "one two three four"})
    monkeypatch.setattr("prep.steps.decontaminate.MOST_NGRAMS", 8)
    Decontaminate((str(tmp_path),), ngram=1).load().prepare()
    monkeypatch.setattr("prep.steps.decontaminate.MOST_NGRAMS", 7)
    with pytest.raises(DataError, match=r"b\.jsonl, the benchmarks pass the limit of 7 words"):
        Decontaminate((str(tmp_path),), ngram=1).load().prepare()
