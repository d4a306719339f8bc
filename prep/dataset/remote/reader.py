"""`Dataset`, `Split` and `Rows` for a dataset in a store: the same, but for getting files."""

import contextlib
import functools
import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from prep.core.files import lock_file, write_atomically
from prep.dataset import mapping
from prep.dataset.checksums import Checksum, checksum_of
from prep.dataset.index import DOCS, first_lengths, first_lengths_size
from prep.dataset.manifest import Manifest
from prep.dataset.packing import PackSettings, needs_plan
from prep.dataset.packing.layout import Array, Batch, locate
from prep.dataset.packing.plan import PIECE, Plan
from prep.dataset.reader import Dataset, EncoderDecoderRows, Rows, Split, is_causal
from prep.dataset.remote.cache import Cache, translate_cache_errors
from prep.dataset.remote.fetcher import Hold, Mapped, RemoteFile, fetcher_for

if TYPE_CHECKING:
    from prep.sources.stores import RemoteFolder

_SCAN_AHEAD = 16  # Files.


class RemoteDataset(Dataset):
    def __init__(self, store: "RemoteFolder", manifest: Manifest, cache: Cache) -> None:
        self.path, self.manifest = store.url.address, manifest
        self.store, self.fetcher = store, fetcher_for(cache)

    @property
    def name(self) -> str:
        return self.store.url.name

    @property
    def tokenizer_path(self) -> Path:
        """A copy beside the cache's files. Libraries open it by name, so it is never evicted."""
        files, cache = self.tokenizer.files, self.fetcher.cache
        key = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:32]
        folder = cache.folder / "tokenizers" / key
        with translate_cache_errors(cache.folder):
            folder.mkdir(parents=True, exist_ok=True)
            with lock_file(folder.with_suffix(".lock"), wait=True):
                for name, sha256 in files.items():
                    if not (folder / name).exists():
                        data = self._read(Checksum(f"{self.tokenizer.path}/{name}", sha256))
                        write_atomically(folder / name, data)
        return folder

    def _read_origins(self) -> bytes:
        return self._read(Checksum.by_name(self.manifest.origins))

    def _read(self, checksum: Checksum) -> bytes:
        self.store.download(checksum, buffer := io.BytesIO())
        return buffer.getvalue()

    def _split(self, name: str) -> Split:
        return RemoteSplit(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteDataset, (self.store, self.manifest, self.fetcher.cache)


class RemoteSplit(Split):
    """A `kind` is one of a shard's files, by its key in the manifest, such as "bin"."""

    dataset: RemoteDataset

    def __init__(self, dataset: RemoteDataset, name: str) -> None:
        super().__init__(dataset, name)
        self.fetcher = dataset.fetcher
        self._files: dict[tuple[int, str, int | None], RemoteFile] = {}
        self._scans: dict[str, Hold] = {}  # By kind: the files after the one last read.
        self._last_read: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSplit, (self.dataset, self.name)

    def with_layout(self, pack: PackSettings) -> Rows:
        return RemoteRows(self, pack) if is_causal(pack) else RemoteEncoderDecoderRows(self, pack)

    def shard_bytes(self, shard: int, head: int | None = None) -> memoryview:
        return self._get(shard, "bin", head).data

    def shard_index(self, shard: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        return self._get(shard, "idx").index

    def shard_views(self, shard: int, head: int | None = None) -> tuple[memoryview, memoryview]:
        ids, index = self._get(shard, "bin", head), self._get(shard, "idx", head)
        if head is None:
            return ids.data, index.offsets[:: self.per_document]
        lengths = first_lengths(index.array, self._head_sequences(shard, head))
        offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * self.dtype.itemsize
        return ids.data, mapping.as_view(offsets)[:: self.per_document]

    def shard_mask(self, shard: int, head: int | None = None) -> NDArray[np.uint8]:
        return self._get(shard, "mask", head).array

    def shard_docs(self, shard: int) -> NDArray[Any]:
        return self._get(shard, "docs").array.view(DOCS)

    def stored_plan(self, shard: int) -> Plan:
        rows = self.shards[shard].rows or 0
        return Plan.parse(self._get(shard, "plan").array, rows, self.file(shard, "plan"))

    @contextlib.contextmanager
    def shard_path(self, shard: int) -> Iterator[str]:
        file, mapped = self.file(shard, "bin"), self._get(shard, "bin")
        if not (path := self.fetcher.cache.path(file.key)).exists():  # The cache was deleted.
            mapped = self.fetcher.wait_for(file)
        yield str(path)
        del mapped  # Only now may it be evicted.

    def file(self, shard: int, kind: str, head: int | None = None) -> RemoteFile:
        """With `head`, only as much of the file as covers that many tokens."""
        if (file := self._files.get((shard, kind, head))) is None:
            name = getattr(self.shards[shard], kind)
            size = self.sizes(shard).get(name)
            part = head and self._head_bytes(shard, kind, head)
            checksum = checksum_of(self.shards[shard], name, size)
            file = RemoteFile(
                self.dataset.store, checksum, part if part and part < (size or 0) else None
            )
            self._files[shard, kind, head] = file
        return file

    def sizes(self, shard: int) -> dict[str, int]:
        return self.shards[shard].sizes(self.dataset.manifest.dtype, self.per_document)

    def _head_bytes(self, shard: int, kind: str, tokens: int) -> int:
        if kind == "idx":
            return first_lengths_size(self._head_sequences(shard, tokens))
        return -(-tokens // 8) if kind == "mask" else tokens * self.dtype.itemsize

    def _head_sequences(self, shard: int, tokens: int) -> int:
        """Enough to cover that many tokens, since no document is empty."""
        return min(tokens, self.shards[shard].documents) * self.per_document

    def _get(self, shard: int, kind: str, head: int | None = None) -> Mapped:
        file = self.file(shard, kind, head)
        mapped, scan = self.fetcher.maps.get(file.key), self._scans.get(kind)
        scanning = scan is not None and file.key in scan.files
        if mapped and not scanning:
            return mapped
        # Whoever reads one shard after another, as an export does, gets the next ones early.
        follows = self._last_read.get(kind) == shard - 1 and not self.fetcher.is_held(file)
        self._last_read[kind] = shard
        mapped = self.fetcher.get(file)
        if (scanning or follows) and head is None:
            later = range(shard + 1, min(shard + 1 + _SCAN_AHEAD, len(self.shards)))
            files = within(self.fetcher.spare // 4, (self.file(n, kind) for n in later))
            self._scans.setdefault(kind, Hold(self.fetcher)).set(files)
            self.fetcher.remember(mapped)
        return mapped


class RemoteRows(Rows):
    split: RemoteSplit

    def __init__(self, split: RemoteSplit, pack: PackSettings) -> None:
        super().__init__(split, pack)
        stored = split.has_plans_for(pack)
        self._kinds = ["bin", *["mask"] * split.masked]
        self._kinds += ["plan"] if stored else [] if needs_plan(pack) else ["idx"]

    def files(self, shards: Iterable[int], positions: bool = True) -> Iterator[RemoteFile]:
        """All that the rows which start in these shards are read from."""
        split, width, kinds = self.split, self.pack.seq_len + 1, self._kinds_read(positions)
        for shard in shards:
            yield from (split.file(shard, kind) for kind in kinds)
            if self.pack.mode == "concat" and shard + 1 < len(split.shards):
                yield from (split.file(shard + 1, kind, width) for kind in kinds)

    def _kinds_read(self, positions: bool) -> list[str]:
        needs_index = positions or self.pack.mode != "concat"
        return [kind for kind in self._kinds if kind != "idx" or needs_index]

    @functools.cached_property
    def shard_sizes(self) -> Array:
        """For each shard, the most bytes that its `files` come to."""
        split, pack, sizes = self.split, self.pack, []
        for number, shard in enumerate(split.shards):
            known = split.sizes(number)
            size = sum(known.get(getattr(shard, kind), 0) for kind in self._kinds)
            if "plan" in self._kinds:  # The manifest does not give a plan's size.
                size += (8 + PIECE.itemsize) * (1 + shard.documents + shard.tokens // pack.step)
            sizes.append(size)
        if pack.mode != "concat":
            return np.array(sizes, np.int64)
        head = first_lengths_size(2 * (pack.seq_len + 1)) + 5 * (pack.seq_len + 1)
        return np.add(sizes, np.minimum([*sizes[1:], 0], head), dtype=np.int64)

    def batch(self, indices: Sequence[int] | Array, *, positions: bool = True) -> Batch:
        rows, fetcher = self._checked(indices), self.split.fetcher
        shards = locate(self.first_rows, rows)[0]
        distinct = np.unique(shards).tolist()
        kinds = self._kinds_read(positions)
        needed = (self.split.file(shard, kind) for shard in distinct for kind in kinds)
        if all(file.key in fetcher.maps for file in needed):
            return self._layout.batch(rows, positions)

        # One shard at a time, so that a batch may span more shards than the cache has room for.
        batch: Batch = {}
        hold = Hold(fetcher)
        try:
            for place, shard in enumerate(distinct):
                later = self.files(distinct[place + 1 :][:_SCAN_AHEAD], positions)
                hold.set([*self.files([shard], positions), *within(fetcher.spare // 2, later)])
                for name, part in self._layout.batch(rows[shards == shard], positions).items():
                    batch.setdefault(name, np.empty((len(rows), part.shape[1]), part.dtype))
                    batch[name][shards == shard] = part
        finally:
            hold.set(())
        return batch


class RemoteEncoderDecoderRows(RemoteRows, EncoderDecoderRows):
    pass


def within(size: int, files: Iterable[RemoteFile]) -> Iterator[RemoteFile]:
    """As many of the files as come to `size` bytes."""
    for file in files:
        size -= file.size or 0
        if size < 0:
            return
        yield file
