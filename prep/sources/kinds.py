"""What kind of file each one in a folder is, and which kinds are read.

A folder's data is of one kind: records, text, archives or logs. Nothing says which of two is meant,
so two are an error.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from prep.core.formats import (
    ARCHIVE_SUFFIXES,
    BY_SUFFIX,
    CODE_SUFFIXES,
    DOCUMENT_SUFFIXES,
    LINE_SUFFIXES,
    NOT_TEXT_SUFFIXES,
    has_compressed_suffix,
    is_crawl_index,
    suffix_of,
)
from prep.sources.file import SourceFile

Kind = Literal["records", "txt", "document", "code", "log", "archive", "about", "other"]
Kinds = Sequence[tuple[SourceFile, Kind]]

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)([-.](md|rst|txt|cff))?"
    r"|(md5|sha\d+)sums?(\.txt)?|checksums?(\.\w+)?|.*\.(md5|sha\d+)"
    r"|(vocab|merges)\.txt|(contributing|datasheet|data(set)?[-_]card)\.md"
)
# Such as README_zh.txt and DATA-LICENSE. Only in capitals, since license_plates.txt is data.
_LONGER_ABOUT = re.compile(
    r"(.*[-_. ])?((?i:readme)|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|CITATION)([-_. ].*)?"
)
_ABOUT_SUFFIXES = ("", "txt", "md", "rst")
_NEVER_DATA = re.compile(
    r"(manifest|metadata|state|dataset_(info|infos|dict)|package-lock)\.json|sample_?submission\.csv"
    r"|_success|_(common_)?metadata|_(started|committed)_\d+|thumbs\.db|desktop\.ini"
    r"|.*(~|\.(bak|tmp|part|partial|incomplete|crdownload|lock|swp))|~\$.*"
)
_CODE = re.compile(r"makefile|dockerfile|(requirements[-\w]*|cmakelists)\.txt")
_LOG = re.compile(r"(.*[-_.])?log(\.txt)?|nohup\.out|(urls|file_?list)\.txt")
_START_BYTES = 512
_RECORDS_START = re.compile(rb'PAR1|ARROW1|(\xef\xbb\xbf)?\s*\[?\s*\{\s*"')

_MOST_SIDE_BYTES = 100_000
_MANY_FILES = 20
_LARGE_BYTES = 64_000
_LONGER_THAN_A_BOOK_BYTES = 2_000_000


def file_kind(file: SourceFile, read_start: Callable[[int], bytes] | None = None) -> Kind:
    """`read_start` stands in for opening the file."""
    name, suffix = file.shown.rpartition("/")[2].lower(), suffix_of(file.shown)
    if suffix in ARCHIVE_SUFFIXES or suffix in ("7z", "rar"):
        return "archive"
    if suffix in NOT_TEXT_SUFFIXES or _NEVER_DATA.fullmatch(name):
        return "other"
    if _ABOUT_THE_DATA.fullmatch(name) or is_crawl_index(name):
        return "about"
    if suffix in BY_SUFFIX:
        return "records"
    if suffix in _ABOUT_SUFFIXES and _LONGER_ABOUT.fullmatch(file.shown.rpartition("/")[2]):
        return "about"
    if suffix in CODE_SUFFIXES or _CODE.fullmatch(name):
        return "code"
    if _LOG.fullmatch(name):
        return "log"
    if suffix in LINE_SUFFIXES:
        return "txt"
    if suffix in DOCUMENT_SUFFIXES:
        return "document"
    if file.remote or has_compressed_suffix(name):
        return "records"
    if read_start:
        start = read_start(_START_BYTES)
    else:
        try:
            with open(file.url, "rb") as stream:
                start = stream.read(_START_BYTES)
        except OSError:
            return "txt"  # Never passed over, so that the failure is reported.
    if _RECORDS_START.match(start):
        return "records"
    return "other" if b"\0" in start and start[:2] not in (b"\xff\xfe", b"\xfe\xff") else "document"


def kinds_of_data(kinds: Kinds, format: str | None) -> dict[str, list[SourceFile]]:
    """The files that may be the corpus, in groups that can be read together."""
    files: dict[Kind, list[SourceFile]] = defaultdict(list)
    for file, kind in kinds:
        files[kind].append(file)
    if format == "text":
        files["document"] += files.pop("records", ())
    elif format:  # Such as JSON Lines that is named .txt.
        files["records"] += files.pop("txt", ())
    elif files["code"]:
        settings = [file for file in files["records"] if suffix_of(file.shown) == "json"]
        if is_beside(settings, files["code"]):
            files["records"] = list({*files["records"]} - {*settings})
    if is_beside(files["code"], files["records"] + files["txt"] + files["archive"]):
        del files["code"]
    text = files["txt"] + files["document"] + files["code"]
    # Beside a few large files a README describes the data; among documents it is one of them.
    if len(text) > 2 * len(files["txt"]) and _size(text):
        text += files["about"]
    groups = {
        "record files": files["records"],
        "text files": text,
        "archives": files["archive"],
        "logs": files["log"],
    }
    # Empty files mark a folder as complete, and are no rival to its data.
    with_data = {name: group for name, group in groups.items() if _size(group)}
    return with_data or dict([(name, group) for name, group in groups.items() if group][:1])


def is_beside(files: Sequence[SourceFile], data: Sequence[SourceFile]) -> bool:
    """Whether scripts or JSON files are slight enough to be taken as mere company of the data."""
    return _size(files) < min(_size(data), _MOST_SIDE_BYTES)


def _size(files: Sequence[SourceFile]) -> int:
    return sum(file.size for file in files)


def with_text_modes(
    splits: Mapping[str, Sequence[SourceFile]],
) -> Mapping[str, Sequence[SourceFile]]:
    """With the `text_mode` that each .txt file has if its lines are not wrapped."""
    files = [(file, suffix_of(file.path)) for each in splits.values() for file in each]
    sizes = sorted(file.size for file, suffix in files if suffix in LINE_SUFFIXES)
    if not sizes:
        return splits
    documents = sum(suffix in DOCUMENT_SUFFIXES for _, suffix in files)
    many, median = len(sizes) >= _MANY_FILES, sizes[len(sizes) // 2]
    is_collection = (many and median < _LARGE_BYTES) or documents > len(sizes)
    are_large = median >= (_LONGER_THAN_A_BOOK_BYTES if many else _LARGE_BYTES)

    def with_modes(split: Sequence[SourceFile]) -> list[SourceFile]:
        txt = {file for file in split if suffix_of(file.path) in LINE_SUFFIXES}

        def mode(file: SourceFile) -> Literal["line", "file"] | None:
            if is_collection:
                return "file" if file.size < _LONGER_THAN_A_BOOK_BYTES else None
            return "line" if are_large or len(txt) == 1 else None

        return [replace(file, text_mode=mode(file)) if file in txt else file for file in split]

    return {name: with_modes(split) for name, split in splits.items()}
