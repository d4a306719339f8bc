"""A split given as a list of paths, patterns and URLs."""

import logging
import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from types import ModuleType

from prep.core.errors import DataError
from prep.core.printable import one_line, some_of
from prep.sources import crawl_lists, local
from prep.sources.file import SourceFile
from prep.sources.folders import FileFilter, divide
from prep.sources.split_names import has_held_out_word
from prep.store import is_url

log = logging.getLogger(__name__)

_Found = tuple[str, list[SourceFile]]  # An entry's root, and its files with their full paths.


def module_for(entry: str) -> ModuleType:
    """The module that has `find` and `is_unchanged` for a path or a URL."""
    if not is_url(entry):
        return local
    from prep.sources import remote

    return remote


def list_split(entries: Sequence[str], chooser: FileFilter) -> list[SourceFile]:
    return _with_relative_paths([_find(entry, chooser) for entry in entries])


def looked_up(files: Sequence[SourceFile], chooser: FileFilter) -> Sequence[SourceFile]:
    """A crawl's list gives only the names of its files."""

    def find(url: str) -> SourceFile:
        file: SourceFile = module_for(url).find(url, chooser)[1][0]
        return file

    return crawl_lists.looked_up(files, find, lazily=chooser.settings.limit is not None)


def _find(entry: str, chooser: FileFilter) -> _Found:
    entry = entry.removeprefix("file://")
    exclusions = chooser.exclusions.total()
    root, files = module_for(entry).find(entry, chooser)
    if crawl_lists.is_list(entry) and len(files) == 1 and chooser.settings.format != "text":
        with module_for(entry).open_file(files[0]) as stream:
            root, files = crawl_lists.listed_files(entry, stream.read())
    if not files and chooser.exclusions.total() == exclusions:
        raise DataError(
            f"{one_line(root)} holds no file that can be read, so there are no documents."
        )
    return root, chooser.without_excluded(root, files)


def _with_relative_paths(found: list[_Found]) -> list[SourceFile]:
    """Each file once, with its path relative to the folder that holds all of the entries."""
    roots = [root for root, _ in found]
    files = {file.url: file for _, its_files in found for file in its_files}
    if not files:
        raise DataError(f"{some_of(roots)} holds no file that source.exclude leaves to read.")
    local_roots = [root for root in roots if not is_url(root)]
    remote_roots = [root.partition("://")[2] for root in roots if is_url(root)]
    prefix = {
        False: os.path.commonpath(local_roots) if local_roots else "",
        True: posixpath.commonpath(remote_roots) if remote_roots else "",
    }
    by_path: dict[str, SourceFile] = {}
    for file in files.values():
        path = name = local.escape_name(file.path.removeprefix(prefix[file.remote]).lstrip("/"))
        copies = 1
        while path in by_path:  # Such as two URLs that differ only in their queries.
            copies += 1
            path = f"{copies}/{name}"
        by_path[path] = replace(file, path=path)
    return sorted(by_path.values(), key=attrgetter("path"))


def list_splits(
    train: Sequence[str], val: Sequence[str], chooser: FileFilter
) -> dict[str, list[SourceFile]]:
    if len(train) == 1 and _is_dataset_dict(train[0]):  # Its test split must stay out of training.
        folder, own_val = train[0], os.path.join(train[0], "validation")
        if not val and chooser.settings.val_fraction is None and os.path.isdir(own_val):
            val = [own_val]
        read = "train and validation splits" if own_val in val else "train split"
        log.info("%s is a saved DatasetDict: reading only its %s.", folder, read)
        train = [os.path.join(folder, "train")]
    with_val = not val and chooser.settings.val_fraction is None
    splits = {"val": list_split(val, chooser)} if val else {}
    chooser.named.update(file.url for file in splits.get("val", ()))
    taken, for_train, for_val = set(chooser.named), [], []
    # The narrowest entry decides about a file, so that naming one overrides its folder's rules.
    found = dict.fromkeys(train, ("", list[SourceFile]()))
    for entry in sorted(found, key=len, reverse=True):
        found[entry] = _find(entry, chooser)
        chooser.named.update(file.url for file in found[entry][1])
    for entry, (root, files) in sorted(found.items(), key=lambda item: len(item[1][1])):
        files = [file for file in files if file.url not in taken]
        taken.update(file.url for file in files)
        # What the user wrote of the last folder's name and below.
        spelled = entry.rpartition(f"{posixpath.dirname(root)}/")[2]
        is_meant = len(found) == 1 or has_held_out_word(spelled) or os.path.isfile(entry)
        files, val_files = divide(root, files, chooser, with_val, is_meant)
        for_val += [(root, val_files)] if val_files else []
        for_train.append((root, files))
    if val and not any(files for _, files in for_train):
        raise DataError("Every file is in --val, which leaves no documents to train on.")
    if for_val:
        splits["val"] = _with_relative_paths(for_val)
    return {"train": _with_relative_paths(for_train), **splits}


def _is_dataset_dict(folder: str) -> bool:
    return os.path.isfile(f"{folder}/dataset_dict.json") and os.path.isdir(f"{folder}/train")
