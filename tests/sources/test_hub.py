import json
import os
import subprocess
import sys
import tempfile

import pytest

import prep
from prep.core.errors import DataError, TryLater, UsageError
from prep.recipe.settings import SourceSettings
from prep.sources import find_model, list_sources
from tests.support.commands import build, run_prep
from tests.support.hub import StandInHub, card, parquet
from tests.support.paths import ROOT
from tests.support.reading import built_texts, jsonl, listed, read_all, write

pytestmark = pytest.mark.slow

TRAIN = [f"Story {number}." for number in range(400)]
VAL = ["Held out.", "Also held out."]
STORIES = "roneneldan/TinyStories"
TOKEN = "hf_SECRET"


def splits(name, **settings):
    listing = list_sources(SourceSettings(hub=name, **settings), "/nowhere")
    return {split: [file.path for file in files] for split, files in listing.splits.items()}


@pytest.fixture
def options(tmp_path):
    return "--out", tmp_path / "out", "--tokenizer", "bytes"


@pytest.mark.parametrize(
    ("recipe", "publish", "val"),
    [
        ("tinystories", lambda hub: hub.add_tinystories(TRAIN, VAL), VAL),
        ("wikitext-2", lambda hub: hub.add_wikitext(TRAIN, VAL), VAL),
        ("wikitext-103", lambda hub: hub.add_wikitext(TRAIN, VAL, "wikitext-103-raw-v1"), VAL),
        ("fineweb", lambda hub: hub.add_fineweb(TRAIN), None),
        ("fineweb-edu", lambda hub: hub.add_fineweb(TRAIN, "HuggingFaceFW/fineweb-edu"), None),
        ("openwebtext", lambda hub: hub.add_openwebtext(TRAIN), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_recipe_builds_from_the_hub_and_from_a_clone(
    hub, tmp_path, options, recipe, publish, val
):
    publish(hub)
    assert recipe in run_prep("recipes").stdout
    version = build(recipe, *options)["version"]
    held_out = built_texts(tmp_path / "out", "val")
    assert built_texts(tmp_path / "out") == [text for text in TRAIN if text not in held_out]
    assert held_out == val if val else set(held_out) <= set(TRAIN) and len(held_out) < 12

    ((_, name),) = hub.repositories
    clone = hub.clone(name, tmp_path / "clone [1]")
    hub.requests.clear()
    assert build(recipe, *options, "--source", clone)["version"] == version
    assert hub.requests == []


LAYOUTS = {
    "sharded": ["data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "x.txt"],
    "by-name": ["my_train.jsonl", "dev.jsonl", "test.jsonl"],
    "by-folder": ["train/a.jsonl", "train/é b.jsonl", "valid/a.jsonl"],
    "unsplit": ["a.jsonl", "more/b.jsonl", "notes.md", "make.py"],
}


def test_splits_are_those_that_load_dataset_finds_on_the_same_hub(hub):
    for name, paths in LAYOUTS.items():
        hub.add(f"o/{name}", {path: jsonl([path]) for path in paths})
    hub.add_tinystories(TRAIN, VAL)
    names = [name for _, name in hub.repositories]
    script = (
        "import datasets, json, sys; datasets.config.USE_PARQUET_EXPORT = False\n"
        "found = [datasets.load_dataset_builder(name).config.data_files for name in sys.argv[1:]]\n"
        "print(json.dumps([{str(key): one[key] for key in one} for one in found]))"
    )
    done = subprocess.run([sys.executable, "-c", script, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, found in zip(names, json.loads(done.stdout), strict=True):
        assert splits(name) == {
            ours: sorted(url.partition("@")[2].partition("/")[2] for url in found[theirs])
            for ours, theirs in (("train", "train"), ("val", "validation"))
            if theirs in found
        }


def test_a_fraction_or_a_file_takes_the_place_of_the_validation_split(hub, tmp_path):
    hub.add_tinystories(TRAIN, VAL)
    assert list(splits(STORIES, val_fraction=0)) == ["train"]
    mine = write(tmp_path / "mine.jsonl", jsonl(VAL))
    assert splits(STORIES, val=(str(mine),))["val"] == ["mine.jsonl"]


def test_only_the_configs_folder_is_listed_page_by_page(hub):
    hub.add_fineweb(TRAIN)
    hub.fail("cursor=7", 429, times=2)
    hub.fail("/revision/", "drop")
    assert len(splits("HuggingFaceFW/fineweb", config="sample-10BT")["train"]) == 15
    listings = [request.path for request in hub.requests if "/tree/" in request.path]
    assert len(listings) == 3 + 2
    assert all("10BT" in path for path in listings)


def test_a_clone_needs_only_the_files_of_its_config(hub, tmp_path):
    hub.add_fineweb(TRAIN)
    clone = hub.clone("HuggingFaceFW/fineweb", tmp_path / "clone")
    (clone / "data" / "CC-MAIN-2013-20" / "000_00000.parquet").unlink()
    found = splits("HuggingFaceFW/fineweb", config="sample-10BT", copy=str(clone))
    assert len(found["train"]) == 15


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no default config.*wikitext-2-raw-v1"),
        ({"config": "wikitext-2"}, 'no config "wikitext-2".*wikitext-103-v1, wikitext-2-raw-v1'),
        ({"config": "wikitext-2-v1", "val": ("dev",)}, 'no split "dev".*test, train, validation'),
        ({"revision": "v9"}, 'no revision "v9"'),
    ],
)
def test_a_wrong_name_lists_the_right_ones(hub, settings, message):
    hub.add_wikitext(TRAIN, VAL)
    with pytest.raises(UsageError, match=message):
        splits("Salesforce/wikitext", **settings)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.py": "", "train.txt": "one"}, "loading script"),
        ({"README.md": "Nothing yet."}, "Cannot find the splits"),
        ({"README.md": "---\nconfigs: [\n---\n", "a.txt": "one"}, "cannot be read"),
        ({"README.md": card({"default": {"train": "../*"}})}, "outside the dataset"),
    ],
)
def test_a_repository_without_usable_splits_is_explained(hub, files, message):
    hub.add("o/data", files)
    with pytest.raises(DataError, match=message):
        splits("o/data")


def test_a_new_commit_costs_only_its_changed_files(hub, tmp_path, options):
    files = {"train-0.parquet": parquet(TRAIN[:200]), "train-1.parquet": parquet(TRAIN[200:])}
    first = hub.add("o/data", files)
    options = "o/data", *options, "--val-fraction", 0, "--set", "shard.source_mb=0.001"
    version = build(*options)["version"]

    hub.add("o/data", files | {"train-1.parquet": parquet(TRAIN[300:])})
    hub.requests.clear()
    assert build(*options)["units"] == {"built": 1, "reused": 1}
    assert hub.bytes_sent("train-0") <= 1
    assert built_texts(tmp_path / "out") == TRAIN[:200] + TRAIN[300:]
    assert build(*options, "--set", f'source.revision="{first}"')["version"] == version


@pytest.mark.parametrize(("gated", "advice"), [(True, "Accept its terms"), (False, "private")])
def test_a_token_opens_a_closed_dataset_and_is_kept_nowhere(
    hub, tmp_path, options, monkeypatch, gated, advice
):
    hub.add("o/data", {"train.jsonl": jsonl(TRAIN)}, token=TOKEN, gated=gated)
    refused = run_prep("build", "o/data", *options)
    assert refused.returncode in (1, 2)
    assert advice in refused.stderr
    assert "HF_TOKEN" in refused.stderr

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    done = run_prep("build", "o/data", *options, "--val-fraction", 0)
    assert built_texts(tmp_path / "out") == TRAIN
    assert TOKEN not in done.stdout + done.stderr + repr(listed(hub="o/data"))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if TOKEN.encode() in path.read_bytes()] == []


def test_the_token_is_not_sent_on_to_the_file_store(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.add("o/data", {"a.jsonl": jsonl(VAL)}, token=TOKEN)
    with StandInHub() as store:
        hub.fail(
            "resolve.*a.jsonl", 302, times=99, headers={"Location": store.put("x", jsonl(VAL))}
        )
        assert read_all("hf://datasets/o/data/a.jsonl").texts == VAL
        assert {request.headers.get("Authorization") for request in store.requests} == {None}


@pytest.mark.parametrize(
    ("pattern", "fault"), [("", "hang"), ("", 503), ("", 403), (r"\.parquet", "hang")]
)
def test_an_unreachable_hub_names_the_ways_out(hub, options, monkeypatch, pattern, fault):
    hub.add_tinystories(TRAIN, VAL)
    splits(STORIES)
    monkeypatch.setattr("prep.store.remote.DEADLINE_S", 0.3)
    hub.fail(pattern, fault, times=99)
    done = run_prep("build", "tinystories", *options)
    assert done.returncode == 75
    assert "SOURCE=" in done.stderr
    assert "make demo" in done.stderr


def test_offline_mode_asks_nothing(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(TryLater, match="HF_HUB_OFFLINE"):
        splits(STORIES)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("o/data", ["en/a.jsonl", "en/b.jsonl", "fr/a.jsonl"]),
        ("o/data/en", ["a.jsonl", "b.jsonl"]),
        ("o/data/*/a.jsonl", ["en/a.jsonl", "fr/a.jsonl"]),
        ("o/data@refs/pr/1/**/*.jsonl", ["new.jsonl"]),
    ],
)
def test_hf_urls_name_files_folders_and_patterns(hub, url, expected):
    names = "en/a.jsonl", "en/b.jsonl", "fr/a.jsonl", "README.md", ".gitattributes"
    hub.add("o/data", dict.fromkeys(names, jsonl(VAL)))
    hub.add("o/data", {"new.jsonl": jsonl(VAL)}, ref="refs/pr/1")
    assert [file.path for file in listed(f"hf://datasets/{url}")] == expected


def test_make_shards_as_the_readme_gives_it(tmp_path):
    def make(*variables):
        venv, out = os.path.relpath(sys.prefix, ROOT), tempfile.mkdtemp(dir=tmp_path)
        done = subprocess.run(
            ["make", "-o", f"{venv}/.prep", "shards", f"VENV={venv}", *variables],
            cwd=ROOT,
            env=os.environ | hub.env(tmp_path) | {"ARGS": f"--out {out}"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        dataset = prep.open_dataset(out)
        return {split: [ids.tolist() for ids in dataset[split]] for split in dataset}

    # GPT-2's ids for the two texts, each followed by <|endoftext|>.
    train, val = "Once upon a time", "Hello world"
    train_ids, val_ids = [7454, 2402, 257, 640, 50256], [15496, 995, 50256]
    with StandInHub() as hub:
        hub.add_gpt2()
        hub.add_tinystories([train] * 8, [val])
        hub.add("someone/anything", {"train.csv": f"text\n{val}", "dev.csv": f"text\n{train}"})
        assert make("DATASET=tinystories") == {"train": [train_ids] * 8, "val": [val_ids]}
        assert make("DATASET=someone/anything") == {"train": [val_ids], "val": [train_ids]}
        hub.fail("/datasets/", 503, times=99)
        copy = write(tmp_path / "my copy.txt", f"{train}\n<|endoftext|>\n")
        from_copy = make("DATASET=tinystories", f"SOURCE={copy}")
        assert from_copy["train"] + from_copy["val"] == [train_ids]


def card_with(parameters):
    return f"---\nconfigs:\n- config_name: default\n  {parameters}\n---\n"


@pytest.mark.parametrize(
    ("parameters", "name", "data", "expected"),
    [
        ("sample_by: paragraph", "a.txt", "One\ntwo\n\nThree", ["One\ntwo", "Three"]),
        ("sample_by: document", "a.txt", "One\n\ntwo", ["One\n\ntwo"]),
        ("sep: '~'", "a.csv", "id~text\n1~One, two\n", ["One, two"]),
        ("field: data", "a.json", '{"version": "1", "data": [{"text": "One"}]}', ["One"]),
        ("column_names: [label, text]", "a.csv", "ham,One\nspam,Two\n", ["One", "Two"]),
        ("quoting: 3", "a.tsv", 'id\ttext\n1\t"One"\n', ['"One"']),
        ("encoding: cp1252", "a.txt", b"Caf\xe9", ["Café"]),
    ],
)
def test_a_cards_way_of_reading_is_honoured(
    hub, tmp_path, options, parameters, name, data, expected
):
    hub.add("o/data", {"README.md": card_with(parameters), name: data})
    options = "o/data", *options, "--val-fraction", 0
    build(*options)
    assert built_texts(tmp_path / "out") == expected
    assert build(*options, "--dry-run")["units"]["built"] == 0
    assert build(*options)["status"] == "unchanged"  # With the splits remembered.
    clone = hub.clone("o/data", tmp_path / "clone")
    assert build(*options, "--source", clone)["status"] == "unchanged"


def test_the_recipe_comes_before_the_card(hub, tmp_path, options):
    hub.add("o/data", {"README.md": card_with("sample_by: document"), "a.txt": "One\n%\nTwo"})
    build("o/data", *options, "--val-fraction", 0, "--separator", "%")
    assert built_texts(tmp_path / "out") == ["One", "Two"]


@pytest.mark.parametrize(
    "parameters", ["filters: [[score, '>', 3]]", "nrows: 1", "comment: '#'", "na_values: [x]"]
)
def test_a_card_that_chooses_rows_is_refused_by_name(hub, parameters):
    hub.add("o/data", {"README.md": card_with(parameters), "a.parquet": parquet(VAL)})
    with pytest.raises(DataError, match=f"sets `{parameters.partition(':')[0]}`"):
        splits("o/data")


def test_exclude_applies_to_a_hub_dataset(hub):
    hub.add("o/data", dict.fromkeys(["en/a.jsonl", "fr/a.jsonl"], jsonl(VAL)))
    assert splits("o/data", exclude=("fr",)) == {"train": ["en/a.jsonl"]}


def test_a_revoked_token_is_not_taken_for_a_missing_dataset(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.fail("", 401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
    with pytest.raises(UsageError, match="refuses your token"):
        splits("o/data")
    hub.fail("", 401, headers={"X-Error-Message": "Invalid username or password."})
    with pytest.raises(UsageError, match="shows no dataset"):
        splits("o/data")


def test_a_revoked_token_is_not_taken_for_a_missing_model(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.fail("", 401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
    with pytest.raises(UsageError, match="refuses your token"):
        find_model("hf://o/model/model.bin")


def test_the_token_is_not_sent_when_its_implicit_use_is_disabled(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    hub.add("o/data", {"a.jsonl": jsonl(VAL)}, token=TOKEN)
    with pytest.raises(UsageError, match="unset HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        splits("o/data")
    assert {request.headers.get("Authorization") for request in hub.requests} == {None}


def test_a_rate_limit_is_waited_out_past_the_deadline_and_named(hub, monkeypatch):
    hub.add("o/data", {"a.jsonl": jsonl(VAL)})
    monkeypatch.setattr("prep.store.remote.DEADLINE_S", 1.5)
    hub.fail("/tree/", 429, headers={"RateLimit": '"api";r=0;t=2'})
    assert len(listed("hf://datasets/o/data")) == 1
    hub.fail("/tree/", 429, times=99)
    with pytest.raises(TryLater, match=r"rate limit.*HF_TOKEN"):
        listed("hf://datasets/o/data")
