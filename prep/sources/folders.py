"""Which of the files in a folder, or of the members of an archive, are the corpus.

Three things leave a file out, in this order: a pattern of `source.exclude`; its kind, since a
folder holds either files of records or documents; and a name that marks it as held-out data.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from prep.core.errors import DataError, UsageError
from prep.core.formats import (
    ARCHIVE_SUFFIXES,
    BY_SUFFIX,
    DOCUMENT_SUFFIXES,
    LINE_SUFFIXES,
    NOT_TEXT_SUFFIXES,
    has_compressed_suffix,
    is_crawl_index,
    suffix_of,
)
from prep.core.printable import one_line, some_of
from prep.recipe.settings import SourceSettings
from prep.sources import delta
from prep.sources.file import SourceFile

log = logging.getLogger(__name__)

Kind = Literal["records", "lines", "document", "about", "archive", "other"]

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)([-.](md|rst|txt|cff))?"
    r"|(md5|sha\d+)sums?(\.txt)?|checksums?(\.\w+)?|.*\.(md5|sha\d+)"
)
# Such as README_zh.txt and DATA-LICENSE. Only in capitals, since license_plates.txt is data.
_LONGER_ABOUT = re.compile(
    r"(.*[-_. ])?((?i:readme)|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|CITATION)([-_. ].*)?"
)
_ABOUT_SUFFIXES = ("", "txt", "md", "rst")
_NEVER_DATA = re.compile(
    r"(manifest|metadata|state|dataset_(info|infos|dict))\.json"
    r"|_success|_(common_)?metadata|_(started|committed)_\d+|thumbs\.db|desktop\.ini"
    r"|.*(~|\.(bak|tmp|part|partial|incomplete|crdownload|lock|swp))|~\$.*"
)
TOOL_FOLDERS = {"__pycache__", "__MACOSX", "_temporary", "_spark_metadata", delta.LOG}
_START_BYTES = 512
_RECORDS_START = re.compile(rb'PAR1|ARROW1|(\xef\xbb\xbf)?\s*\[?\s*\{\s*"')
# `datasets` leaves copies of a saved dataset's rows beside its data files.
_CACHED_COPY = re.compile(r"(^|/)cache-[0-9a-f]{16}\w*\.arrow$")

VALIDATION_NAMES = ("validation", "valid", "val", "dev")

_KEYWORDS = {
    "train": "train|training",
    "validation": "|".join(VALIDATION_NAMES),
    "test": "test|testing|eval|evaluation",
}
_BORDER = r"[-._ 0-9/]"
_SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_IN_FOLDER_NAME = rf"(?:^|{_BORDER})(?:%s)(?:{_BORDER}.*)?/"
_IN_FILE_NAME = rf"(?:^|{_BORDER})(?:%s)(?!/){_BORDER}[^/]*$"
_HELD_OUT = re.compile(rf"(?:^|{_BORDER})({_KEYWORDS['validation']}|{_KEYWORDS['test']})(?![a-z])")


def file_kind(file: SourceFile, read_start: Callable[[int], bytes] | None = None) -> Kind:
    """`read_start` stands in for opening the file."""
    name, suffix = file.shown.rpartition("/")[2].lower(), suffix_of(file.shown)
    if suffix in ARCHIVE_SUFFIXES:
        return "archive"
    if suffix in NOT_TEXT_SUFFIXES or _NEVER_DATA.fullmatch(name):
        return "other"
    if _ABOUT_THE_DATA.fullmatch(name) or is_crawl_index(name):
        return "about"
    if suffix in BY_SUFFIX:
        return "records"
    if suffix in _ABOUT_SUFFIXES and _LONGER_ABOUT.fullmatch(file.shown.rpartition("/")[2]):
        return "about"
    if suffix in LINE_SUFFIXES:
        return "lines"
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
            return "lines"  # Always read, so that the failure is reported.
    if _RECORDS_START.match(start):
        return "records"
    return "other" if b"\0" in start and start[:2] not in (b"\xff\xfe", b"\xfe\xff") else "document"


@dataclass(frozen=True)
class FileFilter:
    """Chooses among the files of folders, and records those that it leaves out."""

    settings: SourceSettings
    output: str  # The dataset's own folder, which is never input.
    passed_over: list[str] = field(default_factory=list)  # Full paths of what may be data.
    exclusions: Counter[str] = field(default_factory=Counter)  # Matches of each pattern.
    kind_of: Callable[[SourceFile], Kind] = file_kind
    in_archive: bool = False  # Its members cannot be named, so the advice differs.

    def is_excluded(self, path: str) -> bool:
        """Whether a pattern in `source.exclude` matches the end of a file's or folder's path."""
        if not self.settings.exclude:
            return False
        matching = [one for one in self.settings.exclude if _compile_pattern(one).match(path)]
        self.exclusions.update(matching)
        return bool(matching)

    def is_excluded_under(self, root: str, path: str) -> bool:
        """A pattern may match a file, or any folder between it and `root`."""
        if not self.settings.exclude:
            return False
        start = len((root.partition("://")[2] or root).rstrip("/")) + 1
        folders = (path[: slash.start()] for slash in re.compile("/").finditer(path, start))
        return any(map(self.is_excluded, (path, *folders)))

    def without_excluded(self, root: str, files: list[SourceFile]) -> list[SourceFile]:
        return [file for file in files if not self.is_excluded_under(root, file.path)]

    def warn_of_unused_patterns(self) -> None:
        for pattern in sorted({*self.settings.exclude} - self.exclusions.keys()):
            log.warning("source.exclude: %s matches no file.", one_line(pattern))

    def choose(self, root: str, files: list[SourceFile]) -> list[SourceFile]:
        kinds = [(file, self.kind_of(file)) for file in self.without_excluded(root, files)]
        wanted = _wanted_kinds(kinds, self.settings.format)
        unwanted = [file for file, kind in kinds if kind not in wanted]
        report([file.shown for file in unwanted], self.in_archive)
        self.passed_over.extend(f.path for f, kind in kinds if kind not in {*wanted, "about"})
        return [file for file, kind in kinds if kind in wanted]


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    relative = re.sub(r"^(\w+://|~/|(\.{0,2}/)+)", "", pattern).rstrip("/")
    try:
        # Brackets may be a set of characters, or part of a name.
        forms = [glob_translate(f"**/{form}") for form in (relative, relative.replace("[", "[[]"))]
    except ValueError:
        raise UsageError(
            f"source.exclude has {pattern!r}, but ** must stand alone between slashes."
        ) from None
    return re.compile("|".join(forms))


def _wanted_kinds(kinds: list[tuple[SourceFile, Kind]], format: str | None) -> set[Kind]:
    """A folder holds either files of records or documents; the other kind is passed over."""
    records, documents, lines = (
        [file.size for file, kind in kinds if kind == name]
        for name in ("records", "document", "lines")
    )
    wanted: set[Kind]
    if not (records or documents or lines):
        wanted = {"archive"}  # Beside other data, an archive is often a backup of it.
    elif format == "text":
        wanted = {"records", "lines", "document"}
    elif not records or (len(documents) > len(records) and sum(documents) > sum(records)):
        wanted = {"lines", "document"}
    else:
        wanted = {"records", "lines"}
    # Beside a few large files a README describes the data; among documents it is one of them.
    if "document" in wanted and len(documents) > len(lines):
        wanted.add("about")
    return wanted


def is_hidden(path: str) -> bool:
    return any(name.startswith(".") or name in TOOL_FOLDERS for name in path.split("/"))


def report(passed_over: Sequence[str], in_archive: bool = False) -> None:
    if passed_over:
        names = some_of(sorted(passed_over))
        how = "unpack the archive and name it" if in_archive else "name it or match it by suffix"
        log.warning("Passed over %s. To read such a file, %s.", names, how)


def splits_of(paths: list[str]) -> dict[str, list[str]]:
    """The paths in each split, by the first kind of name that any of them has.

    The rules are those of `datasets`, and a test compares the two. Calling it would cost every
    build seconds, and would let an upgrade of that library change a dataset.
    """
    splits = defaultdict(list)
    for match in filter(None, map(_SHARDED.fullmatch, paths)):
        splits[match[1]].append(match[0])
    for pattern in _IN_FOLDER_NAME, _IN_FILE_NAME:
        if splits:
            break
        for split, keywords in _KEYWORDS.items():
            if found := list(filter(re.compile(pattern % keywords).search, paths)):
                splits[split] = found
    return dict(splits)


def divide(
    root: str, files: list[SourceFile], chooser: FileFilter, with_val: bool
) -> tuple[list[SourceFile], list[SourceFile]]:
    """A folder's training and validation files. All are for training unless some are held out."""
    prefix = (root.partition("://")[2] or root).rstrip("/") + "/"
    by_name = {file.path.removeprefix(prefix): file for file in files}
    if not any(_HELD_OUT.search(name.lower()) for name in by_name):
        return files, []
    kinds = {name: chooser.kind_of(file) for name, file in by_name.items()}
    records = [name for name in by_name if kinds[name] == "records"]
    if chooser.settings.format == "text":
        records = []
    # A book may well have "test" in its title, so text files count only if all have split names.
    data = [name for name in by_name if kinds[name] != "document"]
    splits = splits_of(records or data)
    # The Pile has train/ beside val.jsonl and test.jsonl, where `datasets` finds only the first.
    splits = splits_of(sorted({*(records or data)} - _all_names(splits))) | splits
    named = _all_names(splits)
    held_out = {name for split in splits if _HELD_OUT.search(split) for name in splits[split]}
    one_split = any(len(names) == len(files) for names in splits.values())
    if not held_out or one_split or not (records or len(named) == len(files)):
        _warn_of_likely_splits(root, data)
        return files, []

    train = [name for name in splits.get("train", ()) if name not in held_out]
    unnamed = [name for name in by_name if name not in named]
    train_bytes = sum(by_name[name].size for name in train)
    if train_bytes <= sum(by_name[name].size for name in unnamed if kinds[name] == "records"):
        suffix = min(held_out).rpartition("/")[2].rpartition(".")[2]
        advice = (
            ". To train on them too, unpack the archive and match the files by suffix."
            if chooser.in_archive
            else " or --val. To train on them too, match the files by suffix: "
            f"'{one_line(root)}/**/*.{suffix}'."
        )
        raise UsageError(
            f"{one_line(root)} has files named as held-out data ({some_of(sorted(held_out))}), but "
            "most of the rest is not named as a train split. Leave them out with "
            f"source.exclude{advice}"
        )
    val = next((splits[name] for name in VALIDATION_NAMES if with_val and name in splits), [])
    log.warning(
        "%s has split names, so only its %s read.%s To read other files, %s.",
        one_line(root),
        "train and validation splits are" if val else "train split is",
        f" Left out: {some_of(rest)}." if (rest := sorted(by_name.keys() - {*train, *val})) else "",
        "unpack the archive" if chooser.in_archive else "name them or match them by suffix",
    )
    chooser.passed_over.extend(by_name[name].path for name in unnamed)
    return [by_name[name] for name in train], [by_name[name] for name in val]


def _all_names(splits: dict[str, list[str]]) -> set[str]:
    return {name for names in splits.values() for name in names}


def _warn_of_likely_splits(root: str, names: list[str]) -> None:
    """For names that the rules do not divide, such as Train.csv and Test.csv."""
    as_written = {name.lower(): name for name in names}
    splits = splits_of(list(as_written))
    train = splits.pop("train", [])
    if train and (held_out := _all_names(splits) - {*train}):
        log.warning(
            "Every file in %s is trained on, including %s. If that is held-out data, leave it out "
            "with source.exclude or --val.",
            one_line(root),
            some_of(sorted(as_written[name] for name in held_out)),
        )


class MemberFilter:
    """Chooses the members that would be chosen if the archive were unpacked.

    It judges each as it goes by, since coming back may cost a pass over the archive.
    """

    def __init__(self, archive: SourceFile, settings: SourceSettings) -> None:
        self._archive = archive
        self._files: dict[str, SourceFile] = {}  # These two are by path.
        self._kinds: dict[str, Kind] = {}
        self._links: list[str] = []
        self._filter = FileFilter(
            settings, "", kind_of=lambda file: self._kinds[file.path], in_archive=True
        )

    def add(self, name: str, size: int, read_start: Callable[[int], bytes] | None) -> str:
        """The member's path, as if it were unpacked. A link has no `read_start`."""
        archive = self._archive
        parts = [part for part in name.split("/") if part not in ("", ".", "..")]
        name = "/".join(parts)
        path, shown = f"{archive.path}/{name}", f"{archive.shown}/{one_line(name)}"
        self._files.pop(path, None)  # Unpacking keeps the last member of each name.
        if self._filter.is_excluded_under(archive.path, path):
            return path
        if delta.LOG in parts:
            raise DataError(f"{archive.shown} holds a Delta table. Unpack it, and name the folder.")
        if is_hidden(name):
            return path
        if read_start is None:
            self._links.append(shown)
            return path
        file = SourceFile("", path, shown, size, "", remote=False, settled=True, seekable=False)
        kind = "other" if _CACHED_COPY.search(name) else file_kind(file, read_start)
        if kind == "archive":
            raise nested_archive(file)
        self._files[path], self._kinds[path] = file, kind
        return path

    def chosen(self, all_splits: bool = False) -> list[SourceFile]:
        """In the order in which they were added."""
        if self._links:
            log.warning(
                "Passed over %s. Links in an archive are not followed.", some_of(self._links)
            )
        root, files = self._archive.path, list(self._files.values())
        files = self._filter.choose(root, files)
        if all_splits:
            return files
        train = {file.path for file in divide(root, files, self._filter, False)[0]}
        if not train:
            log.warning("%s holds no file that can be read.", self._archive.shown)
        return [file for file in files if file.path in train]


def nested_archive(member: SourceFile) -> DataError:
    return DataError(
        f"{member.shown} is an archive inside an archive, which is not read. Leave it out with "
        "source.exclude, or unpack the outer archive and name the inner one."
    )
