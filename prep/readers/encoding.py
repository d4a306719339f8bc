"""Character encodings. Readers see only UTF-8."""

import codecs
from collections.abc import Iterable, Iterator

from prep.errors import DamagedFile, DataError, UsageError
from prep.readers.records import is_utf8

_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16, whose mark it starts with.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WITHOUT_BOM = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
_STRAY_LINES = 10


def detect(head: bytes, given: str | None) -> str:
    """A byte order mark outranks the setting, so that one folder may hold both kinds of file."""
    name = given and _canonical(given)
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    if name:
        return name
    even, odd = head[0:2048:2], head[1:2048:2]
    for high, low, encoding in (odd, even, "utf-16-le"), (even, odd, "utf-16-be"):
        if high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 20:
            return encoding
    return "utf-8"


def require_mostly_utf8(head: bytes, shown: str) -> None:
    """Tell a file in another encoding from one with stray bytes, which cost only their records."""
    if is_utf8(head):
        return
    accented = [line for line in head.splitlines()[:-1] if not line.isascii()]
    invalid = len(accented) - sum(map(is_utf8, accented))
    if invalid >= _STRAY_LINES and invalid > len(accented) / 2:
        raise DataError(
            f"{shown} is not UTF-8, and no byte order mark says what it is. Name its encoding, as "
            "in --encoding cp1252, or give --encoding utf-8 to count such lines as bad records."
        )


def to_utf8(chunks: Iterable[bytes], encoding: str, shown: str) -> Iterator[bytes]:
    """What cannot be decoded comes out as invalid UTF-8, and so spoils only its own record."""
    errors = "surrogatepass" if encoding.startswith("utf") else "surrogateescape"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode(errors=errors)
        yield decoder.decode(b"", final=True).encode(errors=errors)
    except UnicodeError:
        raise DamagedFile(f"{shown} is truncated, or is not {encoding}. See --encoding.") from None


def _canonical(encoding: str) -> str:
    try:
        "a".encode(encoding)  # Refuses codecs that are not for text, too.
    except (LookupError, ValueError):
        raise UsageError(
            f"--encoding {encoding} is not a known encoding. Try cp1252, latin-1 or utf-16."
        ) from None
    name = codecs.lookup(encoding).name
    return _WITHOUT_BOM.get(name, name)
