"""Where the files are: on this machine, behind URLs, or on the Hugging Face Hub."""

from dataclasses import replace
from typing import BinaryIO, cast

from prep.core.errors import UsageError
from prep.recipe.settings import SourceSettings
from prep.sources import local, paths, suffixes
from prep.sources.file import Listing, SourceFile
from prep.sources.folders import FileFilter

__all__ = ["Listing", "SourceFile", "is_unchanged", "list_sources", "open_file"]


def list_sources(settings: SourceSettings, exclude: str) -> Listing:
    """The files of each split. Nothing under `exclude`, the output folder, is among them."""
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
    paths_read = (file.path for files in listing.splits.values() for file in files)
    # A pattern may be meant for members, which are not listed yet.
    if settings.exclude and suffixes.ARCHIVES.isdisjoint(map(suffixes.of, paths_read)):
        chooser.warn_of_unused_patterns()
    return replace(listing, passed_over=tuple(chooser.passed_over))


def open_file(file: SourceFile, end: int | None = None) -> BinaryIO:
    """A seekable stream. A remote one retries, and reads ahead, though not beyond `end`."""
    if not file.remote:
        return local.open_file(file)
    from prep.sources.stream import RemoteStream

    fetch = paths.module_for(file.url).fetch
    return cast(BinaryIO, RemoteStream(file, fetch, file.size if end is None else end))


def is_unchanged(file: SourceFile) -> bool:
    return file.pinned or bool(paths.module_for(file.url).is_unchanged(file))
