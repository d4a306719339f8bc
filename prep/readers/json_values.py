"""JSON values, one to a record: the part that JSON Lines and JSON arrays share.

msgspec picks a field out of each value and skips the rest. A value that it refuses is parsed
again by the standard library, which takes NaN and lone surrogates, and explains the others.
"""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import compress, islice
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from prep.core.documents import Documents
from prep.core.errors import DamagedFile
from prep.core.ragged import lengths_of
from prep.readers import conversations, field_names
from prep.readers.field_names import FieldPath
from prep.readers.messages import looks_like_messages
from prep.readers.ranges import RangeReader, ReadOptions
from prep.readers.records import (
    BATCH_BYTES,
    BATCH_RECORDS,
    NOT_UTF8,
    BadValue,
    RawRecords,
    Record,
    describe,
    too_long,
)
from prep.recipe.settings import SourceSettings

MAX_DEPTH = 500  # Well inside Python's recursion limit, which the parsers run into.
NOT_JSON = "not valid JSON"
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_SAMPLE = 100
_WORTH_NUMPY_BYTES = 20_000
_MARKS = bytes(byte in b'"[]{},' for byte in range(256))
_STEPS = np.zeros(256, dtype=np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def find_fields(
    values: Iterable[bytes], options: ReadOptions, settings: SourceSettings, shown: str
) -> tuple[FieldPath, ...]:
    """Resolve the fields in use from the first record that has them."""
    if settings.text_field == field_names.NO_TEXT:
        return ((field_names.NO_TEXT,),)
    names = [name for _, name in settings.fields]
    found: dict[FieldPath, Any] = {}
    records: list[Record] = []
    strings = others = size = 0

    def advise(flag: str) -> str:
        return field_names.suggest(
            flag, records, settings, bool(options.records or not options.array)
        )

    for value in islice(filter(bytes.strip, values), _SAMPLE):
        record = None
        with suppress(BadValue):
            record = _parse(value, options)
        if isinstance(record, dict):
            if size < BATCH_BYTES or len(records) < 2:
                records.append(record)
                size += len(value)
            flat = field_names.flatten(record)
            if options.prompts:  # A prompt or an answer may be a single message.
                flat |= {(k,): v for k, v in record.items() if looks_like_messages([v])}
            if all(field_names.matches(name, flat) for name in names):
                return field_names.resolve(settings, list(flat), shown, advise)
            found |= flat
        strings += isinstance(record, str)
        others += not value.lstrip().startswith((b"{", b'"'))
    if found:
        return field_names.resolve(settings, list(found), shown, advise)
    if strings and len(names) == 1 and not options.messages:
        return ((),)
    if others >= _SAMPLE // 2:
        raise DamagedFile(f"{shown} does not start with JSON objects. See --format.")
    return tuple(tuple(name.split(".")) for name in names)


def decode(values: list[bytes], reader: RangeReader, fields: Sequence[str]) -> Iterator[Documents]:
    for start in range(0, len(values), BATCH_RECORDS):
        yield _decode(values[start : start + BATCH_RECORDS], reader, fields)


def _decode(values: list[bytes], reader: RangeReader, fields: Sequence[str]) -> Documents:
    batch, options = reader.next_records(len(values)), reader.options
    if any(map(bytes.isspace, values)):  # Each would cost an exception.
        filled = ~np.fromiter(map(bytes.isspace, values), bool, len(values))
        batch, values = RawRecords(batch.lines[filled]), list(compress(values, filled.tolist()))

    def record_at(index: int) -> Record:
        record = _parse(values[index], options)
        return record if isinstance(record, dict) else {"text": record}

    if options.messages:
        batch.no_record.update(n for n, value in enumerate(values) if _is_no_record(value, options))
        return conversations.finish(
            batch, options, lambda index: _conversation(values[index], options), fields, record_at
        )
    columns = [_column(values, path, options, batch) for path in options.fields]
    if max(map(len, values), default=0) > min(options.max_record_bytes, 2 * MAX_DEPTH):
        _enforce_limits(values, columns[0], options, batch)
    batch.columns += columns
    return batch.finish(fields, record_at)


def _conversation(value: bytes, options: ReadOptions) -> conversations.Picked:
    def pick(record: Any) -> conversations.Picked:
        values = []
        for place, path in enumerate(options.fields):
            try:
                values.append(_value_at(record, path))
            except BadValue:
                # One of several may be absent, as Alpaca's "input" often is.
                is_prompt = place < options.prompts
                count = options.prompts if is_prompt else len(options.fields) - options.prompts
                if count == 1 or not isinstance(record, dict):
                    raise
                values.append(None)
        # In a logged request, "tools" and "system" are next to the messages, inside its "body".
        if values[0] and (parent := options.fields[0][:-1]):
            record = _value_at(record, parent) | record
        return values, {name: record[name] for name in record if name in conversations.BESIDE}

    if len(value) <= options.max_record_bytes and not _too_deep(value):
        with suppress(msgspec.DecodeError, ValueError):
            return pick(msgspec.json.decode(value))
    found = pick(_parse(value, options))
    if json.dumps(found) != json.dumps(pick(_parse(value, options, "ignore"))):
        raise BadValue(NOT_UTF8)
    return found


def _is_no_record(value: bytes, options: ReadOptions) -> bool:
    return (
        value.strip() in (b"", codecs.BOM_UTF8, b"\x1a") and len(value) <= options.max_record_bytes
    )


def _column(
    values: list[bytes], path: FieldPath, options: ReadOptions, batch: RawRecords
) -> list[bytes]:
    texts: list[bytes] = []
    remaining, pick = iter(values), _picker(path)
    while len(texts) < len(values):
        try:
            texts.extend(map(str.encode, pick(remaining)))
        except (msgspec.DecodeError, ValueError, RecursionError):
            # What came before the refused value is in `texts`, and the rest is still to come.
            index = len(texts)
            texts.append(_parse_again(values[index], index, path, options, batch))
    return texts


@cache
def _picker(path: FieldPath) -> Callable[[Iterator[bytes]], Iterator[str]]:
    shape: Any = str
    try:
        for key in reversed(path):
            shape = msgspec.defstruct("Record", [("value", shape)], rename={"value": key}, gc=False)
    except ValueError:  # A name with quotes or control characters: left to `_parse_again`.
        return lambda values: map(_refuse, values)
    parse = msgspec.json.Decoder(shape).decode
    if not path:
        return lambda values: map(parse, values)
    get = attrgetter(".".join(["value"] * len(path)))
    return lambda values: map(get, map(parse, values))


def _refuse(value: bytes) -> str:
    raise ValueError


def _parse_again(
    value: bytes, index: int, path: FieldPath, options: ReadOptions, batch: RawRecords
) -> bytes:
    if _is_no_record(value, options):
        batch.no_record.add(index)
        return b""
    try:
        text = _pick(_parse(value, options), path)
        # Stray bytes matter only in the field in use, and only there do the two parses differ.
        if text and "\ufffd" in text and text != _pick(_parse(value, options, "ignore"), path):
            raise BadValue(NOT_UTF8)
    except BadValue as bad:
        batch.reject(index, str(bad))
        return b""
    if text is None:
        batch.null.add(index)
    return batch.encode(index, text or "")


def _parse(value: bytes, options: ReadOptions, stray_bytes: str = "replace") -> Any:
    if len(value) > options.max_record_bytes:
        raise BadValue(too_long(options.max_record_bytes))
    if _too_deep(value):
        raise BadValue(_TOO_DEEP)
    value = value.removeprefix(codecs.BOM_UTF8).rstrip()  # Files joined with `cat` keep their BOMs.
    try:
        text = value.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        text = value.decode(errors=stray_bytes)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        raise BadValue(f"{NOT_JSON} ({problem} at character {error.pos + 1})") from None


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 640 else float(digits)  # Python refuses very long ones.


_DECODER = json.JSONDecoder(parse_int=_integer)


def _pick(record: Any, path: FieldPath) -> str | None:
    if path == (field_names.NO_TEXT,):  # All of the record is then checked for stray bytes.
        return json.dumps(record, ensure_ascii=False)
    value = _value_at(record, path)
    if value is None or isinstance(value, str):
        return value
    name = ".".join(path)
    problem = f"{describe(value)}, not a string"
    if looks_like_messages(value):
        problem += f" (see {field_names.as_typed('--messages-field', name)})"
    raise BadValue(f'field "{name}" is {problem}' if path else problem)


def _value_at(record: Any, path: FieldPath) -> Any:
    if len(path) == 1 and isinstance(record, dict) and path[0] in record:
        return record[path[0]]
    name = ".".join(path)
    if path and not isinstance(record, dict):
        raise BadValue(f"{describe(record)}, not a JSON object")
    value = record
    for key in path:
        if value is None:
            break
        keys = [(other,) for other in value] if isinstance(value, dict) else []
        if len(found := field_names.matches(key, keys)) != 1:
            raise BadValue(
                f'no field "{name}" (found: {field_names.listed(field_names.flatten(record))})'
            )
        value = value[found[0][0]]
    return value


def _enforce_limits(
    values: list[bytes], texts: list[bytes], options: ReadOptions, batch: RawRecords
) -> None:
    """msgspec's own depth limit moves with the call stack, so ours is applied to what it took."""
    batch.reject_long(lengths_of(values), options.max_record_bytes)
    room = lengths_of(values) - lengths_of(texts)
    for index in np.flatnonzero(room > 2 * MAX_DEPTH).tolist():
        # Whatever is not the text lies within `room` of one end or the other.
        value, size = values[index], room[index]
        count = _openings(value[:size] + value[-size:])
        if count > MAX_DEPTH and _too_deep(value):
            batch.reject(index, _TOO_DEEP)


class Scanner:
    """Finds the nesting of JSON without parsing it, in a stream that may be cut anywhere."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaping = False

    def scan(self, chunk: bytes) -> tuple[NDArray[np.intp], NDArray[np.int8], NDArray[np.int64]]:
        """For each bracket and comma: its place, its step (1, -1 or 0) and the depth after it."""
        if chunk:
            chunk = b"_" + chunk[1:] if self._escaping else chunk
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            self._escaping = chunk.endswith(b"\\")
        places = np.flatnonzero(np.frombuffer(chunk.translate(_MARKS), dtype=bool))
        marks = np.frombuffer(chunk, dtype=np.uint8)[places]
        quotes = marks == ord('"')
        quoted = np.logical_xor.accumulate(quotes) ^ self.in_string
        structural = ~(quotes | quoted)
        steps = _STEPS[marks[structural]]
        depths = self.depth + np.cumsum(steps, dtype=np.int64)
        self.in_string = bool(quoted[-1]) if len(quoted) else self.in_string
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return places[structural], steps, depths

    def require_closed(self, shown: str) -> None:
        if self.depth or self.in_string:
            raise DamagedFile(f"{shown} is truncated, or its JSON has an unmatched mark.")


def _openings(data: bytes) -> int:
    if len(data) < _WORTH_NUMPY_BYTES:
        return len(data) - len(data.replace(b"[", b"").replace(b"{", b""))
    # "[" and "{" differ in one bit. This is several times as fast as `bytes.count`.
    return int(np.count_nonzero(np.frombuffer(data, dtype=np.uint8) | 0x20 == ord("{")))


def _too_deep(value: bytes) -> bool:
    if len(value) <= MAX_DEPTH or _openings(value) <= MAX_DEPTH:
        return False
    scanner, step = Scanner(), 1 << 18
    return any(
        scanner.scan(value[start : start + step])[2].max(initial=0) > MAX_DEPTH
        for start in range(0, len(value), step)
    )
