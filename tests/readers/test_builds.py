"""Reading, as seen through `prep build`."""

import json

import pyarrow as pa
import pyarrow.feather as feather
import pytest

import prep
from tests.support.commands import build, run_prep
from tests.support.hub import parquet
from tests.support.reading import COMPRESS, RARER_COMPRESS, as_csv, built_texts, jsonl, write

TEXTS = [f'{number}: Zoë said "go",\n\tand went; 雨.' for number in range(300)]
SMALL_UNITS = ("--set", "shard.source_mb=0.002")


@pytest.fixture
def options(tmp_path):
    return "--out", tmp_path / "out", "--val-fraction", 0, "--tokenizer", "bytes"


@pytest.mark.slow
def test_every_format_and_compression_gives_the_same_ids(tmp_path, options):
    textual = {
        "a.jsonl": jsonl(TEXTS),
        "a.json": json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
        "a.csv": as_csv([("id", "text"), *enumerate(TEXTS)]),
        "a.tsv": as_csv([("id", "text"), *enumerate(TEXTS)], delimiter="\t"),
        "a.txt": "\n<|endoftext|>\n".join(TEXTS).encode(),
    }
    files = textual | {"a.parquet": parquet(TEXTS, row_group_size=20)}
    for suffix, compress in (COMPRESS | RARER_COMPRESS).items():
        files |= {f"{name}.{suffix}": compress(data) for name, data in textual.items()}
    for name, data in files.items():
        write(tmp_path / "in" / name, data)
    feather.write_feather(pa.table({"text": TEXTS}), tmp_path / "in" / "a.arrow")
    for number, text in enumerate(TEXTS):
        write(tmp_path / "documents" / f"{number:03}.md", text)

    build(*(tmp_path / "in").iterdir(), tmp_path / "documents", *options)
    assert built_texts(tmp_path / "out") == TEXTS * (len(files) + 2)


@pytest.mark.parametrize("kind", ["line", "row"])
def test_a_bad_record_deep_in_a_split_file_has_its_true_number(tmp_path, options, kind):
    if kind == "line":
        data = jsonl(TEXTS[:250]) + b"\n\n{broken\n" + jsonl(TEXTS[250:])
    else:
        values = [*map(str.encode, TEXTS[:250]), None, None, b"\xff", *map(str.encode, TEXTS[250:])]
        data = parquet(pa.array(values).view(pa.string()), row_group_size=10)
    path = write(tmp_path / "corpus", data)

    failed = run_prep("build", path, *options, *SMALL_UNITS)
    assert failed.returncode == 1
    assert f"corpus, {kind} 253" in failed.stderr

    allowed = build(path, *options, *SMALL_UNITS, "--max-bad", "1%")
    assert allowed["units"]["built"] == 0 < 2 < allowed["units"]["reused"]
    assert built_texts(tmp_path / "out") == TEXTS
    assert prep.open_dataset(tmp_path / "out")["train"].origin(250).number == 254
    (reject,) = map(json.loads, (tmp_path / "out" / "rejects.jsonl").read_text().splitlines())
    assert 253 in reject.values()


@pytest.mark.slow
def test_a_file_damaged_near_its_end_is_skipped_whole_on_request(tmp_path, options):
    write(tmp_path / "in" / "a.jsonl", jsonl(["kept"]))
    write(tmp_path / "in" / "b.jsonl.gz", COMPRESS["gz"](jsonl(TEXTS * 300))[:-20])

    failed = run_prep("build", tmp_path / "in", *options)
    assert failed.returncode == 1
    assert "b.jsonl.gz is truncated" in failed.stderr
    assert "--skip-damaged" in failed.stderr

    assert build(tmp_path / "in", *options, "--skip-damaged")["records"]["read"] == 1
    assert built_texts(tmp_path / "out") == ["kept"]


def test_a_wrong_field_in_the_last_file_fails_before_any_unit_is_built(tmp_path, options):
    write(tmp_path / "in" / "a.jsonl", jsonl(TEXTS))
    write(tmp_path / "in" / "z.jsonl", '{"body": "one"}')
    failed = run_prep("build", tmp_path / "in", *options, *SMALL_UNITS)
    assert failed.returncode == 1
    assert "z.jsonl" in failed.stderr
    assert not list((tmp_path / "out").rglob("*.bin"))


def test_the_output_may_lie_inside_the_source(tmp_path, options):
    write(tmp_path / "é [1] x.JSONL", jsonl(TEXTS) + b"{broken\n")
    build(tmp_path, *options, "--max-bad", 1)
    assert build(tmp_path, *options, "--max-bad", 1)["status"] == "unchanged"
    assert build(tmp_path / "**" / "*", *options, "--max-bad", 1)["status"] == "unchanged"


def test_small_files_keep_their_places_among_other_files(tmp_path, options):
    files = {
        "a.md": "one",
        "b.md": b"\xe9",
        "c.txt": "two\n<|endoftext|>\nthree\n",
        "d.md": " ",
        "e.md": "fo\r\nur",
    }
    for name, data in files.items():
        write(tmp_path / "in" / name, data)
    result = build(tmp_path / "in", *options, "--max-bad", 1)
    assert built_texts(tmp_path / "out") == ["one", "two", "three", "fo\nur"]
    train = prep.open_dataset(tmp_path / "out")["train"]
    origins = [(origin.path, origin.number) for origin in map(train.origin, range(4))]
    assert origins == [("a.md", 1), ("c.txt", 1), ("c.txt", 3), ("e.md", 1)]
    assert result["records"]["dropped"] == {"bad": 1, "empty": 1}
