"""The members of a zip archive.

`zipfile` reads the directory only: it puts no bound on what bzip2 or LZMA data expands to.
"""

import contextlib
import io
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial

from prep.core.errors import DamagedFile, DataError
from prep.core.printable import one_line
from prep.readers import compression
from prep.readers.options import Compression
from prep.readers.random_access import Member, ReadAt, Replayed, from_stream
from prep.readers.ranges import RangeReader
from prep.readers.records import BATCH_BYTES

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LOCAL_MARK, _DIRECTORY_MARK = b"PK\x03\x04", b"PK\x01\x02"
_ENCRYPTED, _LZMA_END_MARK, _UTF8_NAME = 0x1, 0x2, 0x800  # Flags.
_METHODS: dict[int, Compression | None] = {
    0: None,
    8: "deflate",
    12: "bz2",
    93: "zstd",
    zipfile.ZIP_LZMA: "xz",
    95: "xz",
}


def members(reader: RangeReader) -> Iterator[Member]:
    """In the order in which they are stored."""
    entries, ends = _directory(reader)
    read_at = from_stream(reader.stream, reader.file.size)
    for entry, end in zip(entries, ends, strict=True):
        if (name := _name(entry)).endswith("/"):
            continue
        chunks = partial(_chunks, read_at, entry, end, f"{reader.file.shown}/{one_line(name)}")
        is_link = stat.S_ISLNK(entry.external_attr >> 16)
        yield Member(name, entry.file_size, partial(Replayed, chunks), is_link)


def _directory(reader: RangeReader) -> tuple[list[zipfile.ZipInfo], list[int]]:
    """The entries, and where each must end. A bomb makes many entries share the same data."""
    damage = f"{reader.file.shown} is truncated or corrupt as a zip archive"
    try:
        with zipfile.ZipFile(reader.stream) as archive:
            entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise DamagedFile(f"{damage} ({one_line(str(error))}).") from None
    starts = [entry.header_offset for entry in entries]
    # In a cut archive, `zipfile` may find the directory of a member that is itself a zip file.
    if (starts or [archive.start_dir])[0] not in (0, len(_LOCAL_MARK)):
        raise DamagedFile(f"{damage} (its directory does not describe it).")
    if any(_DIRECTORY_MARK in entry.orig_filename.encode() + entry.comment for entry in entries):
        raise DamagedFile(f"{damage} (an entry of its directory runs into the next).")
    return entries, [*starts, archive.start_dir][1:]


def _name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not (entry.flag_bits & _UTF8_NAME or name.isascii()):
        with contextlib.suppress(UnicodeError):  # Many tools write UTF-8 and leave the flag out.
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _chunks(read_at: ReadAt, entry: zipfile.ZipInfo, end: int, shown: str) -> Iterator[bytes]:
    if entry.flag_bits & _ENCRYPTED:
        raise DataError(f"{shown} is encrypted. Unpack the archive with its password.")
    if entry.compress_type not in _METHODS:
        raise DataError(
            f"{shown} is compressed by zip's method {entry.compress_type}, which cannot be read. "
            "Unpack the archive."
        )
    header = read_at(entry.header_offset, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size, b"\0")
    mark, *lengths = _LOCAL_HEADER.unpack(header)
    start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if mark != _LOCAL_MARK or start + entry.compress_size > end:
        raise DamagedFile(f"{shown} is corrupt: it is not where the archive's directory says.")
    read = _stored_bytes(read_at, entry, start)
    codec, size, checksum, last = _METHODS[entry.compress_type], 0, 0, b""
    step = min(entry.file_size + 1, BATCH_BYTES)
    plain = iter(partial(read, step), b"")
    for chunk in compression.decompress(read, codec, step, shown) if codec else plain:
        if (size := size + len(chunk)) > entry.file_size:
            break
        if last:
            yield last
        checksum, last = zlib.crc32(chunk, checksum), chunk
    if (size, checksum) != (entry.file_size, entry.CRC):
        raise DamagedFile(f"{shown} is corrupt: its size or checksum is wrong.")
    yield last  # Held back until now, since a reader stops once it has all that it expects.


def _stored_bytes(read_at: ReadAt, entry: zipfile.ZipInfo, start: int) -> Callable[[int], bytes]:
    end, prefix = start + entry.compress_size, b""
    if entry.compress_type == zipfile.ZIP_LZMA:  # Give it the header of an .lzma file.
        size = (
            b"\xff" * 8 if entry.flag_bits & _LZMA_END_MARK else struct.pack("<Q", entry.file_size)
        )
        prefix, start = read_at(start + 4, 5) + size, start + 9
    before = io.BytesIO(prefix)

    def read(size: int) -> bytes:
        nonlocal start
        if data := before.read(size):
            return data
        data = read_at(start, min(size, end - start))
        start += len(data)
        return data

    return read
