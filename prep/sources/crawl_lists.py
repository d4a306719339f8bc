"""Common Crawl's `warc.paths.gz` and `wet.paths.gz`, which stand for the files that they list.

A crawl has about 100,000 files, and finding one's size takes a request. So a listed file starts
with no size, and under `--limit` it is looked up only when the build reaches it.
"""

import gzip
import os
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import overload

from prep.core.errors import DataError
from prep.core.interrupts import thread_pool
from prep.sources.file import SourceFile
from prep.store import Location

COMMON_CRAWL = "https://data.commoncrawl.org"
_NOT_LOOKED_UP = -1  # In place of a size.
_LOOK_UPS_AT_ONCE = 8
_LIST = re.compile(r"(.*[-_./])?(warc|wet)\.paths(\.gz)?")
_PATH = re.compile(r"(\w[\w.=+-]*/)*\w[\w.=+-]*")


def is_list(entry: str) -> bool:
    return bool(_LIST.fullmatch(Location.of(entry).address)) and "*" not in entry


def listed_files(entry: str, data: bytes) -> tuple[str, list[SourceFile]]:
    """The folder that the paths start from, and the files."""
    location = Location.of(entry)
    try:
        paths = (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode().split()
    except (OSError, EOFError, zlib.error, UnicodeDecodeError):
        paths = []
    if not (paths and all(map(_PATH.fullmatch, paths))):
        raise DataError(f"{location} is not a list of a crawl's files. Download it again.")
    base = _base(location, paths[0].partition("/")[0])
    return base.address, [
        SourceFile(
            url=base.with_credentials(path),
            path=f"{base.path}/{path}",
            shown=f"{base}/{path}",
            size=_NOT_LOOKED_UP,
            signature="",
            remote=bool(base.scheme),
            settled=True,
        )
        for path in paths
    ]


def _base(location: Location, top_folder: str) -> Location:
    """A mirror or a bucket has the list inside the tree that it describes."""
    if location.scheme:
        base, found, _ = location.address.rpartition(f"/{top_folder}/")
        server = "/".join(location.address.split("/")[:3])
        return replace(location, address=base if found else server)
    path = os.path.abspath(location.address)
    for base in os.path.dirname(path), path.rpartition(f"/{top_folder}/")[0]:
        if base and os.path.exists(f"{base}/{top_folder}"):
            return Location(base)
    return Location(COMMON_CRAWL)


def looked_up(
    files: Sequence[SourceFile], find: Callable[[str], SourceFile], lazily: bool
) -> Sequence[SourceFile]:
    """The same files, each with its size and signature. `find` describes the file at a URL."""
    if all(file.size != _NOT_LOOKED_UP for file in files):
        return files
    lazy = _LazyFiles(list(files), find)
    if lazily:
        return lazy
    with thread_pool(_LOOK_UPS_AT_ONCE) as pool:
        return list(pool.map(lazy.__getitem__, range(len(lazy))))


class _LazyFiles(Sequence[SourceFile]):
    def __init__(self, files: list[SourceFile], find: Callable[[str], SourceFile]) -> None:
        self._files, self._find = files, find

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> SourceFile: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[SourceFile]: ...
    def __getitem__(self, index: int | slice) -> SourceFile | Sequence[SourceFile]:
        if isinstance(index, slice):
            return _LazyFiles(self._files[index], self._find)
        if (file := self._files[index]).size == _NOT_LOOKED_UP:
            self._files[index] = replace(self._find(file.url), path=file.path)
        return self._files[index]
