"""Files, folders and patterns on this machine."""

import glob
import io
import json
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from prep.core.errors import DataError, UsageError
from prep.core.printable import one_line
from prep.sources import delta, folders
from prep.sources.dataset_folders import without_datasets
from prep.sources.file import SourceFile
from prep.sources.folders import FileFilter
from prep.sources.split_names import CARD
from prep.store import open_store

# Timestamps are coarse: a write this soon after another may not change them.
_SETTLING_NS = 2_000_000_000

_READ_AHEAD_BYTES = 4 << 20


def find(entry: str, chooser: FileFilter) -> tuple[str, list[SourceFile]]:
    """The entry's root folder and its files, whose `path` is still absolute."""
    entry = os.path.abspath(entry)
    if os.path.isdir(entry):
        files = _current(
            list(walk(entry, chooser)), delta.covered(entry, "", chooser.is_excluded_under)
        )
        return entry, chooser.choose(entry, _named_by_cards(entry, files, chooser))
    if os.path.lexists(entry):
        return os.path.dirname(entry), [describe(entry)]
    root = os.path.dirname(entry)
    while not os.path.isdir(root):  # Folders that exist are literal names, even with brackets.
        root = os.path.dirname(root)
    pattern = os.path.relpath(entry, root)
    if not glob.has_magic(pattern):
        raise UsageError(f"{_shown(entry)} does not exist.")

    named: dict[str, SourceFile] = {}  # Matched by suffix, and so always read.
    candidates: dict[str, SourceFile] = {}
    names = glob.glob(pattern, root_dir=root, recursive=True)
    # If brackets as a set of characters match nothing, they are part of a name.
    names = names or glob.glob(pattern.replace("[", "[[]"), root_dir=root, recursive=True)
    output = os.path.realpath(chooser.output) + os.sep

    @cache
    def is_output(folder: str) -> bool:
        return (os.path.realpath(folder) + os.sep).startswith(output)

    unwanted = folders.TOOL_FOLDERS.difference(pattern.split("/"))
    names = [name for name in names if unwanted.isdisjoint(name.split("/"))]
    for path in sorted(os.path.join(root, name) for name in names):
        if chooser.is_excluded(path):
            continue
        is_folder = os.path.isdir(path)
        if is_output(path if is_folder else os.path.dirname(path)) and not is_output(root):
            continue
        if not is_folder:
            (candidates if pattern.endswith("*") else named)[path] = describe(path)
        elif not pattern.endswith(("**", "**/*")):  # Those match the files inside as well.
            candidates |= {file.url: file for file in walk(path, chooser)}
    if not (named or candidates or (names and chooser.settings.exclude)):
        raise UsageError(f"{_shown(entry)} matches no file.")
    covered = delta.covered(root, pattern, chooser.is_excluded_under)
    files = without_datasets(root, [*(candidates | named).values()], open_store)
    files = _named_by_cards(root, _current(files, covered), chooser)
    chosen = chooser.choose(root, [file for file in files if file.url not in named])
    return root, [file for file in files if file.url in named] + chosen


def _named_by_cards(root: str, files: list[SourceFile], chooser: FileFilter) -> list[SourceFile]:
    cards = {}
    # An entry may be a clone's data folder, or a pattern that does not match its card.
    for folder in sorted({root, os.path.dirname(root), *folders.cards_among(root, files)}):
        if os.path.isfile(path := os.path.join(folder, CARD)):
            with suppress(OSError), open(path, encoding="utf-8", errors="replace") as stream:
                cards[folder] = stream.read(folders.CARD_BYTES)
    return chooser.named_by_cards(files, cards)


def _current(files: list[SourceFile], covered: delta.Covered) -> list[SourceFile]:
    logs = filter(os.path.isdir, delta.log_folders(file.path for file in files))
    try:
        entries = [describe(e.path) for log in logs for e in os.scandir(log) if e.is_file()]
    except OSError as error:
        raise _unreadable(error.filename, error) from None
    return delta.current_files(files, entries, lambda file: Path(file.path).read_bytes(), covered)


def walk(folder: str, chooser: FileFilter) -> Iterator[SourceFile]:
    """The files under a folder, through links, less the hidden, the excluded and the output."""
    seen = {os.path.realpath(chooser.output)} - {os.path.realpath(folder)}
    passed_over: list[str] = []
    pending = [folder]
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            raise _unreadable(folder, error) from None
        if ".shardmill" in entries or {"manifest.json", "shards", "versions"} <= entries.keys():
            passed_over.append(_shown(folder))  # Another shardmill dataset.
            continue
        saved = _saved_by_datasets(folder) if "state.json" in entries else None
        for name, entry in sorted(entries.items(), reverse=True):
            if folders.is_hidden(name) or chooser.is_excluded(entry.path):
                continue
            if entry.is_dir():
                pending.append(entry.path)
            elif entry.is_symlink() and not os.path.exists(entry.path):
                raise DataError(f"{_shown(entry.path)} is a broken link. Fix or remove it.")
            elif entry.is_file() and (saved is None or name in saved):
                yield describe(entry.path)
            elif name not in ("state.json", "dataset_info.json"):
                passed_over.append(_shown(entry.path))
    folders.report(passed_over)


def describe(path: str) -> SourceFile:
    try:
        status = os.stat(path)
    except OSError as error:
        raise _unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{_shown(path)} is not a regular file. Save the stream to a file first.")
    return SourceFile(
        url=path,
        path=path,
        shown=_shown(path),
        size=status.st_size,
        signature=_signature(status),
        remote=False,
        settled=time.time_ns() - status.st_ctime_ns > _SETTLING_NS,
    )


class _ReadingAhead(io.BufferedReader):
    """The disk fetches the next batch while this one is tokenized. Linux alone reads too little."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if len(data) >= _READ_AHEAD_BYTES // 4 and sys.platform == "linux":
            os.posix_fadvise(self.fileno(), self.tell(), _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
        return data


def open_file(file: SourceFile) -> BinaryIO:
    try:
        return _ReadingAhead(io.FileIO(file.url))
    except OSError as error:
        raise _unreadable(file.url, error) from None


def is_unchanged(file: SourceFile) -> bool:
    try:
        return _signature(os.stat(file.url)) == file.signature
    except OSError:
        return False


def escape_name(path: str) -> str:
    """A name that is not valid UTF-8 gets escapes such as \\xe9 for its invalid bytes."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def _saved_by_datasets(folder: str) -> set[str] | None:
    """The data files of a `save_to_disk` folder, where cached copies of them also pile up."""
    try:
        with open(os.path.join(folder, "state.json"), "rb") as stream:
            return {item["filename"] for item in json.load(stream)["_data_files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _signature(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def _shown(path: str) -> str:
    return one_line(escape_name(path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)))


def _unreadable(path: str, error: OSError) -> DataError:
    return DataError(f"{_shown(path)} cannot be read: {error.strerror}.")
