"""An upgrade costs nothing: what the first release built is still up to date.

The datasets in `upgrade`, caches included, were built from `upgrade/source` by commit 8cd7c5c.
They are frozen: never build them again to make a test pass.
"""

import dataclasses
import os
import shutil

import pytest

from prep.core.frozen import to_table
from prep.dataset.manifest import Shard
from prep.readers import ReadOptions
from prep.sources import local
from prep.tasks.cache import key_of
from tests.support.commands import build
from tests.support.corpus import manifest_of, published
from tests.support.paths import ROOT
from tests.support.reading import built_texts

FROZEN = ROOT / "tests/upgrade"
RECIPES = ["plain", "cleaned", "deduplicated", "paired"]


def touched_source(tmp_path):
    source = shutil.copytree(FROZEN / "source", tmp_path / "source")
    for path in source.rglob("*"):
        os.utime(path)
    return source


def identities(folder):
    """A file that is written again gets another inode, even if its bytes are the same."""
    return {path: path.stat().st_ino for path in folder.glob("[sp]*/*")}


@pytest.mark.parametrize("name", RECIPES)
def test_a_released_dataset_is_unchanged_and_nothing_is_built(tmp_path, name):
    out = shutil.copytree(FROZEN / name, tmp_path / name)
    before = identities(out)
    done = build(touched_source(tmp_path) / f"{name}.toml", "--out", out)
    assert (done["status"], done["units"]["built"]) == ("unchanged", 0)
    assert published(out) == published(FROZEN / name)
    assert identities(out) == before, "filtered copies and row plans are reused too"


@pytest.mark.parametrize("name", [*RECIPES, "trial"])
def test_a_clean_build_gives_the_released_bytes(tmp_path, name):
    done = build(FROZEN / f"source/{name}.toml", "--out", tmp_path / "out")
    assert done["version"] == manifest_of(FROZEN / name)["version"]
    assert published(tmp_path / "out") == published(FROZEN / name)


@pytest.fixture
def sources_as_they_were(monkeypatch):
    """The datasets below were built with these patches, so their cached surveys still apply."""
    monkeypatch.setattr(local, "_SETTLING_NS", 0)
    monkeypatch.setattr(local, "_signature", lambda status: str(status.st_size))


def test_crawls_that_were_read_as_text_are_corrected(tmp_path, sources_as_they_were):
    out = shutil.copytree(FROZEN / "crawled", tmp_path / "out")
    assert "WARC-Type: conversion" in built_texts(out)
    assert build(FROZEN / "source/crawled.toml", "--out", out)["units"] == {"built": 2, "reused": 1}
    assert built_texts(out) == [
        *("The ferry left at six.", "Rain fell on the pier."),
        *("The geese were fed.", "A gull stood on the mast.", "The tide turned."),
        *("Bring the oars.", "Mend the net."),
    ]
    assert build(FROZEN / "source/crawled.toml", "--out", out)["status"] == "unchanged"


def test_only_a_table_that_was_misread_is_built_again(tmp_path, sources_as_they_were):
    out = shutil.copytree(FROZEN / "tabled", tmp_path / "out")
    assert built_texts(out) == ["The ferry left.", "text", "Rain fell.", 'She said "go".']
    assert build(FROZEN / "source/tabled.toml", "--out", out)["units"] == {"built": 1, "reused": 1}
    assert built_texts(out) == ["The ferry left.", "Rain fell.", 'She said "go".']


def test_text_that_is_looked_at_again_is_not_built_again(tmp_path, sources_as_they_were):
    out = shutil.copytree(FROZEN / "noted", tmp_path / "out")
    done = build(FROZEN / "source/noted.toml", "--out", out)
    assert (done["status"], done["units"]["built"]) == ("unchanged", 0)


@pytest.mark.parametrize("value", [ReadOptions("jsonl", 10), Shard("b", "i", "d", 1, 2, "s", 3, 0)])
def test_a_field_that_a_later_release_adds_counts_only_when_it_is_set(value):
    later = dataclasses.make_dataclass(
        "Later", [("added", int, 0)], bases=(type(value),), frozen=True
    )
    unset, used = (later(**dataclasses.asdict(value), added=added) for added in (0, 1))
    assert (to_table(unset), key_of(unset)) == (to_table(value), key_of(value))
    assert to_table(used) == to_table(value) | {"added": 1}
    assert key_of(used) != key_of(value)
