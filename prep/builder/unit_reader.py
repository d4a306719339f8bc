"""The first half of a unit's task: read, clean and hash its records, and count every one."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep import readers
from prep.builder.units import Piece, Unit
from prep.clean import Cleaner, Documents
from prep.dataset.index import DOCS
from prep.storage import Storage, content_name


@dataclass(frozen=True)
class Batch:
    sequences: list[bytes]  # One a document, or two for a pair.
    docs: NDArray[Any]


class UnitReader(ExitStack):
    def __init__(self, unit: Unit, cleaner: Cleaner, storage: Storage) -> None:
        super().__init__()
        self._unit, self._cleaner, self._storage = unit, cleaner, storage
        self._left = unit.limit
        self._rejects_sha256 = hashlib.sha256()
        self.piece = 0  # The one being read.
        self.lines = [0] * len(unit.pieces)
        self.dropped: Counter[str] = Counter()
        self.read = self.repaired = self.bytes_read = 0

    def batches(self, least_bytes: int) -> Iterator[Batch]:
        gathered: list[Batch] = []
        size = 0
        for documents in self._documents():
            gathered.append(_describe(documents, self.piece))
            size += int(gathered[-1].docs["text_bytes"].sum())
            if size >= least_bytes:
                yield _join(gathered)
                gathered, size = [], 0
        if size:
            yield _join(gathered)

    def save_rejects(self) -> str | None:
        if not self.dropped["bad"]:
            return None
        path, file = self._rejects
        file.close()
        name = content_name("rejects", self._rejects_sha256.hexdigest(), ".jsonl")
        self._storage.put_file(name, path)
        return name

    def _documents(self) -> Iterator[Documents]:
        for number, piece in enumerate(self._unit.pieces):
            self.piece, before = number, self.bytes_read
            for records in piece.read(self._cleaner.needs_fields):
                self.lines[number] = records.lines_read
                self.bytes_read = before + records.bytes_read
                while self._left and len(records.texts) >= self._left:
                    head, records = _cut(records, self._left)
                    yield self._clean(head, piece)
                if self._left == 0:
                    return
                yield self._clean(records, piece)

    def _clean(self, records: readers.Records, piece: Piece) -> Documents:
        self.read += len(records.texts) + records.nulls + len(records.bad)
        self.repaired += records.repaired
        self.dropped["bad"] += len(records.bad)
        for bad in records.bad:
            entry = json.dumps([self.piece, bad.line, bad.reason]).encode() + b"\n"
            self._rejects[1].write(entry)
            self._rejects_sha256.update(entry)
        documents = self._cleaner.apply(records, self.dropped, piece.place)
        if self._left:
            self._left -= len(documents)
        return documents

    @cached_property
    def _rejects(self) -> tuple[Path, BinaryIO]:
        path = self._storage.scratch()
        self.callback(path.unlink, missing_ok=True)
        return path, self.enter_context(path.open("wb"))


def _describe(documents: Documents, piece: int) -> Batch:
    sequences = wholes = documents.texts
    if documents.targets is not None:
        pairs = list(zip(documents.texts, documents.targets, strict=True))
        sequences = list(chain.from_iterable(pairs))
        wholes = list(map(b"\xff".join, pairs))  # No UTF-8 text holds that byte.
    docs = np.empty(len(documents), DOCS)
    hashes = b"".join(map(xxhash.xxh3_128_digest, wholes))
    docs["hash"] = np.frombuffer(hashes, "<u8").reshape(-1, 2)
    docs["line"] = documents.lines
    docs["file"] = piece
    docs["text_bytes"] = np.fromiter(map(len, wholes), np.uint32, len(wholes))
    docs["text_bytes"] -= documents.targets is not None
    return Batch(sequences, docs)


def _join(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    sequences = list(chain.from_iterable(batch.sequences for batch in batches))
    return Batch(sequences, np.frombuffer(b"".join(b.docs.tobytes() for b in batches), DOCS))


def _cut(records: readers.Records, count: int) -> tuple[readers.Records, readers.Records]:
    """The first `count` texts with the bad records among them, and all the rest."""

    def part(span: slice, bad: list[readers.BadRecord]) -> readers.Records:
        return replace(
            records,
            texts=records.texts[span],
            targets=records.targets and records.targets[span],
            fields=records.fields and records.fields[span],
            lines=records.lines[span],
            bad=bad,
        )

    last = records.lines[count - 1]
    head = part(slice(count), [bad for bad in records.bad if bad.line <= last])
    rest = part(slice(count, None), [bad for bad in records.bad if bad.line > last])
    return replace(head, nulls=0, repaired=0), rest
