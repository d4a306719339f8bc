"""One version of a dataset, as splits of documents, and as rows through a packing layout.

    Dataset -> Split (documents, shard by shard) -> Rows (what a model is given)

They are the same wherever the version lies: its `Files` map it from a folder, or through a cache.
"""

import contextlib
import functools
import json
import logging
import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import TEXT, TOKENS, Column, Numbers
from prep.core.documents import Documents, Origin
from prep.core.errors import UsageError
from prep.core.ragged import Ragged
from prep.dataset.columns import as_table, column_types, type_of
from prep.dataset.fetcher import Cached
from prep.dataset.index import DTYPES
from prep.dataset.manifest import TokenizerInfo
from prep.dataset.mapping import Files
from prep.dataset.packing import (
    PackSettings,
    make_plan,
    needs_plan,
    unplanned_layout,
    whole_answers,
)
from prep.dataset.packing.layout import Array, Batch, Layout, locate
from prep.dataset.packing.plan import Plan, Planned
from prep.dataset.packing.whole_answers import Cuts
from prep.dataset.text import Decoder, TextNotKept, check_undamaged, restore

log = logging.getLogger(__name__)

_MANY_DOCUMENTS = 5_000_000


class Dataset:
    """One version of a dataset: its splits, by name."""

    def __init__(self, files: Files) -> None:
        weakref.finalize(self, files.close)
        self.files, self.store, self.manifest = files, files.store, files.manifest
        self.cached = files if isinstance(files, Cached) else None
        self.path: Path | str = self.store.url if self.cached else Path(self.store.url)

    @property
    def version(self) -> str:
        return self.manifest.version

    @property
    def name(self) -> str:
        """The name of its folder."""
        return self.store.location.name

    @property
    def tokenizer(self) -> TokenizerInfo:
        return self.manifest.tokenizer

    @property
    def tokenizer_path(self) -> Path:
        """A folder for `AutoTokenizer.from_pretrained`."""
        return self.files.tokenizer_folder()

    def __getitem__(self, name: str) -> "Split":
        if name not in self.manifest.splits:
            raise UsageError(f'{self.path} has no split "{name}". Choose {" or ".join(self)}.')
        return Split(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.manifest.splits)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.files,)

    def __copy__(self) -> "Dataset":
        return self  # A copy would close the files that they share.

    def __repr__(self) -> str:
        return f"<Dataset {self.path}@{self.version}>"

    @functools.cached_property
    def decoder(self) -> Decoder:
        """Private."""
        return Decoder.of(self)

    @functools.cached_property
    def _origins(self) -> list[list[tuple[str, int, str]]]:
        units: list[list[tuple[str, int, str]]] = json.loads(self.files.origins())
        return units


class Split:
    """The documents of `train` or `val`, in source order.

    The `shard_*` methods are private: they serve packing, reports and exports.
    """

    def __init__(self, dataset: Dataset, name: str) -> None:
        manifest = dataset.manifest
        info = manifest.splits[name]
        self.dataset = dataset
        self.name = name
        self._get = dataset.files.get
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
        causal = pack.mode != "pairs" or pack.causal
        return (Rows if causal else EncoderDecoderRows)(self, pack)

    def origin(self, document: int) -> Origin:
        shard, local = self.locate(document)
        entry = self.shard_docs(shard)[local]
        path, first, kind = self.shard_origins(shard)[entry["file"]]
        return Origin(path, first + int(entry["line"]), kind)

    def text(self, document: int) -> str | tuple[str, str]:
        """A document's exact cleaned text.

        For a pair, its input and its target. For a conversation, `[messages, tools]` as JSON.
        """
        shard, local = self.locate(document)
        first, *others = map(bytes.decode, self.shard_text(shard, np.array([local])).segments)
        return (first, others[0]) if others else first

    def table(self) -> Any:
        """A pyarrow table of the columns, with a row for each document."""
        types, shards = column_types(self.dataset.manifest.shards()), range(len(self.shards))
        return as_table(types, lambda name: (self.shard_column(shard, name) for shard in shards))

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

    def shard_bytes(self, shard: int) -> memoryview:
        return self._get(self.name, shard, "bin").data

    def shard_index(self, shard: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """Each sequence's length in tokens and offset in bytes."""
        return self._get(self.name, shard, "idx").index

    def shard_views(self, shard: int) -> tuple[memoryview, memoryview]:
        """The shard's bytes, and each document's offset in them."""
        ids, index = self._get(self.name, shard, "bin"), self._get(self.name, shard, "idx")
        return ids.data, index.offsets[:: self.per_document]

    def shard_mask(self, shard: int) -> NDArray[np.uint8]:
        """A bit for each token, lowest first."""
        return self._get(self.name, shard, "mask").array

    def shard_docs(self, shard: int) -> NDArray[Any]:
        return self._get(self.name, shard, "docs").docs

    def shard_column(self, shard: int, name: str) -> Column:
        entry = self.shards[shard]
        if name == TOKENS:
            lengths = self.shard_index(shard)[0].reshape(entry.documents, -1)
            return Numbers(lengths.sum(axis=1, dtype=np.int64))
        kind = f"columns.{name}"
        return self._get(self.name, shard, kind).column(type_of(entry.file(kind)), entry.documents)

    def shard_text(self, shard: int, rows: Array) -> Documents:
        """These documents of a shard, each checked against its hash."""
        entry, each, (lengths, offsets) = (
            self.shards[shard],
            self.per_document,
            self.shard_index(shard),
        )
        numbers = (rows[:, None] * each + np.arange(each)).ravel()
        starts = offsets[numbers] // self.dtype.itemsize
        ids = Ragged.gathered(self.shard_tokens(shard), starts, lengths[numbers])
        kept = self.shard_column(shard, TEXT).take(rows) if TEXT in (entry.columns or {}) else None
        try:
            return restore(
                self.dataset.decoder, ids, self.shard_docs(shard)[rows], kept, self.masked
            )
        except TextNotKept:
            check_undamaged(self.dataset.store, entry)
            raise

    def shard_origins(self, shard: int) -> list[tuple[str, int, str]]:
        """For each `file` in the shard's `.docs`: its path, first line and kind of line."""
        return self.dataset._origins[self.shards[shard].unit]

    def shard_path(self, shard: int) -> contextlib.AbstractContextManager[str]:
        """Where the shard's ids are, for a reader that would rather not map them."""
        return self.dataset.files.path(self.name, shard, "bin")

    def has_plans_for(self, pack: PackSettings) -> bool:
        """Whether the build stored every shard's row plan for this layout."""
        built = PackSettings.recorded(self.dataset.manifest.pack)
        stored = all(shard.plan and shard.rows is not None for shard in self.shards)
        return stored and needs_plan(pack) and replace(pack, ignore=built.ignore) == built

    def plan(self, pack: PackSettings) -> tuple[list[Plan], Cuts]:
        """Private. Each shard's row plan, made now, and what it cuts from conversations."""
        lengths = [self.shard_index(shard)[0] for shard in range(len(self.shards))]
        if not self.masked:
            return [make_plan(each, pack, self.per_document) for each in lengths], Cuts()
        whole_answers.refuse_concat(pack)
        kept, cuts = whole_answers.fit(lengths, self.shard_mask, pack.seq_len)
        return [make_plan(a, pack, 1, b) for a, b in zip(lengths, kept, strict=True)], cuts

    def stored_plan(self, shard: int) -> Plan:
        return self._get(self.name, shard, "plan").plan(self.shards[shard].rows or 0)


class Rows:
    """Rows of `input_ids`, `targets` (already shifted), `attention_mask` and `position_ids`."""

    causal = True

    def __init__(self, split: Split, pack: PackSettings) -> None:
        self.split = split
        self.pack = pack
        self._stored_plans = split.has_plans_for(pack)
        self._layout: Layout
        self.cuts = Cuts()  # Private. Those of a stored plan are in the manifest.
        if self._stored_plans:
            counts = [shard.rows or 0 for shard in split.shards]
            self._layout = Planned(split, pack, counts, split.stored_plan)
        elif needs_plan(pack) or (split.masked and pack.mode != "pairs"):
            self._layout, self.cuts = _planned_now(split, pack)
        else:
            self._layout = unplanned_layout(split, pack)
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
        rows, cached = self._checked(indices), self.split.dataset.cached
        if cached is None:
            return self._layout.batch(rows, positions)
        shards = locate(self.first_rows, rows)[0]
        needed = self.split.name, np.unique(shards).tolist(), self.kinds(positions)
        if cached.has_mapped(*needed):
            return self._layout.batch(rows, positions)
        # One shard at a time, so that a batch may span more shards than the cache has room for.
        batch: Batch = {}
        with contextlib.closing(cached.in_turn(*needed)) as in_turn:
            for shard in in_turn:
                for name, part in self._layout.batch(rows[shards == shard], positions).items():
                    batch.setdefault(name, np.empty((len(rows), part.shape[1]), part.dtype))
                    batch[name][shards == shard] = part
        return batch

    def kinds(self, positions: bool = True) -> list[str]:
        """Private. Which of a shard's files its rows are read from."""
        kinds = ["bin", *["mask"] * self.split.masked]
        if needs_plan(self.pack):
            return kinds + ["plan"] * self._stored_plans
        return kinds + ["idx"] * (positions or self.pack.mode != "concat")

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


def _planned_now(split: Split, pack: PackSettings) -> tuple[Layout, Cuts]:
    if len(split) >= _MANY_DOCUMENTS:
        log.info(
            "Planning rows for %s documents in memory. Put these settings in the recipe's [pack] "
            "table and build again to open them at once; nothing will be tokenized.",
            f"{len(split):,}",
        )
    plans, cuts = split.plan(pack)
    if cuts and split.name == "train":
        learned = sum(shard.learned_tokens or 0 for shard in split.shards)
        advice = f"Rows of {cuts.longest} (seq_len, or --seq-len) keep all of {split.dataset.name}."
        cuts.check(pack, len(split), learned, advice)
        _warn_once(f"{cuts.describe(pack.seq_len, len(split), learned)} {advice}")
    return Planned(split, pack, [len(plan) for plan in plans], plans.__getitem__), cuts


@functools.cache  # A trainer opens the same rows several times.
def _warn_once(message: str) -> None:
    log.warning("%s", message)
