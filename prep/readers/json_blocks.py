"""A whole block of JSON Lines at once, through Arrow's parser.

That beats a parse for each line, but Arrow takes a block whole or not at all. So it gets only the
blocks in which every line is sound and shaped like the first, and `json_values` reads the others.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import json

from prep.core.ragged import Texts
from prep.readers.field_names import FieldPath
from prep.readers.ranges import ReadOptions

_MOST_VALUES = 40  # In a record. Each takes memory in every row, even a row that lacks it.
_BYTES_PER_VALUE = 24  # Arrow is quicker over text, and slower over everything else.
_SAMPLE_BYTES = 1 << 16
_SHORT_LINE_BYTES = 200  # Below this, a pass over every byte beats a call for each line.
_TYPES = {bool: pa.bool_(), int: pa.float64(), float: pa.float64()}

# Older releases of Arrow take some of these. Where one is installed, no block goes through it.
_MUST_REFUSE = (
    b'{"text": "\xff"}',
    b'{"text": "\xed\xa0\x80"}',
    b'{"text": "\\udc00"}',
    b'{"text": "a", "text": "b"}',
    b'{"number": Inf}',
)


def columns(block: bytes, options: ReadOptions) -> list[Texts] | None:
    """For each field in use, its text in each line. None if Arrow cannot vouch for them all."""
    line_bytes = _SAMPLE_BYTES // (1 + block.count(b"\n", 0, _SAMPLE_BYTES))
    allowance = iter(range(min(_MOST_VALUES, line_bytes // _BYTES_PER_VALUE)))
    try:
        shape = _type_of(msgspec.json.decode(block[: block.find(b"\n")]), allowance)
        lines = _lines(block, line_bytes)
        if lines.lengths.max() > options.max_record_bytes or not (_braced(lines) and _is_strict()):
            return None
        records = _parse(block, shape)
        found = [_texts(records, path) for path in options.fields]
    except (ValueError, RecursionError, msgspec.DecodeError, pa.ArrowException):
        return None
    return found if len(records) == len(lines) else None


def _lines(block: bytes, line_bytes: int) -> Texts:
    data = np.frombuffer(block, np.uint8)
    if line_bytes < _SHORT_LINE_BYTES:
        return Texts(data, np.append(0, np.flatnonzero(data == ord("\n")) + 1))
    return Texts.from_lengths(data, np.fromiter(map(len, io.BytesIO(block)), np.int64))


def _braced(lines: Texts) -> bool:
    """Whether each line starts with "{" and ends with "}".

    Arrow ignores line ends. But no JSON value has "}" before "{" outside a string, nor a line end
    inside one, so each such line holds at least one object, and counting them settles the rest.
    """
    data, firsts, lasts = lines.values, lines.offsets[:-1], lines.offsets[1:] - 2
    lasts -= data[lasts] == ord("\r")
    return bool((data[firsts] == ord("{")).all() and (data[lasts] == ord("}")).all())


def _type_of(value: Any, allowance: Iterator[int]) -> pa.DataType:
    """All of it, because Arrow does not check the syntax of a field that it is told to ignore."""
    if next(allowance, None) is None:
        raise ValueError("too many values")
    if isinstance(value, dict):
        return pa.struct({key: _type_of(inner, allowance) for key, inner in value.items()})
    if isinstance(value, list):
        kinds = [_type_of(item, allowance) for item in value or [None]]
        return pa.list_(kinds[0])
    return _TYPES.get(type(value), pa.binary())


def _parse(block: bytes, shape: pa.DataType) -> pa.Table:
    return json.read_json(
        pa.BufferReader(block),
        json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        json.ParseOptions(pa.schema(shape), unexpected_field_behavior="error"),
        pa.system_memory_pool(),  # Arrow's own would give its pages back after every block.
    )


def _texts(records: pa.Table, path: FieldPath) -> Texts:
    values = records.to_struct_array()
    for key in path:
        if not pa.types.is_struct(values.type):
            raise ValueError("not an object")
        values = values.flatten()[values.type.names.index(key)]
    if values.type != pa.binary() or values.null_count:
        raise ValueError("not all are strings")
    return Texts.concatenate(list(map(Texts.from_arrow, values.chunks)))


@cache
def _is_strict() -> bool:
    for line in _MUST_REFUSE:
        with suppress(pa.ArrowException):
            _parse(line, pa.struct({"text": pa.binary(), "number": pa.float64()}))
            return False
    return True
