"""Where the files are: on this machine, behind URLs, or on the Hugging Face Hub."""

from dataclasses import replace
from typing import BinaryIO

from prep.errors import UsageError
from prep.settings import SourceSettings
from prep.sources import folders, local, paths
from prep.sources.file import Listing, SourceFile

__all__ = ["Listing", "SourceFile", "is_unchanged", "list_sources", "open_file"]


def list_sources(settings: SourceSettings, exclude: str) -> Listing:
    """The files of each split. Nothing under `exclude`, the output folder, is among them."""
    with folders.noting_passed_over() as passed_over:
        return replace(_list(settings, exclude), passed_over=tuple(passed_over))


def _list(settings: SourceSettings, exclude: str) -> Listing:
    if settings.hub:
        from prep.sources import hub

        return hub.list_dataset(settings, exclude)
    if settings.copy:
        raise UsageError(
            "SOURCE= (--source) stands in for a Hub dataset, and this recipe has none."
        )
    if settings.builtin:
        from prep.sources.builtin import python_corpus

        splits = {"train": [python_corpus()]}
        if settings.val:
            splits["val"] = paths.list_split(settings.val, settings, exclude)
        return Listing(splits)
    if not settings.train:
        raise UsageError("There is nothing to read: set source.train or source.hub.")
    return Listing(paths.list_splits(settings, exclude))


def open_file(file: SourceFile, end: int | None = None) -> BinaryIO:
    """A seekable stream. A remote one retries, and reads ahead, though not beyond `end`."""
    if not file.remote:
        return local.open_file(file)
    from prep.sources import remote

    return remote.open_file(file, file.size if end is None else end)


def is_unchanged(file: SourceFile) -> bool:
    if not file.remote:
        return local.is_unchanged(file)
    from prep.sources import remote

    return file.pinned or remote.is_unchanged(file)
