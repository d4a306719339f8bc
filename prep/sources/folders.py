"""Which of the files in a folder are the corpus."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from prep.core.errors import UsageError
from prep.core.formats import BY_SUFFIX
from prep.core.printable import one_line, some_of
from prep.recipe.settings import SourceSettings
from prep.sources import suffixes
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
TOOL_FOLDERS = {"__pycache__", "__MACOSX", "_temporary", "_spark_metadata", "_delta_log"}
_START_BYTES = 512
_RECORDS_START = re.compile(rb'PAR1|ARROW1|(\xef\xbb\xbf)?\s*\[?\s*\{\s*"')


def file_kind(file: SourceFile, read_start: Callable[[int], bytes] | None = None) -> Kind:
    """`read_start` stands in for opening the file."""
    name, suffix = file.shown.rpartition("/")[2].lower(), suffixes.of(file.shown)
    if suffix in suffixes.ARCHIVES:
        return "archive"
    if suffix in suffixes.NOT_TEXT or _NEVER_DATA.fullmatch(name):
        return "other"
    if _ABOUT_THE_DATA.fullmatch(name):
        return "about"
    if suffix in BY_SUFFIX:
        return "records"
    if suffix in _ABOUT_SUFFIXES and _LONGER_ABOUT.fullmatch(file.shown.rpartition("/")[2]):
        return "about"
    if suffix in suffixes.LINES:
        return "lines"
    if suffix in suffixes.DOCUMENTS:
        return "document"
    if file.remote or suffixes.is_compressed(name):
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
