"""A tar or zip archive, read as a folder. No member is ever written to disk.

Which members are the corpus depends on all of their names, and listing a compressed tar costs a
pass over it. So a survey does little, and the task lists, surveys and reads the members.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO

import msgspec

from prep.core.documents import Documents
from prep.core.errors import DataError
from prep.core.formats import FORMATS, LINE_SUFFIXES, suffix_of
from prep.core.printable import some_of
from prep.readers.archive_members import (
    Member,
    as_stream,
    stated_zip_entries,
    tar_members,
    zip_members,
)
from prep.readers.detect import FileHead, examine, module_for
from prep.readers.field_names import NO_TEXT
from prep.readers.ranges import RangeReader, Survey, member_settings
from prep.readers.text import SmallFiles
from prep.recipe.settings import SourceSettings
from prep.sources import SourceFile
from prep.sources.folders import MemberFilter, nested_archive

log = logging.getLogger(__name__)

_MEMBERS = {"tar": tar_members, "zip": zip_members}
_MOST_MEMBERS = 1_000_000
_MOST_NAME_BYTES = 200 * _MOST_MEMBERS
_WACZ_CRAWL = re.compile(r"/archive/.*\.warc(\.gz)?$")
_OFFICE_MEMBERS = {"[Content_Types].xml", "META-INF/manifest.xml"}


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    file = head.file
    is_zip = head.options.format == "zip"
    if is_zip and stated_zip_entries(head.reader()) > _MOST_MEMBERS:
        raise _too_many_members(file)
    listed = zip_members(head.reader()) if is_zip else ()
    if any(member.name in _OFFICE_MEMBERS for member in listed):
        raise DataError(
            f"{file.shown} is a workbook or an office document. Save it as CSV or text."
        )
    options = replace(
        head.options,
        member_settings=member_settings(settings),
        archive_path=file.path if settings.exclude else "",
    )
    return Survey(options, (0, file.size))


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    settings = msgspec.json.decode(reader.options.member_settings, type=SourceSettings)
    chosen, small = _choose(reader, settings), SmallFiles(fields)
    notices: dict[str, list[str]] = defaultdict(list)
    total, done = sum(file.size for file, _ in chosen) + 1, 0
    for number, (file, member) in enumerate(chosen):
        stream = as_stream(member.open(), member.size)
        found = _survey_member(file, stream, settings)
        for notice in found.notices:
            notices[notice].append(file.shown)
        name = file.path.removeprefix(f"{reader.file.path}/")
        reader.members.append((name, FORMATS[found.options.format].position))
        inner = RangeReader(file, stream, found.options, 0, file.size)
        is_small = small.add(number, inner)
        if small.is_full or not is_small:
            yield from small.take()
        for documents in () if is_small else module_for(found.options).read(inner, fields):
            for origins in (documents.origins, *(drops.origins for drops in documents.drops)):
                origins["file"] = number
            reader.bytes_read = reader.end * (done + inner.bytes_read) // total
            yield documents
        done += member.size
        reader.bytes_read = reader.end * done // total
    yield from small.take()
    for notice, files in notices.items():
        log.info("%s: %s", some_of(files, 1), notice)


def was_read_rightly(reader: RangeReader, names: list[str], limited: bool) -> bool:
    """Whether an earlier release, which read these members, gave what `read` would give."""
    settings = msgspec.json.decode(reader.options.member_settings, type=SourceSettings)
    chosen = _choose(reader, settings)[: len(names) if limited else None]
    if [file.path.removeprefix(f"{reader.file.path}/") for file, _ in chosen] != names:
        return False
    return not any(
        _survey_member(file, as_stream(member.open(), member.size), settings).options.kept_whole
        for file, member in chosen
        if settings.encoding or suffix_of(file.path) in LINE_SUFFIXES
    )


def _choose(reader: RangeReader, settings: SourceSettings) -> list[tuple[SourceFile, Member]]:
    chooser = MemberFilter(reader.file, settings, for_benchmarks=settings.text_field == NO_TEXT)
    members, name_bytes = dict[str, Member](), 0
    for count, member in enumerate(_MEMBERS[reader.options.format](reader), 1):
        if (
            count > _MOST_MEMBERS
            or (name_bytes := name_bytes + len(member.name)) > _MOST_NAME_BYTES
        ):
            raise _too_many_members(reader.file)
        read_start = None if member.is_link else member.read_start
        members[chooser.add(member.name, member.size, read_start)] = member
    root = reader.file.path
    crawls = {path for path in members if _WACZ_CRAWL.match(path, len(root))}
    is_wacz = crawls and f"{root}/datapackage.json" in members  # The rest describes its pages.
    return [(file, members[file.path]) for file in chooser.chosen(crawls if is_wacz else members)]


def _too_many_members(archive: SourceFile) -> DataError:
    return DataError(
        f"{archive.shown} is past the limit of {_MOST_MEMBERS:,} members, or of "
        f"{_MOST_NAME_BYTES:,} bytes for their names. Pack it as several archives."
    )


def _survey_member(file: SourceFile, stream: BinaryIO, settings: SourceSettings) -> Survey:
    head = examine(file, stream, settings)
    if head.options.format in _MEMBERS:
        raise nested_archive(file)
    if head.options.format == "csv" and settings.text_field == NO_TEXT:
        # A table's header is found by its text field, and a benchmark names none.
        raise DataError(f"{file.shown} is a table in an archive. Unpack it, and name its files.")
    found: Survey = module_for(head.options).survey(head, settings, file.size + 1)
    return found
