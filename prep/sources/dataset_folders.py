"""Tells a built dataset from a corpus. It is read only when it is named, never as loose files."""

import glob
import os
import re
from collections.abc import Callable, Sequence

from prep.core.errors import DataError, UsageError
from prep.core.formats import DOCUMENT_SUFFIXES, has_corpus_suffix, suffix_of
from prep.dataset.files import build_outputs
from prep.dataset.manifest import MANIFEST, MIX
from prep.sources.file import SourceFile
from prep.sources.folders import report
from prep.store import LOCK_FILE, Location, Store, is_url, open_store

_MANIFEST_START = re.compile(rb'\{"format":\d+,"version":"[0-9a-f]{16}"')
_MOST_URLS_TRIED = 10  # Each costs a request or two.
_BESIDE_THE_SHARDS = r"(manifest|mix|history|barred|versions/\w{16})\.json|(runs|rejects)\.jsonl"


def named_dataset(entries: Sequence[str]) -> Location | None:
    """The first of these paths and URLs that is a dataset's folder, with or without @VERSION."""
    for entry in entries:
        if is_url(entry) and not entry.startswith("file://"):
            path = entry.partition("?")[0]
            is_file = has_corpus_suffix(path) or suffix_of(path) in DOCUMENT_SUFFIXES
            if is_file or glob.has_magic(path) or len(entries) > _MOST_URLS_TRIED:
                continue
        elif os.path.isfile(entry):
            continue
        try:
            location = Location.parse(entry)
        except UsageError:  # Files may lie at kinds of URL that a dataset cannot.
            continue
        if holds_dataset(open_store(location.at(None))):
            return location
    return None


def holds_dataset(store: Store) -> bool:
    for name in MANIFEST, MIX:
        try:
            with store.open(name) as file:
                if _MANIFEST_START.match(file.read(64)):
                    return True
        except (OSError, DataError):  # A server may deny what it does not have.
            continue
    return False


def without_datasets(
    root: str, files: list[SourceFile], store_at: Callable[[str], Store]
) -> list[SourceFile]:
    """Less the files of any dataset below `root`, which a pattern or a bucket's listing covers."""
    own_file = re.compile(rf"/({build_outputs().pattern}|{_BESIDE_THE_SHARDS}|input\.txt)\Z")
    matches = (own_file.search(file.path) for file in files)
    suspects = sorted({match.string[: match.start()] for match in matches if match})
    folders = [each for each in suspects if len(each) > len(root) and _is_ours(store_at(each))]
    report(folders)
    inside = tuple(f"{folder}/" for folder in folders)
    return [file for file in files if not file.path.startswith(inside)]


def _is_ours(store: Store) -> bool:
    """A dataset whose first build has not ended has only its lock file."""
    return holds_dataset(store) or store.stat(LOCK_FILE) is not None
