"""JSON objects that wrap their records in a list, as in {"version": 1, "data": [...]}."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from prep.core.errors import DamagedFile, DataError
from prep.readers import advice, field_names
from prep.readers.detect import FileHead
from prep.readers.json_values import Scanner
from prep.readers.options import FieldPath
from prep.readers.records import too_long

_KEY = re.compile(rb'\s*(".*")\s*:\s*', re.S)
_LONGEST_KEY_BYTES = 4096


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
        if self._scanner.depth or self._scanner.in_string:
            raise DamagedFile(f"{self._shown} is truncated, or its JSON has an unmatched mark.")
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
                f'item of its list "{key}" as a record, try {advice.flag("--records", key)}.'
            )


def _key(text: bytes) -> str | None:
    if found := _KEY.fullmatch(text):
        with suppress(ValueError):
            return str(json.loads(found[1]))
    return None
