"""One version of a dataset, as splits of documents, and as rows through a packing layout."""

import contextlib
import functools
import json
import logging
import operator
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.errors import UsageError
from prep.core.printable import one_line
from prep.dataset import mapping
from prep.dataset.index import DOCS, DTYPES
from prep.dataset.manifest import MANIFEST, Manifest, TokenizerInfo
from prep.dataset.packing import PackSettings, make_plan, needs_plan, unplanned_layout
from prep.dataset.packing.layout import Array, Batch, Layout
from prep.dataset.packing.plan import Plan, Planned
from prep.dataset.versions import lock_version

log = logging.getLogger(__name__)

_MANY_DOCUMENTS = 5_000_000


@dataclass(frozen=True)
class Origin:
    """Where a document came from."""

    path: str  # Relative to the source's root.
    number: int  # Counted from 1.
    kind: str  # What `number` counts: "line", "row", "item" or "record".

    def __str__(self) -> str:
        return f"{one_line(self.path)}, {self.kind} {self.number}"


class Dataset:
    """One version of a dataset: its splits, by name."""

    def __init__(self, folder: Path, version: str | None = None) -> None:
        manifest, lock = lock_version(folder, version, MANIFEST, Manifest.parse)
        if lock is not None:
            weakref.finalize(self, lock.close)
        self.path: Path | str = folder.absolute()  # A string only for a URL.
        self.manifest: Manifest = manifest
        self._locked = lock is not None
        self._check_files()
        # A rebuilt shard has the damaged one's name, so an old map of it must not be reused.
        mapping.forget_maps()
        weakref.finalize(self, mapping.forget_maps)  # A map holds a deleted file's disk space.

    @property
    def version(self) -> str:
        return self.manifest.version

    @property
    def name(self) -> str:
        """The name of its folder."""
        return Path(self.path).resolve().name

    @property
    def tokenizer(self) -> TokenizerInfo:
        return self.manifest.tokenizer

    @property
    def tokenizer_path(self) -> Path:
        """A folder for `AutoTokenizer.from_pretrained`."""
        return Path(self.path, self.tokenizer.path)

    def __getitem__(self, name: str) -> "Split":
        if name not in self.manifest.splits:
            raise UsageError(f'{self.path} has no split "{name}". Choose {" or ".join(self)}.')
        return self._split(name)

    def _split(self, name: str) -> "Split":
        return Split(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.manifest.splits)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.path, self.version if self._locked else None)

    def __repr__(self) -> str:
        return f"<Dataset {self.path}@{self.version}>"

    @functools.cached_property
    def _origins(self) -> list[list[tuple[str, int, str]]]:
        units: list[list[tuple[str, int, str]]] = json.loads(self._read_origins())
        return units

    def _read_origins(self) -> bytes:
        return mapping.map_bytes(str(self.path), self.manifest.origins).tobytes()

    def _check_files(self) -> None:
        for shard in self.manifest.shards():
            expected = shard.sizes(self.manifest.dtype, 1 + self.manifest.pairs)
            for name in shard.bin, shard.idx:
                try:
                    size = os.stat(f"{self.path}/{name}").st_size
                except OSError as error:
                    raise mapping.unreadable(self.path, name, error.strerror) from error
                mapping.check_size(self.path, name, size, expected[name])


class Split:
    """The documents of `train` or `val`, in source order.

    The `shard_*` methods are private: they serve packing, reports and exports. With `head`, the
    caller reads at most that many of the shard's first tokens, so a store need send no more.
    """

    def __init__(self, dataset: Dataset, name: str) -> None:
        manifest = dataset.manifest
        info = manifest.splits[name]
        self.dataset = dataset
        self.name = name
        self._folder = str(dataset.path)
        self.tokens = info.tokens
        self.text_bytes = info.text_bytes
        self.shards = info.shards
        self.dtype = DTYPES[manifest.dtype]
        self.per_document = 1 + manifest.pairs
        self.masked = any(shard.mask for shard in self.shards)
        tokenizer = manifest.tokenizer
        self.pad_id = (tokenizer.eos_id or 0) if tokenizer.pad_id is None else tokenizer.pad_id
        self.end_id = tokenizer.eos_id if tokenizer.appends_eos else None
        # One entry a shard, and a last one for the end.
        self.first_documents = np.cumsum([0, *(shard.documents for shard in self.shards)])
        self.first_tokens = np.cumsum([0, *(shard.tokens for shard in self.shards)])

    def __len__(self) -> int:
        return int(self.first_documents[-1])

    def __getitem__(self, document: int) -> NDArray[Any]:
        """A document's ids, as a view of the map. For a pair, the input and then the target."""
        shard, local = self.locate(document)
        lengths, offsets = self.shard_index(shard)
        first = local * self.per_document
        start = int(offsets[first]) // self.dtype.itemsize
        length = int(lengths[first : first + self.per_document].sum())
        return self.shard_tokens(shard)[start : start + length]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.dataset, self.name)

    def __repr__(self) -> str:
        return f"<Split {self.name}: {len(self):,} documents, {self.tokens:,} tokens>"

    def rows(self, **pack: Any) -> "Rows":
        """The split as rows. Takes the keys of [pack]; those left out come from the recipe."""
        return self.with_layout(PackSettings.recorded(self.dataset.manifest.pack).changed(**pack))

    def with_layout(self, pack: PackSettings) -> "Rows":
        return (Rows if is_causal(pack) else EncoderDecoderRows)(self, pack)

    def origin(self, document: int) -> Origin:
        shard, local = self.locate(document)
        entry = self.shard_docs(shard)[local]
        path, first, kind = self.shard_origins(shard)[entry["file"]]
        return Origin(path, first + int(entry["line"]), kind)

    def locate(self, document: int) -> tuple[int, int]:
        """The shard that holds a document, and the document's number within it."""
        number = operator.index(document)
        if not -len(self) <= number < len(self):
            raise IndexError(f"{self.name} has {len(self):,} documents; {number} is out of range")
        number %= len(self)
        shard = int(self.first_documents.searchsorted(number, side="right")) - 1
        return shard, number - int(self.first_documents[shard])

    def shard_tokens(self, shard: int) -> NDArray[Any]:
        return np.frombuffer(self.shard_bytes(shard), self.dtype)

    def shard_bytes(self, shard: int, head: int | None = None) -> memoryview:
        folder, name, size, _, _ = self._view_keys[shard]
        return mapping.map_bytes(folder, name, size)

    def shard_index(self, shard: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Each sequence's length in tokens and offset in bytes."""
        return mapping.map_index(self._folder, self.shards[shard].idx)

    def shard_views(self, shard: int, head: int | None = None) -> tuple[memoryview, memoryview]:
        """The shard's bytes, and each document's offset in them."""
        return mapping.map_views(*self._view_keys[shard])

    def shard_mask(self, shard: int, head: int | None = None) -> NDArray[np.uint8]:
        """A bit for each token, lowest first."""
        entry = self.shards[shard]
        data = mapping.map_bytes(self._folder, entry.mask, -(-entry.tokens // 8))
        return np.frombuffer(data, np.uint8)

    @functools.cached_property
    def _view_keys(self) -> list[tuple[str, str, int, str, int]]:
        """Cached, because the loader looks a shard up for every row."""
        size = self.dtype.itemsize
        return [
            (self._folder, s.bin, s.tokens * size, s.idx, self.per_document) for s in self.shards
        ]

    def shard_docs(self, shard: int) -> NDArray[Any]:
        return mapping.map_array(self._folder, self.shards[shard].docs, DOCS)

    def shard_origins(self, shard: int) -> list[tuple[str, int, str]]:
        """For each `file` in the shard's `.docs`: its path, first line and kind of line."""
        return self.dataset._origins[self.shards[shard].unit]

    @contextlib.contextmanager
    def shard_path(self, shard: int) -> Iterator[str]:
        """Where the shard's ids are, for a reader that would rather not map them."""
        yield f"{self._folder}/{self.shards[shard].bin}"

    def has_plans_for(self, pack: PackSettings) -> bool:
        """Whether the build stored every shard's row plan for this layout."""
        built = PackSettings.recorded(self.dataset.manifest.pack)
        stored = all(shard.plan and shard.rows is not None for shard in self.shards)
        return stored and needs_plan(pack) and replace(pack, ignore=built.ignore) == built

    def stored_plan(self, shard: int) -> Plan:
        entry = self.shards[shard]
        return mapping.map_plan(self._folder, entry.plan, entry.rows)


def is_causal(pack: PackSettings) -> bool:
    return pack.mode != "pairs" or bool(pack.causal)


class Rows:
    """Rows of `input_ids`, `targets` (already shifted), `attention_mask` and `position_ids`."""

    causal = True

    def __init__(self, split: Split, pack: PackSettings) -> None:
        self.split = split
        self.pack = pack
        self._layout = _planned(split, pack) if needs_plan(pack) else unplanned_layout(split, pack)
        self._count = len(self._layout)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Batch:
        return {name: array[0] for name, array in self.batch([operator.index(row)]).items()}

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.split, self.pack)

    def __repr__(self) -> str:
        # grain checks a resumed source by its repr, so this holds all that decides the rows.
        dataset = self.split.dataset
        return f"<{len(self):,} rows of {self.split.name}@{dataset.version}: {self.pack}>"

    @functools.cached_property
    def first_rows(self) -> Array:
        """Private. The first row that starts in each shard, and a last entry for the end."""
        return self._layout.first_rows

    def batch(self, indices: Sequence[int] | Array, *, positions: bool = True) -> Batch:
        """These rows, stacked in new arrays. Leaving out the position ids is quicker."""
        return self._layout.batch(self._checked(indices), positions)

    def documents(self, row: int) -> list[int]:
        """The numbers, in the split, of the documents that this row holds."""
        return self._layout.documents(int(self._checked([row])[0]))

    def _checked(self, indices: Sequence[int] | Array) -> Array:
        rows = np.asarray(indices)
        if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
            raise UsageError("A batch needs a flat list of one or more whole row numbers.")
        low, high, count = int(rows[rows.argmin()]), int(rows[rows.argmax()]), len(self)
        if low < -count or high >= count:
            worst = high if high >= count else low
            raise IndexError(f"{self.split.name} has {count:,} rows; {worst} is out of range")
        return rows.astype(np.int64) % count if low < 0 else rows.astype(np.int64)


class EncoderDecoderRows(Rows):
    """Rows of unshifted int32 `inputs` and `targets`, with `inputs_mask` and `targets_mask`."""

    causal = False


def _planned(split: Split, pack: PackSettings) -> Layout:
    if split.has_plans_for(pack):
        return Planned(split, pack, [shard.rows or 0 for shard in split.shards], split.stored_plan)

    if len(split) >= _MANY_DOCUMENTS:
        log.info(
            "Planning rows for %s documents in memory. Put these settings in the recipe's [pack] "
            "table and build again to open them at once; nothing will be tokenized.",
            f"{len(split):,}",
        )
    plans: list[Plan] = [
        make_plan(split.shard_index(shard)[0], pack, split.per_document)
        for shard in range(len(split.shards))
    ]
    return Planned(split, pack, [len(plan) for plan in plans], plans.__getitem__)
