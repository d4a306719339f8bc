"""Plain text, cut into documents by line, paragraph, separator line or file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from prep.core.documents import Documents
from prep.core.errors import DataError, UsageError
from prep.core.formats import LINE_SUFFIXES, suffix_of
from prep.core.ragged import TextList, Texts, lengths_of
from prep.readers.detect import HEAD_BYTES, FileHead
from prep.readers.field_names import NO_TEXT
from prep.readers.ranges import PartialRecord, RangeReader, Survey, TextMode, cut_after
from prep.readers.records import BATCH_BYTES, BATCH_RECORDS, RawRecords, Record, is_utf8
from prep.readers.wrapping import is_wrapped
from prep.recipe.settings import SourceSettings

END_OF_TEXT = "<|endoftext|>"
NO_SEPARATOR = "no line near the start is just {}; only such lines part documents"
_TINY_CHARS = 100  # Too little text to stop a build for.


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    file = head.file
    if settings.target_field is not None:
        raise DataError(f"{file.shown} is plain text, so it has no --target-field. See --format.")
    mode: TextMode
    separator = notice = None
    kept_whole = False
    if settings.text_mode:
        mode = settings.text_mode
    elif settings.separator:
        mode, separator = "separator", _checked(settings.separator)
        if not _has_line(head.text, separator):
            notice = NO_SEPARATOR.format(separator)
    elif _has_line(head.text, END_OF_TEXT):
        mode, separator = "separator", END_OF_TEXT
        notice = f"cut into documents at {END_OF_TEXT} lines"
    else:
        is_txt = suffix_of(file.path) in LINE_SUFFIXES
        mode = _mode_of_txt(head, settings) if is_txt else "file"
        kept_whole = is_txt and mode == "file"
        notice = f"read as one document a {mode} (see --text-mode)"
    options = replace(
        head.options,
        fields=((settings.text_field,),),
        text_mode=mode,
        separator=separator,
        refuse_marker=not (settings.text_mode or separator),
        kept_whole=kept_whole,
    )

    borders: tuple[int, ...] = (0, file.size)
    if options.text_mode != "file":
        ending = b"\n" if options.text_mode == "line" else _divider(options.separator) + rb"\r?\n"
        borders = cut_after(re.compile(ending), head.reader(), unit_bytes)
    return Survey(options, borders, (notice,) if notice else ())


def _mode_of_txt(head: FileHead, settings: SourceSettings) -> TextMode:
    file, text = head.file, head.text.decode(errors="replace")
    is_one_line = len(head.text) < HEAD_BYTES and "\n" not in text.strip()
    if is_one_line or settings.text_field == NO_TEXT:  # A benchmark has an item on each line.
        return "line"
    wrapped = is_wrapped(text)
    if wrapped or file.text_mode == "file":
        return "file"
    if (wrapped is False and file.text_mode == "line") or len(text) < _TINY_CHARS:
        return "line"
    raise UsageError(
        f"{file.shown} may be one document, or have one on each line. Say which with "
        "--text-mode file or --text-mode line (source.text_mode)."
    )


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    options = reader.options
    cut = {"line": _lines, "file": _file}.get(options.text_mode or "", _sections)
    for records, texts in cut(reader):
        if options.refuse_marker and _has_line(b"\n".join(texts), END_OF_TEXT):
            raise DataError(
                f"{reader.file.shown} has {END_OF_TEXT} lines, but none near its start. To cut it "
                f"there, give --separator '{END_OF_TEXT}'; to keep them, --text-mode "
                f"{options.text_mode}. Either applies to every text file."
            )
        records.reject_long(texts.lengths, options.max_record_bytes)
        records.add_unchecked(texts)
        paths = [reader.file.path] if cut is _file else []
        yield records.finish(
            fields, partial(_record, options.fields[0][0], records.columns[0], paths)
        )


class SmallFiles:
    """Files that are one short document each. A batch for each would cost more than its text."""

    def __init__(self, fields: Sequence[str]) -> None:
        self._fields, self._text_field = fields, ""
        self._texts: dict[int, bytes] = {}
        self._paths: list[str] = []
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= BATCH_BYTES

    def add(self, number: int, reader: RangeReader) -> bool:
        """Read a file, which its origin will know by this number. False if it needs `read`."""
        options = reader.options
        if options.text_mode != "file" or options.compression or reader.end > BATCH_BYTES:
            return False
        text = b"".join(reader.chunks())
        if (
            len(text) > options.max_record_bytes
            or END_OF_TEXT.encode() in text
            or not is_utf8(text)
        ):
            reader.bytes_read = 0
            return False
        self._texts[number], self._text_field = _crlf_to_lf(text), options.fields[0][0]
        self._paths.append(reader.file.path)
        self._size += len(text) + 100
        reader.lines_read = 1
        return True

    def take(self) -> Iterator[Documents]:
        """Those that have been added, as one batch."""
        if not self._texts:
            return
        numbers, texts = list(self._texts), Texts.of(self._texts.values())
        record = partial(_record, self._text_field, texts, self._paths)
        self._texts, self._paths, self._size = {}, [], 0
        records = RawRecords(np.zeros(len(numbers), np.int64))
        records.columns.append(texts)
        documents = records.finish(self._fields, record)
        documents.origins["file"] = numbers
        yield documents


def _record(name: str, texts: TextList, paths: Sequence[str], index: int) -> Record:
    """There are `paths` where each record is a whole file."""
    return ({"path": paths[index]} if paths else {}) | {name: texts[index].decode()}


def _lines(reader: RangeReader) -> Iterator[tuple[RawRecords, Texts]]:
    for block in map(_crlf_to_lf, reader.blocks()):
        ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        values = np.frombuffer(block.replace(b"\n", b""), np.uint8)
        offsets = np.append(0, ends - np.arange(len(ends)))
        for start in range(0, len(ends), BATCH_RECORDS):
            some = offsets[start : start + BATCH_RECORDS + 1]
            texts = Texts(values[some[0] : some[-1]], some - some[0])
            yield reader.next_records(len(texts)), texts


def _file(reader: RangeReader) -> Iterator[tuple[RawRecords, Texts]]:
    record = PartialRecord(reader)
    for chunk in reader.chunks():
        record.add(chunk)
    text = record.take()
    if len(text) <= reader.options.max_record_bytes:
        text = _crlf_to_lf(text)
    yield reader.next_records(1), Texts.of([text])


def _sections(reader: RangeReader) -> Iterator[tuple[RawRecords, Texts]]:
    """The text between divider lines, without the empty lines at either end."""
    separator = reader.options.separator
    # A run of blank lines is one divider, however long.
    divider = re.compile(rb"(%s(?![^\n]))" % (_divider(separator) if separator else rb"\n[ \t\n]*"))
    unfinished = PartialRecord(reader)
    first = 0  # The line at which the unfinished section starts.

    def trimmed(sections: list[bytes], starts: Any) -> tuple[RawRecords, Texts]:
        bodies = list(map(bytes.lstrip, sections, repeat(b"\n")))
        sizes, body_sizes = lengths_of(sections), lengths_of(bodies)
        records = RawRecords(np.asarray(starts, dtype=np.int64) + sizes - body_sizes - 1)
        records.reject_long(sizes, reader.options.max_record_bytes + 1)
        records.no_record.update(np.flatnonzero(body_sizes == 0).tolist())
        return records, Texts.of(map(bytes.rstrip, bodies, repeat(b"\n")))

    for block in map(_crlf_to_lf, reader.blocks()):
        # With each newline put before its line, a divider starts with a byte that is quickly found.
        pieces = divider.split(b"\n" + block[:-1])
        counts = np.fromiter(map(bytes.count, pieces, repeat(b"\n")), np.int64, len(pieces))
        ends = reader.lines_read + np.cumsum(counts)
        parts, following = pieces[::2], ends[1::2]  # The line after each divider.
        reader.lines_read = int(ends[-1])
        unfinished.add(parts[0])
        if len(parts) > 1:
            parts[0] = unfinished.take()
            unfinished.add(parts.pop())
            yield trimmed(parts, np.append(first, following[:-1]))
            first = int(following[-1])
    yield trimmed([unfinished.take()], [first])


def _divider(separator: str | None) -> bytes:
    """A pattern for a line that parts documents, from the newline before it."""
    return rb"\n[ \t]*+" + (re.escape(separator.encode()) + rb"[ \t]*+" if separator else b"")


def _has_line(data: bytes, separator: str) -> bool:
    if separator.encode() not in data:
        return False
    return re.search(_divider(separator) + rb"\r?\n", b"\n" + data + b"\n") is not None


def _checked(separator: str) -> str:
    line = separator.replace("\\n", "\n").strip()
    if not line or "\n" in line:
        raise UsageError(
            "--separator is the text of one line that parts documents. "
            "To cut at blank lines, give --text-mode paragraph."
        )
    return line


def _crlf_to_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n") if b"\r" in data else data
