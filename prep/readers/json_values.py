"""JSON values, one to a record: the part that JSON Lines and JSON arrays share.

msgspec picks a field out of each value and skips the rest. A value that it refuses gets a second
reading from the standard library, which takes NaN and lone surrogates, and explains the others.
"""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from prep.errors import DamagedFile
from prep.readers import brackets, fields
from prep.readers.layout import FieldPath, Layout
from prep.readers.records import NOT_UTF8, Batch, Records, lengths, too_long
from prep.settings import SourceSettings

NOT_JSON = "not valid JSON"
_TOO_DEEP = f"nested deeper than the limit of {brackets.MAX_DEPTH} levels"
_SAMPLE = 100
_TYPES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    type(None): "null",
}


class _Bad(Exception):
    """The reason why a record is bad."""


def find_fields(
    values: Iterable[bytes], layout: Layout, settings: SourceSettings, shown: str
) -> tuple[FieldPath, ...]:
    """Resolve the fields in use from the first record that has them."""
    names = [name for name in (settings.text_field, settings.target_field) if name is not None]
    found: dict[FieldPath, Any] = {}
    strings = others = 0
    for value in islice(filter(bytes.strip, values), _SAMPLE):
        record = None
        with suppress(_Bad):
            record = _parse(value, layout)
        if isinstance(record, dict):
            flat = fields.flatten(record)
            if all(fields.matches(name, flat) for name in names):
                return fields.resolve(settings, list(flat.items()), shown)
            found |= flat
        strings += isinstance(record, str)
        others += not value.lstrip().startswith((b"{", b'"'))
    if found:
        return fields.resolve(settings, list(found.items()), shown)
    if strings and len(names) == 1:
        return ((),)
    if others >= _SAMPLE // 2:
        raise DamagedFile(f"{shown} does not start with JSON objects. See --format.")
    return tuple(tuple(name.split(".")) for name in names)


def decode(values: list[bytes], first: int, layout: Layout, whole_records: bool) -> Records:
    batch = Batch.starting_at(first, len(values))
    batch.columns = [_column(values, path, layout, batch) for path in layout.fields]
    if max(map(len, values), default=0) > min(layout.max_record_bytes, 2 * brackets.MAX_DEPTH):
        _enforce_limits(values, layout, batch)

    def whole_record(index: int) -> dict[str, Any]:
        record = _parse(values[index], layout)
        return record if isinstance(record, dict) else {"text": record}

    return batch.finish(first + len(values), whole_record if whole_records else None)


def _column(values: list[bytes], path: FieldPath, layout: Layout, batch: Batch) -> list[bytes]:
    texts: list[bytes] = []
    remaining, pick = iter(values), _picker(path)
    while len(texts) < len(values):
        try:
            texts.extend(map(str.encode, pick(remaining)))
        except (msgspec.DecodeError, ValueError, RecursionError):
            # What came before the refused value is in `texts`, and the rest is still to come.
            index = len(texts)
            texts.append(_second_reading(values[index], index, path, layout, batch))
    return texts


@cache
def _picker(path: FieldPath) -> Callable[[Iterator[bytes]], Iterator[str]]:
    shape: Any = str
    try:
        for key in reversed(path):
            shape = msgspec.defstruct("Record", [("value", shape)], rename={"value": key}, gc=False)
    except ValueError:  # A name with quotes or control characters: left to the second reading.
        return lambda values: map(_refuse, values)
    parse = msgspec.json.Decoder(shape).decode
    if not path:
        return lambda values: map(parse, values)
    get = attrgetter(".".join(["value"] * len(path)))
    return lambda values: map(get, map(parse, values))


def _refuse(value: bytes) -> str:
    raise ValueError


def _second_reading(
    value: bytes, index: int, path: FieldPath, layout: Layout, batch: Batch
) -> bytes:
    if value.strip() in (b"", codecs.BOM_UTF8, b"\x1a") and len(value) <= layout.max_record_bytes:
        batch.no_record.add(index)
        return b""
    try:
        text = _pick(_parse(value, layout), path)
        # Stray bytes matter only in the field in use, and there the two readings differ.
        if text and "\ufffd" in text and text != _pick(_parse(value, layout, "ignore"), path):
            raise _Bad(NOT_UTF8)
    except _Bad as bad:
        batch.reject(index, str(bad))
        return b""
    if text is None:
        batch.null.add(index)
    return batch.encode(index, text or "")


def _parse(value: bytes, layout: Layout, stray_bytes: str = "replace") -> Any:
    if len(value) > layout.max_record_bytes:
        raise _Bad(too_long(layout.max_record_bytes))
    if brackets.too_deep(value):
        raise _Bad(_TOO_DEEP)
    value = value.removeprefix(codecs.BOM_UTF8).rstrip()  # Files joined with `cat` keep their BOMs.
    try:
        text = value.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        text = value.decode(errors=stray_bytes)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        raise _Bad(f"{NOT_JSON} ({problem} at character {error.pos + 1})") from None


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 640 else float(digits)  # Python refuses very long ones.


_DECODER = json.JSONDecoder(parse_int=_integer)


def _pick(record: Any, path: FieldPath) -> str | None:
    name = ".".join(path)
    if path and not isinstance(record, dict):
        raise _Bad(f"{_describe(record)}, not a JSON object")
    value = record
    for key in path:
        if value is None:
            break
        keys = [(other,) for other in value] if isinstance(value, dict) else []
        if len(found := fields.matches(key, keys)) != 1:
            raise _Bad(f'no field "{name}" (found: {fields.listed(fields.flatten(record))})')
        value = value[found[0][0]]
    if value is None or isinstance(value, str):
        return value
    raise _Bad((f'field "{name}" is ' if path else "") + f"{_describe(value)}, not a string")


def _describe(value: Any) -> str:
    return _TYPES.get(type(value), "a number")


def _enforce_limits(values: list[bytes], layout: Layout, batch: Batch) -> None:
    """msgspec's own depth limit moves with the call stack, so ours is applied to what it took."""
    batch.reject_long(values, layout.max_record_bytes)
    room = lengths(values) - lengths(batch.columns[0])
    for index in np.flatnonzero(room > 2 * brackets.MAX_DEPTH).tolist():
        # Whatever is not the text lies within `room` of one end or the other.
        value, size = values[index], room[index]
        openings = brackets.openings(value[:size] + value[-size:])
        if openings > brackets.MAX_DEPTH and brackets.too_deep(value):
            batch.reject(index, _TOO_DEEP)
