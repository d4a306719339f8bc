"""What `prep inspect` says of each column."""

import json
import random
from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.commands import build, run_prep
from tests.support.pages import page_of, text_of


def columns_of(*args):
    done = run_prep("inspect", *args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout, parse_constant=pytest.fail)["columns"]


def records(count):
    draw = random.Random(0)
    return [
        {
            "text": "x" * draw.randint(1, 50),
            "rank": None if n % 10 == 0 else draw.random(),
            "year": 2000 + n * 20 // count,  # In order, as in a corpus that is sorted by date.
            "lang": draw.choice(["en"] * 6 + ["de"] * 3 + [None]),
        }
        for n in range(count)
    ]


def test_percentiles_and_commonest_values_are_exact(built):
    rows = records(333)
    data = built({"a.jsonl": rows}, "source.keep_fields=rank,year,lang", "shard.source_mb=0.005")
    columns = columns_of(data)
    expected = {name: [row[name] for row in rows if row[name]] for name in ("rank", "year")}
    expected["tokens"] = [len(row["text"]) + 1 for row in rows]
    for name, values in expected.items():
        column = columns[name]
        assert (column["nulls"], column["estimated"]) == (len(rows) - len(values), False)
        assert (column["min"], column["max"]) == (min(values), max(values))
        for p in range(1, 100):
            within = [v for v in values if 100 * sum(w <= v for w in values) >= p * len(values)]
            assert column[f"p{p}"] == min(within)
    languages = Counter(row["lang"] for row in rows)
    assert columns["lang"]["nulls"] == languages.pop(None)
    assert columns["lang"]["commonest"] == [
        {"value": value, "documents": n, "share": n / len(rows)}
        for value, n in languages.most_common()
    ]
    lines = [line.split() for line in run_prep("inspect", data).stdout.splitlines()]
    assert ["year", "0", "2,000", "2,000", "2,001"] in [line[:5] for line in lines]
    assert ["lang", '"en"', f"{languages['en'] / len(rows):.1%},"] in [line[:3] for line in lines]


def test_a_large_split_is_sampled_from_end_to_end(built, monkeypatch):
    for name, value in {"MOST_NUMBERS": 600, "MOST_TEXTS": 600, "_LEAST_SHARDS": 20}.items():
        monkeypatch.setattr(f"prep.report.columns.{name}", value)
    data = built(
        {"a.jsonl": records(4000)}, "source.keep_fields=rank,year,lang", "shard.source_mb=0.01"
    )
    columns = columns_of(data)
    assert all(columns[name]["estimated"] for name in ("rank", "year", "lang"))
    years = [columns["year"][key] for key in ("p1", "p50", "p99")]
    assert years == pytest.approx([2000, 2010, 2019], abs=1.5)
    assert columns["rank"]["nulls"] == pytest.approx(400, rel=0.3)
    assert columns["lang"]["commonest"][0]["documents"] == pytest.approx(2400, rel=0.1)
    assert "~ is estimated" in run_prep("inspect", data).stdout


def test_times_flags_long_texts_and_numbers_that_json_lacks(tmp_path):
    table = {
        "text": ["a", "b", "c"],
        "seen": [datetime(2020, 1, 2, 3, tzinfo=UTC), None, datetime(2021, 5, 6, tzinfo=UTC)],
        "spam": [False, True, False],
        "page": ["é" * 300 + end for end in "aab"],
        "odd": [np.nan, np.inf, None],
    }
    pq.write_table(pa.table(table), source := tmp_path / "in.parquet")
    flags = "--tokenizer", "bytes", "--val-fraction", 0, "--keep-fields", "seen,spam,page,odd"
    build(source, "--out", data := tmp_path / "data", "--executor", "inline", *flags)
    columns = columns_of(data)
    assert [columns["seen"][key] for key in ("nulls", "min")] == [1, "2020-01-02T03:00:00Z"]
    assert [columns["odd"][key] for key in ("nulls", "p50")] == [3, None]
    for name, values in {"spam": [False, True], "page": ["é" * 100 + "…"] * 2}.items():
        commonest = [(each["value"], each["documents"]) for each in columns[name]["commonest"]]
        assert commonest == list(zip(values, [2, 1], strict=True))
    assert "2021-05-06" in text_of(page_of(data))


def test_the_page_has_the_top_domains_and_languages_as_text(built):
    urls = ["https://www.Kettle.org/a", "kettle.org/b?c", "http://ann@boat.net:80/", None]
    rows = [{"text": "x", "url": url, "language": "<i>\x1b"} for url in urls]
    data = built({"a.jsonl": rows}, "source.keep_fields=url,language")
    sections = {s.findtext("h2"): text_of(s) for s in page_of(data).iter("section")}
    assert sections["Top domains"].endswith("25.0% are null. kettle.org 50.0% boat.net 25.0%")
    assert sections["Languages"].endswith(r"<i>\x1b 100%")
    assert "\x1b" not in run_prep("inspect", data).stdout
