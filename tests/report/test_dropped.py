"""The funnel, and `prep dropped`."""

import json
import shutil

import pytest

from tests.support.commands import run_prep
from tests.support.corpus import SMALL_UNITS, build_small, manifest_of, sentences, write_jsonl
from tests.support.paths import ROOT
from tests.support.served import serve

CODE = """
import prep
def judge(text, record):
    if "kettle" in text:
        return prep.Drop("<kettle>")
    return prep.Drop("boat") if "boat boat" in text else text.replace("dawn", "")
"""
RECORDS = [{"text": text, "n": n % 5} for n, text in enumerate(sentences(300))]
RECORDS[7]["text"] = " "


def reason_of(record):
    text = record["text"]
    rules = {"empty": text == " ", "where": record["n"] == 0, "function.<kettle>": "kettle" in text}
    rules["function.boat"] = "boat boat" in text
    return next((reason for reason, broken in rules.items() if broken), None)


EXPECTED = [
    {
        "reason": reason,
        "origin": {"path": "in.jsonl", "number": n, "kind": "line"},
        "text": r["text"],
    }
    for n, r in enumerate(RECORDS, 1)
    if (reason := reason_of(r))
]


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "f.py").write_text(CODE)
    steps = f'clean.steps=[{{step="function", function="{tmp_path}/f.py:judge"}}]'
    return "--set", steps, "--set", 'clean.where=[["n", ">", 0]]'


@pytest.fixture
def out(tmp_path, flags):
    done = build_small(write_jsonl(tmp_path / "in.jsonl", RECORDS), tmp_path / "out", *flags)
    assert done["units"]["built"] > 3
    return tmp_path / "out"


def dropped(*args):
    done = run_prep("dropped", *args, "--json")
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def amount(texts):
    return {"documents": len(texts), "bytes": len("".join(texts).encode())}


def test_the_funnel_gives_documents_and_bytes_for_each_step_and_rule(out):
    def texts(*reasons):
        return [record["text"] for record in RECORDS if reason_of(record) in reasons]

    def stage(step, left, *reasons):
        return {"step": step, **amount(left), "dropped": {r: amount(texts(r)) for r in reasons}}

    rules = "function.<kettle>", "function.boat"
    assert manifest_of(out)["records"]["funnel"] == [
        stage("read", texts(None, "where", *rules), "empty"),
        stage("where", texts(None, *rules), "where"),
        stage("function", [text.replace("dawn", "") for text in texts(None)], *rules),
    ]
    assert run_prep("verify", out).returncode == 0


def test_the_summary_and_both_reports_show_the_funnel(tmp_path, flags):
    source, out = write_jsonl(tmp_path / "in.jsonl", RECORDS), tmp_path / "out"
    summary = run_prep("build", source, "--out", out, *SMALL_UNITS, *flags).stdout
    report = run_prep("inspect", out, "--html", tmp_path / "page.html").stdout
    count = sum(entry["reason"] == "function.<kettle>" for entry in EXPECTED)
    for text in summary, report:
        assert ["<kettle>", f"-{count}"] in [line.split()[:2] for line in text.splitlines()]
        assert "rewritten" in text
    page = (tmp_path / "page.html").read_text()
    assert f"&lt;kettle&gt;</th><td>-{count}</td>" in page


def test_every_drop_is_listed_in_source_order_with_its_text(out):
    assert dropped(out) == EXPECTED
    assert dropped(out, "--limit", 70) == EXPECTED[:70]
    for reason in "function", "function.boat", "where":
        chosen = [entry for entry in EXPECTED if entry["reason"].startswith(reason)]
        assert dropped(out, "--reason", reason) == chosen
    first = EXPECTED[0]
    shown = f"--- where: in.jsonl, line 1\n{first['text']}\n\n"
    assert run_prep("dropped", out, "--limit", 1).stdout == shown


def test_a_step_stands_for_its_reasons_whatever_they_are_called(tmp_path):
    (tmp_path / "f.py").write_text("def judge(text, record): return text if text != 'b' else None")
    steps = f'clean.steps=[{{step="function", function="{tmp_path}/f.py:judge"}}]'
    source, out = write_jsonl(tmp_path / "in.jsonl", ["a", "b", " ", "a"]), tmp_path / "out"
    build_small(source, out, "--set", steps, "--set", "clean.dedup=true")
    for step, line in ("function", 2), ("read", 3), ("dedup", 4):
        assert [each["origin"]["number"] for each in dropped(out, "--reason", step)] == [line]


def test_a_mistyped_reason_is_named(out):
    done = run_prep("dropped", out, "--reason", "wher")
    assert (done.returncode, "Did you mean where?" in done.stderr) == (2, True)


def test_without_the_source_there_are_origins_and_no_text(tmp_path, out, flags):
    write_jsonl(tmp_path / "in.jsonl", RECORDS[::-1])
    bare = [{"reason": entry["reason"], "origin": entry["origin"]} for entry in EXPECTED]
    assert dropped(out) == bare
    (tmp_path / "in.jsonl").unlink()
    assert dropped(out) == bare
    assert run_prep("dropped", out).stderr.count("warning") == 1

    (tmp_path / "moved").mkdir()
    moved = write_jsonl(tmp_path / "moved/in.jsonl", RECORDS)
    assert build_small(moved, out, *flags)["units"]["built"] == 0
    assert dropped(out) == EXPECTED


def test_gc_keeps_the_record_of_each_version_that_it_keeps(tmp_path, out, flags):
    first = manifest_of(out)["version"]
    build_small(
        write_jsonl(tmp_path / "in.jsonl", [{"text": "a", "n": 1}]), out, *flags, "--allow-shrink"
    )
    run_prep("gc", out, "--keep", 2)
    assert len(dropped(f"{out}@{first}")) == len(EXPECTED)
    run_prep("gc", out, "--keep", 1)
    assert not list(out.glob("drops/*"))


def test_a_bad_record_is_listed_without_text(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text('{"text": "a"}\n{"text": 3}\n{"text": "\\u001b[2J"}\n{"text": "long"}\n{')
    build_small(
        source, tmp_path / "out", "--max-bad", 2, "--set", "clean.max_chars=1", "--val-fraction", 0
    )
    found = [(e["reason"], e["origin"]["number"], e.get("text")) for e in dropped(tmp_path / "out")]
    too_long = [("too_long", 3, "\x1b[2J"), ("too_long", 4, "long")]
    assert found == [("bad", 2, None), *too_long, ("bad", 5, None)]
    assert "\x1b" not in run_prep("dropped", tmp_path / "out").stdout


def test_a_dataset_with_no_record_of_its_drops_says_so(tmp_path):
    done = run_prep("dropped", shutil.copytree(ROOT / "tests/upgrade/cleaned", tmp_path / "old"))
    assert (done.returncode, "has no record of" in done.stderr) == (1, True)


def test_a_served_dataset_lists_its_drops_but_opens_no_file_that_its_log_names(out, hub):
    done = run_prep("dropped", serve(hub, out), "--json")
    assert done.returncode == 0, done.stderr
    without_text = [{"reason": each["reason"], "origin": each["origin"]} for each in EXPECTED]
    assert list(map(json.loads, done.stdout.splitlines())) == without_text
    assert done.stderr.count("The text is not at hand") == 1
