"""Lists the members of a tar or zip archive, each of which can then be read at any offset.

That holds even where the data can only be decompressed from its start, since Parquet needs it.
"""

import contextlib
import io
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import BinaryIO, NamedTuple, cast

from prep.core.errors import DamagedFile, DataError
from prep.core.printable import one_line
from prep.readers import compression
from prep.readers.compression import Compression
from prep.readers.ranges import RangeReader
from prep.readers.records import BATCH_BYTES

# Takes an offset and a size, and gives fewer bytes only at the end of the data.
ReadAt = Callable[[int, int], bytes]

_WINDOW_BYTES = 8 << 20
_MOST_PASSES = 16


class Member(NamedTuple):
    """An entry of an archive, other than a folder."""

    name: str
    size: int
    open: Callable[[], ReadAt]
    is_link: bool  # Or a device: it has no content of its own.

    def read_start(self, size: int) -> bytes:
        return self.open()(0, min(size, self.size))


def _from_stream(stream: BinaryIO, length: int) -> ReadAt:
    def read_at(offset: int, size: int) -> bytes:
        stream.seek(min(offset, length))
        return stream.read(max(0, min(size, length - offset)))

    return read_at


def as_stream(read_at: ReadAt, length: int) -> BinaryIO:
    if length <= _WINDOW_BYTES:
        return io.BytesIO(read_at(0, length))
    return cast(BinaryIO, _Stream(read_at, length))


class _Stream(io.BufferedIOBase):
    def __init__(self, read_at: ReadAt, length: int) -> None:
        self._read_at, self._length, self._at = read_at, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._length - self._at)
        data = self._read_at(self._at, left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data


@dataclass(eq=False)
class _Pass:
    chunks: Iterator[bytes]
    start: int = 0  # Of the window, which holds the latest bytes.
    window: bytearray = field(default_factory=bytearray)

    @property
    def end(self) -> int:
        return self.start + len(self.window)


class _Replayed:
    """A `ReadAt` over chunks that can be produced again from the start.

    A read that lies too far back starts another pass, and the earlier passes stay where they are.
    So a tar of many Parquet files costs two passes, one to each footer and one through the rows,
    and not a new one for each file.
    """

    def __init__(self, chunks: Callable[[], Iterator[bytes]]) -> None:
        self._chunks = chunks
        self._passes: list[_Pass] = []  # The last one used comes last.

    def __call__(self, offset: int, size: int) -> bytes:
        nearest = self._nearest_pass(offset)
        # Reading nothing takes a chunk too, so that data which claims to be empty is checked.
        while nearest.end < offset + (size or 1) and (chunk := next(nearest.chunks, b"")):
            nearest.window += chunk
            if (old := min(offset, nearest.end - _WINDOW_BYTES) - nearest.start) > 0:
                del nearest.window[:old]
                nearest.start += old
        first = offset - nearest.start
        return bytes(nearest.window[first : first + size])

    def _nearest_pass(self, offset: int) -> _Pass:
        passes = self._passes
        if not (passes and passes[-1].start <= offset <= passes[-1].end):
            behind = [each for each in passes if each.start <= offset]
            nearest = max(behind, key=lambda each: each.end) if behind else _Pass(self._chunks())
            others = [each for each in passes if each is not nearest]
            self._passes = [*others, nearest][-_MOST_PASSES:]
        return self._passes[-1]


# Tar, in the ustar, GNU and pax forms. `tarfile` takes a cut or corrupt header for the end of the
# archive, and is several times slower.

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_TAR_HEADER = struct.Struct("100s24x12s12x8sc100x6s82x155s12x")
_LONGEST_EXTENSION = 16 << 20
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")

_LONG_NAME, _SPARSE = b"L", b"S"
_PAX = (b"x", b"X")
_EXTENSIONS = (_LONG_NAME, *_PAX, b"K", b"g")  # These describe the entry that follows.
_FILES = (b"0", b"\0", b"7")
_FOLDERS = (b"5", b"D")
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")


def tar_members(reader: RangeReader) -> Iterator[Member]:
    read_at, shown = _open_tar(reader), reader.file.shown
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


def _open_tar(reader: RangeReader) -> ReadAt:
    if reader.options.compression:
        return _Replayed(lambda: replace(reader, bytes_read=0).decompressed())
    return _from_stream(reader.stream, reader.file.size)


def _from(read_at: ReadAt, start: int) -> ReadAt:
    return lambda offset, size: read_at(start + offset, size)


def _parse_header(header: bytes, extended: dict[bytes, bytes]) -> tuple[bytes, int, bytes]:
    name, size, checksum, kind, magic, prefix = _TAR_HEADER.unpack(header)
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


# Zip. `zipfile` reads the directory only: it puts no bound on what bzip2 or LZMA data expands to.

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LOCAL_MARK, _DIRECTORY_MARK = b"PK\x03\x04", b"PK\x01\x02"
_ZIP64_END = re.compile(rb"PK\x06\x06.{28}(.{8}).{16}PK\x06\x07.{16}PK\x05\x06", re.S)
_LONGEST_ZIP_END = 98 + 0xFFFF  # Those three records, and a comment.
_ENCRYPTED, _LZMA_END_MARK, _UTF8_NAME = 0x1, 0x2, 0x800  # Flags.
_METHODS: dict[int, Compression | None] = {
    0: None,
    8: "deflate",
    12: "bz2",
    93: "zstd",
    zipfile.ZIP_LZMA: "xz",
    95: "xz",
}


def stated_zip_entries(reader: RangeReader) -> int:
    """What its last bytes say, without reading the directory. 0 if they are under 65,536."""
    size = reader.file.size
    end = _from_stream(reader.stream, size)(max(0, size - _LONGEST_ZIP_END), _LONGEST_ZIP_END)
    found = _ZIP64_END.search(end)
    return int.from_bytes(found[1], "little") if found else 0


def zip_members(reader: RangeReader) -> Iterator[Member]:
    """In the order in which they are stored."""
    entries, ends = _directory(reader)
    read_at = _from_stream(reader.stream, reader.file.size)
    for entry, end in zip(entries, ends, strict=True):
        if (name := _entry_name(entry)).endswith("/"):
            continue
        chunks = partial(_zip_chunks, read_at, entry, end, f"{reader.file.shown}/{one_line(name)}")
        is_link = stat.S_ISLNK(entry.external_attr >> 16)
        yield Member(name, entry.file_size, partial(_Replayed, chunks), is_link)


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


def _entry_name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not (entry.flag_bits & _UTF8_NAME or name.isascii()):
        with contextlib.suppress(UnicodeError):  # Many tools write UTF-8 and leave the flag out.
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _zip_chunks(read_at: ReadAt, entry: zipfile.ZipInfo, end: int, shown: str) -> Iterator[bytes]:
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
