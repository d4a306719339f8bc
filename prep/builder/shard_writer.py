"""Writes documents into shards that are named for their content."""

import hashlib
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.dataset.index import ShardFormat, encode_index
from prep.dataset.manifest import Shard
from prep.ragged import Mask, Ragged
from prep.storage import Storage, content_name, put_by_content

_WRITE_BACK_BYTES = 2 << 20


class ShardWriter(ExitStack):
    """Starts a new shard after each document that brings the current one to `text_bytes`."""

    def __init__(
        self, storage: Storage, shard_format: ShardFormat, text_bytes: int | None = None
    ) -> None:
        super().__init__()
        self._storage, self._format = storage, shard_format
        self._limit = text_bytes or np.iinfo(np.int64).max
        self._shards: list[Shard] = []
        self._open: _OpenShard | None = None
        self.signatures: dict[str, str] = {}  # As in `Product`.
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
            shard = self._open = self._open or _OpenShard(self._storage, self._format)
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


class _OpenShard:
    def __init__(self, storage: Storage, shard_format: ShardFormat) -> None:
        self._storage, self._format = storage, shard_format
        self._scratch = storage.scratch()
        self._file = self._scratch.open("wb")
        self._sha256 = hashlib.sha256()
        self._lengths: list[NDArray[Any]] = []
        self._docs: list[bytes] = []
        self._unknown = self._learned = self._sent = self.text_bytes = 0
        self._mask = bytearray()
        self._spare_bits: Mask = np.empty(0, bool)  # Too few to fill the mask's next byte.
        self._signatures: Path | None = None
        self._signatures_sha256 = hashlib.sha256()
        self._pool = ThreadPoolExecutor(3)
        self._syncing: Future[None] = Future()
        self._syncing.set_result(None)

    def add(self, ids: NDArray[Any], lengths: NDArray[Any], docs: NDArray[Any]) -> None:
        self._sha256.update(ids.data)
        self._file.write(ids.data)
        self._lengths.append(lengths.astype(np.int32))
        self._docs.append(docs.tobytes())
        self.text_bytes += int(docs["text_bytes"].sum(dtype=np.int64))
        if self._format.unk_id is not None:
            self._unknown += int(np.count_nonzero(ids == self._format.unk_id))
        if self._file.tell() - self._sent >= _WRITE_BACK_BYTES and self._syncing.done():
            # The disk works while we tokenize, so the last fsync has little left to wait for.
            self._syncing.result()  # A failed write is reported only once.
            self._syncing = self._pool.submit(_write_back, self._file.fileno())
            self._sent = self._file.tell()

    def add_to_mask(self, learned: Mask) -> None:
        self._learned += int(np.count_nonzero(learned))
        bits = np.concatenate([self._spare_bits, learned])
        whole = len(bits) // 8 * 8
        self._mask += _packed(bits[:whole])
        self._spare_bits = bits[whole:].copy()

    def add_signatures(self, signatures: NDArray[Any]) -> None:
        """These go to disk as they come: for short documents they are larger than the text."""
        self._signatures = self._signatures or self._storage.scratch()
        data = signatures.astype("<u8", copy=False).tobytes()
        self._signatures_sha256.update(data)
        with self._signatures.open("ab") as file:
            file.write(data)

    def finish_signatures(self) -> str | None:
        if not self._signatures:
            return None
        name = content_name("signatures", self._signatures_sha256.hexdigest(), ".minhash")
        self._storage.put_file(name, self._signatures)
        return name

    def finish(self) -> Shard:
        self._file.flush()
        lengths = np.concatenate(self._lengths)
        index = encode_index(lengths, self._format.dtype, self._format.per_document)
        # Megatron wants one name for the `.bin` and the `.idx`, so that name covers both.
        both = hashlib.sha256(self._sha256.hexdigest().encode() + index)
        stem = content_name("shards", both.hexdigest(), "")
        # Together, so that they share their waits for the disk or the network.
        with self._pool as pool:
            ids = pool.submit(self._put_ids, f"{stem}.bin")
            indexed = pool.submit(self._storage.put, f"{stem}.idx", index)
            docs = put_by_content(self._storage, "shards", ".docs", b"".join(self._docs))
            mask = None
            if self._format.masked:
                bits = bytes(self._mask) + _packed(self._spare_bits)
                mask = put_by_content(self._storage, "shards", ".mask", bits)
        ids.result()
        indexed.result()
        return Shard(
            bin=f"{stem}.bin",
            idx=f"{stem}.idx",
            docs=docs,
            documents=len(lengths) // self._format.per_document,
            tokens=int(lengths.sum(dtype=np.int64)),
            sha256=self._sha256.hexdigest(),
            text_bytes=self.text_bytes,
            unknown_tokens=self._unknown,
            mask=mask,
            learned_tokens=self._learned if mask else None,
        )

    def _put_ids(self, name: str) -> None:
        self._syncing.result()
        self._file.close()
        self._storage.put_file(name, self._scratch)

    def discard(self) -> None:
        self._pool.shutdown()
        for scratch in filter(None, [self._scratch, self._signatures]):
            scratch.unlink(missing_ok=True)
        self._file.raw.close()  # Flushing could fail again, and nobody wants the bytes.


def _packed(bits: Mask) -> bytes:
    return np.packbits(bits, bitorder="little").tobytes()


def _write_back(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "linux":
        # Or the output would push the input, and a running trainer's shards, out of memory.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
