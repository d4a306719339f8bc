"""Compressed streams, recognised by content and read to their very end.

The standard file classes are not used, because those for bz2 and xz take a corrupt second stream
for trailing garbage and stop without a word.
"""

import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

from prep.core.errors import DamagedFile, DataError
from prep.sources import SourceFile

Compression = Literal["gzip", "zstd", "bz2", "xz", "lz4", "brotli", "zlib", "deflate"]

_INPUT_BYTES = 128 << 10
_MAGIC: dict[Compression, re.Pattern[bytes]] = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # Or a skippable frame.
    "bz2": re.compile(rb"BZh[1-9](1AY&|\x17\x72\x45\x38)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
    "zlib": re.compile(rb"x[\x01\x9c]"),  # Its other starts could be text.
}
_BY_SUFFIX: dict[str, Compression] = {"br": "brotli", "deflate": "deflate", "zz": "deflate"}
# Snappy has no end mark, so a file that was cut between two blocks would pass for whole.
_NOT_READ = {
    "Snappy": (("snappy", "sz"), (b"\xff\x06\0\0sNaPpY", b"\x82SNAPPY\0")),
    "LZ4 in Hadoop's or the legacy framing": (("lz4",), (b"\x02\x21\x4c\x18",)),
    "LZO": (("lzo",), (b"\x89LZO\0",)),
    "lzip": ((), (b"LZIP\x01",)),
    "LZMA": ((), (b"]\0\0",)),
    "Unix compress": ((), (b"\x1f\x9d",)),
}
_WARC_DICTIONARY = b"\x5d\x2a\x4d\x18"  # The skippable frame that holds it.
_TEXT = re.compile(rb"[^\x00-\x08\x0e-\x1f]{16,}")


def detect(start: bytes, file: SourceFile) -> Compression | None:
    if start.startswith(_WARC_DICTIONARY):
        raise DataError(
            f"{file.shown} is a WARC file in zstd with a dictionary, which cannot be read. "
            "Convert it to gzip, or to zstd without one."
        )
    for name, magic in _MAGIC.items():
        if magic.match(start):
            return name
    suffix = file.path.rpartition(".")[2].lower()
    if _TEXT.fullmatch(start[:1024]) or len(start) == 0:
        return None  # Whatever its name says: a download may have been decompressed on the way.
    if suffix in _BY_SUFFIX:
        is_zlib = suffix != "br" and start[0] & 0x0F == 8 and int.from_bytes(start[:2]) % 31 == 0
        return "zlib" if is_zlib else _BY_SUFFIX[suffix]
    for other, (suffixes, magics) in _NOT_READ.items():
        # Hadoop's files start with the size of a block, which is below 16 MB.
        if start.startswith(magics) or (suffix in suffixes and (suffix != "lz4" or start[0] == 0)):
            raise DataError(
                f"{file.shown} is compressed with {other}, which cannot be read. Decompress it, "
                "or have it written with zstd or gzip."
            )
    return None


def decompress(
    read: Callable[[int], bytes], compression: Compression, size: int, shown: str
) -> Iterator[bytes]:
    """Chunks of at most `size` bytes, from every member or frame."""
    if compression in ("lz4", "brotli"):
        yield from _through_arrow(read, compression, size, shown)
        return
    new_decompressor, corrupt = _codec(compression)
    data = read(_INPUT_BYTES)
    while data:
        decompressor = new_decompressor()
        while True:
            try:
                chunk = decompressor.decompress(data, size)
            except corrupt as error:
                raise DamagedFile(
                    f"{shown}: its {compression} data is corrupt ({error})."
                ) from None
            if chunk:
                yield chunk
            if decompressor.eof:
                break
            data = b""
            if decompressor.needs_input and not (data := read(_INPUT_BYTES)) and not chunk:
                raise DamagedFile(f"{shown} is truncated: its {compression} data stops short.")
        # Zeros may pad a member.
        data = decompressor.unused_data.lstrip(b"\0")
        while len(data) < _INPUT_BYTES // 2 and (more := read(_INPUT_BYTES)):
            data = (data + more).lstrip(b"\0")


def gunzip_small_members(read: Callable[[int], bytes], size: int, shown: str) -> Iterator[bytes]:
    """Twice as fast as `decompress` on a crawl, where each page is a gzip member of its own."""
    from isal import igzip

    _, corrupt = _codec("gzip")
    try:
        with igzip.open(_Source(read)) as stream:  # type: ignore[no-untyped-call]
            yield from iter(lambda: stream.read(size), b"")
    except EOFError:
        raise DamagedFile(f"{shown} is truncated: its gzip data stops short.") from None
    except (igzip.BadGzipFile, corrupt) as error:
        raise DamagedFile(f"{shown}: its gzip data is corrupt ({error}).") from None


class _Source(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.read = read  # type: ignore[assignment]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.read(min(len(buffer), _INPUT_BYTES))
        buffer[: len(data)] = data
        return len(data)


def _through_arrow(
    read: Callable[[int], bytes], compression: str, size: int, shown: str
) -> Iterator[bytes]:
    import pyarrow as pa

    with pa.CompressedInputStream(_Source(read), compression) as stream:
        try:
            yield from iter(lambda: stream.read(size), b"")
        except OSError as error:
            if error.errno:  # The disk failed, which may pass.
                raise
            raise DamagedFile(f"{shown} is truncated or corrupt as {compression}.") from None


def _codec(compression: Compression) -> tuple[Callable[[], Any], Any]:
    """A maker of decompressors, and the error that they raise."""
    match compression:
        case "gzip" | "zlib" | "deflate":
            from isal import igzip_lib

            wrapper = getattr(igzip_lib, f"DECOMP_{compression.upper()}")
            return lambda: igzip_lib.IgzipDecompressor(wrapper), igzip_lib.IsalError
        case "zstd":
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd

            long_windows: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
            return lambda: zstd.ZstdDecompressor(options=long_windows), zstd.ZstdError
        case "bz2":
            import bz2

            return bz2.BZ2Decompressor, OSError
        case _:
            import lzma

            return lzma.LZMADecompressor, lzma.LZMAError
