"""Bytes to `Documents`, with one module for each format in `prep.core.formats`.

`survey` looks at a file's start, and cuts the file into byte ranges that can be read apart.
`read` streams the documents of one range. Each format's module has a function of each name.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from prep.core.documents import Documents
from prep.core.formats import ARCHIVE_FORMATS, FORMATS, LINE_SUFFIXES, is_crawl_index, suffix_of
from prep.readers.detect import examine, module_for
from prep.readers.ranges import RangeReader, ReadOptions, Survey, member_settings, open_range
from prep.readers.records import NOT_UTF8, BadRecord, bad_records
from prep.readers.text import SmallFiles
from prep.recipe.settings import SourceSettings
from prep.sources import SourceFile, open_file

__all__ = [
    "NOT_UTF8",
    "BadRecord",
    "RangeReader",
    "ReadOptions",
    "SmallFiles",
    "Survey",
    "bad_records",
    "is_current",
    "lines_before",
    "misread_crawls",
    "open_range",
    "read",
    "survey",
]


def survey(file: SourceFile, settings: SourceSettings, unit_bytes: int) -> Survey:
    if file.stored:
        return Survey(ReadOptions("stored", max_record_bytes=0), (0, file.size))
    with open_file(file) as stream:
        head = examine(file, stream, settings)
        found: Survey = module_for(head.options).survey(head, settings, unit_bytes)
    format = found.options.format
    found = replace(found, revision=FORMATS[format].revision, text_mode=file.text_mode)
    if format != "text" and not settings.format and suffix_of(file.path) in LINE_SUFFIXES:
        notice = f"read as {format}, going by its content (see --format)"
        return replace(found, notices=(notice, *found.notices))
    return found


def is_current(saved: Survey, file: SourceFile, settings: SourceSettings) -> bool:
    """Whether a survey of an unchanged file can be used again."""
    options = saved.options
    if options.format in ARCHIVE_FORMATS and options.member_settings != member_settings(settings):
        return False  # Such as source.exclude, which matters to no other survey.
    if settings.encoding and options.encoding != "utf-8":
        return False  # Earlier releases did not notice a file that the setting garbles.
    return (saved.revision, saved.text_mode) == (FORMATS[options.format].revision, file.text_mode)


def misread_crawls(members: Iterable[tuple[str, str]]) -> bool:
    """Whether earlier releases read one of these members of an archive wrongly."""
    return any(
        (position == FORMATS["warc"].position and suffix_of(name) != "wet")
        or suffix_of(name) == "arc"
        or is_crawl_index(name)
        for name, position in members
    )


def read(reader: RangeReader, fields: Sequence[str] = ()) -> Iterator[Documents]:
    """The range's documents, with these of their records' fields."""
    yield from module_for(reader.options).read(reader, fields)


def lines_before(file: SourceFile, options: ReadOptions, start: int) -> int:
    """How many lines or rows lie before a range. This reads them all."""
    with open_range(file, options, 0, start) as reader:
        deque(read(reader) if start else (), maxlen=0)
        return reader.lines_read
