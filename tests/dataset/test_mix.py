import hashlib
import json
import pickle
import shutil

import pytest

import prep
from tests.support.paths import ROOT


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/format_1/mixed", tmp_path / "mixed")


def test_the_version_is_the_hash_of_the_file(folder):
    data, version = (folder / "mix.json").read_bytes(), prep.open_dataset(folder).version
    assert hashlib.sha256(data.replace(version.encode(), b"")).hexdigest()[:16] == version
    assert isinstance(prep.open_dataset(f"{folder}@{version[:4]}"), prep.Mix)
    assert isinstance(prep.open_dataset(folder / "notes"), prep.Dataset)


def test_a_mix_names_its_versions_whatever_is_current_in_a_source(folder):
    shutil.copy(folder / "code/manifest.json", folder / "notes/manifest.json")
    mix = pickle.loads(pickle.dumps(prep.open_dataset(folder)))
    assert bytes(mix["train"].sources["notes"][0][:10].tolist()) == b"The kettle"
    assert list(mix) == ["train", "val"]


@pytest.mark.parametrize(
    "change",
    [
        {"name": "../code"},
        {"name": "/code"},
        {"name": "code"},
        {"version": "../manifest"},
        {"weight": -1},
        {"weight": "3"},
        {"weight": float("nan")},
    ],
)
def test_a_damaged_mix_is_refused(folder, change):
    table = json.loads((folder / "mix.json").read_bytes())
    table["sources"][0] |= change
    (folder / "mix.json").write_text(json.dumps(table))
    with pytest.raises(prep.DataError, match=r"mix\.json is damaged"):
        prep.open_dataset(folder)


def test_a_newer_format_is_refused_and_unknown_keys_are_not(folder):
    table = json.loads((folder / "mix.json").read_bytes())
    table["sources"][0]["note"] = table["note"] = "new"
    (folder / "mix.json").write_text(json.dumps(table))
    assert list(prep.open_dataset(folder).sources) == ["notes", "code"]
    (folder / "mix.json").write_text(json.dumps(table | {"format": 2}))
    with pytest.raises(prep.DataError, match="Upgrade shardmill"):
        prep.open_dataset(folder)
