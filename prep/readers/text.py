"""Plain text, cut into documents by line, paragraph, separator line or file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from prep.errors import DataError, UsageError
from prep.readers.detect import Start
from prep.readers.layout import Layout, Survey, TextMode
from prep.readers.piece import Piece, Unfinished, cut_after
from prep.readers.records import Batch, Records, is_utf8, lengths
from prep.settings import SourceSettings
from prep.sources import suffixes

MARKER = "<|endoftext|>"


def survey(start: Start, settings: SourceSettings, unit_bytes: int) -> Survey:
    file = start.file
    if settings.target_field is not None:
        raise DataError(f"{file.shown} is plain text, so it has no --target-field. See --format.")
    mode: TextMode
    separator = notice = None
    if settings.text_mode:
        mode = settings.text_mode
    elif settings.separator:
        mode, separator = "separator", _checked(settings.separator)
        if not _has_line(start.head, separator):
            notice = f"no line near the start is just {separator}; only such lines part documents"
    elif _has_line(start.head, MARKER):
        mode, separator = "separator", MARKER
        notice = f"cut into documents at {MARKER} lines"
    else:
        mode = "line" if suffixes.of(file.path) in suffixes.LINES else "file"
        notice = f"read as one document a {mode} (see --text-mode)"
    layout = replace(
        start.layout,
        fields=((settings.text_field,),),
        text_mode=mode,
        separator=separator,
        refuse_marker=not (settings.text_mode or separator),
    )

    borders: tuple[int, ...] = (0, file.size)
    if layout.text_mode != "file":
        ending = b"\n" if layout.text_mode == "line" else _divider(layout.separator) + rb"\r?\n"
        borders = cut_after(re.compile(ending), file, start.stream, layout, unit_bytes)
    return Survey(layout, borders, (notice,) if notice else ())


def read(piece: Piece, layout: Layout, whole_records: bool) -> Iterator[Records]:
    cut = {"line": _lines, "file": _file}.get(layout.text_mode or "", _sections)
    for batch, texts, lines_read in cut(piece, layout):
        joined = b"\n".join(texts)
        if len(joined) > layout.max_record_bytes:
            batch.reject_long(texts, layout.max_record_bytes)
        if layout.refuse_marker and _has_line(joined, MARKER):
            raise DataError(
                f"{piece.file.shown} has {MARKER} lines, but none near its start. To cut it there, "
                f"give --separator '{MARKER}'; to keep them, --text-mode {layout.text_mode}."
            )
        if is_utf8(joined):
            batch.columns.append(texts)
        else:
            batch.add_unchecked(texts)
        records = batch.finish(lines_read)
        yield replace(records, fields=_as_fields(records, layout)) if whole_records else records


_Cut = Iterator[tuple[Batch, list[bytes], int]]  # With the texts, and the lines read so far.


def _lines(piece: Piece, layout: Layout) -> _Cut:
    line = 0
    for block in map(_crlf_to_lf, piece.blocks(layout)):
        texts = block.split(b"\n")[:-1]
        yield Batch.starting_at(line, len(texts)), texts, line + len(texts)
        line += len(texts)


def _file(piece: Piece, layout: Layout) -> _Cut:
    unfinished = Unfinished(layout, piece.file.shown)
    for chunk in piece.chunks(layout):
        unfinished.add(chunk)
    text = unfinished.take()
    if len(text) <= layout.max_record_bytes:
        text = _crlf_to_lf(text)
    yield Batch.starting_at(0, 1), [text], text.count(b"\n") + 1


def _sections(piece: Piece, layout: Layout) -> _Cut:
    """The text between divider lines, without the empty lines at either end."""
    divider = re.compile(_divider(layout.separator) + rb"(?![^\n])")
    unfinished = Unfinished(layout, piece.file.shown)
    line = first = 0  # The lines read so far, and the one at which the unfinished section starts.

    def trimmed(sections: list[bytes], starts: Any) -> tuple[Batch, list[bytes], int]:
        bodies = list(map(bytes.lstrip, sections, repeat(b"\n")))
        batch = Batch(np.asarray(starts, dtype=np.int64) + lengths(sections) - lengths(bodies) - 1)
        batch.reject_long(sections, layout.max_record_bytes + 1)
        batch.no_record.update(np.flatnonzero(lengths(bodies) == 0).tolist())
        return batch, list(map(bytes.rstrip, bodies, repeat(b"\n"))), line

    for block in map(_crlf_to_lf, piece.blocks(layout)):
        # With each newline put before its line, a divider starts with a byte that is quickly found.
        parts = divider.split(b"\n" + block[:-1])
        counts = np.fromiter(map(bytes.count, parts, repeat(b"\n")), np.int64, len(parts))
        following = line + np.cumsum(counts + 1)
        line = int(following[-1]) - 1
        unfinished.add(parts[0])
        if len(parts) > 1:
            parts[0] = unfinished.take()
            unfinished.add(parts.pop())
            yield trimmed(parts, np.append(first, following[:-2]))
            first = int(following[-2])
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


def _as_fields(records: Records, layout: Layout) -> list[dict[str, Any]]:
    return [{layout.fields[0][0]: text.decode()} for text in records.texts]
