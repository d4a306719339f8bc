"""Writes documents into shards, whose files are named for their content.

A shard is its ids, their index, a `.docs` table, and a file for each of the documents' columns.
Each file is hashed and written as it grows, and put in place when the shard is finished.
"""

import hashlib
import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import (
    MASK,
    MINHASH,
    READ_HASH,
    SKETCH,
    TEXT,
    Column,
    ColumnEncoder,
    TokenFlags,
    decode,
)
from prep.core.ragged import Ragged
from prep.dataset.files import Kind, read_checked
from prep.dataset.index import ShardFormat, index_parts
from prep.dataset.manifest import Shard
from prep.store import Store

_WRITE_BACK_BYTES = 2 << 20
# A column's file is `columns/HASH.TYPE`. Masks and signatures had files before there were columns.
_OWN_KINDS = {MASK: Kind.MASK, MINHASH: Kind.SIGNATURES, SKETCH: Kind.SIGNATURES}
_OWN_TYPES = {".mask": TokenFlags.type, ".minhash": "uint64"}


class Rows(NamedTuple):
    """Documents as a shard stores them."""

    sequences: Ragged  # Ids in the shard's dtype.
    docs: NDArray[Any]
    columns: Mapping[str, Column]


def read_columns(store: Store, shard: Shard, tokens: NDArray[np.int64]) -> dict[str, Column]:
    """As they were given to the writer. `tokens` has the length of each document."""
    columns = {}
    for name, file in {MASK: shard.mask, **(shard.columns or {})}.items():
        if file:
            suffix = PurePosixPath(file).suffix
            data = read_checked(store, shard, file)
            columns[name] = decode(_OWN_TYPES.get(suffix, suffix[1:]), data, tokens)
    return columns


class ShardWriter(ExitStack):
    """Starts a new shard after each document that brings the current one to `text_bytes`."""

    def __init__(
        self, store: Store, shard_format: ShardFormat, text_bytes: int | None = None
    ) -> None:
        super().__init__()
        self._store, self._format = store, shard_format
        self._limit = text_bytes or np.iinfo(np.int64).max
        self._shards: list[Shard] = []
        self._open: _OpenShard | None = None
        self.callback(lambda: self._open.discard() if self._open else None)

    def add(self, rows: Rows) -> None:
        ids, lengths, docs = rows.sequences.values, rows.sequences.lengths, rows.docs
        while len(docs):
            shard = self._open = self._open or _OpenShard(self._store, self._format)
            sizes = np.cumsum(docs["text_bytes"], dtype=np.int64)
            count = int(sizes.searchsorted(self._limit - shard.text_bytes)) + 1
            cut = count * self._format.per_document
            tokens = int(lengths[:cut].sum())
            shard.add(ids[:tokens], lengths[:cut], docs[:count])
            start = len(rows.docs) - len(docs)
            for name, column in rows.columns.items():
                shard.add_column(name, column.view(slice(start, start + count)), docs[:count])
            ids, lengths, docs = ids[tokens:], lengths[cut:], docs[count:]
            if shard.text_bytes >= self._limit:
                self.finish()

    def finish(self) -> list[Shard]:
        if self._open:
            self._shards.append(self._open.finish())
            self._open = None
        return self._shards


class _GrowingFile:
    """Hashed and written as it comes: for short documents, even a table outweighs the text."""

    def __init__(self, store: Store, pool: Executor) -> None:
        self._store, self._pool, self._scratch = store, pool, store.scratch()
        self._file = self._scratch.open("wb")
        self.sha256 = hashlib.sha256()
        self._sent = 0
        self._syncing: Future[None] = Future()
        self._syncing.set_result(None)

    def add(self, data: memoryview) -> None:
        self.sha256.update(data)
        self._file.write(data)
        if self._file.tell() - self._sent >= _WRITE_BACK_BYTES and self._syncing.done():
            # The disk works while we tokenize, so the last fsync has little left to wait for.
            self._syncing.result()  # A failed write is reported only once.
            self._sent = self._file.tell()
            self._syncing = self._pool.submit(_write_back, self._file.fileno(), self._sent)

    def put(self, kind: Kind, sha256: str | None = None, **parts: str) -> str:
        """Put it in place, named for its own hash unless another is given."""
        name = kind.named(sha256 or self.sha256.hexdigest(), **parts)
        self._syncing.result()
        self._file.close()
        self._store.put_file(name, self._scratch)
        return name

    def discard(self) -> None:
        wait([self._syncing])
        self._scratch.unlink(missing_ok=True)
        self._file.raw.close()  # Flushing could fail again, and nobody wants the bytes.


class _ColumnFile(_GrowingFile):
    def __init__(self, store: Store, pool: Executor, name: str, first: Column) -> None:
        self._kind, self._type = _OWN_KINDS.get(name, Kind.COLUMN), first.type
        super().__init__(store, pool)
        self.encoder = ColumnEncoder()

    def finish(self) -> str:
        self.add(self.encoder.finish())
        return self.put(self._kind, type=self._type)


class _OpenShard:
    def __init__(self, store: Store, shard_format: ShardFormat) -> None:
        self._store, self._format = store, shard_format
        self._pool = pool = ThreadPoolExecutor(4)  # A thread for each file.
        self._files = defaultdict[str, _GrowingFile](lambda: _GrowingFile(store, pool))
        self._lengths: list[NDArray[Any]] = []
        self._columns: dict[str, _ColumnFile] = {}
        self._unknown = self.text_bytes = 0
        self._rewritten = False

    def add(self, ids: NDArray[Any], lengths: NDArray[Any], docs: NDArray[Any]) -> None:
        self._files["ids"].add(ids.data)
        self._files["docs"].add(docs.data)
        self._lengths.append(lengths.astype(np.int32))
        self.text_bytes += int(docs["text_bytes"].sum(dtype=np.int64))
        if self._format.unk_id is not None:
            self._unknown += int(np.count_nonzero(ids == self._format.unk_id))

    def add_column(self, name: str, column: Column, docs: NDArray[Any]) -> None:
        if name == READ_HASH:
            self._rewritten |= not np.array_equal(column.values, docs["hash"])
        if name not in self._columns:
            self._columns[name] = _ColumnFile(self._store, self._pool, name, column)
        file = self._columns[name]
        file.add(file.encoder.add(column))

    def finish(self) -> Shard:
        if READ_HASH in self._columns and not self._rewritten:
            self._columns.pop(READ_HASH).discard()  # It only repeats the `.docs` file.
        lengths = np.concatenate(self._lengths)
        documents = len(lengths) // self._format.per_document
        if TEXT in self._columns and self._columns[TEXT].encoder.bits_set == documents:
            self._columns.pop(TEXT).discard()  # It is all nulls.
        sha256 = self._files["ids"].sha256.hexdigest()
        index = self._files["index"]
        # Megatron wants one name for the `.bin` and the `.idx`, so that name covers both.
        index.sha256.update(sha256.encode())
        for part in index_parts(lengths, self._format.dtype, self._format.per_document):
            index.add(part)
        # Together, so that they share their waits for the disk or the network.
        with self._pool as pool:
            ids = pool.submit(self._files["ids"].put, Kind.IDS, index.sha256.hexdigest())
            indexed = pool.submit(index.put, Kind.INDEX)
            docs = self._files["docs"].put(Kind.DOCS)
            columns = {name: self._columns[name].finish() for name in sorted(self._columns)}
        mask = columns.pop(MASK, None)  # The manifest has fields of its own for this one.
        return Shard(
            bin=ids.result(),
            idx=indexed.result(),
            docs=docs,
            documents=documents,
            tokens=int(lengths.sum(dtype=np.int64)),
            sha256=sha256,
            text_bytes=self.text_bytes,
            unknown_tokens=self._unknown,
            mask=mask,
            learned_tokens=self._columns[MASK].encoder.bits_set if mask else None,
            columns=columns or None,
        )

    def discard(self) -> None:
        self._pool.shutdown()
        for file in *self._files.values(), *self._columns.values():
            file.discard()


def _write_back(descriptor: int, size: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "linux":
        # Or the output would push the input, and a running trainer's shards, out of memory.
        # The page at the end stays, since the next write would have to read it back.
        os.posix_fadvise(descriptor, 0, size - mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
