import json
import re

import numpy as np
import pytest

import prep
from prep.report import lengths, tables
from tests.support.by_hand import write_dataset
from tests.support.commands import run_prep

PACKS = {
    "concat": {"mode": "concat"},
    "best_fit": {"mode": "best_fit"},
    "document/truncate": {"mode": "document"},
    "document/split": {"mode": "document", "overflow": "split"},
    "document/window": {"mode": "document", "overflow": "window"},
    "pairs": {"mode": "pairs"},
    "pairs/causal": {"mode": "pairs", "causal": True},
}


def inspect(data, *flags):
    done = run_prep("inspect", data, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def table(data, *flags):
    """The lines for people, with their columns parted by `|`."""
    done = run_prep("inspect", data, *flags)
    assert done.returncode == 0, done.stderr
    return [re.sub(r"  +", "|", line) for line in done.stdout.splitlines()]


def costs(summary):
    return {cost["name"]: cost for cost in summary["splits"]["train"]["layouts"]}


def with_lengths(folder, shards, **options):
    return write_dataset(folder, [[np.ones(n) for n in shard] for shard in shards], **options)


def test_counts_and_drops_are_those_of_the_corpus(built):
    data = built({"a.jsonl": ["héllo", "", "no", "x" * 12, "ab"]}, "clean.min_chars=3")
    summary = inspect(data)
    train = summary["splits"]["train"]
    assert (train["documents"], train["tokens"], train["text_bytes"]) == (2, 20, 18)
    assert train["bytes_per_token"] == 0.9
    assert (summary["records"]["read"], summary["records"]["kept"]) == (5, 2)
    lines = table(data)
    assert "train|2|20|1|18 B|0.90|0%" in lines
    drops = [line for line in lines if line.startswith("dropped")]
    assert len(drops) == 2 and drops[0].endswith("|2|40.0%") and drops[1].endswith("empty|1|20.0%")


def test_unknown_tokens_and_skipped_files_are_reported(tmp_path):
    data = with_lengths(tmp_path, [[100], [300]])
    manifest = json.loads((data / "manifest.json").read_text())
    manifest["splits"]["train"]["shards"][0]["unknown_tokens"] = 3
    manifest["splits"]["train"]["shards"][1]["unknown_tokens"] = 7
    manifest["skipped_files"] = ["bad\x1b[2J.gz"]
    (data / "manifest.json").write_text(json.dumps(manifest))
    assert inspect(data)["splits"]["train"]["unknown_rate"] == 10 / 400
    assert "Skipped as damaged: bad\\x1b[2J.gz" in table(data)


def test_percentiles_are_numpys(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 900, (3, 67))
    found = inspect(with_lengths(tmp_path, sizes))["splits"]["train"]["lengths"]
    percents = {"min": 0, "max": 100} | {f"p{p}": p for p in (10, 25, 50, 75, 90, 99)}
    expected = {key: np.percentile(sizes, p, method="inverted_cdf") for key, p in percents.items()}
    assert found == expected | {"mean": sizes.mean(), "estimated": False}


def test_layouts_match_a_count_by_hand(tmp_path):
    data = with_lengths(tmp_path, [[3, 5, 12, 4]], pack={"mode": "best_fit", "seq_len": 64})
    lines = table(data, "--seq-len", 8, "--global-batch", 2)
    assert lines[-6:] == [
        "Train in rows of 8|rows|padding|lost tokens|lost|batches of 2",
        "concat|2|0%|7|29.2%|1",
        "best_fit (recipe)|3|0%|0|0%|1",
        "document/truncate|4|37.5%|4|16.7%|2",
        "document/split|5|40.0%|0|0%|2",
        "document/window|5|30.0%|0|0%|2",
    ]


def test_layouts_match_the_rows_that_a_trainer_gets(tmp_path):
    sizes = np.random.default_rng(1).integers(1, 30, (3, 40, 2))
    shards = [[[np.ones(a), np.ones(b)] for a, b in shard] for shard in sizes]
    data = write_dataset(tmp_path, shards, pairs=True, pack={"mode": "concat", "seq_len": 24})
    summary = inspect(data, "--global-batch", 7)
    assert summary["splits"]["train"]["lengths"]["max"] == sizes.sum(axis=2).max()
    assert list(costs(summary)) == list(PACKS)
    for name, cost in costs(summary).items():
        rows = prep.open_dataset(data)["train"].rows(**PACKS[name])
        batch = rows.batch(range(len(rows)))
        mask = np.hstack([array for key, array in batch.items() if key.endswith("_mask")])
        assert (cost["rows"], cost["batches_per_epoch"]) == (len(rows), len(rows) // 7)
        assert (cost["tokens"], cost["padding"]) == (mask.sum(), mask.size - mask.sum())
        assert not cost["estimated"]


def test_the_recipes_own_keys_count(tmp_path):
    data = with_lengths(tmp_path, [[21]], pack={"mode": "concat", "seq_len": 8, "stride": 2})
    assert costs(inspect(data))["concat"]["rows"] == 7


def test_the_tokens_are_never_read(tmp_path, monkeypatch):
    data = with_lengths(tmp_path, [[3, 5], [12]])
    for name in ("shard_tokens", "shard_bytes", "shard_docs"):
        monkeypatch.delattr(prep.Split, name)
    assert inspect(data)["splits"]["train"]["lengths"]["p50"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["MOST_PIECES", "MOST_STEPS"])
def test_estimates_for_a_corpus_sorted_by_length_are_close_and_marked(tmp_path, monkeypatch, limit):
    random = np.random.default_rng(2)
    sizes = [random.integers(1, 10 + 8 * shard, 900) for shard in range(20)]
    data = with_lengths(tmp_path, sizes, pack={"mode": "concat", "seq_len": 64})
    exact = inspect(data)
    assert not any("~" in line for line in table(data))

    monkeypatch.setattr(lengths, "MOST_DOCUMENTS", 4000)
    monkeypatch.setattr(lengths, limit, {"MOST_PIECES": 9000, "MOST_STEPS": 700}[limit])
    rough = inspect(data)
    assert rough["splits"]["train"]["tokens"] == np.sum(sizes)
    assert rough["splits"]["train"]["lengths"]["estimated"]
    assert rough["splits"]["train"]["lengths"]["p50"] == pytest.approx(np.median(sizes), rel=0.06)
    for name, cost in costs(rough).items():
        assert cost["estimated"] == (name != "concat")
        for key in ("rows", "tokens", "lost_tokens"):
            assert cost[key] == pytest.approx(costs(exact)[name][key], rel=0.06)
        assert cost["padding_rate"] == pytest.approx(costs(exact)[name]["padding_rate"], abs=0.02)
    lines = table(data)
    assert lines[-1].startswith("~ is estimated")
    assert any(line.startswith("document/truncate|18,000|~") for line in lines)
    assert any(re.fullmatch(r"best_fit\|~[\d,]+\|~.*\|0\|0%", line) for line in lines)


def test_a_stored_plan_keeps_the_recipes_layout_exact(built, monkeypatch):
    texts = ["x" * (n % 50 + 1) for n in range(400)]
    data = built({"a.jsonl": texts}, "pack.mode=best_fit", "pack.seq_len=64")
    exact = costs(inspect(data, "--seq-len", 64))["best_fit"]
    assert exact["rows"] == len(prep.open_dataset(data)["train"].rows())
    monkeypatch.setattr(lengths, "MOST_PIECES", 50)
    assert costs(inspect(data))["best_fit"] == exact
    assert costs(inspect(data, "--seq-len", 32))["best_fit"]["estimated"]


def test_changes_are_counted_from_the_version_before(built, tmp_path):
    data = built({"a.jsonl": ["one", "two"], "b.jsonl": ["three"]})
    first = inspect(data)
    assert first["changes"] is None

    (tmp_path / "corpus/b.jsonl").unlink()
    second = inspect(built({"c.jsonl": ["four", "", "eleven"]}))
    changes = second["changes"]
    assert changes["previous"] == first["version"]
    assert (changes["splits"]["train"]["documents"], changes["splits"]["train"]["tokens"]) == (1, 6)
    assert (changes["files_added"], changes["files_removed"]) == (["c.jsonl"], ["b.jsonl"])
    assert (changes["dropped"], changes["settings"]) == ({"empty": 1}, {})

    assert table(built({}, "pack.seq_len=4"))[-4:] == [
        f"Since version {second['version']}",
        "train|the same tokens",
        "val|the same tokens",
        "pack.seq_len|1024 -> 4",
    ]
    assert inspect(f"{data}@{second['version'][:6]}") == second
    assert inspect(f"{data}@{first['version']}") == first


def test_no_order_of_versions_is_guessed_without_the_history(built):
    versions = [inspect(built({"a.jsonl": [text]}))["version"] for text in ("one", "two")]
    data = built({})
    (data / "runs.jsonl").unlink()
    (data / "history.json").unlink(missing_ok=True)
    assert [inspect(f"{data}@{version}")["changes"] for version in versions] == [None, None]


def test_a_damaged_previous_version_costs_only_the_comparison(built):
    first = inspect(built({"a.jsonl": ["one"]}))["version"]
    data = built({"a.jsonl": ["one", "two"]})
    (data / f"versions/{first}.json").write_text("{")
    done = run_prep("inspect", data)
    assert done.returncode == 0 and "Cannot compare" in done.stderr and "Since" not in done.stdout


def test_empty_splits_have_no_rates(tmp_path):
    data = write_dataset(tmp_path / "data", [], [[[1, 256]]])
    train = inspect(data, "--html", tmp_path / "page.html")["splits"]["train"]
    assert (train["bytes_per_token"], train["lengths"], train["layouts"]) == (None, None, [])
    assert "train|0|0|0|0 B|-|-" in table(data)


def test_a_folder_without_a_dataset_is_explained(tmp_path):
    done = run_prep("inspect", tmp_path)
    assert done.returncode == 1 and "No dataset" in done.stderr


@pytest.mark.parametrize(
    ("share", "text"),
    [(0, "0%"), (1e-9, "<0.01%"), (0.00154, "0.15%"), (0.5, "50.0%"), (0.99999, ">99.9%")],
)
def test_a_rate_is_never_rounded_to_none_or_all(share, text):
    assert tables.percent(share) == text
