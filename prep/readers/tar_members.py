"""The members of a tar archive, in the ustar, GNU and pax forms.

`tarfile` takes a cut or corrupt header for the end of the archive, and is several times slower.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from prep.core.errors import DamagedFile, DataError
from prep.readers.random_access import Member, ReadAt, Replayed, from_stream
from prep.readers.ranges import RangeReader
from prep.readers.records import BATCH_BYTES

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_HEADER = struct.Struct("100s24x12s12x8sc100x6s82x155s12x")
_LONGEST_EXTENSION = 16 << 20
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")

_LONG_NAME, _SPARSE = b"L", b"S"
_PAX = (b"x", b"X")
_EXTENSIONS = (_LONG_NAME, *_PAX, b"K", b"g")  # These describe the entry that follows.
_FILES = (b"0", b"\0", b"7")
_FOLDERS = (b"5", b"D")
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")


def members(reader: RangeReader) -> Iterator[Member]:
    read_at, shown = _open(reader), reader.file.shown
    offset, extended = 0, dict[bytes, bytes]()
    while (header := read_at(offset, _BLOCK)) != _ZEROS:
        if len(header) < _BLOCK:
            raise DamagedFile(f"{shown} is truncated: it lacks the end mark of a tar archive.")
        start = offset + _BLOCK
        try:
            name, size, kind = _parse_header(header, extended)
            if kind in _EXTENSIONS:
                extended |= _parse_extension(kind, read_at, start, size)
        except ValueError:
            raise DamagedFile(
                f"{shown} is truncated or corrupt: the tar header at byte {offset:,} is not valid."
            ) from None
        offset = start + size + -size % _BLOCK
        if kind in _EXTENSIONS:
            continue
        text = name.decode(errors="backslashreplace")
        if kind == _SPARSE or any(key.startswith(b"GNU.sparse.") for key in extended):
            raise DataError(f"{shown} has sparse files. Unpack it, or pack it without --sparse.")
        if kind not in _FOLDERS and not text.endswith("/"):
            yield Member(text, size, partial(_from, read_at, start), kind not in _FILES)
        extended = {}
    _check_end(read_at, offset, shown)


def _open(reader: RangeReader) -> ReadAt:
    if reader.options.compression:
        return Replayed(lambda: replace(reader, bytes_read=0).decompressed())
    return from_stream(reader.stream, reader.file.size)


def _from(read_at: ReadAt, start: int) -> ReadAt:
    return lambda offset, size: read_at(start + offset, size)


def _parse_header(header: bytes, extended: dict[bytes, bytes]) -> tuple[bytes, int, bytes]:
    name, size, checksum, kind, magic, prefix = _HEADER.unpack(header)
    # The checksum counts its own field as spaces. Adler-32 is a quick way to add up 256 bytes.
    total = sum(zlib.adler32(half, 0) & 0xFFFF for half in (header[:256], header[256:]))
    if _number(checksum) != total - sum(checksum) + 8 * ord(" "):
        raise ValueError
    name = name.partition(b"\0")[0]
    if magic == b"ustar\0" and prefix[0]:
        name = prefix.partition(b"\0")[0] + b"/" + name
    length = _number(size)
    if kind not in _EXTENSIONS:
        name, length = extended.get(b"path") or name, int(extended.get(b"size") or length)
    if length < 0:
        raise ValueError
    return name, 0 if kind in _WITHOUT_DATA else length, kind


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # How GNU tar writes 8 GiB or more.
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _parse_extension(kind: bytes, read_at: ReadAt, start: int, size: int) -> dict[bytes, bytes]:
    if size > _LONGEST_EXTENSION:
        raise ValueError
    data, values, at = read_at(start, size), {}, 0
    if kind == _LONG_NAME:
        return {b"path": data.partition(b"\0")[0]}
    while kind in _PAX and at < len(data):
        found = _PAX_RECORD.match(data, at)
        if not found or (at := at + int(found[1])) <= found.end() or data[at - 1 : at] != b"\n":
            raise ValueError
        if found[2] in (b"path", b"size", b"GNU.sparse.size", b"GNU.sparse.major"):
            values[found[2]] = data[found.end() : at - 1]
    return values


def _check_end(read_at: ReadAt, end_mark: int, shown: str) -> None:
    """Reading to the very end also has a compressed archive's checksum checked."""
    offset = end_mark
    while data := read_at(offset, BATCH_BYTES):
        if data.count(0) < len(data):
            raise DamagedFile(
                f"{shown} is corrupt, or is several tar archives joined: data follows its end "
                "mark. Joined archives can be unpacked with `tar --ignore-zeros`."
            )
        offset += len(data)
    if offset - end_mark < 2 * _BLOCK or offset % _BLOCK:
        raise DamagedFile(f"{shown} is truncated: the end mark of the tar archive stops short.")
