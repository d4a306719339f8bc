"""Which files make up each split: on this machine, at URLs, on the Hub or in a built dataset."""

import os
from dataclasses import replace
from typing import BinaryIO

from prep.core.errors import UsageError
from prep.core.formats import ARCHIVE_SUFFIXES, suffix_of
from prep.recipe.settings import SourceSettings
from prep.sources import local, paths
from prep.sources.dataset_folders import named_dataset
from prep.sources.file import BuiltDataset, Listing, SourceFile
from prep.sources.folders import FileFilter
from prep.sources.kinds import with_text_modes
from prep.store import is_url

__all__ = [
    "BuiltDataset",
    "Listing",
    "SourceFile",
    "find_model",
    "is_unchanged",
    "list_built",
    "list_sources",
    "open_file",
]


def list_sources(settings: SourceSettings, exclude: str) -> Listing:
    """The files of each split. Nothing under `exclude`, the output folder, is among them."""
    if built := list_built(settings, exclude):
        return built
    chooser = FileFilter(settings, exclude)
    if settings.hub:
        from prep.sources import hub_dataset

        listing = hub_dataset.list_dataset(settings.hub, chooser)
    elif settings.copy:
        raise UsageError(
            "SOURCE= (--source) stands in for a Hub dataset, and this recipe has none."
        )
    elif settings.builtin:
        from prep.sources.builtin import python_corpus

        splits = {"train": [python_corpus()]}
        if settings.val:
            splits["val"] = paths.list_split(settings.val, chooser)
        listing = Listing(splits)
    elif settings.train:
        listing = Listing(paths.list_splits(settings.train, settings.val, chooser))
    else:
        raise UsageError("There is nothing to read: set source.train or source.hub.")
    paths_read = [file.path for files in listing.splits.values() for file in files]
    # A pattern may be meant for members, which are not listed yet.
    if settings.exclude and ARCHIVE_SUFFIXES.isdisjoint(map(suffix_of, paths_read)):
        chooser.check_unused_patterns(paths_read)
    listed = with_text_modes(listing.splits)
    found = {name: paths.looked_up(files, chooser) for name, files in listed.items()}
    return replace(listing, splits=found, passed_over=tuple(chooser.passed_over))


def list_built(settings: SourceSettings, output: str) -> Listing | None:
    """The shards of each split, if the source is a built dataset."""
    if settings.hub or not (location := named_dataset([*settings.train, *settings.val])):
        return None
    from prep.sources import built  # Late, so that no other build waits for it.

    return built.list_dataset(location, settings, output)


def find_model(location: str, noun: str = "model") -> SourceFile:
    """The one file that a path, a URL or hf://OWNER/NAME/FILE names."""
    location = location.removeprefix("file://")
    if not is_url(location):
        if not os.path.isfile(location):
            raise UsageError(
                f"The {noun} {location} is not a file. Give a path, a URL or hf://OWNER/NAME/FILE."
            )
        return local.describe(os.path.abspath(location))
    from prep.sources import remote

    if location.startswith("hf://") and not location.startswith("hf://datasets/"):
        return remote.find_model_file(location)
    _, files = remote.find(location, FileFilter(SourceSettings(), ""))
    if len(files) != 1:
        raise UsageError(f"The {noun}'s URL names {len(files)} files. It must name one.")
    return files[0]


def open_file(file: SourceFile, end: int | None = None) -> BinaryIO:
    """A seekable stream. A remote one retries, and reads ahead, though not beyond `end`."""
    if file.stored:
        from prep.sources import built

        return built.open_ids(file)
    if not file.remote:
        return local.open_file(file)
    from prep.sources import remote

    return remote.open_file(file, end)


def is_unchanged(file: SourceFile) -> bool:
    return file.pinned or bool(paths.module_for(file.url).is_unchanged(file))
