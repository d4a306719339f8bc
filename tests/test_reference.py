"""docs/python.md names every public object, and gives the signatures that the code has."""

import dataclasses
import inspect
import re

import pytest

import prep
from prep.builder.result import BuildResult
from tests.support.paths import ROOT
from trainer.data import RowDataset, prefetch

PAGE = (ROOT / "docs/python.md").read_text()
CALLED = [prep.build, prep.Drop, prep.open_dataset, prep.Batches, prep.each_row_once]


def section(name):
    """The text under an object's heading, on one line."""
    (text,) = re.findall(rf"^### `(?:[\w.]+\.)?{name}`\n(.*?)^##", PAGE, re.M | re.S)
    return " ".join(text.split())


def spelled(function):
    """Its parameters as the page writes them: with defaults, and without types or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


@pytest.mark.parametrize("name", prep.__all__)
def test_every_public_name_has_a_heading_or_a_row(name):
    assert re.search(rf"^(###|\|) `prep\.{name}`", PAGE, re.M)


@pytest.mark.parametrize("called", [*CALLED, RowDataset, prefetch], ids=lambda each: each.__name__)
def test_a_signature_is_the_codes_and_each_parameter_is_explained(called):
    text = section(called.__name__)
    assert called.__name__ + spelled(called) in text
    assert [name for name in inspect.signature(called).parameters if f"`{name}`" not in text] == []


@pytest.mark.parametrize("owner", [prep.Split, prep.Rows, prep.Batches])
def test_a_method_has_the_parameters_that_are_shown(owner):
    shown = re.findall(r"\| `\w+\.(\w+)(\(.*?\))`", section(owner.__name__))
    assert shown
    assert shown == [(name, spelled(getattr(owner, name))) for name, _ in shown]


def test_every_field_of_a_result_is_explained():
    text = section("BuildResult")
    assert [each for each in dataclasses.fields(BuildResult) if f"`{each.name}`" not in text] == []
