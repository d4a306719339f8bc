"""A split given as a list of paths, patterns and URLs."""

import logging
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

from prep.errors import DataError
from prep.settings import SourceSettings
from prep.sources import local
from prep.sources.file import SourceFile

log = logging.getLogger(__name__)


def is_url(entry: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*://", entry) is not None


def list_split(entries: Sequence[str], settings: SourceSettings, exclude: str) -> list[SourceFile]:
    """Each file once, with its path relative to the folder that holds all of the entries."""
    roots = []
    files: dict[str, SourceFile] = {}
    for entry in entries:
        entry = entry.removeprefix("file://")
        if is_url(entry):
            from prep.sources import remote

            root, found = remote.find(entry, settings)
        else:
            root, found = local.find(entry, settings, exclude)
        if not found:
            raise DataError(f"{root} holds no file that can be read, so there are no documents.")
        roots.append(root)
        files |= {file.url: file for file in found}

    local_roots = [root for root in roots if not is_url(root)]
    remote_roots = [root.partition("://")[2] for root in roots if is_url(root)]
    prefix = {
        False: os.path.commonpath(local_roots) if local_roots else "",
        True: posixpath.commonpath(remote_roots) if remote_roots else "",
    }
    by_path: dict[str, SourceFile] = {}
    for file in files.values():
        path = name = local.printable(file.path.removeprefix(prefix[file.remote]).lstrip("/"))
        copies = 1
        while path in by_path:  # Such as two URLs that differ only in their queries.
            copies += 1
            path = f"{copies}/{name}"
        by_path[path] = replace(file, path=path)
    return sorted(by_path.values(), key=attrgetter("path"))


def list_splits(settings: SourceSettings, exclude: str) -> dict[str, list[SourceFile]]:
    train, val = _saved_splits(settings) or (settings.train, settings.val)
    splits = {"train": list_split(train, settings, exclude)}
    if val:
        splits["val"] = list_split(val, settings, exclude)
        held_out = {file.url for file in splits["val"]}
        splits["train"] = [file for file in splits["train"] if file.url not in held_out]
        if not splits["train"]:
            raise DataError("Every file is in --val, which leaves no documents to train on.")
    return splits


def _saved_splits(settings: SourceSettings) -> tuple[Sequence[str], Sequence[str]] | None:
    """The splits of a saved `DatasetDict`, whose test split must not end up in training."""
    if len(settings.train) != 1:
        return None
    train, val = (os.path.join(settings.train[0], name) for name in ("train", "validation"))
    marker = os.path.join(settings.train[0], "dataset_dict.json")
    if not (os.path.isfile(marker) and os.path.isdir(train)):
        return None
    has_val = not settings.val and settings.val_fraction is None and os.path.isdir(val)
    log.info(
        "%s is a saved DatasetDict: reading only its %s.",
        settings.train[0],
        "train and validation splits" if has_val else "train split",
    )
    return [train], [val] if has_val else settings.val
