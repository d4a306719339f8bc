"""JSON that is not line by line: an array's items, or indented objects one after another.

The array may be wrapped in an object, as in {"version": 1, "data": [...]}. Nothing is parsed whole:
`Scanner` finds where each item ends, so a file may have any size.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from prep.core.documents import Documents
from prep.core.errors import DamagedFile, DataError
from prep.readers import field_names, json_values
from prep.readers.detect import FileHead
from prep.readers.field_names import FieldPath
from prep.readers.json_values import Scanner
from prep.readers.ranges import PartialRecord, RangeReader, Survey
from prep.readers.records import bad_records, too_long
from prep.recipe.settings import SourceSettings

_KEY = re.compile(rb'\s*(".*")\s*:\s*', re.S)
_LONGEST_KEY_BYTES = 4096


def survey(head: FileHead, settings: SourceSettings, unit_bytes: int) -> Survey:
    options = replace(head.options, array=head.text.lstrip().startswith(b"["))
    if settings.records and not options.array:
        options = replace(options, array=True, records=settings.records_path)
    else:
        refuse_large_wrapper(head)
    items = chain.from_iterable(_items(head.reader(options)))
    found = json_values.find_fields(items, options, settings, head.file.shown)
    return Survey(replace(options, fields=found), (0, head.file.size))


def read(reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    batches = (json_values.decode(items, reader, fields) for items in _items(reader))
    for documents in chain.from_iterable(batches):
        for bad in bad_records(documents):
            # One stray quote can join any number of items, so they could not be counted.
            if bad.reason.startswith(json_values.NOT_JSON):
                raise DamagedFile(f"{reader.file.shown}, item {bad.line + 1}: {bad.reason}.")
        yield documents


def _items(reader: RangeReader) -> Iterator[list[bytes]]:
    scanner, partial = Scanner(), PartialRecord(reader)
    chunks = reader.chunks()
    if path := reader.options.records:
        chunks = ListFinder(path, reader.file.shown).chunks(chunks)
    for chunk in chunks:
        places, steps, depths = scanner.scan(chunk)
        if reader.options.array:  # Between the array's own brackets and commas.
            ends = places[(depths == 0) | ((depths == 1) & (steps >= 0))]
            starts = ends + 1
        else:
            starts = ends = places[(depths == 0) & (steps < 0)] + 1
        spans = map(slice, [0, *starts.tolist()], [*ends.tolist(), len(chunk)])
        parts = list(map(chunk.__getitem__, spans))
        partial.add(parts[0])
        if len(parts) > 1:
            parts[0] = partial.take()
            partial.add(parts.pop())
            yield list(filter(bytes.strip, parts))
    scanner.require_closed(reader.file.shown)
    if rest := partial.take().strip():
        yield [rest]


class ListFinder:
    """Follows a path of keys through a stream of JSON, passing through any lists on the way."""

    def __init__(self, path: FieldPath, shown: str) -> None:
        self._path, self._shown = path, shown
        self._scanner = Scanner()
        self._keys: list[str | None] = []  # Of what is open, outermost first. None in a list.
        self._since_mark = b""  # What has followed the last bracket or comma.
        self._inside = self._found = False
        self._lists: dict[FieldPath, None] = {}  # Some of those that were passed.

    def chunks(self, source: Iterable[bytes]) -> Iterator[bytes]:
        """The text of each list at the path, brackets and all."""
        for chunk in source:
            yield b"".join(self._scan(chunk))
        self._scanner.require_closed(self._shown)
        self._require_blank(self._since_mark)

    def _scan(self, chunk: bytes) -> Iterator[bytes]:
        places, steps, depths = self._scanner.scan(chunk)
        levels = depths + (steps < 0)  # Both brackets of a pair have the same level.
        start, wanted = 0, ".".join(self._path)
        # Each key may come with a list, so nothing deeper than this can lie on the path.
        for index in np.flatnonzero((steps != 0) & (levels <= 2 * len(self._path))).tolist():
            place, level = int(places[index]), int(levels[index])
            if level < 1:
                raise DamagedFile(f"{self._shown}: its JSON has an unmatched mark.")
            if self._inside and level > len(self._keys):
                continue
            if steps[index] > 0:
                before = chunk[places[index - 1] + 1 : place] if index else chunk[:place]
                before = before if index else self._since_mark + before
                if level == 1:
                    self._require_blank(before)
                self._keys.append(_key(before))
                if chunk[place] == ord("["):
                    path = tuple(key for key in self._keys if key is not None)
                    if ".".join(path) == wanted:
                        self._inside, self._found, start = True, True, place
                    elif path and len(self._lists) < 20:
                        self._lists[path] = None
                continue
            self._keys.pop()
            if self._inside:
                self._inside = False
                yield chunk[start : place + 1]
            elif not self._keys:
                self._end_object()
        if self._inside:
            yield chunk[start:]
        rest = chunk[places[-1] + 1 :] if len(places) else self._since_mark + chunk
        self._since_mark = rest[-_LONGEST_KEY_BYTES:]

    def _require_blank(self, between: bytes) -> None:
        if between.replace(codecs.BOM_UTF8, b"").strip():
            raise DamagedFile(f"{self._shown} has text outside its JSON objects. Remove that.")

    def _end_object(self) -> None:
        if not self._found:
            raise DataError(
                f'{self._shown}: an object has no list "{".".join(self._path)}" (lists found: '
                f"{field_names.listed(self._lists)}). Check --records; it applies to every object."
            )
        self._found = False


def refuse_large_wrapper(head: FileHead) -> None:
    """A wrapper too large to parse would pass for one bad record, or for damage."""
    if head.is_whole or not head.text.lstrip().startswith(b"{"):
        return
    places, steps, depths = Scanner().scan(head.text)
    opened = np.flatnonzero((depths == 2) & (steps > 0))  # The object's own lists and objects.
    if not len(opened) or depths.min() < 1 or depths[opened[-1] :].min() < 2:
        return
    before, place = places[opened[-1] - 1 : opened[-1] + 1]
    key, limit = _key(head.text[before + 1 : place]), head.options.max_record_bytes
    if key is None or not re.match(rb'\[\s*[{"]', head.text[place:]):
        return
    scanner, size = Scanner(), 0
    for chunk in head.reader().chunks():
        if 0 in scanner.scan(chunk)[2]:
            return
        if (size := size + len(chunk)) > limit:
            raise DataError(
                f"{head.file.shown} starts with an object that is {too_long(limit)}. To read each "
                f'item of "{key}" as a record, try {field_names.as_typed("--records", key)}.'
            )


def _key(text: bytes) -> str | None:
    if found := _KEY.fullmatch(text):
        with suppress(ValueError):
            return str(json.loads(found[1]))
    return None
