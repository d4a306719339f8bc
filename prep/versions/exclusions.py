"""The hashes that `clean.exclude` lists, and the record of them that a dataset's folder keeps."""

import contextlib
import io
import json
import os
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import compress

import msgspec
import xxhash
from msgspec.structs import replace

from prep.core.errors import DataError, UsageError
from prep.core.printable import one_line
from prep.dataset.versions import read_optional
from prep.store import Store
from prep.versions.marks import Hashes, Marks

REASON = "excluded"
RECORD = "exclusions"

_ENTRY = re.compile(r"""[\s\ufeff]*(?:(["']?)([0-9a-fA-F]{32})\1)?\s*(#.*)?""")
# What `prep search >> FILE` makes of a file that ends in a comment with no line break.
_SWALLOWED = re.compile(r"[^#\s][0-9a-f]{32}  # ((train|val) document|not published)")


class ExclusionRecord(msgspec.Struct, frozen=True, dict=True):
    """Every takedown that a folder has heard of. Only `without` makes it forget one."""

    listed: Hashes = Hashes()
    documents: list[Marks] = []  # Those that the hashes have led to, in order.
    found: Hashes = Hashes()  # All their marks.
    path: bytes | None = None  # Of the last build's list. A path need not be valid Unicode.
    path_digest: str = ""  # Of that file, which need not be parsed again until it changes.
    unmatched: Hashes = Hashes()  # Those that were reported as matching nothing.
    clean_version: str | None = None  # Only from earlier releases: see `Verdicts.clean`.

    @cached_property
    def marks(self) -> Hashes:
        """A document that has any of these is excluded."""
        return self.listed | self.found

    @classmethod
    def load(cls, store: Store) -> "ExclusionRecord | None":
        """An empty one if the folder has none, and None if it is damaged."""
        if (data := read_optional(store, RECORD)) is None:
            return cls()
        with contextlib.suppress(msgspec.MsgspecError, UnicodeDecodeError):
            body, digest = data[:-16], data[-16:]
            if xxhash.xxh3_128_digest(body) == digest:
                return msgspec.msgpack.decode(body, type=cls)
        return None

    def save(self, store: Store) -> None:
        body = msgspec.msgpack.encode(self)
        store.put(RECORD, body + xxhash.xxh3_128_digest(body))

    def with_list(self, path: str | None) -> "ExclusionRecord":
        """With the hashes in the file that `clean.exclude` names."""
        if path is None:
            return replace(self, path=None, path_digest="")
        data = _read(path)
        digest = xxhash.xxh3_128_hexdigest(data)
        listed = self.listed if digest == self.path_digest else self.listed | _parse(data, path)
        return replace(self, listed=listed, path=os.fsencode(path), path_digest=digest)

    def up_to_date(self) -> "ExclusionRecord":
        """With any hashes that have joined the last build's file since, if it is at hand."""
        is_at_hand = self.path and os.path.isfile(self.path)
        return self.with_list(os.fsdecode(self.path or b"")) if is_at_hand else self

    def with_documents(self, documents: Iterable[Marks]) -> "ExclusionRecord":
        if not (new := set(documents).difference(self.documents)):
            return self
        found = self.found | Hashes.of_marks(new)
        return replace(self, documents=sorted(new.union(self.documents)), found=found)

    def merged(self, other: "ExclusionRecord") -> "ExclusionRecord":
        """With the takedowns of another folder."""
        both = self if other.documents == self.documents else self.with_documents(other.documents)
        return replace(both, listed=self.listed | other.listed)

    def without(self, hashes: Hashes) -> "ExclusionRecord":
        """Without these, and the documents that only they led to."""
        less = ExclusionRecord(self.listed - hashes, path=self.path, unmatched=self.unmatched)
        while True:
            reached = compress(self.documents, less.marks.matching(self.documents))
            if (more := less.with_documents(reached)) is less:
                return less
            less = more


def damaged(store: Store) -> DataError:
    return DataError(
        f"{store.shown(RECORD)} is damaged, so it is not known which documents are excluded. Run "
        "the dataset's build, with all its takedowns in clean.exclude, or its `prep sync`. If that "
        "stops here too, delete the file first."
    )


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UsageError(
            f"Cannot read {one_line(path)}, which clean.exclude names: {error.strerror}."
        ) from None


def _parse(data: bytes, path: str) -> Hashes:
    lines = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data[:4]), "replace")
    return Hashes.of(_parse_line(line, path, n) for n, line in enumerate(lines, 1))


def _parse_line(line: str, path: str, number: int) -> str:
    if not (entry := _ENTRY.fullmatch(line.rstrip())):
        raise UsageError(
            f"{one_line(path)}, line {number}: {line.strip()[:80]!r} is not a document's hash. "
            "Write one a line, as the 32 hex digits that `prep search` prints, and # before a "
            "comment."
        )
    if entry[3] and _SWALLOWED.search(entry[3]):
        raise UsageError(
            f"{one_line(path)}, line {number}: a hash has run into the end of a comment. "
            "Put it on a line of its own."
        )
    return entry[2] or ""
