"""Writes documents into shards that are named for their content."""

import hashlib
import mmap
import os
import sys
from collections import defaultdict
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.ragged import Mask, Ragged
from prep.dataset.index import ShardFormat, index_parts
from prep.dataset.manifest import Shard
from prep.store import Store, content_name, put_by_content

_WRITE_BACK_BYTES = 2 << 20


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
        self.signatures: dict[str, str] = {}  # As in `TaskResult`.
        self.callback(lambda: self._open.discard() if self._open else None)

    def add(
        self,
        sequences: Ragged,
        docs: NDArray[Any],
        signatures: NDArray[Any] | None = None,
        learned: Mask | None = None,
    ) -> None:
        """`sequences` holds ids in the shard's dtype, and `learned` a boolean for each of them.

        The others have a row for each document.
        """
        ids, lengths = sequences.values, sequences.lengths
        while len(docs):
            shard = self._open = self._open or _OpenShard(self._store, self._format)
            sizes = np.cumsum(docs["text_bytes"], dtype=np.int64)
            count = int(sizes.searchsorted(self._limit - shard.text_bytes)) + 1
            cut = count * self._format.per_document
            tokens = int(lengths[:cut].sum())
            shard.add(ids[:tokens], lengths[:cut], docs[:count])
            if signatures is not None:
                shard.add_signatures(signatures[:count])
                signatures = signatures[count:]
            if learned is not None:
                shard.add_to_mask(learned[:tokens])
                learned = learned[tokens:]
            ids, lengths, docs = ids[tokens:], lengths[cut:], docs[count:]
            if shard.text_bytes >= self._limit:
                self.finish()

    def finish(self) -> list[Shard]:
        if self._open:
            self._shards.append(self._open.finish())
            if name := self._open.finish_signatures():
                self.signatures[self._shards[-1].docs] = name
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

    def put(self, name: str) -> str:
        self._syncing.result()
        self._file.close()
        self._store.put_file(name, self._scratch)
        return name

    def put_by_content(self, folder: str, suffix: str) -> str:
        return self.put(content_name(folder, self.sha256.hexdigest(), suffix))

    def discard(self) -> None:
        self._scratch.unlink(missing_ok=True)
        self._file.raw.close()  # Flushing could fail again, and nobody wants the bytes.


class _OpenShard:
    def __init__(self, store: Store, shard_format: ShardFormat) -> None:
        self._store, self._format = store, shard_format
        self._pool = pool = ThreadPoolExecutor(4)  # A thread for each file.
        self._files = defaultdict[str, _GrowingFile](lambda: _GrowingFile(store, pool))
        self._lengths: list[NDArray[Any]] = []
        self._unknown = self._learned = self.text_bytes = 0
        self._mask = bytearray()
        self._spare_bits: Mask = np.empty(0, bool)  # Too few to fill the mask's next byte.

    def add(self, ids: NDArray[Any], lengths: NDArray[Any], docs: NDArray[Any]) -> None:
        self._files["ids"].add(ids.data)
        self._files["docs"].add(docs.data)
        self._lengths.append(lengths.astype(np.int32))
        self.text_bytes += int(docs["text_bytes"].sum(dtype=np.int64))
        if self._format.unk_id is not None:
            self._unknown += int(np.count_nonzero(ids == self._format.unk_id))

    def add_to_mask(self, learned: Mask) -> None:
        self._learned += int(np.count_nonzero(learned))
        bits = np.concatenate([self._spare_bits, learned])
        whole = len(bits) // 8 * 8
        self._mask += _packed(bits[:whole])
        self._spare_bits = bits[whole:].copy()

    def add_signatures(self, signatures: NDArray[Any]) -> None:
        self._files["signatures"].add(np.ascontiguousarray(signatures, "<u8").data)

    def finish_signatures(self) -> str | None:
        file = self._files.get("signatures")
        return file.put_by_content("signatures", ".minhash") if file else None

    def finish(self) -> Shard:
        sha256 = self._files["ids"].sha256.hexdigest()
        lengths = np.concatenate(self._lengths)
        index = self._files["index"]
        # Megatron wants one name for the `.bin` and the `.idx`, so that name covers both.
        index.sha256.update(sha256.encode())
        for part in index_parts(lengths, self._format.dtype, self._format.per_document):
            index.add(part)
        stem = content_name("shards", index.sha256.hexdigest(), "")
        # Together, so that they share their waits for the disk or the network.
        with self._pool as pool:
            ids = pool.submit(self._files["ids"].put, f"{stem}.bin")
            indexed = pool.submit(index.put, f"{stem}.idx")
            docs = self._files["docs"].put_by_content("shards", ".docs")
            mask = None
            if self._format.masked:
                bits = bytes(self._mask) + _packed(self._spare_bits)
                mask = put_by_content(self._store, "shards", ".mask", bits)
        ids.result()
        indexed.result()
        return Shard(
            bin=f"{stem}.bin",
            idx=f"{stem}.idx",
            docs=docs,
            documents=len(lengths) // self._format.per_document,
            tokens=int(lengths.sum(dtype=np.int64)),
            sha256=sha256,
            text_bytes=self.text_bytes,
            unknown_tokens=self._unknown,
            mask=mask,
            learned_tokens=self._learned if mask else None,
        )

    def discard(self) -> None:
        self._pool.shutdown()
        for file in self._files.values():
            file.discard()


def _packed(bits: Mask) -> bytes:
    return np.packbits(bits, bitorder="little").tobytes()


def _write_back(descriptor: int, size: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "linux":
        # Or the output would push the input, and a running trainer's shards, out of memory.
        # The page at the end stays, since the next write would have to read it back.
        os.posix_fadvise(descriptor, 0, size - mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
